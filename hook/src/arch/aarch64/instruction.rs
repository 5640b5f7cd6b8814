//! Decodes as much of an instruction as it takes to move it: whether it depends on its address, and where it leads.

pub const INSTRUCTION_BYTES: usize = 4;
/// The number of `xzr`.
pub const ZERO_REGISTER: u8 = 31;
pub const SVC: u32 = 0xd400_0001;
/// These two sign the return address, with key A and key B.
pub const PACIASP: u32 = 0xd503_233f;
pub const PACIBSP: u32 = 0xd503_237f;
/// Strips the signature from the return address.
pub const XPACLRI: u32 = 0xd503_20ff;

/// What a load from a nearby address fills: a register of this name, or only the cache.
#[derive(Clone, Copy)]
pub enum Load {
    W,
    X,
    SignedW,
    Prefetch,
    S,
    D,
    Q,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Does the same at any address, and falls through to the next instruction.
    Plain,
    /// `adr` or `adrp`, with the value that it makes.
    Address(usize),
    /// A load from this address.
    Literal(usize),
    Jump(usize),
    /// A conditional jump. `distance_mask` has the bits of the instruction that hold its distance.
    Branch {
        target: usize,
        distance_mask: u32,
    },
    Call(usize),
    /// `blr`.
    CallRegister,
    Return,
    /// Any other way to go to a register's value, or a trap.
    Indirect,
}

#[derive(Clone, Copy, Debug)]
pub struct Instruction {
    pub address: usize,
    pub word: u32,
}

/// The instructions of `code`, which is at `address`.
pub fn decode(code: &[u8], address: usize) -> impl DoubleEndedIterator<Item = Instruction> + ExactSizeIterator + Clone {
    code.as_chunks()
        .0
        .iter()
        .enumerate()
        .map(move |(index, &bytes)| Instruction { address: address + 4 * index, word: u32::from_le_bytes(bytes) })
}

impl Instruction {
    /// The signed field that is `bits` wide and starts at bit `lowest`.
    fn field(self, lowest: u32, bits: u32) -> isize {
        ((self.word << (32 - lowest - bits)) as i32 >> (32 - bits)) as isize
    }

    /// The register that it writes, if it is of the kinds that do.
    pub fn destination(self) -> u8 {
        (self.word & 31) as u8
    }

    /// The register that holds its address, or its first source.
    pub fn base(self) -> u8 {
        (self.word >> 5 & 31) as u8
    }

    /// Whether it processes data or loads it, and so writes its [`destination`](Self::destination).
    pub fn writes_register(self) -> bool {
        matches!(self.word >> 25 & 15, 8 | 9 | 5 | 13) || self.word & 0x0e40_0000 == 0x0840_0000
    }

    /// Whether it raises an exception, as `svc` and `brk` do.
    pub fn is_trap(self) -> bool {
        self.word >> 24 & 0xfe == 0xd4
    }

    /// Whether it is `blr`, or a form of that which authenticates its target.
    pub fn is_indirect_call(self) -> bool {
        self.word & 0xfee0_0000 == 0xd620_0000
    }

    /// The register that it jumps to or calls, if it is `br` or `blr`.
    pub fn target_register(self) -> Option<u8> {
        (self.word & 0xffdf_fc1f == 0xd61f_0000).then(|| self.base())
    }

    /// Its offset, if it is `ldr` of a whole register from [`base`](Self::base) plus a constant.
    pub fn load_offset(self) -> Option<usize> {
        (self.word & 0xffc0_0000 == 0xf940_0000).then_some(8 * (self.word as usize >> 10 & 0xfff))
    }

    /// What it loads, given that it is a [`Kind::Literal`].
    pub fn literal_load(self) -> Option<Load> {
        use Load::*;
        let size = self.word >> 30;
        let is_vector = self.word >> 26 & 1;
        [W, X, SignedW, Prefetch, S, D, Q].get((4 * is_vector + size) as usize).copied()
    }

    /// Whether it is one of the forms of `bti`.
    pub fn is_landing_pad(self) -> bool {
        self.word & 0xffff_ff3f == 0xd503_241f
    }

    /// The register that it copies, if it is a `mov` of one.
    pub fn copied(self) -> Option<u8> {
        (self.word & 0x7fe0_ffe0 == 0x2a00_03e0).then_some((self.word >> 16 & 31) as u8)
    }

    /// Its value, if it is a `mov` of a small constant.
    pub fn constant(self) -> Option<i64> {
        (self.word & 0x7fe0_0000 == 0x5280_0000).then_some((self.word >> 5 & 0xffff).into())
    }

    #[inline]
    pub fn kind(self) -> Kind {
        let word = self.word;
        let words_away = |lowest, bits| self.address.wrapping_add_signed(4 * self.field(lowest, bits));
        let branch = |bits| Kind::Branch { target: words_away(5, bits), distance_mask: ((1 << bits) - 1) << 5 };
        let distance = || self.field(5, 19) << 2 | (word >> 29 & 3) as isize;
        match () {
            () if word & 0xfc00_0000 == 0x1400_0000 => Kind::Jump(words_away(0, 26)),
            () if word & 0xfc00_0000 == 0x9400_0000 => Kind::Call(words_away(0, 26)),
            // b.cond, bc.cond, cbz and cbnz
            () if word & 0xff00_0000 == 0x5400_0000 || word & 0x7e00_0000 == 0x3400_0000 => branch(19),
            // tbz and tbnz
            () if word & 0x7e00_0000 == 0x3600_0000 => branch(14),
            // cb<cond>, which compares and branches
            () if word & 0x7e00_0000 == 0x7400_0000 => branch(9),
            () if word & 0x9f00_0000 == 0x1000_0000 => Kind::Address(self.address.wrapping_add_signed(distance())),
            () if word & 0x9f00_0000 == 0x9000_0000 => {
                Kind::Address((self.address & !0xfff).wrapping_add_signed(distance() << 12))
            }
            () if word & 0x3b00_0000 == 0x1800_0000 => Kind::Literal(words_away(5, 19)),
            () if word & 0xffff_fc1f == 0xd63f_0000 => Kind::CallRegister,
            () if word & 0xffff_f000 == 0xd65f_0000 => Kind::Return,
            () if word & 0xfe00_0000 == 0xd600_0000 || word >> 16 == 0 || word & 0xffe0_001f == 0xd420_0000 => {
                Kind::Indirect
            }
            () => Kind::Plain,
        }
    }

    /// Where it jumps, unless that is in a register.
    #[inline]
    pub fn jump_target(self) -> Option<usize> {
        if let Kind::Jump(target) | Kind::Branch { target, .. } = self.kind() { Some(target) } else { None }
    }
}
