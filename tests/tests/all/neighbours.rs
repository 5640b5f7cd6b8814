//! Other tools that patch, interpose or debug the same process.

use std::process::Command;

use inject_tests::*;

use crate::mappings::has_loss;

#[test]
#[ignore = "needs UCX: scripts/test runs it"]
fn ucx_and_the_agent_both_see_every_unmapping() {
    let sandbox = Sandbox::with(&["programs/ucm_client.c"]);
    for preload in ["", "libucs.so.0"] {
        let mut command = sandbox.traced(Mode::Launcher, &["./ucm_client"]);
        let lost = command.env("LD_PRELOAD", preload).env("UCX_MEM_MMAP_HOOK_MODE", "bistro").run().quiet();
        assert_eq!(lost.lines().filter(|lost| has_loss(&sandbox, address(lost))).count(), 5, "{lost}");
        assert_eq!(sandbox.marked("map", 749_568).len(), 1);
        let summary = sandbox.exact_summary();
        // The allocator's mappings pass through UCX too, and are still not the program's.
        assert!((749_568..16 << 20).contains(&integer(&summary["mapped"]["peak_bytes"])), "{}", summary["mapped"]);
    }
}

#[test]
fn a_second_interposer_and_the_agent_both_see_each_call_once() {
    let sandbox = Sandbox::with(&["programs/leaks.c"]);
    let agent = release("libagent.so");
    Command::new(env!("CARGO")).args(["build", "--release", "--package", "interposer"]).run().success();
    let [agent, other] = [agent, release("libinterposer.so")].map(|path| path.display().to_string());
    for preload in [format!("{agent}:{other}"), format!("{other}:{agent}")] {
        for mechanism in ["patch", "reloc"] {
            let mut command = sandbox.traced(Mode::Preload, &["./leaks"]);
            let told =
                command.env("LD_PRELOAD", &preload).env("INJECT_MMAP_HOOK_MODE", mechanism).run().success().stderr;
            assert_eq!(told, "malloc\n".repeat(30) + "mmap\n");
            assert_eq!([sandbox.marked("alloc", 100_000).len(), sandbox.marked("map", 10 << 20).len()], [30, 1]);
            assert_eq!(sandbox.exact_summary()["mapped"]["peak_bytes"], 10 << 20);
        }
    }
}

#[test]
#[ignore = "needs gdb: scripts/test runs it"]
fn gdb_stops_in_a_library_that_is_opened_later() {
    let sandbox = Sandbox::default();
    sandbox.build_folder(&source("probes/dlopen_runpath"), "".as_ref());
    let wrapper = format!("set exec-wrapper env LD_PRELOAD={} INJECT_OUTPUT=trace", release("libagent.so").display());
    let steps = [
        &wrapper,
        "set breakpoint pending on",
        "break leaf",
        "run",
        "break malloc",
        "continue",
        "backtrace",
        "delete",
        "continue",
    ];
    let mut gdb = sandbox.command(&["gdb", "-nx", "-batch", "./main"]);
    let session = gdb.args(steps.iter().flat_map(|step| ["-ex", step])).run().success().stdout;
    assert!(
        session.contains("Breakpoint 1, leaf") && session.contains(" in main ") && session.contains("\nok\n"),
        "{session}"
    );
    assert_eq!(sandbox.marked("alloc", 701_314).len(), 1);
}

#[test]
#[ignore = "needs Valgrind: scripts/test runs it"]
fn valgrind_runs_as_it_does_alone_and_the_trace_says_why_it_is_empty() {
    let sandbox = Sandbox::with(&["programs/leaks.c"]);
    let said = sandbox.traced(Mode::Launcher, &["valgrind", "./leaks"]).run().success().stderr;
    assert!(said.contains("31 allocs, 1 frees") && said.contains("untraced: it is statically linked"), "{said}");
    assert_eq!(sandbox.summary()["complete"], false);
}

#[test]
fn sanitized_programs_are_recorded_and_keep_their_own_reports() {
    let sandbox = Sandbox::default();
    for (flags, finds_leaks) in
        [("address", true), ("address -static-libasan", true), ("leak", true), ("thread", false), ("undefined", false)]
    {
        let flags = format!("-fno-omit-frame-pointer -fsanitize={flags}");
        sandbox.build("programs/leaks.c", &flags.split(' ').collect::<Vec<_>>());
        let alone = sandbox.command(&["./leaks"]).run();
        let traced = sandbox.traced(Mode::Launcher, &["./leaks"]).run();
        let names_the_leak =
            |outcome: &Outcome| ["in lose_records", "in main"].iter().all(|frame| outcome.stderr.contains(frame));
        assert_eq!((traced.status, names_the_leak(&traced)), (alone.status, finds_leaks), "{flags}: {}", traced.stderr);
        assert_eq!(sandbox.marked("alloc", 100_000).len(), 30, "{flags}");
    }
}
