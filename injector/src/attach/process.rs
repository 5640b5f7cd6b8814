//! Another process, as `/proc` shows it.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use super::HasLeft;

/// No table that the attacher reads is longer, whatever the process's memory claims.
const MAX_READ_BYTES: u64 = 1 << 30;

/// The fields of a `status` file.
pub struct Status(String);

impl Status {
    pub fn read(path: PathBuf) -> io::Result<Self> {
        Ok(Self(String::from_utf8_lossy(&fs::read(path)?).into()))
    }

    pub fn of(id: impl std::fmt::Display) -> io::Result<Self> {
        Self::read(format!("/proc/{id}/status").into())
    }

    /// Empty if there is no such field.
    pub fn text(&self, name: &str) -> &str {
        self.0.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap_or_default().trim()
    }

    pub fn numbers(&self, name: &str) -> impl Iterator<Item = u32> {
        self.text(name).split_whitespace().map_while(|word| word.parse().ok())
    }

    /// 0 if there is no such field.
    pub fn number(&self, name: &str) -> u32 {
        self.numbers(name).next().unwrap_or(0)
    }

    /// A set of capabilities or signals.
    pub fn bits(&self, name: &str) -> u64 {
        u64::from_str_radix(self.text(name), 16).unwrap_or(0)
    }

    pub fn is_in_state(&self, letters: &str) -> bool {
        self.text("State").starts_with(|letter| letters.contains(letter))
    }

    pub fn has_ended(&self) -> bool {
        self.is_in_state("ZX")
    }
}

/// A line of the `maps` file.
pub struct Mapping {
    pub range: Range<u64>,
    pub is_readable: bool,
    pub is_writable: bool,
    pub is_executable: bool,
    pub is_shared: bool,
    pub offset: u64,
    pub inode: u64,
    pub name: String,
}

impl Mapping {
    fn parse(line: &str) -> Option<Self> {
        let hexadecimal = |text: &str| u64::from_str_radix(text, 16).ok();
        let mut fields = line.splitn(6, ' ');
        let (start, end) = fields.next()?.split_once('-')?;
        let rights = fields.next()?;
        Some(Self {
            range: hexadecimal(start)?..hexadecimal(end)?,
            is_readable: rights.contains('r'),
            is_writable: rights.contains('w'),
            is_executable: rights.contains('x'),
            is_shared: rights.contains('s'),
            offset: hexadecimal(fields.next()?)?,
            inode: fields.nth(1)?.parse().ok()?,
            name: fields.next().unwrap_or_default().trim().trim_end_matches(" (deleted)").into(),
        })
    }

    pub fn file_name(&self) -> &str {
        self.name.rsplit('/').next().unwrap_or_default()
    }
}

/// Where a thread is that sleeps in the kernel.
#[derive(Clone, Copy)]
pub struct Asleep {
    /// Its system call, or -1 if it is in none, as in a page fault.
    pub number: i64,
    #[cfg_attr(target_arch = "x86_64", expect(dead_code))]
    pub first_argument: u64,
    pub stack_pointer: u64,
    pub program_counter: u64,
}

/// The IDs of a process's threads.
pub fn threads_of(pid: u32) -> Vec<u32> {
    let entries = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

pub struct Process {
    pub pid: u32,
    /// A thread that was alive when this was opened. The first one may have ended before the others.
    pub tid: u32,
    /// It stays with the address space that it was opened for, so nothing is ever written after an exec or into a
    /// process that has inherited the ID.
    memory: File,
}

impl Process {
    /// The kernel allows this where it allows `ptrace`.
    pub fn open(pid: u32, tid: u32) -> io::Result<Self> {
        Ok(Self {
            pid,
            tid,
            memory: File::options().read(true).write(true).open(format!("/proc/{pid}/task/{tid}/mem"))?,
        })
    }

    /// One of the process's files in `/proc`.
    pub fn path(&self, name: &str) -> PathBuf {
        self.thread_path(self.tid, name)
    }

    pub fn thread_path(&self, tid: u32, name: &str) -> PathBuf {
        format!("/proc/{}/task/{tid}/{name}", self.pid).into()
    }

    pub fn status(&self) -> io::Result<Status> {
        self.thread_status(self.tid)
    }

    pub fn thread_status(&self, tid: u32) -> io::Result<Status> {
        Status::read(self.thread_path(tid, "status"))
    }

    /// `None` for a thread that is running, or has ended.
    pub fn asleep(&self, tid: u32) -> Option<Asleep> {
        let line = fs::read_to_string(self.thread_path(tid, "syscall")).ok()?;
        let (number, rest) = line.trim().split_once(' ')?;
        let words = rest.split(' ').map(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok());
        let words = words.collect::<Option<Vec<u64>>>()?;
        let &[stack_pointer, program_counter] = words.last_chunk()?;
        Some(Asleep { number: number.parse().ok()?, first_argument: words[0], stack_pointer, program_counter })
    }

    /// In the order of their addresses.
    pub fn mappings(&self) -> io::Result<Vec<Mapping>> {
        Ok(String::from_utf8_lossy(&fs::read(self.path("maps"))?).lines().filter_map(Mapping::parse).collect())
    }

    /// Whether the process has exited or run another program.
    pub fn has_left(&self) -> bool {
        // A bad address is an error, and an address space that is gone is an end of file.
        self.memory.read_at(&mut [0], 0).is_ok_and(|count| count == 0)
    }

    pub fn check_is_there(&self) -> anyhow::Result<()> {
        anyhow::ensure!(!self.has_left(), HasLeft("it has ended, or run another program"));
        Ok(())
    }

    /// Puts a failure down to the process's leaving, if it has left.
    pub fn blame_leaving<T>(&self, outcome: anyhow::Result<T>) -> anyhow::Result<T> {
        outcome.map_err(|error| self.check_is_there().err().unwrap_or(error))
    }

    pub fn read(&self, address: u64, length: u64) -> io::Result<Vec<u8>> {
        let mut bytes = vec![
            0;
            Some(length).filter(|&length| length <= MAX_READ_BYTES).ok_or(io::ErrorKind::InvalidData)?
                as usize
        ];
        self.memory.read_exact_at(&mut bytes, address).map(|()| bytes)
    }

    /// Fills as much of `buffer` as is mapped, and returns that part.
    pub fn read_some<'a>(&self, address: u64, buffer: &'a mut [u8]) -> &'a [u8] {
        let count = self.memory.read_at(buffer, address).unwrap_or(0);
        &buffer[..count]
    }

    pub fn word(&self, address: u64) -> io::Result<u64> {
        let mut bytes = [0; 8];
        self.memory.read_exact_at(&mut bytes, address).map(|()| u64::from_ne_bytes(bytes))
    }

    /// Writes as a debugger does, also into code.
    pub fn write(&self, address: u64, bytes: &[u8]) -> io::Result<()> {
        self.memory.write_all_at(bytes, address)
    }
}
