//! Descriptions of simulated cards.

use std::net::{IpAddr, Ipv6Addr};

use crate::rdma::verbs::sys::*;

#[derive(Clone, Debug)]
pub(crate) struct PortSpec {
    pub is_ethernet: bool,
    pub state: ibv_port_state,
    pub lid: u16,
    pub manager_lid: u16,
    /// 25, 100, 200 or 400.
    pub rate_gbps: u32,
    pub mtu: ibv_mtu,
    pub needs_grh: bool,
    /// The filled entries: index, GID and type.
    pub gids: Vec<(u8, Ipv6Addr, ibv_gid_type)>,
    /// The indices of those whose interfaces are in other network namespaces.
    pub foreign_gids: Vec<u8>,
    pub pkeys: Vec<u16>,
    /// Packets pass only between ports on the same switch.
    pub switch: u32,
}

impl PortSpec {
    pub fn infiniband(lid: u16) -> Self {
        let gid = Ipv6Addr::new(0xfe80, 0, 0, 0, 2, 0xc903, 0, lid);
        Self {
            is_ethernet: false,
            lid,
            manager_lid: 1,
            gids: vec![(0, gid, IBV_GID_TYPE_IB)],
            ..Self::roce(&[])
        }
    }

    /// Entries are an index, an address and the RoCE version.
    pub fn roce(entries: &[(u8, &str, u8)]) -> Self {
        let gid = |&(index, address, version): &(u8, &str, u8)| {
            let address = match address.parse().unwrap() {
                IpAddr::V4(address) => address.to_ipv6_mapped(),
                IpAddr::V6(address) => address,
            };
            (
                index,
                address,
                if version == 2 {
                    IBV_GID_TYPE_ROCE_V2
                } else {
                    IBV_GID_TYPE_ROCE_V1
                },
            )
        };
        Self {
            is_ethernet: true,
            state: IBV_PORT_ACTIVE,
            lid: 0,
            manager_lid: 0,
            rate_gbps: 100,
            mtu: IBV_MTU_4096,
            needs_grh: false,
            gids: entries.iter().map(gid).collect(),
            foreign_gids: Vec::new(),
            pkeys: vec![0xffff],
            switch: 0,
        }
    }

    pub(super) fn own_gids(&self) -> impl Iterator<Item = Ipv6Addr> {
        let own = self
            .gids
            .iter()
            .filter(|gid| !self.foreign_gids.contains(&gid.0));
        own.map(|gid| gid.1)
    }

    pub(super) fn gid(&self, index: u8) -> Option<(Ipv6Addr, ibv_gid_type)> {
        self.gids
            .iter()
            .find(|gid| gid.0 == index)
            .map(|gid| (gid.1, gid.2))
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Card {
    pub name: String,
    pub ports: Vec<PortSpec>,
    pub max_inline: u32,
    pub max_qp_wr: u32,
    pub max_cqe: u32,
    /// An old library takes no optional access flags, and gives GIDs one by one, without their types.
    pub has_new_library: bool,
    pub refuses_relaxed_ordering: bool,
    /// On a NUMA node where this process cannot run.
    pub is_far: bool,
    pub refuses_queue_pairs: bool,
    /// How many more times resolving a neighbour will time out.
    pub neighbour_timeouts: u32,
}

impl Card {
    pub fn new(name: &str, ports: impl Into<Vec<PortSpec>>) -> Self {
        Self {
            name: name.into(),
            ports: ports.into(),
            max_inline: 256,
            max_qp_wr: 16384,
            max_cqe: 1 << 20,
            has_new_library: true,
            refuses_relaxed_ordering: false,
            is_far: false,
            refuses_queue_pairs: false,
            neighbour_timeouts: 0,
        }
    }

    /// Two awkward cards that can reach each other. Each has two ports, of which one is down.
    pub fn random_pair(seed: u64) -> [Self; 2] {
        let mut rng = fastrand::Rng::with_seed(seed);
        let is_ethernet = seed % 2 == 1;
        [1, 2].map(|host: u16| {
            let (address, link_local) = (format!("192.0.2.{host}"), format!("fe80::{host}"));
            let hole = rng.u8(2..200);
            let mut port = match is_ethernet {
                true => PortSpec::roce(&[
                    (0, &link_local, 1),
                    (1, &link_local, 2),
                    (hole, &address, 1),
                    (hole + 3, &address, 2),
                ]),
                false => PortSpec {
                    needs_grh: rng.u8(..4) == 0,
                    ..PortSpec::infiniband(host)
                },
            };
            port.mtu = rng.u32(IBV_MTU_256..=IBV_MTU_4096);
            let mut ports = [
                port,
                PortSpec {
                    state: IBV_PORT_DOWN,
                    ..PortSpec::infiniband(host + 100)
                },
            ];
            rng.shuffle(&mut ports);
            Self {
                max_inline: rng.choice([0, 48, 96, 256, 512]).unwrap(),
                max_qp_wr: rng.choice([16, 50, 16384, 16384]).unwrap(),
                max_cqe: rng.choice([300, 1 << 20]).unwrap(),
                has_new_library: rng.bool(),
                ..Self::new("sim0", ports)
            }
        })
    }
}
