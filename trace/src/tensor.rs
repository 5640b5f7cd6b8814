//! The memory of a PyTorch tensor, and the words that a record holds it in.

/// A device as PyTorch has it in `c10::Device`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Device {
    /// A value of `c10::DeviceType`.
    pub kind: u8,
    /// Its ordinal among those of its kind. The CPU has none.
    pub index: Option<u8>,
}

impl Device {
    /// The host's memory.
    pub const CPU: Self = Self { kind: 0, index: None };

    /// Reads the two bytes of a `c10::Device`, in which a negative index is none.
    pub fn from_bits(bits: u16) -> Self {
        let [kind, index] = bits.to_le_bytes();
        Self { kind, index: (index.cast_signed() >= 0).then_some(index) }
    }

    fn to_bits(self) -> u16 {
        u16::from_le_bytes([self.kind, self.index.unwrap_or(u8::MAX)])
    }

    /// PyTorch's name for its kind.
    pub fn kind_name(self) -> &'static str {
        match self.kind {
            0 => "cpu",
            1 => "cuda",
            6 => "hip",
            12 => "xpu",
            20 => "privateuseone",
            _ => "other",
        }
    }
}

impl std::fmt::Display for Device {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(self.kind_name())?;
        self.index.map_or(Ok(()), |index| write!(out, ":{index}"))
    }
}

/// What a tensor event is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Storage {
    /// 0 for a failure.
    pub address: u64,
    /// 0 for a free on the CPU, which is not told the size.
    pub size: u64,
    /// Where it is.
    pub device: Device,
    /// What PyTorch's allocator has taken from the device, for tensors and for its cache. 0 on the CPU, which has no cache.
    pub reserved_bytes: u64,
}

impl Storage {
    /// Encodes it as a record's operands.
    pub fn to_words(self) -> [u64; 4] {
        [self.address, self.size, self.device.to_bits().into(), self.reserved_bytes]
    }

    /// Undoes [`Storage::to_words`].
    pub fn from_words(&[address, size, device, reserved_bytes]: &[u64; 4]) -> Self {
        Self { address, size, device: Device::from_bits(device as u16), reserved_bytes }
    }
}
