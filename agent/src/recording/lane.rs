//! A lane is what one hook needs to record: a ring, an unwinder, and a stack to drain on.
//!
//! A hook holds its lane from its first stamp to its last record, so a ring is always in time order.
//! A hook that interrupts it, in a signal handler or within `realloc`, takes the thread's next lane.

use std::cell::Cell;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, compiler_fence};

use rustix::io::{self, Errno};
use trace::clock::Clock;
use trace::drain::Scratch;
use trace::record::{CallId, Head, Kind};

use super::lose;
use super::writer::{HAS_RIVALS, Writer};
use crate::shelter::{Stack, without_signals};
use crate::stack::Unwinder;
use crate::state;
use crate::thread::Thread;

/// Hooks may be this deep within each other on one thread.
const MAX_NESTING: usize = 6;
/// After failing to get a lane, a thread only counts this many events before it tries again.
const RETRY_AFTER: u32 = 1 << 14;

/// In a holder: no event is lost if it never returns.
const SPARE: usize = 1;

/// A lane with the words that say who may use it. Apart from `lane.writer`, it starts as zeros.
#[repr(C)]
pub struct Seat {
    /// 0 if the lane is free. Otherwise the address of a word in the holder's frame, which holds its
    /// own complement: a hook that was left by `longjmp` gives itself away when that is overwritten. It may
    /// have [`SPARE`] added.
    holder: AtomicUsize,
    next: AtomicPtr<Seat>,
    /// Whether two tasks may be running with the owner's thread-local storage.
    contended: AtomicBool,
    pub lane: std::cell::UnsafeCell<Lane>,
}

#[repr(C)]
pub struct Lane {
    pub(super) writer: Writer,
    /// The owner's thread ID, until the ring has been told.
    unannounced: u32,
    pub unwinder: Unwinder,
    scratch: Scratch,
    stack: Stack<{ 128 << 10 }>,
}

/// A thread's hold on its lanes. All zeros is none.
pub struct ThreadLanes {
    /// The serial number of the image that `first` belongs to.
    image: Cell<u32>,
    first: Cell<Option<NonNull<Seat>>>,
    events_until_retry: Cell<u32>,
    failure: Cell<i32>,
}

impl Lane {
    /// The stamp for this moment.
    #[inline(always)]
    pub fn now(&self) -> u64 {
        self.writer.now()
    }

    /// Makes a call that lets go of memory, and has `record` record it with the stamp from before. Another thread may be
    /// given that memory meanwhile, so a live reader is told to wait.
    #[inline(always)]
    pub fn around<T>(&mut self, record: impl FnOnce(&mut Self, u64) -> T) -> T {
        let before = self.now();
        self.writer.producer.ring().set_pending(before);
        let result = record(self, before);
        self.writer.producer.ring().set_pending(0);
        result
    }

    /// A stamp for an event whose order among other threads' does not matter. It does not wait for earlier instructions.
    #[inline(always)]
    pub fn roughly_now(&self) -> u64 {
        self.writer.clock.roughly_now()
    }

    /// Records an event that [`Lane::retract`] can take back, until another is pushed.
    #[inline(always)]
    pub fn stage(&mut self, record: [u64; 3]) {
        if self.unannounced != 0 || !self.writer.producer.stage(record, &[]) {
            self.push_slowly(&record);
        }
    }

    /// Takes the last event back if it is staged and `unwanted`, and says whether it has.
    #[inline(always)]
    pub fn retract(&mut self, unwanted: impl FnOnce([u64; 3]) -> bool) -> bool {
        self.writer.producer.retract(unwanted)
    }

    /// Makes the staged events final.
    pub fn publish(&mut self) {
        self.writer.producer.publish();
    }

    /// Records an event, or counts it as lost.
    #[inline(always)]
    pub fn push<const N: usize>(&mut self, record: [u64; N]) {
        if self.unannounced != 0 || !self.writer.push_quickly(|| record) {
            self.push_slowly(&record);
        }
    }

    #[cold]
    #[inline(never)]
    fn push_slowly(&mut self, record: &[u64]) {
        let owner = [Head::new(Kind::Thread, CallId(0), 0, self.unannounced).0, record[1]];
        let push = |writer: &mut Writer, unannounced: u32| {
            if unannounced == 0 { writer.push([], record) } else { writer.push(owner, record) }
        };
        if push(&mut self.writer, self.unannounced) {
            return self.unannounced = 0;
        }
        self.publish();
        let Self { writer, scratch, stack, .. } = self;
        let room = writer.check_stall().and_then(|()| {
            // SAFETY: the stack is this lane's, which is held, and signals are blocked.
            let made =
                without_signals(|| unsafe { stack.run(|| writer.make_room(owner.len() + record.len(), scratch)) });
            made.unwrap_or(Err(Errno::NOTRECOVERABLE))
        });
        match room {
            Ok(()) if push(&mut self.writer, self.unannounced) => self.unannounced = 0,
            failed => lose(failed.err().unwrap_or(Errno::NOBUFS)),
        }
        if room.is_ok() && !self.writer.image.status.is_watched() {
            state::with(|state| state.recorder.read_residency(false));
        }
    }
}

impl Seat {
    /// Hands it to a thread.
    ///
    /// # Safety
    ///
    /// No live thread may have it.
    pub unsafe fn assign(&self, tid: u32) {
        self.holder.store(0, Relaxed);
        self.next.store(ptr::null_mut(), Relaxed);
        self.contended.store(false, Relaxed);
        // SAFETY: the caller's promise.
        let lane = unsafe { &mut *self.lane.get() };
        lane.unannounced = tid;
        lane.unwinder.forget_pages();
    }

    pub fn is_held(&self) -> bool {
        self.holder.load(Relaxed) != 0
    }

    #[inline(always)]
    fn take(&self, marker: usize) -> bool {
        if self.contended.load(Relaxed) {
            hook::cold_path();
            return self.holder.compare_exchange(0, marker, SeqCst, Relaxed).is_ok();
        }
        self.take_unshared(marker)
    }

    /// Only signal handlers compete for it, and they put it back before they return.
    #[inline(always)]
    fn take_unshared(&self, marker: usize) -> bool {
        if self.is_held() {
            hook::cold_path();
            return false;
        }
        self.holder.store(marker, Relaxed);
        compiler_fence(SeqCst);
        true
    }

    /// Takes it from a holder that will never return. If `desperate`, one that is not further out on
    /// the stack counts as such, though it could be on another stack.
    fn take_over(&self, marker: usize, desperate: bool) -> bool {
        let (held, own) = (self.holder.load(Relaxed), marker & !SPARE);
        let holder = held & !SPARE;
        // SAFETY: the word is readable.
        let intact = || hook::is_readable(holder) && unsafe { ptr::read_volatile(holder as *const usize) } == !holder;
        let gone = !self.contended.load(Relaxed) && (holder == own || !intact() || desperate && holder < own);
        if gone {
            // Its event may have happened without being recorded.
            if held & SPARE == 0 {
                lose(Errno::INTR);
            }
            self.holder.store(marker, Relaxed);
            // SAFETY: the lane is now held by us.
            unsafe { (*self.lane.get()).unwinder.forget_walks() };
        }
        gone
    }
}

impl ThreadLanes {
    /// The serial number of the image that its lanes belong to.
    #[inline(always)]
    pub fn image(&self) -> u32 {
        self.image.get()
    }

    #[inline(always)]
    fn first(&self) -> Option<&'static Seat> {
        // SAFETY: a seat stays mapped for as long as its image is the current one.
        self.first.get().filter(|_| state::is_current(self.image.get())).map(|seat| unsafe { seat.as_ref() })
    }

    /// The last words of the thread's first ring.
    pub fn recent(&self, most: usize) -> Vec<u64> {
        // SAFETY: a writer's ring never changes, whoever holds the lane.
        self.first().map_or_else(Vec::new, |seat| unsafe { (*seat.lane.get()).writer.producer.ring() }.recent(most))
    }

    /// Gets the thread a lane in the current image, to follow `last`.
    fn add(&self, thread: &Thread, last: Option<&Seat>) -> io::Result<&'static Seat> {
        if self.events_until_retry.get() > 0 && state::is_current(self.image.get()) {
            self.events_until_retry.update(|left| left - 1);
            return Err(Errno::from_raw_os_error(self.failure.get()));
        }
        // This all happens with signals blocked, after a look at what a handler may have done before.
        let added = state::with(|state| {
            // SAFETY: as in `first`.
            let existing = last.map_or_else(|| self.first(), |last| unsafe { last.next.load(Relaxed).as_ref() });
            if let Some(seat) = existing {
                return Ok(seat);
            }
            if self.image.replace(state.recorder.serial()) != state.recorder.serial() {
                self.first.set(None);
            }
            let image = state.recorder.first.as_ref().map_err(|cause| *cause)?.image;
            let seat = state.recorder.pool.assign(image, thread.key(), last.is_none())?;
            match last {
                Some(last) => last.next.store(ptr::from_ref(seat).cast_mut(), Relaxed),
                None => self.first.set(Some(seat.into())),
            }
            Ok(seat)
        });
        added.unwrap_or(Err(Errno::NOTRECOVERABLE)).inspect_err(|cause| {
            self.failure.set(cause.raw_os_error());
            self.events_until_retry.set(RETRY_AFTER);
        })
    }

    #[cold]
    #[inline(never)]
    fn take_slowly(&self, thread: &Thread, marker: usize) -> io::Result<&'static Seat> {
        let first = self.first().map_or_else(|| self.add(thread, None), Ok)?;
        let (mut seat, mut depth) = (first, 1);
        while !(seat.take(marker) || seat.take_over(marker, false)) {
            if depth == MAX_NESTING {
                return if first.take_over(marker, true) { Ok(first) } else { Err(Errno::DEADLK) };
            }
            // SAFETY: as in `first`.
            seat = unsafe { seat.next.load(Relaxed).as_ref() }.map_or_else(|| self.add(thread, Some(seat)), Ok)?;
            depth += 1;
        }
        Ok(seat)
    }

    /// Prepares for a child that will run with this thread's storage: what it does is recorded as this
    /// thread's. It runs `alongside` the thread, or else while the thread waits.
    pub fn prepare_to_share(&self, thread: &Thread, alongside: bool) {
        HAS_RIVALS.fetch_or(alongside, SeqCst);
        let mut last = None;
        for _ in 0..if alongside { 3 } else { 1 } {
            let known = if last.is_none() { self.first() } else { None };
            let Ok(seat) = known.map_or_else(|| self.add(thread, last), Ok) else { return };
            if alongside && !seat.contended.swap(true, Relaxed) {
                state::end_era();
            }
            last = Some(seat);
        }
    }
}

/// Runs `record` with a lane of the calling thread's. If there is none to be had, it counts a lost
/// event and returns `None`.
///
/// There is no guard to drop: see [`hook::Handler`].
#[inline(always)]
pub fn with_lane<T>(thread: &Thread, record: impl FnOnce(&mut Lane) -> T) -> Option<T> {
    holding_lane(thread, 0, record)
}

/// The same for the entry or exit of a call. If a signal handler leaves it by `longjmp`, the call has not begun or is
/// unwound anyway.
#[inline(always)]
pub fn with_spare_lane<T>(thread: &Thread, record: impl FnOnce(&mut Lane) -> T) -> Option<T> {
    holding_lane(thread, SPARE, record)
}

/// A thread's first lane, which has been found to need no call for as long as the [`Era`](state::Era) lasts: its ring knows the
/// thread, nobody shares it, and it stamps by the counter.
#[derive(Clone, Copy)]
pub struct ReadyLane(&'static Seat);

impl ReadyLane {
    pub fn of(thread: &Thread) -> Option<Self> {
        let seat = thread.lanes.first().filter(|seat| !seat.contended.load(Relaxed) && !seat.is_held())?;
        // SAFETY: the lane is this thread's, and a signal handler puts it back before it returns.
        let (unannounced, clock) = unsafe { ((*seat.lane.get()).unannounced, (*seat.lane.get()).writer.clock) };
        (unannounced == 0 && clock == Clock::Counter).then_some(Self(seat))
    }

    /// Records an event of one operand with a rough stamp, and runs `first` before that, if the lane is free and has room.
    ///
    /// # Safety
    ///
    /// It must be the calling thread's, from the current era.
    #[inline(always)]
    pub unsafe fn push(self, head: Head, operand: usize, first: impl FnOnce()) -> Option<()> {
        let (Self(seat), mut marker) = (self, 0usize);
        let address = &raw mut marker;
        // SAFETY: a local variable.
        unsafe { address.write_volatile(!(address as usize)) };
        seat.take_unshared(address as usize | SPARE).then_some(())?;
        // SAFETY: the lane is held.
        let is_pushed = unsafe { &mut (*seat.lane.get()).writer }.push_quickly(
            #[inline(always)]
            || {
                first();
                [head.0, Clock::Counter.roughly_now(), operand as u64]
            },
        );
        if !is_pushed {
            hook::cold_path();
        }
        seat.holder.store(0, Release);
        // SAFETY: a local variable. The write also keeps it in place until here.
        unsafe { address.write_volatile(0) };
        is_pushed.then_some(())
    }
}

#[inline(always)]
fn holding_lane<T>(thread: &Thread, flags: usize, record: impl FnOnce(&mut Lane) -> T) -> Option<T> {
    let mut marker = 0usize;
    let address = &raw mut marker;
    // SAFETY: a local variable.
    unsafe { address.write_volatile(!(address as usize)) };
    let seat = match thread.lanes.first() {
        Some(seat) if seat.take(address as usize | flags) => seat,
        _ => thread.lanes.take_slowly(thread, address as usize | flags).inspect_err(|&cause| lose(cause)).ok()?,
    };
    // SAFETY: the lane is held.
    let result = record(unsafe { &mut *seat.lane.get() });
    seat.holder.store(0, Release);
    // SAFETY: a local variable. The write also keeps it in place until here.
    unsafe { address.write_volatile(0) };
    Some(result)
}
