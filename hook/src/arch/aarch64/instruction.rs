//! Decodes as much of an instruction as it takes to move it: whether it depends on its address, and where it leads.

pub const NOP: u32 = 0xd503_201f;
pub const SVC: u32 = 0xd400_0001;
/// `paciasp` and `pacibsp`, each with the instruction that undoes it.
pub const SIGNINGS: [(u32, u32); 2] = [(0xd503_233f, 0xd503_23bf), (0xd503_237f, 0xd503_23ff)];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// It does the same at any address, and the next follows it.
    Plain,
    /// `adr` or `adrp`, with the value that it makes.
    Address(usize),
    /// A load from this address.
    Literal(usize),
    Jump(usize),
    /// A conditional jump. The mask is that of its distance.
    Branch(usize, u32),
    Call(usize),
    /// `blr`.
    CallRegister,
    Return,
    /// Any other way to go to a register's value, or a trap.
    Away,
}

#[derive(Clone, Copy, Debug)]
pub struct Instruction {
    pub address: usize,
    pub word: u32,
}

/// Those in some code.
pub fn decode(code: &[u8], address: usize) -> impl DoubleEndedIterator<Item = Instruction> + ExactSizeIterator + Clone {
    code.as_chunks()
        .0
        .iter()
        .enumerate()
        .map(move |(index, &bytes)| Instruction { address: address + 4 * index, word: u32::from_le_bytes(bytes) })
}

impl Instruction {
    /// The signed field of so many bits from `lowest` on.
    fn field(self, lowest: u32, bits: u32) -> isize {
        ((self.word << (32 - lowest - bits)) as i32 >> (32 - bits)) as isize
    }

    /// The register that it writes, if it is of the kinds that do.
    pub fn destination(self) -> u32 {
        self.word & 31
    }

    /// That of its address, or its first source.
    pub fn base(self) -> u32 {
        self.word >> 5 & 31
    }

    /// Whether it is one of the forms of `bti`.
    pub fn is_landing_pad(self) -> bool {
        self.word & 0xffff_ff3f == 0xd503_241f
    }

    /// The register that it copies, if it is a `mov` of one.
    pub fn copied(self) -> Option<u32> {
        (self.word & 0x7fe0_ffe0 == 0x2a00_03e0).then_some(self.word >> 16 & 31)
    }

    /// Its value, if it is a `mov` of a small constant.
    pub fn constant(self) -> Option<i64> {
        (self.word & 0x7fe0_0000 == 0x5280_0000).then_some((self.word >> 5 & 0xffff).into())
    }

    #[inline]
    pub fn kind(self) -> Kind {
        let (word, words_away) =
            (self.word, |lowest, bits| self.address.wrapping_add_signed(4 * self.field(lowest, bits)));
        let distance = || self.field(5, 19) << 2 | (word >> 29 & 3) as isize;
        match () {
            () if word & 0xfc00_0000 == 0x1400_0000 => Kind::Jump(words_away(0, 26)),
            () if word & 0xfc00_0000 == 0x9400_0000 => Kind::Call(words_away(0, 26)),
            // b.cond, bc.cond, cbz and cbnz
            () if word & 0xff00_0000 == 0x5400_0000 || word & 0x7e00_0000 == 0x3400_0000 => {
                Kind::Branch(words_away(5, 19), 0x00ff_ffe0)
            }
            // tbz and tbnz
            () if word & 0x7e00_0000 == 0x3600_0000 => Kind::Branch(words_away(5, 14), 0x0007_ffe0),
            // The later forms that compare and branch
            () if word & 0x7e00_0000 == 0x7400_0000 => Kind::Branch(words_away(5, 9), 0x0000_3fe0),
            () if word & 0x9f00_0000 == 0x1000_0000 => Kind::Address(self.address.wrapping_add_signed(distance())),
            () if word & 0x9f00_0000 == 0x9000_0000 => {
                Kind::Address((self.address & !0xfff).wrapping_add_signed(distance() << 12))
            }
            () if word & 0x3b00_0000 == 0x1800_0000 => Kind::Literal(words_away(5, 19)),
            () if word & 0xffff_fc1f == 0xd63f_0000 => Kind::CallRegister,
            () if word & 0xffff_f000 == 0xd65f_0000 => Kind::Return,
            () if word & 0xfe00_0000 == 0xd600_0000 || word >> 16 == 0 || word & 0xffe0_001f == 0xd420_0000 => {
                Kind::Away
            }
            () => Kind::Plain,
        }
    }

    /// Where it jumps, unless that is in a register.
    #[inline]
    pub fn jump_target(self) -> Option<usize> {
        if let Kind::Jump(target) | Kind::Branch(target, _) = self.kind() { Some(target) } else { None }
    }
}
