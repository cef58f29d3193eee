//! Copies one server's rows from a checkpoint's parts to a table, a part at a time.

use sparsewire_protocol::{Place, Placement, Result, ServerId};
use sparsewire_store::optim::vector;
use sparsewire_store::{Reservation, Rounding, Rows};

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
    now_us: u64,
}

impl<'a> Loader<'a> {
    /// Starts to fill `rows`, which are empty, with the share of the server at `place`. Their clock
    /// shows `now_us`. They may be of another type than the table's, and may lack its state.
    pub fn new(
        checkpoint: &'a Checkpoint,
        table: &'a TableEntry,
        set: RowSet,
        place: Place,
        rows: &'a Rows,
        now_us: u64,
    ) -> Self {
        Self {
            parts: Parts::new(checkpoint, table, set, checkpoint.source_for(place)),
            placement: Placement::new(&table.definition, place.map.servers),
            server: place.server,
            rows,
            now_us,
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
                        copy(part, keys, positions, rows, self.now_us)?;
                    }
                }
            }
            batches
                .iter_mut()
                .try_for_each(|(keys, positions)| copy(part, keys, positions, rows, self.now_us))
        })
    }
}

/// Empties a batch into the table.
fn copy(
    part: &Part<'_>,
    keys: &mut Vec<u64>,
    positions: &mut Vec<usize>,
    rows: &Rows,
    now_us: u64,
) -> Result<()> {
    let (mut reservation, mut repeated) = (Reservation::default(), None);
    let (layout, mut too_large) = (rows.layout(), None);
    let (mut words, mut values) = (Vec::new(), vec![0.0; layout.dim]);
    rows.reserve(keys, &mut reservation)?;
    rows.update_words(keys, &mut reservation, &mut |i, row| {
        if part.columns.dtype == layout.dtype {
            part.copy_words(positions[i], row.weights);
        } else {
            part.decode(positions[i], &mut words, &mut values);
            layout.dtype.encode(&values, row.weights, Rounding::NEAREST);
            if !vector::all_within(&values, layout.dtype.max()) {
                too_large = Some(part.keys[positions[i]]);
            }
        }
        row.state
            .copy_from_slice(&part.state(positions[i])[..layout.state_len]);
        *row.counters = part.counters(positions[i], now_us);
        if layout.array_rows.is_none() && !row.is_new {
            repeated = Some(keys[i]);
        }
    });
    if let Some(key) = too_large {
        return Err(failure(format!(
            "key {key} has a weight that {} cannot hold",
            layout.dtype
        )));
    }
    keys.clear();
    positions.clear();
    repeated.map_or(Ok(()), |key| {
        Err(failure(format!("key {key} is there twice")))
    })
}
