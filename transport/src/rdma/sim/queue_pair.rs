//! The simulated calls on queue pairs, and the data path.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::net::Ipv6Addr;

use libc::{EINVAL, ENOMEM, ETIMEDOUT};

use super::calls::{MAX_RD_ATOMIC, enter, identify, make, new_handle, place, refuse};
use super::wire::{QueuePair, Request, World};
use super::{Card, Entered, Rule};
use crate::rdma::verbs::sys::*;
use crate::rdma::verbs::zeroed;

/// What mlx5 keeps in each send slot beside the inline bytes.
const SEND_OVERHEAD_BYTES: u32 = 196;

pub(super) fn send_slot_bytes(cap: ibv_qp_cap) -> u32 {
    (SEND_OVERHEAD_BYTES + cap.max_inline_data).next_multiple_of(64)
}

pub(super) extern "C" fn ibv_create_qp(
    pd: *mut ibv_pd,
    init: *mut ibv_qp_init_attr,
) -> *mut ibv_qp {
    let ((mut world, domain), init) = (enter(pd), place(init));
    let card = world.contexts[&world.domains[&domain]].card;
    let Card {
        max_inline,
        max_qp_wr,
        refuses_queue_pairs,
        ..
    } = world.cards[card];
    let is_within = init.cap.max_send_wr.max(init.cap.max_recv_wr) <= max_qp_wr;
    if !world.require(is_within, Rule::DeviceLimits, "too deep a queue pair")
        || init.cap.max_inline_data > max_inline
        || refuses_queue_pairs
    {
        return refuse(EINVAL);
    }
    let is_alone = world.queue_pairs.values().all(|pair| pair.domain != domain);
    world.require(
        is_alone,
        Rule::Access,
        "two peers share a protection domain",
    );
    assert!(init.qp_type == IBV_QPT_RC && init.send_cq == init.recv_cq && init.sq_sig_all == 0);
    // The grant is whatever the slot has room for, but only what was asked for may be used.
    let cap = init.cap;
    init.cap.max_inline_data = (send_slot_bytes(cap) - SEND_OVERHEAD_BYTES).min(max_inline);
    let qp_num = new_handle(&mut world);
    let pair = make(
        identify(pd).0,
        qp_num,
        ibv_qp {
            pd,
            qp_num,
            send_cq: init.send_cq,
            recv_cq: init.recv_cq,
            ..zeroed()
        },
    );
    let state = QueuePair {
        address: pair.expose_provenance(),
        card,
        domain,
        queue: identify(init.send_cq).1,
        cap,
        attr: zeroed(),
        route: None,
        receives: VecDeque::new(),
        sends: VecDeque::new(),
        freed: 0,
        acknowledged: 0,
        sent: 0,
        unsignalled_run: 0,
        landing: VecDeque::new(),
    };
    world.queue_pairs.insert(qp_num, state);
    pair
}

pub(super) extern "C" fn ibv_modify_qp(
    pair: *mut ibv_qp,
    attr: *mut ibv_qp_attr,
    mask: c_int,
) -> c_int {
    let ((mut world, number), new) = (enter(pair), *place(attr));
    let (card, mut attr) = (world.pair(number).card, world.pair(number).attr);
    let needed = match (attr.qp_state, new.qp_state) {
        (IBV_QPS_RESET, IBV_QPS_INIT) => {
            (attr.port_num, attr.pkey_index, attr.qp_access_flags) =
                (new.port_num, new.pkey_index, new.qp_access_flags);
            let is_usable = world.port(card, new.port_num).is_some_and(|port| {
                port.state == IBV_PORT_ACTIVE && usize::from(new.pkey_index) < port.pkeys.len()
            });
            let is_valid = world.require(
                is_usable,
                Rule::ActivePort,
                "no such active port or partition",
            );
            is_valid.then_some(IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS)
        }
        (IBV_QPS_INIT, IBV_QPS_RTR) if world.cards[card].neighbour_timeouts > 0 => {
            world.cards[card].neighbour_timeouts -= 1;
            return ETIMEDOUT;
        }
        (IBV_QPS_INIT, IBV_QPS_RTR) => {
            (attr.ah_attr, attr.path_mtu, attr.dest_qp_num, attr.rq_psn) =
                (new.ah_attr, new.path_mtu, new.dest_qp_num, new.rq_psn);
            let route = find_route(&world, card, &attr)
                .map_err(|(rule, breach)| world.require(false, rule, breach))
                .ok();
            world.pair(number).route = route;
            let is_within = world.require(
                new.max_dest_rd_atomic <= MAX_RD_ATOMIC,
                Rule::DeviceLimits,
                "rd_atomic",
            );
            let mask = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
            (route.is_some() && is_within)
                .then_some(mask | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)
        }
        (IBV_QPS_RTR, IBV_QPS_RTS) => {
            (attr.sq_psn, attr.timeout, attr.retry_cnt) = (new.sq_psn, new.timeout, new.retry_cnt);
            let is_valid = world.require(
                new.rnr_retry < 7 && new.timeout > 0,
                Rule::ReceiveReady,
                "endless retries",
            ) && world.require(
                new.max_rd_atomic <= MAX_RD_ATOMIC,
                Rule::DeviceLimits,
                "rd_atomic",
            );
            is_valid.then_some(
                IBV_QP_SQ_PSN
                    | IBV_QP_TIMEOUT
                    | IBV_QP_RETRY_CNT
                    | IBV_QP_RNR_RETRY
                    | IBV_QP_MAX_QP_RD_ATOMIC,
            )
        }
        _ => None,
    };
    if needed.is_none_or(|needed| mask as u32 != needed | IBV_QP_STATE) {
        return EINVAL;
    }
    world.pair(number).attr = ibv_qp_attr {
        qp_state: new.qp_state,
        ..attr
    };
    0
}

/// The card and port that an address leads to.
fn find_route(
    world: &World,
    card: usize,
    attr: &ibv_qp_attr,
) -> Result<(usize, u8), (Rule, &'static str)> {
    let (address, here) = (&attr.ah_attr, world.port(card, attr.port_num).unwrap());
    let is_global = address.is_global != 0;
    let source = here.gid(if is_global { address.grh.sgid_index } else { 0 });
    if address.port_num != attr.port_num
        || (!is_global && here.is_ethernet)
        || (is_global && address.grh.hop_limit == 0)
    {
        return Err((
            Rule::Addressing,
            "the wrong port, or RoCE without a global route",
        ));
    }
    let (source, kind) = source.ok_or((Rule::GidIndex, "the GID index is a hole"))?;
    if is_global && here.foreign_gids.contains(&address.grh.sgid_index) {
        return Err((Rule::GidIndex, "the GID is of another network namespace"));
    }
    // SAFETY: both views of the union are plain bytes.
    let target = Ipv6Addr::from(unsafe { address.grh.dgid.raw });
    let ports = world.cards.iter().enumerate().flat_map(|(card, spec)| {
        (1..)
            .zip(&spec.ports)
            .map(move |(number, port)| (card, number, port))
    });
    let found = ports.filter(|(_, _, there)| {
        let has_gid = there
            .gids
            .iter()
            .any(|gid| (gid.1, gid.2) == (target, kind));
        there.is_ethernet == here.is_ethernet
            && (here.is_ethernet || there.lid == address.dlid)
            && (!is_global || has_gid)
    });
    // Each fabric numbers its ports by itself.
    let found = found.min_by_key(|(_, _, there)| there.switch != here.switch);
    let (card, number, there) = found.ok_or((
        Rule::Addressing,
        "no port of this link layer has the address",
    ))?;
    let is_other_subnet = there.gids[0].1.segments()[..4] != source.segments()[..4];
    if !here.is_ethernet && is_global != (here.needs_grh || there.needs_grh || is_other_subnet) {
        return Err((
            Rule::Addressing,
            "a global route is missing, or used within a subnet that routes by LID only",
        ));
    }
    if is_global && source.to_ipv4_mapped().is_some() != target.to_ipv4_mapped().is_some() {
        return Err((Rule::GidIndex, "IPv4 on one side and IPv6 on the other"));
    }
    if attr.path_mtu != here.mtu.min(there.mtu) {
        return Err((Rule::PathMtu, "the path MTU is not the smaller active one"));
    }
    Ok((card, number))
}

pub(super) extern "C" fn ibv_destroy_qp(pair: *mut ibv_qp) -> c_int {
    let (mut world, number) = enter(pair);
    let is_acknowledged = !world.unacknowledged.contains(&pair.addr());
    world.require(
        is_acknowledged,
        Rule::UnacknowledgedEvent,
        "destroying would block for ever",
    );
    world.queue_pairs.remove(&number);
    for context in world.contexts.values_mut() {
        while let Some(index) = context
            .events
            .iter()
            .position(|event| event.1 == pair.addr())
        {
            context.events.remove(index);
            rustix::io::read(&context.bell, &mut [0; 8]).unwrap();
        }
    }
    0
}

pub(super) extern "C" fn post_send(
    pair: *mut ibv_qp,
    request: *mut ibv_send_wr,
    _: *mut *mut ibv_send_wr,
) -> c_int {
    let ((mut world, number), request) = (enter(pair), place(request));
    assert!(
        request.next.is_null()
            && request.num_sge <= 1
            && request.opcode <= IBV_WR_RDMA_WRITE_WITH_IMM
    );
    let entry = (request.num_sge == 1).then(|| *place(request.sg_list));
    let (key, address, len) = entry.map_or((0, 0, 0), |entry| {
        (entry.lkey, entry.addr as usize, entry.length as usize)
    });
    let [is_inline, is_signalled] =
        [IBV_SEND_INLINE, IBV_SEND_SIGNALED].map(|flag| request.send_flags & flag != 0);
    let state = world.pair(number);
    state.unsignalled_run = if is_signalled {
        0
    } else {
        state.unsignalled_run + 1
    };
    let (cap, domain, queue, qp_state) =
        (state.cap, state.domain, state.queue, state.attr.qp_state);
    let (in_use, run) = (state.sends.len() as u32, state.unsignalled_run);
    let source = (len > 0 && !is_inline).then_some((key, address));
    let is_registered = source.is_none_or(|source| world.covers(source, len, domain, 0));
    world.require(
        run < cap.max_send_wr / 2,
        Rule::SendSlots,
        "half the queue went unsignalled",
    );
    if !world.require(
        in_use < cap.max_send_wr,
        Rule::SendSlots,
        "the send queue is full",
    ) {
        return ENOMEM;
    }
    if !(world.require(
        entry.is_none() || len > 0,
        Rule::EmptyEntry,
        "an entry of length 0",
    ) && world.require(
        !is_inline || len <= cap.max_inline_data as usize,
        Rule::InlineLimit,
        "too much inline data",
    ) && world.require(
        is_registered,
        Rule::Access,
        "the source is not in a region of this domain",
    ) && qp_state >= IBV_QPS_RTS)
    {
        return EINVAL;
    }
    // SAFETY: the caller vouches for inline bytes, and a region covers the others. The unions hold
    // integers, in the views that these opcodes use.
    let (bytes, immediate, target) = unsafe {
        let bytes = entry
            .map(|_| std::slice::from_raw_parts(std::ptr::with_exposed_provenance(address), len));
        (
            bytes.unwrap_or_default().to_vec(),
            request.__bindgen_anon_1.imm_data,
            request.wr.rdma,
        )
    };
    let immediate = (request.opcode == IBV_WR_RDMA_WRITE_WITH_IMM).then_some(immediate);
    let target = (target.rkey, target.remote_addr as usize);
    let sends = &mut world.pair(number).sends;
    sends.push_back(Request {
        id: request.wr_id,
        is_signalled,
        immediate,
        source,
        bytes,
        target,
        unanswered_since: None,
    });
    let in_flight = sends.iter().map(|request| request.bytes.len()).sum();
    let counts = &mut world.counts;
    counts.sends += 1;
    counts.inline_sends += u64::from(is_inline);
    counts.peak_bytes_in_flight = counts.peak_bytes_in_flight.max(in_flight);
    counts.largest_write = counts.largest_write.max(len);
    counts.last_source = source.map_or(counts.last_source, |source| source.1);
    counts.last_immediate = immediate.map_or(counts.last_immediate, u32::to_ne_bytes);
    posted(world, number, queue);
    identify(pair).0.work.notify_one();
    0
}

pub(super) extern "C" fn post_recv(
    pair: *mut ibv_qp,
    mut request: *mut ibv_recv_wr,
    _: *mut *mut ibv_recv_wr,
) -> c_int {
    let (mut world, number) = enter(pair);
    world.counts.receive_calls += 1;
    while !request.is_null() {
        let state = world.pair(number);
        let landing = state
            .landing
            .iter()
            .filter(|write| write.uses_receive())
            .count();
        let (is_bound, queue) = (state.attr.qp_state != IBV_QPS_RESET, state.queue);
        let (held, depth) = (
            state.receives.len() + landing,
            state.cap.max_recv_wr as usize,
        );
        // A receive keeps its slot until its completion is polled.
        let unpolled = world
            .queue(queue)
            .entries
            .iter()
            .filter(|(entry, sends)| entry.qp_num == number && sends.is_none())
            .count();
        if !world.require(
            is_bound && held + unpolled < depth,
            Rule::ReceiveReady,
            "the receive queue is full or reset",
        ) {
            return ENOMEM;
        }
        world.pair(number).receives.push_back(place(request).wr_id);
        request = place(request).next;
    }
    let queue = world.pair(number).queue;
    posted(world, number, queue);
    0
}

fn posted(mut world: Entered<'_>, number: u32, queue: u32) {
    world.check_headroom(queue);
    if world.pair(number).attr.qp_state == IBV_QPS_ERR {
        world.fail(number, IBV_WC_WR_FLUSH_ERR);
    }
    world.idle();
}

pub(super) extern "C" fn poll_cq(queue: *mut ibv_cq, room: c_int, batch: *mut ibv_wc) -> c_int {
    let (mut world, handle) = enter(queue);
    world.idle();
    let mut count = 0;
    while count < room && !world.queue(handle).is_dead {
        let Some((completion, sends)) = world.queue(handle).entries.pop_front() else {
            break;
        };
        world.free_slots(completion.qp_num, sends.unwrap_or(0));
        *place(batch.wrapping_add(count as usize)) = completion;
        count += 1;
    }
    count
}

pub(super) extern "C" fn req_notify_cq(queue: *mut ibv_cq, _: c_int) -> c_int {
    let (mut world, handle) = enter(queue);
    // What completes just before the queue is armed wakes nobody.
    world.idle();
    world.queue(handle).is_armed = true;
    0
}
