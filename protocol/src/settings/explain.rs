//! Puts settings into words: the table, their values, and what is wrong with them.

use trace::record::Events;

use super::{Given, MmapHookMode, PREFIX, Setting, Settings, TABLE};

/// The table, for people.
pub fn describe() -> String {
    let rows = TABLE.iter().map(|row| {
        let default = if row.default.is_empty() { String::new() } else { format!(" [default: {}]", row.default) };
        format!("  {}\n      {}\n      Takes {}{default}\n", row.name, row.help, row.allowed)
    });
    format!("Settings, read from {PREFIX}NAME:\n{}", String::from_iter(rows))
}

/// A hint for a name that no setting has: the most similar one, or where to find the list.
fn guess(name: &str) -> String {
    let name = name.trim().to_ascii_uppercase();
    let name = name.strip_prefix(PREFIX).unwrap_or(&name);
    let likeness =
        TABLE.iter().map(|row| (strsim::jaro_winkler(&name[..name.floor_char_boundary(64)], row.name), row.name));
    match likeness.max_by(|(one, _), (other, _)| one.total_cmp(other)) {
        Some((0.8.., nearest)) => format!("did you mean {PREFIX}{nearest}?"),
        _ => "inject-info --params lists them".into(),
    }
}

/// A warning for each of these variables that looks like a setting, and is none.
pub fn strangers<'a>(names: impl IntoIterator<Item = &'a [u8]>) -> Vec<String> {
    let is_stranger = |name: &&[u8]| {
        let Some((start, rest)) = name.split_at_checked(PREFIX.len()) else { return false };
        let is_known = TABLE.iter().any(|row| row.name.as_bytes() == rest) && start == PREFIX.as_bytes();
        start.eq_ignore_ascii_case(PREFIX.as_bytes()) && !is_known && rest != b"HANDOFF"
    };
    let warn = |name: &[u8]| SettingError::Unknown(String::from_utf8_lossy(name).into()).to_string();
    names.into_iter().filter(is_stranger).map(warn).collect()
}

/// Why a setting was refused.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum SettingError {
    /// No setting has this name.
    #[error("there is no setting {0:?}; {way_out}", way_out = guess(.0))]
    Unknown(String),
    /// The value is not one that the setting takes.
    #[error("{name} cannot be {value:?}: it takes {allowed}")]
    #[allow(missing_docs)]
    BadValue { name: &'static str, value: String, allowed: &'static str },
}

impl Settings {
    /// Each row, with its value and where that came from.
    pub fn current(&self) -> impl Iterator<Item = (&'static Setting, String, &'static str)> {
        TABLE.iter().enumerate().map(|(index, row)| match self.given.get(&index) {
            Some(Given { text, by_variable }) => {
                let origin = if *by_variable { "environment" } else { "command line" };
                (row, String::from_utf8_lossy(text.trim_ascii()).into(), origin)
            }
            None => (row, row.default.into(), "default"),
        })
    }

    /// The lines that this rank prints for `VERBOSEENV`.
    pub fn listing(&self, rank: Option<u32>) -> Vec<String> {
        let rows = self.current().filter(|_| self.verbose_env && rank.unwrap_or(0) == 0);
        rows.map(|(row, value, origin)| format!("{PREFIX}{}={} ({origin})", row.name, value.escape_debug())).collect()
    }

    /// Why `LEAKS` cannot work with the other settings, if it is set and cannot.
    pub fn obstacle_to_scan(&self) -> Option<&'static str> {
        let caught = self.caught_events();
        let obstacles = [
            (self.sample_bytes != 0, "it cannot follow pointers through the blocks that --sample leaves out"),
            (
                !caught.contains(Events::HEAP) || !self.malloc_hooks,
                "it needs every heap event, and those are turned off",
            ),
            (
                !caught.contains(Events::MAP) || self.mmap_hook_mode != MmapHookMode::Patch,
                "it needs every map event to tell the allocator's memory from the program's, and those are turned off",
            ),
            (self.stack_depth == 0, "it needs call stacks to know the loader's blocks, and --stack-depth is 0"),
        ];
        obstacles.into_iter().find(|&(applies, _)| applies && self.leaks).map(|(_, obstacle)| obstacle)
    }

    /// Warnings about values that are accepted, but deprecated or without effect.
    pub fn remarks(&self) -> Vec<String> {
        let remarks = [
            (
                self.given().any(|(name, _)| name == "CUDA_RELOC"),
                "CUDA_RELOC is deprecated; use CUDA_HOOK_MODE=patch,reloc",
            ),
            (
                !self.dlopen_process_rpath,
                "DLOPEN_PROCESS_RPATH=no has no effect: the caller's search path is always kept",
            ),
        ];
        remarks.into_iter().filter(|&(applies, _)| applies).map(|(_, remark)| remark.into()).collect()
    }
}
