//! Copies one server's rows from a checkpoint's parts to a table, a part at a time.

use sparsewire_protocol::{Place, Placement, Result, ServerId};
use sparsewire_store::{Reservation, Rows};

use crate::part::Part;
use crate::reader::Parts;
use crate::{Checkpoint, RowSet, TableEntry, Tick, failure};

/// Rows that are added to the table at once.
const ROWS_AT_ONCE: usize = 4096;

/// A load of one set of rows that is under way.
pub struct Loader<'a> {
    parts: Parts<'a>,
    placement: Placement,
    server: ServerId,
    rows: &'a Rows,
}

impl<'a> Loader<'a> {
    /// Starts to fill `rows`, which are empty, with the share of the server at `place`.
    pub fn new(
        checkpoint: &'a Checkpoint,
        table: &'a TableEntry,
        set: RowSet,
        place: Place,
        rows: &'a Rows,
    ) -> Self {
        Self {
            parts: Parts::new(checkpoint, table, set, checkpoint.source_for(place)),
            placement: Placement::new(&table.definition, place.map.servers),
            server: place.server,
            rows,
        }
    }

    /// Reads, verifies and copies the next part. Returns whether there was one.
    pub fn step(&mut self, tick: Tick<'_>) -> Result<bool> {
        let (placement, rows) = (self.placement, self.rows);
        self.parts.next(tick, &mut |part| {
            // For each shard, its stored keys and their positions in the part.
            let mut batches = vec![(Vec::new(), Vec::new()); rows.shards()];
            for (position, &key) in part.keys.iter().enumerate() {
                if placement.server_of(key) == self.server {
                    let stored = placement.stored_key(key);
                    let (keys, positions) = &mut batches[rows.shard_of(stored)];
                    keys.push(stored);
                    positions.push(position);
                    if keys.len() == ROWS_AT_ONCE {
                        copy(part, keys, positions, rows)?;
                    }
                }
            }
            batches
                .iter_mut()
                .try_for_each(|(keys, positions)| copy(part, keys, positions, rows))
        })
    }
}

/// Empties a batch into the table.
fn copy(
    part: &Part<'_>,
    keys: &mut Vec<u64>,
    positions: &mut Vec<usize>,
    rows: &Rows,
) -> Result<()> {
    let (mut reservation, mut repeated) = (Reservation::default(), None);
    let is_sparse = rows.layout().array_rows.is_none();
    rows.reserve(keys, &mut reservation)?;
    rows.update(keys, &mut reservation, |i, row| {
        let saved = part.row(positions[i]);
        row.weights.copy_from_slice(saved.weights);
        row.state.copy_from_slice(saved.state);
        *row.counters = saved.counters;
        if is_sparse && !row.is_new {
            repeated = Some(keys[i]);
        }
    });
    keys.clear();
    positions.clear();
    repeated.map_or(Ok(()), |key| {
        Err(failure(format!("key {key} is there twice")))
    })
}
