//! The macro that declares typed statics.

/// Declares device globals as statics of type [`Global`](crate::Global), in the default registry.
///
/// A global starts as its initial value, which is a constant expression, or as zeros. Its type is
/// plain data ([`Pod`](bytemuck::Pod)). Declaring makes no driver call.
///
/// ```
/// use device_global::{Placement, device_global};
///
/// device_global! {
///     /// Documentation and visibility work as usual.
///     pub static GAIN: f32 = 1.0;
///     static BINS: [u32; 256];
///
///     static TAPS: [f32; 3] as WriteOnly = [0.25, 0.5, 0.25];
///     #[global(name("physics::STATE"), align(128), placement(Placement::Shared))]
///     static STATE: [f64; 6];
/// }
/// assert_eq!((STATE.name(), STATE.size()), ("physics::STATE", 48));
/// ```
///
/// `as` sets the [host access](crate::access): `ReadOnly`, `WriteOnly` or `NoAccess`. `#[global]`
/// takes:
///
/// | option | meaning |
/// |---|---|
/// | `name("...")` | the name that images use, in place of the static's |
/// | `align(N)` | [`Declaration::align`](crate::Declaration::align) |
/// | `placement(P)` | [`Declaration::placement`](crate::Declaration::placement) |
/// | `shared` | [`Declaration::shared`](crate::Declaration::shared) |
/// | `constant` | [`Declaration::constant`](crate::Declaration::constant) |
/// | `image_scope` | [`Declaration::image_scope`](crate::Declaration::image_scope) |
#[macro_export]
macro_rules! device_global {
    ($(
        $(#[$($attribute:tt)*])*
        $visibility:vis static $name:ident: $type:ty $(as $access:ident)? $(= $initial:expr)?;
    )*) => {$(
        $crate::device_global! {
            @attributes [] [] [$([$($attribute)*])*]
            $visibility $name [$type] [$($access)? ReadWrite] [$($initial)?]
        }
    )*};

    (@attributes [$($kept:tt)*] [$($options:tt)*] [[global($($more:tt)*)] $($rest:tt)*] $($item:tt)*) => {
        $crate::device_global! { @attributes [$($kept)*] [$($options)* [$($more)*]] [$($rest)*] $($item)* }
    };
    (@attributes [$($kept:tt)*] $options:tt [$other:tt $($rest:tt)*] $($item:tt)*) => {
        $crate::device_global! { @attributes [$($kept)* #$other] $options [$($rest)*] $($item)* }
    };
    (
        @attributes [$($kept:tt)*] [$([$($option:ident $(($value:expr))?),* $(,)?])*] []
        $visibility:vis $name:ident [$type:ty] [$access:ident $($default:ident)?] [$($initial:expr)?]
    ) => {
        $($kept)*
        $visibility static $name: $crate::Global<$type, $crate::access::$access> = {
            static __DECLARED: $crate::__private::Static = $crate::__private::Static::new(
                $crate::__private::StaticOptions::new::<$type>(
                    stringify!($name),
                    <$crate::access::$access as $crate::access::Access>::VALUE,
                )$($(.$option($($value)?))*)*,
                || {
                    None $(.or({
                        static __INITIAL: $type = $initial;
                        Some($crate::bytemuck::bytes_of(&__INITIAL))
                    }))?
                },
                || (&raw const $name).addr(),
            );
            $crate::__private::submit!($crate::__private::Listed(&__DECLARED));
            $crate::Global::from_static(&__DECLARED)
        };
    };
}
