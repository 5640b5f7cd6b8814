//! Has the program get each signal that is meant for it, once.
//!
//! The launcher blocks every signal, and takes them when it would otherwise sleep.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr;
use std::time::Duration;

use libc::{SIG_BLOCK, SIG_SETMASK, SIG_UNBLOCK, SIGCHLD, SIGPIPE, siginfo_t, sigset_t};
use rustix::process::{Pid, getpgid, getpgrp, getpid};

use crate::witness::Witness;

/// A set of signals.
#[derive(Clone, Copy)]
pub struct Signals(sigset_t);

impl Signals {
    pub fn of(signals: impl IntoIterator<Item = c_int>) -> Self {
        // SAFETY: zeros are the empty set, and a number that is no signal is only refused.
        unsafe {
            let mut set = std::mem::zeroed();
            signals.into_iter().for_each(|signal| _ = libc::sigaddset(&mut set, signal));
            Self(set)
        }
    }

    pub fn all() -> Self {
        Self::of(1..=libc::SIGRTMAX())
    }

    /// Changes the signal mask, and returns the old one.
    pub fn mask(self, how: c_int) -> Self {
        let mut old = Self::of([]);
        // SAFETY: both are valid sets.
        unsafe { libc::sigprocmask(how, &self.0, &mut old.0) };
        old
    }

    /// Takes one of them, which must be blocked, if it comes within `patience`.
    pub fn take(self, patience: Duration) -> Option<siginfo_t> {
        let limit = libc::timespec { tv_sec: patience.as_secs() as _, tv_nsec: patience.subsec_nanos().into() };
        let mut info = MaybeUninit::uninit();
        // SAFETY: it fills `info` when it returns a signal.
        unsafe { (libc::sigtimedwait(&self.0, info.as_mut_ptr(), &limit) > 0).then(|| info.assume_init()) }
    }
}

/// What the launcher was started with and has to change, for the program to start with too.
#[derive(Clone, Copy)]
pub struct Inherited {
    mask: Signals,
    actions: [(c_int, libc::sighandler_t); 2],
}

impl Inherited {
    pub fn take_over() -> Self {
        let mask = Signals::all().mask(SIG_BLOCK);
        // An ignored SIGCHLD would lose the exit status, and `Command` resets SIGPIPE.
        // SAFETY: the default action runs no code of ours.
        let actions = [SIGCHLD, SIGPIPE].map(|signal| (signal, unsafe { libc::signal(signal, libc::SIG_DFL) }));
        Self { mask, actions }
    }

    pub fn restore(self) {
        // SAFETY: each is the action that the process had before.
        self.actions.into_iter().for_each(|(signal, action)| _ = unsafe { libc::signal(signal, action) });
        self.mask.mask(SIG_SETMASK);
    }

    /// Lets the user end the launcher again. What was sent until now was for the program.
    pub fn accept_interrupts(self) {
        while Signals::all().take(Duration::ZERO).is_some() {}
        self.mask.mask(SIG_SETMASK);
        Signals::of([SIGPIPE, libc::SIGXFSZ]).mask(SIG_BLOCK);
    }
}

pub struct Relay {
    program: Pid,
    witness: Option<Witness>,
    /// The signal with which the job was asked to stop. The launcher does once the program has.
    stop: Option<c_int>,
}

impl Relay {
    pub fn new(program: Pid) -> Self {
        Self { program, witness: Witness::spawn().ok(), stop: None }
    }

    /// Sleeps until a signal comes or the time is up. Deals with the signal, and says whether there was one.
    pub fn wait(&mut self, time: Duration) -> bool {
        let Some(info) = Signals::all().take(time) else { return false };
        let (signal, by_process) = (info.si_signo, info.si_code <= 0);
        // SAFETY: a signal that a process has sent carries its ID.
        let sender = by_process.then(|| Pid::from_raw(unsafe { info.si_pid() })).flatten();
        // These are about the launcher: its child, its limits, its failed writes.
        if !by_process && [SIGCHLD, libc::SIGXCPU].contains(&signal) || sender == Some(getpid()) {
            return true;
        }
        match signal {
            libc::SIGTSTP | libc::SIGTTIN | libc::SIGTTOU => self.stop = Some(signal),
            libc::SIGCONT => self.stop = None,
            _ => {}
        }
        let to_group = self.witness.as_mut().and_then(|witness| witness.got(signal).ok()).unwrap_or(!by_process);
        let has_it = to_group && getpgid(Some(self.program)) == Ok(getpgrp());
        if !has_it && sender != Some(self.program) {
            let pid = self.program.as_raw_pid();
            // SAFETY: a queued signal's description may be sent on as it is.
            unsafe {
                match info.si_code {
                    libc::SI_QUEUE => _ = libc::syscall(libc::SYS_rt_sigqueueinfo, pid, signal, ptr::from_ref(&info)),
                    _ => _ = libc::kill(pid, signal),
                }
            }
        }
        true
    }

    /// Stops the launcher too, if the shell is waiting for that.
    pub fn program_has_stopped(&mut self) {
        if let Some(signal) = self.stop.take() {
            // SAFETY: it only sends a signal.
            unsafe { libc::raise(signal) };
            Signals::of([signal]).mask(SIG_UNBLOCK).mask(SIG_SETMASK);
        }
    }
}
