//! Writes: checks them, sums duplicate keys, and builds one request for each server.

use std::cell::RefCell;
use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::LocalKey;
use std::time::Duration;

use crate::call::{Access, Call};
use crate::exchange::Ticket;
use crate::limits::MAX_FRAME_BYTES;
use crate::recycle::{Recycle, Recycled, Shelf};
use crate::route::{BagShare, Route};
use crate::{Bags, Error, ErrorKind, Pooling, Result};
use crate::{Session, Table};
use sparsewire_protocol::finite::{
    ORDINARY_FACTOR, ORDINARY_GRADIENT, check_finite, check_weights, check_within,
};
use sparsewire_protocol::pooling::accumulate;
use sparsewire_protocol::{Op, Target, array_mut, flag, padded, take_array};
use sparsewire_store::optim::vector;
use sparsewire_store::{Dtype, Rounding};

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

#[derive(Default)]
struct Encoder {
    route: Route,
    /// For a pooled push: the bags' ends, and each position's bag and factor.
    ends: Vec<u32>,
    bag_of: Vec<u32>,
    factors: Vec<f32>,
    share: BagShare,
    /// Where the values start in each server's frame.
    starts: Vec<usize>,
    /// Whether each server has keys in the call.
    has_keys: Vec<bool>,
    /// A row that is being converted.
    row: Vec<f32>,
}

impl Recycle for Encoder {
    fn shelf() -> &'static LocalKey<RefCell<Shelf<Self>>> {
        thread_local!(static SHELF: RefCell<Shelf<Encoder>> = const { Shelf::new() });
        &SHELF
    }

    fn reset(&mut self) -> usize {
        self.route.capacity_bytes() + self.bag_of.capacity() * 8
    }
}

impl Encoder {
    /// Adds a section to each of the call's requests, of which request `n` is for server `n`.
    fn encode(
        &mut self,
        call: &mut Call,
        push: &Push<'_>,
        op: Op,
        flags: u16,
        pool_remotely: bool,
    ) -> Result<()> {
        let table = &push.table.state;
        let (servers, dim) = (table.placement.servers(), table.dim);
        self.route.plan(push.keys, &table.placement, true);
        let sent_rows = match push.bags {
            Some(bags) => {
                self.spread(push, bags)?;
                let pooled_len = servers * bags.len() * dim + 2 * push.keys.len();
                // Sums that may be refused are taken here, before any server has a part.
                (pool_remotely
                    && !table.spec.is_sync()
                    && push.target(op).element == Dtype::Float32
                    && pooled_len < self.route.keys.len() * dim
                    && vector::all_within(push.values, ORDINARY_FACTOR)
                    && bags
                        .get_weights()
                        .is_none_or(|it| vector::all_within(it, ORDINARY_FACTOR)))
                .then_some(bags.len())
            }
            None => None,
        };
        for request in call.requests() {
            let server = request.server;
            let keys = self.route.of(server).len();
            self.has_keys[server] |= keys > 0;
            let bytes = request.frame.bytes().len()
                + keys * 8
                + if op == Op::Remove {
                    0
                } else {
                    keys * (dim + push.state_len()) * 4
                };
            if bytes > MAX_FRAME_BYTES {
                return Err(Error::limit(
                    "bytes for one server in one write",
                    bytes,
                    MAX_FRAME_BYTES,
                ));
            }
        }
        let flags = flags | push.flags();
        if op != Op::Remove && sent_rows.is_none() {
            self.encode_rows(call, push, op, flags)?;
            self.narrow(call, push.target(op));
            self.encode_extras(call, push);
            return Ok(());
        }
        for request in call.requests_mut() {
            let server = request.server;
            let keys = &self.route.keys[self.route.of(server)];
            let pooled = sent_rows.is_some() && !keys.is_empty();
            let factors = Some(&self.factors[..]).filter(|factors| !factors.is_empty());
            let bags = pooled.then(|| self.share.of(&self.route, server, &self.ends, factors));
            request
                .frame
                .append_section(push.target(op), flags, keys, bags);
            request
                .frame
                .append_copy(if pooled { push.values } else { &[] });
        }
        self.encode_extras(call, push);
        Ok(())
    }

    /// Converts the rows that end each frame to the type that their section names.
    fn narrow(&mut self, call: &mut Call, Target { dim, element, .. }: Target) {
        for request in call
            .requests_mut()
            .iter_mut()
            .filter(|_| element != Dtype::Float32)
        {
            let (start, count, words) = (
                self.starts[request.server],
                self.route.of(request.server).len(),
                element.words(dim),
            );
            let values = array_mut::<f32>(&mut request.frame.bytes_mut()[start..]);
            self.row.resize(dim, 0.0);
            for i in 0..count {
                self.row.copy_from_slice(&values[i * dim..][..dim]);
                element.encode(
                    &self.row,
                    &mut values[i * words..][..words],
                    Rounding::NEAREST,
                );
            }
            request.frame.truncate(start + count * words * 4);
        }
    }

    /// Adds what follows a section's values. Of equal keys, the last one's state counts.
    fn encode_extras(&self, call: &mut Call, push: &Push<'_>) {
        if let Some(lr) = push.lr {
            for request in call.requests_mut() {
                request.frame.append_copy(&[lr]);
            }
        }
        let Some(state) = push.state else {
            return;
        };
        let (state_len, mut last) = (push.state_len(), self.route.first.clone());
        for (position, slot) in self.route.repeats() {
            last[slot] = position as u32;
        }
        for request in call.requests_mut() {
            let server = request.server;
            let positions = &last[self.route.of(server)];
            request.frame.append_copy(&[state_len as u32]);
            let rows = request.frame.append_array(positions.len() * state_len);
            gather(rows, state, positions, state_len, f32::MAX);
        }
    }

    /// Works out each position's bag and factor.
    fn spread(&mut self, push: &Push<'_>, bags: Bags<'_>) -> Result<()> {
        let (name, dim) = (push.table.name(), push.table.dim());
        bags.get_weights()
            .map_or(Ok(()), |weights| check_finite(name, push.keys, weights))?;
        let all_finite = vector::all_finite(push.values);
        self.ends.clear();
        self.bag_of.clear();
        self.factors.clear();
        for (bag, positions) in bags.ranges(push.keys.len()).enumerate() {
            if !all_finite && !vector::all_finite(&push.values[bag * dim..][..dim]) {
                let key = push.keys[positions.clone()].get(..1).ok_or_else(|| {
                    let message = format!("NaN or infinity for empty bag {bag} of table {name:?}");
                    Error::new(ErrorKind::NotFinite, message)
                })?;
                return check_finite(name, key, &push.values[bag * dim..][..dim]);
            }
            self.ends.push(positions.end as u32);
            self.bag_of.resize(positions.end, bag as u32);
            let scale = if bags.pooling() == Pooling::Mean {
                1.0 / positions.len() as f32
            } else {
                1.0
            };
            if bags.get_weights().is_some() || bags.pooling() == Pooling::Mean {
                self.factors.extend(positions.map(|position| {
                    bags.get_weights().map_or(1.0, |weights| weights[position]) * scale
                }));
            }
        }
        Ok(())
    }

    /// One row for each distinct key: in a push the sum in the caller's order, in an assign the last.
    fn encode_rows(&mut self, call: &mut Call, push: &Push<'_>, op: Op, flags: u16) -> Result<()> {
        let (table, route) = (&push.table.state, &self.route);
        let dim = table.dim;
        let add = |sum: &mut [f32], position: usize, first: bool| {
            let (row, factor) = match push.bags {
                Some(_) => (
                    self.bag_of[position] as usize,
                    self.factors.get(position).copied(),
                ),
                None => (position, None),
            };
            accumulate(
                sum,
                &push.values[row * dim..][..dim],
                factor,
                first || op == Op::Assign,
            );
        };
        // With many repeats, one pass in order is faster than copying first rows and adding others.
        let is_one_pass = op == Op::Push
            && push.bags.is_none()
            && table.placement.servers() == 1
            && route.keys.len() * 8 < push.keys.len() * 7;
        let small = push.small();
        let mut are_small = !is_one_pass && push.bags.is_none();
        self.starts.clear();
        for request in call.requests_mut() {
            let server = request.server;
            let slots = route.of(server);
            request.frame.append_section(
                push.target(op),
                flags | flag::DISTINCT,
                &route.keys[slots.clone()],
                None,
            );
            self.starts.push(request.frame.bytes().len());
            let rows = request.frame.append_array::<f32>(slots.len() * dim);
            if is_one_pass {
                vector::sum_rows(rows, push.values, &route.slots, dim);
            } else if push.bags.is_none() {
                are_small &= gather(rows, push.values, &route.first[slots], dim, small);
            } else {
                rows.chunks_exact_mut(dim)
                    .zip(&route.first[slots])
                    .for_each(|(row, &position)| add(row, position as usize, true));
            }
        }
        for (position, slot) in route.repeats().take_while(|_| !is_one_pass) {
            are_small =
                are_small && vector::all_within(&push.values[position * dim..][..dim], small);
            let server = route.server_of(slot);
            let start = self.starts[server] + (slot - route.of(server).start) * dim * 4;
            add(
                array_mut(
                    &mut call.requests_mut()[server.index()].frame.bytes_mut()[start..][..dim * 4],
                ),
                position,
                false,
            );
        }
        let dtype = table.spec.options.dtype;
        if are_small && (op == Op::Push || dtype == Dtype::Float32) {
            return Ok(());
        }
        // Checked as sums, which can overflow where their terms do not.
        call.requests().iter().try_for_each(|request| {
            let server = request.server;
            let keys = &route.keys[route.of(server)];
            let mut values =
                &request.frame.bytes()[self.starts[server]..][..padded(keys.len() * dim * 4)];
            let values = take_array(&mut values, keys.len() * dim)?;
            // Rounding may add to a gradient.
            let margin = if push.target(op).element == Dtype::Float32 {
                1.0
            } else {
                0.99
            };
            match push.table.limit_for(op, values)? {
                _ if op == Op::Assign => check_weights(&table.spec.name, keys, values, dtype),
                Some(limit) => check_within(&table.spec.name, keys, values, limit * margin),
                None => Ok(()),
            }
        })
    }
}

/// Copies the rows of `values` at `positions` to `rows`, a run of neighbours at a time. Returns whether
/// they are within `limit`.
fn gather(mut rows: &mut [f32], values: &[f32], positions: &[u32], dim: usize, limit: f32) -> bool {
    let mut is_within = true;
    for run in positions.chunk_by(|&this, &next| this + 1 == next) {
        let run = &values[run[0] as usize * dim..][..run.len() * dim];
        let to = rows.split_off_mut(..run.len()).expect("a row a position");
        is_within &= vector::copy_within_limit(to, run, limit);
    }
    is_within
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
