//! The client: connecting, opening tables, calls on several tables, and the job's verbs.
#![allow(clippy::too_many_arguments, reason = "they are keyword arguments")]

use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyList;
use sparsewire::{ClientConfig, ErrorKind, Evict};
use sparsewire_transport::goodbye::Goodbye;

use crate::array::Output;
use crate::batch::{Gradient, Selection, Zeros};
use crate::dense::DenseTensor;
use crate::error::{Failure, Result};
use crate::future::{Future, Pending};
use crate::lifetime::End;
use crate::settings::{self, checkpoint_options, table_options, to_python, unsigned};
use crate::table::Table;
use crate::{lifetime, server, wait};

/// How long a client that was never closed may hold up the exit.
const PARTING_LIMIT: Duration = Duration::from_secs(5);

/// Connects to a server, or to a list of them in the order that every client uses.
///
/// With no `address` it joins the job that `sparsewire launch`, `torchrun` or the `SPARSEWIRE_*`
/// variables describe. `transport` lists what to try, such as "shm" or "rdma,tcp". `timeout` is the
/// deadline of a request in seconds, and `round_timeout` that of a wait for other workers. A
/// `rank` makes the client a worker, which counts in rounds and barriers. `mapped_reads=False`
/// sends every pull to the server, even on its host.
#[pyfunction]
#[pyo3(signature = (
    address=None, *, transport=None, timeout=None, rank=None, workers=None, token=None,
    round_timeout=None, mapped_reads=true,
))]
pub fn connect<'py>(
    py: Python<'py>,
    address: Option<&Bound<'py, PyAny>>,
    transport: Option<&Bound<'py, PyAny>>,
    timeout: Option<f64>,
    rank: Option<i128>,
    workers: Option<i128>,
    token: Option<String>,
    round_timeout: Option<f64>,
    mapped_reads: bool,
) -> Result<Bound<'py, Client>> {
    let mut config = ClientConfig::from_env()?
        .transport(settings::transport_config(transport, token, timeout)?)
        .mapped_reads(mapped_reads)
        .interrupt(wait::is_interrupted);
    if let Some(rank) = rank {
        config = config.rank(unsigned("rank", rank)?);
    }
    if let Some(workers) = workers {
        config = config.workers(unsigned("workers", workers)?);
    }
    if let Some(seconds) = round_timeout {
        config = config.round_timeout(settings::deadline("round_timeout", seconds)?);
    }
    let Some(address) = address else {
        let command = server::own_command(py)?;
        return Client::start(py, move || {
            sparsewire_server::job::connect(&config, &command)
        });
    };
    let config = config.servers(settings::names(address, "address")?);
    Client::start(py, move || sparsewire::Client::connect(&config))
}

/// A connection to the servers, from `connect`. Threads may share it.
///
/// As a context manager it closes at the end of the block, or aborts if the block raises.
#[pyclass(frozen, weakref, module = "sparsewire")]
pub struct Client {
    pub inner: sparsewire::Client,
}

impl Client {
    /// Connects on another thread, because a handshake cannot be interrupted.
    pub fn start(
        py: Python<'_>,
        connect: impl FnOnce() -> sparsewire::Result<sparsewire::Client> + Send + 'static,
    ) -> Result<Bound<'_, Self>> {
        let inner = wait::on_thread(py, connect, |late| _ = late.inspect(|it| it.abort()))??;
        let theirs = inner.clone();
        let client = Bound::new(py, Self { inner })?;
        watch(&client, theirs)?;
        Ok(client)
    }
}

/// Sees to the end of a client that its program does not close.
fn watch(owner: &Bound<'_, PyAny>, client: sparsewire::Client) -> Result<()> {
    if client.rank().is_none() {
        return lifetime::watch(owner, move |end| leave(&client, end != End::Failed));
    }
    let theirs = client.clone();
    let goodbye = Goodbye::new(client.servers(), move |clean| {
        leave(&theirs, clean).map_err(|failure| failure.message())
    });
    lifetime::watch(owner, move |end| {
        let delivered = match end {
            End::Failed => Ok(()),
            _ => wait::within(PARTING_LIMIT, || client.deliver()),
        };
        match delivered {
            Err(error) if error.kind() == ErrorKind::Closed => {
                goodbye.say(false);
                Ok(())
            }
            _ => {
                end.schedule(goodbye);
                delivered.map_err(|error| explain_parting(&client, error))
            }
        }
    })
}

fn leave(client: &sparsewire::Client, clean: bool) -> Result<()> {
    if !clean {
        client.abort();
        return Ok(());
    }
    wait::within(PARTING_LIMIT, || client.close()).map_err(|error| explain_parting(client, error))
}

/// Tells the end of [`PARTING_LIMIT`] from a signal.
fn explain_parting(client: &sparsewire::Client, error: sparsewire::Error) -> Failure {
    if error.kind() != ErrorKind::Interrupted {
        return error.into();
    }
    if let Some(raised) = wait::take_interruption() {
        return raised.into();
    }
    let servers = client.servers().join(", ");
    let message = format!("no answer to the goodbye from {servers} in {PARTING_LIMIT:?}");
    Failure::new("TimedOutError", message)
}

#[pymethods]
impl Client {
    /// This worker's rank, or None if the client is not a worker.
    #[getter]
    fn rank(&self) -> Option<u32> {
        self.inner.rank()
    }

    /// Whether its writes are refused: it has the read token, or its server is a follower.
    #[getter]
    fn read_only(&self) -> bool {
        self.inner.is_read_only()
    }

    /// The number of workers in the job, or None if the servers do not know it.
    #[getter]
    fn num_workers(&self) -> Option<u32> {
        self.inner.num_workers()
    }

    /// How many seconds it waits for other workers, in a round or at a barrier.
    #[getter]
    fn round_timeout(&self) -> f64 {
        self.inner.round_timeout().as_secs_f64()
    }

    /// The servers' addresses.
    #[getter]
    fn servers(&self) -> Vec<String> {
        self.inner.servers().to_vec()
    }

    /// The transport that was chosen for each server.
    #[getter]
    fn transports(&self) -> Vec<String> {
        self.inner.transports().to_vec()
    }

    /// Creates or opens a table with a row of `dim` values for any 64-bit key.
    ///
    /// `mode="async"` applies each push on arrival. `mode="sync"` takes one push from every worker,
    /// combines them by `reduce` ("mean" or "sum") and makes one step. With `scheduled`, the
    /// schedule scales the learning rate. With `admit_at=n`, a key gets its row at its nth push.
    ///
    /// `dtype="bfloat16"` or `"float16"` stores rows in 16 bits, and `grad_dtype="bfloat16"` sends gradients so.
    /// With `max_rows`, rows are evicted by `evict` ("lru" or "lfu"). With `ttl`, a row goes once it has not
    /// been written for so many seconds.
    #[pyo3(signature = (
        name, dim, optimizer=None, init=None, *, mode="async", reduce="mean", scheduled=false,
        admit_at=None, dtype=None, grad_dtype=None, max_rows=None, evict="lru", ttl=None,
    ))]
    fn sparse_table(
        this: &Bound<'_, Self>,
        name: &str,
        dim: i128,
        optimizer: Option<&Bound<'_, PyAny>>,
        init: Option<&Bound<'_, PyAny>>,
        mode: &str,
        reduce: &str,
        scheduled: bool,
        admit_at: Option<i128>,
        dtype: Option<&Bound<'_, PyAny>>,
        grad_dtype: Option<&Bound<'_, PyAny>>,
        max_rows: Option<i128>,
        evict: &str,
        ttl: Option<f64>,
    ) -> Result<Table> {
        let mut options = table_options(optimizer, init, mode, reduce, scheduled)?;
        options.admit_at = admit_at.map(|nth| unsigned("admit_at", nth)).transpose()?;
        (options.dtype, options.grad_dtype) =
            (settings::dtype(dtype)?, settings::dtype(grad_dtype)?);
        options.max_rows = max_rows
            .map(|rows| unsigned("max_rows", rows))
            .transpose()?;
        options.evict =
            settings::choice("evict", evict, &[("lru", Evict::Lru), ("lfu", Evict::Lfu)])?;
        if let Some(seconds) = ttl {
            options = options.ttl(settings::deadline("ttl", seconds)?);
        }
        let (client, dim) = (&this.get().inner, unsigned("dim", dim)?);
        Ok(Table {
            inner: this
                .py()
                .detach(|| client.sparse_table(name, dim, &options))?,
            client: this.clone().unbind(),
        })
    }

    /// Creates or opens a table with a row for each id in `range(rows)`; see `sparse_table`.
    #[pyo3(signature = (
        name, rows, dim, optimizer=None, init=None, *, mode="async", reduce="mean", scheduled=false,
        dtype=None, grad_dtype=None,
    ))]
    fn bounded_table(
        this: &Bound<'_, Self>,
        name: &str,
        rows: i128,
        dim: i128,
        optimizer: Option<&Bound<'_, PyAny>>,
        init: Option<&Bound<'_, PyAny>>,
        mode: &str,
        reduce: &str,
        scheduled: bool,
        dtype: Option<&Bound<'_, PyAny>>,
        grad_dtype: Option<&Bound<'_, PyAny>>,
    ) -> Result<Table> {
        let options = table_options(optimizer, init, mode, reduce, scheduled)?
            .dtype(settings::dtype(dtype)?)
            .grad_dtype(settings::dtype(grad_dtype)?);
        let (client, rows, dim) = (
            &this.get().inner,
            unsigned("rows", rows)?,
            unsigned("dim", dim)?,
        );
        Ok(Table {
            inner: this
                .py()
                .detach(|| client.bounded_table(name, rows, dim, &options))?,
            client: this.clone().unbind(),
        })
    }

    /// Creates or opens a dense tensor; see `sparse_table`.
    #[pyo3(signature = (
        name, shape, optimizer=None, init=None, *, mode="async", reduce="mean", scheduled=false,
    ))]
    fn dense_tensor(
        this: &Bound<'_, Self>,
        name: &str,
        shape: &Bound<'_, PyAny>,
        optimizer: Option<&Bound<'_, PyAny>>,
        init: Option<&Bound<'_, PyAny>>,
        mode: &str,
        reduce: &str,
        scheduled: bool,
    ) -> Result<DenseTensor> {
        let options = table_options(optimizer, init, mode, reduce, scheduled)?;
        let axes = shape
            .extract()
            .map(|only: i128| vec![only])
            .or_else(|_| shape.extract());
        let axes = axes.map_err(|_| Failure::wrong_type("shape", "a tuple of integers", shape))?;
        let axes = axes.into_iter().map(|axis| unsigned("an axis", axis));
        let (client, shape) = (&this.get().inner, axes.collect::<Result<Vec<_>>>()?);
        Ok(DenseTensor {
            inner: this
                .py()
                .detach(|| client.dense_tensor(name, &shape, &options))?,
            client: this.clone().unbind(),
        })
    }

    /// Opens a sparse or bounded table that exists.
    fn open_table(this: &Bound<'_, Self>, name: &str) -> Result<Table> {
        let client = &this.get().inner;
        Ok(Table {
            inner: this.py().detach(|| client.open_table(name))?,
            client: this.clone().unbind(),
        })
    }

    /// Opens a dense tensor that exists.
    fn open_tensor(this: &Bound<'_, Self>, name: &str) -> Result<DenseTensor> {
        let client = &this.get().inner;
        Ok(DenseTensor {
            inner: this.py().detach(|| client.open_tensor(name))?,
            client: this.clone().unbind(),
        })
    }

    /// The definitions of all tables and tensors, in order of creation.
    fn list_tables<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        to_python(py, &py.detach(|| self.inner.list_tables())?)
    }

    /// Deletes a table or tensor. Every client's handles to it then fail.
    fn drop_table(&self, py: Python<'_>, name: &str) -> Result<()> {
        Ok(py.detach(|| self.inner.drop_table(name))?)
    }

    /// Pulls from several tables in one round trip, and returns a list with the rows of each.
    ///
    /// A request is `(table, keys)`, or `(table, keys, bags)` for a pooled lookup. A dictionary
    /// `{table: keys}` will also do. `out` is a list of arrays to fill. `zeros_for_missing` is for
    /// all requests, or a list with an item for each. The rows are never from two checkpoints.
    #[pyo3(
        signature = (requests, out=None, *, zeros_for_missing=Zeros::All(false)),
        text_signature = "($self, requests, out=None, *, zeros_for_missing=False)"
    )]
    fn pull_many<'py>(
        &self,
        py: Python<'py>,
        requests: &Bound<'py, PyAny>,
        out: Option<Vec<Bound<'py, PyAny>>>,
        zeros_for_missing: Zeros,
    ) -> Result<Bound<'py, PyList>> {
        let selections = Selection::parse_all(requests)?;
        if let Some(out) = out.as_ref().filter(|out| out.len() != selections.len()) {
            let (expected, got) = (selections.len(), out.len());
            let message = format!("expected {expected} arrays in out, one a request, got {got}");
            return Err(Failure::invalid(message));
        }
        let mut outs: Vec<Output<'py>> = Vec::with_capacity(selections.len());
        for (index, selection) in selections.iter().enumerate() {
            let in_use = selections.iter().flat_map(Selection::spans);
            let in_use = in_use.chain(outs.iter().map(Output::span));
            outs.push(selection.output(out.as_ref().map(|out| &out[index]), in_use)?);
        }
        let pulls = Selection::pulls(&selections, &zeros_for_missing)?;
        let mut rows: Vec<_> = outs.iter_mut().map(Output::values).collect();
        py.detach(|| self.inner.pull_many(&pulls, &mut rows))?;
        Ok(PyList::new(py, outs.into_iter().map(Output::into_object))?)
    }

    /// Starts a `pull_many`, and returns its future.
    #[pyo3(
        signature = (requests, *, zeros_for_missing=Zeros::All(false)),
        text_signature = "($self, requests, *, zeros_for_missing=False)"
    )]
    fn pull_many_async(
        this: &Bound<'_, Self>,
        requests: &Bound<'_, PyAny>,
        zeros_for_missing: Zeros,
    ) -> Result<Future> {
        let (client, selections) = (&this.get().inner, Selection::parse_all(requests)?);
        let pulls = Selection::pulls(&selections, &zeros_for_missing)?;
        let pull = this.py().detach(|| client.pull_many_async(&pulls))?;
        let shapes = selections.iter().map(Selection::result_shape).collect();
        Ok(Future::new(this, Pending::ManyRows(pull, shapes)))
    }

    /// Pushes to several tables in one round trip. Each server takes all of it or none.
    ///
    /// A request is `(table, keys, grads)`, or `(table, keys, grads, bags)` with one gradient for
    /// each bag. A table may appear once. `(table, None, None)` says that it has no gradient: an
    /// asynchronous table stays as it is, and a round in which no worker has one is no step.
    ///
    /// `lr` has, for each request, a learning rate for this step or None for the table's own.
    #[pyo3(signature = (requests, *, lr=None))]
    fn push_many(
        &self,
        py: Python<'_>,
        requests: &Bound<'_, PyAny>,
        lr: Option<Vec<Option<f64>>>,
    ) -> Result<()> {
        let updates = Gradient::parse_all(requests, lr)?;
        let pushes: Vec<_> = updates.iter().map(Gradient::push).collect();
        Ok(py.detach(|| self.inner.push_many(&pushes))?)
    }

    /// Starts a `push_many`, and returns its future. The arguments are copied before it returns.
    #[pyo3(signature = (requests, *, lr=None))]
    fn push_many_async(
        this: &Bound<'_, Self>,
        requests: &Bound<'_, PyAny>,
        lr: Option<Vec<Option<f64>>>,
    ) -> Result<Future> {
        let (client, updates) = (&this.get().inner, Gradient::parse_all(requests, lr)?);
        let pushes: Vec<_> = updates.iter().map(Gradient::push).collect();
        let push = this.py().detach(|| client.push_many_async(&pushes))?;
        Ok(Future::new(this, Pending::Push(push)))
    }

    /// Like `push_many`, but returns while the servers apply the gradients, table by table.
    ///
    /// Gradients that cannot be pushed are refused at once, and none is sent. A server takes or refuses
    /// each table's whole, and the next pull, push, `flush`, `barrier`, `save` or `close` raises that.
    #[pyo3(signature = (requests, *, lr=None))]
    fn push_streamed(
        &self,
        py: Python<'_>,
        requests: &Bound<'_, PyAny>,
        lr: Option<Vec<Option<f64>>>,
    ) -> Result<()> {
        let updates = Gradient::parse_all(requests, lr)?;
        let pushes: Vec<_> = updates.iter().map(Gradient::push).collect();
        Ok(py.detach(|| self.inner.push_streamed(&pushes))?)
    }

    /// Waits until the servers have applied or staged the streamed pushes so far, and raises their failure.
    fn wait_for_streamed(&self, py: Python<'_>) -> Result<()> {
        Ok(py.detach(|| self.inner.wait_for_streamed())?)
    }

    /// Saves the tables, their optimizer state and the global step under `name`, in the servers'
    /// checkpoint directory. One client calls this, and the others may go on training.
    ///
    /// `tables` selects some by name. `progress(done_bytes, total_bytes)` is called as it goes.
    /// With `base`, the name of an earlier checkpoint, it writes only what has changed since. The
    /// result loads like any other, whatever becomes of its base.
    #[pyo3(signature = (name, tables=None, *, base=None, progress=None))]
    fn save(
        &self,
        py: Python<'_>,
        name: &str,
        tables: Option<&Bound<'_, PyAny>>,
        base: Option<String>,
        progress: Option<Py<PyAny>>,
    ) -> Result<()> {
        let mut options = checkpoint_options(tables, progress)?;
        if let Some(base) = base {
            options = options.base(base);
        }
        py.detach(|| self.inner.save_with(name, options))?;
        wait::take_interruption().map_or(Ok(()), |raised| Err(raised.into()))
    }

    /// Loads a checkpoint that any number of servers saved; see `save`. Its tables are created or
    /// replaced, and every client's handles stay valid. A damaged checkpoint changes nothing.
    ///
    /// With `keep_modes`, tables that exist keep their `mode` and `reduce`.
    #[pyo3(signature = (name, tables=None, *, progress=None, keep_modes=false))]
    fn load(
        &self,
        py: Python<'_>,
        name: &str,
        tables: Option<&Bound<'_, PyAny>>,
        progress: Option<Py<PyAny>>,
        keep_modes: bool,
    ) -> Result<()> {
        let options = checkpoint_options(tables, progress)?.keep_modes(keep_modes);
        py.detach(|| self.inner.load_with(name, options))?;
        wait::take_interruption().map_or(Ok(()), |raised| Err(raised.into()))
    }

    /// The checkpoints in the servers' directory, the oldest first. Each has its "name", an "id"
    /// that tells it from any other, "saved_at_ms", the global "step" and its size in "bytes".
    fn list_checkpoints<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        to_python(py, &py.detach(|| self.inner.list_checkpoints())?)
    }

    /// The checkpoint that the servers have loaded last, or that a follower serves, or None.
    fn loaded_checkpoint<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        to_python(py, &py.detach(|| self.inner.loaded_checkpoint())?)
    }

    /// Waits until every worker that has not left has called this.
    fn barrier(&self, py: Python<'_>) -> Result<()> {
        Ok(py.detach(|| self.inner.barrier())?)
    }

    /// Takes this worker out of all rounds until the next barrier, so that workers with more
    /// batches can finish.
    fn finish_rounds(&self, py: Python<'_>) -> Result<()> {
        Ok(py.detach(|| self.inner.finish_rounds())?)
    }

    /// Adds to the global step, which is the sum over all clients, and returns it.
    #[pyo3(signature = (by=1))]
    fn advance_step(&self, py: Python<'_>, by: i128) -> Result<u64> {
        let by = unsigned("by", by)?;
        Ok(py.detach(|| self.inner.advance_step(by))?)
    }

    /// The global step.
    fn step(&self, py: Python<'_>) -> Result<u64> {
        Ok(py.detach(|| self.inner.step())?)
    }

    /// The schedule's multiplier at the global step, or 1 without a schedule.
    fn rate(&self, py: Python<'_>) -> Result<f64> {
        Ok(py.detach(|| self.inner.rate())?)
    }

    /// Sets the schedule that scales the learning rate of tables made with `scheduled=True`.
    fn set_schedule(&self, py: Python<'_>, schedule: &Bound<'_, PyAny>) -> Result<()> {
        let schedule = settings::read(schedule, "schedule", "Schedule")?;
        Ok(py.detach(|| self.inner.set_schedule(&schedule))?)
    }

    /// Sets the optimizer of all tables, present and future, that have none of their own.
    fn set_default_optimizer(&self, py: Python<'_>, optimizer: &Bound<'_, PyAny>) -> Result<()> {
        let optimizer = settings::optimizer(optimizer)?;
        Ok(py.detach(|| self.inner.set_default_optimizer(&optimizer))?)
    }

    /// This client's own counters.
    fn stats<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        to_python(py, &self.inner.stats())
    }

    /// Each server's state.
    fn server_stats<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyAny>> {
        to_python(py, &py.detach(|| self.inner.server_stats())?)
    }

    /// Connects again, and returns this client: the way on after `ServerRestartedError` or
    /// `OutcomeUnknownError`. Tables and the models that use them stay valid. If a server has
    /// restarted, each works again once it has been loaded or created.
    fn reconnect(this: Bound<'_, Self>) -> Result<Bound<'_, Self>> {
        let client = this.get().inner.clone();
        wait::on_thread(this.py(), move || client.reconnect(), drop)??;
        Ok(this)
    }

    /// Delivers what is queued and leaves cleanly: rounds and barriers go on without this worker.
    /// It raises the error of any push whose future was dropped. Closing again does nothing.
    fn close(&self, py: Python<'_>) -> Result<()> {
        Ok(py.detach(|| self.inner.close())?)
    }

    /// Leaves without a goodbye, so that the other workers get `WorkerDiedError`.
    fn abort(&self, py: Python<'_>) {
        py.detach(|| self.inner.abort());
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (_kind, exception, _traceback, /))]
    fn __exit__(
        &self,
        _kind: &Bound<'_, PyAny>,
        exception: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) -> Result<()> {
        if lifetime::is_clean(exception)? {
            return self.close(exception.py());
        }
        self.abort(exception.py());
        Ok(())
    }

    fn __repr__(&self) -> String {
        let rank = self
            .inner
            .rank()
            .map_or("None".into(), |rank| rank.to_string());
        format!("Client(servers={:?}, rank={rank})", self.inner.servers())
    }
}
