//! Which symbol names an address, and how it is demangled.

use std::fs;

use inject_tests::*;
use protocol::symbols::demangle;

use super::{TABLE, allocation, calls, functions};

#[test]
fn labels_within_a_function_and_names_that_look_mangled_change_nothing() {
    let sandbox = Sandbox::default();
    sandbox.build("programs/names/table.c", &["-g0", "-Dmake_entry=f", "-Dfill_table=Pi"]);
    sandbox.record(&["./table"]);
    assert_eq!(functions(&allocation(&sandbox, 7001, &[])), ["f", "Pi", TABLE[3]]);
}

#[test]
fn two_functions_of_one_name_and_two_modules_of_one_layout_stay_apart() {
    let sandbox = Sandbox::default();
    let layout = ["-Wl,-z,norelro", "-Wl,--section-start=.dynamic=0x200000"];
    sandbox.build("programs/names/libtree.c", &layout);
    sandbox.build("programs/names/opens_tree.c", &layout);
    sandbox.launch(&["-F", "advance", "-F", "libtree!advance", "./opens_tree"]).run().quiet();
    assert_eq!(calls(&sandbox), [("advance".into(), 1), ("advance".into(), 2)]);
    assert_eq!(functions(&allocation(&sandbox, 7001, &[])), ["advance", "build_tree", "main"]);
}

#[test]
fn a_deep_name_is_demangled_and_an_exploding_one_is_cut_short() {
    let sandbox = Sandbox::default();
    let deep = format!("_Z4deepI5LayerI{}i{}Evv", "S0_I".repeat(59), "E".repeat(60));
    let levels = (0..13).map(|level| format!("S_I{}E", format!("S{level:X}_").repeat(8)));
    let exploding = format!("-Dfill_table=_Z4grow3RowIiiiiiiiiE{}", String::from_iter(levels));
    sandbox.build("programs/names/table.c", &["-g0", &format!("-Dmake_entry={deep}"), &exploding]);
    sandbox.launch(&["-F", "deep*", "-F", "grow*", "./table"]).run().quiet();
    let stack = functions(&allocation(&sandbox, 7001, &[]));
    assert!(stack[0].starts_with(&format!("void deep<{}int>", "Layer<".repeat(60))), "{}", stack[0]);
    assert!(stack[1].starts_with("grow(Row<int, ") && stack[1].len() == demangle::MAX_NAME_BYTES);
    assert_eq!(calls(&sandbox), [(stack[1].clone(), 1), (stack[0].clone(), 3)]);
}

#[test]
#[ignore = "needs libLLVM: scripts/test runs it"]
fn nearly_all_of_llvms_symbols_are_demangled() {
    let sandbox = Sandbox::default();
    let script = "library=$(ldd \"$(command -v clang)\" | awk '/libLLVM/ {print $3}')
        nm -D --defined-only --without-symbol-versions -j \"$library\" | grep ^_Z >symbols; c++filt <symbols";
    let theirs = sandbox.shell(script).run().quiet();
    let symbols = fs::read_to_string(sandbox.path("symbols")).unwrap();
    let readable = symbols.lines().zip(theirs.lines()).filter(|(symbol, name)| symbol != name);
    let (read, unread): (Vec<_>, Vec<_>) = readable.partition(|(symbol, _)| demangle::full(symbol).is_some());
    println!("{} are demangled, and {} are not", read.len(), unread.len());
    assert!(read.len() > 20_000 && unread.len() * 1000 <= read.len(), "{} such as {:?}", unread.len(), &unread[..5]);
}
