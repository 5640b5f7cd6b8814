//! Whole process trees.

use std::fs;

use inject_tests::*;
use serde_json::Value;

fn rows_of<'a>(summary: &'a Value, program: &str) -> Vec<&'a Value> {
    items(&summary["processes"]).iter().filter(|row| row["command"][0].as_str().unwrap().ends_with(program)).collect()
}

#[test]
fn every_way_to_start_a_program_is_followed_and_adds_no_variable() {
    let sandbox = Sandbox::with(&["programs/family.c"]);
    for mode in MODES {
        assert_eq!(sandbox.traced(mode, &["./family"]).run().quiet(), "ONLY=this\n".repeat(13));
        let summary = sandbox.exact_summary();
        assert_eq!(rows_of(&summary, "family").len(), 14);
        for size in 7501..=7513 {
            let row = rows_of(&summary, "family")
                .into_iter()
                .find(|row| row["command"][1].as_str() == Some(&size.to_string()))
                .unwrap();
            assert_eq!((&sandbox.marked("alloc", size)[0]["pid"], &row["ending"]), (&row["pid"], &"exit 0".into()));
        }
    }
}

#[test]
fn inherited_blocks_are_neither_leaks_nor_invalid_frees() {
    let sandbox = Sandbox::with(&["programs/inherit.c"]);
    sandbox.record(&["./inherit"]);
    let summary = sandbox.exact_summary();
    let [parent, child] = items(&summary["processes"]) else { panic!("{summary}") };
    let figures =
        |row: &Value| [&row["heap"]["leaked_bytes"], &row["mapped"]["leaked_bytes"], &row["exit_code"]].map(integer);
    assert_eq!((figures(parent), figures(child)), ([7602, 1 << 20, 0], [7603, 0, 3]));
    assert_eq!((&child["parent_pid"], integer(&summary["heap"]["peak_bytes"])), (&parent["pid"], 7602 + 7603));
    let text = sandbox.report(&[]);
    let row = text.lines().find(|line| line.trim().starts_with(&format!("{} ", child["pid"]))).unwrap();
    assert_eq!(
        row.split_whitespace().skip(1).collect::<Vec<_>>(),
        ["exit", "3", "7.4", "KiB", "7.4", "KiB", "1", "./inherit"]
    );
}

#[test]
fn what_is_held_at_an_exec_is_no_leak() {
    let sandbox = Sandbox::with(&["programs/leaks.c"]);
    sandbox.record(&["bash", "-c", "exec ./leaks"]);
    let summary = sandbox.exact_summary();
    assert_eq!((items(&summary["processes"]).len(), integer(&summary["heap"]["leaked_bytes"])), (1, 3_000_000));
}

#[test]
fn each_stage_of_a_pipeline_has_its_row() {
    let sandbox = Sandbox::default();
    for mode in MODES {
        assert_eq!(sandbox.traced(mode, &["sh", "-c", "seq 100000 | sort -rn | head -1"]).run().quiet(), "100000\n");
        let summary = sandbox.exact_summary();
        assert!(
            ["seq", "sort", "head"].iter().all(|stage| integer(&rows_of(&summary, stage)[0]["heap"]["peak_bytes"]) > 0)
        );
        assert_eq!(rows_of(&summary, "sort")[0]["ending"], "killed by SIGPIPE");
    }
}

#[test]
#[ignore = "needs make: scripts/test runs it"]
fn a_parallel_make_is_followed_down_to_the_assembler() {
    let sandbox = Sandbox::default();
    sandbox.shell("for name in a b c d; do echo \"int $name(void) { return 1; }\" >$name.c; done").run().quiet();
    sandbox.record(&["make", "-j2", "a.o", "b.o", "c.o", "d.o"]);
    let summary = sandbox.exact_summary();
    assert_eq!([rows_of(&summary, "cc1").len(), rows_of(&summary, "as").len()], [4, 4]);
}

#[test]
#[ignore = "needs Python: scripts/test runs it"]
fn pythons_workers_are_recorded_however_they_start() {
    let sandbox = Sandbox::default();
    let script = "import multiprocessing as m
for method in m.get_all_start_methods():
    worker = m.get_context(method).Process(target=bytearray, args=(7_654_320,))
    worker.start()
    worker.join()
    print(worker.pid)";
    let mut run = sandbox.traced(Mode::Launcher, &["/usr/bin/python3", "-c", script]).start();
    let workers = run.finish().success().stdout;
    // Its helper processes end a moment after it.
    wait_until(|| sandbox.summary()["complete"] == true);
    let allocating: String =
        sandbox.marked("alloc", 7_654_321).iter().map(|event| format!("{}\n", event["pid"])).collect();
    assert_eq!((allocating, workers.lines().count()), (workers.clone(), 3));
}

#[test]
fn a_daemon_outlives_the_launcher_and_keeps_recording() {
    let sandbox = Sandbox::with(&["programs/patient.c"]);
    let mut run = sandbox
        .traced(Mode::Launcher, &["sh", "-c", "./patient daemon >out; until [ -s out ]; do sleep 0.01; done"])
        .start();
    let outcome = run.finish();
    let early = sandbox.marked("alloc", 7701).len();
    fs::write(sandbox.path("go"), "").unwrap();
    outcome.says(0, "still running");
    wait_until(|| sandbox.summary()["complete"] == true);
    assert_eq!((early, sandbox.marked("alloc", 7702).len()), (1, 1));
}

#[test]
fn ldd_does_not_list_the_agent() {
    let listed = Sandbox::default().traced(Mode::Launcher, &["ldd", "/bin/true"]).run().success().stdout;
    assert!(listed.contains("libc.so.6") && !listed.contains("libagent"), "{listed}");
}

#[test]
fn a_launcher_within_a_run_records_a_run_of_its_own() {
    let sandbox = Sandbox::with(&["programs/leaks.c"]);
    sandbox.shell("inject-run -q -o outer inject-run -q -o trace ./leaks").run().success();
    assert_eq!(sandbox.exact_summary()["heap"]["allocations"], 31);
}
