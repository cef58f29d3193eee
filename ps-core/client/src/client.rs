//! The handle to a client.
//!
//! [`Client`], [`Table`] and [`DenseTensor`] are handles to one [`Session`]. `pull` and `push`
//! turn an operation into a [`Call`], one request or more for each server, and the
//! [`Exchange`](crate::exchange::Exchange) sees it answered.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use sparsewire_protocol::{Change, Clock, Control, StatsSource};

use crate::call::Call;
use crate::network::Network;
use crate::{
    ClientConfig, ClientStats, DenseTensor, Error, Optimizer, PendingPull, PendingPush, Pull, Push,
    Result, Schedule, ServerStats, Session, Table, TableKind, TableOptions, TableSpec, change,
    parting,
};

/// A connection to a list of servers, or to a cluster. Clones share it, and any thread may use it.
///
/// A broken connection heals by itself, and a push that is acknowledged has been applied exactly
/// once. Dropping the last handle, tables included, is a clean leave, unless the thread is
/// panicking or the process exits with a failing status within a second. The other workers wait
/// for that second, which [`close`](Self::close) spares them. The [crate's page](crate) has an
/// example.
#[derive(Clone)]
pub struct Client {
    pub(crate) session: Arc<Session>,
}

impl Client {
    /// Connects to every server in `config`, or to the cluster that any of them belongs to.
    pub fn connect(config: &ClientConfig) -> Result<Self> {
        let session = Arc::new(parting::join(config)?);
        Ok(Self { session })
    }

    /// Connects over another [`Network`] than the real one. The client then has no thread of its own:
    /// between calls, its owner [drives](Self::drive) it, and dropping it closes it at once.
    pub fn connect_over(config: &ClientConfig, network: impl Network + 'static) -> Result<Self> {
        let session = Arc::new(Session::connect(config, Some(Box::new(network)))?);
        Ok(Self { session })
    }

    /// Spends `time` on sending what is queued, taking replies and resuming broken connections.
    pub fn drive(&self, time: Duration) -> Result<()> {
        self.session.exchange.enter()?.pause(time)
    }

    /// Connects again, and returns another handle to this client. This is the way on after
    /// [`ServerRestarted`](crate::ErrorKind::ServerRestarted) or
    /// [`OutcomeUnknown`](crate::ErrorKind::OutcomeUnknown). Calls in flight fail.
    ///
    /// Handles to tables stay valid. If a server has restarted, each works again once its table has
    /// been loaded or created.
    pub fn reconnect(&self) -> Result<Self> {
        self.session.reconnect().map(|()| self.clone())
    }

    /// Delivers what is queued and leaves cleanly: rounds and barriers go on without this worker.
    /// It reports the failure of any push whose handle was dropped. Closing again does nothing.
    pub fn close(&self) -> Result<()> {
        self.session.close()
    }

    /// Drops the connections without a goodbye, so that the servers count this worker as dead.
    pub fn abort(&self) {
        self.session.exchange.shut_down();
    }

    /// This worker's rank, if it is a worker.
    pub fn rank(&self) -> Option<u32> {
        self.session.exchange.config.rank
    }

    /// Whether its writes are refused: it has the read token, or its server is a follower.
    pub fn is_read_only(&self) -> bool {
        self.session.is_read_only.load(SeqCst)
    }

    /// The number of workers in the job, if the servers knew it when this client connected.
    pub fn num_workers(&self) -> Option<u32> {
        self.session.workers
    }

    /// How long it waits for other workers, in a round or at a barrier.
    pub fn round_timeout(&self) -> Duration {
        self.session.exchange.config.round_timeout
    }

    /// The servers' addresses. Of a cluster, those that led its shards when this client connected.
    pub fn servers(&self) -> &[String] {
        &self.session.addresses
    }

    /// The transport that was chosen for each server.
    pub fn transports(&self) -> &[String] {
        &self.session.transports
    }

    /// Creates or opens a table with a row of `dim` values for any `u64` key.
    pub fn sparse_table(&self, name: &str, dim: usize, options: &TableOptions) -> Result<Table> {
        self.create(TableSpec::new(name, TableKind::Sparse { dim }, options))
    }

    /// Creates or opens a table with a row of `dim` values for each id in `0..rows`.
    pub fn bounded_table(
        &self,
        name: &str,
        rows: u64,
        dim: usize,
        options: &TableOptions,
    ) -> Result<Table> {
        self.create(TableSpec::new(
            name,
            TableKind::Bounded { rows, dim },
            options,
        ))
    }

    /// Creates or opens a dense tensor.
    pub fn dense_tensor(
        &self,
        name: &str,
        shape: &[usize],
        options: &TableOptions,
    ) -> Result<DenseTensor> {
        let kind = TableKind::Dense {
            shape: shape.to_vec(),
        };
        DenseTensor::new(self.create(TableSpec::new(name, kind, options))?)
    }

    fn create(&self, spec: TableSpec) -> Result<Table> {
        self.session.catalog.create(&self.session, spec)
    }

    /// Opens a sparse or bounded table that exists.
    pub fn open_table(&self, name: &str) -> Result<Table> {
        Some(self.session.catalog.open(&self.session, name)?)
            .filter(|table| !table.spec().kind.is_dense())
            .ok_or_else(|| Error::invalid(format!("{name:?} is a dense tensor, not a table")))
    }

    /// Opens a dense tensor that exists.
    pub fn open_tensor(&self, name: &str) -> Result<DenseTensor> {
        DenseTensor::new(self.session.catalog.open(&self.session, name)?)
    }

    /// The definitions of all tables and tensors, in order of creation.
    pub fn list_tables(&self) -> Result<Vec<TableSpec>> {
        self.session.ask_first(&Control::List)
    }

    /// Deletes a table or tensor. Every client's handles to it then fail.
    pub fn drop_table(&self, name: &str) -> Result<()> {
        self.session.catalog.drop_table(&self.session, name)
    }

    /// Pulls from several tables in one round trip, each into its buffer. No load comes between any two rows.
    pub fn pull_many(&self, pulls: &[Pull<'_>], outs: &mut [&mut [f32]]) -> Result<()> {
        crate::pull::pull(&self.session, pulls, outs, 0)
    }

    /// Starts a [`pull_many`](Self::pull_many).
    pub fn pull_many_async(&self, pulls: &[Pull<'_>]) -> Result<PendingPull> {
        crate::pull::pull_async(&self.session, pulls, 0)
    }

    /// Pushes to several tables, in one request to each server. A server takes all or none.
    pub fn push_many(&self, pushes: &[Push<'_>]) -> Result<()> {
        crate::push::start_push(&self.session, pushes, 0, true)?.wait()
    }

    /// Starts a [`push_many`](Self::push_many). The gradients are copied before it returns.
    pub fn push_many_async(&self, pushes: &[Push<'_>]) -> Result<PendingPush> {
        crate::push::start_push(&self.session, pushes, 0, false)
    }

    /// Pushes a training step's gradients, and returns while the servers apply them, table by table. A pull
    /// then waits only for the table that it is at.
    ///
    /// Gradients that cannot be pushed are refused at once, and none is sent. A server takes or refuses
    /// each table's whole. Its refusal is reported by this client's next pull, push, flush, barrier or save,
    /// or by [`close`](Self::close).
    pub fn push_streamed(&self, pushes: &[Push<'_>]) -> Result<()> {
        crate::push::stream(&self.session, pushes)
    }

    /// Waits until the servers have applied or staged the [streamed](Self::push_streamed) pushes so far, and
    /// reports their failure.
    pub fn wait_for_streamed(&self) -> Result<()> {
        self.session.finish_streams()
    }

    /// Waits until every worker that has not left has called this. By then the servers have all
    /// their earlier pushes.
    ///
    /// A call that times out or is interrupted still counts as this worker's arrival. The next call
    /// waits for the same barrier. So it is after a [`Deadlock`](crate::ErrorKind::Deadlock).
    pub fn barrier(&self) -> Result<()> {
        self.session.exchange.check_origin()?;
        let mut generations = self.session.barriers.lock();
        self.session.finish_streams()?;
        crate::order::await_confirmations(&self.session)?;
        let mut call = crate::recycle::Recycled::<Call>::new();
        for (server, &generation) in self.session.all().zip(&*generations) {
            call.add_control([server], &Control::Barrier { generation });
        }
        let waited = self.session.exchange.run(call, &mut |_, _| Ok(()));
        if waited.is_err() && self.rank().is_some() {
            let notice = Call::control(self.session.all(), &Control::StopWaiting);
            self.session.exchange.notify(notice);
        }
        waited?;
        self.session.is_out_of_rounds.store(false, SeqCst);
        generations
            .iter_mut()
            .for_each(|generation| *generation += 1);
        Ok(())
    }

    /// Takes this worker out of all rounds until the next barrier, so that workers with more
    /// batches can finish. It first waits for this client's pulls that are in flight.
    pub fn finish_rounds(&self) -> Result<()> {
        crate::order::finish_rounds(&self.session)
    }

    /// Adds to the global step, and returns it. The global step is the sum over all clients:
    /// N workers that each add 1 a batch advance it by N a batch.
    pub fn advance_step(&self, by: u64) -> Result<u64> {
        let clocks: Vec<Clock> = self.session.ask_all(&Control::AdvanceStep { by })?;
        Ok(clocks[0].step)
    }

    /// The global step.
    pub fn step(&self) -> Result<u64> {
        Ok(self
            .session
            .ask_first::<Clock>(&Control::AdvanceStep { by: 0 })?
            .step)
    }

    /// The schedule's multiplier at the global step, or 1 without a schedule.
    pub fn rate(&self) -> Result<f64> {
        Ok(self
            .session
            .ask_first::<Clock>(&Control::AdvanceStep { by: 0 })?
            .rate)
    }

    /// Sets the schedule that scales the learning rate of [scheduled](TableOptions::scheduled)
    /// tables, on every server.
    pub fn set_schedule(&self, schedule: &Schedule) -> Result<()> {
        schedule.validate()?;
        change::make(
            &self.session,
            Change::SetSchedule {
                schedule: schedule.clone(),
            },
        )
    }

    /// Sets the optimizer of all tables, present and future, that have none of their own.
    pub fn set_default_optimizer(&self, optimizer: &Optimizer) -> Result<()> {
        optimizer.validate()?;
        change::make(
            &self.session,
            Change::SetOptimizer {
                table: None,
                optimizer: optimizer.clone(),
            },
        )
    }

    /// Each server's state. Of a cluster, that of the servers which lead shards now.
    pub fn server_stats(&self) -> Result<Vec<ServerStats>> {
        let mut stats = Vec::<ServerStats>::new();
        let address = |stats: &ServerStats| Some(stats.cluster.as_ref()?.address.clone());
        for share in self.session.ask_all(&Control::Stats { table: None })? {
            let own = address(&share);
            match own.and_then(|own| {
                stats
                    .iter_mut()
                    .find(|it| address(it).as_ref() == Some(&own))
            }) {
                Some(server) => server.add_shard(share),
                None => stats.push(share),
            }
        }
        crate::table::add_partial_updates(
            stats
                .iter_mut()
                .flat_map(|server| &mut server.tables)
                .collect(),
        );
        Ok(stats)
    }

    /// This client's own counters.
    pub fn stats(&self) -> ClientStats {
        self.session.exchange.counters.snapshot()
    }

    pub(crate) fn check_dropped_pushes(&self) -> Result<()> {
        self.session.check_dropped_pushes()
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client")
            .field("servers", &self.servers())
            .field("rank", &self.rank())
            .finish_non_exhaustive()
    }
}

impl StatsSource for ClientConfig {
    fn stats_of(&self, address: &str) -> Result<ServerStats> {
        Session::visit(address, self)?.ask_first(&Control::Stats { table: None })
    }
}
