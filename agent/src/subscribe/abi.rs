//! The C interface between the copies of the agent in one process, whichever compiler and release made
//! them. `include/agent.h` describes it. Structures grow only at their end.

use std::ffi::{c_char, c_int, c_long, c_void};
use std::sync::atomic::{AtomicU32, AtomicUsize};

use hook::Registers;
use trace::gpu::{Memory, Vendor};

/// The version of this interface. Each release that adds to it counts up by one.
pub const VERSION: u32 = 2;

// The kinds of event, which are also the bits of a set.
pub const ALLOC: u32 = 1 << 0;
pub const FREE: u32 = 1 << 1;
pub const ALLOC_FAILED: u32 = 1 << 2;
pub const MAP: u32 = 1 << 3;
pub const UNMAP: u32 = 1 << 4;
pub const PROTECT: u32 = 1 << 5;
pub const LOAD: u32 = 1 << 6;
pub const UNLOAD: u32 = 1 << 7;
pub const HEAP_CALL: u32 = 1 << 8;
pub const MAPPING_CALL: u32 = 1 << 9;
pub const ENTER: u32 = 1 << 10;
pub const EXIT: u32 = 1 << 11;
pub const GPU_ALLOC: u32 = 1 << 12;
pub const GPU_FREE: u32 = 1 << 13;
pub const GPU_ALLOC_FAILED: u32 = 1 << 14;
pub const GPU_MAP: u32 = 1 << 15;
pub const GPU_UNMAP: u32 = 1 << 16;
/// How many kinds there are.
pub const KINDS: usize = 17;

pub const HEAP_KINDS: u32 = ALLOC | FREE | ALLOC_FAILED | HEAP_CALL;
pub const MAPPING_KINDS: u32 = MAP | UNMAP | PROTECT | MAPPING_CALL;
pub const GPU_KINDS: u32 = GPU_ALLOC | GPU_FREE | GPU_ALLOC_FAILED | GPU_MAP | GPU_UNMAP;

// Flags in a GPU event's detail, above its space.
pub const HAS_STREAM: u32 = 1 << 8;
pub const IS_HANDLE: u32 = 1 << 9;
pub const IS_IMPORTED: u32 = 1 << 10;
pub const IS_AMD: u32 = 1 << 11;

/// A flag in the detail of a [`HEAP_CALL`]: the function has no way to report a failure.
pub const CANNOT_FAIL: u32 = 1 << 0;

// The flags of a subscription.
pub const LOCKED: u32 = 1 << 0;
pub const REPLAY: u32 = 1 << 1;
pub const EXTERNAL: u32 = 1 << 2;
pub const KEEP_STACKS: u32 = 1 << 3;
pub const FLAGS: u32 = LOCKED | REPLAY | EXTERNAL | KEEP_STACKS;

// What `Table::mark` can do.
pub const MARK_ENTER: u32 = 0;
pub const MARK_EXIT: u32 = 1;
pub const MARK_PROCESS_OFF: u32 = 2;
pub const MARK_PROCESS_ON: u32 = 3;
pub const MARK_THREAD_OFF: u32 = 4;
pub const MARK_THREAD_ON: u32 = 5;

/// In [`Table::thread_state`]: the thread holds the shared lock.
pub const HOLDS_LOCK: u32 = 1 << 8;
/// In [`Table::thread_state`]: the thread is making frees that callbacks have deferred.
pub const FREEING_DEFERRED: u32 = 1 << 9;

/// `struct agent_event`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Event {
    pub kind: u32,
    pub detail: u32,
    pub name: *const c_char,
    pub name_length: usize,
    pub address: usize,
    pub size: usize,
    pub arguments: [usize; 6],
    pub result: usize,
    pub error: i32,
    pub settled: u32,
    pub stream: usize,
    pub device: i64,
    /// Only the dispatcher may use this field, which is no part of the interface. New fields go before it.
    pub(crate) origin: Origin,
}

/// The size of `struct agent_event`.
pub const EVENT_BYTES: usize = std::mem::offset_of!(Event, origin);
/// The size of `struct agent_event` in version 1, whose table does not say.
pub const EVENT_BYTES_V1: u32 = 120;

/// Where an event's call stack can be found.
#[derive(Clone, Copy)]
pub(crate) enum Origin {
    /// The event has none.
    Unknown,
    /// By unwinding from the program's call, which is still under way.
    Call(Registers),
    /// In a copy that was made when the event was queued.
    Saved(*const [usize]),
}

impl Event {
    /// `name` must be followed by a null byte, and outlive the event.
    #[inline(always)]
    pub fn new(kind: u32, name: &[u8], address: usize, size: usize) -> Self {
        Self {
            kind,
            detail: 0,
            name: name.as_ptr().cast(),
            name_length: name.len(),
            address,
            size,
            arguments: [0; 6],
            result: 0,
            error: 0,
            settled: 0,
            stream: 0,
            device: 0,
            origin: Origin::Unknown,
        }
    }

    /// This event, with the call stack that `registers` lead to. Their call must last until it has been published.
    #[inline(always)]
    pub(crate) fn called_from(self, registers: Registers) -> Self {
        Self { origin: Origin::Call(registers), ..self }
    }

    pub fn of_gpu(kind: u32, name: &[u8], memory: &Memory) -> Self {
        let flags = u32::from(memory.stream.is_some()) * HAS_STREAM
            + u32::from(memory.is_handle) * IS_HANDLE
            + u32::from(memory.is_imported) * IS_IMPORTED
            + u32::from(memory.vendor == Vendor::Amd) * IS_AMD;
        let stream = memory.stream.unwrap_or(0) as usize;
        let device = memory.device.map_or(-1, i64::from);
        let event = Self::new(kind, name, memory.address as usize, memory.size as usize);
        Self { detail: memory.space as u32 | flags, stream, device, ..event }
    }
}

/// `agent_callback`.
pub type Callback = unsafe extern "C" fn(*mut Event, *mut c_void) -> c_int;
/// Frees a callback's context.
pub type Release = unsafe extern "C" fn(*mut c_void);

/// The functions that every copy has had since version 1. Each copy has an ELF note that points to its table.
#[repr(C)]
pub struct Table {
    /// The table's size in bytes, with the additions that follow it.
    pub size: u32,
    /// Not 0 once this copy has started, and so owns the hooks.
    pub running: AtomicU32,
    pub subscribe: unsafe extern "C" fn(u32, i32, u32, Option<Callback>, *mut c_void, Option<Release>) -> i64,
    pub unsubscribe: extern "C" fn(i64),
    pub lock: extern "C" fn(),
    pub unlock: unsafe extern "C" fn(),
    /// In the low byte, how many callbacks the calling thread is in. Above that, [`HOLDS_LOCK`] and [`FREEING_DEFERRED`].
    pub thread_state: extern "C" fn() -> u32,
    pub report: extern "C" fn(u32, usize, usize),
    pub unhooked: unsafe extern "C" fn(c_long, &[usize; 6]) -> isize,
    /// Makes a mapping system call that subscribers hear of, even if nothing is hooked.
    pub published: unsafe extern "C" fn(c_long, &[usize; 6]) -> isize,
    /// Gives a setting, by name and value, its value for when this copy starts. Returns 0 if it is valid.
    pub configure: unsafe extern "C" fn(*const c_char, *const c_char) -> c_int,
    pub attach: unsafe extern "C" fn(
        *const c_char,
        usize,
        Option<Callback>,
        *mut c_void,
        Option<Release>,
        *mut c_char,
        usize,
    ) -> i64,
    pub replace: unsafe extern "C" fn(*const c_char, usize, usize, &AtomicUsize, *mut c_char, usize) -> i64,
    /// Takes one of the `MARK_` numbers, and a region's name with its length.
    pub mark: unsafe extern "C" fn(u32, *const u8, usize),
}

/// What version 2 has added after the [`Table`]. A later version adds another structure after this one.
#[repr(C)]
pub struct Additions {
    /// The copy's [`VERSION`].
    pub version: u32,
    /// The copy's [`EVENT_BYTES`].
    pub event_bytes: u32,
    /// Takes the shared lock unless another thread has it, and returns whether it has.
    pub try_lock: extern "C" fn() -> bool,
    /// Writes at most so many frames of the current event's call stack, and returns their number.
    pub call_stack: unsafe extern "C" fn(*mut usize, usize) -> usize,
}

/// All that this version's note points to.
#[repr(C)]
pub struct WholeTable {
    pub table: Table,
    pub additions: Additions,
}

/// The owner and type of the note that points to a [`Table`]. Its body is the 32-bit distance from itself to the table.
pub const NOTE: (&[u8], u32) = (b"inject\0", 1);
/// The owner and type of the note that points to a variable in which a module wants to find [`Table::mark`].
pub const MARK_NOTE: (&[u8], u32) = (b"inject\0", 2);

impl Table {
    /// The table that the body of a [`NOTE`] points to.
    ///
    /// # Safety
    ///
    /// It must be such a body, in a module that stays loaded.
    pub unsafe fn from_note(body: *const i32) -> &'static Self {
        // SAFETY: the body holds the distance to a static table in the same module, which stays loaded.
        unsafe { &*body.wrapping_byte_offset(*body as isize).cast() }
    }

    /// The functions of version 2, unless this table is of an older copy.
    pub fn additions(&'static self) -> Option<&'static Additions> {
        let whole = std::ptr::from_ref(self).addr() as *const WholeTable;
        // SAFETY: a table that gives this size or more is the start of a `WholeTable`.
        (self.size as usize >= size_of::<WholeTable>()).then(|| unsafe { &(*whole).additions })
    }

    /// This copy's table. It is found as any other copy's is, by its note, which `start/abi_table.rs` defines.
    pub fn own() -> &'static Self {
        unsafe extern "C" {
            static inject_note: i32;
        }
        // SAFETY: the symbol is the body of this module's own note.
        unsafe { Self::from_note(&raw const inject_note) }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::mem::offset_of;
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn the_header_agrees() {
        macro_rules! facts {
            ($($constant:ident)*; $($field:ident)*) => {[
                $((concat!("AGENT_", stringify!($constant)), $constant as usize),)*
                $((concat!("offsetof(struct agent_event, ", stringify!($field), ")"), offset_of!(Event, $field)),)*
                ("sizeof(struct agent_event)", EVENT_BYTES),
            ]};
        }
        let facts = facts!(
            ALLOC FREE ALLOC_FAILED MAP UNMAP PROTECT LOAD UNLOAD HEAP_CALL MAPPING_CALL ENTER EXIT LOCKED REPLAY EXTERNAL
            GPU_ALLOC GPU_FREE GPU_ALLOC_FAILED GPU_MAP GPU_UNMAP HAS_STREAM IS_HANDLE IS_IMPORTED IS_AMD
            VERSION CANNOT_FAIL KEEP_STACKS
            MARK_ENTER MARK_EXIT MARK_PROCESS_OFF MARK_PROCESS_ON MARK_THREAD_OFF MARK_THREAD_ON;
            kind detail name name_length address size arguments result error settled stream device
        );
        let mut compiler = Command::new("cc");
        compiler.args(["-fsyntax-only", "-std=c11", "-pedantic-errors", "-include", "include/agent.h", "-xc", "-"]);
        let mut compiler = compiler.stdin(Stdio::piped()).spawn().unwrap();
        for (expression, value) in facts {
            writeln!(compiler.stdin.as_ref().unwrap(), "_Static_assert({expression} == {value}, \"\");").unwrap();
        }
        assert!(compiler.wait().unwrap().success());
    }
}
