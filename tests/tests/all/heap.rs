//! Heap events: one for each call of the program's, counted as Valgrind counts.

use inject_tests::*;
use serde_json::Value;

/// Checks the trace of `every_call` against what it printed. `same_names` is false for allocators
/// that export one function under several names.
pub fn check_every_call(sandbox: &Sandbox, printed: &str, same_names: bool) {
    let events = sandbox.events("\"heap\"");
    assert!(printed.lines().count() >= 20);
    for (size, line) in (7001..).zip(printed.lines()) {
        let positions: Vec<_> = (0..events.len()).filter(|&index| events[index]["size"] == size).collect();
        assert_eq!(positions.len(), 1, "{line}");
        let made = &events[positions[0]];
        let freed = &events[positions[0] + 1];
        assert_eq!(
            (&made["kind"], &freed["kind"], &made["addr"]),
            (&"alloc".into(), &"free".into(), &freed["addr"]),
            "{line}"
        );
        assert_eq!(made["stack"][0]["function"], "main", "{line}");
        if same_names {
            assert_eq!(format!("{},{}", made["call"].as_str().unwrap(), freed["call"].as_str().unwrap()), line);
        }
    }
    sandbox.exact_summary();
}

fn brief(event: &Value) -> String {
    format!("{} {} {}", event["kind"].as_str().unwrap(), event["call"].as_str().unwrap(), event["size"])
}

#[test]
fn each_function_is_one_event_under_its_own_name() {
    let sandbox = Sandbox::default();
    for flags in [&["-DWITH_PVALLOC"][..], &["-static-libstdc++"]] {
        sandbox.build("programs/every_call.cpp", flags);
        check_every_call(&sandbox, &sandbox.record(&["./every_call"]), true);
    }
}

#[test]
fn the_sized_frees_are_one_event_each() {
    let sandbox = Sandbox::with(&["programs/sized_frees.c"]);
    sandbox.record(&["./sized_frees"]);
    let events: Vec<_> = sandbox.events("\"heap\"").iter().map(brief).collect();
    assert_eq!(
        events,
        ["alloc malloc 7301", "free free_sized null", "alloc aligned_alloc 7360", "free free_aligned_sized null"]
    );
}

#[test]
fn failures_are_events_and_realloc_is_a_free_and_an_alloc() {
    let sandbox = Sandbox::with(&["programs/edge_calls.cpp"]);
    let huge = 1u64 << 60;
    sandbox.record(&["./edge_calls"]);
    let events: Vec<_> =
        sandbox.events("\"heap\"").iter().map(brief).skip_while(|line| !line.ends_with("7101")).collect();
    let expected = [
        "alloc malloc 7101".into(),
        format!("alloc_failed malloc {huge}"),
        format!("alloc_failed calloc {}", 2 * huge),
        format!("alloc_failed realloc {}", huge + 1),
        "alloc_failed posix_memalign 7102".into(),
        "free realloc null".into(),
        "alloc realloc 7103".into(),
        "free realloc null".into(),
        format!("alloc_failed operator new {}", huge + 2),
    ];
    assert_eq!(events[..expected.len()], expected);
    assert_eq!(sandbox.marked("alloc", 7104).len(), 1);
    assert_eq!(sandbox.exact_summary()["heap"]["failures"], 5);
}

/// The counts of allocations, frees and bytes: first inject's, then Valgrind's.
fn counts_beside_valgrind(sandbox: &Sandbox, words: &[&str]) -> [[u64; 3]; 2] {
    let variables = [("PYTHONMALLOC", "malloc"), ("PYTHONHASHSEED", "0"), ("PYTHONDONTWRITEBYTECODE", "1")];
    let valgrind = ["valgrind", "--run-libc-freeres=no", "--run-cxx-freeres=no", "--undef-value-errors=no"];
    let theirs = sandbox.command(&[&valgrind, words].concat()).envs(variables).run().success();
    // Valgrind adds environment variables, and some programs allocate for each, so the traced run gets the same ones.
    let shown = sandbox.command(&["valgrind", "-q", "env", "-0"]).envs(variables).run().success().stdout;
    let environment = shown.split_terminator('\0').map(|entry| entry.split_once('=').unwrap());
    let environment = environment
        .map(|(name, value)| (name, if name == "LD_PRELOAD" { " ".repeat(value.len()) } else { value.into() }));
    assert_eq!(sandbox.traced(Mode::Launcher, words).env_clear().envs(environment).run().quiet(), theirs.stdout);
    let line = theirs.stderr.split("total heap usage:").nth(1).unwrap().lines().next().unwrap().replace(',', "");
    let theirs: Vec<u64> = line.split(' ').filter_map(|word| word.parse().ok()).collect();
    let heap = &sandbox.exact_summary()["heap"];
    let counts =
        [["allocations", "frees", "bytes_allocated"].map(|name| integer(&heap[name])), theirs.try_into().unwrap()];
    println!("{}: {:?} here, {:?} by Valgrind", words[0], counts[0], counts[1]);
    counts
}

#[test]
#[ignore = "needs Valgrind and SQLite: scripts/test runs it"]
fn counts_equal_valgrinds_on_sqlite() {
    let script = std::fs::read_to_string(source("workloads/queries.sql")).unwrap().replace("300000", "20000");
    let [ours, theirs] = counts_beside_valgrind(&Sandbox::default(), &["sqlite3", ":memory:", &format!("\n{script}")]);
    assert_eq!(ours, theirs);
}

#[test]
#[ignore = "needs Valgrind and Python: scripts/test runs it"]
fn counts_equal_valgrinds_on_python() {
    let script = std::fs::read_to_string(source("workloads/objects.py")).unwrap().replace("60_000", "2_000");
    let [ours, theirs] = counts_beside_valgrind(&Sandbox::default(), &["/usr/bin/python3", "-c", &script]);
    // Python hashes some objects by their addresses, so Valgrind's own count moves by a few between runs.
    assert!(ours[0].abs_diff(theirs[0]) < ours[0] / 10_000);
    assert_eq!(ours[0] - ours[1], theirs[0] - theirs[1]);
}

#[test]
#[ignore = "needs Valgrind: scripts/test runs it"]
fn counts_equal_valgrinds_on_cxx() {
    let sandbox = Sandbox::default();
    sandbox.build("programs/containers.cpp", &["-DWITH_REGEX"]);
    let [ours, theirs] = counts_beside_valgrind(&sandbox, &["./containers"]);
    // The agent has thread-local storage, which adds one 16-byte entry to the new thread's table of modules.
    assert_eq!(ours, [theirs[0], theirs[1], theirs[2] + 16]);
}

/// Checks the totals of the blocks that `handover` passes between threads, and returns the number of events.
fn check_handover(mode: Mode, clock: &str, threads: &str, rounds: &str) -> u64 {
    let sandbox = Sandbox::with(&["programs/handover.c"]);
    let printed = sandbox.traced(mode, &["./handover", threads, rounds]).env("INJECT_CLOCK", clock).run().quiet();
    let summary = sandbox.exact_summary();
    let ours = items(&summary["stacks"]).iter().filter(|row| row["stack"][0]["function"] == "pass_blocks");
    let sum = |field: &str| ours.clone().map(|row| integer(&row[field])).sum::<u64>();
    assert_eq!(format!("{} {}\n", sum("allocations"), sum("bytes_allocated")), printed);
    assert_eq!(sum("leaked_blocks"), 0);
    let [allocations, frees, held] =
        ["allocations", "frees", "leaked_blocks"].map(|name| integer(&summary["heap"][name]));
    assert_eq!(allocations - frees, held);
    allocations + frees
}

#[test]
#[ignore = "needs much CPU time: scripts/test runs it"]
fn totals_are_exact_over_64_threads_and_100_million_events() {
    assert!(check_handover(Mode::Launcher, "auto", "64", "700000") > 100_000_000);
}

#[test]
fn totals_are_exact_with_a_bare_preload_and_either_clock() {
    check_handover(Mode::Preload, "auto", "8", "200000");
    check_handover(Mode::Preload, "system", "8", "200000");
}

#[test]
fn totals_are_exact_over_a_thousand_live_threads() {
    check_handover(Mode::Launcher, "auto", "1000", "500");
}

#[test]
fn stacks_are_cut_at_the_depth_that_was_asked_for() {
    let sandbox = Sandbox::with(&["programs/recurse.c"]);
    for (depth, frames) in [("", 64), ("0", 0), ("3", 3), ("1024", 1024)] {
        sandbox.traced(Mode::Launcher, &["./recurse"]).env("INJECT_STACK_DEPTH", depth).run().quiet();
        let stack = sandbox.events("\"size\":7401")[0]["stack"].as_array().cloned().unwrap_or_default();
        assert_eq!(stack.len(), frames);
        assert!(stack.iter().all(|frame| frame["function"] == "descend"));
    }
}
