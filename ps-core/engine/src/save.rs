//! A save's part on one server, and the turn on the disk that saves and loads take.

use std::collections::{HashMap, HashSet};
use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Poll, Waker};

use parking_lot::Mutex;
use sparsewire_checkpoint::{
    Checkpoint, Directory, Draft, Manifest, Moment, RowSet, ShareWriter, TableEntry, failure,
};
use sparsewire_protocol::{ClientId, Decision, Error, ErrorKind, Result, SaveStep, Saved, TableId};

use crate::catalog::Catalog;
use crate::freeze::{Freezer, Room};
use crate::journal::Event;
use crate::layer::Source;
use crate::lock::Work;
use crate::state::State;
use crate::table::{Claim, Table};
use crate::watch::Base;
use crate::{apply, change};

/// What a server's saves and loads are doing.
#[derive(Clone, Copy, Debug)]
pub struct CheckpointStatus {
    /// A client is leading one. It ends when that is done, gives up, dies or lets its lease run out.
    pub is_running: bool,
    /// The last one is clearing up, or its client has yet to be told the result.
    pub is_ending: bool,
    /// If the latest was the save that exiting servers wait for, whether it succeeded.
    pub last_save: Option<bool>,
}

#[derive(Default)]
pub(crate) struct Checkpoints(Arc<Mutex<Inner>>);

#[derive(Default)]
struct Inner {
    is_taken: bool,
    waiters: Vec<Waker>,
    is_closed: bool,
    leader: Option<ClientId>,
    last_save: Option<bool>,
}

/// The right to use the directory. A save that was given up keeps it until it has removed its files.
pub(crate) struct DiskTurn(Arc<Mutex<Inner>>);

impl Drop for DiskTurn {
    fn drop(&mut self) {
        let mut inner = self.0.lock();
        inner.is_taken = false;
        inner.waiters.drain(..).for_each(Waker::wake);
    }
}

impl Checkpoints {
    pub fn close(&self) {
        self.0.lock().is_closed = true;
    }

    pub fn note_start(&self, leader: ClientId) {
        let mut inner = self.0.lock();
        (inner.leader, inner.last_save) = (Some(leader), None);
    }

    pub fn note_last_save(&self, is_made: bool) {
        self.0.lock().last_save = Some(is_made);
    }
}

pub(crate) fn status(state: &State) -> CheckpointStatus {
    let is_running = state.changes.checkpoint_leader().is_some();
    let Inner {
        is_taken,
        leader,
        last_save,
        ..
    } = *state.checkpoints.0.lock();
    let is_ending = is_taken || leader.is_some_and(|client| state.sessions.is_owed_a_reply(client));
    CheckpointStatus {
        is_running,
        is_ending,
        last_save,
    }
}

pub(crate) fn directory(state: &State) -> Result<&Directory> {
    state.config.checkpoints.as_ref().ok_or_else(|| {
        failure("it has no checkpoint directory. Start it with --checkpoint-dir or SPARSEWIRE_CHECKPOINT_DIR")
    })
}

/// Waits until no earlier save or load is using the directory.
pub(crate) async fn take_turn(work: &Work) -> Result<(&Directory, DiskTurn)> {
    let directory = directory(&work.state)?;
    let shared = &work.state.checkpoints.0;
    let turn = poll_fn(|context| {
        let mut inner = shared.lock();
        if inner.is_closed {
            Poll::Ready(Err(Error::new(
                ErrorKind::Disconnected,
                "it is shutting down",
            )))
        } else if std::mem::replace(&mut inner.is_taken, true) {
            inner.waiters.push(context.waker().clone());
            Poll::Pending
        } else {
            Poll::Ready(Ok(DiskTurn(shared.clone())))
        }
    });
    let turn = turn.await?;
    work.check().map(|()| (directory, turn))
}

/// Dropping it removes the files that will never be committed.
pub(crate) struct Save {
    name: String,
    directory: Directory,
    base: Option<Checkpoint>,
    /// Once it is marked: this server's manifest without its parts, and for each table what those are to hold.
    marked: Option<(Manifest, Vec<Vec<Source>>)>,
    writer: Option<ShareWriter>,
    /// On the first server.
    draft: Option<Draft>,
    _turn: DiskTurn,
}

impl Save {
    pub async fn begin(work: &Work, name: String, base: Option<&str>) -> Result<Self> {
        sparsewire_protocol::check_checkpoint_name(&name)?;
        let (directory, turn) = take_turn(work).await?;
        let warn = |error: &Error| {
            tracing::warn!("saving {name:?} whole, since its base cannot be read: {error}")
        };
        Ok(Self {
            base: base.and_then(|base| directory.open(base).inspect_err(warn).ok()),
            name,
            directory: directory.clone(),
            marked: None,
            writer: None,
            draft: None,
            _turn: turn,
        })
    }

    /// Those of the named tables that exist, or all but the scratch ones.
    pub fn select(catalog: &Catalog, names: Option<Vec<String>>) -> Vec<TableId> {
        match names.map(HashSet::<String>::from_iter) {
            Some(names) => catalog.ids_where(|table| names.contains(&table.spec.name)),
            None => catalog.ids_where(|table| !table.spec.is_scratch()),
        }
    }

    pub async fn step(&mut self, work: &Work, step: SaveStep) -> Result<Saved> {
        match (step, self.marked.take().filter(|_| self.writer.is_none())) {
            (SaveStep::Level(rounds), None) => catch_up(work, &rounds).map(|()| level(&work.state)),
            (SaveStep::Mark(decision), None) if self.writer.is_none() => {
                self.mark(work, &decision).map(|()| Saved::default())
            }
            (SaveStep::Write, Some((list, sources))) => {
                let bytes = self.write(work, list, sources).await?;
                Ok(Saved {
                    bytes,
                    ..Saved::default()
                })
            }
            _ => Err(Error::protocol("a save is marked and then written, once")),
        }
    }

    /// Nothing here touches the disk before the tables go on.
    fn mark(&mut self, work: &Work, decision: &Decision) -> Result<()> {
        catch_up(work, &decision.rounds)?;
        let (state, turn) = (&*work.state, work.turn()?);
        let room = Room::new(state.pool.limit_bytes());
        let mut catalog = state.catalog.write();
        work.check()?;
        let list = list(work, &catalog, decision)?;
        let (base, mut sources) = (self.base.as_ref().map(|it| &*it.manifest().id), Vec::new());
        let mut copied_at_once = 0;
        for &id in &decision.saved {
            let table = catalog.get_mut(id)?;
            let moment = Moment {
                step: decision.step as u32,
                step_offset: table.step_offset,
                now_us: table.now_us(state),
            };
            let this = Base {
                id: list.id.clone(),
                step_offset: moment.step_offset,
                now_us: moment.now_us,
            };
            table.watch.begin(this, &table.contents, base);
            sources.push(freeze(table, &room, moment));
            if table.is_sync()
                && (table.spec.kind.is_dense() || table.contents.rule.steps_untouched_rows())
            {
                copied_at_once += table.contents.rows.len()
                    * ShareWriter::row_bytes(table.contents.rows.layout());
            }
        }
        drop(catalog);
        if copied_at_once <= room.limit_bytes {
            change::resume(state, || work.check())?;
            state.record(|| Event::Resume, &[]);
        }
        drop(turn);
        self.marked = Some((list, sources));
        if state.place()?.is_first() {
            let draft = Draft::begin(&self.directory, &self.name, work.id.0);
            self.draft = Some(draft.map_err(|error| match error.kind() {
                // The shard's last primary may still be clearing its attempt away.
                ErrorKind::Conflict if state.is_replica() => error.with_kind(ErrorKind::Moved),
                ErrorKind::Conflict => error.with_kind(ErrorKind::Checkpoint),
                _ => error,
            })?);
        }
        Ok(())
    }

    /// Writes this server's share, and returns the bytes of rows.
    async fn write(
        &mut self,
        work: &Work,
        mut list: Manifest,
        sources: Vec<Vec<Source>>,
    ) -> Result<u64> {
        let server = work.state.place()?.server;
        let writer = self.writer.insert(ShareWriter::join(
            &self.directory,
            &self.name,
            work.id.0,
            server,
        )?);
        let saved = self.base.iter().flat_map(|base| &base.manifest().tables);
        let saved = HashMap::<_, _>::from_iter(saved.map(|table| (table.name(), table)));
        let mut plans = Vec::new();
        for (at, sources) in sources.into_iter().enumerate() {
            let base = self.base.as_ref().zip(saved.get(list.tables[at].name()));
            for source in sources {
                let layer = base.and_then(|(base, saved)| Some((base, source.plan(base, saved)?)));
                plans.push((at, source, layer));
            }
        }
        let bytes = plans
            .iter()
            .map(|(_, source, layer)| source.bytes(layer.as_ref().map(|it| &it.1)))
            .sum();
        work.progress.set_total(bytes);
        for (at, source, layer) in plans {
            *list.tables[at].parts_mut(source.set) = source.write(work, writer, layer).await?;
        }
        // Tables that were let go may have moved on while they were written.
        work.check()?;
        writer.finish(&list).map(|()| bytes)
    }

    pub fn abort(&mut self) {
        self.writer.iter_mut().for_each(ShareWriter::discard);
    }

    pub fn commit(mut self, work: &Work) -> Result<()> {
        if self.writer.is_none() {
            return Err(Error::protocol("a save is written before it is committed"));
        }
        let Some(draft) = &mut self.draft else {
            return Ok(());
        };
        let (servers, date_ms) = (work.state.place()?.map.servers, work.state.host.date_ms());
        draft.commit(servers, date_ms, &mut |units| work.tick(units))?;
        tracing::info!("saved checkpoint {:?}", self.name);
        Ok(())
    }
}

fn catch_up(work: &Work, rounds: &[(TableId, u64)]) -> Result<()> {
    let _turn = work.turn()?;
    work.check()?;
    let result = apply::catch_up(work, rounds);
    work.state.record(|| Event::CatchUp(rounds.into()), &[]);
    result
}

/// The rounds that complete the latest batch that any held table has begun, as the first worker's pushes tell.
fn level(state: &State) -> Saved {
    let (catalog, mut saved) = (state.catalog.read(), Saved::default());
    let tables = || {
        catalog
            .held
            .iter()
            .filter_map(|&id| Some((id, catalog.get(id).ok()?.rounds()?)))
    };
    let Some((rank, open)) = state.roster.read().first_pusher() else {
        return saved;
    };
    let batch = tables()
        .map(|(_, rounds)| rounds.applied_batch(rank))
        .max()
        .unwrap_or(0);
    for (id, rounds) in tables() {
        let (round, is_lacking) = rounds.end_of_batch(rank, batch, open == Some(batch));
        saved.rounds.push((id, round));
        saved.is_mid_batch |= is_lacking;
    }
    saved
}

/// Gives a table its part in the save, and returns its sets.
fn freeze(table: &mut Table, room: &Arc<Room>, moment: Moment) -> Vec<Source> {
    let frozen = [RowSet::Rows, RowSet::Candidates]
        .map(|set| table.contents.set(set).filter(|_| table.is_sync()));
    let freezer = Freezer::new(room, frozen);
    table.freezer = Some(freezer.clone());
    let source = |set| {
        Some(Source {
            set,
            rows: table.contents.set(set)?.clone(),
            watch: table.watch.clone(),
            freezer: freezer.clone(),
            place: table.place,
            placement: table.placement,
            moment,
        })
    };
    RowSet::ALL.into_iter().filter_map(source).collect()
}

/// This server's manifest without its parts.
fn list(work: &Work, catalog: &Catalog, decision: &Decision) -> Result<Manifest> {
    if decision.saved.len() > catalog.held.len() {
        return Err(Error::protocol("more tables are to be saved than are held"));
    }
    let tables = decision
        .saved
        .iter()
        .map(|&id| catalog.get(id))
        .collect::<Result<Vec<_>>>()?;
    tables.iter().try_for_each(|table| table.check_present())?;
    let partial_updates = HashMap::<_, _>::from_iter(decision.partial_updates.iter().copied());
    let entry = |table: &&Table| TableEntry {
        definition: table.spec.clone(),
        created_with: table.created_with.clone(),
        optimizer: table.contents.optimizer.clone(),
        state_len: table.contents.rows.layout().state_len,
        updates: table
            .updates
            .load(Relaxed)
            .saturating_add(partial_updates.get(&table.id).copied().unwrap_or(0)),
        initialised: matches!(*table.claim.lock(), Claim::Done),
        parts: Vec::new(),
        candidates: Vec::new(),
    };
    Ok(Manifest {
        id: Manifest::id_of(work.id.0),
        saved_at_ms: 0,
        servers: work.state.place()?.map.servers,
        step: decision.step,
        schedule: catalog
            .schedule
            .as_ref()
            .map(|(schedule, _)| schedule.clone()),
        default_optimizer: catalog.default_optimizer.clone(),
        tables: tables.iter().map(entry).collect(),
    })
}
