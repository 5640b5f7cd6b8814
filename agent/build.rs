//! Tells dependents where the source of this crate and of the three below it is: the launcher builds
//! the library that it embeds from them.

use std::env;

fn main() -> Result<(), env::VarError> {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::metadata=agent={}", env::var("CARGO_MANIFEST_DIR")?);
    println!("cargo::metadata=hook={}", env::var("DEP_INJECT_HOOK_SOURCE")?);
    println!("cargo::metadata=protocol={}", env::var("DEP_INJECT_PROTOCOL_SOURCE")?);
    println!("cargo::metadata=trace={}", env::var("DEP_INJECT_TRACE_SOURCE")?);
    Ok(())
}
