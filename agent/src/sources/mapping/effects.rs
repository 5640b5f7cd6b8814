//! What each mapping system call does to the address space.

use libc::{MADV_DONTNEED, MADV_DONTNEED_LOCKED, MADV_FREE, MADV_REMOVE, PROT_EXEC, PROT_READ, PROT_WRITE};

use crate::sys::program_memory::read_value;

const MADV_GUARD_INSTALL: i32 = 102;
const SHM_EXEC: i32 = 0o100000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    Map {
        prot: u8,
        remapped: bool,
    },
    Unmap,
    /// The pages go, and the range stays mapped.
    Discard,
    Protect(u8),
}

/// Whether a call can have an effect at all.
#[inline(always)]
pub fn can_matter(number: i64, arguments: [usize; 6]) -> bool {
    let drops_pages = [MADV_DONTNEED, MADV_DONTNEED_LOCKED, MADV_FREE, MADV_REMOVE, MADV_GUARD_INSTALL];
    let advice = match number {
        libc::SYS_madvise => arguments[2],
        libc::SYS_process_madvise => arguments[3],
        _ => return true,
    };
    drops_pages.contains(&(advice as i32))
}

/// Shows `visit` the ranges of a `process_madvise`, up to the number of bytes that it has dealt with. The kernel takes
/// advice that drops pages only for the caller's own process.
fn advised_ranges(arguments: &[usize; 6], mut bytes: usize, visit: &mut dyn FnMut(usize, usize)) {
    let [_, array, count, ..] = *arguments;
    let entry = |index: usize| read_value::<[usize; 2]>(array.wrapping_add(index * size_of::<libc::iovec>()));
    for [address, size] in (0..count.min(libc::UIO_MAXIOV as usize)).map_while(entry) {
        visit(address, size.min(bytes));
        bytes = bytes.saturating_sub(size);
    }
}

#[inline(always)]
fn without_empty_ranges(mut visit: impl FnMut(Effect, usize, usize)) -> impl FnMut(Effect, usize, usize) {
    #[cfg_attr(not(debug_assertions), inline(always))]
    move |effect, address, size| {
        if size > 0 {
            visit(effect, address, size);
        }
    }
}

/// A mapping system call that is about to be made.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub number: i64,
    pub arguments: &'a [usize; 6],
    /// The old break for `brk`; the segment's size for `shmat` and `shmdt`.
    pub before: usize,
}

impl Request<'_> {
    /// Shows `visit` each range whose pages the call may take, before it is made.
    #[inline(always)]
    pub fn possible_losses(&self, mut visit: impl FnMut(Effect, usize, usize)) {
        let [address, size, _, flags, destination, _] = *self.arguments;
        let success = match self.number {
            libc::SYS_mremap => {
                if flags as i32 & libc::MREMAP_FIXED != 0 {
                    visit(Effect::Unmap, destination, self.arguments[2]);
                }
                let stays = flags as i32 & libc::MREMAP_DONTUNMAP != 0;
                return visit(if stays { Effect::Discard } else { Effect::Unmap }, address, size);
            }
            libc::SYS_brk if address == 0 => return,
            libc::SYS_process_madvise => isize::MAX as usize,
            libc::SYS_shmat => size & !(hook::page_size() - 1),
            _ => address,
        };
        self.effects(
            success as isize,
            #[inline(always)]
            |effect, address, size| {
                if matches!(effect, Effect::Unmap | Effect::Discard) {
                    visit(effect, address, size);
                }
            },
        );
    }

    /// Shows `visit` each effect, with its address and size. Losses come first.
    #[inline(always)]
    pub fn effects(&self, result: isize, visit: impl FnMut(Effect, usize, usize)) {
        let [address, size, third, fourth, ..] = *self.arguments;
        // `madvise` fails with ENOMEM after it has dealt with the mapped parts of a range that has holes.
        let partly_done = self.number == libc::SYS_madvise && result == -(libc::ENOMEM as isize);
        if (-4095..0).contains(&result) && !partly_done {
            return;
        }
        let mut visit = without_empty_ranges(visit);
        let result = result as usize;
        let has = |word: usize, flag: i32| word as i32 & flag != 0;
        let fresh = |prot: i32| Effect::Map { prot: prot as u8 & 7, remapped: false };
        let remapped = Effect::Map { prot: 0, remapped: true };
        match self.number {
            libc::SYS_mmap => {
                if has(fourth, libc::MAP_FIXED) && !has(fourth, libc::MAP_FIXED_NOREPLACE) {
                    visit(Effect::Unmap, result, size);
                }
                visit(fresh(third as i32), result, size);
            }
            libc::SYS_munmap => visit(Effect::Unmap, address, size),
            libc::SYS_mremap if result == address => {
                let whole_pages = |size: usize| size.wrapping_add(hook::page_size() - 1) & !(hook::page_size() - 1);
                let old = whole_pages(size);
                let new = whole_pages(third);
                visit(Effect::Unmap, address.wrapping_add(new), old.saturating_sub(new));
                visit(remapped, address.wrapping_add(old), new.saturating_sub(old));
            }
            libc::SYS_mremap => {
                if has(fourth, libc::MREMAP_FIXED) {
                    visit(Effect::Unmap, result, third);
                }
                visit(if has(fourth, libc::MREMAP_DONTUNMAP) { Effect::Discard } else { Effect::Unmap }, address, size);
                visit(remapped, result, third);
            }
            libc::SYS_brk => {
                visit(Effect::Unmap, result, self.before.saturating_sub(result));
                visit(fresh(PROT_READ | PROT_WRITE), self.before, result.saturating_sub(self.before));
            }
            libc::SYS_madvise | libc::SYS_remap_file_pages => visit(Effect::Discard, address, size),
            libc::SYS_process_madvise => {
                advised_ranges(self.arguments, result, &mut |address, size| visit(Effect::Discard, address, size))
            }
            libc::SYS_mprotect | libc::SYS_pkey_mprotect => visit(Effect::Protect(third as u8 & 7), address, size),
            libc::SYS_shmat => {
                if has(third, libc::SHM_REMAP) {
                    visit(Effect::Unmap, result, self.before);
                }
                let write = if has(third, libc::SHM_RDONLY) { 0 } else { PROT_WRITE };
                visit(fresh(PROT_READ | write | if has(third, SHM_EXEC) { PROT_EXEC } else { 0 }), result, self.before);
            }
            libc::SYS_shmdt => visit(Effect::Unmap, address, self.before),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Effect::*;
    use super::*;

    const MOVED: Effect = Map { prot: 0, remapped: true };

    fn effects(number: i64, [a, b, c, d]: [usize; 4], before: usize, result: isize) -> Vec<(Effect, usize, usize)> {
        let request = Request { number, arguments: &[a, b, c, d, 0, 0], before };
        let mut all = vec![];
        request.effects(result, |effect, address, size| all.push((effect, address, size)));
        all
    }

    #[test]
    fn a_failed_call_changes_nothing() {
        assert_eq!(effects(libc::SYS_munmap, [0x1001, 0x1000, 0, 0], 0, -22), []);
        assert_eq!(effects(libc::SYS_brk, [usize::MAX, 0, 0, 0], 0x5000, 0x5000), []);
    }

    #[test]
    fn remapping_in_place_touches_only_whole_pages_at_the_end() {
        assert_eq!(effects(libc::SYS_mremap, [0x10000, 0x3000, 0x1001, 0], 0, 0x10000), [(Unmap, 0x12000, 0x1000)]);
        assert_eq!(effects(libc::SYS_mremap, [0x10000, 0x1001, 0x3000, 1], 0, 0x10000), [(MOVED, 0x12000, 0x1000)]);
        assert_eq!(effects(libc::SYS_mremap, [0x10000, 0x1001, 0x1002, 1], 0, 0x10000), []);
    }

    #[test]
    fn remapping_onto_a_range_loses_both_before_it_gains_one() {
        assert_eq!(
            effects(libc::SYS_mremap, [0x10000, 0x1000, 0x2000, 3], 0, 0x80000),
            [(Unmap, 0x80000, 0x2000), (Unmap, 0x10000, 0x1000), (MOVED, 0x80000, 0x2000)]
        );
    }

    #[test]
    fn advice_on_a_range_with_holes_still_drops_pages() {
        assert_eq!(effects(libc::SYS_madvise, [0x1000, 0x4000, 4, 0], 0, -12), [(Discard, 0x1000, 0x4000)]);
    }
}
