//! A save's part on one server, and the turn on the disk that saves and loads take.

use std::collections::{HashMap, HashSet};
use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Poll, Waker};

use parking_lot::Mutex;
use sparsewire_checkpoint::{
    Directory, Draft, Manifest, Moment, PartEntry, ShareWriter, TableEntry, failure,
};
use sparsewire_protocol::{ClientId, Decision, Error, ErrorKind, Placement, Result, TableId};
use sparsewire_store::Rows;

use crate::apply;
use crate::catalog::Catalog;
use crate::journal::Event;
use crate::lock::Work;
use crate::state::State;
use crate::table::{Claim, Table};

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

/// Waits until no earlier save or load is using the directory.
pub(crate) async fn take_turn(work: &Work) -> Result<(&Directory, DiskTurn)> {
    let Some(directory) = &work.state.config.checkpoints else {
        return Err(failure(
            "it has no checkpoint directory. Start it with --checkpoint-dir or SPARSEWIRE_CHECKPOINT_DIR",
        ));
    };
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
    writer: Option<ShareWriter>,
    /// On the first server.
    draft: Option<Draft>,
    _turn: DiskTurn,
}

/// What is to be written of a table, apart from its entry.
struct Source {
    rows: Arc<Rows>,
    candidates: Option<Arc<Rows>>,
    placement: Placement,
    moment: Moment,
}

impl Save {
    pub async fn begin(work: &Work, name: String) -> Result<Self> {
        let (directory, turn) = take_turn(work).await?;
        let is_first = work.state.place()?.is_first();
        let draft = is_first
            .then(|| Draft::begin(directory, &name, work.id.0))
            .transpose()
            .map_err(|error| match error.kind() {
                // The shard's last primary may still be clearing its attempt away.
                ErrorKind::Conflict if work.state.is_replica() => error.with_kind(ErrorKind::Moved),
                ErrorKind::Conflict => error.with_kind(ErrorKind::Checkpoint),
                _ => error,
            })?;
        Ok(Self {
            name,
            directory: directory.clone(),
            writer: None,
            draft,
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

    /// Writes this server's share of the decision's tables, and returns the bytes of rows.
    pub async fn write(&mut self, work: &Work, decision: &Decision) -> Result<u64> {
        let place = work.state.place()?;
        if self.writer.is_some() {
            return Err(Error::protocol("a save is written once"));
        }
        let writer = self.writer.insert(ShareWriter::join(
            &self.directory,
            &self.name,
            work.id.0,
            place.server,
        )?);
        catch_up(work, decision)?;
        let (mut list, sources) = list(work, decision, writer.id())?;
        let sets = sources
            .iter()
            .flat_map(|source| source.candidates.iter().chain([&source.rows]));
        let bytes = sets.map(|rows| ShareWriter::bytes_of(rows)).sum();
        work.progress.set_total(bytes);
        for (entry, source) in list.tables.iter_mut().zip(&sources) {
            // In this order, a key that is admitted meanwhile is in both sets rather than neither.
            if let Some(candidates) = &source.candidates {
                entry.candidates = write_rows(work, writer, candidates, source).await?;
            }
            entry.parts = write_rows(work, writer, &source.rows, source).await?;
        }
        // Tables that were let go may have moved on while they were written.
        work.check()?;
        writer.finish(&list).map(|()| bytes)
    }

    pub fn abort(&mut self) {
        self.writer.iter_mut().for_each(ShareWriter::discard);
    }

    pub fn commit(mut self, work: &Work) -> Result<()> {
        let Some(draft) = &mut self.draft else {
            return Ok(());
        };
        let (servers, date_ms) = (work.state.place()?.map.servers, work.state.host.date_ms());
        draft.commit(servers, date_ms, &mut |units| work.tick(units))?;
        tracing::info!("saved checkpoint {:?}", self.name);
        Ok(())
    }
}

fn catch_up(work: &Work, decision: &Decision) -> Result<()> {
    let _turn = work.turn()?;
    work.check()?;
    let result = apply::catch_up(work, &decision.rounds);
    work.state
        .record(|| Event::CatchUp(decision.rounds.clone()), &[]);
    result
}

/// This server's manifest without its parts, and the rows that those are to hold.
fn list(work: &Work, decision: &Decision, id: &str) -> Result<(Manifest, Vec<Source>)> {
    let catalog = work.state.catalog.read();
    work.check()?;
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
    let list = Manifest {
        id: id.to_owned(),
        saved_at_ms: 0,
        servers: work.state.place()?.map.servers,
        step: decision.step,
        schedule: catalog
            .schedule
            .as_ref()
            .map(|(schedule, _)| schedule.clone()),
        default_optimizer: catalog.default_optimizer.clone(),
        tables: tables.iter().map(entry).collect(),
    };
    let source = |table: &&Table| Source {
        rows: table.contents.rows.clone(),
        candidates: table.contents.candidates.clone(),
        placement: table.placement,
        moment: Moment {
            step: decision.step as u32,
            step_offset: table.step_offset,
            now_us: table.now_us(&work.state),
        },
    };
    Ok((list, tables.iter().map(source).collect()))
}

async fn write_rows(
    work: &Work,
    writer: &mut ShareWriter,
    rows: &Rows,
    source: &Source,
) -> Result<Vec<PartEntry>> {
    let mut rows = writer.rows(rows, source.placement, source.moment)?;
    while let Some(bytes) = rows.step()? {
        work.pause(bytes.max(1)).await?;
    }
    rows.finish()
}
