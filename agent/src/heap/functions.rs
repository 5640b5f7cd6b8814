//! The heap functions that are hooked wherever they are defined. Adding one is one row.

/// Where the size that the program asked for is. The numbers are places among the arguments.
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
    pub name: &'static str,
    pub shape: Shape,
}

const fn c(symbol: &'static str, shape: Shape) -> Function {
    Function { symbol, name: symbol, shape }
}

const fn new(symbol: &'static str) -> Function {
    let name = if symbol.as_bytes()[3] == b'a' { "operator new[]" } else { "operator new" };
    Function { symbol, name, shape: FIRST }
}

const fn delete(symbol: &'static str) -> Function {
    let name = if symbol.as_bytes()[3] == b'a' { "operator delete[]" } else { "operator delete" };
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

/// Where two symbols share an address, the earlier row gets the patch.
pub const FUNCTIONS: &[Function] = &[
    c("malloc", FIRST),
    c("free", Free),
    c("calloc", CALLOC),
    c("realloc", REALLOC),
    c("reallocarray", REALLOCARRAY),
    c("posix_memalign", POSIX_MEMALIGN),
    c("aligned_alloc", SECOND),
    c("memalign", SECOND),
    c("valloc", FIRST),
    c("pvalloc", FIRST),
    c("free_sized", Free),
    c("free_aligned_sized", Free),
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
    c("mallocx", FIRST),
    c("rallocx", REALLOC),
    c("dallocx", Free),
    c("sdallocx", Free),
    // tcmalloc
    c("tc_malloc", FIRST),
    c("tc_malloc_skip_new_handler", FIRST),
    c("tc_valloc", FIRST),
    c("tc_pvalloc", FIRST),
    c("tc_new", FIRST),
    c("tc_newarray", FIRST),
    c("tc_new_nothrow", FIRST),
    c("tc_newarray_nothrow", FIRST),
    c("tc_memalign", SECOND),
    c("tc_calloc", CALLOC),
    c("tc_realloc", REALLOC),
    c("tc_posix_memalign", POSIX_MEMALIGN),
    c("tc_free", Free),
    c("tc_free_sized", Free),
    c("tc_cfree", Free),
    c("tc_delete", Free),
    c("tc_deletearray", Free),
    c("tc_delete_sized", Free),
    c("tc_deletearray_sized", Free),
    // mimalloc
    c("mi_malloc", FIRST),
    c("mi_zalloc", FIRST),
    c("mi_malloc_small", FIRST),
    c("mi_zalloc_small", FIRST),
    c("mi_malloc_aligned", FIRST),
    c("mi_zalloc_aligned", FIRST),
    c("mi_malloc_aligned_at", FIRST),
    c("mi_zalloc_aligned_at", FIRST),
    c("mi_valloc", FIRST),
    c("mi_pvalloc", FIRST),
    c("mi_new", FIRST),
    c("mi_new_nothrow", FIRST),
    c("mi_new_aligned", FIRST),
    c("mi_new_aligned_nothrow", FIRST),
    c("mi_memalign", SECOND),
    c("mi_aligned_alloc", SECOND),
    c("mi_heap_malloc", SECOND),
    c("mi_heap_zalloc", SECOND),
    c("mi_heap_malloc_small", SECOND),
    c("mi_heap_malloc_aligned", SECOND),
    c("mi_heap_zalloc_aligned", SECOND),
    c("mi_calloc", CALLOC),
    c("mi_mallocn", CALLOC),
    c("mi_calloc_aligned", CALLOC),
    c("mi_new_n", CALLOC),
    c("mi_heap_calloc", Allocate(Product(1, 2))),
    c("mi_heap_mallocn", Allocate(Product(1, 2))),
    c("mi_heap_calloc_aligned", Allocate(Product(1, 2))),
    c("mi_strdup", Allocate(OfString)),
    c("mi_strndup", Allocate(OfString)),
    c("mi_heap_strdup", Allocate(OfString)),
    c("mi_heap_strndup", Allocate(OfString)),
    c("mi_posix_memalign", POSIX_MEMALIGN),
    c("mi_realloc", REALLOC),
    c("mi_rezalloc", REALLOC),
    c("mi_realloc_aligned", REALLOC),
    c("mi_rezalloc_aligned", REALLOC),
    c("mi_new_realloc", REALLOC),
    c("mi_reallocn", REALLOCARRAY),
    c("mi_recalloc", REALLOCARRAY),
    c("mi_reallocarray", REALLOCARRAY),
    c("mi_heap_realloc", Reallocate(1, At(2))),
    c("mi_heap_rezalloc", Reallocate(1, At(2))),
    c("mi_heap_realloc_aligned", Reallocate(1, At(2))),
    c("mi_free", Free),
    c("mi_cfree", Free),
    c("mi_free_size", Free),
    c("mi_free_aligned", Free),
    c("mi_free_size_aligned", Free),
];
