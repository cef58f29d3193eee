//! Rows that move to a disk and back, here one that is a map and can be made to fail.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use sparsewire_store::{
    Layout, Pool, ReadError, Reservation, Rounding, Rows, RowsError, Sharding, Shelf, ShelfKey,
    Spill,
};

use crate::support::*;

#[derive(Clone, Default)]
struct Disk {
    is_full: Arc<AtomicBool>,
    is_broken: Arc<AtomicBool>,
}

struct Map(Disk, Mutex<BTreeMap<ShelfKey, Vec<u8>>>);

fn unless(flag: &AtomicBool) -> io::Result<()> {
    (!flag.load(SeqCst))
        .then_some(())
        .ok_or(io::Error::other("so the test says"))
}

impl Spill for Disk {
    fn shelf(&self, _: usize) -> io::Result<Arc<dyn Shelf>> {
        Ok(Arc::new(Map(self.clone(), Mutex::default())))
    }

    fn in_background(&self, work: Box<dyn FnOnce() + Send>) {
        work();
    }

    fn bytes(&self) -> u64 {
        0
    }
}

impl Shelf for Map {
    fn make_room(&self) -> io::Result<()> {
        unless(&self.0.is_full)
    }

    fn keep_pace(&self) -> io::Result<()> {
        self.make_room()
    }

    fn write(&self, key: ShelfKey, record: Option<&[u8]>) {
        match record {
            Some(record) => self.1.lock().unwrap().insert(key, record.to_vec()),
            None => self.1.lock().unwrap().remove(&key),
        };
    }

    fn read(&self, keys: &[ShelfKey], found: &mut dyn FnMut(ShelfKey, &[u8])) -> io::Result<()> {
        for &key in keys {
            self.1
                .lock()
                .unwrap()
                .get(&key)
                .inspect(|record| found(key, record));
        }
        // What was read may be out of date by the time that it is used.
        std::thread::yield_now();
        unless(&self.0.is_broken)
    }

    fn scan(
        &self,
        position: u64,
        visit: &mut dyn FnMut(ShelfKey, &[u8]) -> bool,
    ) -> io::Result<()> {
        unless(&self.0.is_broken)?;
        let mut from = (position, 0);
        loop {
            let next = self
                .1
                .lock()
                .unwrap()
                .range(from..)
                .next()
                .map(|(key, record)| (*key, record.clone()));
            match next {
                Some((key, record)) if visit(key, &record) => from = (key.0, key.1 + 1),
                _ => return Ok(()),
            }
        }
    }

    fn bytes(&self) -> u64 {
        0
    }
}

fn small_pool() -> (Arc<Pool>, Disk) {
    let (pool, disk) = (Pool::new(MIB).unwrap(), Disk::default());
    pool.spill_to(Arc::new(disk.clone()));
    (pool, disk)
}

fn fill_all(rows: &Rows, count: u64) {
    range(0..count)
        .chunks(500)
        .for_each(|keys| fill(rows, keys).unwrap());
}

fn scan_all(rows: &Rows) -> HashMap<u64, f32> {
    let (mut seen, mut cursor) = (HashMap::new(), Some(0));
    while let Some(at) = cursor {
        let mut note =
            |key, value| assert!(seen.insert(key, value).is_none(), "key {key} came twice");
        cursor = rows
            .scan(at, 300, |key, row| note(key, row.weights[0]))
            .unwrap();
    }
    seen
}

/// Each thread has keys of its own that it checks against a map, and all count on shared ones.
#[test]
fn threads_that_write_read_remove_and_scan_find_what_a_map_has() {
    const THREADS: u64 = 4;
    const SHARED: u64 = 1 << 40;
    let (pool, _) = small_pool();
    let tables = [8, 24]
        .map(|dim| Rows::sharded(&pool, Layout::sparse(dim, 8), 1, Sharding::new(1, 2)).unwrap());
    let work = |thread: u64| {
        let (rows, mut rng) = (
            &tables[thread as usize % 2],
            fastrand::Rng::with_seed(thread),
        );
        let (mut model, mut shared) = (HashMap::new(), HashMap::new());
        for step in 0..1500 {
            let (shard, is_shared) = (rng.usize(..2), step % 5 == 0);
            let draw = |_| {
                if is_shared {
                    SHARED + rng.u64(..3000)
                } else {
                    rng.u64(..15_000) * THREADS + thread
                }
            };
            let keys = Vec::from_iter(
                (0..100)
                    .map(draw)
                    .filter(|&key| rows.shard_of(key) == shard),
            );
            match step % 5 {
                0..3 => {
                    increment(rows, &keys, &mut Reservation::default());
                    let counts = if is_shared { &mut shared } else { &mut model };
                    keys.iter()
                        .for_each(|&key| *counts.entry(key).or_insert(0.0) += 1.0);
                }
                3 => {
                    let expected = keys.iter().map(|key| *model.get(key).unwrap_or(&ABSENT));
                    assert_eq!(read(rows, &keys), Vec::from_iter(expected));
                }
                _ => {
                    let keys = &keys[..keys.len() / 3];
                    assert_eq!(
                        rows.remove(keys),
                        keys.iter().filter_map(|key| model.remove(key)).count() as u64
                    );
                }
            }
            if step % 500 == 499 {
                let mut seen = scan_all(rows);
                seen.retain(|&key, _| key < SHARED && key % THREADS == thread);
                assert!(seen == model);
            }
        }
        model.into_iter().chain(shared)
    };
    let mut expected = [HashMap::new(), HashMap::new()];
    std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..THREADS).map(|thread| scope.spawn(move || work(thread))));
        for (number, thread) in threads.into_iter().enumerate() {
            for (key, count) in thread.join().unwrap() {
                *expected[number % 2].entry(key).or_insert(0.0) += count;
            }
        }
    });
    for (rows, expected) in tables.iter().zip(expected) {
        assert!(scan_all(rows) == expected);
        assert_eq!(rows.len(), expected.len() as u64);
        assert!(rows.tier_stats().rows > rows.len() / 2);
    }
}

#[test]
fn a_sweep_and_a_retain_reach_the_rows_on_disk() {
    let rows = sparse(&small_pool().0, 16, 16);
    fill_all(&rows, 30_000);
    rows.for_each_mut(0, |_, row| {
        row.weights.iter_mut().for_each(|it| *it += 1.0);
        Rounding::NEAREST
    });
    assert_eq!(retain(&rows, |key, _| key % 3 == 0), 20_000);
    assert!(
        scan_all(&rows)
            == (0..30_000)
                .step_by(3)
                .map(|key| (key, tag(key) + 1.0))
                .collect()
    );
    rows.clear_disk();
    assert_eq!(rows.len(), scan_all(&rows).len() as u64);
}

#[test]
fn hot_rows_stay_in_memory_and_an_idle_table_gives_its_memory_up() {
    let (pool, _) = small_pool();
    let idle = sparse(&pool, 16, 16);
    fill_all(&idle, 20_000);
    let (busy, hot) = (sparse(&pool, 16, 16), range(0..2000));
    for round in 1..400 {
        hot.chunks(500).for_each(|keys| fill(&busy, keys).unwrap());
        fill(&busy, &range(round * 2000..round * 2000 + 100)).unwrap();
    }
    assert!(
        busy.bytes() > 3 * idle.bytes(),
        "{} and {}",
        busy.bytes(),
        idle.bytes()
    );
    assert!(busy.cold_keys(&hot).is_empty());
    assert_tagged(&idle, &range(0..20_000));
}

#[test]
fn a_mapped_reader_that_misses_asks_the_server() {
    let (pool, _) = small_pool();
    let (rows, view) = (sparse(&pool, 16, 16), view_of(&pool));
    assert_eq!(read_mapped(&view, &rows, &[5]), Ok(vec![ABSENT]));
    fill_all(&rows, 30_000);
    let cold = rows.cold_keys(&range(0..100));
    assert_eq!(read_mapped(&view, &rows, &cold), Err(ReadError::Busy));
    rows.warm(&cold).unwrap();
    assert_eq!(
        read_mapped(&view, &rows, &cold),
        Ok(cold.iter().map(|&key| tag(key)).collect())
    );
}

#[test]
fn a_disk_that_fails_gives_errors_and_never_a_fresh_row() {
    let (pool, disk) = small_pool();
    let rows = sparse(&pool, 16, 16);
    fill_all(&rows, 30_000);
    disk.is_full.store(true, SeqCst);
    assert!(matches!(
        fill(&rows, &range(30_000..33_000)),
        Err(RowsError::DiskFull(..))
    ));
    assert_tagged(&rows, &range(0..30_000));
    disk.is_full.store(false, SeqCst);

    disk.is_broken.store(true, SeqCst);
    let cold = rows.cold_keys(&range(0..30_000));
    let errors = [
        rows.read(&cold[..1], &mut [0.0; 16], |_, _| {
            panic!("it is not missing")
        }),
        fill(&rows, &cold[..1]),
        rows.scan(0, 10, |_, _| {}).map(drop),
    ];
    assert!(
        errors
            .iter()
            .all(|it| matches!(it, Err(RowsError::Disk(_)))),
        "{errors:?}"
    );
    disk.is_broken.store(false, SeqCst);
    assert_tagged(&rows, &range(0..30_000));
    assert_eq!(rows.len(), 30_000);

    disk.is_broken.store(true, SeqCst);
    rows.for_each_mut(0, |_, _| Rounding::NEAREST);
    disk.is_broken.store(false, SeqCst);
    assert!(rows.check().is_err() && fill(&rows, &[1]).is_err());
    assert_eq!(
        read_mapped(&view_of(&pool), &rows, &[1]),
        Err(ReadError::Stale)
    );
}
