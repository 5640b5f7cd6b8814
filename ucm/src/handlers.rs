//! Sets and unsets handlers, each as one subscription for its ranges, one for its calls and one for GPUs.

use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};

use agent::{Call, Error, Event, Events, Space, Subscriber, Subscription, Vendor};

use crate::abi::{self, Callback, NATIVES, Native, Status};
use crate::{calls, options, regions};

struct Handler {
    callback: Callback,
    argument: usize,
    events: AtomicI32,
}

static HANDLERS: Mutex<Vec<(Arc<Handler>, Vec<Subscription>)>> = Mutex::new(Vec::new());
static EXTERNAL: AtomicI32 = AtomicI32::new(0);

fn handlers() -> MutexGuard<'static, Vec<(Arc<Handler>, Vec<Subscription>)>> {
    HANDLERS.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Handler {
    fn call(&self, kind: c_int, event: &mut abi::Event) {
        // SAFETY: the caller of `ucm_set_event_handler` gave this callback for this argument.
        unsafe { (self.callback)(kind, event, self.argument as *mut c_void) };
    }

    fn on_range(&self, event: &Event) {
        let (kind, address, size) = match *event {
            Event::Map { address, size, .. } => (abi::VM_MAPPED, address, size),
            Event::Unmap { address, size, .. } => (abi::VM_UNMAPPED, address, size),
            _ => return,
        };
        if self.events.load(Relaxed) & kind != 0 {
            self.call(kind, &mut abi::Event::range(address, size));
        }
    }

    fn on_gpu(&self, event: &Event) {
        let (kind, memory) = match event {
            Event::GpuAlloc(memory) | Event::GpuMap(memory) => (abi::MEMORY_ALLOC, memory),
            Event::GpuFree(memory) | Event::GpuUnmap(memory) => (abi::MEMORY_FREE, memory),
            _ => return,
        };
        if self.events.load(Relaxed) & kind != 0 && !memory.is_handle && memory.space != Space::Pinned {
            let memory_type = match (memory.vendor, memory.space) {
                (Vendor::Amd, Space::Managed) => abi::ROCM_MANAGED,
                (Vendor::Amd, _) => abi::ROCM,
                (_, Space::Managed) => abi::CUDA_MANAGED,
                _ => abi::CUDA,
            };
            // A cache finds no block in an empty range, so one whose size is not known gets a byte.
            self.call(kind, &mut abi::Event::of_memory_type(memory.address, memory.size.max(1), memory_type));
        }
    }

    fn tell_of_existing_gpu_memory(&self) {
        let unknown = regions::unknown_memory_type();
        for region in regions::of_gpus() {
            self.call(abi::MEMORY_ALLOC, &mut abi::Event::of_memory_type(region.address, region.size, unknown));
        }
    }

    fn on_call(&self, call: &mut Call) {
        let events = self.events.load(Relaxed);
        let is_break = call.name() == "brk";
        // libc asks where the break is by trying to set it to 0.
        let skipped = match is_break {
            true if events & (abi::SBRK | abi::BRK) == 0 || call.arguments()[0] == 0 => return,
            true if calls::is_in_sbrk() => abi::BRK,
            _ => abi::SBRK,
        };
        let wanted = |native: &&Native| native.bit & events & !skipped != 0 && native.system_call == call.name();
        let Some(&Native { bit: kind, result, arguments: fields, .. }) = NATIVES.iter().find(wanted) else { return };
        // `sbrk` counts from the old break, and returns it.
        let base = if kind == abi::SBRK { calls::break_in_libc() } else { 0 };
        let mut event = abi::Event::default();
        let mut arguments = call.arguments();
        let outcome = call.result().and_then(Result::ok);
        event.set(result, outcome.map_or(usize::MAX, |value| if is_break { base } else { value }));
        fields.iter().zip(arguments).for_each(|(&field, value)| event.set(field, value.wrapping_sub(base)));
        if kind == abi::MREMAP {
            event.set(fields[4], abi::new_address(arguments[3], arguments[4]));
        }
        let before: [usize; 6] = std::array::from_fn(|index| fields.get(index).map_or(0, |&field| event.get(field)));
        self.call(kind, &mut event);
        for ((argument, &field), before) in arguments.iter_mut().zip(fields).zip(before) {
            if event.get(field) != before {
                *argument = event.get(field).wrapping_add(base);
            }
        }
        // SAFETY: libucm lets a handler change the arguments and the result, and the handler answers for them.
        unsafe {
            *call.arguments_mut() = arguments;
            if outcome.is_none() && event.get(result) != usize::MAX {
                call.set_result(if is_break { arguments[0] } else { event.get(result) });
            }
        }
    }
}

fn subscribe(handler: &Arc<Handler>, events: c_int, priority: c_int) -> Result<Vec<Subscription>, Error> {
    static CONFIGURED: Once = Once::new();
    CONFIGURED.call_once(options::configure);
    let subscriber = |kinds: Events, bits: c_int| {
        let needs_hooks = events & abi::NO_INSTALL == 0 && events & bits & !EXTERNAL.load(Relaxed) != 0;
        let subscriber = Subscriber::new(kinds).priority(priority);
        (events & bits != 0).then_some(if needs_hooks { subscriber } else { subscriber.external() })
    };
    if events & (abi::SBRK | abi::BRK) != 0 {
        // The first backtrace loads a library, which must not happen in a callback.
        calls::is_in_sbrk();
    }
    let for_ranges = handler.clone();
    let for_calls = handler.clone();
    let for_gpus = handler.clone();
    let gpus = subscriber(Events::GPU, abi::MEMORY_TYPES)
        .map(|subscriber| subscriber.subscribe(move |event| for_gpus.on_gpu(event)));
    let ranges = subscriber(Events::MAP | Events::UNMAP, abi::VM_MAPPED | abi::VM_UNMAPPED);
    let ranges = ranges.map(|subscriber| subscriber.subscribe(move |event| for_ranges.on_range(event)));
    let calls = subscriber(Events::MAPPINGS, abi::NATIVE)
        .map(|subscriber| subscriber.intercept(move |call| for_calls.on_call(call)));
    ranges.into_iter().chain(calls).chain(gpus).collect()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucm_set_event_handler(
    events: c_int,
    priority: c_int,
    callback: Callback,
    argument: usize,
) -> Status {
    if events & !(abi::NATIVE | abi::VM_MAPPED | abi::VM_UNMAPPED | abi::MEMORY_TYPES | abi::NO_INSTALL | abi::EXISTING)
        != 0
    {
        return abi::INVALID_PARAMETER;
    }
    let handler =
        Arc::new(Handler { callback, argument, events: AtomicI32::new(events & !(abi::NO_INSTALL | abi::EXISTING)) });
    match subscribe(&handler, events, priority) {
        Ok(subscriptions) => {
            handlers().push((handler.clone(), subscriptions));
            if events & abi::EXISTING != 0 && events & abi::MEMORY_ALLOC != 0 {
                handler.tell_of_existing_gpu_memory();
            }
            abi::OK
        }
        Err(Error::TooMany) => abi::NO_MEMORY,
        Err(_) => abi::UNSUPPORTED,
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn ucm_unset_event_handler(events: c_int, callback: Callback, argument: usize) {
    let is_left_with_none = |(handler, _): &mut (Arc<Handler>, _)| {
        (handler.callback as usize, handler.argument) == (callback as usize, argument)
            && handler.events.fetch_and(!events, Relaxed) & !events == 0
    };
    // Dropping a subscription waits for its callbacks, so the list is unlocked first.
    let ended: Vec<_> = handlers().extract_if(.., is_left_with_none).collect();
    drop(ended);
}

#[unsafe(no_mangle)]
pub extern "C" fn ucm_set_external_event(events: c_int) {
    EXTERNAL.fetch_or(events, Relaxed);
}

#[unsafe(no_mangle)]
pub extern "C" fn ucm_unset_external_event(events: c_int) {
    EXTERNAL.fetch_and(!events, Relaxed);
}

/// Makes every call through libc, and checks that these events arrive by whatever way is in place.
fn test(events: c_int) -> Status {
    unsafe extern "C" fn note(kind: c_int, _: *mut abi::Event, seen: *mut c_void) {
        // SAFETY: it is the counter below, which outlives the subscription.
        unsafe { &*seen.cast::<AtomicI32>() }.fetch_or(kind, Relaxed);
    }
    let seen = AtomicI32::new(0);
    let events = events & (abi::NATIVE | abi::VM_MAPPED | abi::VM_UNMAPPED);
    let handler =
        Arc::new(Handler { callback: note, argument: seen.as_ptr() as usize, events: AtomicI32::new(events) });
    let subscriptions = subscribe(&handler, events | abi::NO_INSTALL, -1);
    calls::make_each();
    drop(subscriptions);
    if seen.into_inner() == events { abi::OK } else { abi::UNSUPPORTED }
}

#[unsafe(no_mangle)]
pub extern "C" fn ucm_test_events(events: c_int) -> Status {
    test(events & !EXTERNAL.load(Relaxed))
}

#[unsafe(no_mangle)]
pub extern "C" fn ucm_test_external_events(events: c_int) -> Status {
    test(events & EXTERNAL.load(Relaxed))
}
