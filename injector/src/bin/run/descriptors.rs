//! Closes the descriptors that the launcher has inherited, so that the other end of a pipe sees the program close it.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, IntoRawFd, OwnedFd, RawFd};

const FIRST_AFTER_STDERR: RawFd = 3;

/// A copy of a descriptor that cannot be taken for a standard stream, even if the launcher was started without one.
pub fn copy_above_stderr(file: impl AsFd) -> io::Result<OwnedFd> {
    Ok(rustix::io::fcntl_dupfd_cloexec(file, FIRST_AFTER_STDERR)?)
}

/// Closes every descriptor but stderr and `keep`, and points stdin and stdout at `/dev/null`.
///
/// # Safety
///
/// Nothing in the process may own any of the descriptors that this closes.
pub unsafe fn release_all_but_stderr(keep: &[OwnedFd]) -> io::Result<()> {
    let mut bounds = Vec::from_iter(keep.iter().map(AsRawFd::as_raw_fd).chain([FIRST_AFTER_STDERR - 1, RawFd::MAX]));
    bounds.sort_unstable();
    for range in bounds.windows(2).map(|pair| pair[0] + 1..pair[1]).filter(|range| !range.is_empty()) {
        // SAFETY: the caller promises that nothing owns these descriptors.
        if unsafe { libc::syscall(libc::SYS_close_range, range.start, range.end - 1, 0) } != 0 {
            // Linux has had `close_range` only since 5.9.
            let names = trace::file::list(c"/proc/self/fd").unwrap_or_default();
            let open = names.iter().filter_map(|name| name.to_str().ok()?.parse().ok());
            // SAFETY: the caller promises that nothing owns these descriptors.
            open.filter(|number| range.contains(number)).for_each(|number| _ = unsafe { libc::close(number) });
        }
    }
    let null = open_null()?;
    rustix::stdio::dup2_stdin(&null)?;
    Ok(rustix::stdio::dup2_stdout(&null)?)
}

/// Points stderr at `/dev/null`.
pub fn release_stderr() -> io::Result<()> {
    Ok(rustix::stdio::dup2_stderr(open_null()?)?)
}

/// Opens `/dev/null`. Any standard stream that is closed gets it too, or else one of the trace's files would later
/// take that number and receive the launcher's messages.
fn open_null() -> io::Result<File> {
    loop {
        let null = File::options().read(true).write(true).open("/dev/null")?;
        if null.as_raw_fd() >= FIRST_AFTER_STDERR {
            return Ok(null);
        }
        let _ = null.into_raw_fd();
    }
}
