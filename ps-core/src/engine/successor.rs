//! Copies a table's weights for another kind of optimizer, while the table goes on training.
//!
//! Writers change the table, and then copy the rows that they changed. Every copy reads the table
//! as it is then, under one lock, so the last copy of a row has its last value.

use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use super::Progress;
use super::table::{Contents, Table};
use crate::Result;
use crate::store::{Counters, Plan, RowMut, Rows};

/// Values that are copied at a time, and so the most that a writer waits for.
const BATCH_VALUES: usize = 1 << 14;

pub(super) struct Successor {
    pub contents: Contents,
    old: Arc<Rows>,
    is_dense: bool,
    /// Held for each copy and each removal.
    batch: Mutex<Batch>,
}

/// Rows on their way from the table to its successor.
#[derive(Default)]
struct Batch {
    keys: Vec<u64>,
    weights: Vec<f32>,
    counters: Vec<Counters>,
    plan: Plan,
}

impl Batch {
    fn clear(&mut self) {
        self.keys.clear();
        self.weights.clear();
        self.counters.clear();
    }
}

impl Successor {
    /// `contents` are empty.
    pub fn new(table: &Table, contents: Contents) -> Self {
        Self {
            contents,
            old: table.contents.rows.clone(),
            is_dense: table.spec.kind.is_dense(),
            batch: Mutex::default(),
        }
    }

    fn write(&self, row: RowMut<'_>, weights: &[f32], counters: Counters) {
        row.weights.copy_from_slice(weights);
        self.contents.rule.init_state(row.state);
        // A dense piece's pushes are its optimizer's step count, which starts again.
        *row.counters = if self.is_dense {
            Counters::default()
        } else {
            counters
        };
    }

    /// Copies every row. From before this starts, writers must [`follow`](Self::follow).
    pub fn fill(&self, progress: &Progress) -> Result<()> {
        let (new, dim, mut cursor) = (&self.contents.rows, self.old.layout().dim, Some(0));
        while let Some(at) = cursor {
            let mut guard = self.batch.lock();
            let batch = &mut *guard;
            batch.clear();
            cursor = self.old.scan(at, BATCH_VALUES / dim, |key, row| {
                batch.keys.push(key);
                batch.weights.extend_from_slice(row.weights);
                batch.counters.push(row.counters);
            });
            new.reserve(&batch.keys, &mut batch.plan)?;
            new.update(&batch.keys, &mut batch.plan, |i, row| {
                self.write(row, &batch.weights[i * dim..][..dim], batch.counters[i]);
            });
            progress.advance(batch.keys.len().max(1) as u64);
            MutexGuard::unlock_fair(guard);
        }
        Ok(())
    }

    /// Copies rows that were just written, and that `plan` has reserved in the successor.
    pub fn follow(&self, keys: &[u64], plan: &mut Plan) {
        let (new, batch) = (&self.contents.rows, &mut *self.batch.lock());
        // Holds the keys that were removed since.
        batch.clear();
        new.update(keys, plan, |i, row| {
            let key = &keys[i..=i];
            // A row that exists needs no memory.
            if self.old.contains(key[0]) && self.old.reserve(key, &mut batch.plan).is_ok() {
                let mut row = Some(row);
                self.old.update(key, &mut batch.plan, |_, old| {
                    if let Some(row) = row.take() {
                        self.write(row, old.weights, *old.counters);
                    }
                });
            } else {
                batch.keys.push(key[0]);
            }
        });
        if !batch.keys.is_empty() {
            new.remove(&batch.keys);
        }
    }

    /// Copies again the rows that it has, after a step that moved all of them.
    pub fn follow_all(&self) {
        let _batch = self.batch.lock();
        self.contents.rows.for_each_mut(|key, row| {
            self.old.read(&[key], row.weights, |_, _| {});
        });
    }

    /// Removes rows from both, and returns how many the table had.
    pub fn remove(&self, keys: &[u64]) -> u64 {
        let _batch = self.batch.lock();
        self.contents.rows.remove(keys);
        self.old.remove(keys)
    }
}
