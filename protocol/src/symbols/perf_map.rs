//! `/tmp/perf-PID.map`, in which a runtime names the code that it generates.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use trace::message::Module;

use super::saved::is_since;

/// The module that stands for all the generated code of a process, whose image began at `began_ns`. Its map is newer than
/// `oldest_ns`.
pub fn module(pid: u32, began_ns: u64, oldest_ns: u64) -> Module {
    // The same address means other code in another process, so each has an ID of its own.
    let build_id = [began_ns, pid.into()].map(u64::to_le_bytes).concat();
    Module { path: format!("/tmp/perf-{pid}.map").into(), build_id, modified_ns: oldest_ns, ..Module::default() }
}

/// Whether a module is one of those.
pub fn is_map(module: &Module) -> bool {
    module.path.starts_with(b"/tmp/perf-") && module.path.ends_with(b".map")
}

/// Whether a file can be the map of a process that started at this time: not one that an earlier process with the same ID
/// has left, and not another user's.
pub fn is_current(file: &rustix::fs::Stat, start_ns: u64) -> bool {
    let user = rustix::process::geteuid();
    is_since(file.st_mtime, file.st_mtime_nsec, start_ns)
        && (user.is_root() || [0, user.as_raw()].contains(&file.st_uid))
}

/// The line that names some bytes of code.
pub fn line(start: u64, size: u64, name: &[u8]) -> Vec<u8> {
    [format!("{start:x} {size:x} ").as_bytes(), name, b"\n"].concat()
}

/// A line's addresses and name. It is `START SIZE NAME`, with the numbers in hexadecimal.
pub fn parse(line: &[u8]) -> Option<(Range<u64>, &[u8])> {
    let mut rest = line.trim_ascii();
    let mut number = || {
        let (digits, after) = rest.split_at(rest.iter().position(u8::is_ascii_whitespace)?);
        rest = after.trim_ascii_start();
        u64::from_str_radix(str::from_utf8(digits).ok()?.trim_start_matches("0x"), 16).ok()
    };
    let start = number()?;
    let end = start.checked_add(number()?)?;
    Some((start..end, rest))
}

/// The lines of a map that name some addresses. Where code has replaced other code, the later line counts.
pub struct UsedLines<'a> {
    addresses: &'a BTreeSet<u64>,
    names: BTreeMap<u64, Vec<u8>>,
}

impl<'a> UsedLines<'a> {
    /// None yet.
    pub fn new(addresses: &'a BTreeSet<u64>) -> Self {
        Self { addresses, names: BTreeMap::new() }
    }

    /// Takes the map's next line.
    pub fn add(&mut self, line: &[u8]) {
        if let Some((range, name)) = parse(line) {
            self.names.extend(self.addresses.range(range).map(|&address| (address, name.into())));
        }
    }

    /// A map with a line for each address that has a name.
    pub fn into_map(self) -> Vec<u8> {
        self.names.into_iter().flat_map(|(address, name)| line(address, 1, &name)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_runtimes_lines_are_read_and_the_last_one_counts() {
        let addresses = BTreeSet::from([0x1008, 0x2000, 0x3000]);
        let mut used = UsedLines::new(&addresses);
        let map = "1000 10 JS:~old a.js:1\n0x0000000000002000 0x0000000000000008 int A.b(int, long)\r\n\
            junk\n\nffffffffffffffff 9 wraps\n2ff0 10 before\n1004  8  JS:*new a.js:1";
        map.split('\n').for_each(|line| used.add(line.as_bytes()));
        assert_eq!(used.into_map(), b"1008 1 JS:*new a.js:1\n2000 1 int A.b(int, long)\n");
    }
}
