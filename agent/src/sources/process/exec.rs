//! Takes the agent along into the next program, whatever environment that is given.
//!
//! This often runs in a `vfork` child, whose memory is its parent's, and which may be killed at any moment. There it looks
//! for the program on a thread recorder's stack and in that one's arena, and takes the lock only to record what it has found.

use std::ffi::{CStr, CString, c_char};
use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

use hook::{SystemCall, system_call};
use protocol::handoff::{self, Sender};
use protocol::program;
use protocol::settings::Settings;
use rustix::fd::BorrowedFd;
use rustix::fs::{self, Access};
use rustix::io::Errno;
use trace::folder::Folder;
use trace::message::{Ending, Exec, Message};

use crate::record::modules::modules;
use crate::record::{self, ProcessRecorder, ThreadRecorder, with_recorder_for_call};
use crate::sys::lock::{self, Held};
use crate::sys::program_memory::{StringPointer, read_string, read_strings};
use crate::sys::{fork, sandbox, thread};

/// The kernel refuses a longer string in an environment, even with the largest pages.
const MAX_STRING_BYTES: usize = 32 << 16;

/// Null, or a leaked box for the latest trace.
static HANDOFF: AtomicPtr<Handoff> = AtomicPtr::new(ptr::null_mut());

/// What the next program needs to go on with the trace.
struct Handoff {
    /// Whether a launcher began the run.
    is_launched: bool,
    /// The environment entry with the settings.
    settings: CString,
    /// The path of `libagent.so`, once its module has been registered.
    agent: OnceLock<Vec<u8>>,
}

/// Has each program that this process runs recorded with these settings, into this folder. It preloads the
/// library at `agent`, or else this one by the path that it was loaded from.
pub fn set_handoff(sender: Sender, settings: &Settings, folder: &Folder, agent: Option<Vec<u8>>) {
    let handoff = Handoff {
        is_launched: sender != Sender::Agent,
        settings: handoff::settings_entry(sender, settings, folder),
        agent: agent.map_or_else(OnceLock::new, OnceLock::from),
    };
    HANDOFF.store(Box::leak(Box::new(handoff)), Release);
}

fn latest_handoff() -> Option<&'static Handoff> {
    // SAFETY: the pointer is null or from a leaked box.
    unsafe { HANDOFF.load(Acquire).as_ref() }
}

/// Learns the path that the next program is to preload.
pub(super) fn find_agent(held: Held<'_>) {
    if let Some((handoff, agent)) = latest_handoff().zip(modules(held).iter().find(|loaded| loaded.is_agent)) {
        handoff.agent.get_or_init(|| agent.description.path.clone());
    }
}

/// Whether a launcher began the run.
pub fn is_launched() -> bool {
    latest_handoff().is_some_and(|handoff| handoff.is_launched)
}

/// An exec whose arguments can all be read.
struct Request<'a> {
    folder: BorrowedFd<'a>,
    path: &'a CStr,
    variables: &'a [StringPointer],
}

/// An environment with the handoff added.
struct Environment {
    array: Vec<*const c_char>,
    /// The array points to it.
    _preload: CString,
}

/// What is known of an exec before it is made.
struct Plan {
    /// `None` if the program must run without the agent.
    environment: Option<Environment>,
}

impl<'a> Request<'a> {
    /// `None` if the kernel will refuse the call for its arguments. `first` is the index of the path among them.
    fn read(arguments: &[usize; 6], first: usize) -> Option<Self> {
        let folder = if first == 0 { libc::AT_FDCWD } else { arguments[0] as i32 };
        // SAFETY: the program has passed these to an exec, so it leaves them alone until that has returned. A descriptor
        // that is not open only makes calls fail.
        unsafe {
            Some(Self {
                // An absolute path needs no folder, and any other fails with a bad one.
                folder: BorrowedFd::borrow_raw(if folder == -1 { i32::MAX } else { folder }),
                path: read_string(arguments[first], libc::PATH_MAX as usize)?,
                variables: match arguments[first + 2] {
                    0 => &[],
                    array => read_strings(array, MAX_STRING_BYTES)?,
                },
            })
        }
    }

    fn entries(&self) -> impl DoubleEndedIterator<Item = &'a [u8]> {
        // SAFETY: `read` has found each to be a string.
        self.variables.iter().map(|entry| unsafe { CStr::from_ptr(entry.get()) }.to_bytes())
    }

    /// The program's own `LD_PRELOAD`, as the loader would find it.
    fn preloaded(&self) -> Option<&'a [u8]> {
        self.entries().rev().find_map(|entry| entry.strip_prefix(handoff::PRELOAD))
    }

    /// More than all the memory that [`Request::plan`] allocates.
    fn bytes_needed(&self) -> usize {
        (256 << 10) + size_of_val(self.variables) + 4 * self.preloaded().unwrap_or_default().len()
    }

    /// The program's environment with the handoff added, or why the agent cannot come along.
    fn environment(&self, handoff: &Handoff) -> Result<Environment, &'static str> {
        let agent = handoff.agent.get().map_or(&[][..], Vec::as_slice);
        if self.entries().any(|entry| entry.starts_with(handoff::SETTINGS)) {
            return Err("another inject-run has recorded it, into a trace of its own");
        }
        if !handoff::can_preload(agent) || fs::access(agent, Access::READ_OK).is_err() {
            return Err("the agent's file was out of its reach");
        }
        if self.entries().any(|entry| entry.starts_with(b"LD_TRACE_LOADED_OBJECTS=")) {
            return Err("the loader only listed its libraries, as for ldd");
        }
        let preload = handoff::preload_entry(agent, self.preloaded());
        let mut array = Vec::new();
        array.try_reserve_exact(self.variables.len() + 3).map_err(|_| "the agent was out of memory")?;
        array.extend(self.variables.iter().map(|entry| entry.get()).chain([
            preload.as_ptr(),
            handoff.settings.as_ptr(),
            ptr::null(),
        ]));
        Ok(Environment { array, _preload: preload })
    }

    /// Decides how to make the call, and returns that with the message for the trace. `None` if there is no such program.
    fn plan(&self) -> Option<(Plan, Message)> {
        let handoff = latest_handoff()?;
        let look = || {
            Ok(match program::obstacle(self.folder, self.path) {
                Ok(Some(obstacle)) => Some(Err(obstacle.to_string())),
                Ok(None) => Some(self.environment(handoff).map_err(String::from)),
                // The exec will fail in the same way.
                Err(Errno::NOENT | Errno::NOTDIR | Errno::ACCESS | Errno::LOOP | Errno::NAMETOOLONG | Errno::BADF) => {
                    None
                }
                Err(cause) => Some(Err(format!("its file could not be looked at: {cause}"))),
            })
        };
        let environment = sandbox::unless_confined(look)
            .unwrap_or_else(|_| Some(Err("its seccomp filter forbids system calls that the agent needs".into())))?;
        let obstacle = environment.as_ref().err().cloned();
        let message = Message::Exec(Exec { pid: thread::pid(), path: self.path.to_bytes().to_vec(), obstacle });
        Some((Plan { environment: environment.ok() }, message))
    }
}

impl Plan {
    /// Makes the call, and returns its error. `index` is that of the environment among the arguments.
    ///
    /// # Safety
    ///
    /// The program must be about to make the call.
    unsafe fn exec(&self, call: &SystemCall, index: usize) -> isize {
        let exec = |environment: usize| {
            let mut arguments = call.arguments;
            arguments[index] = environment;
            // SAFETY: the program was about to make this call, and the environment is its own or a valid array.
            unsafe { system_call(call.number(), arguments) }
        };
        // Two more variables must not be what makes an exec fail.
        let error = self.environment.as_ref().map(|environment| exec(environment.array.as_ptr() as usize));
        error.filter(|&error| error != -(libc::E2BIG as isize)).unwrap_or_else(|| exec(call.arguments[index]))
    }
}

fn announce(held: Held<'_>, message: Message, ending: Ending) {
    record::message(held, message);
    if let Some(recorder) = ProcessRecorder::get(held) {
        recorder.set_ending(ending);
    }
}

/// Plans an exec without the lock or the heap. Neither result may be dropped, since their memory is an arena's.
fn plan_in_arena(request: &Request<'_>) -> Option<ManuallyDrop<(Plan, Message)>> {
    let plan = |recorder: &mut ThreadRecorder| {
        recorder.run_in_arena(request.bytes_needed(), || request.plan().map(ManuallyDrop::new))
    };
    with_recorder_for_call(record::Local::current(), plan)?.inspect_err(|&cause| record::count_lost(cause)).ok()?
}

/// The handler of `execve` and `execveat`.
///
/// # Safety
///
/// The program must be about to make the call.
pub unsafe fn on_exec(call: &SystemCall) -> Option<isize> {
    ProcessRecorder::is_wanted().then_some(())?;
    let first = usize::from(call.number() == libc::SYS_execveat);
    let request = Request::read(&call.arguments, first)?;
    record::publish_staged();
    let is_in_arena = fork::shares_memory() && record::Local::current().has_unshared_recorder();
    let planned =
        if is_in_arena { plan_in_arena(&request)? } else { ManuallyDrop::new(lock::with(|_| request.plan())??) };
    let (plan, message) = &*planned;
    lock::with(|held| announce(held, message.clone(), Ending::Exec));
    // SAFETY: the program is about to make this call.
    let error = unsafe { plan.exec(call, first + 2) };
    lock::with(|held| announce(held, Message::ExecFailed(thread::pid()), Ending::Unknown));
    if !is_in_arena {
        lock::hold(|| drop(ManuallyDrop::into_inner(planned)));
    }
    Some(error)
}
