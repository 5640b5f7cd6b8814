//! The `libagent.so` that the build script chose to embed.

use anyhow::Context;
use object::NativeEndian;
use object::read::Object;
use object::read::elf::ElfFile64;

/// The library's bytes.
pub static AGENT: &[u8] = include_bytes!(env!("AGENT_FILE"));

// The build script cannot see a `panic` setting that was given with `cargo --config`.
const _: () = assert!(
    cfg!(panic = "unwind") || option_env!("AGENT_SHARES_PROFILE").is_none(),
    "the agent must unwind; to abort in the launcher alone, set CARGO_PROFILE_RELEASE_PANIC=abort"
);

/// The library's build ID in hexadecimal, which differs between any two versions of it.
pub fn build_id() -> anyhow::Result<String> {
    let id = ElfFile64::<NativeEndian>::parse(AGENT).and_then(|library| library.build_id());
    let id = id.ok().flatten().context("this launcher was built with an agent that has no build ID")?;
    Ok(id.iter().map(|byte| format!("{byte:02x}")).collect())
}
