//! Gives each distinct call stack one number for the whole trace, whatever image it occurs in and
//! wherever the modules were loaded there.

use std::collections::BTreeMap;

use foldhash::HashMap;
use foldhash::fast::RandomState;
use indexmap::IndexSet;
use serde::{Deserialize, Serialize};
use trace::message::Module;
use trace::read::{Event, What};
use trace::record::StackId;

/// A call stack. The default is the empty one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Stack(pub u32);

impl Stack {
    /// Its index in a list by stack.
    #[inline(always)]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// A call instruction on some stack, by its index among the addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CallSite(pub u32);

/// What a [`CallSite`] stands for: an address in a module's file, or a bare one.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Address {
    pub module: Option<u32>,
    pub offset: u64,
}

#[derive(Clone)]
struct Loaded {
    module: u32,
    bias: u64,
    end: u64,
}

/// One running image's modules and stacks.
#[derive(Clone, Default)]
struct ImageView {
    by_start: BTreeMap<u64, Loaded>,
    /// A cache by address, which saves most frames the search in `by_start`.
    sites: HashMap<u64, CallSite>,
    /// By ID, from 1. If a damaged trace lacks one, the later ones are in `after_gap`.
    stacks: Vec<Stack>,
    after_gap: HashMap<StackId, Stack>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Stacks {
    /// Their load addresses are zeroed, so that one file is one entry.
    modules: IndexSet<Module, RandomState>,
    addresses: IndexSet<Address, RandomState>,
    stacks: IndexSet<Box<[CallSite]>, RandomState>,
    #[serde(skip)]
    images: Vec<ImageView>,
}

impl Default for Stacks {
    fn default() -> Self {
        Self {
            modules: IndexSet::default(),
            addresses: IndexSet::default(),
            stacks: IndexSet::from_iter([Box::default()]),
            images: Vec::new(),
        }
    }
}

impl Stacks {
    /// Adds the stacks of `other`, and returns the number that each has here. Fails if `other` is damaged.
    pub fn absorb(&mut self, other: &Self) -> Option<Vec<Stack>> {
        let mut site = |site: &CallSite| {
            let Address { module, offset } = *other.addresses.get_index(site.0 as usize)?;
            let module = match module {
                Some(index) => {
                    Some(self.modules.insert_full(other.modules.get_index(index as usize)?.clone()).0 as u32)
                }
                None => None,
            };
            Some(CallSite(self.addresses.insert_full(Address { module, offset }).0 as u32))
        };
        other
            .stacks
            .iter()
            .map(|sites| {
                Some(Stack(self.stacks.insert_full(sites.iter().map(&mut site).collect::<Option<_>>()?).0 as u32))
            })
            .collect()
    }

    /// Whether there is no stack but the empty one.
    pub fn is_empty(&self) -> bool {
        self.addresses.is_empty()
    }

    /// Every address on any stack.
    pub fn addresses(&self) -> impl Iterator<Item = Address> {
        self.addresses.iter().copied()
    }

    /// The modules that an image has now, with their addresses.
    pub fn loaded(&self, image: usize) -> impl Iterator<Item = (std::ops::Range<u64>, &Module)> {
        let all = self.images.get(image).into_iter().flat_map(|view| &view.by_start);
        all.map(|(&start, loaded)| (start..loaded.end, self.module(loaded.module)))
    }

    /// Updates the modules and stacks, if the event is about one.
    pub fn observe(&mut self, event: &Event<'_>) {
        self.images.resize_with(self.images.len().max(event.image + 1), ImageView::default);
        let view = &mut self.images[event.image];
        match event.what {
            What::Load(module) => {
                let (file, _) = self.modules.insert_full(Module { bias: 0, start: 0, end: 0, ..module.clone() });
                view.by_start.insert(module.start, Loaded { module: file as u32, bias: module.bias, end: module.end });
                view.sites.clear();
            }
            What::Unload(module) => {
                view.by_start.remove(&module.start);
                view.sites.clear();
            }
            What::Stack { id, frames } => {
                let mut locate = |address: u64| {
                    let loaded = view.by_start.range(..=address).next_back().map(|(_, loaded)| loaded);
                    let loaded = loaded.filter(|loaded| address < loaded.end);
                    let offset = address.wrapping_sub(loaded.map_or(0, |loaded| loaded.bias));
                    let address = Address { module: loaded.map(|loaded| loaded.module), offset };
                    CallSite(self.addresses.insert_full(address).0 as u32)
                };
                let sites = frames.iter().map(|&address| *view.sites.entry(address).or_insert_with(|| locate(address)));
                let stack = Stack(self.stacks.insert_full(sites.collect()).0 as u32);
                if id.0 as usize == view.stacks.len() + 1 {
                    view.stacks.push(stack);
                } else {
                    view.after_gap.insert(id, stack);
                }
            }
            What::End => *view = ImageView::default(),
            _ => {}
        }
    }

    /// The stack that an image calls `id`.
    #[inline]
    pub fn find(&self, image: usize, id: StackId) -> Stack {
        let Some(view) = self.images.get(image) else { return Stack::default() };
        view.stacks
            .get((id.0 as usize).wrapping_sub(1))
            .or_else(|| view.after_gap.get(&id))
            .copied()
            .unwrap_or_default()
    }

    /// A stack's call sites, innermost first.
    pub fn sites(&self, stack: Stack) -> &[CallSite] {
        &self.stacks[stack.index()]
    }

    pub fn address(&self, site: CallSite) -> Address {
        self.addresses[site.0 as usize]
    }

    pub fn module(&self, index: u32) -> &Module {
        &self.modules[index as usize]
    }
}
