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
use crate::{Bags, Error, Result};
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
    session.check_streams().and(read)
}

fn read(
    session: &Session,
    pulls: &[Pull<'_>],
    outs: &mut [&mut [f32]],
    priority: i32,
) -> Result<()> {
    let mut plan = Recycled::<PullPlan>::new();
    for may_map in [true, false] {
        if let Some(mut call) = plan.fetch(session, pulls, outs, may_map, priority)? {
            call.priority = priority;
            plan.prepare(outs);
            session
                .exchange
                .run(call, &mut |request, body| plan.absorb(request, body, outs))?;
        }
        if !plan.is_overtaken() {
            break;
        }
    }
    plan.finish(outs);
    Ok(())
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
        session.map_or(Ok(()), |session| session.check_streams())?;
        read.transpose()?;
        plan.finish(outs);
        Ok(())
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
