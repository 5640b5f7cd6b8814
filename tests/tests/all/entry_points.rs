//! The less usual functions of mimalloc and jemalloc. A unit test compares the agent's table with their exports.

use inject_tests::*;

fn record(sandbox: &Sandbox, library: &str, way: &str) -> Outcome {
    sandbox.traced(Mode::Launcher, &["./entry_points", way]).env("LD_PRELOAD", library).run().success()
}

/// Checks that each call that the program has printed is one allocation, that it is freed, and how many calls fail.
fn check(library: &str, way: &str, failures: usize) {
    let sandbox = Sandbox::with(&["programs/entry_points.c"]);
    let printed = record(&sandbox, library, way).quiet();
    let allocations = sandbox.events("\"kind\":\"alloc\"");
    assert!(!printed.is_empty());
    for (name, size) in printed.lines().map(|line| line.split_once(' ').unwrap()) {
        let size: u64 = size.parse().unwrap();
        let matching = allocations.iter().filter(|event| event["call"] == name && event["size"] == size);
        assert_eq!(matching.count(), 1, "{name}");
    }
    sandbox.exact_summary();
    // Only the C library's own blocks are left, such as the buffer of `stdout`.
    let frees = sandbox.events("\"kind\":\"free\"");
    let count = |events: &[serde_json::Value], address| events.iter().filter(|event| &event["addr"] == address).count();
    for event in &allocations {
        let is_own = event["size"] == 24 || printed.contains(&format!(" {}\n", event["size"]));
        assert!(!is_own || count(&frees, &event["addr"]) == count(&allocations, &event["addr"]), "{event}");
    }
    assert_eq!(sandbox.events("\"kind\":\"alloc_failed\"").len(), failures);
}

#[test]
#[ignore = "needs mimalloc: scripts/test runs it"]
fn each_call_of_mimalloc_is_one_allocation_of_its_size() {
    check("libmimalloc.so.2", "mimalloc", 1);
}

#[test]
#[ignore = "needs jemalloc: scripts/test runs it"]
fn xallocx_is_an_event_only_if_it_resizes() {
    check("libjemalloc.so.2", "jemalloc", 0);
}

#[test]
#[ignore = "needs mimalloc: scripts/test runs it"]
fn a_destroyed_heap_makes_the_trace_incomplete() {
    let sandbox = Sandbox::with(&["programs/entry_points.c"]);
    record(&sandbox, "libmimalloc.so.2", "destroy");
    let summary = sandbox.summary();
    assert!(summary["complete"] == false && summary["warnings"].to_string().contains("mi_heap_destroy"), "{summary}");
}
