//! What each kind of [change](sparsewire_protocol::Change) does to the tables.
//!
//! Preparing does the long work and all that can fail, while every table goes on serving. Committing
//! is brief, and cannot fail. The caller has the [lock](crate::lock) throughout, so nothing else
//! changes the catalog in between.

use std::sync::atomic::Ordering::Relaxed;

use sparsewire_protocol::{
    Change, Decision, Error, Held, Result, SaveStep, Saved, TableId, TableSpec,
};
use sparsewire_store::optim::{Optimizer, Schedule, ScheduleFn};

use crate::catalog::Catalog;
use crate::contents::{Contents, rule_for};
use crate::load::Load;
use crate::lock::Work;
use crate::save::Save;
use crate::state::State;
use crate::table::Table;
use crate::{apply, successor};

pub(crate) enum Prepared {
    /// There is nothing to create if the table exists.
    Create(Option<(TableSpec, Contents)>),
    Drop(String),
    /// At the memory limit there is no room for new contents, and the old ones are reset.
    Clear(TableId, Option<Contents>),
    SetOptimizer {
        optimizer: Optimizer,
        is_default: bool,
        contents: Vec<(TableId, Contents)>,
    },
    SetSchedule(Schedule, ScheduleFn),
    Save(Box<Save>),
    Load(Load),
}

/// A change that is prepared, but for [holding](hold) its tables.
pub(crate) struct Built {
    pub prepared: Box<Prepared>,
    pub tables: Vec<TableId>,
    pub held: Held,
}

pub(crate) async fn build(work: &Work, change: Change) -> Result<Built> {
    let (state, mut held) = (&*work.state, Held::default());
    let named = |name: &str| Vec::from_iter(state.catalog.read().named(name).map(|table| table.id));
    let (tables, prepared) = match change {
        Change::Create { spec } => (
            named(&spec.name),
            Prepared::Create(new_table(work, spec).await?),
        ),
        Change::Drop { name } => (named(&name), Prepared::Drop(name)),
        Change::Clear { table } => {
            let (spec, old) = contents_of(state, table)?;
            let fresh = match Contents::allocate(state, &spec, old.optimizer.clone()) {
                Err(_) if !old.is_vacant && old.sets().all(|rows| rows.check().is_ok()) => None,
                fresh => Some(fresh?),
            };
            if let Some(fresh) = &fresh {
                reset(work, &spec, fresh).await?;
            }
            (vec![table], Prepared::Clear(table, fresh))
        }
        Change::SetOptimizer { table, optimizer } => {
            state.config.registry.rule(&optimizer)?;
            let ids = match table {
                Some(id) => vec![id],
                None => state
                    .catalog
                    .read()
                    .ids_where(|it| it.spec.options.optimizer.is_none()),
            };
            let mut contents = Vec::new();
            for &id in &ids {
                contents.push((id, contents_under(work, id, &optimizer).await?));
            }
            (
                ids,
                Prepared::SetOptimizer {
                    optimizer,
                    is_default: table.is_none(),
                    contents,
                },
            )
        }
        Change::SetSchedule { schedule } => {
            let rate = state.config.registry.schedule(&schedule)?;
            (
                state
                    .catalog
                    .read()
                    .ids_where(|it| it.spec.options.scheduled),
                Prepared::SetSchedule(schedule, rate),
            )
        }
        Change::Save {
            name, tables, base, ..
        } => {
            let save = Save::begin(work, name, base.as_deref()).await?;
            (
                Save::select(&state.catalog.read(), tables),
                Prepared::Save(save.into()),
            )
        }
        Change::Load {
            name,
            tables,
            keep_modes,
        } => {
            let load = Load::stage(work, &name, tables.as_deref(), keep_modes).await?;
            (held.save, held.bytes) = load.describe();
            (load.held(&state.catalog.read()), Prepared::Load(load))
        }
    };
    Ok(Built {
        prepared: Box::new(prepared),
        tables,
        held,
    })
}

/// Keeps the tables from applying rounds, and notes where they stand.
pub(crate) fn hold(work: &Work, tables: &[TableId], held: &mut Held) -> Result<()> {
    let state = &*work.state;
    if !tables.is_empty() {
        // With the catalog to itself, no round is being applied.
        let mut catalog = state.catalog.write();
        work.check()?;
        for &id in tables {
            held.tables.push(catalog.get_mut(id)?.hold());
            catalog.held.push(id);
        }
    }
    (held.step, held.loads) = (state.step(), state.catalog.read().loads);
    Ok(())
}

fn contents_of(state: &State, id: TableId) -> Result<(TableSpec, Contents)> {
    state
        .catalog
        .read()
        .get(id)
        .map(|table| (table.spec.clone(), table.contents.clone()))
}

async fn reset(work: &Work, spec: &TableSpec, contents: &Contents) -> Result<()> {
    for () in contents.reset(spec, work.state.place()?) {
        work.pause(1).await?;
    }
    Ok(())
}

async fn new_table(work: &Work, spec: TableSpec) -> Result<Option<(TableSpec, Contents)>> {
    let state = &*work.state;
    spec.validate()?;
    if spec.is_sync() {
        state.roster.read().require_size("a synchronous table")?;
    }
    let optimizer = {
        let catalog = state.catalog.read();
        if catalog.defined_as(&spec)?.is_some() {
            return Ok(None);
        }
        catalog.check_room(1)?;
        spec.options
            .optimizer
            .clone()
            .or_else(|| catalog.default_optimizer.clone())
    };
    let [seed, _] = spec.implied_seeds();
    let spec = spec.or_seed(seed);
    let contents = Contents::allocate(state, &spec, optimizer)?;
    reset(work, &spec, &contents).await?;
    Ok(Some((spec, contents)))
}

/// The table's contents under another optimizer: the same rows if their state keeps its meaning, and
/// else a copy of the weights with new state, which follows the table's writes.
async fn contents_under(work: &Work, id: TableId, optimizer: &Optimizer) -> Result<Contents> {
    let state = &*work.state;
    state.catalog.read().get(id)?.check_present()?;
    let (spec, old) = contents_of(state, id)?;
    let optimizer = optimizer.after(old.optimizer.as_ref());
    let (rule, layout) = (rule_for(state, &spec, Some(&optimizer))?, old.rows.layout());
    if old
        .optimizer
        .is_some_and(|old| optimizer.keeps_state_of(&old))
        && rule.state_len(layout.dim) == layout.state_len
    {
        return Ok(Contents::new(
            old.rows,
            old.candidates,
            Some(optimizer),
            rule,
        ));
    }
    let contents = Contents {
        candidates: old.candidates,
        ..Contents::allocate(state, &spec, Some(optimizer))?
    };
    {
        let mut catalog = state.catalog.write();
        work.check()?;
        catalog.get_mut(id)?.successor = Some(contents.clone());
        catalog.held.push(id);
    }
    let mut cursor = Some(0);
    while let Some(at) = cursor {
        cursor = successor::fill(state.catalog.read().get(id)?, &contents, &state.shards, at)?;
        work.pause(1).await?;
    }
    Ok(contents)
}

/// Undoes what preparing has done to the tables, and lets them apply rounds again.
pub(crate) fn release(state: &State) {
    if state.catalog.read().held.is_empty() {
        return;
    }
    let mut catalog = state.catalog.write();
    let (held, mut copies) = (std::mem::take(&mut catalog.held), Vec::new());
    for &id in &held {
        if let Ok(table) = catalog.get_mut(id) {
            copies.push((table.successor.take(), table.freezer.take()));
        }
    }
    apply_rounds(
        state,
        &parking_lot::RwLockWriteGuard::downgrade(catalog),
        &held,
    );
}

/// Lets the held tables apply rounds while the change goes on, if `check` passes under the catalog's lock.
pub(crate) fn resume(state: &State, check: impl FnOnce() -> Result<()>) -> Result<()> {
    let catalog = state.catalog.read();
    check().map(|()| apply_rounds(state, &catalog, &catalog.held))
}

fn apply_rounds(state: &State, catalog: &Catalog, held: &[TableId]) {
    let tables = || held.iter().filter_map(|&id| catalog.get(id).ok());
    tables()
        .filter_map(Table::rounds)
        .for_each(|mut rounds| rounds.release());
    // A table that has failed says so to whoever uses it.
    tables().for_each(|table| _ = apply::advance(state, catalog, table));
}

impl Prepared {
    pub async fn save(&mut self, work: &Work, step: SaveStep) -> Result<Saved> {
        match self {
            Self::Save(save) => save.step(work, step).await,
            _ => Err(Error::protocol("only a save has steps")),
        }
    }

    /// No server will commit the change.
    pub fn abort(&mut self) {
        if let Self::Save(save) = self {
            save.abort();
        }
    }

    /// Makes the change, and returns the contents that it has replaced.
    pub fn commit(self, work: &Work, decision: &Decision) -> Result<Vec<Contents>> {
        if let Self::Save(save) = self {
            return save.commit(work).map(|()| Vec::new());
        }
        // A table that cannot has failed, and says so to whoever uses it.
        _ = apply::catch_up(work, &decision.rounds);
        let catalog = &mut *work.state.catalog.write();
        catalog.loads = catalog.loads.max(decision.loads);
        let replaced = self.make(work, catalog, decision)?;
        if work.state.is_replica() {
            // No shard of a cluster lacks a table unless it has lost it, however little the others hold.
            catalog.tables().for_each(Table::count_as_used);
        }
        for &(id, has_failed) in &decision.restart {
            if let Ok(table) = catalog.get_mut(id) {
                table.restart(decision.generation, has_failed);
            }
        }
        Ok(replaced)
    }

    fn make(
        self,
        work: &Work,
        catalog: &mut Catalog,
        decision: &Decision,
    ) -> Result<Vec<Contents>> {
        let (place, mut replaced) = (work.state.place()?, Vec::new());
        match self {
            Self::Create(None) | Self::Save(_) => {}
            Self::Create(Some((spec, contents))) => {
                let id = decision.id_for(&spec.name, work.id);
                catalog.insert(Table::new(
                    &work.state,
                    id,
                    spec,
                    contents,
                    decision.generation,
                )?)?;
            }
            Self::Drop(name) => replaced.extend(catalog.remove(&name).map(|table| table.contents)),
            Self::Clear(id, fresh) => {
                let table = catalog.get_mut(id)?;
                match fresh {
                    Some(fresh) => replaced.push(table.replace_contents(fresh)),
                    None => table
                        .contents
                        .reset(&table.spec, place)
                        .for_each(|()| work.progress.advance(1)),
                }
                table.forget_use();
                table.watch.note_replaced();
            }
            Self::SetOptimizer {
                optimizer,
                is_default,
                contents,
            } => {
                // The new rule may count steps, so every server needs the whole count.
                for &(id, partial_updates) in &decision.partial_updates {
                    let table = catalog.get_mut(id)?;
                    table.updates.store(
                        table
                            .updates
                            .load(Relaxed)
                            .saturating_add(partial_updates)
                            .min(i64::MAX as u64),
                        Relaxed,
                    );
                }
                for (id, contents) in contents {
                    let table = catalog.get_mut(id)?;
                    table.partial_updates = 0.into();
                    if table.successor.take().is_some() {
                        table.updates = 0.into();
                    }
                    replaced.push(table.replace_contents(contents));
                    if !is_default {
                        table.spec.options.optimizer = Some(optimizer.clone());
                    }
                }
                if is_default {
                    catalog.default_optimizer = Some(optimizer);
                }
            }
            Self::SetSchedule(schedule, rate) => catalog.schedule = Some((schedule, rate)),
            Self::Load(load) => return load.commit(work, catalog, decision),
        }
        Ok(replaced)
    }
}
