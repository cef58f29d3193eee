//! Copies a table's weights for another kind of optimizer, while the table goes on training.
//!
//! Every copy of a row is made by the writer of its shard, so the last copy has its last value.

use sparsewire_protocol::Result;
use sparsewire_store::{Counters, Reservation, Rounding, RowMut};

use crate::contents::Contents;
use crate::shard::{Shards, Writing};
use crate::table::Table;

/// Values that are copied in one step, and so the most that a write waits for.
const STEP_VALUES: usize = 1 << 14;

fn write(table: &Table, row: RowMut<'_>, weights: &[f32], counters: Counters) {
    row.weights.copy_from_slice(weights);
    // A dense piece's pushes are its optimizer's step count, which starts again.
    *row.counters = if table.spec.kind.is_dense() {
        Counters::default()
    } else {
        counters
    };
}

/// Copies the rows from a scan's `cursor` on, a few thousand values of them. Returns the next cursor.
pub(crate) fn fill(
    table: &Table,
    successor: &Contents,
    shards: &Shards,
    cursor: u64,
) -> Result<Option<u64>> {
    let (old, dim) = (&table.contents.rows, table.dim);
    // An embedder's rule may be slow, and the shard is other tables' too.
    let mut state = vec![0.0; successor.rows.layout().state_len];
    successor.rule.init_state(&mut state);
    let _writing = match table.spec.kind.fixed_rows() {
        None => vec![shards.lock(old.shard_at(cursor))],
        Some(_) => (0..shards.count())
            .map(|shard| shards.lock(shard))
            .collect(),
    };
    let (mut keys, mut weights, mut counters) = (Vec::new(), Vec::new(), Vec::new());
    let next = old.scan(cursor, STEP_VALUES / dim, |key, row| {
        keys.push(key);
        weights.extend_from_slice(row.weights);
        counters.push(row.counters);
    })?;
    let mut reservation = Reservation::default();
    successor.rows.reserve(&keys, &mut reservation)?;
    successor.rows.update(&keys, &mut reservation, |i, row| {
        row.state.copy_from_slice(&state);
        write(table, row, &weights[i * dim..][..dim], counters[i]);
    });
    Ok(next)
}

/// Copies rows that were just written, and that are reserved in the successor.
#[inline]
pub(crate) fn follow(table: &Table, stored: &[u64], reservation: &mut Reservation) {
    if let Some(successor) = &table.successor {
        successor.rows.update(stored, reservation, |i, row| {
            successor.rule.init_state(row.state);
            table.contents.rows.get(stored[i], |old| {
                write(table, row, old.weights, *old.counters)
            });
        });
    }
}

/// Copies again a shard's rows that the successor has, after a step that moved all of them.
pub(crate) fn follow_all(table: &Table, writing: &Writing<'_>) {
    if let Some(successor) = &table.successor {
        let mut result = Ok(());
        successor.rows.for_each_mut(writing.shard, |key, row| {
            result = result
                .clone()
                .and(table.contents.rows.peek(key, row.weights));
            Rounding::NEAREST
        });
        result.unwrap_or_else(|error| successor.rows.fail(error));
    }
}
