//! Function events. `select` decides what to trace, by its `names`, and `install` leads it to the `handlers`.
//! They keep each thread's open calls in its `frames`, and `tell` the trace and subscribers. Most calls take
//! the `plain` shortcut past them.
//!
//! The program's own regions and switches are `marks`. A subscriber can `attach` to any function, and
//! `vampir` is the subscriber that serves VampirTrace hooks.

mod attach;
mod frames;
mod handlers;
mod install;
mod marks;
mod names;
mod plain;
mod select;
mod tell;
pub mod vampir;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{CStr, CString};
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use hook::Listener;
use trace::message;

pub use self::attach::{Wanted, attach, detach, replace};
pub use self::frames::Frames;
pub use self::marks::{connect, mark, toggle};
pub use self::names::shown;
pub use self::plain::Admission;
pub use self::select::patch;
pub use self::tell::publish_staged;
use crate::{abi, hub, state};

/// A function that is hooked, or a region. It lasts for ever.
pub struct Traced {
    /// What its thunks lead to.
    returns: Listener,
    /// Whether the trace and every subscriber to function events hear of it.
    chosen: AtomicBool,
    /// The subscriptions that are attached to it, as bits.
    watchers: AtomicU64,
    /// The start and length of the code whose calls count for being chosen.
    callers: [AtomicUsize; 2],
    /// The serial number of the latest image that knows it, and then its number there.
    number: AtomicU64,
    ticket: plain::Ticket,
    /// Its code; or its slot, if it is an import. 0 for a region.
    address: usize,
    symbol: Box<[u8]>,
    module: Box<str>,
    name: OnceLock<CString>,
    /// The listener of its patch, unless it is an import.
    patch: OnceLock<&'static Listener>,
    /// While it is replaced, where that listener led before.
    original: AtomicUsize,
    /// Whether the trace knows that some of its calls have no exit.
    is_partial: AtomicBool,
}

impl Traced {
    fn leak(address: usize, symbol: &[u8], module: &str) -> &'static Self {
        let place = Box::leak(Box::new_uninit());
        let returns = Listener::for_returns(plain::exit_hook(place.as_ptr()));
        let (chosen, watchers, callers, number, ticket, name, patch, original, is_partial) = Default::default();
        let (symbol, module) = (symbol.into(), module.into());
        place.write(Self {
            returns,
            chosen,
            watchers,
            callers,
            number,
            ticket,
            address,
            symbol,
            module,
            name,
            patch,
            original,
            is_partial,
        })
    }

    /// # Safety
    ///
    /// It must be the context of one of this module's listeners.
    #[inline(always)]
    unsafe fn from_context(context: usize) -> &'static Self {
        // SAFETY: the caller's promise.
        unsafe { &*(context as *const Self) }
    }

    /// Chooses the calls that `callers` make.
    fn choose(&self, callers: Range<usize>) {
        self.callers[0].store(callers.start, Relaxed);
        self.callers[1].store(callers.len(), Relaxed);
        self.chosen.store(true, Relaxed);
        state::end_era();
    }

    #[inline(always)]
    fn counts_every_caller(&self) -> bool {
        self.callers[1].load(Relaxed) == usize::MAX
    }

    fn counts_caller(&self, address: usize) -> bool {
        address.wrapping_sub(self.callers[0].load(Relaxed)) < self.callers[1].load(Relaxed)
    }

    /// The subscriptions that hear of a call, as bits.
    #[inline(always)]
    fn audience(&self, is_chosen: bool) -> u64 {
        self.watchers.load(Relaxed) | if is_chosen { hub::wanting(abi::ENTER | abi::EXIT) } else { 0 }
    }

    fn is_region(&self) -> bool {
        self.address == 0
    }

    /// Demangled, when it is first asked for.
    fn name(&self) -> &CStr {
        let make = || CString::new(names::shown(&self.symbol, self.is_region()).replace('\0', "")).unwrap_or_default();
        if self.name.get().is_none() && state::with(|_| self.name.get_or_init(make)).is_none() {
            state::exclusive(|| self.name.get_or_init(make));
        }
        self.name.get().map_or(c"", CString::as_c_str)
    }

    fn described(&self) -> message::Function {
        message::Function { name: self.name().to_string_lossy().into(), module: self.module.as_ref().into() }
    }
}

/// The part of the agent's state that is about functions.
#[derive(Default)]
pub struct Registry {
    /// By their code. An import is found by its name's place in its module.
    traced: BTreeMap<usize, &'static Traced>,
    /// The functions that are hooked only so that thunks do no harm.
    guarded: BTreeSet<usize>,
    /// The serial number of an image, and the last number that a function got there.
    numbered: (u32, u32),
    /// By [`Thread::key`](crate::thread::Thread::key).
    frames: BTreeMap<usize, &'static frames::Chunks>,
}

impl Registry {
    /// The name of the function that has a number in an image.
    pub fn name_of(&self, image: u32, number: u32) -> String {
        let found = self.traced.values().find(|traced| traced.number_in(image) == Some(number));
        found.map_or("a region".into(), |traced| shown(&traced.symbol, false))
    }

    /// Forgets a module that is being unloaded: another may take its place.
    pub fn forget(&mut self, module: &Range<usize>) {
        self.traced.extract_if(module.clone(), |_, _| true).for_each(drop);
        self.guarded.extract_if(module.clone(), |_| true).for_each(drop);
    }
}
