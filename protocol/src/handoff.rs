//! Carries the agent and its settings across an exec, in two variables at the end of the environment.
//!
//! The first is a second `LD_PRELOAD`, which the loader prefers to an earlier one. The agent removes
//! both before the program runs, so the program sees the environment that it was given.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;

use crate::settings::Settings;
use crate::symbols::saved::file_system_view;
use trace::folder::Folder;

/// The folder beside an unpacked `libagent.so` in which agents keep what they have learnt of modules' code.
pub const JUMP_CACHE_FOLDER: &str = "jumps";

/// The start of the first variable.
pub const PRELOAD: &[u8] = b"LD_PRELOAD=";
/// The start of the second variable.
pub const SETTINGS: &[u8] = b"INJECT_HANDOFF=";
/// The name of the one item in it that is no setting.
const LAUNCHERS_VIEW: &str = "VIEW";

/// Whether `LD_PRELOAD` can hold a path. The loader splits at spaces and colons, and expands what follows a `$`.
pub fn can_preload(path: &[u8]) -> bool {
    !path.iter().any(|byte| b" :$".contains(byte))
}

/// The first variable: the agent, ahead of `theirs`, which is the program's own value of `LD_PRELOAD`.
pub fn preload_entry(agent: &[u8], theirs: Option<&[u8]>) -> CString {
    let separator: &[u8] = if theirs.is_some() { b":" } else { b"" };
    CString::new([PRELOAD, agent, separator, theirs.unwrap_or_default()].concat()).unwrap_or_default()
}

/// Who made the handoff.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sender {
    /// The launcher, for the first process of a run.
    Launcher = b'L' as isize,
    /// A recorded process of a run with a bare preload. Its trace announces the exec.
    Agent = b'A' as isize,
    /// A recorded process of a run that a launcher began. Its trace announces the exec.
    LaunchedAgent = b'B' as isize,
    /// An attacher, or a process that it records. Recording ends with its [lease](crate::attach::Lease).
    Attacher = b'C' as isize,
}

/// The second variable: the sender's letter, then `NAME=LENGTH:VALUE` for each setting that was set and
/// for the claimed folder and the launcher's view of the file system.
pub fn settings_entry(sender: Sender, settings: &Settings, folder: &Folder) -> CString {
    let mut entry = [SETTINGS, &[sender as u8]].concat();
    let output = folder.path().as_os_str().as_bytes();
    let view = if sender == Sender::Launcher { file_system_view() } else { settings.launchers_view };
    let view = view.map(|view| view.to_string()).unwrap_or_default();
    let own = [("OUTPUT", output), (LAUNCHERS_VIEW, view.as_bytes())];
    for (name, value) in settings.given().filter(|&(name, _)| name != "OUTPUT").chain(own) {
        entry.extend(format!("{name}={}:", value.len()).bytes().chain(value.iter().copied()));
    }
    CString::new(entry).unwrap_or_default()
}

/// Reads the second variable. Returns `None` for any other.
pub fn parse_settings(entry: &[u8]) -> Option<(Sender, Settings)> {
    let mut rest = entry.strip_prefix(SETTINGS)?;
    let mut settings = Settings::default();
    let letter = *rest.split_off_first()?;
    let sender = [Sender::Launcher, Sender::Agent, Sender::LaunchedAgent, Sender::Attacher]
        .into_iter()
        .find(|&sender| sender as u8 == letter)?;
    while !rest.is_empty() {
        let label = rest.split_off(..=memchr::memchr(b':', rest)?)?;
        let (name, length) = str::from_utf8(label).ok()?.trim_end_matches(':').split_once('=')?;
        match (name, rest.split_off(..length.parse().ok()?)?) {
            (LAUNCHERS_VIEW, digits) => settings.set_launchers_view(str::from_utf8(digits).ok()?.parse().ok()),
            (_, value) => settings.set(name, value).ok()?,
        }
    }
    Some((sender, settings))
}

#[cfg(test)]
mod tests {
    use std::ffi::OsStr;

    use super::*;

    #[test]
    fn settings_and_any_path_survive() {
        let folder = Folder::new(OsStr::from_bytes(b"/a b:c=3:\xff\n").as_ref()).unwrap();
        let mut sent = Settings::default();
        sent.set("OUTPUT", b"relative").unwrap();
        sent.set("STACK_DEPTH", b"5").unwrap();
        let (sender, received) = parse_settings(settings_entry(Sender::Agent, &sent, &folder).as_bytes()).unwrap();
        assert_eq!(sender, Sender::Agent);
        assert_eq!((received.output.as_deref(), received.stack_depth), (Some(folder.path()), 5));
    }
}
