//! The `local` store: an engine in this process.

use std::borrow::Cow;
use std::sync::Arc;

use parking_lot::Mutex;

use super::key::{Key, Layout};
use crate::{Error, ErrorKind, Optimizer, Result, TableOptions, TableSpec};
use sparsewire_engine::LocalEngine;
use sparsewire_protocol::TableId;
use sparsewire_store::Pool;

pub(super) type Updater = Arc<dyn Fn(&Key, &[f32], &mut [f32]) -> Result<()> + Send + Sync>;

pub(super) struct Local {
    engine: Mutex<LocalEngine>,
    updater: Mutex<Option<Updater>>,
}

/// One key's table.
pub(super) struct LocalValue {
    local: Arc<Local>,
    table: TableId,
    /// Every stored row's key, and the values in them all, which a dense tensor's padding raises.
    keys: Vec<u64>,
    stored_len: usize,
    /// Held while an updater has the value, so that two pushes do not start from the same one.
    updating: Mutex<()>,
}

impl Local {
    pub fn new() -> Result<Arc<Self>> {
        let pool =
            Pool::new(u64::MAX).map_err(|error| Error::new(ErrorKind::Other, error.to_string()))?;
        Ok(Arc::new(Self {
            engine: Mutex::new(LocalEngine::new(pool, crate::sockets::random()?)?),
            updater: Mutex::default(),
        }))
    }

    pub fn set_optimizer(&self, optimizer: &Optimizer) -> Result<()> {
        self.engine.lock().set_default_optimizer(optimizer)?;
        self.updater.lock().take();
        Ok(())
    }

    pub fn set_updater(&self, updater: Updater) {
        self.updater.lock().replace(updater);
    }

    pub fn init(
        self: &Arc<Self>,
        key: &Key,
        layout: &Layout,
        values: &[f32],
    ) -> Result<LocalValue> {
        let kind = layout.kind();
        let keys: Vec<u64> = (0..kind.fixed_rows().unwrap_or(0)).collect();
        let stored_len = keys.len() * kind.row_len();
        let table = self.engine.lock().create(TableSpec::new(
            &key.table_name(),
            kind,
            &TableOptions::default(),
        ))?;
        let value = LocalValue {
            local: self.clone(),
            table,
            keys,
            stored_len,
            updating: Mutex::default(),
        };
        value.assign(values).map(|()| value)
    }
}

impl LocalValue {
    fn padded<'a>(&self, values: &'a [f32]) -> Cow<'a, [f32]> {
        let mut values = Cow::from(values);
        if values.len() < self.stored_len {
            values.to_mut().resize(self.stored_len, 0.0);
        }
        values
    }

    fn assign(&self, values: &[f32]) -> Result<()> {
        self.local
            .engine
            .lock()
            .assign(self.table, &self.keys, &self.padded(values))
    }

    pub fn has_updater(&self) -> bool {
        self.local.updater.lock().is_some()
    }

    pub fn max_gradient(&self) -> Result<f32> {
        if self.has_updater() {
            return Ok(f32::MAX);
        }
        self.local.engine.lock().max_gradient(self.table)
    }

    pub fn pull(&self, out: &mut [f32]) -> Result<()> {
        if out.len() == self.stored_len {
            return self.pull_rows(&self.keys, out);
        }
        let mut stored = vec![0.0; self.stored_len];
        self.pull_rows(&self.keys, &mut stored)?;
        out.copy_from_slice(&stored[..out.len()]);
        Ok(())
    }

    pub fn pull_rows(&self, rows: &[u64], out: &mut [f32]) -> Result<()> {
        self.local.engine.lock().pull(self.table, rows, out)
    }

    pub fn push(&self, key: &Key, grad: &[f32]) -> Result<()> {
        let Some(updater) = self.local.updater.lock().clone() else {
            return self.push_rows(&self.keys, &self.padded(grad));
        };
        let (_updating, mut value) = (self.updating.lock(), vec![0.0; grad.len()]);
        self.pull(&mut value)?;
        updater(key, grad, &mut value)?;
        self.assign(&value)
    }

    pub fn push_rows(&self, rows: &[u64], grads: &[f32]) -> Result<()> {
        self.local.engine.lock().push(self.table, rows, grads)
    }
}
