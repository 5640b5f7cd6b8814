//! Turns records, which come in time order, into events.

use std::collections::BTreeMap;

use super::calls::{Calls, Visit};
use super::event::{Event, Parsed, What, parse};
use super::index::Image;
use crate::message::{Exec, Message};
use crate::record::Head;

/// The programs that processes went on to run. Each must have left an image.
#[derive(Clone, Default)]
struct Execs {
    /// By boot and process ID: each exec that did not fail, in order.
    made: BTreeMap<(u32, u32), Vec<Exec>>,
}

impl Execs {
    fn unfollowed(mut self, images: &[Image]) -> impl Iterator<Item = String> {
        for Image { info, .. } in images.iter().filter(|image| image.info.followed) {
            if let Some(made) = self.made.get_mut(&(info.boot, info.pid))
                && let Some(index) = made.iter().position(|exec| exec.obstacle.is_none())
            {
                made.remove(index);
            }
        }
        self.made.into_values().flatten().map(|Exec { pid, path, obstacle }| {
            let reason =
                obstacle.as_deref().unwrap_or("it ended before the agent started, or could not reach the trace");
            format!("process {pid} ran {} untraced: {reason}", String::from_utf8_lossy(&path))
        })
    }
}

/// Whose a ring's next records are.
#[derive(Clone, Copy)]
pub struct Author {
    pub image: usize,
    tid: u32,
    track: usize,
    /// Whether some of the ring's records were missing or unsound.
    pub has_gap: bool,
}

#[derive(Default)]
pub struct Dispatch {
    calls: Calls,
    execs: Execs,
    pub warnings: Vec<String>,
    /// That of the last event. It never goes back.
    time_ns: u64,
}

impl Dispatch {
    /// For a new ring.
    pub fn author(&mut self, images: &[Image], image: usize) -> Author {
        let tid = images[image].info.pid;
        Author { image, tid, track: self.calls.track(image, tid), has_gap: false }
    }

    #[inline(always)]
    pub fn record<E>(
        &mut self,
        images: &[Image],
        author: &mut Author,
        (head, time_ns, operands): (Head, u64, &[u64]),
        visit: &mut impl Visit<E>,
    ) -> Result<(), E> {
        self.time_ns = self.time_ns.max(time_ns);
        let (Author { image, tid, track, .. }, time_ns) = (*author, self.time_ns);
        match parse(head, operands) {
            Some(Parsed::Event(what)) => visit(&Event { image, tid, track, time_ns, what })?,
            Some(Parsed::Call(mark)) => self.calls.apply(track, mark, time_ns, visit)?,
            Some(Parsed::Thread(tid)) => (author.tid, author.track) = (tid, self.calls.track(image, tid)),
            Some(Parsed::Message { tid, message }) => self.message(images, image, tid, *message, visit)?,
            None => author.has_gap = true,
        }
        Ok(())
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
        let (boot, track, time_ns) = (images[image].info.boot, self.calls.track(image, tid), self.time_ns);
        message.what().map_or(Ok(()), |what| visit(&Event { image, tid, track, time_ns, what }))?;
        match message {
            Message::Exec(exec) => self.execs.made.entry((boot, exec.pid)).or_default().push(exec),
            Message::ExecFailed(pid) => _ = self.execs.made.get_mut(&(boot, pid)).and_then(Vec::pop),
            Message::Blind(reason) => self.warnings.push(format!("{}: {reason}", images[image])),
            Message::Definition(definition) => self.calls.define(image, definition),
            _ => {}
        }
        Ok(())
    }

    /// Shows an event that is of a whole image, and in no ring.
    #[inline(never)]
    pub fn tell<E>(
        &mut self,
        author: Author,
        time_ns: u64,
        what: What<'_>,
        visit: &mut impl Visit<E>,
    ) -> Result<(), E> {
        self.time_ns = self.time_ns.max(time_ns);
        if matches!(what, What::End) {
            self.calls.end(author.image, self.time_ns, visit)?;
        }
        visit(&Event { image: author.image, tid: author.tid, track: author.track, time_ns: self.time_ns, what })
    }

    pub fn end_ring(&mut self, images: &[Image], author: Author) {
        self.warnings.extend(author.has_gap.then(|| format!("{} has a gap in its record", images[author.image])));
    }

    /// The reasons so far why events may be missing.
    pub fn gaps(&self, images: &[Image]) -> Vec<String> {
        let mut seen = std::collections::HashSet::new();
        let all = self.warnings.iter().cloned().chain(self.execs.clone().unfollowed(images));
        all.filter(|warning| seen.insert(warning.clone())).collect()
    }
}
