//! Optimizers, the global step and schedules, through the servers.

#[path = "../../../ps-core/store/tests/reference/mod.rs"]
mod recorded;

use std::sync::Arc;

use sparsewire::optim::{Registry, Step, UpdateRule};
use sparsewire::{Client, ClientConfig, ErrorKind, Mode, Optimizer, Schedule, TableOptions};
use sparsewire_server::{Server, ServerConfig};

use crate::dense::value;
use crate::rounds::summing;
use crate::sparse::plain_sgd;
use crate::support::{Cluster, assert_close, pull};

on_every_transport!(
    every_recorded_case_is_matched_by_every_kind_of_table,
    hyper_parameters_change_and_state_is_kept,
    the_schedule_follows_the_sum_of_the_workers_steps,
    a_rounds_rate_depends_on_the_steps_before_its_pushes,
);

fn every_recorded_case_is_matched_by_every_kind_of_table(transport: &str) {
    let cluster = Cluster::for_workers(transport, 3, 1);
    let client = cluster.worker(0);
    for file in [
        recorded::pytorch(),
        recorded::mindspore(),
        recorded::mxnet(),
    ] {
        let (all, initial): (Vec<u64>, _) = ((0..6).collect(), file.initial.concat());
        for case in &file.cases {
            let options = TableOptions::new(case.optimizer.clone().unwrap());
            let tables = [
                client.sparse_table("sparse", 11, &options).unwrap(),
                client.bounded_table("bounded", 6, 11, &options).unwrap(),
                client
                    .sparse_table("sync", 11, &options.clone().mode(Mode::Sync))
                    .unwrap(),
            ];
            let dense = client.dense_tensor("dense", &[6, 11], &options).unwrap();
            tables
                .iter()
                .for_each(|table| table.assign(&all, &initial).unwrap());
            dense.init(&initial).unwrap();
            for (push, after) in file.pushes.iter().zip(&case.after) {
                let keys: Vec<u64> = push.keys.iter().map(|&key| key as u64).collect();
                for table in &tables {
                    table.push(&keys, &push.grads.concat()).unwrap();
                    assert_close(&pull(table, &all), &after.concat(), 1e-5);
                }
                if case.updates == "all" {
                    let mut whole = [0.0; 66];
                    for (key, grad) in push.keys.iter().zip(&push.grads) {
                        whole[key * 11..]
                            .iter_mut()
                            .zip(grad)
                            .for_each(|(sum, grad)| *sum += grad);
                    }
                    dense.push(&whole).unwrap();
                    assert_close(&value(&dense), &after.concat(), 1e-5);
                }
            }
            client
                .list_tables()
                .unwrap()
                .iter()
                .for_each(|spec| client.drop_table(&spec.name).unwrap());
        }
    }
}

fn hyper_parameters_change_and_state_is_kept(transport: &str) {
    let cluster = Cluster::start(transport, 2);
    let options = TableOptions::new(Optimizer::adagrad(1.0));
    let table = cluster.client().sparse_table("t", 1, &options).unwrap();
    let keys: Vec<u64> = (0..10).collect();
    table.push(&keys, &[3.0; 10]).unwrap();
    table.set_optimizer(&Optimizer::adagrad(10.0)).unwrap();
    table.push(&keys, &[4.0; 10]).unwrap();
    // The second step is 10 * 4 / sqrt(9 + 16).
    let late = cluster.client().sparse_table("t", 1, &options).unwrap();
    assert_close(&pull(&late, &keys), &[-9.0; 10], 1e-6);
    assert_eq!(late.optimizer().unwrap(), Some(Optimizer::adagrad(10.0)));

    // Another kind keeps the weights and starts its own state: Adam's first step is its rate.
    table.set_optimizer(&Optimizer::lazy_adam(0.5)).unwrap();
    table.push(&keys, &[7.0; 10]).unwrap();
    assert_close(&pull(&late, &keys), &[-9.5; 10], 1e-5);
    assert_eq!(
        table
            .set_optimizer(&Optimizer::sgd(f64::NAN))
            .unwrap_err()
            .kind(),
        ErrorKind::InvalidArgument
    );
    assert_eq!(late.optimizer().unwrap(), Some(Optimizer::lazy_adam(0.5)));
}

fn the_schedule_follows_the_sum_of_the_workers_steps(transport: &str) {
    let cluster = Cluster::for_workers(transport, 2, 3);
    cluster.run_workers(3, |client, _| {
        (0..10).for_each(|_| _ = client.advance_step(1).unwrap())
    });
    let client = cluster.client();
    assert_eq!((client.step().unwrap(), client.rate().unwrap()), (30, 1.0));
    client
        .set_schedule(&Schedule::piecewise(&[30, 32], &[1.0, 0.5, 0.25]))
        .unwrap();
    assert_eq!(client.rate().unwrap(), 0.5);

    let keys: Vec<u64> = (0..10).collect();
    let tables = [true, false].map(|opts_in| {
        client
            .sparse_table(&opts_in.to_string(), 1, &plain_sgd().scheduled(opts_in))
            .unwrap()
    });
    tables
        .iter()
        .for_each(|table| table.push(&keys, &[1.0; 10]).unwrap());
    assert_eq!(client.advance_step(2).unwrap(), 32);
    tables
        .iter()
        .for_each(|table| table.push(&keys, &[1.0; 10]).unwrap());
    assert_eq!(
        tables.map(|table| pull(&table, &keys)),
        [[-0.75; 10], [-2.0; 10]]
    );
}

fn a_rounds_rate_depends_on_the_steps_before_its_pushes(transport: &str) {
    let cluster = Cluster::for_workers(transport, 2, 2);
    let workers = [0, 1].map(|rank| cluster.worker(rank));
    workers[0]
        .set_schedule(&Schedule::exponential(0.5))
        .unwrap();
    let [a, b] = workers.each_ref().map(|client| {
        client
            .sparse_table("t", 1, &summing().scheduled(true))
            .unwrap()
    });
    workers[0].advance_step(1).unwrap();
    a.push(&[1], &[4.0]).unwrap();
    workers[0].advance_step(100).unwrap();
    workers[1].advance_step(1).unwrap();
    b.push(&[1], &[4.0]).unwrap();
    assert_eq!(pull(&b, &[1]), [-2.0]);
}

/// Keeps the largest value pushed, times the schedule's multiplier. It panics at 13.
struct Largest;

impl UpdateRule for Largest {
    fn state_len(&self, _: usize) -> usize {
        0
    }

    fn update(&self, step: &Step, weights: &mut [f32], _: &mut [f32], grad: &[f32]) {
        assert_ne!(grad[0], 13.0);
        weights[0] = weights[0].max(grad[0] * step.multiplier() as f32);
    }
}

#[test]
fn an_embedder_registers_a_rule_and_a_schedule_and_survives_their_panic() {
    let mut registry = Registry::default();
    registry.register_rule("largest", |_| Ok(Arc::new(Largest)));
    registry.register_schedule("linear", |_| Ok(Arc::new(|step| step as f64)));
    let server = Server::start(&ServerConfig::default().workers(1).registry(registry)).unwrap();
    let client =
        Client::connect(&ClientConfig::default().servers([server.address()]).rank(0)).unwrap();
    client.set_schedule(&Schedule::custom("linear")).unwrap();
    client.advance_step(3).unwrap();

    let options = TableOptions::new(Optimizer::custom("largest")).scheduled(true);
    let table = client.sparse_table("t", 1, &options).unwrap();
    table.push(&[1], &[2.0]).unwrap();
    assert!(
        table
            .push(&[1], &[13.0])
            .unwrap_err()
            .to_string()
            .contains("panicked")
    );
    table.push(&[1], &[1.0]).unwrap();
    assert_eq!(pull(&table, &[1]), [6.0]);

    let sync = client
        .sparse_table("sync", 1, &options.mode(Mode::Sync))
        .unwrap();
    assert_eq!(
        sync.push(&[1], &[13.0]).unwrap_err().kind(),
        ErrorKind::RoundFailed
    );
    let error = client
        .sparse_table("u", 1, &TableOptions::new(Optimizer::custom("smallest")))
        .unwrap_err();
    assert!(
        error.to_string().contains("largest") && error.to_string().contains("adagrad"),
        "{error}"
    );
}
