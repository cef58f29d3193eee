//! The devices that common hosts list. `host` is a number from 1 to 9, which keeps addresses apart.

use super::{Card, PortSpec};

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
