//! Turns one push into the sections of its requests.

use std::cell::RefCell;
use std::thread::LocalKey;

use sparsewire_protocol::finite::{ORDINARY_FACTOR, check_finite, check_weights, check_within};
use sparsewire_protocol::pooling::accumulate;
use sparsewire_protocol::{Op, Target, array_mut, flag, padded, take_array};
use sparsewire_store::optim::vector;
use sparsewire_store::{Dtype, Rounding};

use super::Push;
use crate::call::Call;
use crate::limits::MAX_FRAME_BYTES;
use crate::recycle::{Recycle, Shelf};
use crate::route::{BagShare, Route};
use crate::{Bags, Error, ErrorKind, Pooling, Result};

#[derive(Default)]
pub(super) struct Encoder {
    route: Route,
    /// For a pooled push: the bags' ends, and each position's bag and factor.
    ends: Vec<u32>,
    bag_of: Vec<u32>,
    factors: Vec<f32>,
    share: BagShare,
    /// Where the values start in each server's frame.
    starts: Vec<usize>,
    /// Whether each server has keys in the call.
    pub has_keys: Vec<bool>,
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
    pub fn encode(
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
