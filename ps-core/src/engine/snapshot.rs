//! What the engine offers for checkpoints: pausing tables, writing them out, and replacing them.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use super::catalog::Catalog;
use super::table::{Claim, Contents, Table};
use super::{Engine, Progress};
use crate::checkpoint::steps::{Held, HeldTable};
use crate::checkpoint::{
    Checkpoint, Manifest, Part, RowSet, ShareWriter, TableEntry, Tick, failure,
};
use crate::limits::MAX_TABLES;
use crate::optim::ScheduleFn;
use crate::placement::Placement;
use crate::store::{Address, Plan, Rows};
use crate::wire::Place;
use crate::{Error, ErrorKind, Result, Schedule, TableSpec};

/// Rows that are added to a staged table at once.
const ROWS_AT_ONCE: usize = 4096;

/// Tables that are about to be saved or replaced. The synchronous ones apply no further round
/// until this is released or dropped. An engine must have at most one at a time.
pub struct Hold {
    engine: Arc<Engine>,
    /// By id, where each table's rows were. That changes when it is cleared.
    tables: HashMap<u32, Address>,
    is_released: AtomicBool,
}

/// A server's share of a checkpoint, verified and ready beside the live tables.
pub struct Staging {
    checkpoint: Checkpoint,
    tables: Vec<(TableEntry, Contents)>,
    /// Whether the step, the schedule and the default optimizer are loaded too.
    is_whole: bool,
    schedule: Option<(Schedule, ScheduleFn)>,
}

impl Engine {
    /// The server's place in its list, once a client has fixed it.
    pub fn known_place(&self) -> Option<Place> {
        *self.place.lock()
    }

    /// Whether a client has neither left nor been given up for dead.
    pub fn has_client(&self, client: u64) -> bool {
        self.sessions.by_client.lock().contains_key(&client)
    }

    /// Holds those of the named tables that exist, or all.
    pub fn hold(self: &Arc<Self>, names: Option<&[String]>) -> (Hold, Held) {
        self.hold_in(&self.catalog.read(), names)
    }

    fn hold_in(self: &Arc<Self>, catalog: &Catalog, names: Option<&[String]>) -> (Hold, Held) {
        let names: Option<HashSet<&String>> = names.map(|names| names.iter().collect());
        let (mut addresses, mut tables) = (HashMap::new(), Vec::new());
        for (id, table) in catalog.entries() {
            let name = &table.spec.name;
            let is_wanted = match &names {
                Some(names) => names.contains(name),
                None => !table.spec.is_scratch(),
            };
            if !is_wanted {
                continue;
            }
            let mut rounds = table.rounds.as_ref().map(Mutex::lock);
            if let Some(rounds) = &mut rounds {
                rounds.hold_at = Some(rounds.applied);
            }
            addresses.insert(id, table.contents.rows.address());
            tables.push(HeldTable {
                name: name.clone(),
                id,
                used: table.used.load(Ordering::Relaxed),
                round: rounds.as_ref().map(|rounds| rounds.applied),
                failed: rounds.is_some_and(|rounds| rounds.failure().is_some()),
            });
        }
        let hold = Hold {
            engine: self.clone(),
            tables: addresses,
            is_released: AtomicBool::new(false),
        };
        let step = self.step();
        (hold, Held { step, tables })
    }

    /// Builds this server's share of the named tables of a checkpoint, or of all. Nothing that is
    /// live changes. `set_total` is told how many bytes there are to read.
    pub fn stage(
        &self,
        checkpoint: Checkpoint,
        names: Option<&[String]>,
        keep_modes: bool,
        set_total: &dyn Fn(u64),
        tick: Tick<'_>,
    ) -> Result<Staging> {
        let (place, manifest) = (self.place()?, checkpoint.manifest());
        let mut entries = manifest.tables.clone();
        if let Some(names) = names {
            (names.iter()).try_for_each(|name| checkpoint.table(name).map(drop))?;
            entries.retain(|entry| names.contains(&entry.definition.name));
        }
        let blame = |error| checkpoint.blame(error);
        let catalog = self.catalog.read();
        for saved in entries.iter_mut().map(|entry| &mut entry.definition) {
            if let Some(live) = catalog.open(&saved.name).filter(|_| keep_modes) {
                saved.options.mode = live.spec.options.mode;
                saved.options.reduce = live.spec.options.reduce;
            }
        }
        check_fit(&catalog, entries.iter()).map_err(blame)?;
        drop(catalog);
        let schedule = manifest.schedule.clone().filter(|_| names.is_none());
        let schedule = schedule.map(|schedule| match self.config.registry.schedule(&schedule) {
            Ok(rate) => Ok((schedule, rate)),
            Err(error) => Err(blame(error.into())),
        });
        let schedule = schedule.transpose()?;

        // On as many servers as saved it, each one's rows are those in its own parts.
        let server = (manifest.servers == place.count).then_some(place.index);
        let parts = entries.iter().flat_map(|entry| entry.files());
        set_total((parts.filter(|part| part.is_from(server)).map(|p| p.bytes)).sum());
        for entry in &entries {
            checkpoint.check_present(entry, server, tick)?;
        }
        let mut tables = Vec::new();
        for entry in entries {
            let contents = self.allocate_for(&entry).map_err(blame).map_err(hint)?;
            let mut filler = Filler::new(&entry.definition, place);
            let candidates = contents.candidates.iter();
            let sets = candidates.map(|rows| (RowSet::Candidates, rows));
            for (set, rows) in sets.chain([(RowSet::Rows, &contents.rows)]) {
                let mut fill = |part: &Part<'_>| filler.fill(rows, part);
                (checkpoint.read(&entry, set, server, tick, &mut fill)).map_err(hint)?;
            }
            tables.push((entry, contents));
        }
        Ok(Staging {
            checkpoint,
            tables,
            is_whole: names.is_none(),
            schedule,
        })
    }

    fn allocate_for(&self, entry: &TableEntry) -> Result<Contents> {
        let contents = self.allocate(&entry.definition, entry.optimizer.clone())?;
        match contents.rows.layout().state_len {
            state_len if state_len == entry.state_len => Ok(contents),
            state_len => Err(failure(format!(
                "table {:?} has the wrong shape: {} values of state a row, and its optimizer keeps {state_len}",
                entry.name(),
                entry.state_len
            ))),
        }
    }
}

fn hint(error: Error) -> Error {
    match error.kind() {
        ErrorKind::OutOfMemory => error.context(
            "a load needs room beside the tables that it replaces, unless they are cleared first",
        ),
        _ => error,
    }
}

/// Refuses tables that clients' handles to the live ones could not use.
fn check_fit<'a>(catalog: &Catalog, entries: impl Iterator<Item = &'a TableEntry>) -> Result<()> {
    let mut count = catalog.tables().count();
    for saved in entries.map(|entry| &entry.definition) {
        let Ok(id) = catalog.id_of(&saved.name) else {
            count += 1;
            continue;
        };
        let live = &catalog.get(id)?.spec;
        let Err(problem) = saved.can_replace(live) else {
            continue;
        };
        return Err(failure(format!(
            "table {:?} has {problem}: it was saved as ({saved}), and exists as ({live}). Drop the table, and the load will create it",
            saved.name
        )));
    }
    if count > MAX_TABLES {
        return Err(Error::limit("tables", count, MAX_TABLES));
    }
    Ok(())
}

/// Copies this server's rows from parts to a staged table.
struct Filler {
    placement: Placement,
    server: usize,
    is_sparse: bool,
    plan: Plan,
}

impl Filler {
    fn new(spec: &TableSpec, place: Place) -> Self {
        Self {
            placement: Placement::new(spec, place.count),
            server: place.index,
            is_sparse: spec.kind.fixed_rows().is_none(),
            plan: Plan::default(),
        }
    }

    fn fill(&mut self, rows: &Rows, part: &Part<'_>) -> Result<()> {
        let (mut keys, mut positions, mut scratch) = (Vec::new(), Vec::new(), Vec::new());
        let all = part.keys.iter().copied().enumerate();
        let mut ours = all.filter(|&(_, key)| self.placement.server_of(key) == self.server);
        loop {
            keys.clear();
            positions.clear();
            for (position, key) in ours.by_ref().take(ROWS_AT_ONCE) {
                keys.push(key);
                positions.push(position);
            }
            if keys.is_empty() {
                return Ok(());
            }
            let (stored, mut repeated) = (self.placement.stored(&keys, &mut scratch), None);
            rows.reserve(stored, &mut self.plan)?;
            rows.update(stored, &mut self.plan, |i, row| {
                let saved = part.row(positions[i]);
                row.weights.copy_from_slice(saved.weights);
                row.state.copy_from_slice(saved.state);
                *row.counters = saved.counters;
                if self.is_sparse && !row.is_new {
                    repeated = Some(keys[i]);
                }
            });
            if let Some(key) = repeated {
                return Err(failure(format!("key {key} is there twice")));
            }
        }
    }
}

impl Hold {
    /// A held table, unless it has become another since.
    fn get<'a>(&self, catalog: &'a Catalog, id: u32) -> Result<&'a Table> {
        let table = catalog.get(id).ok();
        (table.filter(|table| self.tables.get(&id) == Some(&table.contents.rows.address())))
            .ok_or_else(|| {
                failure("a table was cleared, dropped or given another kind of optimizer meanwhile")
            })
    }

    /// Lets the tables of these ids apply rounds up to these. Returns whether they all have.
    pub fn reach(&self, targets: &[(u32, u64)]) -> Result<bool> {
        let catalog = self.engine.catalog.read();
        let (mut arrived, mut news) = (true, false);
        for &(id, round) in targets {
            let table = self.get(&catalog, id)?;
            let Some(mut rounds) = table.rounds.as_ref().map(Mutex::lock) else {
                continue;
            };
            if rounds.hold_at.is_some_and(|hold_at| hold_at < round) {
                rounds.hold_at = Some(round);
                news |= rounds.advance(table, &catalog, &self.engine.roster);
            }
            if rounds.applied < round {
                // Its waiters see the failure by their next retry.
                let checked = rounds.check();
                checked.map_err(|error| error.context("the servers are at different rounds"))?;
                arrived = false;
            }
        }
        if news {
            self.engine.changed();
        }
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
            let catalog = self.engine.catalog.read();
            // At the memory limit, a table is cleared in place.
            if self.get(&catalog, id)?.updates.load(Ordering::Relaxed) < entry.updates {
                let name = entry.name();
                return Err(failure(format!("table {name:?} was cleared meanwhile")));
            }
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
        let catalog = self.engine.catalog.read();
        for rounds in catalog.tables().filter_map(|table| table.rounds.as_ref()) {
            rounds.lock().hold_at = None;
        }
        catalog.is_loading.store(false, Ordering::SeqCst);
        drop(catalog);
        self.engine.advance_rounds();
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

impl Staging {
    /// The id of the save that was read.
    pub fn id(&self) -> &str {
        &self.checkpoint.manifest().id
    }

    fn check_fit(&self, catalog: &Catalog) -> Result<()> {
        let entries = self.tables.iter().map(|(entry, _)| entry);
        check_fit(catalog, entries).map_err(|error| self.checkpoint.blame(error))
    }

    /// Holds the tables that will be replaced. No table is created, cleared or given an optimizer
    /// until the hold ends, so that [`replace`](Self::replace) cannot fail on only some servers.
    pub fn hold(&self, engine: &Arc<Engine>, progress: &Progress) -> Result<(Hold, Held)> {
        let _building = engine.start_building(progress);
        let catalog = engine.catalog.read();
        self.check_fit(&catalog)?;
        catalog.is_loading.store(true, Ordering::SeqCst);
        let names = self.tables.iter().map(|(entry, _)| entry.name().to_owned());
        Ok(engine.hold_in(&catalog, Some(&names.collect::<Vec<_>>())))
    }

    /// Puts the tables in place, all at one moment. Those whose ids are in `restart` forget their
    /// rounds. In the others, pushes that await their round will apply to the loaded rows.
    pub fn replace(self, hold: &Hold, restart: &[u32]) -> Result<()> {
        let engine = &hold.engine;
        let (place, restart) = (engine.place()?, HashSet::<_>::from_iter(restart));
        let mut catalog = engine.catalog.write();
        if hold.is_released.load(Ordering::SeqCst) {
            return Err(failure("the tables were released before they were loaded"));
        }
        let (manifest, mut replaced) = (self.checkpoint.manifest(), Vec::new());
        if self.is_whole {
            catalog.default_optimizer = manifest.default_optimizer.clone();
            catalog.schedule = self.schedule;
            let mut roster = engine.roster.lock();
            for worker in &mut roster.workers {
                (worker.steps, worker.out) = (0, worker.out.map(|_| 0));
            }
            roster.other_steps = manifest.step;
            let before = engine.step.replace(manifest.step);
            for table in catalog.tables_mut() {
                table.step_offset = table.stamp(before).wrapping_sub(manifest.step as u32);
                if let Some(rounds) = &mut table.rounds {
                    rounds.get_mut().restart_steps(manifest.step);
                }
            }
        }
        // The loaded rows are as idle as they were when they were saved.
        let step = if self.is_whole {
            manifest.step
        } else {
            engine.step()
        };
        let step_offset = manifest.step.wrapping_sub(step) as u32;
        for (entry, contents) in self.tables {
            let name = entry.name().to_owned();
            let mut table = Table::new(entry.definition, place, contents);
            (table.created_with, table.step_offset) = (entry.created_with, step_offset);
            (table.updates, table.used) = (entry.updates.into(), true.into());
            if entry.initialised {
                table.claim = Claim::Done.into();
            }
            match catalog.id_of(&name) {
                Ok(id) => replaced.push(catalog.replace(id, table, !restart.contains(&id))?),
                Err(_) => _ = catalog.insert(table)?,
            }
        }
        // The old rows are freed once requests can run again.
        drop(catalog);
        drop(replaced);
        Ok(())
    }
}
