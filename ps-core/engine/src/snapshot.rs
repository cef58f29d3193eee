//! All of a replica's state but its rows, for a new copy to start from and for copies to be compared by.
//!
//! The caller has the turn, so no round is being applied.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;

use serde::{Deserialize, Serialize};
use sparsewire_protocol::{CheckpointInfo, ClientId, Error, Result, TableId, TableSpec, hash_key};
use sparsewire_store::optim::{Optimizer, Schedule};

use crate::contents::{Contents, stand_in};
use crate::evict::Clock;
use crate::journal::{Blocks, take_block, take_json};
use crate::rounds::Rounds;
use crate::sessions::Session;
use crate::shard::ShardKeys;
use crate::state::State;
use crate::table::Table;

#[derive(Serialize, Deserialize)]
struct Head {
    step: u64,
    loads: u32,
    checkpoint: Option<CheckpointInfo>,
    default_optimizer: Option<Optimizer>,
    schedule: Option<Schedule>,
    before_load: BTreeMap<TableId, TableSpec>,
    marks: BTreeMap<ClientId, u64>,
    tables: usize,
    sessions: usize,
}

#[derive(Serialize, Deserialize)]
struct TableHead {
    id: TableId,
    spec: TableSpec,
    created_with: Option<Optimizer>,
    optimizer: Option<Optimizer>,
    updates: u64,
    partial_updates: u64,
    step_offset: u32,
    loaded: u32,
    eviction: Option<(Clock, [u64; 2])>,
    is_vacant: bool,
}

/// What is the same on every copy, at the same entry.
fn put_shared(state: &State, blocks: &mut Blocks) {
    let sessions = state.sessions.all();
    {
        let catalog = state.catalog.read();
        blocks.put_json(&Head {
            step: state.step(),
            loads: catalog.loads,
            checkpoint: catalog.checkpoint.clone(),
            default_optimizer: catalog.default_optimizer.clone(),
            schedule: catalog.schedule.as_ref().map(|(it, _)| it.clone()),
            before_load: catalog.before_load.clone(),
            marks: state.shards.marks().clone(),
            tables: catalog.tables().len(),
            sessions: sessions.len(),
        });
        blocks.put_json(&*state.roster.read());
        catalog.tables().for_each(|table| put_table(table, blocks));
    }
    for session in sessions {
        blocks.put_json(&*session.lock());
    }
}

fn put_table(table: &Table, blocks: &mut Blocks) {
    blocks.put_json(&TableHead {
        id: table.id,
        spec: table.spec.clone(),
        created_with: table.created_with.clone(),
        optimizer: table.contents.optimizer.clone(),
        updates: table.updates.load(SeqCst),
        partial_updates: table.partial_updates.load(SeqCst),
        step_offset: table.step_offset,
        loaded: table.loaded,
        eviction: (table.eviction.as_ref()).map(|it| (*it.clock.lock(), *it.hands.lock())),
        is_vacant: table.contents.is_vacant,
    });
    blocks.put_json(&*table.claim.lock());
    if let Some(mut rounds) = table.rounds() {
        blocks.put_json(&*rounds);
        for push in rounds.pushes() {
            blocks.put(&push.shares[0].keys);
            blocks.put(&push.shares[0].grads);
        }
    }
}

pub(crate) fn digest(state: &State) -> u64 {
    let mut blocks = Blocks::default();
    put_shared(state, &mut blocks);
    hash_key(blocks.0.bytes(), 0)
}

/// No change but a save may be past its lock.
pub(crate) fn take(state: &State) -> Blocks {
    let mut blocks = Blocks::default();
    put_shared(state, &mut blocks);
    for session in state.sessions.all() {
        blocks.put_json(&session.lock().unclaimed);
    }
    blocks.put_json(&(state.changes.summary(), &state.catalog.read().held));
    blocks
}

/// Fills an engine that is empty. Its tables' rows are yet to come.
pub(crate) fn restore(state: &State, mut bytes: &[u8]) -> Result<()> {
    let bytes = &mut bytes;
    let head: Head = take_json(bytes)?;
    state.step.store(head.step, SeqCst);
    *state.shards.marks() = head.marks;
    *state.roster.write() = take_json(bytes)?;
    for _ in 0..head.tables {
        let table = take_table(state, bytes)?;
        state.catalog.write().insert(table)?;
    }
    let sessions = (0..head.sessions).map(|_| take_json(bytes));
    for mut session in sessions.collect::<Result<Vec<Session>>>()? {
        session.unclaimed = take_json(bytes)?;
        state.sessions.insert(session);
    }
    let (changes, held) = take_json(bytes)?;
    state.changes.restore(changes);
    let catalog = &mut *state.catalog.write();
    (catalog.default_optimizer, catalog.before_load, catalog.held) =
        (head.default_optimizer, head.before_load, held);
    (catalog.loads, catalog.checkpoint) = (head.loads, head.checkpoint);
    if let Some(schedule) = head.schedule {
        let rate = state.config.registry.schedule(&schedule)?;
        catalog.schedule = Some((schedule, rate));
    }
    Ok(())
}

fn take_table(state: &State, bytes: &mut &[u8]) -> Result<Table> {
    let head: TableHead = take_json(bytes)?;
    head.spec.validate()?;
    let mut contents = Contents::allocate(state, &head.spec, head.optimizer)?;
    if head.is_vacant {
        contents = contents.vacated(&stand_in(state)?);
    }
    let mut table = Table::new(state, head.id, head.spec, contents, 0)?;
    if let (Some(own), Some(theirs)) = (&mut table.eviction, head.eviction) {
        (*own.clock.get_mut(), *own.hands.get_mut()) = theirs;
    }
    (table.created_with, table.step_offset) = (head.created_with, head.step_offset);
    table.loaded = head.loaded;
    (table.updates, table.partial_updates) = (head.updates.into(), head.partial_updates.into());
    *table.claim.get_mut() = take_json(bytes)?;
    table.note_use();
    if let Some(mut rounds) = table.rounds() {
        *rounds = take_json::<Rounds>(bytes)?;
        for push in rounds.pushes() {
            let (keys, grads) = (take_block(bytes)?, take_block(bytes)?);
            if grads.len() != keys.len() * table.dim {
                return Err(Error::protocol("a staged push has the wrong length"));
            }
            let keys = std::iter::once(ShardKeys::whole(keys));
            push.extend(keys, grads, table.dim, &state.pool)?;
        }
    }
    Ok(table)
}
