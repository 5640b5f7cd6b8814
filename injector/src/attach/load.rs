//! Has a borrowed thread load the agent with `dlopen`.

use std::ffi::CStr;
use std::io;
use std::mem::offset_of;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, bail, ensure};
use object::read::elf::ElfFile64;
use object::{NativeEndian, Object, ObjectSection, ObjectSymbol};
use protocol::attach::{EXCHANGE, Exchange, PATH_MARK, SERVE};

use super::arch;
use super::borrow::Borrowed;
use super::modules::{Modules, is_glibcs};
use super::process::Process;
use crate::launch::embedded::AGENT;

/// `dlopen` runs on a stack of this size, since the thread's own may have little left.
const STACK_BYTES: u64 = 1 << 20;

/// The functions of the libc that the process has mapped.
pub struct Libc {
    pub restorer: u64,
    mmap: u64,
    munmap: u64,
    syscall: u64,
    errno_location: u64,
    dlopen: u64,
    dlopen_mode: u64,
    /// Before glibc 2.34 it is in a library of its own.
    dlerror: Option<u64>,
}

impl Libc {
    pub fn find(process: &Process, modules: &mut Modules) -> anyhow::Result<Self> {
        /// Has the inner `dlopen` of older versions behave as the public one.
        const RTLD_DLOPEN: u64 = 0x8000_0000;
        let code = || modules.mappings().iter().rev().filter(|mapping| mapping.is_executable);
        let vdso = code().find(|mapping| mapping.name == "[vdso]").map(|mapping| mapping.range.clone());
        let address = code().find(|mapping| is_glibcs(mapping, "libc")).context("it has not loaded glibc")?.range.start;
        let libc = modules.learn(process, address).context("it is for another architecture than the agent")?;
        let function = |name| libc.function(name).with_context(|| format!("its libc has no {name}"));
        let restorer = vdso.into_iter().chain(libc.code()).find_map(|code| {
            let bytes = process.read(code.start, code.end - code.start).ok()?;
            Some(code.start + memchr::memmem::find(&bytes, arch::RESTORER)? as u64)
        });
        let dlopen = libc.function("dlopen");
        // The scope is global as a preloaded library's is, for subscribers and for `__gmon_start__`.
        let mode = (libc::RTLD_NOW | libc::RTLD_GLOBAL) as u64;
        Ok(Self {
            restorer: restorer.context("its libc has no code to return from a signal")?,
            mmap: function("mmap")?,
            munmap: function("munmap")?,
            syscall: function("syscall")?,
            errno_location: function("__errno_location")?,
            dlopen: dlopen.map_or_else(|| function("__libc_dlopen_mode"), Ok)?,
            dlopen_mode: if dlopen.is_some() { mode } else { mode | RTLD_DLOPEN },
            dlerror: libc.function("dlerror"),
        })
    }

    fn map(&self, thread: &mut Borrowed<'_>, bytes: u64, rights: i32) -> anyhow::Result<u64> {
        let flags = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS) as u64;
        let result = thread.call(self.mmap, &[0, bytes, rights as u64, flags, u64::MAX, 0])?.from_kernel;
        checked(result).context("it cannot map memory")
    }
}

fn checked(result: i64) -> io::Result<u64> {
    u64::try_from(result).map_err(|_| io::Error::from_raw_os_error(result.wrapping_neg() as i32))
}

/// The addresses of the agent's symbols.
#[derive(Clone, Copy)]
pub struct Agent {
    pub serve: u64,
    pub exchange: u64,
}

impl Agent {
    /// For a library that is loaded at address 0.
    fn unloaded() -> anyhow::Result<Self> {
        let file = ElfFile64::<NativeEndian>::parse(AGENT)?;
        let symbol =
            |name| file.dynamic_symbols().find(|symbol| symbol.name() == Ok(name)).map(|symbol| symbol.address());
        let (serve, exchange) = symbol(SERVE).zip(symbol(EXCHANGE)).context("this launcher's agent cannot attach")?;
        Ok(Self { serve, exchange })
    }

    fn at(self, bias: u64) -> Self {
        Self { serve: self.serve.wrapping_add(bias), exchange: self.exchange.wrapping_add(bias) }
    }

    /// This launcher's own build of the agent, if the process has it already.
    pub fn find(process: &Process, modules: &mut Modules) -> anyhow::Result<Option<Self>> {
        let file = ElfFile64::<NativeEndian>::parse(AGENT)?;
        let note = file.section_by_name(".note.gnu.build-id").context("this launcher's agent has no build ID")?;
        let id = note.data()?;
        let unloaded = Self::unloaded()?;
        modules.refresh(process)?;
        let copies =
            modules.mappings().iter().filter(|mapping| mapping.offset == 0 && mapping.name.ends_with("libagent.so"));
        let is_this_build =
            |&bias: &u64| process.read(bias + note.address(), id.len() as u64).is_ok_and(|bytes| bytes == id);
        let is_loaded = |agent: &Self| {
            process.word(agent.exchange + offset_of!(Exchange, is_loaded) as u64).is_ok_and(|mark| mark != 0)
        };
        Ok(copies
            .map(|mapping| mapping.range.start)
            .filter(is_this_build)
            .map(|bias| unloaded.at(bias))
            .find(is_loaded))
    }
}

/// The agent's library, and how to get it into the process.
pub struct Library {
    /// If the process cannot open it, it is copied into a file that the process makes in memory.
    path: Option<Vec<u8>>,
    unloaded: Agent,
}

impl Library {
    pub fn new(path: Option<&Path>) -> anyhow::Result<Self> {
        let marked =
            |path: &Path| [PATH_MARK.trim_end_matches('/').as_bytes(), path.as_os_str().as_bytes(), b"\0"].concat();
        Ok(Self { path: path.map(marked), unloaded: Agent::unloaded()? })
    }

    /// If the thread is left in the middle of a call, the memory for that call stays mapped.
    pub fn load(&self, process: &Process, libc: &Libc, thread: &mut Borrowed<'_>) -> anyhow::Result<Agent> {
        let own_stack_top = thread.stack_top;
        let code_bytes = arch::RESULT_RESTORER.len() as u64;
        let code = libc.map(thread, code_bytes, libc::PROT_READ | libc::PROT_EXEC)?;
        process.write(code, arch::RESULT_RESTORER).context("the kernel does not let a debugger write code")?;
        thread.restorer = code;
        let errno = thread.call(libc.errno_location, &[])?.value;
        let saved_errno = process.read(errno, size_of::<i32>() as u64)?;
        let stack = libc.map(thread, STACK_BYTES, libc::PROT_READ | libc::PROT_WRITE)?;
        thread.stack_top = stack + STACK_BYTES;

        let opened = match &self.path {
            Some(path) => open(process, libc, thread, path)?,
            None => open_copy(process, libc, thread)?,
        };

        thread.stack_top = own_stack_top;
        thread.restorer = libc.restorer;
        thread.call(libc.munmap, &[stack, STACK_BYTES])?;
        thread.call(libc.munmap, &[code, code_bytes])?;
        process.write(errno, &saved_errno)?;
        // A handle is a `link_map`, which starts with the library's bias.
        Ok(self.unloaded.at(process.word(opened.context("it cannot load the agent")?)?))
    }
}

/// What came of loading, in a thread that can still make calls: a handle, or why there is none.
type Opened = anyhow::Result<u64>;

fn open(process: &Process, libc: &Libc, thread: &mut Borrowed<'_>, path: &[u8]) -> anyhow::Result<Opened> {
    let path = thread.push(path)?;
    let handle = thread.call(libc.dlopen, &[path, libc.dlopen_mode])?.value;
    let message = match libc.dlerror.filter(|_| handle == 0) {
        Some(dlerror) => thread.call(dlerror, &[])?.value,
        None => 0,
    };
    let explain = || {
        ensure!(handle != 0 || message != 0, "dlopen has failed");
        let mut buffer = [0; 1024];
        match CStr::from_bytes_until_nul(process.read_some(message, &mut buffer)) {
            Ok(text) if handle == 0 => bail!("{}", text.to_string_lossy().replace(PATH_MARK, "/")),
            _ => Some(handle).filter(|&handle| handle != 0).context("dlopen has failed"),
        }
    };
    Ok(explain())
}

fn open_copy(process: &Process, libc: &Libc, thread: &mut Borrowed<'_>) -> anyhow::Result<Opened> {
    if !process.path("root/proc/1").exists() && !process.path("root/proc/self").is_symlink() {
        return Ok(Err(anyhow::anyhow!("it can reach neither the agent's file nor /proc; mount /proc under its root")));
    }
    let name = thread.push(b"libagent.so\0")?;
    let arguments = [libc::SYS_memfd_create as u64, name, libc::MFD_CLOEXEC.into()];
    let descriptor = match checked(thread.call(libc.syscall, &arguments)?.from_kernel) {
        Ok(descriptor) => descriptor,
        Err(error) => return Ok(Err(error).context("memfd_create fails")),
    };
    let opened = match copy_agent(&process.thread_path(thread.tid(), &format!("fd/{descriptor}"))) {
        // The mark also keeps the loader from taking the program's own later use of this number for the agent.
        Ok(()) => open(process, libc, thread, format!("/proc/thread-self{PATH_MARK}fd/{descriptor}\0").as_bytes())?,
        Err(error) => Err(error),
    };
    thread.call(libc.syscall, &[libc::SYS_close as u64, descriptor])?;
    Ok(opened)
}

/// The process is not trusted. It could put any file that it can name under that number, for root to write to.
fn copy_agent(link: &Path) -> anyhow::Result<()> {
    use std::io::Write;
    use std::os::unix::fs::{MetadataExt, OpenOptionsExt};

    let pinned = std::fs::File::options().read(true).custom_flags(libc::O_PATH).open(link)?;
    let own_link = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&pinned));
    let status = pinned.metadata()?;
    let is_new_memfd = std::fs::read_link(&own_link)?.as_os_str().as_bytes().starts_with(b"/memfd:");
    ensure!(
        is_new_memfd && status.is_file() && status.nlink() == 0 && status.len() == 0,
        "it has replaced the agent's file"
    );
    Ok(std::fs::File::options().write(true).open(own_link)?.write_all(AGENT)?)
}
