//! Sorts a batch of keys by server, and remembers where each came from.

use sparsewire_protocol::ServerId;
use std::ops::Range;

use sparsewire_protocol::Placement;
use sparsewire_protocol::WireBags;
use sparsewire_protocol::pooling::ranges_of;
use sparsewire_store::Distinct;

/// A batch's keys, grouped by server. An index into [`keys`](Self::keys) is called a slot.
#[derive(Default)]
pub(crate) struct Route {
    pub keys: Vec<u64>,
    /// For each slot, the first position in the batch that has its key.
    pub first: Vec<u32>,
    /// For each position in the batch, its slot.
    pub slots: Vec<u32>,
    /// Where each server's slots end.
    ends: Vec<usize>,
    distinct: Distinct,
    scratch: Vec<(u64, u32, u32)>,
}

impl Route {
    /// With `merge`, equal keys share a slot.
    pub fn plan(&mut self, keys: &[u64], placement: &Placement, merge: bool) {
        self.keys.clear();
        self.first.resize(keys.len(), 0);
        self.slots.resize(keys.len(), 0);
        if merge {
            self.distinct.set(keys, &mut self.slots, &mut self.first);
            self.keys.extend_from_slice(self.distinct.keys());
            self.first.truncate(self.keys.len());
        } else {
            self.keys.extend_from_slice(keys);
            (0..)
                .zip(&mut self.first)
                .for_each(|(position, first)| *first = position);
            self.slots.copy_from_slice(&self.first);
        }
        self.ends.clear();
        if placement.servers() == 1 {
            self.ends.push(self.keys.len());
        } else {
            self.group(placement);
        }
    }

    /// A stable counting sort by server.
    fn group(&mut self, placement: &Placement) {
        self.ends.resize(placement.servers(), 0);
        self.scratch.clear();
        self.scratch
            .extend(self.keys.iter().zip(&self.first).map(|(&key, &first)| {
                let server = placement.server_of(key);
                self.ends[server] += 1;
                (key, first, server.0)
            }));
        // Each entry of `ends` becomes its server's start, and moves to the end as slots are dealt.
        self.ends
            .iter_mut()
            .fold(0, |start, count| start + std::mem::replace(count, start));
        for (key, first, server_then_slot) in &mut self.scratch {
            let slot = &mut self.ends[*server_then_slot as usize];
            (self.keys[*slot], self.first[*slot], *server_then_slot) = (*key, *first, *slot as u32);
            *slot += 1;
        }
        self.slots
            .iter_mut()
            .for_each(|slot| *slot = self.scratch[*slot as usize].2);
    }

    /// The slots of the keys that `server` holds.
    pub fn of(&self, server: ServerId) -> Range<usize> {
        server
            .index()
            .checked_sub(1)
            .map_or(0, |previous| self.ends[previous])..self.ends[server]
    }

    pub fn server_of(&self, slot: usize) -> ServerId {
        ServerId(self.ends.partition_point(|&end| end <= slot) as u32)
    }

    /// The positions whose key came earlier in the batch too, each with its slot.
    pub fn repeats(&self) -> impl Iterator<Item = (usize, usize)> {
        let slots = if self.keys.len() < self.slots.len() {
            &self.slots[..]
        } else {
            &[]
        };
        slots
            .iter()
            .map(|&slot| slot as usize)
            .enumerate()
            .filter(|&(position, slot)| self.first[slot] as usize != position)
    }

    pub fn capacity_bytes(&self) -> usize {
        self.keys.capacity() * 16 + self.scratch.capacity() * 16 + self.distinct.capacity_bytes()
    }
}

/// The entries of a batch's bags that one server holds.
#[derive(Default)]
pub(crate) struct BagShare {
    ends: Vec<u32>,
    rows: Vec<u32>,
    weights: Vec<f32>,
}

/// Some of a share's bags, with a key for each of their entries.
#[derive(Default)]
pub(crate) struct BagRun {
    keys: Vec<u64>,
    ends: Vec<u32>,
    rows: Vec<u32>,
}

impl BagRun {
    /// The bags in `range` of `all`, whose entries point into `keys`.
    pub fn of<'a>(
        &'a mut self,
        keys: &[u64],
        all: WireBags<'a>,
        range: Range<usize>,
    ) -> (&'a [u64], WireBags<'a>) {
        let start = range.start.checked_sub(1).map_or(0, |last| all.ends[last]);
        let entries = start as usize..all.ends[range.end - 1] as usize;
        self.keys.clear();
        self.keys.extend(
            all.rows[entries.clone()]
                .iter()
                .map(|&at| keys[at as usize]),
        );
        self.ends.clear();
        self.ends
            .extend(all.ends[range].iter().map(|end| end - start));
        self.rows.clear();
        self.rows.extend(0..entries.len() as u32);
        let bags = WireBags {
            ends: &self.ends,
            rows: &self.rows,
            weights: all.weights.map(|weights| &weights[entries]),
        };
        (&self.keys, bags)
    }
}

impl BagShare {
    /// The bags that the server has entries of, whose numbers it adds to `held`.
    pub fn occupied(
        &mut self,
        route: &Route,
        server: ServerId,
        ends: &[u32],
        weights: Option<&[f32]>,
        held: &mut Vec<u32>,
    ) -> WireBags<'_> {
        self.of(route, server, ends, weights);
        let (mut bag, mut start) = (0, 0);
        self.ends.retain(|&end| {
            let has_entries = end > start;
            held.extend(has_entries.then_some(bag));
            (bag, start) = (bag + 1, end);
            has_entries
        });
        WireBags {
            ends: &self.ends,
            rows: &self.rows,
            weights: weights.map(|_| &self.weights[..]),
        }
    }

    /// `ends` and `weights` describe the whole batch.
    pub fn of(
        &mut self,
        route: &Route,
        server: ServerId,
        ends: &[u32],
        weights: Option<&[f32]>,
    ) -> WireBags<'_> {
        let held = route.of(server);
        self.ends.clear();
        self.rows.clear();
        self.weights.clear();
        for bag in ranges_of(ends) {
            for position in bag.filter(|&position| held.contains(&(route.slots[position] as usize)))
            {
                self.rows.push(route.slots[position] - held.start as u32);
                self.weights
                    .extend(weights.map(|weights| weights[position]));
            }
            self.ends.push(self.rows.len() as u32);
        }
        WireBags {
            ends: &self.ends,
            rows: &self.rows,
            weights: weights.map(|_| &self.weights[..]),
        }
    }
}
