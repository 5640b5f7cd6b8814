//! Warnings about figures that the recorded events cannot support, though none of those events is missing.

use trace::read::Image;
use trace::record::Events;
use trace::tensor::Device;

use crate::summary::{Ledger, OUTER_SPACES, Summary};
use crate::words::size;

/// The families of events that hold memory, each with its name for people and its name for `--events`.
pub const MEMORY_FAMILIES: [(Events, &str, &str); 3] =
    [(Events::HEAP, "the heap", "heap"), (Events::MAP, "mappings", "map"), (Events::GPU, "GPU memory", "gpu")];

/// A margin of error is this many standard deviations, or more.
const DEVIATIONS: f64 = 3.0;
/// An estimate is rough if its margin is more than this share of it.
const ROUGH_SHARE: f64 = 0.2;

/// How far the peak of a sampled heap may be from the true one.
fn peak_margin(heap: &Ledger, interval_bytes: f64) -> f64 {
    // A sampled block of `size` bytes adds size / chance to the estimate. For each estimated byte that is a variance
    // of size * (1 - chance) / chance, where the chance is 1 - exp(-size / interval).
    let stack_variances = heap.stacks().map(|(_, totals)| {
        let mean_size = (totals.bytes_allocated as f64 / totals.allocations as f64).max(1.0);
        totals.peak_bytes as f64 * mean_size / (mean_size / interval_bytes).exp_m1()
    });
    // One interval's worth of blocks may well have had no sample at all.
    let variance = stack_variances.sum::<f64>() + interval_bytes * interval_bytes;
    // Each time that the heap is replaced, the estimate is drawn afresh, and the peak is the highest of those draws.
    let whole = heap.whole();
    let draws = (whole.bytes_allocated as f64 / whole.peak_bytes.max(1) as f64).max(1.0);
    (2.0 * draws.ln()).sqrt().max(DEVIATIONS) * variance.sqrt()
}

/// A warning if the heap was sampled too sparsely for its peak to be trusted.
pub fn rough_peak(summary: &Summary) -> Option<String> {
    let margin = peak_margin(&summary.heap, summary.sample_bytes()? as f64);
    let peak_bytes = summary.heap.whole().peak_bytes;
    (summary.has_recorded(Events::HEAP) && margin > peak_bytes as f64 * ROUGH_SHARE).then(|| {
        let peak = size(peak_bytes);
        let margin = size(margin as u64);
        format!("the heap's peak of {peak} rests on few samples, and may be off by {margin}; a smaller --sample helps")
    })
}

/// A warning if tensors were asked for, and those that the program has cannot have been seen.
pub fn unseen_tensors(summary: &Summary) -> Option<String> {
    let has_gpu_tensors = summary.tensors.devices.keys().any(|&device| device != Device::CPU);
    let is_on_gpu = summary.stacks.has_module("libc10_cuda.so") && summary.gpu.all.whole().allocations > 0;
    (summary.has_recorded(Events::TENSOR) && is_on_gpu && !has_gpu_tensors).then(|| {
        "GPU memory was allocated, and no tensor was seen there: PyTorch's cudaMallocAsync back end does not report its tensors, \
         and each is a gpu block"
            .into()
    })
}

/// A warning for a format that adds up the kinds of memory, if it leaves out one that was recorded.
pub fn inner_spaces_left_out(summary: &Summary) -> Option<String> {
    let inner = summary.spaces().into_iter().skip(OUTER_SPACES);
    let names = Vec::from_iter(inner.filter(|(_, ledger)| ledger.whole().allocations > 0).map(|(name, _)| name));
    let first = names.first()?;
    Some(format!(
        "{} blocks lie within other memory, and are left out; --space {first} shows them",
        names.join(" and ")
    ))
}

/// Whether sampling at this interval gives only a rough estimate of `bytes` in small blocks.
pub fn is_too_fine(bytes: u64, interval_bytes: u64) -> bool {
    DEVIATIONS * (bytes as f64 * interval_bytes as f64).sqrt() >= bytes as f64 * ROUGH_SHARE
}

/// A warning for a format that would show an unrecorded heap as an empty one.
pub fn unrecorded_heap<'a>(images: impl IntoIterator<Item = &'a Image>) -> Option<String> {
    let mut traced = images.into_iter().filter(|image| image.info.untraced.is_none());
    traced
        .any(|image| image.info.wall_ns != 0 && !image.info.has_recorded(Events::HEAP))
        .then(|| "the heap was not recorded, so its figures are not real zeros".into())
}

/// A warning for a format that lists events, if the heap's are only a sample.
pub fn sampled_events(images: &[Image]) -> Option<String> {
    let interval_bytes = images.iter().map(|image| image.info.sample_bytes).max().filter(|&bytes| bytes > 0)?;
    Some(format!(
        "the heap was sampled once in about every {}: most of its events are absent, and a peak is an estimate",
        size(interval_bytes)
    ))
}
