//! The handle to a sparse or bounded table.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use crate::call::Call;
use crate::limits::MAX_STAGED;
use crate::state::TableState;
use crate::{Bags, Error, Optimizer, Result, ServerStats, TableSpec, TableStats};
use crate::{PendingPull, PendingPush, Pull, Push, Session};
use sparsewire_protocol::{Change, Control, Op, Opened, ServerId, TableId, take_array};

/// Rows by key, which are read and written as `f32`. Handles are cheap to clone, and threads may share one.
///
/// Keys may come in any order and more than once. Buffers hold one row after another.
///
/// ```no_run
/// # use sparsewire::*;
/// # let client = Client::connect(&ClientConfig::from_env()?)?;
/// let items = client.sparse_table("items", 2, &TableOptions::new(Optimizer::sgd(0.5)))?;
/// items.push(&[9, 4, 9], &[1.0, 1.0, 0.0, 2.0, 1.0, 1.0])?;
///
/// let mut sum = [0.0; 2];
/// items.lookup(&[4, 9], Bags::new(&[0], Pooling::Sum), &mut sum)?;
/// assert_eq!(sum, [-1.0, -2.0]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct Table {
    pub(crate) session: Arc<Session>,
    pub(crate) state: Arc<TableState>,
    pub(crate) priority: i32,
}

/// Which rows [`Table::shrink`] drops: those that meet either condition.
#[derive(Clone, Copy, Debug, Default)]
pub struct Shrink {
    idle_steps: Option<u32>,
    min_pushes: Option<u32>,
}

impl Shrink {
    /// Rows not written while the [global step](crate::Client::advance_step) rose by `steps`.
    pub fn idle_for(self, steps: u32) -> Self {
        Self {
            idle_steps: Some(steps),
            ..self
        }
    }

    /// Rows pushed fewer than `pushes` times.
    pub fn pushed_fewer_than(self, pushes: u32) -> Self {
        Self {
            min_pushes: Some(pushes),
            ..self
        }
    }
}

impl Table {
    /// The table's name.
    pub fn name(&self) -> &str {
        &self.state.spec.name
    }

    /// Values in a row.
    pub fn dim(&self) -> usize {
        self.state.dim
    }

    /// The definition, as it was when this client first opened the table.
    pub fn spec(&self) -> &TableSpec {
        &self.state.spec
    }

    /// A handle whose pulls and pushes overtake this client's queued ones of lower priority for
    /// other tables. The default is 0.
    pub fn with_priority(&self, priority: i32) -> Self {
        Self {
            priority,
            ..self.clone()
        }
    }

    /// Reads the rows of `keys`. A key without a row gives its initial value, and gets no row.
    /// The result includes this client's earlier pushes; for a synchronous table, their rounds.
    pub fn pull(&self, keys: &[u64], out: &mut [f32]) -> Result<()> {
        if self.try_pull(keys, out) {
            return Ok(());
        }
        crate::pull::pull(
            &self.session,
            &[Pull::new(self, keys)],
            &mut [out],
            self.priority,
        )
    }

    /// A [`pull`](Self::pull) that never waits. If it returns false, `out` holds nothing of use.
    #[inline]
    pub fn try_pull(&self, keys: &[u64], out: &mut [f32]) -> bool {
        crate::mapped::pull_at_once(&self.session, &self.state, keys, out)
    }

    /// Writes the values that the rows of `keys` have before they are first written.
    pub fn initial(&self, keys: &[u64], out: &mut [f32]) -> Result<()> {
        let (dim, got) = (self.dim(), out.len());
        if got != keys.len() * dim {
            let message = format!(
                "expected room for {} rows of {dim} values, got {got}",
                keys.len()
            );
            return Err(Error::invalid(message));
        }
        let init = self.describe()?.spec.options.init;
        keys.iter()
            .zip(out.chunks_exact_mut(dim))
            .for_each(|(&key, row)| init.fill(key, row));
        (out.chunks_exact_mut(dim)).for_each(|row| self.spec().options.dtype.round(row));
        Ok(())
    }

    /// Starts a [`pull`](Self::pull).
    pub fn pull_async(&self, keys: &[u64]) -> Result<PendingPull> {
        crate::pull::pull_async(&self.session, &[Pull::new(self, keys)], self.priority)
    }

    /// Reads one pooled row for each bag.
    pub fn lookup(&self, keys: &[u64], bags: Bags<'_>, out: &mut [f32]) -> Result<()> {
        crate::pull::pull(
            &self.session,
            &[Pull::new(self, keys).bags(bags)],
            &mut [out],
            self.priority,
        )
    }

    /// Sums the gradients of equal keys, and takes one optimizer step. It returns when every
    /// server has applied the push or, for a synchronous table, staged it.
    pub fn push(&self, keys: &[u64], grads: &[f32]) -> Result<()> {
        crate::push::start_push(
            &self.session,
            &[Push::new(self, keys, grads)],
            self.priority,
            true,
        )?
        .wait()
    }

    /// Starts a [`push`](Self::push). The gradients are copied before it returns.
    pub fn push_async(&self, keys: &[u64], grads: &[f32]) -> Result<PendingPush> {
        crate::push::start_push(
            &self.session,
            &[Push::new(self, keys, grads)],
            self.priority,
            false,
        )
    }

    /// Pushes the gradient of a [`lookup`](Self::lookup): one row of `grads` for each bag.
    pub fn push_pooled(&self, keys: &[u64], bags: Bags<'_>, grads: &[f32]) -> Result<()> {
        crate::push::start_push(
            &self.session,
            &[Push::new(self, keys, grads).bags(bags)],
            self.priority,
            true,
        )?
        .wait()
    }

    /// Overwrites rows at once, outside any round. The last of equal keys wins, and a row that
    /// exists keeps its optimizer state.
    pub fn assign(&self, keys: &[u64], rows: &[f32]) -> Result<()> {
        self.overwrite(Push::new(self, keys, rows))
    }

    /// Like [`assign`](Self::assign), and overwrites the rows' optimizer state too, with what
    /// [`Scan::with_state`] gives.
    pub fn assign_with_state(&self, keys: &[u64], rows: &[f32], state: &[f32]) -> Result<()> {
        self.overwrite(Push::new(self, keys, rows).state(state))
    }

    /// Sets the optimizer's step count, which [`TableStats::updates`] reads.
    pub fn set_updates(&self, updates: u64) -> Result<()> {
        self.tell_all(|table| Control::SetUpdates { table, updates })
    }

    fn overwrite(&self, rows: Push<'_>) -> Result<()> {
        let call = crate::push::encode_write(&self.session, Op::Assign, &[rows], 0)?;
        self.session
            .exchange
            .run(call, &mut |_, _| Ok(()))
            .map(drop)
    }

    /// Runs `assign` unless a client has initialised the table, and returns whether it did.
    pub(crate) fn init_with(&self, assign: impl FnOnce() -> Result<()>) -> Result<bool> {
        self.session.exchange.check_origin()?;
        self.bind()?;
        let (_initialising, table) = (self.state.initialising.lock(), self.state.id());
        let claimed = self
            .session
            .ask_first::<bool>(&Control::ClaimInit { table });
        if let Ok(false) = claimed {
            return Ok(false);
        }
        // Also after an interrupted claim, which the server may yet grant.
        let assigned = claimed.and_then(|_| assign());
        let ended = self.session.tell(
            [ServerId::FIRST],
            &Control::EndInit {
                table,
                done: assigned.is_ok(),
            },
        );
        assigned.and(ended).map(|()| true)
    }

    /// Deletes rows of a sparse table, and returns how many there were.
    pub fn remove(&self, keys: &[u64]) -> Result<u64> {
        let call =
            crate::push::encode_write(&self.session, Op::Remove, &[Push::new(self, keys, &[])], 0)?;
        let mut removed = 0u64;
        self.session.exchange.run(call, &mut |_, mut body| {
            take_array(&mut body, 1).map(|count| removed = removed.saturating_add(count[0]))
        })?;
        Ok(removed)
    }

    /// The number of rows.
    pub fn len(&self) -> Result<u64> {
        Ok(self.stats()?.iter().map(|share| share.rows).sum())
    }

    /// Whether there are no rows.
    pub fn is_empty(&self) -> Result<bool> {
        Ok(self.len()? == 0)
    }

    /// Each server's share of the table.
    pub fn stats(&self) -> Result<Vec<TableStats>> {
        let stats: Vec<ServerStats> =
            self.ask_all(|table| Control::Stats { table: Some(table) })?;
        let mut shares = Vec::from_iter(stats.into_iter().flat_map(|server| server.tables));
        add_partial_updates(shares.iter_mut().collect());
        Ok(shares)
    }

    /// Waits until this client's earlier pushes to the table are applied. It also reports the
    /// failure of any push of this client whose handle was dropped.
    pub fn flush(&self) -> Result<()> {
        self.bind()?;
        let settled = crate::order::settle(&self.session, [&self.state].into_iter(), self.priority);
        self.session.check_streams().and(settled)?;
        self.session.check_dropped_pushes()
    }

    /// Whether a push would go ahead without waiting for other workers.
    pub fn is_ready_for_push(&self) -> Result<bool> {
        // A push waits for earlier pulls, and those for every round so far.
        let allowed = if self.state.reads.load(SeqCst) > 0 {
            1
        } else {
            MAX_STAGED as u64
        };
        Ok(self.state.unapplied() < allowed || self.unapplied()? < allowed)
    }

    /// Whether a pull would go ahead without waiting for other workers.
    pub fn is_ready_for_pull(&self) -> Result<bool> {
        Ok(self.state.unapplied() == 0 || self.unapplied()? == 0)
    }

    fn unapplied(&self) -> Result<u64> {
        Ok(self
            .ask_all(|table| Control::Unapplied { table })?
            .into_iter()
            .max()
            .unwrap_or(0))
    }

    /// Returns every row to its initial value, with new optimizer state. Staged pushes are
    /// discarded, and a failed synchronous table works again.
    pub fn clear(&self) -> Result<()> {
        self.change(|table| Change::Clear { table })
    }

    /// Drops idle or rare rows of a sparse table, and returns how many. Any table can then use their memory.
    /// Asking for idle rows is an error while the global step has never been advanced.
    pub fn shrink(&self, which: Shrink) -> Result<u64> {
        let Shrink {
            idle_steps,
            min_pushes,
        } = which;
        if idle_steps.is_none() && min_pushes.is_none() {
            return Err(Error::invalid(
                "shrinking needs a number of idle steps or of pushes",
            ));
        }
        Ok(self
            .ask_all::<u64>(|table| Control::Shrink {
                table,
                idle_steps,
                min_pushes,
            })?
            .iter()
            .sum())
    }

    /// Streams all rows, in no particular order. A row that exists throughout comes exactly once.
    pub fn scan(&self) -> Scan {
        Scan {
            table: self.clone(),
            server: 0,
            cursor: 0,
            with_state: false,
        }
    }

    /// The table's own optimizer, as it is now.
    pub fn optimizer(&self) -> Result<Option<Optimizer>> {
        Ok(self.describe()?.spec.options.optimizer)
    }

    /// The largest gradient that the optimizer takes.
    pub(crate) fn max_gradient(&self) -> Result<f32> {
        Ok(self.describe()?.max_gradient)
    }

    fn describe(&self) -> Result<Opened> {
        self.bind()?;
        let table = self.state.id();
        self.session
            .ask_first(&Control::Describe { table })
            .inspect(|described| self.state.note_rule(described))
    }

    /// Whether a push has to visit the servers that it has no keys for.
    pub(crate) fn needs_every_push(&self) -> Result<bool> {
        match self.state.needs_every_push() {
            _ if self.spec().is_sync() => Ok(true),
            Some(known) => Ok(known),
            None => Ok(self.describe()?.needs_every_push),
        }
    }

    /// Changes the optimizer on every server. New hyper-parameters keep the state. Another kind
    /// of optimizer keeps only the weights, which the servers copy while they go on serving.
    ///
    /// All servers change at the same round of a synchronous table. To choose which, call this
    /// between two barriers.
    pub fn set_optimizer(&self, optimizer: &Optimizer) -> Result<()> {
        optimizer.validate()?;
        self.change(|table| Change::SetOptimizer {
            table: Some(table),
            optimizer: optimizer.clone(),
        })
    }

    /// Keeps the next request behind this client's earlier pushes, whose confirmations it could
    /// otherwise overtake.
    pub(crate) fn follow_pushes(&self) -> Result<()> {
        if self.spec().is_sync() && self.session.servers() > 1 {
            return crate::order::await_confirmations(&self.session);
        }
        Ok(())
    }

    fn ask_all<T: serde::de::DeserializeOwned>(
        &self,
        message: impl Fn(TableId) -> Control,
    ) -> Result<Vec<T>> {
        self.bind()?;
        self.follow_pushes()?;
        self.session.ask_all(&message(self.state.id()))
    }

    fn change(&self, change: impl Fn(TableId) -> Change) -> Result<()> {
        self.bind()?;
        crate::change::make(&self.session, change(self.state.id()))
    }

    fn tell_all(&self, message: impl Fn(TableId) -> Control) -> Result<()> {
        self.bind()?;
        self.follow_pushes()?;
        self.session.tell_all(&message(self.state.id()))
    }
}

/// Gives each share of a table the pushes that only other servers have counted.
pub(crate) fn add_partial_updates(mut shares: Vec<&mut TableStats>) {
    shares.sort_by(|a, b| a.name.cmp(&b.name));
    for table in shares.chunk_by_mut(|a, b| a.name == b.name) {
        let all = table
            .iter()
            .map(|share| share.partial_updates)
            .fold(0, u64::saturating_add);
        table.iter_mut().for_each(|share| {
            share.updates = share.updates.saturating_add(all - share.partial_updates)
        });
    }
}

impl fmt::Debug for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Table({:?}: {})", self.name(), self.spec())
    }
}

/// Some rows of a [`Scan`].
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct RowBatch {
    /// The keys.
    pub keys: Vec<u64>,
    /// One row for each key.
    pub rows: Vec<f32>,
    /// Each row's optimizer state, if it was [asked for](Scan::with_state).
    pub state: Vec<f32>,
}

/// A table's rows, in batches of about a megabyte. It ends after an error.
#[derive(Debug)]
pub struct Scan {
    table: Table,
    /// The servers that are done.
    server: usize,
    cursor: u64,
    with_state: bool,
}

impl Scan {
    /// Gives each row's optimizer state too.
    pub fn with_state(self) -> Self {
        Self {
            with_state: true,
            ..self
        }
    }

    fn fetch(&mut self) -> Result<RowBatch> {
        self.table.bind()?;
        self.table.follow_pushes()?;
        let Table { session, state, .. } = &self.table;
        let call = Call::control(
            [ServerId(self.server as u32)],
            &Control::Scan {
                table: state.id(),
                cursor: self.cursor,
                state: self.with_state,
            },
        );
        let mut batch = RowBatch::default();
        session.exchange.run(call, &mut |_, mut body| {
            let head: &[u64] = take_array(&mut body, 4)?;
            batch.keys = take_array(&mut body, head[2] as usize)?.to_vec();
            batch.rows = take_array(&mut body, batch.keys.len() * state.dim)?.to_vec();
            let state_len = batch.keys.len().saturating_mul(head[3] as usize);
            batch.state = take_array(&mut body, state_len)?.to_vec();
            (self.server, self.cursor) = if head[1] == 0 {
                (self.server + 1, 0)
            } else {
                (self.server, head[0])
            };
            Ok(())
        })?;
        Ok(batch)
    }
}

impl Iterator for Scan {
    type Item = Result<RowBatch>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.server < self.table.session.servers() {
            match self.fetch() {
                Ok(batch) if batch.keys.is_empty() => {}
                result => return Some(result.inspect_err(|_| self.server = usize::MAX)),
            }
        }
        None
    }
}
