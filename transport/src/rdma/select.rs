//! Choosing a GID for each port, and describing the port to a peer.

use std::net::{IpAddr, Ipv6Addr};

use super::settings::{Owner, Settings};
use super::verbs::{Gid, GidKind, LinkLayer, Path, Port};

/// What the choice of a GID needs to know of this process's network namespace.
pub(super) struct Namespace {
    /// Our end of the control socket.
    pub control: Option<IpAddr>,
    /// The GIDs of its interfaces, unless a sandbox forbids listing them.
    pub gids: Option<Vec<Ipv6Addr>>,
}

impl Namespace {
    pub fn is_control(&self, gid: &Gid) -> bool {
        self.control
            .is_some_and(|control| control.to_canonical() == gid.address.to_canonical())
    }

    fn owns(&self, gid: &Gid) -> bool {
        gid.kind == GidKind::InfiniBand
            || self
                .gids
                .as_ref()
                .is_none_or(|gids| gids.contains(&gid.address))
    }
}

/// The GID to use on `port`, and why.
pub(super) fn choose_gid(
    port: &Port,
    wanted: Option<(u8, Owner)>,
    namespace: &Namespace,
) -> Result<(Gid, &'static str), String> {
    // NCCL applies its index to RoCE only, so a host with both kinds of card can set it.
    if let Some((index, owner)) = wanted
        && (owner == Owner::Sparsewire || port.link_layer == LinkLayer::Ethernet)
    {
        let Some(&gid) = port.gids.iter().find(|gid| gid.index == index) else {
            let filled: Vec<_> = port.gids.iter().map(|gid| gid.index).collect();
            let name = owner.variable("GID_INDEX");
            return Err(format!(
                "{name} is {index}, but the filled entries are {filled:?}"
            ));
        };
        return Ok(match owner {
            Owner::Sparsewire => (gid, "set by SPARSEWIRE_IB_GID_INDEX"),
            Owner::Nccl => (gid, "set by NCCL_IB_GID_INDEX"),
        });
    }
    let rank = |gid: &Gid| match (gid.kind, gid.address.to_canonical()) {
        (GidKind::InfiniBand, _) => (0, "the port's first GID"),
        (GidKind::RoceV2, _) if namespace.is_control(gid) => {
            (1, "RoCE v2 on the control socket's address")
        }
        (GidKind::RoceV2, IpAddr::V4(address)) if !address.is_link_local() => {
            (2, "RoCE v2 over IPv4")
        }
        (GidKind::RoceV2, IpAddr::V6(address)) if !address.is_unicast_link_local() => {
            (3, "RoCE v2 over global IPv6")
        }
        (GidKind::RoceV2, _) => (4, "RoCE v2, link-local: the interface has no other address"),
        (GidKind::RoceV1, _) => (5, "RoCE v1: the port offers no v2"),
    };
    let own = port.gids.iter().filter(|gid| namespace.owns(gid));
    match own.min_by_key(|gid| (rank(gid).0, gid.index)) {
        Some(gid) => Ok((*gid, rank(gid).1)),
        None if port.gids.is_empty() => {
            Err("its GID table is empty: give its interface an address".into())
        }
        None => Err(
            "all its GIDs belong to other network namespaces: give this container an interface \
                     on the card, or the host's network"
                .into(),
        ),
    }
}

/// A usable port, as the peer is told of it.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub(super) struct Endpoint {
    /// `device:port`, for messages.
    pub name: String,
    pub kind: GidKind,
    pub lid: u16,
    pub manager_lid: u16,
    pub gid: Ipv6Addr,
    pub rate_mbps: u32,
    pub mtu_bytes: u32,
    pub needs_grh: bool,
    pub max_depth: u32,
    /// The control socket runs over this port, so it is known to reach the peer.
    pub has_control: bool,
    /// It is on a NUMA node where the process cannot run.
    pub is_far: bool,
    /// A set-up has lately failed on it.
    pub is_suspect: bool,
}

impl Endpoint {
    pub fn link_layer(&self) -> LinkLayer {
        match self.kind {
            GidKind::InfiniBand => LinkLayer::InfiniBand,
            GidKind::RoceV1 | GidKind::RoceV2 => LinkLayer::Ethernet,
        }
    }

    fn is_routed_ipv4(&self) -> bool {
        self.kind == GidKind::RoceV2 && self.gid.to_ipv4_mapped().is_some()
    }

    pub fn can_reach(&self, other: &Self) -> bool {
        self.kind == other.kind && self.is_routed_ipv4() == other.is_routed_ipv4()
    }

    /// 0 for a port that was given an address. Otherwise more: it is up, but may not be meant for use.
    pub fn address_rank(&self) -> u8 {
        match self.kind {
            GidKind::InfiniBand => 0,
            GidKind::RoceV2 => match self.gid.to_canonical() {
                IpAddr::V4(address) => address.is_link_local().into(),
                IpAddr::V6(address) => address.is_unicast_link_local().into(),
            },
            GidKind::RoceV1 => 2,
        }
    }

    /// Whether two ports of one host seem to serve the same network, as its rails do.
    pub fn is_like(&self, other: &Self) -> bool {
        self.can_reach(other)
            && self.address_rank() == other.address_rank()
            && (self.rate_mbps, self.manager_lid) == (other.rate_mbps, other.manager_lid)
    }

    /// Whether the two share a subnet prefix. For IPv4 the mask is unknown, and taken as 24 bits.
    pub fn is_beside(&self, other: &Self) -> bool {
        let prefix_bits = if self.is_routed_ipv4() { 96 + 24 } else { 64 };
        (self.gid.to_bits() ^ other.gid.to_bits()).leading_zeros() >= prefix_bits
    }

    /// The path from this port to `peer`, but for the numbers of the two queue pairs.
    pub fn path_to(&self, peer: &Self, port: u8, gid_index: u8, settings: &Settings) -> Path {
        let is_global = self.link_layer() == LinkLayer::Ethernet
            || self.needs_grh
            || peer.needs_grh
            || !self.is_beside(peer);
        Path {
            port,
            mtu_bytes: self.mtu_bytes.min(peer.mtu_bytes).max(256),
            peer_lid: peer.lid,
            global: is_global.then_some((gid_index, peer.gid)),
            service_level: settings.service_level,
            traffic_class: settings.traffic_class,
            timeout: settings.timeout,
            peer_queue_pair: 0,
            peer_sequence: 0,
            own_sequence: 0,
        }
    }
}

impl std::fmt::Display for Endpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.kind {
            GidKind::InfiniBand => write!(f, "{} (InfiniBand, LID {})", self.name, self.lid),
            kind => write!(
                f,
                "{} ({}, {})",
                self.name,
                kind.name(),
                self.gid.to_canonical()
            ),
        }
    }
}
