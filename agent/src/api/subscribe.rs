//! Subscribing, and the step from the dispatcher's callback to a closure.

use std::ffi::{c_int, c_void};
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::{Call, Event, Events, Lock, additions, dispatcher};
use crate::subscribe::abi;
use crate::sys::log;

/// Why a function of this crate has failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The process has as many as it can.
    #[error("the process has 64 subscriptions already")]
    TooMany,
    /// Some of the events would not arrive, or a function that frees memory cannot be patched.
    #[error("the hooks for these events are turned off by a setting, or cannot be installed")]
    Unsupported,
    /// These calls were made, and their events did not arrive.
    #[error("no event arrived for {}", .0.join(", "))]
    Missing(Vec<&'static str>),
    /// No function matches, or one cannot be hooked. The text says which, and why.
    #[error("{0}")]
    Refused(String),
    /// A [`Lock`] is held.
    #[error("the lock is held")]
    Busy,
    /// The process's hooks belong to a copy of the agent that is too old for this feature.
    #[error("{0} needs a newer release of inject than the one that has hooked this process")]
    OldAgent(&'static str),
    /// The system refused.
    #[error(transparent)]
    System(#[from] std::io::Error),
}

/// Ends a subscription when it is dropped.
///
/// When the drop returns, no thread is in the callback. Within a callback or under a [`Lock`] it does not
/// wait, and the callback is dropped by the last thread to leave it.
#[derive(Debug)]
#[must_use = "dropping it ends the subscription"]
pub struct Subscription {
    handle: i64,
    /// The thread of its own, if it has one, and the process that has that.
    pub(super) thread: Option<(u32, std::thread::JoinHandle<()>)>,
}

impl Subscription {
    /// Takes a handle or a negated error, as the dispatcher returns them.
    pub(super) fn from_handle(handle: i64) -> Result<Self, Error> {
        match -handle.min(0) as i32 {
            0 => Ok(Self { handle, thread: None }),
            libc::EUSERS => Err(Error::TooMany),
            libc::ENOTSUP => Err(Error::Unsupported),
            other => Err(std::io::Error::from_raw_os_error(other).into()),
        }
    }

    /// Keeps it for the life of the process.
    pub fn detach(self) {
        std::mem::forget(self);
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        (dispatcher().unsubscribe)(self.handle);
        super::stream::finish(self.thread.take());
    }
}

/// Calls `callback` for each of `events`, in the thread that causes it. [`Subscriber`] has the options.
///
/// ```
/// use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
/// use inject_agent::{Event, Events};
///
/// static GIVEN_BACK: AtomicUsize = AtomicUsize::new(0);
///
/// let _subscription = inject_agent::subscribe(Events::UNMAP, |event| {
///     if let Event::Unmap { size, .. } = event {
///         GIVEN_BACK.fetch_add(*size, Relaxed);
///     }
/// })?;
/// drop(std::hint::black_box(vec![0u8; 64 << 20]));
/// assert!(GIVEN_BACK.load(Relaxed) >= 64 << 20);
/// # Ok::<(), inject_agent::Error>(())
/// ```
pub fn subscribe(events: Events, callback: impl Fn(&Event) + Send + Sync + 'static) -> Result<Subscription, Error> {
    Subscriber::new(events).subscribe(callback)
}

/// Describes a subscription, and starts it.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Subscriber {
    events: Events,
    priority: i32,
    flags: u32,
    pub(super) stack_depth: usize,
}

impl Subscriber {
    /// A subscriber to these events, of priority 0.
    pub fn new(events: Events) -> Self {
        Self { events, priority: 0, flags: 0, stack_depth: 0 }
    }

    /// Lower priorities run first, and equal ones in the order of subscription.
    pub fn priority(self, priority: i32) -> Self {
        Self { priority, ..self }
    }

    /// Starts with an [`Event::Map`] for each range that is mapped already. The callback then always runs under
    /// the [`Lock`]. A call that is under way in another thread at that moment may leave a range told of twice, or
    /// told of though it is going.
    pub fn replay(self) -> Self {
        Self { flags: self.flags | abi::REPLAY, ..self }
    }

    /// Has [`Subscriber::spawn`] and [`Subscriber::channel`] put up to `depth` frames in each [`Record::stack`]. For
    /// [`Subscriber::subscribe_with`], it makes [`call_stack`] work for queued events too.
    ///
    /// [`Record::stack`]: crate::Record::stack
    /// [`call_stack`]: crate::call_stack
    pub fn stacks(self, depth: usize) -> Self {
        Self { stack_depth: depth, ..self }
    }

    /// Installs no hook: the host calls [`report_map`] and [`report_unmap`] itself. Without hooks, what the
    /// callback allocates comes from the program's allocator.
    ///
    /// [`report_map`]: crate::report_map
    /// [`report_unmap`]: crate::report_unmap
    pub fn external(self) -> Self {
        Self { flags: self.flags | abi::EXTERNAL, ..self }
    }

    /// Calls `callback` for each event, in the thread that causes it.
    pub fn subscribe(self, callback: impl Fn(&Event) + Send + Sync + 'static) -> Result<Subscription, Error> {
        self.start(self.events.0, move |raw| {
            // SAFETY: the event is from the dispatcher.
            unsafe { Event::from_raw(raw) }.inspect(&callback);
        })
    }

    /// Calls `callback` for each event, in the thread that causes it, with the value of a [`Lock`]: an `Arc` of one, or a static.
    ///
    /// ```
    /// use std::collections::BTreeMap;
    /// use inject_agent::{Event, Events, Lock, Subscriber};
    ///
    /// static BLOCKS: Lock<BTreeMap<usize, usize>> = Lock::new(BTreeMap::new());
    ///
    /// let _subscription = Subscriber::new(Events::HEAP).subscribe_with(&BLOCKS, |blocks, event| match *event {
    ///     Event::Alloc { address, size, .. } => _ = blocks.insert(address, size),
    ///     Event::Free { address, .. } => _ = blocks.remove(&address),
    ///     _ => {}
    /// })?;
    /// let block = std::hint::black_box(vec![1u8; 1234]);
    /// assert_eq!(BLOCKS.lock().get(&block.as_ptr().addr()), Some(&1234));
    /// # Ok::<(), inject_agent::Error>(())
    /// ```
    pub fn subscribe_with<T>(
        self,
        state: impl Deref<Target = Lock<T>> + Send + Sync + 'static,
        callback: impl Fn(&mut T, &Event) + Send + Sync + 'static,
    ) -> Result<Subscription, Error> {
        Self { flags: self.flags | abi::LOCKED, ..self }.subscribe(move |event| callback(&mut state.lock(), event))
    }

    /// Calls `callback` for each heap call, if the events include any of [`Events::HEAP`], and for each mapping
    /// call, if they include any of [`Events::MAPPINGS`]. With a negative priority it runs before the call is
    /// made, and can change or fail it. Otherwise it runs after.
    ///
    /// ```
    /// use inject_agent::{Events, Subscriber};
    ///
    /// let _subscription = Subscriber::new(Events::HEAP).priority(-1).intercept(|call| {
    ///     if call.name() == "malloc" && call.arguments()[0] > 1 << 20 {
    ///         call.fail(libc::ENOMEM);
    ///     }
    /// })?;
    /// assert!(std::hint::black_box(&mut Vec::<u8>::new()).try_reserve(2 << 20).is_err());
    /// # Ok::<(), inject_agent::Error>(())
    /// ```
    pub fn intercept(self, callback: impl Fn(&mut Call) + Send + Sync + 'static) -> Result<Subscription, Error> {
        let families = [(Events::HEAP, abi::HEAP_CALL), (Events::MAPPINGS, abi::MAPPING_CALL)];
        let kinds = families.iter().filter(|(family, _)| family.intersects(self.events)).map(|(_, kind)| kind).sum();
        // SAFETY: a `Call` is transparent. This one is the dispatcher's.
        Self { flags: self.flags & !abi::REPLAY, ..self }
            .start(kinds, move |raw| callback(unsafe { &mut *std::ptr::from_mut(raw).cast() }))
    }

    fn start(
        self,
        kinds: u32,
        closure: impl Fn(&mut abi::Event) + Send + Sync + 'static,
    ) -> Result<Subscription, Error> {
        let mut flags = self.flags;
        if self.stack_depth > 0 {
            additions("Subscriber::stacks")?;
            flags |= abi::KEEP_STACKS;
        }
        let (callback, context, release) = boxed(closure);
        // SAFETY: both functions are for this context.
        Subscription::from_handle(unsafe {
            (dispatcher().subscribe)(kinds, self.priority, flags, Some(callback), context, Some(release))
        })
    }
}

/// A closure as the dispatcher takes it. The context may be used from any thread.
pub(super) fn boxed<F: Fn(&mut abi::Event) + Send + Sync + 'static>(
    closure: F,
) -> (abi::Callback, *mut c_void, abi::Release) {
    unsafe extern "C" fn run<F: Fn(&mut abi::Event)>(event: *mut abi::Event, closure: *mut c_void) -> c_int {
        // Printing a callback's backtrace maps files, and a second panic in the middle of that would abort.
        if std::thread::panicking() && (dispatcher().thread_state)() as u8 > 1 {
            return 0;
        }
        // SAFETY: the dispatcher passes an event of its own, and the closure that it was given.
        let finished = catch_unwind(AssertUnwindSafe(|| unsafe { (*closure.cast::<F>())(&mut *event) }));
        finished
            .inspect_err(|_| log::write_raw(b"inject: a callback has panicked, and its subscription has ended\n"))
            .is_err()
            .into()
    }
    unsafe extern "C" fn release<F>(closure: *mut c_void) {
        // SAFETY: the dispatcher gives the box back once, when nothing uses it.
        let _ = catch_unwind(AssertUnwindSafe(|| drop(unsafe { Box::from_raw(closure.cast::<F>()) })));
    }
    (run::<F>, Box::into_raw(Box::new(closure)).cast(), release::<F>)
}
