//! Every event, one JSON object a line, in time order.

use std::io::{self, Write};

use trace::read::{Event, Image, Leaving, What};
use trace::record::Events;
use trace::record::{Kind, StackId};

use super::named::each_event;
use super::{Options, Out, write_json};
use crate::View;

/// An event's kind and the fields that it has.
#[derive(Default)]
pub(super) struct Fields<'a> {
    pub kind: &'static str,
    pub call: Option<&'a str>,
    pub function: Option<&'a str>,
    pub space: Option<&'static str>,
    pub address: Option<u64>,
    pub size: Option<u64>,
    pub device: Option<u32>,
    pub stream: Option<u64>,
    pub error: Option<u32>,
    pub prot: Option<u8>,
    pub path: Option<&'a [u8]>,
    pub stack: StackId,
}

impl<'a> Fields<'a> {
    /// `None` for what is recorded only so that the rest can be understood.
    pub fn of(image: &'a Image, what: &What<'a>) -> Option<Self> {
        let call_on = |kind, call, address, size| Self {
            kind,
            call: Some(image.call_name(call)),
            address,
            size,
            ..Self::default()
        };
        let (space, modules) = (Some("heap"), Events(image.info.events).contains(Events::MODULE));
        Some(match *what {
            What::Alloc { call, address, size, stack } => {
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
                let trace::gpu::Memory { address, size, space, device, stream, serial, .. } = memory.get();
                let fields = match kind {
                    Kind::GpuAlloc => call_on("alloc", call, Some(address), Some(size)),
                    Kind::GpuFree => call_on("free", call, Some(address), None),
                    _ => Self { error: Some(serial as u32), ..call_on("alloc_failed", call, None, Some(size)) },
                };
                Self { space: Some(space.name()), device, stream, stack, ..fields }
            }
            What::Load(module) if modules => Self { kind: "load", path: Some(&module.path), ..Self::default() },
            What::Unload(module) if modules => Self { kind: "unload", path: Some(&module.path), ..Self::default() },
            What::Enter { callee, resumed: false } => {
                Self { kind: "enter", function: Some(&callee.function.name), ..Self::default() }
            }
            // The calls that a process dies in stay open.
            What::Leave { how: Leaving::Ended, .. } if image.ending.is_sudden() => return None,
            What::Leave { callee, how } if how != Leaving::Suspended => {
                Self { kind: "exit", function: Some(&callee.function.name), ..Self::default() }
            }
            _ => return None,
        })
    }

    /// Writes the object, except for its stack and closing brace.
    fn open(&self, out: &mut impl Write, image: &Image, event: &Event<'_>) -> io::Result<()> {
        let Event { time_ns, tid, .. } = event;
        write!(out, r#"{{"kind":"{}","time_ns":{time_ns},"pid":{},"tid":{tid}"#, self.kind, image.info.pid)?;
        image.info.rank.map_or(Ok(()), |rank| write!(out, r#","rank":{rank}"#))?;
        let path = self.path.map(String::from_utf8_lossy);
        for (key, text) in [
            (r#","call":"#, self.call),
            (r#","space":"#, self.space),
            (r#","path":"#, path.as_deref()),
            (r#","function":"#, self.function),
        ] {
            if let Some(text) = text {
                out.write_all(key.as_bytes())?;
                write_json(out, text)?;
            }
        }
        self.address.map_or(Ok(()), |address| write!(out, r#","addr":"{address:#x}""#))?;
        self.size.map_or(Ok(()), |size| write!(out, r#","size":{size}"#))?;
        self.device.map_or(Ok(()), |device| write!(out, r#","device":{device}"#))?;
        self.stream.map_or(Ok(()), |stream| write!(out, r#","stream":"{stream:#x}""#))?;
        self.error.map_or(Ok(()), |error| write!(out, r#","error":{error}"#))?;
        self.prot.map_or(Ok(()), |prot| write!(out, r#","prot":{prot}"#))
    }
}

pub fn write(view: &View, options: &Options, out: &mut Out<'_>) -> io::Result<Vec<String>> {
    each_event(view, options, |image, event, names| {
        let Some(fields) = Fields::of(image, &event.what).filter(|_| view.filter.covers(event)) else { return Ok(()) };
        fields.open(out, image, event)?;
        let frames =
            if options.stacks { names.frames(names.stacks.find(event.image, fields.stack)) } else { Vec::new() };
        if !frames.is_empty() {
            out.write_all(br#","stack":"#)?;
            write_json(out, &frames)?;
        }
        out.write_all(b"}\n")
    })
}
