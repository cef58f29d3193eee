//! The devices that common hosts list. `host` is a number from 1 to 9, which keeps addresses apart.

use std::net::Ipv6Addr;

use super::{Card, PortSpec};
use crate::rdma::verbs::sys::IBV_MTU_1024;

/// An Ethernet port's table: each interface has its default GID and then its address, if any, and
/// each of those is there for both versions of RoCE.
fn ethernet(interfaces: &[(&str, Option<&str>)]) -> PortSpec {
    let addresses = interfaces
        .iter()
        .flat_map(|&(default, address)| [Some(default), address]);
    let entries = addresses
        .flatten()
        .flat_map(|address| [(address, 1), (address, 2)]);
    let entries: Vec<_> = (0..)
        .zip(entries)
        .map(|(index, (address, version))| (index, address, version))
        .collect();
    PortSpec::roce(&entries)
}

/// A pod on a card that it shares with its node and another pod. Its own entries are 8 to 11.
pub(crate) fn pod(host: u8) -> Vec<Card> {
    let [node, other, own] =
        [1, 2, 3].map(|n| (format!("fe80::{host}:{n}"), format!("192.0.2.{host}{n}")));
    let port = PortSpec {
        foreign_gids: (0..8).collect(),
        ..ethernet(&[&node, &other, &own].map(|(default, address)| (&**default, Some(&**address))))
    };
    vec![Card::new("mlx5_0", [port])]
}

/// The names of a GPU server's cards for the compute fabric.
pub(crate) const RAILS: [&str; 8] = [
    "mlx5_0", "mlx5_1", "mlx5_6", "mlx5_7", "mlx5_8", "mlx5_9", "mlx5_10", "mlx5_11",
];
pub(crate) const STORAGE: &str = "mlx5_12";

/// A GPU server: eight InfiniBand cards on rails that are not joined, four InfiniBand devices that
/// reach only its own NVSwitches, and a RoCE card for storage. The first rail is switch `fabric`.
pub(crate) fn gpu_server(host: u8, fabric: u32) -> Vec<Card> {
    let rails = (0..).zip(RAILS).map(|(rail, name)| {
        let port = PortSpec {
            rate_gbps: 400,
            switch: fabric + u32::from(rail),
            ..PortSpec::infiniband(100 * u16::from(host) + rail)
        };
        Card::new(name, [port])
    });
    let storage = PortSpec {
        rate_gbps: 200,
        ..ethernet(&[(&format!("fe80::{host}"), Some(&format!("192.0.2.{host}")))])
    };
    let mut cards: Vec<_> = nvswitch_devices(host).into_iter().chain(rails).collect();
    cards.push(Card::new(STORAGE, [storage]));
    cards
}

/// They are active, in a subnet of their own that has the default prefix and is numbered from 1.
pub(crate) fn nvswitch_devices(host: u8) -> Vec<Card> {
    let device = |lid: u16| {
        let mut port = PortSpec {
            switch: 1000 + u32::from(host),
            ..PortSpec::infiniband(lid)
        };
        port.gids[0].1 = Ipv6Addr::new(0xfe80, 0, 0, 0, 2, 0xc903, host.into(), lid);
        Card::new(&format!("mlx5_{}", lid + 1), [port])
    };
    (1..=4).map(device).collect()
}

/// Two ports that the card has bonded into one device, on a routed network with a subnet for each host.
pub(crate) fn bonded_by_the_card(host: u8) -> Vec<Card> {
    let port = ethernet(&[(&format!("fe80::{host}"), Some(&format!("10.0.{host}.2")))]);
    vec![Card::new("mlx5_bond_0", [port])]
}

/// The same bond over two cards. Both stay listed and active, but only one holds the address.
pub(crate) fn bonded_by_the_kernel(host: u8) -> Vec<Card> {
    let standby = ethernet(&[(&format!("fe80::1:{host}"), None)]);
    vec![
        Card::new("mlx5_0", [standby]),
        Card::new("mlx5_1", bonded_by_the_card(host).remove(0).ports),
    ]
}

/// A Broadcom card, which takes little inline data and has a lower MTU by default.
pub(crate) fn broadcom(host: u8) -> Vec<Card> {
    let port = PortSpec {
        mtu: IBV_MTU_1024,
        ..ethernet(&[(&format!("fe80::{host}"), Some(&format!("192.0.2.{host}")))])
    };
    vec![Card {
        max_inline: 96,
        ..Card::new("bnxt_re0", [port])
    }]
}
