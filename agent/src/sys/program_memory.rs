//! Reads what the program passes to a system call. Any pointer may be bad, and must then get the kernel's `EFAULT`.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;

/// A type of which any bytes are a valid value.
///
/// # Safety
///
/// It must consist of integers alone.
pub unsafe trait Integers: Copy {}

// SAFETY: it is an integer.
unsafe impl Integers for usize {}
// SAFETY: it is an integer.
unsafe impl Integers for u64 {}
// SAFETY: it is an integer.
unsafe impl Integers for u32 {}
// SAFETY: it is an integer.
unsafe impl Integers for u8 {}
// SAFETY: an array has nothing but its elements.
unsafe impl<T: Integers, const N: usize> Integers for [T; N] {}

/// The value at an address, if all of it can be read.
pub fn read_value<T: Integers>(address: usize) -> Option<T> {
    let mut value = MaybeUninit::<T>::zeroed();
    // SAFETY: the bytes are the value's own, and are initialised.
    let bytes = unsafe { std::slice::from_raw_parts_mut(value.as_mut_ptr().cast(), size_of::<T>()) };
    // SAFETY: any bytes are a valid `T`.
    (hook::read_memory(address, bytes) == size_of::<T>()).then(|| unsafe { value.assume_init() })
}

/// The string at an address, if it can be read to its end and is shorter than `limit`.
///
/// # Safety
///
/// The program must not change or unmap it during `'a`.
pub unsafe fn read_string<'a>(address: usize, limit: usize) -> Option<&'a CStr> {
    let length = hook::c_string_length(address, limit)?;
    // SAFETY: the bytes are readable, and only the last is null.
    Some(unsafe { CStr::from_bytes_with_nul_unchecked(std::slice::from_raw_parts(address as *const u8, length + 1)) })
}

/// An entry of an array of strings. The kernel does not need such an array to be aligned.
#[derive(Clone, Copy)]
#[repr(C, packed)]
pub struct StringPointer(*const c_char);

impl StringPointer {
    pub fn get(self) -> *const c_char {
        self.0
    }
}

/// A null-terminated array of strings such as `envp`, without its null, if all of it can be read and each string is shorter
/// than `limit`.
///
/// # Safety
///
/// The program must not change or unmap any of it during `'a`.
pub unsafe fn read_strings<'a>(address: usize, limit: usize) -> Option<&'a [StringPointer]> {
    let mut count = 0;
    while let string @ 1.. = read_value::<usize>(address.checked_add(count * size_of::<usize>())?)? {
        hook::c_string_length(string, limit)?;
        count += 1;
    }
    // SAFETY: that many pointers have just been read there.
    Some(unsafe { std::slice::from_raw_parts(address as *const _, count) })
}
