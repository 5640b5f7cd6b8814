//! The modules in memory, read from the list that the loader keeps for debuggers.

use std::ffi::{CStr, c_char, c_int};
use std::ops::Range;
use std::{iter, slice};

use libc::{Elf64_Ehdr, Elf64_Phdr};
use object::NativeEndian;
use object::elf::{NT_GNU_BUILD_ID, NoteType};
use object::read::elf::NoteIterator;

use crate::dynamic::Elf;
use crate::is_readable;

/// The public start of glibc's `struct link_map`.
#[repr(C)]
struct LinkMap {
    bias: usize,
    name: *const c_char,
    dynamic: usize,
    next: *const LinkMap,
}

/// glibc's `struct r_debug_extended`.
#[repr(C)]
struct Namespace {
    version: c_int,
    first: *const LinkMap,
    breakpoint: usize,
    state: c_int,
    loader: usize,
    /// Only there from version 2 on.
    next: *const Namespace,
}

unsafe extern "C" {
    static mut _r_debug: Namespace;
}

fn auxiliary(key: libc::c_ulong) -> usize {
    // SAFETY: `getauxval` only reads what the kernel passed to the process.
    unsafe { libc::getauxval(key) as usize }
}

/// Bytes in a page.
pub fn page_size() -> usize {
    auxiliary(libc::AT_PAGESZ)
}

/// The modules of every linker namespace, the program first. `wanted` is given an address within each,
/// and returns false to skip that module cheaply.
///
/// # Safety
///
/// No other thread may load or unload a module while the iterator is in use, and a [`Module`] must
/// not be used after it has been unloaded.
pub unsafe fn modules(wanted: impl Fn(usize) -> bool) -> impl Iterator<Item = Module> {
    // SAFETY: the loader's lists do not change meanwhile, and `next` is read only where the version says that it exists.
    unsafe {
        let namespaces = iter::successors(Some(&raw const _r_debug), |&namespace| {
            ((*namespace).version >= 2).then(|| (*namespace).next).filter(|next| !next.is_null())
        });
        let maps =
            namespaces.flat_map(|namespace| iter::successors((*namespace).first.as_ref(), |map| map.next.as_ref()));
        maps.filter(move |map| wanted(map.dynamic)).filter_map(|map| Module::of(map))
    }
}

/// Calls `visit` with the [`modules`], under the lock that keeps the loader from changing its lists. This
/// enters the loader, so it is not for hooks. A module may not be relocated yet.
pub fn with_modules(mut visit: impl FnMut(&mut dyn Iterator<Item = Module>)) {
    unsafe extern "C" fn first(_: *mut libc::dl_phdr_info, _: usize, visit: *mut libc::c_void) -> c_int {
        // SAFETY: `with_modules` passes a pointer to a closure of this type.
        unsafe { (*visit.cast::<&mut dyn FnMut()>())() };
        1
    }
    // SAFETY: the closure runs within `dl_iterate_phdr`, which holds the loader's lock.
    let mut visit: &mut dyn FnMut() = &mut || visit(&mut unsafe { modules(|_| true) });
    // SAFETY: the closure outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(first), (&raw mut visit).cast()) };
}

/// The module at an address, also in a namespace that [`modules`] misses: glibc lists only the first before 2.35.
///
/// # Safety
///
/// The calling thread must be loading that module, since this takes the loader's lock.
pub unsafe fn unlisted_module_at(address: usize) -> Option<Module> {
    const RTLD_DL_LINKMAP: c_int = 2;
    let mut map: *mut libc::c_void = std::ptr::null_mut();
    // SAFETY: the loader never raises the version again once it is 2, and `dladdr1` writes only these two results.
    unsafe {
        (_r_debug.version < 2 && modules(|_| true).all(|module| !module.range().contains(&address))).then_some(())?;
        libc::dladdr1(address as *const _, &mut std::mem::zeroed(), &raw mut map, RTLD_DL_LINKMAP);
        Module::of(map.cast::<LinkMap>().as_ref()?)
    }
}

/// A program or library in memory.
#[derive(Clone, Copy, Debug)]
pub struct Module {
    bias: usize,
    name: &'static CStr,
    headers: &'static [Elf64_Phdr],
}

impl Module {
    /// # Safety
    ///
    /// `map` must belong to a module that is still loaded.
    unsafe fn of(map: &LinkMap) -> Option<Self> {
        // SAFETY: the loader keeps the name for as long as the module.
        let name = if map.name.is_null() { c"" } else { unsafe { CStr::from_ptr(map.name) } };
        let candidate = |headers: usize, count: usize| {
            // SAFETY: both callers have found this many program headers at that address.
            let headers = unsafe { slice::from_raw_parts(headers as *const Elf64_Phdr, count) };
            let module = Self { bias: map.bias, name, headers };
            (module.segment(libc::PT_DYNAMIC)?.start == map.dynamic).then_some(module)
        };
        let behind_elf_header = |page: usize| {
            // SAFETY: the page is readable.
            let header = is_readable(page).then(|| unsafe { &*(page as *const Elf64_Ehdr) })?;
            let offset = header.e_phoff as usize;
            let count = usize::from(header.e_phnum);
            let end = page.checked_add(offset)?.checked_add(count * size_of::<Elf64_Phdr>())?;
            (header.e_ident.starts_with(b"\x7fELF") && is_readable(end - 1)).then(|| candidate(page + offset, count))?
        };
        // A library's ELF header is at its bias, unless it was linked for a fixed address.
        let pages_below = (map.bias..map.dynamic).step_by(page_size()).rev().take(1 << 18);
        // Only the program has no name. A library's dynamic section may be at the same offset by chance.
        let as_program = name.is_empty().then(|| candidate(auxiliary(libc::AT_PHDR), auxiliary(libc::AT_PHNUM)));
        as_program.flatten().or_else(|| iter::once(map.bias).chain(pages_below).find_map(behind_elf_header))
    }

    /// The module's path as the loader has it: perhaps relative, and empty for the program.
    pub fn name(&self) -> &CStr {
        self.name
    }

    /// What the loader has added to the addresses in the module's file.
    pub fn bias(&self) -> usize {
        self.bias
    }

    /// Whether the module is the main program.
    pub fn is_program(&self) -> bool {
        self.headers.as_ptr() as usize == auxiliary(libc::AT_PHDR)
    }

    /// Whether the module is the dynamic loader.
    pub fn is_loader(&self) -> bool {
        // SAFETY: the loader sets this field before any other code runs, and never again.
        self.range().contains(&unsafe { _r_debug.breakpoint })
    }

    /// Whether the module is the code that the kernel maps into every process.
    pub fn is_vdso(&self) -> bool {
        self.range().start == auxiliary(libc::AT_SYSINFO_EHDR)
    }

    fn addresses(&self, header: &Elf64_Phdr) -> Range<usize> {
        let start = self.bias.wrapping_add(header.p_vaddr as usize);
        start..start.wrapping_add(header.p_memsz as usize)
    }

    fn headers_of(&self, kind: u32) -> impl Iterator<Item = &'static Elf64_Phdr> + use<> {
        self.headers.iter().filter(move |header| header.p_type == kind)
    }

    pub(crate) fn segment(&self, kind: u32) -> Option<Range<usize>> {
        self.headers_of(kind).next().map(|header| self.addresses(header))
    }

    /// The addresses from the module's first loaded byte to its last.
    pub fn range(&self) -> Range<usize> {
        let loaded = self.headers_of(libc::PT_LOAD).map(|header| self.addresses(header));
        loaded.reduce(|all, one| all.start.min(one.start)..all.end.max(one.end)).unwrap_or_default()
    }

    fn header_at(&self, address: usize) -> Option<&'static Elf64_Phdr> {
        self.headers_of(libc::PT_LOAD).find(|header| self.addresses(header).contains(&address))
    }

    /// The bytes from `address` to the end of that segment; none if they cannot be read.
    pub fn bytes_from(&self, address: usize) -> &[u8] {
        self.header_at(address).filter(|header| header.p_flags & libc::PF_R != 0).map_or(&[], |header| {
            // SAFETY: a readable segment of a module that is in memory.
            unsafe { slice::from_raw_parts(address as *const u8, self.addresses(header).end - address) }
        })
    }

    /// The bytes in `range`, as far as they are in one readable segment.
    pub(crate) fn bytes(&self, range: &Range<usize>) -> &[u8] {
        let rest = self.bytes_from(range.start);
        &rest[..range.len().min(rest.len())]
    }

    /// The module's executable segments.
    pub fn code(&self) -> impl Iterator<Item = &[u8]> {
        let executable = self.headers_of(libc::PT_LOAD).filter(|header| header.p_flags & libc::PF_X != 0);
        executable.map(|header| self.bytes_from(self.addresses(header).start))
    }

    /// Whether a file has the module's program headers, which nearly any change to its code would change.
    pub fn has_headers_of(&self, file: &[u8]) -> bool {
        // SAFETY: the headers are plain integers with no padding.
        let headers = unsafe { slice::from_raw_parts(self.headers.as_ptr().cast(), size_of_val(self.headers)) };
        let offset = file.get(std::mem::offset_of!(Elf64_Ehdr, e_phoff)..).and_then(<[u8]>::first_chunk);
        offset
            .and_then(|&offset| file.get(usize::from_ne_bytes(offset)..))
            .is_some_and(|rest| rest.starts_with(headers))
    }

    /// The same segments as they are in the module's `file`, each with its address. One that is not all there is `None`.
    pub(crate) fn code_in_file<'a>(&self, file: &'a [u8]) -> impl Iterator<Item = Option<(usize, &'a [u8])>> {
        self.headers_of(libc::PT_LOAD).filter(|header| header.p_flags & libc::PF_X != 0).map(|header| {
            let bytes = file.get(header.p_offset as usize..)?.get(..header.p_filesz as usize)?;
            (header.p_filesz == header.p_memsz).then_some((self.addresses(header).start, bytes))
        })
    }

    /// The addresses of the segment that has `address`.
    pub(crate) fn segment_at(&self, address: usize) -> Range<usize> {
        self.header_at(address).map(|header| self.addresses(header)).unwrap_or_default()
    }

    /// The protection that the loader leaves on the page of `address`.
    pub(crate) fn protection(&self, address: usize) -> rustix::mm::MprotectFlags {
        use rustix::mm::MprotectFlags as Flags;
        let page = |address: usize| address & !(page_size() - 1);
        if self.segment(libc::PT_GNU_RELRO).is_some_and(|relro| (page(relro.start)..page(relro.end)).contains(&address))
        {
            return Flags::READ;
        }
        let flags = self.header_at(address).map_or(0, |header| header.p_flags);
        let rights = [(libc::PF_R, Flags::READ), (libc::PF_W, Flags::WRITE), (libc::PF_X, Flags::EXEC)];
        rights.into_iter().filter(|(bit, _)| flags & bit != 0).map(|(_, right)| right).collect()
    }

    /// The module's GNU build ID.
    pub fn build_id(&self) -> Option<&[u8]> {
        self.note((b"GNU\0", NT_GNU_BUILD_ID.0))
    }

    /// The body of the module's note with this owner and type. The owner's name includes its trailing NULs.
    pub fn note(&self, (owner, kind): (&[u8], u32)) -> Option<&[u8]> {
        self.headers_of(libc::PT_NOTE).find_map(|header| {
            let addresses = self.addresses(header);
            let bytes = self.bytes_from(addresses.start).get(..addresses.len())?;
            let align = if header.p_align == 8 { 8 } else { 4 };
            let mut notes = NoteIterator::<Elf>::new(NativeEndian, align, bytes).ok()?.map_while(Result::ok);
            let note = notes.find(|note| note.n_type(NativeEndian) == NoteType(kind) && note.name_bytes() == owner)?;
            Some(note.desc())
        })
    }
}
