//! What one hook needs to record an event: a ring, an unwinder, and a stack to drain the ring on.

use std::cell::UnsafeCell;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};

use hook::Registers;
use rustix::io::{self, Errno};
use trace::clock;
use trace::drain::Scratch;
use trace::record::{CallId, Head, Kind, StackId};

use super::ProcessRecorder;
use super::image::count_lost;
use super::stack::{Stack, Start, Unwinder};
use super::writer::Writer;
use crate::sys::arch::Frame;
use crate::sys::side_stack::SideStack;
use crate::sys::{arena, lock, memory, thread};

/// One thread's ring, with the working memory to fill and drain it.
#[repr(C)]
pub struct ThreadRecorder {
    pub(super) writer: Writer,
    /// The ID of the thread that owns it, until a record of that is in the ring. Then 0.
    pub(super) unrecorded_tid: u32,
    pub(super) unwinder: Unwinder,
    scratch: Scratch,
    stack: SideStack<{ 128 << 10 }>,
    /// Mapped when [`ThreadRecorder::run_in_arena`] first needs it.
    arena: Option<NonNull<u8>>,
    arena_bytes: usize,
}

/// A recorder, with the words by which a hook claims it.
#[repr(C)]
pub struct RecorderCell {
    /// 0 if the recorder is free. Otherwise the address of its holder's canary, with flags in the low bits.
    pub(super) holder: AtomicUsize,
    /// The same thread's recorder for hooks that interrupt this one's holder.
    pub(super) next: AtomicPtr<RecorderCell>,
    /// Whether two tasks may be running with the owner's thread-local storage, so that a claim must be atomic.
    pub(super) is_shared: AtomicBool,
    pub(super) recorder: UnsafeCell<ThreadRecorder>,
}

impl RecorderCell {
    /// Maps one, without touching its working memory. `make_writer` runs only if that has worked.
    pub(super) fn map(make_writer: impl FnOnce() -> Writer) -> io::Result<NonNull<Self>> {
        let cell = memory::map::<Self>()?;
        // SAFETY: the mapping is new and large enough. Zeros are valid for every field but the writer.
        unsafe { (&raw mut (*UnsafeCell::raw_get(&raw const (*cell.as_ptr()).recorder)).writer).write(make_writer()) };
        Ok(cell)
    }

    /// Gives a recorder of an earlier image another ring.
    ///
    /// # Safety
    ///
    /// Its owner must have ended, or be the calling thread and not hold it.
    pub(super) unsafe fn renew(&self, writer: Writer) {
        // SAFETY: no other reference to the recorder is in use.
        unsafe { (*self.recorder.get()).writer = writer };
    }

    /// Hands the recorder to a thread.
    ///
    /// # Safety
    ///
    /// No live thread may own it.
    pub(super) unsafe fn assign(&self, tid: u32) {
        self.holder.store(0, Relaxed);
        self.next.store(ptr::null_mut(), Relaxed);
        self.is_shared.store(false, Relaxed);
        // SAFETY: no live thread owns the recorder, so there is no other reference to it.
        let recorder = unsafe { &mut *self.recorder.get() };
        recorder.unrecorded_tid = tid;
        recorder.unwinder.forget_stacks();
    }

    #[inline(always)]
    pub(super) fn is_held(&self) -> bool {
        self.holder.load(Relaxed) != 0
    }
}

impl ThreadRecorder {
    /// A timestamp that is ordered with other threads' timestamps.
    #[inline(always)]
    pub fn now(&self) -> u64 {
        self.writer.now()
    }

    /// A timestamp for an event whose order among other threads' does not matter. It does not wait for earlier instructions.
    #[inline(always)]
    pub fn now_unordered(&self) -> u64 {
        if clock::is_counter_forbidden() { self.writer.clock.now() } else { self.writer.clock.roughly_now() }
    }

    /// Runs `record`, which makes a call that releases memory and records it with the given timestamp from before the call.
    /// Another thread may be given that memory meanwhile, so a live reader is told to wait at that timestamp.
    #[inline(always)]
    pub(super) fn around_release<T>(&mut self, record: impl FnOnce(&mut Self, u64) -> T) -> T {
        let before = self.now();
        self.writer.producer.ring().set_pending(before);
        let result = record(self, before);
        self.writer.producer.ring().set_pending(0);
        result
    }

    /// The clock that its timestamps are from.
    #[inline(always)]
    pub fn clock(&self) -> clock::Clock {
        self.writer.clock
    }

    /// Records an event that [`ThreadRecorder::retract`] can take back, until another is pushed.
    #[inline(always)]
    pub fn stage(&mut self, record: &[u64]) {
        if self.unrecorded_tid != 0 || !self.writer.producer.stage([], record) {
            self.push_slowly(record);
        }
    }

    /// Takes the last event back if it is staged, has `length` words, and `is_unwanted` by its first three. Returns whether it has.
    #[inline(always)]
    pub fn retract(&mut self, length: usize, is_unwanted: impl FnOnce([u64; 3]) -> bool) -> bool {
        self.writer.producer.retract(length, is_unwanted)
    }

    /// Makes the staged events final.
    #[inline(always)]
    pub fn publish(&mut self) {
        self.writer.producer.publish();
    }

    /// Records an event, or counts it as lost.
    #[inline(always)]
    pub fn push<const N: usize>(&mut self, record: [u64; N]) {
        if self.unrecorded_tid != 0 || !self.writer.push_if_room(|| record) {
            self.push_slowly(&record);
        }
    }

    /// The stack that `registers` lead to, with at most `depth` native frames and as many of Python's. If it is new, that is recorded.
    #[inline(always)]
    pub fn capture(&mut self, registers: Registers, start: Start, depth: usize) -> Stack {
        let stack = self.unwinder.capture(registers, start, depth);
        Stack { id: self.once_defined(stack.id, Self::now), ..stack }
    }

    /// The ID of a hooked function's stack, or none if `depth` is 0, and a timestamp for its event. A new stack shares that.
    #[inline(always)]
    pub fn capture_now(&mut self, registers: Registers, depth: usize) -> (StackId, u64) {
        let id = if depth == 0 { StackId(0) } else { self.unwinder.capture(registers, Start::Caller, depth).id };
        let stamp = self.now();
        (self.once_defined(id, |_| stamp), stamp)
    }

    /// [`Unwinder::add_python_frames`], with any new stack recorded.
    pub fn add_python_frames(&mut self, native: StackId, first: Frame, depth: usize) -> StackId {
        let mixed = self.unwinder.add_python_frames(native, first, depth);
        self.once_defined(mixed, Self::now)
    }

    /// The stack that has just been captured, or none if its definition is lost.
    #[inline(always)]
    fn once_defined(&mut self, id: StackId, stamp: impl FnOnce(&Self) -> u64) -> StackId {
        if self.unwinder.definitions.waiting_words() == 0 || self.push_definitions(stamp(self)) {
            id
        } else {
            StackId(0)
        }
    }

    #[inline(never)]
    fn push_definitions(&mut self, stamp: u64) -> bool {
        let words = self.unwinder.definitions.waiting_words();
        let has_room = self.try_prepare(words, stamp) || self.prepare(words, stamp);
        let is_pushed = has_room && self.unwinder.definitions.flush(stamp, |records| self.writer.push_many(records));
        if !is_pushed {
            self.unwinder.forget_stacks();
        }
        is_pushed
    }

    /// Runs `work` on this recorder's stack, with no lock, and with its allocations in an arena of at least `bytes`. They stay
    /// valid until the next call, and must never be freed.
    pub fn run_in_arena<T>(&mut self, bytes: usize, work: impl FnOnce() -> T) -> io::Result<T> {
        thread::without_signals(|| {
            let start = match self.arena.filter(|_| self.arena_bytes >= bytes) {
                Some(start) => start,
                None => {
                    self.free_arena();
                    let start = memory::map_bytes(2 * bytes)?;
                    self.arena_bytes = 2 * bytes;
                    *self.arena.insert(start)
                }
            };
            let memory = NonNull::slice_from_raw_parts(start, self.arena_bytes);
            // SAFETY: the stack and the arena are this recorder's, which the caller holds, and signals are blocked.
            unsafe { arena::with_arena(memory, || self.stack.run(work)) }.ok_or(Errno::NOTRECOVERABLE)
        })
    }

    pub(super) fn free_arena(&mut self) {
        if let Some(start) = self.arena.take() {
            // SAFETY: that is its size, and the blocks in it were valid only until now.
            unsafe { memory::unmap(start, self.arena_bytes) };
        }
    }

    /// Pushes the record that names the thread, if that is still missing. Returns whether there is room for more `words` then.
    #[inline(always)]
    fn try_prepare(&mut self, words: usize, stamp: u64) -> bool {
        if self.unrecorded_tid != 0 {
            let head = Head::new(Kind::Thread, CallId(0), 0, self.unrecorded_tid);
            if !self.writer.push([head.0, stamp], &[]) {
                return false;
            }
            self.unrecorded_tid = 0;
        }
        self.writer.producer.has_room(words)
    }

    #[cold]
    #[inline(never)]
    fn push_slowly(&mut self, record: &[u64]) {
        if self.prepare(record.len(), record[1]) {
            self.writer.push([], record);
        }
    }

    /// Makes room for records that have this stamp, or counts an event as lost. Returns whether they are to be pushed.
    #[cold]
    #[inline(never)]
    fn prepare(&mut self, words: usize, stamp: u64) -> bool {
        const THREAD_RECORD_WORDS: usize = 2;
        if self.writer.image.is_over() {
            lock::with(ProcessRecorder::stop_if_over);
            return false;
        }
        if self.try_prepare(words, stamp) {
            return true;
        }
        self.publish();
        let Self { writer, scratch, stack, .. } = self;
        let room = writer.check_stall().and_then(|()| {
            let make_room = || writer.make_room(THREAD_RECORD_WORDS + words, scratch);
            // SAFETY: the stack is this recorder's, which the caller holds, and signals are blocked.
            thread::without_signals(|| unsafe { stack.run(make_room) }).unwrap_or(Err(Errno::NOTRECOVERABLE))
        });
        let has_room = room.is_ok() && self.try_prepare(words, stamp);
        if room != Err(Errno::CANCELED) && !has_room {
            count_lost(room.err().unwrap_or(Errno::NOBUFS));
        }
        // With no launcher to read the RSS, a full ring is the occasion to do so.
        if room.is_ok() && !self.writer.image.status.is_watched() {
            lock::with(|held| ProcessRecorder::get(held).map(|mut process| process.record_residency(false)));
        }
        has_room
    }
}
