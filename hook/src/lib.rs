//! How to intercept calls in a running process. This crate knows no events. Only [`with_modules`] enters
//! the loader, and nothing calls a function of libc that could be hooked. Its Rust API is internal to inject.
//!
//! Finding things: [`Module`] and its [`symbols`] and [`frames`].
//!
//! Changing them, all through a [`Patcher`]:
//!
//! - `inline`: a function's first instructions, which lead every caller to a [`Listener`].
//! - `import`: a module's GOT slot, which leads that module's calls to one.
//! - `site`: a system-call instruction, which leads to a [`SyscallHook`].
//!
//! A listener that runs ahead of a function sees it return through a [`Thunk`]. One that wants few calls has a [`gate`].
//!
//! `arch` plans each change as a pure function from bytes to bytes; `code` writes it.

mod arch;
mod call;
mod code;
mod dynamic;
mod fast_path;
pub mod frames;
pub mod gate;
mod import;
mod inline;
mod listener;
mod memory;
mod module;
mod site;
pub mod symbols;
mod thunk;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

pub use arch::{Call, SystemCall, jump_buffer_stack_pointer, system_call};
pub use call::Registers;
pub use fast_path::{FastPath, FastPathResult};
pub use import::Import;
pub use inline::{JumpTargets, obstacle_in};
pub use listener::{Handler, Hook, Listener, Preserve, on_unwind};
pub use memory::{c_string_length, is_readable, read_memory};
pub use module::{Module, modules, page_size, unlisted_module_at, with_modules};
pub use site::{Site, SyscallHook, SyscallSet};
pub use thunk::Thunk;

/// Has the compiler move the branch that calls it out of the way.
#[cold]
#[inline(always)]
pub fn cold_path() {}

/// Whether another thread could be running the code that is being patched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Threads {
    /// None can: the process has one thread, or the module's constructors have not run yet.
    Absent,
    /// One could. Only a patch that replaces a single instruction is safe.
    Running,
}

/// Why something was left as it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum Refusal {
    #[error("it is too short to hold a jump")]
    TooShort,
    #[error("something jumps into the bytes that a patch would replace")]
    JumpedInto,
    #[error("one of the instructions that a patch would replace cannot be moved")]
    Unmovable,
    #[error("other threads may be running the instructions that a patch would replace")]
    Live,
    #[error("it is not entered by a call")]
    NotCalled,
    #[error("it looks at its caller")]
    LooksAtCaller,
    #[error("the pool of exit thunks is used up")]
    NoThunk,
    #[error("there is no free address space near it")]
    OutOfReach,
    #[error("the system does not let it be changed: {}", .0.kind())]
    System(rustix::io::Errno),
}

/// Makes patches, and remembers them. A process has one.
#[derive(Default)]
pub struct Patcher {
    relays: code::Relays,
    /// The last listener of each patched function.
    functions: BTreeMap<usize, &'static Listener>,
    /// Those that have a gate.
    gated: BTreeSet<usize>,
    /// The relay for each target and hook of a bound import, so that the function keeps one address.
    imports: BTreeMap<(usize, usize, usize), usize>,
    /// How many thunks there are.
    thunks: usize,
}

impl Patcher {
    /// A patcher that has changed nothing yet.
    pub const fn new() -> Self {
        Self {
            relays: code::Relays::new(),
            functions: BTreeMap::new(),
            gated: BTreeSet::new(),
            imports: BTreeMap::new(),
            thunks: 0,
        }
    }

    /// Forgets the patches in a module that is being unloaded: another may take its place.
    pub fn forget(&mut self, module: &Range<usize>) {
        self.functions.retain(|address, _| !module.contains(address));
        self.gated.retain(|address| !module.contains(address));
    }
}
