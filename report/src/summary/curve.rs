//! Memory over time, in a bounded number of points.

use serde::{Deserialize, Serialize};

const MAX_POINTS: usize = 512;
const FIRST_STEP_NS: u64 = 10_000;

/// The names of the figures in a point.
pub const SERIES: [&str; 6] = ["heap", "mapped", "gpu", "rss", "python", "tensor"];

type Figures = [u64; SERIES.len()];

/// One series over a span of time.
#[derive(Clone, Copy, Default)]
pub struct Level {
    /// The most that was held.
    pub high: u64,
    /// What was held at the end.
    pub held: u64,
}

/// Point `n` has the most that was held in step `n`. When there are too many, neighbours merge.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Curve {
    doublings: u32,
    #[serde(deserialize_with = "with_every_series")]
    points: Vec<Figures>,
}

/// Reads points that may have been stored when there were fewer series.
fn with_every_series<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Vec<Figures>, D::Error> {
    let fill = |stored: Vec<u64>| std::array::from_fn(|index| stored.get(index).copied().unwrap_or(0));
    Ok(Vec::<Vec<u64>>::deserialize(from)?.into_iter().map(fill).collect())
}

fn higher(one: Figures, other: Figures) -> Figures {
    std::array::from_fn(|index| one[index].max(other[index]))
}

impl Curve {
    fn step_ns(&self) -> u64 {
        FIRST_STEP_NS << self.doublings.min(48)
    }

    /// Extends the curve to `time_ns`, and returns when the step of that time ends. Each level's high was reached in the
    /// step of `since_ns`, and what it held then has stayed the same.
    pub fn extend(&mut self, since_ns: u64, levels: [Level; SERIES.len()], time_ns: u64) -> u64 {
        while time_ns / self.step_ns() >= MAX_POINTS as u64 {
            self.points = self.points.chunks(2).map(|pair| higher(pair[0], pair[pair.len() - 1])).collect();
            self.doublings += 1;
        }
        let [first, last] = [since_ns.min(time_ns), time_ns].map(|time_ns| (time_ns / self.step_ns()) as usize);
        self.points.resize(self.points.len().max(last + 1), levels.map(|level| level.held));
        self.points[first] = higher(self.points[first], levels.map(|level| level.high));
        (last as u64 + 1).saturating_mul(self.step_ns())
    }

    /// The points, each with the time at which its step begins.
    pub fn points(&self) -> impl Iterator<Item = (u64, Figures)> {
        (0u64..).zip(&self.points).map(|(index, &figures)| (index.saturating_mul(self.step_ns()), figures))
    }

    /// The sum of curves, each with the time at which it begins.
    pub fn sum(parts: &[(u64, &Self)]) -> Self {
        let end_ns =
            parts.iter().filter_map(|(start_ns, part)| Some(start_ns.saturating_add(part.points().last()?.0))).max();
        let mut sum = Self::default();
        sum.extend(0, Default::default(), end_ns.unwrap_or(0));
        for (start_ns, part) in parts {
            let mut own = vec![Figures::default(); sum.points.len()];
            for (time_ns, figures) in part.points() {
                let index = (start_ns.saturating_add(time_ns) / sum.step_ns()) as usize;
                own[index] = higher(own[index], figures);
            }
            sum.points
                .as_flattened_mut()
                .iter_mut()
                .zip(own.as_flattened())
                .for_each(|(sum, own)| *sum = sum.saturating_add(*own));
        }
        sum
    }
}
