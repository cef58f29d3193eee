//! Which device, port, GID and path a connection gets.

use super::*;
use crate::Poller;
use crate::rdma::verbs::sys::*;

fn roce(name: &str, address: &str) -> Card {
    Card::new(name, [PortSpec::roce(&[(0, address, 2)])])
}

#[test]
fn gids_are_preferred_by_kind_wherever_they_are_in_the_table() {
    let best_first = [
        (200, "192.0.2.9", 2),
        (90, "198.51.100.1", 2),
        (7, "2001:db8::1", 2),
        (4, "fe80::1", 2),
        (1, "192.0.2.9", 1),
    ];
    for has_new_library in [true, false] {
        for skip in 0..best_first.len() {
            let fabric = Fabric::manual(0);
            let card = Card {
                has_new_library,
                ..Card::new("sim0", [PortSpec::roce(&best_first[skip..])])
            };
            let report = fabric.host(&[card], &[]).report("192.0.2.9".parse().ok());
            let gid = report.devices[0].ports[0].gid.as_ref().unwrap();
            assert_eq!(
                (gid.index, gid.address.to_string()),
                (best_first[skip].0, best_first[skip].1.into())
            );
        }
    }
}

#[test]
fn the_report_says_why_each_port_is_unusable() {
    let fabric = Fabric::manual(0);
    let waiting = PortSpec {
        state: IBV_PORT_INIT,
        mtu: IBV_MTU_2048,
        ..PortSpec::infiniband(0)
    };
    let cards = [
        Card::new("ib0", [waiting, PortSpec::infiniband(5)]),
        roce("eth0", "192.0.2.1"),
        roce("eth1", "192.0.2.2"),
    ];
    let report = fabric
        .host(&cards, &[("HCA", "^eth1"), ("GID_INDEX", "3")])
        .report(None);
    let problem = report.problem.as_ref().unwrap();
    assert_mentions(
        problem,
        &[
            "ib0:1: its state is init: start a subnet manager",
            "eth1:1: SPARSEWIRE_IB_HCA",
        ],
    );
    assert_mentions(
        problem,
        &["eth0:1: SPARSEWIRE_IB_GID_INDEX is 3, but the filled entries are [0]"],
    );
    let json = serde_json::to_value(&report).unwrap();
    let port = &json["devices"][0]["ports"][0];
    assert_eq!(
        (&port["link_layer"], &port["mtu_bytes"]),
        (&"InfiniBand".into(), &2048.into())
    );

    let report = fabric.host(&cards[..1], &[("PKEY", "0x8007")]).report(None);
    assert_mentions(
        report.problem.unwrap(),
        &["ib0:2: SPARSEWIRE_IB_PKEY is 0x8007"],
    );
}

#[test]
fn settings_reach_the_queue_pair() {
    let fabric = Fabric::new(0);
    let host = |name, host: u8, pkeys: &[u16], ring| {
        let port = |subnet: &str| PortSpec {
            pkeys: pkeys.into(),
            ..PortSpec::roce(&[
                (1, &format!("{subnet}.{host}"), 2),
                (5, &format!("{subnet}.1{host}"), 2),
            ])
        };
        let settings = [
            ("HCA", &*format!("={name}:2")),
            ("GID_INDEX", "5"),
            ("SL", "3"),
            ("TC", "106"),
            ("PKEY", "7"),
            ("TIMEOUT", "20"),
            ("RING_BYTES", ring),
        ];
        config(fabric.host(
            &[Card::new(name, [port("192.0.2"), port("198.51.100")])],
            &settings,
        ))
    };
    let (client, _server) = try_pair(
        &host("a", 1, &[0xffff, 7, 0x8007], "4M"),
        &host("b", 2, &[0x8007], "2M"),
    )
    .unwrap();
    assert_eq!(client.max_in_place_bytes(), (2 << 20) / 4);
    assert_in_use(&fabric, &[("a", 1), ("b", 1)]);
    for (name, attr) in fabric.queue_pairs() {
        let route = attr.ah_attr;
        assert_eq!(
            (
                attr.port_num,
                route.grh.sgid_index,
                route.sl,
                route.grh.traffic_class
            ),
            (2, 5, 3, 106)
        );
        assert_eq!(
            (attr.timeout, attr.retry_cnt, attr.pkey_index),
            (20, 7, if name == "a" { 2 } else { 0 })
        );
    }
}

#[test]
fn infiniband_uses_a_global_route_only_across_subnets() {
    for (prefix, is_global) in [(0xfe80, 0), (0xfec0, 1)] {
        let fabric = Fabric::new(0);
        let mut far = PortSpec::infiniband(2);
        far.gids[0].1 = std::net::Ipv6Addr::new(prefix, 0, 0, 0, 2, 0, 0, 2);
        let _pair = try_pair(
            &plain_host(&fabric, 1),
            &config(fabric.host(&[Card::new("sim1", [far])], &[])),
        )
        .unwrap();
        let routes: Vec<_> = fabric
            .queue_pairs()
            .iter()
            .map(|(_, attr)| (attr.ah_attr.is_global, attr.timeout))
            .collect();
        assert_eq!(routes, [(is_global, 18); 2]);
    }
}

#[test]
fn mixed_link_layers_are_refused_and_infiniband_is_preferred() {
    let fabric = Fabric::new(0);
    let ethernet = config(fabric.host(&[roce("eth", "192.0.2.1")], &[]));
    let error = try_pair(&ethernet, &plain_host(&fabric, 1)).unwrap_err();
    assert_mentions(
        error,
        &[
            "link layers",
            "eth:1 (RoCE v2, 192.0.2.1)",
            "sim0:1 (InfiniBand, LID 1)",
        ],
    );

    let both = |lid| {
        config(fabric.host(
            &[
                roce("eth", &format!("192.0.2.{lid}")),
                Card::new("ib", [PortSpec::infiniband(lid)]),
            ],
            &[],
        ))
    };
    let _pair = try_pair(&both(2), &both(3)).unwrap();
    assert_in_use(&fabric, &[("ib", 2)]);
}

#[test]
fn connections_spread_over_the_near_cards_and_keep_to_their_rail() {
    let fabric = Fabric::new(0);
    let host = |host: u8| {
        let rail = |name, subnet, switch| {
            Card::new(
                name,
                [PortSpec {
                    switch,
                    ..PortSpec::roce(&[(0, &format!("{subnet}.{host}"), 2)])
                }],
            )
        };
        let far = Card {
            is_far: true,
            ..rail("far", "203.0.113", 0)
        };
        config(fabric.host(
            &[
                far,
                rail("rail1", "192.0.2", 1),
                rail("rail2", "198.51.100", 2),
            ],
            &[],
        ))
    };
    let (client, server) = (host(1), host(2));
    let _pairs: Vec<_> = (0..6)
        .map(|_| try_pair(&client, &server).unwrap())
        .collect();
    assert_in_use(&fabric, &[("rail1", 6), ("rail2", 6)]);
}

#[test]
fn a_pair_of_ports_without_a_path_gives_way_to_the_next() {
    let fabric = Fabric::new(0);
    let card = |name, lid, switch| {
        Card::new(
            name,
            [PortSpec {
                switch,
                ..PortSpec::infiniband(lid)
            }],
        )
    };
    let server = config(fabric.host(
        &[
            card("storage", 1, 1),
            Card {
                is_far: true,
                ..card("compute", 2, 0)
            },
        ],
        &[],
    ));
    let client = plain_host(&fabric, 3);
    let _first = try_pair(&client, &server).unwrap();
    assert_in_use(&fabric, &[("compute", 1), ("sim0", 1)]);
    // The next connection does not wait for the same failure.
    let before = fabric.counts().registrations;
    let _second = try_pair(&client, &server).unwrap();
    assert_eq!(fabric.counts().registrations - before, 4);
}

/// How many links fit each of the server's completion queues, once its poller has heard from 40.
fn queues_for_a_crowd(card: impl Fn(&str, u16) -> Card) -> Vec<usize> {
    const CLIENTS: usize = 40;
    let fabric = Fabric::new(0);
    let server = config(fabric.host(&[card("a", 1), card("b", 2)], &[])).ring_bytes(4096);
    let mut poller = Poller::new(&server).unwrap();
    let acceptor = Listener::bind("127.0.0.1:0", &server)
        .unwrap()
        .serve(vec![poller.handle()])
        .unwrap();
    let client = plain_host(&fabric, 3);
    let mut clients: Vec<_> = (0..CLIENTS)
        .map(|_| connect(acceptor.local_addr(), &client).unwrap())
        .collect();
    clients
        .iter_mut()
        .for_each(|client| client.send(b"here").unwrap());
    let (mut events, mut heard) = (Vec::new(), 0);
    while heard < CLIENTS {
        poller.poll(&mut events, TIMEOUT).unwrap();
        assert!(!events.is_empty());
        for event in &events {
            if let crate::Event::Readable(id) = *event {
                heard += poller
                    .channel(id)
                    .unwrap()
                    .try_recv()
                    .unwrap()
                    .iter()
                    .count();
            }
        }
    }
    let mut queues = fabric.completion_queues();
    queues.retain(|(card, _)| card != "sim0");
    assert!(
        queues.iter().all(|(card, _)| *card == queues[0].0),
        "a poller keeps to one card"
    );
    queues.iter().map(|(_, entries)| entries / 255).collect()
}

#[test]
fn full_completion_queues_are_joined_by_one_as_large_as_them_all() {
    let card = |name: &str, lid| Card::new(name, [PortSpec::infiniband(lid)]);
    assert_eq!(queues_for_a_crowd(card), [1, 1, 2, 4, 8, 16, 32]);
    let small = |name: &str, lid| Card {
        max_cqe: 2047,
        ..card(name, lid)
    };
    assert_eq!(queues_for_a_crowd(small), [1, 1, 2, 4, 8, 8, 8, 8]);
}
