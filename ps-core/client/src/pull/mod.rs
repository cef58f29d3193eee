//! Pulls and pooled lookups: from mapped memory where that is possible, and else by request.

mod part;
mod plan;
mod requests;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use self::plan::PullPlan;
pub(crate) use self::requests::piece_bytes;
use crate::exchange::Ticket;
use crate::recycle::Recycled;
use crate::state::TableState;
use crate::{Bags, Error, ErrorKind, Result};
use crate::{Session, Table};

/// One table's part of [`Client::pull_many`](crate::Client::pull_many).
#[derive(Clone, Copy, Debug)]
pub struct Pull<'a> {
    table: &'a Table,
    keys: &'a [u64],
    bags: Option<Bags<'a>>,
    zeros: bool,
}

impl<'a> Pull<'a> {
    /// One row for each key, in their order.
    pub fn new(table: &'a Table, keys: &'a [u64]) -> Self {
        Self {
            table,
            keys,
            bags: None,
            zeros: false,
        }
    }

    /// One pooled row for each bag instead.
    pub fn bags(self, bags: Bags<'a>) -> Self {
        let bags = Some(bags).filter(|bags| !bags.are_singletons(self.keys.len()));
        Self { bags, ..self }
    }

    /// Gives zeros, not the initial value, for a key that has no row.
    pub fn zeros_for_missing(self, zeros: bool) -> Self {
        Self { zeros, ..self }
    }

    /// The number of values in its result.
    pub fn output_len(&self) -> usize {
        self.bags.map_or(self.keys.len(), |bags| bags.len()) * self.table.dim()
    }
}

/// The servers' count of loads when rows were read. Rows of different counts may be from two checkpoints.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Loads {
    #[default]
    Unknown,
    One(u32),
    Mixed,
}

impl Loads {
    #[inline]
    pub fn add(&mut self, other: Self) {
        if *self == Self::Unknown {
            *self = other;
        } else if other != Self::Unknown && other != *self {
            *self = Self::Mixed;
        }
    }
}

/// The attempts at a pull that has met a load.
#[derive(Default)]
struct Retries {
    paused: Option<Duration>,
}

impl Retries {
    /// Precedes the next. Tables that the load has left alone are mapped again too, to learn its count.
    #[cold]
    fn pause(&mut self, session: &Session, pulls: &[Pull<'_>]) -> Result<()> {
        for pull in pulls {
            pull.table
                .state
                .locations
                .iter()
                .for_each(|it| it.store(None));
        }
        let timeout = session.exchange.config.transport.get_timeout();
        let Some(paused) = &mut self.paused else {
            self.paused = Some(Duration::ZERO);
            return Ok(());
        };
        if *paused >= timeout {
            let message = format!(
                "some servers have loaded a checkpoint, and others have not after {timeout:?}"
            );
            return Err(Error::new(ErrorKind::TimedOut, message));
        }
        let pause = (*paused / 4).clamp(Duration::from_micros(100), Duration::from_millis(100));
        *paused += pause;
        session.exchange.enter()?.pause(pause)
    }
}

fn check_outputs(
    expected: impl ExactSizeIterator<Item = (usize, usize)>,
    outs: &[&mut [f32]],
) -> Result<()> {
    if expected.len() != outs.len() {
        return Err(Error::invalid(format!(
            "expected {} output buffers, got {}",
            expected.len(),
            outs.len()
        )));
    }
    match expected.zip(outs).find(|((len, _), out)| *len != out.len()) {
        None => Ok(()),
        Some(((len, dim), out)) => Err(Error::invalid(format!(
            "expected room for {} rows of {dim} values, {len} in all, got {}",
            len / dim,
            out.len()
        ))),
    }
}

fn check_pulls(session: &Session, pulls: &[Pull<'_>]) -> Result<()> {
    session.check_call(pulls.len())?;
    for pull in pulls {
        session.check_batch(pull.table, pull.keys, pull.bags)?;
        count_pull(session, pull.keys.len());
    }
    Ok(())
}

#[inline]
pub(crate) fn count_pull(session: &Session, keys: usize) {
    let counters = &session.exchange.counters;
    counters.pulls.fetch_add(1, Relaxed);
    counters.pulled_keys.fetch_add(keys as u64, Relaxed);
}

pub(crate) fn pull(
    session: &Session,
    pulls: &[Pull<'_>],
    outs: &mut [&mut [f32]],
    priority: i32,
) -> Result<()> {
    check_pulls(session, pulls)?;
    check_outputs(
        pulls
            .iter()
            .map(|pull| (pull.output_len(), pull.table.dim())),
        outs,
    )?;
    let read = read(session, pulls, outs, priority);
    // The rows may lack a push that has failed meanwhile.
    session.check_streams().and(read.map(drop))
}

/// Returns the count of loads that all the rows belong to.
pub(crate) fn read(
    session: &Session,
    pulls: &[Pull<'_>],
    outs: &mut [&mut [f32]],
    priority: i32,
) -> Result<Loads> {
    let (mut plan, mut may_map, mut retries) =
        (Recycled::<PullPlan>::new(), true, Retries::default());
    loop {
        let call = plan.fetch(session, pulls, outs, may_map, priority)?;
        let mut loads = plan.loads();
        if let Some(mut call) = call {
            call.priority = priority;
            plan.prepare(outs);
            let call = session
                .exchange
                .run(call, &mut |request, body| plan.absorb(request, body, outs))?;
            loads.add(call.loads);
        }
        if plan.is_overtaken() {
            may_map = false;
        } else if loads == Loads::Mixed {
            retries.pause(session, pulls)?;
        } else {
            plan.finish(outs);
            return Ok(loads);
        }
    }
}

pub(crate) fn pull_async(
    session: &Session,
    pulls: &[Pull<'_>],
    priority: i32,
) -> Result<PendingPull> {
    check_pulls(session, pulls)?;
    let mut pending = PendingPull {
        plan: Recycled::new(),
        ticket: None,
        session: pulls.first().map(|pull| pull.table.session.clone()),
    };
    for may_map in [true, false] {
        let call = pending
            .plan
            .fetch(session, pulls, &mut [], may_map, priority)?;
        let loads = pending.plan.loads();
        let requests = call.as_ref().map_or(0, |call| call.requests().len());
        if loads == Loads::Mixed || requests + usize::from(loads != Loads::Unknown) > 1 {
            pending.plan.remember(pulls);
        }
        pending.ticket = call
            .map(|mut call| {
                call.priority = priority;
                session.exchange.launch(call)
            })
            .transpose()?;
        if !pending.plan.is_overtaken() {
            break;
        }
    }
    Ok(pending)
}

#[cold]
fn read_again(session: &Arc<Session>, plan: &PullPlan, outs: &mut [&mut [f32]]) -> Result<()> {
    let handle = |state: &Arc<TableState>| Table {
        session: session.clone(),
        state: state.clone(),
        priority: 0,
    };
    let owned = Vec::from_iter(
        plan.parts()
            .iter()
            .map(|part| (part, handle(part.table()), part.offsets())),
    );
    let pulls = Vec::from_iter(
        owned
            .iter()
            .map(|(part, table, offsets)| part.recall(table, offsets)),
    );
    read(session, &pulls, outs, 0).map(drop)
}

/// A pull in flight. It sees this client's earlier pushes. Dropping it discards the rows.
#[must_use = "the rows arrive only through `wait`"]
pub struct PendingPull {
    plan: Recycled<PullPlan>,
    ticket: Option<Ticket>,
    session: Option<Arc<Session>>,
}

impl PendingPull {
    /// Waits for a pull of one table, and writes its rows to `out`.
    pub fn wait(self, out: &mut [f32]) -> Result<()> {
        self.wait_many(&mut [out])
    }

    /// Waits, and writes each table's rows to its buffer.
    pub fn wait_many(self, outs: &mut [&mut [f32]]) -> Result<()> {
        let Self {
            mut plan,
            ticket,
            session,
        } = self;
        check_outputs(plan.outputs(), outs)?;
        plan.prepare(outs);
        let read = ticket
            .map(|ticket| ticket.finish(&mut |request, body| plan.absorb(request, body, outs)));
        session
            .as_ref()
            .map_or(Ok(()), |session| session.check_streams())?;
        let mut loads = plan.loads();
        loads.add(read.transpose()?.map_or(Loads::Unknown, |call| call.loads));
        match session {
            Some(session) if loads == Loads::Mixed => read_again(&session, &plan, outs),
            _ => {
                plan.finish(outs);
                Ok(())
            }
        }
    }

    /// Waits up to `timeout`, which may be zero, and returns whether the result is there.
    pub fn is_ready_within(&self, timeout: Duration) -> Result<bool> {
        self.ticket
            .as_ref()
            .map_or(Ok(true), |ticket| ticket.is_ready_within(timeout))
    }
}

impl std::fmt::Debug for PendingPull {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("PendingPull").finish_non_exhaustive()
    }
}
