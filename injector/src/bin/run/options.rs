//! The command line and the environment, and the settings that they add up to.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use anyhow::Context;
use trace::settings::{PREFIX, Settings, TABLE};

/// Runs a program, records what it does with memory, and sums that up on stderr.
#[derive(clap::Parser)]
#[command(name = "inject-run", version, args_override_self = true, after_help = settings_help())]
#[command(override_usage = "inject-run [OPTIONS] [--] PROGRAM [ARGS]...")]
pub struct Options {
    /// The trace, a folder [default: inject.PROGRAM.PID]
    #[arg(short, long, value_name = "DIR")]
    output: Option<OsString>,
    /// No summary; warnings stay
    #[arg(short, long)]
    pub quiet: bool,
    /// Replace another run's trace in that folder
    #[arg(long)]
    overwrite: bool,
    /// Any of heap,map,module,gpu, or none [default: all four]
    #[arg(long, value_name = "LIST")]
    events: Option<OsString>,
    /// Frames kept for each allocation and mapping; 0 keeps none [default: 64]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    stack_depth: Option<OsString>,
    /// Also show events on stderr as they happen
    #[arg(long)]
    pub print: bool,
    /// Any of the settings below; repeatable
    #[arg(long, value_name = "NAME=VALUE")]
    set: Vec<OsString>,
    /// Print the path of libagent.so, for LD_PRELOAD, and exit
    #[arg(long, conflicts_with = "command")]
    pub agent_path: bool,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", trailing_var_arg = true, required_unless_present = "agent_path")]
    pub command: Vec<OsString>,
}

fn settings_help() -> String {
    let rows = TABLE.map(|row| {
        let default = if row.default.is_empty() { String::new() } else { format!(" [default: {}]", row.default) };
        format!("  {:<16}{}\n{:18}Takes {}{default}\n", row.name, row.help, "", row.allowed)
    });
    format!("Settings, also read from {PREFIX}NAME:\n{}", rows.concat())
}

impl Options {
    /// A flag overrides `--set`, and that the environment.
    pub fn settings(&self, environment: &Environment) -> anyhow::Result<Settings> {
        let mut settings = Settings::default();
        for pair in &self.set {
            let mut parts = pair.as_bytes().splitn(2, |&byte| byte == b'=');
            let (name, value) =
                parts.next().zip(parts.next()).with_context(|| format!("--set takes NAME=VALUE, not {pair:?}"))?;
            settings.set(&String::from_utf8_lossy(name), value)?;
        }
        let overwrite = self.overwrite.then(|| "yes".into());
        for (name, value) in [
            ("OUTPUT", &self.output),
            ("OVERWRITE", &overwrite),
            ("EVENTS", &self.events),
            ("STACK_DEPTH", &self.stack_depth),
        ] {
            value.as_ref().map_or(Ok(()), |value| settings.set(name, value.as_bytes()))?;
        }
        match settings.fill_from(|name| environment.get(name)).into_iter().next() {
            Some(error) => Err(error).context("in the environment"),
            None => Ok(settings),
        }
    }
}

/// The launcher's variables. Of two with one name the later counts, as for the loader.
pub struct Environment(HashMap<OsString, OsString>);

impl Environment {
    pub fn current() -> Self {
        Self(std::env::vars_os().collect())
    }

    pub fn get(&self, name: &str) -> Option<&[u8]> {
        self.0.get(OsStr::new(name)).map(|value| value.as_bytes())
    }
}
