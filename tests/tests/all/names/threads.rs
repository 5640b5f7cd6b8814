//! Threads' names, and pools of like workers.

use inject_tests::*;

fn workers(options: &[&str]) -> Sandbox {
    let sandbox = Sandbox::with(&["programs/names/workers.c"]);
    sandbox.launch(&[options, &["./workers"]].concat()).run().quiet();
    sandbox
}

#[test]
fn events_and_the_summary_have_each_threads_name() {
    let sandbox = workers(&[]);
    assert_eq!(sandbox.marked("alloc", 7002)[0]["thread_name"], "janitor-of-the-");
    assert_eq!(sandbox.marked("alloc", 7003)[0]["thread_name"], "up\x1b[2Jloader");
    let summary = sandbox.exact_summary();
    let threads = items(&summary["processes"][0]["threads"]);
    for event in sandbox.marked("alloc", 7001) {
        let thread = threads.iter().find(|thread| thread["tid"] == event["tid"]).unwrap();
        assert_eq!((&thread["name"], integer(&thread["bytes_allocated"])), (&event["thread_name"], 8001));
    }
    let all = threads.iter().map(|thread| integer(&thread["allocations"])).sum::<u64>();
    assert_eq!(all, summary["processes"][0]["heap"]["allocations"]);
}

#[test]
fn a_name_chooses_all_that_its_threads_have_allocated() {
    let sandbox = workers(&[]);
    for (name, bytes) in [("worker-*", 4 * 8001), (" worker-10 ", 8001), ("janitor-of-the-whole-cache", 7002)] {
        assert_eq!(sandbox.exact_summary_with(&["--thread", name])["heap"]["bytes_allocated"], bytes, "{name}");
    }
    sandbox
        .command(&["inject-report", "trace", "--thread", "nobody"])
        .run()
        .says(0, "no allocation or call is of that thread");
}

#[test]
fn like_workers_are_one_row_and_an_outlier_has_its_own() {
    for options in [&[][..], &["--aggregate"]] {
        let text = workers(options).report(&[]);
        let rows = Vec::from_iter(text.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" ")));
        for wanted in [
            "4 of 31.3 KiB 8 worker-*",
            "6 of exit 0 1.0 KiB 6.0 KiB 6 ./workers",
            " exit 0 1.0 MiB 1.0 MiB 1 ./workers",
        ] {
            assert!(rows.iter().any(|row| row.ends_with(wanted)), "{wanted} is not in {text}");
        }
        assert!(text.contains("loader") && !text.contains('\x1b'), "{text}");
    }
}

#[test]
#[ignore = "needs DuckDB: scripts/test runs it"]
fn exports_have_the_names() {
    let sandbox = workers(&[]);
    sandbox.report(&["--format", "parquet", "-o", "events.parquet"]);
    let query =
        "import duckdb; print(duckdb.sql(\"select thread_name from 'events.parquet' where size = 7002\").fetchall())";
    assert_eq!(sandbox.command(&[&python("bin/python"), "-c", query]).run().quiet(), "[('janitor-of-the-',)]\n");
    sandbox.report(&["--format", "perfetto", "-o", "events.pftrace"]);
    let tracks = "from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace
threads = (packet.track_descriptor.thread for packet in Trace.FromString(open('events.pftrace', 'rb').read()).packet)
print({thread.tid: thread.thread_name for thread in threads}[int(__import__('sys').argv[1])])";
    let tid = sandbox.marked("alloc", 7002)[0]["tid"].to_string();
    assert_eq!(sandbox.command(&[&python("bin/python"), "-c", tracks, &tid]).run().quiet(), "janitor-of-the-\n");
}
