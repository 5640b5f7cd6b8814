//! The ranges that are mapped now, as the kernel lists them.

use std::ops::Range;

use rustix::fs::OFlags;
use trace::file::File;

use super::sandbox;

pub struct Existing {
    pub addresses: Range<usize>,
    /// For a System V segment, its ID.
    pub segment: Option<u64>,
}

fn parse(line: &[u8]) -> Option<Existing> {
    let mut fields =
        line.split(|&byte| byte == b' ').filter(|field| !field.is_empty()).map(|field| str::from_utf8(field).ok());
    let (start, end) = fields.next()??.split_once('-')?;
    let inode = fields.nth(3)??.parse().ok()?;
    let path = fields.next().flatten();
    Some(Existing {
        addresses: usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?,
        segment: path.is_some_and(|path| path.starts_with("/SYSV")).then_some(inode),
    })
}

/// The mapped ranges, in the order of their addresses. There are none without `/proc`. It allocates nothing.
pub fn existing() -> impl Iterator<Item = Existing> {
    let file = sandbox::unless_confined(|| File::open(c"/proc/self/maps", OFlags::RDONLY)).ok();
    let mut buffer = [0; 1024];
    let mut unread = 0..0;
    let mut bytes = std::iter::from_fn(move || {
        if unread.is_empty() {
            unread = 0..rustix::io::read(file.as_ref()?, &mut buffer).ok()?;
        }
        unread.next().map(|at| buffer[at])
    });
    std::iter::from_fn(move || {
        // The rest of a long path is of no use here.
        let mut line = [0; 128];
        let mut length = 0;
        for byte in bytes.by_ref().take_while(|&byte| byte != b'\n') {
            line.get_mut(length).into_iter().for_each(|place| *place = byte);
            length += 1;
        }
        parse(&line[..length.min(128)])
    })
}

/// The size of the segment that is attached at `address`, or 0.
pub fn segment_size(address: usize) -> usize {
    let mut ranges = existing().skip_while(|range| range.addresses.start != address);
    let Some(first) = ranges.next().filter(|first| first.segment.is_some()) else { return 0 };
    let continues = |end: usize, next: Existing| {
        if (next.addresses.start, next.segment) == (end, first.segment) { Ok(next.addresses.end) } else { Err(end) }
    };
    ranges.try_fold(first.addresses.end, continues).unwrap_or_else(|end| end) - address
}
