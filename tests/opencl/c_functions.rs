//! The `dg_opencl_` functions.

use std::ffi::CStr;
use std::ptr::{null, null_mut};

use device_global::capi::context::dg_context_teardown;
use device_global::capi::copies::dg_read;
use device_global::capi::image::{
    DG_GLOBAL_SLOT, DG_MANIFEST_ALLOW_UNDECLARED, dg_image_global, dg_manifest,
};
use device_global::capi::opencl::*;
use device_global::capi::registry::{dg_registry_create, dg_registry_default, dg_registry_find};
use device_global::capi::release::*;
use device_global::capi::sections::{dg_prepare_begin, dg_prepare_end};
use device_global::capi::status::{DG_INVALID_ARGUMENT, DG_OK, DG_OUT_OF_BOUNDS};
use device_global::opencl::Device;

use super::{Application, COUNTING};

fn locator() -> String {
    let (symbols, mut length) = ([c"COUNT".as_ptr()], 0);
    let mut write = |buffer: &mut [u8]| unsafe {
        let status = dg_opencl_locator(
            symbols.as_ptr(),
            1,
            buffer.as_mut_ptr().cast(),
            buffer.len(),
            &mut length,
        );
        (status, length)
    };
    let (status, length) = write(&mut []);
    let mut buffer = vec![1; length + 1];
    assert_eq!(
        [status, write(&mut buffer[..length]).0, write(&mut buffer).0],
        [DG_OK, DG_OUT_OF_BOUNDS, DG_OK]
    );
    CStr::from_bytes_with_nul(&buffer).unwrap().to_str().unwrap().into()
}

#[test]
fn null_pointers_are_errors() {
    let (registry, some) = (dg_registry_default(), std::ptr::dangling_mut());
    let statuses = unsafe {
        [
            dg_opencl_attach(null(), some, null(), 0, &mut null_mut()),
            dg_opencl_attach(registry, null_mut(), null(), 0, &mut null_mut()),
            dg_opencl_attach(registry, some, null(), 1, &mut null_mut()),
            dg_opencl_attach(registry, some, &null_mut(), 1, &mut null_mut()),
            dg_opencl_attach(registry, some, null(), 0, null_mut()),
            dg_opencl_queue(null(), some, &mut null_mut()),
            dg_opencl_adopt(null(), &some, 1, null(), &mut null_mut()),
            dg_opencl_program(null(), 0, &mut null_mut()),
            dg_opencl_allow_indirect_access(null_mut()),
            dg_opencl_locator(null(), 1, null_mut(), 0, &mut 0),
            dg_opencl_locator(&null(), 1, null_mut(), 0, &mut 0),
            dg_opencl_locator(null(), 0, null_mut(), 1, &mut 0),
            dg_opencl_locator(null(), 0, null_mut(), 0, null_mut()),
        ]
    };
    assert_eq!(statuses, [DG_INVALID_ARGUMENT; 13]);
}

#[test]
#[ignore = "needs an OpenCL device"]
fn a_c_runtime_adopts_its_context_queue_and_program() {
    let app = Application::new(&[Device::first().unwrap()]);
    let (raw_queue, program) =
        (app.queue(0, true), app.program(&(COUNTING.to_owned() + &locator())));
    let listed =
        dg_image_global { name: c"COUNT".as_ptr(), symbol: null(), size: 4, kind: DG_GLOBAL_SLOT };
    let manifest = dg_manifest {
        struct_size: size_of::<dg_manifest>(),
        globals: &listed,
        count: 1,
        code: null(),
        code_size: 0,
        flags: DG_MANIFEST_ALLOW_UNDECLARED,
    };
    let (mut registry, mut context, mut queue, mut image, mut global) =
        (null_mut(), null_mut(), null_mut(), null_mut(), null_mut());
    let (mut adopted, mut count) = (null_mut(), 0_u32);
    unsafe {
        assert_eq!(dg_registry_create(&mut registry), DG_OK);
        assert_eq!(dg_opencl_attach(registry, app.context, null(), 0, &mut context), DG_OK);
        assert_eq!(dg_opencl_queue(context, null_mut(), &mut queue), DG_INVALID_ARGUMENT);
        assert_eq!(dg_opencl_queue(context, raw_queue, &mut queue), DG_OK);
        assert_eq!(dg_opencl_adopt(context, null(), 1, &manifest, &mut image), DG_INVALID_ARGUMENT);
        assert_eq!(dg_opencl_adopt(context, &program, 1, &manifest, &mut image), DG_OK);
        assert_eq!(dg_opencl_program(image, 1, &mut adopted), DG_INVALID_ARGUMENT);
        assert_eq!((dg_opencl_program(image, 0, &mut adopted), adopted), (DG_OK, program));

        assert_eq!(dg_prepare_begin(queue, image, null_mut()), DG_OK);
        app.launch(raw_queue, program, c"count");
        assert_eq!(dg_prepare_end(queue), DG_OK);
        assert_eq!(dg_registry_find(registry, listed.name, &mut global), DG_OK);
        assert_eq!((dg_read(queue, global, 0, (&raw mut count).cast(), 4), count), (DG_OK, 1));

        assert_eq!(dg_context_teardown(context), DG_OK);
        dg_global_release(global);
        dg_image_release(image);
        dg_queue_release(queue);
        dg_context_release(context);
        dg_registry_release(registry);
    }
}
