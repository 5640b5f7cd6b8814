//! Call stacks as trees of frames, so that those which begin alike share their outer part.

use std::rc::Rc;

use foldhash::HashMap;
use foldhash::fast::RandomState;
use indexmap::IndexSet;
use serde_json::{Value, json};

use super::columns::Columns;
use crate::model::prose::MAX_WIDTH;
use crate::sums::Sums;
use crate::symbols::Frame;
use crate::words::shortened;

/// The frames of all trees.
#[derive(Default)]
pub struct FrameTable {
    all: IndexSet<Rc<Frame>, RandomState>,
    /// A cache by address, which keeps each frame alive so that the address stays its own.
    numbers: HashMap<*const Frame, (u32, Rc<Frame>)>,
    sources: Vec<Option<String>>,
}

impl FrameTable {
    pub fn number(&mut self, frame: &Rc<Frame>, sums: &Sums<'_>) -> u32 {
        if let Some(&(number, _)) = self.numbers.get(&Rc::as_ptr(frame)) {
            return number;
        }
        let (number, is_new) = self.all.insert_full(Rc::clone(frame));
        if is_new {
            let source = (!frame.is_runtime).then(|| sums.any_source_line(frame)).flatten();
            self.sources.push(source.map(|line| shortened(line, 2 * MAX_WIDTH)));
        }
        // One that is made up for a single stack is not worth a place.
        if Rc::strong_count(frame) > 1 + usize::from(is_new) {
            self.numbers.insert(Rc::as_ptr(frame), (number as u32, Rc::clone(frame)));
        }
        number as u32
    }

    /// Frames with one label are one in a flame graph. Between two traces, Python's lines may have moved.
    pub fn as_json(&self, is_compared: bool) -> Value {
        let mut labels = IndexSet::<String, RandomState>::default();
        let mut files = IndexSet::<&str, RandomState>::default();
        let frames = Vec::from_iter(self.all.iter().zip(&self.sources).map(|(frame, source)| {
            let label = if is_compared { frame.function.clone() } else { frame.label().into_owned() };
            let file = frame.file.as_deref().or(frame.module.as_deref()).unwrap_or_default();
            let kind = 2 * u8::from(frame.is_python()) + u8::from(frame.is_runtime);
            json!([labels.insert_full(label).0, files.insert_full(file).0, frame.line.unwrap_or(0), kind, source])
        }));
        json!({"labels": labels, "files": files, "frames": frames})
    }
}

/// Node 0 is the root. Each other node comes after its parent.
pub struct Tree {
    /// Each node's parent and frame.
    nodes: IndexSet<(u32, u32), RandomState>,
    /// The frames and nodes of the last stack, from the outermost. The next usually begins with the same.
    last: Vec<(u32, u32)>,
    /// The node of each stack.
    leaves: Vec<u32>,
}

impl Default for Tree {
    fn default() -> Self {
        Self { nodes: IndexSet::from_iter([(u32::MAX, 0)]), last: Vec::new(), leaves: Vec::new() }
    }
}

impl Tree {
    /// Adds the next stack, by its frames from the outermost.
    pub fn add(&mut self, frames: impl Iterator<Item = u32>) {
        let mut node = 0;
        for (depth, frame) in frames.enumerate() {
            if self.last.get(depth).is_none_or(|&(known, _)| known != frame) {
                self.last.truncate(depth);
                self.last.push((frame, self.nodes.insert_full((node, frame)).0 as u32));
            }
            node = self.last[depth].1;
        }
        self.leaves.push(node);
    }

    pub fn nodes(&self) -> usize {
        self.nodes.len()
    }

    pub fn store(&self, name: &str, columns: &mut Columns) {
        let distances = (0u32..).zip(&self.nodes).map(|(node, &(parent, _))| node.saturating_sub(parent).into());
        columns.add(&format!("{name}.distance"), distances);
        columns.add(&format!("{name}.frame"), self.nodes.iter().map(|&(_, frame)| frame.into()));
        columns.add_rising(&format!("{name}.leaf"), self.leaves.iter().map(|&leaf| leaf.into()));
    }
}
