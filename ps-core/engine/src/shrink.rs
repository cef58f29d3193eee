//! Drops a table's idle or rare rows, a page of its index at a time.

use std::sync::Arc;

use sparsewire_protocol::{Error, OperationId, Result, TableId, take_array};
use sparsewire_store::{Counters, Rows};
use zerocopy::IntoBytes;

use crate::journal::Event;
use crate::state::State;
use crate::table::Table;
use crate::task::{Progress, pause};

/// Which rows go: those that meet either condition.
#[derive(Clone, Copy)]
pub(crate) struct Shrink {
    pub table: TableId,
    pub idle_steps: Option<u32>,
    pub min_pushes: Option<u32>,
}

impl Shrink {
    /// Returns how many rows it dropped.
    pub async fn run(self, state: Arc<State>, progress: Arc<Progress>) -> Result<u64> {
        self.check(&state)?;
        self.sweep(&state, &progress, true).await?;
        self.sweep(&state, &progress, false).await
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

    /// Returns the rows that the request has dropped so far, on this copy or on earlier leaders.
    async fn sweep(self, state: &State, progress: &Progress, of_candidates: bool) -> Result<u64> {
        let (mut address, mut cursor, mut dropped) = (None, Some(0), 0);
        while let Some(mut at) = cursor {
            {
                let (_turn, mut keys) = (state.turn_in(progress.term)?, Vec::new());
                let catalog = state.catalog.read();
                let table = catalog.get(self.table)?;
                let Some(rows) = set_of(table, of_candidates) else {
                    break;
                };
                // Rows that have replaced the table's lie in another order.
                if address.replace(rows.address()) != Some(rows.address()) {
                    at = 0;
                }
                let writing = state.shards.lock(rows.shard_at(at));
                let now = table.stamp(state.step());
                cursor = rows.retain(at, |key, counters| {
                    let keeps = self.keeps(counters, now);
                    keys.extend((!keeps).then_some(key));
                    keeps
                });
                note_dropped(table, of_candidates, &keys, writing.shard);
                drop(writing);
                drop(catalog);
                dropped = count(state, progress.operation, of_candidates, &keys);
                if !keys.is_empty() {
                    let event = || Event::Shrunk(self.table, of_candidates, progress.operation);
                    state.record(event, keys.as_bytes());
                }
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

fn set_of(table: &Table, of_candidates: bool) -> Option<&Arc<Rows>> {
    if of_candidates {
        table.contents.candidates.as_ref()
    } else {
        Some(&table.contents.rows)
    }
}

fn note_dropped(table: &Table, of_candidates: bool, keys: &[u64], shard: usize) {
    table.note_write(shard);
    // A key that was admitted during a save can be a candidate and a row at once.
    if let Some(successor) = table.successor.as_ref().filter(|_| !of_candidates) {
        successor.rows.remove(keys);
    }
}

fn count(state: &State, operation: OperationId, of_candidates: bool, keys: &[u64]) -> u64 {
    let rows = if of_candidates { 0 } else { keys.len() as u64 };
    let session = state.sessions.get(operation.client);
    session.map_or(0, |it| it.lock().add_shrunk(operation.number, rows))
}

/// Drops the keys that the leader has.
pub(crate) fn follow(
    state: &State,
    table: TableId,
    of_candidates: bool,
    operation: OperationId,
    mut keys: &[u8],
) -> Result<()> {
    let len = keys.len() / 8;
    let keys = take_array(&mut keys, len)?;
    count(state, operation, of_candidates, keys);
    let catalog = state.catalog.read();
    let (table, writing) = (catalog.get(table)?, state.shards.lock(0));
    set_of(table, of_candidates).inspect(|rows| _ = rows.remove(keys));
    note_dropped(table, of_candidates, keys, writing.shard);
    Ok(())
}
