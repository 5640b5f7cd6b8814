//! Code that serves the common calls ahead of a handler, before the vector registers have been saved.

use crate::{Call, arch};

/// What a shortcut has done.
#[repr(C)]
pub struct FastPathResult {
    /// What the handler would have returned.
    result: usize,
    is_done: usize,
}

impl From<Option<usize>> for FastPathResult {
    /// `None` leaves the call to the handler.
    #[inline(always)]
    fn from(result: Option<usize>) -> Self {
        let Some(result) = result else {
            crate::cold_path();
            return Self { result: 0, is_done: 0 };
        };
        Self { result, is_done: 1 }
    }
}

/// Such code, or none. Since it may never run, the handler must be able to serve every call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct FastPath(usize);

impl FastPath {
    /// `code`, if its instructions keep to the general registers and call nothing. The compiler makes no promise
    /// of that, so they are looked at.
    pub fn checked(code: unsafe extern "C" fn(&Call) -> FastPathResult) -> Self {
        // SAFETY: it is a function in memory.
        if unsafe { arch::can_be_shortcut(code as usize) } { Self(code as usize) } else { Self::default() }
    }
}
