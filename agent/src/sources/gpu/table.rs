//! The entry points of CUDA's driver and runtime that are hooked. Adding one is one row.
//!
//! The tests call each through the prototype in NVIDIA's headers. Numbers are indexes into the arguments. A function
//! that allocates something stores it through its first argument, and one that frees something takes it there.

use std::ffi::CStr;

use trace::gpu::Space::{self, Device, Managed, Pinned};

use crate::record::CallNames;

/// How a function allocates, with its arguments.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Allocation {
    /// `(result, size)`.
    Linear(Space),
    /// `(result, pitch, width, height)`.
    Pitched,
    /// `(pitched pointer, extent by value)`.
    Volume,
    /// `(result, size)`, on the stream in this argument.
    Ordered(usize),
    /// `(host pointer, size)`.
    Registration,
    /// `(result, size, properties)`: a handle.
    Physical,
    /// Another process's memory. Its size is not given.
    Import { is_ordered: bool },
    /// `(result, descriptor)`. The descriptor may have a depth, and a number of levels may follow.
    Array { has_depth: bool, has_levels: bool },
    /// `(result, channels, width, height, flags)`.
    RuntimeArray,
    /// `(result, channels, extent by value)`, perhaps a number of levels, and flags.
    RuntimeVolumeArray { has_levels: bool },
}

/// What a function frees or destroys, with its arguments.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Release {
    Pointer,
    /// `(pointer, stream)`.
    Ordered,
    Registration,
    Array,
    Handle,
    /// `(address, size)` of mapped handles.
    Mapping,
    Context,
    /// `(device)`.
    PrimaryReference,
    /// `(device)`, or in the runtime the current one.
    ResetPrimary,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Allocate(Allocation),
    Release(Release),
    /// `(address, size, offset, handle)`.
    Map,
    RetainHandle,
    CreateContext,
    /// `(result, device)`.
    RetainPrimary,
}

pub struct Row {
    pub name: &'static CStr,
    pub action: Action,
    /// Whether its sizes and device pointers have 32 bits.
    pub is_narrow: bool,
}

impl Row {
    pub fn is_runtime(&self) -> bool {
        self.name.to_bytes().starts_with(b"cuda")
    }

    /// Whether its stream 0 is the calling thread's own.
    pub fn is_per_thread(&self) -> bool {
        self.name.to_bytes().ends_with(b"_ptsz")
    }
}

const fn row(name: &'static CStr, action: Action) -> Row {
    Row { name, action, is_narrow: false }
}

const fn allocate(name: &'static CStr, what: Allocation) -> Row {
    row(name, Action::Allocate(what))
}

const fn release(name: &'static CStr, what: Release) -> Row {
    row(name, Action::Release(what))
}

const fn narrow(row: Row) -> Row {
    Row { is_narrow: true, ..row }
}

pub static CALL_NAMES: CallNames = CallNames::new(ROWS.len(), |index| ROWS[index].name);

/// Where two names are one function, the earlier row counts.
pub const ROWS: &[Row] = &[
    allocate(c"cuMemAlloc_v2", Allocation::Linear(Device)),
    allocate(c"cuMemAllocPitch_v2", Allocation::Pitched),
    allocate(c"cuMemAllocManaged", Allocation::Linear(Managed)),
    release(c"cuMemFree_v2", Release::Pointer),
    allocate(c"cuMemAllocHost_v2", Allocation::Linear(Pinned)),
    allocate(c"cuMemHostAlloc", Allocation::Linear(Pinned)),
    release(c"cuMemFreeHost", Release::Pointer),
    allocate(c"cuMemHostRegister_v2", Allocation::Registration),
    allocate(c"cuMemHostRegister", Allocation::Registration),
    release(c"cuMemHostUnregister", Release::Registration),
    allocate(c"cuMemAllocAsync", Allocation::Ordered(2)),
    allocate(c"cuMemAllocAsync_ptsz", Allocation::Ordered(2)),
    allocate(c"cuMemAllocFromPoolAsync", Allocation::Ordered(3)),
    allocate(c"cuMemAllocFromPoolAsync_ptsz", Allocation::Ordered(3)),
    allocate(c"cuMemPoolImportPointer", Allocation::Import { is_ordered: true }),
    release(c"cuMemFreeAsync", Release::Ordered),
    release(c"cuMemFreeAsync_ptsz", Release::Ordered),
    allocate(c"cuMemCreate", Allocation::Physical),
    row(c"cuMemMap", Action::Map),
    row(c"cuMemRetainAllocationHandle", Action::RetainHandle),
    release(c"cuMemUnmap", Release::Mapping),
    release(c"cuMemRelease", Release::Handle),
    allocate(c"cuIpcOpenMemHandle_v2", Allocation::Import { is_ordered: false }),
    allocate(c"cuIpcOpenMemHandle", Allocation::Import { is_ordered: false }),
    release(c"cuIpcCloseMemHandle", Release::Pointer),
    allocate(c"cuArrayCreate_v2", Allocation::Array { has_depth: false, has_levels: false }),
    allocate(c"cuArray3DCreate_v2", Allocation::Array { has_depth: true, has_levels: false }),
    allocate(c"cuMipmappedArrayCreate", Allocation::Array { has_depth: true, has_levels: true }),
    release(c"cuArrayDestroy", Release::Array),
    release(c"cuMipmappedArrayDestroy", Release::Array),
    row(c"cuCtxCreate_v4", Action::CreateContext),
    row(c"cuCtxCreate_v3", Action::CreateContext),
    row(c"cuCtxCreate_v2", Action::CreateContext),
    row(c"cuCtxCreate", Action::CreateContext),
    release(c"cuCtxDestroy_v2", Release::Context),
    release(c"cuCtxDestroy", Release::Context),
    row(c"cuDevicePrimaryCtxRetain", Action::RetainPrimary),
    release(c"cuDevicePrimaryCtxRelease_v2", Release::PrimaryReference),
    release(c"cuDevicePrimaryCtxRelease", Release::PrimaryReference),
    release(c"cuDevicePrimaryCtxReset_v2", Release::ResetPrimary),
    release(c"cuDevicePrimaryCtxReset", Release::ResetPrimary),
    narrow(allocate(c"cuMemAlloc", Allocation::Linear(Device))),
    narrow(allocate(c"cuMemAllocPitch", Allocation::Pitched)),
    narrow(allocate(c"cuMemAllocHost", Allocation::Linear(Pinned))),
    narrow(allocate(c"cuArrayCreate", Allocation::Array { has_depth: false, has_levels: false })),
    narrow(allocate(c"cuArray3DCreate", Allocation::Array { has_depth: true, has_levels: false })),
    narrow(release(c"cuMemFree", Release::Pointer)),
    allocate(c"cudaMalloc", Allocation::Linear(Device)),
    allocate(c"cudaMallocPitch", Allocation::Pitched),
    allocate(c"cudaMalloc3D", Allocation::Volume),
    allocate(c"cudaMallocManaged", Allocation::Linear(Managed)),
    release(c"cudaFree", Release::Pointer),
    allocate(c"cudaMallocHost", Allocation::Linear(Pinned)),
    allocate(c"cudaHostAlloc", Allocation::Linear(Pinned)),
    release(c"cudaFreeHost", Release::Pointer),
    allocate(c"cudaHostRegister", Allocation::Registration),
    release(c"cudaHostUnregister", Release::Registration),
    allocate(c"cudaMallocAsync", Allocation::Ordered(2)),
    allocate(c"cudaMallocAsync_ptsz", Allocation::Ordered(2)),
    allocate(c"cudaMallocFromPoolAsync", Allocation::Ordered(3)),
    allocate(c"cudaMallocFromPoolAsync_ptsz", Allocation::Ordered(3)),
    allocate(c"cudaMemPoolImportPointer", Allocation::Import { is_ordered: true }),
    release(c"cudaFreeAsync", Release::Ordered),
    release(c"cudaFreeAsync_ptsz", Release::Ordered),
    allocate(c"cudaIpcOpenMemHandle", Allocation::Import { is_ordered: false }),
    release(c"cudaIpcCloseMemHandle", Release::Pointer),
    allocate(c"cudaMallocArray", Allocation::RuntimeArray),
    allocate(c"cudaMalloc3DArray", Allocation::RuntimeVolumeArray { has_levels: false }),
    allocate(c"cudaMallocMipmappedArray", Allocation::RuntimeVolumeArray { has_levels: true }),
    release(c"cudaFreeArray", Release::Array),
    release(c"cudaFreeMipmappedArray", Release::Array),
    release(c"cudaDeviceReset", Release::ResetPrimary),
];
