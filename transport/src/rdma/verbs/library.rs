//! The seam: the table of libibverbs functions that the backend calls, and how it is loaded.
//!
//! The data path (`post_send`, `post_recv`, `poll_cq`, `req_notify_cq`) is not here. Those are
//! inline functions in C, which go through the `ops` of an open device. Tests fill both tables
//! with a simulated card, so everything above this file runs unchanged on it.

use std::ffi::{c_int, c_void};

use super::sys::*;

/// The file that every distribution and vendor stack installs.
pub(crate) const SONAME: &str = "libibverbs.so.1";
/// `IBV_FORK_UNNEEDED`: the kernel copies pinned pages on fork.
pub(super) const FORK_UNNEEDED: c_int = 2;

macro_rules! calls {
    (
        required { $($name:ident($($arg:ty),*) $(-> $ret:ty)?;)* }
        optional { $($new_name:ident($($new_arg:ty),*) -> $new_ret:ty;)* }
    ) => {
        /// The functions of libibverbs, under their C names.
        #[derive(Clone, Copy)]
        pub(crate) struct Calls {
            $(pub $name: unsafe extern "C" fn($($arg),*) $(-> $ret)?,)*
            $(pub $new_name: Option<unsafe extern "C" fn($($new_arg),*) -> $new_ret>,)*
        }

        impl Calls {
            fn find(library: &libloading::Library) -> Result<Self, libloading::Error> {
                // SAFETY: each signature is the one that verbs.h declares under that name.
                unsafe {
                    Ok(Self {
                        $($name: *library.get(stringify!($name).as_bytes())?,)*
                        $($new_name: library.get(stringify!($new_name).as_bytes()).ok().map(|f| *f),)*
                    })
                }
            }
        }
    };
}

calls! {
    required {
        ibv_fork_init() -> c_int;
        ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
        ibv_free_device_list(*mut *mut ibv_device);
        ibv_open_device(*mut ibv_device) -> *mut ibv_context;
        ibv_close_device(*mut ibv_context) -> c_int;
        ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
        ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
        ibv_query_gid(*mut ibv_context, u8, c_int, *mut ibv_gid) -> c_int;
        ibv_query_pkey(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
        ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
        ibv_ack_async_event(*mut ibv_async_event);
        ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
        ibv_dealloc_pd(*mut ibv_pd) -> c_int;
        ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, c_int) -> *mut ibv_mr;
        ibv_dereg_mr(*mut ibv_mr) -> c_int;
        ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
        ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
        ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
        ibv_destroy_cq(*mut ibv_cq) -> c_int;
        ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
        ibv_ack_cq_events(*mut ibv_cq, u32);
        ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
        ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
        ibv_destroy_qp(*mut ibv_qp) -> c_int;
    }
    // Absent before rdma-core 35, 32 and 28.
    optional {
        ibv_is_fork_initialized() -> c_int;
        _ibv_query_gid_table(*mut ibv_context, *mut ibv_gid_entry, usize, u32, usize) -> isize;
        ibv_reg_mr_iova2(*mut ibv_pd, *mut c_void, usize, u64, u32) -> *mut ibv_mr;
    }
}

impl Calls {
    pub fn load(file: &str) -> Result<Self, String> {
        // SAFETY: the initialisers of libibverbs have no preconditions.
        let library = unsafe { libloading::Library::new(file) }.map_err(|error| {
            format!(
                "cannot load libibverbs ({error}). Install rdma-core (Debian: ibverbs-providers)"
            )
        })?;
        let calls = Self::find(&library).map_err(|error| {
            format!("{file} lacks a function ({error}). Install a newer rdma-core")
        })?;
        // The table is copied freely, so the code must stay mapped.
        std::mem::forget(library);
        Ok(calls)
    }

    /// Keeps the provider's own queues out of forked children, on kernels that need it.
    ///
    /// This fails where other code in the process has registered memory already. That code has
    /// then settled the matter, and our own mappings are marked `MADV_DONTFORK` either way.
    pub fn protect_from_fork(&self) {
        // SAFETY: neither function takes arguments or has preconditions.
        unsafe {
            if self
                .ibv_is_fork_initialized
                .is_none_or(|status| status() != FORK_UNNEEDED)
            {
                let code = (self.ibv_fork_init)();
                if code != 0 {
                    tracing::debug!(code, "ibv_fork_init was refused");
                }
            }
        }
    }
}
