//! A trace that would outgrow `--max-trace` or its disk.

use super::*;

#[test]
fn near_max_trace_the_events_give_way_to_exact_totals() {
    let mut service = Service::start(&["--max-trace", "8M"]);
    let trace = service.sandbox.path("trace");
    service.ask("c");
    assert_eq!(service.sandbox.marked("alloc", 7001).len(), 1, "events are kept below the limit");

    service.send("bbbsq");
    let mut most = 0;
    wait_until(|| {
        most = most.max(disk_usage(&trace).1);
        !Path::new(&format!("/proc/{}", service.printed("pid"))).exists()
    });
    assert!(service.launcher.finish().success().stderr.contains("--max-trace of 8.0 MiB"));
    assert!(most <= 8 << 20 && disk_usage(&trace).1 < 1 << 20, "{most}");

    let summary = service.sandbox.exact_summary();
    assert_eq!(summary["heap"]["allocations"], 3_002_101);
    assert_eq!(summary["heap"]["bytes_allocated"], 3 * service.printed("bytes") + 1_107_001);
    assert_eq!(still_held(&summary), [("fill_cache", 1_000_000), ("open_session", 100_000), ("load_settings", 7001)]);
    let refused = service.sandbox.command(&["inject-report", "trace", "--format", "jsonl"]).run();
    assert!(refused.status == 2 && refused.stderr.contains("grew too large"), "{refused:?}");
}

#[test]
fn many_small_processes_reach_max_trace_too() {
    let mut service = Service::start(&["--max-trace", "5M"]);
    service.ask("jj");
    assert!(service.stop().contains("--max-trace"));
    let (files, bytes) = disk_usage(&service.sandbox.path("trace"));
    assert!(files < 10 && bytes < 1 << 20, "{files} files, {bytes} bytes");
    assert_eq!(still_held(&service.sandbox.exact_summary()), [("do_job", 1400 * 1001), ("load_settings", 7001)]);
}

#[test]
fn a_bare_preload_stops_at_max_trace_and_counts_what_it_loses() {
    let sandbox = Sandbox::with(&["workloads/churn.c"]);
    let outcome = sandbox.traced(Mode::Preload, &["./churn", "2000000"]).env("INJECT_MAX_TRACE", "4M").run();
    outcome.says(0, "needs inject-run");
    let summary = sandbox.summary();
    assert!(summary["complete"] == false && integer(&summary["lost_events"]) > 0, "{}", summary["warnings"]);
    assert!(disk_usage(&sandbox.path("trace")).1 <= 4 << 20);
    sandbox.launch(&["--max-trace", "1M", "true"]).run().says(125, "4M or more");
}

#[test]
#[ignore = "needs root: scripts/test runs it"]
fn on_a_nearly_full_disk_the_events_give_way_to_exact_totals() {
    let sandbox = Sandbox::with(&["workloads/churn.c"]);
    let script = "mkdir disk; mount -t tmpfs -o size=24m none disk
        inject-run -q -o disk/trace ./churn 5000000; cp -r disk/trace .";
    sandbox.root_shell(script).run().says(0, "disk was nearly full");
    let heap = sandbox.exact_summary()["heap"].take();
    assert!(heap["allocations"] == 5_000_000 && heap["leaked_bytes"] == 0, "{heap}");
}
