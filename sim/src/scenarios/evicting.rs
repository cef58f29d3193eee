//! A table that evicts and rounds stochastically ends with the same rows, whatever goes wrong meanwhile.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use fastrand::Rng;
use sparsewire::{Client, Dtype, Evict, Optimizer, Result, TableOptions};

use super::{Servers, any_settings, any_storm, in_calm, pick, think, with_client};
use crate::{Limit, Process, Simulation, Storm};

type Rows = BTreeMap<u64, Vec<f32>>;

fn train(process: &Process, client: &Client, options: &TableOptions, seed: u64) -> Result<Rows> {
    let mut rng = Rng::with_seed(seed);
    let table = process.call("create", Limit::CHANGE, || {
        client.sparse_table("t", 1, options)
    })?;
    for _ in 0..30 {
        let keys = Vec::from_iter((0..rng.usize(1..8)).map(|_| rng.u64(..40)));
        let grads = Vec::from_iter(keys.iter().map(|_| rng.f32()));
        process.call("push", Limit::Trips(2), || table.push(&keys, &grads))?;
        think(client, &mut rng)?;
    }
    let mut rows = Rows::new();
    for batch in table.scan().with_state() {
        let batch = batch?;
        let values = batch
            .rows
            .iter()
            .zip(&batch.state)
            .map(|(&row, &state)| vec![row, state]);
        rows.extend(batch.keys.iter().copied().zip(values));
    }
    process
        .call("drop", Limit::CHANGE, || client.drop_table("t"))
        .map(|()| rows)
}

pub(super) fn run(simulation: &mut Simulation, servers: Servers) {
    let mut rng = simulation.rng();
    let storm = Storm {
        is_rough: false,
        ..any_storm(&mut rng)
    };
    simulation.start(any_settings(&mut rng, None, servers, false));
    let options = TableOptions::new(Optimizer::adagrad(0.1))
        .dtype(pick(&mut rng, [Dtype::BFloat16, Dtype::Float16]))
        .max_rows(rng.u64(8..20), pick(&mut rng, [Evict::Lru, Evict::Lfu]))
        .admit_at(rng.u32(1..=2));
    let (seed, expected) = (rng.u64(..), Rc::new(RefCell::new(Rows::new())));
    let (theirs, calm_options) = (expected.clone(), options.clone());
    in_calm(simulation, "undisturbed", move |process, client| {
        train(process, client, &calm_options, seed).map(|rows| *theirs.borrow_mut() = rows)
    });

    simulation.storm(storm);
    simulation.spawn("disturbed", move |process| {
        let check = |rows| assert_eq!(rows, *expected.borrow());
        with_client(process, None, |client| {
            train(process, client, &options, seed).map(check)
        })
        .unwrap();
    });
    simulation.run();
    simulation.calm();
}
