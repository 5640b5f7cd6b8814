//! Works out from MPI's and Slurm's environment variables which run a process belongs to.

use trace::folder::random;

/// A run, and a process's rank in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Job {
    /// Identifies the run. It is the same in all its ranks.
    pub id: u64,
    /// Whether other runs may have the same ID. MPICH's own launcher gives a job no name.
    pub is_nameless: bool,
    /// The process's rank.
    pub rank: Option<u32>,
}

impl Job {
    /// The job that the environment describes, or else a new run with a random ID.
    pub fn of<'a>(variable: impl Fn(&str) -> Option<&'a [u8]>) -> Self {
        let rank = ["OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID"].into_iter().find_map(&variable);
        let rank = rank.and_then(|value| str::from_utf8(value).ok()?.trim().parse().ok());
        // These name one launch. `SLURM_JOB_ID` alone would make one run of all the launches in a batch script.
        let launch = ["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "PMI_KVSNAME", "PMI_JOBID", "SLURM_STEP_ID"];
        let is_nameless = launch.iter().all(|name| variable(name).is_none());
        let mut hasher = crc32fast::Hasher::new();
        for name in launch.into_iter().chain(["SLURM_JOB_ID", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE"]) {
            hasher.update(variable(name).unwrap_or_default());
            hasher.update(b"\0");
        }
        // Slurm calls a batch script rank 0, though it is no part of a launch.
        let rank = rank.filter(|_| {
            !is_nameless
                || variable("SLURM_PROCID").is_none()
                || variable("PMI_RANK").is_some()
                || variable("SLURM_JOB_ID").is_none()
        });
        Self { id: if is_nameless && rank.is_none() { random() } else { hasher.finalize().into() }, is_nameless, rank }
    }
}
