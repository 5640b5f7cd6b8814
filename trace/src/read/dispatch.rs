//! Turns records, which come in time order, into events.

use std::collections::BTreeMap;

use super::calls::{Calls, Visit};
use super::event::{Event, Parsed, What, parse};
use super::execs::Execs;
use super::index::Image;
use crate::edit::Edit;
use crate::message::Message;
use crate::record::{Head, Kind, StackId};

/// The image and thread that a ring's next records come from.
#[derive(Clone, Copy)]
pub struct Origin {
    pub image: usize,
    pub ring: u32,
    tid: u32,
    track: usize,
    /// Whether some of the ring's records were missing or damaged.
    pub has_gap: bool,
}

/// A stack that the next one may be an edit of.
#[derive(Default)]
struct Base {
    is_python: bool,
    number: u32,
    frames: Vec<u64>,
}

#[derive(Default)]
pub struct Dispatch {
    pub calls: Calls,
    pub execs: Execs,
    pub warnings: Vec<String>,
    /// The time of the last event. No later event gets an earlier one.
    time_ns: u64,
    /// By image, by ring, and by the call in their records' heads.
    bases: BTreeMap<(usize, u32, u8), Base>,
}

impl Dispatch {
    /// The origin that an image's rings start with: its main thread.
    pub fn origin(&mut self, images: &[Image], image: usize) -> Origin {
        let tid = images[image].info.pid;
        Origin { image, ring: 0, tid, track: self.calls.track(image, tid), has_gap: false }
    }

    #[inline(always)]
    pub fn record<E>(
        &mut self,
        images: &[Image],
        origin: &mut Origin,
        head: Head,
        time_ns: u64,
        operands: &[u64],
        visit: &mut impl Visit<E>,
    ) -> Result<(), E> {
        self.time_ns = self.time_ns.max(time_ns);
        let Origin { image, tid, track, .. } = *origin;
        let time_ns = self.time_ns;
        match parse(head, operands) {
            Some(Parsed::Event(what)) => visit(&Event { image, tid, track, time_ns, what })?,
            Some(Parsed::Call(mark)) => self.calls.apply(track, mark, time_ns, visit)?,
            Some(Parsed::Stack(kind, operands)) => match self.define(*origin, kind, head, operands) {
                Some(what) => visit(&Event { image, tid, track, time_ns, what })?,
                None => origin.has_gap = true,
            },
            Some(Parsed::Thread(tid)) => {
                origin.tid = tid;
                origin.track = self.calls.track(image, tid);
            }
            Some(Parsed::Message { tid, message }) => self.message(images, image, tid, *message, visit)?,
            None => origin.has_gap = true,
        }
        Ok(())
    }

    /// The stack that a record defines, unless it is an edit of one that is missing.
    #[inline(never)]
    fn define(&mut self, origin: Origin, kind: Kind, head: Head, operands: &[u64]) -> Option<What<'_>> {
        let base = self.bases.entry((origin.image, origin.ring, head.call().0)).or_default();
        if kind == Kind::StackEdit {
            Edit::apply(operands, base.number, &mut base.frames)?;
        } else {
            base.is_python = kind == Kind::PythonStack;
            operands.clone_into(&mut base.frames);
        }
        base.number = head.reference();
        let Base { is_python, number, ref frames } = *base;
        Some(if is_python { What::PythonStack { number, frames } } else { What::Stack { id: StackId(number), frames } })
    }

    #[inline(never)]
    fn message<E>(
        &mut self,
        images: &[Image],
        image: usize,
        tid: u32,
        message: Message,
        visit: &mut impl Visit<E>,
    ) -> Result<(), E> {
        let boot = images[image].info.boot;
        let track = self.calls.track(image, tid);
        let time_ns = self.time_ns;
        message.what().map_or(Ok(()), |what| visit(&Event { image, tid, track, time_ns, what }))?;
        match message {
            Message::Exec(exec) => self.execs.announce(boot, exec, time_ns),
            Message::ExecFailed(pid) => self.execs.withdraw(boot, pid),
            Message::Blind(reason) => self.warnings.push(format!("{}: {reason}", images[image])),
            Message::Definition(definition) => self.calls.define(image, definition),
            _ => {}
        }
        Ok(())
    }

    /// Shows an event that belongs to a whole image, and is in no ring.
    #[inline(never)]
    pub fn emit<E>(
        &mut self,
        origin: Origin,
        time_ns: u64,
        what: What<'_>,
        visit: &mut impl Visit<E>,
    ) -> Result<(), E> {
        self.time_ns = self.time_ns.max(time_ns);
        visit(&Event { image: origin.image, tid: origin.tid, track: origin.track, time_ns: self.time_ns, what })
    }

    /// Ends an image's open calls, and then shows its end.
    #[inline(never)]
    pub fn end_image<E>(
        &mut self,
        images: &[Image],
        origin: Origin,
        has_gap: bool,
        time_ns: u64,
        visit: &mut impl Visit<E>,
    ) -> Result<(), E> {
        self.warnings.extend(has_gap.then(|| format!("{} has a gap in its record", images[origin.image])));
        self.time_ns = self.time_ns.max(time_ns);
        self.bases.extract_if((origin.image, 0, 0)..(origin.image + 1, 0, 0), |_, _| true).for_each(drop);
        self.calls.end(origin.image, self.time_ns, visit)?;
        self.emit(origin, time_ns, What::End, visit)
    }

    /// What it has found so far.
    pub fn gaps(&self) -> Gaps {
        Gaps { warnings: self.warnings.clone(), execs: self.execs.clone(), time_ns: self.time_ns }
    }
}

/// What a replay has found about events that may be missing.
#[derive(Default)]
pub struct Gaps {
    pub(super) warnings: Vec<String>,
    execs: Execs,
    /// How far it has come.
    time_ns: u64,
}

impl Gaps {
    pub(super) fn append(&mut self, mut other: Self) {
        self.warnings.append(&mut other.warnings);
        self.execs.append(other.execs);
        self.time_ns = self.time_ns.max(other.time_ns);
    }

    /// The reasons why events may be missing. If the run goes on, `now_ns` is how far it has come, at the least.
    pub(super) fn into_warnings(self, images: &[Image], now_ns: Option<u64>) -> Vec<String> {
        let now_ns = now_ns.map(|now_ns| now_ns.max(self.time_ns));
        let mut seen = std::collections::HashSet::new();
        let all = self.warnings.into_iter().chain(self.execs.unfollowed(images, now_ns));
        all.filter(|warning| seen.insert(warning.clone())).collect()
    }
}
