//! Reads a call's arguments and results, as its row describes them.

use hook::Call;
use trace::gpu::{Memory, Space, Vendor};

use super::place::Place;
use super::table::{Action, Allocation, Row};
use super::tracker::{Block, Name};
use super::{arrays, driver};

/// A call to a function of CUDA or HIP.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub call: &'a Call,
    pub row: &'static Row,
}

/// What has been found out about an allocation before its call.
#[derive(Clone, Copy)]
pub struct Known {
    pub stream: Option<usize>,
    /// Where the pool is that it names.
    pub pool: Option<Place>,
    pub hip_device: Option<u32>,
}

/// A field of 4 or 8 bytes. A failed call may have been given any pointer.
pub fn read(address: usize, bytes: usize) -> usize {
    // SAFETY: it is readable.
    let load = || unsafe {
        if bytes == 4 {
            (address as *const u32).read_unaligned() as usize
        } else {
            (address as *const usize).read_unaligned()
        }
    };
    if hook::is_readable(address) && hook::is_readable(address + bytes - 1) { load() } else { 0 }
}

impl Request<'_> {
    fn width(self) -> usize {
        if self.row.is_narrow { 4 } else { 8 }
    }

    /// A size or a device pointer.
    pub fn argument(self, index: usize) -> usize {
        self.call.arguments[index] & usize::MAX >> (64 - 8 * self.width())
    }

    /// The stream in an argument, unless it is being captured: the call then only adds a node to a graph.
    pub fn stream_unless_capturing(self, index: usize) -> Option<usize> {
        let stream = self.call.arguments[index];
        let is_per_thread = self.row.is_per_thread();
        let named = if stream == 0 && is_per_thread { driver::PER_THREAD_STREAM } else { stream };
        (!driver::is_capturing(self.row.vendor(), stream, is_per_thread)).then_some(named)
    }

    fn driver_array_bytes(self, has_depth: bool, has_levels: bool) -> usize {
        let [_, descriptor, levels, ..] = self.call.arguments;
        let sizes = 2 + usize::from(has_depth);
        let size = |index: usize| {
            if index < sizes { read(descriptor.wrapping_add(index * self.width()), self.width()) } else { 0 }
        };
        let field = |index: usize| read(descriptor.wrapping_add(sizes * self.width() + 4 * index), 4);
        let levels = if has_levels { levels as u32 } else { 1 };
        let flags = if has_depth { field(2) } else { 0 };
        arrays::bytes([0, 1, 2].map(size), arrays::element_bits(field(0), field(1)), levels as usize, flags)
    }

    /// The size that it asks for, or with its `result` the one that it has got.
    fn size(self, allocation: Allocation, result: Option<usize>) -> usize {
        let [first, second, third, fourth, fifth, _] = self.call.arguments;
        let channel_bits = || (0..4).map(|channel| read(second.wrapping_add(4 * channel), 4)).sum();
        match allocation {
            Allocation::Linear(_) | Allocation::Ordered { .. } | Allocation::Registration | Allocation::Physical => {
                self.argument(1)
            }
            Allocation::Pitched => {
                result.map_or(self.argument(2), |_| read(second, self.width())).saturating_mul(self.argument(3))
            }
            Allocation::Volume => {
                let ([width, height, depth], _) = self.call.by_value(1);
                result.map_or(width, |_| read(first + 8, 8)).saturating_mul(height).saturating_mul(depth)
            }
            Allocation::Import { .. } => {
                result.and_then(|pointer| driver::size_at(self.row.vendor(), pointer)).unwrap_or(0)
            }
            Allocation::Array { has_depth, has_levels } => self.driver_array_bytes(has_depth, has_levels),
            Allocation::RuntimeArray => arrays::bytes([third, fourth, 0], channel_bits(), 1, fifth),
            Allocation::RuntimeVolumeArray { has_levels } => {
                let (extent, next) = self.call.by_value(2);
                let levels = if has_levels { self.call.arguments[next] as u32 } else { 1 };
                arrays::bytes(
                    extent,
                    channel_bits(),
                    levels as usize,
                    self.call.arguments[next + usize::from(has_levels)],
                )
            }
        }
    }

    /// The device that a call of HIP will allocate on, unless its arguments name another.
    pub fn hip_device(self, stream: Option<usize>) -> Option<u32> {
        (self.row.vendor() == Vendor::Amd).then_some(())?;
        stream.and_then(driver::device_of_hip_stream).or_else(|| driver::current_device(Vendor::Amd))
    }

    /// The pool that it names, if it names one.
    pub fn pool(self, allocation: Allocation) -> Option<usize> {
        (allocation == Allocation::Ordered { has_pool: true }).then_some(self.call.arguments[2])
    }

    /// Where its block is. That has an `address` if the call has succeeded.
    fn place(self, allocation: Allocation, known: Known, address: Option<usize>) -> Place {
        let vendor = self.row.vendor();
        let device = || if vendor == Vendor::Amd { known.hip_device } else { driver::current_device(vendor) };
        match (allocation, known.pool, address) {
            (_, Some(pool), _) => pool,
            (Allocation::Linear(space), ..) => Place { space, device: device() },
            (Allocation::Registration, ..) => Place { space: Space::Pinned, device: device() },
            (Allocation::Physical, ..) => Place::of_physical(vendor, self.call.arguments[2]),
            (Allocation::Ordered { .. } | Allocation::Import { .. }, _, Some(address)) if vendor == Vendor::Nvidia => {
                let space = driver::space_of(address);
                Place { space, device: driver::device_of(address).filter(|_| space != Space::Pinned) }
            }
            _ => Place::on_device(device()),
        }
    }

    /// The block that it has made, or would have made if it had not failed.
    pub fn block(self, allocation: Allocation, known: Known, succeeded: bool) -> Block {
        let first = self.call.arguments[0];
        let vendor = self.row.vendor();
        let result = succeeded.then(|| match allocation {
            Allocation::Registration => first,
            Allocation::Linear(Space::Device) | Allocation::Pitched => read(first, self.width()),
            _ => read(first, 8),
        });
        let address = result.unwrap_or(0);
        let Place { space, device } = self.place(allocation, known, result);
        let name = match allocation {
            Allocation::Registration => Name::Registration(address),
            Allocation::Physical => Name::Handle(address),
            Allocation::Array { .. } | Allocation::RuntimeArray | Allocation::RuntimeVolumeArray { .. } => {
                Name::Array(address)
            }
            _ => Name::Pointer(address),
        };
        let is_handle = matches!(name, Name::Handle(_) | Name::Array(_));
        let stream = known.stream.map(|stream| stream as u64);
        let memory = Memory {
            address: address as u64,
            size: self.size(allocation, result) as u64,
            space,
            device,
            stream,
            is_handle,
            is_imported: matches!(allocation, Allocation::Import { .. }),
            vendor,
            serial: 0,
        };
        let outlives_contexts = matches!(
            allocation,
            Allocation::Ordered { .. } | Allocation::Physical | Allocation::Import { is_ordered: true }
        );
        // HIP has one context for each device.
        let current = || (vendor == Vendor::Nvidia).then(driver::current_context).flatten().unwrap_or(0);
        let context = (!outlives_contexts).then(current);
        Block { name, memory, context, references: 1 }
    }

    /// Makes the call, and returns as it does.
    ///
    /// # Safety
    ///
    /// The program must have made it.
    pub unsafe fn forward(self) -> usize {
        // SAFETY: the program made this call. Only the two kinds named here take a structure by value.
        unsafe {
            match self.row.action {
                Action::Allocate(Allocation::Volume | Allocation::RuntimeVolumeArray { .. }) => {
                    self.call.forward_with_stack::<3>()
                }
                Action::Allocate(Allocation::Import { is_ordered: false }) => self.call.forward_with_stack::<8>(),
                _ => self.call.forward(),
            }
        }
    }
}
