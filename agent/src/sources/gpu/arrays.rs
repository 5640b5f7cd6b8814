//! The size of an array's elements. The driver does not say how much padding it adds.

const LAYERED_OR_CUBEMAP: usize = 0x01 | 0x04;
/// Such an array has no memory until some is mapped to it.
const SPARSE_OR_DEFERRED: usize = 0x40 | 0x80;

/// The bits of one element in a `CUarray_format`.
pub fn element_bits(format: usize, channels: usize) -> usize {
    match format {
        0x01 | 0x08 => 8 * channels,
        0x02 | 0x09 | 0x10 => 16 * channels,
        0x03 | 0x0a | 0x20 => 32 * channels,
        // Normalised integers: 8 bits and then 16, each with one, two and four channels, and then again with a sign.
        0xc0..=0xcb => [8, 16, 32, 16, 32, 64][(format - 0xc0) % 6],
        // Compressed blocks.
        0x91 | 0x92 | 0x97 | 0x98 => 4,
        0x93..=0x96 | 0x99..=0x9e => 8,
        // YUV formats with subsampled chroma: the average bits of a pixel.
        0x53 | 0x59 | 0xb0 => 12,
        0x51 | 0x55 | 0x5b | 0xa2 | 0xa5 => 16,
        0x54 | 0x57 | 0x5a | 0x5d | 0x9f | 0xa1 | 0xb2 | 0xb4 => 24,
        0x58 | 0x5e | 0xb3 | 0xb5 => 48,
        0xb1 => 64,
        _ => 32,
    }
}

/// A size that is 0 is a dimension that the array lacks. Each level halves the one before.
pub fn bytes([width, height, depth]: [usize; 3], element_bits: usize, levels: usize, flags: usize) -> usize {
    let shrinking = if flags & LAYERED_OR_CUBEMAP == 0 { width | height | depth } else { width | height };
    let level = |level: usize| {
        let depth = if flags & LAYERED_OR_CUBEMAP == 0 { depth >> level } else { depth };
        [width >> level, height >> level, depth]
            .into_iter()
            .fold(element_bits, |bits, size| bits.saturating_mul(size.max(1)))
            .div_ceil(8)
    };
    let levels =
        if flags & SPARSE_OR_DEFERRED == 0 { levels.clamp(1, shrinking.max(1).ilog2() as usize + 1) } else { 0 };
    (0..levels).map(level).fold(0, usize::saturating_add)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn levels_halve_all_but_the_layers_and_stop_at_one_element() {
        assert_eq!(bytes([4, 2, 0], 32, 99, 0), 32 + 8 + 4);
        assert_eq!([0, 1, 0x40].map(|flags| bytes([2, 2, 6], 8, 2, flags)), [24 + 3, 24 + 6, 0]);
    }
}
