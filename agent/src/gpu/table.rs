//! The entry points of CUDA's driver and runtime that are hooked. Adding one is one row.
//!
//! The tests call each through the prototype in NVIDIA's headers. Numbers are places among the arguments. A function
//! that makes something stores it through its first argument, and one that ends something takes it there.

use std::ffi::CStr;

use trace::gpu::Space::{self, Device, Managed, Pinned};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Make {
    /// `(result, size)`.
    Linear(Space),
    /// `(result, pitch, width, height)`.
    Pitched,
    /// `(pitched pointer, extent by value)`.
    Volume,
    /// `(result, size)`, on the stream in this place.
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

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum End {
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
    ReleasePrimary,
    /// `(device)`, or in the runtime the current one.
    ResetPrimary,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Make(Make),
    End(End),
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

const fn make(name: &'static CStr, what: Make) -> Row {
    row(name, Action::Make(what))
}

const fn end(name: &'static CStr, what: End) -> Row {
    row(name, Action::End(what))
}

const fn narrow(row: Row) -> Row {
    Row { is_narrow: true, ..row }
}

/// Where two names are one function, the earlier row counts.
pub const ROWS: &[Row] = &[
    make(c"cuMemAlloc_v2", Make::Linear(Device)),
    make(c"cuMemAllocPitch_v2", Make::Pitched),
    make(c"cuMemAllocManaged", Make::Linear(Managed)),
    end(c"cuMemFree_v2", End::Pointer),
    make(c"cuMemAllocHost_v2", Make::Linear(Pinned)),
    make(c"cuMemHostAlloc", Make::Linear(Pinned)),
    end(c"cuMemFreeHost", End::Pointer),
    make(c"cuMemHostRegister_v2", Make::Registration),
    make(c"cuMemHostRegister", Make::Registration),
    end(c"cuMemHostUnregister", End::Registration),
    make(c"cuMemAllocAsync", Make::Ordered(2)),
    make(c"cuMemAllocAsync_ptsz", Make::Ordered(2)),
    make(c"cuMemAllocFromPoolAsync", Make::Ordered(3)),
    make(c"cuMemAllocFromPoolAsync_ptsz", Make::Ordered(3)),
    make(c"cuMemPoolImportPointer", Make::Import { is_ordered: true }),
    end(c"cuMemFreeAsync", End::Ordered),
    end(c"cuMemFreeAsync_ptsz", End::Ordered),
    make(c"cuMemCreate", Make::Physical),
    row(c"cuMemMap", Action::Map),
    row(c"cuMemRetainAllocationHandle", Action::RetainHandle),
    end(c"cuMemUnmap", End::Mapping),
    end(c"cuMemRelease", End::Handle),
    make(c"cuIpcOpenMemHandle_v2", Make::Import { is_ordered: false }),
    make(c"cuIpcOpenMemHandle", Make::Import { is_ordered: false }),
    end(c"cuIpcCloseMemHandle", End::Pointer),
    make(c"cuArrayCreate_v2", Make::Array { has_depth: false, has_levels: false }),
    make(c"cuArray3DCreate_v2", Make::Array { has_depth: true, has_levels: false }),
    make(c"cuMipmappedArrayCreate", Make::Array { has_depth: true, has_levels: true }),
    end(c"cuArrayDestroy", End::Array),
    end(c"cuMipmappedArrayDestroy", End::Array),
    row(c"cuCtxCreate_v4", Action::CreateContext),
    row(c"cuCtxCreate_v3", Action::CreateContext),
    row(c"cuCtxCreate_v2", Action::CreateContext),
    row(c"cuCtxCreate", Action::CreateContext),
    end(c"cuCtxDestroy_v2", End::Context),
    end(c"cuCtxDestroy", End::Context),
    row(c"cuDevicePrimaryCtxRetain", Action::RetainPrimary),
    end(c"cuDevicePrimaryCtxRelease_v2", End::ReleasePrimary),
    end(c"cuDevicePrimaryCtxRelease", End::ReleasePrimary),
    end(c"cuDevicePrimaryCtxReset_v2", End::ResetPrimary),
    end(c"cuDevicePrimaryCtxReset", End::ResetPrimary),
    narrow(make(c"cuMemAlloc", Make::Linear(Device))),
    narrow(make(c"cuMemAllocPitch", Make::Pitched)),
    narrow(make(c"cuMemAllocHost", Make::Linear(Pinned))),
    narrow(make(c"cuArrayCreate", Make::Array { has_depth: false, has_levels: false })),
    narrow(make(c"cuArray3DCreate", Make::Array { has_depth: true, has_levels: false })),
    narrow(end(c"cuMemFree", End::Pointer)),
    make(c"cudaMalloc", Make::Linear(Device)),
    make(c"cudaMallocPitch", Make::Pitched),
    make(c"cudaMalloc3D", Make::Volume),
    make(c"cudaMallocManaged", Make::Linear(Managed)),
    end(c"cudaFree", End::Pointer),
    make(c"cudaMallocHost", Make::Linear(Pinned)),
    make(c"cudaHostAlloc", Make::Linear(Pinned)),
    end(c"cudaFreeHost", End::Pointer),
    make(c"cudaHostRegister", Make::Registration),
    end(c"cudaHostUnregister", End::Registration),
    make(c"cudaMallocAsync", Make::Ordered(2)),
    make(c"cudaMallocAsync_ptsz", Make::Ordered(2)),
    make(c"cudaMallocFromPoolAsync", Make::Ordered(3)),
    make(c"cudaMallocFromPoolAsync_ptsz", Make::Ordered(3)),
    make(c"cudaMemPoolImportPointer", Make::Import { is_ordered: true }),
    end(c"cudaFreeAsync", End::Ordered),
    end(c"cudaFreeAsync_ptsz", End::Ordered),
    make(c"cudaIpcOpenMemHandle", Make::Import { is_ordered: false }),
    end(c"cudaIpcCloseMemHandle", End::Pointer),
    make(c"cudaMallocArray", Make::RuntimeArray),
    make(c"cudaMalloc3DArray", Make::RuntimeVolumeArray { has_levels: false }),
    make(c"cudaMallocMipmappedArray", Make::RuntimeVolumeArray { has_levels: true }),
    end(c"cudaFreeArray", End::Array),
    end(c"cudaFreeMipmappedArray", End::Array),
    end(c"cudaDeviceReset", End::ResetPrimary),
];
