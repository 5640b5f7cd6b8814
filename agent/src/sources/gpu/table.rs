//! The entry points of CUDA's driver and runtime, and of HIP, that are hooked. Adding one is one row.
//!
//! The tests call each through the prototype in its vendor's headers. Numbers are indexes into the arguments. A function
//! that allocates something stores it through its first argument, and one that frees something takes it there.

use std::ffi::CStr;

use trace::gpu::Space::{self, Device, Managed, Pinned};
use trace::gpu::Vendor;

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
    /// `(result, size, stream)`, or `(result, size, pool, stream)`.
    Ordered { has_pool: bool },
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
    /// `(device)` in CUDA's driver, and elsewhere the current device.
    ResetPrimary,
}

impl Release {
    /// Whether it may destroy a context, and with that memory which it does not name.
    pub fn ends_context(self) -> bool {
        matches!(self, Self::Context | Self::PrimaryReference | Self::ResetPrimary)
    }
}

/// How a function that returns a memory pool says where the pool is, with its arguments.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pool {
    /// `(result, properties)`.
    Created,
    /// `(result, location, type of allocation)`.
    OfLocation,
    /// `(result, device)`.
    OfDevice,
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
    GetPool(Pool),
}

pub struct Row {
    pub name: &'static CStr,
    pub action: Action,
    /// Whether its sizes and device pointers have 32 bits.
    pub is_narrow: bool,
}

impl Row {
    pub fn vendor(&self) -> Vendor {
        if self.name.to_bytes().starts_with(b"hip") { Vendor::Amd } else { Vendor::Nvidia }
    }

    /// Whether it is of CUDA's runtime, which calls the driver.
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

/// All sources share 256 names, so a row that causes no record borrows the first row's.
pub static CALL_NAMES: CallNames = CallNames::new(ROWS.len(), |index| {
    let is_recorded = matches!(ROWS[index].action, Action::Allocate(_) | Action::Release(_));
    ROWS[if is_recorded { index } else { 0 }].name
});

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
    allocate(c"cuMemAllocAsync", Allocation::Ordered { has_pool: false }),
    allocate(c"cuMemAllocAsync_ptsz", Allocation::Ordered { has_pool: false }),
    allocate(c"cuMemAllocFromPoolAsync", Allocation::Ordered { has_pool: true }),
    allocate(c"cuMemAllocFromPoolAsync_ptsz", Allocation::Ordered { has_pool: true }),
    allocate(c"cuMemPoolImportPointer", Allocation::Import { is_ordered: true }),
    release(c"cuMemFreeAsync", Release::Ordered),
    release(c"cuMemFreeAsync_ptsz", Release::Ordered),
    row(c"cuMemPoolCreate", Action::GetPool(Pool::Created)),
    row(c"cuMemGetDefaultMemPool", Action::GetPool(Pool::OfLocation)),
    row(c"cuMemGetMemPool", Action::GetPool(Pool::OfLocation)),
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
    allocate(c"cudaMallocAsync", Allocation::Ordered { has_pool: false }),
    allocate(c"cudaMallocAsync_ptsz", Allocation::Ordered { has_pool: false }),
    allocate(c"cudaMallocFromPoolAsync", Allocation::Ordered { has_pool: true }),
    allocate(c"cudaMallocFromPoolAsync_ptsz", Allocation::Ordered { has_pool: true }),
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
    allocate(c"hipMalloc", Allocation::Linear(Device)),
    allocate(c"hipExtMallocWithFlags", Allocation::Linear(Device)),
    allocate(c"hipMallocPitch", Allocation::Pitched),
    allocate(c"hipMemAllocPitch", Allocation::Pitched),
    allocate(c"hipMalloc3D", Allocation::Volume),
    allocate(c"hipMallocManaged", Allocation::Linear(Managed)),
    release(c"hipFree", Release::Pointer),
    allocate(c"hipHostMalloc", Allocation::Linear(Pinned)),
    allocate(c"hipHostAlloc", Allocation::Linear(Pinned)),
    allocate(c"hipMallocHost", Allocation::Linear(Pinned)),
    allocate(c"hipMemAllocHost", Allocation::Linear(Pinned)),
    release(c"hipHostFree", Release::Pointer),
    release(c"hipFreeHost", Release::Pointer),
    allocate(c"hipHostRegister", Allocation::Registration),
    release(c"hipHostUnregister", Release::Registration),
    allocate(c"hipMallocAsync", Allocation::Ordered { has_pool: false }),
    allocate(c"hipMallocFromPoolAsync", Allocation::Ordered { has_pool: true }),
    allocate(c"hipMemPoolImportPointer", Allocation::Import { is_ordered: true }),
    release(c"hipFreeAsync", Release::Ordered),
    row(c"hipMemPoolCreate", Action::GetPool(Pool::Created)),
    row(c"hipDeviceGetDefaultMemPool", Action::GetPool(Pool::OfDevice)),
    row(c"hipDeviceGetMemPool", Action::GetPool(Pool::OfDevice)),
    allocate(c"hipMemCreate", Allocation::Physical),
    row(c"hipMemMap", Action::Map),
    row(c"hipMemRetainAllocationHandle", Action::RetainHandle),
    release(c"hipMemUnmap", Release::Mapping),
    release(c"hipMemRelease", Release::Handle),
    allocate(c"hipIpcOpenMemHandle", Allocation::Import { is_ordered: false }),
    release(c"hipIpcCloseMemHandle", Release::Pointer),
    allocate(c"hipArrayCreate", Allocation::Array { has_depth: false, has_levels: false }),
    allocate(c"hipArray3DCreate", Allocation::Array { has_depth: true, has_levels: false }),
    allocate(c"hipMipmappedArrayCreate", Allocation::Array { has_depth: true, has_levels: true }),
    allocate(c"hipMallocArray", Allocation::RuntimeArray),
    allocate(c"hipMalloc3DArray", Allocation::RuntimeVolumeArray { has_levels: false }),
    allocate(c"hipMallocMipmappedArray", Allocation::RuntimeVolumeArray { has_levels: true }),
    release(c"hipArrayDestroy", Release::Array),
    release(c"hipFreeArray", Release::Array),
    release(c"hipMipmappedArrayDestroy", Release::Array),
    release(c"hipFreeMipmappedArray", Release::Array),
    release(c"hipDeviceReset", Release::ResetPrimary),
];
