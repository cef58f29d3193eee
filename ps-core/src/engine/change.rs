//! Prepares a [change](crate::wire::Change), and then makes it.
//!
//! Preparing does the long work and all that can fail, while every table goes on serving. Making
//! the change is brief, and cannot fail. The caller has the [lock](super::lock) throughout, so
//! nothing else changes the catalog in between.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use super::catalog::Catalog;
use super::rounds::Holder;
use super::rows::reset_rows;
use super::successor::Successor;
use super::table::{Contents, Table};
use super::{Engine, Progress, Staging};
use crate::optim::{Optimizer, Schedule, ScheduleFn};
use crate::wire::{Change, Decision, HeldTable};
use crate::{Result, TableSpec};

pub(super) struct Prepared {
    action: Action,
    /// The tables that it holds.
    tables: Vec<u32>,
}

enum Action {
    /// The table is `None` if it exists.
    Create(Option<Box<Table>>),
    Drop(String),
    /// At the memory limit there is no room for new contents, and the old ones are reset.
    Clear(u32, Option<Contents>),
    SetOptimizer {
        optimizer: Optimizer,
        is_default: bool,
        contents: Vec<(u32, Contents)>,
    },
    SetSchedule(Schedule, ScheduleFn),
    Load(Box<Staging>),
}

impl Engine {
    pub(super) fn prepare_change(
        &self,
        change: Change,
        progress: &Progress,
    ) -> Result<(Prepared, Vec<HeldTable>)> {
        let named = |name: &str| Vec::from_iter(self.catalog.read().id_of(name));
        let (tables, action) = match change {
            Change::Create { spec } => (
                named(&spec.name),
                Action::Create(self.build(spec, progress)?),
            ),
            Change::Drop { name } => (named(&name), Action::Drop(name)),
            Change::Clear { table } => (
                vec![table],
                Action::Clear(table, self.fresh_contents(table, progress)?),
            ),
            Change::SetOptimizer { table, optimizer } => {
                self.config.registry.rule(&optimizer)?;
                let ids = match table {
                    Some(id) => vec![id],
                    None => self.tables_where(|it| it.spec.options.optimizer.is_none()),
                };
                let convert = |&id| Ok((id, self.contents_under(id, &optimizer, progress)?));
                let contents = ids.iter().map(convert).collect::<Result<_>>()?;
                (
                    ids,
                    Action::SetOptimizer {
                        optimizer,
                        is_default: table.is_none(),
                        contents,
                    },
                )
            }
            Change::SetSchedule { schedule } => {
                let rate = self.config.registry.schedule(&schedule)?;
                (
                    self.tables_where(|it| it.spec.options.scheduled),
                    Action::SetSchedule(schedule, rate),
                )
            }
            Change::Load { operation } => {
                let staging = self.take_staging(operation)?;
                (
                    staging.names().flat_map(named).collect(),
                    Action::Load(Box::new(staging)),
                )
            }
        };
        let catalog = self.catalog.read();
        let hold = |&id| Ok(catalog.get(id)?.hold(id, Holder::Change));
        let held = tables.iter().map(hold).collect::<Result<_>>()?;
        Ok((Prepared { action, tables }, held))
    }

    fn tables_where(&self, is_wanted: impl Fn(&Table) -> bool) -> Vec<u32> {
        let catalog = self.catalog.read();
        catalog
            .entries()
            .filter(|(_, table)| is_wanted(table))
            .map(|(id, _)| id)
            .collect()
    }

    fn build(&self, spec: TableSpec, progress: &Progress) -> Result<Option<Box<Table>>> {
        spec.validate()?;
        if spec.is_sync() {
            self.roster.lock().require_size("a synchronous table")?;
        }
        let catalog = self.catalog.read();
        if catalog.open_as(&spec)?.is_some() {
            return Ok(None);
        }
        catalog.check_room()?;
        let optimizer =
            (spec.options.optimizer.clone()).or_else(|| catalog.default_optimizer.clone());
        drop(catalog);
        let [seed, _] = spec.implied_seeds();
        let (spec, place) = (spec.or_seed(seed), self.place()?);
        let contents = self.allocate(&spec, optimizer)?;
        reset_rows(&spec, place, &contents, progress);
        Ok(Some(Box::new(Table::new(spec, place, contents))))
    }

    fn fresh_contents(&self, id: u32, progress: &Progress) -> Result<Option<Contents>> {
        let (spec, optimizer) = (self.catalog.read().get(id))
            .map(|table| (table.spec.clone(), table.contents.optimizer.clone()))?;
        let (fresh, place) = (self.allocate(&spec, optimizer).ok(), self.place()?);
        Ok(fresh.inspect(|fresh| reset_rows(&spec, place, fresh, progress)))
    }

    /// The table's contents under another optimizer: the same rows if their state keeps its
    /// meaning, and else a copy of the weights with new state, which follows the table's writes.
    fn contents_under(
        &self,
        id: u32,
        optimizer: &Optimizer,
        progress: &Progress,
    ) -> Result<Contents> {
        let (spec, old) = (self.catalog.read().get(id))
            .map(|table| (table.spec.clone(), table.contents.clone()))?;
        let optimizer = &optimizer.after(old.optimizer.as_ref());
        let (rule, layout) = (self.rule_for(&spec, Some(optimizer))?, old.rows.layout());
        if old
            .optimizer
            .is_some_and(|old| optimizer.keeps_state_of(&old))
            && rule.state_len(layout.dim) == layout.state_len
        {
            return Ok(Contents::new(
                old.rows,
                old.candidates,
                Some(optimizer.clone()),
                rule,
            ));
        }
        let contents = Contents {
            candidates: old.candidates,
            ..self.allocate(&spec, Some(optimizer.clone()))?
        };
        let successor = loop {
            let mut catalog = self.catalog.write();
            let table = catalog.get_mut(id)?;
            if Arc::strong_count(&table.shrinking) == 1 {
                let successor = Arc::new(Successor::new(table, contents.clone()));
                break table.successor.insert(successor).clone();
            }
            drop(catalog);
            std::thread::sleep(Duration::from_millis(10));
            progress.advance(1);
        };
        successor.fill(progress).map(|()| contents)
    }

    /// Undoes whatever preparing has done to the tables.
    pub(super) fn abort_change(&self) {
        let copies: Vec<_> = self
            .catalog
            .write()
            .tables_mut()
            .filter_map(|table| table.successor.take())
            .collect();
        drop(copies);
        self.release(Holder::Change, &self.tables_where(|_| true));
    }

    pub(super) fn make_change(
        &self,
        prepared: Prepared,
        decision: &Decision,
        progress: &Progress,
    ) -> Result<()> {
        let Prepared { action, tables } = prepared;
        let key = |table: &Table| crate::hash_key(&table.spec.name, 0);
        let targets = HashMap::<u64, u64>::from_iter(decision.rounds.iter().copied());
        let catalog = self.catalog.read();
        for &id in &tables {
            let table = catalog.get(id)?;
            if let (Some(rounds), Some(&round)) = (&table.rounds, targets.get(&key(table))) {
                // A table that cannot has failed, and says so to whoever uses it.
                rounds.lock().catch_up(round, table, &catalog, &self.roster);
            }
        }
        drop(catalog);

        let mut catalog = self.catalog.write();
        let replaced = self.act(action, &mut catalog, decision.generation, progress)?;
        let restart = HashMap::<u64, bool>::from_iter(decision.restart.iter().copied());
        for &id in &tables {
            if let Ok(table) = catalog.get_mut(id)
                && let Some(&has_failed) = restart.get(&key(table))
            {
                table.restart(decision.generation, has_failed);
            }
        }
        // The old rows are freed once requests can run again.
        drop(catalog);
        drop(replaced);
        self.release(Holder::Change, &tables);
        Ok(())
    }

    /// Returns the contents that it has replaced.
    fn act(
        &self,
        action: Action,
        catalog: &mut Catalog,
        generation: u64,
        progress: &Progress,
    ) -> Result<Vec<Contents>> {
        let mut replaced = Vec::new();
        match action {
            Action::Create(None) => {}
            Action::Create(Some(mut table)) => {
                table.restart(generation, false);
                catalog.insert(*table)?;
            }
            Action::Drop(name) => replaced.extend(catalog.remove(&name).map(|it| it.contents)),
            Action::Clear(id, fresh) => {
                let table = catalog.get_mut(id)?;
                match fresh {
                    Some(fresh) => replaced.push(table.replace_contents(fresh)),
                    None => reset_rows(&table.spec, self.place()?, &table.contents, progress),
                }
                (table.updates, table.used, table.claim) = Default::default();
                table.clears += 1;
            }
            Action::SetOptimizer {
                optimizer,
                is_default,
                contents,
            } => {
                for (id, contents) in contents {
                    let table = catalog.get_mut(id)?;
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
            Action::SetSchedule(schedule, rate) => catalog.schedule = Some((schedule, rate)),
            Action::Load(staging) => return staging.replace(self, catalog, generation),
        }
        Ok(replaced)
    }

    /// Lets those of these tables that still exist apply rounds again.
    pub(super) fn release(&self, holder: Holder, tables: &[u32]) {
        let catalog = self.catalog.read();
        for table in tables.iter().filter_map(|&id| catalog.get(id).ok()) {
            if let Some(mut rounds) = table.rounds.as_ref().map(|rounds| rounds.lock()) {
                rounds.set_held(holder, false);
                rounds.advance(table, &catalog, &self.roster);
            }
        }
        drop(catalog);
        self.changed();
    }
}
