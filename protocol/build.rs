//! Tells dependents where this crate's source is: the launcher builds the library that it embeds from it.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::metadata=source={}", env!("CARGO_MANIFEST_DIR"));
}
