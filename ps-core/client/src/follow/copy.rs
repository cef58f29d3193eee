//! Brings one table's copy up to date: asks every server which keys have changed, and pulls their rows.

use std::time::Instant;

use sparsewire_engine::TableCopy;
use sparsewire_protocol::{Control, Delta, ServerId};
use sparsewire_store::{Distinct, slot_of};

use super::Origin;
use crate::call::Call;
use crate::pull::{self, Loads};
use crate::recycle::Recycled;
use crate::{Client, Error, ErrorKind, Pull, Result, Table};

/// The values that are pulled at once, which stay in cache until they are written.
const VALUES_AT_ONCE: usize = 1 << 17;
const KEYS_A_PART: usize = 1 << 14;

/// What all tables share in one step.
#[derive(Default)]
pub(super) struct Round {
    /// Counts the steps. Rows are stamped with it.
    number: u32,
    start: Option<Instant>,
    /// The servers' count of loads. Rows of another may belong to another checkpoint.
    loads: u32,
    /// Whether every table that needs a new copy has one.
    pub has_all: bool,
    written: Vec<u64>,
    removed: Vec<u64>,
    distinct: Distinct,
    values: Vec<f32>,
}

impl Round {
    pub fn begin(&mut self, start: Instant, loads: u32) {
        (self.number, self.start, self.loads, self.has_all) =
            (self.number.wrapping_add(1), Some(start), loads, true);
    }
}

pub(super) struct Followed {
    pub origin: Origin,
    pub copy: TableCopy,
    /// By server.
    shares: Vec<Share>,
}

#[derive(Clone, Default)]
struct Share {
    /// That of its last request, unless it has to start anew.
    turn: Option<u64>,
    /// The flags of the last reply.
    flags: u64,
    pass: Option<Pass>,
    has_rows: bool,
    as_of: Option<Instant>,
}

#[derive(Clone, Copy)]
struct Pass {
    round: u32,
    start: Option<Instant>,
    /// Whether rows that it does not stamp are gone.
    sweeps: bool,
}

fn overtaken() -> Error {
    Error::new(ErrorKind::Moved, "the table was replaced while it was read")
}

/// Drops repeats, and keys that are `removed`. A long list is first dealt into parts that fit the cache.
fn keep_distinct(keys: &mut Vec<u64>, removed: &[u64], distinct: &mut Distinct) -> Result<()> {
    let count = (keys.len() / KEYS_A_PART).next_power_of_two().min(1 << 10);
    let mut parts = vec![(Vec::new(), Vec::new()); count];
    let part_of = |key| slot_of(key) as usize & (count - 1);
    keys.drain(..)
        .for_each(|key| parts[part_of(key)].0.push(key));
    removed
        .iter()
        .for_each(|&key| parts[part_of(key)].1.push(key));
    for (written, removed) in parts {
        distinct.make_room(written.len() + removed.len())?;
        distinct.reset(written.len() + removed.len());
        removed.into_iter().for_each(|key| _ = distinct.insert(key));
        keys.extend(written.into_iter().filter(|&key| distinct.insert(key).1));
    }
    Ok(())
}

impl Followed {
    pub fn new(origin: Origin, copy: TableCopy) -> Self {
        Self {
            origin,
            copy,
            shares: Vec::new(),
        }
    }

    /// It has everything that was acknowledged before this moment.
    pub fn as_of(&self) -> Option<Instant> {
        self.shares.iter().map(|share| share.as_of).min().flatten()
    }

    pub fn is_whole(&self) -> bool {
        self.as_of().is_some()
    }

    /// Returns whether a pass is under way or is needed.
    pub fn update(&mut self, source: &Client, name: &str, round: &mut Round) -> Result<bool> {
        let session = &source.session;
        let table = match session.catalog.known(session, name, self.origin.id) {
            Some(table) => table,
            None => session.catalog.open(session, name)?,
        };
        if table.state.id() != self.origin.id {
            return Err(overtaken());
        }
        self.shares.resize(session.servers(), Share::default());
        let updated = self
            .ask(&table, round)
            .and_then(|()| self.apply(&table, round))
            .and_then(|()| self.end_passes(&table, round));
        // The servers have forgotten the keys that were not applied.
        updated.inspect_err(|_| self.shares.iter_mut().for_each(|share| share.turn = None))?;
        Ok(self
            .shares
            .iter()
            .any(|share| share.flags & (Delta::PASSING | Delta::GAPS) != 0))
    }

    fn ask(&mut self, table: &Table, round: &mut Round) -> Result<()> {
        round.written.clear();
        round.removed.clear();
        let mut servers = Vec::from_iter(table.session.all());
        while !servers.is_empty() {
            let mut call = Recycled::<Call>::new();
            for &server in &servers {
                let turn = &mut self.shares[server].turn;
                let turn = *turn
                    .insert(turn.map_or(u64::from(round.number) << 32, |it| it.wrapping_add(1)));
                call.add_control(
                    [server],
                    &Control::Changes {
                        table: self.origin.id,
                        turn,
                    },
                );
            }
            let mut is_overtaken = false;
            table.session.exchange.run(call, &mut |number, body| {
                let (delta, share) = (Delta::parse(body)?, &mut self.shares[servers[number]]);
                table
                    .state
                    .placement
                    .check_range(table.name(), delta.written)?;
                if delta.has(Delta::BEGINS) {
                    let sweeps = delta.has(Delta::SWEEPS) && share.has_rows;
                    share.pass = Some(Pass {
                        round: round.number,
                        start: round.start,
                        sweeps,
                    });
                }
                (share.flags, share.has_rows) =
                    (delta.flags, share.has_rows || !delta.written.is_empty());
                is_overtaken |= delta.loads != round.loads;
                round.written.extend_from_slice(delta.written);
                round.removed.extend_from_slice(delta.removed);
                Ok(())
            })?;
            if is_overtaken {
                return Err(overtaken());
            }
            servers.retain(|&server| self.shares[server].flags & Delta::MORE != 0);
        }
        Ok(())
    }

    fn apply(&mut self, table: &Table, round: &mut Round) -> Result<()> {
        let Round {
            written,
            removed,
            distinct,
            values,
            ..
        } = round;
        self.copy.remove(removed);
        keep_distinct(written, removed, distinct)?;
        for keys in written.chunks(VALUES_AT_ONCE.div_ceil(table.dim())) {
            values.resize(keys.len() * table.dim(), 0.0);
            let mut read =
                || pull::read(&table.session, &[Pull::new(table, keys)], &mut [values], 0);
            if read()? != Loads::One(round.loads) {
                // A mapping knows only the count that there was when it was made.
                table.state.locations.iter().for_each(|it| it.store(None));
                if read()? != Loads::One(round.loads) {
                    return Err(overtaken());
                }
            }
            self.copy.write(keys, values, round.number)?;
        }
        Ok(())
    }

    fn end_passes(&mut self, table: &Table, round: &Round) -> Result<()> {
        let ended = |share: &Share| share.pass.filter(|_| share.flags & Delta::PASSING == 0);
        if self.shares.iter().filter_map(ended).any(|pass| pass.sweeps) {
            self.copy.sweep(&|key, stamp| {
                let server: ServerId = table.state.placement.server_of(key);
                ended(&self.shares[server])
                    .is_some_and(|pass| pass.sweeps && (stamp.wrapping_sub(pass.round) as i32) < 0)
            })?;
        }
        for share in self
            .shares
            .iter_mut()
            .filter(|it| it.flags & Delta::PASSING == 0)
        {
            let passed = share.pass.take().and_then(|pass| pass.start);
            share.as_of = share.as_of.max(if share.flags & Delta::GAPS == 0 {
                round.start
            } else {
                passed
            });
        }
        Ok(())
    }
}
