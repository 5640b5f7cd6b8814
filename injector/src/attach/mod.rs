//! Starts and stops the agent in a process that is running, through `ptrace`. It may change in any release.
//!
//! 1. [`Target`] opens the process, or gives the `refusal`. Its `seccomp` filter must allow the agent's calls.
//! 2. `borrow` stops one thread at a time, until it has one at a `safe_point`. That takes the process's `modules`, to `unwind`.
//! 3. That thread is made to `load` the agent, and then to call it.
//! 4. In the `conversation` that follows, the agent plans its hooks, and `patch` writes them while all threads `stop`.
//!
//! `symbols` keeps the names of a container's modules.
//!
//! **The attacher may be killed between any two of its system calls.** A borrowed thread returns through a signal frame,
//! and so restores itself. Each write leaves whole instructions. Recording ends with the [`Holder`] of the lease.
//!
//! All of this needs SIGCHLD to be blocked, and not ignored, in every thread.

#![allow(missing_docs)]

pub(crate) mod arch;
mod borrow;
mod conversation;
mod lease;
mod load;
mod modules;
mod patch;
pub(crate) mod process;
pub(crate) mod ptrace;
mod refusal;
mod safe_point;
mod seccomp;
pub(crate) mod stop;
mod symbols;
mod unwind;

use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use protocol::attach::{Message as _, Request, TURN_BITS};
use protocol::handoff::{self, Sender};
use protocol::settings::Settings;
use protocol::spares;
use rustix::fs::{Access, StatVfsMountFlags};
use trace::folder::{Folder, random};

use self::borrow::Search;
use self::conversation::Conversation;
pub use self::lease::Holder;
use self::load::{Agent, Libc, Library};
use self::modules::Modules;
use self::process::Process;
use self::safe_point::Purpose;
pub use self::symbols::HiddenModules;

/// How long to look for a thread that can load the agent.
const PATIENCE_TO_ATTACH: Duration = Duration::from_secs(10);
/// The same for letting go, which a process does by itself in the end.
const PATIENCE_TO_LET_GO: Duration = Duration::from_secs(2);
/// The request goes on the borrowed thread's stack, so only this much of a command line is kept.
const MAX_COMMAND_BYTES: usize = 4 << 10;

/// The error for a process that is not there, or is no longer the program that was opened.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct HasLeft(&'static str);

/// Runs whenever the attacher has to wait for a while. It returns false to give up, where that is possible.
pub type Idle<'a> = &'a mut dyn FnMut() -> bool;

/// What a process is to record, and where. The caller must be the [`Holder`] of that folder's lease.
#[derive(Clone, Copy)]
pub struct Order<'a> {
    pub settings: &'a Settings,
    pub folder: &'a Folder,
}

impl Order<'_> {
    fn request(self) -> Request {
        Request {
            id: random() & !TURN_BITS,
            handoff: handoff::settings_entry(Sender::Attacher, self.settings, self.folder).into_bytes(),
            ..Request::default()
        }
    }
}

/// A process that this one is allowed to trace, and that can take the agent.
pub struct Target {
    process: Process,
    modules: Modules,
    libc: Libc,
}

impl Target {
    /// Changes nothing in the process.
    pub fn open(pid: u32) -> anyhow::Result<Self> {
        let process = refusal::open(pid)?;
        let mut modules = Modules::default();
        let libc = process.blame_leaving(refusal::find_libc(&process, &mut modules))?;
        Ok(Self { process, modules, libc })
    }

    pub fn pid(&self) -> u32 {
        self.process.pid
    }

    /// Whether it has ended, or run another program, since it was opened.
    pub fn has_left(&self) -> bool {
        self.process.has_left()
    }

    /// Its program and arguments.
    pub fn command(&self) -> Vec<Vec<u8>> {
        let line = std::fs::read(self.process.path("cmdline")).unwrap_or_default();
        let end = line.iter().take(MAX_COMMAND_BYTES).rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
        line[..end].split(|&byte| byte == 0).map(Vec::from).collect()
    }

    /// The file name of its program.
    pub fn name(&self) -> String {
        let program = std::fs::read_link(self.process.path("exe")).unwrap_or_default();
        program.file_name().unwrap_or_default().to_string_lossy().trim_end_matches(" (deleted)").into()
    }

    /// Whether it can load the library at `agent`, and write in `folder`, by those same paths.
    fn can_reach(&self, agent: &Path, folder: &Folder) -> bool {
        let as_seen = |path: &Path| self.process.path("root").join(path.strip_prefix("/").unwrap_or(path));
        let live = folder.live();
        let own_user = rustix::process::geteuid().as_raw();
        self.process.status().is_ok_and(|status| status.numbers("Uid").all(|user| user == own_user))
            && [agent, &live].iter().all(|path| is_same_file(path, &as_seen(path)))
            && rustix::fs::access(as_seen(&live), Access::WRITE_OK).is_ok()
            && rustix::fs::statvfs(as_seen(agent)).is_ok_and(|mount| !mount.f_flag.contains(StatVfsMountFlags::NOEXEC))
    }

    /// Has the process record. `agent` is the path of `libagent.so`.
    pub fn attach(&mut self, order: Order<'_>, agent: &Path, idle: Idle<'_>) -> anyhow::Result<()> {
        let can_reach = self.can_reach(agent, order.folder);
        seccomp::check(&self.process, can_reach)?;
        if !can_reach {
            spares::Client::create(order.folder).context("cannot create the files for its events")?;
            // The launcher readies the first spares now, so that no thread waits for that.
            idle();
        }
        let agent_path = if can_reach { agent.as_os_str().as_bytes().into() } else { Vec::new() };
        let request = Request { agent_path, command: self.command(), ..order.request() };
        let library = Library::new(can_reach.then_some(agent))?;
        let outcome = self.ask(order, &request, Some(&library), idle);
        self.process.blame_leaving(outcome).map(drop)
    }

    /// Has the process stop recording, if it has begun, and takes the hooks out. Returns whether some have had to stay.
    pub fn let_go(&mut self, order: Order<'_>, idle: Idle<'_>) -> anyhow::Result<bool> {
        let outcome = self.ask(order, &Request { lets_go: true, ..order.request() }, None, idle);
        self.process.blame_leaving(outcome)
    }

    /// Has the agent serve a request. If it is not in the process, and there is no `library` to load, nothing is done.
    fn ask(
        &mut self,
        order: Order<'_>,
        request: &Request,
        library: Option<&Library>,
        idle: Idle<'_>,
    ) -> anyhow::Result<bool> {
        let Self { process, modules, libc } = self;
        let loaded = Agent::find(process, modules)?;
        let (purpose, patience) = match (loaded, library) {
            (None, None) => return process.check_is_there().map(|()| false),
            (_, None) => (Purpose::LetGo, PATIENCE_TO_LET_GO),
            (_, Some(_)) => (Purpose::Attach, PATIENCE_TO_ATTACH),
        };
        let search = Search { process, purpose, patience, restorer: libc.restorer, data_bytes: request.encoded_len() };
        let (agent, frame) = search.borrow(modules, idle, |mut thread| {
            let agent = loaded.map_or_else(|| library.context("no agent")?.load(process, libc, &mut thread), Ok)?;
            let bytes = Request { blocked_call: thread.blocked_call(), ..request.clone() }.encode_to_vec();
            Ok((agent, thread.send_off(agent.serve, &bytes)?))
        })?;
        Conversation { process, exchange: agent.exchange, request, frame, folder: order.folder }.follow(idle)
    }
}

fn is_same_file(one: &Path, other: &Path) -> bool {
    let identity = |path: &Path| path.metadata().map(|file| (file.dev(), file.ino())).ok();
    identity(one).is_some_and(|one| Some(one) == identity(other))
}
