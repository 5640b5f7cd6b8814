//! Where each version of CPython keeps what the agent reads, in bytes from the start of each structure.
//!
//! The layouts are the same on x86-64 and aarch64. A test compares them with each version's own headers.

/// How a thread's state leads to its innermost frame.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FirstFrame {
    /// The pointer is at this offset.
    At(usize),
    /// It points to a `_PyCFrame` on the native stack, and that to the frame.
    ThroughCFrame { cframe: usize, frame: usize },
}

/// How a frame says which instruction it is at.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Position {
    /// `f_lasti`, in units of so many bytes.
    Index { unit_bytes: u32 },
    /// A pointer into the code object's bytecode.
    Pointer(Bytecode),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Bytecode {
    /// `co_code_adaptive`.
    pub start: usize,
    /// `_co_firsttraceable`. A frame is still being set up until it comes to that instruction.
    pub first_traceable: usize,
    /// The code object's `co_tlbc` and the frame's `tlbc_index`, if each thread runs its own copy.
    pub copies: Option<(usize, usize)>,
}

/// How to tell which native call of the evaluation loop is running a frame.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Entries {
    /// Each frame has a call of its own.
    EachFrame,
    /// Each call has a `_PyCFrame` on the native stack, with the next one's address at `previous`. Its first frame has
    /// a flag at `is_entry`.
    CFrames { previous: usize, is_entry: usize },
    /// Each call begins with a frame on the native stack that runs no code, and that its owner gives away.
    Shims,
}

/// The encoding of a code object's table of lines.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LineTable {
    /// `co_lnotab`.
    Increments,
    /// `co_linetable` of 3.10.
    Ranges,
    /// `co_linetable` from 3.11 on, which also has columns.
    Locations,
}

#[derive(Clone, Copy)]
pub struct Layout {
    pub first_frame: FirstFrame,
    /// The state's `thread_id`, in versions whose state for a thread stays the same when that enters a subinterpreter.
    pub thread_id: Option<usize>,
    pub entries: Entries,
    pub frame_previous: usize,
    pub frame_code: usize,
    pub frame_position: usize,
    /// Unused with [`Position::Index`].
    pub frame_owner: usize,
    pub position: Position,
    pub code_file: usize,
    /// `co_qualname`, or `co_name` where there is none.
    pub code_name: usize,
    pub code_first_line: usize,
    pub code_lines: usize,
    pub line_table: LineTable,
    /// The size of `PyObject`. The type is its last word, and a length comes next in strings and bytes.
    pub object_bytes: usize,
    /// The sizes of `PyASCIIObject` and `PyCompactUnicodeObject`.
    pub ascii_bytes: usize,
    pub compact_bytes: usize,
    /// The lowest bit of `kind` in a string's state. `compact` and `ascii` follow its three bits.
    pub kind_bit: u32,
}

/// Values of a frame's `owner`.
pub const OWNED_BY_GENERATOR: u8 = 1;
pub const FIRST_SHIM_OWNER: u8 = 3;

const fn pointer(start: usize, first_traceable: usize) -> Position {
    Position::Pointer(Bytecode { start, first_traceable, copies: None })
}

const V3_9: Layout = Layout {
    first_frame: FirstFrame::At(24),
    thread_id: Some(176),
    entries: Entries::EachFrame,
    frame_previous: 24,
    frame_code: 32,
    frame_position: 104,
    frame_owner: 0,
    position: Position::Index { unit_bytes: 1 },
    code_file: 104,
    code_name: 112,
    code_first_line: 40,
    code_lines: 120,
    line_table: LineTable::Increments,
    object_bytes: 16,
    ascii_bytes: 48,
    compact_bytes: 72,
    kind_bit: 2,
};
const V3_10: Layout =
    Layout { frame_position: 96, position: Position::Index { unit_bytes: 2 }, line_table: LineTable::Ranges, ..V3_9 };
const V3_11: Layout = Layout {
    first_frame: FirstFrame::ThroughCFrame { cframe: 56, frame: 8 },
    thread_id: Some(152),
    entries: Entries::CFrames { previous: 16, is_entry: 68 },
    frame_previous: 48,
    frame_position: 56,
    frame_owner: 69,
    position: pointer(184, 168),
    code_file: 112,
    code_name: 128,
    code_first_line: 72,
    code_lines: 136,
    line_table: LineTable::Locations,
    ..V3_10
};
const V3_12: Layout = Layout {
    first_frame: FirstFrame::ThroughCFrame { cframe: 56, frame: 0 },
    thread_id: None,
    entries: Entries::Shims,
    frame_previous: 8,
    frame_code: 0,
    frame_owner: 70,
    position: pointer(192, 176),
    code_first_line: 68,
    ascii_bytes: 40,
    compact_bytes: 56,
    ..V3_11
};
const V3_13: Layout = Layout { first_frame: FirstFrame::At(72), position: pointer(200, 184), ..V3_12 };
const V3_14: Layout = Layout { frame_owner: 74, position: pointer(208, 192), ..V3_13 };
const V3_13_FREE_THREADED: Layout = Layout {
    position: pointer(216, 200),
    code_file: 128,
    code_name: 144,
    code_first_line: 84,
    code_lines: 152,
    object_bytes: 32,
    ascii_bytes: 56,
    compact_bytes: 72,
    ..V3_13
};
const V3_14_FREE_THREADED: Layout = Layout {
    frame_owner: 78,
    position: Position::Pointer(Bytecode { start: 232, first_traceable: 208, copies: Some((224, 72)) }),
    kind_bit: 8,
    ..V3_13_FREE_THREADED
};

impl Layout {
    /// The layout of Python 3.`minor`, if it is known.
    pub fn of(minor: u8, is_free_threaded: bool) -> Option<Self> {
        Some(match (minor, is_free_threaded) {
            (9, false) => V3_9,
            (10, false) => V3_10,
            (11, false) => V3_11,
            (12, false) => V3_12,
            (13, false) => V3_13,
            (14, false) => V3_14,
            (13, true) => V3_13_FREE_THREADED,
            (14, true) => V3_14_FREE_THREADED,
            _ => return None,
        })
    }

    pub fn has_a_call_for_each_frame(&self) -> bool {
        self.entries == Entries::EachFrame
    }

    /// `ob_type`.
    pub fn object_type(&self) -> usize {
        self.object_bytes - 8
    }

    /// `ob_sval` of a `bytes`, and `state` of a `str`, each after a length and a hash.
    pub fn after_hash(&self) -> usize {
        self.object_bytes + 16
    }

    /// `tp_name`.
    pub fn type_name(&self) -> usize {
        self.object_bytes + 8
    }

    /// `tp_dealloc`.
    pub fn type_dealloc(&self) -> usize {
        self.object_bytes + 32
    }
}

#[cfg(test)]
mod tests;
