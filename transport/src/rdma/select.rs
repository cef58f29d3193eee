//! Choosing a GID for each port, and the pairs of ports to try between two hosts.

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
    pub gid: Ipv6Addr,
    pub mtu_bytes: u32,
    pub needs_grh: bool,
    pub max_depth: u32,
    /// The control socket runs over this port, so it is known to reach the peer.
    pub has_control: bool,
}

impl Endpoint {
    fn link_layer(&self) -> LinkLayer {
        match self.kind {
            GidKind::InfiniBand => LinkLayer::InfiniBand,
            GidKind::RoceV1 | GidKind::RoceV2 => LinkLayer::Ethernet,
        }
    }

    fn is_routed_ipv4(&self) -> bool {
        self.kind == GidKind::RoceV2 && self.gid.to_ipv4_mapped().is_some()
    }

    fn can_reach(&self, other: &Self) -> bool {
        self.kind == other.kind && self.is_routed_ipv4() == other.is_routed_ipv4()
    }

    /// Whether the two share a subnet prefix. For IPv4 the mask is unknown, and taken as 24 bits.
    fn is_beside(&self, other: &Self) -> bool {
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

/// Up to `count` pairs of indices into `server` and `client`, in the order to try them. Each list
/// is in its owner's order of preference, and both sides get the same answer.
pub(super) fn pairs(server: &[Endpoint], client: &[Endpoint], count: usize) -> Vec<(usize, usize)> {
    let all = (0..server.len()).flat_map(|s| (0..client.len()).map(move |c| (s, c)));
    let mut left: Vec<_> = all
        .filter(|&(s, c)| server[s].can_reach(&client[c]))
        .collect();
    // Where a host has both, Ethernet is the management network.
    left.sort_by_key(|&(s, c)| {
        (
            server[s].link_layer() == LinkLayer::Ethernet,
            !server[s].is_beside(&client[c]),
            s,
            c,
        )
    });
    let mut chosen: Vec<(usize, usize)> = Vec::new();
    while chosen.len() < count && !left.is_empty() {
        // After a failure, try what is most likely to work: the control socket's own path, then
        // cards of the same name, which are cabled alike, then ports not yet tried.
        let hope = |&(s, c): &(usize, usize)| {
            let tried = chosen
                .iter()
                .filter(|pair| pair.0 == s || pair.1 == c)
                .count();
            let (server, client) = (&server[s], &client[c]);
            (
                !(server.has_control && client.has_control),
                server.name != client.name,
                tried,
            )
        };
        let next = if chosen.is_empty() {
            None
        } else {
            (0..left.len()).min_by_key(|&index| hope(&left[index]))
        };
        chosen.push(left.remove(next.unwrap_or(0)));
    }
    chosen
}
