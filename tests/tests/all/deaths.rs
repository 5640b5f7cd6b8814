//! The last event survives however a program ends.

use std::fs;

use inject_tests::*;
use rustix::process::Signal;

/// The argument of `dies`, its exit status, and the ending that the summary must give.
const WAYS: [(&str, i32, &str); 4] = [
    ("kill", 137, "killed by SIGKILL"),
    ("segv", 139, "killed by SIGSEGV"),
    ("abort", 134, "killed by SIGABRT"),
    ("_exit", 7, "exit 7"),
];

/// Checks that no event of `dies` is missing, and returns how the summary says that it ended.
fn check_last_events(sandbox: &Sandbox) -> String {
    let summary = sandbox.summary();
    let row = items(&summary["processes"]).last().unwrap();
    assert_eq!((sandbox.marked("alloc", 7801).len(), integer(&row["heap"]["allocations"])), (1, 100_002));
    if row["exit_code"].is_null() {
        let largest = &row["largest_blocks"][0];
        assert_eq!((integer(&largest["size"]), &largest["stack"][0]["function"]), (200_000_000, &"hoard".into()));
        assert!(sandbox.report(&[]).contains("LARGEST BLOCKS of process"));
    }
    row["ending"].as_str().unwrap().into()
}

#[test]
fn the_cause_of_death_is_known_to_a_launcher_or_a_recorded_parent() {
    let sandbox = Sandbox::with(&["programs/dies.c"]);
    for (way, status, ending) in WAYS {
        let script = format!("./dies {way}; exit $?");
        for (mode, words) in [
            (Mode::Launcher, &["./dies", way][..]),
            (Mode::Launcher, &["sh", "-c", &script]),
            (Mode::Preload, &["sh", "-c", &script]),
        ] {
            assert_eq!(sandbox.traced(mode, words).run().status, status);
            assert_eq!(check_last_events(&sandbox), ending);
            sandbox.exact_summary();
            assert_eq!(fs::read_dir(sandbox.path("trace/live")).unwrap().count(), 0);
        }
    }
}

#[test]
fn with_no_surviving_process_the_rings_are_read_and_the_trace_is_called_incomplete() {
    let sandbox = Sandbox::with(&["programs/dies.c"]);
    for (mode, way) in
        [(Mode::Preload, "kill"), (Mode::Preload, "segv"), (Mode::Preload, "abort"), (Mode::Launcher, "kill_group")]
    {
        assert!(sandbox.traced(mode, &["./dies", way]).run().status > 128);
        // The launcher may be gone before the program, which has killed them both, has had its turn to die.
        wait_until(|| check_last_events(&sandbox) != "running");
        assert_eq!(check_last_events(&sandbox), "running or killed");
        assert_eq!(sandbox.summary()["complete"], false);
    }
}

#[test]
#[ignore = "needs root: scripts/test runs it"]
fn nothing_is_left_in_shared_memory() {
    let script = "mount -t tmpfs none /dev/shm; setsid --wait inject-run -o trace ./dies kill_group || ls -A /dev/shm";
    let sandbox = Sandbox::with(&["programs/dies.c"]);
    assert_eq!(sandbox.root_shell(script).run().success().stdout, "");
    check_last_events(&sandbox);
}

#[test]
fn the_program_records_on_when_the_launcher_is_killed_or_stopped() {
    for signal in [Signal::KILL, Signal::STOP] {
        let sandbox = Sandbox::with(&["programs/patient.c"]);
        let run = sandbox.traced(Mode::Launcher, &["./patient"]).start();
        run.wait_for("ready");
        run.signal(signal);
        fs::write(sandbox.path("go"), "").unwrap();
        run.wait_for("done");
        wait_until(|| sandbox.summary()["complete"] == true);
        assert!(integer(&sandbox.exact_summary()["heap"]["allocations"]) > 200_000);
    }
}
