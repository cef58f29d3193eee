//! `--spill-dir`, with servers that have far too little memory.

use std::fs;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use sparsewire::{Dtype, ErrorKind, Evict, Init, Mode, Optimizer, Shrink, Table, TableOptions};
use tempfile::TempDir;

use super::{contents, optimizers};
use crate::sparse::plain_sgd;
use crate::stage::alone;
use crate::support::{Cluster, assert_error, eventually, pull, random_values, scaled};

on_every_transport!(results_have_the_bits_that_they_have_in_memory);

const DIM: usize = 64;

fn spilling(transport: &str, directory: &Path, more: &[&str]) -> Cluster {
    let [spill, checkpoints] =
        ["spill", "checkpoints"].map(|it| directory.join(it).to_str().unwrap().to_owned());
    let args = [
        "--memory-limit=4MiB",
        "--workers=1",
        "--spill-dir",
        &spill,
        "--checkpoint-dir",
        &checkpoints,
    ];
    Cluster::with_args(transport, 1, &[&args, more].concat())
}

fn files_in(directory: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory)
        .into_iter()
        .flatten()
        .flatten()
        .map(|it| it.path());
    entries
        .flat_map(|path| {
            if path.is_dir() {
                files_in(&path)
            } else {
                vec![path]
            }
        })
        .collect()
}

fn bytes_in(directory: &Path) -> u64 {
    files_in(&directory.join("spill"))
        .iter()
        .flat_map(|it| it.metadata())
        .map(|it| it.len())
        .sum()
}

fn rows_of(keys: &[u64]) -> Vec<f32> {
    keys.iter()
        .flat_map(|&key| [key as f32 + 1.0; DIM])
        .collect()
}

/// Gives each key a row full of itself plus one, until there are `rows` or one is refused.
fn fill(table: &Table, rows: u64) -> sparsewire::Result<()> {
    Vec::from_iter(0..rows)
        .chunks(1000)
        .try_for_each(|keys| table.assign(keys, &rows_of(keys)))
}

fn assert_filled(table: &Table, rows: u64) {
    for keys in Vec::from_iter(0..rows).chunks(5000) {
        assert!(pull(table, keys) == rows_of(keys));
    }
}

fn filled(rows: u64) -> (Cluster, Table, TempDir) {
    let directory = tempfile::tempdir().unwrap();
    let cluster = spilling("shm", directory.path(), &[]);
    let table = cluster
        .client()
        .sparse_table("t", DIM, &plain_sgd())
        .unwrap();
    fill(&table, rows).unwrap();
    (cluster, table, directory)
}

fn results_have_the_bits_that_they_have_in_memory(transport: &str) {
    let directory = tempfile::tempdir().unwrap();
    let clusters = [
        spilling(transport, directory.path(), &[]),
        Cluster::for_workers(transport, 1, 1),
    ];
    let clients = clusters.each_ref().map(|it| it.worker(0));
    for (number, optimizer) in optimizers()
        .into_iter()
        .enumerate()
        .take(scaled(transport, 6))
    {
        let options = TableOptions::new(optimizer).init(Init::normal(0.0, 0.1, 1));
        let options = match number {
            0 => options,
            1 => options.mode(Mode::Sync),
            2 => options.admit_at(2),
            3 => options.max_rows(15_000, Evict::Lfu),
            _ => options
                .dtype(Dtype::Float16)
                .mode([Mode::Sync, Mode::Async][number % 2]),
        };
        let tables = clients
            .each_ref()
            .map(|it| it.sparse_table(&number.to_string(), 128, &options).unwrap());
        let mut rng = fastrand::Rng::with_seed(1);
        for step in 0..if number == 5 { 12 } else { 50 } {
            let [keys, next] =
                [(); 2].map(|()| Vec::from_iter((0..500).map(|_| rng.u64(..20_000))));
            let grads = random_values(&mut rng, keys.len() * 128);
            let [spilled, whole] = tables.each_ref().map(|table| {
                // The push must not overtake it, however long it waits for the disk.
                let (early, mut rows) = (
                    table.pull_async(&[&next[..], &keys[..9]].concat()).unwrap(),
                    vec![0.0; 509 * 128],
                );
                table.push(&keys, &grads).unwrap();
                early.wait(&mut rows).unwrap();
                (rows, table.remove(&next[..step % 3 * 5]).unwrap())
            });
            assert!(spilled == whole, "step {step} of {options:?}");
        }
        assert!(contents(&tables[0]) == contents(&tables[1]), "{options:?}");
        let stats = &tables[0].stats().unwrap()[0];
        assert!(
            stats.disk_rows > 0 && stats.disk_reads > 0 && stats.hit_rate() < Some(1.0),
            "{stats:?}"
        );
    }
}

#[test]
fn a_table_of_ten_times_the_memory_is_saved_loaded_shrunk_and_given_another_optimizer() {
    let (cluster, table, directory) = filled(160_000);
    let client = cluster.client();
    table
        .push(&Vec::from_iter(0..1000), &[0.0; 1000 * DIM])
        .unwrap();
    client.save("c").unwrap();
    table.assign(&[5], &[0.0; DIM]).unwrap();
    client.load("c").unwrap();
    table
        .set_optimizer(&Optimizer::row_wise_adagrad(1.0))
        .unwrap();
    assert_filled(&table, 160_000);
    // The program, the rings and a checkpoint's part are beside the limit.
    assert!(cluster.servers[0].status_bytes("VmHWM") < 64 << 20);
    assert!(bytes_in(directory.path()) > 30 << 20);

    assert_eq!(
        table
            .shrink(Shrink::default().pushed_fewer_than(1))
            .unwrap(),
        159_000
    );
    assert_filled(&table, 1000);
    assert_eq!(pull(&table, &[1000]), [0.0; DIM]);
    eventually(|| bytes_in(directory.path()) < 12 << 20);
    client.drop_table("t").unwrap();
    eventually(|| bytes_in(directory.path()) == 0);
}

#[test]
fn a_bounded_table_and_a_new_one_get_memory_from_a_table_that_has_all_of_it() {
    let (cluster, table, _directory) = filled(40_000);
    let client = cluster.client();
    client
        .bounded_table("array", 6000, DIM, &plain_sgd())
        .unwrap();
    let other = client.sparse_table("other", DIM, &plain_sgd()).unwrap();
    fill(&other, 10_000).unwrap();
    let refusal = client
        .bounded_table("huge", 60_000, DIM, &plain_sgd())
        .unwrap_err();
    assert_error(
        refusal,
        ErrorKind::OutOfMemory,
        &["huge", "sparse table's rows"],
    );
    assert_filled(&table, 40_000);
    assert_filled(&other, 10_000);
}

#[test]
fn the_files_are_private_and_go_with_the_server_or_at_the_next_start() {
    let (mut cluster, _table, directory) = filled(40_000);
    let folders = || {
        Vec::from_iter(
            fs::read_dir(directory.path().join("spill"))
                .unwrap()
                .map(|it| it.unwrap().path()),
        )
    };
    let killed = folders().remove(0);
    assert_eq!(
        killed.metadata().unwrap().permissions().mode() & 0o777,
        0o700
    );
    let mut neighbour = spilling("shm", directory.path(), &[]);
    assert!(!files_in(&killed).is_empty());
    cluster.servers[0].kill();
    let mut next = spilling("shm", directory.path(), &[]);
    assert!(!killed.exists() && folders().len() == 2);
    for server in [neighbour.servers.remove(0), next.servers.remove(0)] {
        server.signal(rustix::process::Signal::TERM);
        server.expect_success();
    }
    assert_eq!(folders(), [] as [PathBuf; 0]);
}

#[test]
fn a_damaged_file_is_an_error_and_never_a_wrong_row() {
    let (_cluster, table, directory) = filled(60_000);
    let (mut errors, keys) = (Vec::new(), Vec::from_iter(0..60_000));
    // A merge may be moving the records.
    eventually(|| {
        for path in files_in(directory.path()) {
            let file = fs::File::options().write(true).open(path).unwrap();
            let middle = file.metadata().unwrap().len() / 2;
            for offset in (0..10).map(|i| middle + i * 100_000) {
                file.write_all_at(&[7; 100], offset).unwrap();
            }
        }
        for keys in keys.chunks(500) {
            let mut rows = vec![0.0; keys.len() * DIM];
            match table.pull(keys, &mut rows) {
                Ok(()) => assert!(rows == rows_of(keys)),
                Err(error) => errors.push(error),
            }
        }
        !errors.is_empty()
    });
    assert_error(
        errors.remove(0),
        ErrorKind::Disk,
        &["table \"t\"", "damaged"],
    );
    table.clear().unwrap();
    fill(&table, 30_000).unwrap();
    assert_filled(&table, 30_000);
}

fn assert_full_until_cleared(cluster: &Cluster, words: &str) {
    let table = cluster
        .client()
        .sparse_table("t", DIM, &plain_sgd())
        .unwrap();
    assert_error(
        fill(&table, 500_000).unwrap_err(),
        ErrorKind::OutOfMemory,
        &["no row can go to disk", words],
    );
    let rows = table.len().unwrap();
    assert!(rows > 25_000 && rows.is_multiple_of(1000), "{rows}");
    assert_filled(&table, rows);

    // Removing a few rows makes room for some, though there is none to record the removals.
    let (removed, new) = (
        Vec::from_iter((0..rows).step_by(12)),
        Vec::from_iter(rows..rows + rows / 40),
    );
    table.remove(&removed).unwrap();
    for keys in new.chunks(100) {
        eventually(|| table.push(keys, &vec![1.0; keys.len() * DIM]).is_ok());
    }
    assert_eq!(
        table.len().unwrap(),
        rows + new.len() as u64 - removed.len() as u64
    );

    table.clear().unwrap();
    eventually(|| fill(&table, 20_000).is_ok());
}

#[test]
fn the_limit_on_spilled_rows_refuses_new_ones_and_loses_none() {
    let directory = tempfile::tempdir().unwrap();
    assert_full_until_cleared(
        &spilling("shm", directory.path(), &["--spill-limit=12MiB"]),
        "--spill-limit",
    );
}

#[test]
#[ignore = "needs root or a user namespace"]
fn a_full_disk_refuses_new_rows_and_loses_none_needs_root() {
    alone(&["unshare", "--map-root-user", "--mount"], || {
        let directory = tempfile::tempdir().unwrap();
        let mut mount = Command::new("mount");
        assert!(
            mount
                .args(["-t", "tmpfs", "-o", "size=16m", "none"])
                .arg(directory.path())
                .status()
                .unwrap()
                .success()
        );
        assert_full_until_cleared(&spilling("shm", directory.path(), &[]), "No space left");
        assert!(
            Command::new("umount")
                .arg(directory.path())
                .status()
                .unwrap()
                .success()
        );
    });
}
