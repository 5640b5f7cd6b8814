//! Chooses the blocks to record: one for each so many bytes, at random, and then their frees.
//!
//! The distance to the next sampled byte is exponential, so a block's chance depends on its size alone. The commonest
//! functions get gates, which pass the other calls on in a few instructions. A gate knows which frees to stop at by a
//! counting Bloom filter: each sampled block raises the counter, or mark, that its address hashes to.

use std::cell::Cell;
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};

use hook::gate::{Allowance, MARKS, mark, mark_index};

use super::ProcessRecorder;
use super::image::{self, Image};
use crate::sys::settings::settings;
use crate::sys::word_map::mix;
use crate::sys::{lock, thread};

/// One thread's sampler. All zeros is one that has not drawn a distance yet.
pub struct Sampler {
    bytes_left: Cell<usize>,
    random: Cell<u64>,
}

/// Slots for the addresses of sampled blocks. 0 is a free slot.
#[derive(Default)]
struct Bucket {
    blocks: [AtomicUsize; 3],
    next: AtomicPtr<Bucket>,
}

/// The exact set of sampled blocks: a chain of buckets for each mark. A mark counts its blocks until it saturates.
static CHAINS: [AtomicPtr<Bucket>; MARKS] = [const { AtomicPtr::new(ptr::null_mut()) }; _];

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
    /// Draws the distance to the next sampled byte.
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

    /// The count that a gate takes an allocation's size from.
    ///
    /// # Safety
    ///
    /// The sampler must be in static thread-local storage.
    pub unsafe fn allowance(&self) -> Allowance {
        // SAFETY: the count is a part of the sampler.
        unsafe { Allowance::of(&self.bytes_left) }
    }

    /// Gives a forked child other random numbers than its parent's.
    pub fn reseed(&self) {
        self.random.update(|state| if state == 0 { 0 } else { mix(state, thread::pid().into()) | 1 });
    }

    /// Makes a call that is counted as a whole, and takes back what gates count of the calls that serve it.
    #[inline(always)]
    pub fn around<T>(&self, call: impl FnOnce() -> T) -> T {
        let left = self.bytes_left.get();
        let result = call();
        self.bytes_left.set(left);
        result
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
    pub fn samples(&self, block: usize, size: usize) -> bool {
        !self.passes(size) && self.samples_slowly(block, size)
    }

    #[cold]
    fn samples_slowly(&self, block: usize, size: usize) -> bool {
        if self.random.get() == 0 {
            self.draw();
            return self.samples(block, size);
        }
        // A ring of samples may take hours to fill, so this is the occasion to notice that recording is over.
        if image::latest().is_some_and(Image::is_over) {
            lock::with(ProcessRecorder::stop_if_over);
        }
        self.draw();
        remember(block);
        true
    }
}

fn slots(block: usize) -> impl Iterator<Item = &'static AtomicUsize> {
    slots_in(mark_index(block))
}

fn slots_in(chain: usize) -> impl Iterator<Item = &'static AtomicUsize> {
    // SAFETY: buckets are never freed.
    let follow = |link: &AtomicPtr<Bucket>| unsafe { link.load(Acquire).as_ref() };
    std::iter::successors(follow(&CHAINS[chain]), move |bucket| follow(&bucket.next)).flat_map(|bucket| &bucket.blocks)
}

fn count(block: usize, change: i8) {
    let _ = mark(block)
        .fetch_update(AcqRel, Acquire, |count| (count != u8::MAX).then(|| count.wrapping_add_signed(change)));
}

/// Takes note of a block that is recorded.
pub fn remember(block: usize) {
    count(block, 1);
    while !slots(block).any(|slot| slot.compare_exchange(0, block, AcqRel, Relaxed).is_ok()) {
        let chain = &CHAINS[mark_index(block)];
        lock::hold(|| {
            chain.store(Box::leak(Box::new(Bucket { next: chain.load(Relaxed).into(), ..Bucket::default() })), Release)
        });
    }
}

/// Forgets a block that is about to be freed, and says whether it was recorded.
#[inline(always)]
pub fn forget(block: usize) -> bool {
    #[cold]
    fn search(block: usize) -> bool {
        let Some(slot) = slots(block).find(|slot| slot.load(Acquire) == block) else { return false };
        slot.store(0, Release);
        count(block, -1);
        true
    }
    mark(block).load(Relaxed) != 0 && search(block)
}

/// Forgets every block, since their frees will not be seen.
pub fn forget_all() {
    for chain in (0..MARKS).filter(|&index| !CHAINS[index].load(Relaxed).is_null()) {
        for slot in slots_in(chain) {
            if let block @ 1.. = slot.swap(0, AcqRel) {
                count(block, -1);
            }
        }
    }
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
