//! A call that a subscriber has intercepted.

use std::{fmt, io};

use super::event::name_of;
use crate::subscribe::abi;

/// A heap function or mapping system call, before or after it is made. See [`Subscriber::intercept`].
///
/// [`Subscriber::intercept`]: crate::Subscriber::intercept
#[repr(transparent)]
pub struct Call {
    raw: abi::Event,
}

impl Call {
    /// The function, such as `calloc`, or the system call, such as `mremap`.
    pub fn name(&self) -> &'static str {
        // SAFETY: only the dispatcher makes calls, and their names are not paths.
        unsafe { str::from_utf8_unchecked(name_of(&self.raw)) }
    }

    /// Its arguments, in their C order. Those beyond its own mean nothing.
    pub fn arguments(&self) -> [usize; 6] {
        self.raw.arguments
    }

    /// What it returns, once it has been made or an earlier subscriber has settled it.
    pub fn result(&self) -> Option<io::Result<usize>> {
        let abi::Event { settled, result, error, .. } = self.raw;
        (settled != 0).then(|| if error == 0 { Ok(result) } else { Err(io::Error::from_raw_os_error(error)) })
    }

    /// Has it fail with an error number, without being made. `operator new` throws.
    ///
    /// It does nothing to a call that has a result already, or to a free. [`Call::try_fail`] says when that is so.
    pub fn fail(&mut self, errno: i32) {
        if self.raw.settled == 0 {
            self.raw.error = errno.clamp(1, 4095);
            self.raw.settled = 1;
        }
    }

    /// Like [`Call::fail`], but returns whether the call will now fail with that error. It is left as it was if it has
    /// been made already, if an earlier subscriber has settled it, or if it is a free.
    #[must_use = "`fail` is for when the answer does not matter"]
    pub fn try_fail(&mut self, errno: i32) -> bool {
        let can_fail = self.raw.settled == 0 && !self.cannot_fail();
        if can_fail {
            self.fail(errno);
        }
        can_fail
    }

    fn cannot_fail(&self) -> bool {
        match super::dispatcher().additions() {
            Some(_) => self.raw.detail & abi::CANNOT_FAIL != 0,
            // Version 1 has no such flag. Each of its functions that free has one of these words in its name.
            None => ["free", "delete", "dallocx"].iter().any(|word| self.name().contains(word)),
        }
    }

    /// Its arguments, to change before it is made.
    ///
    /// # Safety
    ///
    /// The call must still do all that its caller relies on.
    pub unsafe fn arguments_mut(&mut self) -> &mut [usize; 6] {
        &mut self.raw.arguments
    }

    /// Has it return `result`. If it has not been made yet, it will not be.
    ///
    /// # Safety
    ///
    /// All that the caller will take from this result must be true.
    pub unsafe fn set_result(&mut self, result: usize) {
        self.raw.result = result;
        self.raw.error = 0;
        self.raw.settled = 1;
    }
}

impl fmt::Debug for Call {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}{:#x?} = {:?}", self.name(), self.arguments(), self.result())
    }
}
