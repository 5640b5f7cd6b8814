//! Every setting, as one row.

use trace::record::MAX_STACK_DEPTH;

use super::kinds::{Backtracer, Level, MmapHookMode, Pinning, Rate, parse_events};
use super::values::*;
use super::{Glob, Values};

/// How `inject-run` takes a setting besides `--set`. The flag has the setting's name.
#[derive(Clone, Copy)]
pub enum Flag {
    /// It has none.
    None,
    /// With no value, for yes.
    Switch,
    /// With a value: its letter, and what the help calls the value.
    Value(Option<char>, &'static str),
    /// Once for each glob.
    Globs(Option<char>),
    /// Once for each path: what the help calls that.
    Paths(&'static str),
}

/// One row of the table.
pub struct Setting {
    /// Its name, in capitals.
    pub name: &'static str,
    /// Its type, in a word.
    pub kind: &'static str,
    /// Its value if none is given.
    pub default: &'static str,
    /// The values that it takes, in words.
    pub allowed: &'static str,
    /// What it does.
    pub help: &'static str,
    /// Its flag.
    pub flag: Flag,
    pub(super) apply: fn(&mut Values, &[u8]) -> Option<()>,
}

const fn blank(kind: &'static str, default: &'static str, allowed: &'static str) -> Setting {
    Setting { name: "", kind, default, allowed, help: "", flag: Flag::None, apply: |_, _| None }
}

const SWITCH: Setting = blank("boolean", "no", "yes or no");
const SIGNAL: Setting = blank("signal", "", "a signal that can be caught, such as USR1, SIGUSR1 or 10");
const PATH: Setting = blank("path", "", "a path");
const NUMBER: Setting = blank("number", "0", "");
const SIZE: Setting = blank("size", "", "");
const CHOICE: Setting = blank("choice", "", "");
const LIST: Setting = blank("list", "", "");

/// Every setting.
pub const TABLE: &[Setting] = &[
    // What is recorded
    Setting {
        name: "OUTPUT",
        help: "The trace's folder, if not `inject.PROGRAM.PID`.",
        flag: Flag::Value(Some('o'), "DIR"),
        apply: |to, value| set(&mut to.output, path(value)),
        ..PATH
    },
    Setting {
        name: "OVERWRITE",
        help: "Replace another run's trace in that folder.",
        flag: Flag::Switch,
        apply: |to, value| set(&mut to.overwrite, yes_or_no(value)),
        ..SWITCH
    },
    Setting {
        name: "EVENTS",
        default: "all",
        allowed: "a list of heap, map, module and gpu; or all (or yes), none or no",
        help: "What to record. With `none` there can still be function events, and with `no` nothing is installed.",
        flag: Flag::Value(None, "LIST"),
        apply: |to, value| {
            set(&mut to.events, parse_events(value))?;
            set(&mut to.is_off, Some(yes_or_no(value) == Some(false)))
        },
        ..LIST
    },
    Setting {
        name: "STACK_DEPTH",
        default: "64",
        allowed: "a number from 0 to 1024",
        help: "Frames kept for each allocation and mapping.",
        flag: Flag::Value(None, "N"),
        apply: |to, value| set(&mut to.stack_depth, number(value).filter(|&depth| depth <= MAX_STACK_DEPTH)),
        ..NUMBER
    },
    Setting {
        name: "SAVE_SYMBOLS",
        default: "yes",
        help: "Keep names in the trace, for programs and libraries that may be gone or rebuilt when it is read.",
        apply: |to, value| set(&mut to.save_symbols, yes_or_no(value)),
        ..SWITCH
    },
    Setting {
        name: "DEBUG_DIR",
        allowed: "paths with colons between them, where \\: is a colon in a path",
        help: "More folders of debug files, laid out like `/usr/lib/debug`.",
        flag: Flag::Paths("DIR"),
        apply: |to, value| set(&mut to.debug_folders, Some(split_paths(value))),
        ..LIST
    },
    Setting {
        name: "SAMPLE",
        default: "0",
        allowed: "a size up to 1T, such as 512K, 1.5 GB, 4MiB or 0x1000",
        help: "Record about one heap allocation in every so many bytes. With 0, every allocation is recorded.",
        flag: Flag::Value(None, "BYTES"),
        apply: |to, value| set(&mut to.sample_bytes, size(value).filter(|&bytes| bytes <= 1 << 40)),
        ..SIZE
    },
    Setting {
        name: "SAMPLE_SEED",
        allowed: "a number, or 0 for a new choice in each run",
        help: "Makes the choice of samples repeatable.",
        apply: |to, value| set(&mut to.sample_seed, number(value)),
        ..NUMBER
    },
    Setting {
        name: "DURATION",
        kind: "time",
        allowed: "a time with its unit, such as 500ms, 30s, 10min or 2h; or 0 for no limit",
        help: "Stop recording after this long. The program goes on. It needs the launcher.",
        flag: Flag::Value(None, "TIME"),
        apply: |to, value| set(&mut to.duration_ns, duration_ns(value)),
        ..NUMBER
    },
    Setting {
        name: "AGGREGATE",
        help: "Keep totals for each call stack, and not each event. It needs the launcher.",
        flag: Flag::Switch,
        apply: |to, value| set(&mut to.aggregate, yes_or_no(value)),
        ..SWITCH
    },
    Setting {
        name: "LEAKS",
        help: "When each process exits or is let go, find the blocks that are lost, and what holds the rest. It needs the launcher.",
        flag: Flag::Switch,
        apply: |to, value| set(&mut to.leaks, yes_or_no(value)),
        ..SWITCH
    },
    Setting {
        name: "MAX_TRACE",
        default: "0",
        allowed: "a size of 4M or more, such as 500M or 2G; or 0 for no limit",
        help: "The most that the trace may take on disk. Near it, the launcher goes over to totals for each call stack.",
        flag: Flag::Value(None, "SIZE"),
        apply: |to, value| set(&mut to.max_trace_bytes, size(value).filter(|&bytes| bytes == 0 || bytes >= 4 << 20)),
        ..SIZE
    },
    Setting {
        name: "RESIDENCY",
        default: "yes",
        help: "Ask the kernel which pages are resident, from time to time and at exit.",
        apply: |to, value| set(&mut to.residency, yes_or_no(value)),
        ..SWITCH
    },
    Setting {
        name: "RING_BUDGET",
        default: "1%",
        allowed: "a size such as 64M, or a share of physical memory such as 1%, 0.01 or 1/100",
        help: "The most memory for a process's rings. Once it is used up, further threads get only 64 KiB each, and are slower.",
        apply: |to, value| set(&mut to.ring_budget_bytes, size_or_share(value)),
        ..SIZE
    },
    Setting {
        name: "SUMMARY_BUDGET",
        default: "64M",
        allowed: "a size such as 64M, or a share of physical memory such as 1%; 0 for none",
        help: "inject-run adds events up for its summary while the program runs, until it has this much memory itself. The rest waits until the program has ended.",
        apply: |to, value| set(&mut to.summary_budget_bytes, size_or_share(value)),
        ..SIZE
    },
    Setting {
        name: "RING_DIR",
        help: "A folder on local storage for the rings, if the trace is on a shared file system.",
        apply: |to, value| set(&mut to.ring_folder, path(value)),
        ..PATH
    },
    // Python
    Setting {
        name: "PYTHON_FRAMES",
        default: "yes",
        help: "Put Python's frames in call stacks.",
        apply: |to, value| set(&mut to.python_frames, yes_or_no(value)),
        ..SWITCH
    },
    Setting {
        name: "PYTHON_OBJECTS",
        help: "Also record each block of Python's own allocator.",
        flag: Flag::Switch,
        apply: |to, value| set(&mut to.python_objects, yes_or_no(value)),
        ..SWITCH
    },
    Setting {
        name: "TENSORS",
        help: "Also record the memory that PyTorch hands to tensors.",
        flag: Flag::Switch,
        apply: |to, value| set(&mut to.tensors, yes_or_no(value)),
        ..SWITCH
    },
    // Functions
    Setting {
        name: "FUNCTION",
        allowed: "globs such as main, MPI_* or libm!*, with commas between them",
        help: "Record entry and exit of the program's functions and library calls, or with `MODULE!GLOB` of a library's.",
        flag: Flag::Globs(Some('F')),
        apply: |to, value| set(&mut to.functions, Glob::parse_list(value)),
        ..LIST
    },
    Setting {
        name: "ARGS",
        allowed: "globs, as for FUNCTION",
        help: "Record these functions as FUNCTION does, with their arguments and results.",
        flag: Flag::Globs(None),
        apply: |to, value| set(&mut to.functions_with_values, Glob::parse_list(value)),
        ..LIST
    },
    Setting {
        name: "STRING_LENGTH",
        default: "100",
        allowed: "a number up to 1000",
        help: "ARGS keeps this many bytes of a string. With 0 it reads no string, and keeps the address.",
        apply: |to, value| set(&mut to.string_length, number(value).filter(|&bytes| bytes <= 1000)),
        ..NUMBER
    },
    Setting {
        name: "NOT_FUNCTION",
        allowed: "globs, as for FUNCTION",
        help: "Functions to leave out.",
        flag: Flag::Globs(Some('N')),
        apply: |to, value| set(&mut to.not_functions, Glob::parse_list(value)),
        ..LIST
    },
    Setting {
        name: "CALL_DEPTH",
        allowed: "a number, or 0 for no limit",
        help: "Leave out calls that are nested deeper than this many recorded calls.",
        flag: Flag::Value(None, "N"),
        apply: |to, value| set(&mut to.call_depth, number(value)),
        ..NUMBER
    },
    Setting {
        name: "MIN_DURATION",
        kind: "time",
        allowed: "a time with its unit, such as 500ns, 10us, 1.5ms or 2s",
        help: "Leave out calls that are shorter, unless something within them is recorded.",
        flag: Flag::Value(None, "TIME"),
        apply: |to, value| set(&mut to.min_duration_ns, duration_ns(value)),
        ..NUMBER
    },
    Setting {
        name: "OFF_CPU",
        default: "yes",
        help: "Record how long each call's thread was off the CPU.",
        apply: |to, value| set(&mut to.off_cpu, yes_or_no(value)),
        ..SWITCH
    },
    Setting {
        name: "RECORD_CALLS",
        default: "yes",
        help: "Whether calls are recorded from the start, or only once the program or TOGGLE_SIGNAL turns that on.",
        apply: |to, value| set(&mut to.record_calls, yes_or_no(value)),
        ..SWITCH
    },
    Setting {
        name: "TOGGLE_SIGNAL",
        help: "Turns the recording of calls off and on.",
        apply: |to, value| set(&mut to.toggle_signal, signal(value)),
        ..SIGNAL
    },
    Setting {
        name: "VT_HOOKS",
        help: "A library of VampirTrace API hooks.",
        apply: |to, value| set(&mut to.vt_hooks, path(value.trim_ascii())),
        ..PATH
    },
    Setting {
        name: "VT_HOOKS_PREFIX",
        kind: "text",
        default: "vt_api_hooks",
        allowed: "the start of a C name",
        help: "What the names of the VampirTrace hooks start with.",
        apply: |to, value| set(&mut to.vt_hooks_prefix, str::from_utf8(value).ok().map(|text| text.trim().into())),
        ..PATH
    },
    // How calls are caught
    Setting {
        name: "MMAP_HOOK_MODE",
        default: "patch",
        allowed: "patch (or bistro), reloc or none",
        help: "Catch mapping calls at the system-call instruction, or at each module's imports, which sees less.",
        apply: |to, value| {
            use MmapHookMode as Mode;
            let modes = [("patch", Mode::Patch), ("bistro", Mode::Patch), ("reloc", Mode::Reloc), ("none", Mode::None)];
            set(&mut to.mmap_hook_mode, choice(value, &modes))
        },
        ..CHOICE
    },
    Setting {
        name: "SCAN_SYSCALLS",
        default: "libc",
        allowed: "libc or all",
        help: "Patch the memory system calls in libc and the loader, or in every module.",
        apply: |to, value| set(&mut to.scan_all_syscalls, choice(value, &[("libc", false), ("all", true)])),
        ..CHOICE
    },
    Setting {
        name: "MALLOC_HOOKS",
        default: "yes",
        help: "Catch heap calls at the symbols that allocators export, however the caller found them.",
        apply: |to, value| set(&mut to.malloc_hooks, yes_or_no(value)),
        ..SWITCH
    },
    Setting {
        name: "MALLOC_RELOC",
        default: "yes",
        help: "Catch heap calls at each module's imports, where they are not caught at the symbol.",
        apply: |to, value| set(&mut to.malloc_reloc, yes_or_no(value)),
        ..SWITCH
    },
    Setting {
        name: "CUDA_HOOK_MODE",
        default: "patch",
        allowed: "a list of patch (or bistro) and reloc, or none",
        help: "Catch CUDA calls at the driver's exports, or at each module's imports.",
        apply: |to, value| {
            let modes =
                choice(value, &[("none", 0)]).or_else(|| bits(value, &[("patch", 1), ("bistro", 1), ("reloc", 2)]))?;
            to.cuda_patch = modes & 1 != 0;
            to.cuda_reloc = modes & 2 != 0;
            Some(())
        },
        ..LIST
    },
    Setting {
        name: "CUDA_RELOC",
        help: "Deprecated: adds `reloc` to CUDA_HOOK_MODE.",
        apply: |to, value| yes_or_no(value).map(|reloc| to.cuda_reloc |= reloc),
        ..SWITCH
    },
    Setting {
        name: "DLOPEN_PROCESS_RPATH",
        default: "yes",
        help: "Accepted for compatibility with UCX. `dlopen` always keeps its caller's search path.",
        apply: |to, value| set(&mut to.dlopen_process_rpath, yes_or_no(value)),
        ..SWITCH
    },
    // What changes in the program
    Setting {
        name: "ALLOC_ALIGN",
        default: "16",
        allowed: "a power of two up to 1G",
        help: "The least alignment of heap blocks, also after `realloc`.",
        apply: |to, value| {
            set(
                &mut to.alloc_align,
                size(value).filter(|bytes| bytes.is_power_of_two() && *bytes <= 1 << 30).map(|bytes| bytes as usize),
            )
        },
        ..SIZE
    },
    Setting {
        name: "DYNAMIC_MMAP_THRESH",
        default: "yes",
        help: "Let glibc raise the size from which it maps blocks one by one. `no` pins it.",
        apply: |to, value| set(&mut to.dynamic_mmap_threshold, yes_or_no(value)),
        ..SWITCH
    },
    Setting {
        name: "SUBSCRIBER",
        allowed: "paths with colons between them, where \\: is a colon in a path",
        help: "Libraries to load into the program as subscribers.",
        flag: Flag::Paths("LIB"),
        apply: |to, value| set(&mut to.subscribers, Some(split_paths(value))),
        ..LIST
    },
    Setting {
        name: "MODULE_UNLOAD_PREVENT_MODE",
        default: "lazy",
        allowed: "lazy, now or none",
        help: "Keep the libraries of subscribers and hooks loaded, by opening them again in this mode; or let them be unloaded.",
        apply: |to, value| {
            set(
                &mut to.pinning,
                choice(value, &[("lazy", Pinning::Lazy), ("now", Pinning::Now), ("none", Pinning::None)]),
            )
        },
        ..CHOICE
    },
    // Clocks
    Setting {
        name: "CLOCK",
        default: "auto",
        allowed: "auto or system",
        help: "Stamp events with the CPU's counter where the kernel trusts it, or always with the system clock.",
        apply: |to, value| set(&mut to.system_clock, choice(value, &[("auto", false), ("system", true)])),
        ..CHOICE
    },
    Setting {
        name: "TSC_RATE",
        default: "wallclock",
        allowed: "wallclock, cpuinfo, or a rate in Hz such as 2400000000 or 2.4GHz",
        help: "Where the counter's rate comes from. `wallclock` measures it over the run.",
        apply: |to, value| {
            set(
                &mut to.counter_rate,
                choice(value, &[("wallclock", Rate::Measured), ("cpuinfo", Rate::CpuInfo)])
                    .or_else(|| hertz(value).map(Rate::Hertz)),
            )
        },
        ..CHOICE
    },
    Setting {
        name: "TSC_RATE_TOLERANCE",
        kind: "share",
        default: "0.05%",
        allowed: "a share such as 0.05% or 0.0005",
        help: "If TSC_RATE is further than this from the measured rate, warn and use the measured rate.",
        apply: |to, value| set(&mut to.counter_tolerance, share(value)),
        ..NUMBER
    },
    // Diagnostics
    Setting {
        name: "LOG_LEVEL",
        default: "warn",
        allowed: "error, warn, info or debug",
        help: "What to say on stderr. `info` adds each process and what cannot be hooked, and `debug` each module.",
        apply: |to, value| set(&mut to.log_level, Level::parse(value)),
        ..CHOICE
    },
    Setting {
        name: "VERBOSEENV",
        help: "Print each setting and where its value came from; in a job, from rank 0 alone.",
        apply: |to, value| set(&mut to.verbose_env, yes_or_no(value)),
        ..SWITCH
    },
    Setting {
        name: "BACKTRACE",
        help: "On a fatal signal, print the thread's stack and its last events.",
        apply: |to, value| set(&mut to.backtrace, yes_or_no(value)),
        ..SWITCH
    },
    Setting {
        name: "BACKTRACE_TYPE",
        default: "builtin",
        allowed: "a list of builtin and gdb",
        help: "The ways to get a backtrace, to try in order. gdb shows all threads.",
        apply: |to, value| {
            set(
                &mut to.backtrace_types,
                list(value, |item| {
                    choice(
                        item,
                        &[
                            ("builtin", Backtracer::BuiltIn),
                            ("built-in", Backtracer::BuiltIn),
                            ("gdb", Backtracer::Gdb),
                        ],
                    )
                })
                .filter(|types| !types.is_empty()),
            )
        },
        ..LIST
    },
    Setting {
        name: "BACKTRACE_SIGNAL",
        help: "Prints every thread's stack and the memory held. The program then goes on.",
        apply: |to, value| set(&mut to.backtrace_signal, signal(value)),
        ..SIGNAL
    },
    Setting {
        name: "FREEZE_ON_ERROR",
        help: "On a fatal signal, say how to attach a debugger, and wait for SIGCONT.",
        apply: |to, value| set(&mut to.freeze_on_error, yes_or_no(value)),
        ..SWITCH
    },
    Setting {
        name: "FREEZE_SIGNAL",
        help: "On this signal, say how to attach a debugger, and wait for SIGCONT.",
        apply: |to, value| set(&mut to.freeze_signal, signal(value)),
        ..SIGNAL
    },
    Setting {
        name: "NO_CATCH_SIGNAL",
        allowed: "a list of signals such as SEGV, SIGBUS or 6, or * for all",
        help: "Signals to leave alone.",
        apply: |to, value| set(&mut to.uncaught_signals, signal_set(value)),
        ..LIST
    },
    Setting {
        name: "CALLBACK_TIMEOUT",
        allowed: "a number of seconds, or 0 for never",
        help: "Print the stack of a subscriber's callback that runs this long. It takes over SIGRTMAX, and slows every callback.",
        apply: |to, value| set(&mut to.callback_timeout_s, number(value)),
        ..NUMBER
    },
    Setting {
        name: "TMPDIR",
        help: "Where temporary files go, in place of `$TMPDIR` or `/tmp`.",
        apply: |to, value| set(&mut to.temporary_folder, path(value)),
        ..PATH
    },
];
