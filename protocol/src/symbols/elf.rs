//! Reads the sections of an ELF file that lead to its names.

use std::borrow::Cow;
use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use object::elf::{self, FileHeader64, SectionHeader64};
use object::read::elf::{CompressionHeader, FileHeader, SectionHeader, SectionTable};
use object::{LittleEndian as LE, pod};

type Header = FileHeader64<LE>;

/// A section that would be larger when decompressed is taken to be damaged.
const MAX_SECTION_BYTES: usize = 1 << 30;

/// What a copy of a file without its code has, besides notes and links to debug files.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Keep {
    /// The symbol tables.
    Symbols,
    /// Those, and the DWARF.
    Dwarf,
}

/// The bytes of a 64-bit ELF file.
pub struct Elf<'a> {
    bytes: &'a [u8],
    header: &'a Header,
    sections: SectionTable<'a, Header>,
}

impl<'a> Elf<'a> {
    /// `None` if the bytes are anything else.
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let header = Header::parse(bytes).ok()?;
        Some(Self { bytes, header, sections: header.sections(LE, bytes).ok()? })
    }

    /// The whole file.
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    fn header_of(&self, name: &str) -> Option<&'a SectionHeader64<LE>> {
        let (_, section) = self.sections.section_by_name(LE, name.as_bytes())?;
        (section.sh_type(LE) != elf::SHT_NOBITS).then_some(section)
    }

    /// Whether it has the contents of a section.
    pub fn has(&self, name: &str) -> bool {
        self.header_of(name).is_some()
    }

    /// A section's address, as the file has it.
    pub fn address_of(&self, name: &str) -> Option<u64> {
        Some(self.header_of(name)?.sh_addr(LE))
    }

    /// A section's contents, decompressed if they were compressed with zlib.
    pub fn section(&self, name: &str) -> Option<Cow<'a, [u8]>> {
        let section = self.header_of(name)?;
        let Some((header, offset, size)) = section.compression(LE, self.bytes).ok()? else {
            return section.data(LE, self.bytes).ok().map(Cow::Borrowed);
        };
        (header.ch_type(LE) == elf::ELFCOMPRESS_ZLIB).then_some(())?;
        let compressed = self.bytes.get(offset as usize..)?.get(..size as usize)?;
        miniz_oxide::inflate::decompress_to_vec_zlib_with_limit(compressed, MAX_SECTION_BYTES).ok().map(Cow::Owned)
    }

    /// Its GNU build ID, or nothing.
    pub fn build_id(&self) -> &'a [u8] {
        let in_sections = self.sections.iter().filter_map(|section| section.notes(LE, self.bytes).ok()?);
        let segments = self.header.program_headers(LE, self.bytes).unwrap_or_default().iter();
        let in_segments =
            segments.filter_map(|segment| object::read::elf::ProgramHeader::notes(segment, LE, self.bytes).ok()?);
        let mut notes = in_sections.chain(in_segments).flat_map(|notes| notes.map_while(Result::ok));
        let note = notes.find(|note| note.name() == elf::ELF_NOTE_GNU && note.n_type(LE) == elf::NT_GNU_BUILD_ID);
        note.map_or(&[], |note| note.desc())
    }

    /// The path that a section starts with, and the bytes after that.
    fn link(&self, name: &str) -> Option<(&'a Path, &'a [u8])> {
        let bytes = self.header_of(name)?.data(LE, self.bytes).ok()?;
        let path = CStr::from_bytes_until_nul(bytes).ok()?.to_bytes();
        Some((OsStr::from_bytes(path).as_ref(), &bytes[path.len() + 1..]))
    }

    /// The name and checksum of its separate debug file.
    pub fn debug_link(&self) -> Option<(&'a Path, u32)> {
        let (name, rest) = self.link(".gnu_debuglink")?;
        Some((name, u32::from_le_bytes(*rest.last_chunk()?)))
    }

    /// The path and build ID of the debug information that `dwz` has moved out, to share it with other files.
    pub fn shared_link(&self) -> Option<(&'a Path, &'a [u8])> {
        self.link(".gnu_debugaltlink")
    }

    /// Whether it is the debug file of a module with this build ID, or of one whose link has this checksum.
    pub fn is_debug_file_of(&self, build_id: &[u8], checksum: Option<u32>) -> bool {
        !build_id.is_empty() && self.build_id() == build_id
            || checksum.is_some_and(|checksum| crc32fast::hash(self.bytes) == checksum)
    }

    /// Its MiniDebugInfo: an ELF file with the symbols that were stripped from this one.
    pub fn mini_debug_info(&self) -> Option<Vec<u8>> {
        let mut inner = Vec::new();
        lzma_rs::xz_decompress(&mut &*self.section(".gnu_debugdata")?, &mut inner).ok()?;
        Some(inner)
    }

    /// The pieces of a smaller ELF file, which has none of this one's code or data.
    pub fn without_code(&self, keep: Keep) -> Option<Vec<Cow<'a, [u8]>>> {
        let is_wanted =
            |name: &[u8]| name.starts_with(b".gnu_debug") || keep == Keep::Dwarf && name.starts_with(b".debug_");
        let mut pieces = Vec::new();
        let mut end = size_of::<Header>();
        let mut headers = Vec::from_iter(self.sections.iter().copied());
        for section in headers.iter_mut().skip(1) {
            let is_kept = [elf::SHT_SYMTAB, elf::SHT_DYNSYM, elf::SHT_STRTAB, elf::SHT_NOTE]
                .contains(&section.sh_type(LE))
                || self.sections.section_name(LE, section).is_ok_and(is_wanted);
            if is_kept {
                let contents = section.data(LE, self.bytes).ok()?;
                let padded = contents.len().next_multiple_of(8);
                pieces.extend([contents, &[0; 8][..padded - contents.len()]].map(Cow::Borrowed));
                section.sh_offset.set(LE, end as u64);
                end += padded;
            } else {
                section.sh_type.set(LE, elf::SHT_NOBITS);
            }
        }
        let mut header = *self.header;
        header.e_phoff.set(LE, 0);
        header.e_phnum.set(LE, 0);
        header.e_shoff.set(LE, end as u64);
        pieces.insert(0, pod::bytes_of(&header).to_vec().into());
        pieces.push(pod::bytes_of_slice(&headers).to_vec().into());
        (!headers.is_empty()).then_some(pieces)
    }
}
