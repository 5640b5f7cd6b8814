//! Attaching to functions, and replacing them.

use std::ffi::{CStr, CString, c_char};
use std::marker::PhantomData;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Acquire;

use super::subscribe::boxed;
use super::{Error, Event, Subscription, dispatcher};

/// Which functions to hook. A `&str` converts into it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Function {
    /// Those that a glob matches, in the program or among the exports of its libraries. `MODULE!GLOB` looks at all
    /// the functions of some modules. Names may be raw or demangled.
    Named(String),
    /// The one that starts at an address. Any other address is refused.
    At(usize),
}

impl From<&str> for Function {
    fn from(glob: &str) -> Self {
        Self::Named(glob.into())
    }
}

impl Function {
    /// Runs one of the dispatcher's functions, given the name, the address, and room for its reason to refuse.
    fn hook(self, call: impl FnOnce(*const c_char, usize, &mut [u8]) -> i64) -> Result<Subscription, Error> {
        let (name, address) = match self {
            // No symbol has a null byte, and an empty glob is refused.
            Self::Named(glob) => (Some(CString::new(glob).unwrap_or_default()), 0),
            Self::At(address) => (None, address),
        };
        let mut reason = [0; 1024];
        let handle = call(name.as_deref().map_or(std::ptr::null(), CStr::as_ptr), address, &mut reason);
        match CStr::from_bytes_until_nul(&reason).unwrap_or_default().to_string_lossy() {
            reason if reason.is_empty() => Subscription::from_handle(handle),
            reason => Err(Error::Refused(reason.into())),
        }
    }
}

/// Calls `callback` with an [`Event::Enter`] and an [`Event::Exit`] for each call of some functions, in the thread
/// that makes it. The functions of the modules that are loaded now are searched.
///
/// Attach before starting threads if you can, since some functions cannot be patched while threads run. Such a function
/// is hooked where other modules import it. If none does, the result is [`Error::Refused`].
///
/// ```
/// use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
/// use inject_agent::Event;
///
/// static PARENT: AtomicUsize = AtomicUsize::new(0);
///
/// let _attached = inject_agent::attach("getppid", |event| {
///     if let Event::Exit { result: Some(result), .. } = *event {
///         PARENT.store(result, Relaxed);
///     }
/// })?;
/// assert_eq!(std::os::unix::process::parent_id(), PARENT.load(Relaxed) as u32);
/// # Ok::<(), inject_agent::Error>(())
/// ```
pub fn attach(
    function: impl Into<Function>,
    callback: impl Fn(&Event) + Send + Sync + 'static,
) -> Result<Subscription, Error> {
    // SAFETY: the event is from the dispatcher.
    let (callback, context, release) = boxed(move |raw| _ = unsafe { Event::from_raw(raw) }.inspect(&callback));
    // SAFETY: both functions are for this context, and the reason has that much room.
    function.into().hook(|name, address, reason| unsafe {
        (dispatcher().attach)(
            name,
            address,
            Some(callback),
            context,
            Some(release),
            reason.as_mut_ptr().cast(),
            reason.len(),
        )
    })
}

/// Where a replacement finds the function that it stands in for. `F` is the type of a pointer to that.
#[derive(Debug, Default)]
pub struct Original<F>(AtomicUsize, PhantomData<fn() -> F>);

impl<F: Copy> Original<F> {
    /// One for [`replace`] to fill in.
    pub const fn new() -> Self {
        const { assert!(size_of::<F>() == size_of::<usize>(), "F must be the type of a function pointer") };
        Self(AtomicUsize::new(0), PhantomData)
    }

    /// The function as it was. This stays valid when the replacement has ended.
    ///
    /// # Panics
    ///
    /// If it has never been given to a [`replace`] that succeeded.
    pub fn get(&self) -> F {
        let address = self.0.load(Acquire);
        assert!(address != 0, "no function has been replaced");
        // SAFETY: whoever called `replace` has promised that this is the function's type.
        unsafe { std::mem::transmute_copy(&address) }
    }
}

/// Sends every call of one function to `replacement`, until the result is dropped. The replacement is ordinary
/// code, not a callback, and a thread may still be in it afterwards.
///
/// ```
/// use inject_agent::Original;
///
/// static GETPPID: Original<extern "C" fn() -> i32> = Original::new();
///
/// extern "C" fn next_door() -> i32 {
///     GETPPID.get()() + 1
/// }
///
/// let real = std::os::unix::process::parent_id();
/// // SAFETY: that is its signature, and nothing here relies on the result.
/// let replaced = unsafe { inject_agent::replace("getppid", next_door as _, &GETPPID)? };
/// assert_eq!(std::os::unix::process::parent_id(), real + 1);
/// drop(replaced);
/// assert_eq!(std::os::unix::process::parent_id(), real);
/// # Ok::<(), inject_agent::Error>(())
/// ```
///
/// # Safety
///
/// `F` must be the type of a pointer to the function, and the replacement must do all that its callers rely on. A
/// caller that was compiled together with it may rely on more than its signature, such as registers that it leaves alone.
pub unsafe fn replace<F: Copy>(
    function: impl Into<Function>,
    replacement: F,
    original: &'static Original<F>,
) -> Result<Subscription, Error> {
    // SAFETY: `F` is a function pointer that can stand in for the function, and the reason has that much room.
    function.into().hook(|name, address, reason| unsafe {
        let replacement = std::mem::transmute_copy(&replacement);
        (dispatcher().replace)(name, address, replacement, &original.0, reason.as_mut_ptr().cast(), reason.len())
    })
}
