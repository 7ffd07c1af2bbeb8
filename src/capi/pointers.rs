//! Every conversion of a pointer that C passed. Null and impossible sizes become errors here.
//!
//! # Safety
//! A pointer that is not null is aligned, and valid for its length and for the chosen lifetime.

use std::ffi::{CStr, c_char, c_void};
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use super::boundary;
use crate::backend::RawEvent;
use crate::error::error;
use crate::{Error, Result};

#[cold]
pub(super) fn null(what: &str) -> Error {
    error!(InvalidArgument, "`{what}` is null")
}

/// For a key or a native handle, which nothing is read through.
#[inline]
pub(super) fn present(pointer: *const c_void, what: &str) -> Result<*mut c_void> {
    if pointer.is_null() { Err(null(what)) } else { Ok(pointer.cast_mut()) }
}

#[inline]
pub(super) unsafe fn borrow<'a, T>(pointer: *const T, what: &str) -> Result<&'a T> {
    unsafe { optional(pointer) }.ok_or_else(|| null(what))
}

#[inline]
pub(super) unsafe fn optional<'a, T>(pointer: *const T) -> Option<&'a T> {
    unsafe { pointer.as_ref() }
}

#[inline]
pub(super) unsafe fn optional_mut<'a, T>(pointer: *mut T) -> Option<&'a mut T> {
    unsafe { pointer.as_mut() }
}

/// Gives the start of an array that could exist.
#[inline]
pub(super) fn start<T>(pointer: *const T, count: usize, what: &str) -> Result<*mut T> {
    if count == 0 {
        return Ok(NonNull::dangling().as_ptr());
    }
    if pointer.is_null() {
        return Err(null(what));
    }
    let bytes = count.checked_mul(size_of::<T>()).filter(|&bytes| bytes <= isize::MAX as usize);
    match bytes.and_then(|bytes| pointer.addr().checked_add(bytes)) {
        Some(_) => Ok(pointer.cast_mut()),
        None => Err(error!(InvalidArgument, "`{what}` cannot be {count} long")),
    }
}

#[inline]
pub(super) unsafe fn array<'a, T>(pointer: *const T, count: usize, what: &str) -> Result<&'a [T]> {
    Ok(unsafe { std::slice::from_raw_parts(start(pointer, count, what)?, count) })
}

#[inline]
pub(super) unsafe fn wait_list_events<'a>(
    wait_list: *const *mut c_void,
    count: usize,
) -> Result<&'a [RawEvent]> {
    let events = unsafe { array(wait_list.cast::<RawEvent>(), count, "wait_list") }?;
    if events.contains(&RawEvent::NONE) { Err(null("wait_list[i]")) } else { Ok(events) }
}

#[inline]
pub(super) unsafe fn bytes<'a>(pointer: *const c_void, len: usize, what: &str) -> Result<&'a [u8]> {
    unsafe { array(pointer.cast(), len, what) }
}

#[inline]
pub(super) unsafe fn bytes_mut<'a>(
    pointer: *mut c_void,
    len: usize,
    what: &str,
) -> Result<&'a mut [u8]> {
    Ok(unsafe { std::slice::from_raw_parts_mut(start(pointer.cast::<u8>(), len, what)?, len) })
}

/// Copies bytes of a size that C chose, where `to_vec` would abort if memory ran out.
pub(super) unsafe fn owned_bytes(
    pointer: *const c_void,
    len: usize,
    what: &str,
) -> Result<Vec<u8>> {
    let (bytes, mut owned) = (unsafe { bytes(pointer, len, what)? }, Vec::new());
    owned
        .try_reserve_exact(len)
        .map_err(|_| error!(OutOfMemory, "the host has no room for the {len} bytes of `{what}`"))?;
    owned.extend_from_slice(bytes);
    Ok(owned)
}

#[inline]
pub(super) unsafe fn optional_c_text<'a>(pointer: *const c_char) -> Option<&'a CStr> {
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) })
}

#[inline]
pub(super) unsafe fn text<'a>(pointer: *const c_char, what: &str) -> Result<&'a str> {
    let text = unsafe { optional_c_text(pointer) }.ok_or_else(|| null(what))?;
    text.to_str().map_err(|_| error!(InvalidArgument, "`{what}` is not UTF-8: {text:?}"))
}

/// Reads a struct that has its own size at `size_offset`. Fields that an older caller lacks are zeros.
/// If the size is the last field within `min_size`, a size of 0 stands for `min_size`.
///
/// # Safety
/// `T` has a `usize` there, and may be all zeros.
#[inline]
pub(super) unsafe fn sized<T>(
    pointer: *const T,
    size_offset: usize,
    min_size: usize,
    what: &str,
) -> Result<T> {
    present(pointer.cast(), what)?;
    let size = match unsafe { pointer.byte_add(size_offset).cast::<usize>().read() } {
        0 if size_offset + size_of::<usize>() == min_size => min_size,
        size => size,
    };
    if !(min_size..=size_of::<T>()).contains(&size) || !size.is_multiple_of(align_of::<T>()) {
        let ours = size_of::<T>();
        return Err(error!(
            InvalidArgument,
            "the struct_size of `{what}` is {size}, but this library's is {ours}"
        ));
    }
    let mut value = MaybeUninit::<T>::zeroed();
    unsafe {
        value.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(pointer.cast(), size);
        Ok(value.assume_init())
    }
}

/// Reads a struct whose first version ends with `struct_size`.
macro_rules! read_sized {
    ($type:ty, $pointer:ident) => {{
        let offset = std::mem::offset_of!($type, struct_size);
        super::pointers::sized::<$type>(
            $pointer,
            offset,
            offset + size_of::<usize>(),
            stringify!($pointer),
        )
    }};
}
pub(super) use read_sized;

/// An output parameter. It is checked before the work and written after, so a failed call changes
/// nothing and it may point into an input.
pub(super) struct Out<T>(Option<NonNull<T>>);

#[inline]
pub(super) unsafe fn out<T>(pointer: *mut T, what: &str) -> Result<Out<T>> {
    Ok(Out(Some(NonNull::new(pointer).ok_or_else(|| null(what))?)))
}

#[inline]
pub(super) unsafe fn optional_out<T>(pointer: *mut T) -> Out<T> {
    Out(NonNull::new(pointer))
}

impl<T> Out<T> {
    #[inline]
    pub fn set(self, value: T) -> Result<()> {
        self.set_with(|| value)
    }

    #[inline]
    fn set_with(self, value: impl FnOnce() -> T) -> Result<()> {
        if let Some(pointer) = self.0 {
            // SAFETY: the promise of whoever made this `Out`.
            unsafe { pointer.write(value()) }
        }
        Ok(())
    }
}

impl<H> Out<*mut H> {
    /// Hands a new handle to the caller, or drops it if the caller wants none.
    #[inline]
    pub fn give(self, handle: H) -> Result<()> {
        self.give_optional(Some(handle))
    }

    #[inline]
    pub fn give_optional(self, handle: Option<H>) -> Result<()> {
        self.set_with(|| handle.map_or(std::ptr::null_mut(), |it| Box::into_raw(Box::new(it))))
    }
}

/// Drops what `Out::give` made. Null is ignored.
#[inline]
pub(super) unsafe fn release<H>(handle: *mut H) {
    if !handle.is_null() {
        boundary::call_and_log(|| drop(unsafe { Box::from_raw(handle) }));
    }
}

/// A native handle or a callback's data, which the library only passes back to C.
#[derive(Clone, Copy)]
pub(super) struct Opaque(pub usize);

impl Opaque {
    #[inline]
    pub fn new(pointer: *mut c_void) -> Self {
        Self(pointer.expose_provenance())
    }

    #[inline]
    pub fn pointer(self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.0)
    }
}

/// Refuses flags that this version does not know.
pub(super) fn check_flags(flags: u32, known: u32) -> Result<()> {
    if flags & !known != 0 {
        return Err(error!(InvalidArgument, "the flags {:#x} are unknown", flags & !known));
    }
    Ok(())
}
