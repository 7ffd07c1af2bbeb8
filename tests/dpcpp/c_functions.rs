//! The `dg_dpcpp_` functions.

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::ptr::{null, null_mut};

use device_global::capi::dpcpp::*;
use device_global::capi::errors::dg_error_message;
use device_global::capi::image::{DG_GLOBAL_IMAGE_SCOPE, DG_GLOBAL_SLOT};
use device_global::capi::programs::*;
use device_global::capi::registry::{dg_global_size, dg_registry_create};
use device_global::capi::release::{dg_global_release, dg_registry_release};
use device_global::capi::status::*;

use super::{Object, PROP_FILE, address, shape};

fn read(properties: &[dg_dpcpp_property]) -> (dg_status, *mut dg_dpcpp_properties) {
    let std::ops::Range { start: begin, end } = properties.as_ptr_range();
    let sets = [dg_dpcpp_property_set { name: c"SYCL/device globals".as_ptr(), begin, end }];
    let (sets, mut read) = (sets.as_ptr_range(), null_mut());
    (unsafe { dg_dpcpp_properties_read(sets.start, sets.end, &mut read) }, read)
}

fn gain(value: &[u8]) -> dg_dpcpp_property {
    dg_dpcpp_property {
        name: c"gain".as_ptr(),
        value: value.as_ptr().cast(),
        kind: 2,
        size: value.len() as u64,
    }
}

#[test]
fn the_structs_of_the_runtime_declare_a_global() {
    let (object, (status, properties)) = (Object(0, 5_u32), read(&[gain(&shape(4, false))]));
    let (mut registry, mut dpcpp, mut global, mut size) = (null_mut(), null_mut(), null_mut(), 0);
    unsafe {
        assert_eq!([status, dg_registry_create(&mut registry)], [DG_OK; 2]);
        assert_eq!(dg_dpcpp_create(registry, &mut dpcpp), DG_OK);
        assert_eq!(dg_dpcpp_add(dpcpp, address(&object), c"gain".as_ptr(), 0), DG_OK);
        assert_eq!(dg_dpcpp_find(dpcpp, address(&object), &mut global), DG_UNDECLARED);
        assert_eq!(dg_dpcpp_add_image(dpcpp, properties), DG_OK);
        assert_eq!(dg_dpcpp_find(dpcpp, address(&object), &mut global), DG_OK);
        assert_eq!((dg_global_size(global, &mut size), size), (DG_OK, 4));

        let nulls = [
            dg_dpcpp_create(null(), &mut null_mut()),
            dg_dpcpp_create(registry, null_mut()),
            dg_dpcpp_add(null(), address(&object), c"gain".as_ptr(), 0),
            dg_dpcpp_add(dpcpp, null(), c"gain".as_ptr(), 0),
            dg_dpcpp_add(dpcpp, address(&object), null(), 0),
            dg_dpcpp_find(dpcpp, null(), &mut null_mut()),
            dg_dpcpp_find(dpcpp, address(&object), null_mut()),
            dg_dpcpp_remove(dpcpp, null()),
            dg_dpcpp_add_image(dpcpp, null()),
            dg_dpcpp_load(dpcpp, null(), null(), 0, properties, &mut null_mut()),
            dg_dpcpp_add_loaded_image(dpcpp, null(), properties),
            dg_dpcpp_properties_read(null(), null(), null_mut()),
            dg_dpcpp_properties_parse(null(), 1, &mut null_mut()),
            dg_dpcpp_properties_manifest(properties, null_mut()),
            dg_dpcpp_register_library(dpcpp, null()),
            dg_dpcpp_unregister_library(dpcpp, null()),
            dg_dpcpp_list_binaries(dpcpp, address(&object), null_mut(), 1, &mut 0),
            dg_dpcpp_list_binaries(dpcpp, address(&object), null_mut(), 0, null_mut()),
            dg_dpcpp_programs_create(
                dpcpp,
                null(),
                c"spir64".as_ptr(),
                None,
                None,
                null_mut(),
                &mut null_mut(),
            ),
            dg_dpcpp_programs_find_kernel(null(), c"k".as_ptr(), null_mut(), &mut null_mut()),
            dg_dpcpp_programs_find(null(), address(&object), 0, 0, false, &mut null_mut()),
        ];
        assert_eq!(nulls, [DG_INVALID_ARGUMENT; 21]);

        assert_eq!(dg_dpcpp_remove(dpcpp, address(&object)), DG_OK);
        assert_eq!(dg_dpcpp_find(dpcpp, address(&object), &mut global), DG_NOT_FOUND);
        dg_global_release(global);
        dg_dpcpp_properties_release(properties);
        dg_dpcpp_release(dpcpp);
        dg_registry_release(registry);
    }
}

#[test]
fn a_malformed_struct_is_refused_by_name() {
    let value = shape(4, false);
    let good = gain(&value);
    for bad in [
        dg_dpcpp_property { kind: 1, ..good },
        dg_dpcpp_property { value: null(), ..good },
        dg_dpcpp_property { size: 12, ..good },
        dg_dpcpp_property { size: u64::MAX, ..good },
    ] {
        assert_eq!(read(&[bad]), (DG_MALFORMED_IMAGE, null_mut()));
        assert!(unsafe { CStr::from_ptr(dg_error_message()) }.to_string_lossy().contains("gain"));
    }
    let set = [dg_dpcpp_property_set { name: null(), begin: null(), end: null() }];
    let backwards =
        unsafe { dg_dpcpp_properties_read(set.as_ptr_range().end, set.as_ptr(), &mut null_mut()) };
    assert_eq!(backwards, DG_MALFORMED_IMAGE);
}

#[test]
fn the_manifest_has_ids_symbols_sizes_and_kinds() {
    let (mut properties, mut manifest) = (null_mut(), MaybeUninit::uninit());
    unsafe {
        assert_eq!(
            dg_dpcpp_properties_parse(PROP_FILE.as_ptr().cast(), PROP_FILE.len(), &mut properties),
            DG_OK
        );
        assert_eq!(dg_dpcpp_properties_manifest(properties, manifest.as_mut_ptr()), DG_OK);
        let manifest = manifest.assume_init();
        let listed = std::slice::from_raw_parts(manifest.globals, manifest.count).iter();
        let listed =
            listed.map(|it| (CStr::from_ptr(it.name), CStr::from_ptr(it.symbol), it.size, it.kind));
        let expected = [
            (c"_Z4wide", c"_Z4wide", 64, DG_GLOBAL_SLOT),
            (c"_Z3img", c"img", 4, DG_GLOBAL_IMAGE_SCOPE),
        ];
        assert_eq!(listed.collect::<Vec<_>>(), expected);
        dg_dpcpp_properties_release(properties);
    }
}
