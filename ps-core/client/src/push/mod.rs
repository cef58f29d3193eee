//! Writes: checks them, and sends one request to each server.

mod encoder;

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use sparsewire_protocol::finite::{ORDINARY_GRADIENT, check_finite};
use sparsewire_protocol::{Op, Target, flag};
use sparsewire_store::optim::vector;

use self::encoder::Encoder;
use crate::call::{Access, Call};
use crate::exchange::Ticket;
use crate::limits::MAX_FRAME_BYTES;
use crate::recycle::Recycled;
use crate::{Bags, Error, Pooling, Result};
use crate::{Session, Table};

/// A streamed step's requests have about this size, beside which a message's own cost is small.
const GROUP_BYTES: usize = 128 << 10;

/// One table's part of [`Client::push_many`](crate::Client::push_many).
#[derive(Clone, Copy, Debug)]
pub struct Push<'a> {
    table: &'a Table,
    keys: &'a [u64],
    values: &'a [f32],
    bags: Option<Bags<'a>>,
    lr: Option<f64>,
    has_gradient: bool,
    /// For an assign: each key's optimizer state.
    state: Option<&'a [f32]>,
}

impl<'a> Push<'a> {
    /// One gradient for each key. Those of equal keys are summed.
    pub fn new(table: &'a Table, keys: &'a [u64], grads: &'a [f32]) -> Self {
        Self {
            table,
            keys,
            values: grads,
            bags: None,
            lr: None,
            has_gradient: true,
            state: None,
        }
    }

    /// Says that the table was not used, which an empty push does not: that is a step with zero
    /// gradients. An asynchronous table stays as it is. In a round this counts as the worker's
    /// push, and a round in which no worker has a gradient is no step.
    pub fn without_gradient(table: &'a Table) -> Self {
        Self {
            has_gradient: false,
            ..Self::new(table, &[], &[])
        }
    }

    /// Takes this step at another learning rate than the optimizer's. A schedule still scales it.
    /// A round uses the rate of the lowest rank that gives one.
    pub fn lr(self, lr: f64) -> Self {
        Self {
            lr: Some(lr),
            ..self
        }
    }

    pub(crate) fn state(self, state: &'a [f32]) -> Self {
        Self {
            state: Some(state),
            ..self
        }
    }

    fn flags(&self) -> u16 {
        self.lr.map_or(0, |_| flag::RATE)
            | self.state.map_or(0, |_| flag::STATE)
            | if self.has_gradient {
                0
            } else {
                flag::NO_GRADIENT
            }
    }

    fn target(&self, op: Op) -> Target {
        if op == Op::Push {
            Target {
                element: self.table.spec().options.grad_dtype,
                ..self.table.state.push_target()
            }
        } else {
            self.table.state.target()
        }
    }

    fn state_len(&self) -> usize {
        let len = self.state.unwrap_or_default().len();
        len.checked_div(self.keys.len()).unwrap_or(0)
    }

    /// Takes the gradients as one for each bag: those of a lookup with the same bags.
    pub fn bags(self, bags: Bags<'a>) -> Self {
        // A maximum is refused whatever the bags, so that it does not work on some batches only.
        let is_plain = bags.pooling() != Pooling::Max && bags.are_singletons(self.keys.len());
        Self {
            bags: (!is_plain).then_some(bags),
            ..self
        }
    }

    /// No sum of this push's values can be refused if they are within this.
    fn small(&self) -> f32 {
        ORDINARY_GRADIENT / (2 * self.keys.len().max(1)) as f32
    }

    /// Whether encoding it can neither fail nor wait for a server.
    fn is_sure_to_encode(&self, session: &Session) -> bool {
        self.bags.is_none()
            && size_of_val(self.values) + size_of_val(self.keys) <= MAX_FRAME_BYTES / 2
            && GROUP_BYTES * session.servers() <= MAX_FRAME_BYTES / 8
            && session.check_batch(self.table, self.keys, None).is_ok()
            && self.check_shape().is_ok()
            && (session.servers() == 1 || self.table.needs_every_push().is_ok())
            && vector::all_within(self.values, self.small())
    }

    fn check_shape(&self) -> Result<()> {
        let (name, dim) = (self.table.name(), self.table.dim());
        let (rows, unit) = self
            .bags
            .map_or((self.keys.len(), "keys"), |bags| (bags.len(), "bags"));
        if self.values.len() != rows * dim {
            let (expected, got) = (rows * dim, self.values.len());
            return Err(Error::invalid(format!(
                "table {name:?}: expected {dim} values for each of {rows} {unit}, {expected} in all, got {got}"
            )));
        }
        if self.bags.is_some_and(|bags| bags.pooling() == Pooling::Max) {
            return Err(Error::invalid(format!(
                "table {name:?}: a bag's maximum has no pooled push; pull the rows and push by key"
            )));
        }
        if let Some(lr) = self.lr.filter(|lr| !(0.0..=f32::MAX.into()).contains(lr)) {
            return Err(Error::invalid(format!(
                "table {name:?}: `lr` must be a finite number from 0, not {lr}"
            )));
        }
        match self.state {
            Some(state) if state.len() != rows * self.state_len() => Err(Error::invalid(format!(
                "table {name:?}: {} values cannot be the state of {rows} rows",
                state.len()
            ))),
            Some(state) => check_finite(name, self.keys, state),
            None => Ok(()),
        }
    }
}

impl Table {
    /// The limit that these values of a write are to be checked against, or `None` if they are
    /// sure to pass. Only a huge gradient makes it ask what the optimizer takes.
    #[inline]
    pub(crate) fn limit_for(&self, op: Op, values: &[f32]) -> Result<Option<f32>> {
        if vector::all_within(values, ORDINARY_GRADIENT) {
            Ok(None)
        } else if op == Op::Push && vector::all_finite(values) {
            self.max_gradient().map(Some)
        } else {
            Ok(Some(f32::MAX))
        }
    }
}

/// Builds a write. A push leaves out the servers that it has no keys for, unless rounds or an
/// optimizer's steps must advance alike on all.
pub(crate) fn encode_write(
    session: &Session,
    op: Op,
    pushes: &[Push<'_>],
    flags: u16,
) -> Result<Recycled<Call>> {
    session.check_call(pushes.len())?;
    encode(session, op, pushes, flags)
}

/// The same, for a part of a call that has been checked.
pub(crate) fn encode(
    session: &Session,
    op: Op,
    pushes: &[Push<'_>],
    flags: u16,
) -> Result<Recycled<Call>> {
    let (mut call, mut encoder) = (Recycled::<Call>::new(), Recycled::<Encoder>::new());
    call.access = Access::Write;
    encoder.has_keys.clear();
    encoder.has_keys.resize(session.servers(), false);
    (session.all()).for_each(|server| _ = call.add(server, op));
    for push in pushes {
        session.check_batch(push.table, push.keys, push.bags)?;
        if op != Op::Remove {
            push.check_shape()?;
        }
        if op != Op::Push {
            push.table.follow_pushes()?;
        }
        if call
            .tables
            .iter()
            .any(|table| Arc::ptr_eq(table, &push.table.state))
        {
            return Err(named_twice(push));
        }
        call.tables.push(push.table.state.clone());
        encoder.encode(&mut call, push, op, flags, !session.all_mapped)?;
    }
    if op == Op::Push && flags & flag::MORE == 0 {
        call.end_push();
    }
    if op == Op::Push && flags == 0 && session.servers() > 1 && encoder.has_keys.contains(&false) {
        for push in pushes {
            if push.table.needs_every_push()? {
                return Ok(call);
            }
        }
        call.visit_only(&encoder.has_keys);
    }
    Ok(call)
}

pub(crate) fn count_push(session: &Session, keys: usize) {
    session.exchange.counters.pushes.fetch_add(1, Relaxed);
    session
        .exchange
        .counters
        .pushed_keys
        .fetch_add(keys as u64, Relaxed);
}

/// Sends a push. If `waits`, the caller drives it to its end.
pub(crate) fn start_push(
    session: &Session,
    pushes: &[Push<'_>],
    priority: i32,
    waits: bool,
) -> Result<PendingPush> {
    let mut call = encode_write(session, Op::Push, pushes, 0)?;
    call.priority = priority;
    pushes
        .iter()
        .for_each(|push| count_push(session, push.keys.len()));
    let _turn = crate::order::take_push_turn(session, pushes.iter().map(|push| &push.table.state))?;
    call.note_turn();
    let last = if waits {
        session.exchange.begin(call)
    } else {
        session.exchange.launch(call)
    }?;
    Ok(PendingPush {
        earlier: VecDeque::new(),
        last,
    })
}

/// Sends pushes in groups, which the servers apply while the next ones come.
pub(crate) fn stream(session: &Session, pushes: &[Push<'_>]) -> Result<()> {
    session.check_call(pushes.len())?;
    let mut seen = HashSet::with_capacity(pushes.len());
    if let Some(again) = pushes
        .iter()
        .find(|push| !seen.insert(Arc::as_ptr(&push.table.state)))
    {
        return Err(named_twice(again));
    }
    let (mut groups, mut start, mut bytes) = (Vec::new(), 0, 0);
    for (end, push) in (1..).zip(pushes) {
        bytes += size_of_val(push.values);
        if bytes >= GROUP_BYTES * session.servers() || end == pushes.len() {
            groups.push(&pushes[start..end]);
            (start, bytes) = (end, 0);
        }
    }
    // Nothing is sent until every group is encoded, or is sure to be.
    let mut calls = Vec::with_capacity(groups.len());
    for (at, group) in groups.iter().enumerate() {
        let can_wait = at > 0 && group.iter().all(|push| push.is_sure_to_encode(session));
        calls.push(
            (!can_wait)
                .then(|| encode(session, Op::Push, group, 0))
                .transpose()?,
        );
    }
    pushes
        .iter()
        .for_each(|push| count_push(session, push.keys.len()));
    let _turn = crate::order::take_push_turn(session, pushes.iter().map(|push| &push.table.state))?;
    for (at, (group, call)) in groups.into_iter().zip(calls).enumerate() {
        let mut call = call.map_or_else(|| encode(session, Op::Push, group, 0), Ok)?;
        call.is_streamed = true;
        call.note_turn();
        session.exchange.stream(call, at == 0)?;
    }
    Ok(())
}

fn named_twice(push: &Push<'_>) -> Error {
    Error::invalid(format!(
        "table {:?} is in one push twice; join its keys",
        push.table.name()
    ))
}

/// A push in flight. It is delivered even if this is dropped; a failure is then reported by the
/// next [`flush`](Table::flush) or by [`close`](crate::Client::close).
pub struct PendingPush {
    /// A large dense tensor's pieces but the last.
    pub(crate) earlier: VecDeque<Ticket>,
    pub(crate) last: Ticket,
}

impl PendingPush {
    /// Waits until every server has applied the push or, for a synchronous table, staged it.
    pub fn wait(self) -> Result<()> {
        for piece in self.earlier {
            finish_write(piece)?;
        }
        finish_write(self.last)
    }

    /// Waits up to `timeout`, which may be zero, and returns whether the result is there.
    pub fn is_ready_within(&self, timeout: Duration) -> Result<bool> {
        // Each server answers the pieces in order.
        self.last.is_ready_within(timeout)
    }
}

pub(crate) fn finish_write(ticket: Ticket) -> Result<()> {
    ticket.finish(&mut |_, _| Ok(())).map(drop)
}

impl std::fmt::Debug for PendingPush {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("PendingPush").finish_non_exhaustive()
    }
}
