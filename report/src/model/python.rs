//! What the formats say about Python's objects, its imports and PyTorch's tensors.

use serde_json::{Value, json};
use trace::record::Events;
use trace::tensor::Device;

use crate::summary::{Ledger, Process, Reserved, Summary, TensorFailure, Totals};
use crate::sums::Sums;
use crate::words::size;

/// The part of a ledger that was allocated while a module was being imported.
pub fn imports(sums: &Sums<'_>, ledger: &Ledger) -> Totals {
    let mut sum = Totals::default();
    ledger.stacks().filter(|&(stack, _)| sums.purpose(stack).is_import()).for_each(|(_, totals)| sum.add(&totals));
    sum
}

/// A line for each kind of memory that imports have a share of.
pub fn import_lines(sums: &Sums<'_>) -> Vec<String> {
    let line = |(space, ledger): (&str, &Ledger)| {
        let Totals { peak_bytes, leaked_bytes, .. } = imports(sums, ledger);
        let shares = format!("{} of the peak, {} still held", size(peak_bytes), size(leaked_bytes));
        (peak_bytes > 0).then(|| format!("  {:<7} {shares}", format!("{space}:")))
    };
    let mut lines = Vec::from_iter(sums.summary.spaces().into_iter().filter_map(line));
    if !lines.is_empty() {
        lines.insert(0, "Allocated during imports:".into());
    }
    lines
}

/// Null if the trace has no Python frames.
pub fn imports_as_json(sums: &Sums<'_>) -> Value {
    let part = |(space, ledger): (&'static str, &Ledger)| {
        let Totals { allocations, bytes_allocated, peak_bytes, leaked_bytes, .. } = imports(sums, ledger);
        let totals = json!({
            "allocations": allocations,
            "bytes_allocated": bytes_allocated,
            "peak_bytes": peak_bytes,
            "leaked_bytes": leaked_bytes,
        });
        (space, totals)
    };
    if sums.summary.stacks.has_any_python() { Value::from_iter(sums.summary.spaces().map(part)) } else { Value::Null }
}

/// What these processes have reserved on a device, added up. The CPU has no cache.
pub fn reserved(processes: &[Process], device: Device) -> Option<Reserved> {
    let each = processes.iter().filter_map(|process| process.tensors.reserved.get(&device).copied());
    each.reduce(|sum, one| Reserved {
        peak_bytes: sum.peak_bytes.saturating_add(one.peak_bytes),
        last_bytes: sum.last_bytes.saturating_add(one.last_bytes),
    })
}

/// A line for each device, unless the only one is the CPU.
pub fn tensor_devices(summary: &Summary) -> Vec<String> {
    let line = |(&device, ledger): (&Device, &Ledger)| {
        let Totals { peak_bytes, leaked_bytes, .. } = ledger.whole();
        let reserved = reserved(&summary.processes, device);
        let of = |bytes: Option<u64>| bytes.map(|bytes| format!(" of {} reserved", size(bytes))).unwrap_or_default();
        let peak = size(peak_bytes) + &of(reserved.map(|reserved| reserved.peak_bytes));
        let held = size(leaked_bytes) + &of(reserved.map(|reserved| reserved.last_bytes));
        format!("  {device}: peak {peak}, still held {held}")
    };
    let devices = &summary.tensors.devices;
    if devices.keys().all(|&device| device == Device::CPU) { Vec::new() } else { devices.iter().map(line).collect() }
}

pub fn tensor_failure(
    TensorFailure { size: wanted, device, held_bytes, reserved_bytes, .. }: &TensorFailure,
) -> String {
    let reserved =
        if *device == Device::CPU { String::new() } else { format!(" of {} reserved", size(*reserved_bytes)) };
    format!(
        "out of memory for a tensor of {} on {device}, while tensors held {}{reserved}",
        size(*wanted),
        size(*held_bytes)
    )
}

/// The options that would have shown more of this program.
pub fn suggestions(summary: &Summary) -> Vec<String> {
    let has_torch = summary.stacks.has_module("libc10.so");
    let for_tensors = (has_torch && !summary.has_recorded(Events::TENSOR))
        .then(|| "this program uses PyTorch: --tensors shows which tensors hold its memory".to_owned());
    // Python takes the arenas for its small objects with mmap.
    let is_mostly_mapped = summary.mapped.whole().peak_bytes > summary.heap.whole().peak_bytes.max(16 << 20);
    let for_objects = (summary.stacks.has_any_python() && is_mostly_mapped && !summary.has_recorded(Events::PYTHON))
        .then(|| "Python's small objects show only as mappings: --python-objects gives each its own line".to_owned());
    for_tensors.into_iter().chain(for_objects).collect()
}
