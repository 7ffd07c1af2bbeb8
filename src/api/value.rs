//! The types of values, and of host access.

use bytemuck::Pod;

use crate::registry::HostAccess;

mod sealed {
    pub trait Sealed {}
}

/// What a global can hold: plain data ([`Pod`]), or a slice of it whose length is set at run time.
pub trait Value: sealed::Sealed + 'static {
    #[doc(hidden)]
    const ALIGNMENT: usize;
    #[doc(hidden)]
    fn fits(size: usize) -> bool;
    #[doc(hidden)]
    fn bytes(&self) -> &[u8];
    #[doc(hidden)]
    fn bytes_mut(&mut self) -> &mut [u8];
}

impl<T: Pod> sealed::Sealed for T {}

impl<T: Pod> Value for T {
    const ALIGNMENT: usize = align_of::<T>();

    fn fits(size: usize) -> bool {
        size == size_of::<T>()
    }

    #[inline]
    fn bytes(&self) -> &[u8] {
        bytemuck::bytes_of(self)
    }

    #[inline]
    fn bytes_mut(&mut self) -> &mut [u8] {
        bytemuck::bytes_of_mut(self)
    }
}

impl<E: Pod> sealed::Sealed for [E] {}

impl<E: Pod> Value for [E] {
    const ALIGNMENT: usize = align_of::<E>();

    fn fits(size: usize) -> bool {
        size.is_multiple_of(size_of::<E>())
    }

    #[inline]
    fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(self)
    }

    #[inline]
    fn bytes_mut(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(self)
    }
}

/// An array or a slice, which can be copied element by element.
pub trait Elements: Value {
    /// The type of one element.
    type Element: Pod + Send + Sync;
}

impl<E: Pod + Send + Sync, const N: usize> Elements for [E; N] {
    type Element = E;
}

impl<E: Pod + Send + Sync> Elements for [E] {
    type Element = E;
}

/// [`HostAccess`] as types, so that a forbidden copy does not compile.
pub mod access {
    use super::HostAccess;

    /// One of the four kinds of access.
    pub trait Access: Marker + 'static {
        /// The same, as a value.
        const VALUE: HostAccess;
    }

    /// Access that allows copies from the global.
    #[diagnostic::on_unimplemented(
        message = "the host may not read a global whose access is `{Self}`"
    )]
    pub trait Readable: Access {}

    /// Access that allows copies to the global.
    #[diagnostic::on_unimplemented(
        message = "the host may not write a global whose access is `{Self}`"
    )]
    pub trait Writable: Access {}

    use self::marker::Marker;
    mod marker {
        pub trait Marker {}
    }

    macro_rules! kinds {
        ($($(#[$doc:meta])* $name:ident = $value:ident $(+ $allows:ident)*;)*) => {$(
            $(#[$doc])*
            #[derive(Debug)]
            pub enum $name {}
            impl Marker for $name {}
            impl Access for $name {
                const VALUE: HostAccess = HostAccess::$value;
            }
            $(impl $allows for $name {})*
        )*};
    }

    kinds! {
        /// The host may read and write. A handle found by name has this type, and checks at run time.
        ReadWrite = ReadWrite + Readable + Writable;
        /// The host may only read.
        ReadOnly = Read + Readable;
        /// The host may only write.
        WriteOnly = Write + Writable;
        /// Only kernels use the global.
        NoAccess = None;
    }
}
