//! The calls that enqueue work.

use device_global::capi::copies::*;
use device_global::capi::launch::*;
use device_global::capi::queue::*;
use device_global::capi::registry::*;
use device_global::capi::sections::*;

use crate::client::Client;
use crate::input::{Input, succeeds};

impl Client {
    pub unsafe fn queue_call(&mut self, input: &Input) {
        let Self { queues, globals, events, images, kernels, .. } = self;
        let (queue, global) = (queues.pick(input), globals.pick(input));
        let span = || (input.offset(), input.size());
        let buffered = || {
            let (offset, size) = span();
            (offset, input.buffer(size), size)
        };
        match input.below(22) {
            0 => {
                let (offset, bytes, size) = buffered();
                events.make(input, |event| dg_write(queue, global, offset, bytes, size, event));
            }
            1 => {
                let (offset, bytes, size) = buffered();
                events
                    .make(input, |event| dg_write_async(queue, global, offset, bytes, size, event));
            }
            2 => {
                let (offset, bytes, size) = buffered();
                events
                    .make(input, |event| dg_read_async(queue, global, offset, bytes, size, event));
            }
            3 => {
                let (offset, bytes, size) = buffered();
                succeeds(dg_write_blocking(queue, global, offset, bytes, size));
            }
            4 => {
                let (offset, bytes, size) = buffered();
                succeeds(dg_read(queue, global, offset, bytes, size));
            }
            5 => {
                let (from, from_offset, (offset, size)) =
                    (globals.pick(input), input.offset(), span());
                events.make(input, |event| {
                    dg_copy(queue, global, offset, from, from_offset, size, event)
                });
            }
            6 => {
                _ = events
                    .make(input, |event| dg_copy_between(queue, queues.pick(input), global, event))
            }
            7 => {
                // Another global stands for the caller's device memory.
                let (other, (offset, size)) = (globals.pick(input), span());
                let address = |global| input.output(0, |out| dg_global_address(queue, global, out));
                let room = input.output(usize::MAX, |out| dg_global_size(other, out));
                if let (Some(ours), Some(theirs)) = (address(global), address(other))
                    && ours != theirs
                    && room >= Some(size)
                {
                    let copy = [dg_write_from_device, dg_read_to_device][input.below(2)];
                    events.make(input, |event| copy(queue, global, offset, theirs, size, event));
                }
            }
            8 => {
                let items = input.list(|| {
                    let (offset, source, size) = buffered();
                    dg_write_item { global: globals.pick(input), offset, source, size }
                });
                events.make(input, |event| {
                    dg_write_batch(queue, input.or_null(items.as_ptr()), items.len(), event)
                });
            }
            9 => {
                let mut items = input.list(|| {
                    let (offset, destination, size) = buffered();
                    dg_read_item { global: globals.pick(input), offset, destination, size }
                });
                if input.rarely() {
                    items.extend(items.first().copied());
                }
                succeeds(dg_read_batch(queue, input.or_null(items.as_ptr()), items.len()));
            }
            10 => {
                let arguments = input.list(|| {
                    let (kind, size) = (input.flags(3), input.size());
                    let is_global = kind == DG_ARGUMENT_GLOBAL;
                    let value =
                        if is_global { globals.pick(input).cast() } else { input.buffer(size) };
                    dg_argument { kind, value, size }
                });
                let config = dg_launch_config {
                    struct_size: 0,
                    grid: [1 + input.flags(2); 3],
                    block: [1; 3],
                    shared_bytes: 0,
                };
                let (config, first) = (input.or_null(&config), input.or_null(arguments.as_ptr()));
                succeeds(dg_launch(queue, kernels.pick(input), config, first, arguments.len()));
            }
            11 => {
                _ = events.make(input, |event| dg_prepare_begin(queue, images.pick(input), event))
            }
            12 => _ = succeeds(dg_prepare_end(queue)),
            13 => {
                let held = input.list(|| globals.pick(input).cast_const());
                succeeds(dg_exclusive_begin(queue, input.or_null(held.as_ptr()), held.len()));
            }
            14 => _ = succeeds(dg_exclusive_end(queue)),
            15 => {
                let awaited = input.list(|| events.pick(input));
                succeeds(dg_queue_after(queue, input.or_null(awaited.as_ptr()), awaited.len()));
            }
            16 => _ = events.make(input, |event| dg_queue_record(queue, event)),
            17 => _ = succeeds(dg_queue_synchronize(queue)),
            18 => _ = events.make(input, |event| dg_global_init_event(queue, global, event)),
            19 => _ = input.output(0, |address| dg_global_get_or_allocate(queue, global, address)),
            20 => _ = input.output(0, |address| dg_resolve(queue, input.name(), address)),
            _ => {
                _ = input.output(0, |address| dg_resolve_host_address(queue, input.key(), address))
            }
        }
    }
}
