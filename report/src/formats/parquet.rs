//! A Parquet table with a row for each event. Its dictionaries store each stack once in a group of rows.

use std::io;
use std::sync::Arc;

use foldhash::HashMap;
use parquet::basic::{Compression, Encoding};
use parquet::data_type::{ByteArray, ByteArrayType, Int64Type};
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;

use super::{Options, Out};
use crate::View;
use crate::model::events::{Names, each_event};
use crate::model::fields::Fields;
use crate::model::values;
use crate::stacks::Stack;
use crate::stopwatch::Stopwatches;

const NUMBERS: [&str; 13] = [
    "time_ns",
    "pid",
    "tid",
    "rank",
    "addr",
    "size",
    "device",
    "stream",
    "error",
    "prot",
    "stack_id",
    "line",
    "off_cpu_ns",
];
const TEXTS: [&str; 13] = [
    "kind",
    "host",
    "call",
    "space",
    "path",
    "function",
    "file",
    "stack",
    "device_type",
    "vendor",
    "args",
    "result",
    "thread_name",
];
const GROUP_ROWS: usize = 1 << 17;

#[derive(Default)]
struct Column<T> {
    /// The values that are not null.
    values: Vec<T>,
    /// Parquet's definition levels: for each row, 1 if it has a value.
    levels: Vec<i16>,
}

impl<T> Column<T> {
    fn push(&mut self, value: Option<T>) {
        self.levels.push(value.is_some().into());
        self.values.extend(value);
    }
}

#[derive(Default)]
struct Group {
    texts: [Column<ByteArray>; TEXTS.len()],
    numbers: [Column<i64>; NUMBERS.len()],
}

impl Group {
    fn write(self, file: &mut SerializedFileWriter<&mut Out<'_>>) -> parquet::errors::Result<()> {
        let mut group = file.next_row_group()?;
        let mut texts = self.texts.into_iter();
        let mut numbers = self.numbers.into_iter();
        while let Some(mut column) = group.next_column()? {
            if let Some(Column { values, levels }) = texts.next() {
                column.typed::<ByteArrayType>().write_batch(&values, Some(&levels), None)?;
            } else if let Some(Column { values, levels }) = numbers.next() {
                column.typed::<Int64Type>().write_batch(&values, Some(&levels), None)?;
            }
            column.close()?;
        }
        group.close().map(drop)
    }
}

/// The function, file and line of the user's innermost frame, and all the functions, a line each.
fn describe(stack: Stack, names: &mut Names) -> ([Option<ByteArray>; 3], Option<u32>) {
    let frames = names.symbols.of_stack_to_root(&names.stacks, stack);
    let Some(own) = names.symbols.blamed_frame(&names.stacks, stack) else { return Default::default() };
    let all = Vec::from_iter(frames.iter().map(|frame| frame.function.as_str())).join("\n");
    ([Some(&own.function), own.file.as_ref(), Some(&all)].map(|text| text.map(|text| text.as_str().into())), own.line)
}

fn as_text(value: serde_json::Value) -> ByteArray {
    value.to_string().into_bytes().into()
}

pub fn write(view: &View, options: &Options, out: &mut Out<'_>) -> io::Result<Vec<String>> {
    let columns = [
        TEXTS.map(|name| format!("optional binary {name} (STRING);")).concat(),
        NUMBERS.map(|name| format!("optional int64 {name};")).concat(),
    ];
    let schema = parse_message_type(&format!("message events {{ {} }}", columns.concat()))?;
    let properties =
        WriterProperties::builder().set_compression(Compression::SNAPPY).set_dictionary_page_size_limit(64 << 20);
    let properties = properties
        .set_column_dictionary_enabled("time_ns".into(), false)
        .set_column_encoding("time_ns".into(), Encoding::DELTA_BINARY_PACKED);
    let mut file = SerializedFileWriter::new(out, Arc::new(schema), Arc::new(properties.build()))?;
    let mut group = Group::default();
    let mut stacks = HashMap::default();
    let mut strings = HashMap::<Vec<u8>, ByteArray>::default();
    let mut watches = Stopwatches::default();
    let warnings = each_event(view, options, |image, event, names| {
        let lap = watches.observe(event);
        let Some(fields) = Fields::of(image, &event.what).filter(|_| view.filter.covers(event)) else { return Ok(()) };
        let stack = names.stacks.find(event.image, fields.stack);
        let ([function, source, frames], line) = stacks.entry(stack).or_insert_with(|| describe(stack, names)).clone();
        let mut shared = |text: &[u8]| {
            strings.get(text).cloned().unwrap_or_else(|| {
                strings.entry(text.into()).or_insert((*String::from_utf8_lossy(text)).into()).clone()
            })
        };
        let own = [
            Some(fields.kind.as_bytes()),
            Some(&image.info.host),
            fields.call.map(str::as_bytes),
            fields.space.map(str::as_bytes),
            fields.path,
        ];
        let rest = [
            fields.function.map(|name| shared(name.as_bytes())).or(function),
            source,
            frames,
            fields.device_type.map(|name| shared(name.as_bytes())),
            fields.vendor.map(|name| shared(name.as_bytes())),
            fields.arguments.map(|arguments| as_text(values::arguments_as_json(arguments))),
            fields.result.and_then(|result| result.result()).map(|result| as_text(values::as_json(&result))),
            names.thread(event).map(|name| shared(name.as_bytes())),
        ];
        group
            .texts
            .iter_mut()
            .zip(own.map(|text| text.map(&mut shared)).into_iter().chain(rest))
            .for_each(|(column, text)| column.push(text));
        let wide = |number: Option<u32>| number.map(u64::from);
        let numbers = [
            Some(event.time_ns),
            wide(Some(image.info.pid)),
            wide(Some(event.tid)),
            wide(image.info.rank),
            fields.address,
            fields.size,
            wide(fields.device),
            fields.stream,
            wide(fields.error),
            fields.prot.map(u64::from),
            wide(Some(stack.0).filter(|&id| id != 0)),
            wide(line),
            Some(lap.off_cpu_ns).filter(|&nanoseconds| nanoseconds > 0),
        ];
        group
            .numbers
            .iter_mut()
            .zip(numbers)
            .for_each(|(column, number)| column.push(number.map(|number| number as i64)));
        if group.numbers[0].levels.len() == GROUP_ROWS {
            std::mem::take(&mut group).write(&mut file)?;
        }
        Ok(())
    })?;
    group.write(&mut file).and_then(|()| file.close())?;
    Ok(warnings)
}
