//! The layouts of the structs that `device_struct!` declares, found by their types' names.

use crate::error::{Result, error};

#[doc(hidden)]
pub struct StructLayout {
    pub name: &'static str,
    pub get_type_name: fn() -> &'static str,
    pub size: usize,
    pub alignment: usize,
    pub fields: &'static [FieldLayout],
}

#[doc(hidden)]
pub struct FieldLayout {
    pub name: &'static str,
    pub get_type_name: fn() -> &'static str,
    pub size: usize,
    pub offset: usize,
}

inventory::collect!(StructLayout);

impl StructLayout {
    pub(crate) fn find(type_name: &str) -> Result<Option<&'static Self>> {
        let mut found =
            inventory::iter::<Self>().filter(|layout| (layout.get_type_name)() == type_name);
        match (found.next(), found.next()) {
            (_, Some(_)) => Err(error!(Ambiguous, "two structs have the type name {type_name}")),
            (layout, None) => Ok(layout),
        }
    }
}

/// Declares structs that [generated declarations](crate::cuda::generate_header) define in device code
/// too, under the same names. It adds `#[repr(C)]`. Derive `Pod` as usual.
///
/// ```
/// use device_global::{device_global, device_struct};
///
/// device_struct! {
///     #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
///     pub struct Params { pub dt: f32, pub gravity: [f32; 3] }
/// }
/// device_global! {
///     #[global(constant)]
///     static PARAMS: Params = Params { dt: 0.01, gravity: [0.0, -9.81, 0.0] };
/// }
/// assert_eq!(PARAMS.size(), 16);
/// ```
#[macro_export]
macro_rules! device_struct {
    ($(
        $(#[$($attribute:tt)*])*
        $visibility:vis struct $name:ident {
            $($(#[$field_attribute:meta])* $field_visibility:vis $field:ident: $type:ty),* $(,)?
        }
    )*) => {$(
        $(#[$($attribute)*])*
        #[repr(C)]
        $visibility struct $name {
            $($(#[$field_attribute])* $field_visibility $field: $type),*
        }

        $crate::__private::submit!($crate::__private::StructLayout {
            name: stringify!($name),
            get_type_name: ::std::any::type_name::<$name>,
            size: size_of::<$name>(),
            alignment: align_of::<$name>(),
            fields: &[$($crate::__private::FieldLayout {
                name: stringify!($field),
                get_type_name: ::std::any::type_name::<$type>,
                size: size_of::<$type>(),
                offset: ::std::mem::offset_of!($name, $field),
            }),*],
        });
    )*};
}
