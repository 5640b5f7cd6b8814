//! Works out from a parallel launcher's environment variables which run a process belongs to, and as which rank.
//!
//! Launchers nest, and an inner one leaves the outer one's variables in place. `mpirun` in a Slurm allocation starts
//! some ranks itself and others through `srun`, so the ranks of one job do not even agree on those. Only the innermost
//! launcher's variables count.

mod hydra;
mod slurm;

use trace::folder::random;

/// Looks an environment variable up.
type Variables<'v, 'a> = &'v dyn Fn(&str) -> Option<&'a [u8]>;

/// A run, and a process's rank in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Job {
    /// Identifies the run. It is the same in all its ranks. Some launchers give successive runs the same one.
    pub id: u64,
    /// The process's rank.
    pub rank: Option<u32>,
    /// How many times the launcher has restarted the job's ranks.
    pub restarts: u32,
}

/// A process's rank, and what its launcher says of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rank {
    /// The rank, from 0.
    pub number: u32,
    /// How many ranks the job has.
    pub job_size: Option<u32>,
    /// Is higher for a launcher that runs inside another, as `torchrun` does inside `srun`. It is never 0.
    pub nesting: u32,
}

/// The variables that one launcher sets.
struct Launcher {
    /// One that shows that this launcher has started the process.
    sign: &'static str,
    /// The first of these that is set has the rank.
    rank: &'static [&'static str],
    size: &'static str,
    /// Those that tell one launch from another, and are the same in all its ranks.
    names: &'static [&'static str],
    restarts: Option<&'static str>,
}

const TORCHRUN: Launcher = Launcher {
    sign: "TORCHELASTIC_RUN_ID",
    rank: &["RANK"],
    size: "WORLD_SIZE",
    names: &["TORCHELASTIC_RUN_ID", "WORLD_SIZE"],
    restarts: Some("TORCHELASTIC_RESTART_COUNT"),
};
const OPEN_MPI: Launcher = Launcher {
    sign: "OMPI_COMM_WORLD_RANK",
    rank: &["OMPI_COMM_WORLD_RANK"],
    size: "OMPI_COMM_WORLD_SIZE",
    // Before version 5 the job's ID has only 16 bits that vary, but the key for the transports is random.
    names: &[
        "PMIX_NAMESPACE",
        "OMPI_MCA_ess_base_jobid",
        "OMPI_MCA_orte_precondition_transports",
        "OMPI_COMM_WORLD_SIZE",
    ],
    restarts: None,
};
/// The launcher of MPICH, MVAPICH and Intel MPI.
const HYDRA: Launcher = Launcher {
    sign: "MPI_LOCALNRANKS",
    rank: &["PMI_RANK", "PMI_ID"],
    size: "PMI_SIZE",
    names: &["I_MPI_HYDRA_UUID", "PMI_SIZE"],
    restarts: None,
};
const FLUX: Launcher = Launcher {
    sign: "FLUX_JOB_ID",
    rank: &["FLUX_TASK_RANK"],
    size: "FLUX_JOB_SIZE",
    names: &["FLUX_JOB_ID", "FLUX_JOB_SIZE"],
    restarts: None,
};
const PALS: Launcher =
    Launcher { sign: "PALS_APID", rank: &["PALS_RANKID"], size: "PMI_SIZE", names: &["PALS_APID"], restarts: None };
const ANY_PMIX: Launcher =
    Launcher { sign: "PMIX_RANK", rank: &["PMIX_RANK"], size: "PMIX_SIZE", names: &["PMIX_NAMESPACE"], restarts: None };
const ANY_PMI: Launcher = Launcher {
    sign: "PMI_RANK",
    rank: &["PMI_RANK"],
    size: "PMI_SIZE",
    names: &["PMI_JOBID", "PMI_KVSNAME", "PMI_SIZE"],
    restarts: None,
};
const SRUN: Launcher = Launcher {
    sign: "SLURM_PROCID",
    rank: &["SLURM_PROCID"],
    size: "SLURM_STEP_NUM_TASKS",
    names: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    restarts: Some("SLURM_RESTART_COUNT"),
};

/// Outermost first: a launcher may start its daemons with any that is before it. Traces store an index plus one.
const LAUNCHERS: [Launcher; 8] = [SRUN, ANY_PMI, ANY_PMIX, PALS, FLUX, HYDRA, OPEN_MPI, TORCHRUN];

fn number(variable: Variables<'_, '_>, name: &str) -> Option<u32> {
    str::from_utf8(variable(name)?).ok()?.trim().parse().ok()
}

impl Launcher {
    /// The rank that this launcher has given the process, if it has started it as one.
    fn rank(&self, variable: Variables<'_, '_>) -> Option<u32> {
        variable(self.sign)?;
        let is_own = if self.sign == SRUN.sign {
            slurm::is_task(variable)
        } else {
            // Slurm's MPI plugins set the variables of these three, and a later step inherits them.
            ![ANY_PMI.sign, ANY_PMIX.sign, PALS.sign].contains(&self.sign)
                || !variable(self.names[0]).is_some_and(|name| slurm::has_made(name, variable))
        };
        self.rank.iter().find_map(|name| number(variable, name)).filter(|_| is_own)
    }

    fn job_id(&self, variable: Variables<'_, '_>) -> u64 {
        let mut hasher = crc32fast::Hasher::new();
        let mut add = |part: Option<&[u8]>| {
            hasher.update(part.unwrap_or_default());
            hasher.update(b"\0");
        };
        self.names.iter().for_each(|name| add(variable(name)));
        if self.sign == HYDRA.sign {
            add(hydra::launch_name(variable).as_deref());
        } else if self.sign == TORCHRUN.sign && variable(self.sign) == Some(b"none") {
            // Without a rendezvous, the master's address is fixed. With one, it changes at a restart.
            add(variable("MASTER_ADDR"));
            add(variable("MASTER_PORT"));
        }
        hasher.finalize().into()
    }
}

fn innermost(variable: Variables<'_, '_>) -> Option<(&'static Launcher, Rank)> {
    LAUNCHERS.iter().enumerate().rev().find_map(|(index, launcher)| {
        let rank = launcher.rank(variable)?;
        Some((launcher, Rank { number: rank, job_size: number(variable, launcher.size), nesting: index as u32 + 1 }))
    })
}

impl Rank {
    /// The rank that the environment describes.
    pub fn of<'a>(variable: impl Fn(&str) -> Option<&'a [u8]>) -> Option<Self> {
        innermost(&variable).map(|(_, rank)| rank)
    }
}

impl Job {
    /// A new run, which no other launcher shares.
    pub fn alone() -> Self {
        Self { id: random(), rank: None, restarts: 0 }
    }

    /// The job that the environment describes, or else a new run.
    pub fn of<'a>(variable: impl Fn(&str) -> Option<&'a [u8]>) -> Self {
        let Some((launcher, rank)) = innermost(&variable) else { return Self::alone() };
        let restarts = launcher.restarts.and_then(|name| number(&variable, name)).unwrap_or(0);
        Self { id: launcher.job_id(&variable), rank: Some(rank.number), restarts }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The job of a process with these `NAME=VALUE` words. A later one overrides an earlier.
    fn job(words: &str) -> Job {
        Job::of(|name| {
            words.split_whitespace().rev().find_map(|word| Some(word.strip_prefix(name)?.strip_prefix('=')?.as_bytes()))
        })
    }

    /// What each launcher sets for rank `#` of launch `@`.
    const INNER: [&str; 8] = [
        "TORCHELASTIC_RUN_ID=@ RANK=# LOCAL_RANK=0 WORLD_SIZE=4",
        "TORCHELASTIC_RUN_ID=none MASTER_ADDR=n1 MASTER_PORT=@ RANK=# WORLD_SIZE=4",
        "OMPI_COMM_WORLD_RANK=# PMIX_RANK=# PMIX_NAMESPACE=prterun-n1-@",
        "MPI_LOCALNRANKS=2 PMI_RANK=# PMI_SIZE=4 I_MPI_HYDRA_UUID=@",
        "FLUX_JOB_ID=f@ FLUX_TASK_RANK=# FLUX_JOB_SIZE=4",
        "PALS_APID=5f3c-@ PALS_RANKID=# PALS_LOCAL_RANKID=0",
        "PMIX_NAMESPACE=jsm.@ PMIX_RANK=#",
        "SLURM_JOB_ID=7 SLURM_STEP_ID=@ SLURM_PROCID=#",
    ];

    /// What a rank may have inherited: from nothing, a batch script, a step, and steps of each MPI plugin.
    const OUTER: [&str; 6] = [
        "",
        "SLURM_JOB_ID=7 SLURM_PROCID=0",
        "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=9",
        "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=9 PMI_JOBID=7.0 PMI_RANK=9",
        "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=9 PMIX_NAMESPACE=slurm.pmix.7.0 PMIX_RANK=9",
        "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=9 PALS_APID=7.0 PALS_RANKID=9",
    ];

    #[test]
    fn only_the_innermost_launcher_gives_the_rank_and_names_the_job() {
        for inner in INNER {
            let of = |outer: &str, launch: &str, rank: &str| {
                job(&format!("{outer} {}", inner.replace('@', launch).replace('#', rank)))
            };
            let first = of("", "11", "0");
            assert_ne!(of("", "12", "0").id, first.id, "{inner}");
            for outer in OUTER {
                assert_eq!(of(outer, "11", "3"), Job { rank: Some(3), ..first }, "{inner} inside {outer}");
            }
        }
    }

    #[test]
    fn a_batch_script_or_a_shell_is_no_rank() {
        let task = "SLURM_JOB_ID=7 SLURM_PROCID=0";
        let shell = "SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=1 SLURM_PTY_PORT=40123";
        let with_pmix = format!("{shell} PMIX_NAMESPACE=slurm.pmix.7.0 PMIX_RANK=0");
        for more in ["", "SLURM_STEP_ID=4294967290", "SLURM_STEP_ID=-6", shell, &with_pmix, "RANK=1 WORLD_SIZE=2"] {
            assert_eq!(job(&format!("{task} {more}")).rank, None, "{more}");
        }
    }

    #[test]
    fn a_restarted_rank_stays_in_its_job() {
        let first = "TORCHELASTIC_RUN_ID=a RANK=1 MASTER_PORT=1 TORCHELASTIC_RESTART_COUNT=0";
        let second = job(&format!("{first} MASTER_PORT=2 TORCHELASTIC_RESTART_COUNT=1"));
        assert_eq!(second, Job { restarts: 1, ..job(first) });
    }
}
