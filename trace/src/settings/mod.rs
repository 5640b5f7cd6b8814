//! The one table of settings. The agent reads them from `INJECT_<NAME>`; the launcher also from its flags.

mod glob;
mod table;
mod values;

use std::path::PathBuf;

pub use self::glob::Glob;
pub use self::table::{Setting, TABLE};
use self::values::choice;
pub use self::values::join_paths;

/// What comes before a setting's name in the environment.
pub const PREFIX: &str = "INJECT_";

/// A set of families of events.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

    fn parse(value: &[u8]) -> Option<Self> {
        let names = [("heap", Self::HEAP), ("map", Self::MAP), ("module", Self::MODULE), ("gpu", Self::GPU)];
        choice(value, &[("none", Self(0)), ("all", Self::ALL)])
            .or_else(|| values::bits(value, &names.map(|(name, family)| (name, family.0))).map(Self))
    }
}

/// What a library of VampirTrace hooks may define, after its prefix and an underscore.
pub const VT_HOOK_NAMES: [&str; 10] = [
    "open",
    "close",
    "reset",
    "close_by_signal",
    "close_on_signal",
    "def_region",
    "enter",
    "exit",
    "vt_trace_on",
    "vt_trace_off",
];

/// How mapping calls are caught.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MmapHookMode {
    /// At the system-call instruction.
    Patch,
    /// At each module's imports.
    Reloc,
    /// Not at all.
    None,
}

/// The value of every setting. [`TABLE`] describes them.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Settings {
    pub output: Option<PathBuf>,
    pub overwrite: bool,
    pub events: Events,
    pub stack_depth: usize,
    pub functions: Vec<Glob>,
    pub not_functions: Vec<Glob>,
    pub call_depth: usize,
    pub min_duration_ns: u64,
    pub record_calls: bool,
    pub toggle_signal: Option<i32>,
    pub vt_hooks: Option<PathBuf>,
    pub vt_hooks_prefix: String,
    pub mmap_hook_mode: MmapHookMode,
    pub cuda_patch: bool,
    pub cuda_reloc: bool,
    pub scan_all_syscalls: bool,
    pub system_clock: bool,
    pub subscribers: Vec<PathBuf>,
    pub callback_timeout_s: usize,
    /// The values that were set, as they were typed, in the table's order.
    given: [Option<Vec<u8>>; TABLE.len()],
}

/// The table, for people.
pub fn describe() -> String {
    let rows = TABLE.map(|row| {
        let default = if row.default.is_empty() { String::new() } else { format!(" [default: {}]", row.default) };
        format!("  {:<18}{}\n{:20}Takes {}{default}\n", row.name, row.help, "", row.allowed)
    });
    format!("Settings, read from {PREFIX}NAME:\n{}", rows.concat())
}

/// A setting that cannot be taken.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum SettingError {
    /// No setting has this name.
    #[error("there is no setting {0:?}; the settings are {names}", names = TABLE.map(|row| row.name).join(", "))]
    Unknown(String),
    /// The value is not one that the setting takes.
    #[error("{name} cannot be {value:?}: it takes {allowed}")]
    #[allow(missing_docs)]
    BadValue { name: &'static str, value: String, allowed: &'static str },
}

impl Default for Settings {
    fn default() -> Self {
        let mut settings = Self {
            output: None,
            overwrite: false,
            events: Events(0),
            stack_depth: 0,
            functions: Vec::new(),
            not_functions: Vec::new(),
            call_depth: 0,
            min_duration_ns: 0,
            record_calls: false,
            toggle_signal: None,
            vt_hooks: None,
            vt_hooks_prefix: String::new(),
            mmap_hook_mode: MmapHookMode::None,
            cuda_patch: false,
            cuda_reloc: false,
            scan_all_syscalls: false,
            system_clock: false,
            subscribers: Vec::new(),
            callback_timeout_s: 0,
            given: [const { None }; _],
        };
        for row in &TABLE {
            (row.apply)(&mut settings, row.default.as_bytes()).expect("a default is a valid value");
        }
        settings
    }
}

impl Settings {
    /// Sets one, by its name in any case, with or without the [`PREFIX`].
    pub fn set(&mut self, name: &str, value: &[u8]) -> Result<(), SettingError> {
        let spelling = name.trim().to_ascii_uppercase().replace('-', "_");
        let spelling = spelling.strip_prefix(PREFIX).unwrap_or(&spelling);
        let index =
            TABLE.iter().position(|row| row.name == spelling).ok_or_else(|| SettingError::Unknown(name.into()))?;
        let Setting { name, allowed, apply, .. } = TABLE[index];
        let refusal = || SettingError::BadValue { name, value: String::from_utf8_lossy(value).into(), allowed };
        apply(self, value).ok_or_else(refusal)?;
        self.given[index] = Some(value.to_vec());
        Ok(())
    }

    /// Takes each setting that has no value yet from the environment, where an empty variable counts
    /// as unset. Returns the values that it had to leave out.
    pub fn fill_from<'a>(&mut self, variable: impl Fn(&str) -> Option<&'a [u8]>) -> Vec<SettingError> {
        let unset: Vec<_> =
            TABLE.iter().zip(&self.given).filter(|(_, given)| given.is_none()).map(|(row, _)| row).collect();
        let mut take = |row: &Setting| {
            let value = variable(&format!("{PREFIX}{}", row.name)).filter(|value| !value.trim_ascii().is_empty())?;
            self.set(row.name, value).err()
        };
        unset.into_iter().filter_map(&mut take).collect()
    }

    /// The families that are asked for, and that some mechanism catches.
    pub fn caught_events(&self) -> Events {
        let missed = [
            (Events::MAP, self.mmap_hook_mode == MmapHookMode::None),
            (Events::GPU, !self.cuda_patch && !self.cuda_reloc),
        ];
        Events(
            missed.iter().filter(|(_, is_missed)| *is_missed).fold(self.events.0, |set, (family, _)| set & !family.0),
        )
    }

    /// The names and values that were set.
    pub(crate) fn given(&self) -> impl Iterator<Item = (&'static str, &[u8])> {
        TABLE.iter().zip(&self.given).filter_map(|(row, value)| Some((row.name, value.as_deref()?)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_read_the_same_in_any_case_and_spacing() {
        let mut settings = Settings::default();
        for (name, value) in [
            ("events", " Heap , MAP,\r\n"),
            ("Inject_Mmap_Hook_Mode ", "RELOC\r"),
            ("stack-depth", " 7 "),
            ("overwrite", "On"),
        ] {
            settings.set(name, value.as_bytes()).unwrap();
        }
        assert_eq!(
            (settings.events, settings.mmap_hook_mode, settings.stack_depth, settings.overwrite),
            (Events(3), MmapHookMode::Reloc, 7, true)
        );
    }

    #[test]
    fn a_bad_value_is_named_and_changes_nothing() {
        for (name, value) in [("STACK_DEPTH", "1025"), ("STACK_DEPTH", "-1"), ("EVENTS", "heap,none"), ("EVENTS", ",")]
        {
            let mut settings = Settings::default();
            let message = settings.set(name, value.as_bytes()).unwrap_err().to_string();
            assert!(message.starts_with(&format!("{name} cannot be \"{value}\": it takes ")), "{message}");
            assert_eq!(settings, Settings::default());
        }
    }

    #[test]
    fn a_flag_overrides_its_variable_even_a_bad_one() {
        let mut settings = Settings::default();
        settings.set("STACK_DEPTH", b"3").unwrap();
        let refused = settings.fill_from(|name| match name {
            "INJECT_STACK_DEPTH" => Some(b"many"),
            "INJECT_CLOCK" => Some(b"system"),
            _ => None,
        });
        assert_eq!((refused, settings.stack_depth, settings.system_clock), (vec![], 3, true));
    }
}
