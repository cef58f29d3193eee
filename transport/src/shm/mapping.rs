//! The sealed, nameless memory that two processes share.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU64, Ordering, fence};

use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::Errno;

use super::ring::Words;
use crate::sys::Fd;
use crate::{Error, ErrorKind, Result, fork};

/// Creates `len` bytes of zeros, whose size nobody can change.
pub(super) fn create(len: usize) -> Result<Fd> {
    let open = |extra| {
        Fd::create(|| {
            fs::memfd_create(
                c"sparsewire-ring",
                MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING | extra,
            )
        })
    };
    let make = || {
        let file = match open(MemfdFlags::NOEXEC_SEAL) {
            // Kernels before 6.3 do not know the flag. Later ones may insist on it.
            Err(Errno::INVAL) => open(MemfdFlags::empty()),
            file => file,
        }?;
        fs::ftruncate(&file, len as u64)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok(file)
    };
    make().map_err(|cause: Errno| Error::io("cannot create shared memory", cause))
}

pub(super) struct Mapping(MmapRaw);

impl Mapping {
    /// Maps a file, having checked that the peer cannot shrink it and so cause a SIGBUS.
    pub fn new(file: &Fd, len: usize) -> Result<Self> {
        let is_sealed =
            fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        if !is_sealed || !fs::fstat(file).is_ok_and(|stat| stat.st_size as u64 == len as u64) {
            let message = "the peer's shared memory is unsealed or of the wrong size";
            return Err(Error::new(ErrorKind::Protocol, message));
        }
        fork::held_off(|| {
            let map = MmapOptions::new().len(len).map_raw(&**file)?;
            map.advise(Advice::DontFork).map(|()| Self(map))
        })
        .map_err(|cause| Error::io("cannot map shared memory", cause))
    }

    #[inline]
    fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(len <= self.0.len() && offset <= self.0.len() - len);
        self.0.as_mut_ptr().wrapping_add(offset)
    }

    #[inline]
    fn word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: it is aligned and within the mapping, which lives as long as `self`.
        unsafe { AtomicU64::from_ptr(self.at(offset & !7, 8).cast()) }
    }

    /// Bytes that the ring has given to this side to read.
    #[inline]
    pub fn bytes(&mut self, offset: usize, len: usize) -> &[u8] {
        // SAFETY: they are within the mapping, and nothing else in this process can reach them during
        // the borrow. A peer that breaks the ring's rules can change their values, but no more.
        unsafe { std::slice::from_raw_parts(self.at(offset, len), len) }
    }

    /// Bytes that the ring has given to this side to write.
    #[inline]
    pub fn bytes_mut(&mut self, offset: usize, len: usize) -> &mut [u8] {
        // SAFETY: as for `bytes`.
        unsafe { std::slice::from_raw_parts_mut(self.at(offset, len), len) }
    }
}

impl Words for Mapping {
    #[inline]
    fn load(&self, offset: usize, order: Ordering) -> u64 {
        self.word(offset).load(order)
    }

    #[inline]
    fn store(&self, offset: usize, value: u64, order: Ordering) {
        self.word(offset).store(value, order);
    }

    fn take(&self, offset: usize) -> u64 {
        self.word(offset).swap(0, Ordering::Relaxed)
    }

    #[inline]
    fn fence(&self) {
        fence(Ordering::SeqCst);
    }
}
