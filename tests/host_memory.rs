//! What the library allocates on the host, by counting.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use device_global::host::{self, Module, NativeContext};
use device_global::{Declaration, Queue, Registry, Result};

thread_local! {
    /// This thread's allocations so far, and its live bytes.
    static COUNTS: Cell<(usize, isize)> = const { Cell::new((0, 0)) };
}

struct Counting;

// SAFETY: every call is passed to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        COUNTS.set((COUNTS.get().0 + 1, COUNTS.get().1 + layout.size() as isize));
        // SAFETY: the caller's promise is passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        COUNTS.set((COUNTS.get().0, COUNTS.get().1 - layout.size() as isize));
        // SAFETY: the caller's promise is passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Gives the allocations that `work` made, and the bytes that it kept.
fn measure(work: impl FnOnce() -> Result<()>) -> Result<(usize, isize)> {
    let before = COUNTS.get();
    work()?;
    Ok((COUNTS.get().0 - before.0, COUNTS.get().1 - before.1))
}

fn queue(registry: &Registry) -> Result<Queue> {
    host::builder(&NativeContext::new(1)).registry(registry).attach()?.create_queue(0)
}

#[test]
fn warm_prepare_and_resolve_allocate_nothing() -> Result<()> {
    let (registry, key) = (Registry::new(), 0_u8);
    let (value, queue) =
        (registry.register(Declaration::new("VALUE", 4).host_address(&key))?, queue(&registry)?);
    let image = queue.context().load(Module::new().global("VALUE", 4))?;
    queue.context().make_ready()?;
    let warm = || {
        drop(image.prepare(&queue)?);
        value
            .get_or_allocate(&queue)
            .and(queue.resolve("VALUE"))
            .and(queue.resolve_host_address(&key))
            .map(drop)
    };
    warm()?;
    assert_eq!(measure(|| (0..1000).try_for_each(|_| warm()))?, (0, 0));
    Ok(())
}

#[test]
fn a_global_takes_at_most_256_bytes_and_an_instance_64() -> Result<()> {
    for count in [1000, 30_000, 100_000] {
        let registry = Registry::new();
        let queue = queue(&registry)?;
        let names: Vec<_> = (0..count).map(|number| format!("{number:08}")).collect();
        let register = |name: &String| {
            registry.register(Declaration::new(name, 64).host_address(name)).map(drop)
        };
        let (_, declared) = measure(|| names.iter().try_for_each(register))?;
        assert!(
            declared / count - 8 <= 256,
            "{} bytes for each of {count} globals",
            declared / count - 8
        );

        let (_, used) =
            measure(|| names.iter().try_for_each(|name| queue.resolve(name).map(drop)))?;
        // The host back end's device memory comes from the same allocator.
        let bookkeeping = used - queue.context().report()?.block_bytes as isize;
        assert!(
            bookkeeping / count <= 64,
            "{} bytes for each of {count} instances",
            bookkeeping / count
        );
    }
    Ok(())
}

#[test]
fn zeros_take_no_host_memory() -> Result<()> {
    let registry = Registry::new();
    let (_, kept) = measure(|| {
        registry
            .declare_zeroed::<u8>("ZEROS", 1 << 39)
            .and(registry.declare("GIVEN", [0_u8; 100_000].as_slice()))
            .map(drop)
    })?;
    assert!(kept < 20_000, "{kept} bytes");
    Ok(())
}

#[test]
fn cycles_hold_host_memory_flat() -> Result<()> {
    let (registry, native) = (Registry::new(), NativeContext::new(1));
    let lasting = queue(&registry)?;
    let cycle = |number: usize| {
        let name = format!("G{number}");
        let global = registry.declare(&name, &[1_u32; 100])?;
        let context = host::builder(&native).registry(&registry).attach()?;
        for queue in [context.create_queue(0)?, lasting.context().create_queue(0)?] {
            drop(queue.context().load(Module::new().global(&name, 400))?.prepare(&queue)?);
            queue.exclusive(&[&global], || global.write(&queue, &[2; 100]))?;
        }
        context.teardown().and(registry.unregister(&global))
    };
    (0..1000).try_for_each(cycle)?;
    let (_, grown) = measure(|| (1000..11_000).try_for_each(cycle))?;
    assert!(grown < 50_000, "{grown} bytes");
    Ok(())
}

#[test]
fn unregistering_frees_initial_value() -> Result<()> {
    let (registry, initial) = (Registry::new(), vec![1_u8; 1 << 20]);
    let cycle =
        || (0..30).try_for_each(|_| registry.unregister(&registry.declare("VALUE", &initial[..])?));
    let (_, kept_bytes) = measure(cycle)?;
    assert!(kept_bytes < 4096, "{kept_bytes} bytes");
    Ok(())
}
