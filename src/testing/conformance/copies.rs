//! Copies and batches.

use super::{Fixture, assert_refused, pattern};
use crate::backend::Endpoint;
use crate::testing::{Operation, Platform, Program};
use crate::{Declaration, ErrorKind, Global, HostAccess, Placement, Registry, Result};

pub fn parts_are_copied_by_element_and_by_byte(platform: &dyn Platform) -> Result<()> {
    let fixture = Fixture::new(platform)?;
    let (queue, words) =
        (&fixture.queue, fixture.registry.declare("WORDS", &[1_u16, 2, 3, 4, 5, 6])?);
    words.write_at(queue, 1, &[20, 30])?;
    words.write_at_blocking(queue, 5, &[60])?;
    words.write_bytes(queue, 7, &[1])?.wait()?;
    words.write_at(queue, 6, &[])?;
    let (mut middle, mut byte) = ([0; 3], [0]);
    words.read_at(queue, 2, &mut middle)?;
    words.read_bytes(queue, 10, &mut byte)?;
    assert_eq!((middle, byte), ([30, 260, 5], [60]));
    words.write_owned(queue, 0, vec![9, 8])?;
    assert_eq!(words.read(queue)?, [9, 8, 30, 260, 5, 60]);

    let empty = fixture.registry.declare_zeroed::<u64>("EMPTY", 0)?;
    empty.write_blocking(queue, &[])?;
    assert_eq!(
        (empty.read_vec(queue)?, empty.read_async(queue, 0, Vec::new())?.wait()?),
        (vec![], vec![])
    );
    fixture.finish()
}

pub fn refused_copies_enqueue_nothing(platform: &dyn Platform) -> Result<()> {
    let fixture = Fixture::new(platform)?;
    let (queue, words) =
        (&fixture.queue, fixture.registry.declare("WORDS", [7_u32; 4].as_slice())?);
    let with = |name, access| fixture.registry.register(Declaration::new(name, 1).access(access));
    let (readable, writable, hidden) =
        (with("R", HostAccess::Read)?, with("W", HostAccess::Write)?, with("N", HostAccess::None)?);
    fixture.audit.take_calls();

    assert_eq!(
        assert_refused(words.write_at(queue, 3, &[0, 0]), ErrorKind::OutOfBounds).global(),
        Some("WORDS")
    );
    assert_refused(words.write_at(queue, 5, &[]), ErrorKind::OutOfBounds);
    assert_refused(words.write_at(queue, usize::MAX / 4 + 1, &[0]), ErrorKind::OutOfBounds);
    assert_refused(words.write_bytes(queue, usize::MAX, &[0, 0]), ErrorKind::OutOfBounds);
    assert_refused(words.read_bytes(queue, usize::MAX - 1, &mut [0; 4]), ErrorKind::OutOfBounds);
    assert_refused(words.read_async(queue, 1, vec![0; 4]), ErrorKind::OutOfBounds);
    assert_refused(words.copy_range_to(queue, 0..usize::MAX, &words, 1), ErrorKind::OutOfBounds);
    assert_refused(words.write(queue, &[0; 3]), ErrorKind::Mismatch);
    assert_refused(
        queue.writes().write_at(&words, 0, &[1]).write_at(&words, 4, &[1]).submit(),
        ErrorKind::OutOfBounds,
    );
    assert_refused(readable.write(queue, &[0]), ErrorKind::AccessDenied);
    assert_refused(writable.read_vec(queue), ErrorKind::AccessDenied);
    assert_refused(hidden.read_vec(queue), ErrorKind::AccessDenied);
    assert_refused(hidden.write(queue, &[0]), ErrorKind::AccessDenied);
    assert_refused(writable.copy_to(queue, &writable), ErrorKind::AccessDenied);
    assert!(fixture.audit.take_calls().is_empty());

    readable.copy_to(queue, &writable)?;
    assert_eq!(words.read_vec(queue)?, [7; 4]);
    fixture.finish()
}

pub fn writes_take_their_source_at_the_call(platform: &dyn Platform) -> Result<()> {
    let fixture = Fixture::new(platform)?;
    for len in [4, 8, 100, 5000, 70_000] {
        let bytes = fixture.registry.declare_zeroed::<u8>(&format!("BYTES{len}"), len)?;
        fixture.run_while_stalled(&fixture.queue, || {
            let mut source = pattern(len, 1);
            let written = bytes.write(&fixture.queue, &source)?;
            source.fill(0);
            assert!(!written.is_complete()?);
            Ok(())
        })?;
        assert!(bytes.read_vec(&fixture.queue)? == pattern(len, 1), "{len} bytes");
    }
    fixture.finish()
}

pub fn reads_can_wait_behind_a_busy_queue(platform: &dyn Platform) -> Result<()> {
    let fixture = Fixture::new(platform)?;
    let (queue, words) = (&fixture.queue, fixture.registry.declare("WORDS", &[1_u32, 2, 3])?);
    let pending = fixture.run_while_stalled(queue, || {
        let pending = words.read_async(queue, 1, vec![0; 2])?;
        drop(words.read_async(queue, 0, vec![0; 3])?);
        words.write(queue, &[7, 8, 9])?;
        assert!(!pending.event().is_complete()?);
        Ok(pending)
    })?;
    assert_eq!(words.read(queue)?, [7, 8, 9]);
    assert_eq!(pending.wait()?, [2, 3]);
    fixture.finish()
}

pub fn event_based_calls_follow_native_wait_lists(platform: &dyn Platform) -> Result<()> {
    let fixture = Fixture::new(platform)?;
    let (value, copy) =
        (fixture.registry.declare("VALUE", &0_u32)?, fixture.registry.declare("COPY", &0_u32)?);
    let (program, other, mut seen) =
        (fixture.load(&[("VALUE", 4)])?, fixture.create_queue()?, 0_u32);
    let address = copy.address(&fixture.queue)?;
    fixture.context.make_ready()?;
    let device_memory = Endpoint::Device(address, crate::backend::Memory::DEVICE);
    // SAFETY: each native event's handle outlives its use, and `copy` is valid memory.
    unsafe {
        let copied = fixture.run_while_stalled(&fixture.queue, || {
            let stalled = fixture.queue.record()?;
            let written = other.wait_list(&[stalled.raw()?]).writes().write(&value, &7).submit()?;
            let after_write = [written.raw()?];
            let (prepared, launch_list) = other.wait_list(&after_write).prepare(&program.image)?;
            assert_eq!(launch_list, after_write);
            let copied = other.wait_list(&launch_list).read(&value, 0, device_memory, 4, true)?;
            drop(prepared);
            std::thread::sleep(std::time::Duration::from_millis(20));
            assert!(!written.is_complete()?);
            Ok(copied.expect("an event was requested"))
        })?;
        fixture.queue.wait_list(&[copied.raw()?]).reads().read(&copy, &mut seen).wait()?;
        assert!(other.wait_list(&[]).write(&value, 0, device_memory, 4, false)?.is_none());
    }
    assert_eq!(seen, 7);
    fixture.finish()
}

pub fn copies_take_dependencies(platform: &dyn Platform) -> Result<()> {
    let fixture = Fixture::new(platform)?;
    let (value, second, third) = (
        fixture.registry.declare("VALUE", &0_u32)?,
        fixture.create_queue()?,
        fixture.create_queue()?,
    );
    value.read(&fixture.queue)?;
    let last = fixture.run_while_stalled(&fixture.queue, || {
        let first = value.write(&fixture.queue, &1)?;
        let next = value.write(second.after([&first])?, &2)?;
        let last = third.writes().after(&next).write(&value, &3).submit()?;
        std::thread::sleep(std::time::Duration::from_millis(20));
        assert!(!next.is_complete()? && !last.is_complete()?);
        Ok(last)
    })?;
    let mut seen = 0;
    fixture.queue.reads().after(&last).read(&value, &mut seen).wait()?;
    assert_eq!(seen, 3);

    let stranger = Fixture::new(platform)?;
    assert_refused(stranger.queue.after([&last]), ErrorKind::WrongContext);
    fixture.finish().and(stranger.finish())
}

pub fn large_values_arrive_whole(platform: &dyn Platform) -> Result<()> {
    const LEN: usize = (24 << 20) + 13;
    let fixture = Fixture::new(platform)?;
    let (queue, mut expected) = (&fixture.queue, pattern(LEN, 1));
    let large = fixture.registry.declare("LARGE", expected.as_slice())?;
    assert!(large.read_vec(queue)? == expected);
    let part = pattern(LEN - 100, 2);
    large.write_at_blocking(queue, 77, &part)?;
    expected[77..][..part.len()].copy_from_slice(&part);
    assert!(large.read_async(queue, 0, vec![0; LEN])?.wait()? == expected);
    large.write_owned(queue, 3, part.clone())?;
    expected[3..][..part.len()].copy_from_slice(&part);
    assert!(large.read_vec(queue)? == expected);
    assert!(fixture.context.report()?.staging_bytes <= 16 << 20);
    fixture.finish()
}

pub fn large_values_do_not_wait_for_a_busy_queue(platform: &dyn Platform) -> Result<()> {
    const LEN: usize = 20 << 20;
    let fixture = Fixture::new(platform)?;
    let (queue, initial, written) = (&fixture.queue, pattern(LEN, 1), pattern(LEN / 2, 2));
    let large = fixture.registry.declare("LARGE", initial.as_slice())?;
    let before = fixture.run_while_stalled(queue, || {
        let before = large.read_async(queue, 0, vec![0; LEN])?;
        large.write_owned(queue, 0, written.clone())?;
        large.write_at(queue, LEN / 2, &written)?;
        Ok(before)
    })?;
    assert!(before.wait()? == initial);
    assert!(large.read_vec(queue)? == written.repeat(2));
    fixture.finish()
}

pub fn globals_are_copied_on_the_device(platform: &dyn Platform) -> Result<()> {
    let fixture = Fixture::new(platform)?;
    let queue = &fixture.queue;
    let (from, to) = (
        fixture.registry.declare("FROM", &[1_u32, 2, 3, 4])?,
        fixture.registry.declare("TO", &[0_u32; 4])?,
    );
    from.copy_to(queue, &to)?;
    to.copy_range_to(queue, 0..3, &to, 1)?;
    assert_eq!(to.read(queue)?, [1, 1, 2, 3]);
    to.copy_range_to(queue, 2..4, &from, 0)?;
    assert_eq!(from.read(queue)?, [2, 3, 3, 4]);
    let address = from.address(queue)?;
    // SAFETY: the address is that of another global of 16 bytes, which lives until teardown.
    unsafe {
        to.copy_from_address(queue, 0, address + 12, 4)?;
        to.copy_to_address(queue, 4, address + 4, 8)?;
    }
    assert_eq!((to.read(queue)?, from.read(queue)?), ([4, 1, 2, 3], [2, 1, 2, 4]));
    fixture.finish()
}

pub fn batches_act_as_their_copies_in_order(platform: &dyn Platform) -> Result<()> {
    let fixture = Fixture::new(platform)?;
    let sizes = (0..60).map(|number| {
        [1, 8, 12, 64, 333, 4096, 9000, 70_000, 2_200_000][number % if number < 9 { 9 } else { 7 }]
    });
    let mut model: Vec<Vec<u8>> =
        (0..).zip(sizes).map(|(seed, size)| pattern(size, seed)).collect();
    let declare = |(number, value): (usize, &Vec<u8>)| {
        fixture.registry.declare(&format!("G{number}"), value.as_slice())
    };
    let mut globals: Vec<Global> = model.iter().enumerate().map(declare).collect::<Result<_>>()?;
    let program = fixture.load_program(&Program::default().variable("x", [5; 40]))?;
    globals.push(program.image.variable("x")?);
    model.push(vec![5; 40]);

    let noise = pattern(1 << 16, 99);
    let mut dice = noise.chunks(4).map(|bytes| bytemuck::pod_read_unaligned::<u32>(bytes) as usize);
    let mut roll = |below: usize| dice.next().expect("enough dice") % below;
    for (round, count) in [0, 1, 2, 3, 8, 64, 300, 2, 3, 8, 64, 300].into_iter().enumerate() {
        if round == 7 {
            fixture.context.make_ready()?;
        }
        let mut draw = |_| {
            let global = roll(globals.len());
            let size = globals[global].size();
            let offset = roll(size + 1) * roll(2);
            (global, offset, if roll(2) == 0 { size - offset } else { roll(size - offset + 1) })
        };
        let (writes, reads): (Vec<_>, Vec<_>) =
            ((0..count).map(&mut draw).collect(), (0..count).map(&mut draw).collect());
        let sources: Vec<_> = (0..)
            .zip(&writes)
            .map(|(seed, write)| pattern(write.2, seed + round as u64 * 1000))
            .collect();
        let mut batch = fixture.queue.writes();
        for (&(global, offset, len), source) in writes.iter().zip(&sources) {
            batch.write_at(&globals[global], offset, source);
            model[global][offset..offset + len].copy_from_slice(source);
        }
        batch.submit()?;

        let reads: Vec<_> = reads
            .into_iter()
            .chain(model.iter().enumerate().map(|(global, value)| (global, 0, value.len())))
            .collect();
        for reads in [&reads[..count], &reads[count..]] {
            let mut seen: Vec<_> = reads.iter().map(|read| vec![0; read.2]).collect();
            let mut batch = fixture.queue.reads();
            for (&(global, offset, _), target) in reads.iter().zip(&mut seen) {
                batch.read_at(&globals[global], offset, target);
            }
            batch.wait()?;
            for (&(global, offset, len), seen) in reads.iter().zip(seen) {
                assert!(
                    seen == model[global][offset..offset + len],
                    "round {round}, global {global}, from {offset}"
                );
            }
        }
    }

    let neighbours =
        [fixture.registry.declare("N0", &0_u64)?, fixture.registry.declare("N1", &0_u64)?];
    fixture.queue.reads().read(&neighbours[0], &mut 0).read(&neighbours[1], &mut 0).wait()?;
    fixture.audit.take_calls();
    fixture.queue.writes().write(&neighbours[1], &2).write(&neighbours[0], &1).submit()?;
    assert_eq!(fixture.audit.take_calls().get(&Operation::Copy), Some(&1));
    fixture.finish()
}

pub fn every_placement_works_with_kernels_and_copies(platform: &dyn Platform) -> Result<()> {
    let fixture = Fixture::new(platform)?;
    let (queue, placements) = (
        &fixture.queue,
        [
            ("DEVICE", Placement::Device),
            ("PINNED", Placement::PinnedHost),
            ("SHARED", Placement::Shared),
            ("PINNED2", Placement::PinnedHost),
        ],
    );
    let declare = |(name, placement)| {
        let initial =
            if name == "PINNED2" { [0; 12] } else { [1, 0, 0, 0, 2, 0, 0, 0, 3, 0, 0, 0] };
        fixture
            .registry
            .register(Declaration::new(name, 12).initial(initial).placement(placement))?
            .cast::<[u32; 3]>()
    };
    let globals = placements.into_iter().map(declare).collect::<Result<Vec<_>>>()?;
    let program = fixture.load(&placements.map(|(name, _)| (name, 12)))?;
    fixture.context.make_ready().and(fixture.context.remove_associated_resources())?;
    fixture.run_while_stalled(queue, || {
        let mut batch = queue.writes();
        for (symbol, global) in globals[..3].iter().enumerate() {
            program.add(queue, symbol, 0, 10)?;
            global.write_at(queue, 1, &[20])?;
            batch.write_at(global, 2, &[30]);
        }
        batch.submit()?;
        globals[1].copy_to(queue, &globals[3])
    })?;
    for global in &globals {
        assert_eq!(global.read(queue)?, [11, 20, 30], "{}", global.name());
    }
    let report = fixture.context.report()?;
    for (name, placement) in placements {
        assert!(
            report
                .instances
                .iter()
                .any(|instance| instance.name == name && instance.placement == placement)
        );
    }
    fixture.finish()
}

pub fn values_move_between_devices_and_contexts(platform: &dyn Platform) -> Result<()> {
    let (registry, devices) = (Registry::new(), platform.max_devices().min(2));
    let value = registry.declare("VALUE", pattern(100_003, 1).as_slice())?;
    let (source, target) = (
        Fixture::with_registry(platform, &registry, 1)?,
        Fixture::with_registry(platform, &registry, devices)?,
    );
    value.write(&source.queue, &pattern(100_003, 2))?;
    source.audit.take_switches();
    target.audit.take_switches();
    value.copy_between(&source.queue, &target.queue)?;
    assert!(source.audit.take_switches() <= 1 && target.audit.take_switches() <= 1);
    value.write(&source.queue, &pattern(100_003, 3))?;
    source.finish()?;

    let last = target.native.queue(&target.context, devices - 1)?;
    value.copy_between(&target.queue, &last)?.wait()?;
    assert!(value.read_vec(&last)? == pattern(100_003, 2));
    target.finish()
}
