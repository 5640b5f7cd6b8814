//! Keeps what a search of a module's code for far jumps has found, for later processes. Without that, each would read all
//! the code of libc, and of any library that has an allocator.
//!
//! The results are in a folder beside `libagent.so`, which only a launcher makes. A file there is words: a checksum of the
//! others, a hash of what was searched for, and each jump's source and target in the module.

use hook::symbols::Function;
use hook::{Jump, JumpSearch, JumpTargets, MappedFile, Module};
use protocol::handoff::JUMP_CACHE_FOLDER;
use rustix::fs::{OFlags, Stat};
use trace::file::{File, check_size_limit, read_small};

use crate::record::modules::modules;
use crate::sys::lock::Held;
use crate::sys::sandbox;
use crate::sys::word_map::mix;

/// Less code than this is searched about as quickly as a file is read.
const LEAST_CODE_BYTES: usize = 256 << 10;
/// A search for more functions is one of a kind.
const MAX_FUNCTIONS: usize = 256;
const MAX_FILE_BYTES: usize = 1 << 20;
/// The folder never has more files than this: a search replaces an earlier one that has the same name.
const FILES: u64 = 4096;

fn hash(words: impl IntoIterator<Item = u64>) -> u64 {
    words.into_iter().fold(0, mix)
}

fn encode(key: u64, jumps: &[Jump], bias: usize) -> Vec<u8> {
    let places = jumps.iter().flat_map(|jump| [jump.source, jump.target]).map(|at| at.wrapping_sub(bias) as u64);
    let words = Vec::from_iter([key].into_iter().chain(places));
    [hash(words.iter().copied())].iter().chain(&words).flat_map(|word| word.to_ne_bytes()).collect()
}

/// The jumps in a file, unless it is of another search or is not whole.
fn decode(key: u64, bytes: &[u8], bias: usize) -> Option<Vec<Jump>> {
    let words = Vec::from_iter(bytes.as_chunks().0.iter().copied().map(u64::from_ne_bytes));
    let (&[checksum, stated_key], places) = words.split_first_chunk()?;
    let jump = |pair: &[u64; 2]| {
        let [source, target] = pair.map(|at| (at as usize).wrapping_add(bias));
        Jump { source, target }
    };
    (stated_key == key && checksum == hash(words[1..].iter().copied()))
        .then(|| places.as_chunks().0.iter().map(jump).collect())
}

/// A build ID would not do: many files have none, and a tool that rewrites a file may leave it alone.
fn key(module: &Module, file: &MappedFile, search: &JumpSearch<'_>) -> u64 {
    let Stat { st_dev, st_ino, st_size, st_mtime, st_mtime_nsec, st_ctime, st_ctime_nsec, .. } = file.status;
    let version = [st_dev, st_ino, st_size as u64, st_mtime as u64, st_mtime_nsec, st_ctime as u64, st_ctime_nsec];
    hash(version.into_iter().chain(search.starts().map(|start| start.wrapping_sub(module.bias()) as u64)))
}

fn far_jumps(held: Held<'_>, module: &Module, search: &JumpSearch<'_>) -> Option<Vec<Jump>> {
    let agent = modules(held).iter().find(|loaded| loaded.is_agent)?.description.path().to_owned();
    let folder = agent.with_file_name(JUMP_CACHE_FOLDER);
    // Whoever can write to that folder can also replace the library, as long as it is the user's alone.
    let status = rustix::fs::stat(&folder).ok()?;
    (status.st_uid == rustix::process::geteuid().as_raw() && status.st_mode & 0o077 == 0).then_some(())?;
    let file = module.file().filter(|file| module.has_headers_of(file))?;
    let key = key(module, &file, search);
    let path = folder.join(format!("{:03x}", key % FILES));
    let mut buffer = vec![0; rustix::fs::stat(&path).map_or(0, |kept| MAX_FILE_BYTES.min(kept.st_size as usize))];
    if let Some(jumps) = read_small(&path, &mut buffer).ok().and_then(|bytes| decode(key, bytes, module.bias())) {
        return Some(jumps);
    }
    let jumps = search.far_jumps_in_file(&file)?;
    let bytes = encode(key, &jumps, module.bias());
    if bytes.len() <= MAX_FILE_BYTES && check_size_limit(|| Ok(bytes.len() as u64)).is_ok() {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC | OFlags::NOFOLLOW;
        let _ = File::open(&path, flags).and_then(|file| rustix::io::write(&file, &bytes));
    }
    Some(jumps)
}

/// The jumps that go near the `functions` of a module, which are to be patched.
pub fn jump_targets(held: Held<'_>, module: &Module, functions: impl IntoIterator<Item = Function>) -> JumpTargets {
    let search = JumpSearch::new(module, functions);
    let is_worth_keeping = (1..=MAX_FUNCTIONS).contains(&search.starts().len())
        && module.code().map(<[u8]>::len).sum::<usize>() >= LEAST_CODE_BYTES;
    let known = is_worth_keeping.then(|| sandbox::unless_confined(|| Ok(far_jumps(held, module, &search))));
    search.finish(known.and_then(Result::ok).flatten())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_counts_only_if_it_is_whole_and_of_the_same_search() {
        let bytes =
            encode(7, &[Jump { source: 0x1100, target: 0x1200 }, Jump { source: 0x1300, target: 0xff0 }], 0x1000);
        let moved = [Jump { source: 0x5100, target: 0x5200 }, Jump { source: 0x5300, target: 0x4ff0 }];
        assert!(decode(7, &bytes, 0x5000).is_some_and(|jumps| jumps == moved));
        assert!(decode(8, &bytes, 0x5000).is_none());
        assert!((0..bytes.len()).all(|length| decode(7, &bytes[..length], 0x5000).is_none()));
    }
}
