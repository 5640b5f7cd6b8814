//! What the ranks of a job do to the file system that they share.

use std::fs;

use inject_tests::*;
use serde_json::Value;

/// A script that starts all ranks of a job at once.
fn job(number: u32, ranks: u32, command: &str) -> String {
    let variables = format!("PMI_JOBID={number} PMI_SIZE={ranks} PMI_RANK=$rank");
    format!("for rank in $(seq 0 {}); do {variables} {command} & done; wait", ranks - 1)
}

fn arguments(sandbox: &Sandbox) -> Vec<String> {
    let summary = sandbox.exact_summary_with(&["--top", "0"]);
    items(&summary["processes"]).iter().map(|process| process["command"][1].as_str().unwrap().into()).collect()
}

#[test]
#[ignore = "takes seconds: scripts/test runs it"]
fn overwriting_loses_no_rank_where_locks_do_nothing() {
    let sandbox = Sandbox::with(&["programs/no_locks.c"]);
    sandbox.record(&["true", "alone"]);
    for number in 0..20 {
        let ranks = [16, 5][number as usize % 2];
        let command = format!("./no_locks inject-run -q -o trace --overwrite true {number}");
        sandbox.shell(&job(number, ranks, &command)).run().quiet();
        assert_eq!(arguments(&sandbox), vec![number.to_string(); ranks as usize]);
        assert_eq!(sandbox.shell("ls -d trace/ranks-* | wc -l").run().quiet(), "1\n");
    }
}

#[test]
fn a_job_that_is_running_is_not_overwritten_even_without_locks() {
    let sandbox = Sandbox::with(&["programs/patient.c", "programs/no_locks.c"]);
    let mut first = sandbox.shell(&job(1, 1, "./no_locks inject-run -q -o trace ./patient")).start();
    first.wait_for("ready");
    let refused = sandbox.shell(&job(2, 2, "./no_locks inject-run -q -o trace --overwrite true")).run();
    assert_eq!(refused.stderr.matches("still recording").count(), 2);
    fs::write(sandbox.path("go"), "").unwrap();
    first.finish().quiet();
    assert_eq!(sandbox.marked("alloc", 7702).len(), 1);
}

/// Records a rank that waits, and returns the launcher's calls on files during twenty of its looks for new processes.
fn calls_of_a_steady_rank(sandbox: &Sandbox, options: &str) -> String {
    let watched = "strace -o calls -y -e trace=%file,getdents64,read,write";
    let rank = format!("{watched} inject-run -q -o trace --set BACKTRACE=yes {options} ./patient");
    let mut running = sandbox.shell(&job(1, 1, &rank)).env("TMPDIR", sandbox.path("")).start();
    running.wait_for("ready");
    let looks = || {
        let calls = String::from_utf8_lossy(&fs::read(sandbox.path("calls")).unwrap()).into_owned();
        Vec::from_iter(calls.split("inotify>").map(String::from))
    };
    // The next few looks may still find the program's own start.
    let first = looks().len() + 5;
    wait_until(|| looks().len() > first + 20);
    let steady = looks()[first..first + 20].concat();
    fs::write(sandbox.path("go"), "").unwrap();
    running.finish().quiet();
    steady
}

#[test]
#[ignore = "needs strace: scripts/test runs it"]
fn a_running_rank_touches_only_its_own_files_and_lists_none() {
    let sandbox = Sandbox::with(&["programs/patient.c"]);
    let calls = calls_of_a_steady_rank(&sandbox, "");
    assert!(calls.lines().filter(|line| line.contains("/trace")).all(|line| line.contains(".events")), "{calls}");
}

#[test]
#[ignore = "needs strace: scripts/test runs it"]
fn a_rank_that_adds_up_lists_only_local_storage() {
    let sandbox = Sandbox::with(&["programs/patient.c"]);
    let calls = calls_of_a_steady_rank(&sandbox, "--aggregate");
    let listings = Vec::from_iter(calls.lines().filter(|line| line.starts_with("getdents64")));
    assert!(!listings.is_empty() && listings.iter().all(|line| line.contains("/inject-rings-")), "{calls}");
    assert_eq!(sandbox.shell("find . -name 'inject-rings-*'").run().quiet(), "");
    assert!(integer(&sandbox.exact_summary()["heap"]["allocations"]) > 200_000);
}

#[test]
fn rings_are_on_local_storage_while_a_program_or_its_daemon_runs() {
    for command in ["./patient", "./patient daemon", "--aggregate ./patient"] {
        let sandbox = Sandbox::with(&["programs/patient.c"]);
        let rank = format!("inject-run -q -o trace --set RING_DIR=local {command}");
        let mut running = sandbox.shell(&format!("mkdir local; {}", job(1, 1, &rank))).start();
        running.wait_for("ready");
        assert_eq!(sandbox.shell("find local trace -name '*.rings' | cut -d/ -f1").run().quiet(), "local\n");
        fs::write(sandbox.path("go"), "").unwrap();
        running.finish().success();
        let left = sandbox.shell("flock trace/manifest find local trace -type l -o -path 'local/*'").run().quiet();
        assert_eq!(left, "", "{command}");
        assert!(integer(&sandbox.exact_summary()["heap"]["allocations"]) > 200_000, "{command}");
    }
}

#[test]
fn the_local_rings_of_a_killed_run_are_read_on_their_node_and_missed_elsewhere() {
    let sandbox = Sandbox::with(&["programs/patient.c"]);
    fs::create_dir(sandbox.path("local")).unwrap();
    let mut running = sandbox.traced(Mode::Preload, &["./patient"]).env("INJECT_RING_DIR", "local").start();
    running.wait_for("ready");
    running.signal(rustix::process::Signal::KILL);
    running.finish();
    assert_eq!(sandbox.marked("alloc", 7701).len(), 1);
    fs::remove_dir_all(sandbox.path("local")).unwrap();
    let summary = sandbox.summary();
    assert!(summary["complete"] == false && summary["warnings"].to_string().contains("lost the end of its record"));
    sandbox.shell("inject-run -q -o trace --overwrite true").run().quiet();
    sandbox.exact_summary();
}

#[test]
fn rings_stay_in_the_trace_if_their_folder_cannot_be_used() {
    for mode in MODES {
        let sandbox = Sandbox::default();
        let outcome = sandbox.traced(mode, &["true"]).env("INJECT_RING_DIR", "absent").run();
        outcome.says(0, "RING_DIR \"absent\" cannot be used");
        sandbox.exact_summary();
    }
}

#[test]
fn a_rank_that_runs_twice_in_one_launch_makes_two_runs() {
    let sandbox = Sandbox::default();
    let run = |command: &str| sandbox.shell(&job(1, 2, &format!("inject-run -q {command}"))).run();
    run("-o trace true first").quiet();
    assert_eq!(run("-o trace true second").stderr.matches("--overwrite replaces it").count(), 2);
    run("-o trace --overwrite true third").quiet();
    assert_eq!(arguments(&sandbox), ["third"; 2]);
    run("true").quiet();
    run("true").quiet();
    assert_eq!(sandbox.shell("ls -d inject.true.*/ranks-*/* | wc -l; ls -d inject.* | wc -l").run().quiet(), "4\n2\n");
}

#[test]
fn missing_ranks_are_named_by_the_report_and_not_by_each_rank() {
    for options in ["", "--aggregate"] {
        let sandbox = Sandbox::default();
        let rank = format!("PMI_JOBID=1 PMI_SIZE=4 PMI_RANK=$rank inject-run -q -o trace --max-peak 1G {options} true");
        sandbox.shell(&format!("for rank in 0 2; do {rank}; done")).run().quiet();
        let summary = sandbox.exact_summary();
        assert_eq!(items(&summary["warnings"]).last().unwrap(), "the trace lacks 2 of the job's 4 ranks: 1, 3");
    }
}

#[test]
fn an_inner_launcher_gives_the_ranks_unless_it_is_only_a_lone_mpi_program() {
    let torchrun = "TORCHELASTIC_RUN_ID=a WORLD_SIZE=2 RANK=$((1 - PMI_RANK))";
    for options in ["", "--aggregate"] {
        for (inner, ranks_of_shells) in [(torchrun, 0), ("PMIX_NAMESPACE=lone PMIX_RANK=0", 2)] {
            let sandbox = Sandbox::default();
            let rank = format!("inject-run -q -o trace {options} sh -c '{inner} /bin/true; exit'");
            sandbox.shell(&job(1, 2, &rank)).run().quiet();
            let summary = sandbox.exact_summary();
            let is_ranked_shell = |process: &&Value| process["command"][0] == "sh" && !process["rank"].is_null();
            assert_eq!(items(&summary["processes"]).iter().filter(is_ranked_shell).count(), ranks_of_shells);
            assert_eq!(items(&summary["job"]["ranks"]).len(), 2);
        }
    }
}
