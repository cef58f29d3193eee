//! Copies one server's rows from a checkpoint's parts to a table, a part at a time.

use sparsewire_protocol::{Place, Placement, Result, ServerId};
use sparsewire_store::{Reservation, Rounding, Rows};

use crate::part::{self, Part};
use crate::reader::Parts;
use crate::{Checkpoint, PartEntry, RowSet, TableEntry, Tick, failure};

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
        self.parts.next(tick, &mut |entry, part| {
            // For each shard, its stored keys and their positions in the part.
            let mut batches = vec![(Vec::new(), Vec::new()); rows.shards()];
            for (position, &key) in part.keys.iter().enumerate() {
                if placement.server_of(key) == self.server {
                    let stored = placement.stored_key(key);
                    let (keys, positions) = &mut batches[rows.shard_of(stored)];
                    keys.push(stored);
                    positions.push(position);
                    if keys.len() == ROWS_AT_ONCE {
                        copy(entry, part, keys, positions, rows, self.now_us)?;
                    }
                }
            }
            batches.iter_mut().try_for_each(|(keys, positions)| {
                copy(entry, part, keys, positions, rows, self.now_us)
            })
        })
    }
}

/// Empties a batch into the table.
fn copy(
    entry: &PartEntry,
    part: &Part<'_>,
    keys: &mut Vec<u64>,
    positions: &mut Vec<usize>,
    rows: &Rows,
    now_us: u64,
) -> Result<()> {
    if entry.removes {
        rows.remove(keys);
        keys.clear();
        positions.clear();
        return Ok(rows.check()?);
    }
    let now_us = now_us.saturating_sub(entry.idle_us);
    let (mut reservation, mut repeated) = (Reservation::default(), None);
    let (layout, mut fits) = (rows.layout(), Ok(()));
    let (mut words, mut values) = (Vec::new(), vec![0.0; layout.dim]);
    rows.reserve(keys, &mut reservation)?;
    rows.update_words(keys, &mut reservation, &mut |i, row| {
        if part.columns.dtype == layout.dtype {
            part::copy_words(part.weights(positions[i]), row.weights);
        } else {
            part::decode(
                part.columns.dtype,
                part.weights(positions[i]),
                &mut words,
                &mut values,
            );
            layout.dtype.encode(&values, row.weights, Rounding::NEAREST);
            fits = fits.clone().and(part::check_fits(
                part.keys[positions[i]],
                &values,
                layout.dtype,
            ));
        }
        row.state
            .copy_from_slice(&part.state(positions[i])[..layout.state_len]);
        *row.counters = part.counters(positions[i], now_us);
        if layout.array_rows.is_none() && !row.is_new && entry.layer == 0 {
            repeated = Some(keys[i]);
        }
    });
    fits?;
    keys.clear();
    positions.clear();
    repeated.map_or(Ok(()), |key| {
        Err(failure(format!("key {key} is there twice")))
    })
}
