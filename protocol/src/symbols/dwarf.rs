//! Walks DWARF's tree of entries. Whatever is damaged reads as missing.
#![allow(missing_docs)]

use std::borrow::Cow;
use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::convert::Infallible;

use gimli::{AttributeValue, DebuggingInformationEntry, DwAt, DwTag, Unit, UnitHeader, UnitOffset, UnitRef};

use super::elf::Elf;

pub type Reader<'a> = gimli::EndianSlice<'a, gimli::NativeEndian>;
type Dwarf<'a> = gimli::Dwarf<Reader<'a>>;
/// A unit once it has been parsed, which is `None` if it is damaged.
type Parsed<'a> = OnceCell<Option<Unit<Reader<'a>>>>;

/// No chain of references is followed further, so that a cycle in a damaged file ends.
pub const MAX_STEPS: usize = 16;

fn sections<'a>(elf: &Elf<'a>) -> gimli::DwarfSections<Cow<'a, [u8]>> {
    let Ok(all) = gimli::DwarfSections::load(|id| Ok::<_, Infallible>(elf.section(id.name()).unwrap_or_default()));
    all
}

/// Shows `visit` the units of a file, some of which `dwz` may have moved to a `shared` one.
pub fn with_units<T>(elf: &Elf<'_>, shared: Option<&Elf<'_>>, visit: impl FnOnce(&Units<'_>) -> T) -> T {
    let own = sections(elf);
    let shared = shared.map(sections);
    visit(&Units::new(&own.borrow_with_sup(shared.as_ref(), |bytes| Reader::new(bytes, gimli::NativeEndian))))
}

/// A file's compilation units. Each is parsed when it is first needed.
pub struct Units<'a> {
    dwarf: &'a Dwarf<'a>,
    all: Vec<(UnitHeader<Reader<'a>>, Parsed<'a>)>,
    /// Those that `dwz` has moved to a file which several modules share.
    shared: Option<Box<Self>>,
}

impl<'a> Units<'a> {
    fn new(dwarf: &'a Dwarf<'a>) -> Self {
        let all = dwarf.units().map_while(Result::ok).map(|header| (header, OnceCell::new())).collect();
        Self { dwarf, all, shared: dwarf.sup().map(|shared| Box::new(Self::new(shared))) }
    }

    fn entry_at<'u>(&'u self, offset: gimli::DebugInfoOffset) -> Option<Entry<'u, 'a>> {
        let index = self.all.partition_point(|(header, _)| header.offset().0 <= offset.0).checked_sub(1)?;
        self.entry(index, offset.to_unit_offset(&self.all[index].0)?)
    }

    fn entry<'u>(&'u self, index: usize, offset: UnitOffset) -> Option<Entry<'u, 'a>> {
        let (header, parsed) = &self.all[index];
        let unit = parsed.get_or_init(|| self.dwarf.unit(*header).ok()).as_ref()?.unit_ref(self.dwarf);
        Some(Entry { units: self, index, unit, own: unit.entry(offset).ok()? })
    }

    /// Shows `visit` the entry of each function that starts at one of the `wanted` addresses. A unit with no types,
    /// as `-g1` and assemblers make, is skipped: its functions would all seem to take nothing.
    pub fn each_function<T>(&self, wanted: &BTreeMap<u64, T>, mut visit: impl FnMut(u64, &Entry<'_, 'a>)) {
        let ranges = |found: gimli::Result<gimli::RangeIter<Reader<'a>>>| {
            let mut found = found.ok();
            std::iter::from_fn(move || found.as_mut()?.next().ok()?).filter(|range| range.begin < range.end)
        };
        for (index, (header, _)) in self.all.iter().enumerate() {
            // This copy is dropped again, since most units have nothing that is wanted.
            let Ok(unit) = self.dwarf.unit(*header) else { continue };
            let unit = unit.unit_ref(self.dwarf);
            if !ranges(unit.unit_ranges()).any(|range| wanted.range(range.begin..range.end).next().is_some()) {
                continue;
            }
            let mut found = Vec::new();
            let mut has_types = false;
            let mut cursor = unit.entries();
            while let Ok(Some(entry)) = cursor.next_dfs() {
                has_types |= [gimli::DW_TAG_formal_parameter, gimli::DW_TAG_base_type].contains(&entry.tag());
                if entry.tag() == gimli::DW_TAG_subprogram
                    && let Some(range) = ranges(unit.die_ranges(entry)).find(|range| wanted.contains_key(&range.begin))
                {
                    found.extend(self.entry(index, entry.offset()).map(|entry| (range.begin, entry)));
                }
            }
            let is_described = |entry: &Entry<'_, 'a>| has_types || entry.holder_of(gimli::DW_AT_prototyped).is_some();
            found.iter().filter(|(_, entry)| is_described(entry)).for_each(|(address, entry)| visit(*address, entry));
        }
    }

    /// The entries of the variables that are at the `wanted` addresses.
    pub fn variables<'u, T>(&'u self, wanted: &BTreeMap<u64, T>) -> BTreeMap<u64, Entry<'u, 'a>> {
        let mut found = BTreeMap::new();
        for (index, (header, _)) in self.all.iter().enumerate() {
            let Ok(unit) = self.dwarf.unit(*header) else { continue };
            let unit = unit.unit_ref(self.dwarf);
            let address = |entry: &DebuggingInformationEntry<Reader<'a>>| {
                let location = entry.attr_value(gimli::DW_AT_location)?.exprloc_value()?;
                match location.operations(unit.encoding()).next().ok()?? {
                    gimli::Operation::Address { address } => Some(address),
                    gimli::Operation::AddressIndex { index } => unit.address(index).ok(),
                    _ => None,
                }
            };
            let mut cursor = unit.entries();
            while let Ok(Some(entry)) = cursor.next_dfs() {
                if entry.tag() == gimli::DW_TAG_variable
                    && let Some(address) = address(entry).filter(|address| wanted.contains_key(address))
                {
                    found.extend(self.entry(index, entry.offset()).map(|entry| (address, entry)));
                }
            }
            if found.len() == wanted.len() {
                break;
            }
        }
        found
    }
}

/// A function, a parameter, a type or the like.
#[derive(Clone)]
pub struct Entry<'u, 'a> {
    units: &'u Units<'a>,
    index: usize,
    pub unit: UnitRef<'u, Reader<'a>>,
    own: DebuggingInformationEntry<Reader<'a>>,
}

impl<'a> Entry<'_, 'a> {
    pub fn tag(&self) -> DwTag {
        self.own.tag()
    }

    /// Where it is in the file.
    pub fn position(&self) -> (usize, usize) {
        (self.index, self.own.offset().0)
    }

    /// The entry of its compilation unit.
    pub fn root(&self) -> Option<Self> {
        self.units.entry(self.index, self.unit.header.root_offset())
    }

    pub fn attribute(&self, name: DwAt) -> Option<AttributeValue<Reader<'a>>> {
        self.own.attr_value(name)
    }

    pub fn has(&self, name: DwAt) -> bool {
        self.attribute(name).is_some_and(|value| value != AttributeValue::Flag(false))
    }

    pub fn number(&self, name: DwAt) -> Option<u64> {
        self.own.attr_value_raw(name)?.udata_value()
    }

    pub fn text(&self, name: DwAt) -> Option<&'a [u8]> {
        Some(self.unit.attr_string(self.attribute(name)?).ok()?.slice())
    }

    /// The entry that an attribute refers to.
    pub fn follow(&self, name: DwAt) -> Option<Self> {
        match self.attribute(name)? {
            AttributeValue::UnitRef(offset) => self.units.entry(self.index, offset),
            AttributeValue::DebugInfoRef(offset) => self.units.entry_at(offset),
            AttributeValue::DebugInfoRefSup(offset) => self.units.shared.as_ref()?.entry_at(offset),
            _ => None,
        }
    }

    /// This entry, then the one that it is a compiled copy of, and so on to the declaration.
    pub fn origins(&self) -> impl Iterator<Item = Self> {
        let next = |entry: &Self| {
            entry.follow(gimli::DW_AT_abstract_origin).or_else(|| entry.follow(gimli::DW_AT_specification))
        };
        std::iter::successors(Some(self.clone()), next).take(MAX_STEPS)
    }

    /// The first of its [`Entry::origins`] that has an attribute.
    pub fn holder_of(&self, name: DwAt) -> Option<Self> {
        self.origins().find(|entry| entry.has(name))
    }

    pub fn children(&self) -> Vec<Self> {
        let mut children = Vec::new();
        let Ok(mut tree) = self.unit.entries_tree(Some(self.own.offset())) else { return children };
        let Ok(mut nodes) = tree.root().map(|root| root.children()) else { return children };
        while let Ok(Some(node)) = nodes.next() {
            children.push(Self { own: node.entry().clone(), ..*self });
        }
        children
    }
}
