//! A trace that another is compared with.

use std::collections::BTreeSet;
use std::path::Path;

use trace::record::Events;

use crate::Filter;
use crate::caveats::MEMORY_FAMILIES;
use crate::summary::Summary;
use crate::sums::Sums;
use crate::words::printable;

pub struct Old<'a> {
    pub sums: &'a Sums<'a>,
    pub path: &'a Path,
}

/// Warnings about two traces whose figures may differ only because of how they were recorded.
fn unlike_recordings(old: &Summary, new: &Summary) -> Vec<String> {
    let mut warnings = Vec::new();
    if old.processes.is_empty() || new.processes.is_empty() {
        return warnings;
    }
    let inner = [(Events::PYTHON, "Python's objects", ""), (Events::TENSOR, "tensors", "")];
    for (family, name, _) in MEMORY_FAMILIES.into_iter().chain(inner) {
        if old.has_recorded(family) != new.has_recorded(family) {
            warnings.push(format!("only one of the traces recorded {name}, so the change there is not real"));
        }
    }
    if old.sample_bytes().or(new.sample_bytes()).is_some() {
        warnings.push("the heap was sampled, so a small change there may be chance".into());
    }
    let globs = |summary: &Summary| {
        BTreeSet::from_iter(summary.processes.iter().flat_map(|process| process.image.info.function_globs.clone()))
    };
    if globs(old) != globs(new) && !globs(old).is_empty() && !globs(new).is_empty() {
        warnings.push(
            "the traces chose functions by different globs, and a function's own time includes its untraced callees'"
                .into(),
        );
    }
    if old.stacks.is_empty() != new.stacks.is_empty() {
        warnings.push("only one of the traces has call stacks, so only the totals can be compared".into());
    }
    warnings
}

/// The warnings that a comparison adds to those of the `new` trace.
pub fn warnings(new: &Sums<'_>, &Old { sums: old, path }: &Old<'_>, filter: &Filter) -> Vec<String> {
    let old_path = printable(path.as_os_str().as_encoded_bytes());
    let mut warnings = Vec::from_iter(old.warnings().into_iter().map(|warning| format!("in {old_path}: {warning}")));
    warnings.extend(unlike_recordings(old.summary, new.summary));
    if filter.from_ns.or(filter.to_ns).is_some() {
        warnings.push(format!(
            "--from and --to also cut {old_path}, whose run may have been at another point of its work by then"
        ));
    }
    if filter.thread.as_ref().is_some_and(|threads| threads.is_by_id()) || !filter.pids.is_empty() {
        warnings.push(format!("--pid and --thread also narrow {old_path}, where the same ID may mean something else"));
    }
    warnings
}
