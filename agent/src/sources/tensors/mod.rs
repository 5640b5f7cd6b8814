//! The memory that PyTorch's allocators hand to tensors.
//!
//! A device's caching allocator tells PyTorch's profiler of each block, whether or not that is on. The CPU's allocator does
//! so only while the profiler runs, so there the two functions that get and free its memory are hooked.

use std::collections::BTreeSet;
use std::ffi::CStr;

use hook::symbols::Exports;
use hook::{Call, Handler, Hook, Import, Threads};
use trace::record::{Head, Kind};
use trace::tensor::{Device, Storage};

use crate::loader::{self, Source, patcher};
use crate::record::modules::LoadedModule;
use crate::record::{self, CallNames, with_recorder};
use crate::sys::foreign;
use crate::sys::lock::{Guarded, Held};
use crate::sys::settings::settings;

/// A function of libc10.
struct Row {
    name: &'static CStr,
    /// Its mangled names, of which the newest version's comes first.
    symbols: &'static [&'static str],
    handler: Handler,
    /// Whether tensors are missed without it, and not only failures.
    is_needed: bool,
}

const ROWS: &[Row] = &[
    Row { name: c"c10::alloc_cpu", symbols: &["_ZN3c109alloc_cpuEm"], handler: on_cpu_alloc, is_needed: true },
    Row { name: c"c10::free_cpu", symbols: &["_ZN3c108free_cpuEPv"], handler: on_cpu_free, is_needed: true },
    Row {
        name: c"c10::alloc_cpu",
        symbols: &["_ZN3c1025ProfiledCPUMemoryReporter11OutOfMemoryEm"],
        handler: on_cpu_failure,
        is_needed: false,
    },
    Row {
        name: c"c10::CachingAllocator",
        symbols: &[
            "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE",
            "_ZN3c1027reportMemoryUsageToProfilerEPvlllNS_6DeviceE",
        ],
        handler: on_device_change,
        is_needed: true,
    },
    Row {
        name: c"c10::CachingAllocator",
        symbols: &[
            "_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE",
            "_ZN3c1027reportOutOfMemoryToProfilerElllNS_6DeviceE",
        ],
        handler: on_device_failure,
        is_needed: false,
    },
];

static CALL_NAMES: CallNames = CallNames::new(ROWS.len(), |row| ROWS[row].name);
/// The rows whose function could not be patched, and is hooked at its imports.
static UNPATCHED: Guarded<BTreeSet<usize>> = Guarded::new(BTreeSet::new());

pub struct Tensors;

impl Source for Tensors {
    fn name(&self) -> &'static str {
        "tensors"
    }

    fn is_wanted(&self) -> bool {
        settings().is_some_and(|settings| settings.tensors)
    }

    fn call_names(&self) -> Option<&'static CallNames> {
        Some(&CALL_NAMES)
    }

    fn patch(&self, held: Held<'_>, loaded: &LoadedModule, threads: Threads) {
        if !self.is_wanted() {
            return;
        }
        let exports = Exports::of(&loaded.module);
        let found = Vec::from_iter(ROWS.iter().map(|row| row.symbols.iter().find_map(|name| exports.function(name))));
        if found.iter().all(Option::is_none) {
            return;
        }
        let jump_targets = loader::jump_targets(held, &loaded.module, found.iter().flatten().copied());
        for ((index, row), function) in ROWS.iter().enumerate().zip(found) {
            let hook = Hook::new(row.handler, index);
            // SAFETY: the function is the module's, was scanned, and has the signature that its mangled name says.
            let attach =
                |function| unsafe { patcher(held).attach(&loaded.module, function, &jump_targets, hook, threads) };
            let obstacle = match function.map(attach) {
                Some(Ok(_)) => continue,
                Some(Err(refusal)) => {
                    UNPATCHED.borrow_mut(held).insert(index);
                    format!("{refusal}; only calls through imports are seen")
                }
                None => "this version of PyTorch does not have it".into(),
            };
            if row.is_needed {
                let symbol = row.symbols[0];
                record::mark_incomplete(
                    held,
                    format!("cannot patch {symbol} in {}, because {obstacle}", loaded.path()),
                );
            }
        }
    }

    fn reset(&self, held: Held<'_>) {
        UNPATCHED.borrow_mut(held).clear();
    }

    fn hooks_imports(&self, held: Held<'_>) -> bool {
        !UNPATCHED.borrow(held).is_empty()
    }

    fn import_hook(&self, held: Held<'_>, import: &Import<'_>) -> Option<Hook> {
        let is_imported = |index: &usize| ROWS[*index].symbols.iter().any(|symbol| symbol.as_bytes() == import.name);
        UNPATCHED.borrow(held).iter().copied().find(is_imported).map(|index| Hook::new(ROWS[index].handler, index))
    }
}

fn record(call: &Call, kind: Kind, storage: Storage) {
    let Some(settings) = settings().filter(|settings| settings.tensors) else { return };
    if !foreign::is_native() {
        return record::count_foreign();
    }
    with_recorder(record::Local::current(), |recorder| {
        let depth = if kind == Kind::TensorFree { 0 } else { settings.stack_depth };
        let (stack, stamp) = recorder.capture_now(call.caller(), depth);
        let [a, b, c, d] = storage.to_words();
        recorder.push([Head::new(kind, CALL_NAMES.id(call.context()), 4, stack.0).0, stamp, a, b, c, d]);
    });
}

fn on_cpu(address: usize, size: usize) -> Storage {
    Storage { address: address as u64, size: size as u64, device: Device::CPU, reserved_bytes: 0 }
}

/// `void *alloc_cpu(size_t)`, which throws if it fails.
unsafe extern "C-unwind" fn on_cpu_alloc(call: &Call) -> usize {
    // SAFETY: the program made this call.
    let block = unsafe { call.forward() };
    if block != 0 {
        record(call, Kind::TensorAlloc, on_cpu(block, call.arguments[0]));
    }
    block
}

/// `void free_cpu(void *)`.
unsafe extern "C-unwind" fn on_cpu_free(call: &Call) -> usize {
    if call.arguments[0] != 0 {
        record(call, Kind::TensorFree, on_cpu(call.arguments[0], 0));
    }
    // SAFETY: the program made this call.
    unsafe { call.forward() }
}

/// `void ProfiledCPUMemoryReporter::OutOfMemory(size_t)`.
unsafe extern "C-unwind" fn on_cpu_failure(call: &Call) -> usize {
    record(call, Kind::TensorFailed, on_cpu(0, call.arguments[1]));
    // SAFETY: the program made this call.
    unsafe { call.forward() }
}

/// `void reportMemoryUsageToProfiler(void *, int64_t change, size_t allocated, size_t reserved, Device)`. The allocator calls it
/// with its own lock held, so the events of one device are in order.
unsafe extern "C-unwind" fn on_device_change(call: &Call) -> usize {
    let [address, change, _, reserved, device, _] = call.arguments.map(|argument| argument as u64);
    let change = change.cast_signed();
    let device = Device::from_bits(device as u16);
    if device.kind != Device::CPU.kind && change != 0 {
        let kind = if change > 0 { Kind::TensorAlloc } else { Kind::TensorFree };
        record(call, kind, Storage { address, size: change.unsigned_abs(), device, reserved_bytes: reserved });
    }
    // SAFETY: the program made this call.
    unsafe { call.forward() }
}

/// `void reportOutOfMemoryToProfiler(int64_t size, size_t allocated, size_t reserved, Device)`.
unsafe extern "C-unwind" fn on_device_failure(call: &Call) -> usize {
    let [size, _, reserved, device, ..] = call.arguments.map(|argument| argument as u64);
    let device = Device::from_bits(device as u16);
    if device.kind != Device::CPU.kind {
        record(call, Kind::TensorFailed, Storage { address: 0, size, device, reserved_bytes: reserved });
    }
    // SAFETY: the program made this call.
    unsafe { call.forward() }
}
