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
