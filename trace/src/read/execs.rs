//! The execs that processes have announced. Each must have left an image, or its program ran untraced.

use std::collections::BTreeMap;

use super::index::Image;
use crate::message::{Exec, Info};

/// In a run that goes on, a program that has been started within this time may yet begin its image.
const START_NS: u64 = 5_000_000_000;

#[derive(Clone, Default)]
pub struct Execs {
    /// By boot and process ID: each exec that did not fail, with its time, in order.
    made: BTreeMap<(u32, u32), Vec<(Exec, u64)>>,
}

impl Execs {
    pub fn announce(&mut self, boot: u32, exec: Exec, time_ns: u64) {
        self.made.entry((boot, exec.pid)).or_default().push((exec, time_ns));
    }

    /// Adds those that other images have announced.
    pub fn append(&mut self, other: Self) {
        for (process, more) in other.made {
            let made = self.made.entry(process).or_default();
            made.extend(more);
            made.sort_by_key(|&(_, time_ns)| time_ns);
        }
    }

    /// Takes back a process's last exec, which has failed.
    pub fn withdraw(&mut self, boot: u32, pid: u32) {
        self.remove((boot, pid), |made| made.len().checked_sub(1));
    }

    fn remove(&mut self, process: (u32, u32), which: impl FnOnce(&[(Exec, u64)]) -> Option<usize>) {
        let Some(made) = self.made.get_mut(&process) else { return };
        if let Some(index) = which(made) {
            made.remove(index);
        }
        if made.is_empty() {
            self.made.remove(&process);
        }
    }

    fn cross_off(&mut self, info: &Info) {
        if info.followed {
            self.remove((info.boot, info.pid), |made| made.iter().position(|(exec, _)| exec.obstacle.is_none()));
        }
    }

    /// Crosses off for good the exec that began an image, so that the image need not be kept.
    pub fn settle(&mut self, info: &mut Info) {
        self.cross_off(info);
        info.followed = false;
    }

    /// A warning for each exec that has left no image. `now_ns` is given if the run goes on.
    pub fn unfollowed(mut self, images: &[Image], now_ns: Option<u64>) -> impl Iterator<Item = String> {
        images.iter().for_each(|image| self.cross_off(&image.info));
        let is_overdue = move |time_ns: u64| now_ns.is_none_or(|now_ns| now_ns.saturating_sub(time_ns) > START_NS);
        let all = self.made.into_values().flatten();
        all.filter(move |(exec, time_ns)| exec.obstacle.is_some() || is_overdue(*time_ns)).map(|(exec, _)| {
            let usual = "it ended before the agent started, or could not reach the trace";
            let reason = exec.obstacle.as_deref().unwrap_or(usual);
            format!("process {} ran {} untraced: {reason}", exec.pid, String::from_utf8_lossy(&exec.path))
        })
    }
}
