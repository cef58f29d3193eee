//! Builds a checkpoint's tables beside the live ones, and puts them in place.

use std::sync::Arc;

use parking_lot::Mutex;

use super::Engine;
use super::catalog::Catalog;
use super::table::{Claim, Contents, Table};
use crate::checkpoint::{Checkpoint, Part, RowSet, TableEntry, Tick, failure};
use crate::limits::MAX_TABLES;
use crate::optim::ScheduleFn;
use crate::placement::Placement;
use crate::store::{Plan, Rows};
use crate::wire::Place;
use crate::{Error, ErrorKind, Result, Schedule, TableSpec};

/// Rows that are added to a staged table at once.
const ROWS_AT_ONCE: usize = 4096;

/// A server's share of a checkpoint, verified and ready beside the live tables.
pub struct Staging {
    checkpoint: Checkpoint,
    tables: Vec<(TableEntry, Contents)>,
    /// Whether the step, the schedule and the default optimizer are loaded too.
    is_whole: bool,
    schedule: Option<(Schedule, ScheduleFn)>,
}

/// What a load has staged. Its [change](crate::wire::Change::Load) can take that while this lives.
pub struct Offer {
    operation: u64,
    staging: Mutex<Option<Staging>>,
}

impl Engine {
    /// Keeps `staging` for the change that names `operation`.
    pub fn offer(&self, operation: u64, staging: Staging) -> Arc<Offer> {
        let staging = Mutex::new(Some(staging));
        let offer = Arc::new(Offer { operation, staging });
        *self.offered.lock() = Arc::downgrade(&offer);
        offer
    }

    pub(super) fn take_staging(&self, operation: u64) -> Result<Staging> {
        let offer = self
            .offered
            .lock()
            .upgrade()
            .filter(|it| it.operation == operation);
        let staging = offer.and_then(|offer| offer.staging.lock().take());
        let staging = staging.ok_or_else(|| failure("the server gave the operation up, because its client was gone or silent for too long"))?;
        let entries = staging.tables.iter().map(|(entry, _)| entry);
        check_fit(&self.catalog.read(), entries)
            .map_err(|error| staging.checkpoint.blame(error))?;
        Ok(staging)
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

impl Staging {
    /// The id of the save that was read.
    pub fn id(&self) -> &str {
        &self.checkpoint.manifest().id
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.tables.iter().map(|(entry, _)| entry.name())
    }

    /// Puts the tables in place, and returns what they replace. Pushes that await their round will
    /// apply to the loaded rows. A new table's rounds start in `generation`.
    pub(super) fn replace(
        self,
        engine: &Engine,
        catalog: &mut Catalog,
        generation: u64,
    ) -> Result<Vec<Contents>> {
        let place = engine.place()?;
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
                Ok(id) => replaced.push(catalog.replace(id, table)?.contents),
                Err(_) => {
                    table.restart(generation, false);
                    catalog.insert(table)?;
                }
            }
        }
        Ok(replaced)
    }
}
