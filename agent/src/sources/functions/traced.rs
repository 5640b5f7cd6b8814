//! A function that is hooked, or a region, and the number that the trace knows it by.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use hook::{Hook, Listener};
use trace::message::{self, Definition, Message, Unhooked};

use super::names::{demangled_name, region_name};
use super::values::Plan;
use crate::record;
use crate::record::modules::modules;
use crate::subscribe::{self, abi};
use crate::sys::fast_path::{self, Epoch};
use crate::sys::fork;
use crate::sys::lock::{self, Guarded, Held};

/// The hooked functions, by the address of their code. An import is found by the address of its name in its module.
pub static TRACED: Guarded<BTreeMap<usize, &Traced>> = Guarded::new(BTreeMap::new());
/// The last number that a function was given, tagged with the serial number of that image.
static LAST_NUMBER: Guarded<Tagged> = Guarded::new(Tagged { number: 0, tag: 0 });

/// A function's number in the trace, and the image or epoch that it holds for.
#[derive(Clone, Copy)]
pub struct Tagged {
    pub number: u32,
    pub tag: u32,
}

/// Both halves of a [`Tagged`] change at once.
pub struct AtomicTagged(AtomicU64);

impl AtomicTagged {
    fn without_number(tag: u32) -> Self {
        Self(AtomicU64::new(tag.into()))
    }

    #[inline(always)]
    pub fn load(&self) -> Tagged {
        let word = self.0.load(Acquire);
        Tagged { number: (word >> 32) as u32, tag: word as u32 }
    }

    pub fn store(&self, Tagged { number, tag }: Tagged) {
        self.0.store(u64::from(number) << 32 | u64::from(tag), Release);
    }
}

/// A function that is hooked, or a region. It is never freed.
pub struct Traced {
    /// What its thunks lead to when it returns.
    pub exit_listener: Listener,
    /// Whether a glob has chosen it, so that the trace and every subscriber to function events hear of it.
    pub is_chosen: AtomicBool,
    /// The slots of the subscriptions that are attached to it, as bits.
    pub attached_slots: AtomicU64,
    /// The start of the code whose calls to it are chosen.
    callers_start: AtomicUsize,
    /// The length of that code.
    callers_length: AtomicUsize,
    /// Its number, tagged with the serial number of the latest image that has defined it.
    number: AtomicTagged,
    /// Its number again, tagged with the epoch in which its calls may take the fast path.
    pub validated: AtomicTagged,
    /// Its code; or its slot, if it is an import. 0 for a region.
    pub address: usize,
    pub symbol: Box<[u8]>,
    module: Box<str>,
    name: OnceLock<CString>,
    /// The listener of its patch, unless it is an import.
    pub patch: OnceLock<&'static Listener>,
    /// While it is replaced, where that listener led before.
    pub original: AtomicUsize,
    /// Whether the trace has been told that some of its calls have no exit.
    lacks_exits: AtomicBool,
    /// Where its values are, if they are recorded.
    pub plan: Option<&'static Plan>,
}

/// Makes the exit hook for the [`Traced`] at an address, which has this plan.
type ExitHook = fn(*const Traced, Option<&Plan>) -> Hook;

impl Traced {
    /// Makes one. `exit_hook` is given the address that it will have.
    pub fn leak(
        address: usize,
        symbol: &[u8],
        module: &str,
        plan: Option<&'static Plan>,
        exit_hook: ExitHook,
    ) -> &'static Self {
        let place = Box::leak(Box::new_uninit());
        let exit_listener = Listener::for_returns(exit_hook(place.as_ptr(), plan));
        place.write(Self {
            exit_listener,
            is_chosen: AtomicBool::new(false),
            attached_slots: AtomicU64::new(0),
            callers_start: AtomicUsize::new(0),
            callers_length: AtomicUsize::new(0),
            number: AtomicTagged::without_number(0),
            validated: AtomicTagged::without_number(Epoch::NEVER.to_bits()),
            address,
            symbol: symbol.into(),
            module: module.into(),
            name: OnceLock::new(),
            patch: OnceLock::new(),
            original: AtomicUsize::new(0),
            lacks_exits: AtomicBool::new(false),
            plan,
        })
    }

    /// Makes one whose calls are recorded under the number 0, and of which the trace hears nothing else.
    pub fn probe(address: usize, exit_hook: ExitHook) -> &'static Self {
        let probe = Self::leak(address, b"", "", None, exit_hook);
        probe.number.store(Tagged { number: 0, tag: fork::image_serial() });
        probe.lacks_exits.store(true, Relaxed);
        probe.choose(0..usize::MAX);
        probe
    }

    /// # Safety
    ///
    /// `context` must be that of a hook from `fast_path::entry_hook` or `fast_path::exit_hook`.
    #[inline(always)]
    pub unsafe fn from_context(context: usize) -> &'static Self {
        // SAFETY: the context of such a hook is the address of a `Traced`, which is never freed.
        unsafe { &*(context as *const Self) }
    }

    /// Chooses the calls that the code in `callers` makes.
    pub fn choose(&self, callers: Range<usize>) {
        self.callers_start.store(callers.start, Relaxed);
        self.callers_length.store(callers.len(), Relaxed);
        self.is_chosen.store(true, Relaxed);
        fast_path::invalidate();
    }

    #[inline(always)]
    pub fn counts_every_caller(&self) -> bool {
        self.callers_length.load(Relaxed) == usize::MAX
    }

    pub fn counts_caller(&self, address: usize) -> bool {
        address.wrapping_sub(self.callers_start.load(Relaxed)) < self.callers_length.load(Relaxed)
    }

    /// The slots of the subscriptions that hear of a call, as bits.
    #[inline(always)]
    pub fn subscribers(&self, is_chosen: bool) -> u64 {
        self.attached_slots.load(Relaxed) | if is_chosen { subscribe::slots_wanting(abi::ENTER | abi::EXIT) } else { 0 }
    }

    pub fn is_region(&self) -> bool {
        self.address == 0
    }

    /// Its name for people, which is demangled when it is first asked for.
    pub fn name(&self) -> &CStr {
        let make = || {
            let name = if self.is_region() { region_name(&self.symbol) } else { demangled_name(&self.symbol) };
            CString::new(name.replace('\0', "")).unwrap_or_default()
        };
        if self.name.get().is_none() && lock::with(|_| self.name.get_or_init(make)).is_none() {
            lock::hold(|| self.name.get_or_init(make));
        }
        self.name.get().map_or(c"", CString::as_c_str)
    }

    fn description(&self, held: Held<'_>) -> message::Function {
        let address = modules(held)
            .at(self.address)
            .map_or(0, |loaded| (self.address as u64).wrapping_sub(loaded.description.bias));
        message::Function { name: self.name().to_string_lossy().into(), module: self.module.as_ref().into(), address }
    }

    /// Its number in an image, if that image has defined it.
    #[inline(always)]
    pub fn number_in(&self, image: u32) -> Option<u32> {
        let Tagged { number, tag } = self.number.load();
        (tag == image).then_some(number)
    }

    /// Gives it a number in the current image. The definition is in the first ring before any thread can learn the number.
    #[cold]
    pub fn define(&self) -> Option<u32> {
        lock::with(|held| {
            let image = fork::image_serial();
            self.number_in(image).unwrap_or_else(|| {
                let mut last = LAST_NUMBER.borrow_mut(held);
                let number = if last.tag == image { last.number + 1 } else { 1 };
                *last = Tagged { number, tag: image };
                let signature = self.plan.map(|plan| plan.signature.clone());
                record::message(
                    held,
                    Message::Definition(Definition { number, function: self.description(held), signature }),
                );
                self.number.store(*last);
                number
            })
        })
    }

    /// Has the trace say, once, why some of its calls are recorded with no duration.
    #[cold]
    pub fn report_missing_exits(&self, cause: impl std::fmt::Display) {
        if !self.lacks_exits.swap(true, Relaxed) {
            lock::with(|held| {
                let reason = format!("some of its calls are counted with no duration, because {cause}");
                record::message(held, Message::Unhooked(Unhooked { function: self.description(held), reason }));
            });
        }
    }
}

/// The name of the function that has a number in the current image.
pub fn name_of(held: Held<'_>, number: u32) -> String {
    let all = TRACED.borrow(held);
    let found = all.values().find(|traced| traced.number_in(fork::image_serial()) == Some(number));
    found.map_or("a region".into(), |traced| demangled_name(&traced.symbol))
}
