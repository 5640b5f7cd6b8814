//! The types of the settings that have one of their own.

use super::values::{bits, choice, yes_or_no};

/// A set of families of events.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Events(pub u32);

impl Events {
    /// Allocations and frees.
    pub const HEAP: Self = Self(1);
    /// Changes to the address space.
    pub const MAP: Self = Self(2);
    /// Libraries loaded and unloaded.
    pub const MODULE: Self = Self(4);
    /// Allocations on a GPU.
    pub const GPU: Self = Self(8);
    const ALL: Self = Self(15);

    /// Whether `family` is in the set.
    pub fn contains(self, family: Self) -> bool {
        self.0 & family.0 != 0
    }

    pub(super) fn parse(value: &[u8]) -> Option<Self> {
        let names = [("heap", Self::HEAP), ("map", Self::MAP), ("module", Self::MODULE), ("gpu", Self::GPU)];
        choice(value, &[("none", Self(0)), ("all", Self::ALL)])
            .or_else(|| yes_or_no(value).map(|yes| if yes { Self::ALL } else { Self(0) }))
            .or_else(|| bits(value, &names.map(|(name, family)| (name, family.0))).map(Self))
    }
}

/// How mapping calls are caught.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MmapHookMode {
    /// At the system-call instruction.
    #[default]
    Patch,
    /// At each module's imports.
    Reloc,
    /// Not at all.
    None,
}

/// How a library is kept loaded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Pinning {
    #[default]
    Lazy,
    Now,
    None,
}

/// Where the rate of the CPU's counter comes from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Rate {
    #[default]
    Measured,
    CpuInfo,
    Hertz(u64),
}

/// A way to get a backtrace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Backtracer {
    BuiltIn,
    Gdb,
}

/// How much is said on stderr.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum Level {
    Error,
    #[default]
    Warn,
    Info,
    Debug,
}

impl Level {
    /// UCX's further names are taken for the nearest level.
    pub(super) fn parse(value: &[u8]) -> Option<Self> {
        use Level::*;
        let own = [("error", Error), ("warn", Warn), ("info", Info), ("debug", Debug)];
        let others = [("fatal", Error), ("warning", Warn), ("diag", Info), ("trace", Debug)];
        choice(value, &own).or_else(|| choice(value, &others))
    }
}
