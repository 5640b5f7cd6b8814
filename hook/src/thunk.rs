//! Lets a listener see a function return, without a shadow stack.
//!
//! A thunk calls the function, runs a [`Listener`], and returns to one fixed address. So nothing depends on
//! the order of returns or on the thread that makes them, and unwinders pass through it.

use std::ffi::c_int;
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicUsize};

use crate::arch::{self, THUNK_BYTES, THUNK_RETURN_OFFSET, THUNKS};
use crate::listener::notify_of_unwinding;
use crate::{Listener, Patcher, Refusal, page_size, protection};

const BUCKET_BITS: u32 = 16;

/// A hash table of thunks by return address and listener, with chaining. A link is the offset in the pool of a thunk's
/// end, so that 0 is no thunk.
static BUCKETS: [AtomicU32; 1 << BUCKET_BITS] = [const { AtomicU32::new(0) }; _];
static ON_UNWIND: OnceLock<fn()> = OnceLock::new();

/// What a thunk's code and unwind rules read. It never changes once the thunk can be found.
#[repr(C)]
struct Data {
    return_address: AtomicUsize,
    listener: AtomicPtr<Listener>,
    /// The link to the next thunk in the same bucket.
    earlier: AtomicU32,
}

/// The code through which one function returns to one return address. It is never freed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Thunk {
    address: usize,
}

#[inline(always)]
fn bucket(return_address: usize, listener: &Listener) -> &'static AtomicU32 {
    let key = return_address ^ (ptr::from_ref(listener) as usize).rotate_left(24);
    &BUCKETS[key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - BUCKET_BITS)]
}

impl Thunk {
    /// The thunk that holds `address`.
    #[inline(always)]
    pub fn at(address: usize) -> Option<Self> {
        (address.wrapping_sub(arch::pool()) < THUNKS * THUNK_BYTES)
            .then_some(Self { address: address & !(THUNK_BYTES - 1) })
    }

    /// The thunk that has called a function, given the return address of that function.
    #[inline(always)]
    pub fn returned_to(address: usize) -> Option<Self> {
        Self::at(address).filter(|thunk| thunk.after_call() == address)
    }

    /// The thunk for this return address and listener, if [`Patcher::thunk`] has made it.
    #[inline(always)]
    pub fn find(return_address: usize, listener: &Listener) -> Option<Self> {
        let mut link = bucket(return_address, listener).load(Acquire);
        while link != 0 {
            let thunk = Self { address: arch::pool() + link as usize - THUNK_BYTES };
            if thunk.return_address() == return_address && ptr::eq(thunk.data().listener.load(Relaxed), listener) {
                return Some(thunk);
            }
            crate::cold_path();
            link = thunk.data().earlier.load(Relaxed);
        }
        None
    }

    #[inline(always)]
    fn data(self) -> &'static Data {
        // SAFETY: a thunk's data is in the pool's second half, which is always mapped, and zeros are a valid `Data`.
        unsafe { &*((self.address + THUNKS * THUNK_BYTES) as *const Data) }
    }

    /// What a [`Preserve::Frame`](crate::Preserve::Frame) handler returns to have the function called through this thunk.
    #[inline(always)]
    pub fn entry(self) -> usize {
        self.address
    }

    /// The return address that the thunk gives the function.
    #[inline(always)]
    pub fn after_call(self) -> usize {
        self.address + THUNK_RETURN_OFFSET
    }

    /// Where the thunk itself returns to.
    #[inline(always)]
    pub fn return_address(self) -> usize {
        self.data().return_address.load(Relaxed)
    }

    /// The listener that runs when the function returns. `None` if the thunk has not been made yet.
    #[inline(always)]
    pub fn listener(self) -> Option<&'static Listener> {
        // SAFETY: the pointer is null, or comes from a `&'static Listener`.
        unsafe { self.data().listener.load(Relaxed).as_ref() }
    }

    /// How many bytes a thunk has pushed when it is about to run the instruction at `address`.
    #[inline(always)]
    pub fn pushed_bytes(address: usize) -> usize {
        arch::thunk_pushed_bytes(address % THUNK_BYTES)
    }

    /// Registers `notify` to run whenever an exception or a cancellation passes a thunk. Only the first one is kept.
    pub fn on_unwind(notify: fn()) {
        let _ = ON_UNWIND.set(notify);
    }
}

pub(crate) extern "C" fn personality(_version: c_int, actions: c_int) -> c_int {
    notify_of_unwinding(&ON_UNWIND, actions)
}

impl Patcher {
    /// The thunk for a return address and a listener that [`Listener::for_returns`] made.
    pub fn thunk(&mut self, return_address: usize, listener: &'static Listener) -> Result<Thunk, Refusal> {
        if let Some(thunk) = Thunk::find(return_address, listener) {
            return Ok(thunk);
        }
        let thunk = Thunk::at(arch::pool() + self.thunks * THUNK_BYTES).ok_or(Refusal::NoThunk)?;
        if thunk.address.is_multiple_of(page_size()) {
            for address in (thunk.address..thunk.address + page_size()).step_by(THUNK_BYTES) {
                // SAFETY: the page is the pool's, unused, and still writable.
                unsafe { ptr::copy_nonoverlapping(arch::thunk_code(address)?.as_ptr(), address as _, THUNK_BYTES) };
            }
            // SAFETY: the page holds only the code that was written above.
            unsafe {
                arch::flush(thunk.address..thunk.address + page_size());
                rustix::mm::mprotect(thunk.address as _, page_size(), protection::CODE).map_err(Refusal::System)?;
            }
        }
        let data = thunk.data();
        let bucket = bucket(return_address, listener);
        data.return_address.store(return_address, Relaxed);
        data.listener.store(ptr::from_ref(listener).cast_mut(), Relaxed);
        data.earlier.store(bucket.load(Relaxed), Relaxed);
        self.thunks += 1;
        bucket.store((self.thunks * THUNK_BYTES) as u32, Release);
        Ok(thunk)
    }
}
