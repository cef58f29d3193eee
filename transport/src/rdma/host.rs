//! This process's devices, opened once, and which of their ports can be used.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use crate::lock::Mutex;

use super::flow::{MAX_DEPTH, MIN_DEPTH};
use super::janitor::Janitor;
use super::memlock;
use super::select::{Endpoint, Namespace, choose_gid};
use super::settings::{Partition, Settings};
use super::verbs::{Calls, Device, Gid, LinkLayer, Listed, Port, SONAME, interface_gids};
use crate::fork::{self, Origin};

/// The most ports offered to a peer.
pub(super) const MAX_OFFERED: usize = 16;

/// How long a port that has failed is avoided.
const SUSPICION: Duration = Duration::from_secs(600);

type ListGids = dyn Fn() -> io::Result<Vec<Ipv6Addr>> + Send + Sync;

pub(super) struct Host {
    /// Why libibverbs cannot be used, if it cannot.
    pub problem: Option<String>,
    pub devices: Vec<Listed>,
    /// Asked at each connection, since interfaces come and go.
    interface_gids: Box<ListGids>,
    /// Ports whose latest set-up failed, and when.
    suspects: Mutex<HashMap<String, Instant>>,
    turn: AtomicUsize,
    pub janitor: Janitor,
}

/// A port that connections may use.
pub(super) struct Candidate {
    pub device: Arc<Device>,
    pub port: u8,
    pub gid: Gid,
    pub gid_reason: &'static str,
    pub pkey_index: u16,
    pub endpoint: Endpoint,
}

impl Host {
    /// The real devices. A forked child opens its own.
    pub fn system() -> Arc<Self> {
        type Slot = Arc<OnceLock<Arc<Host>>>;
        static CURRENT: std::sync::Mutex<Option<(Origin, Slot)>> = std::sync::Mutex::new(None);
        let origin = Origin::current();
        // No child may inherit the lock while it is held.
        let slot = fork::held_off(|| {
            let mut current = CURRENT
                .lock()
                .unwrap_or_else(std::sync::PoisonError::into_inner);
            std::mem::forget(current.take_if(|(opener, _)| *opener != origin));
            current
                .get_or_insert_with(|| (origin, Slot::default()))
                .1
                .clone()
        });
        slot.get_or_init(|| Arc::new(Self::open(Calls::load(SONAME), Box::new(interface_gids))))
            .clone()
    }

    pub fn open(calls: Result<Calls, String>, interface_gids: Box<ListGids>) -> Self {
        let listed = calls.and_then(|calls| Device::list(calls).map_err(|error| error.to_string()));
        if listed.as_ref().is_ok_and(|devices| !devices.is_empty()) {
            memlock::raise();
        }
        Self {
            problem: listed.as_ref().err().cloned(),
            devices: listed.unwrap_or_default(),
            interface_gids,
            suspects: Mutex::default(),
            janitor: Janitor::default(),
            // Processes start on different cards. Their ids would not do: containers repeat them.
            turn: AtomicUsize::new(crate::sys::random().map_or(0, usize::from_ne_bytes)),
        }
    }

    fn opened(&self) -> impl Iterator<Item = &Arc<Device>> {
        self.devices
            .iter()
            .filter_map(|listed| listed.opened.as_ref().ok())
    }

    /// The bytes of this process's regions.
    pub fn pinned_bytes(&self) -> usize {
        self.opened().map(|device| device.pinned_bytes()).sum()
    }

    /// What to count against the memlock limit: the regions, and the queues of every link.
    pub fn locked_bytes(&self) -> usize {
        let links: usize = self.opened().map(|device| device.queue_pairs()).sum();
        self.pinned_bytes() + links * memlock::queue_bytes()
    }

    /// A number for [`Self::candidates`] that differs from the last one.
    pub fn next_turn(&self) -> usize {
        self.turn.fetch_add(1, Ordering::Relaxed)
    }

    pub fn remember(&self, port: &Endpoint, worked: bool) {
        let mut suspects = self.suspects.lock();
        if worked {
            suspects.remove(&port.name);
        } else {
            suspects.insert(port.name.clone(), Instant::now());
        }
    }

    /// The namespace as it is now. `control` is our end of the control socket.
    pub fn namespace(&self, control: Option<IpAddr>) -> Namespace {
        let gids = (self.interface_gids)()
            .inspect_err(|error| tracing::debug!("every GID is taken to be ours: {error}"));
        Namespace {
            control,
            gids: gids.ok(),
        }
    }

    /// The ports to offer, or why there are none. `turn` rotates those that are as good.
    pub fn candidates(
        &self,
        settings: &Settings,
        control: Option<IpAddr>,
        turn: usize,
    ) -> Result<Vec<Candidate>, String> {
        if let Some(problem) = &self.problem {
            return Err(problem.clone());
        }
        if self.devices.is_empty() {
            return Err("there is no RDMA device".into());
        }
        if let Some(problem) = &settings.problem {
            return Err(problem.clone());
        }
        let namespace = self.namespace(control);
        let (mut usable, mut problems) = (Vec::new(), Vec::new());
        for Listed { name, opened } in &self.devices {
            let Ok(device) = opened
                .as_ref()
                .inspect_err(|error| problems.push(format!("{name}: {error}")))
            else {
                continue;
            };
            for number in 1..=device.port_count {
                let port = device.port(number).map_err(|error| error.to_string());
                match port.and_then(|port| examine(device, &port, settings, &namespace)) {
                    Ok(mut candidate) => {
                        let failed_at = self.suspects.lock().get(&candidate.endpoint.name).copied();
                        candidate.endpoint.is_suspect =
                            failed_at.is_some_and(|then| then.elapsed() < SUSPICION);
                        usable.push(candidate);
                    }
                    Err(problem) => problems.push(format!("{name}:{number}: {problem}")),
                }
            }
        }
        if usable.is_empty() {
            return Err(format!("no RDMA port is usable ({})", problems.join("; ")));
        }
        Ok(shortlist(usable, turn))
    }
}

/// Takes a port of each network in turn, so that no network's many ports crowd out another's one.
fn shortlist(mut usable: Vec<Candidate>, turn: usize) -> Vec<Candidate> {
    let class = |Candidate { endpoint: port, .. }: &Candidate| {
        (
            port.is_suspect,
            port.is_far,
            port.address_rank(),
            Reverse(port.rate_mbps),
            port.kind as u8,
        )
    };
    usable.sort_by_key(class);
    for equals in usable.chunk_by_mut(|a, b| class(a) == class(b)) {
        equals.rotate_left(turn % equals.len());
    }
    let mut rounds: Vec<(usize, Candidate)> = Vec::new();
    for candidate in usable {
        let earlier = rounds
            .iter()
            .filter(|(_, other)| other.endpoint.is_like(&candidate.endpoint));
        rounds.push((earlier.count(), candidate));
    }
    rounds.sort_by_key(|(round, _)| *round);
    rounds
        .into_iter()
        .take(MAX_OFFERED)
        .map(|(_, candidate)| candidate)
        .collect()
}

/// How `port` would be used, or why it cannot be.
pub(super) fn examine(
    device: &Arc<Device>,
    port: &Port,
    settings: &Settings,
    namespace: &Namespace,
) -> Result<Candidate, String> {
    if let Some(problem) = &settings.problem {
        return Err(problem.clone());
    }
    if let Some((cards, owner)) = &settings.cards
        && !cards.allows(&device.name, port.number)
    {
        return Err(format!("{} leaves it out", owner.variable("HCA")));
    }
    if !port.is_active() {
        let remedy = match (port.link_layer, port.state_name()) {
            (LinkLayer::InfiniBand, "init" | "armed") => "start a subnet manager",
            _ => "check the cable and the interface",
        };
        return Err(format!("its state is {}: {remedy}", port.state_name()));
    }
    // Every link of a group may complete all its requests at once.
    let max_depth = MAX_DEPTH
        .min(device.max_queue_depth)
        .min(device.max_completions / 2);
    if max_depth < MIN_DEPTH {
        return Err(format!("its queues hold fewer than {MIN_DEPTH} requests"));
    }
    let (gid, gid_reason) = choose_gid(port, settings.gid_index, namespace)?;
    let pkey_index = match settings.partition {
        Some(Partition::Key(key)) => device.pkey_index(port, key).ok_or_else(|| {
            format!("SPARSEWIRE_IB_PKEY is {key:#06x}, but it is not in that partition")
        })?,
        // An Ethernet port has the default partition only.
        Some(Partition::Index(index)) if port.link_layer == LinkLayer::InfiniBand => {
            if device.pkey(port, index).is_none() {
                return Err(format!(
                    "NCCL_IB_PKEY is {index}, but it has no partition key at that index"
                ));
            }
            index
        }
        _ => 0,
    };
    let endpoint = Endpoint {
        name: format!("{}:{}", device.name, port.number),
        kind: gid.kind,
        lid: port.lid,
        manager_lid: port.manager_lid,
        gid: gid.address,
        rate_mbps: port.rate_mbps,
        mtu_bytes: port.mtu_bytes,
        needs_grh: port.needs_grh,
        max_depth,
        has_control: namespace.is_control(&gid),
        is_far: !device.is_near(),
        is_suspect: false,
    };
    Ok(Candidate {
        device: device.clone(),
        port: port.number,
        gid,
        gid_reason,
        pkey_index,
        endpoint,
    })
}
