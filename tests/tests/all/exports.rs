//! Each export, read by the tool that it is for.

use std::fs;

use inject_tests::*;
use serde_json::{Value, json};

use crate::views::recorded_service;

fn exported(format: &str) -> (Sandbox, Value) {
    let sandbox = recorded_service();
    sandbox.report(&["--format", format, "-o", "export"]);
    let heap = sandbox.summary()["heap"].take();
    (sandbox, heap)
}

fn read_in_python(sandbox: &Sandbox, words: [&str; 2]) -> Value {
    let output =
        sandbox.command(&[python("bin/python")]).arg(source("programs/read_exports.py")).args(words).run().quiet();
    serde_json::from_str(&output).unwrap()
}

#[test]
#[ignore = "needs heaptrack: scripts/test runs it"]
fn heaptrack_print_has_the_same_totals() {
    let (sandbox, heap) = exported("heaptrack");
    let text = sandbox.command(&["heaptrack_print", "--print-leaks", "1", "--file", "export"]).run().quiet();
    let calls = format!("calls to allocation functions: {} ", heap["allocations"]);
    for part in
        [&calls, "peak heap memory consumption: 70.00M", "10.00M leaked over 10000 calls from\nremember_session\n  at "]
    {
        assert!(text.contains(part), "{part}\n{text}");
    }
}

#[test]
#[ignore = "needs Valgrind: scripts/test runs it"]
fn ms_print_has_the_peak_with_its_stacks() {
    let (sandbox, _) = exported("massif");
    let text = sandbox.command(&["ms_print", "export"]).run().quiet();
    assert!(text.contains("(peak)") && text.contains("85.71% (60,000,000B) 0x0: serve_requests ("), "{text}");
}

#[test]
#[ignore = "needs Go: scripts/test runs it"]
fn pprof_has_each_measure_by_function() {
    let (sandbox, _) = exported("pprof");
    for (index, row) in [("inuse_space", "10000000B remember_session"), ("peak_space", "60000000B serve_requests")] {
        let script = format!(
            "go tool pprof -top -unit B -tagfocus space=heap -sample_index {index} export | awk '{{print $1, $6}}'"
        );
        let text = sandbox.shell(&script).env("HOME", sandbox.path("")).run().success().stdout;
        assert!(text.contains(row), "{text}");
    }
}

#[test]
fn folded_stacks_add_up() {
    let (sandbox, heap) = exported("folded");
    let text = fs::read_to_string(sandbox.path("export")).unwrap();
    let amounts = text
        .lines()
        .filter(|line| !line.contains("[mapped]"))
        .map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap());
    assert_eq!(heap["bytes_allocated"], amounts.sum::<u64>());
    assert!(
        text.contains(";main;serve_requests;remember_session 10000000\n") && text.contains(";[mapped] 41943040\n"),
        "{text}"
    );
}

#[test]
#[ignore = "needs Perfetto's Python package: scripts/test runs it"]
fn perfettos_schema_finds_slices_and_counters() {
    let (sandbox, heap) = exported("perfetto");
    let seen = read_in_python(&sandbox, ["perfetto", "export"]);
    assert_eq!(
        json!([seen["slices"]["remember_session"], seen["open"], seen["peaks"]["heap"]]),
        json!([10_000, 0, heap["peak_bytes"]])
    );
    assert!(integer(&seen["peaks"]["rss"]) > 100 << 20, "{seen}");
}

#[test]
#[ignore = "needs DuckDB: scripts/test runs it"]
fn duckdb_queries_events_with_their_stacks() {
    let (sandbox, _) = exported("parquet");
    let query = "select function, count(*), sum(size) from read_parquet('export') where kind = 'alloc' and stack like '%serve_requests%main%' group by 1 order by 1";
    let rows = json!([["remember_session", 10_000, 10_000_000], ["serve_requests", 10_000, 60_000_000]]);
    assert_eq!(read_in_python(&sandbox, ["parquet", query]), rows);
}

#[test]
#[ignore = "needs Chromium and Playwright: scripts/test runs it"]
fn the_page_passes_its_tests_in_a_browser() {
    let sandbox = Sandbox::default();
    // One file at a time, so that each has the whole time limit.
    for file in ["selection", "views", "access"] {
        let mut pytest = sandbox.command(&[
            &python("bin/python"),
            "-B",
            "-m",
            "pytest",
            "-q",
            "-p",
            "no:cacheprovider",
            "--basetemp=work",
        ]);
        let outcome = pytest.arg(source(format!("page/test_{file}.py"))).run();
        assert_eq!(outcome.status, 0, "{}", outcome.stdout);
    }
}
