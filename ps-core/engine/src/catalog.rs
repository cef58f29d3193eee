//! The set of tables, and the settings that they share.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use sparsewire_protocol::limits::MAX_TABLES;
use sparsewire_protocol::{
    CheckpointInfo, Error, ErrorKind, Listed, Listing, Result, Section, Sections, TableId,
    TableSpec,
};
use sparsewire_store::Stamp;
use sparsewire_store::optim::{Optimizer, Registry, Schedule, ScheduleFn, UpdateRule};

use crate::table::Table;
use crate::update::Settings;

#[derive(Default)]
pub(crate) struct Catalog {
    tables: BTreeMap<TableId, Table>,
    /// In order of creation.
    order: Vec<TableId>,
    ids: HashMap<String, TableId>,
    /// The tables that have a `ttl`.
    expiring: BTreeSet<TableId>,
    registry: Registry,
    /// What tables were created as, where a load has replaced them. Late workers open them so.
    pub before_load: BTreeMap<TableId, TableSpec>,
    /// For tables that have none of their own.
    pub default_optimizer: Option<Optimizer>,
    pub schedule: Option<(Schedule, ScheduleFn)>,
    /// The tables that the open change holds, or copies.
    pub held: Vec<TableId>,
    /// See [`Decision::loads`](sparsewire_protocol::Decision::loads).
    pub loads: u32,
    /// What the last load has read.
    pub checkpoint: Option<CheckpointInfo>,
}

fn dropped() -> Error {
    Error::new(ErrorKind::NotFound, "the table has been dropped")
}

impl Catalog {
    pub fn new(registry: Registry) -> Self {
        Self {
            registry,
            ..Self::default()
        }
    }

    /// In order of creation.
    pub fn tables(&self) -> impl ExactSizeIterator<Item = &Table> {
        self.order.iter().map(|id| &self.tables[id])
    }

    pub fn expiring(&self) -> impl Iterator<Item = &Table> {
        self.expiring.iter().map(|id| &self.tables[id])
    }

    pub fn tables_mut(&mut self) -> impl Iterator<Item = &mut Table> {
        self.tables.values_mut()
    }

    pub fn listing(&self, with_tables: bool, step: u64) -> Listing {
        let listed = |table: &Table| Listed {
            id: table.id,
            spec: table.spec.clone(),
            loaded: table.loaded,
            used: !table.is_pristine(),
        };
        Listing {
            loads: self.loads,
            checkpoint: self.checkpoint.clone(),
            step,
            tables: self.tables().filter(|_| with_tables).map(listed).collect(),
        }
    }

    pub fn ids_where(&self, is_wanted: impl Fn(&Table) -> bool) -> Vec<TableId> {
        self.tables()
            .filter(|table| is_wanted(table))
            .map(|table| table.id)
            .collect()
    }

    pub fn get(&self, id: TableId) -> Result<&Table> {
        self.tables.get(&id).ok_or_else(dropped)
    }

    pub fn get_mut(&mut self, id: TableId) -> Result<&mut Table> {
        self.tables.get_mut(&id).ok_or_else(dropped)
    }

    pub fn named(&self, name: &str) -> Option<&Table> {
        self.ids.get(name).map(|id| &self.tables[id])
    }

    /// The section's table, if its rows and keys belong there.
    pub fn table_of(&self, section: &Section<'_>) -> Result<&Table> {
        let table = self.get(section.target.table)?;
        table.check(section)?;
        Ok(table)
    }

    /// Pairs sections, whose tables are known to exist, with those tables.
    pub fn with_tables<'a>(
        &'a self,
        sections: Sections<'a>,
    ) -> impl Iterator<Item = (&'a Table, Section<'a>)> + Clone {
        sections.map(|section| (&self.tables[&section.target.table], section))
    }

    /// The table that `spec` names, if there is one. It must have that definition.
    pub fn defined_as(&self, spec: &TableSpec) -> Result<Option<&Table>> {
        let Some(table) = self.named(&spec.name) else {
            return Ok(None);
        };
        let known = [
            Some(&table.spec),
            Some(&table.as_created()),
            self.before_load.get(&table.id),
        ];
        let meant = spec.implied_seeds().map(|seed| spec.clone().or_seed(seed));
        // A program that serves may define its tables as the one that trains does.
        if (table.is_copy && table.spec.kind == spec.kind)
            || known
                .into_iter()
                .flatten()
                .any(|known| meant.contains(known))
        {
            return Ok(Some(table));
        }
        let message = format!(
            "table {:?} exists as ({}), and cannot be opened as ({spec})",
            spec.name, table.spec
        );
        Err(Error::new(ErrorKind::Conflict, message))
    }

    /// Refuses so many more tables if they pass the limit.
    pub fn check_room(&self, more: usize) -> Result<()> {
        match self.tables.len() + more {
            count if count > MAX_TABLES => Err(Error::limit("tables", count, MAX_TABLES)),
            _ => Ok(()),
        }
    }

    /// Adds a table, or puts it in place of the one of its name, which is returned.
    pub fn insert(&mut self, mut table: Table) -> Result<Option<Table>> {
        if let Some(live) = self
            .ids
            .get(&table.spec.name)
            .and_then(|id| self.tables.get_mut(id))
        {
            self.before_load.entry(live.id).or_insert(live.as_created());
            table.id = live.id;
            table.succeed(live);
            self.expiring
                .extend(table.spec.options.ttl_ms.map(|_| table.id));
            return Ok(Some(std::mem::replace(live, table)));
        }
        if self.tables.contains_key(&table.id) {
            return Err(Error::protocol("a new table has the id of another"));
        }
        self.ids.insert(table.spec.name.clone(), table.id);
        self.order.push(table.id);
        self.expiring
            .extend(table.spec.options.ttl_ms.map(|_| table.id));
        Ok(self.tables.insert(table.id, table))
    }

    /// Takes a table out, if there is one of that name.
    pub fn remove(&mut self, name: &str) -> Option<Table> {
        let id = self.ids.remove(name)?;
        self.before_load.remove(&id);
        self.expiring.remove(&id);
        self.order.retain(|&other| other != id);
        self.tables
            .remove(&id)
            .inspect(|table| table.contents.rows.retire())
    }

    /// The schedule's multiplier at `step`.
    pub fn rate(&self, step: u64) -> f64 {
        self.schedule.as_ref().map_or(1.0, |(_, rate)| rate(step))
    }

    /// Those of an update at this global step. `lr` is the learning rate that a push has brought.
    pub fn settings(&self, table: &Table, step: u64, lr: Option<f64>) -> Result<Settings> {
        Ok(Settings {
            stamp: Stamp {
                step: table.stamp(step),
                written_us: 0,
            },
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
