//! Finds out what works here by trying it.

use std::process::Command;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use agent::Events;
use protocol::settings::{PREFIX, Settings};
use rustix::thread::{MembarrierCommand, membarrier};
use serde_json::{Value, json};

const FAMILIES: [(&str, trace::record::Events, Events); 4] = [
    ("heap", trace::record::Events::HEAP, Events::HEAP),
    ("map", trace::record::Events::MAP, Events::MAPPINGS),
    ("module", trace::record::Events::MODULE, Events::MODULES),
    ("gpu", trace::record::Events::GPU, Events::GPU),
];

fn find_driver() -> Result<(), String> {
    // SAFETY: the name is a C string, and the driver's constructors are safe to run in any process.
    let is_there = !unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY) }.is_null();
    is_there.then_some(()).ok_or("there is no CUDA driver, libcuda.so.1".into())
}

/// Tests each family of events that the settings ask for. Returns its name, and "ok" or what went wrong.
pub fn self_test(settings: &Settings) -> Vec<(&'static str, String)> {
    let applies = |&(_, family, events): &(_, _, Events)| {
        settings.events.contains(family) && (events != Events::GPU || find_driver().is_ok())
    };
    let outcome = |events| agent::self_test(events).map_or_else(|error| error.to_string(), |()| "ok".into());
    FAMILIES.into_iter().filter(applies).map(|(name, _, events)| (name, outcome(events))).collect()
}

fn trace_a_call() -> Result<(), String> {
    static EVENTS_SEEN: AtomicU32 = AtomicU32::new(0);
    let _attached =
        agent::attach("libc!getppid", |_| _ = EVENTS_SEEN.fetch_add(1, Relaxed)).map_err(|error| error.to_string())?;
    // SAFETY: `getppid` has no precondition.
    unsafe { libc::getppid() };
    (EVENTS_SEEN.load(Relaxed) == 2).then_some(()).ok_or("a call's entry and exit did not both arrive".into())
}

/// Tries a family of events, or function calls, in this process.
pub fn try_here(name: &str) -> Result<(), String> {
    let Some((.., events)) = FAMILIES.into_iter().find(|&(known, ..)| known == name) else { return trace_a_call() };
    (events == Events::GPU).then(find_driver).transpose()?;
    agent::self_test(events).map_err(|error| error.to_string())
}

/// Runs [`try_here`] in a new process, with only these settings. If `strict`, falling back to another mechanism counts
/// as a failure.
fn try_in_subprocess(name: &str, settings: &[(&str, &str)], strict: bool) -> Result<(), String> {
    let mut command = Command::new(std::env::current_exe().map_err(|error| error.to_string())?);
    let others = std::env::vars_os().filter(|(name, _)| !name.as_encoded_bytes().starts_with(PREFIX.as_bytes()));
    let own = settings.iter().chain(&[("LOG_LEVEL", "info")]).map(|(name, value)| (format!("{PREFIX}{name}"), value));
    let output = command
        .args(["--probe", name])
        .env_clear()
        .envs(others)
        .envs(own)
        .output()
        .map_err(|error| error.to_string())?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    let mut lines = stderr.lines().filter_map(|line| line.strip_prefix("inject: "));
    match if strict { lines.next() } else { lines.next_back() } {
        reason if output.status.success() && !(strict && reason.is_some()) => Ok(()),
        reason => Err(reason.map_or_else(|| output.status.to_string(), Into::into)),
    }
}

fn fact((name, outcome): (&'static str, Result<(), String>)) -> (&'static str, Value) {
    (name, json!({"works": outcome.is_ok(), "reason": outcome.err()}))
}

pub fn mechanisms() -> Value {
    let live = membarrier(MembarrierCommand::RegisterPrivateExpeditedSyncCore)
        .map_err(|error| format!("membarrier fails: {error}"));
    let inline = try_in_subprocess("heap", &[("MALLOC_RELOC", "no"), ("MMAP_HOOK_MODE", "none")], false);
    let all = [
        ("inline_patch", inline.clone()),
        ("patch_under_threads", inline.and(live)),
        ("system_call_patch", try_in_subprocess("map", &[("MALLOC_HOOKS", "no")], true)),
        ("relocation", try_in_subprocess("heap", &[("MALLOC_HOOKS", "no"), ("MMAP_HOOK_MODE", "reloc")], false)),
    ];
    all.map(fact).into_iter().collect()
}

pub fn events() -> Value {
    ["heap", "map", "module", "function", "gpu"]
        .map(|name| fact((name, try_in_subprocess(name, &[], false))))
        .into_iter()
        .collect()
}
