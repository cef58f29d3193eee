//! Where libraries and drivers differ.

use super::*;
use crate::RegisteredBuffer;

#[test]
fn every_region_has_relaxed_ordering_where_it_is_to_be_had() {
    // Four rings, a buffer and a grant.
    for (has_new_library, refuses_relaxed_ordering, relaxed) in
        [(true, false, 6), (true, true, 0), (false, false, 0)]
    {
        let fabric = Fabric::new(0);
        let [client, server] = [1, 2].map(|lid| {
            let card = Card {
                has_new_library,
                refuses_relaxed_ordering,
                ..Card::new("sim0", [PortSpec::infiniband(lid)])
            };
            config(fabric.host(&[card], &[]))
        });
        let mut pair = try_pair(&client, &server).unwrap();
        let [mut from, mut to] = [(); 2].map(|()| RegisteredBuffer::new(4096).unwrap());
        from.bytes_mut().unwrap().fill(7);
        let grant = pair.1.grant(&mut to, 0..4096, TIMEOUT).unwrap();
        pair.0
            .post_write_from(grant.token(), 0, &from, 0..4096)
            .unwrap();
        talk(&mut pair);
        grant.revoke().unwrap();
        pair.0.reclaim(&from).unwrap();
        assert_eq!(to.bytes().unwrap(), [7; 4096]);
        let counts = fabric.counts();
        assert_eq!(
            (counts.registrations, counts.relaxed_registrations),
            (6, relaxed)
        );
    }
}

fn slow_to_resolve(fabric: &Fabric, address: &str, neighbour_timeouts: u32) -> Config {
    let card = Card {
        neighbour_timeouts,
        ..Card::new("sim0", [PortSpec::roce(&[(0, address, 2)])])
    };
    config(fabric.host(&[card], &[]))
        .transports("rdma,tcp")
        .unwrap()
}

#[test]
fn resolving_a_neighbour_is_tried_again_after_a_time_out() {
    let fabric = Fabric::new(0);
    let client = slow_to_resolve(&fabric, "192.0.2.1", 4);
    let mut pair = try_pair(&client, &slow_to_resolve(&fabric, "192.0.2.2", 1)).unwrap();
    assert_eq!(pair.0.transport(), "rdma");
    talk(&mut pair);
}

#[test]
fn a_neighbour_that_never_resolves_leaves_time_for_tcp() {
    // The side that retries is not always the one in a hurry.
    for [at_client, at_server] in [[u32::MAX, 0], [0, u32::MAX]] {
        let fabric = Fabric::new(0);
        let client =
            slow_to_resolve(&fabric, "192.0.2.1", at_client).timeout(Duration::from_secs(4));
        let mut pair =
            try_pair(&client, &slow_to_resolve(&fabric, "192.0.2.2", at_server)).unwrap();
        assert_eq!(pair.0.transport(), "tcp");
        assert_mentions(&pair.0.skipped()[0], &["192.0.2.2", "to RTR", "timed out"]);
        talk(&mut pair);
    }
}
