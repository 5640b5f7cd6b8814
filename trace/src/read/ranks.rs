//! Settles which processes of a trace are the job's ranks, and notices ranks that are missing.

use std::collections::BTreeSet;

use super::Image;

/// How many missing ranks a remark names.
const MAX_NAMED: usize = 8;

/// Takes the rank from those images of one part that only lead to an inner launcher. In `srun inject-run torchrun`, the
/// `torchrun` process has a rank of Slurm's, which is not one of the workers'.
///
/// An inner launcher counts only if it gives the job's size. An MPI program that finds no launcher makes up a rank, but
/// no size, and its children inherit that.
pub fn keep_innermost_ranks<'a>(images: impl IntoIterator<Item = &'a mut Image>) {
    let infos = Vec::from_iter(images.into_iter().map(|image| &mut image.info));
    let innermost = infos.iter().filter(|info| info.job_size.is_some()).map(|info| info.rank_nesting).max();
    for info in infos.into_iter().filter(|info| Some(info.rank_nesting) < innermost) {
        info.rank = None;
        info.job_size = None;
    }
}

/// A remark, if the launcher has said that the job has more ranks than these.
pub fn missing<'a>(images: impl Iterator<Item = &'a Image> + Clone) -> Option<String> {
    let size = images.clone().filter_map(|image| image.info.job_size).max()?;
    let present = BTreeSet::from_iter(images.filter_map(|image| image.info.rank).filter(|&rank| rank < size));
    let count = Some(size as usize - present.len()).filter(|&count| count > 0)?;
    let named = (0..size).filter(|rank| !present.contains(rank)).take(MAX_NAMED).map(|rank| rank.to_string());
    let list = Vec::from_iter(named.chain((count > MAX_NAMED).then(|| "...".into()))).join(", ");
    Some(format!("the trace lacks {count} of the job's {size} ranks: {list}"))
}
