//! What has been seen of a process from outside its rings, and has a chunk to itself.

use prost::Message as _;

use super::event::What;
use crate::chunk::Content;
use crate::residency::Residency;
use crate::scan::Scan;

#[derive(Clone)]
pub enum Reading {
    Residency(Residency),
    Scan(Box<Scan>),
}

impl Reading {
    pub fn decode(content: Content, payload: &[u8]) -> Option<Self> {
        match content {
            Content::Residency => Residency::decode(payload).ok().map(Self::Residency),
            Content::Scan => Scan::decode(payload).ok().map(|scan| Self::Scan(scan.into())),
            Content::Info | Content::Records | Content::Seal => None,
        }
    }

    pub fn what(&self) -> What<'_> {
        match self {
            Self::Residency(residency) => What::Residency(residency),
            Self::Scan(scan) => What::Scan(scan),
        }
    }
}

/// Saves memory: reports explain only the last reading of RSS that has areas, and the largest.
pub fn drop_unused_areas(readings: &mut [(u64, Reading)]) {
    let mut detailed = Vec::from_iter(readings.iter_mut().filter_map(|(_, reading)| match reading {
        Reading::Residency(residency) if !residency.areas.is_empty() => Some(residency),
        _ => None,
    }));
    let largest = (0..detailed.len()).max_by_key(|&index| detailed[index].resident_bytes);
    detailed.pop();
    for (_, residency) in detailed.into_iter().enumerate().filter(|&(index, _)| Some(index) != largest) {
        residency.areas = Vec::new();
    }
}
