//! Follows the events, and knows what each running image holds.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use foldhash::HashMap;
use rangemap::RangeMap;
use trace::folder::ImageName;
use trace::message::Module;
use trace::read::{Event, Image, What};
use trace::record::{CallId, Events, Kind, Mapping, Owner, StackId};
use trace::scan::{self, Clue, Interpreter, Scan};

use super::aliases::Aliases;
use super::blocks::{Block, Blocks};

/// What a parent has held is kept this long for its child, which may never come.
const CHILDS_PATIENCE_NS: u64 = 60_000_000_000;
/// Stands for no site in [`Running::sites_by_stack`].
const NO_SITE: u32 = u32::MAX;

/// The part that a module plays, where that matters to a scan.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Program,
    Libc,
    /// It keeps its blocks in ways that no scan can follow.
    Loader,
    /// It may have stale pointers to any block.
    Allocator,
    /// A GPU's driver, which knows the address of every GPU block.
    Driver,
    Agent,
}

impl Role {
    pub fn of(module: &Module) -> Self {
        const NAMES: [(Role, &[&str]); 5] = [
            (Role::Libc, &["libc.so", "libc-2."]),
            (Role::Loader, &["ld-linux", "ld-2."]),
            (Role::Allocator, &["libjemalloc", "libmimalloc", "libtcmalloc"]),
            (Role::Driver, &["libcuda.so", "libamdhip64", "libhsa-runtime", "libhsakmt"]),
            (Role::Agent, &["libagent.so"]),
        ];
        let name = module.path().file_name().unwrap_or_default().as_bytes();
        let found = NAMES.iter().find(|(_, starts)| starts.iter().any(|start| name.starts_with(start.as_bytes())));
        found.map_or(Self::Program, |&(role, _)| role)
    }
}

/// A call stack and an allocating function.
#[derive(Clone, Copy)]
pub struct Site {
    pub stack: StackId,
    call: CallId,
    /// Whose blocks they are.
    pub role: Role,
}

/// What is left of one call that has mapped memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Piece {
    pub owner: Owner,
    pub site: u32,
    /// The same for all pieces of one reservation.
    pub serial: u64,
}

/// What an image holds. Blocks refer to sites by number, and those that it has inherited have the lowest.
#[derive(Clone, Default)]
pub struct Holdings {
    pub heap: Blocks,
    /// The blocks of Python's own allocator.
    pub objects: Blocks,
    /// By serial number.
    pub gpu: HashMap<u64, Block>,
    pub mappings: RangeMap<u64, Piece>,
    /// By first address.
    pub modules: BTreeMap<u64, (Module, Role)>,
    /// Addresses within the blocks that the program has leaked on purpose.
    pub ignored: BTreeSet<u64>,
    pub interpreter: Option<Interpreter>,
    /// Whether there may be blocks that the trace does not have.
    pub has_earlier_heap: bool,
    /// Whether it has every block of Python's allocator, apart from such.
    pub has_objects: bool,
    sites: Arc<Vec<Site>>,
    first_own_site: u32,
    calls: Arc<[String]>,
    mappings_made: u64,
}

impl Holdings {
    /// `None` for that of an inherited block.
    pub fn site(&self, number: u32) -> Option<Site> {
        self.sites.get(number.checked_sub(self.first_own_site)? as usize).copied()
    }

    /// A site as the trace names it.
    pub fn describe(&self, number: u32) -> scan::Site {
        let describe = |Site { stack, call, .. }| scan::Site {
            stack: stack.0,
            call: self.calls.get(usize::from(call.0)).cloned().unwrap_or_default(),
        };
        self.site(number).map(describe).unwrap_or_default()
    }

    pub fn module_at(&self, address: u64) -> Option<&(Module, Role)> {
        self.modules.range(..=address).next_back().map(|(_, found)| found).filter(|(module, _)| address < module.end)
    }

    fn map(&mut self, range: Range<u64>, mapping: Mapping, site: u32, moved: Option<Piece>) {
        // A mapping within one of the program's, or one that continues it, is held if that is.
        let continued = moved.or_else(|| self.mappings.get(&range.start.wrapping_sub(1)).copied());
        let before = if mapping.remapped { continued } else { self.mappings.get(&range.start).copied() };
        self.mappings_made += 1;
        let serial =
            before.filter(|piece| piece.owner == mapping.owner).map_or(self.mappings_made, |piece| piece.serial);
        self.mappings.insert(range, Piece { owner: mapping.owner, site, serial });
    }
}

struct Running {
    name: ImageName,
    holdings: Holdings,
    aliases: Aliases,
    /// By ID: whose each call stack is, and the number of its first site.
    roles: Vec<Role>,
    sites_by_stack: Vec<u32>,
    other_sites: HashMap<(StackId, u8), u32>,
    /// What an `mremap` has just unmapped.
    moved: Option<Piece>,
    /// What the scan for holders has found.
    findings: Option<Scan>,
}

impl Running {
    fn new(image: &Image) -> Self {
        let info = &image.info;
        let holdings = Holdings {
            has_earlier_heap: info.attached || info.forked,
            has_objects: info.has_recorded(Events::PYTHON),
            calls: info.calls.clone().into(),
            ..Holdings::default()
        };
        Self {
            name: image.name,
            holdings,
            aliases: Aliases::default(),
            roles: Vec::new(),
            sites_by_stack: Vec::new(),
            other_sites: HashMap::default(),
            moved: None,
            findings: None,
        }
    }

    fn define(&mut self, stack: StackId, role: Role) {
        let count = self.roles.len().max(stack.0 as usize + 1);
        self.roles.resize(count, Role::Program);
        self.sites_by_stack.resize(count, NO_SITE);
        self.roles[stack.0 as usize] = role;
    }

    fn role(&self, stack: StackId) -> Role {
        self.roles.get(stack.0 as usize).copied().unwrap_or(Role::Program)
    }

    /// A block is its caller's, or the allocator's if that has had a library make it.
    fn role_of_frames(&self, frames: &[u64]) -> Role {
        let mut roles = frames.iter().map(|&at| self.holdings.module_at(at).map_or(Role::Program, |&(_, role)| role));
        let caller = roles.next().unwrap_or(Role::Program);
        if roles.take(8).any(|role| role == Role::Allocator) { Role::Allocator } else { caller }
    }

    #[inline]
    fn site(&mut self, stack: StackId, call: CallId) -> u32 {
        self.usual_site(stack, call).unwrap_or_else(|| self.site_of_original(stack, call))
    }

    #[inline]
    fn usual_site(&self, stack: StackId, call: CallId) -> Option<u32> {
        let first = self.sites_by_stack.get(stack.0 as usize).copied();
        first.filter(|&number| self.holdings.site(number).is_some_and(|site| site.call == call))
    }

    /// All numbers of a stack lead to the sites of its first one.
    #[inline(never)]
    fn site_of_original(&mut self, stack: StackId, call: CallId) -> u32 {
        let original = self.aliases.first(stack);
        let number = self.usual_site(original, call).unwrap_or_else(|| self.other_site(original, call));
        if original != stack {
            self.sites_by_stack[stack.0 as usize] = number;
        }
        number
    }

    fn other_site(&mut self, stack: StackId, call: CallId) -> u32 {
        let site = Site { stack, call, role: self.role(stack) };
        let Holdings { sites, first_own_site, .. } = &mut self.holdings;
        let number = match self.sites_by_stack.get_mut(stack.0 as usize).filter(|first| **first == NO_SITE) {
            Some(first) => first,
            None => self.other_sites.entry((stack, call.0)).or_insert(NO_SITE),
        };
        if *number == NO_SITE {
            *number = *first_own_site + sites.len() as u32;
            Arc::make_mut(sites).push(site);
        }
        *number
    }

    #[inline]
    fn observe(&mut self, image: &Image, what: What<'_>) {
        let pages = |call, address: u64, size: u64| {
            let grain = image.grain_of(call);
            Some(address..address.checked_add(size.checked_next_multiple_of(grain)?)?).filter(|range| !range.is_empty())
        };
        match what {
            What::Alloc { call, address, size, stack, slack_words } => {
                let site = self.site(stack, call);
                self.holdings.heap.insert(Block { start: address, size, slack_words, site });
            }
            What::Free { address, .. } => {
                let Holdings { heap, ignored, .. } = &mut self.holdings;
                if let Some(block) = heap.remove(address).filter(|_| !ignored.is_empty()) {
                    ignored.extract_if(address..address + block.size.max(1), |_| true).for_each(drop);
                }
            }
            What::PythonAlloc { call, address, size, stack } => {
                let site = self.site(stack, call);
                self.holdings.objects.insert(Block { start: address, size, slack_words: 0, site });
            }
            What::PythonFree { address, .. } => _ = self.holdings.objects.remove(address),
            What::Gpu { kind, call, memory, stack } => {
                let memory = memory.get();
                if kind == Kind::GpuFree {
                    self.holdings.gpu.remove(&memory.serial);
                } else if kind == Kind::GpuAlloc && !memory.is_imported {
                    // A handle is held by a word that equals it.
                    let slack_words = memory.is_handle.into();
                    let block =
                        Block { start: memory.address, size: memory.size, slack_words, site: self.site(stack, call) };
                    self.holdings.gpu.insert(memory.serial, block);
                }
            }
            What::Map { call, address, size, stack, mapping } => {
                let site = self.site(stack, call);
                let moved = self.moved.take();
                pages(call, address, size).into_iter().for_each(|range| self.holdings.map(range, mapping, site, moved));
            }
            What::Unmap { call, address, size, stays_mapped: false } => {
                self.moved =
                    self.holdings.mappings.get(&address).copied().filter(|_| image.call_name(call) == "mremap");
                pages(call, address, size).into_iter().for_each(|range| self.holdings.mappings.remove(range));
            }
            What::Stack { id, frames } => {
                self.aliases.add_native(id, frames);
                self.define(id, self.role_of_frames(frames));
            }
            What::PythonStack { number, frames } => self.aliases.add_python(number, frames),
            What::MixedStack { id, stack } => {
                self.aliases.add_mixed(id, stack);
                self.define(id, self.role(stack.native));
            }
            What::Load(module) => _ = self.holdings.modules.insert(module.start, (module.clone(), Role::of(module))),
            What::Unload(module) => {
                self.holdings.modules.remove(&module.start);
                self.aliases.forget_addresses(module.start..module.end);
            }
            What::Clue(&Clue::Ignore(address)) => _ = self.holdings.ignored.insert(address),
            What::Clue(&Clue::Interpreter(interpreter)) => _ = self.holdings.interpreter.get_or_insert(interpreter),
            _ => {}
        }
    }
}

#[derive(Default)]
pub struct Census {
    /// By [`Event::image`].
    images: Vec<Option<Box<Running>>>,
    /// By the number of a fork: when it was made, and what its child starts with.
    bequests: HashMap<u64, (u64, Holdings)>,
}

impl Census {
    #[inline]
    pub fn observe(&mut self, images: &[Image], event: &Event<'_>) {
        if self.images.len() <= event.image {
            self.images.resize_with(event.image + 1, || None);
        }
        let image = &images[event.image];
        let running = self.images[event.image].get_or_insert_with(|| Running::new(image).into());
        match event.what {
            What::Clue(&Clue::Forking(number)) => {
                let parents = &running.holdings;
                let first_own_site = parents.first_own_site + parents.sites.len() as u32;
                let holdings =
                    Holdings { sites: Arc::default(), first_own_site, gpu: HashMap::default(), ..parents.clone() };
                self.bequests.retain(|_, (time_ns, _)| event.time_ns - *time_ns < CHILDS_PATIENCE_NS);
                self.bequests.insert(number, (event.time_ns, holdings));
            }
            What::Clue(Clue::Forked(number)) => {
                self.bequests.remove(number).into_iter().for_each(|(_, holdings)| running.holdings = holdings);
            }
            What::End => self.images[event.image] = None,
            what => running.observe(image, what),
        }
    }

    fn find(&mut self, image: ImageName) -> Option<&mut Running> {
        self.images.iter_mut().flatten().map(Box::as_mut).find(|running| running.name == image)
    }

    /// What an image holds now.
    pub fn snapshot(&mut self, image: ImageName) -> Option<Holdings> {
        Some(self.find(image)?.holdings.clone())
    }

    /// Where an image's holders are kept until its verdict.
    pub fn findings(&mut self, image: ImageName) -> Option<&mut Option<Scan>> {
        Some(&mut self.find(image)?.findings)
    }
}
