//! Traces of programs that are still running, or that run for long.

mod limit;
mod serve;
mod terminal;
mod totals;

use std::cell::Cell;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use inject_tests::*;
use serde_json::Value;

const WITH_AND_WITHOUT_AGGREGATE: [&[&str]; 2] = [&[], &["--aggregate"]];

/// `programs/obedient.c`, while it is recorded.
struct Service {
    launcher: Running,
    sandbox: Sandbox,
    commands_done: Cell<usize>,
}

impl Service {
    fn start(options: &[&str]) -> Self {
        let sandbox = Sandbox::with(&["programs/obedient.c"]);
        let launcher = sandbox.launch(&[options, &["./obedient"]].concat()).start();
        launcher.wait_for("done 0\n");
        Self { launcher, sandbox, commands_done: Cell::new(0) }
    }

    fn send(&self, letters: &str) {
        fs::write(self.sandbox.path("commands"), letters).unwrap();
        self.commands_done.set(self.commands_done.get() + letters.len());
    }

    /// Has it carry out a command for each letter, and waits for that.
    #[track_caller]
    fn ask(&self, letters: &str) {
        self.send(letters);
        self.launcher.wait_for(&format!("done {}\n", self.commands_done.get()));
    }

    /// The first number that it has printed after a word.
    #[track_caller]
    fn printed(&self, word: &str) -> u64 {
        let output = self.launcher.wait_for(word);
        output.lines().find_map(|line| line.strip_prefix(word)?.trim().parse().ok()).unwrap()
    }

    /// The first summary that passes a test.
    #[track_caller]
    fn summary_when(&self, test: impl Fn(&Value) -> bool) -> Value {
        let mut summary = Value::Null;
        wait_until(|| {
            summary = self.sandbox.summary();
            test(&summary)
        });
        summary
    }

    /// Has it exit, and returns the launcher's stderr.
    #[track_caller]
    fn stop(&mut self) -> String {
        self.send("q");
        self.launcher.finish().success().stderr
    }
}

/// How many files there are within a folder, and the bytes that they take on disk.
fn disk_usage(folder: &Path) -> (u64, u64) {
    let of_entry = |entry: fs::DirEntry| match entry.metadata() {
        Ok(status) if status.is_dir() => disk_usage(&entry.path()),
        Ok(status) => (1, status.blocks() * 512),
        Err(_) => (0, 0),
    };
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(of_entry).fold((0, 0), |sum, one| (sum.0 + one.0, sum.1 + one.1))
}

/// The function and the bytes of each stack of the heap that still holds any, largest first.
fn still_held(summary: &Value) -> Vec<(&str, u64)> {
    let rows = items(&summary["stacks"]).iter().filter(|row| row["space"] == "heap" && row["leaked_bytes"] != 0);
    let mut held =
        Vec::from_iter(rows.map(|row| (row["stack"][0]["function"].as_str().unwrap(), integer(&row["leaked_bytes"]))));
    held.sort_by_key(|&(_, bytes)| std::cmp::Reverse(bytes));
    held
}

#[test]
fn a_service_is_called_running_until_it_ends_and_never_incomplete() {
    for options in WITH_AND_WITHOUT_AGGREGATE {
        let mut service = Service::start(options);
        service.ask("c");
        let summary = service.summary_when(|summary| summary["heap"]["leaked_bytes"] == 1_007_001);
        assert!(summary["running"] == true && summary["complete"] == false, "{summary}");
        assert!(summary["processes"][0]["running"] == true && summary["processes"][0]["ending"] == "running");
        assert!(items(&summary["warnings"]).len() == 1 && summary["warnings"].to_string().contains("still running"));
        let text = service.sandbox.report(&[]);
        assert!(text.contains("still running") && !text.contains("incomplete"), "{text}");
        let judged = service.sandbox.command(&["inject-report", "trace", "--max-peak", "1G"]).run();
        assert!(judged.status == 23 && judged.stderr.contains("has not ended"), "{judged:?}");

        assert_eq!(service.stop(), "");
        assert_eq!(service.sandbox.exact_summary()["running"], false);
    }
}

#[test]
fn a_service_that_is_killed_with_its_launcher_is_not_called_running() {
    for options in WITH_AND_WITHOUT_AGGREGATE {
        let service = Service::start(options);
        service.summary_when(|summary| summary["running"] == true && summary["heap"]["allocations"] == 1);
        service.launcher.signal_group(rustix::process::Signal::KILL);
        assert_eq!(service.summary_when(|summary| summary["running"] == false)["complete"], false);
        assert!(service.sandbox.report(&[]).contains("incomplete"));
    }
}
