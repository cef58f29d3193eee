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
