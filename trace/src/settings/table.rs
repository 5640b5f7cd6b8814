//! Every setting, as one row.

use super::values::{bits, choice, duration_ns, number, path, set, signal, split_paths, yes_or_no};
use super::{Events, Glob, MmapHookMode, Settings};
use crate::record::MAX_STACK_DEPTH;

/// One row of the table.
pub struct Setting {
    /// Its name, in capitals.
    pub name: &'static str,
    /// Its value if none is given.
    pub default: &'static str,
    /// The values that it takes, in words.
    pub allowed: &'static str,
    /// What it does.
    pub help: &'static str,
    pub(super) apply: fn(&mut Settings, &[u8]) -> Option<()>,
}

/// Every setting.
pub const TABLE: [Setting; 18] = [
    Setting {
        name: "OUTPUT",
        default: "",
        allowed: "a path",
        help: "The trace's folder, if not `inject.PROGRAM.PID`.",
        apply: |to, value| set(&mut to.output, path(value)),
    },
    Setting {
        name: "OVERWRITE",
        default: "no",
        allowed: "yes or no",
        help: "Replace another run's trace in that folder.",
        apply: |to, value| set(&mut to.overwrite, yes_or_no(value)),
    },
    Setting {
        name: "EVENTS",
        default: "all",
        allowed: "all, none, or a list of heap, map, module and gpu",
        help: "What to record.",
        apply: |to, value| set(&mut to.events, Events::parse(value)),
    },
    Setting {
        name: "STACK_DEPTH",
        default: "64",
        allowed: "a number from 0 to 1024",
        help: "Frames kept for each allocation and mapping.",
        apply: |to, value| set(&mut to.stack_depth, number(value).filter(|&depth| depth <= MAX_STACK_DEPTH)),
    },
    Setting {
        name: "FUNCTION",
        default: "",
        allowed: "globs such as main, MPI_* or libm!*, with commas between them",
        help: "Functions whose entries and exits to record.",
        apply: |to, value| set(&mut to.functions, Glob::parse_list(value)),
    },
    Setting {
        name: "NOT_FUNCTION",
        default: "",
        allowed: "globs, as for FUNCTION",
        help: "Functions to leave out.",
        apply: |to, value| set(&mut to.not_functions, Glob::parse_list(value)),
    },
    Setting {
        name: "CALL_DEPTH",
        default: "0",
        allowed: "a number, or 0 for no limit",
        help: "Leave out calls that are within this many recorded ones.",
        apply: |to, value| set(&mut to.call_depth, number(value)),
    },
    Setting {
        name: "MIN_DURATION",
        default: "0",
        allowed: "a time with its unit, such as 500ns, 10us, 1.5ms or 2s",
        help: "Leave out calls that are shorter, unless something within them is recorded.",
        apply: |to, value| set(&mut to.min_duration_ns, duration_ns(value)),
    },
    Setting {
        name: "RECORD_CALLS",
        default: "yes",
        allowed: "yes or no",
        help: "Whether calls are recorded from the start, or only once that is turned on.",
        apply: |to, value| set(&mut to.record_calls, yes_or_no(value)),
    },
    Setting {
        name: "TOGGLE_SIGNAL",
        default: "",
        allowed: "a signal that can be caught, such as USR1, SIGUSR1 or 10",
        help: "Turns the recording of calls off and on.",
        apply: |to, value| set(&mut to.toggle_signal, signal(value)),
    },
    Setting {
        name: "VT_HOOKS",
        default: "",
        allowed: "a path",
        help: "A library of VampirTrace API hooks.",
        apply: |to, value| set(&mut to.vt_hooks, path(value.trim_ascii())),
    },
    Setting {
        name: "VT_HOOKS_PREFIX",
        default: "vt_api_hooks",
        allowed: "the start of a C name",
        help: "What the names of those hooks start with.",
        apply: |to, value| set(&mut to.vt_hooks_prefix, str::from_utf8(value).ok().map(|text| text.trim().into())),
    },
    Setting {
        name: "MMAP_HOOK_MODE",
        default: "patch",
        allowed: "patch (or bistro), reloc or none",
        help: "How mapping calls are caught.",
        apply: |to, value| {
            use MmapHookMode as Mode;
            let modes = [("patch", Mode::Patch), ("bistro", Mode::Patch), ("reloc", Mode::Reloc), ("none", Mode::None)];
            set(&mut to.mmap_hook_mode, choice(value, &modes))
        },
    },
    Setting {
        name: "CUDA_HOOK_MODE",
        default: "patch",
        allowed: "a list of patch (or bistro) and reloc, or none",
        help: "How CUDA calls are caught.",
        apply: |to, value| {
            let modes =
                choice(value, &[("none", 0)]).or_else(|| bits(value, &[("patch", 1), ("bistro", 1), ("reloc", 2)]))?;
            (to.cuda_patch, to.cuda_reloc) = (modes & 1 != 0, modes & 2 != 0);
            Some(())
        },
    },
    Setting {
        name: "SCAN_SYSCALLS",
        default: "libc",
        allowed: "libc or all",
        help: "Patch the memory system calls in libc and the loader, or in every module.",
        apply: |to, value| set(&mut to.scan_all_syscalls, choice(value, &[("libc", false), ("all", true)])),
    },
    Setting {
        name: "CLOCK",
        default: "auto",
        allowed: "auto or system",
        help: "Stamp events with the CPU's counter where the kernel trusts it, or always with the system clock.",
        apply: |to, value| set(&mut to.system_clock, choice(value, &[("auto", false), ("system", true)])),
    },
    Setting {
        name: "SUBSCRIBER",
        default: "",
        allowed: "paths with colons between them, where \\: is a colon in a path",
        help: "Libraries to load into the program as subscribers.",
        apply: |to, value| set(&mut to.subscribers, Some(split_paths(value))),
    },
    Setting {
        name: "CALLBACK_TIMEOUT",
        default: "0",
        allowed: "a number of seconds, or 0 for never",
        help: "Print the stack of a subscriber's callback that runs this long.",
        apply: |to, value| set(&mut to.callback_timeout_s, number(value)),
    },
];
