//! What a handler knows about the function that it stands in for.

use std::ffi::CStr;
use std::ops::Range;
use std::sync::atomic::AtomicUsize;

use hook::symbols::Function;
use hook::{Call, Handler, Hook, Preserve};
use trace::record::Events;
use trace::record::{CallId, Owner};

use super::clear::{self, UsableSize};
use super::functions::{self, CALL_NAMES, FUNCTIONS, Quirk, Shape, Size};
use super::handlers::{allocate, free, reallocate};
use super::local::Local;
use super::{fast_path, quirks};
use crate::record::modules::LoadedModule;
use crate::record::{sample, scan};
use crate::sys::lock::Held;
use crate::sys::settings::settings;

/// Which alignment a function promises.
#[derive(Clone, Copy)]
enum Alignment {
    Usual,
    /// The one in this argument.
    At(usize),
    /// The one in this argument, for the address at the offset that is in the next.
    WithOffset(usize),
    /// Its logarithm is in the low six bits of this argument, which has jemalloc's flags.
    InFlags(usize),
    Page,
}

impl Alignment {
    fn of(symbol: &str, shape: Shape) -> Self {
        let after_size = match shape.size() {
            Some(Size::At(index) | Size::Product(_, index)) => index + 1,
            _ => return Self::Usual,
        };
        let has = |parts: &[&str]| parts.iter().any(|part| symbol.contains(part));
        match () {
            () if has(&["posix_memalign", "align_val_t"]) => Self::At(1),
            () if has(&["memalign", "aligned_alloc"]) => Self::At(0),
            () if has(&["aligned_at", "aligned_offset"]) => Self::WithOffset(after_size),
            () if has(&["aligned"]) => Self::At(after_size),
            () if has(&["allocx"]) => Self::InFlags(after_size),
            () if has(&["valloc"]) => Self::Page,
            () => Self::Usual,
        }
    }
}

/// `module` comes first, so that the fast path gets a reference to it without an addition.
#[repr(C)]
pub struct Target {
    /// The addresses of the module that defines the function.
    pub module: Range<usize>,
    pub call: CallId,
    pub name: &'static [u8],
    pub shape: Shape,
    pub quirk: Quirk,
    address: usize,
    /// Where to make a deferred free, so that it is an event: this function, or for a
    /// reallocation the free of its family.
    pub free: AtomicUsize,
    /// Whether its calls go into the trace, and with how many frames.
    pub records: bool,
    pub stack_depth: usize,
    pub is_sampled: bool,
    /// Whether the process is to be scanned for leaks. Only then is there a `usable_size`.
    pub is_scanned: bool,
    pub usable_size: Option<UsableSize>,
    /// Whether it fails by an exception.
    pub may_throw: bool,
    /// Whether its callers may keep values in any register.
    pub keeps_registers: bool,
    alignment: Alignment,
    in_libc: bool,
}

impl Target {
    /// The hook for a row of [`FUNCTIONS`]. `quirk` stands in for the row's.
    pub fn hook(
        held: Held<'_>,
        row: usize,
        quirk: Quirk,
        loaded: &LoadedModule,
        function: Function,
        preserve: Preserve,
    ) -> (&'static Self, Hook) {
        let functions::Function { symbol, name, shape, .. } = &FUNCTIONS[row];
        let records = settings().is_some_and(|settings| settings.caught_events().contains(Events::HEAP));
        let is_sampled = settings().is_some_and(|settings| settings.sample_bytes != 0);
        let is_scanned = records && scan::is_wanted();
        let usable_size = is_scanned.then(|| clear::usable_size_for(held, symbol, loaded)).flatten();
        let handler: Handler = match shape {
            _ if matches!(quirk, Quirk::InPlace | Quirk::InPlaceReturningSize) => quirks::resize_in_place,
            _ if quirk == Quirk::WholeHeap => quirks::destroy_heap,
            Shape::Allocate(Size::At(0)) if records && !is_sampled && !is_scanned => fast_path::allocate,
            Shape::Free if records && !is_sampled => fast_path::free,
            Shape::Allocate(_) | Shape::AllocateInto(_) => allocate,
            Shape::Reallocate(..) => reallocate,
            Shape::Free => free,
        };
        let target = &*Box::leak(Box::new(Self {
            call: CALL_NAMES.id(row),
            name: name.to_bytes(),
            shape: *shape,
            quirk,
            address: function.address,
            free: AtomicUsize::new(0),
            records,
            is_sampled,
            is_scanned,
            usable_size,
            stack_depth: settings().map_or(0, |settings| settings.stack_depth),
            may_throw: (symbol.starts_with("_Zn") || symbol.contains("_new")) && !symbol.contains("nothrow"),
            keeps_registers: preserve == Preserve::Everything,
            alignment: Alignment::of(symbol, *shape),
            module: loaded.module.range(),
            in_libc: loaded.owner == Owner::Libc,
        }));
        (target, Hook { preserve, ..Hook::new(handler, std::ptr::from_ref(target) as usize) })
    }

    #[inline(always)]
    pub fn of(call: &Call) -> &'static Self {
        // SAFETY: `hook` made the context of every call that reaches a heap handler.
        unsafe { &*(call.context() as *const Self) }
    }

    /// Whether the trace gets a block that `call` has returned, or its failure.
    #[inline(always)]
    pub fn records_new(&self, call: &Call, block: usize) -> bool {
        self.records
            && (!self.is_sampled || block == 0 || Local::current().sampler.samples(block, self.size(call, block)))
    }

    /// Whether the trace gets the free of a block.
    #[inline(always)]
    pub fn records_old(&self, block: usize) -> bool {
        self.records && block != 0 && (!self.is_sampled || sample::forget(block))
    }

    /// Whether libc's allocator made `call` for itself, as when it empties the cache of a thread that
    /// ends. The rest of libc calls through a slot, so that a program can replace the allocator.
    #[inline(always)]
    pub fn is_internal_to_libc(&self, call: &Call) -> bool {
        // SAFETY: libc's code is readable.
        self.module.contains(&call.caller().return_address) && self.in_libc && unsafe { call.is_direct(self.address) }
    }

    /// The block that `call` frees or replaces, or 0.
    #[inline(always)]
    pub fn old_block(&self, call: &Call) -> usize {
        match self.shape {
            Shape::Free => call.arguments[0],
            // SAFETY: the function itself reads that pointer, unless it is null.
            Shape::Reallocate(..) if self.quirk == Quirk::ThroughPointer => unsafe {
                (call.arguments[0] as *const usize).as_ref().copied().unwrap_or(0)
            },
            Shape::Reallocate(index, _) => call.arguments[index % 6],
            _ => 0,
        }
    }

    /// Whether it stores the new block through its first argument, and returns 0 or an error number.
    #[inline(always)]
    pub fn returns_error(&self) -> bool {
        matches!(self.shape, Shape::AllocateInto(_)) || self.quirk == Quirk::ThroughPointer
    }

    /// The block that `call` has produced, given its `result`; or 0.
    #[inline(always)]
    pub fn new_block(&self, call: &Call, result: usize) -> usize {
        match self.returns_error() {
            // SAFETY: the function has just stored a pointer there.
            true if result as i32 == 0 => unsafe { *(call.arguments[0] as *const usize) },
            true => 0,
            false => result,
        }
    }

    /// The block that the program still has after `call` has failed, or 0.
    #[inline(always)]
    pub fn kept_block(&self, call: &Call) -> usize {
        if self.quirk == Quirk::FreesOnFailure { 0 } else { self.old_block(call) }
    }

    /// The size of the block that `call` frees, or 0 if the function is not told it.
    #[inline(always)]
    pub fn freed_size(&self, call: &Call) -> usize {
        if self.quirk == Quirk::Sized { call.arguments[1] } else { 0 }
    }

    /// The offset in the new block that `call` wants aligned.
    pub fn aligned_offset(&self, call: &Call) -> usize {
        if let Alignment::WithOffset(index) = self.alignment { call.arguments[index + 1] } else { 0 }
    }

    /// An alignment that satisfies `call`.
    pub fn alignment(&self, call: &Call) -> usize {
        match self.alignment {
            Alignment::Usual => 1,
            Alignment::At(index) | Alignment::WithOffset(index) => call.arguments[index],
            Alignment::InFlags(index) => 1 << (call.arguments[index] & 63),
            Alignment::Page => hook::page_size(),
        }
    }

    /// The size that `call` asked for. It has returned `block`.
    #[inline(always)]
    pub fn size(&self, call: &Call, block: usize) -> usize {
        let argument = |index: usize| call.arguments.get(index).copied().unwrap_or(0);
        match self.shape.size() {
            Some(Size::At(index)) => argument(index),
            Some(Size::Product(count, each)) => argument(count).saturating_mul(argument(each)),
            // SAFETY: the function has returned a string.
            Some(Size::OfString) if block != 0 => unsafe { CStr::from_ptr(block as *const _) }.count_bytes() + 1,
            // SAFETY: the function has returned a string of 16-bit units.
            Some(Size::OfWideString) if block != 0 => unsafe { quirks::wide_string_bytes(block as *const u16) },
            Some(Size::OfString | Size::OfWideString) | None => 0,
        }
    }
}
