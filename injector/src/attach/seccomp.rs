//! Refuses a process whose seccomp filter could kill it for a system call of the agent's.

use std::collections::BTreeMap;
use std::io;
use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use libc::{SECCOMP_RET_ALLOW, SECCOMP_RET_ERRNO, SECCOMP_RET_LOG};
use protocol::seccomp::{ESSENTIAL, MADE_UNDER_LOCK, OPTIONAL, TO_ATTACH, TO_SEND_FILES, Use, action};

use super::process::{Process, Status, threads_of};
use super::ptrace::{Thread, as_tracer};

const STOP_TIMEOUT: Duration = Duration::from_secs(2);

fn filters_of(process: &Process, tid: u32) -> io::Result<Vec<Vec<u64>>> {
    let thread = Thread::interrupt(process, tid)?;
    thread.wait_for_interrupt(process, Instant::now() + STOP_TIMEOUT);
    let all = (0..).map(|index| thread.seccomp_filter(index));
    all.take_while(|filter| !filter.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::NotFound)).collect()
}

/// The first of the agent's calls that a filter does not let it get away with.
fn forbidden_call(filter: &[u64], pid: u32, can_reach_files: bool) -> Option<i64> {
    let first_outside = |uses: &[Use], actions: &[u32]| {
        let is_fine = |call: &Use| {
            action(|index| filter.get(index).copied(), call, pid).is_some_and(|action| actions.contains(&action))
        };
        uses.iter().find(|call| !is_fine(call)).map(|&(number, _)| number)
    };
    let sending = if can_reach_files { &[] } else { TO_SEND_FILES };
    // The program makes these itself or not at all, so only a trap, which its handler cannot serve under the lock, is new.
    let trapped = MADE_UNDER_LOCK
        .iter()
        .find(|call| action(|index| filter.get(index).copied(), call, pid) == Some(libc::SECCOMP_RET_TRAP));
    first_outside(&[ESSENTIAL, &[(libc::SYS_rt_sigreturn, [0; 4])]].concat(), &[SECCOMP_RET_ALLOW, SECCOMP_RET_LOG])
        .or_else(|| {
            first_outside(
                &[OPTIONAL, TO_ATTACH, sending].concat(),
                &[SECCOMP_RET_ALLOW, SECCOMP_RET_LOG, SECCOMP_RET_ERRNO],
            )
        })
        .or(trapped.map(|&(number, _)| number))
}

pub fn check(process: &Process, can_reach_files: bool) -> anyhow::Result<()> {
    // Threads that have equally many filters are taken to have the same ones.
    let statuses = threads_of(process.pid).into_iter().filter_map(|tid| Some((tid, process.thread_status(tid).ok()?)));
    let confined = statuses.filter(|(_, status)| status.number("Seccomp") != 0 && !status.has_ended());
    let kinds =
        BTreeMap::from_iter(confined.rev().map(|(tid, status)| (status.number("Seccomp_filters"), (tid, status))));
    for (count, (tid, status)) in kinds {
        ensure!(status.number("Seccomp") != libc::SECCOMP_MODE_STRICT, "it is in seccomp's strict mode");
        let filters = match as_tracer(|| filters_of(process, tid)) {
            Ok(filters) => filters,
            // A container's filter is this process's too, and only fails the calls that it does not allow.
            Err(_) if count > 0 && Status::of("self").is_ok_and(|own| own.number("Seccomp_filters") == count) => {
                continue;
            }
            Err(error) => bail!(
                "it has a seccomp filter that could kill it for the agent's system calls, and that cannot be read ({error}); \
                 run inject-run as root, outside any container"
            ),
        };
        let pid = status.numbers("NStgid").last().unwrap_or(process.pid);
        if let Some(number) = filters.iter().find_map(|filter| forbidden_call(filter, pid, can_reach_files)) {
            bail!(
                "its seccomp filter would punish it for system call {number}, which the agent makes; allow that call, \
                 or start the program under inject-run"
            );
        }
    }
    Ok(())
}
