//! Searches `/proc` for processes of a run that have no image yet.
//!
//! A daemon's parent exits right after the fork, often before the child has run at all. The launcher could wait for
//! orphans by becoming a subreaper, but a program that tests `getppid() == 1` would notice.

use std::collections::HashSet;
use std::os::unix::ffi::OsStrExt;
use std::time::{Duration, Instant};

use protocol::handoff;
use protocol::processes::ProcessTable;
use trace::folder::Folder;

/// No machine uses up all its process IDs in this time.
const TOO_SHORT_TO_WRAP: Duration = Duration::from_millis(500);
/// If processes still come and go after this many listings, one of them is taken to be the run's, for now.
const MAX_LISTINGS: usize = 16;

pub struct Descendants {
    folder: Folder,
    launcher_pid: u32,
    /// When the launcher started, in clock ticks since boot.
    launcher_start_ticks: Option<u64>,
    start: Instant,
    /// The process ID that the kernel had given out last at `start`.
    last_pid_at_start: Option<u32>,
}

fn last_pid() -> Option<u32> {
    std::fs::read_to_string("/proc/sys/kernel/ns_last_pid").ok()?.trim().parse().ok()
}

fn contains(text: &[u8], part: &[u8]) -> bool {
    memchr::memmem::find(text, part).is_some()
}

fn entries(environment: &[u8]) -> impl Iterator<Item = &[u8]> {
    environment.split(|&byte| byte == 0)
}

impl Descendants {
    /// Those of a program that is about to start, and to be recorded into `folder`.
    pub fn starting_now(folder: &Folder) -> Self {
        let launcher_pid = std::process::id();
        Self {
            folder: folder.clone(),
            launcher_pid,
            launcher_start_ticks: ProcessTable::default().start_ticks(launcher_pid),
            start: Instant::now(),
            last_pid_at_start: last_pid(),
        }
    }

    /// Whether a process has started late enough to descend from the launcher.
    pub fn is_young_enough(&self, processes: &ProcessTable, pid: u32) -> bool {
        processes.start_ticks(pid) >= self.launcher_start_ticks
    }

    /// Whether any process may belong to the run.
    ///
    /// A process that is listed may fork and exit before it is looked at. So while one has gone, the list is read again.
    pub fn exist(&self, processes: &ProcessTable) -> bool {
        let mut seen = HashSet::from([self.launcher_pid, std::process::id()]);
        for _ in 0..MAX_LISTINGS {
            let mut has_one_gone = false;
            for pid in self.candidates(processes).into_iter().filter(|&pid| seen.insert(pid)) {
                let start_ticks = processes.start_ticks(pid);
                if start_ticks.is_some() && start_ticks < self.launcher_start_ticks {
                    continue;
                }
                if self.may_belong(processes, pid) {
                    return true;
                }
                has_one_gone |= processes.read(pid, "maps").is_none_or(|maps| maps.is_empty());
            }
            if !has_one_gone {
                return false;
            }
        }
        true
    }

    fn candidates(&self, processes: &ProcessTable) -> Vec<u32> {
        let mut pids = processes.pids();
        // After a short run, this saves reading a file for every process of the machine.
        if let Some(first) = self.last_pid_at_start
            && last_pid() >= Some(first)
            && self.start.elapsed() < TOO_SHORT_TO_WRAP
        {
            pids.retain(|&pid| pid > first);
        }
        pids
    }

    /// The three checks are in the order of a fork and exec, so that a process cannot slip between two of them.
    fn may_belong(&self, processes: &ProcessTable, pid: u32) -> bool {
        let Some(maps) = processes.read(pid, "maps").filter(|maps| !maps.is_empty()) else { return false };
        let has_inherited_rings = || {
            let live = self.folder.live().canonicalize();
            contains(&maps, b"/libagent.so") && live.is_ok_and(|live| contains(&maps, live.as_os_str().as_bytes()))
        };
        let is_within_exec = || processes.read(pid, "cmdline").is_some_and(|words| words.is_empty());
        let has_handoff = || {
            let environment = processes.read(pid, "environ").unwrap_or_default();
            let mut handoffs = entries(&environment).filter_map(handoff::parse_settings);
            handoffs.any(|(_, settings)| settings.output.as_deref() == Some(self.folder.path()))
        };
        has_inherited_rings() || is_within_exec() || has_handoff()
    }
}
