//! Which processes have been scanned for leaks, and why others have not.

use trace::message::Ending;
use trace::scan::{Leak, Scan};

use super::{Process, Summary};
use crate::words::{self, count};

/// This many processes without a scan get a warning each.
const MAX_NAMED: usize = 3;

impl Process {
    /// Why it is not known what it has lost, unless that is known.
    pub fn why_unscanned(&self) -> Option<String> {
        let image = &self.image;
        Some(match (&self.scan, image.ending) {
            (Some(scan), _) => return scan.failure.clone(),
            _ if image.info.untraced.is_some() => "it ran untraced".into(),
            _ if !image.info.wants_scan => "it was recorded without --leaks, or only a part of it is shown".into(),
            _ if image.running => "it is still running".into(),
            (None, Ending::Signal(_) | Ending::Unknown) => format!("it was {}", words::ending(image.ending, true)),
            (None, Ending::Exec) => "it went on as a program that ran untraced".into(),
            (None, Ending::LetGo) => "it was let go before a scan could be made".into(),
            (None, Ending::Exit(_)) => "no inject-run was there to answer when it exited".into(),
        })
    }

    /// Its lost and indirectly lost bytes, suppressed or not.
    pub(super) fn lost_bytes(&self) -> u64 {
        let losses = self.scan.iter().flat_map(|scan| &scan.losses).filter(|loss| loss.leak() != Leak::PossiblyLost);
        losses.fold(0, |sum, loss| loss.tally.bytes.saturating_add(sum))
    }

    /// Adds what another process has lost to this entry for ended processes. It keeps no holders.
    pub(super) fn take_in_scan_of(&mut self, other: &Self) {
        if !other.image.info.wants_scan {
            return;
        }
        let own = self.scan.get_or_insert_with(Scan::default);
        own.failure = own.failure.take().or_else(|| other.why_unscanned());
        let Some(other) = &other.scan else { return };
        own.reachable += other.reachable;
        for loss in &other.losses {
            let key = (loss.leak, loss.medium, &loss.site, &loss.leader);
            match own.losses.iter_mut().find(|own| (own.leak, own.medium, &own.site, &own.leader) == key) {
                Some(same) => same.tally += loss.tally,
                None => own.losses.push(loss.clone()),
            }
        }
    }
}

impl Summary {
    /// Warnings about the ended processes that were to be scanned, and were not.
    pub(super) fn scan_warnings(&self) -> Vec<String> {
        let wanted = self.processes.iter().filter(|process| process.image.info.wants_scan && !process.image.running);
        let mut all = wanted.filter_map(|process| Some((process, process.why_unscanned()?)));
        let warn = |(process, why)| format!("{process} was not scanned for leaks: {why}");
        let mut warnings = Vec::from_iter(all.by_ref().take(MAX_NAMED).map(warn));
        let others = all.count() as u64;
        warnings.extend((others > 0).then(|| format!("the same goes for {}", count(others, "other"))));
        warnings
    }
}
