//! `inject-info`: says what the agent can be told, and whether it works here.

use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::process::ExitCode;

use agent::Events;
use anyhow::Context;
use clap::Parser;
use trace::settings::{self, Settings};

/// Says what inject can be told, and whether it works here.
#[derive(Parser)]
#[command(name = "inject-info", version, arg_required_else_help = true)]
struct Arguments {
    /// List every setting
    #[arg(long)]
    params: bool,
    /// Provoke each event that the settings ask for, and fail unless all arrive
    #[arg(long)]
    self_test: bool,
}

fn self_test(out: &mut impl Write) -> anyhow::Result<bool> {
    let (variables, mut settings) = (Vec::from_iter(std::env::vars_os()), Settings::default());
    let variable = |name: &str| Some(variables.iter().find(|(key, _)| key == name)?.1.as_bytes());
    settings.fill_from(variable).pop().map_or(Ok(()), Err).context("in the environment")?;
    let families = [
        ("heap", settings::Events::HEAP, Events::HEAP),
        ("map", settings::Events::MAP, Events::MAPPINGS),
        ("module", settings::Events::MODULE, Events::MODULES),
    ];
    let mut passed = true;
    for (name, _, events) in families.into_iter().filter(|&(_, family, _)| settings.events.contains(family)) {
        let outcome = agent::self_test(events);
        passed &= outcome.is_ok();
        writeln!(out, "{name}: {}", outcome.map_or_else(|error| error.to_string(), |()| "ok".into()))?;
    }
    Ok(passed)
}

fn run(arguments: &Arguments) -> anyhow::Result<bool> {
    if arguments.params {
        io::stdout().write_all(settings::describe().as_bytes())?;
    }
    Ok(!arguments.self_test || self_test(&mut io::stdout())?)
}

fn main() -> ExitCode {
    match run(&Arguments::parse()) {
        Ok(passed) => u8::from(!passed).into(),
        Err(error) => {
            eprintln!("inject-info: {error:#}");
            ExitCode::from(2)
        }
    }
}
