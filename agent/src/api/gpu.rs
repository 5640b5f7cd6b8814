//! What a GPU event tells.

use trace::gpu::{Memory, Space, Vendor};

use crate::subscribe::abi;

/// GPU memory, in a call of CUDA's driver or runtime, or of HIP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GpuMemory {
    /// The function, such as `cuMemAlloc_v2`.
    pub call: &'static str,
    /// Its start, or its handle.
    pub address: usize,
    /// Whether that is the handle of an array or from `cuMemCreate`.
    pub is_handle: bool,
    /// Its length. It is 0 in the free of a block whose allocation was not seen.
    pub size: usize,
    /// Where it is.
    pub space: Space,
    /// The device, as the process numbers them.
    pub device: Option<u32>,
    /// The stream, if the call is stream-ordered.
    pub stream: Option<usize>,
    /// Whether another process has allocated it, and this one has only opened it.
    pub is_imported: bool,
    /// Whether the call is CUDA's or HIP's.
    pub vendor: Vendor,
}

impl GpuMemory {
    pub(super) fn from_raw(call: &'static str, raw: &abi::Event) -> Option<Self> {
        let abi::Event { address, size, detail, device, stream, .. } = *raw;
        let space = Space::from_number(detail as u8)?;
        let is_handle = detail & abi::IS_HANDLE != 0;
        let device = device.try_into().ok();
        let stream = (detail & abi::HAS_STREAM != 0).then_some(stream);
        let is_imported = detail & abi::IS_IMPORTED != 0;
        let vendor = if detail & abi::IS_AMD == 0 { Vendor::Nvidia } else { Vendor::Amd };
        Some(Self { call, address, is_handle, size, space, device, stream, is_imported, vendor })
    }

    pub(super) fn from_trace(
        call: &'static str,
        Memory { address, size, space, device, stream, is_handle, is_imported, vendor, .. }: Memory,
    ) -> Self {
        Self {
            call,
            address: address as _,
            is_handle,
            size: size as _,
            space,
            device,
            stream: stream.map(|stream| stream as _),
            is_imported,
            vendor,
        }
    }
}
