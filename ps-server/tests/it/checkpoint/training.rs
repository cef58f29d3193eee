//! Training goes on around saves and loads.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use sparsewire::{Mode, Shrink};

use super::*;

/// Each round takes 1 from every weight that is pushed 1.
fn counting() -> TableOptions {
    TableOptions::new(Optimizer::sgd(1.0)).mode(Mode::Sync)
}

/// Sets a flag when a test's own work ends, by a panic too.
struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

#[test]
fn asynchronous_tables_train_on_and_each_saved_row_agrees_with_its_state() {
    const DIM: usize = 32;
    let disk = Disk::new();
    let cluster = disk.cluster("shm", 2, &[]);
    let client = cluster.client();
    // Under gradients of 1, the state counts the pushes.
    let options = TableOptions::new(Optimizer::adagrad(1.0).initial_accumulator(0.0));
    let table = client.sparse_table("t", DIM, &options).unwrap();
    let keys = Vec::from_iter(0..2000);
    let grads = vec![1.0; keys.len() * DIM];
    table.push(&keys, &grads).unwrap();
    let (stop, pushes) = (AtomicBool::new(false), Arc::new(AtomicU64::new(0)));
    std::thread::scope(|scope| {
        let _stop = Stop(&stop);
        scope.spawn(|| {
            let table = cluster.client().open_table("t").unwrap();
            while !stop.load(SeqCst) {
                let new = keys.len() as u64 + pushes.fetch_add(1, SeqCst);
                table.push(&keys, &grads).unwrap();
                table.push(&[new], &grads[..DIM]).unwrap();
            }
        });
        for _ in 0..4 {
            let pushes = pushes.clone();
            let see_training = move || {
                let before = pushes.load(SeqCst);
                wait_until(|| pushes.load(SeqCst) > before + 1);
            };
            client.save_with("a", before_commit(see_training)).unwrap();
            let mut old_keys = 0;
            for (_, part) in disk.parts("a") {
                let file = disk.path("a").join(part);
                let (state, counts) = (tensor(&file, "state").1, tensor(&file, "pushes").1);
                let rows = rows_in(&file)
                    .into_iter()
                    .zip(state.chunks(DIM))
                    .zip(counts);
                for (((key, weights), state), count) in rows {
                    assert_eq!(state, [(count as f32).to_bits(); DIM], "key {key}");
                    let expected = (1..=count).fold(0.0, |w, n| w - 1.0 / (n as f32).sqrt());
                    assert!((f32::from_bits(weights[0]) - expected).abs() < 1e-3);
                    assert_eq!(weights, [weights[0]; DIM]);
                    old_keys += usize::from(key < keys.len() as u64);
                }
            }
            assert_eq!(old_keys, keys.len());
        }
    });
}

#[test]
fn a_synchronous_table_is_saved_and_loaded_at_one_round_on_all_servers() {
    let disk = Disk::new();
    let cluster = disk.cluster("tcp", 3, &["--workers", "2"]);
    let (client, keys) = (cluster.client(), Vec::from_iter(0..30));
    let table = client.sparse_table("t", 1, &counting()).unwrap();
    let stop = AtomicBool::new(false);
    let train = |worker: Client, _| {
        let table = worker.open_table("t").unwrap();
        while !stop.load(SeqCst) {
            table.push(&keys, &[1.0; 30]).unwrap();
            table.flush().unwrap();
        }
    };
    std::thread::scope(|scope| {
        let _stop = Stop(&stop);
        scope.spawn(|| cluster.run_workers(2, train));
        let mut last = 0;
        for save in 0..20 {
            wait_until(|| pull(&table, &keys).iter().all(|&w| -w > last as f32));
            client.save("a").unwrap();
            last = disk.manifest("a")["tables"][0]["updates"].as_u64().unwrap();
            let parts = disk.parts("a").into_iter();
            let rows = parts.flat_map(|(_, part)| rows_in(&disk.path("a").join(part)));
            let weights: Vec<_> = rows.map(|(_, row)| f32::from_bits(row[0])).collect();
            assert_eq!(weights, [-(last as f32); 30]);
            if save % 4 == 0 {
                client.load("a").unwrap();
            }
        }
    });
    let weights = pull(&table, &keys);
    assert_eq!(weights, [weights[0]; 30]);
}

#[test]
fn rounds_go_on_while_a_save_is_under_way() {
    let disk = Disk::new();
    let cluster = disk.cluster("shm", 2, &["--workers", "1"]);
    let worker = cluster.worker(0);
    let table = worker.bounded_table("t", 2, 1, &counting()).unwrap();
    let theirs = table.clone();
    let train = move || {
        theirs.push(&[0, 1], &[1.0; 2]).unwrap();
        assert!(pull(&theirs, &[0, 1]).iter().all(|&weight| weight < 0.0));
    };
    cluster
        .client()
        .save_with("a", before_commit(train))
        .unwrap();
    assert_ne!(pull(&table, &[0, 1]), [0.0; 2]);
    worker.load("a").unwrap();
    assert_eq!(pull(&table, &[0, 1]), [0.0; 2]);
}

/// With the lower limit there is no room for the copies of a round's rows, and rounds wait for the writing.
#[test]
fn all_synchronous_tables_are_saved_at_one_batch_however_much_changes_meanwhile() {
    const DIM: usize = 64;
    for limit in ["1GiB", "48MiB"] {
        let disk = Disk::new();
        let cluster = disk.cluster("shm", 2, &["--workers", "1", "--memory-limit", limit]);
        let impatient = cluster.config().round_timeout(Duration::from_millis(100));
        let (saver, worker) = (
            cluster.client(),
            Client::connect(&impatient.rank(0)).unwrap(),
        );
        let tables = [
            (worker.sparse_table("large", DIM, &counting()), 50_000),
            (worker.bounded_table("small", 10, DIM, &counting()), 10),
            (worker.sparse_table("last", DIM, &counting()), 100),
        ];
        let tables = tables.map(|(table, rows)| (table.unwrap(), Vec::from_iter(0..rows)));
        let (stop, batches) = (AtomicBool::new(false), AtomicU64::new(0));
        std::thread::scope(|scope| {
            let _stop = Stop(&stop);
            let training = scope.spawn(|| {
                let grads = vec![1.0; 50_000 * DIM];
                while !stop.load(SeqCst) {
                    for (table, keys) in &tables {
                        table.push(keys, &grads[..keys.len() * DIM]).unwrap();
                        table.flush().unwrap();
                    }
                    batches.fetch_add(1, SeqCst);
                }
            });
            for _ in 0..4 {
                let before = batches.load(SeqCst);
                wait_until(|| batches.load(SeqCst) > before || training.is_finished());
                let options = CheckpointOptions::default().base("a");
                saver.save_with("a", options).unwrap();
                let batch = disk.manifest("a")["tables"][0]["updates"].as_u64().unwrap();
                let saved = sparsewire::open_checkpoint(disk.path("a")).unwrap();
                for (table, keys) in &tables {
                    let (name, mut rows) = (table.name(), vec![0.0; keys.len() * DIM]);
                    saved.table(name).unwrap().pull(keys, &mut rows).unwrap();
                    let other = rows.iter().find(|&&weight| weight != -(batch as f32));
                    assert_eq!(other, None, "{name} at batch {batch}");
                }
            }
        });
    }
}

#[test]
fn rows_that_are_set_or_removed_during_a_save_are_saved_as_they_were() {
    const DIM: usize = 64;
    let disk = Disk::new();
    let cluster = disk.cluster("shm", 1, &["--workers", "1"]);
    let worker = cluster.worker(0);
    // The first table keeps the save busy.
    (worker.bounded_table("big", 1 << 17, 256, &TableOptions::default())).unwrap();
    let table = worker.sparse_table("t", DIM, &counting()).unwrap();
    let keys = Vec::from_iter(0..300);
    table.push(&keys, &[1.0; 300 * DIM]).unwrap();
    table.flush().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| cluster.client().save("a").unwrap());
        wait_until(|| {
            disk.files("a")
                .iter()
                .any(|it| it.ends_with(".safetensors"))
        });
        table.assign(&[0, 1000], &[5.0; 2 * DIM]).unwrap();
        table.remove(&keys[1..100]).unwrap();
        table
            .shrink(Shrink::default().pushed_fewer_than(9))
            .unwrap();
    });
    let saved = sparsewire::open_checkpoint(disk.path("a")).unwrap();
    let (saved, mut rows) = (saved.table("t").unwrap(), vec![0.0; 300 * DIM]);
    saved.pull(&keys, &mut rows).unwrap();
    assert!(saved.keys().unwrap() == keys && rows.iter().all(|&it| it == -1.0));
}

#[test]
fn assignments_that_outrun_the_room_for_copies_fail_the_save_and_not_the_server() {
    const DIM: usize = 256;
    let disk = Disk::new();
    let cluster = disk.cluster("shm", 1, &["--workers", "1", "--memory-limit", "64MiB"]);
    let (worker, keys) = (cluster.worker(0), Vec::from_iter(0..40_000));
    let table = worker.bounded_table("t", 40_000, DIM, &counting()).unwrap();
    let assign = |value| {
        for keys in keys.rchunks(1000) {
            table.assign(keys, &vec![value; 1000 * DIM]).unwrap();
        }
    };
    assign(1.0);
    // Which of the two is faster is a matter of chance, but a save that succeeds is of one moment.
    let saved = std::thread::scope(|scope| {
        let saving = scope.spawn(|| cluster.client().save("a"));
        wait_until(|| disk.files("a").len() > 1 || saving.is_finished());
        assign(2.0);
        saving.join().unwrap()
    });
    assert_eq!(pull(&table, &[0]), [2.0; DIM]);
    match saved {
        Err(error) => assert_error(error, ErrorKind::OutOfMemory, &["during the save"]),
        Ok(()) => {
            let (saved, mut rows) = (
                sparsewire::open_checkpoint(disk.path("a")).unwrap(),
                vec![0.0; 40_000 * DIM],
            );
            saved.table("t").unwrap().pull(&keys, &mut rows).unwrap();
            assert!(rows.iter().all(|&it| it == 1.0));
        }
    }
}

#[test]
fn a_save_finds_the_end_of_a_batch_after_a_skipped_table_and_by_a_worker_that_has_finished() {
    let disk = Disk::new();
    let cluster = disk.cluster("tcp", 2, &["--workers", "2"]);
    let [worker, finished] = [0, 1].map(|rank| cluster.worker(rank));
    finished.finish_rounds().unwrap();
    let [a, b] = ["a", "b"].map(|name| worker.bounded_table(name, 2, 1, &counting()).unwrap());
    let push = |table: &Table| {
        table
            .push(&[0, 1], &[1.0; 2])
            .and_then(|()| table.flush())
            .unwrap()
    };
    let rounds = || [0, 1].map(|i| disk.manifest("c")["tables"][i]["updates"].as_u64().unwrap());
    push(&b);
    worker.advance_step(1).unwrap();
    for (saver, batches) in [(cluster.client(), 1), (finished, 2)] {
        push(&a);
        std::thread::scope(|scope| {
            scope.spawn(|| saver.save("c").unwrap());
            std::thread::sleep(Duration::from_millis(300));
            push(&b);
            worker.advance_step(1).unwrap();
        });
        assert_eq!(rounds(), [batches, batches + 1]);
    }
}

#[test]
fn a_workers_save_includes_its_last_push_and_a_load_keeps_one_that_awaits_its_round() {
    let disk = Disk::new();
    let cluster = disk.cluster("tcp", 2, &["--workers", "2"]);
    let workers = [0, 1].map(|rank| cluster.worker(rank));
    let [ours, theirs] = [0, 1].map(|i| workers[i].bounded_table("t", 2, 1, &counting()).unwrap());
    ours.push(&[0, 1], &[1.0; 2]).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| workers[0].save("a").unwrap());
        std::thread::sleep(Duration::from_millis(200));
        theirs.push(&[0, 1], &[1.0; 2]).unwrap();
    });
    assert_eq!(disk.manifest("a")["tables"][0]["updates"], 1);

    theirs.push(&[0, 1], &[4.0; 2]).unwrap();
    workers[0].load("a").unwrap();
    ours.push(&[0, 1], &[2.0; 2]).unwrap();
    assert_eq!(pull(&ours, &[0, 1]), [-4.0; 2]);
}

#[test]
fn a_table_that_a_death_has_failed_is_saved_at_its_last_round_and_mended_by_a_load() {
    let disk = Disk::new();
    let cluster = disk.cluster("shm", 2, &["--workers", "2"]);
    let workers = [0, 1].map(|rank| cluster.worker(rank));
    // The second round lacks rank 1.
    for rank in [0, 1, 0] {
        let table = workers[rank].bounded_table("t", 2, 1, &counting()).unwrap();
        table.push(&[0, 1], &[1.0; 2]).unwrap();
    }
    workers.iter().for_each(Client::abort);
    let client = cluster.client();
    let table = client.open_table("t").unwrap();
    wait_until(|| (table.stats().unwrap().iter()).all(|share| share.failure.is_some()));
    client.save("a").unwrap();
    client.load("a").unwrap();

    let tables = [0, 1].map(|rank| cluster.worker(rank).open_table("t").unwrap());
    tables
        .iter()
        .for_each(|table| table.push(&[0, 1], &[1.0; 2]).unwrap());
    assert_eq!(pull(&tables[0], &[0, 1]), [-2.0; 2]);
}

#[test]
fn a_large_table_streams_through_bounded_memory_into_bounded_parts() {
    const MIB: u64 = 1 << 20;
    let disk = Disk::new();
    let cluster = disk.cluster("tcp", 1, &[]);
    let client = cluster.client();
    let options = TableOptions::default().init(Init::uniform(0.0, 1.0, 1));
    let table = client.bounded_table("t", 1 << 16, 384, &options).unwrap();
    let keys = [0, 30_000, (1 << 16) - 1];
    let saved = pull(&table, &keys);
    // Tables are in shared memory, and all else is anonymous.
    let private_bytes = || {
        let path = format!("/proc/{}/status", cluster.servers[0].0.id());
        let status = std::fs::read_to_string(path).unwrap();
        let mut words = status.split_once("RssAnon:").unwrap().1.split_whitespace();
        words.next().unwrap().parse::<u64>().unwrap() * 1024
    };
    let (before, reports) = (private_bytes(), Arc::new(Mutex::new(Vec::new())));
    let seen = reports.clone();
    let options = CheckpointOptions::default()
        .progress(move |done, total| seen.lock().unwrap().push((done, total)));
    let mut peak = 0;
    std::thread::scope(|scope| {
        let work = scope.spawn(|| {
            client.save_with("a", options).unwrap();
            table.assign(&keys, &[0.0; 3 * 384]).unwrap();
            client.load("a").unwrap();
        });
        wait_until(|| {
            peak = private_bytes().max(peak);
            work.is_finished()
        });
    });
    assert!(peak - before < 48 * MIB, "{} MiB", (peak - before) / MIB);
    assert_eq!(pull(&table, &keys), saved);
    let length = |part| {
        disk.path("a")
            .join::<String>(part)
            .metadata()
            .unwrap()
            .len()
    };
    let lengths: Vec<_> = disk.parts("a").into_iter().map(|p| length(p.1)).collect();
    assert!(lengths.len() > 5 && lengths.iter().all(|&length| length < 17 * MIB));
    let reports = reports.lock().unwrap();
    assert!(reports.is_sorted() && reports.last().unwrap().0 > 96 * MIB);
}
