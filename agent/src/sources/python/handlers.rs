//! What runs in place of each function of Python's allocator. The context of a call is its row in [`NAMES`].

use std::cell::Cell;
use std::ffi::CStr;

use hook::{Call, Handler};
use trace::record::{Head, Kind};

use crate::record::sample::{self, Sampler};
use crate::record::{self, CallNames, ThreadRecorder, with_recorder};
use crate::sys::foreign;
use crate::sys::settings::settings;
use crate::sys::thread::static_thread_local;

/// For each domain, the functions in the order of `PyMemAllocatorEx`.
const NAMES: [&CStr; 8] = [
    c"PyMem_Malloc",
    c"PyMem_Calloc",
    c"PyMem_Realloc",
    c"PyMem_Free",
    c"PyObject_Malloc",
    c"PyObject_Calloc",
    c"PyObject_Realloc",
    c"PyObject_Free",
];
pub const HANDLERS: [Handler; 4] = [on_malloc, on_calloc, on_realloc, on_free];

pub static CALL_NAMES: CallNames = CallNames::new(NAMES.len(), |row| NAMES[row]);

/// All zeros is a thread that has made no object.
struct Local {
    sampler: Sampler,
    /// Whether it is in a wrapped function. An interpreter that is started again may have its allocators wrapped twice.
    is_in_allocator: Cell<bool>,
}

static_thread_local!(Local, "inject_objects_local");

pub fn after_fork() {
    Local::current().sampler.reseed();
}

/// One call of a wrapped function that is to be recorded.
#[derive(Clone, Copy)]
struct Request<'a> {
    call: &'a Call,
    local: &'static Local,
    stack_depth: usize,
    is_sampled: bool,
}

/// Tells a Python block from the heap block at the same address, among the sampled ones.
fn sample_key(block: usize) -> usize {
    block | 1
}

impl<'a> Request<'a> {
    #[inline(always)]
    fn of(call: &'a Call) -> Option<Self> {
        let settings = settings().filter(|settings| settings.python_objects)?;
        if !foreign::is_native() {
            record::count_foreign();
            return None;
        }
        let local = Some(Local::current()).filter(|local| !local.is_in_allocator.get())?;
        Some(Self { call, local, stack_depth: settings.stack_depth, is_sampled: settings.sample_bytes != 0 })
    }

    #[inline(always)]
    fn forward(self) -> usize {
        self.local.is_in_allocator.set(true);
        // SAFETY: the interpreter made this call, and each handler forwards it once.
        let result = unsafe { self.call.forward() };
        self.local.is_in_allocator.set(false);
        result
    }

    #[inline(always)]
    fn records_new(self, block: usize, size: usize) -> bool {
        block != 0 && (!self.is_sampled || self.local.sampler.samples(sample_key(block), size))
    }

    #[inline(always)]
    fn records_old(self, block: usize) -> bool {
        block != 0 && (!self.is_sampled || sample::forget(sample_key(block)))
    }

    #[inline(always)]
    fn record_new(self, recorder: &mut ThreadRecorder, block: usize, size: usize) {
        let (stack, stamp) = recorder.capture_now(self.call.caller(), self.stack_depth);
        let head = Head::new(Kind::PythonAlloc, CALL_NAMES.id(self.call.context()), 0, stack.0);
        recorder.push([head.0, stamp, block as u64, size as u64]);
    }

    #[inline(always)]
    fn record_old(self, recorder: &mut ThreadRecorder, block: usize, stamp: u64) {
        recorder.push([Head::new(Kind::PythonFree, CALL_NAMES.id(self.call.context()), 0, 0).0, stamp, block as u64]);
    }

    #[inline(always)]
    fn allocate(self, size: usize) -> usize {
        let block = self.forward();
        if self.records_new(block, size) {
            with_recorder(record::Local::current(), |recorder| self.record_new(recorder, block, size));
        }
        block
    }

    /// Unlike `realloc`, a size of 0 does not free the block.
    fn reallocate(self, old: usize, size: usize) -> usize {
        if !self.records_old(old) {
            return self.allocate(size);
        }
        let record = |recorder: &mut ThreadRecorder, before: u64| {
            let new = self.forward();
            if new != 0 {
                self.record_old(recorder, old, before);
            } else if self.is_sampled {
                sample::remember(sample_key(old));
            }
            if self.records_new(new, size) {
                self.record_new(recorder, new, size);
            }
            new
        };
        record::with_recorder_for_release(record::Local::current(), record).unwrap_or_else(|| self.forward())
    }

    #[inline(always)]
    fn free(self, block: usize) -> usize {
        if self.records_old(block) {
            with_recorder(record::Local::current(), |recorder| self.record_old(recorder, block, recorder.now()));
        }
        self.forward()
    }
}

/// Runs `handle`, or only makes the call if that is not to be recorded.
#[inline(always)]
fn serve(call: &Call, handle: impl FnOnce(Request<'_>) -> usize) -> usize {
    // SAFETY: the interpreter made this call.
    Request::of(call).map_or_else(|| unsafe { call.forward() }, handle)
}

unsafe extern "C-unwind" fn on_malloc(call: &Call) -> usize {
    serve(call, |request| request.allocate(call.arguments[1]))
}

unsafe extern "C-unwind" fn on_calloc(call: &Call) -> usize {
    serve(call, |request| request.allocate(call.arguments[1].saturating_mul(call.arguments[2])))
}

unsafe extern "C-unwind" fn on_realloc(call: &Call) -> usize {
    serve(call, |request| request.reallocate(call.arguments[1], call.arguments[2]))
}

unsafe extern "C-unwind" fn on_free(call: &Call) -> usize {
    serve(call, |request| request.free(call.arguments[1]))
}
