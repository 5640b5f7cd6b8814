//! Counts the instructions of the hot paths, so that a regression shows without timing.

use std::collections::HashMap;

use inject_tests::*;

/// The instructions of one round of a workload. Compressing is left out, since its work depends on the events' times.
fn per_round(sandbox: &Sandbox, program: &str, variables: &str) -> u64 {
    let [few, many] = [50_000, 150_000].map(|rounds| {
        let callgrind = "valgrind --tool=callgrind --smc-check=all-non-file --trace-children=yes --callgrind-out-file=/dev/null \
            --toggle-collect=inject_trace::codec::encode --collect-atstart=yes";
        let said = sandbox
            .shell(&format!("rm -rf trace; {callgrind} env {variables} ./{program} {rounds}"))
            .run()
            .success()
            .stderr;
        said.rsplit("refs:").next().unwrap().trim().replace(',', "").parse::<u64>().unwrap()
    });
    (many - few) / 100_000
}

#[test]
#[ignore = "needs Valgrind: scripts/test runs it"]
fn the_hot_paths_stay_within_their_instructions() {
    let sandbox = Sandbox::with(&["workloads/churn.c", "workloads/calls.c"]);
    // Valgrind's launcher is recorded too, so the program must overwrite that trace.
    // Readings of RSS and of the CPU clock come by time, so under Valgrind they would come many times too often.
    let agent = format!(
        "LD_PRELOAD={:?} INJECT_OUTPUT=trace INJECT_OVERWRITE=yes INJECT_RESIDENCY=no INJECT_OFF_CPU=no INJECT_SAMPLE_SEED=1",
        release("libagent.so")
    );
    // Each bound is about a tenth above the count on x86-64: first with the cycle counter, then with the system clock.
    // A round of calls.c is three calls, and its bound is close enough to show a fast path that is not taken.
    // On aarch64 nothing has been counted, and twice as many are allowed.
    let rows = [
        ("churn", "", [620, 670]),
        ("churn", "INJECT_STACK_DEPTH=0", [345, 400]),
        ("churn", "INJECT_SAMPLE=512K", [23, 23]),
        ("calls", "INJECT_FUNCTION='*'", [1070, 3200]),
        ("calls", "INJECT_ARGS='*'", [1310, 12700]),
        ("calls", "INJECT_FUNCTION='*' INJECT_MIN_DURATION=1s", [1120, 3250]),
    ];
    let has_counter =
        sandbox.command(&["inject-info", "--parsable"]).run().quiet().contains("source:the CPU's counter");
    let mut counts_alone = HashMap::new();
    let excess = rows.map(|(program, setting, bounds)| {
        let most = bounds[usize::from(!has_counter)] * if cfg!(target_arch = "x86_64") { 1 } else { 2 };
        let alone = *counts_alone.entry(program).or_insert_with(|| per_round(&sandbox, program, ""));
        let added = per_round(&sandbox, program, &format!("{agent} {setting}")) - alone;
        println!("{program} {setting}: {added} instructions added to a round");
        sandbox.exact_summary();
        added.saturating_sub(most)
    });
    assert_eq!(excess, [0; 6]);
}
