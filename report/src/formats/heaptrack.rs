//! heaptrack's interpreted format, version 3. It knows one process, so a trace's are taken together.
//!
//! Each line is a letter and hexadecimal numbers. Strings, addresses, stacks and kinds of block are numbered by their lines.

use std::hash::Hash;
use std::io::{self, Write};

use foldhash::HashMap;
use trace::message::Ending;
use trace::read::{Event, Image, What};

use super::{Options, Out};
use crate::View;
use crate::model::events::{Names, each_event};
use crate::stacks::{CallSite, Stack};
use crate::summary::{Block, Blocks, Weights};
use crate::words::printable;

#[derive(Default)]
struct Numbers {
    strings: HashMap<String, u32>,
    sites: HashMap<CallSite, u32>,
    /// heaptrack's tree of stacks, by call site and the caller's node.
    nodes: HashMap<(u32, u32), u32>,
    /// heaptrack's kinds of block, by size and stack.
    kinds: HashMap<(u64, Stack), u32>,
    /// By image. Each block has its kind in place of a stack.
    blocks: HashMap<usize, Blocks>,
    resident_pages: HashMap<usize, u64>,
    time_ms: u64,
}

/// The number of a key, from 1. `write` is called if the key is new.
fn number<K: Hash + Eq>(
    known: &mut HashMap<K, u32>,
    key: K,
    write: impl FnOnce() -> io::Result<()>,
) -> io::Result<u32> {
    let next = known.len() as u32 + 1;
    let number = *known.entry(key).or_insert(next);
    if number == next { write().map(|()| number) } else { Ok(number) }
}

impl Numbers {
    fn string(&mut self, text: Option<&String>, out: &mut Out<'_>) -> io::Result<u32> {
        let Some(text) = text.map(printable) else { return Ok(0) };
        number(&mut self.strings, text.clone(), || writeln!(out, "s {:x} {text}", text.len()))
    }

    fn site(&mut self, site: CallSite, names: &mut Names, out: &mut Out<'_>) -> io::Result<u32> {
        let frames = names.symbols.frames(&names.stacks, site);
        let mut line = format!(
            "i {:x} {:x}",
            names.stacks.address(site).offset,
            self.string(frames[0].module_path.as_ref(), out)?
        );
        for frame in frames {
            let [function, file] = [self.string(Some(&frame.function), out)?, self.string(frame.file.as_ref(), out)?];
            line += &format!(" {function:x} {file:x} {:x}", frame.line.unwrap_or(0));
        }
        number(&mut self.sites, site, || writeln!(out, "{line}"))
    }

    fn kind(&mut self, size: u64, stack: Stack, names: &mut Names, out: &mut Out<'_>) -> io::Result<u32> {
        let mut node = 0;
        if !self.kinds.contains_key(&(size, stack)) {
            let mut sites = names.symbols.shown_sites(&names.stacks, stack).into_owned();
            sites.extend(names.symbols.cut(&names.stacks, stack));
            for site in sites.into_iter().rev() {
                let site = self.sites.get(&site).copied().map_or_else(|| self.site(site, names, out), Ok)?;
                node = number(&mut self.nodes, (site, node), || writeln!(out, "t {site:x} {node:x}"))?;
            }
        }
        Ok(number(&mut self.kinds, (size, stack), || writeln!(out, "a {size:x} {node:x}"))? - 1)
    }

    fn write(&mut self, image: &Image, event: &Event<'_>, names: &mut Names, out: &mut Out<'_>) -> io::Result<()> {
        if event.time_ns / 1_000_000 > self.time_ms || matches!(event.what, What::End) {
            self.time_ms = event.time_ns / 1_000_000;
            writeln!(out, "c {:x}", self.time_ms.max(1))?;
        }
        let free = |block: Option<Block>, out: &mut Out<'_>| {
            block.map_or(Ok(()), |block| writeln!(out, "- {:x}", block.stack.0))
        };
        match event.what {
            What::Alloc { call, address, size, stack, .. } => {
                let kind = self.kind(
                    Weights::new(image.info.sample_bytes).bytes(size),
                    names.stacks.find(event.image, stack),
                    names,
                    out,
                )?;
                free(
                    self.blocks
                        .entry(event.image)
                        .or_default()
                        .insert(address, Block { size, stack: Stack(kind), call, born: 0 }),
                    out,
                )?;
                writeln!(out, "+ {kind:x}")
            }
            What::Free { address, .. } => {
                free(self.blocks.get_mut(&event.image).and_then(|blocks| blocks.remove(address)), out)
            }
            What::Residency(reading) => {
                self.resident_pages.insert(event.image, reading.resident_bytes / 4096);
                writeln!(out, "R {:x}", self.resident_pages.values().sum::<u64>())
            }
            What::End => {
                self.resident_pages.remove(&event.image);
                let given_back =
                    self.blocks.remove(&event.image).filter(|_| image.ending == Ending::Exec).unwrap_or_default();
                given_back.all().try_for_each(|(_, block)| free(Some(block), out))
            }
            _ => Ok(()),
        }
    }
}

pub fn write(view: &View, options: &Options, out: &mut Out<'_>) -> io::Result<Vec<String>> {
    let first = view.images().iter().min_by_key(|image| image.start_ns);
    writeln!(
        out,
        "v 10400 3\nX {}\nI 1000 0",
        first.map(|image| printable(image.info.command.join(&b' '))).unwrap_or_default()
    )?;
    let mut numbers = Numbers::default();
    each_event(view, options, |image, event, names| numbers.write(image, event, names, out))
}
