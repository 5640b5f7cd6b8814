//! Runs real programs under the release build, each test in a [`Sandbox`] of its own.
//!
//! `compile` builds the C and C++ programs for a `platform`, `process` runs commands with a time limit, and `tier`
//! limits what the tests of a plain `cargo test` can use.

mod compile;
mod platform;
mod process;
mod tier;

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use serde_json::Value;
use tempfile::TempDir;

pub use self::compile::directives;
use self::platform::Platform;
pub use self::platform::{can_run, emulated, libraries_of, loader, toolchain};
pub use self::process::{Outcome, Run, Running, wait_until};
pub use self::tier::basic_tools;

/// A path in the `tests` folder.
pub fn source(path: impl AsRef<Path>) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// A path in the Python environment in which `scripts/test` installs `requirements.txt`.
#[track_caller]
pub fn python(path: &str) -> String {
    tier::require_second_tier("packages from PyPI");
    let path = source("../target/python").join(path);
    assert!(path.exists(), "{path:?} is missing; scripts/test installs what the tests need");
    path.display().to_string()
}

/// A file of the release build, which is brought up to date first.
pub fn release(name: &str) -> PathBuf {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        if let Some(arch) = emulated() {
            return source("../target").join(arch).join("bin");
        }
        let cargo = |arguments: &[&str]| {
            let output = Command::new(env!("CARGO")).args(arguments).current_dir(source("..")).output().unwrap();
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
            output.stdout
        };
        cargo(&["build", "--release"]);
        // Without `--package`, the other crates' dev-dependencies would add features, and much would be compiled again.
        cargo(&["build", "--release", "--package", "inject-examples", "--examples"]);
        let metadata: Value = serde_json::from_slice(&cargo(&["metadata", "--no-deps", "--format-version=1"])).unwrap();
        Path::new(metadata["target_directory"].as_str().unwrap()).join("release")
    });
    FOLDER.join(name)
}

/// A way to get the agent into a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// `inject-run -q`.
    Launcher,
    /// `LD_PRELOAD`.
    Preload,
}

/// Every [`Mode`].
pub const MODES: [Mode; 2] = [Mode::Launcher, Mode::Preload];

/// A temporary folder that commands run in. Their trace is its subfolder `trace`.
pub struct Sandbox {
    folder: TempDir,
    platform: Platform,
}

impl Default for Sandbox {
    fn default() -> Self {
        Self { folder: tempfile::tempdir().unwrap(), platform: Platform::default() }
    }
}

impl Sandbox {
    /// A sandbox with these programs built in it, in order.
    pub fn with(sources: &[&str]) -> Self {
        let sandbox = Self::default();
        sources.iter().for_each(|path| sandbox.build(path, &[]));
        sandbox
    }

    /// A sandbox whose programs run on another version of glibc.
    pub fn on_glibc(version: &str) -> Self {
        Self { folder: tempfile::tempdir().unwrap(), platform: Platform::of_glibc(version) }
    }

    /// A path in the sandbox.
    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(name)
    }

    /// A command that runs in the sandbox, with the release build first in `PATH`.
    pub fn command(&self, words: &[impl AsRef<OsStr>]) -> Command {
        if words.iter().any(|word| word.as_ref().to_string_lossy().contains("/usr/bin/python")) {
            tier::require_second_tier("Python");
        }
        let mut command = Command::new(&words[0]);
        command
            .args(&words[1..])
            .current_dir(self.folder.path())
            .env("PATH", tier::search_path())
            .env("XDG_CACHE_HOME", self.path("cache"));
        // Cargo's library path makes the loader allocate for every folder in it.
        command.env_remove("LD_LIBRARY_PATH").env("LC_ALL", "C");
        // A test asks only the debuginfod server that it has started, and uses no cache but its sandbox's.
        for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"DEBUGINFOD_")) {
            command.env_remove(name);
        }
        command
    }

    /// A bash script that stops at its first failure.
    pub fn shell(&self, script: &str) -> Command {
        self.command(&["bash", "-ec", script])
    }

    /// A script that runs as root, through `sudo` if need be, in a mount namespace of its own.
    #[track_caller]
    pub fn root_shell(&self, script: &str) -> Command {
        tier::require_second_tier("root");
        let user = rustix::process::getuid();
        let script = format!("PATH={:?}:$PATH; trap 'chown -R {} .' EXIT; {script}", release(""), user.as_raw());
        let words = ["sudo", "--non-interactive", "unshare", "--mount", "bash", "-ec", &script];
        self.command(&words[if user.is_root() { 2 } else { 0 }..])
    }

    /// A command that is recorded into `trace`. Any earlier trace is removed.
    pub fn traced(&self, mode: Mode, words: &[&str]) -> Command {
        let _ = fs::remove_dir_all(self.path("trace"));
        match mode {
            Mode::Launcher => self.command(&[&["inject-run", "-q", "-o", "trace", "--"], words].concat()),
            Mode::Preload => {
                let mut command = self.command(words);
                command.env("LD_PRELOAD", release("libagent.so")).env("INJECT_OUTPUT", self.path("trace"));
                command
            }
        }
    }

    /// Like [`Self::traced`] under the launcher, but `words` may begin with options for `inject-run`.
    pub fn launch(&self, words: &[&str]) -> Command {
        let _ = fs::remove_dir_all(self.path("trace"));
        self.command(&[&["inject-run", "-q", "-o", "trace"], words].concat())
    }

    /// Records a program that must succeed without a warning, and returns its output.
    #[track_caller]
    pub fn record(&self, words: &[&str]) -> String {
        self.traced(Mode::Launcher, words).run().quiet()
    }

    /// What `inject-report` prints for the trace.
    #[track_caller]
    pub fn report(&self, options: &[&str]) -> String {
        self.command(&[&["inject-report", "trace"], options].concat()).run().success().stdout
    }

    /// The JSON summary.
    #[track_caller]
    pub fn summary(&self) -> Value {
        serde_json::from_str(&self.report(&["--format", "json"])).unwrap()
    }

    /// The summary of a trace that must be complete, with every free matched.
    #[track_caller]
    pub fn exact_summary(&self) -> Value {
        self.exact_summary_with(&[])
    }

    /// Like [`Self::exact_summary`], with more options for `inject-report`.
    #[track_caller]
    pub fn exact_summary_with(&self, options: &[&str]) -> Value {
        let summary: Value = serde_json::from_str(&self.report(&[&["--format", "json"], options].concat())).unwrap();
        assert_eq!(summary["complete"], true, "{}", summary["warnings"]);
        assert_eq!(summary["heap"]["unmatched_frees"], 0);
        summary
    }

    /// The events whose line has `text` in it, with their stacks.
    #[track_caller]
    pub fn events(&self, text: &str) -> Vec<Value> {
        self.filtered_events("--stacks", text)
    }

    /// The events of a kind and size, without their stacks. Test programs mark a call by giving it an unusual size.
    #[track_caller]
    pub fn marked(&self, kind: &str, size: u64) -> Vec<Value> {
        let mut events = self.filtered_events("", &format!("\"size\":{size}"));
        events.retain(|event| event["kind"] == kind && event["size"] == size);
        events
    }

    #[track_caller]
    fn filtered_events(&self, option: &str, text: &str) -> Vec<Value> {
        let script =
            format!("set -o pipefail; inject-report trace --format jsonl {option} | (grep -F -- \"$0\" || true)");
        let lines = self.shell(&script).arg(text).run().success().stdout;
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

/// The items of a JSON array.
#[track_caller]
pub fn items(array: &Value) -> &[Value] {
    array.as_array().unwrap()
}

/// A JSON integer.
#[track_caller]
pub fn integer(value: &Value) -> u64 {
    value.as_u64().unwrap()
}

/// An address, as events and `%p` spell it.
#[track_caller]
pub fn address(text: &str) -> u64 {
    u64::from_str_radix(text.trim().trim_start_matches("0x"), 16).unwrap()
}
