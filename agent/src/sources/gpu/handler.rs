//! What runs in place of each function of CUDA and HIP. A free is stamped before its call and an allocation after it, as on the heap.

use std::cell::Cell;

use hook::Call;
use trace::gpu::{Memory, Space, Vendor};
use trace::record::Events;
use trace::record::{Head, Kind};

use super::place::Place;
use super::request::{Known, Request, read};
use super::table::{Action, Allocation, CALL_NAMES, Pool, ROWS, Release, Row};
use super::tracker::{Name, PendingRelease, TRACKERS, Tracker};
use super::{driver, exit};
use crate::record::{self, ThreadRecorder, with_recorder};
use crate::subscribe::abi::{self, Event};
use crate::subscribe::{self, Phase};
use crate::sys::settings::settings;
use crate::sys::thread::static_thread_local;
use crate::sys::{foreign, lock};

/// The errors with which a driver turns down a library's probe for a feature, such as NCCL's for fabric handles: an invalid
/// value or device, memory that is registered already, and what is not permitted or not supported.
const PROBE_ERRORS: [i32; 5] = [1, 101, 712, 800, 801];

/// The GPU call that a thread is in. All zeros is none.
#[derive(Clone, Copy)]
struct Scope {
    row: Option<&'static Row>,
    stack_pointer: usize,
}

struct Local {
    scope: Cell<Scope>,
}

static_thread_local!(Local, "inject_gpu_local");

fn is_recorded() -> bool {
    settings().is_some_and(|settings| settings.events.contains(Events::GPU))
}

fn recording<T>(work: impl FnOnce(&mut ThreadRecorder) -> T) -> Option<T> {
    is_recorded().then(|| with_recorder(record::Local::current(), work))?
}

impl Request<'_> {
    fn tracker<T>(self, work: impl FnOnce(&mut Tracker) -> T) -> Option<T> {
        lock::with(|held| work(&mut TRACKERS.borrow_mut(held)[self.row.vendor() as usize]))
    }

    /// A range that is no block of its own, or that nothing is known of.
    fn bare(self, address: usize, size: usize) -> Memory {
        Memory {
            address: address as u64,
            size: size as u64,
            space: Space::Device,
            device: None,
            stream: None,
            is_handle: false,
            is_imported: false,
            vendor: self.row.vendor(),
            serial: 0,
        }
    }

    fn publish(self, kind: u32, memory: &Memory, error: i32) {
        if subscribe::wants(kind) {
            subscribe::publish(
                &mut Event { error, ..Event::of_gpu(kind, self.row.name.to_bytes(), memory) }
                    .called_from(self.call.caller()),
                Phase::Any,
            );
        }
    }

    fn record(self, recorder: &mut ThreadRecorder, kind: Kind, stamp: Option<u64>, memory: &Memory, error: i32) {
        let depth = settings().filter(|_| kind != Kind::GpuFree).map_or(0, |settings| settings.stack_depth);
        let (stack, now) = recorder.capture_now(self.call.caller(), depth);
        let [a, b, c, d, e] = memory.to_words(error);
        let head = Head::new(kind, CALL_NAMES.id(self.call.context()), 5, stack.0);
        recorder.push([head.0, stamp.unwrap_or(now), a, b, c, d, e]);
    }

    unsafe fn allocate(self, allocation: Allocation) -> usize {
        // SAFETY: the program made this call, and it is made once.
        let forward = || unsafe { self.forward() };
        let stream = match allocation {
            Allocation::Ordered { has_pool } => match self.stream_unless_capturing(2 + usize::from(has_pool)) {
                None => return forward(),
                stream => stream,
            },
            _ => None,
        };
        let pool = self.pool(allocation).and_then(|pool| self.tracker(|tracker| tracker.pools.get(&pool).copied())?);
        let known = Known { stream, pool, hip_device: self.hip_device(stream) };
        let result = forward();
        let error = result as i32;
        let block = self.block(allocation, known, error == 0);
        if error != 0 {
            if !PROBE_ERRORS.contains(&error) {
                recording(|recorder| self.record(recorder, Kind::GpuFailed, None, &block.memory, error));
            }
            self.publish(abi::GPU_ALLOC_FAILED, &block.memory, error);
            return result;
        }
        // For a size of 0 the runtime returns a null pointer, which is no block. Opening the same memory twice returns the
        // same pointer, which adds a reference and no block.
        let add = |tracker: &mut Tracker| {
            let is_reopened = matches!(allocation, Allocation::Import { .. }) && tracker.share(block.name).is_some();
            (block.name != Name::Pointer(0) && !is_reopened).then(|| tracker.add(block))
        };
        if let Some((memory, stale)) = self.tracker(add).flatten() {
            recording(|recorder| {
                if let Some(stale) = stale {
                    self.record(recorder, Kind::GpuFree, None, &stale, 0);
                }
                self.record(recorder, Kind::GpuAlloc, None, &memory, 0);
            });
            if let Some(stale) = stale {
                self.publish(abi::GPU_FREE, &stale, 0);
            }
            self.publish(abi::GPU_ALLOC, &memory, 0);
        }
        result
    }

    /// Takes what the call is expected to end out of the tracker, before another thread can be given it.
    fn begin_release(self, what: Release) -> PendingRelease {
        let [first, size, ..] = self.call.arguments;
        let name = match what {
            Release::Pointer | Release::Ordered => Name::Pointer(self.argument(0)),
            Release::Registration => Name::Registration(first),
            Release::Array => Name::Array(first),
            Release::Handle => Name::Handle(first),
            Release::Mapping => {
                self.publish(abi::GPU_UNMAP, &self.bare(first, size), 0);
                return self.tracker(|tracker| tracker.unmap(first, size)).unwrap_or_default();
            }
            Release::Context => return self.tracker(|tracker| tracker.end_context(first)).unwrap_or_default(),
            Release::ResetPrimary | Release::PrimaryReference => {
                let vendor = self.row.vendor();
                let is_named = vendor == Vendor::Nvidia && !self.row.is_runtime();
                let device = if is_named { Some(first as u32) } else { driver::current_device(vendor) };
                let stays = |tracker: &Tracker| {
                    what == Release::PrimaryReference && tracker.retained.get(&(first as u32)) > Some(&1)
                };
                return self
                    .tracker(
                        |tracker| if stays(tracker) { PendingRelease::default() } else { tracker.end_primary(device) },
                    )
                    .unwrap_or_default();
            }
        };
        self.tracker(|tracker| tracker.release(name)).flatten().unwrap_or_else(|| {
            // It may be from before the hooks, or from a graph.
            if let Name::Pointer(address @ 1..) = name {
                self.publish(abi::GPU_FREE, &self.bare(address, 0), 0);
            }
            PendingRelease::default()
        })
    }

    /// Takes note of a call that has succeeded, and says whether it has freed what was expected.
    fn confirm(self, what: Release) -> bool {
        let first = self.call.arguments[0];
        match what {
            Release::Context => _ = self.tracker(|tracker| tracker.created_contexts.remove(&first)),
            Release::PrimaryReference => {
                self.tracker(|tracker| {
                    tracker.retained.get_mut(&(first as u32)).map(|count| *count = count.saturating_sub(1))
                });
                // Someone may have retained it unseen.
                return driver::is_primary_active(first as u32) != Some(true);
            }
            _ => {}
        }
        true
    }

    unsafe fn release(self, what: Release) -> usize {
        // SAFETY: the program made this call, and it is made once.
        let forward = || unsafe { self.forward() };
        let stream = match (what == Release::Ordered).then(|| self.stream_unless_capturing(1)) {
            Some(None) => return forward(),
            stream => stream.flatten().map(|stream| stream as u64),
        };
        let pending = self.begin_release(what);
        let freed = || pending.freed.iter().map(|&memory| Memory { stream, ..memory });
        freed().for_each(|memory| self.publish(abi::GPU_FREE, &memory, 0));
        let make = || {
            let result = forward();
            (result, result as i32 == 0 && self.confirm(what))
        };
        let record = |recorder: &mut ThreadRecorder, before: u64| {
            let (result, is_gone) = make();
            freed()
                .filter(|_| is_gone)
                .for_each(|memory| self.record(recorder, Kind::GpuFree, Some(before), &memory, 0));
            (result, is_gone)
        };
        // What goes with its context while the process exits is a leak of the program's, so the trace keeps it.
        let is_leak = what.ends_context() && exit::has_begun();
        let (result, is_gone) = (!pending.freed.is_empty() && !is_leak && is_recorded())
            .then(|| record::with_recorder_for_release(record::Local::current(), record))
            .flatten()
            .unwrap_or_else(make);
        if !is_gone {
            self.tracker(|tracker| tracker.put_back(&pending));
            pending.freed.iter().for_each(|memory| self.publish(abi::GPU_ALLOC, memory, 0));
        }
        lock::hold(|| drop(pending));
        result
    }

    /// Takes note of a call that has succeeded, and that neither allocates nor frees a block.
    fn note(self) {
        let [first, second, third, handle, ..] = self.call.arguments;
        let mapped = self.tracker(|tracker| {
            match self.row.action {
                Action::Map => return Some(tracker.map(first, handle).unwrap_or(self.bare(0, 0))),
                Action::RetainHandle => _ = tracker.share(Name::Handle(read(first, 8))),
                Action::CreateContext => _ = tracker.created_contexts.insert(read(first, 8)),
                Action::RetainPrimary => *tracker.retained.entry(second as u32).or_default() += 1,
                Action::GetPool(pool) => {
                    let place = match pool {
                        Pool::Created => Place::of_pool(second),
                        Pool::OfLocation => Place::of_location(second, third as u32 as usize),
                        Pool::OfDevice => Place::on_device(Some(second as u32)),
                    };
                    tracker.pools.insert(read(first, 8), place);
                }
                Action::Allocate(_) | Action::Release(_) => {}
            }
            None
        });
        if let Some(Memory { space, device, .. }) = mapped.flatten() {
            self.publish(abi::GPU_MAP, &Memory { space, device, ..self.bare(first, second) }, 0);
        }
    }
}

/// Whether a call only serves one that is under way. The runtime's own use of contexts must still be followed.
fn is_nested_call(row: &Row, outer: Scope, stack_pointer: usize) -> bool {
    let is_about_contexts = match row.action {
        Action::CreateContext | Action::RetainPrimary => true,
        Action::Release(what) => what.ends_context(),
        _ => false,
    };
    stack_pointer < outer.stack_pointer && outer.row.is_some_and(|outer| !(outer.is_runtime() && is_about_contexts))
}

/// The handler of every function. The context is the index of the function's row.
pub unsafe extern "C-unwind" fn handle(call: &Call) -> usize {
    let request = Request { call, row: &ROWS[call.context()] };
    if !foreign::is_native() {
        record::count_foreign();
        // SAFETY: the program made this call.
        return unsafe { request.forward() };
    }
    let scope = &Local::current().scope;
    let outer = scope.get();
    let stack_pointer = call.caller().stack_pointer;
    // SAFETY: the program made this call.
    unsafe {
        if is_nested_call(request.row, outer, stack_pointer) {
            return request.forward();
        }
        scope.set(Scope { row: Some(request.row), stack_pointer });
        let result = match request.row.action {
            Action::Allocate(allocation) => request.allocate(allocation),
            Action::Release(what) => request.release(what),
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
