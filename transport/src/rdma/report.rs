//! What the backend sees of this host, for diagnosis.

use std::net::IpAddr;

use serde::Serialize;

use super::host::{Host, examine};
use super::memlock;
use super::select::Namespace;
use super::settings::{DEFAULT_RING_BYTES, Settings};
use super::verbs::{LinkLayer, Listed};

/// The library, the devices and the limits, as a connection made now would find them.
///
/// ```
/// let report = sparsewire_transport::rdma::Rdma::from_env()?.report(None);
/// match &report.problem {
///     Some(problem) => println!("no RDMA: {problem}"),
///     None => println!("{} devices", report.devices.len()),
/// }
/// # Ok::<(), sparsewire_transport::Error>(())
/// ```
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// Why libibverbs cannot be used, and the remedy. `None` if it was loaded.
    pub library_problem: Option<String>,
    /// Why no connection could use RDMA. `None` if a port is usable.
    pub problem: Option<String>,
    /// The `NCCL_IB_*` variables that stand in for unset ones of ours, each as `NAME=value`.
    pub followed: Vec<String>,
    /// Every device that libibverbs lists.
    pub devices: Vec<DeviceReport>,
    /// The soft memlock limit. `None` is unlimited. Finding a device raises it to the hard one.
    pub memlock_soft_bytes: Option<u64>,
    /// The hard memlock limit. `None` is unlimited.
    pub memlock_hard_bytes: Option<u64>,
    /// The rings and buffers that this process has pinned now, without the provider's own queues.
    pub pinned_bytes: u64,
    /// What to allow in the memlock limit for each channel, its queues included.
    pub channel_bytes: u64,
}

/// One device of a [`Report`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DeviceReport {
    /// Such as `mlx5_0`.
    pub name: String,
    /// Why it cannot be opened or queried.
    pub problem: Option<String>,
    /// The NUMA node that it is attached to, if known.
    pub numa_node: Option<u32>,
    /// Its ports.
    pub ports: Vec<PortReport>,
}

/// One port of a [`DeviceReport`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PortReport {
    /// Counted from 1.
    pub number: u8,
    /// `active`, `armed`, `init`, `down` or `unknown`.
    pub state: &'static str,
    /// `InfiniBand` or `Ethernet`.
    pub link_layer: &'static str,
    /// The nominal rate of the link, or 0 if the driver does not tell.
    pub rate_mbps: u32,
    /// The active MTU.
    pub mtu_bytes: u32,
    /// The local identifier, which is 0 on Ethernet.
    pub lid: u16,
    /// The GID that a connection would use, if the port is usable.
    pub gid: Option<GidReport>,
    /// Why the port is not usable, and the remedy.
    pub problem: Option<String>,
}

/// The GID chosen for a [`PortReport`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct GidReport {
    /// Its place in the port's table, as perftest's `-x` takes it.
    pub index: u8,
    /// The GID, or the IPv4 address that it stands for.
    pub address: IpAddr,
    /// `InfiniBand`, `RoCE v1` or `RoCE v2`.
    pub kind: &'static str,
    /// Why this one.
    pub reason: &'static str,
}

pub(super) fn report(host: &Host, settings: &Settings, control: Option<IpAddr>) -> Report {
    let (memlock_soft_bytes, memlock_hard_bytes) = memlock::limits();
    let namespace = host.namespace(control);
    Report {
        library_problem: host.problem.clone(),
        problem: host.candidates(settings, control, 0).err(),
        followed: settings.followed.clone(),
        devices: host
            .devices
            .iter()
            .map(|listed| device(listed, settings, &namespace))
            .collect(),
        memlock_soft_bytes,
        memlock_hard_bytes,
        pinned_bytes: host.pinned_bytes() as u64,
        channel_bytes: memlock::channel_bytes(settings.ring_bytes.unwrap_or(DEFAULT_RING_BYTES))
            as u64,
    }
}

fn device(listed: &Listed, settings: &Settings, namespace: &Namespace) -> DeviceReport {
    let problem = listed.opened.as_ref().err().map(ToString::to_string);
    let mut report = DeviceReport {
        name: listed.name.clone(),
        problem,
        numa_node: None,
        ports: Vec::new(),
    };
    let Ok(device) = &listed.opened else {
        return report;
    };
    report.numa_node = device.numa_node;
    for number in 1..=device.port_count {
        let Ok(port) = device
            .port(number)
            .map_err(|error| report.problem = Some(error.to_string()))
        else {
            continue;
        };
        let choice = examine(device, &port, settings, namespace).map(|candidate| GidReport {
            index: candidate.gid.index,
            address: candidate.gid.address.to_canonical(),
            kind: candidate.gid.kind.name(),
            reason: candidate.gid_reason,
        });
        report.ports.push(PortReport {
            number,
            state: port.state_name(),
            link_layer: match port.link_layer {
                LinkLayer::InfiniBand => "InfiniBand",
                LinkLayer::Ethernet => "Ethernet",
            },
            rate_mbps: port.rate_mbps,
            mtu_bytes: port.mtu_bytes,
            lid: port.lid,
            problem: choice.as_ref().err().cloned(),
            gid: choice.ok(),
        });
    }
    report
}
