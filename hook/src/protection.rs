//! Writes to memory that is not writable.

use std::ops::Range;
use std::sync::Mutex;

use rustix::mm::{self, MprotectFlags};

use crate::{Refusal, page_size};

/// A larger part of code is not made writable as a whole, since the kernel would count all of it as memory that is in use.
const MAX_KEPT_BYTES: usize = 4 << 20;
/// Within [`with_code_kept_writable`], the parts of code that are writable.
static KEPT_WRITABLE: Mutex<Option<Vec<Range<usize>>>> = Mutex::new(None);
pub const CODE: MprotectFlags = MprotectFlags::READ.union(MprotectFlags::EXEC);

/// # Safety
///
/// The pages must keep every permission that they are used with.
unsafe fn protect(range: &Range<usize>, flags: MprotectFlags) -> Result<(), Refusal> {
    let start = range.start & !(page_size() - 1);
    // SAFETY: no access to the pages can start to fault.
    unsafe { mm::mprotect(start as *mut _, range.end - start, flags) }.map_err(Refusal::System)
}

/// Runs `write` while `range` is writable, and then gives its pages back their `protection`.
/// They stay readable and executable throughout.
///
/// # Safety
///
/// The pages must have that protection now, and nobody else may be changing it.
pub unsafe fn unprotected<T>(
    range: Range<usize>,
    protection: MprotectFlags,
    write: impl FnOnce() -> T,
) -> Result<T, Refusal> {
    if protection.contains(MprotectFlags::WRITE) {
        return Ok(write());
    }
    // SAFETY: the pages keep every permission that they had, so no access to them can start to fault.
    let set = |flags| unsafe { protect(&range, flags) };
    set(protection | MprotectFlags::WRITE)?;
    let result = write();
    // A failure is ignored: the write has happened, and an error would tell the caller that it has not.
    let _ = set(protection);
    Ok(result)
}

/// [`unprotected`], for a `range` in a `part` of code that may be written to again soon.
///
/// # Safety
///
/// As for that, with all of the part.
pub unsafe fn unprotected_within<T>(
    part: Range<usize>,
    range: Range<usize>,
    protection: MprotectFlags,
    write: impl FnOnce() -> T,
) -> Result<T, Refusal> {
    let can_keep =
        protection == CODE && part.len() <= MAX_KEPT_BYTES && part.start <= range.start && range.end <= part.end;
    if let Ok(mut kept) = KEPT_WRITABLE.try_lock()
        && let Some(parts) = kept.as_mut()
    {
        // SAFETY: the pages keep every permission that they had.
        if can_keep && !parts.contains(&part) && unsafe { protect(&part, CODE | MprotectFlags::WRITE) }.is_ok() {
            parts.push(part.clone());
        }
        if can_keep && parts.contains(&part) {
            return Ok(write());
        }
        // The pages are about to lose the permission that those parts count on.
        // SAFETY: they had this protection before they were kept writable.
        parts.extract_if(.., |kept| shares_page(kept, &range)).for_each(|kept| _ = unsafe { protect(&kept, CODE) });
    }
    // SAFETY: the caller vouches for the protection.
    unsafe { unprotected(range, protection, write) }
}

fn shares_page(one: &Range<usize>, other: &Range<usize>) -> bool {
    let pages = |range: &Range<usize>| range.start / page_size()..range.end.div_ceil(page_size());
    pages(one).start < pages(other).end && pages(other).start < pages(one).end
}

/// Runs `patch`, and gives the code that it has written to its protection back only at the end. That saves two system
/// calls for each write, and leaves the process with fewer mappings.
///
/// # Safety
///
/// Meanwhile, no module may be unloaded, and nobody else may change the protection of code.
pub unsafe fn with_code_kept_writable(patch: impl FnOnce()) {
    let replace = |parts| KEPT_WRITABLE.try_lock().ok().and_then(|mut kept| std::mem::replace(&mut *kept, parts));
    replace(Some(Vec::new()));
    patch();
    // SAFETY: the pages had this protection before.
    replace(None).iter().flatten().for_each(|part| _ = unsafe { protect(part, CODE) });
}
