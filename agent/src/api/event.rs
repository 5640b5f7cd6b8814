//! What subscribers are told.

use std::ffi::OsStr;
use std::ops::BitOr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use super::GpuMemory;
use crate::subscribe::abi;

/// A set of kinds of [`Event`]. Join them with `|`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Events(pub(crate) u32);

impl Events {
    /// [`Event::Alloc`] and [`Event::AllocFailed`].
    pub const ALLOC: Self = Self(abi::ALLOC | abi::ALLOC_FAILED);
    /// [`Event::Free`].
    pub const FREE: Self = Self(abi::FREE);
    /// [`Event::Map`].
    pub const MAP: Self = Self(abi::MAP);
    /// [`Event::Unmap`].
    pub const UNMAP: Self = Self(abi::UNMAP);
    /// [`Event::Protect`].
    pub const PROTECT: Self = Self(abi::PROTECT);
    /// [`Event::Load`] and [`Event::Unload`].
    pub const MODULES: Self = Self(abi::LOAD | abi::UNLOAD);
    /// [`Event::Enter`] and [`Event::Exit`], for regions and for the functions that `inject-run -F` has chosen.
    pub const FUNCTIONS: Self = Self(abi::ENTER | abi::EXIT);
    /// [`Event::GpuAlloc`], and the four others for GPUs.
    pub const GPU: Self = Self(abi::GPU_KINDS);
    /// All that happens to heap blocks.
    pub const HEAP: Self = Self(Self::ALLOC.0 | Self::FREE.0);
    /// All that happens to ranges.
    pub const MAPPINGS: Self = Self(abi::MAP | abi::UNMAP | abi::PROTECT);

    /// Every kind that this release has.
    pub const ALL: Self = Self(Self::HEAP.0 | Self::MAPPINGS.0 | Self::MODULES.0 | Self::FUNCTIONS.0 | Self::GPU.0);

    /// Whether this set has every kind that `other` has.
    ///
    /// ```
    /// use inject_agent::Events;
    ///
    /// assert!(Events::ALL.contains(Events::HEAP | Events::UNMAP));
    /// assert!(!Events::FREE.contains(Events::HEAP));
    /// ```
    pub fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    /// Whether the two have a kind in common.
    pub fn intersects(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }
}

impl BitOr for Events {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// Something that happens in a process. `call` is its cause: a function such as `malloc`, or a
/// system call such as `madvise`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A block has been allocated.
    #[non_exhaustive]
    Alloc {
        /// The function.
        call: &'static str,
        /// The block.
        address: usize,
        /// The size that was asked for.
        size: usize,
    },
    /// An allocation has failed.
    #[non_exhaustive]
    AllocFailed {
        /// The function.
        call: &'static str,
        /// The size that was asked for.
        size: usize,
        /// A block whose [`Event::Free`] is taken back, because `realloc` has left it as it was.
        kept: Option<usize>,
    },
    /// A block is about to be freed or reallocated.
    #[non_exhaustive]
    Free {
        /// The function.
        call: &'static str,
        /// The block.
        address: usize,
        /// The size that was asked for it, where that is known: in a launcher's records if its allocation was recorded,
        /// and in a callback if the function is told it, as C++'s sized `operator delete` is.
        size: Option<usize>,
    },
    /// A range has been mapped.
    #[non_exhaustive]
    Map {
        /// The system call; or `existing` in a replay, or `external` if the host has reported it.
        call: &'static str,
        /// Its start.
        address: usize,
        /// Its length, as it was asked for.
        size: usize,
    },
    /// A range is about to lose its pages. If the call then fails, they stay.
    #[non_exhaustive]
    Unmap {
        /// The system call, or `external` if the host has reported it.
        call: &'static str,
        /// Its start.
        address: usize,
        /// Its length, as it was asked for.
        size: usize,
        /// Whether only the pages go, as with `madvise`.
        stays_mapped: bool,
    },
    /// A range's protection has changed.
    #[non_exhaustive]
    Protect {
        /// Its start.
        address: usize,
        /// Its length, as it was asked for.
        size: usize,
        /// The new `PROT_READ`, `PROT_WRITE` and `PROT_EXEC` bits.
        prot: i32,
    },
    /// A library is in memory, and its constructors are about to run.
    #[non_exhaustive]
    Load {
        /// Its file.
        path: PathBuf,
    },
    /// A library is about to be unmapped.
    #[non_exhaustive]
    Unload {
        /// Its file.
        path: PathBuf,
    },
    /// A function or a region has been entered.
    #[non_exhaustive]
    Enter {
        /// Its name, demangled.
        function: &'static str,
        /// The integers and pointers that came in registers. A trace does not keep them.
        arguments: Option<[usize; 6]>,
    },
    /// That call is over. A callback also gets this, in place of the real one, when the call's coroutine is suspended.
    #[non_exhaustive]
    Exit {
        /// Its name, demangled.
        function: &'static str,
        /// The integer or pointer that it has returned, unless it was unwound. A trace does not keep it.
        result: Option<usize>,
    },
    /// GPU memory has been allocated. This also takes back an [`Event::GpuFree`] whose call has left it as it was.
    GpuAlloc(GpuMemory),
    /// GPU memory is about to be freed, perhaps along with its context.
    GpuFree(GpuMemory),
    /// An allocation has failed, with this error of CUDA's.
    GpuAllocFailed(GpuMemory, i32),
    /// `cuMemMap` has put memory behind a range. A trace does not keep this.
    GpuMap(GpuMemory),
    /// `cuMemUnmap` is about to take it away. A trace does not keep this.
    GpuUnmap(GpuMemory),
}

/// The name in an event from the dispatcher.
///
/// # Safety
///
/// The event must be from the dispatcher. A name that is a path must not be used after the event; any other lasts for ever.
#[inline(always)]
pub unsafe fn name_of<'a>(raw: &abi::Event) -> &'a [u8] {
    // SAFETY: the dispatcher gives every event a name of that length.
    unsafe { std::slice::from_raw_parts(raw.name.cast(), raw.name_length) }
}

impl Event {
    /// # Safety
    ///
    /// The event must be from the dispatcher.
    #[inline(always)]
    pub(crate) unsafe fn from_raw(raw: &abi::Event) -> Option<Self> {
        let abi::Event { address, size, detail, .. } = *raw;
        // SAFETY: it is used only for the kinds whose name is a function's, which is UTF-8 and lasts for ever.
        let call = || unsafe { str::from_utf8_unchecked(name_of(raw)) };
        // SAFETY: the name is copied while the event is valid.
        let path = || OsStr::from_bytes(unsafe { name_of(raw) }).into();
        Some(match raw.kind {
            abi::ALLOC => Self::Alloc { call: call(), address, size },
            abi::ALLOC_FAILED => Self::AllocFailed { call: call(), size, kept: (address != 0).then_some(address) },
            abi::FREE => Self::Free { call: call(), address, size: (size != 0).then_some(size) },
            abi::MAP => Self::Map { call: call(), address, size },
            abi::UNMAP => Self::Unmap { call: call(), address, size, stays_mapped: detail != 0 },
            abi::PROTECT => Self::Protect { address, size, prot: detail as i32 },
            abi::LOAD => Self::Load { path: path() },
            abi::UNLOAD => Self::Unload { path: path() },
            abi::ENTER => Self::Enter { function: call(), arguments: (address != 0).then_some(raw.arguments) },
            abi::EXIT => Self::Exit { function: call(), result: (raw.settled != 0).then_some(raw.result) },
            abi::GPU_ALLOC => Self::GpuAlloc(GpuMemory::from_raw(call(), raw)?),
            abi::GPU_FREE => Self::GpuFree(GpuMemory::from_raw(call(), raw)?),
            abi::GPU_ALLOC_FAILED => Self::GpuAllocFailed(GpuMemory::from_raw(call(), raw)?, raw.error),
            abi::GPU_MAP => Self::GpuMap(GpuMemory::from_raw(call(), raw)?),
            abi::GPU_UNMAP => Self::GpuUnmap(GpuMemory::from_raw(call(), raw)?),
            _ => return None,
        })
    }

    /// The set that has its kind.
    pub fn kind(&self) -> Events {
        match self {
            Self::Alloc { .. } | Self::AllocFailed { .. } => Events::ALLOC,
            Self::Free { .. } => Events::FREE,
            Self::Map { .. } => Events::MAP,
            Self::Unmap { .. } => Events::UNMAP,
            Self::Protect { .. } => Events::PROTECT,
            Self::Load { .. } | Self::Unload { .. } => Events::MODULES,
            Self::Enter { .. } | Self::Exit { .. } => Events::FUNCTIONS,
            Self::GpuAlloc(_) | Self::GpuFree(_) | Self::GpuAllocFailed(..) | Self::GpuMap(_) | Self::GpuUnmap(_) => {
                Events::GPU
            }
        }
    }
}
