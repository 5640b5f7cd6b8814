//! The file that holds a running image's rings, mapped by the image and by whoever drains it.
//!
//! It is an array of slots, one for each ring. Only the first slot's [`Status`] is used.

mod anchor;
mod turnstile;

use std::ffi::{CStr, c_void};
use std::mem::offset_of;
use std::ops::Deref;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicU32, AtomicU64};

use rustix::fd::AsFd;
use rustix::fs::{self, FallocateFlags, OFlags};
use rustix::io::{self, Errno};
use rustix::mm::{self, MapFlags, ProtFlags};

pub use self::anchor::Anchor;
pub use self::turnstile::Turnstile;
use crate::clock::Clock;
use crate::file::{File, check_size_limit};
use crate::message::{Ending, Seal};
use crate::ring::Control;

/// The capacity of a ring.
pub const RING_WORDS: usize = 64 << 10;
/// The most rings in an image, and so the most threads that it can record at once.
pub const MAX_RINGS: u32 = 1 << 16;
/// Slots start at multiples of the largest page size, so that each can be mapped by itself.
const PREFIX_BYTES: usize = 64 << 10;
pub(crate) const SLOT_BYTES: usize = PREFIX_BYTES + RING_WORDS * 8;
const READY: u64 = u64::from_le_bytes(*b"injring1");

/// A ring of the size that the format fixes.
pub type Ring<'a> = crate::ring::Ring<'a, RING_WORDS>;
/// The writing end of a [`Ring`].
pub type Producer<'a> = crate::ring::Producer<'a, RING_WORDS>;

/// What an image shares with its drainers besides records. It stays writable after the process has
/// lost the right to open files.
#[repr(C)]
pub struct Status {
    ready: AtomicU64,
    lost_events: AtomicU64,
    loss_errno: AtomicI32,
    rings: AtomicU32,
    ending: AtomicU32,
    counter: AtomicU32,
    watched: AtomicU32,
    drain_reserved: AtomicU32,
    /// The stamp of the moment at which the process was let go, or 0.
    last_stamp: AtomicU64,
    turnstile: Turnstile,
    /// See [`Status::keep_exact_until`].
    exact_until: AtomicU64,
}

impl Status {
    /// Marks a new file as ready for drainers.
    pub fn publish(&self, clock: Clock) {
        self.counter.store((clock == Clock::Counter).into(), Relaxed);
        self.ready.store(READY, Release);
    }

    /// Whether the rest of the status can be trusted.
    pub fn is_published(&self) -> bool {
        self.ready.load(Acquire) == READY
    }

    /// The clock that stamps the image's events.
    pub fn clock(&self) -> Clock {
        if self.counter.load(Relaxed) == 0 { Clock::System } else { Clock::Counter }
    }

    /// How many slots the file has.
    pub fn rings(&self) -> u32 {
        self.rings.load(Acquire).min(MAX_RINGS)
    }

    /// Announces that the file has grown to this many slots.
    pub fn set_rings(&self, count: u32) {
        self.rings.store(count, Release);
    }

    /// Counts an event that could not be recorded.
    pub fn lose(&self, cause: Errno) {
        self.lost_events.fetch_add(1, Relaxed);
        self.loss_errno.store(cause.raw_os_error(), Relaxed);
    }

    /// How many events could not be recorded.
    pub fn lost_events(&self) -> u64 {
        self.lost_events.load(Relaxed)
    }

    /// How the image has ended, or is about to.
    pub fn ending(&self) -> Ending {
        Ending::from_bits(self.ending.load(Relaxed))
    }

    /// Says how the image has ended, or is about to.
    pub fn set_ending(&self, ending: Ending) {
        self.ending.store(ending.to_bits(), Relaxed);
    }

    /// Ends the image as of now, though its process goes on. Its threads stop recording when they next look.
    pub fn let_go(&self) {
        let _ = self.ending.compare_exchange(Ending::Unknown.to_bits(), Ending::LetGo.to_bits(), Relaxed, Relaxed);
        let _ = self.last_stamp.compare_exchange(0, self.clock().now(), Release, Relaxed);
    }

    /// Whether the image has been [let go](Self::let_go), or this is a [disconnected](Slot::disconnect) copy.
    pub fn is_let_go(&self) -> bool {
        self.last_stamp().is_some() || !self.is_published()
    }

    pub(crate) fn last_stamp(&self) -> Option<u64> {
        Some(self.last_stamp.load(Acquire)).filter(|&stamp| stamp != 0)
    }

    /// Whether a launcher has taken on the draining.
    pub fn is_watched(&self) -> bool {
        self.watched.load(Relaxed) != 0
    }

    /// Says whether a launcher drains the rings, and returns whether one did.
    pub fn set_watched(&self, watched: bool) -> bool {
        self.watched.swap(watched.into(), Relaxed) != 0
    }

    /// Whether a thread whose ring is full should wait for the launcher, before it drains the ring itself.
    pub fn is_drain_reserved(&self) -> bool {
        self.drain_reserved.load(Relaxed) != 0
    }

    /// Asks the threads to leave the draining to the launcher, or no longer.
    pub fn reserve_drain(&self, reserved: bool) {
        self.drain_reserved.store(reserved.into(), Relaxed);
    }

    /// Has the records of the first thread's ring keep their exact stamps up to this one, and the record after that too.
    /// It must be called before a record goes into any other ring, or the two could change places.
    pub fn keep_exact_until(&self, stamp: u64) {
        self.exact_until.fetch_max(stamp, Release);
    }

    /// The stamp up to which the records of a ring must keep theirs exactly.
    pub(crate) fn exact_until(&self, ring: u32) -> u64 {
        Some(self.exact_until.load(Acquire)).filter(|&stamp| stamp != 0 && ring == 1).unwrap_or(u64::MAX)
    }

    /// Where the image and its launcher arrange a scan.
    pub fn turnstile(&self) -> &Turnstile {
        &self.turnstile
    }

    pub(crate) fn seal(&self, ends: Vec<u64>) -> Seal {
        let lost_events = self.lost_events.load(Relaxed);
        let loss_errno = self.loss_errno.load(Relaxed);
        Seal { ends, ending: self.ending.load(Relaxed), lost_events, loss_errno }
    }
}

#[repr(C)]
struct Prefix {
    status: Status,
    control: Control,
}

const _: () = assert!(offset_of!(Prefix, control) == 128);

/// One slot, as it lies in the file.
#[repr(C)]
pub struct Slot {
    prefix: Prefix,
    padding: [AtomicU32; (PREFIX_BYTES - size_of::<Prefix>()) / 4],
    words: [AtomicU64; RING_WORDS],
}

impl Slot {
    /// The image's status, if this is the first slot.
    pub fn status(&self) -> &Status {
        &self.prefix.status
    }

    /// The slot's ring.
    pub fn ring(&self) -> Ring<'_> {
        Ring::new(&self.prefix.control, &self.words)
    }

    /// The unused words before the ring. Readers ignore them, so the agent and the launcher may talk through them.
    pub fn padding(&self) -> &[AtomicU32] {
        &self.padding
    }

    /// Makes the status and the ring's counters zero, as in a new file. Nothing else may be using the slot.
    pub fn reset(&self) {
        // SAFETY: the prefix holds only atomic integers and padding, in a shared mapping whose bytes are all
        // initialized, and it is aligned for words.
        let words = unsafe { &*ptr::from_ref(&self.prefix).cast::<[AtomicU64; size_of::<Prefix>() / 8]>() };
        words.iter().for_each(|word| word.store(0, Release));
    }

    /// Puts private zeros in place of the file, for a process that cannot give the address up.
    ///
    /// # Safety
    ///
    /// The slot must be that of a [`MappedSlot`].
    pub unsafe fn disconnect(&self) {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::PRIVATE | MapFlags::FIXED;
        // SAFETY: the range is a mapping of its own, and zeros are a valid slot.
        let _ = unsafe { mm::mmap_anonymous(ptr::from_ref(self).cast_mut().cast(), SLOT_BYTES, access, flags) };
    }
}

/// A mapping of one slot.
pub struct MappedSlot {
    slot: NonNull<Slot>,
}

// SAFETY: the mapping belongs to no thread, and every field of a slot is atomic.
unsafe impl Send for MappedSlot {}

/// Has `map` map this many bytes. After `mlockall(MCL_FUTURE)` the kernel refuses a mapping that would pass the limit on locked
/// memory, but it lets one grow that has been unlocked.
///
/// # Safety
///
/// `map` must return a new mapping of the size that it is given, which may be grown and moved.
pub unsafe fn map_despite_lock_limit(
    bytes: usize,
    map: impl Fn(usize) -> io::Result<*mut c_void>,
) -> io::Result<*mut c_void> {
    let page = match map(bytes) {
        Err(Errno::AGAIN) => map(1)?,
        other => return other,
    };
    // SAFETY: the page is new, and nothing else knows of it.
    unsafe {
        let grown = mm::munlock(page, 1).and_then(|()| mm::mremap(page, 1, bytes, mm::MremapFlags::MAYMOVE));
        grown.inspect_err(|_| _ = mm::munmap(page, 1))
    }
}

impl MappedSlot {
    /// Grows the file by slot number `index` and maps it. The disk space is claimed first, because a
    /// write to a mapped hole on a full disk is a SIGBUS.
    pub fn create(path: &CStr, index: u32) -> io::Result<Self> {
        static ZEROS: [u8; 4096] = [0; 4096];
        if index >= MAX_RINGS {
            return Err(Errno::USERS);
        }
        let file = File::open(path, if index == 0 { OFlags::RDWR | OFlags::CREATE } else { OFlags::RDWR })?;
        let start = u64::from(index) * SLOT_BYTES as u64;
        let length = SLOT_BYTES as u64;
        check_size_limit(|| Ok(start + length))?;
        match fs::fallocate(&file, FallocateFlags::empty(), start, length) {
            Err(Errno::OPNOTSUPP) => (start..start + length).step_by(ZEROS.len()).try_for_each(|at| {
                if io::pwrite(&file, &ZEROS, at)? == ZEROS.len() { Ok(()) } else { Err(Errno::NOSPC) }
            }),
            claimed => claimed,
        }?;
        Self::map(&file, index, MapFlags::SHARED)
    }

    /// Maps a slot that another process, or another part of this one, has made.
    pub fn open(path: &CStr, index: u32) -> io::Result<Self> {
        Self::map(&File::open(path, OFlags::RDWR)?, index, MapFlags::SHARED)
    }

    /// Maps the first slot of a file that is open.
    pub fn of_file(file: &File) -> io::Result<Self> {
        Self::map(file, 0, MapFlags::SHARED)
    }

    /// Maps a slot so that nothing done to it reaches the file.
    pub(crate) fn open_to_read(path: &CStr, index: u32) -> io::Result<Self> {
        Self::map(&File::open(path, OFlags::RDONLY)?, index, MapFlags::PRIVATE)
    }

    fn map(file: &impl AsFd, index: u32, flags: MapFlags) -> io::Result<Self> {
        let start = u64::from(index) * SLOT_BYTES as u64;
        if (fs::fstat(file)?.st_size as u64) < start + SLOT_BYTES as u64 {
            return Err(Errno::NODATA);
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping, at an address that the kernel picks, of bytes that the file has.
        let memory = unsafe {
            map_despite_lock_limit(SLOT_BYTES, |bytes| mm::mmap(ptr::null_mut(), bytes, access, flags, file, start))?
        };
        // Without this, the first touch reads ahead through the whole file.
        // SAFETY: the advice changes no contents.
        let _ = unsafe { mm::madvise(memory, SLOT_BYTES, mm::Advice::Random) };
        NonNull::new(memory.cast()).map(|slot| Self { slot }).ok_or(Errno::NOMEM)
    }

    /// The slot, without a borrow of the mapping.
    ///
    /// # Safety
    ///
    /// It must not be used after the mapping is dropped.
    pub unsafe fn unbound(&self) -> &'static Slot {
        // SAFETY: the caller keeps the mapping alive while it uses the slot, and any bytes are valid atomics.
        unsafe { self.slot.as_ref() }
    }

    /// Takes the ring's pages out of the process's memory. The file keeps what is in them.
    pub fn shed(&self) {
        // SAFETY: the mapping is shared, so no contents change.
        let _ =
            unsafe { mm::madvise(self.words.as_ptr().cast_mut().cast(), RING_WORDS * 8, mm::Advice::LinuxDontNeed) };
    }

    /// [`Slot::disconnect`] for this slot.
    pub fn detach(&self) {
        // SAFETY: the slot is this mapping's.
        unsafe { self.disconnect() };
    }
}

impl Deref for MappedSlot {
    type Target = Slot;

    fn deref(&self) -> &Slot {
        // SAFETY: the slot is mapped until `self` drops, and any bytes are valid atomics.
        unsafe { self.slot.as_ref() }
    }
}

impl Drop for MappedSlot {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and no borrow of it outlives `self`.
        let _ = unsafe { mm::munmap(self.slot.as_ptr().cast(), SLOT_BYTES) };
    }
}
