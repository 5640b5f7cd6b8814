//! Where memory is, as the structures of CUDA and HIP say it.

use trace::gpu::{Space, Vendor};

use super::request::read;

const LOCATION_DEVICE: usize = 1;
/// Memory of a device that the process cannot see.
const LOCATION_INVISIBLE: usize = 5;
/// A part of a device, whose number is in the low byte.
const LOCATION_DOMAIN: usize = 6;
const ALLOCATION_MANAGED: usize = 2;

#[derive(Clone, Copy)]
pub struct Place {
    pub space: Space,
    pub device: Option<u32>,
}

impl Place {
    pub fn on_device(device: Option<u32>) -> Self {
        Self { space: Space::Device, device }
    }

    /// From the address of a `CUmemLocation`, and a `CUmemAllocationType`.
    pub fn of_location(location: usize, allocation_type: usize) -> Self {
        let place = match [0, 4].map(|offset| read(location.wrapping_add(offset), 4)) {
            [LOCATION_DEVICE, device] => Self::on_device(Some(device as u32)),
            [LOCATION_DOMAIN, device] => Self::on_device(Some(device as u32 & 0xff)),
            [LOCATION_INVISIBLE, _] => Self::on_device(None),
            _ => Self { space: Space::Pinned, device: None },
        };
        // The location of managed memory is only the one that it prefers.
        if allocation_type == ALLOCATION_MANAGED { Self { space: Space::Managed, ..place } } else { place }
    }

    /// From the address of a pool's properties. They begin with the type of allocation, the types of handle, and the
    /// location.
    pub fn of_pool(properties: usize) -> Self {
        Self::of_location(properties.wrapping_add(8), read(properties, 4))
    }

    /// From the address of a physical allocation's properties, which begin as a pool's do.
    pub fn of_physical(vendor: Vendor, properties: usize) -> Self {
        // Early in HIP 5 they began with a byte for compression, always 0, and then the location.
        if vendor == Vendor::Amd && read(properties, 4) & 0xff == 0 {
            return Self::of_location(properties.wrapping_add(4), 0);
        }
        Self::of_pool(properties)
    }
}
