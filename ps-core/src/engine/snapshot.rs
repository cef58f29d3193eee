//! What the engine offers for a save: pausing tables at one round, and writing them out.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use super::Engine;
use super::catalog::Catalog;
use super::rounds::Holder;
use super::table::{Claim, Table};
use crate::checkpoint::steps::Held;
use crate::checkpoint::{Manifest, ShareWriter, TableEntry, Tick, failure};
use crate::placement::Placement;
use crate::store::Address;
use crate::{Error, Result};

/// Tables that are about to be saved. The synchronous ones apply no further round until this is
/// released or dropped. An engine must have at most one at a time.
pub struct Hold {
    engine: Arc<Engine>,
    tables: HashMap<u32, Identity>,
    is_released: AtomicBool,
}

/// Changes when a table is cleared, loaded or given another kind of optimizer.
type Identity = (Address, u64);

fn identity(table: &Table) -> Identity {
    (table.contents.rows.address(), table.clears)
}

impl Engine {
    /// Whether a client has neither left nor been given up for dead.
    pub fn has_client(&self, client: u64) -> bool {
        self.sessions.by_client.lock().contains_key(&client)
    }

    /// Holds those of the named tables that exist, or all.
    pub fn hold(self: &Arc<Self>, names: Option<&[String]>) -> (Hold, Held) {
        let catalog = self.catalog.read();
        let names: Option<HashSet<&String>> = names.map(|names| names.iter().collect());
        let (mut identities, mut tables) = (HashMap::new(), Vec::new());
        for (id, table) in catalog.entries() {
            let name = &table.spec.name;
            let is_wanted = match &names {
                Some(names) => names.contains(name),
                None => !table.spec.is_scratch(),
            };
            if !is_wanted {
                continue;
            }
            identities.insert(id, identity(table));
            tables.push(table.hold(id, Holder::Save));
        }
        let hold = Hold {
            engine: self.clone(),
            tables: identities,
            is_released: AtomicBool::new(false),
        };
        let step = self.step();
        (hold, Held { step, tables })
    }
}

impl Hold {
    /// A held table, unless it has become another since.
    fn get<'a>(&self, catalog: &'a Catalog, id: u32) -> Result<&'a Table> {
        let table = catalog.get(id).ok();
        (table.filter(|table| self.tables.get(&id) == Some(&identity(table)))).ok_or_else(|| {
            failure("a table was cleared, dropped or given another kind of optimizer meanwhile")
        })
    }

    /// Has the tables of these ids apply rounds up to these. Returns whether they all have.
    pub fn reach(&self, targets: &[(u32, u64)]) -> Result<bool> {
        let catalog = self.engine.catalog.read();
        let mut arrived = true;
        for &(id, round) in targets {
            let table = self.get(&catalog, id)?;
            let Some(mut rounds) = table.rounds.as_ref().map(Mutex::lock) else {
                continue;
            };
            if rounds.is_held_by(Holder::Change) {
                // The other servers may have made the change before those rounds.
                arrived = false;
            } else if !rounds.catch_up(round, table, &catalog, &self.engine.roster) {
                let cause = rounds
                    .check()
                    .err()
                    .unwrap_or_else(|| failure("a round's pushes are missing"));
                return Err(cause.context("the servers are at different rounds"));
            }
        }
        self.engine.changed();
        Ok(arrived)
    }

    /// Writes this server's share of the tables of these ids, as of the global step `step`.
    pub fn write(
        &self,
        ids: &[u32],
        step: u64,
        writer: &mut ShareWriter,
        set_total: &dyn Fn(u64),
        tick: Tick<'_>,
    ) -> Result<()> {
        let (place, catalog) = (self.engine.place()?, self.engine.catalog.read());
        let mut list = Manifest {
            id: writer.id().to_owned(),
            saved_at_ms: 0,
            servers: place.count,
            step,
            schedule: (catalog.schedule.as_ref()).map(|(schedule, _)| schedule.clone()),
            default_optimizer: catalog.default_optimizer.clone(),
            tables: Vec::new(),
        };
        if ids.len() > self.tables.len() {
            return Err(Error::protocol("more tables are to be saved than are held"));
        }
        let mut sources = Vec::new();
        for &id in ids {
            let table = self.get(&catalog, id)?;
            let contents = &table.contents;
            list.tables.push(describe(table));
            sources.push((
                contents.rows.clone(),
                contents.candidates.clone(),
                table.step_offset,
            ));
        }
        drop(catalog);
        let sets = (sources.iter()).flat_map(|(rows, more, _)| more.iter().chain([rows]));
        set_total(sets.map(|rows| ShareWriter::bytes_of(rows)).sum());

        for ((entry, (rows, candidates, offset)), &id) in
            list.tables.iter_mut().zip(sources).zip(ids)
        {
            let placement = Placement::new(&entry.definition, place.count);
            let key_of = |stored| placement.key_of(place.index, stored);
            // In this order, a key that is admitted meanwhile is in both sets rather than neither.
            if let Some(candidates) = candidates {
                entry.candidates = writer.write_rows(&candidates, key_of, step, offset, tick)?;
            }
            entry.parts = writer.write_rows(&rows, key_of, step, offset, tick)?;
            self.get(&self.engine.catalog.read(), id)?;
        }
        if self.is_released.load(Ordering::SeqCst) {
            return Err(failure("the tables were released before they were written"));
        }
        writer.finish(&list)
    }

    /// Lets training go on.
    pub fn release(&self) {
        if self.is_released.swap(true, Ordering::SeqCst) {
            return;
        }
        self.engine
            .release(Holder::Save, &Vec::from_iter(self.tables.keys().copied()));
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.release();
    }
}

/// A table's entry in a manifest, without its parts.
fn describe(table: &Table) -> TableEntry {
    TableEntry {
        definition: table.spec.clone(),
        created_with: table.created_with.clone(),
        optimizer: table.contents.optimizer.clone(),
        state_len: table.contents.rows.layout().state_len,
        updates: table.updates.load(Ordering::Relaxed),
        initialised: *table.claim.lock() == Claim::Done,
        parts: Vec::new(),
        candidates: Vec::new(),
    }
}
