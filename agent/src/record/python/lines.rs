//! Decodes a code object's table of lines.

use super::layout::LineTable;

/// The line of each instruction of a code object.
pub struct Lines {
    first_line: u32,
    /// The offset at which each run of instructions starts, in bytes, and its line. 0 is no line.
    runs: Vec<(u32, u32)>,
}

/// A signed number in groups of six bits, lowest first. Bit 6 of a byte says that another follows.
fn signed_varint(bytes: &[u8]) -> i32 {
    let length = bytes.iter().take(5).take_while(|&byte| byte & 0x40 != 0).count() + 1;
    let value = bytes.iter().take(length).rev().fold(0u32, |value, byte| value << 6 | u32::from(byte & 0x3f));
    if value & 1 == 0 { (value >> 1) as i32 } else { -((value >> 1) as i32) }
}

impl Lines {
    pub fn decode(format: LineTable, table: &[u8], first_line: u32) -> Self {
        let mut lines = Self { first_line, runs: Vec::new() };
        let mut offset = 0u32;
        let mut line = first_line;
        // Moves the line by `change`, or has no line if that is `None`, for the next `bytes` of code.
        let mut add_run = |change: Option<i32>, bytes: u32| {
            line = line.wrapping_add_signed(change.unwrap_or(0));
            let run = (offset, change.map_or(0, |_| line));
            if bytes > 0 && lines.runs.last().is_none_or(|last| last.1 != run.1) {
                lines.runs.push(run);
            }
            offset = offset.saturating_add(bytes);
        };
        let pairs = table.as_chunks().0.iter().map(|&[bytes, change]| (u32::from(bytes), change.cast_signed()));
        match format {
            // Each change comes after its bytes, and the last line goes on to the end.
            LineTable::Increments => {
                let last = pairs.fold(0, |change, (bytes, next)| {
                    add_run(Some(change), bytes);
                    next.into()
                });
                add_run(Some(last), 1);
            }
            LineTable::Ranges => {
                pairs.for_each(|(bytes, change)| add_run((change != i8::MIN).then_some(change.into()), bytes));
            }
            // Only an entry's first byte has its top bit set. It holds the entry's form, and its length in instructions.
            LineTable::Locations => {
                for entry in table.chunk_by(|_, next| next & 0x80 == 0) {
                    let change = match entry[0] >> 3 & 15 {
                        0..=9 => Some(0),
                        form @ 10..=12 => Some(i32::from(form) - 10),
                        13 | 14 => Some(signed_varint(&entry[1..])),
                        _ => None,
                    };
                    add_run(change, 2 * (u32::from(entry[0] & 7) + 1));
                }
            }
        }
        lines
    }

    /// The line of the instruction at an offset in bytes, which is negative before the first has begun.
    pub fn at(&self, offset: i64) -> u32 {
        let begun = self.runs.partition_point(|&(start, _)| i64::from(start) <= offset);
        self.runs[..begun].last().map_or(self.first_line, |&(_, line)| line)
    }
}
