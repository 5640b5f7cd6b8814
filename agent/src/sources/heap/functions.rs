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

pub struct Function {
    pub symbol: &'static str,
    /// What events call it.
    pub name: &'static CStr,
    pub shape: Shape,
}

const fn c(name: &'static CStr, shape: Shape) -> Function {
    let Ok(symbol) = name.to_str() else { panic!("a symbol is text") };
    Function { symbol, name, shape }
}

const fn new(symbol: &'static str) -> Function {
    let name = if symbol.as_bytes()[3] == b'a' { c"operator new[]" } else { c"operator new" };
    Function { symbol, name, shape: FIRST }
}

const fn delete(symbol: &'static str) -> Function {
    let name = if symbol.as_bytes()[3] == b'a' { c"operator delete[]" } else { c"operator delete" };
    Function { symbol, name, shape: Free }
}

use Shape::{Allocate, AllocateInto, Free, Reallocate};
use Size::{At, OfString, Product};

const FIRST: Shape = Allocate(At(0));
const SECOND: Shape = Allocate(At(1));
const CALLOC: Shape = Allocate(Product(0, 1));
const REALLOC: Shape = Reallocate(0, At(1));
const REALLOCARRAY: Shape = Reallocate(0, Product(1, 2));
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
    c(c"free_sized", Free),
    c(c"free_aligned_sized", Free),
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
    c(c"dallocx", Free),
    c(c"sdallocx", Free),
    // tcmalloc
    c(c"tc_malloc", FIRST),
    c(c"tc_malloc_skip_new_handler", FIRST),
    c(c"tc_valloc", FIRST),
    c(c"tc_pvalloc", FIRST),
    c(c"tc_new", FIRST),
    c(c"tc_newarray", FIRST),
    c(c"tc_new_nothrow", FIRST),
    c(c"tc_newarray_nothrow", FIRST),
    c(c"tc_memalign", SECOND),
    c(c"tc_calloc", CALLOC),
    c(c"tc_realloc", REALLOC),
    c(c"tc_posix_memalign", POSIX_MEMALIGN),
    c(c"tc_free", Free),
    c(c"tc_free_sized", Free),
    c(c"tc_cfree", Free),
    c(c"tc_delete", Free),
    c(c"tc_deletearray", Free),
    c(c"tc_delete_sized", Free),
    c(c"tc_deletearray_sized", Free),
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
    c(c"mi_calloc", CALLOC),
    c(c"mi_mallocn", CALLOC),
    c(c"mi_calloc_aligned", CALLOC),
    c(c"mi_new_n", CALLOC),
    c(c"mi_heap_calloc", Allocate(Product(1, 2))),
    c(c"mi_heap_mallocn", Allocate(Product(1, 2))),
    c(c"mi_heap_calloc_aligned", Allocate(Product(1, 2))),
    c(c"mi_strdup", Allocate(OfString)),
    c(c"mi_strndup", Allocate(OfString)),
    c(c"mi_heap_strdup", Allocate(OfString)),
    c(c"mi_heap_strndup", Allocate(OfString)),
    c(c"mi_posix_memalign", POSIX_MEMALIGN),
    c(c"mi_realloc", REALLOC),
    c(c"mi_rezalloc", REALLOC),
    c(c"mi_realloc_aligned", REALLOC),
    c(c"mi_rezalloc_aligned", REALLOC),
    c(c"mi_new_realloc", REALLOC),
    c(c"mi_reallocn", REALLOCARRAY),
    c(c"mi_recalloc", REALLOCARRAY),
    c(c"mi_reallocarray", REALLOCARRAY),
    c(c"mi_heap_realloc", Reallocate(1, At(2))),
    c(c"mi_heap_rezalloc", Reallocate(1, At(2))),
    c(c"mi_heap_realloc_aligned", Reallocate(1, At(2))),
    c(c"mi_free", Free),
    c(c"mi_cfree", Free),
    c(c"mi_free_size", Free),
    c(c"mi_free_aligned", Free),
    c(c"mi_free_size_aligned", Free),
];
