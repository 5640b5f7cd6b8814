//! A first-in, first-out list that any hook may use: it is in the agent's own memory, under the agent's lock.

use std::alloc::{GlobalAlloc, Layout};
use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use super::lock;
use super::memory::Allocator;

struct Node<T> {
    next: *mut Node<T>,
    item: T,
}

/// A queue. All zeros is an empty one.
pub struct Queue<T> {
    first: AtomicPtr<Node<T>>,
    last: AtomicPtr<Node<T>>,
}

impl<T> Queue<T> {
    pub const fn new() -> Self {
        Self { first: AtomicPtr::new(ptr::null_mut()), last: AtomicPtr::new(ptr::null_mut()) }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.first.load(Relaxed).is_null()
    }

    pub fn push(&self, item: T) {
        // SAFETY: the lock is held, and the list has only nodes that were made here.
        lock::hold(|| unsafe {
            let node = Allocator.alloc(Layout::new::<Node<T>>()).cast::<Node<T>>();
            if node.is_null() {
                std::alloc::handle_alloc_error(Layout::new::<Node<T>>());
            }
            node.write(Node { next: ptr::null_mut(), item });
            let last = self.last.swap(node, Relaxed);
            if self.is_empty() { self.first.store(node, Relaxed) } else { (*last).next = node }
        });
    }

    pub fn pop(&self) -> Option<T> {
        // SAFETY: the lock is held, and the list has only nodes that `push` made. A node is read once, after it has left the list.
        lock::hold(|| unsafe {
            let node = self.first.load(Relaxed);
            self.first.store(node.as_ref()?.next, Relaxed);
            let item = node.read().item;
            Allocator.dealloc(node.cast(), Layout::new::<Node<T>>());
            Some(item)
        })
    }
}
