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
use report::{Budget, Suppressions};

/// The exit status for a budget that is passed.
pub const OVER_BUDGET: u8 = 23;
const MAX_SUPPRESSION_BYTES: u64 = 16 << 20;

/// The process's variables. Of two with one name the later counts, as for the loader.
pub struct Environment(HashMap<OsString, OsString>);

impl Environment {
    pub fn current() -> Self {
        Self(std::env::vars_os().collect())
    }

    pub fn get(&self, name: &str) -> Option<&[u8]> {
        self.0.get(OsStr::new(name)).map(|value| value.as_bytes())
    }

    /// A warning for each that looks like a setting, and is none.
    pub fn strangers(&self) -> Vec<String> {
        protocol::settings::strangers(self.0.keys().map(|name| name.as_bytes()))
    }
}

/// Takes one of some names, in any case and with spaces around it, and gives its place among them.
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
        let name = PossibleValuesParser::new(self.0.clone()).parse_ref(
            command,
            argument,
            value.to_string_lossy().trim().to_lowercase().as_ref(),
        )?;
        Ok(self.0.iter().take_while(|known| known.get_name() != name).count())
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(self.0.iter().cloned()))
    }
}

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
    /// Prints what is asked for about a command, if anything is.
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

#[derive(clap::Args)]
pub struct Gate {
    /// Exit 23 if a process holds more than this at once, in its heap, its accessible mappings and on GPUs
    #[arg(long, value_name = "SIZE", value_parser = size, allow_hyphen_values = true)]
    max_peak: Option<u64>,
    /// Exit 23 if a process leaks more than this
    #[arg(long, value_name = "SIZE", value_parser = size, allow_hyphen_values = true)]
    max_leaked: Option<u64>,
    /// Ignore the leaks that this file's leak:PATTERN lines match; repeatable
    #[arg(long, value_name = "FILE")]
    suppressions: Vec<PathBuf>,
}

fn read_into(suppressions: &mut Suppressions, path: &Path) -> anyhow::Result<()> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(MAX_SUPPRESSION_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_SUPPRESSION_BYTES, "it is larger than 16 MiB");
    // Windows' own editors can save UTF-16.
    let wide = bytes
        .strip_prefix(b"\xff\xfe")
        .map(|rest| Vec::from_iter(rest.as_chunks().0.iter().copied().map(u16::from_le_bytes)));
    suppressions
        .add(&wide.map_or_else(|| String::from_utf8_lossy(&bytes).into(), |units| String::from_utf16_lossy(&units)))
        .map_err(|why| anyhow!(why))
}

impl Gate {
    pub fn options(&self) -> anyhow::Result<Options> {
        let mut options =
            Options { budget: Budget { peak: self.max_peak, leaked: self.max_leaked }, ..Options::default() };
        for path in &self.suppressions {
            read_into(&mut options.suppressions, path)
                .with_context(|| format!("cannot read the suppressions in {path:?}"))?;
        }
        Ok(options)
    }
}
