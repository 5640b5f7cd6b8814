//! Turns each image's stamps into nanoseconds since the trace began.
//!
//! All the images of one boot share one scale, so their order is exact. Across machines it is as good
//! as their wall clocks.

use std::collections::{BTreeSet, HashMap};

use super::index::{Image, Source};
use crate::clock::Sample;
use crate::message::Info;

/// Times are compared in sixteenths of a nanosecond, which keeps any two stamps apart and lasts 36 years.
const FRACTION_BITS: u32 = 4;
const RATE_BITS: u32 = 32;

/// A linear map from stamps to time.
#[derive(Clone, Copy, Default)]
pub struct Scale {
    first_stamp: u64,
    first: u64,
    /// The length of a tick, with [`RATE_BITS`] more bits of precision.
    rate: u64,
}

impl Scale {
    /// The scale that goes through two samples, the first of which is at `first_ns`.
    pub fn between(first: Sample, last: Sample, first_ns: u64) -> Self {
        let elapsed = u128::from(last.monotonic_ns.saturating_sub(first.monotonic_ns)) << (FRACTION_BITS + RATE_BITS);
        let rate = elapsed.checked_div(last.stamp.saturating_sub(first.stamp).into());
        let rate = rate.and_then(|rate| u64::try_from(rate).ok()).filter(|&rate| rate > 0);
        Self { first_stamp: first.stamp, first: first_ns << FRACTION_BITS, rate: rate.unwrap_or(1 << RATE_BITS) }
    }

    /// The time of a stamp, with its fraction.
    #[inline(always)]
    pub fn fine(self, stamp: u64) -> u64 {
        let elapsed = u128::from(stamp.saturating_sub(self.first_stamp)) * u128::from(self.rate);
        ((elapsed >> RATE_BITS) as u64).wrapping_add(self.first)
    }
}

/// A [`Scale::fine`] time in nanoseconds.
#[inline(always)]
pub fn nanoseconds(fine: u64) -> u64 {
    fine >> FRACTION_BITS
}

/// Nanoseconds as a [`Scale::fine`] time.
pub fn fine(nanoseconds: u64) -> u64 {
    nanoseconds << FRACTION_BITS
}

/// The two clocks of a sample are read within about this time of each other.
const SAMPLE_ERROR_NS: f64 = 200.0;

/// An image's scale. It has the rate that the user stated, unless the two samples contradict that: then it has
/// the measured rate, and a remark says so.
pub fn scale_for(info: &Info, first: Sample, last: Sample, first_ns: u64, remarks: &mut BTreeSet<String>) -> Scale {
    let measured = Scale::between(first, last, first_ns);
    let stated = info.stated_hertz as f64;
    let elapsed_ns = last.monotonic_ns.saturating_sub(first.monotonic_ns) as f64;
    let hertz = last.stamp.saturating_sub(first.stamp) as f64 / elapsed_ns * 1e9;
    if info.stated_hertz == 0 {
        return measured;
    }
    if !info.counter {
        remarks.insert("TSC_RATE has no effect: the stamps are from the system clock".into());
    } else if (stated / hertz - 1.0).abs() <= info.rate_tolerance + SAMPLE_ERROR_NS / elapsed_ns {
        return Scale { rate: (1e9 / stated * (1u64 << (FRACTION_BITS + RATE_BITS)) as f64) as u64, ..measured };
    } else {
        remarks.insert(format!(
            "TSC_RATE gives {stated} Hz, which the system clock contradicts; times use the measured {:.1} MHz",
            hertz / 1e6
        ));
    }
    measured
}
/// The earliest and latest samples of one clock on one boot.
#[derive(Clone, Copy)]
struct Samples {
    first: Sample,
    first_wall_ns: u64,
    last: Sample,
}

/// Gives each image its scale and start, and returns remarks on the rates that they state.
pub fn calibrate(images: &mut [Image], sources: &mut [Source]) -> BTreeSet<String> {
    let mut remarks = BTreeSet::new();
    let mut clocks = HashMap::new();
    // An image whose `Info` is lost has no sample of its clock.
    for (Image { info, .. }, source) in images.iter().zip(&*sources).filter(|(image, _)| image.info.wall_ns != 0) {
        let own = Samples { first: info.start, first_wall_ns: info.wall_ns, last: source.latest };
        let all = clocks.entry((info.boot, info.counter)).or_insert(own);
        if (own.first, own.first_wall_ns) < (all.first, all.first_wall_ns) {
            *all = Samples { last: all.last, ..own };
        }
        all.last = all.last.max(own.last);
    }
    let origin = clocks.values().map(|samples| samples.first_wall_ns).min().unwrap_or(0);
    for (image, source) in images.iter_mut().zip(sources) {
        source.scale = match clocks.get(&(image.info.boot, image.info.counter)) {
            Some(&Samples { first, first_wall_ns, last }) => {
                scale_for(&image.info, first, last, first_wall_ns - origin, &mut remarks)
            }
            // Without a sample, the image's events at least keep their order.
            None => Scale { first_stamp: source.first_stamp(), first: 0, rate: 1 << RATE_BITS },
        };
        image.start_ns = nanoseconds(source.scale.fine(image.info.start.stamp));
    }
    remarks
}
