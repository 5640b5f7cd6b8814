//! Where attaching is not possible, the error names the cause and the way out, and nothing is left behind.

use super::*;

#[track_caller]
fn assert_refused(sandbox: &Sandbox, pid: u32, cause: &str) {
    attacher(sandbox, pid, &[]).run().says(125, cause);
    assert!(!sandbox.path("trace").exists());
}

#[test]
fn a_process_that_cannot_take_the_agent_is_refused() {
    let sandbox = Sandbox::default();
    let pid_max = fs::read_to_string("/proc/sys/kernel/pid_max").unwrap();
    assert_refused(&sandbox, pid_max.trim().parse().unwrap(), "there is no such process");

    sandbox.build("programs/attach/asked.c", &["-static", "-DSTATIC"]);
    let mut service = Service::start(&mut sandbox.command(&["./asked"]));
    assert_refused(
        &sandbox,
        service.pid(),
        "statically linked, so no library can be loaded into it; link it dynamically",
    );
    service.ask("allocate 7001");

    let (sandbox, mut service) = with_service("asked");
    service.signal(Signal::STOP);
    wait_until(|| proc_file(service.pid(), "status").contains("State:\tT"));
    assert_refused(&sandbox, service.pid(), "kill -CONT");
    service.signal(Signal::CONT);
    // Either architecture's `openat`.
    service.ask(if cfg!(target_arch = "x86_64") { "confine 257" } else { "confine 56" });
    assert_refused(&sandbox, service.pid(), "seccomp filter");
    service.ask("allocate 7001");
}

#[test]
fn a_process_that_is_recorded_already_stays_with_its_trace() {
    let (sandbox, mut service) = with_service("asked");
    let first = attach(&sandbox, service.pid(), &[]);
    let second = ["inject-run", "-o", "second", "--pid", &service.pid().to_string()];
    sandbox.command(&second).run().says(125, "it is being recorded already");
    assert!(!sandbox.path("second").exists());
    service.ask("allocate 7001");
    let_go(first);
    assert_eq!(blocks(&sandbox, 7001), 1000);
}

#[test]
fn options_that_do_not_go_with_a_running_process_are_refused() {
    let (sandbox, service) = with_service("asked");
    attacher(&sandbox, service.pid(), &["--set", "BACKTRACE=yes"]).run().says(125, "BACKTRACE must be set when");
    let two = format!("{0} {0}", service.pid());
    for (words, cause) in
        [(["--pid", &two], "that is a list"), (["--pid", "-1"], "the ID of a process"), (["-p", "0"], "the ID")]
    {
        let outcome = sandbox.launch(&words).run();
        assert!(outcome.status == 125 && outcome.stderr.contains(cause), "{outcome:?}");
    }
    assert!(!proc_file(service.pid(), "maps").contains("libagent"));
}

#[test]
#[ignore = "needs strace: scripts/test runs it"]
fn a_debugger_that_is_there_already_is_named() {
    let (sandbox, service) = with_service("asked");
    let strace = sandbox.command(&["strace", "-p", &service.pid().to_string()]).start();
    strace.wait_for_error("read(");
    assert_refused(&sandbox, service.pid(), &format!("strace, process {}", strace.pid().as_raw_pid()));
}

#[test]
#[ignore = "needs root: scripts/test runs it"]
fn a_missing_right_is_named() {
    let sandbox = Sandbox::default();
    let script = "chmod 755 .; cp \"$(command -v inject-run)\" .
        as() { setpriv --reuid $1 --regid $1 --clear-groups \"${@:2}\"; }
        setpriv --reuid 60001 --regid 60001 --clear-groups sleep 600 & pid=$!
        until grep -q sleep /proc/$pid/comm; do sleep 0.01; done
        as 60002 ./inject-run --pid $pid || echo $?
        setpriv --bounding-set -sys_ptrace ./inject-run --pid $pid || echo $?
        kill $pid";
    let outcome = sandbox.root_shell(script).run().success();
    assert_eq!(outcome.stdout, "125\n125\n");
    for way_out in ["another user (ID 60001); run inject-run as root", "--cap-add SYS_PTRACE"] {
        assert!(outcome.stderr.contains(way_out), "{}", outcome.stderr);
    }
}
