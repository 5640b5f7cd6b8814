//! Looks up the functions of this very program and of its libc.

use inject_hook::Module;
use inject_hook::symbols::Exports;

// Each function is two instructions long. One has only a symbol, and the other only an unwind entry.
std::arch::global_asm!(
    ".pushsection .text",
    ".balign 16",
    ".type with_symbol, %function",
    "with_symbol: nop; ret",
    ".balign 16",
    ".cfi_startproc",
    "nop; ret",
    ".cfi_endproc",
    ".popsection",
);

unsafe extern "C" {
    fn with_symbol();
}

fn module_at(address: usize) -> Module {
    // SAFETY: no test here loads or unloads a library.
    unsafe { inject_hook::modules(|_| true) }.find(|module| module.range().contains(&address)).unwrap()
}

#[test]
fn a_function_starts_only_where_a_symbol_or_an_unwind_entry_does() {
    static DATA: [u8; 16] = [0x90; 16];
    let first = with_symbol as *const () as usize;
    let program = module_at(first);
    let starts = Vec::from_iter((0..24).filter(|offset| program.is_function_start(first + offset)).take(2));
    assert_eq!(starts, [0, 16]);
    for elsewhere in [first + 17, DATA.as_ptr() as usize, program.bias(), 0] {
        assert!(!program.is_function_start(elsewhere), "{elsewhere:#x}");
    }
}

#[test]
fn exports_are_where_the_loader_finds_them() {
    let malloc = libc::malloc as *const () as usize;
    let libc = module_at(malloc);
    let exports = Exports::of(&libc);
    assert_eq!(exports.soname(), Some(&b"libc.so.6"[..]));
    assert_eq!(exports.function("malloc").map(|function| function.address), Some(malloc));
    // No such symbol, data, an IFUNC, and an import.
    for name in ["mallocs", "environ", "strlen", "_dl_argv"] {
        assert_eq!(exports.function(name), None, "{name}");
    }
    assert!(exports.functions().count() > 2000);
    for symbol in exports.functions().filter(|symbol| symbol.name.starts_with(b"str") && !symbol.is_indirect) {
        assert!(exports.function(symbol.name).is_some(), "{}", symbol.name.escape_ascii());
        assert!(libc.is_function_start(symbol.function.address));
    }
    assert!(libc.build_id().is_some_and(|id| id.len() == 20));
}
