//! A reliable connected queue pair that sends with RDMA writes only.

use std::io;
use std::net::Ipv6Addr;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::sys::*;
use super::{CompletionQueue, Domain, Raw, Region, check, zeroed};

/// Inline sizes to ask for, in turn. No call tells a card's limit, and asking for more fails.
/// 220 bytes fill the four basic blocks of an mlx5 write request. That card then grants 252, which
/// would take a fifth, so no more is used than was asked for.
const INLINE_BYTES: [u32; 6] = [220, 128, 96, 48, 16, 0];
/// Receives posted by one call.
const RECEIVE_CHAIN: usize = 32;
const RETRY_COUNT: u8 = 7;
/// Soft-RoCE takes a retry count of 7 as "for ever", and would never report a dead link.
const SOFTWARE_RETRY_COUNT: u8 = 6;
/// Credit ensures that a receive is always posted, so a miss is a broken peer. 7 would mean for ever.
const RNR_RETRY_COUNT: u8 = 6;
/// 0.64 ms.
const MIN_RNR_TIMER: u8 = 12;
/// The mean pause before the kernel is asked again to resolve a neighbour.
const RESOLVE_PAUSE: Duration = Duration::from_millis(100);

/// How to reach the peer's queue pair.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Path {
    pub port: u8,
    pub mtu_bytes: u32,
    pub peer_lid: u16,
    /// Our GID index and the peer's GID, where packets need a global route header.
    pub global: Option<(u8, Ipv6Addr)>,
    pub service_level: u8,
    pub traffic_class: u8,
    pub timeout: u8,
    pub peer_queue_pair: u32,
    pub peer_sequence: u32,
    pub own_sequence: u32,
}

/// Where a write takes its bytes from.
#[derive(Clone, Copy)]
pub(crate) struct Source<'a> {
    pub region: &'a Region,
    pub offset: usize,
    pub len: usize,
}

/// One RDMA write. Unless it is inline, the card may read the source until it completes.
pub(crate) struct Write<'a> {
    pub id: u64,
    pub source: Source<'a>,
    pub remote_address: u64,
    pub remote_key: u32,
    /// With this, the write uses up one of the peer's receives and shows in its completion queue.
    pub immediate: Option<u32>,
    pub signalled: bool,
}

pub(crate) struct QueuePair {
    raw: Raw<ibv_qp>,
    post_send: unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> i32,
    post_recv: unsafe extern "C" fn(*mut ibv_qp, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> i32,
    pub number: u32,
    /// What was both asked for and granted.
    pub inline_bytes: usize,
    domain: Arc<Domain>,
    _completions: Arc<CompletionQueue>,
}

impl QueuePair {
    /// A queue pair with room for `depth` requests each way, all completing on `completions`.
    pub fn new(
        domain: &Arc<Domain>,
        completions: &Arc<CompletionQueue>,
        depth: u32,
    ) -> io::Result<Self> {
        let device = &domain.device;
        let (Some(post_send), Some(post_recv)) = (device.ops().post_send, device.ops().post_recv)
        else {
            return Err(io::Error::other("the provider lacks ibv_post_send"));
        };
        let create = |inline_bytes| {
            let mut attr: ibv_qp_init_attr = zeroed();
            (attr.send_cq, attr.recv_cq) = (completions.raw.get(), completions.raw.get());
            attr.qp_type = IBV_QPT_RC;
            attr.cap = ibv_qp_cap {
                max_send_wr: depth,
                max_recv_wr: depth,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: inline_bytes,
            };
            // SAFETY: the domain and the queue are alive, and the result keeps them so.
            let raw = Raw::new("ibv_create_qp", unsafe {
                (device.calls.ibv_create_qp)(domain.raw.get(), &mut attr)
            });
            raw.map(|raw| (raw, attr.cap.max_inline_data.min(inline_bytes)))
        };
        let [first, smaller @ ..] = INLINE_BYTES;
        let (raw, inline_bytes) = smaller.into_iter().fold(create(first), |result, size| {
            result.or_else(|_| create(size))
        })?;
        device.queue_pairs.fetch_add(1, Ordering::Relaxed);
        Ok(Self {
            // SAFETY: the queue pair is alive, and the field does not change.
            number: unsafe { (*raw.get()).qp_num },
            raw,
            post_send,
            post_recv,
            inline_bytes: inline_bytes as usize,
            domain: domain.clone(),
            _completions: completions.clone(),
        })
    }

    fn modify(&self, call: &str, attr: &mut ibv_qp_attr, mask: ibv_qp_attr_mask) -> io::Result<()> {
        let modify = self.domain.device.calls.ibv_modify_qp;
        // SAFETY: the queue pair is alive.
        check(call, unsafe {
            modify(self.raw.get(), attr, (IBV_QP_STATE | mask) as i32)
        })
    }

    /// Ties the queue pair to a port and partition. After this it accepts receives.
    pub fn bind(&self, port: u8, pkey_index: u16) -> io::Result<()> {
        let mut attr: ibv_qp_attr = zeroed();
        (attr.qp_state, attr.port_num, attr.pkey_index) = (IBV_QPS_INIT, port, pkey_index);
        attr.qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
        self.modify(
            "ibv_modify_qp to INIT",
            &mut attr,
            IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS,
        )
    }

    /// Readies the queue pair to receive and to send.
    ///
    /// On RoCE the kernel first resolves the peer's MAC address, which can time out while a large job
    /// starts. That leaves the queue pair as it was, and is tried again until `deadline`.
    pub fn connect(&self, path: &Path, deadline: Instant) -> io::Result<()> {
        let mut attr: ibv_qp_attr = zeroed();
        attr.qp_state = IBV_QPS_RTR;
        attr.path_mtu = (path.mtu_bytes / 128).ilog2();
        (attr.dest_qp_num, attr.rq_psn) = (path.peer_queue_pair, path.peer_sequence);
        attr.min_rnr_timer = MIN_RNR_TIMER;
        attr.max_dest_rd_atomic = self.domain.device.rd_atomic;
        let route = &mut attr.ah_attr;
        (route.port_num, route.dlid, route.sl) = (path.port, path.peer_lid, path.service_level);
        if let Some((gid_index, peer_gid)) = path.global {
            route.is_global = 1;
            route.grh.dgid = ibv_gid {
                raw: peer_gid.octets(),
            };
            (route.grh.sgid_index, route.grh.traffic_class) = (gid_index, path.traffic_class);
            route.grh.hop_limit = u8::MAX;
        }
        let mask = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        let mask = mask | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
        while let Err(error) = self.modify("ibv_modify_qp to RTR", &mut attr, mask) {
            // Those that timed out together must not all come back together.
            let pause = RESOLVE_PAUSE.mul_f64(0.5 + fastrand::f64());
            if error.kind() != io::ErrorKind::TimedOut || Instant::now() + pause >= deadline {
                return Err(error);
            }
            std::thread::sleep(pause);
        }

        let mut attr: ibv_qp_attr = zeroed();
        (attr.qp_state, attr.sq_psn, attr.timeout) = (IBV_QPS_RTS, path.own_sequence, path.timeout);
        attr.retry_cnt = if self.domain.device.is_software {
            SOFTWARE_RETRY_COUNT
        } else {
            RETRY_COUNT
        };
        attr.rnr_retry = RNR_RETRY_COUNT;
        attr.max_rd_atomic = self.domain.device.rd_atomic;
        let mask = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        self.modify(
            "ibv_modify_qp to RTS",
            &mut attr,
            mask | IBV_QP_MAX_QP_RD_ATOMIC,
        )
    }

    /// Posts `count` receives. They have no buffer: a write says itself where its bytes go.
    pub fn post_receives(&self, id: u64, mut count: usize) -> io::Result<()> {
        let mut chain = [ibv_recv_wr {
            wr_id: id,
            ..zeroed()
        }; RECEIVE_CHAIN];
        let first = chain.as_mut_ptr();
        while count > 0 {
            let len = count.min(RECEIVE_CHAIN);
            // SAFETY: all the pointers stay inside `chain`, and the queue pair is alive.
            check("ibv_post_recv", unsafe {
                for index in 0..len {
                    (*first.add(index)).next = if index + 1 < len {
                        first.add(index + 1)
                    } else {
                        null_mut()
                    };
                }
                (self.post_recv)(self.raw.get(), first, &mut null_mut())
            })?;
            count -= len;
        }
        Ok(())
    }

    /// Posts one write, inline if it fits.
    #[inline]
    pub fn post(&self, write: &Write<'_>) -> io::Result<()> {
        let Source {
            region,
            offset,
            len,
        } = write.source;
        assert!(
            offset <= region.len() && len <= region.len() - offset,
            "a write outside its region"
        );
        let mut entry = ibv_sge {
            addr: region.address() + offset as u64,
            length: len as u32,
            lkey: region.local_key,
        };
        let mut request: ibv_send_wr = zeroed();
        request.wr_id = write.id;
        // To some cards an entry of length 0 means 2 GiB.
        if len > 0 {
            (request.sg_list, request.num_sge) = (&raw mut entry, 1);
            if len <= self.inline_bytes {
                request.send_flags = IBV_SEND_INLINE;
            }
        }
        if write.signalled {
            request.send_flags |= IBV_SEND_SIGNALED;
        }
        request.opcode = if write.immediate.is_some() {
            IBV_WR_RDMA_WRITE_WITH_IMM
        } else {
            IBV_WR_RDMA_WRITE
        };
        request.__bindgen_anon_1.imm_data = write.immediate.unwrap_or(0).to_be();
        request.wr.rdma.remote_addr = write.remote_address;
        request.wr.rdma.rkey = write.remote_key;
        // SAFETY: the queue pair is alive, and the entry lies in mapped memory. If the region goes
        // before the card has read it, the request fails; no freed memory is touched.
        check("ibv_post_send", unsafe {
            (self.post_send)(self.raw.get(), &mut request, &mut null_mut())
        })
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: this is the only handle.
        unsafe { self.raw.destroy(self.domain.device.calls.ibv_destroy_qp) };
        self.domain
            .device
            .queue_pairs
            .fetch_sub(1, Ordering::Relaxed);
    }
}
