//! Gets a notice printed: by the launcher, which can read debug information, or else here, with symbols alone.

use std::ffi::CString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use hook::symbols::{Exports, Symbol};
use protocol::notice::Notice;

use crate::record::modules::modules;
use crate::record::{ProcessRecorder, debug_files};
use crate::sources::functions::demangled_name;
use crate::sources::process;
use crate::sys::lock::{self, Held};
use crate::sys::{log, sandbox, thread};

/// How long the launcher gets to take a notice.
const TAKE_TIMEOUT_MS: u32 = 5_000;
/// How long it then gets to print it.
const PRINT_TIMEOUT_MS: u32 = 60_000;

/// A notice that has been left for the launcher.
struct Posted {
    notice: Notice,
    /// Its file, until the launcher takes it.
    waiting: CString,
    /// Its file from then on, until it has been printed.
    taken: CString,
}

/// Waits until a condition holds, for at most this many milliseconds, and returns whether it does.
pub fn wait_until(most_ms: u32, condition: impl Fn() -> bool) -> bool {
    (0..most_ms).any(|_| {
        condition() || {
            thread::sleep_us(1000);
            false
        }
    })
}

fn by_symbol(held: Held<'_>, address: usize) -> String {
    let modules = modules(held);
    let Some(loaded) = modules.at(address) else { return format!("{address:#x}") };
    let mut name = None;
    let mut consider = |Symbol { name: raw, function, .. }: Symbol<'_>| {
        if name.is_none() && address.wrapping_sub(function.address) < function.size {
            name = Some(demangled_name(raw));
        }
    };
    Exports::of(&loaded.module).functions().for_each(&mut consider);
    debug_files::each_function(loaded, consider);
    format!("{} in {}+{:#x}", name.as_deref().unwrap_or("??"), loaded.file_name(), address - loaded.module.bias())
}

fn print_here(held: Held<'_>, notice: &Notice) {
    let hint = ProcessRecorder::get(held)
        .filter(|_| notice.sum_up.is_some())
        .map(|recorder| format!("for what holds it, run: inject-report {:?}", recorder.folder.path()));
    log::write_raw(notice.text(|frame| vec![by_symbol(held, frame.address as usize)], hint.as_slice()).as_bytes());
}

/// Leaves a notice for the launcher if it needs one and there is one, and otherwise prints it.
fn post(held: Held<'_>, mut notice: Notice) -> Option<Posted> {
    let recorder = ProcessRecorder::get(held)?;
    let rank = recorder.info.rank.map(|rank| format!(" rank {rank}")).unwrap_or_default();
    notice.label = format!("{} pid {}{rank}", String::from_utf8_lossy(&recorder.info.host), thread::pid());
    let needs_launcher = !notice.frames.is_empty() || notice.sum_up.is_some();
    let posted = (needs_launcher && process::is_launched() && !sandbox::is_confined())
        .then(|| notice.post(&recorder.folder, recorder.place.space, thread::tid()));
    drop(recorder);
    let Some(Ok(path)) = posted else {
        print_here(held, &notice);
        return None;
    };
    let c_string = |path: PathBuf| CString::new(path.into_os_string().into_vec()).unwrap_or_default();
    Some(Posted { notice, taken: c_string(path.with_extension("taken")), waiting: c_string(path) })
}

/// Gets the notice that `make` returns printed, and returns when it has been.
pub fn print(make: impl FnOnce(Held<'_>) -> Notice) {
    let Some(posted) = lock::with(|held| post(held, make(held))).flatten() else { return };
    let is_gone = |path: &CString| rustix::fs::stat(path).is_err();
    let is_unanswered =
        !wait_until(TAKE_TIMEOUT_MS, || is_gone(&posted.waiting)) && rustix::fs::unlink(&posted.waiting).is_ok();
    wait_until(PRINT_TIMEOUT_MS, || is_gone(&posted.taken));
    if is_unanswered {
        lock::with(|held| print_here(held, &posted.notice));
    }
    lock::hold(|| drop(posted));
}

/// Gets one line printed.
pub fn print_line(make: impl FnOnce() -> String) {
    print(|_| Notice { before: vec![make()], ..Notice::default() });
}
