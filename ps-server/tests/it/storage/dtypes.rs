//! Rows and gradients in 16 bits.

use sparsewire::{
    Bags, CheckpointOptions, Client, Dtype, ErrorKind, Init, Mode, Optimizer, Pooling, Table,
    TableOptions,
};

use super::{contents, optimizers};
use crate::sparse::plain_sgd;
use crate::support::{Cluster, assert_close, assert_error, pull, random_values, scaled};

on_every_transport!(
    training_gives_the_same_bits_on_any_number_of_servers_and_stays_near_float32,
    rows_and_gradients_travel_in_half_the_bytes,
);

const HALVES: [Dtype; 2] = [Dtype::BFloat16, Dtype::Float16];

fn train(table: &Table, steps: std::ops::Range<u64>) {
    for step in steps {
        let mut rng = fastrand::Rng::with_seed(step);
        let keys = Vec::from_iter((0..30).map(|_| rng.u64(..40)));
        table
            .push(&keys, &random_values(&mut rng, keys.len() * table.dim()))
            .unwrap();
    }
}

fn training_gives_the_same_bits_on_any_number_of_servers_and_stays_near_float32(transport: &str) {
    let clusters = [1, 3].map(|servers| Cluster::for_workers(transport, servers, 1));
    let (clients, keys) = (
        clusters.each_ref().map(|it| it.worker(0)),
        Vec::from_iter(0..50),
    );
    let shapes = [
        (5, Mode::Async, false),
        (32, Mode::Sync, true),
        (64, Mode::Async, false),
    ];
    let cases = optimizers()
        .into_iter()
        .flat_map(|it| shapes.map(|shape| (it.clone(), shape)));
    for (number, (optimizer, (dim, mode, is_bounded))) in
        cases.enumerate().take(scaled(transport, 100))
    {
        let options = TableOptions::new(optimizer)
            .mode(mode)
            .init(Init::normal(0.0, 0.1, 3));
        let rows = |client: &Client, dtype: Dtype| {
            let (name, options) = (format!("{number} {dtype}"), options.clone().dtype(dtype));
            let table = match is_bounded {
                true => client.bounded_table(&name, 50, dim, &options).unwrap(),
                false => client.sparse_table(&name, dim, &options).unwrap(),
            };
            let mut initial = vec![0.0; keys.len() * dim];
            table.initial(&keys, &mut initial).unwrap();
            assert_eq!(pull(&table, &keys), initial);
            train(&table, 0..8);
            let (rows, mut sums) = (pull(&table, &keys), vec![0.0; dim]);
            table
                .lookup(&[3, 45], Bags::new(&[0], Pooling::Sum), &mut sums)
                .unwrap();
            assert!((0..dim).all(|at| sums[at] == rows[3 * dim + at] + rows[45 * dim + at]));
            rows
        };
        let exact = rows(&clients[0], Dtype::Float32);
        for (dtype, tolerance) in HALVES.into_iter().zip([0.04, 0.005]) {
            let [alone, spread] = clients.each_ref().map(|client| rows(client, dtype));
            assert!(alone == spread && alone != exact, "{options:?}");
            assert_close(&alone, &exact, tolerance);
        }
    }
}

fn rows_and_gradients_travel_in_half_the_bytes(transport: &str) {
    let cluster = Cluster::start(transport, 2);
    let client = Client::connect(&cluster.config().mapped_reads(false)).unwrap();
    let options = plain_sgd()
        .dtype(Dtype::BFloat16)
        .grad_dtype(Dtype::BFloat16);
    let (table, keys) = (
        client.sparse_table("t", 63, &options).unwrap(),
        Vec::from_iter(0..1000),
    );
    // Alone each would round down to 1, and their sum is not rounded until it has been taken.
    let grads = [[-1.0; 63 * 1000], [-0.003; 63 * 1000], [-0.003; 63 * 1000]].concat();
    table.push(&keys.repeat(3), &grads).unwrap();
    assert!(pull(&table, &keys) == [1.0078125; 63 * 1000]);
    let stats = client.server_stats().unwrap();
    let pushed: u64 = stats.iter().map(|it| it.requests["push"].bytes).sum();
    let replied: u64 = stats.iter().map(|it| it.reply_bytes).sum();
    assert!(
        pushed < 137_000 && replied < 140_000,
        "{pushed} and {replied}"
    );
}

#[test]
fn ten_thousand_updates_far_below_the_last_place_add_up_to_the_right_mean() {
    let cluster = Cluster::start("shm", 1);
    let (client, keys) = (cluster.client(), Vec::from_iter(0..8));
    for (dtype, last_place) in HALVES.into_iter().zip([2f32.powi(-7), 2f32.powi(-10)]) {
        let table = client
            .sparse_table(&dtype.to_string(), 64, &plain_sgd().dtype(dtype))
            .unwrap();
        table.assign(&keys, &[1.0; 512]).unwrap();
        (0..10_000).for_each(|_| {
            drop(
                table
                    .push_async(&keys, &[-last_place / 256.0; 512])
                    .unwrap(),
            )
        });
        let moved = pull(&table, &keys)
            .iter()
            .map(|it| (it - 1.0) / last_place)
            .sum::<f32>()
            / 512.0;
        // Each value's steps are binomial, so the mean's deviation is 0.28.
        assert!((moved - 10_000.0 / 256.0).abs() < 1.0, "{dtype}: {moved}");
    }
}

#[test]
fn a_value_that_is_too_large_is_refused_or_stops_at_the_largest() {
    let cluster = Cluster::start("shm", 2);
    let table = cluster
        .client()
        .sparse_table("t", 1, &plain_sgd().dtype(Dtype::Float16))
        .unwrap();
    let refusal = table.assign(&[1, 2, 3], &[1.0, 70_000.0, 1.0]).unwrap_err();
    assert_error(
        refusal,
        ErrorKind::NotFinite,
        &["key 2", "6.5504e4 in float16"],
    );
    assert_eq!(table.len().unwrap(), 0);
    table.push(&[1, 2], &[1e9, -1e9]).unwrap();
    assert_eq!(pull(&table, &[1, 2]), [-65504.0, 65504.0]);
}

#[test]
fn a_checkpoint_has_the_tables_type_and_training_goes_on_with_the_same_bits() {
    let directory = tempfile::tempdir().unwrap();
    let args = ["--checkpoint-dir", directory.path().to_str().unwrap()];
    let clusters = [3, 2, 1].map(|servers| Cluster::with_args("shm", servers, &args));
    let [first, second, third] = clusters.each_ref().map(Cluster::client);
    let options = TableOptions::new(Optimizer::adagrad(0.1));
    let table = first
        .sparse_table("t", 7, &options.clone().dtype(Dtype::BFloat16))
        .unwrap();
    train(&table, 0..5);
    first.save("half").unwrap();
    let (saved, manifest) = (
        contents(&table),
        std::fs::read(directory.path().join("half/manifest.json")).unwrap(),
    );
    let manifest: serde_json::Value = serde_json::from_slice(&manifest).unwrap();
    let part = directory
        .path()
        .join("half")
        .join(manifest["tables"][0]["parts"][0]["file"].as_str().unwrap());
    let part = std::fs::read(part).unwrap();
    let weights = safetensors::SafeTensors::deserialize(&part)
        .unwrap()
        .tensor("weights")
        .unwrap();
    assert_eq!(
        (&manifest["version"], weights.dtype()),
        (&2.into(), safetensors::Dtype::BF16)
    );

    second.load("half").unwrap();
    let resumed = second.open_table("t").unwrap();
    train(&table, 5..10);
    train(&resumed, 5..10);
    assert!(contents(&table) == contents(&resumed));

    let wide = third.sparse_table("t", 7, &options).unwrap();
    assert_error(
        third.load("half").unwrap_err(),
        ErrorKind::Checkpoint,
        &["another dtype", "keep_modes"],
    );
    third
        .load_with("half", CheckpointOptions::default().keep_modes(true))
        .unwrap();
    assert!(contents(&wide) == saved);
}

#[test]
fn what_cannot_be_stored_so_is_refused_by_name() {
    let cluster = Cluster::start("shm", 1);
    let (client, half) = (cluster.client(), plain_sgd().dtype(Dtype::Float16));
    let limited = plain_sgd().max_rows(5, Default::default());
    for (result, words) in [
        (
            client
                .sparse_table("t", 1, &plain_sgd().dtype(Dtype::Int8))
                .map(drop),
            "cannot be trained",
        ),
        (
            client
                .sparse_table("t", 1, &half.clone().grad_dtype(Dtype::Float16))
                .map(drop),
            "grad_dtype",
        ),
        (
            client.dense_tensor("t", &[4], &half).map(drop),
            "dense tensor",
        ),
        (
            client.bounded_table("t", 9, 1, &limited).map(drop),
            "only a sparse table",
        ),
        (
            client
                .sparse_table("t", 1, &plain_sgd().ttl(Default::default()))
                .map(drop),
            "above 0",
        ),
    ] {
        assert_error(result.unwrap_err(), ErrorKind::InvalidArgument, &[words]);
    }
}
