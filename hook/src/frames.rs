//! A module's unwind tables, which also tell where its functions begin and end.

use std::ops::Range;

use gimli::{BaseAddresses, EhFrame, EhFrameHdr, EndianSlice, FrameDescriptionEntry, NativeEndian, UnwindSection};

use crate::Module;

/// How `gimli` reads memory.
pub type Bytes<'a> = EndianSlice<'a, NativeEndian>;

/// The unwind entry of one function, with what is needed to read it.
pub struct Entry<'a> {
    /// The frame description entry (FDE).
    pub description: FrameDescriptionEntry<Bytes<'a>>,
    /// The `.eh_frame` section that holds it.
    pub section: EhFrame<Bytes<'a>>,
    /// The addresses that pointers in the section are relative to.
    pub bases: BaseAddresses,
}

impl<'a> Entry<'a> {
    /// The entry that covers `address`.
    pub fn at(module: &'a Module, address: usize) -> Option<Self> {
        let index_address = module.segment(libc::PT_GNU_EH_FRAME)?.start;
        let bases = BaseAddresses::default().set_eh_frame_hdr(index_address as u64);
        let index = EhFrameHdr::new(module.bytes_from(index_address), NativeEndian).parse(&bases, 8).ok()?;
        let section_address = index.eh_frame_ptr().direct().ok()?;
        let bases = bases.set_eh_frame(section_address);
        let mut section = EhFrame::new(module.bytes_from(section_address as usize), NativeEndian);
        section.set_vendor(crate::arch::UNWIND_VENDOR);
        let description =
            index.table()?.fde_for_address(&section, &bases, address as u64, EhFrame::cie_from_offset).ok()?;
        Some(Self { description, section, bases })
    }

    /// The function's addresses.
    pub fn function(&self) -> Range<usize> {
        self.description.initial_address() as usize..self.description.end_address() as usize
    }
}

/// The addresses of each function that has an unwind entry and overlaps `range`, in order.
pub(crate) fn functions_in(module: &Module, mut range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    std::iter::from_fn(move || {
        let function = range.find_map(|address| Entry::at(module, address))?.function();
        range.start = function.end;
        Some(function)
    })
}
