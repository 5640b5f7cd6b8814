//! Gives each distinct call stack one number for the whole trace, whatever image it occurs in and
//! wherever the modules were loaded there.

use std::collections::BTreeMap;

use foldhash::HashMap;
use foldhash::fast::RandomState;
use indexmap::IndexSet;
use serde::{Deserialize, Serialize};
use trace::message::Module;
use trace::read::{Event, What};
use trace::record::{MAX_STACK_DEPTH, StackId, TRUNCATED};

use crate::python::Code;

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

/// What a [`CallSite`] stands for: an address in a module's file, a bare one, or a line of Python code.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Address {
    pub module: Option<u32>,
    /// With `code`, the line.
    pub offset: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub code: Option<u32>,
}

/// Follows the sites of a stack whose native frames do not reach its thread's start.
const NATIVE_CUT: Address = Address { module: None, offset: TRUNCATED, code: None };
/// The same for its Python frames. If a stack has both, this is the later.
const PYTHON_CUT: Address = Address { module: None, offset: TRUNCATED - 1, code: None };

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
    /// The perf map, which stands for all code that is in no module.
    generated: Option<u32>,
    /// A cache by address, which saves most frames the search in `by_start`.
    sites: HashMap<u64, CallSite>,
    /// By ID, from `first_id` on. Those that lie far from the others, as in a damaged trace, are in `after_gap`.
    first_id: u32,
    stacks: Vec<Stack>,
    after_gap: HashMap<StackId, Stack>,
    /// By the image's numbers: the index of each piece of Python code, and the sites of each Python stack.
    codes: HashMap<u32, u32>,
    python_stacks: HashMap<u32, Box<[CallSite]>>,
}

impl ImageView {
    #[inline]
    fn find(&self, id: StackId) -> Stack {
        self.stacks
            .get(id.0.wrapping_sub(self.first_id) as usize)
            .or_else(|| self.after_gap.get(&id))
            .copied()
            .unwrap_or_default()
    }

    /// The call site at an address, which is added to `addresses` if it is new.
    #[inline(always)]
    fn site(&mut self, address: u64, addresses: &mut IndexSet<Address, RandomState>) -> CallSite {
        *self.sites.entry(address).or_insert_with(|| {
            let loaded = self.by_start.range(..=address).next_back().map(|(_, loaded)| loaded);
            let loaded = loaded.filter(|loaded| address < loaded.end);
            let offset = address.wrapping_sub(loaded.map_or(0, |loaded| loaded.bias));
            let module = loaded.map(|loaded| loaded.module).or(self.generated);
            let address = if address == TRUNCATED { NATIVE_CUT } else { Address { module, offset, code: None } };
            CallSite(addresses.insert_full(address).0 as u32)
        })
    }

    fn define(&mut self, id: StackId, stack: Stack) {
        // Threads take their IDs in one order, and may record them in another.
        const MAX_GAP: usize = 256;
        self.first_id = if self.stacks.is_empty() { id.0 } else { self.first_id };
        let index = id.0.wrapping_sub(self.first_id) as usize;
        if index > self.stacks.len() + MAX_GAP {
            self.after_gap.insert(id, stack);
            return;
        }
        let skipped = (self.stacks.len()..=index).map(|index| StackId(self.first_id.wrapping_add(index as u32)));
        self.stacks.extend(skipped.map(|id| self.after_gap.remove(&id).unwrap_or_default()));
        self.stacks[index] = stack;
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Stacks {
    /// Their load addresses are zeroed, so that one file is one entry.
    modules: IndexSet<Module, RandomState>,
    #[serde(default)]
    codes: IndexSet<Code, RandomState>,
    addresses: IndexSet<Address, RandomState>,
    stacks: IndexSet<Box<[CallSite]>, RandomState>,
    #[serde(skip)]
    images: Vec<ImageView>,
}

impl Default for Stacks {
    fn default() -> Self {
        Self {
            modules: IndexSet::default(),
            codes: IndexSet::default(),
            addresses: IndexSet::default(),
            stacks: IndexSet::from_iter([Box::default()]),
            images: Vec::new(),
        }
    }
}

/// The real sites of a stack, and those after them that say that it is cut.
fn split_at_cuts<'a>(
    addresses: &IndexSet<Address, RandomState>,
    sites: &'a [CallSite],
) -> (&'a [CallSite], &'a [CallSite]) {
    let is_real = |site: &CallSite| ![NATIVE_CUT, PYTHON_CUT].contains(&addresses[site.0 as usize]);
    sites.split_at(sites.iter().rposition(is_real).map_or(0, |last| last + 1))
}

/// What has been added to some [`Stacks`] during a time. It refers to earlier modules, code and addresses by their indices there.
pub struct Additions {
    modules: Vec<Module>,
    codes: Vec<Code>,
    addresses: Vec<Address>,
    pub stacks: Vec<Box<[CallSite]>>,
}

/// How many modules, pieces of code, addresses and stacks have been among earlier [`Additions`].
#[derive(Default)]
pub struct Sent([usize; 4]);

/// For the modules, code and addresses of other [`Stacks`], the indices that they have in these.
#[derive(Default)]
pub struct Translation {
    modules: Vec<u32>,
    codes: Vec<u32>,
    sites: Vec<CallSite>,
}

impl Stacks {
    /// What has been added since the last call with the same `sent`.
    pub fn additions(&self, Sent([modules, codes, addresses, stacks]): &mut Sent) -> Additions {
        fn rest<T: Clone>(all: &IndexSet<T, RandomState>, sent: &mut usize) -> Vec<T> {
            all[std::mem::replace(sent, all.len())..].iter().cloned().collect()
        }
        Additions {
            modules: rest(&self.modules, modules),
            codes: rest(&self.codes, codes),
            addresses: rest(&self.addresses, addresses),
            stacks: rest(&self.stacks, stacks),
        }
    }

    /// Adds all but the stacks of some `additions`, and returns those with their sites translated. Fails if they are damaged.
    pub fn translate(&mut self, additions: Additions, known: &mut Translation) -> Option<Vec<Box<[CallSite]>>> {
        let Additions { modules, codes, addresses, mut stacks } = additions;
        known.modules.extend(modules.into_iter().map(|module| self.modules.insert_full(module).0 as u32));
        known.codes.extend(codes.into_iter().map(|code| self.codes.insert_full(code).0 as u32));
        let renumbered = |index: Option<u32>, numbers: &[u32]| {
            index.map_or(Some(None), |index| numbers.get(index as usize).copied().map(Some))
        };
        for Address { module, offset, code } in addresses {
            let address =
                Address { module: renumbered(module, &known.modules)?, offset, code: renumbered(code, &known.codes)? };
            known.sites.push(CallSite(self.addresses.insert_full(address).0 as u32));
        }
        for site in stacks.iter_mut().flatten() {
            *site = *known.sites.get(site.0 as usize)?;
        }
        Some(stacks)
    }

    /// The stack with these sites, which is added if it is new.
    pub fn insert(&mut self, sites: Box<[CallSite]>) -> Stack {
        Stack(self.stacks.insert_full(sites).0 as u32)
    }

    /// Adds the stacks of `other`, and returns the number that each has here. Fails if `other` is damaged.
    pub fn absorb(&mut self, other: &Self) -> Option<Vec<Stack>> {
        let stacks = self.translate(other.additions(&mut Sent::default()), &mut Translation::default())?;
        Some(stacks.into_iter().map(|sites| self.insert(sites)).collect())
    }

    /// How many stacks there are, with the empty one.
    pub fn count(&self) -> usize {
        self.stacks.len()
    }

    /// Whether there is no stack but the empty one.
    pub fn is_empty(&self) -> bool {
        self.addresses.is_empty()
    }

    /// Every address on any stack.
    pub fn addresses(&self) -> impl Iterator<Item = Address> {
        self.addresses.iter().copied()
    }

    /// Every module that has been loaded.
    pub fn modules(&self) -> impl Iterator<Item = &Module> {
        self.modules.iter()
    }

    /// The modules that an image has now, with their addresses.
    pub fn loaded(&self, image: usize) -> impl Iterator<Item = (std::ops::Range<u64>, &Module)> {
        let all = self.images.get(image).into_iter().flat_map(|view| &view.by_start);
        all.map(|(&start, loaded)| (start..loaded.end, self.module(loaded.module)))
    }

    /// [`Self::observe`], for a reader of the first ring that needs only the native [addresses](Self::addresses).
    pub fn observe_addresses(&mut self, event: &Event<'_>) {
        match (event.what, self.images.get_mut(event.image)) {
            (What::FrameAddress(address), Some(view)) => _ = view.site(address, &mut self.addresses),
            (What::Stack { .. } | What::Code(_) | What::PythonStack { .. } | What::MixedStack { .. }, _) => {}
            _ => self.observe(event),
        }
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
            What::PerfMap(map) => {
                view.generated = Some(self.modules.insert_full(map.clone()).0 as u32);
                view.sites.clear();
            }
            What::Stack { id, frames } => {
                let sites = frames.iter().map(|&address| view.site(address, &mut self.addresses));
                let stack = Stack(self.stacks.insert_full(sites.collect()).0 as u32);
                view.define(id, stack);
            }
            What::Code(code) => {
                let known = Code::new(code.name.clone(), String::from_utf8_lossy(&code.file).into_owned());
                view.codes.insert(code.number, self.codes.insert_full(known).0 as u32);
            }
            What::PythonStack { number, frames } => {
                let site = |&word: &u64| {
                    let trace::python::Frame { code, line } = trace::python::Frame::from_word(word);
                    let address = match word {
                        TRUNCATED => PYTHON_CUT,
                        _ => Address { module: None, offset: line.into(), code: Some(*view.codes.get(&code)?) },
                    };
                    Some(CallSite(self.addresses.insert_full(address).0 as u32))
                };
                view.python_stacks.insert(number, frames.iter().filter_map(site).collect());
            }
            What::MixedStack { id, stack } => {
                // In a damaged trace, each mixed stack could otherwise lengthen the one before.
                let native = Some(&self.stacks[view.find(stack.native).index()])
                    .filter(|sites| sites.len() <= MAX_STACK_DEPTH + 1);
                let python = view.python_stacks.get(&stack.python);
                let [(native, native_cut), (python, python_cut)] =
                    [native, python].map(|sites| split_at_cuts(&self.addresses, sites.map_or(&[], |sites| sites)));
                let sites = [&stack.interleave(native, python), native_cut, python_cut].concat();
                view.define(id, Stack(self.stacks.insert_full(sites.into()).0 as u32));
            }
            What::End => *view = ImageView::default(),
            _ => {}
        }
    }

    /// The stack that an image calls `id`.
    #[inline]
    pub fn find(&self, image: usize, id: StackId) -> Stack {
        self.images.get(image).map_or_else(Stack::default, |view| view.find(id))
    }

    /// The Python code at a site, unless that is native.
    pub fn code(&self, site: CallSite) -> Option<&Code> {
        Some(&self.codes[self.address(site).code? as usize])
    }

    /// Whether any stack has a Python frame.
    pub fn has_any_python(&self) -> bool {
        !self.codes.is_empty()
    }

    pub fn has_python(&self, stack: Stack) -> bool {
        self.has_any_python() && self.sites(stack).iter().any(|&site| self.address(site).code.is_some())
    }

    /// Whether a module with this file name is known.
    pub fn has_module(&self, name: &str) -> bool {
        self.modules.iter().any(|module| module.path().ends_with(name))
    }

    /// A stack's call sites, innermost first.
    pub fn sites(&self, stack: Stack) -> &[CallSite] {
        split_at_cuts(&self.addresses, &self.stacks[stack.index()]).0
    }

    /// A site that stands for the outer frames which a stack lacks, of its `native` or its `python` ones.
    pub fn cut(&self, stack: Stack, native: bool, python: bool) -> Option<CallSite> {
        let (_, cuts) = split_at_cuts(&self.addresses, &self.stacks[stack.index()]);
        cuts.iter().copied().find(|&site| if self.address(site) == NATIVE_CUT { native } else { python })
    }

    /// Whether a site is such a one.
    pub fn is_cut(&self, site: CallSite) -> bool {
        [NATIVE_CUT, PYTHON_CUT].contains(&self.address(site))
    }

    pub fn address(&self, site: CallSite) -> Address {
        self.addresses[site.0 as usize]
    }

    pub fn module(&self, index: u32) -> &Module {
        &self.modules[index as usize]
    }
}
