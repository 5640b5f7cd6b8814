//! Makes a trace that can be read without any other file.

use std::convert::Infallible;
use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use trace::folder::SAVED_MODULE;
use trace::read::Trace;

use crate::options::Options;
use crate::stacks::Stacks;
use crate::symbols::kept;
use crate::{Filter, View};

/// Traces have no folders that are deeper than this, so a deeper one is a loop of links.
const MAX_DEPTH: usize = 6;

/// Copies a trace's files, except the modules' symbols, which the packed frames replace.
fn copy(from: &Path, to: &Path, depth: usize) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(to)?;
    for entry in fs::read_dir(from)? {
        let name = entry?.file_name();
        let source = from.join(&name);
        if source.is_dir() && depth < MAX_DEPTH {
            copy(&source, &to.join(&name), depth + 1)?;
        } else if source.is_file() && !name.as_encoded_bytes().starts_with(SAVED_MODULE.as_bytes()) {
            fs::copy(&source, to.join(&name))?;
        }
    }
    Ok(())
}

fn check_destination(trace: &Path, destination: &Path) -> io::Result<()> {
    if fs::symlink_metadata(destination).is_ok() && fs::read_dir(destination)?.next().is_some() {
        return Err(io::Error::other("that folder is not empty"));
    }
    let absolute = std::path::absolute(destination)?;
    let existing = absolute.ancestors().find_map(|folder| fs::canonicalize(folder).ok()).unwrap_or_default();
    if existing.starts_with(fs::canonicalize(trace)?) {
        return Err(io::Error::other("that folder is within the trace"));
    }
    Ok(())
}

/// Adds the functions and lines of its stacks to a trace, or to a copy of it in the folder `copy_to`. Returns the warnings.
pub fn pack(trace: &Path, copy_to: Option<&Path>, options: &Options) -> io::Result<Vec<String>> {
    Trace::open_some(trace, |_| false).map_err(io::Error::other)?;
    if let Some(destination) = copy_to {
        check_destination(trace, destination)?;
        copy(trace, destination, 0)?;
    }
    let folder = copy_to.unwrap_or(trace);
    let view = View::open(folder, Filter::default()).map_err(io::Error::other)?;
    let (stacks, gaps) = if view.trace.totals().is_empty() {
        let mut stacks = Stacks::default();
        let Ok(gaps) = view.trace.replay(|event| {
            stacks.observe(event);
            Ok::<_, Infallible>(())
        });
        (stacks, gaps)
    } else {
        let summary = view.summary(options);
        (summary.stacks, summary.gaps)
    };
    Ok([gaps, kept::pack(&stacks, &options.search, folder)?].concat())
}
