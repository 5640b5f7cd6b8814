//! Compares the ranks of a job.

use std::collections::BTreeMap;

use crate::summary::Summary;

/// The figures that are compared, each with a heading and a key for JSON. The last is a time, and the rest are sizes.
pub const FIGURES: [(&str, &str); 6] = [
    ("heap peak", "heap_peak_bytes"),
    ("heap held", "heap_leaked_bytes"),
    ("mapped peak", "mapped_peak_bytes"),
    ("GPU peak", "gpu_peak_bytes"),
    ("RSS peak", "rss_peak_bytes"),
    ("in MPI_*", "mpi_ns"),
];

/// A rank. If it has several processes, a peak is that of the largest.
pub struct Rank {
    pub number: u32,
    pub host: String,
    pub figures: [u64; FIGURES.len()],
}

/// One figure over all ranks.
pub struct Spread {
    pub least: u64,
    pub median: u64,
    pub most: u64,
    /// The rank that is furthest from the median, unless all are equal.
    pub outlier: Option<u32>,
}

pub fn of(summary: &Summary) -> Vec<Rank> {
    let mut ranks = BTreeMap::new();
    for (index, process) in summary.processes.iter().enumerate() {
        let Some(number) = process.image.info.rank else { continue };
        let new = || Rank { number, host: String::from_utf8_lossy(&process.image.info.host).into(), figures: [0; _] };
        let [heap, held, mapped, gpu, resident, mpi] = &mut ranks.entry(number).or_insert_with(new).figures;
        for (figure, ledger) in [(heap, &summary.heap), (mapped, &summary.mapped), (gpu, &summary.gpu.all)] {
            *figure = ledger.process(index).peak_bytes.max(*figure);
        }
        *held = held.saturating_add(summary.heap.process(index).leaked_bytes);
        *resident = process.peak_resident_bytes.max(*resident);
        let in_mpi = process
            .usage
            .iter()
            .filter(|(function, _)| function.name.starts_with("MPI_") || function.name.starts_with("mpi_"));
        *mpi = in_mpi.fold(*mpi, |sum, (_, usage)| sum.saturating_add(usage.total_ns));
    }
    ranks.into_values().collect()
}

pub fn spread(ranks: &[Rank], figure: usize) -> Option<Spread> {
    let mut values = Vec::from_iter(ranks.iter().map(|rank| (rank.figures[figure], rank.number)));
    values.sort();
    let &(least, lowest) = values.first()?;
    let &(most, highest) = values.last()?;
    let (lower_middle, _) = values[(values.len() - 1) / 2];
    let (upper_middle, _) = values[values.len() / 2];
    let median = lower_middle.midpoint(upper_middle);
    Some(Spread {
        least,
        median,
        most,
        outlier: (least < most).then_some(if median - least > most - median { lowest } else { highest }),
    })
}
