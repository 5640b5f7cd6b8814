//! Tells the tasks of `srun` from the other processes that have Slurm's variables.

use rustix::process::{Pid, getpgid, getpgrp, getsid};

use super::{Variables, number};

/// Step IDs from here on are not `srun`'s: those of `salloc`'s shell, a batch script and an adopted `ssh` session.
const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;

/// Whether the process runs as a task of a parallel step. Slurm calls a batch script and a shell task 0 as well.
pub fn is_task(variable: Variables<'_, '_>) -> bool {
    variable("SLURM_JOB_ID").is_none()
        || number(variable, "SLURM_STEP_ID").is_some_and(|step| step < FIRST_SPECIAL_STEP) && !is_in_shell(variable)
}

/// Whether the process was typed into the shell of `srun --pty bash`.
///
/// The terminal's variable does not settle that, since a parallel step that is started from the shell inherits it. But
/// only a task with a terminal leads a session, and only a shell gives each command a process group of its own.
fn is_in_shell(variable: Variables<'_, '_>) -> bool {
    let has_job_control = || {
        let task = Pid::from_raw(number(variable, "SLURM_TASK_PID")?.try_into().ok()?);
        Some(getsid(task).ok() == task && getpgid(task).ok()? != getpgrp())
    };
    variable("SLURM_PTY_PORT").is_some()
        && number(variable, "SLURM_PROCID") == Some(0)
        && (number(variable, "SLURM_STEP_NUM_TASKS") == Some(1) || has_job_control() == Some(true))
}

/// Whether a launch's name is one that an MPI plugin of Slurm has made: `JOB`, `JOB.STEP` or `slurm.pmix.JOB.STEP`.
pub fn has_made(name: &[u8], variable: Variables<'_, '_>) -> bool {
    let job = name.strip_prefix(b"slurm.pmix.").unwrap_or(name).split(|&byte| byte == b'.').next();
    variable("SLURM_STEP_ID").is_some() && job == variable("SLURM_JOB_ID")
}
