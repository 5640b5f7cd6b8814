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
    /// A number that no other block of the image has.
    pub serial: u64,
}

const HAS_STREAM: u64 = 1 << 40;
const IS_HANDLE: u64 = 1 << 41;

impl Memory {
    /// Encodes it as a record's operands. A failure has its error in place of the serial number.
    pub fn to_words(self, error: i32) -> [u64; 5] {
        let flags = u64::from(self.stream.is_some()) * HAS_STREAM + u64::from(self.is_handle) * IS_HANDLE;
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
        Some(Self { address, size, space, device, stream, is_handle, serial })
    }
}
