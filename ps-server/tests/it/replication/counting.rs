//! Clients whose pushes count, so that one that is lost, repeated or read late shows.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use sparsewire::{Client, ClientConfig, Table};

use crate::sparse::plain_sgd;
use crate::support::{eventually, pull};

const KEYS: u64 = 256;
const PUSHERS: usize = 2;

/// Each pusher adds 1 to a column of its own in every row.
#[derive(Default)]
pub struct Counting {
    begun: [AtomicU32; PUSHERS],
    acknowledged: [AtomicU32; PUSHERS],
    is_over: AtomicBool,
}

struct EndOnDrop<'a>(&'a AtomicBool);

impl Drop for EndOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

fn open(config: &ClientConfig) -> Table {
    let client = Client::connect(config).unwrap();
    client
        .sparse_table("counts", PUSHERS, &plain_sgd())
        .unwrap()
}

impl Counting {
    /// Runs `disturb` while clients push and read. No call of theirs may fail.
    pub fn during(config: &ClientConfig, disturb: impl FnOnce(&Self)) {
        let (counting, reader) = (&Self::default(), open(config));
        std::thread::scope(|scope| {
            let _end = EndOnDrop(&counting.is_over);
            for column in 0..PUSHERS {
                scope.spawn(move || counting.push(&open(config), column));
            }
            scope.spawn(|| {
                while !counting.is_over.load(SeqCst) {
                    counting.read(&reader);
                    std::thread::sleep(Duration::from_millis(2));
                }
            });
            counting.await_progress();
            disturb(counting);
            counting.await_progress();
        });
        // No push is in flight, so the bounds are equal.
        counting.read(&reader);
    }

    /// Waits until each pusher has made a whole push.
    pub fn await_progress(&self) {
        for (begun, acknowledged) in self.begun.iter().zip(&self.acknowledged) {
            let next = begun.load(SeqCst) + 1;
            eventually(|| acknowledged.load(SeqCst) >= next);
        }
    }

    pub fn pushes(&self) -> u32 {
        self.acknowledged.iter().map(|it| it.load(SeqCst)).sum()
    }

    fn push(&self, table: &Table, column: usize) {
        let (keys, mut rng) = (
            Vec::from_iter(0..KEYS),
            fastrand::Rng::with_seed(column as u64),
        );
        let grads =
            Vec::from_iter((0..keys.len() * PUSHERS).map(|at| -f32::from(at % PUSHERS == column)));
        while !self.is_over.load(SeqCst) {
            let count = rng.u32(1..=4);
            self.begun[column].fetch_add(count, SeqCst);
            for push in Vec::from_iter((0..count).map(|_| table.push_async(&keys, &grads).unwrap()))
            {
                push.wait().unwrap();
                self.acknowledged[column].fetch_add(1, SeqCst);
            }
            std::thread::sleep(Duration::from_micros(rng.u64(..4000)));
        }
    }

    fn read(&self, table: &Table) {
        let counts =
            |counts: &[AtomicU32; PUSHERS]| counts.each_ref().map(|it| it.load(SeqCst) as f32);
        let least = counts(&self.acknowledged);
        let rows = pull(table, &Vec::from_iter(0..KEYS));
        let most = counts(&self.begun);
        for (key, row) in rows.chunks(PUSHERS).enumerate() {
            let is_right =
                (0..PUSHERS).all(|column| (least[column]..=most[column]).contains(&row[column]));
            assert!(
                is_right,
                "key {key} has {row:?}, not from {least:?} to {most:?}"
            );
        }
    }
}
