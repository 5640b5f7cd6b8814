//! A module's unwind tables, which also tell where its functions begin and end.

use std::ops::Range;

use gimli::{
    BaseAddresses, CieOrFde, DebugFrame, EhFrame, EhFrameHdr, EndianSlice, Expression, FrameDescriptionEntry,
    NativeEndian, ParsedEhFrameHdr, Register, UnwindContext, UnwindExpression, UnwindSection, UnwindTableRow,
};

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

/// A module's `.eh_frame_hdr`, and the addresses that its pointers are relative to.
fn index_of(module: &Module) -> Option<(ParsedEhFrameHdr<Bytes<'_>>, BaseAddresses)> {
    let address = module.segment(libc::PT_GNU_EH_FRAME)?.start;
    let bases = BaseAddresses::default().set_eh_frame_hdr(address as u64);
    Some((EhFrameHdr::new(module.bytes_from(address), NativeEndian).parse(&bases, 8).ok()?, bases))
}

fn eh_frame(bytes: &[u8]) -> EhFrame<Bytes<'_>> {
    let mut section = EhFrame::new(bytes, NativeEndian);
    section.set_vendor(crate::arch::UNWIND_VENDOR);
    section
}

fn debug_frame(bytes: &[u8]) -> DebugFrame<Bytes<'_>> {
    let mut section = DebugFrame::new(bytes, NativeEndian);
    section.set_vendor(crate::arch::UNWIND_VENDOR);
    section
}

impl<'a> Entry<'a> {
    /// The entry that covers `address`, if the module's index has one.
    pub fn at(module: &'a Module, address: usize) -> Option<Self> {
        let (index, bases) = index_of(module)?;
        let section_address = index.eh_frame_ptr().direct().ok()?;
        let bases = bases.set_eh_frame(section_address);
        let section = eh_frame(module.bytes_from(section_address as usize));
        let description =
            index.table()?.fde_for_address(&section, &bases, address as u64, EhFrame::cie_from_offset).ok()?;
        Some(Self { description, section, bases })
    }

    /// The rules at an address within the function.
    pub fn row(&self, address: usize) -> Option<Row<'a>> {
        Row::of(&self.section, &self.bases, &self.description, address as u64)
    }

    /// Shows `visit` the rules of the whole function in order, until they end or cannot be read.
    pub fn for_each_row(&self, mut visit: impl FnMut(&Row<'a>)) {
        let mut context = UnwindContext::new();
        let Ok(mut table) = self.description.rows(&self.section, &self.bases, &mut context) else { return };
        while let Ok(Some(rules)) = table.next_row() {
            visit(&Row::new(&self.section, &self.description, rules));
        }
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

/// How to find the caller's registers, at one address.
pub struct Row<'a> {
    /// The rule for the canonical frame address (CFA), and for each register.
    pub rules: UnwindTableRow<usize>,
    /// The register whose rule gives the return address.
    pub return_address: Register,
    /// Whether the caller was interrupted by a signal, and has made no call.
    pub is_signal_frame: bool,
    section: Bytes<'a>,
}

impl<'a> Row<'a> {
    fn of(
        section: &impl UnwindSection<Bytes<'a>>,
        bases: &BaseAddresses,
        description: &FrameDescriptionEntry<Bytes<'a>>,
        address: u64,
    ) -> Option<Self> {
        let mut context = UnwindContext::new();
        let rules = description.unwind_info_for_address(section, bases, &mut context, address).ok()?;
        Some(Self::new(section, description, rules))
    }

    fn new(
        section: &impl UnwindSection<Bytes<'a>>,
        description: &FrameDescriptionEntry<Bytes<'a>>,
        rules: &UnwindTableRow<usize>,
    ) -> Self {
        Self {
            rules: rules.clone(),
            return_address: description.cie().return_address_register(),
            is_signal_frame: description.is_signal_trampoline(),
            section: *section.section(),
        }
    }

    /// The operations of an expression in one of the rules.
    pub fn expression(&self, place: &UnwindExpression<usize>) -> Option<Expression<Bytes<'a>>> {
        let bytes = self.section.slice().get(place.offset..)?.get(..place.length)?;
        Some(Expression(Bytes::new(bytes, NativeEndian)))
    }
}

enum Section {
    /// At this address.
    EhFrame(usize),
    /// It is not loaded, and has the addresses of the module's file.
    DebugFrame(Vec<u8>),
}

/// Unwind entries that a module's own index lacks, with an index that is made here.
pub struct Table {
    section: Section,
    /// Each entry's first address and its offset in the section, in order.
    index: Vec<(u64, usize)>,
}

fn make_index<'a, S: UnwindSection<Bytes<'a>>>(section: &S, bases: &BaseAddresses) -> Vec<(u64, usize)> {
    let mut entries = section.entries(bases);
    let mut index = Vec::new();
    while let Ok(Some(entry)) = entries.next() {
        // The entries of functions that the linker has dropped start at 0.
        if let CieOrFde::Fde(partial) = entry
            && let Ok(description) = partial.parse(S::cie_from_offset)
            && description.initial_address() != 0
            && description.len() != 0
        {
            index.push((description.initial_address(), description.offset()));
        }
    }
    index.sort_unstable();
    index
}

impl Table {
    /// The module's `.eh_frame`, unless [`Entry::at`] can search that. If no header points to the section, `in_file` is asked
    /// for the address that its file gives it.
    pub fn of_eh_frame(module: &Module, in_file: impl FnOnce() -> Option<u64>) -> Option<Self> {
        let address = match index_of(module) {
            Some((index, _)) if index.table().is_some() => return None,
            Some((index, _)) => index.eh_frame_ptr().direct().ok()? as usize,
            None => module.bias().wrapping_add(in_file()? as usize),
        };
        let bases = BaseAddresses::default().set_eh_frame(address as u64);
        let index = make_index(&eh_frame(module.bytes_from(address)), &bases);
        Some(Self { section: Section::EhFrame(address), index })
    }

    /// A `.debug_frame` with these contents.
    pub fn of_debug_frame(bytes: Vec<u8>) -> Self {
        let index = make_index(&debug_frame(&bytes), &BaseAddresses::default());
        Self { section: Section::DebugFrame(bytes), index }
    }

    /// The rules at an address of the module that the table is of.
    pub fn row<'a>(&'a self, module: &'a Module, address: usize) -> Option<Row<'a>> {
        match self.section {
            Section::EhFrame(start) => {
                let bases = BaseAddresses::default().set_eh_frame(start as u64);
                self.search(&eh_frame(module.bytes_from(start)), &bases, address as u64)
            }
            Section::DebugFrame(ref bytes) => {
                self.search(&debug_frame(bytes), &BaseAddresses::default(), address.wrapping_sub(module.bias()) as u64)
            }
        }
    }

    fn search<'a, S: UnwindSection<Bytes<'a>>>(
        &self,
        section: &S,
        bases: &BaseAddresses,
        address: u64,
    ) -> Option<Row<'a>> {
        let (_, offset) = self.index[self.index.partition_point(|&(start, _)| start <= address).checked_sub(1)?];
        let description = section.fde_from_offset(bases, offset.into(), S::cie_from_offset).ok()?;
        description.contains(address).then(|| Row::of(section, bases, &description, address))?
    }
}
