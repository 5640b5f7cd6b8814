//! Durations, the call tree, and the filters that apply when reading.

use inject_tests::*;
use serde_json::{Value, json};

use super::{function, replay};

const CHOSEN: [&str; 8] = ["--args", "handle_request", "--args", "load_profile", "-F", "fetch_*", "-F", "render_rows"];

fn slow_requests(options: &[&str]) -> Sandbox {
    let sandbox = Sandbox::with(&["../examples/slow_requests.c"]);
    sandbox.launch(&[&CHOSEN, options, &["--events", "none", "./slow_requests"]].concat()).run().quiet();
    sandbox
}

/// The duration of each call of a function that does not recurse, shortest first.
fn durations(sandbox: &Sandbox, name: &str) -> Vec<u64> {
    let events = sandbox.events(&format!("\"function\":\"{name}\""));
    let mut all =
        Vec::from_iter(events.chunks(2).map(|pair| integer(&pair[1]["time_ns"]) - integer(&pair[0]["time_ns"])));
    all.sort_unstable();
    all
}

#[test]
fn percentiles_are_within_a_twentieth_and_the_maximum_is_exact() {
    let sandbox = slow_requests(&[]);
    let all = durations(&sandbox, "handle_request");
    let summary = sandbox.exact_summary();
    let row = function(&summary, "handle_request");
    assert_eq!((all.len(), integer(&row["max_ns"])), (5000, all[4999]));
    for (key, exact) in [("p50_ns", all[2499]), ("p99_ns", all[4949])] {
        assert!(integer(&row[key]).abs_diff(exact) <= exact / 20, "{key} of {row} is not {exact}");
    }
    assert!((1..=integer(&row["self_ns"])).contains(&integer(&row["tracer_ns"])), "{row}");
}

#[test]
fn each_slow_call_has_its_callers_its_arguments_and_a_command_that_replays_it() {
    for options in [&[][..], &["--min-duration", "50ms"]] {
        let sandbox = slow_requests(options);
        let summary = sandbox.exact_summary();
        let is_waiting = |call: &&Value| call.to_string().contains("former-37");
        let call = items(&summary["slowest_calls"]).iter().find(is_waiting).unwrap();
        assert!(integer(&call["duration_ns"]) >= 120_000_000 && integer(&call["off_cpu_ns"]) >= 110_000_000, "{call}");
        assert!(call.to_string().contains(&json!({"name": "id", "value": 3141}).to_string()), "{call}");
        let listing = sandbox.shell(call["replay"].as_str().unwrap()).run().quiet();
        assert!(listing.contains("fetch_from_archive") && listing.lines().count() <= 7, "{listing}");
    }
}

#[test]
fn folded_stacks_and_trees_of_time_add_up() {
    for options in [&[][..], &["--aggregate"]] {
        let sandbox = slow_requests(options);
        let summary = sandbox.exact_summary();
        let folded = sandbox.report(&["--format", "folded"]);
        let mut lines = Vec::from_iter(folded.lines());
        lines.sort_unstable();
        let line = |path: &str| format!("{path} {}", function(&summary, path.rsplit(';').next().unwrap())["self_ns"]);
        let paths = ["", ";load_profile", ";load_profile;fetch_from_archive", ";render_rows"];
        assert_eq!(lines, paths.map(|path| line(&format!("handle_request{path}"))));
        for (direction, ending) in [("top-down", " 1      fetch_from_archive"), ("bottom-up", " 1      handle_request")]
        {
            let tree = sandbox.report(&["--tree", direction]);
            assert!(tree.lines().any(|line| line.ends_with(ending)), "{tree}");
        }
    }
}

#[test]
fn filters_give_the_same_calls_when_reading_as_when_recording() {
    let whole = slow_requests(&[]);
    for filter in [["--call-depth", "2"], ["-N", "load_*"]] {
        assert_eq!(replay(&whole, &filter), replay(&slow_requests(&filter), &[]), "{filter:?}");
    }
    let long = durations(&whole, "handle_request").iter().filter(|&&nanoseconds| nanoseconds >= 50_000_000).count();
    let summary = whole.exact_summary_with(&["--min-duration", "50ms"]);
    assert_eq!(function(&summary, "handle_request")["calls"], long);
    assert_eq!(function(&summary, "fetch_from_archive")["calls"], 1);
}

#[test]
fn events_leaves_out_memory_when_reading() {
    let sandbox = Sandbox::with(&["programs/names/table.c"]);
    sandbox.launch(&["-F", "make_entry", "./table"]).run().quiet();
    assert_eq!(replay(&sandbox, &["--events", "none"]), ["make_entry"; 3]);
    assert_eq!(replay(&sandbox, &["--events", "heap"]).len(), 9);
}

#[test]
fn a_diff_has_each_functions_old_and_new_times() {
    let sandbox = slow_requests(&["-N", "fetch_*"]);
    let old = sandbox.exact_summary();
    sandbox.shell("mv trace old").run().quiet();
    sandbox.launch(&[&CHOSEN[..], &["--events", "none", "./slow_requests"]].concat()).run().quiet();
    let diff: Value = serde_json::from_str(&sandbox.report(&["--diff", "old", "--format", "json"])).unwrap();
    assert_eq!(function(&diff, "load_profile")["old"]["self_ns"], function(&old, "load_profile")["self_ns"]);
    let added = function(&diff, "fetch_from_archive");
    assert_eq!((integer(&added["old"]["calls"]), integer(&added["new"]["calls"])), (0, 1));
    assert!(sandbox.report(&["--diff", "old"]).contains("fetch_from_archive"));
}

#[test]
fn the_time_that_is_not_off_the_cpu_is_the_kernels_cpu_time() {
    let sandbox = Sandbox::with(&["programs/waits.c"]);
    for options in [&[][..], &["--min-duration", "100ms"]] {
        let printed = sandbox.launch(&[options, &["-F", "nap*", "-F", "spins", "./waits"]].concat()).run().quiet();
        let summary = sandbox.exact_summary();
        for (name, cpu_ns) in ["naps", "spins"].into_iter().zip(printed.split_whitespace()) {
            let row = function(&summary, name);
            let ran_ns = integer(&row["total_ns"]) - integer(&row["off_cpu_ns"]);
            assert!(
                ran_ns.abs_diff(cpu_ns.parse().unwrap()) < integer(&row["total_ns"]) / 20,
                "{row} ran for {cpu_ns}"
            );
        }
    }
    sandbox.launch(&["--set", "OFF_CPU=no", "-F", "naps", "./waits"]).run().quiet();
    assert!(function(&sandbox.exact_summary(), "naps")["off_cpu_ns"].is_null());
}

#[test]
#[ignore = "needs Go, DuckDB and Perfetto's messages: scripts/test runs it"]
fn exports_have_times_and_values() {
    let sandbox = slow_requests(&[]);
    for format in ["pprof", "parquet", "perfetto"] {
        sandbox.report(&["--format", format, "-o", format]);
    }
    let top = sandbox.command(&["go", "tool", "pprof", "-top", "-unit=ns", "pprof"]).run().success().stdout;
    let own_ns = function(&sandbox.exact_summary(), "fetch_from_archive")["self_ns"].to_string();
    assert!(top.lines().any(|line| line.trim().starts_with(&own_ns) && line.ends_with("fetch_from_archive")), "{top}");
    let script = "import duckdb
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace
print(duckdb.sql(\"select function from read_parquet('parquet') where args like '%former-37%' order by time_ns\").fetchall())
for packet in Trace.FromString(open('perfetto', 'rb').read()).packet:
    values = {one.name: one.string_value or one.int_value for one in packet.track_event.debug_annotations}
    if values.get('id') == 3141: print(packet.track_event.name, values)";
    assert_eq!(
        sandbox.command(&[&python("bin/python"), "-c", script]).run().quiet(),
        "[('handle_request',), ('load_profile',)]\nhandle_request {'id': 3141, 'user': 'former-37', 'rows': 20}\n"
    );
}
