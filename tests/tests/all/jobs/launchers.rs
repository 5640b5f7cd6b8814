//! Real launchers: Slurm with two nodes on this machine, Open MPI, MPICH and `torchrun`.

use inject_tests::*;
use serde_json::{Value, json};

/// Runs a script on the first node of a new cluster.
fn on_cluster(sandbox: &Sandbox, script: &str) -> Outcome {
    let open_mpi = "export UCX_TLS=self,tcp OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_pml=ob1 OMPI_MCA_osc=^ucx \
                    OMPI_MCA_btl=self,tcp OMPI_MCA_mpi_yield_when_idle=1 OMPI_MCA_hwloc_base_binding_policy=none";
    std::fs::write(sandbox.path("script"), format!("{open_mpi}\n{script}")).unwrap();
    sandbox.root_shell(&format!("{:?} bash -e script", source("cluster/slurm"))).run().success()
}

fn summary_of(sandbox: &Sandbox, trace: &str) -> Value {
    let text = sandbox.shell(&format!("inject-report {trace} --format json --top 0")).run().success().stdout;
    serde_json::from_str(&text).unwrap()
}

/// Checks that a trace is complete, and returns the rank and host of each process that has a rank.
#[track_caller]
fn ranks_in(sandbox: &Sandbox, trace: &str) -> Value {
    let summary = summary_of(sandbox, trace);
    assert_eq!(summary["complete"], true, "{trace}: {}", summary["warnings"]);
    let mut ranks = Vec::from_iter(items(&summary["processes"]).iter().filter(|process| !process["rank"].is_null()));
    ranks.sort_by_key(|process| integer(&process["rank"]));
    ranks.iter().map(|process| json!([process["rank"], process["host"]])).collect()
}

fn on_two_nodes() -> Value {
    json!([[0, "node1"], [1, "node1"], [2, "node2"], [3, "node2"]])
}

#[test]
#[ignore = "needs Slurm, Open MPI, MPICH and root: scripts/test runs it"]
fn a_job_on_two_nodes_is_one_trace_whether_srun_or_mpirun_starts_it() {
    let sandbox = Sandbox::default();
    let program = source("programs/ranks.c");
    let build = format!("mpicc.openmpi {program:?} -o with_open_mpi; mpicc.mpich {program:?} -o with_mpich");
    sandbox.shell(&build).run().quiet();
    let script = r#"
        srun -N2 -n4 inject-run -q -o srun true
        srun -N2 -n4 --mpi=pmi2 inject-run -q -o pmi2 true
        srun -N2 -n4 --mpi=pmix inject-run -q -o pmix ./with_open_mpi
        salloc -Q -N2 -n4 mpirun.openmpi inject-run -q -o open_mpi ./with_open_mpi
        salloc -Q -N2 -n4 mpiexec.hydra inject-run -q -o mpich ./with_mpich
        salloc -Q -N2 -n4 mpiexec.hydra -pmi-port inject-run -q -o by_port true
        srun -N2 -n4 env INJECT_OUTPUT=preloaded LD_PRELOAD=$(inject-run --agent-path) true"#;
    on_cluster(&sandbox, script);
    for trace in ["srun", "pmi2", "pmix", "open_mpi", "mpich", "by_port", "preloaded"] {
        assert_eq!(ranks_in(&sandbox, trace), on_two_nodes(), "{trace}");
    }
}

#[test]
#[ignore = "needs Slurm, Open MPI, MPICH and root: scripts/test runs it"]
fn each_launch_of_a_batch_script_is_a_run_of_its_own() {
    let sandbox = Sandbox::default();
    let batch = r#"#!/bin/bash -e
        inject-run -q -o of_script true
        for launcher in srun mpirun.openmpi mpiexec.hydra; do
            mkdir $launcher.d
            cd $launcher.d
            $launcher inject-run -q true
            $launcher inject-run -q true
            $launcher inject-run -q -o trace true first
            $launcher inject-run -q -o trace true refused && exit 1
            $launcher inject-run -q -o trace --overwrite true last
            cd ..
        done
        touch finished"#;
    std::fs::write(sandbox.path("batch"), batch).unwrap();
    // `sbatch --wait` looks only every few seconds.
    on_cluster(&sandbox, "sbatch -Q -N2 -n4 -o log batch; while [ -n \"$(squeue -h)\" ]; do sleep 0.1; done");
    assert!(sandbox.path("finished").exists(), "{:?}", std::fs::read_to_string(sandbox.path("log")));
    assert_eq!(ranks_in(&sandbox, "of_script"), json!([]));
    for launcher in ["srun", "mpirun.openmpi", "mpiexec.hydra"] {
        let traces = sandbox.shell(&format!("ls -d {launcher}.d/*")).run().quiet();
        assert_eq!(
            Vec::from_iter(traces.lines().map(|trace| ranks_in(&sandbox, trace))),
            [(); 3].map(|()| on_two_nodes())
        );
        let summary = summary_of(&sandbox, &format!("{launcher}.d/trace"));
        assert!(items(&summary["processes"]).iter().all(|process| process["command"][1] == "last"));
    }
}

#[test]
#[ignore = "needs Slurm and root: scripts/test runs it"]
fn commands_in_an_interactive_shell_are_separate_runs_and_its_steps_are_jobs() {
    for tasks in [1, 4] {
        let sandbox = Sandbox::default();
        let typed = "inject-run -o alone true\ninject-run -o alone true 2>refusal\n\
                     srun --overlap sh -c 'inject-run -q -o step true; exit' </dev/null\nexit\n";
        std::fs::write(sandbox.path("typed"), typed).unwrap();
        let said =
            on_cluster(&sandbox, &format!("script -qec 'srun -n{tasks} --pty bash --norc' /dev/null <typed")).stdout;
        assert!(said.contains("inject: heap:"), "{said}");
        assert_eq!(ranks_in(&sandbox, "alone"), json!([]));
        assert!(std::fs::read_to_string(sandbox.path("refusal")).unwrap().contains("another run"));
        if tasks == 4 {
            assert_eq!(ranks_in(&sandbox, "step"), on_two_nodes());
        }
    }
}

#[test]
#[ignore = "needs MPICH: scripts/test runs it"]
fn two_jobs_of_mpich_at_one_time_have_a_folder_each() {
    let sandbox = Sandbox::default();
    let job = "mpiexec.hydra -iface lo -n 3 inject-run -q true $job";
    sandbox.shell(&format!("for job in a b; do {job} & done; wait")).run().quiet();
    let traces = sandbox.shell("ls -d inject.*").run().quiet();
    let commands = traces.lines().map(|trace| {
        let summary = summary_of(&sandbox, trace);
        String::from_iter(items(&summary["processes"]).iter().map(|process| process["command"][1].as_str().unwrap()))
    });
    assert_eq!(std::collections::BTreeSet::from_iter(commands), ["aaa".into(), "bbb".into()].into());
}

#[test]
#[ignore = "needs Slurm, PyTorch and root: scripts/test runs it"]
fn the_workers_of_torchrun_are_the_ranks_with_the_launcher_inside_or_outside() {
    let sandbox = Sandbox::default();
    let torchrun = toolchain("torch/bin/torchrun");
    let nodes =
        format!("{torchrun} --nnodes 2 --nproc-per-node 2 --master-addr node1 --node-rank $SLURM_NODEID --no-python");
    // Python's packages run ldconfig, which is static, so only the ranks are compared.
    let script = format!(
        "srun -N2 sh -c 'exec {nodes} inject-run -q -o inside true'
         srun -N2 sh -c 'exec inject-run -q -o outside --events none {nodes} true'"
    );
    on_cluster(&sandbox, &script);
    for trace in ["inside", "outside"] {
        let summary = summary_of(&sandbox, trace);
        let ranks = items(&summary["job"]["ranks"]).iter().map(|rank| json!([rank["rank"], rank["host"]]));
        assert_eq!(Value::from_iter(ranks), on_two_nodes(), "{trace}");
        assert!(items(&summary["processes"]).iter().all(|one| one["rank"].is_null() != (one["command"][0] == "true")));
    }
}

#[test]
#[ignore = "needs Slurm, PyTorch and root: scripts/test runs it"]
fn workers_that_torchrun_restarts_stay_in_their_trace() {
    let sandbox = Sandbox::default();
    // Rank 1 fails in the first attempt, once rank 0 has begun. The cluster only gives `torchrun` a network of its own.
    let worker =
        "touch began$RANK; until [ -e began0 ]; do sleep 0.1; done; [ $RANK$TORCHELASTIC_RESTART_COUNT != 10 ]";
    let torchrun = toolchain("torch/bin/torchrun");
    let options = "--standalone --nproc-per-node 2 --max-restarts 1 --no-python";
    on_cluster(&sandbox, &format!("{torchrun} {options} inject-run -q -o trace sh -c '{worker}'"));
    let summary = sandbox.summary();
    let shells = items(&summary["processes"]).iter().filter(|process| process["command"][0] == "sh");
    let of_rank_1 = shells.filter(|shell| shell["rank"] == 1).map(|shell| shell["exit_code"].clone());
    assert_eq!(Value::from_iter(of_rank_1), json!([1, 0]));
    assert_eq!(items(&summary["job"]["ranks"]).len(), 2);
}
