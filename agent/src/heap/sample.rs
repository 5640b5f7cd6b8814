//! Chooses the blocks to record: one for each so many bytes, at random, and then their frees.
//!
//! The distance to the next sampled byte is exponential, so a block's chance depends on its size alone. libc's `malloc`,
//! `calloc`, `realloc` and `free` get gates, which pass the other calls on in a few instructions.

use std::cell::Cell;
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU8, AtomicU64, AtomicUsize};

use hook::Listener;

use super::plain::is_plain;
use crate::start::settings;
use crate::state;
use crate::table::mix;
use crate::thread::Thread;

const BUCKETS: usize = 1 << 15;

/// A thread's part. All zeros is one that has not drawn yet.
pub struct Sampler {
    bytes_left: Cell<usize>,
    random: Cell<u64>,
}

/// Places for the addresses of sampled blocks. 0 is a free one.
#[derive(Default)]
struct Bucket {
    blocks: [AtomicUsize; 3],
    next: AtomicPtr<Bucket>,
}

/// How many blocks are in each chain of buckets. A count that reaches the top stays there.
static COUNTS: [AtomicU8; BUCKETS] = [const { AtomicU8::new(0) }; _];
static CHAINS: [AtomicPtr<Bucket>; BUCKETS] = [const { AtomicPtr::new(ptr::null_mut()) }; _];

/// Neighbours share a cache line of counts, and blocks that start their own pages do not all meet.
#[inline(always)]
fn chain_of(block: usize) -> usize {
    (block >> 4 ^ block >> 19) % BUCKETS
}

/// Minus the natural logarithm of `fraction` / 2⁶⁴, with 24 binary places. Floating point would change the program's flags.
fn minus_logarithm(fraction: u64) -> u64 {
    const LN_2: u64 = 11_629_080;
    let whole = (fraction | 1).leading_zeros();
    // Each squaring of the mantissa gives a binary place of its logarithm.
    let step = |(places, mantissa): (u64, u64), _| {
        let square = (mantissa * mantissa) >> 31;
        (places << 1 | square >> 32, square >> (square >> 32))
    };
    let (places, _) = (0..24).fold((0, (fraction | 1) << whole >> 32), step);
    (((u64::from(whole + 1) << 24) - places) * LN_2) >> 24
}

impl Sampler {
    fn draw(&self) {
        static THREADS: AtomicU64 = AtomicU64::new(1);
        let Some(settings) = settings() else { return };
        if self.random.get() == 0 {
            let seed = if settings.sample_seed == 0 { trace::clock::counter() } else { settings.sample_seed as u64 };
            self.random.set(mix(seed, THREADS.fetch_add(1, Relaxed)) | 1);
        }
        self.random.update(|state| state.wrapping_add(0x9e37_79b9_7f4a_7c16));
        let means = minus_logarithm(mix(self.random.get(), self.random.get().rotate_left(32)));
        self.bytes_left.set(((u128::from(means) * u128::from(settings.sample_bytes)) >> 24) as usize + 1);
    }

    /// Has a forked child choose for itself.
    pub fn begin_child(&self) {
        self.random.update(|state| if state == 0 { 0 } else { mix(state, crate::thread::pid().into()) | 1 });
    }

    /// Counts a block off, unless the next sampled byte is in it.
    #[inline(always)]
    fn passes(&self, size: usize) -> bool {
        self.bytes_left.get() > size && {
            self.bytes_left.update(|left| left - size);
            true
        }
    }

    /// Whether a new block is to be recorded. If so, it is remembered.
    #[inline(always)]
    pub fn takes(&self, block: usize, size: usize) -> bool {
        !self.passes(size) && self.takes_slowly(block, size)
    }

    #[cold]
    fn takes_slowly(&self, block: usize, size: usize) -> bool {
        if self.random.get() == 0 {
            self.draw();
            return self.takes(block, size);
        }
        self.draw();
        remember(block);
        true
    }
}

fn places(block: usize) -> impl Iterator<Item = &'static AtomicUsize> {
    // SAFETY: buckets are never freed.
    let follow = |link: &AtomicPtr<Bucket>| unsafe { link.load(Acquire).as_ref() };
    std::iter::successors(follow(&CHAINS[chain_of(block)]), move |bucket| follow(&bucket.next))
        .flat_map(|bucket| &bucket.blocks)
}

fn count(block: usize, change: i8) {
    let _ = COUNTS[chain_of(block)]
        .fetch_update(AcqRel, Acquire, |count| (count != u8::MAX).then(|| count.wrapping_add_signed(change)));
}

/// Takes note of a block that is recorded.
pub fn remember(block: usize) {
    count(block, 1);
    while !places(block).any(|place| place.compare_exchange(0, block, AcqRel, Relaxed).is_ok()) {
        let chain = &CHAINS[chain_of(block)];
        state::exclusive(|| {
            chain.store(Box::leak(Box::new(Bucket { next: chain.load(Relaxed).into(), ..Bucket::default() })), Release)
        });
    }
}

/// Forgets a block that is about to be freed, and says whether it was recorded.
#[inline(always)]
pub fn forget(block: usize) -> bool {
    #[cold]
    fn search(block: usize) -> bool {
        places(block)
            .find(|place| place.load(Acquire) == block)
            .map(|place| (place.store(0, Release), count(block, -1)))
            .is_some()
    }
    may_be_recorded(block) && search(block)
}

#[inline(always)]
fn may_be_recorded(block: usize) -> bool {
    COUNTS[chain_of(block)].load(Relaxed) != 0
}

/// The two listeners behind which a gate goes on: its own, for a call that the handler must see, and the handler's.
pub struct Gate([AtomicPtr<Listener>; 2]);

static GATES: [Gate; 4] = [const { Gate([const { AtomicPtr::new(ptr::null_mut()) }; 2]) }; _];

/// A function that takes one argument ignores the second.
type Code = unsafe extern "C-unwind" fn(usize, usize) -> usize;

impl Gate {
    /// The gate for a function of libc, and its code, unless it has none or that is in use.
    pub fn of(symbol: &str) -> Option<(&'static Self, usize)> {
        let index = ["malloc", "calloc", "free", "realloc"].iter().position(|&name| name == symbol)?;
        let code: [Code; _] = [malloc, calloc, free, realloc];
        GATES[index].0[0].load(Relaxed).is_null().then_some((&GATES[index], code[index] as usize))
    }

    pub fn open(&self, listeners: [&'static Listener; 2]) {
        self.0
            .iter()
            .zip(listeners)
            .for_each(|(place, listener)| place.store(ptr::from_ref(listener).cast_mut(), Release));
    }

    #[inline(always)]
    unsafe fn go_on(&self, passes: bool, first: usize, second: usize) -> usize {
        // SAFETY: the gate is open, and what follows a listener has the function's signature.
        unsafe {
            let next = if passes { (*self.0[1].load(Relaxed)).next() } else { (*self.0[0].load(Relaxed)).next() };
            std::mem::transmute::<usize, Code>(next)(first, second)
        }
    }
}

/// Whether calls to libc's allocator may pass the handlers by.
pub fn is_gated() -> bool {
    !GATES[0].0[0].load(Relaxed).is_null()
}

#[inline(always)]
fn passes(size: usize) -> bool {
    let thread = Thread::current();
    // Within another heap call, that has been counted. With subscribers, the handler counts.
    is_plain(thread) && thread.sampler.passes(size)
}

unsafe extern "C-unwind" fn malloc(size: usize, unused: usize) -> usize {
    // SAFETY: the program made this call.
    unsafe { GATES[0].go_on(passes(size), size, unused) }
}

unsafe extern "C-unwind" fn calloc(count: usize, size: usize) -> usize {
    // SAFETY: the program made this call.
    unsafe { GATES[1].go_on(count.checked_mul(size).is_some_and(passes), count, size) }
}

unsafe extern "C-unwind" fn free(block: usize, unused: usize) -> usize {
    let passes = !may_be_recorded(block) && !super::divert::is_armed();
    // SAFETY: the program made this call.
    unsafe { GATES[2].go_on(passes, block, unused) }
}

unsafe extern "C-unwind" fn realloc(block: usize, size: usize) -> usize {
    let thread = Thread::current();
    let left = thread.sampler.bytes_left.get();
    if left <= size || may_be_recorded(block) || !is_plain(thread) {
        // SAFETY: the program made this call.
        return unsafe { GATES[3].go_on(false, block, size) };
    }
    // SAFETY: as above.
    let new = unsafe { GATES[3].go_on(true, block, size) };
    // libc may have called `malloc`, whose gate has then counted the same bytes.
    thread.sampler.bytes_left.set(left - size);
    new
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_logarithm_has_five_digits() {
        for value in [1e-12, 0.001, 0.3, 0.499, 0.5, 0.999, 1.0] {
            let ours = super::minus_logarithm((value * u64::MAX as f64) as u64) as f64 / f64::from(1 << 24);
            assert!((ours + f64::ln(value)).abs() < 1e-5, "{value}");
        }
    }
}
