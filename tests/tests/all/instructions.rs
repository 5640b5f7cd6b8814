//! Counts the instructions of the hot paths, so that a regression shows without timing.

use inject_tests::*;

/// What one more round of a workload takes. With a bare preload, that includes compressing its events.
fn per_round(sandbox: &Sandbox, program: &str, variables: &str) -> u64 {
    let [few, many] = [50_000, 150_000].map(|rounds| {
        let callgrind =
            "valgrind --tool=callgrind --smc-check=all-non-file --trace-children=yes --callgrind-out-file=/dev/null";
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
fn the_hot_paths_stay_within_their_instructions() {
    let sandbox = Sandbox::with(&["workloads/churn.c", "workloads/calls.c"]);
    // Valgrind's own first stage is recorded too, and then overwritten.
    let agent = format!(
        "LD_PRELOAD={:?} INJECT_OUTPUT=trace INJECT_OVERWRITE=yes INJECT_RESIDENCY=no INJECT_SAMPLE_SEED=1",
        release("libagent.so")
    );
    // Each bound is about a tenth above the count. A round of calls.c is three calls.
    let rows = [
        ("churn", "", 1),
        ("churn", "INJECT_STACK_DEPTH=0", 1),
        ("churn", "INJECT_SAMPLE=512K", 1),
        ("calls", "INJECT_FUNCTION='*'", 1),
    ];
    let excess = rows.map(|(program, setting, most)| {
        let alone = per_round(&sandbox, program, "");
        let added = per_round(&sandbox, program, &format!("{agent} {setting}")) - alone;
        println!("{program} {setting}: {added} instructions added to a round");
        sandbox.exact_summary();
        added.saturating_sub(most)
    });
    assert_eq!(excess, [0; 4]);
}
