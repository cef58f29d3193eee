//! Synchronous training: every pull and every checkpoint has the bits of a plain loop.
//!
//! Gradients depend on the rows that were pulled, and their sum on its order. Workers have different
//! numbers of batches, some leave early, and another client saves and changes the optimizer meanwhile.
//! However the job ends, a save must then give one whole round.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use sparsewire::{CheckpointOptions, Client, Init, Mode, Reduce, Result, TableOptions};

use super::{Servers, any_settings, any_sgd, any_storm, in_calm, pick, pull, think, with_client};
use crate::{Limit, Process, Simulation};

const KEYS: u64 = 10;
const DIM: usize = 2;
const LR: f32 = 0.5;
const INITIAL: f32 = 0.25;

/// The whole job, worked out ahead.
struct Plan {
    /// By epoch, rank and round: a batch's distinct keys. A worker that has left has no more epochs.
    batches: Vec<Vec<Option<Vec<Vec<u64>>>>>,
    /// The table before each round, and after the last.
    tables: Vec<Vec<f32>>,
    /// The first round of each epoch, and the number of rounds.
    starts: Vec<usize>,
}

fn gradient(weight: f32, rank: usize, round: usize) -> f32 {
    weight * 0.3 + (rank as f32 + 1.0) / (round as f32 + 3.0)
}

fn all_keys() -> Vec<u64> {
    (0..KEYS).collect()
}

impl Plan {
    fn new(rng: &mut Rng, workers: usize, reduce: Reduce) -> Self {
        let epochs = rng.usize(1..=3);
        let stays = Vec::from_iter((0..workers).map(|rank| {
            if rank == 0 {
                epochs
            } else {
                rng.usize(1..=epochs + 1)
            }
        }));
        let mut plan = Self {
            batches: Vec::new(),
            tables: vec![vec![INITIAL; KEYS as usize * DIM]],
            starts: vec![0],
        };
        for epoch in 0..epochs {
            let batch = |rng: &mut Rng| Vec::from_iter((0..KEYS).filter(|_| rng.bool()));
            let batches = Vec::from_iter(stays.iter().map(|&stay| {
                (epoch < stay).then(|| Vec::from_iter((0..rng.usize(..6)).map(|_| batch(rng))))
            }));
            for turn in 0..batches.iter().flatten().map(Vec::len).max().unwrap_or(0) {
                let pushes = batches
                    .iter()
                    .enumerate()
                    .filter_map(|(rank, own)| Some((rank, &own.as_ref()?.get(turn)?[..])));
                plan.add_round(&Vec::from_iter(pushes), reduce);
            }
            plan.starts.push(plan.tables.len() - 1);
            plan.batches.push(batches);
        }
        plan
    }

    fn add_round(&mut self, pushes: &[(usize, &[u64])], reduce: Reduce) {
        let round = self.tables.len() - 1;
        let mut table = self.tables[round].clone();
        for (at, weight) in table.iter_mut().enumerate() {
            let pushers = pushes
                .iter()
                .filter(|(_, keys)| keys.contains(&((at / DIM) as u64)));
            if let Some(sum) = pushers
                .map(|&(rank, _)| gradient(*weight, rank, round))
                .reduce(|a, b| a + b)
            {
                *weight -= LR
                    * if reduce == Reduce::Mean {
                        sum / pushes.len() as f32
                    } else {
                        sum
                    };
            }
        }
        self.tables.push(table);
    }

    fn check(&self, round: usize, keys: &[u64], rows: &[f32]) {
        let expected = keys
            .iter()
            .flat_map(|&key| &self.tables[round][key as usize * DIM..][..DIM]);
        assert_eq!(
            rows,
            Vec::from_iter(expected.copied()),
            "keys {keys:?} after {round} rounds"
        );
    }

    /// The last round after which the table is like this.
    fn round_of(&self, rows: &[f32], what: &str) -> usize {
        let round = self.tables.iter().rposition(|table| table == rows);
        round.unwrap_or_else(|| panic!("{what} is not the table after any round: {rows:?}"))
    }
}

/// What the programs have seen.
#[derive(Default)]
struct Record {
    /// The latest round that a worker has read the result of.
    latest: usize,
    /// The checkpoints, and the least round that each must hold.
    saved: Vec<(String, usize)>,
}

fn train(
    process: &Process,
    client: &Client,
    rank: usize,
    plan: &Plan,
    record: &RefCell<Record>,
) -> Result<()> {
    let mut rng = process.rng();
    let table = process.call("open", Limit::CHANGE, || client.open_table("weights"))?;
    let read = |round: usize, keys: &[u64]| {
        let rows = pull(process, &table, keys)?;
        plan.check(round, keys, &rows);
        if keys.len() == KEYS as usize {
            let record = &mut *record.borrow_mut();
            record.latest = record.latest.max(round);
        }
        Result::<_>::Ok(rows)
    };
    for (epoch, batches) in plan.batches.iter().enumerate() {
        let Some(batches) = &batches[rank] else { break };
        for (round, keys) in (plan.starts[epoch]..).zip(batches) {
            let grads = Vec::from_iter(
                read(round, keys)?
                    .into_iter()
                    .map(|weight| gradient(weight, rank, round)),
            );
            think(client, &mut rng)?;
            let push = process.call("start a push", Limit::Workers(2), || {
                table.push_async(keys, &grads)
            })?;
            if rng.bool() {
                read(round + 1, &all_keys())?;
            }
            process.call("push", Limit::Trips(2), || push.wait())?;
        }
        if plan
            .batches
            .get(epoch + 1)
            .is_some_and(|next| next[rank].is_none())
        {
            // The others may be at the barrier by the time that it leaves.
            client.drive(Duration::from_millis(rng.u64(..100)))?;
            break;
        }
        process.call("finish_rounds", Limit::Trips(2), || client.finish_rounds())?;
        process.call("barrier", Limit::Workers(2), || client.barrier())?;
        read(plan.starts[epoch + 1], &all_keys())?;
    }
    Ok(())
}

fn meddle(process: &Process, client: &Client, record: &RefCell<Record>) -> Result<()> {
    let mut rng = process.rng();
    let table = process.call("open", Limit::CHANGE, || client.open_table("weights"))?;
    for number in 0..rng.usize(..5) {
        think(client, &mut rng)?;
        if rng.bool() {
            let (name, least) = (format!("save-{number}"), record.borrow().latest);
            let base = record.borrow().saved.last().map(|(base, _)| base.clone());
            let options = base
                .into_iter()
                .fold(CheckpointOptions::default(), CheckpointOptions::base);
            process.call("save", Limit::CHANGE, || {
                client.save_with(&name, options.clone())
            })?;
            record.borrow_mut().saved.push((name, least));
        } else {
            process.call("set_optimizer", Limit::CHANGE, || {
                table.set_optimizer(&any_sgd(&mut rng, LR.into()))
            })?;
        }
    }
    Ok(())
}

pub(super) fn run(simulation: &mut Simulation, servers: Servers) {
    let mut rng = simulation.rng();
    let (workers, reduce) = (rng.u32(1..=4), pick(&mut rng, [Reduce::Mean, Reduce::Sum]));
    let storm = any_storm(&mut rng);
    simulation.start(any_settings(
        &mut rng,
        Some(workers),
        servers,
        storm.is_rough,
    ));
    let (plan, record) = (
        Rc::new(Plan::new(&mut rng, workers as usize, reduce)),
        Rc::<RefCell<Record>>::default(),
    );
    let options =
        TableOptions::new(any_sgd(&mut rng, LR.into())).init(Init::constant(INITIAL.into()));
    let options = options.mode(Mode::Sync).reduce(reduce);
    in_calm(simulation, "set-up", move |_, client| {
        client.sparse_table("weights", DIM, &options).map(drop)
    });

    simulation.storm(storm);
    for rank in 0..workers {
        let (plan, record) = (plan.clone(), record.clone());
        simulation.spawn(format!("rank {rank}"), move |process| {
            _ = with_client(process, Some(rank), |client| {
                train(process, client, rank as usize, &plan, &record)
            });
        });
    }
    let theirs = record.clone();
    simulation.spawn("meddler", move |process| {
        _ = with_client(process, None, |client| meddle(process, client, &theirs))
    });
    simulation.run();

    simulation.calm();
    in_calm(simulation, "audit", move |process, client| {
        client.save("rescue")?;
        let Record { latest, mut saved } = record.take();
        saved.push(("rescue".into(), latest));
        for (name, least) in saved {
            client.drop_table("weights")?;
            client.load(&name)?;
            let round = plan.round_of(
                &pull(process, &client.open_table("weights")?, &all_keys())?,
                &name,
            );
            assert!(
                round >= least,
                "{name} has {round} rounds, and a worker had seen {least}"
            );
        }
        Ok(())
    });
}
