//! Intercepts calls in a running process. This crate knows nothing of events, and its Rust API is internal to inject.
//!
//! It runs inside hooks and before libc is ready, so it calls no function of libc that could be hooked, and only
//! [`with_modules`] and [`unlisted_module_at`] enter the loader.
//!
//! To find code: [`Module`], with its [`symbols`] and [`frames`]. To change it, a [`Patcher`] rewrites one of these:
//!
//! - `inline`: a function's first instructions, which then lead every caller to a [`Listener`].
//! - `import`: a module's GOT slot, which then leads that module's calls to a [`Listener`].
//! - `site`: the instructions before a system call, which then lead to a [`SyscallHook`].
//!
//! A patch jumps to generated code, of which there are four kinds:
//!
//! - A *stub* enters a listener's handler.
//! - A *trampoline* runs the instructions that the patch has replaced, and jumps back into the function.
//! - A [`Thunk`] stands in for a return address, so that a listener sees the function return.
//! - A [`gate`] lets the calls that a listener does not want skip it.
//!
//! `arch` plans each change and assembles its code, without changing anything. `code` writes it, or adds it to a [`Batch`]
//! for a debugger to write. `undo` takes hooks out again.

mod arch;
mod batch;
mod call;
mod code;
mod dynamic;
mod fast_path;
mod file;
pub mod frames;
pub mod gate;
mod import;
mod inline;
mod jumps;
mod listener;
mod memory;
mod module;
mod protection;
mod site;
pub mod symbols;
mod thunk;
mod undo;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

pub use arch::{Call, SystemCall, jump_buffer_stack_pointer, system_call};
pub use batch::{Batch, Move, Write};
pub use call::Registers;
pub use code::on_stub_memory;
pub use fast_path::{FastPath, FastPathResult};
pub use file::MappedFile;
pub use import::Import;
pub use inline::obstacle_in;
pub use jumps::{Jump, JumpSearch, JumpTargets};
pub use listener::{Handler, Hook, Listener, Preserve, on_unwind};
pub use memory::{c_string_length, is_readable, read_memory};
pub use module::{Module, modules, page_size, unlisted_module_at, with_modules};
pub use protection::with_code_kept_writable;
pub use site::{Site, SyscallHook, SyscallSet};
pub use thunk::Thunk;
pub use undo::Undo;

/// Marks the branch that calls it as unlikely, so that the compiler moves it out of the hot path.
#[cold]
#[inline(always)]
pub fn cold_path() {}

/// Whether another thread could be running the code that is being patched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Threads {
    /// No other thread can: the process has one thread, or the module's constructors have not run yet.
    Absent,
    /// Another thread could. Only a patch that replaces a single instruction is safe.
    Running,
    /// Another thread could, but a debugger will stop them all to write the patch. It waits in [`Patcher::take_batch`].
    Stopped,
}

/// Why a function, an import or a system call was not patched.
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

/// Makes patches, and remembers them. A process must have only one.
#[derive(Default)]
pub struct Patcher {
    stubs: code::StubArenas,
    /// The last listener of each patched function.
    functions: BTreeMap<usize, &'static Listener>,
    /// The patched functions that have a gate.
    gated: BTreeSet<usize>,
    /// The stub for each target and hook of a bound import, so that the function keeps one address.
    imports: BTreeMap<(usize, usize, usize), usize>,
    /// How many thunks have been made.
    thunks: usize,
    /// The patches that a debugger is still to write.
    batch: Batch,
    journal: undo::Journal,
}

impl Patcher {
    /// A patcher that has changed nothing yet.
    pub const fn new() -> Self {
        Self {
            stubs: code::StubArenas::new(),
            functions: BTreeMap::new(),
            gated: BTreeSet::new(),
            imports: BTreeMap::new(),
            thunks: 0,
            batch: Batch::new(),
            journal: undo::Journal::new(),
        }
    }

    /// Forgets the patches in a module that is being unloaded: another module may take its addresses.
    pub fn forget(&mut self, module: &Range<usize>) {
        self.functions.retain(|address, _| !module.contains(address));
        self.gated.retain(|address| !module.contains(address));
        self.journal.forget(module);
    }

    /// The patches that have been made for [`Threads::Stopped`] since the last call, and are not written yet.
    pub fn take_batch(&mut self) -> Batch {
        std::mem::take(&mut self.batch)
    }
}
