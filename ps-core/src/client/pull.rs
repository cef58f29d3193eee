//! Pulls and pooled lookups: from mapped memory where that is possible, and else by request.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::fence;
use std::thread::LocalKey;
use std::time::{Duration, Instant};

use super::call::{Access, Call};
use super::exchange::Ticket;
use super::recycle::{Recycle, Recycled, Shelf};
use super::route::{BagShare, Route};
use super::state::TableState;
use super::{Session, Table};
use crate::wire::{Op, WireBags, flag, take_array};
use crate::{Bags, Error, Pooling, Result};

/// A pull is cut into requests with replies of about this size, so that the server gathers one
/// piece while the client copies out the last. A network's pieces cost system calls or credits.
const SHM_PIECE_BYTES: usize = 32 << 10;
const NETWORK_PIECE_BYTES: usize = 256 << 10;
/// A huge pull gets larger pieces instead, so that its parked requests leave room for others.
const MAX_PIECES: usize = 128;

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

/// Where one [`Pull`]'s rows go on their way to the caller.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Path {
    /// Straight into the caller's buffer.
    #[default]
    Direct,
    /// Into [`Part::rows`], to be pooled or because the caller's buffer is not there yet.
    Staged,
    /// The servers pool, and their partial results are folded in the caller's buffer.
    Folded,
}

/// All that is needed to finish one [`Pull`] once its arguments are gone.
#[derive(Default)]
struct Part {
    table: Option<Arc<TableState>>,
    dim: usize,
    output_len: usize,
    path: Path,
    /// Whether `route` is in use. A pull from one mapped server needs none.
    routed: bool,
    route: Route,
    /// One row for each key. It keeps its greatest length.
    rows: Vec<f32>,
    pooling: Option<Pooling>,
    ends: Vec<u32>,
    weights: Vec<f32>,
    /// The table's count of synchronous pushes when the pull began.
    pushed: u64,
    mapped: bool,
}

/// One section of a request: some slots of a part.
struct Piece {
    request: usize,
    part: usize,
    slots: Range<usize>,
}

#[derive(Default)]
struct Plan {
    /// The first `len` are in use.
    parts: Vec<Part>,
    len: usize,
    /// In the order of their requests, and within one in the order of its sections.
    pieces: Vec<Piece>,
    /// For each server, the request that is being filled and the size of its reply so far.
    open: Vec<Option<(usize, usize)>>,
    share: BagShare,
    stored: Vec<u64>,
}

impl Recycle for Plan {
    fn shelf() -> &'static LocalKey<RefCell<Shelf<Self>>> {
        thread_local!(static SHELF: RefCell<Shelf<Plan>> = const { Shelf::new() });
        &SHELF
    }

    fn reset(&mut self) -> usize {
        self.parts[..std::mem::take(&mut self.len)]
            .iter_mut()
            .for_each(|part| part.table = None);
        self.parts
            .iter()
            .map(|part| part.rows.capacity() * 4 + part.route.capacity_bytes())
            .sum()
    }
}

/// The requests of a pull, as they are built.
struct Requests<'a> {
    session: &'a Session,
    call: Option<Recycled<Call>>,
    pieces: &'a mut Vec<Piece>,
    open: &'a mut Vec<Option<(usize, usize)>>,
}

impl Requests<'_> {
    fn piece_bytes(&self, server: usize) -> usize {
        if self.session.transports[server] == "shm" {
            SHM_PIECE_BYTES
        } else {
            NETWORK_PIECE_BYTES
        }
    }

    fn add(
        &mut self,
        server: usize,
        index: usize,
        part: &Part,
        slots: Range<usize>,
        flags: u32,
        bags: Option<WireBags<'_>>,
    ) {
        let (table, piece_bytes) = (part.table(), self.piece_bytes(server));
        let call = self.call.get_or_insert_with(Recycled::new);
        if !call
            .tables
            .last()
            .is_some_and(|last| Arc::ptr_eq(last, table))
        {
            call.tables.push(table.clone());
        }
        self.open.resize(self.session.servers(), None);
        let open = self.open[server].filter(|&(_, bytes)| bytes < piece_bytes);
        let (number, bytes) = open.unwrap_or_else(|| (call.add(server, Op::Pull), 0));
        let reply_bytes = bags.map_or(slots.len(), |bags| bags.ends.len()) * part.dim * 4;
        self.open[server] = Some((number, bytes + reply_bytes));
        call.reply_bytes += reply_bytes;
        let request = &mut call.requests_mut()[number];
        request.frame.append_section(
            table.ids[server],
            part.dim,
            flags,
            &part.route.keys[slots.clone()],
            bags,
        );
        if table.spec.kind.fixed_rows() > Some(1) && table.spec.kind.is_dense() {
            request.bulk_bytes += reply_bytes;
        }
        self.pieces.push(Piece {
            request: number,
            part: index,
            slots,
        });
    }
}

impl Part {
    fn table(&self) -> &Arc<TableState> {
        self.table.as_ref().expect("the part is in use")
    }

    fn weights(&self) -> Option<&[f32]> {
        Some(&self.weights[..]).filter(|weights| !weights.is_empty())
    }

    fn begin(&mut self, pull: &Pull<'_>, has_output: bool, may_map: bool, session: &Session) {
        let table = &pull.table.state;
        self.table = Some(table.clone());
        (self.dim, self.output_len, self.routed) = (table.dim, pull.output_len(), false);
        self.pushed = table.pushed.load(SeqCst);
        self.mapped = may_map && session.any_mapped && table.is_settled();
        self.pooling = pull.bags.map(|bags| bags.pooling);
        self.ends.clear();
        self.weights.clear();
        if let Some(bags) = pull.bags {
            self.ends
                .extend(bags.ranges(pull.keys.len()).map(|bag| bag.end as u32));
            self.weights
                .extend_from_slice(bags.weights.unwrap_or_default());
        }
        // A synchronous table pools here, so that its bits do not depend on the number of servers.
        let pools_here = table.spec.is_sync() || (self.mapped && session.all_mapped);
        self.path = match self.pooling {
            Some(_) if !pools_here => Path::Folded,
            None if has_output || !self.mapped => Path::Direct,
            _ => Path::Staged,
        };
        self.mapped &= self.path != Path::Folded;
        if self.path == Path::Staged && self.rows.len() < pull.keys.len() * self.dim {
            self.rows.resize(pull.keys.len() * self.dim, 0.0);
        }
    }

    /// Reads what is mapped, and requests the rest.
    fn fetch(
        &mut self,
        index: usize,
        pull: &Pull<'_>,
        out: &mut [f32],
        requests: &mut Requests<'_>,
        share: &mut BagShare,
        stored: &mut Vec<u64>,
    ) -> Result<()> {
        let (session, table, dim) = (requests.session, &*pull.table.state, self.dim);
        let fill = |key: u64, row: &mut [f32]| {
            if pull.zeros {
                row.fill(0.0)
            } else {
                table.spec.options.init.fill(key, row)
            }
        };
        let mut try_mapped = self.mapped;
        if try_mapped && session.servers() == 1 {
            let rows = if self.path == Path::Staged {
                &mut self.rows[..pull.keys.len() * dim]
            } else {
                &mut *out
            };
            let read = |view: &crate::store::PoolView, address| {
                view.read(address, dim, pull.keys, rows, |i, row| {
                    fill(pull.keys[i], row)
                })
            };
            if session.read_mapped(table, 0, read)? {
                return Ok(());
            }
            try_mapped = false;
        }
        self.routed = true;
        self.route.plan(
            pull.keys,
            &table.placement,
            !(try_mapped && session.all_mapped),
        );
        let flags = if pull.zeros { flag::ZEROS } else { 0 };
        // The pull shows that the worker's rounds are applied only if it visits every server.
        let visit_all = table.unapplied() > 0 || pull.keys.is_empty();
        for server in 0..session.servers() {
            let slots = self.route.of(server);
            if slots.is_empty() {
                if visit_all {
                    requests.add(server, index, self, slots, flags, None);
                }
                continue;
            }
            if self.path == Path::Folded {
                let flags = flags
                    | if self.pooling == Some(Pooling::Max) {
                        flag::MAX
                    } else {
                        0
                    };
                requests.add(
                    server,
                    index,
                    self,
                    slots,
                    flags,
                    Some(share.of(&self.route, server, &self.ends, self.weights())),
                );
                continue;
            }
            if try_mapped {
                let rows = if self.path == Path::Staged {
                    &mut self.rows[..]
                } else {
                    &mut *out
                };
                let (keys, positions) = (
                    &self.route.keys[slots.clone()],
                    &self.route.first[slots.clone()],
                );
                let stored = table.placement.stored(keys, stored);
                let read = |view: &crate::store::PoolView, address| {
                    view.read_at(address, dim, stored, positions, rows, |i, row| {
                        fill(keys[i], row)
                    })
                };
                if session.read_mapped(table, server, read)? {
                    continue;
                }
            }
            let piece_len = requests
                .piece_bytes(server)
                .div_ceil(dim * 4)
                .max(slots.len() / MAX_PIECES);
            for start in slots.clone().step_by(piece_len) {
                requests.add(
                    server,
                    index,
                    self,
                    start..(start + piece_len).min(slots.end),
                    flags,
                    None,
                );
            }
        }
        Ok(())
    }

    fn absorb(&mut self, slots: Range<usize>, body: &mut &[u8], out: &mut [f32]) -> Result<()> {
        if slots.is_empty() {
            return Ok(());
        }
        if let (Path::Folded, Some(pooling)) = (self.path, self.pooling) {
            pooling.fold(out, take_array(body, self.output_len)?);
            return Ok(());
        }
        let (dim, rows) = (self.dim, take_array::<f32>(body, slots.len() * self.dim)?);
        let out = if self.path == Path::Staged {
            &mut self.rows[..]
        } else {
            out
        };
        // Positions rise within a server's slots, so this finds a run with no gaps.
        let positions = &self.route.first[slots];
        if (positions[positions.len() - 1] - positions[0]) as usize == positions.len() - 1 {
            out[positions[0] as usize * dim..][..rows.len()].copy_from_slice(rows);
        } else {
            for (&position, row) in positions.iter().zip(rows.chunks_exact(dim)) {
                out[position as usize * dim..][..dim].copy_from_slice(row);
            }
        }
        Ok(())
    }

    fn finish(&mut self, out: &mut [f32]) {
        let dim = self.dim;
        if self.table().spec.is_sync() {
            self.table().applied.fetch_max(self.pushed, SeqCst);
        }
        if self.routed && self.path != Path::Folded {
            let rows = if self.path == Path::Staged {
                &mut self.rows[..]
            } else {
                &mut *out
            };
            for (position, slot) in self.route.repeats() {
                let first = self.route.first[slot] as usize * dim;
                rows.copy_within(first..first + dim, position * dim);
            }
        }
        match (self.path, self.pooling) {
            (Path::Staged, None) => out.copy_from_slice(&self.rows[..out.len()]),
            (Path::Staged, Some(pooling)) => pooling.partial(
                dim,
                &self.ends,
                self.weights(),
                |entry| &self.rows[entry * dim..][..dim],
                out,
            ),
            _ => {}
        }
        self.pooling
            .inspect(|pooling| pooling.finish(dim, &self.ends, out));
    }
}

impl Plan {
    /// Does the mapped reads, and returns the call for the rest. `outs` is empty if the caller's
    /// buffers come later.
    fn fetch(
        &mut self,
        session: &Session,
        pulls: &[Pull<'_>],
        outs: &mut [&mut [f32]],
        may_map: bool,
    ) -> Result<Option<Recycled<Call>>> {
        self.len = pulls.len();
        if self.parts.len() < self.len {
            self.parts.resize_with(self.len, Part::default);
        }
        self.pieces.clear();
        self.open.clear();
        let mut requests = Requests {
            session,
            call: None,
            pieces: &mut self.pieces,
            open: &mut self.open,
        };
        for (index, (part, pull)) in self.parts.iter_mut().zip(pulls).enumerate() {
            part.begin(pull, !outs.is_empty(), may_map, session);
            let out = outs.get_mut(index).map_or(&mut [][..], |out| out);
            part.fetch(
                index,
                pull,
                out,
                &mut requests,
                &mut self.share,
                &mut self.stored,
            )?;
        }
        let Some(mut call) = requests.call else {
            return Ok(None);
        };
        call.access = Access::Read;
        self.pieces
            .sort_unstable_by_key(|piece| (piece.request, piece.part, piece.slots.start));
        Ok(Some(call))
    }

    /// Whether another thread has pushed to a synchronous table since the mapped reads began, so
    /// that they may have seen a part of the next round.
    fn is_overtaken(&self) -> bool {
        fence(Acquire);
        self.parts[..self.len]
            .iter()
            .any(|part| part.mapped && part.table().pushed.load(SeqCst) != part.pushed)
    }

    fn prepare(&self, outs: &mut [&mut [f32]]) {
        for (part, out) in self.parts.iter().zip(outs) {
            if let (Path::Folded, Some(pooling)) = (part.path, part.pooling) {
                out.fill(pooling.identity());
            }
        }
    }

    fn absorb(&mut self, request: usize, mut body: &[u8], outs: &mut [&mut [f32]]) -> Result<()> {
        let start = self.pieces.partition_point(|piece| piece.request < request);
        let mut pieces = self.pieces[start..]
            .iter()
            .take_while(|piece| piece.request == request);
        pieces.try_for_each(|piece| {
            self.parts[piece.part].absorb(piece.slots.clone(), &mut body, outs[piece.part])
        })
    }

    fn finish(&mut self, outs: &mut [&mut [f32]]) {
        self.parts
            .iter_mut()
            .zip(outs)
            .for_each(|(part, out)| part.finish(out));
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

impl Session {
    fn check_pulls(&self, pulls: &[Pull<'_>]) -> Result<()> {
        self.check_call(pulls.len())?;
        for pull in pulls {
            self.check_batch(pull.table, pull.keys, pull.bags)?;
            self.exchange.counters.pulls.fetch_add(1, Relaxed);
            self.exchange
                .counters
                .pulled_keys
                .fetch_add(pull.keys.len() as u64, Relaxed);
        }
        Ok(())
    }

    pub fn pull(&self, pulls: &[Pull<'_>], outs: &mut [&mut [f32]], priority: i32) -> Result<()> {
        self.check_pulls(pulls)?;
        check_outputs(
            pulls
                .iter()
                .map(|pull| (pull.output_len(), pull.table.dim())),
            outs,
        )?;
        if self.all_mapped {
            self.settle(
                pulls
                    .iter()
                    .map(|pull| &pull.table.state)
                    .filter(|table| !table.is_settled()),
                priority,
            )?;
        }
        let mut plan = Recycled::<Plan>::new();
        for may_map in [true, false] {
            if let Some(mut call) = plan.fetch(self, pulls, outs, may_map)? {
                call.priority = priority;
                plan.prepare(outs);
                self.exchange
                    .run(call, &mut |request, body| plan.absorb(request, body, outs))?;
            }
            if !plan.is_overtaken() {
                break;
            }
        }
        plan.finish(outs);
        Ok(())
    }

    pub fn pull_async(&self, pulls: &[Pull<'_>], priority: i32) -> Result<PendingPull> {
        self.check_pulls(pulls)?;
        let mut pending = PendingPull {
            plan: Recycled::new(),
            ticket: None,
        };
        for may_map in [true, false] {
            let call = pending.plan.fetch(self, pulls, &mut [], may_map)?;
            pending.ticket = call
                .map(|mut call| {
                    call.priority = priority;
                    self.exchange.launch(call)
                })
                .transpose()?;
            if !pending.plan.is_overtaken() {
                break;
            }
        }
        Ok(pending)
    }
}

/// A pull in flight. It sees this client's earlier pushes. Dropping it discards the rows.
#[must_use = "the rows arrive only through `wait`"]
pub struct PendingPull {
    plan: Recycled<Plan>,
    ticket: Option<Ticket>,
}

impl PendingPull {
    /// Waits for a pull of one table, and writes its rows to `out`.
    pub fn wait(self, out: &mut [f32]) -> Result<()> {
        self.wait_many(&mut [out])
    }

    /// Waits, and writes each table's rows to its buffer.
    pub fn wait_many(self, outs: &mut [&mut [f32]]) -> Result<()> {
        let Self { mut plan, ticket } = self;
        check_outputs(
            plan.parts[..plan.len]
                .iter()
                .map(|part| (part.output_len, part.dim)),
            outs,
        )?;
        plan.prepare(outs);
        ticket
            .map(|ticket| ticket.finish(&mut |request, body| plan.absorb(request, body, outs)))
            .transpose()?;
        plan.finish(outs);
        Ok(())
    }

    /// Waits up to `timeout`, which may be zero, and returns whether the result is there.
    pub fn is_ready_within(&self, timeout: Duration) -> Result<bool> {
        self.ticket.as_ref().map_or(Ok(true), |ticket| {
            ticket.is_ready_by(Instant::now().checked_add(timeout))
        })
    }
}

impl std::fmt::Debug for PendingPull {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("PendingPull").finish_non_exhaustive()
    }
}
