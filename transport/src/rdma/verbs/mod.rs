//! Owned handles for the verbs objects. All of the backend's calls into libibverbs are here.
//!
//! Each handle keeps alive what it was made from, so objects are always destroyed in the order
//! that verbs demands: queue pair, then regions and completion queue, completion channel, domain,
//! context, and the memory last. A handle that a forked child inherited destroys nothing, for the
//! objects still belong to the parent.
#![allow(unsafe_code)]

mod completion;
mod device;
mod interfaces;
#[cfg(test)]
mod layout;
mod library;
mod memory;
mod queue_pair;
pub(super) mod sys;

use std::ffi::c_int;
use std::io;
use std::ptr::NonNull;

use crate::fork::Origin;

pub(super) use completion::{Completion, CompletionQueue};
pub(super) use device::{Device, Gid, GidKind, LinkLayer, Listed, Port};
pub(super) use interfaces::interface_gids;
pub(super) use library::{Calls, SONAME};
pub(super) use memory::{Access, Domain, Pages, Region, Ring};
pub(super) use queue_pair::{Path, QueuePair, Source, Write};

/// A pointer to an object of libibverbs, and the process that made it.
struct Raw<T> {
    pointer: NonNull<T>,
    origin: Origin,
}

// SAFETY: libibverbs locks each object itself, and ties none to a thread.
unsafe impl<T> Send for Raw<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Raw<T> {}

impl<T> Raw<T> {
    /// Takes the result of a call that returns null and sets `errno` when it fails.
    fn new(call: &str, pointer: *mut T) -> io::Result<Self> {
        match NonNull::new(pointer) {
            Some(pointer) => Ok(Self {
                pointer,
                origin: Origin::current(),
            }),
            None => Err(failed(call, io::Error::last_os_error())),
        }
    }

    fn get(&self) -> *mut T {
        self.pointer.as_ptr()
    }

    fn is_inherited(&self) -> bool {
        self.origin.is_inherited()
    }

    /// Destroys the object, unless it is a parent process's. False if the library refused.
    ///
    /// # Safety
    /// `destructor` is the right one, and the object is not used again.
    unsafe fn destroy(&self, destructor: unsafe extern "C" fn(*mut T) -> c_int) -> bool {
        if self.is_inherited() {
            return true;
        }
        // SAFETY: the caller's promise.
        let result = check(std::any::type_name::<T>(), unsafe {
            destructor(self.get())
        });
        result
            .inspect_err(|error| tracing::warn!("cannot destroy an RDMA object: {error}"))
            .is_ok()
    }
}

/// Takes the result of a call that returns an error number, or -1 with `errno` set.
#[inline]
fn check(call: &str, code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(failed(call, io::Error::last_os_error())),
        _ => Err(failed(
            call,
            io::Error::from_raw_os_error(code.saturating_abs()),
        )),
    }
}

#[cold]
fn failed(call: &str, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{call}: {error}"))
}

/// A C structure with every field zero, as the verbs calls expect of the fields left unset.
pub(super) fn zeroed<T: Plain>() -> T {
    // SAFETY: `Plain` is implemented only for structures of integers and raw pointers.
    unsafe { std::mem::zeroed() }
}

/// Structures for which all zeros is a valid value.
pub(super) trait Plain {}

macro_rules! plain {
    ($($name:ident)*) => { $(impl Plain for sys::$name {})* };
}
plain!(ibv_device_attr ibv_port_attr ibv_gid ibv_gid_entry ibv_async_event ibv_wc);
plain!(ibv_qp_init_attr ibv_qp_attr ibv_send_wr ibv_recv_wr);
#[cfg(test)]
plain!(ibv_device ibv_context ibv_pd ibv_mr ibv_comp_channel ibv_cq ibv_qp);

/// Makes reads of a descriptor of libibverbs return at once when nothing is pending.
fn set_nonblocking(fd: c_int) -> io::Result<()> {
    // SAFETY: the caller's object owns the descriptor, and outlives this call.
    let fd = unsafe { std::os::fd::BorrowedFd::borrow_raw(fd) };
    Ok(rustix::io::ioctl_fionbio(fd, true)?)
}
