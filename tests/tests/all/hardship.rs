//! When the trace cannot be written the program runs on, and every event is either recorded or counted as lost.

use inject_tests::*;

/// Checks the trace of `hardship`, and returns how many events it has lost.
#[track_caller]
fn check_recorded_or_counted(sandbox: &Sandbox, outcome: Outcome, cause: &str) -> u64 {
    assert_eq!(outcome.success().stdout, "ok\n");
    let summary = sandbox.summary();
    let lost = integer(&summary["lost_events"]);
    let recorded: u64 =
        ["allocations", "frees", "unmatched_frees"].iter().map(|name| integer(&summary["heap"][name])).sum();
    assert!((600_000..600_100).contains(&(recorded + lost)), "{recorded} recorded, {lost} lost");
    if lost > 0 {
        assert!(
            summary["complete"] == false && summary["warnings"].to_string().contains(cause),
            "{}",
            summary["warnings"]
        );
        assert!(sandbox.report(&[]).contains(&format!("lost {lost} events")));
    }
    lost
}

/// The words that record a command in a shell script.
fn shell_prefix(mode: Mode) -> &'static str {
    if mode == Mode::Launcher { "inject-run -q" } else { "env LD_PRELOAD=$(inject-run --agent-path)" }
}

#[test]
fn limits_that_the_program_sets() {
    let sandbox = Sandbox::with(&["programs/hardship.c"]);
    for (limit, cause) in
        [("file_size", "too large"), ("descriptors", "Too many open files"), ("address_space", "allocate memory")]
    {
        for mode in MODES {
            assert!(check_recorded_or_counted(&sandbox, sandbox.traced(mode, &["./hardship", limit]).run(), cause) > 0);
        }
    }
}

#[test]
fn a_file_size_limit_on_the_launcher_too() {
    let sandbox = Sandbox::with(&["programs/hardship.c"]);
    for mode in MODES {
        let limited = |kib: u32| {
            let script = format!(
                "rm -rf trace; inject-run --agent-path >/dev/null; ulimit -f {kib}; INJECT_OUTPUT=trace {} ./hardship none",
                shell_prefix(mode)
            );
            sandbox.shell(&script).run()
        };
        assert!(check_recorded_or_counted(&sandbox, limited(1200), "too large") > 0);
        assert_eq!(limited(100).success().stdout, "ok\n");
        assert_eq!(sandbox.summary()["complete"], false);
    }
}

#[test]
#[ignore = "needs root: scripts/test runs it"]
fn a_disk_that_fills() {
    let sandbox = Sandbox::with(&["programs/hardship.c"]);
    for mode in MODES {
        let script = format!(
            "rm -rf trace; mkdir -p disk; mount -t tmpfs -o size=2m none disk
            INJECT_OUTPUT=disk/trace {} ./hardship none; cp -r disk/trace .",
            shell_prefix(mode)
        );
        let lost = check_recorded_or_counted(&sandbox, sandbox.root_shell(&script).run(), "No space left");
        // The launcher may go over to totals in time.
        assert!(lost > 0 || mode == Mode::Launcher && sandbox.summary()["warnings"].to_string().contains("disk"));
    }
}

#[test]
#[ignore = "needs root: scripts/test runs it"]
fn a_change_of_user_or_root_loses_nothing_under_the_launcher() {
    let sandbox = Sandbox::with(&["programs/hardship.c"]);
    for (change, cause) in [("user", "Permission denied"), ("root", "No such file")] {
        for mode in MODES {
            let script =
                format!("rm -rf trace; mkdir -p empty; INJECT_OUTPUT=trace {} ./hardship {change}", shell_prefix(mode));
            assert_eq!(
                check_recorded_or_counted(&sandbox, sandbox.root_shell(&script).run(), cause) == 0,
                mode == Mode::Launcher
            );
        }
    }
}
