//! The set of tables, and the settings that they share.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::table::Table;
use crate::limits::MAX_TABLES;
use crate::optim::{Optimizer, Registry, Schedule, ScheduleFn, UpdateRule};
use crate::wire::{Opened, Section, Sections};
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

    pub fn get_mut(&mut self, id: u32) -> Result<&mut Table> {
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

    pub fn check_room(&self) -> Result<()> {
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

    /// Takes a table out, if there is one of that name.
    pub fn remove(&mut self, name: &str) -> Option<Table> {
        let id = self.ids.remove(name)?;
        self.before_load.remove(&id);
        self.tables
            .remove(&id)
            .inspect(|table| table.contents.rows.retire())
    }

    /// Gives a live table's id and rounds to a loaded one, and returns the former.
    pub fn replace(&mut self, id: u32, mut table: Table) -> Result<Table> {
        let live = self.tables.get_mut(&id).ok_or_else(dropped)?;
        self.before_load.entry(id).or_insert(live.as_created());
        table.rounds = live.rounds.take();
        table.mark();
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
