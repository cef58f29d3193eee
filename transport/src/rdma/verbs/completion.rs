//! A completion queue with its wake-up channel, and the alarm by which fatal events reach it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::ptr::null_mut;
use std::sync::Arc;

use crate::lock::Mutex;

use super::sys::*;
use super::{Device, Raw, check, set_nonblocking, zeroed};
use crate::fork::CloseOnFork;
use crate::sys::Bell;

/// One work completion. Of a failed one only the id, queue pair and failure mean anything.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Completion(ibv_wc);

impl Default for Completion {
    fn default() -> Self {
        Self(zeroed())
    }
}

impl Completion {
    #[inline]
    pub fn id(&self) -> u64 {
        self.0.wr_id
    }

    #[inline]
    pub fn queue_pair(&self) -> u32 {
        self.0.qp_num
    }

    #[inline]
    pub fn succeeded(&self) -> bool {
        self.0.status == IBV_WC_SUCCESS
    }

    /// Whether this request only failed because its queue pair had failed before.
    pub fn was_flushed(&self) -> bool {
        self.0.status == IBV_WC_WR_FLUSH_ERR
    }

    /// The immediate data and length of the write that used up a receive.
    #[inline]
    pub fn arrival(&self) -> Option<(u32, u32)> {
        // SAFETY: both views of the union are a `u32`.
        let immediate = u32::from_be(unsafe { self.0.__bindgen_anon_1.imm_data });
        (self.0.opcode == IBV_WC_RECV_RDMA_WITH_IMM).then_some((immediate, self.0.byte_len))
    }

    /// The status by its name in verbs.h, with what it usually means.
    #[cold]
    pub fn failure(&self) -> String {
        let (status, vendor) = (self.0.status, self.0.vendor_err);
        let meaning = match status {
            IBV_WC_RETRY_EXC_ERR => {
                "IBV_WC_RETRY_EXC_ERR: the peer's card does not answer. Check the link, and on a \
                 congested fabric raise SPARSEWIRE_IB_TIMEOUT"
            }
            IBV_WC_RNR_RETRY_EXC_ERR => "IBV_WC_RNR_RETRY_EXC_ERR: the peer posts no receives",
            IBV_WC_WR_FLUSH_ERR => "IBV_WC_WR_FLUSH_ERR: the queue pair has failed",
            IBV_WC_REM_ACCESS_ERR => {
                "IBV_WC_REM_ACCESS_ERR: the peer has closed the channel or revoked its grant"
            }
            IBV_WC_REM_INV_REQ_ERR => "IBV_WC_REM_INV_REQ_ERR: the peer's card refused the request",
            IBV_WC_REM_OP_ERR => "IBV_WC_REM_OP_ERR: the peer's card failed",
            IBV_WC_LOC_LEN_ERR => "IBV_WC_LOC_LEN_ERR",
            IBV_WC_LOC_QP_OP_ERR => "IBV_WC_LOC_QP_OP_ERR",
            IBV_WC_LOC_PROT_ERR => "IBV_WC_LOC_PROT_ERR",
            IBV_WC_LOC_ACCESS_ERR => "IBV_WC_LOC_ACCESS_ERR: the peer wrote outside its grant",
            IBV_WC_BAD_RESP_ERR => "IBV_WC_BAD_RESP_ERR",
            IBV_WC_FATAL_ERR => "IBV_WC_FATAL_ERR",
            IBV_WC_RESP_TIMEOUT_ERR => "IBV_WC_RESP_TIMEOUT_ERR",
            IBV_WC_GENERAL_ERR => "IBV_WC_GENERAL_ERR",
            _ => "see ibv_poll_cq(3)",
        };
        format!("completion status {status} (vendor error {vendor:#x}), {meaning}")
    }
}

/// A fatal event, and the queue pair it concerns. Without one it concerns them all.
type Fault = (Option<u32>, &'static str);

/// Carries fatal events from the thread that read them to the one that polls the queue.
pub(super) struct Alarm {
    faults: Mutex<Vec<Fault>>,
    bell: Bell,
}

impl Alarm {
    pub fn raise(&self, queue_pair: Option<u32>, what: &'static str) {
        self.faults.lock().push((queue_pair, what));
        self.bell.ring();
    }
}

struct CompletionChannel {
    raw: Raw<ibv_comp_channel>,
    descriptor: Option<CloseOnFork<RawFd>>,
    device: Arc<Device>,
}

impl Drop for CompletionChannel {
    fn drop(&mut self) {
        self.descriptor = None;
        // SAFETY: the one queue that used the channel is gone.
        unsafe { self.raw.destroy(self.device.calls.ibv_destroy_comp_channel) };
    }
}

pub(crate) struct CompletionQueue {
    pub(super) raw: Raw<ibv_cq>,
    poll: unsafe extern "C" fn(*mut ibv_cq, i32, *mut ibv_wc) -> i32,
    notify: unsafe extern "C" fn(*mut ibv_cq, i32) -> i32,
    alarm: Arc<Alarm>,
    channel: CompletionChannel,
}

impl CompletionQueue {
    pub fn new(device: &Arc<Device>, entries: u32) -> io::Result<Self> {
        let (calls, context) = (&device.calls, device.raw.get());
        let (Some(poll), Some(notify)) = (device.ops().poll_cq, device.ops().req_notify_cq) else {
            return Err(io::Error::other("the provider lacks ibv_poll_cq"));
        };
        let bell = Bell::new().map_err(io::Error::other)?;
        let alarm = Arc::new(Alarm {
            faults: Mutex::default(),
            bell,
        });
        // SAFETY: the context is open.
        let raw = Raw::new("ibv_create_comp_channel", unsafe {
            (calls.ibv_create_comp_channel)(context)
        })?;
        // SAFETY: the channel is alive, and the field does not change.
        let fd = unsafe { (*raw.get()).fd };
        let descriptor = Some(CloseOnFork::new(fd));
        let channel = CompletionChannel {
            raw,
            descriptor,
            device: device.clone(),
        };
        set_nonblocking(fd)?;
        // Spread the interrupts of many queues over the card's vectors.
        // SAFETY: the context is open, and the field does not change.
        let vector = fastrand::i32(0..unsafe { (*context).num_comp_vectors }.max(1));
        // SAFETY: the channel belongs to this context.
        let raw = Raw::new("ibv_create_cq", unsafe {
            (calls.ibv_create_cq)(
                context,
                entries as i32,
                null_mut(),
                channel.raw.get(),
                vector,
            )
        })?;
        device.alarms.lock().insert(raw.get().addr(), alarm.clone());
        Ok(Self {
            raw,
            poll,
            notify,
            alarm,
            channel,
        })
    }

    pub fn device(&self) -> &Arc<Device> {
        &self.channel.device
    }

    /// Fills the start of `batch`, and returns how far.
    #[inline]
    pub fn poll(&self, batch: &mut [Completion]) -> io::Result<usize> {
        // SAFETY: the queue is alive, and `Completion` is a transparent `ibv_wc`.
        let count = unsafe {
            (self.poll)(
                self.raw.get(),
                batch.len() as i32,
                batch.as_mut_ptr().cast(),
            )
        };
        usize::try_from(count)
            .map_err(|_| io::Error::other(format!("ibv_poll_cq returned {count}")))
    }

    /// Makes the next completion wake [`Self::wake_fd`]. Those already queued do not: poll again.
    pub fn arm(&self) -> io::Result<()> {
        // SAFETY: the queue is alive.
        check("ibv_req_notify_cq", unsafe {
            (self.notify)(self.raw.get(), 0)
        })
    }

    /// Readable when [`Self::take_wakeup`] has something.
    pub fn wake_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel is alive, and owns the descriptor.
        unsafe { BorrowedFd::borrow_raw((*self.channel.raw.get()).fd) }
    }

    /// One of these is readable when [`Self::take_faults`] may have something.
    pub fn fault_fds(&self) -> [BorrowedFd<'_>; 2] {
        // SAFETY: the device is open, and owns the descriptor.
        [self.alarm.bell.as_fd(), unsafe {
            BorrowedFd::borrow_raw(self.device().event_fd())
        }]
    }

    /// Reads and acknowledges one wake-up, if one is pending. Each arming gives at most one.
    pub fn take_wakeup(&self) -> bool {
        let calls = &self.device().calls;
        let (mut queue, mut context) = (null_mut(), null_mut());
        // SAFETY: the channel is alive, and the event is for this queue, its only one.
        unsafe {
            let woken =
                (calls.ibv_get_cq_event)(self.channel.raw.get(), &mut queue, &mut context) == 0;
            if woken {
                (calls.ibv_ack_cq_events)(queue, 1);
            }
            woken
        }
    }

    /// The fatal events that have come for this queue and its queue pairs.
    pub fn take_faults(&self) -> Vec<Fault> {
        self.device().dispatch_events();
        self.alarm.bell.silence();
        std::mem::take(&mut self.alarm.faults.lock())
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        if !self.raw.is_inherited() {
            self.device().alarms.lock().remove(&self.raw.get().addr());
        }
        // SAFETY: every queue pair holds its queue, so all are gone. Every event was acknowledged.
        unsafe { self.raw.destroy(self.device().calls.ibv_destroy_cq) };
    }
}
