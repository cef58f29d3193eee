//! The simulated calls on protection domains and regions.

use std::ffi::{c_int, c_void};

use libc::{EINVAL, EOPNOTSUPP};

use super::Rule;
use super::calls::{card_of, destroy, enter, identify, make, new_handle, place, refuse};
use super::wire::Region;
use crate::rdma::verbs::sys::*;
use crate::rdma::verbs::zeroed;

pub(super) extern "C" fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
    let (mut world, owner) = enter(context);
    let handle = new_handle(&mut world);
    world.domains.insert(handle, owner);
    make(identify(context).0, handle, ibv_pd { context, handle })
}

pub(super) extern "C" fn ibv_dealloc_pd(domain: *mut ibv_pd) -> c_int {
    let (mut world, handle) = enter(domain);
    let is_used = world.regions.values().any(|region| region.domain == handle)
        || world.queue_pairs.values().any(|pair| pair.domain == handle);
    destroy(&mut world, is_used, |world| {
        world.domains.retain(|&other, _| other != handle)
    })
}

pub(super) extern "C" fn ibv_reg_mr(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    access: c_int,
) -> *mut ibv_mr {
    let is_plain = access as u32 & IBV_ACCESS_RELAXED_ORDERING == 0;
    if !enter(pd)
        .0
        .require(is_plain, Rule::Access, "an optional flag in the old call")
    {
        return refuse(EINVAL);
    }
    register(pd, addr, length, access as u32)
}

pub(super) extern "C" fn ibv_reg_mr_iova2(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    access: u32,
) -> *mut ibv_mr {
    assert_eq!(iova, addr.addr() as u64);
    let is_relaxed = access & IBV_ACCESS_RELAXED_ORDERING != 0;
    if is_relaxed && card_of(place(pd).context).refuses_relaxed_ordering {
        return refuse(EOPNOTSUPP);
    }
    register(pd, addr, length, access)
}

fn register(pd: *mut ibv_pd, addr: *mut c_void, length: usize, access: u32) -> *mut ibv_mr {
    let (mut world, domain) = enter(pd);
    let is_valid = access & IBV_ACCESS_REMOTE_WRITE == 0 || access & IBV_ACCESS_LOCAL_WRITE != 0;
    if !world.require(
        is_valid && length > 0,
        Rule::Access,
        "an empty region, or remote write without local write",
    ) {
        return refuse(EINVAL);
    }
    let (handle, start) = (new_handle(&mut world), addr.expose_provenance());
    world.counts.registrations += 1;
    world.counts.relaxed_registrations += u64::from(access & IBV_ACCESS_RELAXED_ORDERING != 0);
    world.regions.insert(
        handle,
        Region {
            domain,
            range: start..start + length,
            access,
        },
    );
    make(
        identify(pd).0,
        handle,
        ibv_mr {
            pd,
            addr,
            length,
            lkey: handle,
            rkey: handle,
            ..zeroed()
        },
    )
}

pub(super) extern "C" fn ibv_dereg_mr(region: *mut ibv_mr) -> c_int {
    let (mut world, key) = enter(region);
    let page = place(region)
        .addr
        .map_addr(|address| address & !(rustix::param::page_size() - 1));
    // SAFETY: this only asks whether the page is mapped.
    let is_mapped = unsafe { libc::mincore(page, 1, &mut 0) } == 0;
    if !world.require(
        is_mapped,
        Rule::DestroyOrder,
        "memory was unmapped while registered",
    ) {
        return EINVAL;
    }
    for number in world.queue_pairs.keys().copied().collect::<Vec<_>>() {
        while world
            .pair(number)
            .landing
            .iter()
            .any(|write| write.key == key)
        {
            world.land(number);
        }
        let pair = world.pair(number);
        let is_read = pair
            .sends
            .iter()
            .any(|request| request.source.is_some_and(|source| source.0 == key));
        let is_in_use = is_read && pair.attr.qp_state != IBV_QPS_ERR;
        world.require(
            !is_in_use,
            Rule::BufferReuse,
            "a region was deregistered before its completion",
        );
    }
    world.regions.remove(&key);
    0
}
