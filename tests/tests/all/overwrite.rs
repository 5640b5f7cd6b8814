//! A trace is replaced only when its run has ended.

use std::fs;
use std::process::Command;

use inject_tests::*;
use rustix::process::Signal;

const IN_USE: &str = "another run is still recording";

fn overwrite(sandbox: &Sandbox, mode: Mode) -> Command {
    if mode == Mode::Launcher {
        return sandbox.command(&["inject-run", "-q", "-o", "trace", "--overwrite", "true"]);
    }
    let mut command = sandbox.command(&["true"]);
    command.env("LD_PRELOAD", release("libagent.so")).env("INJECT_OUTPUT", "trace").env("INJECT_OVERWRITE", "yes");
    command
}

/// A bare preload lets its program run on, unrecorded.
#[track_caller]
fn assert_refused(sandbox: &Sandbox) {
    overwrite(sandbox, Mode::Launcher).run().says(125, IN_USE);
    overwrite(sandbox, Mode::Preload).run().says(0, IN_USE);
}

#[track_caller]
fn assert_replaced(sandbox: &Sandbox, mode: Mode) {
    overwrite(sandbox, mode).run().quiet();
    let summary = sandbox.exact_summary();
    let [only] = items(&summary["processes"]) else { panic!("{summary}") };
    assert_eq!(only["command"][0], "true");
    assert_eq!(fs::read_dir(sandbox.path("trace/live")).unwrap().count(), 0);
}

#[test]
fn a_running_programs_trace_stays_whole_and_is_replaced_afterwards() {
    for mode in MODES {
        let sandbox = Sandbox::with(&["programs/patient.c"]);
        let mut first = sandbox.traced(mode, &["./patient"]).start();
        first.wait_for("ready");
        assert_refused(&sandbox);
        fs::write(sandbox.path("go"), "").unwrap();
        first.finish().quiet();
        sandbox.exact_summary();
        assert_eq!([7701, 7702].map(|size| sandbox.marked("alloc", size).len()), [1, 1]);
        assert_replaced(&sandbox, mode);
    }
}

#[test]
fn a_run_that_was_killed_does_not_keep_its_folder() {
    let sandbox = Sandbox::with(&["programs/patient.c"]);
    for (mode, aggregate) in [(Mode::Launcher, "no"), (Mode::Launcher, "yes"), (Mode::Preload, "no")] {
        let mut first =
            sandbox.traced(mode, &["sh", "-c", "echo $$; exec ./patient"]).env("INJECT_AGGREGATE", aggregate).start();
        let pid = first.wait_for("ready").lines().next().unwrap().to_owned();
        if mode == Mode::Launcher {
            // The program goes on recording without its launcher.
            first.signal(Signal::KILL);
            first.finish();
        }
        assert_refused(&sandbox);
        first.signal_group(Signal::KILL);
        wait_until(|| fs::read_to_string(format!("/proc/{pid}/stat")).map_or(true, |stat| stat.contains(") Z ")));
        assert_replaced(&sandbox, mode);
    }
}

#[test]
fn a_launcher_keeps_its_folder_while_its_program_runs_untraced() {
    let sandbox = Sandbox::default();
    sandbox.build("programs/patient.c", &["-static"]);
    let first = sandbox.launch(&["./patient"]).start();
    first.wait_for("ready");
    overwrite(&sandbox, Mode::Launcher).run().says(125, IN_USE);
}

#[test]
fn a_daemon_keeps_its_folder_until_it_ends() {
    let sandbox = Sandbox::with(&["programs/daemon.c"]);
    sandbox.launch(&["./daemon", "detach", "await"]).run().success();
    assert_refused(&sandbox);
    fs::write(sandbox.path("go"), "").unwrap();
    wait_until(|| sandbox.summary()["complete"] == true);
    assert_replaced(&sandbox, Mode::Launcher);
}
