//! Traces of every released format, whole and from the future. `trace/tests` damages them byte by byte.

use std::fs;

use inject_tests::*;

fn with_saved(name: &str) -> Sandbox {
    let sandbox = Sandbox::default();
    sandbox
        .command(&["cp".as_ref(), "-r".as_ref(), source("traces").join(name).as_os_str(), "trace".as_ref()])
        .run()
        .quiet();
    sandbox
}

#[test]
fn format_1_opens_whole() {
    let sandbox = with_saved("format-1");
    assert_eq!(sandbox.exact_summary()["heap"]["leaked_bytes"], 203_007_801);
    assert_eq!(sandbox.report(&["--format", "jsonl"]), fs::read_to_string(source("traces/format-1.jsonl")).unwrap());
}

#[test]
fn a_cut_trace_is_read_with_a_warning() {
    let sandbox = with_saved("format-1");
    sandbox.shell("truncate -s -1 trace/*.events").run().quiet();
    assert!(sandbox.command(&["inject-report", "trace"]).run().success().stderr.contains("damaged or missing bytes"));
    let summary = sandbox.summary();
    assert!(summary["complete"] == false && integer(&summary["heap"]["allocations"]) > 30);
}

#[test]
fn a_newer_format_is_refused_by_name() {
    let (sandbox, body) = (with_saved("format-1"), "inject trace\nformat 9\nrun 0000000000000001\n");
    fs::write(sandbox.path("trace/manifest"), format!("{body}crc {:08x}\n", crc32fast::hash(body.as_bytes()))).unwrap();
    sandbox.command(&["inject-report", "trace"]).run().says(1, "trace format 9");
}
