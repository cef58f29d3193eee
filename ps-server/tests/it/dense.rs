//! Dense tensors.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use rustix::process::Signal;
use sparsewire::{Client, DenseTensor, ErrorKind, Init, Optimizer, TableOptions};

use crate::rounds::summing;
use crate::sparse::plain_sgd;
use crate::support::{Cluster, assert_close, random_values, scaled};

on_every_transport!(
    tensors_of_any_size_are_pushed_and_pulled,
    a_large_tensor_is_split_evenly_and_steps_as_one,
    a_registered_buffer_is_pushed_and_pulled_in_place,
    the_first_init_wins_and_everyone_reads_it,
    a_small_pull_is_never_half_of_two_updates,
    an_interrupted_push_is_delivered_whole,
);

pub fn value(tensor: &DenseTensor) -> Vec<f32> {
    let mut value = vec![f32::NAN; tensor.size()];
    tensor.pull(&mut value).unwrap();
    value
}

fn tensors_of_any_size_are_pushed_and_pulled(transport: &str) {
    let mut rng = fastrand::Rng::with_seed(2);
    for servers in [1, 3] {
        let cluster = Cluster::start(transport, servers);
        let client = cluster.client();
        for shape in [
            &[][..],
            &[3, 5],
            &[16_384],
            &[16_385],
            &[7, 10_007],
            &[scaled(transport, 3_000_017)],
        ] {
            let tensor = client
                .dense_tensor(&format!("{shape:?}"), shape, &plain_sgd())
                .unwrap();
            let size = tensor.size();
            let (mut expected, grad) =
                (random_values(&mut rng, size), random_values(&mut rng, size));
            let step = |expected: &mut Vec<f32>| {
                expected
                    .iter_mut()
                    .zip(&grad)
                    .for_each(|(value, grad)| *value -= grad)
            };
            assert!(tensor.init(&expected).unwrap());
            tensor.push(&grad).unwrap();
            step(&mut expected);
            assert!(value(&tensor) == expected);

            let mut out = vec![f32::NAN; size];
            tensor.push_pull(&grad, &mut out).unwrap();
            step(&mut expected);
            assert!(out == expected);

            let (push, pull) = (
                tensor.push_async(&grad).unwrap(),
                tensor.pull_async().unwrap(),
            );
            pull.wait(&mut out).unwrap();
            push.wait().unwrap();
            step(&mut expected);
            assert!(out == expected);

            out[size - 1] = f32::NAN;
            assert_eq!(tensor.push(&out).unwrap_err().keys(), [size as u64 - 1]);
            assert_eq!(
                tensor.push(&grad[1..]).unwrap_err().kind(),
                ErrorKind::InvalidArgument
            );
            assert!(value(&client.open_tensor(tensor.name()).unwrap()) == expected);
        }
        assert_eq!(
            client.open_table("[]").unwrap_err().kind(),
            ErrorKind::InvalidArgument
        );
        assert_eq!(
            client
                .dense_tensor("empty", &[3, 0], &plain_sgd())
                .unwrap_err()
                .kind(),
            ErrorKind::InvalidArgument
        );
    }
}

fn a_large_tensor_is_split_evenly_and_steps_as_one(transport: &str) {
    let cluster = Cluster::start(transport, 3);
    let client = cluster.client();
    let options = TableOptions::new(Optimizer::adam(0.1)).init(Init::uniform(-1.0, 1.0, 4));
    let large = client.dense_tensor("large", &[400_001], &options).unwrap();
    let small = client.dense_tensor("small", &[100], &options).unwrap();
    let mut pieces: Vec<u64> = large
        .stats()
        .unwrap()
        .iter()
        .map(|share| share.rows)
        .collect();
    pieces.sort_unstable();
    assert_eq!(pieces, [8, 8, 9]);
    let start = value(&large);
    assert_eq!(
        start[..100],
        value(&small),
        "the initial value does not depend on the pieces"
    );

    // Under a constant gradient Adam moves by its rate, if every piece counts the steps rightly.
    (0..3).for_each(|_| large.push(&vec![2.0; large.size()]).unwrap());
    assert_close(
        &value(&large),
        &start.iter().map(|value| value - 0.3).collect::<Vec<_>>(),
        1e-5,
    );
}

fn an_interrupted_push_is_delivered_whole(transport: &str) {
    let is_armed: &AtomicBool = Box::leak(Box::default());
    let cluster = Cluster::start(transport, 1);
    let client = Client::connect(&cluster.config().interrupt(|| is_armed.load(SeqCst))).unwrap();
    let tensor = client.dense_tensor("w", &[1 << 20], &plain_sgd()).unwrap();
    cluster.servers[0].stop();
    is_armed.store(true, SeqCst);
    let error = tensor.push(&vec![-1.0; 1 << 20]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Interrupted, "{error}");
    is_armed.store(false, SeqCst);
    cluster.servers[0].signal(Signal::CONT);
    assert!(value(&tensor).iter().all(|&value| value == 1.0));
}

fn a_registered_buffer_is_pushed_and_pulled_in_place(transport: &str) {
    let cluster = Cluster::for_workers(transport, 2, 2);
    cluster.run_workers(2, |client, _| {
        // An odd piece length needs padding in the frame, and the last piece is short.
        for (size, options) in [(3, summing()), (114_685, summing()), (114_685, plain_sgd())] {
            let name = format!("{size} {:?}", options.mode);
            let tensor = client.dense_tensor(&name, &[size], &options).unwrap();
            let mut buffer = tensor.registered_buffer().unwrap();
            for round in 1..=2 {
                let before = client.stats().request_bytes;
                buffer
                    .values_mut()
                    .unwrap()
                    .iter_mut()
                    .zip(0..)
                    .for_each(|(value, i)| *value = -(i as f32));
                tensor.push_from(&buffer).unwrap();
                assert!(
                    client.stats().request_bytes - before < 1000,
                    "the frames hold no values"
                );
                client.barrier().unwrap();
                tensor.pull_into(&mut buffer).unwrap();
                let expected: Vec<f32> = (0..size).map(|i| (2 * round * i) as f32).collect();
                assert!(buffer.values().unwrap() == expected && value(&tensor) == expected);
                client.barrier().unwrap();
            }
        }
    });
}

fn the_first_init_wins_and_everyone_reads_it(transport: &str) {
    let cluster = Cluster::for_workers(transport, 2, 4);
    let results = cluster.run_workers(4, |client, rank| {
        let tensor = client.dense_tensor("w", &[200_000], &plain_sgd()).unwrap();
        client.barrier().unwrap();
        (
            tensor.init(&vec![rank as f32 + 1.0; 200_000]).unwrap(),
            value(&tensor),
        )
    });
    let winners: Vec<usize> = (0..4).filter(|&rank| results[rank].0).collect();
    assert_eq!(winners.len(), 1);
    assert!(
        results
            .iter()
            .all(|(_, value)| *value == vec![winners[0] as f32 + 1.0; 200_000])
    );
}

fn a_small_pull_is_never_half_of_two_updates(transport: &str) {
    let cluster = Cluster::start(transport, 2);
    let tensor = cluster
        .client()
        .dense_tensor("w", &[128, 128], &plain_sgd())
        .unwrap();
    let (reader, done) = (
        cluster.client().open_tensor("w").unwrap(),
        AtomicBool::new(false),
    );
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let pushed =
                (0..scaled(transport, 2000)).try_for_each(|_| tensor.push(&[1.0; 128 * 128]));
            done.store(true, SeqCst);
            pushed.unwrap();
        });
        while !done.load(SeqCst) {
            let value = value(&reader);
            assert!(value.iter().all(|each| *each == value[0]));
        }
    });
}
