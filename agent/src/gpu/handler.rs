//! What runs in place of each CUDA function. As on the heap, memory is stamped before it goes and after it comes.

use hook::Call;
use trace::gpu::{Memory, Space};
use trace::record::Events;
use trace::record::{Head, Kind};

use super::driver;
use super::request::{Request, read};
use super::table::{Action, End, Make, ROWS, Row};
use super::tracker::{Loss, Name, Tracker};
use crate::abi::{self, Event};
use crate::hub::{self, Phase};
use crate::recording::{Lane, with_lane};
use crate::stack::Start;
use crate::start::settings;
use crate::thread::Thread;
use crate::{calls, state};

/// The CUDA call that a thread is in, and its stack pointer. All zeros is none.
pub type Scope = (Option<&'static Row>, usize);

fn tracker<T>(work: impl FnOnce(&mut Tracker) -> T) -> Option<T> {
    state::with(|state| work(&mut state.gpu.tracker))
}

fn recording<T>(work: impl FnOnce(&mut Lane) -> T) -> Option<T> {
    settings().filter(|settings| settings.events.contains(Events::GPU)).and_then(|_| with_lane(Thread::current(), work))
}

/// A range that is no block of its own, or that nothing is known of.
fn bare(address: usize, size: usize) -> Memory {
    let (address, size) = (address as u64, size as u64);
    Memory { address, size, space: Space::Device, device: None, stream: None, is_handle: false, serial: 0 }
}

impl Request<'_> {
    fn announce(self, kind: u32, memory: &Memory, error: i32) {
        if hub::wants(kind) {
            hub::publish(&mut Event { error, ..Event::of_gpu(kind, self.row.name.to_bytes(), memory) }, Phase::Any);
        }
    }

    fn record(self, lane: &mut Lane, kind: Kind, stamp: Option<u64>, memory: &Memory, error: i32) {
        let depth = settings().filter(|_| kind != Kind::GpuFree).map_or(0, |settings| settings.stack_depth);
        let stack = if depth == 0 { 0 } else { lane.unwinder.capture(self.call.caller(), Start::Caller, depth).id.0 };
        let [a, b, c, d, e] = memory.to_words(error);
        let head = Head::new(kind, calls::of_gpu_function(self.call.context()), 5, stack);
        lane.push([head.0, stamp.unwrap_or_else(|| lane.now()), a, b, c, d, e]);
    }

    unsafe fn make(self, make: Make) -> usize {
        let stream = if let Make::Ordered(place) = make { Some(self.live_stream(place)) } else { None };
        // SAFETY: the program made this call.
        let result = unsafe { self.forward() };
        if stream == Some(None) {
            return result;
        }
        let (error, block) = (result as i32, self.block(make, stream.flatten(), result as i32 == 0));
        if error != 0 {
            recording(|lane| self.record(lane, Kind::GpuFailed, None, &block.memory, error));
            self.announce(abi::GPU_ALLOC_FAILED, &block.memory, error);
            return result;
        }
        // The runtime answers a size of 0 with a null pointer, and the driver a second opening with the first.
        let add = |tracker: &mut Tracker| {
            let is_reopened = matches!(make, Make::Import { .. }) && tracker.share(block.name).is_some();
            (block.name != Name::Pointer(0) && !is_reopened).then(|| tracker.add(block))
        };
        if let Some((memory, stale)) = tracker(add).flatten() {
            recording(|lane| {
                if let Some(stale) = stale {
                    self.record(lane, Kind::GpuFree, None, &stale, 0);
                }
                self.record(lane, Kind::GpuAlloc, None, &memory, 0);
            });
            if let Some(stale) = stale {
                self.announce(abi::GPU_FREE, &stale, 0);
            }
            self.announce(abi::GPU_ALLOC, &memory, 0);
        }
        result
    }

    /// Takes what the call is expected to end out of the tracker, before another thread can be given it.
    fn expect_loss(self, end: End) -> Loss {
        let [first, size, ..] = self.call.arguments;
        let name = match end {
            End::Pointer | End::Ordered => Name::Pointer(self.argument(0)),
            End::Registration => Name::Registration(first),
            End::Array => Name::Array(first),
            End::Handle => Name::Handle(first),
            End::Mapping => {
                self.announce(abi::GPU_UNMAP, &bare(first, size), 0);
                return tracker(|tracker| tracker.unmap(first, size)).unwrap_or_default();
            }
            End::Context => return tracker(|tracker| tracker.end_context(first)).unwrap_or_default(),
            End::ResetPrimary | End::ReleasePrimary => {
                let device = if self.row.is_runtime() { driver::current_device() } else { Some(first as u32) };
                let stays =
                    |tracker: &Tracker| end == End::ReleasePrimary && tracker.retained.get(&(first as u32)) > Some(&1);
                return tracker(|tracker| if stays(tracker) { Loss::default() } else { tracker.end_primary(device) })
                    .unwrap_or_default();
            }
        };
        tracker(|tracker| tracker.release(name)).flatten().unwrap_or_else(|| {
            // It may be from before the hooks, or from a graph.
            if let Name::Pointer(address @ 1..) = name {
                self.announce(abi::GPU_FREE, &bare(address, 0), 0);
            }
            Loss::default()
        })
    }

    /// Takes note of a call that has succeeded, and says whether it has ended what was expected.
    fn confirm(self, end: End) -> bool {
        let first = self.call.arguments[0];
        match end {
            End::Context => _ = tracker(|tracker| tracker.created_contexts.remove(&first)),
            End::ReleasePrimary => {
                tracker(|tracker| {
                    tracker.retained.get_mut(&(first as u32)).map(|count| *count = count.saturating_sub(1))
                });
                // Someone may have retained it unseen.
                return driver::is_primary_active(first as u32) != Some(true);
            }
            _ => {}
        }
        true
    }

    unsafe fn end(self, end: End) -> usize {
        // SAFETY: the program made this call, and it is made once.
        let forward = || unsafe { self.forward() };
        let stream = match (end == End::Ordered).then(|| self.live_stream(1)) {
            Some(None) => return forward(),
            stream => stream.flatten().map(|stream| stream as u64),
        };
        let loss = self.expect_loss(end);
        let freed = || loss.freed.iter().map(|&memory| Memory { stream, ..memory });
        freed().for_each(|memory| self.announce(abi::GPU_FREE, &memory, 0));
        let make = || {
            let result = forward();
            (result, result as i32 == 0 && self.confirm(end))
        };
        let record = |lane: &mut Lane, before: u64| {
            let (result, is_gone) = make();
            freed().filter(|_| is_gone).for_each(|memory| self.record(lane, Kind::GpuFree, Some(before), &memory, 0));
            (result, is_gone)
        };
        let (result, is_gone) =
            (!loss.freed.is_empty()).then(|| recording(|lane| lane.around(record))).flatten().unwrap_or_else(make);
        if !is_gone {
            tracker(|tracker| tracker.put_back(&loss));
            loss.freed.iter().for_each(|memory| self.announce(abi::GPU_ALLOC, memory, 0));
        }
        state::exclusive(|| drop(loss));
        result
    }

    /// Takes note of a call that has succeeded, and that neither makes nor ends a block.
    fn note(self) {
        let [first, second, _, handle, ..] = self.call.arguments;
        let mapped = tracker(|tracker| {
            match self.row.action {
                Action::Map => return Some(tracker.map(first, second, handle).unwrap_or(bare(0, 0))),
                Action::RetainHandle => _ = tracker.share(Name::Handle(read(first, 8))),
                Action::CreateContext => _ = tracker.created_contexts.insert(read(first, 8)),
                Action::RetainPrimary => *tracker.retained.entry(second as u32).or_default() += 1,
                Action::Make(_) | Action::End(_) => {}
            }
            None
        });
        if let Some(Memory { space, device, .. }) = mapped.flatten() {
            self.announce(abi::GPU_MAP, &Memory { space, device, ..bare(first, second) }, 0);
        }
    }
}

/// Whether a call only serves one that is under way. The runtime's own use of contexts must still be followed.
fn serves(row: &Row, (outer, outer_stack_pointer): Scope, stack_pointer: usize) -> bool {
    let is_about_contexts = matches!(
        row.action,
        Action::CreateContext
            | Action::RetainPrimary
            | Action::End(End::Context | End::ReleasePrimary | End::ResetPrimary)
    );
    stack_pointer < outer_stack_pointer && outer.is_some_and(|outer| !(outer.is_runtime() && is_about_contexts))
}

/// The context is the place of the function's row.
pub unsafe extern "C-unwind" fn handle(call: &Call) -> usize {
    let (scope, request) = (&Thread::current().gpu_scope, Request { call, row: &ROWS[call.context()] });
    let (outer, stack_pointer) = (scope.get(), call.caller().stack_pointer);
    // SAFETY: the program made this call.
    unsafe {
        if serves(request.row, outer, stack_pointer) {
            return request.forward();
        }
        scope.set((Some(request.row), stack_pointer));
        let result = match request.row.action {
            Action::Make(make) => request.make(make),
            Action::End(end) => request.end(end),
            _ => {
                let result = request.forward();
                if result as i32 == 0 {
                    request.note();
                }
                result
            }
        };
        scope.set(outer);
        result
    }
}
