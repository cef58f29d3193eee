//! The engine without a connection, for a store inside one process.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use sparsewire_protocol::finite::check_finite;
use sparsewire_protocol::{
    Change, ChangeId, Decision, Error, ErrorKind, Place, Result, ServerId, ShardMap, TableId,
    TableSpec,
};
use sparsewire_store::Pool;
use sparsewire_store::optim::Optimizer;

use crate::lock::Work;
use crate::shard::ShardKeys;
use crate::state::State;
use crate::sum::Sum;
use crate::update::{Count, ShardWrite, Update};
use crate::{EngineConfig, Host, Task, change};

/// An engine of one shard that is its list's only server, and has one caller. Its tables are asynchronous.
pub struct LocalEngine {
    state: Arc<State>,
    sum: Sum,
    write: ShardWrite,
}

/// The caller does all the work itself.
struct NoHost;

impl Host for NoHost {
    fn spawn(&self, _: Task) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn date_ms(&self) -> u64 {
        0
    }
}

impl LocalEngine {
    /// An engine with no tables. `seed` varies the hashes of their indexes.
    pub fn new(pool: Arc<Pool>, seed: u64) -> Result<Self> {
        let state = State::new(EngineConfig::default(), pool, Arc::new(NoHost), seed, None)?;
        state.place.get_or_init(|| Place {
            server: ServerId::FIRST,
            map: ShardMap::fixed(0, 1),
        });
        Ok(Self {
            state,
            sum: Sum::default(),
            write: ShardWrite::default(),
        })
    }

    fn change(&mut self, change: Change) -> Result<()> {
        let work = Work::alone(&self.state, ChangeId(0));
        let mut preparing = pin!(change::build(&work, change));
        let prepared = loop {
            if let Poll::Ready(prepared) = preparing
                .as_mut()
                .poll(&mut Context::from_waker(Waker::noop()))
            {
                break prepared;
            }
        };
        let made = prepared.and_then(|built| built.prepared.commit(&work, &Decision::default()));
        change::release(&self.state);
        made.map(drop)
    }

    /// Creates a table, or opens the one of that definition.
    pub fn create(&mut self, spec: TableSpec) -> Result<TableId> {
        let name = spec.name.clone();
        self.change(Change::Create { spec })?;
        let id = self.state.catalog.read().named(&name).map(|table| table.id);
        id.ok_or_else(|| Error::new(ErrorKind::NotFound, format!("there is no table {name:?}")))
    }

    /// Sets the optimizer of all tables that have none of their own.
    pub fn set_default_optimizer(&mut self, optimizer: &Optimizer) -> Result<()> {
        self.change(Change::SetOptimizer {
            table: None,
            optimizer: optimizer.clone(),
        })
    }

    /// The largest gradient that a table's optimizer takes.
    pub fn max_gradient(&self, table: TableId) -> Result<f32> {
        Ok(self.state.catalog.read().get(table)?.contents.max_gradient)
    }

    /// Reads rows.
    pub fn pull(&mut self, table: TableId, keys: &[u64], out: &mut [f32]) -> Result<()> {
        let catalog = self.state.catalog.read();
        let table = catalog.get(table)?;
        table.placement.check_range(&table.spec.name, keys)?;
        table.read(keys, false, out, &mut Vec::new())
    }

    /// Takes one optimizer step. Without an optimizer, the sums replace the rows.
    pub fn push(&mut self, table: TableId, keys: &[u64], grads: &[f32]) -> Result<()> {
        let (catalog, writing) = (self.state.catalog.read(), self.state.shards.lock(0));
        let table = catalog.get(table)?;
        table.placement.check_range(&table.spec.name, keys)?;
        self.sum.reset(keys.len(), table.dim)?;
        self.sum.add_rows(keys, grads);
        let ((keys, grads), settings) = (self.sum.get(), catalog.settings(table, 0, None)?);
        table.check_gradients(keys, grads)?;
        self.write
            .reserve_push(table, &settings, keys, writing.shard)?;
        let update = Update::begin(&self.state, table, settings, Count::Whole);
        self.write
            .push(table, ShardKeys::whole(keys), grads, &update, &writing);
        Ok(())
    }

    /// Overwrites rows.
    pub fn assign(&mut self, table: TableId, keys: &[u64], values: &[f32]) -> Result<()> {
        let (catalog, writing) = (self.state.catalog.read(), self.state.shards.lock(0));
        let table = catalog.get(table)?;
        table.placement.check_range(&table.spec.name, keys)?;
        check_finite(&table.spec.name, keys, values)?;
        self.write.reserve_rows(table, keys)?;
        self.write.assign(
            table,
            ShardKeys::whole(keys),
            values,
            None,
            Default::default(),
            &writing,
        );
        Ok(())
    }
}
