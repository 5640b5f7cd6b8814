//! `--aggregate` with processes that come and go, and narrowed by process and time.

use super::*;

#[test]
fn totals_stay_small_and_exact_while_processes_come_and_go() {
    let mut service = Service::start(&["--aggregate"]);
    let trace = service.sandbox.path("trace");
    let mut sizes = Vec::new();
    for round in 1..=2 {
        service.ask("j");
        service.summary_when(|summary| summary["heap"]["allocations"] == round * (700 * 40 + 1) + 1);
        wait_until(|| disk_usage(&trace).0 < 10);
        sizes.push(disk_usage(&trace).1);
    }
    assert_eq!(service.stop(), "");
    assert!(sizes.iter().all(|&bytes| bytes < 2 << 20), "{sizes:?}");

    let summary = service.sandbox.exact_summary();
    assert_eq!(still_held(&summary), [("do_job", 1400 * 1001), ("load_settings", 7001)]);
    assert_eq!(summary["heap"]["frees"], 1400 * 39 + 2);
    let processes = items(&summary["processes"]);
    assert!(processes.len() < 600, "{}", processes.len());
    assert_eq!(processes.iter().map(|process| integer(&process["count"])).sum::<u64>(), 1401);
    // The two largest jobs ended long ago, and are still told apart.
    let large = processes.iter().filter(|process| process["command"][1] == "large");
    assert_eq!(Vec::from_iter(large.map(|process| integer(&process["heap"]["peak_bytes"]))), [9_000_000; 2]);
    for (flag, limit, status) in [("--max-peak", "8M", 23), ("--max-peak", "9M", 0), ("--max-leaked", "8K", 0)] {
        assert_eq!(service.sandbox.command(&["inject-report", "trace", flag, limit]).run().status, status, "{limit}");
    }
}

#[test]
fn totals_of_one_process_equal_those_of_its_events() {
    let figures = WITH_AND_WITHOUT_AGGREGATE.map(|options| {
        let mut service = Service::start(options);
        service.ask("ccesw");
        let pids = [service.printed("pid"), service.printed("worker")];
        service.stop();
        service.summary_when(|summary| summary["complete"] == true);
        pids.map(|pid| {
            let summary = service.sandbox.exact_summary_with(&["--pid", &pid.to_string()]);
            assert_eq!(Vec::from_iter(items(&summary["processes"]).iter().map(|one| integer(&one["pid"]))), [pid]);
            (summary["heap"].clone(), format!("{:?}", still_held(&summary)))
        })
    });
    assert_eq!(figures[0], figures[1]);
    let [(parent, _), (_, held_by_worker)] = &figures[1];
    assert!(parent["peak_bytes"] == 2_007_001 && held_by_worker == r#"[("make_workspace", 3000000)]"#, "{figures:?}");
}

#[test]
fn totals_can_be_narrowed_to_a_time() {
    let mut service = Service::start(&["--aggregate"]);
    // Returns the middle of a long pause after some commands.
    let pause_after = |letters: &str, allocations: u64| {
        service.ask(letters);
        let start = service.summary_when(|summary| summary["heap"]["allocations"] == allocations);
        let start_ns = integer(&start["duration_ns"]);
        let end = service.summary_when(|summary| integer(&summary["duration_ns"]) > start_ns / 2 * 3);
        format!("{}ms", (start_ns + integer(&end["duration_ns"])) / 2_000_000)
    };
    let middle = pause_after("c", 101);
    service.ask("se");
    service.stop();

    let sandbox = &service.sandbox;
    let before = sandbox.exact_summary_with(&["--to", &middle]);
    assert_eq!(still_held(&before), [("fill_cache", 1_000_000), ("load_settings", 7001)]);
    let after = sandbox.exact_summary_with(&["--from", &middle]);
    assert_eq!(still_held(&after), [("open_session", 100_000)]);
    assert!(after["heap"]["allocations"] == 2000 && after["heap"]["frees"] == 0, "{after}");
    assert!(after["warnings"].to_string().contains("these are from"), "{after}");
    let refused = sandbox.command(&["inject-report", "trace", "--thread", "1"]).run();
    assert!(refused.status == 2 && refused.stderr.contains("only by time and process"), "{refused:?}");
}
