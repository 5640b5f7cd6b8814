//! The process must come to no harm, whatever it is doing and whatever becomes of the attacher.

use std::time::Instant;

use super::*;

#[test]
fn a_blocked_call_neither_fails_nor_returns_early() {
    let sandbox = Sandbox::with(&["programs/attach/blocked.c"]);
    for call in ["read", "nanosleep", "poll", "epoll_wait"] {
        let mut service = Service::start(&mut sandbox.command(&["./blocked", call]));
        service.wait_until_asleep();
        let attacher = attach(&sandbox, service.pid(), &[]);
        service.ask(call);
        service.wait_until_asleep();
        let_go(attacher);
        service.ask(call);
        assert_eq!(blocks(&sandbox, 7003), 1, "{call}");
    }
}

#[test]
fn a_signal_that_comes_while_the_thread_is_borrowed_still_ends_its_wait() {
    let sandbox = Sandbox::with(&["programs/attach/blocked.c", "programs/attach/libraises.c"]);
    for (call, answer) in [("pause", "woken"), ("read", "ok")] {
        let mut service = Service::start(&mut sandbox.command(&["./blocked", call]));
        service.wait_until_asleep();
        let _attacher = attach(&sandbox, service.pid(), &["--subscriber", "libraises.so"]);
        service.tell("");
        assert_eq!(service.answer(), answer);
    }
}

#[test]
fn a_computing_thread_keeps_its_registers_its_stack_and_errno() {
    let sandbox = Sandbox::default();
    let is_x86 = cfg!(target_arch = "x86_64");
    sandbox.build("programs/attach/computing.c", if is_x86 { &["-march=native"] } else { &[] });
    for _ in 0..3 {
        let mut service = Service::start(&mut sandbox.command(&["./computing"]));
        let attacher = attach(&sandbox, service.pid(), &[]);
        let mut ask = || {
            service.signal(Signal::USR1);
            assert_eq!(service.answer(), "ok");
        };
        ask();
        let_go(attacher);
        ask();
        assert_eq!(blocks(&sandbox, 7003), 1);
    }
}

#[test]
fn a_thread_is_not_borrowed_on_a_coroutines_stack() {
    let (sandbox, mut service) = with_service("coroutine");
    service.wait_until_asleep();
    let pid = service.pid();
    let switches = || proc_file(pid, "status").lines().find(|line| line.starts_with("voluntary")).map(String::from);
    let attacher = attacher(&sandbox, pid, &[]).start();
    for _ in 0..5 {
        let before = switches();
        wait_until(|| switches() != before);
    }
    service.ask("stay");
    service.ask("leave");
    attacher.wait_for_error("attached");
    let_go(attacher);
    service.ask("stay");
}

#[test]
fn the_process_stops_recording_when_its_attacher_is_killed() {
    let (sandbox, mut service) = with_service("asked");
    let before = Belongings::of(service.pid());
    for options in [&[][..], &["--sample", "1M"], &["--aggregate"]] {
        let mut attacher = attach(&sandbox, service.pid(), options);
        attacher.signal(Signal::KILL);
        attacher.finish();
        service.ask("churn 7001");
        assert_eq!(Belongings::of(service.pid()), before, "{options:?}");
        if options.is_empty() {
            assert_eq!(sandbox.exact_summary()["processes"][0]["ending"], "let go");
        }
    }
    let_go(attach(&sandbox, service.pid(), &[]));
    assert_eq!(patched_bytes(service.pid()), 0);
}

#[test]
fn an_attacher_may_be_killed_at_any_moment() {
    const MOMENTS: u32 = 30;
    let (sandbox, service) = with_service("asked");
    let options = ["--duration", "1ms", "-F", "*"];
    let start = Instant::now();
    attacher(&sandbox, service.pid(), &options).run().success();
    let usual = start.elapsed();
    for moment in 0..MOMENTS {
        let mut service = Service::start(&mut sandbox.command(&["./asked"]));
        let killed = attacher(&sandbox, service.pid(), &options).start();
        std::thread::sleep(usual * moment / MOMENTS);
        drop(killed);
        ["call 100", "thread 7001"].into_iter().for_each(|command| service.ask(command));
        let attacher = attach(&sandbox, service.pid(), &[]);
        service.ask("allocate 7002");
        let_go(attacher);
        assert_eq!(patched_bytes(service.pid()), 0);
    }
}

#[test]
#[ignore = "is slow: scripts/test runs it"]
fn threads_that_allocate_load_libraries_and_fork_survive_many_attachments() {
    let script = source("../scripts/soak-attach");
    let outcome = Sandbox::default().command(&[script.to_str().unwrap(), "20"]).run().success();
    assert!(outcome.stdout.contains("20 attachments"), "{outcome:?}");
}

#[test]
fn a_thread_that_is_nearly_always_in_a_hook_is_let_go_all_the_same() {
    let sandbox = Sandbox::with(&["workloads/pauses.c"]);
    let mut program = sandbox.command(&["./pauses"]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    program.stdin.as_ref().unwrap().write_all(b"?").unwrap();
    BufReader::new(program.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    for _ in 0..8 {
        let_go(attach(&sandbox, program.id(), &["-F", "*"]));
        sandbox.exact_summary();
    }
    assert_eq!(patched_bytes(program.id()), 0);
    // It exits at the end of its input, which waiting closes.
    assert!(program.wait().unwrap().success());
}
