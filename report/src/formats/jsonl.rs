//! Every event, one JSON object a line, in time order.

use std::io::{self, Write};

use trace::read::{Event, Image};
use trace::values::Values;

use super::{Options, Out, write_json};
use crate::View;
use crate::model::events::each_event;
use crate::model::fields::Fields;
use crate::model::values;
use crate::stopwatch::Stopwatches;

/// Writes the object, except for its stack and closing brace.
fn write_fields(
    out: &mut impl Write,
    fields: &Fields<'_>,
    image: &Image,
    event: &Event<'_>,
    off_cpu_ns: u64,
) -> io::Result<()> {
    let Event { time_ns, tid, .. } = event;
    write!(out, r#"{{"kind":"{}","time_ns":{time_ns},"pid":{},"tid":{tid}"#, fields.kind, image.info.pid)?;
    image.info.rank.map_or(Ok(()), |rank| write!(out, r#","rank":{rank}"#))?;
    if off_cpu_ns > 0 {
        write!(out, r#","off_cpu_ns":{off_cpu_ns}"#)?;
    }
    let path = fields.path.map(String::from_utf8_lossy);
    for (key, text) in [
        (r#","call":"#, fields.call),
        (r#","space":"#, fields.space),
        (r#","vendor":"#, fields.vendor),
        (r#","device_type":"#, fields.device_type),
        (r#","path":"#, path.as_deref()),
        (r#","function":"#, fields.function),
    ] {
        if let Some(text) = text {
            out.write_all(key.as_bytes())?;
            write_json(out, text)?;
        }
    }
    if let Some(arguments) = fields.arguments {
        out.write_all(br#","args":"#)?;
        write_json(out, &values::arguments_as_json(arguments))?;
    }
    if let Some(result) = fields.result.and_then(Values::result) {
        out.write_all(br#","result":"#)?;
        write_json(out, &values::as_json(&result))?;
        if values::is_cut(&result) {
            out.write_all(br#","result_truncated":true"#)?;
        }
    }
    fields.address.map_or(Ok(()), |address| write!(out, r#","addr":"{address:#x}""#))?;
    fields.size.map_or(Ok(()), |size| write!(out, r#","size":{size}"#))?;
    fields.device.map_or(Ok(()), |device| write!(out, r#","device":{device}"#))?;
    fields.stream.map_or(Ok(()), |stream| write!(out, r#","stream":"{stream:#x}""#))?;
    fields.error.map_or(Ok(()), |error| write!(out, r#","error":{error}"#))?;
    fields.prot.map_or(Ok(()), |prot| write!(out, r#","prot":{prot}"#))
}

pub fn write(view: &View, options: &Options, out: &mut Out<'_>) -> io::Result<Vec<String>> {
    let mut watches = Stopwatches::default();
    each_event(view, options, |image, event, names| {
        let lap = watches.observe(event);
        let Some(fields) = Fields::of(image, &event.what).filter(|_| view.filter.covers(event)) else { return Ok(()) };
        write_fields(out, &fields, image, event, lap.off_cpu_ns)?;
        if let Some(name) = names.thread(event) {
            out.write_all(br#","thread_name":"#)?;
            write_json(out, name)?;
        }
        let stack = names.stacks.find(event.image, fields.stack);
        let frames = if options.stacks { names.frames(stack) } else { Vec::new() };
        if !frames.is_empty() {
            out.write_all(br#","stack":"#)?;
            write_json(out, &frames)?;
            if names.symbols.cut(&names.stacks, stack).is_some() {
                out.write_all(br#","stack_truncated":true"#)?;
            }
        }
        out.write_all(b"}\n")
    })
}
