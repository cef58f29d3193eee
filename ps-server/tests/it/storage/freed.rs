//! Memory that a clear, a shrink or a load has freed serves whatever needs it next.

use sparsewire::{ErrorKind, Mode, Shrink, Table};
use tempfile::TempDir;

use crate::sparse::plain_sgd;
use crate::support::{Cluster, assert_error, pull};

fn small_server() -> (Cluster, TempDir) {
    let directory = tempfile::tempdir().unwrap();
    let args = [
        "--memory-limit=64MiB",
        "--workers=1",
        "--checkpoint-dir",
        directory.path().to_str().unwrap(),
    ];
    (Cluster::with_args("shm", 1, &args), directory)
}

fn push(table: &Table, keys: std::ops::Range<u64>) -> sparsewire::Result<()> {
    let keys = Vec::from_iter(keys);
    table.push(&keys, &vec![-1.0; keys.len() * table.dim()])
}

/// Adds rows until not one more fits, and returns how many there are.
fn fill(table: &Table, mut rows: u64) -> u64 {
    let mut step = 10_000;
    while step > 0 {
        match push(table, rows..rows + step) {
            Ok(()) => rows += step,
            Err(_) => step /= 2,
        }
    }
    rows
}

#[test]
fn a_full_server_loads_its_own_checkpoint_after_a_clear() {
    let (cluster, _directory) = small_server();
    let client = cluster.client();
    let table = client.sparse_table("t", 16, &plain_sgd()).unwrap();
    push(&table, 0..400_000).unwrap();
    client.save("c").unwrap();
    fill(&table, 400_000);
    assert_error(
        client.load("c").unwrap_err(),
        ErrorKind::OutOfMemory,
        &["cleared first"],
    );
    table.clear().unwrap();
    client.load("c").unwrap();
    assert_eq!(table.len().unwrap(), 400_000);
}

#[test]
fn a_shrink_or_a_removal_gives_other_tables_room() {
    let (cluster, _directory) = small_server();
    let client = cluster.client();
    let [first, second, third] =
        ["a", "b", "c"].map(|name| client.sparse_table(name, 16, &plain_sgd()).unwrap());
    let rows = fill(&first, 0);
    push(&first, 0..1000).unwrap();
    first
        .shrink(Shrink::default().pushed_fewer_than(2))
        .unwrap();
    assert!(client.server_stats().unwrap()[0].used_bytes < 2 << 20);
    assert!(fill(&second, 0) > rows * 9 / 10);
    second
        .remove(&Vec::from_iter((0..rows).step_by(2)))
        .unwrap();
    assert!(fill(&third, 0) > rows / 4);
    assert_eq!(
        (pull(&first, &[999]), pull(&second, &[999])),
        (vec![2.0; 16], vec![1.0; 16])
    );
}

#[test]
fn an_array_of_most_of_the_memory_loads_unless_it_has_rows_to_lose_or_the_checkpoint_is_damaged() {
    let (cluster, directory) = small_server();
    let client = cluster.client();
    let table = client
        .bounded_table("t", 600_000, 16, &plain_sgd())
        .unwrap();
    push(&table, 0..10).unwrap();
    client.save("good").unwrap();
    client.save("bad").unwrap();
    assert_error(
        client.load("good").unwrap_err(),
        ErrorKind::OutOfMemory,
        &["cleared first"],
    );
    assert_eq!(pull(&table, &[5]), [1.0; 16]);

    table.clear().unwrap();
    let files = std::fs::read_dir(directory.path().join("bad"))
        .unwrap()
        .map(|it| it.unwrap().path());
    let part = files
        .filter(|it| it.extension().is_some_and(|it| it == "safetensors"))
        .max()
        .unwrap();
    std::fs::write(&part, vec![0; part.metadata().unwrap().len() as usize]).unwrap();
    assert_error(
        client.load("bad").unwrap_err(),
        ErrorKind::Checkpoint,
        &["checksum"],
    );
    assert_eq!(pull(&table, &[5]), [0.0; 16]);
    client.load("good").unwrap();
    assert_eq!(pull(&table, &[5]), [1.0; 16]);
}

#[test]
fn a_synchronous_job_goes_on_after_loads_that_leave_no_heap_behind() {
    let (cluster, _directory) = small_server();
    let client = cluster.worker(0);
    let table = client
        .bounded_table("t", 90_000, 64, &plain_sgd().mode(Mode::Sync))
        .unwrap();
    push(&table, 0..10).unwrap();
    client.save("c").unwrap();
    let heap_bytes = cluster.servers[0].status_bytes("RssAnon");
    (0..8).for_each(|_| client.load("c").unwrap());
    assert!(cluster.servers[0].status_bytes("RssAnon") < heap_bytes + (8 << 20));
    // The pool has had both copies, and can give neither back to the system.
    push(&table, 0..80_000).unwrap();
    assert_eq!(pull(&table, &[5]), [2.0; 64]);
}
