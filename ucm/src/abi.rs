//! libucm's event bits and layouts, and how they map to system calls.

use std::ffi::{c_int, c_void};

pub const MREMAP: c_int = 1 << 2;
pub const SBRK: c_int = 1 << 5;
pub const BRK: c_int = 1 << 7;
/// The events that are calls.
pub const NATIVE: c_int = 0xff;
pub const VM_MAPPED: c_int = 1 << 16;
pub const VM_UNMAPPED: c_int = 1 << 17;
pub const MEMORY_ALLOC: c_int = 1 << 20;
pub const MEMORY_FREE: c_int = 1 << 21;
pub const MEMORY_TYPES: c_int = MEMORY_ALLOC | MEMORY_FREE;
// Values of `ucs_memory_type_t` that every version has.
pub const CUDA: usize = 1;
pub const CUDA_MANAGED: usize = 2;
pub const ROCM: usize = 3;
pub const ROCM_MANAGED: usize = 4;
pub const NO_INSTALL: c_int = 1 << 24;
pub const EXISTING: c_int = 1 << 25;

/// `ucs_status_t`, a packed enum.
pub type Status = i8;
pub const OK: Status = 0;
pub const NO_MEMORY: Status = -4;
pub const INVALID_PARAMETER: Status = -5;
pub const UNSUPPORTED: Status = -22;

/// `ucm_event_t`: a union of structures, none larger than this.
#[derive(Default)]
#[repr(C, align(8))]
pub struct Event([i32; 12]);

pub type Callback = unsafe extern "C" fn(c_int, *mut Event, *mut c_void);

/// A field's type and its offset in bytes.
#[derive(Clone, Copy)]
pub enum Field {
    Word(usize),
    Int(usize),
}

use Field::{Int, Word};

impl Event {
    pub fn get(&self, field: Field) -> usize {
        match field {
            // SAFETY: the index is checked, and words are at multiples of 8.
            Word(at) => unsafe { self.0[at / 4..][..2].as_ptr().cast::<usize>().read() },
            Int(at) => self.0[at / 4] as usize,
        }
    }

    pub fn set(&mut self, field: Field, value: usize) {
        match field {
            // SAFETY: the index is checked, and words are at multiples of 8.
            Word(at) => unsafe { self.0[at / 4..][..2].as_mut_ptr().cast::<usize>().write(value) },
            Int(at) => self.0[at / 4] = value as i32,
        }
    }

    /// `vm_mapped` or `vm_unmapped`.
    pub fn range(address: usize, size: usize) -> Self {
        let mut event = Self::default();
        event.set(Word(0), address);
        event.set(Word(8), size);
        event
    }

    /// `mem_type`. Its device and flags, which UCX 1.22 has, say that the handler must find those out.
    pub fn of_memory_type(address: usize, size: usize, memory_type: usize) -> Self {
        const UNKNOWN_DEVICE_AND_NO_FLAGS: usize = 0xff;
        let mut event = Self::range(address, size);
        event.set(Int(16), memory_type);
        event.set(Int(20), UNKNOWN_DEVICE_AND_NO_FLAGS);
        event
    }
}

/// The last argument of `mremap`, which is a caller's leftover unless the flags ask for it.
pub fn new_address(flags: usize, argument: usize) -> usize {
    if flags as c_int & libc::MREMAP_FIXED == 0 { 0 } else { argument }
}

/// An event that is a call, which libucm terms native.
pub struct Native {
    pub bit: c_int,
    pub system_call: &'static str,
    pub result: Field,
    /// In the system call's order.
    pub arguments: &'static [Field],
}

const fn native(bit: c_int, system_call: &'static str, result: Field, arguments: &'static [Field]) -> Native {
    Native { bit, system_call, result, arguments }
}

pub const NATIVES: [Native; 8] = [
    native(1 << 0, "mmap", Word(0), &[Word(8), Word(16), Int(24), Int(28), Int(32), Word(40)]),
    native(1 << 1, "munmap", Int(0), &[Word(8), Word(16)]),
    // The new address is there since UCX 1.15, where the union had room for it.
    native(MREMAP, "mremap", Word(0), &[Word(8), Word(16), Word(24), Int(32), Word(40)]),
    native(1 << 3, "shmat", Word(0), &[Int(8), Word(16), Int(24)]),
    native(1 << 4, "shmdt", Int(0), &[Word(8)]),
    native(SBRK, "brk", Word(0), &[Word(8)]),
    native(1 << 6, "madvise", Int(0), &[Word(8), Word(16), Int(24)]),
    native(BRK, "brk", Int(0), &[Word(8)]),
];
