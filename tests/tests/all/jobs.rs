//! MPI jobs, and traces from other hosts.

mod launchers;
mod shared_folder;

use inject_tests::*;
use serde_json::json;

/// Open MPI, kept to shared memory on this machine.
const MPIRUN: &str = "mpirun --allow-run-as-root --oversubscribe --bind-to none --mca btl self,vader --mca pml ob1 --mca osc ^ucx \
                      --mca oob_tcp_if_include lo --mca mpi_yield_when_idle 1";

fn with_program() -> Sandbox {
    let sandbox = Sandbox::default();
    let flags = sandbox.shell("mpicc --showme:compile; mpicc --showme:link").run().quiet();
    sandbox.build("programs/ranks.c", &Vec::from_iter(flags.split_whitespace()));
    sandbox
}

#[test]
#[ignore = "needs Open MPI and root: scripts/test runs it"]
fn sixteen_ranks_on_two_hosts_have_their_own_peaks_and_counts() {
    let sandbox = with_program();
    let rank = "hostname node$((OMPI_COMM_WORLD_RANK / 8)); exec inject-run -o trace -F step -F \"MPI_*\" ./ranks";
    let said = sandbox.root_shell(&format!("{MPIRUN} -n 16 unshare --uts sh -c '{rank}'")).run().success().stderr;
    assert_eq!(said, "inject: for the whole report, run: inject-report trace\n");
    let summary = sandbox.summary();
    assert_eq!(
        (&summary["complete"], items(&summary["processes"]).len()),
        (&json!(true), 16),
        "{}",
        summary["warnings"]
    );
    for process in items(&summary["processes"]) {
        let rank = integer(&process["rank"]);
        let step = items(&process["functions"]).iter().find(|function| function["name"] == "step");
        assert_eq!(
            json!([process["host"], step.unwrap()["calls"]]),
            json!([format!("node{}", rank / 8), 10 * (rank + 1)])
        );
    }
    let grids: serde_json::Value =
        serde_json::from_str(&sandbox.report(&["--format", "json", "-F", "make_grid"])).unwrap();
    let peaks = Vec::from_iter(items(&grids["job"]["ranks"]).iter().map(|rank| integer(&rank["heap_peak_bytes"])));
    assert_eq!(peaks, Vec::from_iter((0..16).map(|rank| if rank == 5 { 64 << 20 } else { (rank + 1) << 20 })));
    let spread = json!({"minimum": 1 << 20, "median": 19 << 19, "maximum": 64 << 20, "outlier_rank": 5});
    assert_eq!(grids["job"]["spreads"]["heap_peak_bytes"], spread);
    assert!(integer(&summary["job"]["spreads"]["mpi_ns"]["minimum"]) > 0);
    let text = sandbox.report(&[]);
    assert!(text.contains("in MPI_*") && text.contains("outlier       rank 5"), "{text}");
    assert!(
        sandbox.report(&["--rank", "2"]).contains("[rank 2]") && !sandbox.report(&["--rank", "2"]).contains("[rank 3]")
    );
}

#[test]
#[ignore = "needs Open MPI: scripts/test runs it"]
fn the_rank_that_crashes_prints_its_function_and_line_with_the_launcher_inside_or_outside() {
    let sandbox = with_program();
    for job in
        [format!("{MPIRUN} -n 4 inject-run -o trace ./ranks 2"), format!("inject-run -o trace {MPIRUN} -n 4 ./ranks 2")]
    {
        let outcome = sandbox.shell(&format!("rm -rf trace; INJECT_BACKTRACE=yes {job}")).run();
        let is_the_line = |line: &str| {
            line.contains(" rank 2] ") && line.contains(" exchange_halo at ") && line.ends_with("/ranks.c:6")
        };
        assert!(outcome.status == 139 && outcome.stderr.lines().any(is_the_line), "{outcome:?}");
        assert_eq!(items(&sandbox.summary()["job"]["ranks"]).len(), 4);
    }
}

#[test]
fn ranks_share_a_folder_by_the_variables_of_mpich_and_slurm_and_a_second_run_is_refused() {
    for (name, rank) in [("PMI_SIZE=3", "PMI_RANK"), ("SLURM_JOB_ID=7 SLURM_STEP_ID=$run", "SLURM_PROCID")] {
        let sandbox = Sandbox::default();
        let job = |run: u32, options: &str| {
            sandbox
                .shell(&format!("run={run}; for n in 0 1 2; do {name} {rank}=$n inject-run -q {options} true; done"))
                .run()
        };
        job(0, "").quiet();
        assert_eq!(sandbox.shell("inject-report inject.true.* | grep -c 'rank .] true'").run().quiet(), "3\n");
        job(1, "-o trace").quiet();
        job(2, "-o trace").says(125, "another run");
        job(3, "-o trace --overwrite --aggregate").quiet();
        assert_eq!(items(&sandbox.summary()["processes"]).len(), 3);
    }
}

#[test]
fn a_thousand_ranks_are_read_with_few_descriptors() {
    let sandbox = Sandbox::default();
    let rank = format!("PMI_JOBID=1 INJECT_OUTPUT=trace PMI_RANK=$n LD_PRELOAD={:?} /bin/true", release("libagent.so"));
    let text = sandbox
        .shell(&format!("for n in {{1..1000}}; do {rank}; done; ulimit -n 32; inject-report trace"))
        .run()
        .quiet();
    assert!(text.contains("and 900 other ranks"), "{text}");
}

#[test]
fn a_trace_from_elsewhere_gets_its_names_from_a_sysroot_or_by_build_id() {
    let sandbox = Sandbox::with(&["programs/service.c"]);
    sandbox.launch(&["--set", "SAVE_SYMBOLS=no", "./service"]).run().quiet();
    let by_id = "id=$(readelf -n service | awk '/Build ID/ {print $3}'); mkdir -p ids/.build-id/${id::2}; cp service ids/.build-id/${id::2}/${id:2}.debug";
    sandbox.shell(&format!("{by_id}; mkdir -p root$PWD; mv service root$PWD")).run().quiet();
    let is_named = |options: &[&str]| sandbox.report(options).contains("remember_session at");
    assert_eq!([&[][..], &["--sysroot", "root"], &["--debug-dir", "ids"]].map(is_named), [false, true, true]);
}
