//! Runs a program, and counts its allocations and its descendants'.
//!
//!     cargo run --release -p inject-examples --example count -- PROGRAM ARGS...

use std::process::ExitCode;

use inject_run::{Command, Event, Events};

fn main() -> anyhow::Result<ExitCode> {
    let mut words = std::env::args_os().skip(1);
    let program = words.next().ok_or_else(|| anyhow::anyhow!("usage: count PROGRAM ARGS..."))?;
    let mut allocations = 0u64;
    let outcome = Command::new(program).args(words).events(Events::ALLOC).run(|record| {
        if let Event::Alloc { .. } = record.event {
            allocations += 1;
        }
    })?;
    outcome.warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
    println!("allocations: {allocations}");
    Ok(outcome.status.code().map_or(ExitCode::FAILURE, |code| ExitCode::from(code as u8)))
}
