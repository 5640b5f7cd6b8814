//! The names of signals.

macro_rules! named {
    ($($signal:ident)*) => { [$((libc::$signal, stringify!($signal))),*] };
}

const NAMES: [(i32, &str); 31] = named![
    SIGHUP SIGINT SIGQUIT SIGILL SIGTRAP SIGABRT SIGBUS SIGFPE SIGKILL SIGUSR1 SIGSEGV SIGUSR2 SIGPIPE SIGALRM SIGTERM
    SIGSTKFLT SIGCHLD SIGCONT SIGSTOP SIGTSTP SIGTTIN SIGTTOU SIGURG SIGXCPU SIGXFSZ SIGVTALRM SIGPROF SIGWINCH SIGIO
    SIGPWR SIGSYS
];

/// A signal's name, such as `SIGSEGV`. Real-time signals have none. It is safe to call in a signal handler.
pub fn signal_name(signal: i32) -> Option<&'static str> {
    NAMES.iter().find(|&&(number, _)| number == signal).map(|&(_, name)| name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_standard_signal_has_a_name_and_no_other_does() {
        assert!((-1..=64).all(|signal| signal_name(signal).is_some() == (1..=31).contains(&signal)));
        assert_eq!([9, 11].map(signal_name), [Some("SIGKILL"), Some("SIGSEGV")]);
    }
}
