//! Users' buffers, which a card reads and writes in place.
//!
//! A [`Lease`] stands for a card's access. The owner gets a Rust reference only when no lease
//! conflicts with it, and a lease can be taken only through a borrow that excludes such references.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use crate::lock::Mutex;

use super::verbs::{Pages, Region};
use crate::fork::ForgetOnFork;
use crate::{Error, ErrorKind, Result};

/// The buffers that one link has pinned, by the address of their shared state. A region goes when
/// either its link or its buffer does.
#[derive(Default)]
pub(super) struct Registry(Mutex<HashMap<usize, Arc<Region>>>);

struct Shared {
    pages: Arc<Pages>,
    /// The counts of leases, by [`Use`].
    leases: [AtomicUsize; 2],
    registries: Mutex<Vec<Weak<Registry>>>,
}

impl Shared {
    fn key(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    fn has(&self, usage: Use) -> bool {
        // Pairs with the release of a lease, which follows the card's last access.
        self.leases[usage as usize].load(Ordering::Acquire) != 0
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        for registry in self.registries.lock().iter().filter_map(Weak::upgrade) {
            registry.0.lock().remove(&self.key());
        }
    }
}

#[derive(Clone, Copy)]
enum Use {
    Sending,
    Granted,
}

/// Page-aligned, zeroed memory that RDMA sends from and writes to without a copy.
///
/// It may be used with any number of channels, of any transport. Each RDMA channel pins it once,
/// at [`Channel::register`](crate::Channel::register) or at its first send, until either is dropped.
///
/// ```
/// use sparsewire_transport::{Config, Listener, RegisteredBuffer, connect};
///
/// let config = Config::default();
/// let listener = Listener::bind("127.0.0.1:0", &config)?;
/// let mut client = connect(listener.local_addr(), &config)?;
/// let mut server = listener.accept(config.get_timeout())?;
///
/// let mut tensor = RegisteredBuffer::new(4096)?;
/// tensor.bytes_mut()?.fill(7);
/// client.post_from(b"header", &tensor, 0..100)?;
/// client.reclaim(&tensor)?;
/// tensor.bytes_mut()?.fill(8);
///
/// assert_eq!(server.recv()?[6..], [7; 100]);
/// # Ok::<(), sparsewire_transport::Error>(())
/// ```
pub struct RegisteredBuffer(ForgetOnFork<Arc<Shared>>);

impl RegisteredBuffer {
    /// Allocates `len` bytes. A forked child does not get them.
    pub fn new(len: usize) -> Result<Self> {
        let pages = Pages::new(len).map_err(|cause| {
            Error::io(
                format_args!("cannot allocate a buffer of {len} bytes"),
                cause,
            )
        })?;
        Ok(Self(ForgetOnFork::new(Arc::new(Shared {
            pages,
            leases: Default::default(),
            registries: Mutex::default(),
        }))))
    }

    /// The size in bytes.
    pub fn len(&self) -> usize {
        self.0.pages.len()
    }

    /// Whether the size is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether no send is reading it and no grant is open, so that it may be changed. Sends end as
    /// their channels or their poller are used, or in [`Channel::reclaim`](crate::Channel::reclaim).
    pub fn is_idle(&self) -> bool {
        !self.0.has(Use::Sending) && !self.0.has(Use::Granted)
    }

    /// The contents. It fails with [`ErrorKind::Busy`] while a [`Grant`](crate::Grant) is open.
    pub fn bytes(&self) -> Result<&[u8]> {
        self.check_free_of(Use::Granted)?;
        // SAFETY: no peer may write, and granting takes `&mut self`.
        Ok(unsafe { &*self.0.pages.pointer(0..self.len()) })
    }

    /// The contents, to change. It fails with [`ErrorKind::Busy`] unless [idle](Self::is_idle).
    pub fn bytes_mut(&mut self) -> Result<&mut [u8]> {
        self.check_free_of(Use::Granted)?;
        self.check_free_of(Use::Sending)?;
        // SAFETY: there is no lease, and taking one borrows `self`.
        Ok(unsafe { &mut *self.0.pages.pointer(0..self.len()) })
    }

    fn check_free_of(&self, usage: Use) -> Result<()> {
        self.0.origin().check("this buffer")?;
        let message = match usage {
            _ if !self.0.has(usage) => return Ok(()),
            Use::Sending => "the buffer is still being sent: reclaim it from its channels first",
            Use::Granted => "a peer may write to the buffer: revoke its grants first",
        };
        Err(Error::new(ErrorKind::Busy, message))
    }

    fn lease(&self, range: Range<usize>, usage: Use) -> Result<Lease> {
        if range.start > range.end || range.end > self.len() {
            let message = format!(
                "the range {range:?} is not within the buffer's {} bytes",
                self.len()
            );
            return Err(Error::new(ErrorKind::Config, message));
        }
        Ok(Lease::new(&self.0, range, usage))
    }

    /// Keeps `range` unchanged for a send.
    pub(crate) fn lend(&self, range: Range<usize>) -> Result<Lease> {
        self.check_free_of(Use::Granted)?;
        self.lease(range, Use::Sending)
    }

    /// Keeps the owner off the buffer while a peer may write to `range`.
    pub(super) fn surrender(&mut self, range: Range<usize>) -> Result<Lease> {
        self.check_free_of(Use::Sending)?;
        self.lease(range, Use::Granted)
    }
}

impl fmt::Debug for RegisteredBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RegisteredBuffer({} bytes)", self.len())
    }
}

/// A card's access to a range of a buffer. It keeps the memory alive if the owner drops it.
pub(crate) struct Lease {
    shared: Arc<Shared>,
    pub range: Range<usize>,
    usage: Use,
}

impl Lease {
    fn new(shared: &Arc<Shared>, range: Range<usize>, usage: Use) -> Self {
        shared.leases[usage as usize].fetch_add(1, Ordering::Relaxed);
        Self {
            shared: shared.clone(),
            range,
            usage,
        }
    }

    pub fn is_of(&self, buffer: &RegisteredBuffer) -> bool {
        Arc::ptr_eq(&self.shared, &buffer.0)
    }

    pub(super) fn pages(&self) -> &Arc<Pages> {
        &self.shared.pages
    }

    /// The whole buffer's region in `registry`, from `pin` if it has none yet.
    pub(super) fn region(
        &self,
        registry: &Arc<Registry>,
        pin: impl FnOnce() -> Result<Region>,
    ) -> Result<Arc<Region>> {
        if let Some(region) = registry.0.lock().get(&self.shared.key()) {
            return Ok(region.clone());
        }
        let region = Arc::new(pin()?);
        registry.0.lock().insert(self.shared.key(), region.clone());
        let mut registries = self.shared.registries.lock();
        registries.retain(|registry| registry.strong_count() > 0);
        registries.push(Arc::downgrade(registry));
        Ok(region)
    }
}

impl Clone for Lease {
    fn clone(&self) -> Self {
        Self::new(&self.shared, self.range.clone(), self.usage)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.shared.leases[self.usage as usize].fetch_sub(1, Ordering::Release);
    }
}
