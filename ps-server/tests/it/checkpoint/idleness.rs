//! A load moves the global step, and makes no row look more or less idle than it is.

use sparsewire::Shrink;

use super::*;
use crate::rounds::{summing, tables};
use crate::sparse::plain_sgd;

fn shrink(table: &Table, steps: u32) -> u64 {
    table.shrink(Shrink::default().idle_for(steps)).unwrap()
}

#[test]
fn tables_outside_a_checkpoint_stay_as_idle_as_they_were() {
    let disk = Disk::new();
    let cluster = disk.cluster("shm", 2, &[]);
    let client = cluster.client();
    train_items(&client, 10, 1);
    client.save("at 0").unwrap();
    client.advance_step(5_000_000).unwrap();
    client.save("late").unwrap();
    for name in ["at 0", "late", "at 0"] {
        let fresh = client.sparse_table("fresh", 1, &plain_sgd()).unwrap();
        for key in 0..3 {
            fresh.push(&[key], &[1.0]).unwrap();
            client.advance_step(10).unwrap();
        }
        client.load(name).unwrap();
        assert_eq!([shrink(&fresh, 31), shrink(&fresh, 30)], [0, 1], "{name}");

        // So they are saved, too.
        let only = CheckpointOptions::default().tables(["fresh"]);
        client.save_with("fresh", only.clone()).unwrap();
        client.advance_step(1000).unwrap();
        client.load_with("fresh", only).unwrap();
        client.advance_step(1).unwrap();
        assert_eq!([shrink(&fresh, 22), shrink(&fresh, 21)], [0, 1], "{name}");
        client.drop_table("fresh").unwrap();
    }
}

#[test]
fn a_push_that_was_staged_before_a_load_counts_at_the_loaded_step() {
    let disk = Disk::new();
    let cluster = disk.cluster("shm", 1, &["--workers", "2"]);
    let [(a, first), (_b, second)] = tables(&cluster, &summing());
    a.save("at 0").unwrap();
    a.advance_step(100).unwrap();
    first.push(&[1], &[1.0]).unwrap();
    cluster.client().load("at 0").unwrap();
    second.push(&[1], &[1.0]).unwrap();
    a.advance_step(2).unwrap();
    assert_eq!([shrink(&first, 3), shrink(&first, 2)], [0, 1]);
}

#[test]
fn asking_for_idle_rows_is_an_error_until_the_step_has_been_advanced() {
    let cluster = Cluster::start("shm", 2);
    let client = cluster.client();
    let items = train_items(&client, 10, 1);
    let idle = Shrink::default().idle_for(10);
    for which in [idle, idle.pushed_fewer_than(5)] {
        let error = items.shrink(which).unwrap_err();
        assert_error(
            error,
            ErrorKind::InvalidArgument,
            &["advance_step", "\"items\""],
        );
    }
    client.advance_step(10).unwrap();
    assert_eq!(shrink(&items, 10), 10);
}
