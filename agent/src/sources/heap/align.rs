//! `ALLOC_ALIGN`: serves an allocator's calls through its own `posix_memalign`. Its hook runs after the handlers, so events
//! are as the program made them.

use hook::Call;

use super::functions::Shape;
use super::target::Target;

/// What every allocator gives anyway.
pub const USUAL_ALIGNMENT: usize = 16;

/// What the hook of one function needs.
pub struct Aligner {
    pub target: &'static Target,
    /// The alignment that every block must have.
    pub least: usize,
    /// Addresses that call the allocator's two functions without passing the handlers.
    pub posix_memalign: usize,
    pub free: usize,
}

impl Aligner {
    /// Whether a function needs an aligner. An allocator's own entry points keep their meaning, and a free that is told the
    /// size would look for the block among others of that size.
    pub fn is_for(symbol: &str) -> bool {
        symbol != "free" && !["mi_", "tc_", "allocx"].iter().any(|mark| symbol.contains(mark))
    }

    unsafe fn allocate(&self, size: usize) -> Option<usize> {
        let mut block = 0usize;
        // SAFETY: the address is that of the allocator's `posix_memalign`, which has this signature.
        let posix_memalign: unsafe extern "C" fn(&mut usize, usize, usize) -> i32 =
            unsafe { std::mem::transmute(self.posix_memalign) };
        // SAFETY: the alignment is a power of two.
        (unsafe { posix_memalign(&mut block, self.least, size) } == 0 && block != 0).then_some(block)
    }

    unsafe fn free(&self, block: usize) {
        // SAFETY: that is its signature, and the block is the allocator's.
        unsafe { std::mem::transmute::<usize, unsafe extern "C" fn(usize)>(self.free)(block) }
    }
}

/// The context is an [`Aligner`]. A call that it cannot serve is made as it is, and so fails as it should.
pub unsafe extern "C-unwind" fn handle(call: &Call) -> usize {
    // SAFETY: `patch` made the context, the program made the call, and each block has at least `size` bytes.
    unsafe {
        let aligner = &*(call.context() as *const Aligner);
        let target = aligner.target;
        let size = target.size(call, 0);
        let asked = target.alignment(call);
        match target.shape {
            Shape::Free => {
                aligner.free(call.arguments[0]);
                0
            }
            _ if asked >= aligner.least || !asked.is_power_of_two() => call.forward(),
            Shape::AllocateInto(_) if asked < size_of::<usize>() => call.forward(),
            Shape::AllocateInto(_) => call.forward_with([call.arguments[0], aligner.least, size, 0, 0, 0]),
            Shape::Allocate(_) => {
                let Some(block) = size.checked_next_multiple_of(asked).and_then(|size| aligner.allocate(size)) else {
                    return call.forward();
                };
                if target.name == b"calloc" {
                    (block as *mut u8).write_bytes(0, size);
                }
                block
            }
            Shape::Reallocate(..) => {
                let moved = call.forward();
                let Some(block) = (!moved.is_multiple_of(aligner.least)).then(|| aligner.allocate(size)).flatten()
                else {
                    return moved;
                };
                std::ptr::copy_nonoverlapping(moved as *const u8, block as *mut u8, size);
                aligner.free(moved);
                block
            }
        }
    }
}
