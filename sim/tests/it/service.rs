//! Which servers a request visits, and what goes on during long work.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use sparsewire::{Client, Mode, Optimizer, Table, TableOptions};
use sparsewire_sim::Settings;

use crate::{KEYS, plain_sgd, pull, run, start};

fn updates(table: &Table) -> Vec<u64> {
    table
        .stats()
        .unwrap()
        .iter()
        .map(|share| share.updates)
        .collect()
}

/// The messages that a program's last step makes, after its set-up.
fn messages_of(options: TableOptions, step: impl FnOnce(&Table) + 'static) -> u64 {
    let (mut simulation, phase) = (
        start(Settings {
            servers: 4,
            ..Settings::default()
        }),
        Rc::new(Cell::new(0)),
    );
    let theirs = phase.clone();
    simulation.spawn("test", move |process| {
        let table = process
            .connect(None)
            .unwrap()
            .sparse_table("t", 1, &options)
            .unwrap();
        theirs.set(1);
        process.sleep(Duration::from_secs(1));
        step(&table);
        theirs.set(2);
        process.sleep(Duration::from_secs(1));
        assert_eq!(updates(&table), [1; 4]);
    });
    let [before, after] = [1, 2].map(|awaited| {
        simulation.run_until(|| phase.get() == awaited);
        simulation.counts().messages
    });
    simulation.run();
    after - before
}

#[test]
fn a_push_visits_only_the_servers_of_its_keys_unless_the_rule_counts_steps() {
    let push = |table: &Table| table.push(&[7], &[1.0]).unwrap();
    assert_eq!(messages_of(plain_sgd(), push), 2);
    assert_eq!(
        messages_of(TableOptions::new(Optimizer::lazy_adam(0.1)), push),
        8
    );
}

/// Its handle still has the old rule in mind.
#[test]
fn a_push_counts_on_all_servers_after_another_client_has_changed_to_adam() {
    let rows_on = |servers| {
        let (mut simulation, rows) = (
            start(Settings {
                servers,
                ..Settings::default()
            }),
            Rc::new(Cell::new([0.0; 16])),
        );
        let theirs = rows.clone();
        simulation.spawn("pusher", move |process| {
            let client = process.connect(None).unwrap();
            let table = client.sparse_table("t", 1, &plain_sgd()).unwrap();
            table.push(&[0], &[1.0]).unwrap();
            client.drive(Duration::from_secs(2)).unwrap();
            KEYS.iter()
                .for_each(|&key| table.push(&[key], &[1.0]).unwrap());
            assert_eq!(updates(&table), vec![16; servers]);
            theirs.set(KEYS.map(|key| pull(&table, key)));
        });
        simulation.spawn("tuner", |process| {
            process.sleep(Duration::from_secs(1));
            let table = process.connect(None).unwrap().open_table("t").unwrap();
            table.set_optimizer(&Optimizer::lazy_adam(0.1)).unwrap();
        });
        simulation.run();
        rows.get()
    };
    assert_eq!(rows_on(4), rows_on(1));
}

#[test]
fn a_pull_sees_a_push_on_the_servers_that_it_had_to_visit_late() {
    let mut simulation = start(Settings {
        servers: 4,
        ..Settings::default()
    });
    simulation.spawn("pusher", |process| {
        let client = process.connect(None).unwrap();
        let table = client.sparse_table("t", 1, &plain_sgd()).unwrap();
        table.assign(&KEYS, &[1.0; 16]).unwrap();
        client.drive(Duration::from_secs(2)).unwrap();
        let (_pending, mut rows) = (table.push_async(&[0], &[0.0]).unwrap(), [0.0; 16]);
        table.pull(&KEYS, &mut rows).unwrap();
        assert_eq!(rows, [0.75; 16]);
    });
    simulation.spawn("tuner", |process| {
        process.sleep(Duration::from_secs(1));
        let table = process.connect(None).unwrap().open_table("t").unwrap();
        // It decays the rows that a push leaves out too.
        table
            .set_optimizer(&Optimizer::adamw(0.5).param("weight_decay", 0.5))
            .unwrap();
    });
    simulation.run();
}

fn fill(client: &Client, name: &str, rows: u64) -> Table {
    let (table, keys) = (
        client.sparse_table(name, 1, &plain_sgd()).unwrap(),
        Vec::from_iter(0..rows),
    );
    table.assign(&keys, &vec![1.0; keys.len()]).unwrap();
    table
}

#[test]
fn every_table_trains_while_one_is_copied_for_another_optimizer() {
    let settings = Settings {
        shards: 4,
        step_time: Duration::from_secs(1),
        ..Settings::default()
    };
    let (mut simulation, stage) = (start(settings), Rc::new(Cell::new(0)));
    let theirs = stage.clone();
    simulation.spawn("tuner", move |process| {
        let client = process.connect(None).unwrap();
        let (table, _) = (fill(&client, "large", 40_000), fill(&client, "small", 1));
        theirs.set(1);
        table.set_optimizer(&Optimizer::adagrad(1.0)).unwrap();
        theirs.set(2);
    });
    simulation.run_until(|| stage.get() == 1);
    simulation.spawn("trainer", move |process| {
        let (client, mut steps) = (process.connect(None).unwrap(), 0);
        let tables = ["large", "small"].map(|name| client.open_table(name).unwrap());
        while stage.get() == 1 {
            let start = process.now();
            tables
                .iter()
                .for_each(|table| table.push(&[0], &[0.0]).unwrap());
            assert!(process.now() - start < settings.latency * 6);
            client.drive(Duration::from_millis(10)).unwrap();
            steps += 1;
        }
        assert!(steps > 100, "the copy took only {steps} steps of training");
    });
    simulation.run();
}

#[test]
fn a_round_wakes_only_the_requests_that_wait_for_it() {
    let work_beside = |waiting: u32| {
        let mut simulation = start(Settings {
            workers: Some(waiting + 1),
            ..Settings::default()
        });
        let options = plain_sgd().mode(Mode::Sync);
        for rank in 1..=waiting {
            simulation.spawn("waiter", move |process| {
                let client = process.connect(Some(rank)).unwrap();
                client.finish_rounds().unwrap();
                client.barrier().unwrap();
            });
        }
        let phase = Rc::new(Cell::new(0));
        let theirs = phase.clone();
        simulation.spawn("trainer", move |process| {
            let client = process.connect(Some(0)).unwrap();
            let table = client.sparse_table("t", 1, &options).unwrap();
            client.drive(Duration::from_secs(1)).unwrap();
            theirs.set(1);
            (0..50).for_each(|_| table.push(&[1], &[1.0]).unwrap());
            theirs.set(2);
            client.barrier().unwrap();
        });
        let [before, after] = [1, 2].map(|awaited| {
            simulation.run_until(|| phase.get() == awaited);
            simulation.counts().requests_tried
        });
        simulation.run();
        after - before
    };
    // At most one tick explains each barrier meanwhile.
    assert!(work_beside(20) <= work_beside(0) + 20);
}

#[test]
fn a_client_cannot_tell_how_many_shards_a_server_has() {
    let rows = Rc::new(std::cell::RefCell::new(Vec::new()));
    for shards in [1, 8] {
        let rows = rows.clone();
        run(
            Settings {
                shards,
                workers: Some(1),
                ..Settings::default()
            },
            move |process| {
                let client = process.connect(Some(0)).unwrap();
                let options = TableOptions::new(Optimizer::adam(0.1))
                    .mode(Mode::Sync)
                    .admit_at(2);
                let table = client.sparse_table("t", 1, &options).unwrap();
                (1..=16).for_each(|len| table.push(&KEYS[..len], &vec![len as f32; len]).unwrap());
                rows.borrow_mut()
                    .push((KEYS.map(|key| pull(&table, key)), table.len().unwrap()));
            },
        );
    }
    let rows = rows.take();
    assert_eq!((rows[0], rows[0].1), (rows[1], 15));
}
