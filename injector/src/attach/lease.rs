//! The attacher's side of the [`Lease`].

use std::fs::{self, File};
use std::io;
use std::mem::MaybeUninit;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use libc::pthread_mutex_t;
use protocol::attach::Lease;
use rustix::mm::{self, MapFlags, ProtFlags};
use trace::folder::Folder;

/// Keeps processes recording until it is dropped, or its thread dies. It cannot leave that thread.
pub struct Holder {
    /// In a shared mapping that is never unmapped.
    mutex: *mut pthread_mutex_t,
    path: PathBuf,
}

impl Holder {
    /// Makes the lease of a trace, and takes it.
    pub fn create(folder: &Folder) -> io::Result<Self> {
        let path = Lease::path(folder);
        // The processes of a killed attacher may still have the old one mapped.
        let _ = fs::remove_file(&path);
        let mut file = File::options().read(true).write(true).create_new(true).mode(0o600).open(&path)?;
        io::Write::write_all(&mut file, &[0; size_of::<pthread_mutex_t>()])?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the mapping is new, and the file has room for a mutex. The attributes are initialized before they are used.
        unsafe {
            let mutex =
                mm::mmap(std::ptr::null_mut(), size_of::<pthread_mutex_t>(), access, MapFlags::SHARED, &file, 0)?
                    .cast();
            let mut attributes = MaybeUninit::uninit();
            libc::pthread_mutexattr_init(attributes.as_mut_ptr());
            libc::pthread_mutexattr_setpshared(attributes.as_mut_ptr(), libc::PTHREAD_PROCESS_SHARED);
            libc::pthread_mutexattr_setrobust(attributes.as_mut_ptr(), libc::PTHREAD_MUTEX_ROBUST);
            match libc::pthread_mutex_init(mutex, attributes.as_ptr()) | libc::pthread_mutex_lock(mutex) {
                0 => Ok(Self { mutex, path }),
                error => Err(io::Error::from_raw_os_error(error)),
            }
        }
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        // SAFETY: the mutex is initialized. Being robust, it refuses a thread that does not hold it.
        unsafe { libc::pthread_mutex_unlock(self.mutex) };
        let _ = fs::remove_file(&self.path);
    }
}
