//! Drops a table's idle, rare or expired rows, a page of its index at a time.

use std::sync::Arc;

use sparsewire_checkpoint::RowSet;
use sparsewire_protocol::{Error, OperationId, Result, TableId, take_array};
use sparsewire_store::Counters;
use zerocopy::IntoBytes;

use crate::journal::Event;
use crate::state::State;
use crate::table::Table;
use crate::task::{Progress, pause};

/// Which rows go: those that meet either condition, or without any those that are past the table's `ttl`.
#[derive(Clone, Copy)]
pub(crate) struct Shrink {
    pub table: TableId,
    pub idle_steps: Option<u32>,
    pub min_pushes: Option<u32>,
}

impl Shrink {
    /// Returns how many rows it dropped, once other tables can have their memory.
    pub async fn run(self, state: Arc<State>, progress: Arc<Progress>) -> Result<u64> {
        self.check(&state)?;
        let operation = Some(progress.operation);
        self.sweep(&state, &progress, RowSet::Candidates, operation)
            .await?;
        let dropped = self
            .sweep(&state, &progress, RowSet::Rows, operation)
            .await?;
        let contents = state.catalog.read().get(self.table)?.contents.clone();
        while contents.sets().any(|rows| rows.compact()) {
            progress.advance(1);
            pause().await;
        }
        Ok(dropped)
    }

    fn check(self, state: &State) -> Result<()> {
        let catalog = state.catalog.read();
        let table = catalog.get(self.table)?;
        table.require_sparse("shrink")?;
        if self.idle_steps > Some(0)
            && table.stamp(state.step()) == 0
            && !state.roster.read().has_advanced()
        {
            return Err(Error::invalid(format!(
                "no row of table {:?} can be idle, because the global step has never been advanced. Call `advance_step` after each batch",
                table.spec.name
            )));
        }
        Ok(())
    }

    /// Without an operation, it drops what has expired. Returns the rows that the operation has dropped so far, on
    /// this copy or on earlier leaders.
    pub async fn sweep(
        self,
        state: &State,
        progress: &Progress,
        set: RowSet,
        operation: Option<OperationId>,
    ) -> Result<u64> {
        let (mut address, mut cursor, mut dropped) = (None, Some(0), 0);
        while let Some(mut at) = cursor {
            'step: {
                let (_turn, mut keys) = (state.turn_in(progress.term)?, Vec::new());
                let catalog = state.catalog.read();
                let table = catalog.get(self.table)?;
                let Some(rows) = table.contents.set(set) else {
                    return Ok(dropped);
                };
                if table.waits_for_save() {
                    break 'step;
                }
                // Rows that have replaced the table's lie in another order.
                if address.replace(rows.address()) != Some(rows.address()) {
                    at = 0;
                }
                let writing = state.shards.lock(rows.shard_at(at));
                let (step, oldest_us) = (table.stamp(state.step()), table.expired_before_us(state));
                cursor = rows.list(at, u64::MAX, |key, counters| {
                    let keeps = match operation {
                        Some(_) => self.keeps(counters, step),
                        None => counters.written_us >= oldest_us,
                    };
                    keys.extend((!keeps).then_some(key));
                })?;
                table.remove(set, &keys, &writing);
                drop(writing);
                table.note_evicted(set, if operation.is_none() { keys.len() } else { 0 });
                let checked = table.check_disk();
                drop(catalog);
                dropped = count(state, operation, set, &keys);
                if !keys.is_empty() {
                    state.record(
                        || Event::Shrunk(self.table, set, operation),
                        keys.as_bytes(),
                    );
                }
                checked?;
            }
            progress.advance(1);
            pause().await;
        }
        Ok(dropped)
    }

    fn keeps(self, counters: Counters, now: u32) -> bool {
        let idle = now.wrapping_sub(counters.last_step);
        self.idle_steps.is_none_or(|steps| idle < steps)
            && self
                .min_pushes
                .is_none_or(|pushes| counters.pushes >= pushes)
    }
}

fn count(state: &State, operation: Option<OperationId>, set: RowSet, keys: &[u64]) -> u64 {
    let rows = if set == RowSet::Rows {
        keys.len() as u64
    } else {
        0
    };
    let session = operation.and_then(|it| Some((state.sessions.get(it.client)?, it.number)));
    session.map_or(0, |(session, number)| {
        session.lock().add_shrunk(number, rows)
    })
}

/// Drops the keys that the leader has.
pub(crate) fn follow(
    state: &State,
    table: TableId,
    set: RowSet,
    operation: Option<OperationId>,
    mut keys: &[u8],
) -> Result<()> {
    let len = keys.len() / 8;
    let keys = take_array(&mut keys, len)?;
    count(state, operation, set, keys);
    let catalog = state.catalog.read();
    let table: &Table = catalog.get(table)?;
    table.remove(set, keys, &state.shards.lock(0));
    table.check_disk()
}
