//! What the three commands share. It may change in any release.
#![allow(missing_docs)]

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use report::formats::Options;
use report::{Budget, Pattern, Suppressions};

/// The exit status when a budget is exceeded, or cannot be judged.
pub const OVER_BUDGET: u8 = 23;
const MAX_SUPPRESSION_BYTES: u64 = 16 << 20;

/// The process's environment. Of two variables with one name the later counts, as it does for the loader.
pub struct Environment {
    variables: HashMap<OsString, OsString>,
}

impl Environment {
    pub fn current() -> Self {
        Self { variables: std::env::vars_os().collect() }
    }

    pub fn get(&self, name: &str) -> Option<&[u8]> {
        self.variables.get(OsStr::new(name)).map(|value| value.as_bytes())
    }

    /// A warning for each variable that starts with `INJECT_` and is no setting.
    pub fn unknown_settings(&self) -> Vec<String> {
        protocol::settings::strangers(self.variables.keys().map(|name| name.as_bytes()))
    }
}

/// Parses one of these names, in any case and with any spaces around it, into its index.
#[derive(Clone)]
pub struct OneOf(pub Vec<PossibleValue>);

impl TypedValueParser for OneOf {
    type Value = usize;

    fn parse_ref(
        &self,
        command: &clap::Command,
        argument: Option<&clap::Arg>,
        value: &OsStr,
    ) -> Result<usize, clap::Error> {
        let Self(names) = self;
        let name = PossibleValuesParser::new(names.clone()).parse_ref(
            command,
            argument,
            value.to_string_lossy().trim().to_lowercase().as_ref(),
        )?;
        Ok(names.iter().take_while(|known| known.get_name() != name).count())
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        let Self(names) = self;
        Some(Box::new(names.iter().cloned()))
    }
}

// The flags that print a command's completions or manual page. Clap would show a doc comment in `--help`.
#[derive(clap::Args)]
pub struct Manuals {
    /// Print completions for this shell, and exit
    #[arg(long, value_name = "SHELL", exclusive = true, ignore_case = true)]
    completions: Option<clap_complete::Shell>,
    /// Print the manual page, and exit
    #[arg(long, exclusive = true)]
    man: bool,
}

impl Manuals {
    /// Prints the completions or the manual page of command `C`. Returns `None` if neither was asked for.
    pub fn print<C: clap::CommandFactory>(&self) -> Option<io::Result<()>> {
        let mut text = Vec::new();
        match self.completions {
            Some(shell) => clap_complete::generate(shell, &mut C::command(), C::command().get_name(), &mut text),
            None => clap_mangen::Man::new(self.man.then(C::command)?).render(&mut text).ok()?,
        }
        Some(io::stdout().write_all(&text))
    }
}

fn size(text: &str) -> Result<u64, &'static str> {
    protocol::settings::size(text.as_bytes()).ok_or("it takes a size such as 512K, 1.5 GB, 4MiB or 0x1000")
}

pub fn time(text: &str) -> Result<u64, &'static str> {
    protocol::settings::duration_ns(text.as_bytes()).ok_or("it takes a time with its unit, such as 250ms or 1.5s")
}

fn program(text: &str) -> Result<Pattern, &'static str> {
    match text.trim() {
        path if path.contains('/') => Err("it matches a program's file name, without its folder"),
        name => Pattern::new(name).ok().filter(|_| !name.is_empty()).ok_or("it is not a glob"),
    }
}

#[derive(clap::Args)]
pub struct BudgetFlags {
    /// Exit 23 if a process holds more than this at once, in its heap, its accessible mappings and on GPUs
    #[arg(long, value_name = "SIZE", value_parser = size, allow_hyphen_values = true)]
    max_peak: Option<u64>,
    /// Exit 23 if a process still holds more than this at its end
    #[arg(long, value_name = "SIZE", value_parser = size, allow_hyphen_values = true)]
    max_leaked: Option<u64>,
    /// Exit 23 if a scan for leaks finds that a process has lost more than this, or cannot be made
    #[arg(long, value_name = "SIZE", value_parser = size, allow_hyphen_values = true)]
    pub max_lost: Option<u64>,
    /// Exit 23 if a process's RSS, without the agent's own, is ever more than this
    #[arg(long, value_name = "SIZE", value_parser = size, allow_hyphen_values = true)]
    max_rss: Option<u64>,
    /// Exit 23 if a process holds this much more at its end than after its warm-up
    #[arg(long, value_name = "SIZE", value_parser = size, allow_hyphen_values = true)]
    max_growth: Option<u64>,
    /// The time in a process's life from which --max-growth counts [default: half of it]
    #[arg(long, value_name = "TIME", value_parser = time, requires = "max_growth")]
    warm_up: Option<u64>,
    /// Judge and show only the processes whose program has this file name; repeatable
    #[arg(long, value_name = "GLOB", value_parser = program)]
    pub process: Vec<Pattern>,
    /// Ignore the leaks that this file's leak:PATTERN lines match; repeatable
    #[arg(long, value_name = "FILE")]
    suppressions: Vec<PathBuf>,
}

fn read_into(suppressions: &mut Suppressions, path: &Path) -> anyhow::Result<()> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(MAX_SUPPRESSION_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_SUPPRESSION_BYTES, "it is larger than 16 MiB");
    // Editors on Windows may save the file as UTF-16.
    let utf16 = bytes
        .strip_prefix(b"\xff\xfe")
        .map(|rest| Vec::from_iter(rest.as_chunks().0.iter().copied().map(u16::from_le_bytes)));
    suppressions
        .add(&utf16.map_or_else(|| String::from_utf8_lossy(&bytes).into(), |units| String::from_utf16_lossy(&units)))
        .map_err(|why| anyhow!(why))
}

impl BudgetFlags {
    pub fn options(&self) -> anyhow::Result<Options> {
        let budget = Budget {
            peak: self.max_peak,
            leaked: self.max_leaked,
            lost: self.max_lost,
            resident: self.max_rss,
            growth: self.max_growth,
            warm_up_ns: self.warm_up,
        };
        let mut options = Options { budget, ..Options::default() };
        for path in &self.suppressions {
            read_into(&mut options.suppressions, path)
                .with_context(|| format!("cannot read the suppressions in {path:?}"))?;
        }
        Ok(options)
    }
}
