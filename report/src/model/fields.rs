//! One event, as the formats that list events show it.

use std::fmt;

use trace::read::{Image, Leaving, What};
use trace::record::{Events, Kind, StackId};
use trace::tensor::Storage;
use trace::values::Values;

use super::values::{invocation, outcome};
use crate::words::printable;

/// An event's kind and the fields that it has.
#[derive(Default)]
pub struct Fields<'a> {
    pub kind: &'static str,
    pub call: Option<&'a str>,
    pub function: Option<&'a str>,
    pub arguments: Option<Values<'a>>,
    pub result: Option<Values<'a>>,
    pub space: Option<&'static str>,
    pub address: Option<u64>,
    pub size: Option<u64>,
    pub device: Option<u32>,
    pub vendor: Option<&'static str>,
    pub device_type: Option<&'static str>,
    pub stream: Option<u64>,
    pub error: Option<u32>,
    pub prot: Option<u8>,
    pub path: Option<&'a [u8]>,
    pub stack: StackId,
}

impl<'a> Fields<'a> {
    /// Returns `None` for an event that only helps to read the others, such as the definition of a stack.
    pub fn of(image: &'a Image, what: &What<'a>) -> Option<Self> {
        let call_on = |kind, call, address, size| Self {
            kind,
            call: Some(image.call_name(call)),
            address,
            size,
            ..Self::default()
        };
        let space = Some("heap");
        let modules = image.info.has_recorded(Events::MODULE);
        Some(match *what {
            What::Alloc { call, address, size, stack, .. } => {
                Self { space, stack, ..call_on("alloc", call, Some(address), Some(size)) }
            }
            What::Free { call, address } => Self { space, ..call_on("free", call, Some(address), None) },
            What::AllocFailed { call, size, stack } => {
                Self { space, stack, ..call_on("alloc_failed", call, None, Some(size)) }
            }
            What::Map { call, address, size, stack, .. } => {
                Self { stack, ..call_on("map", call, Some(address), Some(size)) }
            }
            What::Unmap { call, address, size, .. } => call_on("unmap", call, Some(address), Some(size)),
            What::Protect { call, address, size, prot } => {
                Self { prot: Some(prot), ..call_on("protect", call, Some(address), Some(size)) }
            }
            What::Gpu { kind, call, memory, stack } => {
                let trace::gpu::Memory { address, size, device, stream, vendor, serial, .. } = memory.get();
                let fields = match kind {
                    Kind::GpuAlloc => call_on("alloc", call, Some(address), Some(size)),
                    Kind::GpuFree => call_on("free", call, Some(address), None),
                    _ => Self { error: Some(serial as u32), ..call_on("alloc_failed", call, None, Some(size)) },
                };
                let space = Some(memory.get().space_name());
                Self { space, vendor: Some(vendor.name()), device, stream, stack, ..fields }
            }
            What::PythonAlloc { call, address, size, stack } => {
                Self { space: Some("python"), stack, ..call_on("alloc", call, Some(address), Some(size)) }
            }
            What::PythonFree { call, address } => {
                Self { space: Some("python"), ..call_on("free", call, Some(address), None) }
            }
            What::Tensor { kind, call, storage, stack } => {
                let Storage { address, size, device, .. } = Storage::from_words(storage);
                let fields = match kind {
                    Kind::TensorAlloc => call_on("alloc", call, Some(address), Some(size)),
                    Kind::TensorFree => call_on("free", call, Some(address), None),
                    _ => call_on("alloc_failed", call, None, Some(size)),
                };
                let device_type = Some(device.kind_name());
                Self { space: Some("tensor"), device: device.index.map(u32::from), device_type, stack, ..fields }
            }
            What::Load(module) if modules => Self { kind: "load", path: Some(&module.path), ..Self::default() },
            What::Unload(module) if modules => Self { kind: "unload", path: Some(&module.path), ..Self::default() },
            What::Enter { callee, resumed: false, arguments, .. } => Self {
                kind: "enter",
                function: Some(&callee.function.name),
                arguments: arguments.copied(),
                ..Self::default()
            },
            // The calls that a process dies in stay open.
            What::Leave { how: Leaving::Ended, .. } if image.ending.is_sudden() => return None,
            What::Leave { callee, how, result, .. } if how != Leaving::Suspended => {
                Self { kind: "exit", function: Some(&callee.function.name), result: result.copied(), ..Self::default() }
            }
            _ => return None,
        })
    }
}

impl fmt::Display for Fields<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, call, function, arguments, result, address, size, device, error, prot, path, .. } = *self;
        out.write_str(kind)?;
        function
            .map_or(Ok(()), |name| write!(out, " {}{}", invocation(name, arguments, usize::MAX), outcome(result)))?;
        call.map(str::as_bytes).or(path).map_or(Ok(()), |name| write!(out, " {}", printable(name)))?;
        address.map_or(Ok(()), |address| write!(out, " {address:#x}"))?;
        size.map_or(Ok(()), |size| write!(out, " size {size}"))?;
        device.map_or(Ok(()), |device| write!(out, " device {device}"))?;
        error.map_or(Ok(()), |error| write!(out, " error {error}"))?;
        prot.map_or(Ok(()), |prot| write!(out, " prot {prot}"))
    }
}
