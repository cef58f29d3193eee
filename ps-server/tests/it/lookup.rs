//! Pooled lookups and pushes.

use sparsewire::{Bags, Client, ErrorKind, Init, Pooling, Pull};

use crate::sparse::plain_sgd;
use crate::support::{Cluster, assert_close, pull, random_values};

on_every_transport!(
    a_server_returns_only_the_bags_that_it_has_keys_of,
    bags_pool_as_in_pytorch,
    random_bags_match_pooling_by_hand,
    long_lookups_add_each_bag_in_order,
    a_network_carries_pooled_rows,
    bad_bags_are_refused,
);

/// The expected values are those of `torch.nn.functional.embedding_bag`.
fn bags_pool_as_in_pytorch(transport: &str) {
    let cluster = Cluster::start(transport, 3);
    let table = cluster.client().sparse_table("t", 2, &plain_sgd()).unwrap();
    table
        .assign(&[0, 1, 2], &[1.0, -2.0, 3.0, -4.0, -5.0, -6.0])
        .unwrap();
    let (keys, offsets) = ([0, 1, 2, 2, 0, 1], [0, 2, 2, 3, 6]);
    let lookup = |bags| {
        let mut out = [f32::NAN; 10];
        table.lookup(&keys, bags, &mut out).unwrap();
        out
    };
    let bags = |pooling| Bags::new(&offsets, pooling);
    assert_eq!(
        lookup(bags(Pooling::Sum)),
        [4.0, -6.0, 0.0, 0.0, -5.0, -6.0, -1.0, -12.0, 0.0, 0.0]
    );
    assert_eq!(
        lookup(bags(Pooling::Mean)),
        [2.0, -3.0, 0.0, 0.0, -5.0, -6.0, -1.0 / 3.0, -4.0, 0.0, 0.0]
    );
    assert_eq!(
        lookup(bags(Pooling::Max)),
        [3.0, -2.0, 0.0, 0.0, -5.0, -6.0, 3.0, -2.0, 0.0, 0.0]
    );
    let weighted = bags(Pooling::Sum).weights(&[2.0, 1.0, -1.0, 0.0, 0.5, 1.0]);
    assert_eq!(
        lookup(weighted),
        [5.0, -8.0, 0.0, 0.0, 5.0, 6.0, 3.5, -5.0, 0.0, 0.0]
    );

    let (singletons, mut rows) = (Bags::new(&[0, 1, 2], Pooling::Mean), [f32::NAN; 6]);
    table
        .push_pooled(&[0, 1, 0], singletons, &[1.0; 6])
        .unwrap();
    table.lookup(&[1, 0, 1], singletons, &mut rows).unwrap();
    assert_eq!(rows, [2.0, -5.0, -1.0, -4.0, 2.0, -5.0]);

    table
        .lookup(&[], Bags::new(&[], Pooling::Sum), &mut [])
        .unwrap();
    let mut empty = [f32::NAN; 4];
    table
        .lookup(&[], Bags::new(&[0, 0], Pooling::Max), &mut empty)
        .unwrap();
    assert_eq!(empty, [0.0; 4]);
}

fn long_lookups_add_each_bag_in_order(transport: &str) {
    let (cluster, mut rng) = (Cluster::start(transport, 1), fastrand::Rng::with_seed(6));
    for dim in [9, 16, 32, 64] {
        let options = plain_sgd().init(Init::normal(0.0, 1.0, 1));
        let table = cluster
            .client()
            .sparse_table(&dim.to_string(), dim, &options)
            .unwrap();
        table
            .push(&Vec::from_iter(0..100), &random_values(&mut rng, 100 * dim))
            .unwrap();
        let keys = Vec::from_iter((0..5000).map(|_| rng.u64(..200)));
        // The last bag is longer than what is read at once.
        let mut offsets = Vec::from_iter((0..900).map(|_| rng.usize(..3000)).chain([0]));
        offsets.sort_unstable();
        let (rows, weights) = (pull(&table, &keys), random_values(&mut rng, keys.len()));
        let plain = Bags::new(&offsets, Pooling::Sum);
        for bags in [plain, plain.weights(&weights)] {
            let mut expected = vec![0.0; offsets.len() * dim];
            for (sum, entries) in expected.chunks_mut(dim).zip(bags.ranges(keys.len())) {
                for entry in entries {
                    let weight = bags.get_weights().map_or(1.0, |it| it[entry]);
                    (0..dim).for_each(|i| sum[i] += rows[entry * dim + i] * weight);
                }
            }
            let mut out = vec![f32::NAN; expected.len()];
            table.lookup(&keys, bags, &mut out).unwrap();
            // Over a network, a long bag is summed in pieces.
            assert_close(&out, &expected, if transport == "shm" { 0.0 } else { 1e-3 });
        }
    }
}

fn random_bags_match_pooling_by_hand(transport: &str) {
    const DIM: usize = 9;
    let mut rng = fastrand::Rng::with_seed(5);
    for servers in [1, 3] {
        let cluster = Cluster::start(transport, servers);
        let client = cluster.client();
        let options = plain_sgd().init(Init::normal(0.0, 1.0, 1));
        let tables = [
            client.sparse_table("s", DIM, &options).unwrap(),
            client.bounded_table("b", 200, DIM, &options).unwrap(),
        ];
        let all: Vec<u64> = (0..200).collect();
        for case in 0..48 {
            let table = &tables[case % 2];
            let keys: Vec<u64> = (0..rng.usize(0..150)).map(|_| rng.u64(0..200)).collect();
            // Few bags make a pooled push the smaller form, and many the plain one.
            let mut offsets: Vec<usize> = (0..if rng.bool() { 3 } else { 80 })
                .map(|_| rng.usize(0..=keys.len()))
                .collect();
            offsets.push(0);
            offsets.sort_unstable();
            let pooling = [Pooling::Sum, Pooling::Mean, Pooling::Max][case % 3];
            let (mut bags, mut weights) = (Bags::new(&offsets, pooling), vec![1.0; keys.len()]);
            if rng.bool() {
                weights = random_values(&mut rng, keys.len());
                bags = bags.weights(&weights);
            }
            let grads = random_values(&mut rng, offsets.len() * DIM);

            let before = pull(table, &all);
            let (mut pooled, mut after) = (vec![0.0; grads.len()], before.clone());
            for (bag, &start) in offsets.iter().enumerate() {
                let members = start..offsets.get(bag + 1).copied().unwrap_or(keys.len());
                let scale = if pooling == Pooling::Mean {
                    1.0 / members.len() as f32
                } else {
                    1.0
                };
                for column in (0..DIM).filter(|_| !members.is_empty()) {
                    let terms = members
                        .clone()
                        .map(|i| before[keys[i] as usize * DIM + column] * weights[i] * scale);
                    pooled[bag * DIM + column] = if pooling == Pooling::Max {
                        terms.fold(f32::MIN, f32::max)
                    } else {
                        terms.sum()
                    };
                    members.clone().for_each(|i| {
                        after[keys[i] as usize * DIM + column] -=
                            grads[bag * DIM + column] * weights[i] * scale
                    });
                }
            }

            let mut out = vec![f32::NAN; pooled.len()];
            table.lookup(&keys, bags, &mut out).unwrap();
            assert_close(&out, &pooled, 1e-4);
            out.fill(f32::NAN);
            client
                .pull_many_async(&[Pull::new(table, &keys).bags(bags)])
                .unwrap()
                .wait(&mut out)
                .unwrap();
            assert_close(&out, &pooled, 1e-4);
            if pooling != Pooling::Max {
                table.push_pooled(&keys, bags, &grads).unwrap();
                assert_close(&pull(table, &all), &after, 1e-4);
            }
        }
    }
}

fn a_network_carries_pooled_rows(transport: &str) {
    let cluster = Cluster::start(transport, 1);
    let client = Client::connect(&cluster.config().mapped_reads(false)).unwrap();
    let table = client.sparse_table("t", 4096, &plain_sgd()).unwrap();
    let (keys, bags) = (
        (0..100).collect::<Vec<u64>>(),
        Bags::new(&[0], Pooling::Sum),
    );
    let before = client.stats();
    table.push_pooled(&keys, bags, &[1.0; 4096]).unwrap();
    let mut sum = [0.0; 4096];
    table.lookup(&keys, bags, &mut sum).unwrap();
    assert_eq!(sum, [-100.0; 4096]);
    // The 100 rows themselves would take a request for each few of them.
    assert_eq!(client.stats().requests - before.requests, 2);
    assert!(client.stats().request_bytes - before.request_bytes < 2 * 4096 * 4);
}

fn bad_bags_are_refused(transport: &str) {
    let cluster = Cluster::start(transport, 1);
    let table = cluster.client().sparse_table("t", 1, &plain_sgd()).unwrap();
    for (offsets, cause) in [
        (&[1, 2][..], "start at 0"),
        (&[0, 2, 1], "rise"),
        (&[0, 4], "outside"),
        (&[], "no offsets"),
    ] {
        let error = table
            .lookup(
                &[1, 2, 3],
                Bags::new(offsets, Pooling::Sum),
                &mut vec![0.0; offsets.len()],
            )
            .unwrap_err();
        assert!(
            error.kind() == ErrorKind::InvalidArgument && error.to_string().contains(cause),
            "{error}"
        );
    }
    let bags = Bags::new(&[0, 1], Pooling::Sum);
    let kind = |bags, grads| table.push_pooled(&[7, 8], bags, grads).unwrap_err().kind();
    assert_eq!(
        kind(bags.weights(&[1.0]), &[1.0, 1.0]),
        ErrorKind::InvalidArgument
    );
    assert_eq!(
        kind(Bags::new(&[0, 1], Pooling::Max), &[1.0, 1.0]),
        ErrorKind::InvalidArgument
    );
    assert_eq!(
        kind(bags.weights(&[1.0, f32::NAN]), &[1.0, 1.0]),
        ErrorKind::NotFinite
    );
    assert_eq!(
        table
            .push_pooled(&[7, 8], bags, &[1.0, f32::NAN])
            .unwrap_err()
            .keys(),
        [8]
    );
    assert!(table.is_empty().unwrap());
}

fn a_server_returns_only_the_bags_that_it_has_keys_of(transport: &str) {
    const DIM: usize = 64;
    let cluster = Cluster::start(transport, 4);
    let client = Client::connect(&cluster.config().mapped_reads(false)).unwrap();
    let table = client.bounded_table("t", 800, DIM, &plain_sgd()).unwrap();
    let ids = Vec::from_iter(0..800);
    table
        .assign(
            &ids,
            &Vec::from_iter((0..800 * DIM).map(|at| (at / DIM) as f32)),
        )
        .unwrap();
    // Ids are dealt in rotation, so both of a bag's are on one server.
    let keys = Vec::from_iter((0..400).flat_map(|id| [id, id + 400]));
    let (offsets, mut sums) = (Vec::from_iter((0..800).step_by(2)), vec![0.0; 400 * DIM]);
    let reply_bytes = || {
        client
            .server_stats()
            .unwrap()
            .iter()
            .map(|server| server.reply_bytes)
            .sum::<u64>()
    };
    let before = reply_bytes();
    table
        .lookup(&keys, Bags::new(&offsets, Pooling::Sum), &mut sums)
        .unwrap();
    let bytes = (reply_bytes() - before) as usize;
    assert!(
        sums.chunks(DIM)
            .zip(0..)
            .all(|(sum, id)| sum == [(2 * id + 400) as f32; DIM])
    );
    assert!(
        (4 * sums.len()..5 * sums.len()).contains(&bytes),
        "{bytes} bytes"
    );
}
