//! `--python-objects`.

use super::*;

/// The line that holds the most at the peak, and its bytes.
fn largest_line(sandbox: &Sandbox) -> (Value, f64) {
    let summary = sandbox.exact_summary_with(&["--space", "python", "--by", "peak", "--frames", "python"]);
    let top = &summary["stacks"][0];
    (top["stack"][0]["line"].clone(), integer(&top["peak_bytes"]) as f64)
}

fn by_tracemalloc(sandbox: &Sandbox, python: &str) -> f64 {
    sandbox.command(&[python, "-S", "-X", "tracemalloc", "rows.py", "measure"]).run().quiet().trim().parse().unwrap()
}

#[test]
#[ignore = "needs Python: scripts/test runs it"]
fn a_line_holds_what_tracemalloc_says() {
    let sandbox = with_programs();
    for python in every_python() {
        sandbox.launch(&["--python-objects", &python, "-S", "rows.py"]).run().quiet();
        let (line, bytes) = largest_line(&sandbox);
        assert_eq!(line, line_of("rows.py", "bytes(111)"), "{python}");
        assert!((bytes / by_tracemalloc(&sandbox, &python) - 1.0).abs() < 0.001, "{python}: {bytes}");
        let summary = sandbox.summary();
        assert!(integer(&summary["python"]["frees"]) > 150_000 && integer(&summary["heap"]["allocations"]) < 20_000);
    }
}

#[test]
#[ignore = "needs Python: scripts/test runs it"]
fn they_can_be_sampled_and_aggregated() {
    let sandbox = with_programs();
    let expected = by_tracemalloc(&sandbox, SYSTEM);
    // With 3,500 samples, an estimate is off by a sixtieth.
    for (options, margin) in
        [(&["--aggregate"][..], 0.001), (&["--sample", "4K"], 0.1), (&["--sample", "4K", "--aggregate"], 0.1)]
    {
        sandbox.launch(&[&["--python-objects"], options, &[SYSTEM, "-S", "rows.py"]].concat()).run().quiet();
        let (line, bytes) = largest_line(&sandbox);
        assert_eq!(line, line_of("rows.py", "bytes(111)"));
        assert!((bytes / expected - 1.0).abs() < margin, "{options:?}: {bytes}");
    }
}

#[test]
#[ignore = "needs Python: scripts/test runs it"]
fn other_hooks_on_the_allocator_go_on_working() {
    let sandbox = with_programs();
    let printed = sandbox
        .launch(&["--python-objects", SYSTEM, "-S", "-X", "dev", "-X", "tracemalloc", "rows.py", "measure"])
        .run()
        .quiet();
    assert_eq!(largest_line(&sandbox).0, line_of("rows.py", "bytes(111)"));
    assert_eq!(printed.trim().parse(), Ok(by_tracemalloc(&sandbox, SYSTEM)));
    sandbox
        .launch(&["--python-objects", &conda("3.14t"), "-S", "-X", "dev", "rows.py"])
        .run()
        .says(0, "has debug hooks");
    assert_eq!(sandbox.summary()["complete"], false);
}

#[test]
#[ignore = "needs Python: scripts/test runs it"]
fn they_are_never_added_to_the_memory_that_they_lie_in() {
    let sandbox = with_programs();
    sandbox.launch(&["--python-objects", SYSTEM, "service.py"]).run().quiet();
    let summary = sandbox.summary();
    let folded = |options: &[&str]| {
        let outcome =
            sandbox.command(&["inject-report", "trace", "--format=folded", "--by=leaked"]).args(options).run();
        let sum: u64 =
            outcome.stdout.lines().map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum();
        (sum, outcome.stderr.contains("--space python shows them"))
    };
    let held = |space: &str| integer(&summary[space]["leaked_bytes"]);
    assert_eq!(folded(&[]), (held("heap") + held("mapped"), true));
    assert_eq!(folded(&["--space", "python"]), (held("python"), false));
    let budget = (held("heap") + held("mapped")).to_string();
    sandbox.report(&["--max-leaked", &budget]);
    assert_eq!(summary["timeline"]["columns"][5], "python_bytes");

    sandbox.record(&[SYSTEM, "service.py"]);
    assert_eq!(sandbox.summary()["python"], Value::Null);
}
