//! Keeps a copy equal to its leader, by doing what the [journal](crate::journal)'s entries say.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use sparsewire_protocol::{Change, ChangeId, Error, ErrorKind, OperationId, Result, TableId};

use crate::change::{self, Built};
use crate::contents::stand_in;
use crate::journal::{Event, Journal, Tape, take_block, take_json};
use crate::lock::{self, Work};
use crate::roster::Presence;
use crate::sessions::Session;
use crate::state::State;
use crate::table::Claim;
use crate::task::{unless_a_step_panics, unless_it_panics};
use crate::{Engine, Workspace, apply, control, copy, load, peer, shrink, snapshot};

/// Replays a leader's entries on one engine. After an error, that engine is of no further use.
pub struct Replayer {
    state: Arc<State>,
    journal: Arc<Journal>,
    workspace: Workspace,
    building: Option<Building>,
    /// It has had a snapshot, and not yet all rows.
    is_partial: bool,
}

/// The open change, which each copy prepares for itself while the leader does.
struct Building {
    work: Work,
    change: Change,
    future: Pin<Box<dyn Future<Output = Result<Built>> + Send>>,
    built: Option<Result<Built>>,
}

impl Building {
    fn new(work: Work, change: Change) -> Self {
        let (theirs, to_build) = (work.clone(), change.clone());
        let build = async move { unless_a_step_panics(change::build(&theirs, to_build)).await };
        Self {
            work,
            change,
            future: Box::pin(build),
            built: None,
        }
    }

    fn poll(&mut self, context: &mut Context<'_>) -> Poll<()> {
        if self.built.is_none() {
            self.built = Some(ready!(self.future.as_mut().poll(context)));
        }
        Poll::Ready(())
    }

    async fn finish(mut self) -> Result<Built> {
        poll_fn(|context| self.poll(context)).await;
        match self.built.take().expect("it is done") {
            Ok(built) => Ok(built),
            // The leader may have begun later, when there was room or the job's size was known.
            Err(_) => unless_a_step_panics(change::build(&self.work, self.change)).await,
        }
    }
}

fn astray(what: &str) -> Error {
    Error::protocol(format!("this copy differs from its primary in {what}"))
}

impl Replayer {
    /// For a [replica](Engine::replica).
    pub fn new(engine: &Engine) -> Self {
        Self {
            state: engine.0.clone(),
            journal: engine.0.journal.clone().expect("it is a replica"),
            workspace: Workspace::default(),
            building: None,
            is_partial: false,
        }
    }

    /// Takes one step of the long work that entries have begun, and gives back what it no longer needs.
    /// `context` is woken if there is more.
    pub fn work_ahead(&mut self, context: &mut Context<'_>) {
        self.building.take_if(|it| it.work.check().is_err());
        match &mut self.building {
            Some(building) => _ = building.poll(context),
            None => self.workspace.trim(&[]),
        }
    }

    /// Replays the next entry, which is aligned to 8 bytes. A [`Conflict`](ErrorKind::Conflict) says that it
    /// comes too late for that.
    pub async fn replay(&mut self, mut entry: &[u8]) -> Result<()> {
        let (event, tape): (Event, Tape) = take_json(&mut entry)?;
        let payload = take_block(&mut entry)?;
        let mut built = None;
        if let Event::Hold(id, ..) = event
            && let Some(building) = self.building.take().filter(|it| it.work.id == id)
        {
            built = Some(building.finish().await?);
        }
        let journal = self.journal.clone();
        journal.play(tape, || {
            unless_it_panics(|| self.apply(event, payload, built))
        })
    }

    fn apply(&mut self, event: Event, payload: &[u8], built: Option<Built>) -> Result<()> {
        let state = &self.state;
        let session_of = |client| (state.sessions.get(client)).ok_or_else(|| astray("its clients"));
        match event {
            Event::Term => enter_term(state),
            Event::Hello(client) => state.sessions.insert(Session::new(client)),
            Event::Request(client) => {
                let session = session_of(client)?;
                peer::replay(state, payload, &mut session.lock(), &mut self.workspace)?
            }
            Event::Died(client) => {
                control::end_session(state, &mut session_of(client)?.lock(), Presence::Dead)
            }
            Event::Arrive(rank, is_there) => state.roster.write().set_arrival(rank, is_there),
            Event::Claim(table, client, rank) => {
                *state.catalog.read().get(table)?.claim.lock() = Claim::held_by(client, rank)
            }
            Event::Begin(id, change) => {
                let work = lock::begin(state, id, &change, self.journal.progress.clone())?;
                // Only the leader writes files.
                let is_save = matches!(*change, Change::Save { .. });
                self.building = (!is_save).then(|| Building::new(work, *change));
            }
            Event::Hold(id, tables, save) => hold(state, id, tables, save, built)?,
            Event::CatchUp(rounds) => {
                _ = apply::catch_up(&Work::alone(state, ChangeId(0)), &rounds)
            }
            Event::Vacate(ids) => {
                load::vacate_tables(&mut state.catalog.write(), &ids, &stand_in(state)?)?
            }
            Event::Resume => change::resume(state, || Ok(()))?,
            Event::Commit(id, decision, operation) => {
                lock::follow_commit(state, id, *decision)?;
                note_commit(state, operation);
            }
            Event::GiveUp(id, abort) => drop(lock::give_up(state, id, abort)),
            Event::Shrunk(table, set, operation) => {
                shrink::follow(state, table, set, operation, payload)?
            }
            Event::Snapshot => {
                self.is_partial = true;
                snapshot::restore(state, payload)?
            }
            Event::Rows(table, range) => {
                check_headroom(state)?;
                copy::write(&state.catalog.read().get(table)?.contents, range, payload)?
            }
            Event::Copied => self.is_partial = false,
            Event::CheckState(_) | Event::CheckRows(..) if self.is_partial => {}
            Event::CheckState(digest) if digest == snapshot::digest(state) => {}
            Event::CheckState(_) => return Err(astray("its rounds, workers or definitions")),
            Event::CheckRows(table, range, digest) => {
                let catalog = state.catalog.read();
                let table = catalog.get(table)?;
                if copy::digest(&table.contents, range)? != digest {
                    return Err(astray(&format!("the rows of table {:?}", table.spec.name)));
                }
            }
        }
        Ok(())
    }
}

/// A new copy gives way before the server's other shards would run out of memory.
fn check_headroom(state: &State) -> Result<()> {
    let (used, limit) = (state.pool.used_bytes(), state.pool.limit_bytes());
    if used > limit / 8 * 7 && state.pool.spill().is_none() {
        let message = format!(
            "a new copy must leave an eighth of the memory limit free, and {used} of {limit} bytes are in use"
        );
        return Err(Error::new(ErrorKind::OutOfMemory, message));
    }
    Ok(())
}

fn hold(
    state: &Arc<State>,
    id: ChangeId,
    tables: Vec<TableId>,
    save: Option<String>,
    built: Option<Built>,
) -> Result<()> {
    let work = lock::work_on(state, id)?;
    match built {
        None => change::hold(&work, &tables, &mut Default::default()),
        Some(built) if built.held.save != save => Err(Error::new(
            ErrorKind::Conflict,
            "the checkpoint that its primary has loaded was saved again before this copy had read it",
        )),
        Some(built) if built.tables != tables => Err(astray("the tables of a change")),
        Some(built) => lock::hold(&work, &mut Some(built)).map(drop),
    }
}

/// Ends what only the last leader could have finished. Its clients ask again.
pub(crate) fn enter_term(state: &Arc<State>) {
    lock::interrupt(state);
    state.roster.write().forget_waits();
    for session in state.sessions.all() {
        session.lock().operations.clear();
    }
}

/// A commit that is repeated on another copy must not look like that of a change that was given up.
pub(crate) fn note_commit(state: &State, operation: OperationId) {
    if let Some(session) = state.sessions.get(operation.client) {
        session
            .lock()
            .remember(operation.number, &Ok(b"null".into()));
    }
}
