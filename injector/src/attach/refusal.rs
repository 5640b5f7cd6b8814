//! Finds out why a process cannot be attached to, and says what to do about it.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use anyhow::{anyhow, bail, ensure};

use super::HasLeft;
use super::load::Libc;
use super::modules::Modules;
use super::process::{Process, Status, threads_of};

const CAP_SYS_PTRACE: u64 = 1 << 19;
/// How long a program that has just been started gets to load libc.
const LOADERS_PATIENCE: Duration = Duration::from_secs(2);

/// What the kernel's permission to trace depends on.
#[derive(Clone, Copy, Default)]
struct Rights {
    is_root: bool,
    has_capability: bool,
    /// The process's user, if that is not the caller's.
    other_user: Option<u32>,
    /// Yama's `ptrace_scope`, or 0 without Yama.
    scope: u32,
}

impl Rights {
    fn over(target: &Status) -> Self {
        let own_user = rustix::process::geteuid().as_raw();
        let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
        Self {
            is_root: own_user == 0,
            has_capability: Status::of("self").is_ok_and(|own| own.bits("CapEff") & CAP_SYS_PTRACE != 0),
            other_user: target.numbers("Uid").find(|&user| user != own_user),
            scope: scope.trim().parse().unwrap_or(0),
        }
    }

    fn explain(self) -> String {
        match self {
            Self { scope: 3.., .. } => "kernel.yama.ptrace_scope is 3, which forbids all tracing until the next boot; \
                                        start the program under inject-run instead"
                .into(),
            Self { has_capability: true, .. } => {
                "the kernel denies it despite CAP_SYS_PTRACE, as a policy of SELinux or \
                                                  AppArmor does; run inject-run unconfined, outside any container"
                    .into()
            }
            Self { is_root: true, .. } => "root lacks the capability CAP_SYS_PTRACE here; start the container with \
                                           --cap-add SYS_PTRACE, or run inject-run on the host"
                .into(),
            Self { other_user: Some(user), .. } => {
                format!("it belongs to another user (ID {user}); run inject-run as root, with sudo")
            }
            Self { scope: scope @ 1.., .. } => format!(
                "kernel.yama.ptrace_scope is {scope}, which lets only root trace it; run inject-run with sudo, \
                 or first: sudo sysctl kernel.yama.ptrace_scope=0"
            ),
            Self { .. } => "it is not dumpable, or has other groups or capabilities than this user has; \
                            run inject-run as root, with sudo"
                .into(),
        }
    }
}

/// Why a thread with this status cannot be borrowed, if that is for a reason that lasts.
pub fn check_thread(status: &Status) -> anyhow::Result<()> {
    let tracer = status.number("TracerPid");
    if let Some(tracer) = Status::of(tracer).ok().filter(|tracer| tracer.number("Tgid") != std::process::id()) {
        let name = tracer.text("Name");
        bail!("a debugger is tracing it already: {name}, process {}; make that let go first", tracer.number("Tgid"));
    }
    ensure!(!status.is_in_state("T"), "it is stopped; let it go on first, with: kill -CONT {}", status.number("Tgid"));
    ensure!(
        !status.text("x86_Thread_features").contains("shstk"),
        "it runs with a shadow stack, which hooks would break"
    );
    Ok(())
}

pub fn open(pid: u32) -> anyhow::Result<Process> {
    let first = Status::of(pid).map_err(|_| HasLeft("there is no such process"))?;
    let group = first.number("Tgid");
    ensure!(group == pid, "that is a thread of process {group}; use --pid {group}");
    ensure!(pid != std::process::id(), "that is inject-run itself");
    let with_status = threads_of(pid).into_iter().filter_map(|tid| Some((tid, Status::of(tid).ok()?)));
    ensure!(first.number("Kthread") == 0, "it is a thread of the kernel's");
    // A thread gives up its memory before it counts as ended.
    let is_alive = |(_, status): &(u32, Status)| !status.text("VmSize").is_empty();
    let (tid, status) =
        with_status.into_iter().find(is_alive).ok_or(HasLeft("it has ended, or has no memory of its own"))?;
    let process = Process::open(pid, tid).map_err(|error| match error.kind() {
        _ if Status::of(tid).ok().is_none_or(|now| now.text("VmSize").is_empty()) => HasLeft("it has ended").into(),
        ErrorKind::PermissionDenied => anyhow!(Rights::over(&status).explain()),
        _ => error.into(),
    })?;
    check_thread(&status).map(|()| process)
}

/// Waits for a program that has only just been started.
pub fn find_libc(process: &Process, modules: &mut Modules) -> anyhow::Result<Libc> {
    let start = Instant::now();
    loop {
        process.check_is_there()?;
        modules.refresh(process)?;
        let failure = match Libc::find(process, modules) {
            Ok(libc) => return Ok(libc),
            Err(failure) => failure,
        };
        let has_loader = |name: &str| modules.mappings().iter().any(|mapping| mapping.file_name().starts_with(name));
        ensure!(!has_loader("ld-musl"), "it uses musl, and the agent needs glibc");
        ensure!(
            has_loader("ld-") || has_loader("ld."),
            "it is statically linked, so no library can be loaded into it; link it dynamically"
        );
        if start.elapsed() > LOADERS_PATIENCE {
            return Err(failure);
        }
        std::thread::sleep(Duration::from_millis(5));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_denial_is_put_down_to_the_cause_that_must_be_removed_first() {
        let user = Rights::default();
        let root = Rights { is_root: true, ..user };
        for (rights, way_out) in [
            (Rights { scope: 1, ..user }, "sysctl kernel.yama.ptrace_scope=0"),
            (Rights { scope: 1, other_user: Some(33), ..user }, "another user (ID 33)"),
            (Rights { scope: 1, other_user: Some(33), ..root }, "--cap-add SYS_PTRACE"),
            (Rights { scope: 3, has_capability: true, ..root }, "until the next boot"),
            (Rights { has_capability: true, ..root }, "SELinux"),
            (user, "not dumpable"),
        ] {
            assert!(rights.explain().contains(way_out), "{}", rights.explain());
        }
    }
}
