//! The command line and the environment, and the settings that they add up to.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use clap::{Arg, ArgAction, ArgMatches};
use inject_run::cli::{BudgetFlags, Environment, Manuals};
use object::{Object, ObjectSymbol};
use protocol::settings::{self, Flag, Setting, Settings, TABLE, VT_HOOK_NAMES};
use report::Filter;

use crate::resources::Resources;

/// Runs a program, or attaches to one that is running; records what it does with memory, and sums that up on stderr.
#[derive(clap::Parser)]
#[command(name = "inject-run", version, args_override_self = true, after_long_help = settings::describe())]
#[command(override_usage = "inject-run [OPTIONS] [--] PROGRAM [ARGS]...\n       inject-run [OPTIONS] --pid PID")]
pub struct Options {
    /// Attach to this process, until Ctrl-C, SIGTERM, --duration or its end
    #[arg(short, long, value_parser = process_id, allow_negative_numbers = true)]
    #[arg(conflicts_with_all = ["command", "agent_path", "bind", "maximize_rlimits"])]
    pub pid: Option<u32>,
    /// With --pid, watch the process in the terminal; leaving that view lets go
    #[arg(long, requires = "pid", conflicts_with_all = ["command", "print"])]
    pub live: bool,
    #[command(flatten)]
    flags: Flags,
    /// No summary; warnings stay
    #[arg(short, long)]
    pub quiet: bool,
    /// Also show events on stderr as they happen
    #[arg(long)]
    pub print: bool,
    #[command(flatten)]
    pub budgets: BudgetFlags,
    #[command(flatten)]
    pub resources: Resources,
    /// Any of the settings, which --help lists; repeatable
    #[arg(long, value_name = "NAME=VALUE")]
    set: Vec<OsString>,
    /// Print the path of libagent.so, for LD_PRELOAD, and exit
    #[arg(long, conflicts_with = "command")]
    pub agent_path: bool,
    #[command(flatten)]
    pub manuals: Manuals,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", trailing_var_arg = true, value_hint = clap::ValueHint::CommandWithArguments)]
    #[arg(required_unless_present_any = ["pid", "agent_path", "man", "completions"])]
    pub command: Vec<OsString>,
}

fn process_id(text: &str) -> Result<u32, &'static str> {
    if text.split_whitespace().count() > 1 {
        return Err("it takes the ID of one process, and that is a list");
    }
    let number = text.trim().parse::<i32>().ok().filter(|&number| number > 0);
    number.map(i32::cast_unsigned).ok_or("it takes the ID of a process, as ps or pidof prints it")
}

// The settings that were given by their own flags, which are made from the table of settings.
struct Flags {
    /// Each setting's name and value.
    given: Vec<(&'static str, Vec<u8>)>,
}

fn flag_of(row: &Setting) -> Option<Arg> {
    let flag = Arg::new(row.name).long(row.name.to_lowercase().replace('_', "-"));
    let help = row.help.trim_end_matches('.');
    let with_value = flag.clone().value_parser(clap::value_parser!(OsString));
    let repeatable = with_value.clone().action(ArgAction::Append).help(format!("{help}; repeatable"));
    Some(match row.flag {
        Flag::None => return None,
        Flag::Switch => flag.action(ArgAction::SetTrue).help(help),
        Flag::Value(letter, name) => {
            let default = if row.default.is_empty() { String::new() } else { format!(" [default: {}]", row.default) };
            with_value.short(letter).value_name(name).allow_negative_numbers(true).help(format!("{help}{default}"))
        }
        Flag::Globs(letter) => repeatable.short(letter).value_name("GLOB"),
        Flag::Paths(name) => repeatable.value_name(name),
    })
}

impl clap::Args for Flags {
    fn augment_args(command: clap::Command) -> clap::Command {
        command.args(TABLE.iter().filter_map(flag_of))
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Flags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let value = |row: &Setting| match row.flag {
            Flag::None => None,
            Flag::Switch => matches.get_flag(row.name).then(|| b"yes".into()),
            Flag::Paths(_) => {
                Some(settings::join_paths(&Vec::from_iter(matches.get_raw(row.name)?.map(PathBuf::from))))
            }
            Flag::Value(..) | Flag::Globs(_) => {
                Some(Vec::from_iter(matches.get_raw(row.name)?.map(OsStrExt::as_bytes)).join(&b';'))
            }
        };
        Ok(Self { given: TABLE.iter().filter_map(|row| Some((row.name, value(row)?))).collect() })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|new| *self = new)
    }
}

impl Options {
    /// The processes to judge and show.
    pub fn filter(&self) -> Filter {
        Filter { programs: self.budgets.process.clone(), ..Filter::default() }
    }

    /// A setting's own flag overrides `--set`, which overrides the environment.
    pub fn settings(&self, environment: &Environment) -> anyhow::Result<Settings> {
        let mut settings = Settings::default();
        for pair in &self.set {
            let mut parts = pair.as_bytes().splitn(2, |&byte| byte == b'=');
            let (name, value) =
                parts.next().zip(parts.next()).with_context(|| format!("--set takes NAME=VALUE, not {pair:?}"))?;
            settings.set(&String::from_utf8_lossy(name), value)?;
        }
        self.flags.given.iter().try_for_each(|(name, value)| settings.set(name, value))?;
        if self.budgets.max_lost.is_some() {
            settings.set("LEAKS", b"yes")?;
        }
        if let Some(error) = settings.fill_from(|name| environment.get(name)).into_iter().next() {
            return Err(error).context("in the environment");
        }
        if let Some(obstacle) = settings.obstacle_to_scan() {
            bail!("cannot scan for leaks: {obstacle}");
        }
        if let Some(path) = &settings.vt_hooks {
            let prefix = &settings.vt_hooks_prefix;
            let hooks = VT_HOOK_NAMES.map(|name| format!("{prefix}_{name}"));
            let description = format!("any hook with the prefix {prefix:?}");
            let found = find_library(&search(path, environment), &hooks, &description)
                .with_context(|| format!("cannot load {path:?}"))?;
            settings.set("VT_HOOKS", found.as_os_str().as_bytes())?;
        }
        let entry = ["agent_subscriber_v1".to_owned()];
        let find =
            |path: &PathBuf| find_library(path, &entry, &entry[0]).with_context(|| format!("cannot load {path:?}"));
        let found = settings.subscribers.iter().map(find).collect::<Result<Vec<_>, _>>()?;
        if !found.is_empty() {
            settings.set("SUBSCRIBER", &settings::join_paths(&found))?;
        }
        let find = |path: &PathBuf| {
            ensure!(path.is_dir(), "cannot look for debug files in {path:?}: it is not a folder");
            Ok(std::path::absolute(path)?)
        };
        let found = settings.debug_folders.iter().map(find).collect::<Result<Vec<_>, _>>()?;
        if !found.is_empty() {
            settings.set("DEBUG_DIR", &settings::join_paths(&found))?;
        }
        Ok(settings)
    }
}

/// A library's bare name is looked for here, then in `LD_LIBRARY_PATH`, and then where libraries are installed.
fn search(path: &Path, environment: &Environment) -> PathBuf {
    let listed =
        std::env::split_paths(std::ffi::OsStr::from_bytes(environment.get("LD_LIBRARY_PATH").unwrap_or_default()));
    let multiarch = format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH);
    let usual = ["/usr/local/lib64", "/usr/local/lib", &multiarch, "/usr/lib64", "/usr/lib"].map(PathBuf::from);
    let is_to_be_found = !path.exists() && !path.as_os_str().as_bytes().contains(&b'/');
    let mut candidates = listed.chain(usual).map(|folder| folder.join(path));
    candidates.find(|candidate| is_to_be_found && candidate.is_file()).unwrap_or_else(|| path.into())
}

/// The absolute path of a library, which must define one of `functions`. The error calls them by `description`.
fn find_library(path: &Path, functions: &[String], description: &str) -> anyhow::Result<PathBuf> {
    ensure!(path.metadata()?.is_file(), "it is not a file");
    let bytes = std::fs::read(path)?;
    let library = object::File::parse(&*bytes).ok().context("it is not a shared library")?;
    let is_entry = |symbol: object::Symbol<'_, '_>| {
        functions.iter().any(|name| symbol.name() == Ok(name)) && symbol.is_definition()
    };
    ensure!(library.dynamic_symbols().any(is_entry), "it does not define {description}");
    Ok(std::path::absolute(path)?)
}
