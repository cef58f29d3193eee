//! Fork safety: a child loses the parent's descriptors, and knows which handles it inherited.
//!
//! A forked child that kept a connection open would hide its parent's death from the peer, and one
//! that dropped a handle would close the connection in the parent's name. So the child closes every
//! [`CloseOnFork`] descriptor before `fork` returns, and each handle remembers its [`Origin`].
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

/// How many forks lie between this process and the first one that used this module.
static GENERATION: AtomicU32 = AtomicU32::new(0);

static REGISTRY: Registry = Registry {
    locked: AtomicBool::new(false),
    open: UnsafeCell::new(Vec::new()),
};

/// The descriptors that a child closes. Its lock is a bare flag, because it is taken in one fork
/// handler and released in another, in the child by a thread that the parent never knew.
struct Registry {
    locked: AtomicBool,
    open: UnsafeCell<Vec<bool>>,
}

// SAFETY: `open` is touched only while `locked` is held.
unsafe impl Sync for Registry {}

/// Holds the registry's lock, and so holds off `fork`.
struct Locked;

impl Locked {
    fn acquire() -> Self {
        while REGISTRY.locked.swap(true, Ordering::Acquire) {
            std::thread::yield_now();
        }
        Self
    }

    fn open(&mut self) -> &mut Vec<bool> {
        // SAFETY: `self` stands for the lock, and is borrowed for as long as the result.
        unsafe { &mut *REGISTRY.open.get() }
    }

    fn set(&mut self, fd: RawFd, is_open: bool) {
        let Ok(fd) = usize::try_from(fd) else { return };
        let open = self.open();
        if open.len() <= fd {
            open.resize(fd + 1, false);
        }
        open[fd] = is_open;
    }
}

impl Drop for Locked {
    fn drop(&mut self) {
        REGISTRY.locked.store(false, Ordering::Release);
    }
}

extern "C" fn before_fork() {
    std::mem::forget(Locked::acquire());
}

extern "C" fn in_parent() {
    drop(Locked);
}

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Ordering::Relaxed);
    for (fd, is_open) in Locked.open().iter_mut().enumerate() {
        if std::mem::take(is_open) {
            // SAFETY: its owner is now inherited, and neither uses nor closes it again.
            unsafe { libc::close(fd as RawFd) };
        }
    }
}

fn install_handlers() {
    extern "C" fn install() {
        // A fork just before the end of `pthread_once` runs this again, in a child that has them.
        if GENERATION.load(Ordering::Relaxed) != 0 {
            return;
        }
        // SAFETY: the handlers make only async-signal-safe calls.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
    }
    // Unlike `std::sync::Once`, this cannot be left half done for ever by a fork in another thread.
    static mut ONCE: libc::pthread_once_t = libc::PTHREAD_ONCE_INIT;
    // SAFETY: only `pthread_once` ever touches `ONCE`.
    unsafe { libc::pthread_once(&raw mut ONCE, install) };
}

/// The process in which a handle was made.
///
/// ```
/// let origin = sparsewire_transport::fork::Origin::current();
/// assert!(!origin.is_inherited());
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin(u32);

impl Origin {
    /// This process.
    pub fn current() -> Self {
        install_handlers();
        Self(GENERATION.load(Ordering::Relaxed))
    }

    /// Whether this process is a forked descendant of the origin. It costs one load.
    #[inline]
    pub fn is_inherited(self) -> bool {
        GENERATION.load(Ordering::Relaxed) != self.0
    }

    /// Fails if the handle, described by `what`, is inherited.
    #[inline]
    pub(crate) fn check(self, what: impl std::fmt::Display) -> crate::Result<()> {
        #[cold]
        fn inherited(what: &dyn std::fmt::Display) -> crate::Error {
            let message =
                format!("{what} was made before fork and belongs to the parent: make a new one");
            crate::Error::new(crate::ErrorKind::Forked, message)
        }
        if self.is_inherited() {
            return Err(inherited(&what));
        }
        Ok(())
    }
}

/// Owns a descriptor that a forked child does not get. In the child, dropping it does nothing.
///
/// # Panics
///
/// Dereferencing an inherited one panics, since its number may by now mean another file. Check
/// [`is_inherited`](Self::is_inherited) or an [`Origin`] first.
///
/// ```
/// use sparsewire_transport::fork::CloseOnFork;
///
/// let socket = CloseOnFork::create(|| std::net::TcpListener::bind("127.0.0.1:0"))?;
/// assert!(socket.local_addr()?.ip().is_loopback());
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Debug)]
pub struct CloseOnFork<T: AsRawFd> {
    inner: ManuallyDrop<T>,
    fd: RawFd,
    origin: Origin,
}

impl<T: AsRawFd> CloseOnFork<T> {
    /// Takes over `inner`, which must own its descriptor.
    pub fn new(inner: T) -> Self {
        let origin = Origin::current();
        Self::register(inner, origin, &mut Locked::acquire())
    }

    /// Opens a descriptor with `fork` held off, so that no child can get it before it is wrapped.
    /// `open` must not block, fork, or make or drop another `CloseOnFork`.
    pub fn create<E>(open: impl FnOnce() -> Result<T, E>) -> Result<Self, E> {
        let origin = Origin::current();
        let mut lock = Locked::acquire();
        Ok(Self::register(open()?, origin, &mut lock))
    }

    fn register(inner: T, origin: Origin, lock: &mut Locked) -> Self {
        let fd = inner.as_raw_fd();
        lock.set(fd, true);
        let inner = ManuallyDrop::new(inner);
        Self { inner, fd, origin }
    }

    /// Whether this process is a forked child, in which the descriptor is gone.
    pub fn is_inherited(&self) -> bool {
        self.origin.is_inherited()
    }

    /// Gives the descriptor back, to be inherited like any other.
    pub fn into_inner(self) -> T {
        self.assert_own();
        let mut this = ManuallyDrop::new(self);
        Locked::acquire().set(this.fd, false);
        // SAFETY: `this` is never dropped or used again.
        unsafe { ManuallyDrop::take(&mut this.inner) }
    }

    #[inline]
    fn assert_own(&self) {
        assert!(!self.is_inherited(), "descriptor used after fork");
    }
}

/// Runs `work` while no thread can fork, for instance between `mmap` and `MADV_DONTFORK`.
pub(crate) fn held_off<T>(work: impl FnOnce() -> T) -> T {
    install_handlers();
    let _lock = Locked::acquire();
    work()
}

impl<T: AsRawFd> Deref for CloseOnFork<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.assert_own();
        &self.inner
    }
}

impl<T: AsRawFd> DerefMut for CloseOnFork<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        self.assert_own();
        &mut self.inner
    }
}

impl<T: AsRawFd + AsFd> AsFd for CloseOnFork<T> {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        (**self).as_fd()
    }
}

impl<T: AsRawFd> Drop for CloseOnFork<T> {
    fn drop(&mut self) {
        if !self.is_inherited() {
            Locked::acquire().set(self.fd, false);
            // SAFETY: this is the only place that drops it, and it is not used afterwards.
            unsafe { ManuallyDrop::drop(&mut self.inner) };
        }
    }
}

/// A value that only the process which made it drops.
pub(crate) struct ForgetOnFork<T> {
    inner: ManuallyDrop<T>,
    origin: Origin,
}

impl<T> ForgetOnFork<T> {
    pub fn new(inner: T) -> Self {
        Self {
            inner: ManuallyDrop::new(inner),
            origin: Origin::current(),
        }
    }

    #[inline]
    pub fn origin(&self) -> Origin {
        self.origin
    }
}

impl<T> Deref for ForgetOnFork<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.inner
    }
}

impl<T> DerefMut for ForgetOnFork<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.inner
    }
}

impl<T> Drop for ForgetOnFork<T> {
    fn drop(&mut self) {
        if !self.origin.is_inherited() {
            // SAFETY: this is the only place that drops it, and it is not used afterwards.
            unsafe { ManuallyDrop::drop(&mut self.inner) };
        }
    }
}
