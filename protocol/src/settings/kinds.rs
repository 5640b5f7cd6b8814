//! The enums that some settings have as their values.

use trace::record::Events;

use super::values::{bits, choice, yes_or_no};

const FAMILIES: [(&str, Events); 4] =
    [("heap", Events::HEAP), ("map", Events::MAP), ("module", Events::MODULE), ("gpu", Events::GPU)];

/// Reads a list of families of events, as `EVENTS` takes it.
pub fn parse_events(value: &[u8]) -> Option<Events> {
    choice(value, &[("none", Events(0)), ("all", Events::ALL)])
        .or_else(|| yes_or_no(value).map(|yes| if yes { Events::ALL } else { Events(0) }))
        .or_else(|| bits(value, &FAMILIES.map(|(name, family)| (name, family.0))).map(Events))
}

/// Writes such a list.
pub fn list_events(events: Events) -> String {
    let names = Vec::from_iter(FAMILIES.iter().filter(|&&(_, family)| events.contains(family)).map(|&(name, _)| name));
    if names.is_empty() { "none".into() } else { names.join(",") }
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
