//! One table's part of a pull: where its rows come from, and how they reach the caller.

use sparsewire_protocol::ServerId;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::requests::Requests;
use super::{Loads, Pull};
use crate::Session;
use crate::limits::MAX_REPLY_BYTES;
use crate::route::{BagRun, BagShare, Route};
use crate::state::{Location, TableState};
use crate::{Bags, Pooling, Result, Table};
use sparsewire_protocol::{flag, take_array};
use sparsewire_store::{Dtype, PoolView};

/// A huge pull gets larger pieces instead, so that its parked requests leave room for others.
const MAX_PIECES: usize = 128;
/// No piece is larger, so that it fits a reply beside the small ones before it.
const MAX_PIECE_BYTES: usize = MAX_REPLY_BYTES / 2;

/// The values that are read from a mapping before they are pooled, which stay in cache meanwhile.
const VALUES_TO_POOL: usize = 16 << 10;

/// Where one [`Pull`]'s rows go on their way to the caller.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Path {
    /// Straight into the caller's buffer.
    #[default]
    Direct,
    /// Into [`Part::rows`], to be pooled or because the caller's buffer is not there yet.
    Staged,
    /// Pooled into the caller's buffer as they are read from the one server's memory.
    Pooled,
    /// The servers pool, and their partial results are folded in the caller's buffer.
    Folded,
}

/// All that is needed to finish one [`Pull`] once its arguments are gone.
#[derive(Default)]
pub(super) struct Part {
    table: Option<Arc<TableState>>,
    pub dim: usize,
    pub output_len: usize,
    path: Path,
    /// Whether `route` is in use. A pull from one mapped server needs none.
    routed: bool,
    pub route: Route,
    /// One row for each key. It keeps its greatest length.
    rows: Vec<f32>,
    pooling: Option<Pooling>,
    ends: Vec<u32>,
    weights: Vec<f32>,
    /// If the servers pool: the bags that each was asked for, one server after another.
    asked: Vec<u32>,
    /// The table's count of synchronous pushes when the pull began.
    pushed: u64,
    mapped: bool,
    /// That of its mapped reads.
    pub loads: Loads,
    /// For a pull that may have to be made again: its keys, and whether missing ones give zeros.
    keys: Vec<u64>,
    zeros: bool,
}

impl Part {
    pub fn table(&self) -> &Arc<TableState> {
        self.table.as_ref().expect("the part is in use")
    }

    /// Readies it for another pull, and returns the bytes that it holds on to.
    pub fn reset(&mut self) -> usize {
        self.table = None;
        (self.rows.capacity() + self.asked.capacity()) * 4
            + self.keys.capacity() * 8
            + self.route.capacity_bytes()
    }

    /// Whether another thread has pushed to its synchronous table since its mapped reads began.
    pub fn is_overtaken(&self) -> bool {
        self.mapped && self.table().pushed.load(SeqCst) != self.pushed
    }

    /// Readies the caller's buffer for the servers' replies.
    pub fn prepare(&self, out: &mut [f32]) {
        if let (Path::Folded, Some(pooling)) = (self.path, self.pooling) {
            out.fill(pooling.identity());
        }
    }

    /// The type that servers reply in.
    pub fn element(&self) -> Dtype {
        match self.path {
            Path::Folded => Dtype::Float32,
            _ => self.table().spec.options.dtype,
        }
    }

    fn weights(&self) -> Option<&[f32]> {
        Some(&self.weights[..]).filter(|weights| !weights.is_empty())
    }

    pub fn begin(&mut self, pull: &Pull<'_>, has_output: bool, may_map: bool, session: &Session) {
        let table = &pull.table.state;
        self.table = Some(table.clone());
        (self.dim, self.output_len, self.routed) = (table.dim, pull.output_len(), false);
        self.pushed = table.pushed.load(SeqCst);
        self.mapped = may_map && session.any_mapped && table.is_settled();
        self.pooling = pull.bags.map(|bags| bags.pooling());
        self.loads = Loads::Unknown;
        self.ends.clear();
        self.asked.clear();
        self.weights.clear();
        if let Some(bags) = pull.bags {
            self.ends
                .extend(bags.ranges(pull.keys.len()).map(|bag| bag.end as u32));
            self.weights
                .extend_from_slice(bags.get_weights().unwrap_or_default());
        }
        // A synchronous table pools here, so that its bits do not depend on the number of servers.
        let pools_here = table.spec.is_sync() || (self.mapped && session.all_mapped);
        self.path = match self.pooling {
            Some(_) if !pools_here => Path::Folded,
            Some(_) if has_output && self.mapped && session.servers() == 1 => Path::Pooled,
            None if has_output || !self.mapped => Path::Direct,
            _ => Path::Staged,
        };
        self.mapped &= self.path != Path::Folded;
        if self.path == Path::Staged {
            self.make_room(pull.keys.len());
        }
    }

    fn make_room(&mut self, rows: usize) {
        if self.rows.len() < rows * self.dim {
            self.rows.resize(rows * self.dim, 0.0);
        }
    }

    /// Pools a few bags at a time. `read` gives the rows of a range of entries.
    fn pool_in_turns<E>(
        &mut self,
        pooling: Pooling,
        out: &mut [f32],
        read: impl Fn(Range<usize>, &mut [f32]) -> Result<(), E>,
    ) -> Result<(), E> {
        let (dim, mut first, mut start) = (self.dim, 0, 0);
        while first < self.ends.len() {
            let fits = |&end: &u32| (end as usize - start) * dim <= VALUES_TO_POOL;
            let count = self.ends[first..].partition_point(fits).max(1);
            let end = self.ends[first + count - 1] as usize;
            self.make_room(end - start);
            read(start..end, &mut self.rows[..(end - start) * dim])?;
            let mut at = start;
            let ends = self.ends[first..][..count].iter().map(|&end| end as usize);
            pooling.partial_of(
                dim,
                ends.map(|end| std::mem::replace(&mut at, end)..end),
                self.weights(),
                |entry| &self.rows[(entry - start) * dim..][..dim],
                &mut out[first * dim..][..count * dim],
            );
            (first, start) = (first + count, end);
        }
        Ok(())
    }

    pub fn remember(&mut self, pull: &Pull<'_>) {
        pull.keys.clone_into(&mut self.keys);
        self.zeros = pull.zeros;
    }

    /// Where its bags start.
    pub fn offsets(&self) -> Vec<usize> {
        sparsewire_protocol::pooling::ranges_of(&self.ends)
            .map(|bag| bag.start)
            .collect()
    }

    /// The pull that was [remembered](Self::remember).
    pub fn recall<'a>(&'a self, table: &'a Table, offsets: &'a [usize]) -> Pull<'a> {
        let pull = Pull::new(table, &self.keys).zeros_for_missing(self.zeros);
        let bags = self.pooling.map(|pooling| Bags::new(offsets, pooling));
        bags.map_or(pull, |bags| {
            pull.bags(self.weights().map_or(bags, |it| bags.weights(it)))
        })
    }

    /// Reads what is mapped, and requests the rest.
    pub fn fetch(
        &mut self,
        index: usize,
        pull: &Pull<'_>,
        out: &mut [f32],
        requests: &mut Requests<'_>,
        share: &mut BagShare,
        stored: &mut Vec<u64>,
    ) -> Result<()> {
        let (session, table, dim) = (requests.session, &*pull.table.state, self.dim);
        let fill = |seed: u64, key: u64, row: &mut [f32]| {
            if pull.zeros {
                row.fill(0.0)
            } else {
                table.spec.options.init.fill_seeded(seed, key, 0, row)
            }
        };
        let mut try_mapped = self.mapped;
        if try_mapped && session.servers() == 1 {
            let read = |view: &PoolView, Location { address, seed, .. }| {
                let read = |entries: Range<usize>, rows: &mut [f32]| {
                    let keys = &pull.keys[entries];
                    view.read(address, dim, keys, rows, |i, row| fill(seed, keys[i], row))
                };
                let all = 0..pull.keys.len();
                match (self.path, self.pooling) {
                    (Path::Pooled, Some(pooling)) => self.pool_in_turns(pooling, out, read),
                    (Path::Staged, _) => read(all, &mut self.rows[..pull.keys.len() * dim]),
                    _ => read(all, out),
                }
            };
            if let Some(loads) = crate::mapped::read_mapped(session, table, ServerId::FIRST, read)?
            {
                self.loads = Loads::One(loads);
                return Ok(());
            }
            try_mapped = false;
            if self.path == Path::Pooled {
                self.path = Path::Staged;
                self.make_room(pull.keys.len());
            }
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
        for server in session.all() {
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
                self.request_bags(server, index, flags, requests, share);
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
                let read = |view: &PoolView, Location { address, seed, .. }| {
                    view.read_at(address, dim, stored, positions, rows, |i, row| {
                        fill(seed, keys[i], row)
                    })
                };
                if let Some(loads) = crate::mapped::read_mapped(session, table, server, read)? {
                    self.loads.add(Loads::One(loads));
                    continue;
                }
            }
            let piece_len = (session.piece_bytes[server] / (self.element().words(dim) * 4))
                .max((slots.len() / MAX_PIECES).min(self.longest_piece()))
                .max(1);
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

    /// The most rows, or bags, in one piece.
    fn longest_piece(&self) -> usize {
        MAX_PIECE_BYTES / (self.dim * 4)
    }

    /// Has a server pool the bags that it has keys of.
    fn request_bags(
        &mut self,
        server: ServerId,
        index: usize,
        flags: u16,
        requests: &mut Requests<'_>,
        share: &mut BagShare,
    ) {
        let (first, weights) = (
            self.asked.len(),
            Some(&self.weights[..]).filter(|weights| !weights.is_empty()),
        );
        let bags = share.occupied(&self.route, server, &self.ends, weights, &mut self.asked);
        let keys = &self.route.keys[self.route.of(server)];
        let (count, longest) = (bags.ends.len(), self.longest_piece());
        if count <= longest {
            return requests.add(
                server,
                index,
                self,
                first..first + count,
                flags,
                Some((keys, bags)),
            );
        }
        let mut run = BagRun::default();
        for start in (0..count).step_by(longest) {
            let end = count.min(start + longest);
            requests.add(
                server,
                index,
                self,
                first + start..first + end,
                flags,
                Some(run.of(keys, bags, start..end)),
            );
        }
    }

    pub fn absorb(&mut self, slots: Range<usize>, body: &mut &[u8], out: &mut [f32]) -> Result<()> {
        if slots.is_empty() {
            return Ok(());
        }
        if let (Path::Folded, Some(pooling)) = (self.path, self.pooling) {
            let mut rows = take_array::<f32>(body, slots.len() * self.dim)?;
            for run in self.asked[slots].chunk_by(|&this, &next| this + 1 == next) {
                let bags = &mut out[run[0] as usize * self.dim..][..run.len() * self.dim];
                pooling.fold(bags, rows.split_off(..bags.len()).expect("a row a bag"));
            }
            return Ok(());
        }
        let (dim, element) = (self.dim, self.element());
        let rows = take_array::<f32>(body, slots.len() * element.words(dim))?;
        let out = if self.path == Path::Staged {
            &mut self.rows[..]
        } else {
            out
        };
        // Positions rise within a server's slots, so this finds a run with no gaps.
        let positions = &self.route.first[slots];
        if element != Dtype::Float32 {
            element.decode(dim, rows, Some(positions), out);
        } else if (positions[positions.len() - 1] - positions[0]) as usize == positions.len() - 1 {
            out[positions[0] as usize * dim..][..rows.len()].copy_from_slice(rows);
        } else {
            for (&position, row) in positions.iter().zip(rows.chunks_exact(dim)) {
                out[position as usize * dim..][..dim].copy_from_slice(row);
            }
        }
        Ok(())
    }

    pub fn finish(&mut self, out: &mut [f32]) {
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
