//! Drops a table's idle or rare rows, a page of its index at a time.

use std::sync::Arc;

use sparsewire_protocol::{Error, Result, TableId};
use sparsewire_store::{Counters, Rows};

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
        self.sweep(&state, &progress, |table| {
            table.contents.candidates.as_ref()
        })
        .await?;
        self.sweep(&state, &progress, |table| Some(&table.contents.rows))
            .await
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

    async fn sweep(
        self,
        state: &State,
        progress: &Progress,
        set: fn(&Table) -> Option<&Arc<Rows>>,
    ) -> Result<u64> {
        let (mut address, mut cursor, mut dropped) = (None, Some(0), 0);
        while let Some(mut at) = cursor {
            {
                let catalog = state.catalog.read();
                let table = catalog.get(self.table)?;
                let Some(rows) = set(table) else { break };
                // Rows that have replaced the table's lie in another order.
                if address.replace(rows.address()) != Some(rows.address()) {
                    at = 0;
                }
                let writing = state.shards.lock(rows.shard_at(at));
                let (now, mut keys) = (table.stamp(state.step()), Vec::new());
                cursor = rows.retain(at, |key, counters| {
                    let keeps = self.keeps(counters, now);
                    keys.extend((!keeps).then_some(key));
                    keeps
                });
                table.note_write(writing.shard);
                // A key that was admitted during a save can be a candidate and a row at once.
                if let Some(successor) = table
                    .successor
                    .as_ref()
                    .filter(|_| Arc::ptr_eq(rows, &table.contents.rows))
                {
                    successor.rows.remove(&keys);
                }
                dropped += keys.len() as u64;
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
