//! One key's value, wherever it is kept.

use super::key::{Key, Layout};
use super::local::LocalValue;
use crate::{
    Client, DenseTensor, Mode, PendingPull, PendingTensor, Reduce, Result, Table, TableKind,
    TableOptions,
};
use sparsewire_protocol::finite::{ORDINARY_GRADIENT, first_beyond, refusal};

pub(super) enum Storage {
    Local(LocalValue),
    Dense(DenseTensor),
    /// With every row's id.
    Rows(Table, Vec<u64>),
}

pub(super) struct Entry {
    pub key: Key,
    pub layout: Layout,
    pub storage: Storage,
}

impl Storage {
    /// Creates the key's table on the servers. Rank 0 gives it its value, unless it has one.
    pub fn remote(
        client: &Client,
        mode: Mode,
        key: &Key,
        layout: &Layout,
        values: &[f32],
    ) -> Result<Self> {
        let (name, options) = (
            key.table_name(),
            TableOptions::default().mode(mode).reduce(Reduce::Sum),
        );
        let leads = client.rank().is_none_or(|rank| rank == 0);
        if let TableKind::Bounded { rows, dim } = layout.kind() {
            let (table, ids) = (
                client.bounded_table(&name, rows, dim, &options)?,
                (0..rows).collect::<Vec<_>>(),
            );
            let rows_at_once = ((16 << 20) / dim).max(1);
            let assign = || {
                ids.chunks(rows_at_once)
                    .zip(values.chunks(rows_at_once * dim))
                    .try_for_each(|(ids, rows)| table.assign(ids, rows))
            };
            leads.then(|| table.init_with(assign)).transpose()?;
            return Ok(Self::Rows(table, ids));
        }
        let tensor = client.dense_tensor(&name, &layout.shape, &options)?;
        leads.then(|| tensor.init(values)).transpose()?;
        Ok(Self::Dense(tensor))
    }
}

impl Entry {
    /// Refuses a gradient that a push would refuse for its values.
    pub fn check_gradient(&self, grad: &[f32]) -> Result<()> {
        if first_beyond(grad, ORDINARY_GRADIENT).is_none() {
            return Ok(());
        }
        let limit = match &self.storage {
            Storage::Local(value) => value.max_gradient(),
            Storage::Dense(tensor) => tensor.max_gradient(),
            Storage::Rows(table, _) => table.max_gradient(),
        }?;
        match first_beyond(grad, limit) {
            Some(at) => Err(refusal(grad[at], limit, "in its gradient")),
            None => Ok(()),
        }
    }

    /// Does not wait for a remote push.
    pub fn push(&self, grad: &[f32], priority: i32) -> Result<()> {
        match &self.storage {
            Storage::Local(value) => value.push(&self.key, grad),
            Storage::Dense(tensor) => tensor.with_priority(priority).push_async(grad).map(drop),
            Storage::Rows(table, ids) => table
                .with_priority(priority)
                .push_async(ids, grad)
                .map(drop),
        }
    }

    pub fn push_rows(&self, rows: &[u64], grads: &[f32], priority: i32) -> Result<()> {
        self.layout.check_rows(rows, grads.len())?;
        match &self.storage {
            Storage::Local(value) if self.layout.row_sparse && !value.has_updater() => {
                value.push_rows(rows, grads)
            }
            Storage::Rows(table, _) => table
                .with_priority(priority)
                .push_async(rows, grads)
                .map(drop),
            _ => self.push(&self.layout.scatter(rows, grads), priority),
        }
    }

    pub fn pull(&self, out: &mut [f32], priority: i32) -> Result<()> {
        self.layout.check_len(out.len())?;
        match &self.storage {
            Storage::Local(value) => value.pull(out),
            Storage::Dense(tensor) => tensor.with_priority(priority).pull(out),
            Storage::Rows(table, ids) => table.with_priority(priority).pull(ids, out),
        }
    }

    pub fn pull_async(&self, priority: i32) -> Result<Arrival> {
        match &self.storage {
            Storage::Local(_) => self.whole(priority).map(Arrival::Here),
            Storage::Dense(tensor) => tensor
                .with_priority(priority)
                .pull_async()
                .map(Arrival::Dense),
            Storage::Rows(table, ids) => table
                .with_priority(priority)
                .pull_async(ids)
                .map(Arrival::Rows),
        }
    }

    pub fn pull_rows(&self, rows: &[u64], out: &mut [f32], priority: i32) -> Result<()> {
        self.layout.check_rows(rows, out.len())?;
        match &self.storage {
            Storage::Local(value) if self.layout.row_sparse => value.pull_rows(rows, out),
            Storage::Rows(table, _) => table.with_priority(priority).pull(rows, out),
            _ => self
                .whole(priority)
                .map(|whole| self.layout.gather(&whole, rows, out)),
        }
    }

    fn whole(&self, priority: i32) -> Result<Vec<f32>> {
        let mut whole = vec![0.0; self.layout.len];
        self.pull(&mut whole, priority).map(|()| whole)
    }

    pub fn flush(&self) -> Result<()> {
        match &self.storage {
            Storage::Local(_) => Ok(()),
            Storage::Dense(tensor) => tensor.flush(),
            Storage::Rows(table, _) => table.flush(),
        }
    }
}

/// A value on its way.
pub(super) enum Arrival {
    Here(Vec<f32>),
    Dense(PendingTensor),
    Rows(PendingPull),
}
