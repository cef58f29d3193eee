//! The steps of a change that has the lock: prepare, hold, save and commit.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use sparsewire_protocol::{Change, ChangeId, Decision, Error, Held, Result, SaveStep, Saved};

use super::{Open, Phase, Work, begin, end, give_up, given_up, work_on};
use crate::change::{self, Built, Prepared};
use crate::contents::Contents;
use crate::journal::Event;
use crate::replay::note_commit;
use crate::state::State;
use crate::task::{Progress, unless_a_step_panics, unless_it_panics};

pub(crate) async fn prepare(
    state: Arc<State>,
    id: ChangeId,
    change: Change,
    progress: Arc<Progress>,
) -> Result<Held> {
    // Each copy reads a checkpoint for itself, which must not be saved again meanwhile. A load that was given
    // up has not waited for that.
    let is_load = matches!(change, Change::Load { .. });
    if matches!(change, Change::Save { .. }) && state.changes.0.lock().is_load_unconfirmed {
        await_copies(&state, id, &progress).await;
    }
    let held = build_and_hold(state.clone(), id, change, progress.clone()).await?;
    if is_load {
        await_copies(&state, id, &progress).await;
    }
    Ok(held)
}

/// Waits until the other copies have replayed all entries so far.
async fn await_copies(state: &State, id: ChangeId, progress: &Progress) {
    let (entry, mut seen) = (state.host.last_entry(), 0);
    poll_fn(
        |context| match state.host.poll_replayed(entry, context.waker()) {
            Ok(()) => Poll::Ready(()),
            Err(work) => {
                progress.advance(u64::from(std::mem::replace(&mut seen, work) != work));
                Poll::Pending
            }
        },
    )
    .await;
    let inner = &mut *state.changes.0.lock();
    // Another load may have begun, if this change was given up.
    if inner.open(id).is_some() {
        inner.is_load_unconfirmed = false;
    }
}

async fn build_and_hold(
    state: Arc<State>,
    id: ChangeId,
    change: Change,
    progress: Arc<Progress>,
) -> Result<Held> {
    let work = {
        let _turn = state.turn_in(progress.term)?;
        if let Some(held) = (state.changes.0.lock().open(id)).and_then(|open| open.held.clone()) {
            return Ok(held);
        }
        let work = begin(&state, id, &change, progress)?;
        state.record(|| Event::Begin(id, change.clone().into()), &[]);
        work
    };
    let built = unless_a_step_panics(change::build(&work, change)).await;
    // It can take long to drop, which is not for the turn.
    let mut built = Some(built.inspect_err(|_| fail(&work))?);
    let _turn = work.turn()?;
    let held = hold(&work, &mut built)?;
    let tables = || held.tables.iter().map(|table| table.id).collect();
    state.record(|| Event::Hold(id, tables(), held.save.clone()), &[]);
    Ok(held)
}

/// Holds the tables of what was built, and takes that unless the change was given up.
pub(crate) fn hold(work: &Work, built: &mut Option<Built>) -> Result<Held> {
    let Built { tables, held, .. } = built.as_mut().expect("it is built");
    change::hold(work, tables, held)?;
    let held = held.clone();
    keep(work, |open| {
        open.held = Some(held.clone());
        built.take().expect("it is built").prepared
    })?;
    Ok(held)
}

pub(crate) async fn save(
    state: Arc<State>,
    id: ChangeId,
    step: SaveStep,
    progress: Arc<Progress>,
) -> Result<Saved> {
    let (work, mut prepared) = {
        let (_turn, mut inner) = (state.turn_in(progress.term)?, state.changes.0.lock());
        let open = inner.open(id).ok_or_else(|| given_up(&state))?;
        if !open.is_save() {
            return Err(Error::protocol("only a save has steps"));
        }
        let prepared = open.take_prepared(Phase::Working);
        (open.work(&state, progress), prepared)
    };
    let save = prepared.as_mut().ok_or_else(|| given_up(&state))?;
    let written = unless_a_step_panics(save.save(&work, step)).await;
    let saved = written.inspect_err(|_| {
        prepared = None;
        fail(&work);
    })?;
    keep(&work, |_| prepared.take().expect("it has not failed")).map(|()| saved)
}

/// Ends a change whose work has failed.
fn fail(work: &Work) {
    let _leftovers = work.turn().map(|_turn| {
        let leftovers = give_up(&work.state, work.id, true);
        work.state.record(|| Event::GiveUp(work.id, true), &[]);
        leftovers
    });
}

/// Ends a phase of work, and keeps what it has prepared, unless the change was given up.
fn keep(work: &Work, prepared: impl FnOnce(&mut Open) -> Box<Prepared>) -> Result<()> {
    let mut inner = work.state.changes.0.lock();
    let open = inner.open(work.id).filter(|open| {
        matches!(open.phase, Phase::Working) && Arc::ptr_eq(&open.is_over, &work.is_over)
    });
    let open = open.ok_or_else(|| given_up(&work.state))?;
    open.phase = Phase::Prepared(prepared(open));
    Ok(())
}

/// Returns once the change is made, whoever asked first.
pub(crate) async fn commit(
    state: Arc<State>,
    id: ChangeId,
    decision: Decision,
    progress: Arc<Progress>,
) -> Result<()> {
    let is_first = state.place()?.is_first();
    let made = poll_fn(|context| {
        let turn = state.turn_in(progress.term)?;
        let mut inner = state.changes.0.lock();
        let is_committed = inner.decision_on(id).is_some();
        let Some(open) = inner.open(id) else {
            // Another server lets go of a prepared change only once it is told the outcome.
            return Poll::Ready(if is_committed || !is_first {
                Ok(Vec::new())
            } else {
                Err(given_up(&state))
            });
        };
        if matches!(open.phase, Phase::Committing | Phase::Ending)
            && (is_committed || open.is_save())
        {
            inner.waiters.push(context.waker().clone());
            return Poll::Pending;
        }
        let prepared = open.take_prepared(Phase::Committing);
        let (work, is_save) = (open.work(&state, progress.clone()), open.is_save());
        let prepared = prepared.ok_or_else(|| given_up(&state))?;
        if !is_save {
            inner.last = Some((id, decision.clone()));
        }
        drop(inner);
        // A save works on the disk, and changes no table.
        let turn = turn.filter(|_| !is_save);
        let made = unless_it_panics(|| prepared.commit(&work, &decision));
        let _turn = if is_save { work.turn()? } else { turn };
        if is_save && made.is_err() {
            give_up(&state, id, false);
            state.record(|| Event::GiveUp(id, false), &[]);
        } else if end_commit(&state, id, &decision, made.is_ok()) && state.is_replica() {
            let operation = progress.operation;
            state.record(
                || Event::Commit(id, decision.clone().into(), operation),
                &[],
            );
            note_commit(&state, operation);
        }
        Poll::Ready(made)
    });
    // What it has replaced is freed once training can go on.
    made.await.map(drop::<Vec<Contents>>)
}

/// Frees the lock of a change that has been committed. Returns false if it was given up meanwhile.
fn end_commit(state: &State, id: ChangeId, decision: &Decision, is_made: bool) -> bool {
    let mut inner = state.changes.0.lock();
    let Some(open) = inner
        .open(id)
        .filter(|it| matches!(it.phase, Phase::Committing))
    else {
        return false;
    };
    let kind = open.kind;
    open.phase = Phase::Ending;
    inner.last = Some((id, decision.clone()));
    drop(inner);
    end(state, kind, is_made);
    true
}

/// Commits a change as the leader did.
pub(crate) fn follow_commit(state: &Arc<State>, id: ChangeId, decision: Decision) -> Result<()> {
    let (work, mut inner) = (work_on(state, id)?, state.changes.0.lock());
    let open = inner.open(id).ok_or_else(|| given_up(state))?;
    let prepared = open.take_prepared(Phase::Committing);
    if prepared.is_none() && !open.is_save() {
        return Err(given_up(state));
    }
    open.phase = Phase::Committing;
    drop(inner);
    prepared.map(|it| it.commit(&work, &decision)).transpose()?;
    end_commit(state, id, &decision, true);
    Ok(())
}
