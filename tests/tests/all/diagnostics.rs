//! Backtraces and freezes.

use std::fs;

use inject_tests::*;
use rustix::process::{Pid, Signal, kill_process};

fn with_program() -> Sandbox {
    Sandbox::with(&["programs/crashes.c"])
}

fn crash(sandbox: &Sandbox, mode: Mode, how: &str, variables: &[(&str, &str)]) -> Outcome {
    sandbox.traced(mode, &["./crashes", how]).env("INJECT_BACKTRACE", "yes").envs(variables.iter().copied()).run()
}

#[test]
fn a_fatal_signal_prints_the_stack_and_the_last_events_and_still_kills() {
    let sandbox = with_program();
    for (how, status, function) in [
        ("segv", 139, "#0 write_nowhere"),
        ("wild", 139, "#1 call_nowhere"),
        ("abort", 134, " abort"),
        ("overflow", 139, "#0 descend"),
        ("thread_overflow", 139, "#0 descend"),
        ("handled", 139, "#0 write_nowhere"),
    ] {
        if how != "abort" && !can_run("crashes/faults") {
            continue;
        }
        for (mode, place) in [(Mode::Launcher, "/crashes.c:"), (Mode::Preload, " in crashes+0x")] {
            let Outcome { status: got, stdout, stderr } = crash(&sandbox, mode, how, &[("PMI_RANK", "3")]);
            assert!(got == status && stderr.contains(function) && stderr.contains(place), "{how}: {got}\n{stderr}");
            assert!(stderr.lines().all(|line| line.contains(" pid ") && line.contains(" rank 3] ")), "{stderr}");
            assert_eq!(stderr.contains("size 7801") && stderr.contains(" main"), how != "thread_overflow", "{stderr}");
            assert_eq!((stderr.matches("] SIG").count(), stdout.contains("recovered")), (1, how == "handled"));
        }
    }
    let last_crash = if can_run("crashes/faults") { "write_nowhere at" } else { "crashes.c:" };
    assert!(sandbox.report(&[]).split_once("CRASH of process").unwrap().1.contains(last_crash));
}

#[test]
fn nothing_is_printed_unless_it_is_asked_for() {
    let sandbox = with_program();
    for variable in
        [("INJECT_BACKTRACE", "no"), ("INJECT_NO_CATCH_SIGNAL", "bus, SigSegv"), ("INJECT_NO_CATCH_SIGNAL", "*")]
    {
        let Outcome { status, stderr, .. } = crash(&sandbox, Mode::Preload, "segv", &[variable]);
        assert_eq!((status, &*stderr), (139, ""));
    }
}

#[test]
#[ignore = "needs gdb: scripts/test runs it"]
fn gdb_shows_all_threads_and_the_next_backtrace_type_is_tried_without_it() {
    let sandbox = with_program();
    let ways = ("INJECT_BACKTRACE_TYPE", "GDB, builtin");
    let by_gdb = crash(&sandbox, Mode::Preload, "segv", &[ways]).stderr;
    assert!(
        by_gdb.contains("] Thread 1 ") && by_gdb.contains("write_nowhere () at") && !by_gdb.contains("crashes+0x"),
        "{by_gdb}"
    );
    let without = crash(&sandbox, Mode::Preload, "segv", &[ways, ("PATH", "/nowhere")]).stderr;
    assert!(without.contains("gdb gave no backtrace") && without.contains("#0 write_nowhere"), "{without}");
}

#[test]
fn a_signal_shows_every_thread_and_the_memory_and_the_program_goes_on() {
    for (mode, memory) in [(Mode::Launcher, "30.0 MiB still held: hoard"), (Mode::Preload, "for what holds it")] {
        let sandbox = with_program();
        let mut running = sandbox.traced(mode, &["./crashes", "wait"]).env("INJECT_BACKTRACE_SIGNAL", "usr1").start();
        running.wait_for("ready");
        running.signal(Signal::USR1);
        let said = running.wait_for_error(memory);
        assert!(said.contains(" idle_worker ") && said.contains(" main ") && said.contains("resident: "), "{said}");
        fs::write(sandbox.path("go"), "").unwrap();
        assert_eq!(running.finish().success().stdout, "ready\ndone\n");
    }
}

#[test]
#[ignore = "needs gdb: scripts/test runs it"]
fn a_frozen_process_is_inspected_with_gdb_and_resumed() {
    for (how, setting, function, status) in
        [("segv", "FREEZE_ON_ERROR=y", "write_nowhere", 139), ("wait", "FREEZE_SIGNAL=12", "idle_worker", 0)]
    {
        let sandbox = with_program();
        let mut running = sandbox.launch(&["--set", setting, "./crashes", how]).start();
        if how == "wait" {
            running.wait_for("ready");
            running.signal(Signal::USR2);
        }
        let said = running.wait_for_error("kill -CONT");
        let pid = said.split_once("gdb -p ").unwrap().1.split(' ').next().unwrap();
        wait_until(|| fs::read_to_string(format!("/proc/{pid}/status")).unwrap().contains("T (stopped)"));
        fs::write(sandbox.path("go"), "").unwrap();
        let seen =
            sandbox.command(&["gdb", "-nx", "-batch", "-p", pid, "-ex", "thread apply all backtrace"]).run().stdout;
        assert!(seen.contains(function), "{seen}");
        kill_process(Pid::from_raw(pid.parse().unwrap()).unwrap(), Signal::CONT).unwrap();
        assert_eq!(running.finish().status, status);
    }
}
