//! Starts and stops recording at an attacher's request, on a thread that it has borrowed from the program.
//!
//! Each attachment hooks the process from scratch, with its own settings, and letting go takes the hooks out again. The
//! agent only plans those changes to code. The attacher makes them, with every thread stopped.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};

use hook::{Threads, Undo};
use protocol::attach::descriptors::Receiver;
use protocol::attach::{Exchange, Lease, Message as _, Reply, Request};
use protocol::handoff::{self, Sender};
use protocol::settings::Settings;
use protocol::spares::Client;
use rustix::io;
use trace::folder::{Folder, Place};
use trace::message::Info;
use trace::record::Events;

use super::conversation::Conversation;
use super::plugins::{self, SUBSCRIPTIONS};
use super::{blocked_call, loader_lock, on_demand, preloaded, sources};
use crate::loader::{self, DynamicLoader, patcher};
use crate::record::ProcessRecorder;
use crate::sources::process;
use crate::subscribe::abi::{self, Table};
use crate::subscribe::slots;
use crate::sys::lock::{self, Held};
use crate::sys::side_stack::SideStack;
use crate::sys::{fast_path, fork, settings, thread};

/// The ID of the process that is serving a request, or 0. A forked child is free to serve its own.
static SERVER: AtomicU32 = AtomicU32::new(0);
/// Subscribers' constructors run on this too.
static STACK: SideStack<{ 1 << 20 }> = SideStack::new();
/// Whether the agent was started for an attacher. Otherwise it may have changed the program in ways that cannot be undone.
static IS_ATTACHERS: AtomicBool = AtomicBool::new(false);

const NO_STATE: &str =
    "the agent in it is busy or has failed, as it does in a child that was forked during an attachment";

type Outcome<T = ()> = Result<T, String>;

/// Notes that the agent is being started for an attacher.
pub fn take_over() {
    IS_ATTACHERS.store(true, Relaxed);
}

/// Does what an encoded [`Request`] says, and leaves the outcome in `exchange`.
///
/// # Safety
///
/// `frame` must be the signal frame that the request describes.
pub unsafe fn serve(exchange: &'static Exchange, request: &[u8], frame: *mut u8) {
    let work = || {
        let request = Request::decode(request).ok()?;
        let (_, settings) = handoff::parse_settings(&request.handoff)?;
        let folder = Folder::new(settings.output.as_ref()?).ok()?;
        let mut conversation = Conversation::new(exchange, request.id);
        // SAFETY: it returns the address of this thread's `errno`, which the program may be about to read.
        let (errno, saved_errno) = unsafe { (libc::__errno_location(), *libc::__errno_location()) };
        let outcome = match request.lets_go {
            true => let_go(&folder, &mut conversation),
            false => attach(&request, settings, &folder, &mut conversation).map(|()| false),
        };
        conversation.say(outcome.map_or_else(Reply::Failed, Reply::Done));
        // SAFETY: `errno` is still this thread's, and the caller answers for the frame.
        unsafe {
            *errno = saved_errno;
            blocked_call::fail_if_interrupted(request.blocked_call.as_ref()?, frame);
        }
        Some(())
    };
    if SERVER.swap(thread::pid(), Acquire) != thread::pid() {
        // SAFETY: only the one thread that serves uses the stack, and signals are blocked.
        thread::without_signals(|| unsafe { STACK.run(work) });
        SERVER.store(0, Release);
    }
}

fn is_another_copy_running() -> bool {
    let mut found = false;
    hook::with_modules(|modules| {
        let notes = modules.filter(|module| !loader::holds_agent(module)).filter_map(|module| {
            // SAFETY: the note is an agent's, and its module stays loaded while the list stands still.
            Some(unsafe { Table::from_note(module.note(abi::NOTE)?.as_ptr().cast()) })
        });
        found = notes.into_iter().any(|table| table.running.load(Acquire) != 0);
    });
    found
}

/// Whether the program itself has subscribed, and so needs the hooks.
fn has_own_subscriptions(held: Held<'_>) -> bool {
    slots::live_handles().iter().any(|handle| !SUBSCRIPTIONS.borrow(held).contains(handle))
}

fn attach(request: &Request, settings: Settings, folder: &Folder, conversation: &mut Conversation) -> Outcome {
    if is_another_copy_running() {
        return Err("another copy of inject's agent is running in it".into());
    }
    let start_idle = |_: Held<'_>| {
        take_over();
        true
    };
    sources::start(start_idle, |_| ());
    let ended = lock::with(|held| check_is_free(held).map(|()| SUBSCRIPTIONS.borrow_mut(held).split_off(0)));
    ended.ok_or(NO_STATE)??.into_iter().for_each(|handle| slots::remove(handle));
    check_settings(&settings)?;
    let subscribers = settings.subscribers.clone();
    let (lease, spares) = open_files(request, folder, conversation).map_err(cannot_record)?;
    // An attacher that was killed has left its hooks in.
    let begun = unhook(conversation, Some(lease)).and_then(|()| {
        let begin = |held: Held<'_>| begin(held, request, settings, folder, (lease, spares), conversation);
        loader_lock::with(|| lock::with(begin)).ok_or("the loader's lock could not be taken")?.ok_or(NO_STATE)?
    });
    begun.inspect_err(|_| lease.close())?;
    subscribers.iter().try_for_each(|path| plugins::start(path))
}

fn cannot_record(cause: io::Errno) -> String {
    format!("it cannot use the trace's files: {cause}")
}

fn check_is_free(held: Held<'_>) -> Outcome {
    if let Some(recorder) = ProcessRecorder::get(held) {
        return Err(format!("it is being recorded already, into {:?}", recorder.folder.path()));
    }
    if has_own_subscriptions(held) {
        return Err("it has subscribed to inject's events itself, and the hooks for that cannot be replaced".into());
    }
    let is_attachers = IS_ATTACHERS.load(Relaxed);
    is_attachers.then_some(()).ok_or_else(|| "it was started with inject's agent, whose settings cannot change".into())
}

/// Refuses the settings that differ from those of an earlier attachment, where the hooks of that one go on serving.
fn check_settings(new: &Settings) -> Outcome {
    let Some(old) = settings::settings() else { return Ok(()) };
    if old.mmap_hook_mode != new.mmap_hook_mode {
        return Err("MMAP_HOOK_MODE must be as it was the first time that this process was recorded".into());
    }
    let of_heap = |settings: &Settings| {
        let records = settings.events.contains(Events::HEAP);
        (records, settings.stack_depth, settings.sample_bytes != 0, settings.malloc_hooks, settings.malloc_reloc)
    };
    if on_demand::has_callback_heap() && of_heap(old) != of_heap(new) {
        return Err("a subscriber has run in it, so its allocator stays hooked as it was then: \
                    --events, --stack-depth and whether to --sample must be the same"
            .into());
    }
    Ok(())
}

/// Maps the lease, and the spares too if the process cannot open the trace's files.
fn open_files(
    request: &Request,
    folder: &Folder,
    conversation: &mut Conversation,
) -> io::Result<(Lease, Option<Client>)> {
    if !request.agent_path.is_empty() {
        return Ok((Lease::open(folder)?, None));
    }
    let receiver = Receiver::new()?;
    conversation.say(Reply::WantsFiles(receiver.senders_end()));
    let lease = Lease::map(receiver.receive()?)?;
    Ok((lease, Some(Client::receive(|| receiver.receive()).inspect_err(|_| lease.close())?)))
}

/// Hooks the process, and begins its trace. The caller must hold the loader's lock.
///
/// A thread that comes to a hook meanwhile waits for the agent's lock, so no event is recorded before all hooks are in.
fn begin(
    held: Held<'_>,
    request: &Request,
    settings: Settings,
    folder: &Folder,
    (lease, spares): (Lease, Option<Client>),
    conversation: &mut Conversation,
) -> Outcome {
    Table::own().running.store(1, Release);
    let place = Place::here();
    let command = request.command.iter().map(Vec::as_slice);
    let info = Info { attached: true, ..preloaded::describe(command, &settings, place) };
    let needs_callback_heap = !settings.subscribers.is_empty();
    process::set_handoff(Sender::Attacher, &settings, folder, Some(request.agent_path.clone()));
    settings::replace(settings);
    fork::begin_image();
    fast_path::invalidate();
    loader::before_new_image(held);
    ProcessRecorder::begin(held, folder.clone(), place, info, Some(lease), spares).map_err(cannot_record)?;
    crate::record::stack::forget_all_code(held);

    let plan = || {
        // SAFETY: with the loader's lock held, no module is being loaded or unloaded.
        unsafe { loader::discover_modules(held, Threads::Stopped, |_| true) };
        DynamicLoader::follow(held, Threads::Stopped);
        loader::enable(held, Threads::Stopped, |source| source.is_wanted());
    };
    let planned = if needs_callback_heap {
        on_demand::enable_callback_heap(held, plan)
    } else {
        plan();
        Ok(())
    };
    let batch = patcher(held).take_batch();
    planned.and_then(|()| conversation.patch(batch, Some(lease))).inspect_err(|_| {
        ProcessRecorder::stop(held);
        forget_hooks(held);
    })
}

fn undo() -> Undo {
    if on_demand::has_callback_heap() { Undo::SpareWrappers } else { Undo::All }
}

fn forget_hooks(held: Held<'_>) {
    loader::forget_hooks(held, undo());
    on_demand::forget_hooks();
    // This lets another release of the agent attach.
    Table::own().running.store(on_demand::has_callback_heap().into(), Release);
}

/// Forgets the hooks, and has the attacher restore the code.
///
/// The imports are restored first, while an unloading module is still noticed. The lock is free while the attacher stops
/// the threads: one that is in `vfork` cannot stop until its child has had the lock.
fn unhook(conversation: &mut Conversation, lease: Option<Lease>) -> Outcome {
    let plan = |held: Held<'_>| {
        let batch = patcher(held).plan_undo(undo());
        forget_hooks(held);
        batch
    };
    let restored = conversation.patch(lock::with(plan).ok_or(NO_STATE)?, lease);
    // This forgets the patches that have gone, and the modules that were loaded meanwhile.
    lock::with(forget_hooks);
    restored
}

/// Stops recording into `folder`, and takes the hooks out. Returns whether some have had to stay.
fn let_go(folder: &Folder, conversation: &mut Conversation) -> Outcome<bool> {
    let stop = |held: Held<'_>| {
        let is_anothers = ProcessRecorder::get(held).is_some_and(|recorder| recorder.folder.path() != folder.path());
        (!is_anothers).then(|| {
            SUBSCRIPTIONS.borrow(held).iter().for_each(|&handle| slots::silence(handle));
            (ProcessRecorder::stop(held), has_own_subscriptions(held))
        })
    };
    if !IS_ATTACHERS.load(Relaxed) {
        return Ok(false);
    }
    let Some((lease, is_needed)) = lock::with(stop).ok_or(NO_STATE)? else { return Ok(false) };
    let restored = if is_needed { Ok(()) } else { unhook(conversation, lease) };
    if let Some(lease) = lease {
        lease.close();
    }
    restored.map(|()| is_needed || on_demand::has_callback_heap())
}
