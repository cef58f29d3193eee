//! Falling back, and failing with the reason.

use std::sync::Arc;

use super::*;
use crate::rdma::host::Host;
use crate::rdma::verbs::{Calls, interface_gids};
use crate::rdma::{Lingering, RdmaLink, flow::Immediate};
use crate::{ErrorKind, Spin};

#[test]
fn the_list_goes_on_to_tcp_with_the_reason_unless_it_is_rdma_alone() {
    let fabric = Fabric::new(0);
    let card = |lid| Card::new("sim0", [PortSpec::infiniband(lid)]);
    let no_library = Calls::load("libibverbs.so.none");
    let no_library = Some(Arc::new(Host::open(no_library, Box::new(interface_gids))));
    let cases = [
        (
            Rdma {
                host: no_library,
                ..fabric.host(&[], &[])
            },
            "cannot load libibverbs",
        ),
        (fabric.host(&[], &[]), "there is no RDMA device"),
        (
            fabric.host(
                &[Card {
                    refuses_queue_pairs: true,
                    ..card(2)
                }],
                &[],
            ),
            "ibv_create_qp: Invalid argument",
        ),
        (
            fabric.host(
                &[Card::new(
                    "sim0",
                    [PortSpec {
                        switch: 1,
                        ..PortSpec::infiniband(3)
                    }],
                )],
                &[],
            ),
            "IBV_WC_RETRY_EXC_ERR",
        ),
    ];
    let (healthy, or_tcp) = (plain_host(&fabric, 1), |config: &Config| {
        config.clone().transports("rdma,tcp").unwrap()
    });
    for (rdma, reason) in cases {
        let broken = config(rdma);
        for (client, server) in [(&broken, &healthy), (&healthy, &broken)] {
            let (mut sender, mut receiver) = try_pair(&or_tcp(client), &or_tcp(server)).unwrap();
            for channel in [&sender, &receiver] {
                assert_eq!(channel.transport(), "tcp");
                assert_mentions(&channel.skipped()[0], &["rdma", reason]);
            }
            sender.send(b"all the same").unwrap();
            assert_eq!(&*receiver.recv().unwrap(), b"all the same");
            assert_mentions(
                try_pair(client, &or_tcp(server)).unwrap_err(),
                &["no transport works", reason],
            );
        }
    }
    fabric.assert_nothing_is_left();
}

#[test]
fn a_dead_link_names_the_peer_and_the_completion_status() {
    let fabric = Fabric::new(0);
    let (mut client, mut server) = plain_pair(&fabric);
    server.send(b"before").unwrap();
    fabric.settle();
    fabric.cut();
    client.send(b"unsignalled").unwrap();
    assert_eq!(&*client.recv().unwrap(), b"before");
    let error = client.recv().unwrap_err();
    assert_mentions(error, &[client.peer(), "sim0", "IBV_WC_RETRY_EXC_ERR"]);
    // The server had nothing in flight, so only the client can tell it.
    let error = server.recv().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::PeerDied);
    assert_mentions(error, &[server.peer(), "IBV_WC_RETRY_EXC_ERR"]);
}

#[test]
fn a_fatal_device_event_reaches_every_sleeper_and_spinner() {
    for spin in [Spin::Never, Spin::Always] {
        let fabric = Fabric::new(0);
        let (client, server) = (plain_host(&fabric, 1).spin(spin), plain_host(&fabric, 2));
        let (clients, _servers): (Vec<_>, Vec<_>) =
            (0..2).map(|_| try_pair(&client, &server).unwrap()).unzip();
        let start = std::time::Instant::now();
        std::thread::scope(|scope| {
            for mut client in clients {
                scope.spawn(move || {
                    assert_mentions(client.recv().unwrap_err(), &["IBV_EVENT_DEVICE_FATAL"])
                });
            }
            std::thread::sleep(Duration::from_millis(20));
            fabric.kill_devices();
        });
        assert!(start.elapsed() < TIMEOUT);
    }
}

#[test]
fn what_was_sent_before_a_drop_still_arrives() {
    for seed in 0..10 {
        let fabric = Fabric::new(seed);
        let (mut client, mut server) = plain_pair(&fabric);
        // Nothing moves until the dropping thread has given up waiting.
        fabric.pause(true);
        client.send(&[7; 100_000]).unwrap();
        drop(client);
        fabric.pause(false);
        fabric.settle();
        assert_eq!(*server.recv().unwrap(), [7; 100_000]);
        assert_eq!(server.recv().unwrap_err().kind(), ErrorKind::Closed);
        drop(server);
        fabric.assert_nothing_is_left();
    }
}

#[test]
fn a_peer_that_breaks_the_protocol_gets_an_error() {
    let write = |link: &mut RdmaLink, len, immediate| {
        link.post_staged(len, link.peer_ring, Some(Immediate(immediate)), false)
            .unwrap();
    };
    // The length of each write, its immediate data, their number, and the complaint.
    let cases = [
        ((64 << 10) + 1, 0, 1, "an oversized record"),
        (0, 0, 123, "more records than it had credit for"),
        (0, 8 << 28 | 0xf_ffff, 1, "credit that it never had"),
    ];
    for (len, immediate, count, complaint) in cases {
        let fabric = Fabric::manual(0);
        let (mut client, mut server) = plain_pair(&fabric);
        let link = client.link_mut::<Lingering>().unwrap().link();
        (0..count).for_each(|_| write(link, len, immediate));
        fabric.settle();
        let error = server.send(&[0; 1 << 20]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Protocol);
        assert_mentions(error, &[server.peer(), complaint]);
    }
}
