//! An event as 64-bit words: a head, a stamp, and the operands that the head's shape announces.

/// The most frames that a stack record holds, not counting [`TRUNCATED`].
pub const MAX_STACK_DEPTH: usize = 1024;
/// Follows the frames of a native or Python stack that does not reach its thread's start.
pub const TRUNCATED: u64 = u64::MAX;
/// The longest record, in words.
pub const MAX_RECORD_WORDS: usize = 2048;

/// What follows a record's stamp.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shape {
    Bare,
    Address,
    Range,
    /// As many words as the head's detail says.
    List,
}

/// The type of a record. The low two bits are its shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Kind {
    /// The ring's next records are by the thread in the reference.
    Thread = 1 << 2,
    /// A block is about to be freed.
    Free = 2 << 2 | 1,
    /// A block was allocated. In an image that wants a scan, the detail is how many more words the program may use.
    Alloc = 3 << 2 | 2,
    /// An allocation failed; the address is 0.
    AllocFailed = 4 << 2 | 2,
    /// A range was mapped. The detail is a [`Mapping`].
    Map = 5 << 2 | 2,
    /// A range is about to be unmapped.
    Unmap = 6 << 2 | 2,
    /// A range is about to lose its pages, and stays mapped.
    Discard = 7 << 2 | 2,
    /// A range's protection changed to the detail.
    Protect = 8 << 2 | 2,
    /// Defines the stack in the reference: one address in each frame's instruction, innermost first.
    Stack = 9 << 2 | 3,
    /// A [`Message`](crate::message::Message) by the thread in the reference.
    Message = 10 << 2 | 3,
    /// The function in the reference was entered. The operand is its caller's stack pointer, or 0 for a region.
    Enter = 11 << 2 | 1,
    /// A call has ended. It has the same reference and operand as its entry. The detail is 1 if it did not return.
    Exit = 12 << 2 | 1,
    /// GPU memory was allocated. The operands of these three are a [`Memory`](crate::gpu::Memory).
    GpuAlloc = 13 << 2 | 3,
    /// GPU memory is about to be freed.
    GpuFree = 14 << 2 | 3,
    /// An allocation of GPU memory failed.
    GpuFailed = 15 << 2 | 3,
    /// Python's own allocator has handed out a block.
    PythonAlloc = 16 << 2 | 2,
    /// Such a block is about to be freed.
    PythonFree = 17 << 2 | 1,
    /// Defines the Python stack in the reference: its [`Frame`](crate::python::Frame)s, innermost first.
    PythonStack = 18 << 2 | 3,
    /// Defines the stack in the reference as a [`MixedStack`](crate::python::MixedStack).
    MixedStack = 19 << 2 | 3,
    /// A tensor has been given memory. The operands of these three are a [`Storage`](crate::tensor::Storage).
    TensorAlloc = 20 << 2 | 3,
    /// A tensor gives its memory back.
    TensorFree = 21 << 2 | 3,
    /// There was no memory for a tensor.
    TensorFailed = 22 << 2 | 3,
    /// Defines the stack in the reference by an [`Edit`](crate::edit::Edit) of its ring's latest stack whose record has the same call.
    /// It is a native or a Python one as that is.
    StackEdit = 23 << 2 | 3,
    /// A walk has come to the address in the operand, which may be on a stack. So names can be found without reading all rings.
    FrameAddress = 24 << 2 | 3,
    /// The thread's innermost call has been off the CPU for this many nanoseconds. 0 only says that such times are recorded.
    OffCpu = 26 << 2 | 1,
    /// An [`Enter`](Self::Enter), and one word of [`values`](crate::values).
    EnterWithWord = 27 << 2 | 2,
    /// An [`Exit`](Self::Exit) of a call that has returned, and one word of values.
    ExitWithWord = 28 << 2 | 2,
    /// An entry, and any number of such words.
    EnterWithWords = 29 << 2 | 3,
    /// An exit of a call that has returned, and any number of such words.
    ExitWithWords = 30 << 2 | 3,
}

impl Kind {
    /// Every kind.
    pub const ALL: [Self; 29] = {
        use Kind::*;
        [
            Alloc,
            Free,
            Enter,
            Exit,
            EnterWithWord,
            ExitWithWord,
            EnterWithWords,
            ExitWithWords,
            PythonAlloc,
            PythonFree,
            Map,
            Unmap,
            Thread,
            AllocFailed,
            Discard,
            Protect,
            Stack,
            StackEdit,
            FrameAddress,
            Message,
            GpuAlloc,
            GpuFree,
            GpuFailed,
            PythonStack,
            MixedStack,
            TensorAlloc,
            TensorFree,
            TensorFailed,
            OffCpu,
        ]
    };

    #[inline]
    fn from_byte(byte: u8) -> Option<Self> {
        const BY_BYTE: [Option<Kind>; 256] = {
            let mut table = [None; 256];
            let mut index = 0;
            while index < Kind::ALL.len() {
                table[Kind::ALL[index] as usize] = Some(Kind::ALL[index]);
                index += 1;
            }
            table
        };
        BY_BYTE[usize::from(byte)]
    }
}

/// Names a call stack within one process image. 0 is no stack.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct StackId(pub u32);

/// An index into the image's list of call names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CallId(pub u8);

/// A record's first word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Head(pub u64);

impl Head {
    /// Packs the four fields.
    #[inline(always)]
    pub const fn new(kind: Kind, call: CallId, detail: u16, reference: u32) -> Self {
        Self(kind as u64 | (call.0 as u64) << 8 | (detail as u64) << 16 | (reference as u64) << 32)
    }

    /// The head of a function's entry or return, whose stack pointer is followed by this many words of values.
    #[inline(always)]
    pub const fn of_call(is_exit: bool, number: u32, value_words: usize) -> Self {
        let [entry, exit] = match value_words {
            0 => [Kind::Enter, Kind::Exit],
            1 => [Kind::EnterWithWord, Kind::ExitWithWord],
            _ => [Kind::EnterWithWords, Kind::ExitWithWords],
        };
        let detail = if value_words > 1 { value_words as u16 + 1 } else { 0 };
        Self::new(if is_exit { exit } else { entry }, CallId(0), detail, number)
    }

    #[inline]
    pub(crate) fn kind(self) -> Option<Kind> {
        Kind::from_byte(self.0 as u8)
    }

    #[inline]
    pub(crate) fn shape(self) -> Shape {
        match self.0 & 3 {
            0 => Shape::Bare,
            1 => Shape::Address,
            2 => Shape::Range,
            _ => Shape::List,
        }
    }

    /// Whether a block of the heap, or of Python's allocator, is allocated or freed.
    #[inline(always)]
    pub(crate) fn is_of_block(self) -> bool {
        let bit = |kind: Kind| 1u64 << (kind as u8 >> 2);
        let kinds = bit(Kind::Alloc) | bit(Kind::Free) | bit(Kind::PythonAlloc) | bit(Kind::PythonFree);
        kinds >> (self.0 as u8 >> 2) & 1 == 1
    }

    pub(crate) fn call(self) -> CallId {
        CallId((self.0 >> 8) as u8)
    }

    pub(crate) fn detail(self) -> u16 {
        (self.0 >> 16) as u16
    }

    pub(crate) fn reference(self) -> u32 {
        (self.0 >> 32) as u32
    }

    /// The length of the whole record.
    #[inline]
    pub fn words(self) -> usize {
        match self.0 as usize & 3 {
            3 => 2 + usize::from(self.detail()),
            operands => 2 + operands,
        }
    }
}

/// A set of families of events.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Events(pub u32);

impl Events {
    /// Allocations and frees.
    pub const HEAP: Self = Self(1);
    /// Changes to the address space.
    pub const MAP: Self = Self(2);
    /// Libraries loaded and unloaded.
    pub const MODULE: Self = Self(4);
    /// Allocations on a GPU.
    pub const GPU: Self = Self(8);
    /// The families that `--events` chooses from.
    pub const ALL: Self = Self(15);
    /// The blocks of Python's own allocator.
    pub const PYTHON: Self = Self(16);
    /// The memory of PyTorch's tensors.
    pub const TENSOR: Self = Self(32);

    /// Whether `family` is in the set.
    pub fn contains(self, family: Self) -> bool {
        self.0 & family.0 != 0
    }
}

/// On whose behalf a range was mapped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    /// The program or one of its libraries.
    Program,
    /// The heap allocator.
    Allocator,
    /// The dynamic loader.
    Loader,
    /// The C library, for thread stacks, locales and the like.
    Libc,
}

impl Owner {
    /// The owner whose number is in the low two bits.
    pub fn from_bits(bits: u64) -> Self {
        [Self::Program, Self::Allocator, Self::Loader, Self::Libc][bits as usize & 3]
    }
}

/// The detail of a [`Kind::Map`] record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mapping {
    /// `PROT_READ`, `PROT_WRITE` and `PROT_EXEC` bits.
    pub prot: u8,
    /// Who asked for it.
    pub owner: Owner,
    /// Whether it continues the range just unmapped or the one just before it, as after `mremap`.
    /// Its protection is then that range's, and `prot` is 0.
    pub remapped: bool,
}

impl Mapping {
    /// Encodes it as a record's detail.
    pub fn to_detail(self) -> u16 {
        u16::from(self.prot & 7) | (self.owner as u16) << 3 | u16::from(self.remapped) << 5
    }

    pub(crate) fn from_detail(detail: u16) -> Self {
        Self { prot: detail as u8 & 7, owner: Owner::from_bits(u64::from(detail >> 3)), remapped: detail >> 5 & 1 == 1 }
    }
}
