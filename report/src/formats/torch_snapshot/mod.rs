//! The pickle that `torch.cuda.memory._dump_snapshot` writes, and PyTorch's memory viewer reads: each device's `history`
//! of tensors, and the segments that are left at the end.

mod history;
mod pickle;

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::rc::Rc;

use trace::read::What;
use trace::record::{Events, Kind};
use trace::tensor::{Device, Storage};

use self::history::{Action, Block, History};
use super::{Options, Out};
use crate::View;
use crate::model::events::each_event;
use crate::stacks::Stack;
use crate::symbols::Frame;
use crate::words::printable;

/// The values that are written once.
#[derive(PartialEq, Eq, Hash)]
enum Shared {
    Word(&'static str),
    Stack(Stack),
    Frame(Rc<Frame>),
}

type Pickle = pickle::Pickle<Shared>;
type Frames = foldhash::HashMap<Stack, Vec<Rc<Frame>>>;

impl Pickle {
    fn word(&mut self, word: &'static str) -> &mut Self {
        self.shared(Shared::Word(word), |pickle| _ = pickle.text(word))
    }

    fn frame(&mut self, frame: &Rc<Frame>) {
        let fields = |pickle: &mut Self| {
            pickle.word("filename").text(frame.file.as_ref().or(frame.module.as_ref()).map_or("??", String::as_str));
            pickle.word("line").number(frame.line.unwrap_or(0).into()).word("name").text(&frame.function);
        };
        self.shared(Shared::Frame(frame.clone()), |pickle| _ = pickle.dictionary(fields));
    }

    fn frames(&mut self, frames: &Frames, stack: Stack) {
        let list = |pickle: &mut Self| _ = pickle.list(frames.get(&stack).into_iter().flatten(), Self::frame);
        self.word("frames").shared(Shared::Stack(stack), list);
    }

    fn action(&mut self, frames: &Frames, &Action { name, block, time_ns }: &Action) {
        self.dictionary(|pickle| {
            pickle.word("action").word(name).word("size").number(block.size).word("stream").number(0);
            // What the device had free at a failure is not known, and the viewer needs a number.
            pickle.word(if name == "oom" { "device_free" } else { "addr" }).number(block.address);
            pickle.word("time_us").number(time_ns / 1000).frames(frames, block.stack);
        });
    }

    fn segment(&mut self, frames: &Frames, device: usize, segment: Block, parts: &[(Block, bool)]) {
        let tensors = parts.iter().filter(|(_, is_tensor)| *is_tensor);
        let allocated = tensors.fold(0, |sum, (block, _)| block.size.saturating_add(sum));
        let part = |pickle: &mut Self, &(block, is_tensor): &(Block, bool)| {
            pickle.dictionary(|pickle| {
                pickle.word("address").number(block.address).word("size").number(block.size);
                pickle.word("requested_size").number(if is_tensor { block.size } else { 0 });
                pickle.word("state").word(if is_tensor { "active_allocated" } else { "inactive" });
                pickle.frames(frames, block.stack);
            });
        };
        self.dictionary(|pickle| {
            pickle.word("device").number(device as u64).word("address").number(segment.address);
            pickle.word("total_size").number(segment.size).word("stream").number(0);
            for key in ["allocated_size", "active_size", "requested_size"] {
                pickle.word(key).number(allocated);
            }
            pickle.word("segment_type").word("large").word("segment_pool_id").pair(0, 0);
            pickle.word("blocks").list(parts, part).frames(frames, segment.stack);
        });
    }
}

/// Puts each history at its device's number in the snapshot. That is a GPU's own, unless it is taken.
fn number_devices(view: &View, histories: BTreeMap<(usize, Device), History>) -> (Vec<History>, Vec<String>) {
    let mut in_order = Vec::from_iter(histories);
    in_order.sort_by_key(|&((image, device), _)| (device.index.is_none(), device.index, image));
    let is_alone = in_order.len() == 1;
    let mut numbered = Vec::new();
    let mut notes = Vec::new();
    for ((image, device), history) in in_order {
        numbered.resize_with(numbered.len().max(device.index.unwrap_or(0).into()), History::default);
        if !is_alone && device.index.map(usize::from) != Some(numbered.len()) {
            let process = printable(view.images()[image].to_string());
            notes.push(format!("device {} of the snapshot is {device} in {process}", numbered.len()));
        }
        numbered.push(history);
    }
    (numbered, notes)
}

pub fn write(view: &View, options: &Options, out: &mut Out<'_>) -> io::Result<Vec<String>> {
    let mut histories = BTreeMap::<(usize, Device), History>::new();
    // By image and address.
    let mut drivers_blocks = BTreeMap::<(usize, u64), Block>::new();
    let mut frames = Frames::default();
    let mut warnings = each_event(view, options, |_, event, names| {
        let mut named = |id| {
            let stack = names.stacks.find(event.image, id);
            frames.entry(stack).or_insert_with(|| names.symbols.of_stack_to_root(&names.stacks, stack));
            stack
        };
        match event.what {
            What::Tensor { kind, storage, stack, .. } => {
                let storage = Storage::from_words(storage);
                let before = drivers_blocks.range((event.image, 0)..=(event.image, storage.address)).next_back();
                let drivers_block = before.map(|(_, &block)| block).filter(|_| storage.device != Device::CPU);
                let history = histories.entry((event.image, storage.device)).or_default();
                history.add(kind, storage, named(stack), drivers_block, event.time_ns);
            }
            What::Gpu { kind, memory, stack, .. } if !memory.get().is_handle => {
                let trace::gpu::Memory { address, size, .. } = memory.get();
                if kind == Kind::GpuAlloc {
                    drivers_blocks.insert((event.image, address), Block { address, size, stack: named(stack) });
                } else if kind == Kind::GpuFree && drivers_blocks.remove(&(event.image, address)).is_some() {
                    let own = histories.iter_mut().filter(|((image, _), _)| *image == event.image);
                    own.for_each(|(_, history)| history.free_segment(address, event.time_ns));
                }
            }
            _ => {}
        }
        Ok(())
    })?;
    if !view.images().iter().any(|image| image.info.has_recorded(Events::TENSOR)) {
        warnings.push("the snapshot is empty, because the trace was recorded without --tensors".into());
    }
    let (histories, notes) = number_devices(view, histories);
    let snapshot = |pickle: &mut Pickle| {
        let segments =
            histories.iter().enumerate().flat_map(|(device, one)| one.segments().map(move |all| (device, all)));
        pickle.word("segments").list(segments, |pickle, (device, (segment, parts))| {
            pickle.segment(&frames, device, segment, &parts);
        });
        pickle.word("device_traces").list(&histories, |pickle, history| {
            pickle.list(&history.actions, |pickle, action| pickle.action(&frames, action));
        });
    };
    out.write_all(&Pickle::of(|pickle| _ = pickle.dictionary(snapshot)))?;
    Ok([warnings, notes].concat())
}
