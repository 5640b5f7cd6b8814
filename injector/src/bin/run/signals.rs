//! Makes sure that the program gets each signal that is meant for it, exactly once.
//!
//! The launcher blocks every signal, and waits for them when it would otherwise sleep.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr;
use std::time::Duration;

use libc::{SIG_BLOCK, SIG_SETMASK, SIG_UNBLOCK, SIGCHLD, SIGINT, SIGPIPE, siginfo_t, sigset_t};
use rustix::process::{Pid, getpgid, getpgrp, getpid};

use crate::witness::Witness;

#[derive(Clone, Copy)]
pub struct SignalSet {
    raw: sigset_t,
}

impl SignalSet {
    pub fn of(signals: impl IntoIterator<Item = c_int>) -> Self {
        // SAFETY: all zeros is the empty set, and `sigaddset` refuses a number that is no signal.
        unsafe {
            let mut raw = std::mem::zeroed();
            signals.into_iter().for_each(|signal| _ = libc::sigaddset(&mut raw, signal));
            Self { raw }
        }
    }

    pub fn all() -> Self {
        Self::of(1..=libc::SIGRTMAX())
    }

    /// Changes the signal mask as `sigprocmask` does, and returns the old one.
    pub fn mask(self, how: c_int) -> Self {
        let mut old = Self::of([]);
        // SAFETY: both pointers are to initialized sets.
        unsafe { libc::sigprocmask(how, &self.raw, &mut old.raw) };
        old
    }

    /// Whether one of these signals, which must be blocked, has come. It is left to be taken.
    pub fn is_pending(self) -> bool {
        let mut pending = Self::of([]);
        // SAFETY: both sets are initialized.
        unsafe {
            libc::sigpending(&mut pending.raw);
            let is_in = |set: &Self, signal| libc::sigismember(&set.raw, signal) == 1;
            (1..=libc::SIGRTMAX()).any(|signal| is_in(&self, signal) && is_in(&pending, signal))
        }
    }

    /// Takes one of these signals, which must be blocked, if it comes within `timeout`.
    pub fn take(self, timeout: Duration) -> Option<siginfo_t> {
        let limit = libc::timespec { tv_sec: timeout.as_secs() as _, tv_nsec: timeout.subsec_nanos().into() };
        let mut info = MaybeUninit::uninit();
        // SAFETY: `sigtimedwait` has filled `info` if it returns a signal.
        unsafe { (libc::sigtimedwait(&self.raw, info.as_mut_ptr(), &limit) > 0).then(|| info.assume_init()) }
    }
}

/// The signal state that the launcher was started with. The launcher changes it, and the program starts with it.
#[derive(Clone, Copy)]
pub struct InheritedSignals {
    mask: SignalSet,
    actions: [(c_int, libc::sighandler_t); 2],
}

impl InheritedSignals {
    /// Saves the state, and blocks every signal.
    pub fn save_and_block() -> Self {
        let mask = SignalSet::all().mask(SIG_BLOCK);
        // An ignored SIGCHLD would lose the exit status, and `Command` resets SIGPIPE.
        // SAFETY: the default action runs no code of ours.
        let actions = [SIGCHLD, SIGPIPE].map(|signal| (signal, unsafe { libc::signal(signal, libc::SIG_DFL) }));
        Self { mask, actions }
    }

    pub fn restore(self) {
        // SAFETY: each action is one that the process had before.
        self.actions.into_iter().for_each(|(signal, action)| _ = unsafe { libc::signal(signal, action) });
        self.mask.mask(SIG_SETMASK);
    }

    /// Lets the user end the launcher again. Pending signals were meant for the program, and are dropped.
    pub fn accept_interrupts(self) {
        while SignalSet::all().take(Duration::ZERO).is_some() {}
        self.mask.mask(SIG_SETMASK);
        SignalSet::of([SIGPIPE, libc::SIGXFSZ]).mask(SIG_BLOCK);
    }
}

/// Whether the launcher was started with this signal ignored, as `nohup` does with SIGHUP.
pub fn is_ignored(signal: c_int) -> bool {
    // SAFETY: zeros are a valid action, and the call only writes the present one there.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Ends the launcher by SIGINT. A shell leaves its loop or script after Ctrl-C only if the command has died of it.
///
/// This returns in the first process of a PID namespace, which no signal of its own can kill.
pub fn die_of_sigint() {
    // SAFETY: the default action runs no code of ours, and `raise` only sends a signal.
    unsafe {
        libc::signal(SIGINT, libc::SIG_DFL);
        libc::raise(SIGINT);
    }
    SignalSet::of([SIGINT]).mask(SIG_UNBLOCK);
}

/// False for a signal from the kernel, which also sends those of the terminal's keys.
fn is_from_process(info: &siginfo_t) -> bool {
    info.si_code <= 0
}

/// Passes the launcher's signals on to the program.
pub struct Forwarder {
    program: Pid,
    witness: Option<Witness>,
    /// The signal that has asked the job to stop. The launcher stops once the program has.
    stop_signal: Option<c_int>,
    last_sigint_was_ctrl_c: bool,
}

impl Forwarder {
    pub fn new(program: Pid) -> Self {
        Self { program, witness: Witness::spawn().ok(), stop_signal: None, last_sigint_was_ctrl_c: false }
    }

    /// Sleeps until a signal comes or the time is up. Deals with the signal, and says whether there was one.
    pub fn handle_next(&mut self, timeout: Duration) -> bool {
        SignalSet::all().take(timeout).inspect(|info| self.handle(info)).is_some()
    }

    fn handle(&mut self, info: &siginfo_t) {
        let signal = info.si_signo;
        let by_process = is_from_process(info);
        // SAFETY: a signal that a process has sent carries that process's ID.
        let sender = by_process.then(|| Pid::from_raw(unsafe { info.si_pid() })).flatten();
        // These are about the launcher itself: its child, its limits, its failed writes.
        if !by_process && [SIGCHLD, libc::SIGXCPU].contains(&signal) || sender == Some(getpid()) {
            return;
        }
        match signal {
            libc::SIGTSTP | libc::SIGTTIN | libc::SIGTTOU => self.stop_signal = Some(signal),
            libc::SIGCONT => self.stop_signal = None,
            // A program may answer Ctrl-C by raising SIGINT again for its whole group.
            SIGINT if sender != Some(self.program) => self.last_sigint_was_ctrl_c = !by_process,
            _ => {}
        }
        let went_to_group = self.witness.as_mut().and_then(|witness| witness.got(signal).ok()).unwrap_or(!by_process);
        let program_has_it = went_to_group && getpgid(Some(self.program)) == Ok(getpgrp());
        if !program_has_it && sender != Some(self.program) {
            let pid = self.program.as_raw_pid();
            // SAFETY: both calls only send a signal, and `info` is a whole `siginfo_t`.
            unsafe {
                match info.si_code {
                    libc::SI_QUEUE => _ = libc::syscall(libc::SYS_rt_sigqueueinfo, pid, signal, ptr::from_ref(info)),
                    _ => _ = libc::kill(pid, signal),
                }
            }
        }
    }

    /// Stops the launcher now that the program has stopped, if the shell is waiting for that.
    pub fn stop_with_program(&mut self) {
        if let Some(signal) = self.stop_signal.take() {
            // SAFETY: `raise` only sends a signal.
            unsafe { libc::raise(signal) };
            SignalSet::of([signal]).mask(SIG_UNBLOCK).mask(SIG_SETMASK);
        }
    }

    /// Whether the launcher's latest SIGINT came from the terminal. The program's death may have been noticed first,
    /// with that signal still pending.
    pub fn last_sigint_was_ctrl_c(self) -> bool {
        let pending = SignalSet::of([SIGINT]).take(Duration::ZERO);
        self.last_sigint_was_ctrl_c || pending.is_some_and(|info| !is_from_process(&info))
    }
}
