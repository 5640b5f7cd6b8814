//! Subscribers in C, as libraries for `--subscriber`, and as the examples. `agent/tests` has the Rust API.

use inject_tests::*;

fn example(name: &str) -> String {
    release("examples").join(name).display().to_string()
}

#[test]
fn for_all_26_ways_the_callback_runs_while_the_memory_is_there() {
    let sandbox = Sandbox::with(&["workloads/unmaps.c", "programs/libwitness.c"]);
    let ways = sandbox.command(&["./unmaps"]).run().quiet();
    assert_eq!(ways.lines().count(), 26);
    for (way, events) in ways.lines().flat_map(|way| [(way, "all"), (way, "none")]) {
        let words = [
            "inject-run",
            "-q",
            "--subscriber",
            "libwitness.so",
            "--set",
            "scan_syscalls=all",
            "--events",
            events,
            "./unmaps",
            way,
        ];
        let outcome = sandbox.command(&words).run().success();
        let is_untouched = ["sbrk", "shmdt", "thread_stack_discard"].contains(&way);
        let saw_it = |line: &str| {
            let [start, size, mapped, resident] =
                Vec::from_iter(line.split(' ').map(|word| word.parse::<u64>().unwrap()))[..]
            else {
                panic!("{line}")
            };
            (start..start + size)
                .contains(&address(&outcome.stdout))
                .then_some(mapped == 1 && (resident > 0 || is_untouched))
        };
        assert_eq!(outcome.stderr.lines().rev().find_map(saw_it), Some(true), "{way}: {outcome:?}");
    }
}

#[test]
fn the_c_api_works_with_and_without_a_trace() {
    let sandbox = Sandbox::default();
    sandbox.build_against("programs/agent_client.c", "agent");
    for way in ["basics", "external", "signals", "forks"] {
        assert_eq!(sandbox.command(&["./agent_client", way]).run().quiet(), "ok\n");
    }
    assert_eq!(sandbox.shell("ls").run().quiet(), "agent_client\n");
    for way in ["basics", "signals", "forks"] {
        assert_eq!(sandbox.record(&["./agent_client", way]), "ok\n");
        sandbox.exact_summary();
    }
    assert_eq!(
        sandbox.command(&["./agent_client", "basics"]).env("INJECT_MMAP_HOOK_MODE", "reloc").run().quiet(),
        "ok\n"
    );
}

#[test]
fn a_callback_that_hangs_is_diagnosed() {
    let sandbox = Sandbox::default();
    sandbox.build_against("programs/agent_client.c", "agent");
    let said =
        sandbox.shell("INJECT_CALLBACK_TIMEOUT=1 ./agent_client hang 2>&1").start().wait_for("pthread_mutex_lock");
    assert!(said.starts_with("inject: a callback for \"munmap\" has run for 1 s"), "{said}");
}

#[test]
fn the_registration_cache_has_no_stale_entry() {
    let sandbox = Sandbox::default();
    let expected = "120000 buffers, no stale entry, 0 left\n";
    assert_eq!(sandbox.command(&[example("registration_cache")]).run().quiet(), expected);
    assert_eq!(sandbox.shell("ls").run().quiet(), "");
    // Here the linked copy uses the preloaded one's hooks, so the trace has each call once.
    assert_eq!(sandbox.record(&[&example("registration_cache")]), expected);
    assert_eq!(sandbox.marked("map", 256 << 10).len(), 40_000);
    sandbox.exact_summary();
}

#[test]
fn the_failure_injector_fails_the_nth_call() {
    let sandbox = Sandbox::with(&["programs/leaks.c"]);
    let injector = example("libfail_nth.so");
    let run = |which: &str| {
        sandbox
            .command(&["inject-run", "-q", "--overwrite", "-o", "trace", "--subscriber", &injector, "./leaks"])
            .env("FAIL", which)
            .run()
    };
    run("malloc:3").quiet();
    assert_eq!([sandbox.marked("alloc", 100_000).len(), sandbox.marked("alloc_failed", 100_000).len()], [29, 1]);
    // The first mmap is the allocator's own.
    assert_eq!(run("mmap:2").stdout, "mmap failed\n");
    assert!(run("often").success().stderr.contains("FAIL must be CALL:N"));

    sandbox.build("programs/containers.cpp", &[]);
    let thrown = sandbox
        .command(&["inject-run", "-q", "--subscriber", &injector, "./containers"])
        .env("FAIL", "operator new:1")
        .run();
    assert!(thrown.status == 134 && thrown.stderr.contains("std::bad_alloc"), "{thrown:?}");
}

#[test]
fn subscribers_at_any_path_go_along_into_every_program() {
    let sandbox = Sandbox::with(&["programs/leaks.c"]);
    sandbox.build("../examples/unmapped.c", &["-shared", "-fPIC", "-o", "a b:c\\.so"]);
    std::fs::copy(sandbox.path("a b:c\\.so"), sandbox.path("second.so")).unwrap();
    let program = ["env", "-i", "-C", "/", sandbox.path("leaks").to_str().unwrap()].map(String::from);
    let launched = sandbox
        .command(&["inject-run", "-q", "--subscriber", "a b:c\\.so", "--subscriber", "second.so"])
        .args(&program)
        .run();
    let preloaded = sandbox
        .traced(Mode::Preload, &program.each_ref().map(String::as_str))
        .env("INJECT_SUBSCRIBER", "a b\\:c\\\\.so:second.so")
        .run();
    // What `leaks` gives back: the allocator's large block, and then by munmap, madvise and mremap.
    let bytes = 50_003_968 + ((2 << 20) - 100) + (1 << 20) + (7 << 20);
    for said in [launched, preloaded].map(|outcome| outcome.success().stderr) {
        // Only one total is compared: the first subscriber also sees the unmappings that loading the second causes.
        assert!(said.lines().count() == 2 && said.contains(&format!("given back: {bytes} bytes\n")), "{said}");
    }
    for (library, cause) in [
        ("missing.so", "No such file"),
        ("leaks", "does not define agent_subscriber_v1"),
        ("trace/manifest", "not a shared library"),
    ] {
        sandbox.command(&["inject-run", "--subscriber", library, "true"]).run().says(125, cause);
        sandbox
            .command(&["true"])
            .env("LD_PRELOAD", release("libagent.so"))
            .env("INJECT_OUTPUT", library.replace('/', "") + ".trace")
            .env("INJECT_SUBSCRIBER", library)
            .run()
            .says(0, "did not start");
    }
}

#[test]
fn the_count_example_counts_what_the_report_does() {
    let sandbox = Sandbox::with(&["workloads/churn.c"]);
    sandbox.record(&["./churn", "300000", "3"]);
    let expected = format!("allocations: {}\n", sandbox.exact_summary()["heap"]["allocations"]);
    assert_eq!(sandbox.command(&[&example("count"), "./churn", "300000", "3"]).run().quiet(), expected);
}

#[test]
fn the_self_test_fails_without_mapping_hooks() {
    let run = |mode: &str| {
        Sandbox::default().command(&["inject-info", "--self-test"]).env("INJECT_MMAP_HOOK_MODE", mode).run()
    };
    assert_eq!([run("patch").quiet(), run("reloc").quiet()], ["heap: ok\nmap: ok\nmodule: ok\n"; 2]);
    let failed = run("none");
    assert!(failed.status == 1 && failed.stdout.contains("map: no event arrived for mmap, shmat"), "{failed:?}");
}

#[test]
fn the_library_exports_what_the_header_declares_and_no_name_of_ucms() {
    let header = std::fs::read_to_string(source("../agent/include/agent.h")).unwrap();
    let declared = header
        .lines()
        .filter(|line| !line.starts_with([' ', '/', 't', '#', '_', 's']))
        .filter_map(|line| line.split_once('(')?.0.split(' ').nth(1));
    let mut declared: Vec<_> = declared
        .chain(["__asan_default_options", "__gmon_start__"])
        // An attacher calls these.
        .chain(["inject_exchange", "inject_serve", "inject_under_loader_lock"])
        .filter(|&name| name != "agent_subscriber_v1")
        .collect();
    declared.sort_unstable();
    let exported =
        Sandbox::default().command(&["nm", "-D", "--defined-only", "-j"]).arg(release("libagent.so")).run().quiet();
    assert_eq!(Vec::from_iter(exported.lines()), declared);
}
