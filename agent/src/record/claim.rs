//! How a hook claims a recorder of its thread's.
//!
//! A hook holds its recorder from its first timestamp to its last record, so each ring is in time order. A hook that
//! interrupts it, in a signal handler or within `realloc`, claims the thread's next recorder.
//!
//! A hook that is left by `longjmp` never gives its recorder back. So a claim is the address of a canary in the holder's
//! stack frame: a word that holds its own complement. Once that has been overwritten, the next hook takes the recorder over.

use std::cell::Cell;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::compiler_fence;

use rustix::io::{self, Errno};
use trace::clock::{self, Clock};

use super::ProcessRecorder;
use super::allocator_scope::Scope;
use super::image::{count_lost, is_on};
use super::thread_recorder::{RecorderCell, ThreadRecorder};
use super::writer::{NEEDS_FULL_CLOCK, Writer};
use crate::sys::settings::settings;
use crate::sys::thread::static_thread_local;
use crate::sys::{fast_path, fork, lock};

/// Hooks may be this deep within each other on one thread.
const MAX_NESTING: usize = 6;
/// After failing to get a recorder, a thread only counts this many events before it tries again.
const RETRY_AFTER: u32 = 1 << 14;
/// A flag in a claim: no event is lost if the holder never returns.
const LOSES_NOTHING: usize = 1;

/// This layer's data for one thread. All zeros is a thread that has recorded nothing.
pub struct Local {
    /// The serial number of the image that `first` belongs to.
    image: Cell<u32>,
    /// The first of its recorders, which are a linked list.
    first: Cell<Option<NonNull<RecorderCell>>>,
    events_until_retry: Cell<u32>,
    /// Why it last got no recorder.
    failure: Cell<i32>,
    /// The allocator call that it is in.
    pub allocator_scope: Cell<Scope>,
}

static_thread_local!(Local, "inject_record_local");

impl RecorderCell {
    #[inline(always)]
    fn claim(&self, claim: usize) -> bool {
        if self.is_shared.load(Relaxed) {
            hook::cold_path();
            return self.holder.compare_exchange(0, claim, SeqCst, Relaxed).is_ok();
        }
        self.claim_unshared(claim)
    }

    /// Needs no atomic instruction: only signal handlers compete, and they give the recorder back before they return.
    #[inline(always)]
    fn claim_unshared(&self, claim: usize) -> bool {
        if self.is_held() {
            hook::cold_path();
            return false;
        }
        self.holder.store(claim, Relaxed);
        compiler_fence(SeqCst);
        true
    }

    /// Takes the recorder from a holder that will never return. As a `last_resort`, a holder that is not further out on the
    /// stack counts as such, though it could be alive on another stack.
    fn take_over(&self, claim: usize, last_resort: bool) -> bool {
        let old_claim = self.holder.load(Relaxed);
        let canary = old_claim & !LOSES_NOTHING;
        let own_canary = claim & !LOSES_NOTHING;
        // SAFETY: the word is aligned, and has just been found readable.
        let is_intact =
            || hook::is_readable(canary) && unsafe { ptr::read_volatile(canary as *const usize) } == !canary;
        let is_abandoned = !self.is_shared.load(Relaxed)
            && (canary == own_canary || !is_intact() || last_resort && canary < own_canary);
        if is_abandoned {
            // The old holder's event may have happened without being recorded.
            if old_claim & LOSES_NOTHING == 0 {
                count_lost(Errno::INTR);
            }
            self.holder.store(claim, Relaxed);
            // SAFETY: the caller now holds the recorder, and the old holder never runs again.
            unsafe { (*self.recorder.get()).unwinder.forget_stacks() };
        }
        is_abandoned
    }

    fn next(&self) -> Option<&'static Self> {
        // SAFETY: the pointer is null or to a cell of the same image, which stays mapped as long as this one.
        unsafe { self.next.load(Relaxed).as_ref() }
    }
}

impl Local {
    /// The serial number of the image that the thread's recorders belong to.
    #[inline(always)]
    pub fn image(&self) -> u32 {
        self.image.get()
    }

    #[inline(always)]
    fn first(&self) -> Option<&'static RecorderCell> {
        // SAFETY: a cell stays mapped for as long as its image is the current one.
        self.first.get().filter(|_| fork::is_current(self.image.get())).map(|cell| unsafe { cell.as_ref() })
    }

    /// Whether the thread has a recorder in the current image, and no other task can be using that at the same time.
    pub fn has_unshared_recorder(&self) -> bool {
        self.first().is_some_and(|cell| !cell.is_shared.load(Relaxed))
    }

    /// Whether a hook of the thread's is in the middle of an event.
    pub(super) fn is_recording(&self) -> bool {
        self.first().is_some_and(RecorderCell::is_held)
    }

    /// The last words in the thread's first ring.
    pub fn recent_words(&self, most: usize) -> Vec<u64> {
        // SAFETY: this reads only the writer's reference to its ring, which never changes, whoever holds the recorder.
        self.first().map_or_else(Vec::new, |cell| unsafe { (*cell.recorder.get()).writer.producer.ring() }.recent(most))
    }

    /// Gets the thread a recorder in the current image, to follow `last` in its list.
    fn add(&self, last: Option<&RecorderCell>) -> io::Result<&'static RecorderCell> {
        if !is_on() {
            return Err(Errno::NOENT);
        }
        if self.events_until_retry.get() > 0 && fork::is_current(self.image.get()) {
            self.events_until_retry.update(|left| left - 1);
            return Err(Errno::from_raw_os_error(self.failure.get()));
        }
        let added = lock::with(|held| {
            // A signal handler may have added one since the caller looked. From here on, signals are blocked.
            if let Some(cell) = last.map_or_else(|| self.first(), RecorderCell::next) {
                return Ok(cell);
            }
            let mut process = ProcessRecorder::get(held).ok_or(Errno::NOENT)?;
            // `last` is of an earlier image if the process has been let go, and attached to again, under this hook.
            let last = last.filter(|_| self.first().is_some());
            if self.image.replace(fork::image_serial()) != fork::image_serial() {
                self.first.set(None);
            }
            let cell = process.assign_thread_recorder(last.is_none())?;
            drop(process);
            match last {
                Some(last) => last.next.store(ptr::from_ref(cell).cast_mut(), Relaxed),
                None => {
                    self.first.set(Some(cell.into()));
                    super::thread_names::record_current(held);
                }
            }
            Ok(cell)
        });
        added.unwrap_or(Err(Errno::NOTRECOVERABLE)).inspect_err(|cause| {
            self.failure.set(cause.raw_os_error());
            self.events_until_retry.set(RETRY_AFTER);
        })
    }

    #[cold]
    #[inline(never)]
    fn claim_slowly(&self, claim: usize) -> io::Result<&'static RecorderCell> {
        let first = self.first().map_or_else(|| self.add(None), Ok)?;
        let mut cell = first;
        let mut depth = 1;
        while !(cell.claim(claim) || cell.take_over(claim, false)) {
            if depth == MAX_NESTING {
                return if first.take_over(claim, true) { Ok(first) } else { Err(Errno::DEADLK) };
            }
            cell = cell.next().map_or_else(|| self.add(Some(cell)), Ok)?;
            depth += 1;
        }
        if depth > 1 {
            // SAFETY: the caller now holds the recorder.
            let writer = unsafe { &(*cell.recorder.get()).writer };
            // The hook that this one interrupts waits for it, unless that is another task's.
            writer.image.status.keep_exact_until(if cell.is_shared.load(Relaxed) { u64::MAX } else { writer.now() });
        }
        Ok(cell)
    }

    /// Prepares for a child that will run with this thread's storage, and whose events are recorded as this thread's.
    /// It runs `concurrently` with the thread, or else while the thread waits, as after `vfork`.
    pub fn prepare_to_share(&self, concurrently: bool) {
        NEEDS_FULL_CLOCK.fetch_or(concurrently, SeqCst);
        let mut last = None;
        for _ in 0..if concurrently { 3 } else { 1 } {
            let known = if last.is_none() { self.first() } else { None };
            let Ok(cell) = known.map_or_else(|| self.add(last), Ok) else { return };
            if concurrently && !cell.is_shared.swap(true, Relaxed) {
                fast_path::invalidate();
            }
            last = Some(cell);
        }
    }
}

/// Runs `record` with a recorder of the calling thread's. If there is none to be had, it counts a lost event and
/// returns `None`.
///
/// It uses no drop guard, since an exception may pass through it: see [`hook::Handler`].
#[inline(always)]
pub fn with_recorder<T>(local: &Local, record: impl FnOnce(&mut ThreadRecorder) -> T) -> Option<T> {
    with_claim(local, 0, record)
}

/// [`with_recorder`] for a call that is recorded [around a release](ThreadRecorder::around_release). It first waits for any scan.
#[inline(always)]
pub fn with_recorder_for_release<T>(local: &Local, record: impl FnOnce(&mut ThreadRecorder, u64) -> T) -> Option<T> {
    super::scan::wait_if_scanning();
    with_recorder(local, |recorder| recorder.around_release(record))
}

/// [`with_recorder`] for the entry or exit of a call. Nothing counts as lost if a signal handler leaves it by `longjmp`:
/// the call has then not begun, or is unwound anyway.
#[inline(always)]
pub fn with_recorder_for_call<T>(local: &Local, record: impl FnOnce(&mut ThreadRecorder) -> T) -> Option<T> {
    with_claim(local, LOSES_NOTHING, record)
}

#[inline(always)]
fn with_claim<T>(local: &Local, flags: usize, record: impl FnOnce(&mut ThreadRecorder) -> T) -> Option<T> {
    let mut canary = 0usize;
    let address = &raw mut canary;
    // SAFETY: it points to a local variable.
    unsafe { address.write_volatile(!(address as usize)) };
    let cell = match local.first() {
        Some(cell) if cell.claim(address as usize | flags) => cell,
        _ => local.claim_slowly(address as usize | flags).inspect_err(|&cause| count_lost(cause)).ok()?,
    };
    // SAFETY: the claim makes this the only reference to the recorder.
    let result = record(unsafe { &mut *cell.recorder.get() });
    cell.holder.store(0, Release);
    // SAFETY: it points to a local variable, which this write also keeps in place until here.
    unsafe { address.write_volatile(0) };
    Some(result)
}

/// Makes the calling thread's staged events final, as its image is about to end. Only `MIN_DURATION` stages any.
pub fn publish_staged() {
    if is_on() && settings().is_some_and(|settings| settings.min_duration_ns != 0) {
        with_recorder_for_call(Local::current(), ThreadRecorder::publish);
    }
}

/// A thread's first recorder, for a fast path that may call no function. For the rest of the epoch its ring has named the
/// thread, no other task shares it, and its clock is the CPU's counter.
#[derive(Clone, Copy)]
pub struct ReadyRecorder(&'static RecorderCell);

impl ReadyRecorder {
    pub fn of(local: &Local) -> Option<Self> {
        let cell = local.first().filter(|cell| !cell.is_shared.load(Relaxed) && !cell.is_held())?;
        let recorder = cell.recorder.get();
        // SAFETY: the recorder is this thread's and is not held. A signal handler gives it back before it returns.
        let is_ready = unsafe { (*recorder).unrecorded_tid == 0 && (*recorder).writer.clock == Clock::Counter };
        (is_ready && !clock::is_counter_forbidden()).then_some(Self(cell))
    }

    /// Runs `record` with the recorder's writer, if the recorder is free. It may read the CPU's counter.
    ///
    /// This repeats the steps of `with_claim`: sharing them costs both fast paths several instructions.
    ///
    /// # Safety
    ///
    /// The recorder must be the calling thread's, from the current epoch.
    #[inline(always)]
    pub unsafe fn with_writer(self, record: impl FnOnce(&mut Writer) -> Option<()>) -> Option<()> {
        let Self(cell) = self;
        let mut canary = 0usize;
        let address = &raw mut canary;
        // SAFETY: it points to a local variable.
        unsafe { address.write_volatile(!(address as usize)) };
        cell.claim_unshared(address as usize | LOSES_NOTHING).then_some(())?;
        // SAFETY: the claim makes this the only reference to the recorder.
        let recorded = record(unsafe { &mut (*cell.recorder.get()).writer });
        if recorded.is_none() {
            hook::cold_path();
        }
        cell.holder.store(0, Release);
        // SAFETY: it points to a local variable, which this write also keeps in place until here.
        unsafe { address.write_volatile(0) };
        recorded
    }
}
