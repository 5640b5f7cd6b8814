//! Finds the process behind an image, and tells whether it has ended, from `/proc`.
//!
//! An image's name has the process ID that the process itself sees. In a nested PID namespace that is not the ID that
//! the launcher sees, so the launcher has to search for it. The agent runs this code too, so it uses raw system calls.

use rustix::fs::{self, OFlags};
use rustix::io::{self, Errno};
use rustix::process::{Pid, getpid, test_kill_process};
use trace::file::{File, each_line, list};
use trace::folder::{ImageName, Place};
use trace::message::Ending;

use crate::spares;

/// What `/proc/PID/stat` says of a process.
struct Stat {
    /// Whether all its threads have exited, and it only waits to be reaped.
    is_zombie: bool,
    parent: u32,
    /// When it started, in clock ticks since boot.
    start_ticks: u64,
    /// As from `wait`. The kernel shows 0 to a reader that may not know it.
    wait_status: i32,
}

/// The processes that the caller can see. All IDs here are those of the caller's own PID namespace.
pub struct ProcessTable {
    /// The caller's [`Place::space`].
    pub space: u32,
    /// Whether `/proc` is mounted for the caller's PID namespace. Otherwise its IDs mean other processes.
    has_proc: bool,
    /// Each process, with its ID in its own namespace. It is read when it is first needed.
    inner_pids: Option<Vec<(u32, u32)>>,
}

impl Default for ProcessTable {
    fn default() -> Self {
        let own_pid = getpid().as_raw_pid().to_string();
        let has_proc = fs::readlink(c"/proc/self", Vec::new()).is_ok_and(|link| link.as_bytes() == own_pid.as_bytes());
        Self { space: Place::here().space, has_proc, inner_pids: None }
    }
}

impl ProcessTable {
    /// Every process's ID.
    pub fn pids(&self) -> Vec<u32> {
        let names = if self.has_proc { list(c"/proc").unwrap_or_default() } else { Vec::new() };
        names.iter().filter_map(|name| name.to_str().ok()?.parse().ok()).collect()
    }

    /// The contents of `/proc/PID/NAME`.
    pub fn read(&self, pid: u32, name: &str) -> Option<Vec<u8>> {
        let file = self.has_proc.then(|| File::open(format!("/proc/{pid}/{name}"), OFlags::RDONLY))?.ok()?;
        let mut contents = Vec::new();
        let mut buffer = [0; 4096];
        loop {
            match io::read(&file, &mut buffer).ok()? {
                0 => return Some(contents),
                count => contents.extend_from_slice(&buffer[..count]),
            }
        }
    }

    fn stat(&self, pid: u32) -> Option<Stat> {
        let line = self.read(pid, "stat")?;
        // The second field is the program's name in parentheses, and may hold anything.
        let after_name = str::from_utf8(line.rsplit(|&byte| byte == b')').next()?).ok()?;
        let fields: Vec<&str> = after_name.split_whitespace().collect();
        let field = |number_in_proc_manual: usize| fields.get(number_in_proc_manual - 3).copied();
        Some(Stat {
            is_zombie: field(3)? == "Z" && field(20)? == "1",
            parent: field(4)?.parse().ok()?,
            start_ticks: field(22)?.parse().ok()?,
            wait_status: field(52)?.parse().ok()?,
        })
    }

    /// When a process started, in clock ticks since boot.
    pub fn start_ticks(&self, pid: u32) -> Option<u64> {
        Some(self.stat(pid)?.start_ticks)
    }

    /// A process's parent, unless that is in an outer PID namespace.
    pub fn parent(&self, pid: u32) -> Option<u32> {
        Some(self.stat(pid)?.parent).filter(|&parent| parent != 0)
    }

    /// How a process has ended, or `None` if it is still running.
    pub fn ending(&self, pid: u32) -> Option<Ending> {
        if test_kill_process(Pid::from_raw(pid as i32)?) == Err(Errno::SRCH) {
            return Some(Ending::Unknown);
        }
        match self.stat(pid).filter(|stat| stat.is_zombie)?.wait_status {
            0 => Some(Ending::Unknown),
            status => Ending::from_wait_status(status),
        }
    }

    /// Whether a process has an image's rings mapped, as the image's own does until it exits or execs. A
    /// spare is not mapped under its image's name, so any process that holds the spares counts.
    ///
    /// Returns `None` if the kernel does not tell: the process is another user's, or its first thread has exited.
    pub fn maps_rings(&self, pid: u32, image: ImageName) -> Option<bool> {
        let file_name = format!("/{image}.rings");
        let mut verdict = None;
        let inspect = |line: &[u8]| {
            let is_match = [&file_name, spares::TABLE_FILE]
                .iter()
                .any(|name| memchr::memmem::find(line, name.as_bytes()).is_some());
            verdict = Some(is_match || verdict == Some(true));
        };
        self.has_proc.then(|| each_line(format!("/proc/{pid}/maps"), inspect))?.ok()?;
        verdict
    }

    /// The ID that a process has in its own PID namespace.
    fn inner_pid(&self, pid: u32) -> Option<u32> {
        let status = self.read(pid, "status")?;
        let line = status.split(|&byte| byte == b'\n').find_map(|line| line.strip_prefix(b"NSpid:"))?;
        str::from_utf8(line).ok()?.split_whitespace().next_back()?.parse().ok()
    }

    /// The processes that have `inner_pid` in their own PID namespace, as of the first call since
    /// [`refresh`](Self::refresh). Returns `None` if `/proc` may be hiding some.
    pub fn with_inner_pid(&mut self, inner_pid: u32) -> Option<Vec<u32>> {
        if self.inner_pids.is_none() {
            // The `hidepid` mount option hides the first process along with all others of other users.
            self.inner_pid(1)?;
            self.inner_pids =
                Some(self.pids().into_iter().filter_map(|pid| Some((pid, self.inner_pid(pid)?))).collect());
        }
        let matching = self.inner_pids.iter().flatten().filter(|&&(_, inner)| inner == inner_pid);
        Some(matching.map(|&(pid, _)| pid).collect())
    }

    /// Makes the next search see the processes that have started since the last.
    pub fn refresh(&mut self) {
        self.inner_pids = None;
    }

    /// The process that is still writing an image, if one is known to be. It is never the caller.
    pub fn writer_of(&mut self, image: ImageName) -> Option<u32> {
        let writer = if image.space == self.space {
            Some(image.pid).filter(|&pid| self.ending(pid).is_none() && self.maps_rings(pid, image) != Some(false))
        } else {
            self.with_inner_pid(image.pid)?.into_iter().find(|&pid| self.maps_rings(pid, image) == Some(true))
        };
        writer.filter(|&pid| pid != getpid().as_raw_pid() as u32)
    }
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use rustix::process::{WaitId, WaitIdOptions, waitid};

    use super::*;

    #[test]
    fn a_process_is_running_then_a_zombie_with_its_status_then_gone() {
        let table = ProcessTable::default();
        let mut child = Command::new("sh").args(["-c", "read line; exit 7"]).stdin(Stdio::piped()).spawn().unwrap();
        assert_eq!(table.ending(child.id()), None);
        drop(child.stdin.take());
        waitid(WaitId::Pid(Pid::from_child(&child)), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT).unwrap();
        assert_eq!(table.ending(child.id()), Some(Ending::Exit(7)));
        child.wait().unwrap();
        assert_eq!(table.ending(child.id()), Some(Ending::Unknown));
    }

    #[test]
    fn a_process_that_has_only_inherited_the_id_is_not_an_images_writer() {
        let mut table = ProcessTable::default();
        let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        assert_eq!(table.writer_of(ImageName { space: table.space, pid: child.id(), serial: 0 }), None);
        child.wait().unwrap();
    }
}
