//! Saves while disks fail, servers crash and the power goes: a checkpoint is whole, and one that was
//! acknowledged lasts.
//!
//! Each save holds one version: two tables whose rows all have that number.

use std::cell::RefCell;
use std::rc::Rc;

use sparsewire::{Client, Optimizer, Result, TableOptions};

use super::{Servers, any_settings, in_calm, pick, pull, with_client};
use crate::{Fault, Limit, Process, Simulation, Storm};

const KEYS: [u64; 12] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11];
const TABLES: [&str; 2] = ["a", "b"];
const NAMES: [&str; 2] = ["even", "odd"];

/// What may be under one name.
#[derive(Default)]
struct Versions {
    /// The last save that was acknowledged, and those that have begun since.
    possible: Vec<f32>,
    is_acknowledged: bool,
}

type Model = RefCell<[Versions; NAMES.len()]>;

fn drop_tables(process: &Process, client: &Client) -> Result<()> {
    for name in TABLES {
        let missing = [sparsewire::ErrorKind::NotFound];
        match process.call_expecting("drop", Limit::CHANGE, &missing, || client.drop_table(name)) {
            Err(error) if missing.contains(&error.kind()) => {}
            dropped => dropped?,
        }
    }
    Ok(())
}

fn save(
    process: &Process,
    client: &Client,
    model: &Model,
    name: usize,
    version: f32,
) -> Result<()> {
    // New tables take no write that an earlier attempt still has under way.
    drop_tables(process, client)?;
    for table in TABLES {
        let options = TableOptions::new(Optimizer::adagrad(0.1));
        let table = process.call("create", Limit::CHANGE, || {
            client.sparse_table(table, 1, &options)
        })?;
        process.call("assign", Limit::Trips(1), || {
            table.assign(&KEYS, &[version; KEYS.len()])
        })?;
    }
    model.borrow_mut()[name].possible.push(version);
    process.call("save", Limit::CHANGE, || client.save(NAMES[name]))?;
    model.borrow_mut()[name] = Versions {
        possible: vec![version],
        is_acknowledged: true,
    };
    Ok(())
}

fn check_loaded(process: &Process, client: &Client, model: &Model, name: usize) -> Result<()> {
    let mut rows = Vec::new();
    for table in TABLES {
        rows.extend(pull(
            process,
            &process.call("open", Limit::CHANGE, || client.open_table(table))?,
            &KEYS,
        )?);
    }
    let possible = &model.borrow()[name].possible;
    let is_whole = rows.iter().all(|&row| row == rows[0]);
    assert!(
        is_whole && possible.contains(&rows[0]),
        "{} holds {rows:?}, not one of {possible:?}",
        NAMES[name]
    );
    Ok(())
}

pub(super) fn run(simulation: &mut Simulation, servers: Servers) {
    let mut rng = simulation.rng();
    let is_rough = rng.u32(..if servers == Servers::Listed { 8 } else { 2 }) > 0;
    let settings = any_settings(&mut rng, None, servers, is_rough);
    simulation.start(settings);
    let model = Rc::<Model>::default();

    for version in 1..=rng.u8(2..8) {
        // Each version has a storm of its own, so that a fault can come in the wake of another.
        let (one_in, faults) = (pick(&mut rng, [200, 2000]), rng.u32(..=2));
        simulation.storm(Storm {
            one_in,
            faults,
            is_rough,
            crashes_servers: true,
        });
        let (model, name, loads) = (
            model.clone(),
            usize::from(rng.u32(..4) == 0),
            rng.u32(..4) == 0,
        );
        simulation.spawn(format!("version {version}"), move |process| {
            let result = with_client(process, None, |client| {
                if loads && model.borrow()[name].is_acknowledged {
                    process.call("load", Limit::CHANGE, || client.load(NAMES[name]))?;
                    check_loaded(process, client, &model, name)?;
                }
                save(process, client, &model, name, version.into())
            });
            if result.is_err() {
                process.sleep(settings.timeout);
            }
        });
        simulation.run();
    }

    simulation.calm();
    simulation.inject(Fault::PowerLoss);
    simulation.calm();
    in_calm(simulation, "audit", move |process, client| {
        for (name, text) in NAMES.into_iter().enumerate() {
            match client.load(text) {
                Ok(()) => check_loaded(process, client, &model, name)?,
                Err(error) => {
                    let is_absent = error.to_string().contains("there is no");
                    assert!(
                        is_absent && !model.borrow()[name].is_acknowledged,
                        "{error:?}"
                    );
                }
            }
            // Whatever was left behind is in no later save's way.
            save(process, client, &model, name, 100.0)?;
        }
        Ok(())
    });
}
