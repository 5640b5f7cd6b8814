//! The one table of settings. The agent reads them from `INJECT_<NAME>`; the launcher also from its flags.
//!
//! The `table` has a row for each, which reads `values` of several `kinds`. `explain` puts settings into words.

mod explain;
mod glob;
mod kinds;
mod table;
mod values;

use std::collections::BTreeMap;
use std::path::PathBuf;

use trace::record::Events;

pub use self::explain::{SettingError, describe, strangers};
pub use self::glob::Glob;
pub use self::kinds::{Backtracer, Level, MmapHookMode, Pinning, Rate, list_events, parse_events};
pub use self::table::{Flag, Setting, TABLE};
pub use self::values::{duration_ns, join_paths, size};

/// What comes before a setting's name in the environment.
pub const PREFIX: &str = "INJECT_";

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

/// The value of every setting. [`TABLE`] describes them.
#[derive(Clone, Debug, Default, PartialEq)]
#[allow(missing_docs)]
pub struct Values {
    pub output: Option<PathBuf>,
    pub overwrite: bool,
    pub events: Events,
    /// `EVENTS=no`.
    pub is_off: bool,
    pub stack_depth: usize,
    pub save_symbols: bool,
    pub debug_folders: Vec<PathBuf>,
    /// The [view of the file system](crate::symbols::saved::file_system_view) of the launcher that began the run. It comes
    /// with the handoff, and has no row.
    pub launchers_view: Option<u64>,
    pub sample_bytes: u64,
    pub sample_seed: usize,
    pub aggregate: bool,
    pub leaks: bool,
    /// 0 if there is no limit.
    pub max_trace_bytes: u64,
    pub residency: bool,
    /// 0 if there is no limit.
    pub duration_ns: u64,
    pub ring_budget_bytes: u64,
    pub summary_budget_bytes: u64,
    pub ring_folder: Option<PathBuf>,
    pub python_frames: bool,
    pub python_objects: bool,
    pub tensors: bool,
    pub functions: Vec<Glob>,
    pub functions_with_values: Vec<Glob>,
    pub string_length: usize,
    pub not_functions: Vec<Glob>,
    pub call_depth: usize,
    pub min_duration_ns: u64,
    pub off_cpu: bool,
    pub record_calls: bool,
    pub toggle_signal: Option<i32>,
    pub vt_hooks: Option<PathBuf>,
    pub vt_hooks_prefix: String,
    pub mmap_hook_mode: MmapHookMode,
    pub scan_all_syscalls: bool,
    pub malloc_hooks: bool,
    pub malloc_reloc: bool,
    pub cuda_patch: bool,
    pub cuda_reloc: bool,
    pub dlopen_process_rpath: bool,
    pub alloc_align: usize,
    pub dynamic_mmap_threshold: bool,
    pub subscribers: Vec<PathBuf>,
    pub pinning: Pinning,
    pub system_clock: bool,
    pub counter_rate: Rate,
    pub counter_tolerance: f64,
    pub log_level: Level,
    pub verbose_env: bool,
    pub backtrace: bool,
    pub backtrace_types: Vec<Backtracer>,
    pub backtrace_signal: Option<i32>,
    pub freeze_on_error: bool,
    pub freeze_signal: Option<i32>,
    /// Bit `n - 1` is for signal `n`.
    pub uncaught_signals: u64,
    pub callback_timeout_s: usize,
    pub temporary_folder: Option<PathBuf>,
}

/// The [`Values`], and how they were given.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    values: Values,
    /// The settings that were set, by their index in the table.
    given: BTreeMap<usize, Given>,
}

#[derive(Clone, Debug, PartialEq)]
struct Given {
    /// The value as it was typed.
    text: Vec<u8>,
    /// Whether it came from the environment, and not from the command line.
    by_variable: bool,
}

impl std::ops::Deref for Settings {
    type Target = Values;

    #[inline(always)]
    fn deref(&self) -> &Values {
        &self.values
    }
}

impl Default for Settings {
    fn default() -> Self {
        let mut values = Values::default();
        for row in TABLE {
            (row.apply)(&mut values, row.default.as_bytes()).expect("a default is a valid value");
        }
        Self { values, given: BTreeMap::new() }
    }
}

impl Settings {
    /// Sets a setting, by its name in any case, with or without the [`PREFIX`].
    pub fn set(&mut self, name: &str, value: &[u8]) -> Result<(), SettingError> {
        let spelling = name.trim().to_ascii_uppercase().replace('-', "_");
        let spelling = spelling.strip_prefix(PREFIX).unwrap_or(&spelling);
        let index = TABLE.iter().position(|row| row.name == spelling);
        self.take(index.ok_or_else(|| SettingError::Unknown(name.into()))?, value, false)
    }

    /// Applies a value to the setting at this index of the table. A setting that is set again keeps its first origin.
    fn take(&mut self, index: usize, value: &[u8], by_variable: bool) -> Result<(), SettingError> {
        let Setting { name, allowed, apply, .. } = TABLE[index];
        let refusal = || SettingError::BadValue { name, value: String::from_utf8_lossy(value).into(), allowed };
        apply(&mut self.values, value).ok_or_else(refusal)?;
        self.given.entry(index).or_insert(Given { text: Vec::new(), by_variable }).text = value.to_vec();
        Ok(())
    }

    /// Takes each setting that has no value yet from the environment, where an empty variable counts
    /// as unset. Returns the values that it had to leave out.
    pub fn fill_from<'a>(&mut self, variable: impl Fn(&str) -> Option<&'a [u8]>) -> Vec<SettingError> {
        let take = |(index, row): (usize, &Setting)| {
            let value = variable(&format!("{PREFIX}{}", row.name)).filter(|value| !value.trim_ascii().is_empty())?;
            (!self.given.contains_key(&index)).then(|| self.take(index, value, true).err())?
        };
        TABLE.iter().enumerate().filter_map(take).collect()
    }

    pub(crate) fn set_launchers_view(&mut self, view: Option<u64>) {
        self.values.launchers_view = view;
    }

    /// Turns off the settings that apply only to a process that is recorded.
    pub fn without_trace(self) -> Self {
        let values = Values {
            events: Events::default(),
            python_frames: false,
            python_objects: false,
            tensors: false,
            leaks: false,
            subscribers: Vec::new(),
            vt_hooks: None,
            toggle_signal: None,
            sample_bytes: 0,
            backtrace: false,
            backtrace_signal: None,
            freeze_on_error: false,
            freeze_signal: None,
            alloc_align: 0,
            ..self.values
        };
        Self { values, ..self }
    }

    /// The globs that choose functions to record: those of `FUNCTION`, and then those of `ARGS`.
    pub fn function_globs(&self) -> impl Iterator<Item = &Glob> {
        self.functions.iter().chain(&self.functions_with_values)
    }

    /// The families of events that are asked for, and that some mechanism catches.
    pub fn caught_events(&self) -> Events {
        let missed = [
            (Events::HEAP, !self.malloc_hooks && !self.malloc_reloc),
            (Events::MAP, self.mmap_hook_mode == MmapHookMode::None),
            (Events::GPU, !self.cuda_patch && !self.cuda_reloc),
        ];
        let asked = self.events.0
            | (u32::from(self.python_objects) * Events::PYTHON.0)
            | (u32::from(self.tensors) * Events::TENSOR.0);
        Events(missed.iter().filter(|(_, is_missed)| *is_missed).fold(asked, |set, (family, _)| set & !family.0))
    }

    /// The names and values that were set.
    pub(crate) fn given(&self) -> impl Iterator<Item = (&'static str, &[u8])> {
        self.given.iter().map(|(&index, given)| (TABLE[index].name, &given.text[..]))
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
