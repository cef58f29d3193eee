//! The engine without a connection, for a store inside one process.

use std::sync::Arc;

use super::sum::Sum;
use super::table::Work;
use super::{Engine, EngineConfig, Progress};
use crate::finite::check_finite;
use crate::wire::{Change, Place};
use crate::{Optimizer, Result, TableSpec};

/// An engine that is its list's only server, and has one caller.
pub(crate) struct Direct {
    engine: Arc<Engine>,
    sum: Sum,
    work: Work,
}

impl Direct {
    pub fn new() -> Result<Self> {
        let engine = Engine::new(EngineConfig::default())?;
        *engine.place.lock() = Some(Place {
            index: 0,
            count: 1,
            cluster: 0,
        });
        Ok(Self {
            engine,
            sum: Sum::default(),
            work: Work::default(),
        })
    }

    /// Returns the table's id.
    pub fn create(&self, spec: TableSpec) -> Result<u32> {
        let name = spec.name.clone();
        self.engine
            .change_alone(Change::Create { spec }, &Progress::default())?;
        self.engine.catalog.read().id_of(&name)
    }

    pub fn set_default_optimizer(&self, optimizer: &Optimizer) -> Result<()> {
        let (table, optimizer) = (None, optimizer.clone());
        self.engine.change_alone(
            Change::SetOptimizer { table, optimizer },
            &Progress::default(),
        )
    }

    pub fn max_gradient(&self, table: u32) -> Result<f32> {
        Ok(self.engine.catalog.read().get(table)?.contents.max_gradient)
    }

    pub fn pull(&mut self, table: u32, keys: &[u64], out: &mut [f32]) -> Result<()> {
        let catalog = self.engine.catalog.read();
        let table = catalog.get(table)?;
        table.check(table.dim, keys)?;
        table.read(keys, false, out, &mut self.work);
        Ok(())
    }

    /// Without an optimizer, the sums replace the rows.
    pub fn push(&mut self, table: u32, keys: &[u64], grads: &[f32]) -> Result<()> {
        let catalog = self.engine.catalog.read();
        let table = catalog.get(table)?;
        table.check(table.dim, keys)?;
        self.sum.reset(keys.len(), table.dim)?;
        self.sum.add_rows(keys, grads);
        let (keys, grads) = self.sum.get();
        table.check_gradients(keys, grads)?;
        table.reserve_push(keys, &mut self.work)?;
        table.apply_push(
            keys,
            grads,
            &catalog.moment(table, 0, None)?,
            &mut self.work,
        );
        Ok(())
    }

    pub fn assign(&mut self, table: u32, keys: &[u64], values: &[f32]) -> Result<()> {
        let catalog = self.engine.catalog.read();
        let table = catalog.get(table)?;
        table.check(table.dim, keys)?;
        check_finite(&table.spec.name, keys, values)?;
        table.reserve_assign(keys, &mut self.work)?;
        table.apply_assign(keys, values, None, 0, &mut self.work);
        Ok(())
    }
}
