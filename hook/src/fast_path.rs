//! Code that serves the common calls ahead of a handler, before the vector registers have been saved.

use crate::{Call, arch};

/// Whether a fast path has served a call, and with what result.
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

/// A fast path, or none. Since it may never run, the handler must be able to serve every call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct FastPath(usize);

impl FastPath {
    /// `code`, if it uses only the general registers and calls nothing. The compiler does not promise that, so the
    /// instructions are decoded to check it.
    pub fn checked(code: unsafe extern "C" fn(&Call) -> FastPathResult) -> Self {
        // SAFETY: `code` is a function pointer, so a function starts there.
        if unsafe { arch::can_be_fast_path(code as usize) } { Self(code as usize) } else { Self::default() }
    }
}
