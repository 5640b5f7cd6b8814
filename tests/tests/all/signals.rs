//! The program gets each signal once, whether it was sent to the launcher or to the whole job.

use std::fs;

use inject_tests::*;
use rustix::process::Signal;

#[test]
#[ignore = "needs the kill of procps: scripts/test runs it"]
fn a_signal_arrives_once_with_its_value() {
    let sandbox = Sandbox::with(&["programs/count_signals.c"]);
    let mut run = sandbox.traced(Mode::Launcher, &["./count_signals"]).start();
    run.wait_for("ready");
    let pid = run.pid().as_raw_pid();
    for (arguments, line) in [
        ("-s 40 ", "40:0"),
        ("-s 41 -- -", "41:0"),
        ("-s 42 -q 7 ", "42:7"),
        ("-s 2 -- -", "\n2:0"),
        ("-s 43 ", "43:0"),
    ] {
        sandbox.shell(&format!("env kill {arguments}{pid}")).run().quiet();
        run.wait_for(line);
    }
    run.signal(Signal::TERM);
    let outcome = run.finish();
    assert_eq!((outcome.status, &*outcome.stdout), (42, "ready\n40:0\n41:0\n42:7\n2:0\n43:0\n15:0\n"));
}

#[test]
fn an_interrupt_ends_the_program_and_the_summary_follows() {
    let sandbox = Sandbox::with(&["programs/patient.c"]);
    let mut run = sandbox.command(&["env", "--default-signal=INT", "inject-run", "./patient"]).start();
    run.wait_for("ready");
    run.signal_group(Signal::INT);
    let outcome = run.finish();
    assert!(
        outcome.status == 130
            && outcome.stderr.contains("killed by SIGINT")
            && outcome.stderr.contains("inject-report"),
        "{outcome:?}"
    );
}

#[test]
fn the_job_stops_and_goes_on_as_one() {
    let sandbox = Sandbox::with(&["programs/patient.c"]);
    let mut run = sandbox.command(&["env", "--default-signal=TSTP", "inject-run", "-q", "./patient"]).start();
    run.wait_for("ready");
    let is_stopped = || fs::read_to_string(format!("/proc/{}/stat", run.pid().as_raw_pid())).unwrap().contains(") T ");
    for send in [Running::signal_group, Running::signal] {
        send(&run, Signal::TSTP);
        wait_until(is_stopped);
        send(&run, Signal::CONT);
        wait_until(|| !is_stopped());
        // Wait for the children to resume: a SIGCONT that the launcher forwards late would undo the next stop.
        sandbox
            .shell(&format!(
                "while grep -qs ') T ' $(sed 's|[0-9]\\+|/proc/&/stat|g' /proc/{0}/task/{0}/children); do :; done",
                run.pid().as_raw_pid()
            ))
            .run()
            .quiet();
    }
    fs::write(sandbox.path("go"), "").unwrap();
    assert_eq!(run.finish().quiet(), "ready\ndone\n");
}

#[test]
#[ignore = "needs Python: scripts/test runs it"]
fn the_program_is_in_the_terminals_foreground() {
    let program = "import os; print(os.isatty(0), os.isatty(1), os.tcgetpgrp(0) == os.getpgrp())";
    let script = format!("inject-run -q /usr/bin/python3 -c '{program}'");
    assert_eq!(
        Sandbox::default().command(&["script", "-qec", &script, "/dev/null"]).run().quiet().trim(),
        "True True True"
    );
}
