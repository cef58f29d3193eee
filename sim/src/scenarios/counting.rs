//! Asynchronous pushes: each that is acknowledged applies once, and a client reads its own.
//!
//! A client's pushes add 1 to a column of its own, so every value counts one client's pushes to one key.

use std::cell::RefCell;
use std::rc::Rc;

use fastrand::Rng;
use sparsewire::{Client, PendingPush, Result, Table, TableOptions};

use super::{Servers, any_settings, any_sgd, any_storm, in_calm, pull, think, with_client};
use crate::{Limit, Process, Simulation};

const KEYS: u64 = 12;

/// The pushes so far, laid out as the table's values are.
#[derive(Clone)]
struct Counts {
    begun: Vec<u32>,
    acknowledged: Vec<u32>,
}

#[derive(Clone)]
struct Model {
    clients: usize,
    counts: Rc<RefCell<Counts>>,
}

impl Model {
    fn places<'a>(&'a self, keys: &'a [u64], client: usize) -> impl Iterator<Item = usize> + 'a {
        keys.iter()
            .map(move |&key| key as usize * self.clients + client)
    }

    fn acknowledged(&self) -> Vec<u32> {
        self.counts.borrow().acknowledged.clone()
    }

    /// The rows have at least the pushes in `least`, and at most those that have begun.
    fn check(&self, keys: &[u64], rows: &[f32], least: &[u32]) {
        let counts = self.counts.borrow();
        for client in 0..self.clients {
            for (row, place) in self.places(keys, client).enumerate() {
                let (value, allowed) = (
                    rows[row * self.clients + client],
                    least[place] as f32..=counts.begun[place] as f32,
                );
                assert!(
                    allowed.contains(&value),
                    "key {} has {value} of client {client}'s pushes, not {allowed:?}",
                    keys[row]
                );
            }
        }
    }
}

fn any_keys(rng: &mut Rng) -> Vec<u64> {
    (0..rng.usize(1..=4)).map(|_| rng.u64(..KEYS)).collect()
}

/// Goes on after errors, as long as its client can.
fn count(process: &Process, client: &Client, model: &Model, column: usize) -> Result<()> {
    let mut rng = process.rng();
    let table: Table = process.call("open", Limit::CHANGE, || client.open_table("counts"))?;
    for _ in 0..rng.usize(5..25) {
        let mut pending: Vec<(Vec<u64>, PendingPush)> = Vec::new();
        for _ in 0..rng.usize(1..=3) {
            let keys = any_keys(&mut rng);
            let grads = Vec::from_iter(
                (0..keys.len() * model.clients).map(|at| -f32::from(at % model.clients == column)),
            );
            model
                .places(&keys, column)
                .for_each(|place| model.counts.borrow_mut().begun[place] += 1);
            if let Ok(push) = process.call("start a push", Limit::Trips(1), || {
                table.push_async(&keys, &grads)
            }) {
                pending.push((keys, push));
            }
        }
        // The pull comes before the pushes are acknowledged, and must show them all the same.
        let (keys, mut least) = (any_keys(&mut rng), model.acknowledged());
        let rows = pull(process, &table, &keys);
        for (pushed, push) in pending {
            if process
                .call("push", Limit::Trips(2), || push.wait())
                .is_ok()
            {
                for place in model.places(&pushed, column) {
                    model.counts.borrow_mut().acknowledged[place] += 1;
                    least[place] += 1;
                }
            }
        }
        match rows {
            Ok(rows) => model.check(&keys, &rows, &least),
            Err(_) => drop(process.call("reconnect", Limit::Workers(9), || client.reconnect())?),
        }
        think(client, &mut rng)?;
    }
    Ok(())
}

fn change_optimizers(process: &Process, client: &Client) -> Result<()> {
    let mut rng = process.rng();
    let table = process.call("open", Limit::CHANGE, || client.open_table("counts"))?;
    for _ in 0..rng.usize(..6) {
        think(client, &mut rng)?;
        process.call("set_optimizer", Limit::CHANGE, || {
            table.set_optimizer(&any_sgd(&mut rng, 1.0))
        })?;
    }
    Ok(())
}

pub(super) fn run(simulation: &mut Simulation, servers: Servers) {
    let mut rng = simulation.rng();
    let storm = any_storm(&mut rng);
    simulation.start(any_settings(&mut rng, None, servers, storm.is_rough));
    let clients = rng.usize(1..=4);
    let zeros = vec![0; KEYS as usize * clients];
    let counts = Rc::new(RefCell::new(Counts {
        begun: zeros.clone(),
        acknowledged: zeros,
    }));
    let (model, options, is_bounded) = (
        Model { clients, counts },
        TableOptions::new(any_sgd(&mut rng, 1.0)),
        rng.bool(),
    );
    in_calm(simulation, "set-up", move |_, client| match is_bounded {
        true => client
            .bounded_table("counts", KEYS, clients, &options)
            .map(drop),
        false => client.sparse_table("counts", clients, &options).map(drop),
    });

    simulation.storm(storm);
    for column in 0..clients {
        let model = model.clone();
        simulation.spawn(format!("client {column}"), move |process| {
            _ = with_client(process, None, |client| {
                count(process, client, &model, column)
            });
        });
    }
    simulation.spawn("tuner", |process| {
        _ = with_client(process, None, |client| change_optimizers(process, client))
    });
    simulation.run();

    simulation.calm();
    in_calm(simulation, "audit", move |process, client| {
        let keys = Vec::from_iter(0..KEYS);
        model.check(
            &keys,
            &pull(process, &client.open_table("counts")?, &keys)?,
            &model.acknowledged(),
        );
        Ok(())
    });
}
