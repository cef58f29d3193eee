//! The functions of libibverbs, as the simulated card implements and polices them.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ffi::{c_char, c_int, c_void};
use std::net::Ipv6Addr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::ptr::null_mut;

use libc::{EAGAIN, EBUSY, EINVAL};
use rustix::event::{EventfdFlags, eventfd};

use super::memory::*;
use super::queue_pair::*;
use super::wire::{Channel, Context, Queue, World};
use super::{Card, Entered, Rule, Shared};
use crate::rdma::verbs::sys::*;
use crate::rdma::verbs::{Calls, zeroed};

const GID_TABLE_LEN: c_int = 256;
pub(super) const MAX_RD_ATOMIC: u8 = 4;

/// A C object, followed by what the card needs to find its state.
#[repr(C)]
struct Object<T> {
    public: T,
    shared: &'static Shared,
    handle: u32,
}

/// Locks the card that made `object`, and returns the object's handle.
pub(super) fn enter<T>(object: *mut T) -> (Entered<'static>, u32) {
    let (shared, handle) = identify(object);
    (shared.enter(), handle)
}

pub(super) fn identify<T>(object: *mut T) -> (&'static Shared, u32) {
    let object = object.cast::<Object<T>>();
    // SAFETY: callers pass only what `make` returned, and that is never freed.
    unsafe { ((*object).shared, (*object).handle) }
}

pub(super) fn make<T>(shared: &'static Shared, handle: u32, public: T) -> *mut T {
    Box::into_raw(Box::new(Object {
        public,
        shared,
        handle,
    }))
    .cast()
}

pub(super) fn new_handle(world: &mut World) -> u32 {
    world.last_handle += 1;
    world.last_handle
}

/// The place that an argument points to.
pub(super) fn place<'a, T>(pointer: *mut T) -> &'a mut T {
    // SAFETY: the verbs interface requires a valid pointer that is the callee's for the call.
    unsafe { &mut *pointer }
}

pub(super) fn refuse<T>(code: c_int) -> *mut T {
    // SAFETY: `errno` is this thread's.
    unsafe { *libc::__errno_location() = code };
    null_mut()
}

fn new_bell() -> OwnedFd {
    eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::SEMAPHORE).unwrap()
}

thread_local! {
    /// The devices that this thread's next `ibv_get_device_list` returns.
    static LIST: RefCell<Vec<*mut ibv_device>> = const { RefCell::new(Vec::new()) };
}

/// Adds `cards` to the fabric, and returns a library that lists them once, on this thread.
pub(super) fn install(shared: &'static Shared, cards: &[Card], sysfs: &Path) -> Calls {
    let mut world = shared.enter();
    let devices = cards.iter().map(|card| {
        let folder = sysfs.join(world.cards.len().to_string());
        let write = |file: String, text: &str| {
            std::fs::create_dir_all(folder.join(&file).parent().unwrap()).unwrap();
            std::fs::write(folder.join(file), text).unwrap();
        };
        write(
            "device/local_cpulist".into(),
            if card.is_far {
                "5000-5003\n"
            } else {
                "0,1-1023\n"
            },
        );
        for (number, port) in (1..).zip(&card.ports) {
            for &(index, _, kind) in &port.gids {
                let kind = if kind == IBV_GID_TYPE_ROCE_V2 {
                    "RoCE v2\n"
                } else {
                    "IB/RoCE v1\n"
                };
                write(format!("ports/{number}/gid_attrs/types/{index}"), kind);
            }
        }
        let mut device: ibv_device = zeroed();
        let copy = |to: &mut [c_char], text: &str| {
            to.iter_mut()
                .zip(text.bytes())
                .for_each(|(to, byte)| *to = byte as c_char)
        };
        copy(&mut device.name, &card.name);
        copy(&mut device.ibdev_path, folder.to_str().unwrap());
        world.cards.push(card.clone());
        make(shared, world.cards.len() as u32 - 1, device)
    });
    LIST.set(devices.collect());
    let is_new = cards.iter().all(|card| card.has_new_library);
    Calls {
        ibv_fork_init,
        ibv_get_device_list,
        ibv_free_device_list,
        ibv_open_device,
        ibv_close_device,
        ibv_query_device,
        ibv_query_port,
        ibv_query_gid,
        ibv_query_pkey,
        ibv_get_async_event,
        ibv_ack_async_event,
        ibv_alloc_pd,
        ibv_dealloc_pd,
        ibv_reg_mr,
        ibv_dereg_mr,
        ibv_create_comp_channel,
        ibv_destroy_comp_channel,
        ibv_create_cq,
        ibv_destroy_cq,
        ibv_get_cq_event,
        ibv_ack_cq_events,
        ibv_create_qp,
        ibv_modify_qp,
        ibv_destroy_qp,
        ibv_is_fork_initialized: None,
        _ibv_query_gid_table: is_new.then_some(query_gid_table),
        ibv_reg_mr_iova2: is_new.then_some(ibv_reg_mr_iova2),
    }
}

extern "C" fn ibv_fork_init() -> c_int {
    0
}

extern "C" fn ibv_get_device_list(count: *mut c_int) -> *mut *mut ibv_device {
    let list = LIST.take().leak();
    *place(count) = list.len() as c_int;
    list.as_mut_ptr()
}

extern "C" fn ibv_free_device_list(_: *mut *mut ibv_device) {}

extern "C" fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context {
    let (mut world, card) = enter(device);
    let (handle, bell) = (new_handle(&mut world), new_bell());
    let mut context = ibv_context {
        device,
        cmd_fd: -1,
        async_fd: bell.as_raw_fd(),
        num_comp_vectors: 4,
        ..zeroed()
    };
    context.ops.post_send = Some(post_send);
    context.ops.post_recv = Some(post_recv);
    context.ops.poll_cq = Some(poll_cq);
    context.ops.req_notify_cq = Some(req_notify_cq);
    world.contexts.insert(
        handle,
        Context {
            card: card as usize,
            bell,
            events: VecDeque::new(),
        },
    );
    make(identify(device).0, handle, context)
}

extern "C" fn ibv_close_device(context: *mut ibv_context) -> c_int {
    let (mut world, handle) = enter(context);
    let is_used = world.domains.values().any(|&owner| owner == handle)
        || world
            .channels
            .values()
            .any(|channel| channel.context == handle);
    destroy(&mut world, is_used, |world| {
        drop(world.contexts.remove(&handle))
    })
}

pub(super) fn destroy(world: &mut World, is_used: bool, remove: impl FnOnce(&mut World)) -> c_int {
    if !world.require(
        !is_used,
        Rule::DestroyOrder,
        "an object was destroyed while in use",
    ) {
        return EBUSY;
    }
    remove(world);
    0
}

pub(super) fn card_of(context: *mut ibv_context) -> Card {
    let (world, handle) = enter(context);
    world.cards[world.contexts[&handle].card].clone()
}

extern "C" fn ibv_query_device(context: *mut ibv_context, attr: *mut ibv_device_attr) -> c_int {
    let (card, attr) = (card_of(context), place(attr));
    (attr.max_qp_wr, attr.max_cqe) = (card.max_qp_wr as c_int, card.max_cqe as c_int);
    (attr.max_qp_rd_atom, attr.max_qp_init_rd_atom) = (MAX_RD_ATOMIC.into(), MAX_RD_ATOMIC.into());
    (attr.vendor_id, attr.phys_port_cnt) = (1, card.ports.len() as u8);
    0
}

extern "C" fn ibv_query_port(
    context: *mut ibv_context,
    number: u8,
    attr: *mut ibv_port_attr,
) -> c_int {
    let (port, attr) = (
        &card_of(context).ports[usize::from(number) - 1],
        place(attr),
    );
    (attr.state, attr.lid, attr.max_mtu, attr.active_mtu) =
        (port.state, port.lid, IBV_MTU_4096, port.mtu);
    attr.sm_lid = port.manager_lid;
    (attr.active_width, attr.active_speed) = match port.rate_gbps {
        25 => (1, 32),
        100 => (16, 64),
        200 => (2, 64),
        400 => (2, 128),
        other => panic!("no link runs at {other} Gb/s"),
    };
    (attr.gid_tbl_len, attr.pkey_tbl_len) = (GID_TABLE_LEN, port.pkeys.len() as u16);
    attr.link_layer = if port.is_ethernet {
        IBV_LINK_LAYER_ETHERNET
    } else {
        IBV_LINK_LAYER_INFINIBAND
    } as u8;
    attr.flags = if port.needs_grh {
        IB_UVERBS_QPF_GRH_REQUIRED as u8
    } else {
        0
    };
    0
}

extern "C" fn ibv_query_gid(
    context: *mut ibv_context,
    number: u8,
    index: c_int,
    gid: *mut ibv_gid,
) -> c_int {
    let (world, handle) = enter(context);
    let port = world.port(world.contexts[&handle].card, number).unwrap();
    let empty = Ipv6Addr::new(if index % 2 == 0 { 0xfe80 } else { 0 }, 0, 0, 0, 0, 0, 0, 0);
    *place(gid) = ibv_gid {
        raw: port.gid(index as u8).map_or(empty, |gid| gid.0).octets(),
    };
    0
}

extern "C" fn query_gid_table(
    context: *mut ibv_context,
    entries: *mut ibv_gid_entry,
    room: usize,
    _: u32,
    _: usize,
) -> isize {
    let mut count = 0;
    for (port_num, port) in (1..).zip(card_of(context).ports) {
        for (index, address, gid_type) in port.gids {
            if count == room {
                return -EINVAL as isize;
            }
            let gid = ibv_gid {
                raw: address.octets(),
            };
            *place(entries.wrapping_add(count)) = ibv_gid_entry {
                gid,
                gid_index: index.into(),
                port_num,
                gid_type,
                ndev_ifindex: 0,
            };
            count += 1;
        }
    }
    count as isize
}

extern "C" fn ibv_query_pkey(
    context: *mut ibv_context,
    number: u8,
    index: c_int,
    key: *mut u16,
) -> c_int {
    *place(key) = card_of(context).ports[usize::from(number) - 1].pkeys[index as usize].to_be();
    0
}

thread_local! {
    /// The card whose event this thread read last. An event of a device names no object.
    static EVENT_SOURCE: std::cell::Cell<Option<&'static Shared>> = const { std::cell::Cell::new(None) };
}

extern "C" fn ibv_get_async_event(context: *mut ibv_context, event: *mut ibv_async_event) -> c_int {
    let (mut world, handle) = enter(context);
    let state = world.contexts.get_mut(&handle).unwrap();
    let Some((event_type, address)) = state.events.pop_front() else {
        return no_event(&state.bell);
    };
    rustix::io::read(&state.bell, &mut [0; 8]).unwrap();
    world.unacknowledged.push(address);
    EVENT_SOURCE.set(Some(identify(context).0));
    (place(event).event_type, place(event).element.qp) =
        (event_type, std::ptr::with_exposed_provenance_mut(address));
    0
}

fn no_event(bell: &OwnedFd) -> c_int {
    let flags = rustix::fs::fcntl_getfl(bell).unwrap();
    assert!(
        flags.contains(rustix::fs::OFlags::NONBLOCK),
        "this read would block for ever"
    );
    refuse::<()>(EAGAIN);
    -1
}

extern "C" fn ibv_ack_async_event(event: *mut ibv_async_event) {
    // SAFETY: `ibv_get_async_event` set this view of the union.
    let address = unsafe { place(event).element.qp }.addr();
    let mut world = EVENT_SOURCE.get().unwrap().enter();
    let index = world
        .unacknowledged
        .iter()
        .position(|&other| other == address)
        .unwrap();
    world.unacknowledged.remove(index);
}

extern "C" fn ibv_create_comp_channel(context: *mut ibv_context) -> *mut ibv_comp_channel {
    let (mut world, owner) = enter(context);
    let (handle, bell) = (new_handle(&mut world), new_bell());
    let channel = ibv_comp_channel {
        context,
        fd: bell.as_raw_fd(),
        refcnt: 0,
    };
    world.channels.insert(
        handle,
        Channel {
            context: owner,
            bell,
            events: VecDeque::new(),
        },
    );
    make(identify(context).0, handle, channel)
}

extern "C" fn ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int {
    let (mut world, handle) = enter(channel);
    let is_used = world.queues.values().any(|queue| queue.channel == handle);
    destroy(&mut world, is_used, |world| {
        drop(world.channels.remove(&handle))
    })
}

extern "C" fn ibv_create_cq(
    context: *mut ibv_context,
    cqe: c_int,
    _: *mut c_void,
    channel: *mut ibv_comp_channel,
    vector: c_int,
) -> *mut ibv_cq {
    let max_cqe = card_of(context).max_cqe as c_int;
    let (mut world, owner) = enter(context);
    if !world.require(
        (1..=max_cqe).contains(&cqe) && vector < 4,
        Rule::DeviceLimits,
        "too large a completion queue",
    ) {
        return refuse(EINVAL);
    }
    let handle = new_handle(&mut world);
    let queue = make(
        identify(context).0,
        handle,
        ibv_cq {
            context,
            channel,
            cqe,
            ..zeroed()
        },
    );
    let state = Queue {
        address: queue.expose_provenance(),
        context: owner,
        channel: identify(channel).1,
        capacity: cqe as usize,
        entries: VecDeque::new(),
        is_armed: false,
        is_dead: false,
        unacknowledged: 0,
    };
    world.queues.insert(handle, state);
    queue
}

extern "C" fn ibv_destroy_cq(queue: *mut ibv_cq) -> c_int {
    let (mut world, handle) = enter(queue);
    let is_acknowledged =
        world.queue(handle).unacknowledged == 0 && !world.unacknowledged.contains(&queue.addr());
    world.require(
        is_acknowledged,
        Rule::UnacknowledgedEvent,
        "destroying would block for ever",
    );
    let is_used = world.queue_pairs.values().any(|pair| pair.queue == handle);
    destroy(&mut world, is_used, |world| {
        drop(world.queues.remove(&handle))
    })
}

extern "C" fn ibv_get_cq_event(
    channel: *mut ibv_comp_channel,
    queue: *mut *mut ibv_cq,
    _: *mut *mut c_void,
) -> c_int {
    let (mut world, handle) = enter(channel);
    let channel = world.channels.get_mut(&handle).unwrap();
    let Some(handle) = channel.events.pop_front() else {
        return no_event(&channel.bell);
    };
    rustix::io::read(&channel.bell, &mut [0; 8]).unwrap();
    world.queue(handle).unacknowledged += 1;
    *place(queue) = std::ptr::with_exposed_provenance_mut(world.queue(handle).address);
    0
}

extern "C" fn ibv_ack_cq_events(queue: *mut ibv_cq, count: u32) {
    let (mut world, handle) = enter(queue);
    world.queue(handle).unacknowledged -= count;
}
