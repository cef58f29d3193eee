//! An open device: its limits, ports and GID tables, and its asynchronous events.

use std::collections::HashMap;
use std::ffi::{CStr, c_char};
use std::io;
use std::net::Ipv6Addr;
use std::os::fd::RawFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::lock::Mutex;
use rustix::thread::CpuSet;
use serde::{Deserialize, Serialize};

use super::completion::Alarm;
use super::sys::*;
use super::{Calls, Raw, check, set_nonblocking, zeroed};
use crate::fork::CloseOnFork;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LinkLayer {
    InfiniBand,
    Ethernet,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum GidKind {
    InfiniBand,
    RoceV1,
    RoceV2,
}

impl GidKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::InfiniBand => "InfiniBand",
            Self::RoceV1 => "RoCE v1",
            Self::RoceV2 => "RoCE v2",
        }
    }
}

/// A filled entry of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Gid {
    pub index: u8,
    pub address: Ipv6Addr,
    pub kind: GidKind,
}

/// A port as it is at the moment of asking.
#[derive(Clone, Debug)]
pub(crate) struct Port {
    pub number: u8,
    pub state: ibv_port_state,
    pub link_layer: LinkLayer,
    pub lid: u16,
    /// The LID of the subnet manager.
    pub manager_lid: u16,
    /// 0 if the driver does not tell.
    pub rate_mbps: u32,
    pub mtu_bytes: u32,
    pub needs_grh: bool,
    pub gids: Vec<Gid>,
    pkey_count: u16,
}

impl Port {
    pub fn state_name(&self) -> &'static str {
        match self.state {
            IBV_PORT_DOWN => "down",
            IBV_PORT_INIT => "init",
            IBV_PORT_ARMED => "armed",
            IBV_PORT_ACTIVE | IBV_PORT_ACTIVE_DEFER => "active",
            _ => "unknown",
        }
    }

    pub fn is_active(&self) -> bool {
        matches!(self.state, IBV_PORT_ACTIVE | IBV_PORT_ACTIVE_DEFER)
    }
}

/// A device that libibverbs lists, and the outcome of opening it.
pub(crate) struct Listed {
    pub name: String,
    pub opened: io::Result<Arc<Device>>,
}

pub(crate) struct Device {
    pub(super) calls: Calls,
    pub(super) raw: Raw<ibv_context>,
    /// Whom to tell of an event, by the address of the completion queue.
    pub(super) alarms: Mutex<HashMap<usize, Arc<Alarm>>>,
    /// The descriptors of the context, which a forked child must not keep open.
    descriptors: Vec<CloseOnFork<RawFd>>,
    pub(super) pinned_bytes: AtomicUsize,
    pub(super) queue_pairs: AtomicUsize,
    sysfs: PathBuf,
    pub name: String,
    pub numa_node: Option<u32>,
    pub port_count: u8,
    pub max_queue_depth: u32,
    pub max_completions: u32,
    pub(super) is_software: bool,
    /// Nothing reads or does atomics, but 1 is the depth that every driver is tested with.
    pub(super) rd_atomic: u8,
}

impl Device {
    /// Lists the host's devices, and opens them.
    pub fn list(calls: Calls) -> io::Result<Vec<Listed>> {
        calls.protect_from_fork();
        let mut count = 0;
        // SAFETY: `count` is a valid place for the length.
        let list = match Raw::new("ibv_get_device_list", unsafe {
            (calls.ibv_get_device_list)(&mut count)
        }) {
            Ok(list) => list,
            // The kernel has no RDMA support loaded.
            Err(error) if error.kind() == io::ErrorKind::Unsupported => return Ok(Vec::new()),
            Err(error) => return Err(error),
        };
        let listed = (0..count as usize).map(|index| {
            // SAFETY: the list holds `count` devices, and is freed only below.
            let device = unsafe { *list.get().add(index) };
            // SAFETY: as above. The library never changes a device's name.
            let name = text(unsafe { &(*device).name });
            // SAFETY: as above.
            let opened = unsafe { Self::open(calls, device) }.map(Arc::new);
            Listed { name, opened }
        });
        let listed = listed.collect();
        // SAFETY: opened devices stay valid without the list.
        unsafe { (calls.ibv_free_device_list)(list.get()) };
        Ok(listed)
    }

    /// # Safety
    /// `device` is in a list that has not been freed.
    unsafe fn open(calls: Calls, device: *mut ibv_device) -> io::Result<Self> {
        // SAFETY: the caller's promise.
        let ibv_device {
            name,
            ibdev_path,
            transport_type,
            ..
        } = unsafe { *device };
        if transport_type != IBV_TRANSPORT_IB {
            return Err(io::Error::other("it is neither InfiniBand nor RoCE"));
        }
        let sysfs = PathBuf::from(text(&ibdev_path));
        let numa_node = std::fs::read_to_string(sysfs.join("device/numa_node")).ok();
        let mut this = Self {
            calls,
            // SAFETY: the caller's promise.
            raw: Raw::new("ibv_open_device", unsafe {
                (calls.ibv_open_device)(device)
            })?,
            alarms: Mutex::default(),
            descriptors: Vec::new(),
            pinned_bytes: AtomicUsize::new(0),
            queue_pairs: AtomicUsize::new(0),
            sysfs,
            name: text(&name),
            numa_node: numa_node.and_then(|node| node.trim().parse().ok()),
            port_count: 0,
            max_queue_depth: 0,
            max_completions: 0,
            is_software: false,
            rd_atomic: 0,
        };
        let mut limits: ibv_device_attr = zeroed();
        // SAFETY: the context is open.
        check("ibv_query_device", unsafe {
            (calls.ibv_query_device)(this.raw.get(), &mut limits)
        })?;
        this.is_software = matches!(limits.vendor_id, 0 | 0xff_ffff);
        this.rd_atomic = limits
            .max_qp_rd_atom
            .min(limits.max_qp_init_rd_atom)
            .clamp(0, 1) as u8;
        this.port_count = limits.phys_port_cnt;
        this.max_queue_depth = limits.max_qp_wr.max(0) as u32;
        this.max_completions = limits.max_cqe.max(0) as u32;
        set_nonblocking(this.event_fd())?;
        // SAFETY: the context is open, and the field does not change.
        let command_fd = unsafe { (*this.raw.get()).cmd_fd };
        this.descriptors = [command_fd, this.event_fd()].map(CloseOnFork::new).into();
        Ok(this)
    }

    pub fn port(&self, number: u8) -> io::Result<Port> {
        let mut attr: ibv_port_attr = zeroed();
        // SAFETY: the context is open, and the call fills a prefix of `attr`.
        check("ibv_query_port", unsafe {
            (self.calls.ibv_query_port)(self.raw.get(), number, &mut attr)
        })?;
        let link_layer = match u32::from(attr.link_layer) {
            IBV_LINK_LAYER_ETHERNET => LinkLayer::Ethernet,
            _ => LinkLayer::InfiniBand,
        };
        // An address handle has eight bits for the index.
        let table_len = attr.gid_tbl_len.clamp(0, 256) as usize;
        let mut gids = self.gids_at_once(number, table_len).unwrap_or_else(|| {
            (0..table_len)
                .filter_map(|index| self.gid(number, index as u8, link_layer))
                .collect()
        });
        // An empty InfiniBand entry still shows the subnet prefix.
        gids.retain(|gid| match link_layer {
            LinkLayer::InfiniBand => gid.address.to_bits() as u64 != 0,
            LinkLayer::Ethernet => {
                !matches!(gid.address.segments(), [0 | 0xfe80, 0, 0, 0, 0, 0, 0, 0])
            }
        });
        Ok(Port {
            number,
            state: attr.state,
            link_layer,
            lid: attr.lid,
            manager_lid: attr.sm_lid,
            rate_mbps: rate_mbps(attr.active_width, attr.active_speed),
            mtu_bytes: 128 << attr.active_mtu.clamp(IBV_MTU_256, IBV_MTU_4096),
            needs_grh: u32::from(attr.flags) & IB_UVERBS_QPF_GRH_REQUIRED != 0,
            gids,
            pkey_count: attr.pkey_tbl_len,
        })
    }

    fn gids_at_once(&self, port: u8, table_len: usize) -> Option<Vec<Gid>> {
        let query = self.calls._ibv_query_gid_table?;
        let mut entries = vec![zeroed::<ibv_gid_entry>(); table_len * usize::from(self.port_count)];
        // SAFETY: the context is open, and `entries` has the stated length.
        let count = unsafe {
            query(
                self.raw.get(),
                entries.as_mut_ptr(),
                entries.len(),
                0,
                size_of::<ibv_gid_entry>(),
            )
        };
        entries.truncate(usize::try_from(count).ok()?);
        let gids = entries
            .iter()
            .filter(|entry| entry.port_num == u32::from(port))
            .filter_map(|entry| {
                Some(Gid {
                    index: entry.gid_index.try_into().ok()?,
                    address: address(entry.gid),
                    kind: match entry.gid_type {
                        IBV_GID_TYPE_ROCE_V2 => GidKind::RoceV2,
                        IBV_GID_TYPE_ROCE_V1 => GidKind::RoceV1,
                        _ => GidKind::InfiniBand,
                    },
                })
            });
        Some(gids.collect())
    }

    /// One entry, the way older libraries offer it: its type is only in sysfs.
    fn gid(&self, port: u8, index: u8, link_layer: LinkLayer) -> Option<Gid> {
        let mut gid: ibv_gid = zeroed();
        // SAFETY: the context is open.
        let code =
            unsafe { (self.calls.ibv_query_gid)(self.raw.get(), port, index.into(), &mut gid) };
        if code != 0 || address(gid).is_unspecified() {
            return None;
        }
        let kind = std::fs::read_to_string(
            self.sysfs
                .join(format!("ports/{port}/gid_attrs/types/{index}")),
        );
        let kind = match link_layer {
            LinkLayer::InfiniBand => GidKind::InfiniBand,
            LinkLayer::Ethernet if kind.is_ok_and(|kind| kind.contains("v2")) => GidKind::RoceV2,
            LinkLayer::Ethernet => GidKind::RoceV1,
        };
        Some(Gid {
            index,
            address: address(gid),
            kind,
        })
    }

    /// The partition key at `index` of the port's table, unless that entry is empty.
    pub fn pkey(&self, port: &Port, index: u16) -> Option<u16> {
        if index >= port.pkey_count {
            return None;
        }
        let mut entry = 0;
        // SAFETY: the context is open.
        let code = unsafe {
            (self.calls.ibv_query_pkey)(self.raw.get(), port.number, index.into(), &mut entry)
        };
        let key = u16::from_be(entry);
        (code == 0 && key & 0x7fff != 0).then_some(key)
    }

    /// Where `port` keeps the partition `key`. Full membership is preferred to limited.
    pub fn pkey_index(&self, port: &Port, key: u16) -> Option<u16> {
        let members = (0..port.pkey_count).filter_map(|index| {
            let entry = self.pkey(port, index)?;
            (entry & 0x7fff == key & 0x7fff).then_some((entry & 0x8000 == 0, index))
        });
        members.min().map(|(_, index)| index)
    }

    pub(super) fn ops(&self) -> &ibv_context_ops {
        // SAFETY: the context is open, and its table does not change after that.
        unsafe { &(*self.raw.get()).ops }
    }

    /// Readable when [`Self::dispatch_events`] has work.
    pub fn event_fd(&self) -> RawFd {
        // SAFETY: the context is open, and the field does not change.
        unsafe { (*self.raw.get()).async_fd }
    }

    /// Hands each pending event to the completion queue it concerns, whichever thread polls that.
    pub fn dispatch_events(&self) {
        let mut event: ibv_async_event = zeroed();
        // SAFETY: the context is open.
        while unsafe { (self.calls.ibv_get_async_event)(self.raw.get(), &mut event) } == 0 {
            let raise =
                |queue: Option<*mut ibv_cq>, queue_pair: Option<u32>, what: &'static str| {
                    for (&address, alarm) in self.alarms.lock().iter() {
                        if queue.is_none_or(|queue| queue.addr() == address) {
                            alarm.raise(queue_pair, what);
                        }
                    }
                };
            let raise_for_queue_pair = |what| {
                // SAFETY: these events name a queue pair, which cannot be destroyed before the
                // acknowledgement below.
                let (queue, number) =
                    unsafe { ((*event.element.qp).recv_cq, (*event.element.qp).qp_num) };
                raise(Some(queue), Some(number), what);
            };
            match event.event_type {
                IBV_EVENT_QP_FATAL => raise_for_queue_pair("IBV_EVENT_QP_FATAL"),
                IBV_EVENT_QP_REQ_ERR => raise_for_queue_pair("IBV_EVENT_QP_REQ_ERR"),
                IBV_EVENT_QP_ACCESS_ERR => raise_for_queue_pair("IBV_EVENT_QP_ACCESS_ERR"),
                IBV_EVENT_CQ_ERR => {
                    // SAFETY: this event names a completion queue.
                    let queue = unsafe { event.element.cq };
                    raise(Some(queue), None, "IBV_EVENT_CQ_ERR");
                }
                IBV_EVENT_DEVICE_FATAL => raise(None, None, "IBV_EVENT_DEVICE_FATAL"),
                // Connections outlive a short flap. After a long one their requests fail.
                IBV_EVENT_PORT_ERR => tracing::warn!("a port of {} went down", self.name),
                other => tracing::debug!(device = self.name, event = other, "RDMA event"),
            }
            // SAFETY: the event was returned above, and is acknowledged once.
            unsafe { (self.calls.ibv_ack_async_event)(&mut event) };
        }
    }

    /// The bytes of this process's regions on the device.
    pub fn pinned_bytes(&self) -> usize {
        self.pinned_bytes.load(Ordering::Relaxed)
    }

    /// How many queue pairs this process has on the device.
    pub fn queue_pairs(&self) -> usize {
        self.queue_pairs.load(Ordering::Relaxed)
    }

    /// Whether this process may run on a core of the device's NUMA node, or nobody knows.
    pub fn is_near(&self) -> bool {
        let cores =
            std::fs::read_to_string(self.sysfs.join("device/local_cpulist")).unwrap_or_default();
        let allowed = rustix::thread::sched_getaffinity(Some(rustix::process::getpid()));
        let (Ok(allowed), false) = (allowed, cores.trim().is_empty()) else {
            return true;
        };
        let mut ranges = cores.trim().split(',').filter_map(|range| {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            Some(first.parse().ok()?..=last.parse::<usize>().ok()?.min(CpuSet::MAX_CPU - 1))
        });
        ranges.any(|mut range| range.any(|core| allowed.is_set(core)))
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        self.descriptors.clear();
        // SAFETY: every object of this context holds the device, so all are gone.
        unsafe { self.raw.destroy(self.calls.ibv_close_device) };
    }
}

/// Each of the two is one bit, which stands for a number of lanes and for a lane's nominal rate.
fn rate_mbps(width: u8, speed: u8) -> u32 {
    const LANES: [u32; 5] = [1, 4, 8, 12, 2];
    const LANE_MBPS: [u32; 8] = [2500, 5000, 10_000, 10_000, 14_000, 25_000, 50_000, 100_000];
    let value = |table: &[u32], bit: u8| {
        table
            .get(bit.trailing_zeros() as usize)
            .copied()
            .unwrap_or(0)
    };
    value(&LANES, width) * value(&LANE_MBPS, speed)
}

fn address(gid: ibv_gid) -> Ipv6Addr {
    // SAFETY: both views of the union are plain bytes.
    Ipv6Addr::from(unsafe { gid.raw })
}

fn text(chars: &[c_char]) -> String {
    let bytes: Vec<u8> = chars.iter().map(|&char| char.to_ne_bytes()[0]).collect();
    CStr::from_bytes_until_nul(&bytes)
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}
