//! The command line and the environment, and the settings that they add up to.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use object::{Object, ObjectSymbol};
use trace::settings::{self, Settings, VT_HOOK_NAMES};

/// Runs a program, records what it does with memory, and sums that up on stderr.
#[derive(clap::Parser)]
#[command(name = "inject-run", version, args_override_self = true, after_help = settings::describe())]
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
    /// Record entry and exit of the program's functions and library calls, or with MODULE!GLOB a library's; repeatable
    #[arg(short = 'F', long, value_name = "GLOB")]
    function: Vec<String>,
    /// Leave these functions out; repeatable
    #[arg(short = 'N', long, value_name = "GLOB")]
    not_function: Vec<String>,
    /// Leave out calls that are within this many recorded ones
    #[arg(long, value_name = "N")]
    call_depth: Option<OsString>,
    /// Leave out calls that are shorter than this, such as 10us
    #[arg(long, value_name = "TIME")]
    min_duration: Option<OsString>,
    /// Also show events on stderr as they happen
    #[arg(long)]
    pub print: bool,
    /// Load a Rust or C subscriber into the program; repeatable
    #[arg(long, value_name = "LIB")]
    subscriber: Vec<PathBuf>,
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
        let list = |globs: &[String]| (!globs.is_empty()).then(|| globs.join(";").into());
        for (name, value) in [
            ("FUNCTION", &list(&self.function)),
            ("NOT_FUNCTION", &list(&self.not_function)),
            ("CALL_DEPTH", &self.call_depth),
            ("MIN_DURATION", &self.min_duration),
            ("OUTPUT", &self.output),
            ("OVERWRITE", &overwrite),
            ("EVENTS", &self.events),
            ("STACK_DEPTH", &self.stack_depth),
        ] {
            value.as_ref().map_or(Ok(()), |value| settings.set(name, value.as_bytes()))?;
        }
        if !self.subscriber.is_empty() {
            settings.set("SUBSCRIBER", &settings::join_paths(&self.subscriber))?;
        }
        settings
            .fill_from(|name| environment.get(name))
            .into_iter()
            .next()
            .map_or(Ok(()), Err)
            .context("in the environment")?;
        if let Some(path) = &settings.vt_hooks {
            let prefix = &settings.vt_hooks_prefix;
            let (hooks, lack) =
                (VT_HOOK_NAMES.map(|name| format!("{prefix}_{name}")), format!("any hook with the prefix {prefix:?}"));
            let found = find_library(path, &hooks, &lack).with_context(|| format!("cannot load {path:?}"))?;
            settings.set("VT_HOOKS", found.as_os_str().as_bytes())?;
        }
        let entry = ["agent_subscriber_v1".to_owned()];
        let find =
            |path: &PathBuf| find_library(path, &entry, &entry[0]).with_context(|| format!("cannot load {path:?}"));
        let found = settings.subscribers.iter().map(find);
        settings.set("SUBSCRIBER", &settings::join_paths(&found.collect::<Result<Vec<_>, _>>()?))?;
        Ok(settings)
    }
}

/// Its absolute path, if it defines one of these functions. If not, the error names its `lack`.
fn find_library(path: &Path, functions: &[String], lack: &str) -> anyhow::Result<PathBuf> {
    ensure!(path.metadata()?.is_file(), "it is not a file");
    let bytes = std::fs::read(path)?;
    let library = object::File::parse(&*bytes).ok().context("it is not a shared library")?;
    let is_entry = |symbol: object::Symbol<'_, '_>| {
        functions.iter().any(|name| symbol.name() == Ok(name)) && symbol.is_definition()
    };
    ensure!(library.dynamic_symbols().any(is_entry), "it does not define {lack}");
    Ok(std::path::absolute(path)?)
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
