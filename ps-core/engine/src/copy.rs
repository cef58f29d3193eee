//! Goes through a leader's rows in small steps while it trains: to fill a new copy, or to check the others.
//!
//! Each step is an entry among the writes, and covers one range of a table's scan. A new copy replays all
//! writes from its snapshot on, to rows that may be wrong or missing. Once a range has overwritten those,
//! they are the leader's, and later writes keep them so.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use sparsewire_protocol::{Error, Result, TableId, hash_key};
use sparsewire_store::{Address, Counters, Reservation, Row, Rows};
use zerocopy::IntoBytes;

use crate::catalog::Catalog;
use crate::contents::Contents;
use crate::journal::{Blocks, Event, take_block};
use crate::state::State;
use crate::{Engine, snapshot};

/// About the rows of one step, and so the most that a request waits for.
const STEP_BYTES: usize = 256 << 10;

/// The positions in a scan from `start` on, and before `end` if there is one. A table's rows and candidates have
/// one seed, so a range has a key's row and its count for admission together.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Range {
    start: u64,
    end: Option<u64>,
}

/// One pass over all that a leader holds.
pub struct Pass {
    state: Arc<State>,
    term: u64,
    /// The new copy that it fills. Without one, it checks.
    learner: Option<u64>,
    has_begun: bool,
    /// The rows that each table had when its copying began, and the next cursor.
    progress: BTreeMap<TableId, (Address, Option<u64>)>,
    pending: Vec<TableId>,
}

/// What a step of a [`Pass`] has done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stepped {
    /// It has covered so many bytes.
    Bytes(u64),
    /// Nothing, while a change is being made or the engine does not lead.
    Blocked,
    /// It has recorded the last entry.
    Done,
}

impl Pass {
    /// One whose entries are [recorded](crate::Host::record) for the new copy `learner`, and fill it. Without
    /// one they are for all, and fail on a copy that differs.
    pub fn new(engine: &Engine, learner: Option<u64>) -> Self {
        Self {
            state: engine.0.clone(),
            term: engine.0.term(),
            learner,
            has_begun: false,
            progress: BTreeMap::new(),
            pending: Vec::new(),
        }
    }

    /// Records the next entry.
    pub fn step(&mut self) -> Stepped {
        let state = self.state.clone();
        let Ok(_turn) = state.turn_in(self.term) else {
            return Stepped::Blocked;
        };
        // What a new copy has prepared from rows that it lacks is wrong, until the change replaces the
        // table's rows and they are copied again.
        let is_blocked = self.learner.is_some() && state.changes.is_replacing();
        if !self.has_begun {
            return if is_blocked {
                Stepped::Blocked
            } else {
                self.begin()
            };
        }
        // What cannot be read now is tried again, and may stall the move until it is given up.
        let Ok(copied) = self
            .next_range(&state.catalog.read())
            .inspect_err(|error| tracing::warn!("cannot copy rows: {error}"))
        else {
            return Stepped::Blocked;
        };
        match copied {
            Some(bytes) => Stepped::Bytes(bytes),
            None if is_blocked => Stepped::Blocked,
            None => {
                if self.learner.is_some() {
                    state.record_for(self.learner, &Event::Copied, &[]);
                }
                Stepped::Done
            }
        }
    }

    fn begin(&mut self) -> Stepped {
        let state = &self.state;
        self.has_begun = true;
        if self.learner.is_none() {
            self.pending = state.catalog.read().ids_where(|_| true);
            state.record(|| Event::CheckState(snapshot::digest(state)), &[]);
            return Stepped::Bytes(0);
        }
        let snapshot = snapshot::take(state);
        state.record_for(self.learner, &Event::Snapshot, snapshot.0.bytes());
        Stepped::Bytes(snapshot.0.bytes().len() as u64)
    }

    /// Records a range, and returns its bytes, unless none is left.
    fn next_range(&mut self, catalog: &Catalog) -> Result<Option<u64>> {
        loop {
            if self.pending.is_empty() && self.learner.is_some() {
                self.pending = catalog.ids_where(|table| {
                    self.progress.get(&table.id) != Some(&(table.contents.rows.address(), None))
                });
            }
            let Some(&id) = self.pending.last() else {
                return Ok(None);
            };
            let cursor = catalog.get(id).ok().and_then(|table| {
                let start = (table.contents.rows.address(), Some(0));
                let progress = self.progress.entry(id).or_insert(start);
                if progress.0 != start.0 {
                    *progress = start;
                }
                Some((progress.1?, &mut progress.1, &table.contents))
            });
            let Some((start, next, contents)) = cursor else {
                self.pending.pop();
                continue;
            };
            let ends = contents
                .sets()
                .map(|rows| rows.scan_words(start, rows_a_step(rows), |_, _| {}));
            let end = ends
                .collect::<Result<Vec<_>, _>>()?
                .into_iter()
                .flatten()
                .min();
            let range = Range { start, end };
            if self.learner.is_none() {
                let (digest, bytes) = digest_and_bytes(contents, range)?;
                self.state
                    .record(|| Event::CheckRows(id, range, digest), &[]);
                *next = end;
                return Ok(Some(bytes));
            }
            let rows = read(contents, range)?;
            self.state
                .record_for(self.learner, &Event::Rows(id, range), rows.0.bytes());
            *next = end;
            return Ok(Some(rows.0.bytes().len() as u64));
        }
    }
}

fn row_len(rows: &Rows) -> usize {
    rows.layout().words() + rows.layout().state_len
}

fn rows_a_step(rows: &Rows) -> usize {
    STEP_BYTES / (16 + 4 * row_len(rows))
}

fn scan(rows: &Rows, range: Range, mut visit: impl FnMut(u64, Row<'_>)) -> Result<()> {
    let is_inside = |position| range.end.is_none_or(|end| position < end);
    let mut cursor = Some(range.start);
    while let Some(at) = cursor.filter(|&at| is_inside(at)) {
        cursor = rows.scan_words(at, rows_a_step(rows), |key, row| {
            if is_inside(rows.position_of(key)) {
                visit(key, row);
            }
        })?;
    }
    Ok(())
}

fn counter_words(
    Counters {
        last_step,
        pushes,
        written_us,
    }: Counters,
) -> [u64; 2] {
    [u64::from(pushes) << 32 | u64::from(last_step), written_us]
}

fn read(contents: &Contents, range: Range) -> Result<Blocks> {
    let mut blocks = Blocks::default();
    for rows in contents.sets() {
        let (mut keys, mut counters, mut values) = (Vec::new(), Vec::new(), Vec::new());
        scan(rows, range, |key, row| {
            keys.push(key);
            counters.push(counter_words(row.counters));
            values.extend_from_slice(row.weights);
            values.extend_from_slice(row.state);
        })?;
        blocks.put(&keys);
        blocks.put(&counters);
        blocks.put(&values);
    }
    Ok(blocks)
}

/// Makes a range of a new copy what the leader has [`read`].
pub(crate) fn write(contents: &Contents, range: Range, mut bytes: &[u8]) -> Result<()> {
    for rows in contents.sets() {
        let keys: &[u64] = take_block(&mut bytes)?;
        let counters: &[[u64; 2]] = take_block(&mut bytes)?;
        let (values, len): (&[f32], _) = (take_block(&mut bytes)?, row_len(rows));
        if counters.len() != keys.len() || values.len() != keys.len() * len {
            return Err(Error::protocol("the primary's rows have another length"));
        }
        if rows.layout().array_rows.is_none() {
            let (kept, mut extra) = (HashSet::<&u64>::from_iter(keys), Vec::new());
            scan(rows, range, |key, _| {
                extra.extend((!kept.contains(&key)).then_some(key))
            })?;
            rows.remove(&extra);
        }
        let mut reservation = Reservation::default();
        rows.reserve(keys, &mut reservation)?;
        rows.update_words(keys, &mut reservation, &mut |i, row| {
            let (weights, state) = values[i * len..][..len].split_at(row.weights.len());
            row.weights.copy_from_slice(weights);
            row.state.copy_from_slice(state);
            let [counts, written_us] = counters[i];
            *row.counters = Counters {
                last_step: counts as u32,
                pushes: (counts >> 32) as u32,
                written_us,
            };
        });
    }
    Ok(())
}

/// A hash of a range's bits, whatever the order of its rows.
pub(crate) fn digest(contents: &Contents, range: Range) -> Result<u64> {
    Ok(digest_and_bytes(contents, range)?.0)
}

fn digest_and_bytes(contents: &Contents, range: Range) -> Result<(u64, u64)> {
    let (mut digest, mut bytes) = (0u64, 0);
    for rows in contents.sets() {
        digest = digest.rotate_left(1);
        scan(rows, range, |key, row| {
            let counters = counter_words(row.counters);
            let parts = [
                counters.as_bytes(),
                row.weights.as_bytes(),
                row.state.as_bytes(),
            ];
            let hash = parts.iter().fold(key, |seed, part| hash_key(part, seed));
            digest = digest.wrapping_add(hash);
            bytes += 16 + 4 * row_len(rows) as u64;
        })?;
    }
    Ok((digest, bytes))
}
