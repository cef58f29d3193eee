//! The set of tables, and the operations that make, replace or drop one.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

use super::table::{Contents, Table};
use super::{Engine, Progress};
use crate::limits::MAX_TABLES;
use crate::optim::{Optimizer, Registry, Schedule, ScheduleFn, UpdateRule};
use crate::placement::Placement;
use crate::store::{Counters, Layout, Plan, Rows};
use crate::wire::{Opened, Place, Section, Sections};
use crate::{Error, ErrorKind, Result, TableSpec};

/// The global step at which an update is made, and the learning rate's multiplier there.
pub(super) struct Moment {
    pub step: u64,
    pub rate: f64,
    /// The table's rule at another learning rate, if the push has brought one.
    pub rule: Option<Arc<dyn UpdateRule>>,
}

#[derive(Default)]
pub(super) struct Catalog {
    tables: BTreeMap<u32, Table>,
    ids: HashMap<String, u32>,
    last_id: u32,
    registry: Registry,
    /// What tables were created as, where a load has replaced them. Late workers open them so.
    before_load: HashMap<u32, TableSpec>,
    /// A load is about to replace tables, and none may be built meanwhile.
    pub is_loading: AtomicBool,
    /// For tables that have none of their own.
    pub default_optimizer: Option<Optimizer>,
    pub schedule: Option<(Schedule, ScheduleFn)>,
}

fn dropped() -> Error {
    Error::new(ErrorKind::NotFound, "the table has been dropped")
}

impl Catalog {
    /// An empty catalog, whose ids follow `last_id`.
    pub fn new(registry: Registry, last_id: u32) -> Self {
        Self {
            registry,
            last_id,
            ..Self::default()
        }
    }

    pub fn tables_mut(&mut self) -> impl Iterator<Item = &mut Table> {
        self.tables.values_mut()
    }

    pub fn tables(&self) -> impl Iterator<Item = &Table> {
        self.tables.values()
    }

    pub fn entries(&self) -> impl Iterator<Item = (u32, &Table)> {
        self.tables.iter().map(|(&id, table)| (id, table))
    }

    pub fn get(&self, id: u32) -> Result<&Table> {
        self.tables.get(&id).ok_or_else(dropped)
    }

    /// The section's table, if its rows and keys belong there.
    pub fn table_of(&self, section: &Section<'_>) -> Result<&Table> {
        let table = self.get(section.table)?;
        table.check(section.dim, section.keys)?;
        Ok(table)
    }

    /// Pairs sections, whose tables are known to exist, with those tables.
    pub fn with_tables<'a>(
        &'a self,
        sections: Sections<'a>,
    ) -> impl Iterator<Item = (&'a Table, Section<'a>)> {
        sections.map(|section| (&self.tables[&section.table], section))
    }

    fn get_mut(&mut self, id: u32) -> Result<&mut Table> {
        self.tables.get_mut(&id).ok_or_else(dropped)
    }

    pub fn id_of(&self, name: &str) -> Result<u32> {
        let missing = || Error::new(ErrorKind::NotFound, format!("there is no table {name:?}"));
        self.ids.get(name).copied().ok_or_else(missing)
    }

    pub fn open(&self, name: &str) -> Option<Opened> {
        let &id = self.ids.get(name)?;
        Some(self.tables[&id].describe(id))
    }

    /// Opens the table that `spec` names, if there is one and it has that definition.
    pub fn open_as(&self, spec: &TableSpec) -> Result<Option<Opened>> {
        let Some(opened) = self.open(&spec.name) else {
            return Ok(None);
        };
        let created = self.get(opened.table)?.as_created();
        let known = [
            Some(&opened.spec),
            Some(&created),
            self.before_load.get(&opened.table),
        ];
        let meant = spec.implied_seeds().map(|seed| spec.clone().or_seed(seed));
        if known
            .into_iter()
            .flatten()
            .any(|known| meant.contains(known))
        {
            return Ok(Some(opened));
        }
        let message = format!(
            "table {:?} exists as ({}), and cannot be opened as ({spec})",
            spec.name, opened.spec
        );
        Err(Error::new(ErrorKind::Conflict, message))
    }

    fn check_room(&self) -> Result<()> {
        if self.tables.len() >= MAX_TABLES {
            return Err(Error::limit("tables", self.tables.len() + 1, MAX_TABLES));
        }
        Ok(())
    }

    /// Returns the table's id.
    pub fn insert(&mut self, table: Table) -> Result<u32> {
        self.check_room()?;
        self.last_id = self
            .last_id
            .checked_add(1)
            .ok_or_else(|| Error::limit("tables ever created", "2^31", i32::MAX))?;
        self.ids.insert(table.spec.name.clone(), self.last_id);
        self.tables.insert(self.last_id, table);
        Ok(self.last_id)
    }

    /// Gives a live table's id to a loaded one, and returns the former.
    pub fn replace(&mut self, id: u32, mut table: Table, keep_rounds: bool) -> Result<Table> {
        let live = self.tables.get_mut(&id).ok_or_else(dropped)?;
        self.before_load.entry(id).or_insert(live.as_created());
        if keep_rounds {
            table.rounds = live.rounds.take();
        }
        if (table.rounds.as_mut()).is_some_and(|rounds| rounds.get_mut().failure().is_some()) {
            table.contents.rows.set_mark(Table::FAILED);
        }
        live.contents.rows.retire();
        Ok(std::mem::replace(live, table))
    }

    /// The schedule's multiplier at `step`.
    pub fn rate(&self, step: u64) -> f64 {
        self.schedule.as_ref().map_or(1.0, |(_, rate)| rate(step))
    }

    /// `lr` is the learning rate that a push has brought.
    pub fn moment(&self, table: &Table, step: u64, lr: Option<f64>) -> Result<Moment> {
        Ok(Moment {
            step,
            rate: if table.spec.options.scheduled {
                self.rate(step)
            } else {
                1.0
            },
            rule: lr.map_or(Ok(None), |lr| self.rule_at(table, lr))?,
        })
    }

    /// The table's rule at learning rate `lr`, unless that is its own.
    pub fn rule_at(&self, table: &Table, lr: f64) -> Result<Option<Arc<dyn UpdateRule>>> {
        let rule = match &table.contents.optimizer {
            Some(own) if own.lr() == lr => return Ok(None),
            Some(own) => self
                .registry
                .rule(&own.clone().with_lr(lr))
                .map_err(Error::from),
            None => Err(Error::invalid(
                "it has no optimizer to take a learning rate",
            )),
        };
        let name = &table.spec.name;
        rule.map(Some)
            .map_err(|error| error.context(format_args!("table {name:?}")))
    }
}

impl Engine {
    pub(super) fn place(&self) -> Result<Place> {
        self.place
            .lock()
            .ok_or_else(|| Error::protocol("no client has joined yet"))
    }

    /// Waits for the turn to build a table. Another's building or loading counts as progress.
    pub(super) fn start_building(&self, progress: &Progress) -> MutexGuard<'_, ()> {
        loop {
            match self.building.try_lock_for(Duration::from_millis(50)) {
                Some(guard) if self.catalog.read().is_loading.load(Ordering::SeqCst) => {
                    drop(guard);
                    std::thread::sleep(Duration::from_millis(1));
                }
                Some(guard) => return guard,
                None => {}
            }
            progress.advance(1);
        }
    }

    fn rule_for(
        &self,
        spec: &TableSpec,
        optimizer: Option<&Optimizer>,
    ) -> Result<Arc<dyn UpdateRule>> {
        let rule = match optimizer {
            None => Ok(self.config.registry.rule(&Optimizer::replace())?),
            Some(optimizer) if optimizer.is_row_wise() && spec.kind.is_dense() => {
                Err(Error::invalid(format!(
                    "{} needs rows: use a bounded table",
                    optimizer.name()
                )))
            }
            Some(optimizer) => self.config.registry.rule(optimizer).map_err(Error::from),
        };
        rule.map_err(|error| error.context(format_args!("table {:?}", spec.name)))
    }

    /// Allocates a table's rows. An array's are zero, and still have to be filled.
    pub(super) fn allocate(
        &self,
        spec: &TableSpec,
        optimizer: Option<Optimizer>,
    ) -> Result<Contents> {
        let (place, dim) = (self.place()?, spec.kind.row_len());
        let rule = self.rule_for(spec, optimizer.as_ref())?;
        let rows = |layout| match Rows::new(&self.pool, layout, crate::random_id()?) {
            Ok(rows) => Ok(Arc::new(rows)),
            Err(error) => {
                Err(Error::from(error).context(format_args!("no room for table {:?}", spec.name)))
            }
        };
        let array_rows = Placement::new(spec, place.count).rows_on(place.index);
        let counts = Layout {
            dim: 1,
            state_len: 0,
            array_rows: None,
        };
        let state_len = rule.state_len(dim);
        let weights = rows(Layout {
            dim,
            state_len,
            array_rows,
        })?;
        let admits = spec.options.admit_at.is_some_and(|nth| nth > 1);
        let candidates = admits.then(|| rows(counts)).transpose()?;
        Ok(Contents::new(weights, candidates, optimizer, rule))
    }

    pub(super) fn create(&self, spec: TableSpec, progress: &Progress) -> Result<Opened> {
        spec.validate()?;
        if spec.is_sync() {
            self.roster.lock().require_size("a synchronous table")?;
        }
        let _building = self.start_building(progress);
        let catalog = self.catalog.read();
        if let Some(opened) = catalog.open_as(&spec)? {
            return Ok(opened);
        }
        catalog.check_room()?;
        let optimizer = spec
            .options
            .optimizer
            .clone()
            .or_else(|| catalog.default_optimizer.clone());
        drop(catalog);
        let [seed, _] = spec.implied_seeds();
        let spec = spec.or_seed(seed);
        let contents = self.allocate(&spec, optimizer)?;
        reset_rows(&spec, self.place()?, &contents, progress);
        let mut catalog = self.catalog.write();
        let id = catalog.insert(Table::new(spec, self.place()?, contents))?;
        Ok(catalog.get(id)?.describe(id))
    }

    pub(super) fn drop_table(&self, name: &str) -> Result<()> {
        let mut catalog = self.catalog.write();
        let id = catalog.id_of(name)?;
        catalog.ids.remove(name);
        catalog.before_load.remove(&id);
        let table = catalog.tables.remove(&id);
        drop(catalog);
        table.inspect(|table| table.contents.rows.retire());
        Ok(())
    }

    /// Makes a table as it was at creation, apart from its optimizer.
    pub(super) fn clear(&self, id: u32, progress: &Progress) -> Result<()> {
        let _building = self.start_building(progress);
        let (spec, optimizer) = self
            .catalog
            .read()
            .get(id)
            .map(|table| (table.spec.clone(), table.contents.optimizer.clone()))?;
        // New contents are prepared while the server goes on. At the memory limit there is no room
        // for them, and the old ones are reset while it waits.
        let (fresh, place) = (self.allocate(&spec, optimizer).ok(), self.place()?);
        fresh
            .as_ref()
            .inspect(|fresh| reset_rows(&spec, place, fresh, progress));
        let mut catalog = self.catalog.write();
        let table = catalog.get_mut(id)?;
        let old = fresh.map(|fresh| table.replace_contents(fresh));
        if old.is_none() {
            reset_rows(&spec, place, &table.contents, progress);
            table.contents.rows.set_mark(0);
        }
        table.rounds = table.rounds.take().map(|_| Mutex::default());
        (table.updates, table.used, table.claim) = Default::default();
        drop(catalog);
        Ok(())
    }

    /// Drops rows that are idle or rare, and returns how many.
    pub(super) fn shrink(
        &self,
        id: u32,
        idle_steps: Option<u32>,
        min_pushes: Option<u32>,
        progress: &Progress,
    ) -> Result<u64> {
        let catalog = self.catalog.read();
        let table = catalog.get(id)?;
        table.require_sparse("shrink")?;
        let (rows, candidates) = (
            table.contents.rows.clone(),
            table.contents.candidates.clone(),
        );
        let (start, advanced) = self.step.read_with_total();
        let start = table.stamp(start);
        if idle_steps.is_some_and(|steps| steps > 0) && (start, advanced) == (0, 0) {
            return Err(Error::invalid(format!(
                "no row of table {:?} can be idle, because the global step has never been advanced. Call `advance_step` after each batch",
                table.spec.name
            )));
        }
        drop(catalog);
        let keep = |_, counters: Counters| {
            progress.advance(1);
            // The clock is read afresh, so that a row pushed meanwhile is not taken for ancient.
            let now = start.wrapping_add(self.step.total().wrapping_sub(advanced) as u32);
            let idle = now.wrapping_sub(counters.last_step);
            idle_steps.is_none_or(|steps| idle < steps)
                && min_pushes.is_none_or(|pushes| counters.pushes >= pushes)
        };
        candidates.map(|candidates| candidates.retain(keep));
        Ok(rows.retain(keep))
    }

    pub(super) fn set_schedule(&self, schedule: Schedule) -> Result<()> {
        let rate = self.config.registry.schedule(&schedule)?;
        self.catalog.write().schedule = Some((schedule, rate));
        Ok(())
    }

    /// Sets one table's optimizer, or the default. Either every table concerned changes, or none.
    pub(super) fn set_optimizer(
        &self,
        id: Option<u32>,
        optimizer: Optimizer,
        progress: &Progress,
    ) -> Result<()> {
        self.config.registry.rule(&optimizer)?;
        let _building = self.start_building(progress);
        let mut catalog = self.catalog.write();
        let ids = match id {
            Some(id) => vec![id],
            None => catalog
                .tables
                .iter()
                .filter(|(_, table)| table.spec.options.optimizer.is_none())
                .map(|(&id, _)| id)
                .collect(),
        };
        let successor = |&id| Ok((id, self.successor(&catalog, id, &optimizer, progress)?));
        for (changed, contents) in ids.iter().map(successor).collect::<Result<Vec<_>>>()? {
            let table = catalog.get_mut(changed)?;
            if Arc::ptr_eq(&contents.rows, &table.contents.rows) {
                table.contents = contents;
            } else {
                let failed = table
                    .rounds
                    .as_mut()
                    .is_some_and(|rounds| rounds.get_mut().failure().is_some());
                contents
                    .rows
                    .set_mark(if failed { Table::FAILED } else { 0 });
                table.replace_contents(contents);
                table.updates = 0.into();
            }
            if id.is_some() {
                table.spec.options.optimizer = Some(optimizer.clone());
            }
        }
        if id.is_none() {
            catalog.default_optimizer = Some(optimizer);
        }
        Ok(())
    }

    /// The table's contents under another optimizer: the same rows if their state keeps its
    /// meaning, and else a copy of the weights with new state.
    fn successor(
        &self,
        catalog: &Catalog,
        id: u32,
        optimizer: &Optimizer,
        progress: &Progress,
    ) -> Result<Contents> {
        let table = catalog.get(id)?;
        let old = &table.contents;
        let rule = self.rule_for(&table.spec, Some(optimizer))?;
        let keeps_state = old
            .optimizer
            .as_ref()
            .is_some_and(|old| optimizer.keeps_state_of(old))
            && rule.state_len(table.dim) == old.rows.layout().state_len;
        let (optimizer, candidates) = (Some(optimizer.clone()), old.candidates.clone());
        if keeps_state {
            return Ok(Contents::new(old.rows.clone(), candidates, optimizer, rule));
        }
        let new = Contents {
            candidates,
            ..self.allocate(&table.spec, optimizer)?
        };
        // A warm-up may stand at 0, where no state gives any weight.
        let rate = catalog.moment(table, self.step(), None)?.rate;
        let step = new.rule.begin(1, if rate > 0.0 { rate } else { 1.0 });
        let (mut keys, mut weights, mut counters, mut plan) =
            (Vec::new(), Vec::new(), Vec::new(), Plan::default());
        let mut cursor = Some(0);
        while let Some(at) = cursor {
            cursor = old.rows.scan(at, (1 << 18) / table.dim, |key, row| {
                keys.push(key);
                weights.extend_from_slice(row.weights);
                counters.push(row.counters);
            });
            new.rows.reserve(&keys, &mut plan)?;
            new.rows.update(&keys, &mut plan, |i, row| {
                row.weights
                    .copy_from_slice(&weights[i * table.dim..][..table.dim]);
                new.rule.init_state_for(&step, row.weights, row.state);
                // A dense piece's pushes are its optimizer's step count, which starts again.
                *row.counters = if table.spec.kind.is_dense() {
                    Counters::default()
                } else {
                    counters[i]
                };
            });
            progress.advance(keys.len() as u64);
            keys.clear();
            weights.clear();
            counters.clear();
        }
        Ok(new)
    }
}

impl Table {
    /// Its definition, with the optimizer that it was created with.
    fn as_created(&self) -> TableSpec {
        let mut spec = self.spec.clone();
        spec.options.optimizer = self.created_with.clone();
        spec
    }

    /// Swaps in other rows, which sends mapped readers back to the server for the new address.
    pub fn replace_contents(&mut self, contents: Contents) -> Contents {
        self.contents.rows.retire();
        std::mem::replace(&mut self.contents, contents)
    }
}

/// Empties a sparse table, or gives every row of an array its initial value.
fn reset_rows(spec: &TableSpec, place: Place, contents: &Contents, progress: &Progress) {
    if spec.kind.fixed_rows().is_none() {
        for rows in contents.candidates.iter().chain([&contents.rows]) {
            rows.retain(|_, _| false);
        }
        return;
    }
    let (placement, init) = (Placement::new(spec, place.count), &spec.options.init);
    contents.rows.for_each_mut(|stored, row| {
        let key = placement.key_of(place.index, stored);
        if spec.kind.is_dense() {
            init.fill_from(0, key * row.weights.len() as u64, row.weights);
        } else {
            init.fill(key, row.weights);
        }
        contents.rule.init_state(row.state);
        *row.counters = Counters::default();
        progress.advance(1);
    });
}
