//! The stated limits: what is at one works, and what is past one is refused before it costs memory.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::fmt::Debug;

use device_global::host::{self, Module, NativeContext};
use device_global::limits::*;
use device_global::testing::fixture::{Fixture, get_error_kind};
use device_global::testing::{Adapted, Audit, HostPlatform, Operation};
use device_global::{
    Context, ContextBuilder, Declaration, ErrorKind, HandleKind, Manifest, Queue, Registry, Result,
};

/// What a refusal may allocate, in all.
const REFUSAL_BYTES: usize = 64 << 10;
/// Past this a measured call gets no memory, so that a missing check cannot exhaust the machine.
const CAP_BYTES: usize = 1 << 30;

thread_local! {
    /// The bytes that this thread has been given, while it is being measured.
    static GIVEN: Cell<Option<usize>> = const { Cell::new(None) };
}

struct Capped;

#[global_allocator]
static ALLOCATOR: Capped = Capped;

fn charge(bytes: usize, allocate: impl FnOnce() -> *mut u8) -> *mut u8 {
    match GIVEN.get().map(|given| given.saturating_add(bytes)) {
        Some(given) if given > CAP_BYTES => std::ptr::null_mut(),
        given => {
            GIVEN.set(given);
            allocate()
        }
    }
}

// SAFETY: every call goes to the system's allocator unchanged, or fails.
unsafe impl GlobalAlloc for Capped {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise is passed on.
        charge(layout.size(), || unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise is passed on.
        charge(layout.size(), || unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise is passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[track_caller]
fn within<T>(bytes: usize, call: impl FnOnce() -> T) -> T {
    GIVEN.set(Some(0));
    let result = call();
    let given = GIVEN.take().unwrap();
    assert!(given <= bytes, "the call allocated {given} bytes");
    result
}

#[track_caller]
fn assert_refused<T: Debug>(limit: usize, call: impl FnOnce() -> Result<T>) {
    let error = within(REFUSAL_BYTES, call).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::LimitExceeded, "{error}");
    assert!(error.to_string().contains(&format!("the limit is {limit}")), "{error}");
}

fn builder(devices: usize) -> ContextBuilder {
    host::builder(&NativeContext::new(devices)).registry(&Registry::new())
}

fn attach() -> (Context, Queue) {
    let context = builder(1).attach().unwrap();
    let queue = context.create_queue(0).unwrap();
    (context, queue)
}

#[test]
fn the_longest_name_works_everywhere() {
    let (context, queue) = attach();
    let [global, variable] = ["g", "v"].map(|letter| letter.repeat(MAX_NAME_BYTES));
    context.registry().declare(&global, &7_u32).unwrap();
    let module = Module::new().global(&global, 4).variable(&variable, [9]);
    let image = context.load(module.kernel(&global, |_| Ok(()))).unwrap();
    image.kernel(&global).unwrap();
    assert_eq!(context.find(&global).unwrap().cast::<u32>().unwrap().read(&queue).unwrap(), 7);
    assert_eq!(image.variable::<u8>(&variable).unwrap().read(&queue).unwrap(), 9);
}

#[test]
fn a_longer_name_is_refused_everywhere() {
    let (context, queue) = attach();
    let (registry, image) = (context.registry(), context.load(Module::new()).unwrap());
    for len in [MAX_NAME_BYTES + 1, 16 << 20] {
        let name = &"n".repeat(len);
        let declaration = Declaration::new(name, 4);
        assert_refused(MAX_NAME_BYTES, || registry.register(declaration));
        assert_refused(MAX_NAME_BYTES, || registry.find(name));
        assert_refused(MAX_NAME_BYTES, || context.find(name));
        assert_refused(MAX_NAME_BYTES, || queue.resolve(name));
        assert_refused(MAX_NAME_BYTES, || image.kernel(name));
        assert_refused(MAX_NAME_BYTES, || image.variable::<u8>(name));
        for manifest in [
            Manifest::names([name]),
            Manifest::new().slot(name, "slot", 4),
            Manifest::new().slot("name", name, 4),
            Manifest::new().image_scope(name, "slot", 4),
        ] {
            let module = Module::new().global("slot", 4);
            assert_refused(MAX_NAME_BYTES, || context.load_with(module, &manifest));
        }
    }
}

#[test]
fn the_largest_global_costs_nothing_until_it_is_used() {
    let (context, queue) = attach();
    let declare = || context.registry().declare_zeroed::<u8>("LARGEST", MAX_GLOBAL_BYTES);
    let largest = within(REFUSAL_BYTES, declare).unwrap();
    let error = within(REFUSAL_BYTES, || largest.address(&queue)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    let error = within(REFUSAL_BYTES, || largest.read_vec(&queue)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
}

#[test]
fn a_larger_global_is_refused() {
    let (context, _queue) = attach();
    for size in [MAX_GLOBAL_BYTES + 1, usize::MAX] {
        let registry = context.registry();
        assert_refused(MAX_GLOBAL_BYTES, || registry.register(Declaration::new("G", size)));
        assert_refused(MAX_GLOBAL_BYTES, || registry.declare_zeroed::<u64>("G", size));
        assert_refused(MAX_GLOBAL_BYTES, || context.load(Module::new().global("G", size)));
    }
}

#[test]
fn alignment_goes_up_to_its_limit() {
    let (context, queue) = attach();
    let register = |name, to| context.registry().register(Declaration::new(name, 1).align(to));
    for name in ["FIRST", "SECOND"] {
        let address = register(name, MAX_ALIGNMENT).unwrap().address(&queue).unwrap();
        assert_eq!(address % MAX_ALIGNMENT as u64, 0);
    }
    assert_refused(MAX_ALIGNMENT, || register("G", 2 * MAX_ALIGNMENT));
    assert_refused(MAX_ALIGNMENT, || register("G", 1 << 63));
}

#[test]
fn an_image_of_too_many_globals_is_refused_before_it_is_loaded() {
    let audit = Audit::new();
    let context = builder(1).wrap(|backend| Adapted::new(backend, audit.clone())).attach().unwrap();
    let manifest = Manifest::names(std::iter::repeat_n("G", MAX_GLOBALS + 1));
    assert_refused(MAX_GLOBALS, || context.load_with(Module::new(), &manifest));
    assert_eq!(audit.take_calls().get(&Operation::Load), None);
}

#[test]
#[ignore = "needs 1 GiB of memory"]
fn a_full_registry_refuses_until_a_global_leaves() {
    let (context, queue) = attach();
    let registry = context.registry();
    let declare = |number: usize| registry.declare(&number.to_string(), &number);
    (1..MAX_GLOBALS).for_each(|number| drop(declare(number).unwrap()));
    let last = declare(MAX_GLOBALS).unwrap();
    assert_eq!(last.read(&queue).unwrap(), MAX_GLOBALS);
    assert_refused(MAX_GLOBALS, || declare(0));
    assert_refused(MAX_GLOBALS, || context.load(Module::new().global("0", 8)));
    registry.unregister(&last).unwrap();
    assert_eq!(declare(0).unwrap().read(&queue).unwrap(), 0);
}

#[test]
fn too_large_an_image_is_refused_unread() {
    // Untouched zeros take no memory.
    let image = vec![0_u8; MAX_IMAGE_BYTES + 1];
    assert_refused(MAX_IMAGE_BYTES, || Manifest::discover(&image));
}

const LZ4: u64 = 0x2000;
const ZSTD: u64 = 0x8000;
/// A fatbin's flag, and the text `.version` packed that way.
const PACKED: [(u64, &[u8]); 2] =
    [(LZ4, b"\x80.version"), (ZSTD, b"\x28\xb5\x2f\xfd\x00\x58\x41\x00\x00.version")];

fn bytes(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

/// A fatbin with one entry of PTX for each decompressed size that is claimed.
fn fatbin((flags, packed): (u64, &[u8]), claims: &[usize]) -> Vec<u8> {
    let len = packed.len() as u64;
    let mut image = bytes(&[0x0010_0001_BA55_ED50, claims.len() as u64 * (64 + len)]);
    for &claim in claims {
        image.extend(bytes(&[64 << 32 | 1, len, len, 0, 0, flags, 0, claim as u64]));
        image.extend(packed);
    }
    image
}

#[test]
fn a_fatbin_that_claims_too_much_is_refused_unpacked() {
    let half = MAX_IMAGE_BYTES / 2;
    for packed in PACKED {
        for claims in [&[MAX_IMAGE_BYTES + 1][..], &[half, half, 1], &[8, usize::MAX]] {
            let image = fatbin(packed, claims);
            assert_refused(MAX_IMAGE_BYTES, || Manifest::discover(&image));
        }
    }
}

#[test]
fn a_false_claim_within_the_limit_costs_no_memory() {
    for packed in PACKED {
        assert_eq!(Manifest::discover(&fatbin(packed, &[8])).unwrap().globals().count(), 0);
        let image = fatbin(packed, &[MAX_IMAGE_BYTES]);
        let error = within(REFUSAL_BYTES, || Manifest::discover(&image)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::MalformedImage, "{error}");
    }
}

#[test]
fn an_entry_that_unpacks_to_more_than_it_claims_is_refused_within_its_window() {
    // The window is 128 KiB, and so is each block of 4 bytes: 4 GiB of blanks in all.
    let mut frame = b"\x28\xb5\x2f\xfd\x00\x38\x40\x00\x00.version".to_vec();
    frame.extend(b"\x02\x00\x10 ".repeat(1 << 15));
    let image = fatbin((ZSTD, &frame), &[8]);
    let error = within(2 << 20, || Manifest::discover(&image)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::MalformedImage, "{error}");
}

/// Searching for the end of each name would read 4 TB.
#[test]
fn a_cubin_whose_sections_share_a_huge_name_is_read_once() {
    let (sections, name_bytes) = (60_000_u64, 64 << 20);
    let names_at = 64 * (1 + sections);
    let cuda_executable = 1 << 32 | 190 << 16 | 2;
    let counts = 1 << 48 | sections << 32 | 64 << 16;
    let mut image = bytes(&[0x01_0102_464C_457F, 0, cuda_executable, 0, 0, 64, 64 << 32, counts]);
    image.extend([0; 64]);
    image.extend(bytes(&[3 << 32, 0, 0, names_at, name_bytes + 1, 0, 0, 0]));
    image.resize(names_at as usize, 0);
    image.extend(b"n".repeat(name_bytes as usize));
    image.push(0);
    assert_eq!(within(REFUSAL_BYTES, || Manifest::discover(&image)).unwrap().globals().count(), 0);
}

#[test]
fn devices_go_up_to_their_limit() {
    let context = builder(MAX_DEVICES).attach().unwrap();
    let global = context.registry().declare("G", &7_u32).unwrap();
    assert_eq!(global.read(&context.create_queue(MAX_DEVICES - 1).unwrap()).unwrap(), 7);
    for devices in [MAX_DEVICES + 1, usize::MAX] {
        assert_refused(MAX_DEVICES, || builder(devices).attach());
    }
}

#[test]
fn pools_go_up_to_their_limit() {
    let context = builder(1).events(MAX_POOL_SIZE).attach().unwrap();
    assert_eq!(context.report().unwrap().events_pooled, MAX_POOL_SIZE);
    for count in [MAX_POOL_SIZE + 1, usize::MAX] {
        assert_refused(MAX_POOL_SIZE, || context.reserve_events(count));
        assert_refused(MAX_POOL_SIZE, || context.reserve_queues(0, count));
        for builder in [builder(1).events(count), builder(1).queues(count)] {
            assert_refused(MAX_POOL_SIZE, || builder.attach());
        }
    }
}

struct Nothing;

impl HandleKind for Nothing {
    type Handle = ();

    fn create(&self, _: &Context, _: usize) -> Result<()> {
        Ok(())
    }

    fn set_queue(&self, (): &mut (), _: &Queue) -> Result<()> {
        Ok(())
    }

    fn destroy(&self, (): ()) -> Result<()> {
        Ok(())
    }
}

#[test]
fn handles_go_up_to_their_limit() {
    let (context, queue) = attach();
    for cap in [MAX_HANDLES + 1, usize::MAX] {
        assert_refused(MAX_HANDLES, || context.handle_cache(Nothing, cap));
    }
    let cache = context.handle_cache(Nothing, MAX_HANDLES).unwrap();
    let _leases: Vec<_> = (0..MAX_HANDLES).map(|_| cache.lease(&queue).unwrap()).collect();
    assert_eq!(cache.lease(&queue).unwrap_err().kind(), ErrorKind::Exhausted);
}

#[test]
fn running_out_of_host_memory_is_an_error() -> Result<()> {
    let fixture = Fixture::new(&HostPlatform::Plain)?;
    let (bytes, queue) = (vec![1_u8; 1 << 20], &fixture.queue);
    let global = fixture.registry.declare_zeroed::<u8>("VALUE", bytes.len())?;
    global.address(queue)?;
    let stall = fixture.native.stall(queue)?;
    let calls: [&dyn Fn() -> Result<()>; 4] = [
        &|| fixture.registry.declare("COPIED", &bytes[..]).map(drop),
        &|| global.write(queue, &bytes).map(drop),
        &|| queue.writes().write(&global, &bytes).submit().map(drop),
        &|| global.read_vec(queue).map(drop),
    ];
    for call in calls {
        GIVEN.set(Some(CAP_BYTES - bytes.len() / 2));
        let result = call();
        GIVEN.take();
        assert_eq!(get_error_kind(result), ErrorKind::OutOfMemory);
    }
    drop(stall);
    assert!(global.read_vec(queue)? == vec![0; bytes.len()]);
    fixture.finish()
}
