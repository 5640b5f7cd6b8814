//! The limits and the CPUs that the program starts with.

use std::io;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

#[derive(Clone, Copy, clap::Args)]
pub struct Resources {
    /// Raise each of the program's resource limits as far as it may go
    #[arg(long)]
    maximize_rlimits: bool,
    /// Run the program on these CPUs, such as 0-3,8
    #[arg(long, value_name = "CPUS", value_parser = cpus)]
    bind: Option<CpuSet>,
}

fn cpus(list: &str) -> Result<CpuSet, String> {
    let mut set = CpuSet::new();
    let number = |text: &str| text.trim().parse().ok().filter(|&cpu: &usize| cpu < CpuSet::MAX_CPU);
    for item in list.split(',') {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let range = number(first).zip(number(last)).filter(|(first, last)| first <= last);
        let (first, last) =
            range.ok_or_else(|| format!("it takes numbers below {} and ranges, such as 0-3,8", CpuSet::MAX_CPU))?;
        (first..=last).for_each(|cpu| set.set(cpu));
    }
    // The kernel silently leaves out the CPUs that a process may not use, so try the set on the launcher itself.
    let own = sched_getaffinity(None).map_err(|error| error.to_string())?;
    let given = sched_setaffinity(None, &set).and_then(|()| sched_getaffinity(None)).unwrap_or_default();
    let _ = sched_setaffinity(None, &own);
    match (0..CpuSet::MAX_CPU).find(|&cpu| set.is_set(cpu) && !given.is_set(cpu)) {
        Some(cpu) => Err(format!("CPU {cpu} is not one that this process may use")),
        None => Ok(set),
    }
}

impl Resources {
    /// Sets the calling process's limits and CPUs. It only makes system calls, so it is safe after a fork.
    pub fn apply(&self) -> io::Result<()> {
        use Resource::*;
        if self.maximize_rlimits {
            for resource in [Cpu, Fsize, Data, Stack, Core, Rss, Nproc, Nofile, Memlock, As] {
                let maximum = getrlimit(resource).maximum;
                let _ = setrlimit(resource, Rlimit { current: maximum, maximum });
            }
        }
        Ok(self.bind.map_or(Ok(()), |cpus| sched_setaffinity(None, &cpus))?)
    }
}
