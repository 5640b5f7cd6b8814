//! The attacher's side of the exchange with the agent. The process is not traced meanwhile, except to patch it.

use std::io;
use std::mem::offset_of;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use protocol::attach::{Exchange, Lease, Patches, Reply, Request, TURN_BITS, descriptors};
use protocol::spares;
use rustix::fs::OFlags;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use trace::file::File;
use trace::folder::Folder;

use super::Idle;
use super::patch::Patcher;
use super::process::Process;
use super::ptrace::as_tracer;

const POLL_INTERVAL: Duration = Duration::from_micros(50);
/// An agent that has been silent for this long may be waiting for its ring to be drained.
const IDLE_AFTER: Duration = Duration::from_millis(50);
/// Planning the hooks of a very large program takes seconds.
const TIMEOUT_TO_ATTACH: Duration = Duration::from_secs(30);
const TIMEOUT_TO_LET_GO: Duration = Duration::from_secs(5);
/// How long threads run between two attempts to stop them all.
const RETRY_DELAY: Duration = Duration::from_millis(20);

pub struct Conversation<'a> {
    pub process: &'a Process,
    /// The address of the agent's [`Exchange`].
    pub exchange: u64,
    pub request: &'a Request,
    /// The address of the borrowed thread's signal frame.
    pub frame: u64,
    pub folder: &'a Folder,
}

impl Conversation<'_> {
    fn field(&self, offset: usize) -> io::Result<u64> {
        self.process.word(self.exchange + offset as u64)
    }

    fn turn(&self) -> io::Result<u64> {
        self.field(offset_of!(Exchange, turn))
    }

    /// The agent's reply to this request with its turn, if there is one after `last_turn`.
    fn next_reply(&self, last_turn: u64) -> Option<(u64, Reply)> {
        let turn = self.turn().ok().filter(|&turn| turn & !TURN_BITS == self.request.id && turn != last_turn)?;
        let address = self.field(offset_of!(Exchange, address)).ok()?;
        let bytes = self.process.read(address, self.field(offset_of!(Exchange, length)).ok()?).ok()?;
        (self.turn().ok()? == turn).then_some((turn, Reply::from_bytes(&bytes)?))
    }

    /// Answers the agent until it is done, and returns what it then says.
    pub fn follow(self, idle: Idle<'_>) -> anyhow::Result<bool> {
        let timeout = if self.request.lets_go { TIMEOUT_TO_LET_GO } else { TIMEOUT_TO_ATTACH };
        let mut last_turn = 0;
        let mut last_news = Instant::now();
        // What goes wrong here makes the agent give up, and is the better explanation.
        let mut own_failure = None;
        loop {
            let Some((turn, reply)) = self.next_reply(last_turn) else {
                self.process.check_is_there()?;
                ensure!(last_news.elapsed() < timeout, "the agent in it has not answered in {} s", timeout.as_secs());
                if last_news.elapsed() > IDLE_AFTER {
                    idle();
                }
                std::thread::sleep(POLL_INTERVAL);
                continue;
            };
            let outcome = match reply {
                Reply::Done(has_hooks_left) => return Ok(has_hooks_left),
                Reply::Failed(reason) => return own_failure.map_or_else(|| bail!(reason), Err),
                Reply::WantsFiles(socket) => self.send_files(socket),
                Reply::WantsPatches(patches) => self.patch(turn, &patches),
            };
            own_failure = own_failure.or(outcome.err());
            last_turn = turn;
            last_news = Instant::now();
        }
    }

    fn send_files(&self, socket: i32) -> anyhow::Result<()> {
        let process = pidfd_open(Pid::from_raw(self.process.pid as i32).context("no process")?, PidfdFlags::empty());
        let socket = process.and_then(|process| pidfd_getfd(process, socket, PidfdGetfdFlags::empty()));
        let socket =
            socket.context("it cannot open the trace, and sending it the files needs pidfd_getfd, of Linux 5.6")?;
        let lease = File::open(Lease::path(self.folder), OFlags::RDONLY);
        let mut files = [lease].into_iter().chain(spares::files(self.folder));
        files
            .try_for_each(|file| descriptors::send(socket.as_fd(), file?.as_fd()))
            .context("cannot send it the trace's files")
    }

    /// Tries for as long as the agent waits.
    fn patch(&self, turn: u64, patches: &Patches) -> anyhow::Result<()> {
        let answer =
            |value: u64| self.process.write(self.exchange + offset_of!(Exchange, answer) as u64, &value.to_ne_bytes());
        let attempt = || {
            let stopped = Patcher::stop(self.process, patches)?;
            // The agent cannot give up between this look and the answer, since its thread is stopped too.
            self.turn().is_ok_and(|now| now == turn).then_some(())?;
            let outcome = stopped.patch(self.frame);
            Some(answer(if outcome.is_ok() { turn } else { !turn }).and(outcome))
        };
        let start = Instant::now();
        while self.turn().is_ok_and(|now| now == turn) && start.elapsed() < TIMEOUT_TO_LET_GO {
            if let Some(outcome) = as_tracer(attempt) {
                return outcome.context("cannot write to its code");
            }
            std::thread::sleep(RETRY_DELAY);
        }
        Ok(())
    }
}
