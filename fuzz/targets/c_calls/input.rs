//! Arguments from the fuzzer's bytes, and the checks that every call gets.

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, c_char, c_void};
use std::ptr::{dangling_mut, null, null_mut};

use device_global::capi::errors::dg_error_message;
use device_global::capi::status::{DG_OK, DG_PANICKED, dg_status};

/// Few enough that declarations, images and look-ups meet.
pub const NAMES: [&CStr; 4] = [c"a", c"b", c"c", c"n::d"];

pub struct Input<'a> {
    rest: Cell<&'a [u8]>,
    /// All that was lent to a call. Each is its own allocation, so that an overrun is seen.
    buffers: RefCell<Vec<Vec<u8>>>,
}

impl<'a> Input<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { rest: Cell::new(bytes), buffers: RefCell::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.rest.get().is_empty()
    }

    pub fn below(&self, bound: usize) -> usize {
        let (byte, rest) = self.rest.get().split_first().unwrap_or((&0, &[]));
        self.rest.set(rest);
        usize::from(*byte) % bound
    }

    pub fn rarely(&self) -> bool {
        self.below(32) == 31
    }

    /// A number below `bound`, or rarely one past every limit.
    pub fn number(&self, bound: usize) -> usize {
        match self.below(256) {
            252 => (1 << 40) + 1,
            253 => 1 << 63,
            254 => usize::MAX - self.below(256),
            byte => byte % bound,
        }
    }

    pub fn flags(&self, bound: usize) -> u32 {
        if self.rarely() { self.below(256) as u32 } else { self.below(bound) as u32 }
    }

    pub fn size(&self) -> usize {
        let usual = [8, 8, 8, 8, 4, 0, 1, 16, 100, 4097, 70_000];
        let number = self.number(usual.len());
        usual.get(number).copied().unwrap_or(number)
    }

    pub fn offset(&self) -> usize {
        if self.below(4) < 3 { 0 } else { self.size() }
    }

    pub fn or_null<T>(&self, pointer: *const T) -> *mut T {
        if self.rarely() { null_mut() } else { pointer.cast_mut() }
    }

    pub fn list<T>(&self, mut item: impl FnMut() -> T) -> Vec<T> {
        (0..self.below(5)).map(|_| item()).collect()
    }

    fn lend(&self, mut bytes: Vec<u8>) -> *mut u8 {
        bytes.shrink_to_fit();
        let pointer = bytes.as_mut_ptr();
        self.buffers.borrow_mut().push(bytes);
        pointer
    }

    /// Null if no such buffer can exist.
    pub fn buffer(&self, size: usize) -> *mut c_void {
        let exists = size < 1 << 20 && !self.rarely();
        if exists { self.lend(vec![self.below(256) as u8; size]).cast() } else { null_mut() }
    }

    pub fn optional_buffer(&self, size: usize) -> *mut c_void {
        if self.below(2) == 0 { null_mut() } else { self.buffer(size) }
    }

    pub fn name(&self) -> *const c_char {
        let text: Vec<u8> = match self.below(32) {
            31 => return null(),
            30 => vec![b'n'; 4095 + self.below(3)],
            29 => (0..self.below(12)).map(|_| self.below(256) as u8).collect(),
            usual => return NAMES[usual % NAMES.len()].as_ptr(),
        };
        self.lend([text, vec![0]].concat()).cast()
    }

    /// A host address or a cache's key, through which nothing is read.
    pub fn key(&self) -> *const c_void {
        std::ptr::without_provenance(self.below(4))
    }

    /// Makes a call that has an output, and gives that if the call succeeds.
    pub fn output<T: Copy + PartialEq>(
        &self,
        untouched: T,
        call: impl FnOnce(*mut T) -> dg_status,
    ) -> Option<T> {
        let mut output = untouched;
        let succeeded = succeeds(call(self.or_null(&raw mut output)));
        assert!(succeeded || output == untouched, "a failed call has written its output");
        (output != untouched).then_some(output)
    }
}

pub fn succeeds(status: dg_status) -> bool {
    if status != DG_OK {
        let message = unsafe { CStr::from_ptr(dg_error_message()) }.to_str().unwrap();
        assert!((1..DG_PANICKED).contains(&status) && !message.is_empty(), "{status}: {message}");
    }
    status == DG_OK
}

/// The live handles of one type.
pub struct Handles<T>(pub Vec<*mut T>);

impl<T> Default for Handles<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Handles<T> {
    /// A live handle, the newest most often, or null.
    pub fn pick(&self, input: &Input) -> *mut T {
        let age = input.below(64);
        let position = self.0.len().checked_sub(1).map(|last| last - age % self.0.len());
        position.filter(|_| age < 63).map_or(null_mut(), |position| self.0[position])
    }

    pub fn make(
        &mut self,
        input: &Input,
        call: impl FnOnce(*mut *mut T) -> dg_status,
    ) -> Option<*mut T> {
        let made = input.output(dangling_mut(), call).filter(|handle| !handle.is_null());
        self.0.extend(made);
        made
    }

    /// Picks a handle that the caller will release.
    pub fn take(&mut self, input: &Input) -> *mut T {
        let taken = self.pick(input);
        self.0.retain(|&handle| handle != taken);
        taken
    }

    pub unsafe fn release_all(&mut self, release: unsafe extern "C" fn(*mut T)) {
        self.0.drain(..).for_each(|handle| release(handle));
    }
}
