//! Keeps each thread's scratch from one call to the next, so that steady state allocates nothing.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut};
use std::thread::LocalKey;

/// What one thread keeps of one type.
const KEPT_ITEMS: usize = 1024;
const KEPT_BYTES: usize = 128 << 20;

pub(crate) struct Shelf<T> {
    items: Vec<(Box<T>, usize)>,
    bytes: usize,
}

impl<T> Shelf<T> {
    pub const fn new() -> RefCell<Self> {
        RefCell::new(Self {
            items: Vec::new(),
            bytes: 0,
        })
    }
}

pub(crate) trait Recycle: Default + 'static {
    fn shelf() -> &'static LocalKey<RefCell<Shelf<Self>>>;

    /// Readies it for another use, and returns the bytes that it holds on to.
    fn reset(&mut self) -> usize;
}

/// A `T` that goes back to the shelf of the thread that drops it.
pub(crate) struct Recycled<T: Recycle>(Option<Box<T>>);

impl<T: Recycle> Recycled<T> {
    pub fn new() -> Self {
        let kept = T::shelf().try_with(|shelf| {
            let mut shelf = shelf.borrow_mut();
            let (item, bytes) = shelf.items.pop()?;
            shelf.bytes -= bytes;
            Some(item)
        });
        Self(Some(kept.ok().flatten().unwrap_or_default()))
    }
}

impl<T: Recycle> Drop for Recycled<T> {
    fn drop(&mut self) {
        let Some(mut item) = self.0.take() else {
            return;
        };
        let bytes = item.reset();
        // A thread that is ending has no shelf, and frees the item.
        _ = T::shelf().try_with(|shelf| {
            let mut shelf = shelf.borrow_mut();
            if shelf.items.len() < KEPT_ITEMS && shelf.bytes + bytes <= KEPT_BYTES {
                shelf.items.push((item, bytes));
                shelf.bytes += bytes;
            }
        });
    }
}

impl<T: Recycle> Deref for Recycled<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("it is there until the drop")
    }
}

impl<T: Recycle> DerefMut for Recycled<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.0.as_mut().expect("it is there until the drop")
    }
}
