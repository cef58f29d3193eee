//! Changes that race with each other and with training: the servers never come to differ.
//!
//! Every push has one gradient for all keys, and the rule depends on the order and the grouping of
//! pushes. So all rows of a table are equal exactly if every server has done the same.

use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use sparsewire::{Client, ErrorKind, Mode, Optimizer, Result, Schedule, Table, TableOptions};

use super::{Servers, any_settings, any_storm, in_calm, pick, pull, think, with_client};
use crate::{Limit, Process, Simulation};

const KEYS: [u64; 12] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11];
const TRAINED: &str = "trained";
/// Asynchronous tables that come and go.
const OTHERS: [&str; 2] = ["a", "b"];

fn push(table: &Table, grad: f32) -> Result<()> {
    table.push(&KEYS, &[grad; KEYS.len()])
}

fn any_optimizer(rng: &mut Rng) -> Optimizer {
    let lr = f64::from(rng.u32(1..100)) / 100.0;
    if rng.bool() {
        Optimizer::adagrad(lr)
    } else {
        Optimizer::lazy_adam(lr)
    }
}

/// Joins, trains for a few rounds and for as long as it `stays`, and leaves.
fn train(process: &Process, rank: u32, stays: impl Fn() -> bool) -> Result<()> {
    let mut rng = process.rng();
    with_client(process, Some(rank), |client| {
        let table = process.call("open", Limit::CHANGE, || client.open_table(TRAINED))?;
        let rounds = rng.usize(1..10);
        for round in (0..).take_while(|&round| round < rounds || stays()) {
            let grad = rng.f32() + 0.1;
            process.call("push", Limit::Workers(4), || push(&table, grad))?;
            if rng.bool() {
                pull(process, &table, &KEYS)?;
            }
            think(client, &mut rng)?;
            if round > 50 {
                client.drive(Duration::from_millis(100))?;
            }
        }
        pull(process, &table, &KEYS).map(drop)
    })
}

/// Goes on after errors.
fn change(process: &Process, client: &Client) -> Result<()> {
    let mut rng = process.rng();
    let trained = process.call("open", Limit::CHANGE, || client.open_table(TRAINED))?;
    for _ in 0..rng.usize(1..8) {
        think(client, &mut rng)?;
        let (name, optimizer) = (pick(&mut rng, OTHERS), any_optimizer(&mut rng));
        let call = |what, expected, call: &dyn Fn() -> Result<()>| {
            _ = process.call_expecting(what, Limit::CHANGE, expected, call)
        };
        let missing = &[ErrorKind::NotFound];
        match rng.u32(..9) {
            0 | 1 => call("clear", &[], &|| trained.clear()),
            2 => call("set_optimizer", &[], &|| trained.set_optimizer(&optimizer)),
            3 => call("save", &[], &|| client.save("latest")),
            4 => call("load", &[], &|| client.load("latest")),
            5 => call("create", &[], &|| {
                client
                    .sparse_table(name, 1, &TableOptions::default())
                    .map(drop)
            }),
            6 => call("drop", missing, &|| client.drop_table(name)),
            7 => call("set_optimizer", missing, &|| {
                client.open_table(name)?.set_optimizer(&optimizer)
            }),
            _ => call("set_default_optimizer", &[], &|| {
                client.set_default_optimizer(&optimizer)
            }),
        }
    }
    Ok(())
}

fn check_rows(process: &Process, table: &Table) -> Result<()> {
    let rows = pull(process, table, &KEYS)?;
    assert!(
        rows.iter().all(|&row| row == rows[0]),
        "the rows of {:?} differ: {rows:?}",
        table.name()
    );
    Ok(())
}

fn audit(process: &Process, client: &Client) -> Result<()> {
    // Any change settles the one before it.
    client.set_schedule(&Schedule::cosine(1, 1.0))?;
    let servers = client.server_stats()?;
    let names =
        |server: usize| Vec::from_iter(servers[server].tables.iter().map(|table| &table.name));
    for server in 1..servers.len() {
        assert_eq!(
            names(server),
            names(0),
            "the tables of servers {server} and 0"
        );
    }
    for name in names(0).into_iter().filter(|name| *name != TRAINED) {
        let table = client.open_table(name)?;
        push(&table, 1.0)?;
        check_rows(process, &table)?;
    }
    // A table that has failed can still be saved.
    client.save("rescue")?;
    client.drop_table(TRAINED)?;
    client.load("rescue")?;
    check_rows(process, &client.open_table(TRAINED)?)
}

pub(super) fn run(simulation: &mut Simulation, servers: Servers) {
    let mut rng = simulation.rng();
    let workers = rng.u32(1..=3);
    let storm = any_storm(&mut rng);
    let mut settings = any_settings(&mut rng, Some(workers), servers, storm.is_rough);
    settings.servers = settings.servers.max(2);
    simulation.start(settings);
    let optimizer = any_optimizer(&mut rng);
    in_calm(simulation, "set-up", move |_, client| {
        client.set_default_optimizer(&optimizer)?;
        client.sparse_table(TRAINED, 1, &TableOptions::new(optimizer).mode(Mode::Sync))?;
        client.save("latest")
    });

    simulation.storm(storm);
    // Rank 0 keeps the run going, while the others leave and come back.
    let others = Rc::new(());
    for rank in 1..workers {
        let (alive, visits) = (others.clone(), rng.u32(1..=3));
        simulation.spawn(format!("rank {rank}"), move |process| {
            _ = (0..visits).try_for_each(|_| train(process, rank, || false));
            drop(alive);
        });
    }
    simulation.spawn("rank 0", move |process| {
        _ = train(process, 0, || Rc::strong_count(&others) > 1)
    });
    for number in 0..rng.u32(..=3) {
        simulation.spawn(format!("changer {number}"), |process| {
            _ = with_client(process, None, |client| change(process, client))
        });
    }
    simulation.run();

    simulation.calm();
    in_calm(simulation, "audit", audit);
}
