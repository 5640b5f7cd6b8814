//! The heap functions that are hooked wherever they are defined. Adding one is one row.

use std::ffi::CStr;

use crate::record::CallNames;

/// Where the size that the program asked for is. The numbers are indexes into the arguments.
#[derive(Clone, Copy)]
pub enum Size {
    At(usize),
    Product(usize, usize),
    /// The result is a string that fills the block.
    OfString,
    /// The result is a string of 16-bit units that fills the block.
    OfWideString,
}

/// What a function does.
#[derive(Clone, Copy)]
pub enum Shape {
    /// Returns a block, or null.
    Allocate(Size),
    /// Stores a block through its first argument, and returns 0 if it has.
    AllocateInto(Size),
    /// Replaces the block in this argument.
    Reallocate(usize, Size),
    /// Frees its first argument.
    Free,
}

impl Shape {
    /// Where the new block's size is, if there is a new block.
    #[inline(always)]
    pub fn size(self) -> Option<Size> {
        match self {
            Self::Allocate(size) | Self::AllocateInto(size) | Self::Reallocate(_, size) => Some(size),
            Self::Free => None,
        }
    }
}

/// How a function departs from the usual one of its [`Shape`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Quirk {
    None,
    /// A free whose second argument is the block's size.
    Sized,
    /// A reallocation that frees the old block even if it fails, as BSD's `reallocf` does.
    FreesOnFailure,
    /// A reallocation that is given the address of a pointer to the block. It updates that, and returns 0 or an error.
    ThroughPointer,
    /// A reallocation that never moves the block. It returns the block, or null if there is no room.
    InPlace,
    /// A reallocation that never moves the block, and returns the size that the block then has.
    InPlaceReturningSize,
    /// It frees every block of the heap that it is given, without naming them.
    WholeHeap,
}

pub struct Function {
    pub symbol: &'static str,
    /// What events call it.
    pub name: &'static CStr,
    pub shape: Shape,
    pub quirk: Quirk,
}

impl Function {
    const fn with(self, quirk: Quirk) -> Self {
        Self { quirk, ..self }
    }

    /// Has events call it by the name of the function that it is a variant of, as C++'s overloads share a name.
    const fn named(self, name: &'static CStr) -> Self {
        Self { name, ..self }
    }
}

const fn c(name: &'static CStr, shape: Shape) -> Function {
    let Ok(symbol) = name.to_str() else { panic!("a symbol is text") };
    Function { symbol, name, shape, quirk: Quirk::None }
}

const fn new(symbol: &'static str) -> Function {
    let name = if symbol.as_bytes()[3] == b'a' { c"operator new[]" } else { c"operator new" };
    Function { symbol, name, shape: FIRST, quirk: Quirk::None }
}

const fn delete(symbol: &'static str) -> Function {
    let name = if symbol.as_bytes()[3] == b'a' { c"operator delete[]" } else { c"operator delete" };
    // In a mangled name, `m` stands for a `size_t` parameter.
    let is_sized = matches!(symbol.as_bytes(), [_, _, _, _, b'P', b'v', b'm', ..]);
    Function { symbol, name, shape: Free, quirk: if is_sized { Quirk::Sized } else { Quirk::None } }
}

use Shape::{Allocate, AllocateInto, Free, Reallocate};
use Size::{At, OfString, OfWideString, Product};

const FIRST: Shape = Allocate(At(0));
const SECOND: Shape = Allocate(At(1));
const CALLOC: Shape = Allocate(Product(0, 1));
const REALLOC: Shape = Reallocate(0, At(1));
const REALLOCARRAY: Shape = Reallocate(0, Product(1, 2));
const HEAP_CALLOC: Shape = Allocate(Product(1, 2));
const HEAP_REALLOC: Shape = Reallocate(1, At(2));
const HEAP_REALLOCARRAY: Shape = Reallocate(1, Product(2, 3));
const POSIX_MEMALIGN: Shape = AllocateInto(At(2));

/// The function that frees the blocks of the one with this symbol.
pub fn free_for(symbol: &str) -> &'static str {
    let families = [("mi_", "mi_free"), ("tc_", "tc_free"), ("allocx", "dallocx")];
    families.into_iter().find(|(mark, _)| symbol.contains(mark)).map_or("free", |(_, free)| free)
}

pub static CALL_NAMES: CallNames = CallNames::new(FUNCTIONS.len(), |row| FUNCTIONS[row].name);

/// Where two symbols share an address, the earlier row gets the patch.
pub const FUNCTIONS: &[Function] = &[
    c(c"malloc", FIRST),
    c(c"free", Free),
    c(c"calloc", CALLOC),
    c(c"realloc", REALLOC),
    c(c"reallocarray", REALLOCARRAY),
    c(c"posix_memalign", POSIX_MEMALIGN),
    c(c"aligned_alloc", SECOND),
    c(c"memalign", SECOND),
    c(c"valloc", FIRST),
    c(c"pvalloc", FIRST),
    c(c"free_sized", Free).with(Quirk::Sized),
    c(c"free_aligned_sized", Free).with(Quirk::Sized),
    // C++
    new("_Znwm"),
    new("_ZnwmRKSt9nothrow_t"),
    new("_ZnwmSt11align_val_t"),
    new("_ZnwmSt11align_val_tRKSt9nothrow_t"),
    new("_Znam"),
    new("_ZnamRKSt9nothrow_t"),
    new("_ZnamSt11align_val_t"),
    new("_ZnamSt11align_val_tRKSt9nothrow_t"),
    delete("_ZdlPv"),
    delete("_ZdlPvm"),
    delete("_ZdlPvRKSt9nothrow_t"),
    delete("_ZdlPvSt11align_val_t"),
    delete("_ZdlPvmSt11align_val_t"),
    delete("_ZdlPvSt11align_val_tRKSt9nothrow_t"),
    delete("_ZdaPv"),
    delete("_ZdaPvm"),
    delete("_ZdaPvRKSt9nothrow_t"),
    delete("_ZdaPvSt11align_val_t"),
    delete("_ZdaPvmSt11align_val_t"),
    delete("_ZdaPvSt11align_val_tRKSt9nothrow_t"),
    // jemalloc
    c(c"mallocx", FIRST),
    c(c"rallocx", REALLOC),
    c(c"xallocx", REALLOC).with(Quirk::InPlaceReturningSize),
    c(c"dallocx", Free),
    c(c"sdallocx", Free).with(Quirk::Sized),
    // tcmalloc
    c(c"tc_malloc", FIRST),
    c(c"tc_malloc_skip_new_handler", FIRST),
    c(c"tc_valloc", FIRST),
    c(c"tc_pvalloc", FIRST),
    c(c"tc_new", FIRST),
    c(c"tc_newarray", FIRST),
    c(c"tc_new_nothrow", FIRST),
    c(c"tc_newarray_nothrow", FIRST),
    c(c"tc_new_aligned", FIRST).named(c"tc_new"),
    c(c"tc_new_aligned_nothrow", FIRST).named(c"tc_new"),
    c(c"tc_newarray_aligned", FIRST).named(c"tc_newarray"),
    c(c"tc_newarray_aligned_nothrow", FIRST).named(c"tc_newarray"),
    c(c"tc_memalign", SECOND),
    c(c"tc_calloc", CALLOC),
    c(c"tc_realloc", REALLOC),
    c(c"tc_posix_memalign", POSIX_MEMALIGN),
    c(c"tc_free", Free),
    c(c"tc_free_sized", Free).with(Quirk::Sized),
    c(c"tc_cfree", Free),
    c(c"tc_delete", Free),
    c(c"tc_deletearray", Free),
    c(c"tc_delete_sized", Free).with(Quirk::Sized),
    c(c"tc_deletearray_sized", Free).with(Quirk::Sized),
    c(c"tc_delete_nothrow", Free).named(c"tc_delete"),
    c(c"tc_delete_aligned", Free).named(c"tc_delete"),
    c(c"tc_delete_aligned_nothrow", Free).named(c"tc_delete"),
    c(c"tc_delete_sized_aligned", Free).named(c"tc_delete_sized").with(Quirk::Sized),
    c(c"tc_deletearray_nothrow", Free).named(c"tc_deletearray"),
    c(c"tc_deletearray_aligned", Free).named(c"tc_deletearray"),
    c(c"tc_deletearray_aligned_nothrow", Free).named(c"tc_deletearray"),
    c(c"tc_deletearray_sized_aligned", Free).named(c"tc_deletearray_sized").with(Quirk::Sized),
    // mimalloc
    c(c"mi_malloc", FIRST),
    c(c"mi_zalloc", FIRST),
    c(c"mi_malloc_small", FIRST),
    c(c"mi_zalloc_small", FIRST),
    c(c"mi_malloc_aligned", FIRST),
    c(c"mi_zalloc_aligned", FIRST),
    c(c"mi_malloc_aligned_at", FIRST),
    c(c"mi_zalloc_aligned_at", FIRST),
    c(c"mi_valloc", FIRST),
    c(c"mi_pvalloc", FIRST),
    c(c"mi_new", FIRST),
    c(c"mi_new_nothrow", FIRST),
    c(c"mi_new_aligned", FIRST),
    c(c"mi_new_aligned_nothrow", FIRST),
    c(c"mi_memalign", SECOND),
    c(c"mi_aligned_alloc", SECOND),
    c(c"mi_heap_malloc", SECOND),
    c(c"mi_heap_zalloc", SECOND),
    c(c"mi_heap_malloc_small", SECOND),
    c(c"mi_heap_malloc_aligned", SECOND),
    c(c"mi_heap_zalloc_aligned", SECOND),
    c(c"mi_heap_malloc_aligned_at", SECOND),
    c(c"mi_heap_zalloc_aligned_at", SECOND),
    c(c"mi_heap_alloc_new", SECOND),
    c(c"mi_calloc", CALLOC),
    c(c"mi_mallocn", CALLOC),
    c(c"mi_calloc_aligned", CALLOC),
    c(c"mi_calloc_aligned_at", CALLOC),
    c(c"mi_new_n", CALLOC),
    c(c"mi_heap_calloc", HEAP_CALLOC),
    c(c"mi_heap_mallocn", HEAP_CALLOC),
    c(c"mi_heap_calloc_aligned", HEAP_CALLOC),
    c(c"mi_heap_calloc_aligned_at", HEAP_CALLOC),
    c(c"mi_heap_alloc_new_n", HEAP_CALLOC),
    c(c"mi_strdup", Allocate(OfString)),
    c(c"mi_strndup", Allocate(OfString)),
    c(c"mi_heap_strdup", Allocate(OfString)),
    c(c"mi_heap_strndup", Allocate(OfString)),
    c(c"mi_mbsdup", Allocate(OfString)),
    c(c"mi_wcsdup", Allocate(OfWideString)),
    c(c"mi_posix_memalign", POSIX_MEMALIGN),
    c(c"mi_realloc", REALLOC),
    c(c"mi_rezalloc", REALLOC),
    c(c"mi_realloc_aligned", REALLOC),
    c(c"mi_rezalloc_aligned", REALLOC),
    c(c"mi_realloc_aligned_at", REALLOC),
    c(c"mi_rezalloc_aligned_at", REALLOC),
    c(c"mi_reallocf", REALLOC).with(Quirk::FreesOnFailure),
    c(c"mi_expand", REALLOC).with(Quirk::InPlace),
    c(c"mi__expand", REALLOC).with(Quirk::InPlace),
    c(c"mi_new_realloc", REALLOC),
    c(c"mi_reallocn", REALLOCARRAY),
    c(c"mi_recalloc", REALLOCARRAY),
    c(c"mi_reallocarray", REALLOCARRAY),
    c(c"mi_new_reallocn", REALLOCARRAY),
    c(c"mi_recalloc_aligned", REALLOCARRAY),
    c(c"mi_recalloc_aligned_at", REALLOCARRAY),
    c(c"mi_aligned_recalloc", REALLOCARRAY),
    c(c"mi_aligned_offset_recalloc", REALLOCARRAY),
    c(c"mi_reallocarr", REALLOCARRAY).with(Quirk::ThroughPointer),
    c(c"mi_heap_realloc", HEAP_REALLOC),
    c(c"mi_heap_rezalloc", HEAP_REALLOC),
    c(c"mi_heap_realloc_aligned", HEAP_REALLOC),
    c(c"mi_heap_realloc_aligned_at", HEAP_REALLOC),
    c(c"mi_heap_rezalloc_aligned", HEAP_REALLOC),
    c(c"mi_heap_rezalloc_aligned_at", HEAP_REALLOC),
    c(c"mi_heap_reallocf", HEAP_REALLOC).with(Quirk::FreesOnFailure),
    c(c"mi_heap_reallocn", HEAP_REALLOCARRAY),
    c(c"mi_heap_recalloc", HEAP_REALLOCARRAY),
    c(c"mi_heap_recalloc_aligned", HEAP_REALLOCARRAY),
    c(c"mi_heap_recalloc_aligned_at", HEAP_REALLOCARRAY),
    c(c"mi_free", Free),
    c(c"mi_cfree", Free),
    c(c"mi_free_size", Free).with(Quirk::Sized),
    c(c"mi_free_aligned", Free),
    c(c"mi_free_size_aligned", Free).with(Quirk::Sized),
    c(c"mi_heap_destroy", Free).with(Quirk::WholeHeap),
];

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};
    use std::process::Command;

    use super::FUNCTIONS;

    /// The exports that neither give the program a block nor take one from it. A `*` stands for any ending.
    const OTHERS: &str = "
        mallctl* mallinfo mallopt malloc_good_size malloc_size malloc_stats* malloc_usable_size nallocx sallocx
        mmap* mremap munmap sbrk __start_* __stop_*
        tc_mallinfo tc_malloc_size tc_malloc_stats tc_mallopt tc_nallocx tc_query_new_mode tc_set_new_mode tc_version
        mi_arena_area mi_check_owned mi_collect mi_debug_* mi_good_size mi_is_* mi_malloc_good_size mi_malloc_size
        mi_malloc_usable_size mi_manage_* mi_option_* mi_process_* mi_register_* mi_reserve_* mi_stats_* mi_thread_*
        mi_usable_size mi_version mi_heap_check_owned mi_heap_collect mi_heap_contains_block mi_heap_delete
        mi_heap_get_* mi_heap_new mi_heap_new_in_arena mi_heap_set_default mi_heap_visit_blocks mi_wdupenv_s";
    /// mimalloc's names from other systems, which only jump to a function that is in the table. They have no row, because
    /// a program may use such a name for something else.
    const ONLY_JUMP: &str = "
        _aligned_malloc cfree vfree reallocarr __libc_memalign __libc_pvalloc __libc_valloc __posix_memalign";

    /// These often allocate nothing. When they do, they call a function that is in the table, and that call is the event.
    const ONLY_CALL: &str = "mi_dupenv_s mi_heap_realpath mi_realpath";

    fn output(program: &str, arguments: &[&str]) -> String {
        let output = Command::new(program).args(arguments).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    /// The address of each C function and each `operator new` and `operator delete` that a library exports.
    fn exports(library: &str) -> BTreeMap<String, String> {
        let path = output("cc", &[&format!("-print-file-name={library}")]);
        let listing = output("nm", &["--dynamic", "--defined-only", path.trim()]);
        let function = |line: &str| {
            let [address, "T" | "W", name] = Vec::from_iter(line.split(' '))[..] else { return None };
            let is_operator = name.starts_with("_Zn") || name.starts_with("_Zd");
            (is_operator || !name.contains(char::is_uppercase)).then(|| (name.to_owned(), address.to_owned()))
        };
        listing.lines().filter_map(function).collect()
    }

    fn is_listed(list: &str, name: &str) -> bool {
        list.split_whitespace().any(|item| item.strip_suffix('*').map_or(item == name, |start| name.starts_with(start)))
    }

    #[test]
    #[ignore = "needs jemalloc, mimalloc and tcmalloc: scripts/test runs it"]
    fn the_table_has_every_entry_point_of_each_allocator() {
        let mut unused = BTreeSet::from_iter(FUNCTIONS.iter().map(|row| row.symbol));
        for library in ["libjemalloc.so.2", "libmimalloc.so.2", "libtcmalloc.so.4"] {
            let exports = exports(library);
            let hooked = BTreeSet::from_iter(FUNCTIONS.iter().filter_map(|row| exports.get(row.symbol)));
            let missing = exports.iter().filter(|(_, address)| !hooked.contains(address)).map(|(name, _)| name);
            let missing =
                missing.filter(|name| ![OTHERS, ONLY_JUMP, ONLY_CALL].iter().any(|list| is_listed(list, name)));
            assert_eq!(Vec::from_iter(missing), [""; 0], "{library}");
            unused.retain(|&symbol| !exports.contains_key(symbol));
        }
        // This catches a misspelt row. Only recent libraries have C23's two functions.
        unused.retain(|symbol| !["free_sized", "free_aligned_sized"].contains(symbol));
        assert_eq!(unused, BTreeSet::new());
    }
}
