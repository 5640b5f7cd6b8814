//! A block of GPU memory, and the words that a record holds it in.

/// Where GPU memory is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Space {
    /// On a device.
    Device,
    /// It moves between the host and devices.
    Managed,
    /// On the host, locked so that devices can reach it.
    Pinned,
}

impl Space {
    #[doc(hidden)]
    pub fn from_number(number: u8) -> Option<Self> {
        [Self::Device, Self::Managed, Self::Pinned].get(usize::from(number)).copied()
    }

    /// `device`, `managed` or `pinned`.
    pub fn name(self) -> &'static str {
        ["device", "managed", "pinned"][self as usize]
    }
}

/// Whose interface a GPU event's call belongs to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Vendor {
    /// CUDA.
    #[default]
    Nvidia,
    /// HIP.
    Amd,
}

impl Vendor {
    /// `nvidia` or `amd`.
    pub fn name(self) -> &'static str {
        ["nvidia", "amd"][self as usize]
    }
}

/// What a GPU event is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Memory {
    pub address: u64,
    pub size: u64,
    pub space: Space,
    /// The device's ordinal in the process.
    pub device: Option<u32>,
    /// The stream of a stream-ordered call.
    pub stream: Option<u64>,
    /// Whether the address is only a handle.
    pub is_handle: bool,
    /// Whether another process has allocated it, and this one has only opened it.
    pub is_imported: bool,
    pub vendor: Vendor,
    /// A number that no other block of the image has.
    pub serial: u64,
}

/// What reports call the space of memory that another process has allocated.
pub const IMPORTED: &str = "imported";

const HAS_STREAM: u64 = 1 << 40;
const IS_HANDLE: u64 = 1 << 41;
const IS_IMPORTED: u64 = 1 << 42;
const IS_AMD: u64 = 1 << 43;

/// The error with which both CUDA and HIP say that there is not enough memory.
pub const OUT_OF_MEMORY: u32 = 2;

impl Memory {
    /// What reports call its space.
    pub fn space_name(&self) -> &'static str {
        if self.is_imported { IMPORTED } else { self.space.name() }
    }

    /// Encodes it as a record's operands. A failure has its error in place of the serial number.
    pub fn to_words(self, error: i32) -> [u64; 5] {
        let flags = u64::from(self.stream.is_some()) * HAS_STREAM
            + u64::from(self.is_handle) * IS_HANDLE
            + u64::from(self.is_imported) * IS_IMPORTED
            + u64::from(self.vendor == Vendor::Amd) * IS_AMD;
        let place = u64::from(self.device.unwrap_or(u32::MAX)) | (self.space as u64) << 32 | flags;
        [
            self.address,
            self.size,
            self.stream.unwrap_or(0),
            place,
            if error == 0 { self.serial } else { u64::from(error as u32) },
        ]
    }

    pub(crate) fn from_words(words: &[u64]) -> Option<Self> {
        let &[address, size, stream, place, serial] = words.first_chunk()?;
        let space = Space::from_number((place >> 32) as u8)?;
        let device = Some(place as u32).filter(|&device| device != u32::MAX);
        let stream = (place & HAS_STREAM != 0).then_some(stream);
        let is_handle = place & IS_HANDLE != 0;
        let is_imported = place & IS_IMPORTED != 0;
        let vendor = if place & IS_AMD == 0 { Vendor::Nvidia } else { Vendor::Amd };
        Some(Self { address, size, space, device, stream, is_handle, is_imported, vendor, serial })
    }
}
