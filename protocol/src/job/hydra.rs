//! Names a launch of MPICH's Hydra, whose variables do not.
//!
//! The proxy that starts a node's ranks knows the name, but it ends the job if a process asks it anything and does not
//! then finalize MPI. So this only looks at the proxy from outside.

use rustix::process::{Pid, getppid};

use super::{Variables, number};
use crate::processes::ProcessTable;

/// More wrappers than anybody puts between the proxy and a rank.
const MAX_ANCESTORS: usize = 32;

fn strings(list: &[u8]) -> impl Iterator<Item = &[u8]> {
    list.split(|&byte| byte == 0)
}

/// What tells this launch from others, or `None` if the proxy cannot be seen, as from a container.
pub fn launch_name(variable: Variables<'_, '_>) -> Option<Vec<u8>> {
    let processes = ProcessTable::default();
    let parent = Pid::as_raw(getppid()) as u32;
    let mut ancestors = std::iter::successors(Some(parent), |&pid| processes.parent(pid)).take(MAX_ANCESTORS);
    let by_address = ancestors.clone().find_map(|pid| {
        // Every node's proxy is given the address at which `mpiexec` listens, and the number of the process group.
        let command = processes.read(pid, "cmdline")?;
        let value = |option: &[u8]| strings(&command).skip_while(|&word| word != option).nth(1);
        Some([value(b"--control-port")?, value(b"--pgid")?].join(&b' '))
    });
    by_address.or_else(|| {
        // If all ranks have one proxy, that process is the launch. It is the nearest that has no rank itself.
        variable("PMI_FD").filter(|_| number(variable, "MPI_LOCALNRANKS") == number(variable, "PMI_SIZE"))?;
        let is_rank = |environment: Vec<u8>| strings(&environment).any(|entry| entry.starts_with(b"MPI_LOCALNRANKS="));
        let proxy = ancestors.find(|&pid| !processes.read(pid, "environ").is_some_and(is_rank))?;
        Some(format!("{} {proxy} {}", processes.space, processes.start_ticks(proxy)?).into_bytes())
    })
}
