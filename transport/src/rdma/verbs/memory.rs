//! Memory that a card may touch: dedicated pages, protection domains and regions.

use std::ffi::c_void;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use memmap2::{Advice, MmapOptions, MmapRaw};

use super::sys::*;
use super::{Device, Raw};
use crate::fork::{self, Origin};

/// Zeroed pages that hold nothing else, and that a forked child does not get. On an old kernel a
/// fork would otherwise leave the card writing to the child's copy.
pub(crate) struct Pages {
    map: ManuallyDrop<MmapRaw>,
    origin: Origin,
}

impl Pages {
    pub fn new(len: usize) -> io::Result<Arc<Self>> {
        let map = fork::held_off(|| {
            let map = MmapRaw::from(MmapOptions::new().len(len).map_anon()?);
            map.advise(Advice::DontFork).map(|()| map)
        })?;
        // Huge pages spare the card translation misses. Without them it works all the same.
        let _ = map.advise(Advice::HugePage);
        Ok(Arc::new(Self {
            map: ManuallyDrop::new(map),
            origin: Origin::current(),
        }))
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.map.len()
    }

    /// A pointer to `range`, which must lie inside.
    #[inline]
    pub fn pointer(&self, range: Range<usize>) -> *mut [u8] {
        assert!(
            range.start <= range.end && range.end <= self.len(),
            "a range outside its pages"
        );
        std::ptr::slice_from_raw_parts_mut(
            self.map.as_mut_ptr().wrapping_add(range.start),
            range.len(),
        )
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // In a child, something else may be mapped at this address by now.
        if !self.origin.is_inherited() {
            // SAFETY: it is dropped only here.
            unsafe { ManuallyDrop::drop(&mut self.map) };
        }
    }
}

/// A protection domain. Each link has its own, so that no peer's key opens another's memory.
pub(crate) struct Domain {
    pub(super) raw: Raw<ibv_pd>,
    pub device: Arc<Device>,
}

impl Domain {
    pub fn new(device: &Arc<Device>) -> io::Result<Arc<Self>> {
        // SAFETY: the context is open.
        let raw = Raw::new("ibv_alloc_pd", unsafe {
            (device.calls.ibv_alloc_pd)(device.raw.get())
        })?;
        Ok(Arc::new(Self {
            raw,
            device: device.clone(),
        }))
    }

    /// Registers `bytes`, with relaxed ordering where it is to be had: without it, some hosts' PCIe
    /// gives a fraction of the link's rate. A completion still follows the writes before it, and
    /// nothing else is taken as a sign that bytes have landed.
    ///
    /// # Safety
    /// `bytes` stay mapped, and the domain alive, until the result is destroyed.
    unsafe fn register(&self, bytes: *mut [u8], flags: u32) -> io::Result<Raw<ibv_mr>> {
        use io::ErrorKind::{InvalidInput, Unsupported};
        let (calls, domain) = (&self.device.calls, self.raw.get());
        let (start, len) = (bytes.cast::<c_void>(), bytes.len());
        // Only this entry point may be given optional flags. It drops them for an old kernel.
        if let Some(register) = calls.ibv_reg_mr_iova2 {
            let flags = flags | IBV_ACCESS_RELAXED_ORDERING;
            // SAFETY: the caller's promise.
            let region = unsafe { register(domain, start, len, start.addr() as u64, flags) };
            match Raw::new("ibv_reg_mr", region) {
                // A driver may refuse a flag that it should have ignored.
                Err(error) if matches!(error.kind(), InvalidInput | Unsupported) => {}
                result => return result,
            }
        }
        // SAFETY: the caller's promise.
        Raw::new("ibv_reg_mr", unsafe {
            (calls.ibv_reg_mr)(domain, start, len, flags as i32)
        })
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        // SAFETY: its regions and queue pair hold the domain, so they are gone.
        unsafe { self.raw.destroy(self.device.calls.ibv_dealloc_pd) };
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Access {
    /// The card may read it for our own writes.
    Send,
    /// The peer may write to it.
    Receive,
}

/// A pinned range of some pages.
pub(crate) struct Region {
    raw: Raw<ibv_mr>,
    pub(super) local_key: u32,
    pub remote_key: u32,
    range: Range<usize>,
    domain: Arc<Domain>,
    pages: Arc<Pages>,
}

impl Region {
    pub fn new(
        domain: &Arc<Domain>,
        pages: &Arc<Pages>,
        range: Range<usize>,
        access: Access,
    ) -> io::Result<Self> {
        // Even a source is locally writable: otherwise the kernel may pin the shared zero page.
        let flags = match access {
            Access::Send => IBV_ACCESS_LOCAL_WRITE,
            Access::Receive => IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE,
        };
        let device = &domain.device;
        // SAFETY: the range is mapped, and the result keeps it and the domain alive.
        let raw = unsafe { domain.register(pages.pointer(range.clone()), flags) }?;
        device
            .pinned_bytes
            .fetch_add(range.len(), Ordering::Relaxed);
        // SAFETY: the region is alive, and its keys do not change.
        let (local_key, remote_key) = unsafe { ((*raw.get()).lkey, (*raw.get()).rkey) };
        Ok(Self {
            raw,
            local_key,
            remote_key,
            range,
            domain: domain.clone(),
            pages: pages.clone(),
        })
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.range.len()
    }

    #[inline]
    pub fn address(&self) -> u64 {
        self.pages.pointer(self.range.clone()).expose_provenance() as u64
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: this is the only handle.
        if unsafe { self.raw.destroy(self.domain.device.calls.ibv_dereg_mr) } {
            self.domain
                .device
                .pinned_bytes
                .fetch_sub(self.len(), Ordering::Relaxed);
        } else {
            // The card may still use the address, so it must never mean anything else.
            std::mem::forget(self.pages.clone());
        }
    }
}

/// A region with pages of its own, which only its holder can borrow.
pub(crate) struct Ring(Region);

impl Ring {
    pub fn new(domain: &Arc<Domain>, len: usize, access: Access) -> io::Result<Self> {
        Region::new(domain, &Pages::new(len)?, 0..len, access).map(Self)
    }

    #[inline]
    pub fn region(&self) -> &Region {
        &self.0
    }

    /// Bytes whose write has completed. Credit keeps the peer off them until they are released.
    #[inline]
    pub fn bytes(&self, offset: usize, len: usize) -> &[u8] {
        // SAFETY: the range is mapped and initialised, and this process changes it only through
        // `bytes_mut`. A peer that ignores its credit can change the values, but no length or
        // address is ever taken from them here.
        unsafe { &*self.0.pages.pointer(offset..offset + len) }
    }

    /// Bytes that the card is not reading.
    #[inline]
    pub fn bytes_mut(&mut self, offset: usize, len: usize) -> &mut [u8] {
        // SAFETY: the range is mapped and initialised, and nothing else holds these pages.
        unsafe { &mut *self.0.pages.pointer(offset..offset + len) }
    }
}
