//! Tables that are defined without a seed.

use super::*;

on_every_transport!(a_definition_without_a_seed_opens_and_loads_a_table_stored_with_seed_0);

fn normal(seed: Option<u64>) -> TableOptions {
    let init = Init::normal(0.0, 0.1, seed.unwrap_or(9));
    TableOptions::new(Optimizer::sgd(1.0)).init(if seed.is_some() {
        init
    } else {
        init.without_seed()
    })
}

const KEYS: [u64; 6] = [0, 1, 2, 3, 4, 5];

#[test]
fn the_name_gives_the_seed() {
    let clusters = [Cluster::start("shm", 1), Cluster::start("tcp", 3)];
    let rows = clusters.each_ref().map(|cluster| {
        ["users", "items"].map(|name| {
            let table = cluster
                .client()
                .sparse_table(name, 4, &normal(None))
                .unwrap();
            let mut expected = [0.0; 4];
            table.spec().options.init.fill(0, &mut expected);
            assert_eq!(pull(&table, &[0]), expected);
            pull(&table, &KEYS)
        })
    });
    assert_eq!(rows[0], rows[1]);
    assert!(rows[0][0].iter().zip(&rows[0][1]).all(|(a, b)| a != b));
    // XXH3-64 of the name, by `xxhash.xxh3_64_intdigest`. Stored tables depend on it.
    let client = clusters[0].client();
    client
        .sparse_table("users", 4, &normal(Some(5_541_857_840_182_343_273)))
        .unwrap();
    let other = client
        .sparse_table("users", 4, &normal(Some(0)))
        .unwrap_err();
    assert_eq!(other.kind(), ErrorKind::Conflict);
}

fn a_definition_without_a_seed_opens_and_loads_a_table_stored_with_seed_0(transport: &str) {
    let disk = Disk::new();
    let earlier = disk.cluster(transport, 1, &[]);
    let stored = earlier
        .client()
        .sparse_table("t", 4, &normal(Some(0)))
        .unwrap();
    stored.push(&[1], &[1.0; 4]).unwrap();
    earlier.client().save("old").unwrap();
    let expected = pull(&stored, &KEYS);

    for servers in [1, 2] {
        let cluster = disk.cluster(transport, servers, &[]);
        let open = || {
            cluster
                .client()
                .sparse_table("t", 4, &normal(None))
                .unwrap()
        };
        let before = open();
        let fresh = pull(&before, &KEYS);
        cluster.client().save("new").unwrap();
        assert_ne!(fresh[..4], expected[..4]);
        for (name, rows) in [("old", &expected), ("new", &fresh)] {
            cluster.client().load(name).unwrap();
            let mut initial = [0.0; 4];
            before.initial(&[0], &mut initial).unwrap();
            assert_eq!(initial, rows[..4]);
            assert_eq!([&pull(&before, &KEYS), &pull(&open(), &KEYS)], [rows; 2]);
        }
        cluster.client().drop_table("t").unwrap();
        cluster.client().load("old").unwrap();
        assert_eq!(pull(&open(), &KEYS), expected);
    }
}
