//! State that callbacks share with the rest of the program.

use std::cell::{RefCell, RefMut};
use std::ops::{Deref, DerefMut};

use super::{Error, additions, dispatcher};

/// The only lock that a callback may take. [`Subscriber::subscribe_with`] takes it for the callback.
///
/// While a thread holds it, that thread's events for such callbacks are queued. They are delivered when it
/// lets go, before any other thread gets the lock. The holder may allocate, and like a callback may
/// take no other kind of lock. Every `Lock` in a process is the same lock, so they nest in any order.
///
/// [`Subscriber::subscribe_with`]: crate::Subscriber::subscribe_with
#[derive(Default)]
pub struct Lock<T>(RefCell<T>);

// SAFETY: the cell is reached only by the thread that holds the dispatcher's lock.
unsafe impl<T: Send> Sync for Lock<T> {}

impl<T> Lock<T> {
    /// A lock around `value`.
    pub const fn new(value: T) -> Self {
        Self(RefCell::new(value))
    }

    /// Waits for the value.
    ///
    /// # Panics
    ///
    /// If this thread has it already. In a callback that was not given the value, that is so whenever
    /// the holder caused the event: use [`Lock::try_lock`] there.
    pub fn lock(&self) -> LockGuard<'_, T> {
        let held = Held::take();
        LockGuard { value: self.0.borrow_mut(), _held: held }
    }

    /// Returns `None` if this thread has the value already. If another thread has it, this **waits**;
    /// [`Lock::try_lock_now`] does not.
    pub fn try_lock(&self) -> Option<LockGuard<'_, T>> {
        let held = Held::take();
        Some(LockGuard { value: self.0.try_borrow_mut().ok()?, _held: held })
    }

    /// Returns the value if that needs no waiting.
    ///
    /// # Errors
    ///
    /// [`Error::Busy`] if this thread has the value already, or if another thread holds any `Lock`. [`Error::OldAgent`]
    /// if the hooks belong to the first release.
    pub fn try_lock_now(&self) -> Result<LockGuard<'_, T>, Error> {
        if !(additions("Lock::try_lock_now")?.try_lock)() {
            return Err(Error::Busy);
        }
        let held = Held(std::marker::PhantomData);
        Ok(LockGuard { value: self.0.try_borrow_mut().map_err(|_| Error::Busy)?, _held: held })
    }
}

struct Held(std::marker::PhantomData<*const ()>);

impl Held {
    fn take() -> Self {
        (dispatcher().lock)();
        Self(std::marker::PhantomData)
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        // SAFETY: this thread took it, and the borrow that it guards has been dropped.
        unsafe { (dispatcher().unlock)() };
    }
}

/// The value of a [`Lock`], until this is dropped.
pub struct LockGuard<'a, T> {
    value: RefMut<'a, T>,
    _held: Held,
}

impl<T> Deref for LockGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for LockGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}
