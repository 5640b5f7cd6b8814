//! Sampling and aggregation, which keep long recordings small.

use inject_tests::*;
use serde_json::{Value, json};

fn trace_bytes(sandbox: &Sandbox) -> u64 {
    sandbox.shell("find trace -type f -exec cat {} + | wc -c").run().quiet().trim().parse().unwrap()
}

/// Compares sampled totals with exact ones. `allocator` is a library to preload, or empty for glibc's allocator.
fn check_sampled_totals(allocator: &str) {
    let sandbox = Sandbox::with(&["programs/mixed.cpp"]);
    let summary = |sample: &str| {
        sandbox
            .launch(&["--sample", sample, "--set", "SAMPLE_SEED=1", "./mixed", "500000"])
            .env("LD_PRELOAD", allocator)
            .run()
            .quiet();
        (sandbox.exact_summary(), trace_bytes(&sandbox))
    };
    let (exact, all_bytes) = summary("0");
    let (sampled, few_bytes) = summary("4K");
    for key in ["allocations", "frees", "bytes_allocated", "peak_bytes", "leaked_bytes"] {
        let ratio = integer(&sampled["heap"][key]) as f64 / integer(&exact["heap"][key]) as f64;
        println!("{allocator} {key}: {ratio:.3}");
        assert!((0.95..1.05).contains(&ratio), "{allocator} {key}: {ratio}");
    }
    assert!(few_bytes < all_bytes / 3 && sandbox.report(&[]).contains("estimates"));
}

#[test]
fn sampled_totals_are_within_a_twentieth_of_the_exact_ones() {
    check_sampled_totals("");
}

#[test]
#[ignore = "needs jemalloc: scripts/test runs it"]
fn sampled_totals_are_as_close_with_jemalloc() {
    check_sampled_totals("libjemalloc.so.2");
}

#[test]
fn mappings_are_not_sampled_and_the_allocators_are_still_its_own() {
    let sandbox = Sandbox::with(&["programs/service.c", "programs/mixed.cpp"]);
    for (words, own) in [(&["./service"][..], (1 << 30) + (40 << 20)), (&["./mixed", "10000"], 0)] {
        sandbox.launch(&[&["--sample", "512K"], words].concat()).run().quiet();
        assert_eq!(sandbox.exact_summary()["mapped"]["peak_bytes"], own);
    }
}

#[test]
fn aggregated_totals_are_the_exact_ones() {
    let sandbox = Sandbox::with(&["programs/service.c", "programs/mixed.cpp"]);
    let figures = |options: &[&str], script: &str, keys: &[&str]| {
        sandbox.launch(&[options, &["-F", "remember_session", "sh", "-c", script]].concat()).run().success();
        let summary = sandbox.exact_summary();
        let heap = Value::from_iter(keys.iter().map(|&key| summary["heap"][key].clone()));
        json!([heap, summary["mapped"], summary["functions"][0]["calls"], items(&summary["processes"]).len()])
    };
    // With threads, the peak and the leaks depend on scheduling, so they are not compared.
    for (script, keys) in [
        ("./mixed 300000", &["allocations", "bytes_allocated"][..]),
        ("./service; exec ./service", &["allocations", "peak_bytes", "leaked_bytes"]),
    ] {
        assert_eq!(figures(&[], script, keys), figures(&["--aggregate"], script, keys));
    }
    let text = sandbox.report(&[]);
    let timeline = sandbox.summary()["timeline"]["rows"].take();
    assert!(text.contains("remember_session at") && text.contains("held free by the allocator"), "{text}");
    assert!(items(&timeline).iter().map(|row| integer(&row[1])).max() >= Some(70_000_000));
    let refused = sandbox.command(&["inject-report", "trace", "--format", "jsonl"]).run();
    assert!(refused.status == 2 && refused.stderr.contains("--aggregate"), "{refused:?}");
}

#[test]
#[ignore = "needs GNU time: scripts/test runs it"]
fn size_and_memory_stay_small_at_ten_times_the_length() {
    let sandbox = Sandbox::with(&["workloads/churn.c"]);
    let measure = |pairs: &str| {
        let words =
            ["time", "-f", "%M", "inject-run", "-q", "--aggregate", "--overwrite", "-o", "trace", "./churn", pairs];
        let kib: u64 = sandbox.command(&words).run().success().stderr.trim().parse().unwrap();
        assert_eq!(sandbox.exact_summary()["heap"]["allocations"].to_string(), pairs);
        let bytes = trace_bytes(&sandbox);
        [bytes, kib]
    };
    let short = measure("1000000");
    let long = measure("10000000");
    println!("bytes and KiB: {short:?} {long:?}");
    // The history fills up in the first seconds. The events would take 90 MB.
    assert!(long[0] < 1 << 20 && long[1] < short[1] * 5 / 4, "{short:?} {long:?}");
}

#[test]
fn a_killed_launcher_leaves_totals_that_say_so_and_the_program_runs_on() {
    let sandbox = Sandbox::with(&["workloads/churn.c"]);
    let script = "echo ready; until [ -e go ]; do sleep 0.1; done; ./churn 1000000; echo done";
    let running = sandbox.launch(&["--aggregate", "sh", "-c", script]).start();
    running.wait_for("ready");
    wait_until(|| sandbox.command(&["inject-report", "trace"]).run().stdout.contains("until"));
    running.signal(rustix::process::Signal::KILL);
    std::fs::write(sandbox.path("go"), "").unwrap();
    running.wait_for("done");
    assert!(sandbox.summary()["complete"] == false && sandbox.report(&[]).contains("its launcher was killed"));
}
