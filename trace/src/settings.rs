//! The one table of settings. The agent reads them from `INJECT_<NAME>`; the launcher also from its flags.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use crate::record::MAX_STACK_DEPTH;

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
        choice(value, &[("none", Self(0)), ("all", Self::ALL)]).or_else(|| {
            let mut items = value.split(|&byte| byte == b',').filter(|item| !item.trim_ascii().is_empty());
            items.try_fold(0, |set, item| Some(set | choice(item, &names)?.0)).filter(|&set| set != 0).map(Self)
        })
    }
}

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
    pub mmap_hook_mode: MmapHookMode,
    pub scan_all_syscalls: bool,
    pub system_clock: bool,
    pub subscribers: Vec<PathBuf>,
    pub callback_timeout_s: usize,
    /// The values that were set, as they were typed, in the table's order.
    given: [Option<Vec<u8>>; TABLE.len()],
}

/// One row of the table.
pub struct Setting {
    /// Its name, in capitals.
    pub name: &'static str,
    /// Its value if none is given.
    pub default: &'static str,
    /// The values that it takes, in words.
    pub allowed: &'static str,
    /// What it does.
    pub help: &'static str,
    apply: fn(&mut Settings, &[u8]) -> Option<()>,
}

/// Every setting.
pub const TABLE: [Setting; 9] = [
    Setting {
        name: "OUTPUT",
        default: "",
        allowed: "a path",
        help: "The trace's folder, if not `inject.PROGRAM.PID`.",
        apply: |to, value| set(&mut to.output, Some((!value.is_empty()).then(|| OsStr::from_bytes(value).into()))),
    },
    Setting {
        name: "OVERWRITE",
        default: "no",
        allowed: "yes or no",
        help: "Replace another run's trace in that folder.",
        apply: |to, value| set(&mut to.overwrite, yes_or_no(value)),
    },
    Setting {
        name: "EVENTS",
        default: "all",
        allowed: "all, none, or a list of heap, map, module and gpu",
        help: "What to record.",
        apply: |to, value| set(&mut to.events, Events::parse(value)),
    },
    Setting {
        name: "STACK_DEPTH",
        default: "64",
        allowed: "a number from 0 to 1024",
        help: "Frames kept for each allocation and mapping.",
        apply: |to, value| set(&mut to.stack_depth, number(value).filter(|&depth| depth <= MAX_STACK_DEPTH)),
    },
    Setting {
        name: "MMAP_HOOK_MODE",
        default: "patch",
        allowed: "patch (or bistro), reloc or none",
        help: "How mapping calls are caught.",
        apply: |to, value| {
            use MmapHookMode as Mode;
            let modes = [("patch", Mode::Patch), ("bistro", Mode::Patch), ("reloc", Mode::Reloc), ("none", Mode::None)];
            set(&mut to.mmap_hook_mode, choice(value, &modes))
        },
    },
    Setting {
        name: "SCAN_SYSCALLS",
        default: "libc",
        allowed: "libc or all",
        help: "Patch the memory system calls in libc and the loader, or in every module.",
        apply: |to, value| set(&mut to.scan_all_syscalls, choice(value, &[("libc", false), ("all", true)])),
    },
    Setting {
        name: "CLOCK",
        default: "auto",
        allowed: "auto or system",
        help: "Stamp events with the CPU's counter where the kernel trusts it, or always with the system clock.",
        apply: |to, value| set(&mut to.system_clock, choice(value, &[("auto", false), ("system", true)])),
    },
    Setting {
        name: "SUBSCRIBER",
        default: "",
        allowed: "paths with colons between them, where \\: is a colon in a path",
        help: "Libraries to load into the program as subscribers.",
        apply: |to, value| set(&mut to.subscribers, Some(split_paths(value))),
    },
    Setting {
        name: "CALLBACK_TIMEOUT",
        default: "0",
        allowed: "a number of seconds, or 0 for never",
        help: "Print the stack of a subscriber's callback that runs this long.",
        apply: |to, value| set(&mut to.callback_timeout_s, number(value)),
    },
];

/// The table, for people.
pub fn describe() -> String {
    let rows = TABLE.map(|row| {
        let default = if row.default.is_empty() { String::new() } else { format!(" [default: {}]", row.default) };
        format!("  {:<18}{}\n{:20}Takes {}{default}\n", row.name, row.help, "", row.allowed)
    });
    format!("Settings, read from {PREFIX}NAME:\n{}", rows.concat())
}

fn split_paths(list: &[u8]) -> Vec<PathBuf> {
    let (mut paths, mut bytes) = (vec![Vec::new()], list.trim_ascii().iter().copied().peekable());
    while let Some(byte) = bytes.next() {
        match (byte, paths.last_mut()) {
            (b':', _) | (_, None) => paths.push(Vec::new()),
            (_, Some(path)) => path.push(bytes.next_if(|next| byte == b'\\' && b":\\".contains(next)).unwrap_or(byte)),
        }
    }
    paths.iter().filter(|path| !path.is_empty()).map(|path| OsStr::from_bytes(path).into()).collect()
}

/// The value for a setting that takes these paths.
pub fn join_paths(paths: &[PathBuf]) -> Vec<u8> {
    let escape = |&byte: &u8| [b'\\', byte].into_iter().skip(usize::from(!b":\\".contains(&byte)));
    paths.iter().flat_map(|path| path.as_os_str().as_bytes().iter().flat_map(escape).chain([b':'])).collect()
}

fn set<T>(field: &mut T, value: Option<T>) -> Option<()> {
    value.map(|value| *field = value)
}

fn choice<T: Copy>(value: &[u8], choices: &[(&str, T)]) -> Option<T> {
    choices.iter().find(|(name, _)| value.trim_ascii().eq_ignore_ascii_case(name.as_bytes())).map(|&(_, value)| value)
}

fn yes_or_no(value: &[u8]) -> Option<bool> {
    let any_of = |words: [&str; 5], meaning: bool| choice(value, &words.map(|word| (word, meaning)));
    any_of(["y", "yes", "on", "true", "1"], true).or_else(|| any_of(["n", "no", "off", "false", "0"], false))
}

fn number(value: &[u8]) -> Option<usize> {
    str::from_utf8(value).ok()?.trim().parse().ok()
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
            mmap_hook_mode: MmapHookMode::None,
            scan_all_syscalls: false,
            system_clock: false,
            subscribers: Vec::new(),
            callback_timeout_s: 0,
            given: Default::default(),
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
