//! The recording's filters, applied when reading: `-N`, `--call-depth`, `--min-duration` and `--events`.
//!
//! A call's entry comes before its duration is known. So `--min-duration` takes two passes, with one bit for each call.

use foldhash::HashMap;
use protocol::settings::Glob;
use trace::message::Function;
use trace::read::{Event, Leaving, What};
use trace::record::Events;

/// What to leave out. The default is nothing.
#[derive(Clone, Default, PartialEq)]
pub struct Limits {
    /// The calls of these functions. The calls that they make are kept.
    pub not_functions: Vec<Glob>,
    /// The calls that are within this many others, unless it is 0.
    pub call_depth: usize,
    /// The calls that are shorter, and have no event within them.
    pub min_duration_ns: u64,
    /// The families of events that are not among these.
    pub events: Option<Events>,
}

/// Shows the events of a trace to a visitor. It gives the same ones each time.
pub type Replay<'a, T, E> = &'a mut dyn FnMut(&mut dyn FnMut(&Event<'_>) -> Result<(), E>) -> Result<T, E>;

/// The family of an event about memory.
fn family(what: &What<'_>) -> Option<Events> {
    Some(match what {
        What::Alloc { .. } | What::Free { .. } | What::AllocFailed { .. } => Events::HEAP,
        What::Map { .. } | What::Unmap { .. } | What::Protect { .. } => Events::MAP,
        What::Gpu { .. } => Events::GPU,
        What::PythonAlloc { .. } | What::PythonFree { .. } => Events::PYTHON,
        What::Tensor { .. } => Events::TENSOR,
        _ => return None,
    })
}

impl Limits {
    /// The families to show. Python's objects go with the heap, and tensors with the heap or the GPU.
    pub(crate) fn families(&self) -> Events {
        let Some(chosen) = self.events else { return Events(u32::MAX) };
        let python = u32::from(chosen.contains(Events::HEAP)) * Events::PYTHON.0;
        let tensor = u32::from(chosen.contains(Events::HEAP) || chosen.contains(Events::GPU)) * Events::TENSOR.0;
        Events(chosen.0 | python | tensor)
    }

    fn excludes(&self, Function { name, module, .. }: &Function) -> bool {
        // Without its parameters, and without the suffix of a compiler's copy.
        let bare = name.split('(').next().unwrap_or(name);
        let names = [name, bare, bare.split('.').next().unwrap_or(bare)];
        let matches = |glob: &Glob| names.iter().any(|name| glob.matches(name));
        self.not_functions.iter().any(|glob| (!glob.has_module() || glob.matches_module(module)) && matches(glob))
    }

    /// Runs `replay`, and shows `visit` the events that are not left out.
    pub(crate) fn apply<T, E>(
        &self,
        replay: Replay<'_, T, E>,
        visit: &mut dyn FnMut(&Event<'_>) -> Result<(), E>,
    ) -> Result<T, E> {
        let mut pass = |visit: &mut dyn FnMut(&Event<'_>) -> Result<(), E>| {
            let mut selector = Selector { limits: self, excluded: HashMap::default(), tracks: HashMap::default() };
            replay(&mut |event| if selector.passes(event) { visit(event) } else { Ok(()) })
        };
        if self.min_duration_ns == 0 {
            return pass(visit);
        }
        let mut kept = Bits::default();
        let mut calls = Numbering::default();
        pass(&mut |event| {
            let keeps_caller = match (calls.observe(event), event.what) {
                (Some(call), What::Leave { .. }) => {
                    if event.time_ns - call.start_ns >= self.min_duration_ns {
                        kept.insert(call.number);
                    }
                    kept.contains(call.number)
                }
                (_, what) => family(&what).is_some(),
            };
            calls.innermost(event.track).filter(|_| keeps_caller).inspect(|call| kept.insert(call.number));
            Ok(())
        })?;
        let mut calls = Numbering::default();
        pass(&mut |event| {
            if calls.observe(event).is_none_or(|call| kept.contains(call.number)) { visit(event) } else { Ok(()) }
        })
    }
}

#[derive(Default)]
struct Track {
    /// Whether each open call has passed.
    open: Vec<bool>,
    /// How many have.
    depth: usize,
}

/// Applies the limits that need no look ahead.
struct Selector<'a> {
    limits: &'a Limits,
    /// By the index of the callee.
    excluded: HashMap<usize, bool>,
    tracks: HashMap<usize, Track>,
}

impl Selector<'_> {
    fn passes(&mut self, event: &Event<'_>) -> bool {
        let limits = self.limits;
        match event.what {
            What::Enter { callee, .. } => {
                let track = self.tracks.entry(event.track).or_default();
                let is_excluded =
                    *self.excluded.entry(callee.index).or_insert_with(|| limits.excludes(&callee.function));
                let passes = !is_excluded && (limits.call_depth == 0 || track.depth < limits.call_depth);
                track.open.push(passes);
                track.depth += usize::from(passes);
                passes
            }
            What::Leave { .. } => {
                let track = self.tracks.entry(event.track).or_default();
                let passes = track.open.pop() == Some(true);
                track.depth -= usize::from(passes);
                passes
            }
            ref what => family(what).is_none_or(|family| limits.families().contains(family)),
        }
    }
}

#[derive(Default)]
struct Bits(Vec<u64>);

impl Bits {
    fn insert(&mut self, number: usize) {
        self.0.resize(self.0.len().max(number / 64 + 1), 0);
        self.0[number / 64] |= 1 << (number % 64);
    }

    fn contains(&self, number: usize) -> bool {
        self.0.get(number / 64).is_some_and(|word| word >> (number % 64) & 1 == 1)
    }
}

#[derive(Clone, Copy)]
struct Call {
    number: usize,
    start_ns: u64,
}

/// Numbers the calls in the order of their entries. One that is resumed keeps its number.
#[derive(Default)]
struct Numbering {
    count: usize,
    /// By track.
    open: HashMap<usize, Vec<Call>>,
    /// By image, stack pointer and callee.
    suspended: HashMap<(usize, u64, usize), Vec<Call>>,
}

impl Numbering {
    fn innermost(&self, track: usize) -> Option<Call> {
        self.open.get(&track)?.last().copied()
    }

    /// The call that an event enters or leaves.
    fn observe(&mut self, event: &Event<'_>) -> Option<Call> {
        match event.what {
            What::Enter { callee, resumed, stack_pointer, .. } => {
                let earlier =
                    resumed.then(|| self.suspended.get_mut(&(event.image, stack_pointer, callee.index))?.pop());
                let call = earlier.flatten().unwrap_or(Call { number: self.count, start_ns: event.time_ns });
                self.count += 1;
                self.open.entry(event.track).or_default().push(call);
                Some(call)
            }
            What::Leave { callee, how, stack_pointer, .. } => {
                let call = self.open.get_mut(&event.track)?.pop()?;
                if how == Leaving::Suspended {
                    self.suspended.entry((event.image, stack_pointer, callee.index)).or_default().push(call);
                }
                Some(call)
            }
            _ => None,
        }
    }
}
