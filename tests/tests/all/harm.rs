//! Programs that do what the agent's own work could trip over. Each must run as it does alone.

use inject_tests::*;

/// `-z now` keeps the loader's lazy binding, which needs much stack and libc's thread pointer, out of these programs.
fn sandbox_with(program: &str) -> Sandbox {
    let sandbox = Sandbox::default();
    sandbox.build(&format!("programs/{program}.c"), &["-Wl,-z,now", "-fno-stack-protector"]);
    sandbox
}

#[track_caller]
fn runs(sandbox: &Sandbox, words: &[&str]) {
    assert_eq!(sandbox.launch(words).run().success().stdout, "ok\n", "{words:?}");
}

#[test]
fn a_thread_with_a_pointer_of_its_own_is_passed_on_and_counted() {
    let sandbox = sandbox_with("foreign_thread");
    let on_any_machine = ["zeros", "concurrent", "null", "unseen"];
    for way in on_any_machine.into_iter().chain(cfg!(target_arch = "x86_64").then_some("switched")) {
        for options in [&[][..], &["-F", "own_function"], &["--sample", "1"], &["--set", "MMAP_HOOK_MODE=reloc"]] {
            runs(&sandbox, &[options, &["./foreign_thread", way]].concat());
            let summary = sandbox.summary();
            assert!(summary["complete"] == false && integer(&summary["lost_events"]) >= 2, "{way} {options:?}");
            assert_eq!(sandbox.marked("alloc", 7001).len(), 1, "{way} {options:?}");
        }
    }
}

#[test]
fn the_unwinder_survives_a_stack_that_has_gone() {
    let sandbox = sandbox_with("other_stacks");
    for way in ["munmap", "inline", "protect"] {
        runs(&sandbox, &["./other_stacks", way]);
        let names = |size: u64| {
            let events = sandbox.events(&format!("\"size\":{size}"));
            Vec::from_iter(
                events
                    .iter()
                    .map(|event| Vec::from_iter(items(&event["stack"]).iter().map(|frame| frame["function"].clone()))),
            )
        };
        let [before, after] = &names(7001)[..] else { panic!("{way}: it allocates twice") };
        assert!(before.len() > 2 && before[..2] == ["run_task", "start_on"], "{way}: {before:?}");
        assert_eq!(*after, ["run_task", "start_on"], "{way}");
        assert_eq!(names(7002), [["run_task", "start_on"]], "{way}");
    }
}

#[test]
fn madvise_drops_every_page_even_where_the_agents_frames_are() {
    let sandbox = sandbox_with("other_stacks");
    runs(&sandbox, &["./other_stacks", "discard"]);
    assert_eq!(sandbox.marked("unmap", 64 << 10).len(), 5);
}

#[test]
fn a_bad_pointer_gets_efault() {
    let sandbox = sandbox_with("bad_pointers");
    assert_eq!(sandbox.command(&["./bad_pointers"]).run().quiet(), "ok\n");
    runs(&sandbox, &["--set", "BACKTRACE=yes", "./bad_pointers"]);
    sandbox.exact_summary();
}

#[test]
fn a_child_that_is_killed_while_it_looks_for_a_program_costs_its_parent_nothing() {
    let sandbox = sandbox_with("killed_children");
    runs(&sandbox, &["./killed_children", "exec"]);
    sandbox.exact_summary();
    assert_eq!([sandbox.marked("alloc", 7001).len(), sandbox.marked("map", 7003).len()], [50, 50]);
}

#[test]
fn a_child_that_dies_with_the_agents_lock_hangs_nobody() {
    let sandbox = sandbox_with("killed_children");
    runs(&sandbox, &["./killed_children", "fork"]);
    assert!(sandbox.marked("alloc", 7001).len() == 50 || sandbox.summary()["complete"] == false);
    assert_eq!(sandbox.marked("map", 7003).len(), 50);
}

#[test]
fn modes_that_the_program_sets_lose_no_event() {
    let sandbox = sandbox_with("modes");
    let on_any_machine = ["mlockall", "lenient", "refusing", "trapping", "unmap", "child", "forkless"];
    for mode in on_any_machine.into_iter().chain(cfg!(target_arch = "x86_64").then_some("counter")) {
        runs(&sandbox, &["./modes", mode]);
        assert!(integer(&sandbox.exact_summary()["heap"]["allocations"]) > 100_000, "{mode}");
        // The program sleeps between these two.
        let [first, last] = [7001, 7002].map(|size| integer(&sandbox.marked("alloc", size)[0]["time_ns"]));
        assert!(last - first >= 199_000_000, "{mode}");
    }
}

#[test]
fn in_strict_seccomp_mode_every_event_is_counted_as_lost() {
    let sandbox = sandbox_with("modes");
    runs(&sandbox, &["./modes", "strict"]);
    assert!(integer(&sandbox.summary()["lost_events"]) >= 100_000);
}

#[test]
#[ignore = "needs root: scripts/test runs it"]
fn without_proc_other_threads_are_assumed_and_every_allocation_is_still_seen() {
    let sandbox = sandbox_with("frees_all");
    sandbox.build_against("programs/attach_under_threads.c", "agent");
    let script = "mount -t tmpfs none /proc; LD_PRELOAD=$(inject-run --agent-path) INJECT_OUTPUT=trace ./frees_all; ./attach_under_threads";
    assert_eq!(sandbox.root_shell(script).run().success().stdout, "ok\n");
    assert!(integer(&sandbox.exact_summary()["heap"]["allocations"]) >= 4000);
}

#[test]
#[ignore = "needs node: scripts/test runs it"]
fn node_walks_its_own_stack_with_every_function_traced() {
    let sandbox = Sandbox::default();
    let script = "const rows = Array.from({length: 2000}, (_, index) => ({index}));
        try { JSON.parse('{') } catch (error) { console.log(error.name, rows.length) }";
    let outcome = sandbox.launch(&["--events", "none", "-F", "*,libnode.so*!*", "node", "-e", script]).run().success();
    assert_eq!(outcome.stdout, "SyntaxError 2000\n");
    assert!(items(&sandbox.summary()["functions"]).len() > 1000);
}

#[test]
#[ignore = "needs chromium and root: scripts/test runs it"]
fn chromium_renders_a_page_with_its_sandbox_on() {
    let sandbox = Sandbox::default();
    std::fs::write(sandbox.path("page.html"), "<body style='background: red'><h1>Rendered</h1>").unwrap();
    // Chromium refuses to run its sandbox as root.
    let script = r#"cp "$(command -v inject-run)" .; chmod 777 .; chmod 644 page.html
        shoot() { name=$1; shift; setpriv --reuid=65534 --regid=65534 --clear-groups env HOME="$PWD" XDG_CACHE_HOME="$PWD/cache" "$@" \
            chromium --headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update \
            --disable-sync --user-data-dir="$PWD/$name" --screenshot="$PWD/$name.png" "file://$PWD/page.html"; }
        shoot alone; shoot recorded ./inject-run -q -o trace; cmp alone.png recorded.png"#;
    sandbox.root_shell(script).run().success();
    assert!(integer(&sandbox.summary()["heap"]["allocations"]) > 10_000);
}
