use std::collections::BTreeMap;
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicBool;

use fastrand::Rng;
use sparsewire::{Client, ClientConfig, Optimizer, TableOptions};
use sparsewire_protocol::hash_key;
use sparsewire_store::ShelfKey;
use tempfile::TempDir;

use super::*;
use crate::{Server, ServerConfig};

type Model = BTreeMap<ShelfKey, Vec<u8>>;

struct Rig {
    shelf: Arc<dyn Shelf>,
    row_bytes: usize,
    spiller: Spiller,
    _directory: TempDir,
}

fn place(key: u64) -> ShelfKey {
    // Pairs of keys share a position.
    (hash_key((key / 2).to_le_bytes(), 0), key)
}

impl Rig {
    fn new(memory_bytes: u64, row_bytes: usize, limit_bytes: Option<u64>) -> Self {
        let (pool, directory) = (
            Pool::without_thread(memory_bytes).unwrap(),
            tempfile::tempdir().unwrap(),
        );
        let spiller = Spiller::start(&pool, directory.path(), limit_bytes).unwrap();
        Self {
            shelf: spiller.disk.shelf(row_bytes).unwrap(),
            row_bytes,
            spiller,
            _directory: directory,
        }
    }

    fn row(&self, version: u64) -> Vec<u8> {
        version.to_le_bytes().repeat(self.row_bytes / 8)
    }

    fn fill(&self, keys: std::ops::Range<u64>) -> io::Result<Model> {
        let rows = Vec::from_iter(keys.map(|key| (place(key), self.row(key))));
        for rows in rows.chunks(100) {
            self.shelf.make_room()?;
            rows.iter()
                .for_each(|(key, row)| self.shelf.write(*key, Some(row)));
        }
        Ok(Model::from_iter(rows))
    }

    fn read(&self, keys: &[ShelfKey]) -> io::Result<Model> {
        let mut found = Model::new();
        self.shelf.read(keys, &mut |key, row| {
            assert!(found.insert(key, row.into()).is_none())
        })?;
        Ok(found)
    }

    fn scan(&self, position: u64, most: usize) -> io::Result<Vec<(ShelfKey, Vec<u8>)>> {
        let mut found = Vec::new();
        self.shelf.scan(position, &mut |key, row| {
            found.push((key, row.into()));
            found.len() < most
        })?;
        Ok(found)
    }

    fn await_disk(&self, is_so: impl Fn(&Disk) -> bool) {
        let start = Instant::now();
        while self.spiller.disk.buffered_bytes.load(Relaxed) > 0 || !is_so(&self.spiller.disk) {
            assert!(
                start.elapsed() < Duration::from_secs(60),
                "{} bytes",
                self.shelf.bytes()
            );
            thread::sleep(Duration::from_millis(5));
        }
    }

    fn file(&self) -> std::fs::File {
        let mut files = std::fs::read_dir(self.spiller.disk.folder.path()).unwrap();
        let path = files.next().unwrap().unwrap().path();
        std::fs::File::options()
            .read(true)
            .write(true)
            .open(path)
            .unwrap()
    }
}

/// With indexes of every key and of every block, and with records that are longer than a chunk.
#[test]
fn reads_and_scans_find_what_a_map_has() {
    for (memory_bytes, row_bytes, keys) in [
        (8 << 20, 24, 40_000),
        (1 << 18, 200, 30_000),
        (4 << 20, 40_000, 200),
    ] {
        let (rig, mut rng) = (
            Rig::new(memory_bytes, row_bytes, None),
            Rng::with_seed(keys),
        );
        let mut model = Model::new();
        for step in 0..240 {
            let mut draw = || Vec::from_iter((0..keys / 40).map(|_| place(rng.u64(..keys))));
            let (written, mut wanted) = (draw(), draw());
            rig.shelf.make_room().unwrap();
            for (i, &key) in written.iter().enumerate() {
                // The table grows, is all but emptied, and grows again.
                let row = (i % 8 > 0 && !(80..180).contains(&step)).then(|| rig.row(rng.u64(..)));
                rig.shelf.write(key, row.as_deref());
                match row {
                    Some(row) => model.insert(key, row),
                    None => model.remove(&key),
                };
            }
            wanted.sort_unstable();
            wanted.dedup();
            let expected = wanted
                .iter()
                .filter_map(|key| Some((*key, model.get(key)?.clone())));
            assert!(
                rig.read(&wanted).unwrap() == expected.collect(),
                "step {step}"
            );
            if step % 8 == 0 {
                let (position, most) = (rng.u64(..), rng.usize(1..keys as usize / 4));
                let expected = model
                    .range((position, 0)..)
                    .take(most)
                    .map(|(key, row)| (*key, row.clone()));
                assert!(
                    rig.scan(position, most).unwrap().into_iter().eq(expected),
                    "step {step}"
                );
            }
        }
        rig.await_disk(|_| true);
        assert!(rig.scan(0, usize::MAX).unwrap().into_iter().eq(model));
    }
}

#[test]
fn a_reader_beside_merges_never_gets_an_older_row_or_none() {
    const KEYS: u64 = 6000;
    let rig = Rig::new(2 << 20, 200, None);
    let (written, is_over) = (AtomicU64::new(0), AtomicBool::new(false));
    // Write number `n` is of key `n % KEYS`, and has `n` for its row.
    let read = |seed| {
        let mut rng = Rng::with_seed(seed);
        while !is_over.load(Relaxed) {
            let (done, first) = (
                written.load(std::sync::atomic::Ordering::Acquire),
                rng.u64(..KEYS - 200),
            );
            let found = rig
                .read(&Vec::from_iter((first..first + 200).map(place)))
                .unwrap();
            for key in (first..first + 200).filter(|&key| key < done) {
                let number = u64::from_le_bytes(found[&place(key)][..8].try_into().unwrap());
                assert!(
                    number % KEYS == key && number + KEYS >= done,
                    "{number} after {done}"
                );
            }
        }
    };
    thread::scope(|scope| {
        (0..3).for_each(|seed| _ = scope.spawn(move || read(seed)));
        for number in 0..10 * KEYS {
            rig.shelf.make_room().unwrap();
            rig.shelf
                .write(place(number % KEYS), Some(&rig.row(number)));
            written.store(number + 1, std::sync::atomic::Ordering::Release);
        }
        is_over.store(true, Relaxed);
    });
}

#[test]
fn the_file_follows_the_live_records_and_the_index_keeps_to_its_budget() {
    const KEYS: u64 = 100_000;
    let (rig, live_bytes) = (Rig::new(2 << 20, 104, None), KEYS * 128);
    (0..3).for_each(|_| drop(rig.fill(0..KEYS).unwrap()));
    rig.await_disk(|disk| disk.bytes() < 2 * live_bytes);
    let disk = &rig.spiller.disk;
    assert!(disk.index_bytes.load(Relaxed) < disk.budget.index_bytes * 5 / 4);
    for key in 1000..KEYS {
        rig.shelf.keep_pace().unwrap();
        rig.shelf.write(place(key), None);
    }
    rig.await_disk(|disk| disk.bytes() < live_bytes / 16);
    assert_eq!(rig.file().metadata().unwrap().len(), rig.shelf.bytes());
    assert_eq!(rig.scan(0, usize::MAX).unwrap().len(), 1000);
}

#[test]
fn outdated_records_make_way_at_the_limit() {
    const LIMIT_BYTES: u64 = 16 << 20;
    let rig = Rig::new(2 << 20, 104, Some(LIMIT_BYTES));
    // Three quarters of the limit, without any tails.
    (0..3).for_each(|_| drop(rig.fill(0..100_000).unwrap()));
    let refusal = rig.fill(100_000..140_000).unwrap_err();
    assert!(refusal.to_string().contains("--spill-limit"), "{refusal}");
    rig.await_disk(|disk| disk.bytes() <= LIMIT_BYTES + (64 << 10));
}

#[test]
fn damage_outlasts_merges_and_spares_the_other_rows() {
    let rig = Rig::new(2 << 20, 104, None);
    let mut model = rig.fill(0..20_000).unwrap();
    rig.await_disk(|_| true);
    // A flipped bit in a key must not make it look absent.
    let (victim, table) = (place(77), rig.spiller.disk.tables().remove(0));
    let (file, no_merge) = (rig.file(), table.writer.lock());
    let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
    file.read_exact_at(&mut bytes, 0).unwrap();
    let header = [victim.0.to_le_bytes(), victim.1.to_le_bytes()].concat();
    for (at, _) in bytes.windows(16).enumerate().filter(|it| it.1 == header) {
        file.write_all_at(&[76], at as u64 + 8).unwrap();
    }
    drop(no_merge);
    model.append(&mut rig.fill(20_000..60_000).unwrap());
    rig.await_disk(|_| true);
    let is_damage = |error: io::Error| error.to_string().contains("is damaged");
    assert!(is_damage(rig.read(&[victim]).unwrap_err()));
    assert!(is_damage(rig.scan(0, usize::MAX).unwrap_err()));
    model.retain(|key, _| key.0 != victim.0);
    assert!(rig.read(&Vec::from_iter(model.keys().copied())).unwrap() == model);
}

#[test]
fn an_absent_key_and_a_scan_are_read_only_once() {
    let rig = Rig::new(1 << 20, 104, None);
    let model = rig.fill(0..60_000).unwrap();
    rig.await_disk(|_| true);
    let table = rig.spiller.disk.tables().remove(0);
    let _no_merge = table.writer.lock();
    let absent = Vec::from_iter((0..4).map(|key| (place(2 * key).0, u64::MAX - key)));
    assert!(rig.read(&absent).unwrap().is_empty());
    let scanned = rig.scan(0, 10).unwrap();
    rig.file().set_len(0).unwrap();
    assert!(rig.read(&absent).unwrap().is_empty() && rig.scan(0, 10).unwrap() == scanned);
    let refusal = rig
        .read(&Vec::from_iter(model.keys().copied()))
        .unwrap_err();
    assert!(refusal.to_string().contains("cut short"), "{refusal}");
}

/// One thread serves both clients, and the disk answers no read.
#[test]
fn hot_rows_do_not_wait_for_the_disk() {
    let directory = tempfile::tempdir().unwrap();
    let config = ServerConfig::default()
        .threads(1)
        .memory_limit_bytes(4 << 20);
    let server = Server::start(&config.spill_dir(directory.path())).unwrap();
    let config = ClientConfig::default()
        .servers([server.address()])
        .mapped_reads(false);
    let clients = [(); 2].map(|()| Client::connect(&config).unwrap());
    let options = TableOptions::new(Optimizer::sgd(1.0));
    let [first, second] =
        (clients.each_ref()).map(|it| it.sparse_table("t", 64, &options).unwrap());
    let keys = Vec::from_iter(0..60_000);
    (keys.chunks(500)).for_each(|keys| first.push(keys, &[-1.0; 500 * 64]).unwrap());
    let (cold, hot, mut rows) = (&keys[..100], &keys[59_900..], [0.0; 100 * 64]);

    let disk = &server.spiller.as_ref().unwrap().disk;
    let channels = std::mem::take(&mut *disk.channels.lock());
    let waiting = first.pull_async(cold).unwrap();
    first.pull(hot, &mut rows).unwrap();
    assert_eq!(rows, [1.0; 100 * 64]);
    second.push(hot, &[-1.0; 100 * 64]).unwrap();
    second.pull(hot, &mut rows).unwrap();
    assert_eq!(rows, [2.0; 100 * 64]);
    assert!(!waiting.is_ready_within(Duration::from_millis(50)).unwrap());

    *disk.channels.lock() = channels;
    disk.has_channel.notify_all();
    waiting.wait(&mut rows).unwrap();
    assert_eq!(rows, [1.0; 100 * 64]);
}
