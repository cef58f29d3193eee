//! Connections between common hosts, with no settings.

use super::*;
use crate::rdma::sim::hosts::*;

#[test]
fn a_pod_uses_its_own_entry_of_a_shared_gid_table() {
    for has_new_library in [true, false] {
        let fabric = Fabric::new(0);
        let [client, server] = [1, 2].map(|host| {
            let mut cards = pod(host);
            cards[0].has_new_library = has_new_library;
            config(fabric.host(&cards, &[]))
        });
        let mut pair = try_pair(&client, &server).unwrap();
        talk(&mut pair);
        let pairs = fabric.queue_pairs();
        let indices: Vec<_> = pairs
            .iter()
            .map(|(_, attr)| attr.ah_attr.grh.sgid_index)
            .collect();
        assert_eq!(indices, [11, 11]);
    }
}

#[test]
fn a_pod_without_an_interface_on_the_card_is_told_so_and_may_still_name_an_entry() {
    let fabric = Fabric::manual(0);
    let mut cards = pod(1);
    cards[0].ports[0].gids.truncate(8);
    let problem = fabric.host(&cards, &[]).report(None).problem.unwrap();
    assert_mentions(problem, &["mlx5_0:1", "other network namespaces"]);
    let report = fabric.host(&cards, &[("GID_INDEX", "3")]).report(None);
    assert_eq!(report.devices[0].ports[0].gid.as_ref().unwrap().index, 3);
}

fn configs(fabric: &Fabric, cards: [Vec<Card>; 2]) -> [Config; 2] {
    cards.map(|cards| config(fabric.host(&cards, &[])))
}

/// A working connection, and the pairs of ports that were tried for it.
fn count_tries(fabric: &Fabric, [client, server]: &[Config; 2]) -> ((Channel, Channel), u64) {
    let before = fabric.counts().registrations;
    let mut pair = try_pair(client, server).unwrap();
    talk(&mut pair);
    (pair, (fabric.counts().registrations - before) / 4)
}

/// The card that a first connection uses at both ends, and the tries that it took.
fn first_connection(cards: [Vec<Card>; 2]) -> (String, u64) {
    let fabric = Fabric::new(0);
    let (_pair, tries) = count_tries(&fabric, &configs(&fabric, cards));
    let [(card, 2)] = &cards_in_use(&fabric)[..] else {
        panic!("the ends differ: {:?}", cards_in_use(&fabric));
    };
    (card.clone(), tries)
}

#[test]
fn gpu_servers_spread_over_their_rails_and_waste_no_try() {
    let fabric = Fabric::new(0);
    let hosts = configs(&fabric, [gpu_server(1, 10), gpu_server(2, 10)]);
    let mut pairs = Vec::new();
    for _ in 0..16 {
        let (pair, tries) = count_tries(&fabric, &hosts);
        assert_eq!(tries, 1);
        pairs.push(pair);
    }
    let mut expected = RAILS.map(|rail| (rail, 4));
    expected.sort_unstable();
    assert_in_use(&fabric, &expected);
}

#[test]
fn a_pinned_client_gets_a_rail_on_its_own_socket() {
    let fabric = Fabric::new(0);
    let mut client = gpu_server(1, 10);
    client
        .iter_mut()
        .for_each(|card| card.is_far = !RAILS[4..].contains(&&*card.name));
    let hosts = configs(&fabric, [client, gpu_server(2, 10)]);
    let pairs: Vec<_> = (0..8).map(|_| count_tries(&fabric, &hosts)).collect();
    assert!(pairs.iter().all(|(_, tries)| *tries == 1));
    let used: Vec<_> = cards_in_use(&fabric)
        .into_iter()
        .map(|(card, _)| card)
        .collect();
    assert_eq!(used, ["mlx5_10", "mlx5_11", "mlx5_8", "mlx5_9"]);
}

#[test]
fn clients_with_one_card_spread_over_a_servers_eight() {
    let fabric = Fabric::new(0);
    let mut server = gpu_server(2, 10);
    server[4..12]
        .iter_mut()
        .for_each(|card| card.ports[0].switch = 10);
    let client = gpu_server(1, 10)[4..5].to_vec();
    let hosts = configs(&fabric, [client, server]);
    let _pairs: Vec<_> = (0..8).map(|_| count_tries(&fabric, &hosts)).collect();
    assert_eq!(cards_in_use(&fabric).len(), 8);
}

#[test]
fn processes_with_one_id_start_on_different_cards() {
    let fabric = Fabric::manual(0);
    let starts = (0..32).map(|_| fabric.host(&[], &[]).host().next_turn() % 8);
    // By chance, this fails once in 60 million runs.
    assert!(starts.collect::<std::collections::BTreeSet<_>>().len() > 4);
}

#[test]
fn gpu_servers_on_different_fabrics_meet_on_roce_and_remember_it() {
    let fabric = Fabric::new(0);
    let hosts = configs(&fabric, [gpu_server(1, 10), gpu_server(2, 20)]);
    let (first, second) = (count_tries(&fabric, &hosts), count_tries(&fabric, &hosts));
    assert_eq!((first.1, second.1), (3, 1));
    assert_in_use(&fabric, &[(STORAGE, 4)]);

    // That does not keep a client of the server's own fabric off it.
    drop((first, second));
    fabric.assert_nothing_is_left();
    let [_, server] = hosts;
    let hosts = [config(fabric.host(&gpu_server(3, 20), &[])), server];
    let _third = count_tries(&fabric, &hosts);
    assert!(RAILS.contains(&&*cards_in_use(&fabric)[0].0));
}

#[test]
fn ports_under_different_subnet_managers_cost_no_try() {
    let mut other = gpu_server(2, 20);
    other[4..12]
        .iter_mut()
        .for_each(|card| card.ports[0].manager_lid = 7);
    assert_eq!(
        first_connection([gpu_server(1, 10), other]),
        (STORAGE.into(), 1)
    );
}

#[test]
fn nvswitch_devices_cost_a_roce_cluster_no_try() {
    let cards = [1, 2].map(|host| [nvswitch_devices(host), broadcom(host)].concat());
    assert_eq!(first_connection(cards), ("bnxt_re0".into(), 1));
}

#[test]
fn one_bad_cable_does_not_send_a_connection_to_a_slower_network() {
    let mut server = gpu_server(2, 10);
    server
        .iter_mut()
        .for_each(|card| card.is_far = card.name != RAILS[0]);
    server[4].ports[0].switch = 99;
    let (card, tries) = first_connection([gpu_server(1, 10), server]);
    assert!(
        RAILS[1..].contains(&&*card) && tries == 2,
        "{card} after {tries}"
    );
}

#[test]
fn more_dead_ports_than_an_offer_holds_do_not_hide_a_working_one() {
    // Names as long as they can be, so that the message is what limits the offer.
    let dead = |host: u8, n: u16| {
        let port = PortSpec {
            switch: host.into(),
            ..PortSpec::infiniband(100 * u16::from(host) + n)
        };
        Card::new(&format!("{n:063}"), [port])
    };
    let cards = [1, 2].map(|host| {
        (0..20)
            .map(|n| dead(host, n))
            .chain(broadcom(host))
            .collect()
    });
    assert_eq!(first_connection(cards), ("bnxt_re0".into(), 3));
}

#[test]
fn dead_ports_alone_leave_time_for_tcp() {
    let fabric = Fabric::new(0);
    let cards = [gpu_server(1, 10), gpu_server(2, 20)].map(|cards| cards[..12].to_vec());
    let [client, server] =
        configs(&fabric, cards).map(|config| config.transports("rdma,tcp").unwrap());
    let mut pair = try_pair(&client.timeout(Duration::from_secs(4)), &server).unwrap();
    assert_eq!(pair.0.transport(), "tcp");
    talk(&mut pair);
}

#[test]
fn the_faster_link_goes_first_whatever_its_link_layer() {
    let host = |host: u8| {
        let port = |rate_gbps, port| PortSpec { rate_gbps, ..port };
        let roce = |subnet| PortSpec::roce(&[(0, &format!("{subnet}.{host}"), 2)]);
        vec![
            Card::new("a", [port(25, roce("192.0.2"))]),
            Card::new("b", [port(100, PortSpec::infiniband(host.into()))]),
            Card::new("c", [port(200, roce("198.51.100"))]),
            Card::new("d", [port(400, roce("203.0.113"))]),
        ]
    };
    for (count, fastest) in [(2, "b"), (3, "c"), (4, "d")] {
        let cards = [1, 2].map(|n| host(n)[..count].to_vec());
        assert_eq!(first_connection(cards), (fastest.into(), 1));
    }
    let report = Fabric::manual(0).host(&host(1), &[]).report(None);
    let rates: Vec<_> = report
        .devices
        .iter()
        .map(|device| device.ports[0].rate_mbps)
        .collect();
    assert_eq!(rates, [25_000, 100_000, 200_000, 400_000]);
}

#[test]
fn a_bond_is_used_through_the_device_that_holds_its_address() {
    assert_eq!(
        first_connection([1, 2].map(bonded_by_the_card)),
        ("mlx5_bond_0".into(), 1)
    );
    assert_eq!(
        first_connection([1, 2].map(bonded_by_the_kernel)),
        ("mlx5_1".into(), 1)
    );
}

#[test]
fn the_conformance_suite_passes_between_a_broadcom_card_and_a_pod() {
    let fabric = Fabric::new(0);
    let [client, server] = configs(&fabric, [pod(1), broadcom(2)]);
    let report = Suite::new(server)
        .client_config(client)
        .max_bytes(600_000)
        .run();
    assert_eq!(report.skipped, ["a_peer_killed_mid_message_is_a_death"]);
}
