//! The requests that carry no rows, from a session's hello to its end.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use sparsewire_protocol::limits::MAX_SERVERS;
use sparsewire_protocol::{
    Clock, Control, Error, ErrorKind, Header, Joined, Mapping, Op, Place, Rank, Result, TableId,
    Waiting, to_json,
};

use crate::journal::Event;
use crate::request::{Outbox, Outcome, Request, Run, send_frame};
use crate::roster::{Joiner, Presence};
use crate::sessions::{Attachment, Session};
use crate::shrink::Shrink;
use crate::state::State;
use crate::table::{Claim, Table};
use crate::{apply, feed, lock, read, save};

/// Descriptors passed for one request. The client asks again for more.
const SEGMENTS_AT_ONCE: usize = 64;

pub(crate) fn no_hello() -> Error {
    Error::protocol("the first request must be a hello")
}

pub(crate) fn not_joined() -> Error {
    Error::protocol("a client must join before it uses tables")
}

pub(crate) fn no_writes(state: &State) -> Error {
    match state.config.is_follower {
        true => Error::new(
            ErrorKind::Refused,
            "it is a follower, and serves only reads, to clients without a rank",
        ),
        false => Error::read_only(),
    }
}

pub(crate) fn no_cluster() -> Error {
    Error::invalid("this is no server of a cluster: it was started without --etcd")
}

/// Starts a session, or takes one over.
pub(crate) fn greet(state: &State, hello: Control) -> Result<Attachment> {
    let Control::Hello {
        version,
        client,
        job,
        resume,
        shard,
    } = hello
    else {
        return Err(no_hello());
    };
    state.config.admit(version, job.as_deref())?;
    if shard.is_some() && !state.is_replica() {
        return Err(no_cluster().with_kind(ErrorKind::Moved));
    }
    if resume.is_some_and(|incarnation| incarnation != state.incarnation) {
        let message = match shard {
            None => {
                "it has restarted, and lost what it held. Reconnect, then load a checkpoint".into()
            }
            Some(Place { server, .. }) => {
                format!("every copy of shard {server} was lost. Load a checkpoint")
            }
        };
        return Err(Error::new(ErrorKind::ServerRestarted, message));
    }
    // The reply to its first hello may have been lost with another copy.
    let is_repeated = state.is_replica()
        && (state.sessions.get(client)).is_some_and(|session| !session.lock().joined);
    let resumes = resume.is_some() || is_repeated;
    let attachment = state
        .sessions
        .attach(client, resumes, state.config.max_clients)?;
    if !resumes {
        state.record(|| Event::Hello(client), &[]);
    }
    if let Some(session) = attachment.lock()
        && let Some(rank) = session.rank
    {
        state.roster.write().set_cut_off(rank, false);
    }
    Ok(attachment)
}

pub(crate) fn end_session(state: &Arc<State>, session: &mut Session, presence: Presence) {
    state.sessions.end(session);
    state.shards.forget(session.client);
    lock::abandon_changes_of(state, session.client);
    for table in state.catalog.read().tables() {
        table.end_claim(session.client, Claim::Free);
        table.watch.forget_follower(session.client);
        if let (Some(mut rounds), Some(rank)) = (table.rounds(), session.rank) {
            rounds.note_gone(rank);
        }
    }
    let Some(rank) = session.rank else { return };
    if presence == Presence::Left {
        // Leaving may release a barrier, which brings workers back into rounds. The rounds
        // that were open without them must close first, as on a server that releases later.
        state.roster.write().finish_rounds(rank);
        apply::advance_all(state);
    }
    state.roster.write().depart(rank, presence);
    apply::advance_all(state);
}

pub(crate) fn only_reads(state: &State, request: &Request<'_, impl Outbox>) -> bool {
    state.config.is_follower || request.session.follows || request.outbox.is_read_only()
}

pub(crate) fn execute(
    state: &Arc<State>,
    control: Control,
    request: &mut Request<'_, impl Outbox>,
) -> Result<Outcome> {
    request.session.follows |= matches!(control, Control::Join { follows: true, .. });
    if only_reads(state, request) {
        if !control.is_read_only() {
            return Err(no_writes(state));
        } else if matches!(control, Control::Join { .. }) && state.place.get().is_none() {
            // A reader's list must not fix the server's place.
            return Err(Error::new(
                ErrorKind::NotFound,
                "it has nothing to read: no client that may write has come yet",
            ));
        }
    }
    // Workers that are restarted may come within the grace period of those that they replace.
    if let Control::Join {
        place,
        rank: Some(rank),
        run,
        ..
    } = control
        && !request.session.joined
        && request.run != Run::Replay
    {
        let joiner = Joiner { place, rank, run };
        let ranks =
            state
                .roster
                .write()
                .undecided_for(joiner, request.session.client, request.waker);
        if !ranks.is_empty() {
            let what = "joining while the fate of earlier workers is open".into();
            return Ok(request.park(|| Waiting::Workers { what, ranks }));
        }
    }
    if control.is_once_only() {
        // The reply to long work is kept, unless that was left unfinished by another copy.
        let has_succeeded = !control.is_long();
        request.once(
            || has_succeeded,
            |request| dispatch(state, control, request),
        )
    } else {
        dispatch(state, control, request)
    }
}

fn dispatch(
    state: &Arc<State>,
    control: Control,
    request: &mut Request<'_, impl Outbox>,
) -> Result<Outcome> {
    let is_read_only = only_reads(state, request);
    let session = &mut *request.session;
    match control {
        Control::Hello { .. } => return Err(Error::protocol("a connection has only one hello")),
        Control::Join {
            place,
            rank,
            workers,
            run,
            ..
        } => {
            let joined = join(state, session, place, rank, workers, run)?;
            return Outcome::json(&Joined {
                is_read_only,
                ..joined
            });
        }
        Control::Goodbye { withdraw: true } => end_session(state, session, Presence::Absent),
        Control::Goodbye { withdraw: false } => end_session(state, session, Presence::Left),
        Control::List => {
            return Outcome::json(&Vec::from_iter(
                state.catalog.read().tables().map(|table| &table.spec),
            ));
        }
        Control::Catalog { tables } => {
            return Outcome::json(&state.catalog.read().listing(tables, state.step()));
        }
        Control::Checkpoints => {
            return request.start(
                state,
                |state, _| async move { save::directory(&state)?.list() },
            );
        }
        Control::Stats { table: None } => return Outcome::json(&state.report()),
        Control::Stats { table: Some(id) } => {
            return Outcome::json(&state.stats_of([state.catalog.read().get(id)?].into_iter()));
        }
        Control::Command { head, body } => {
            let handler = state.config.command_handler.clone();
            let handler =
                handler.ok_or_else(|| Error::invalid("this server has no command handler"))?;
            return request.start(state, |_, _| async move { handler(head, &body) });
        }
        Control::Drain | Control::Forget { .. } | Control::Verify { .. } => {
            return Err(no_cluster());
        }
        _ if !session.joined => return Err(not_joined()),

        Control::Lock { id, lease_ms } => {
            return Outcome::json(&state.changes.lock(
                id,
                session.client,
                Duration::from_millis(lease_ms),
            ));
        }
        Control::Renew { id } => state.changes.renew(id),
        Control::Prepare { id, change } => {
            return request.start(state, |state, progress| {
                lock::prepare(state, id, change, progress)
            });
        }
        Control::Save { id, step } => {
            return request.start(state, |state, progress| {
                lock::save(state, id, step, progress)
            });
        }
        Control::Commit { id, decision } => {
            return request.start(state, |state, progress| {
                lock::commit(state, id, decision, progress)
            });
        }
        Control::Release { id, abort } => {
            if let Some(leftovers) = lock::release(state, id, abort, session.client) {
                return request.start(state, |_, _| async move {
                    drop(leftovers);
                    Ok(())
                });
            }
        }
        Control::Outcome { id } => return Outcome::json(&lock::outcome(state, id)?),

        Control::Open {
            name,
            optional,
            spec,
        } => {
            let catalog = state.catalog.read();
            spec.map(|spec| catalog.defined_as(&spec)).transpose()?;
            return match catalog.named(&name) {
                None if !optional => Err(Error::new(
                    ErrorKind::NotFound,
                    format!("there is no table {name:?}"),
                )),
                table => Outcome::json(&table.map(|table| table.describe())),
            };
        }
        Control::Describe { table } => {
            return Outcome::json(&state.catalog.read().get(table)?.describe());
        }
        Control::Shrink {
            table,
            idle_steps,
            min_pushes,
        } => {
            return request.start(state, |state, progress| {
                Shrink {
                    table,
                    idle_steps,
                    min_pushes,
                }
                .run(state, progress)
            });
        }
        Control::Map { table, from } => return map(state, table, from, request),
        Control::Scan {
            table,
            cursor,
            state: with_state,
        } => {
            return read::scan(state.catalog.read().get(table)?, cursor, with_state)
                .map(Outcome::Done);
        }
        Control::Changes { table, turn } => {
            let (catalog, limit_bytes) = (state.catalog.read(), state.pool.limit_bytes());
            return feed::changes(
                catalog.get(table)?,
                session.client,
                turn,
                catalog.loads,
                limit_bytes,
            )
            .map(Outcome::Done);
        }
        Control::SetUpdates { table, updates } => {
            if updates > i64::MAX as u64 {
                return Err(Error::limit("updates", updates, i64::MAX));
            }
            let catalog = state.catalog.read();
            let table = catalog.get(table)?;
            table.updates.store(updates, Relaxed);
            table.partial_updates.store(0, Relaxed);
        }
        Control::ClaimInit { table } => return claim(state, table, request),
        Control::EndInit { table, done } => {
            state
                .catalog
                .read()
                .get(table)?
                .end_claim(session.client, if done { Claim::Done } else { Claim::Free });
        }

        Control::AdvanceStep { by } => {
            let mut roster = state.roster.write();
            let step = roster.add_steps(session.rank, state.step(), by)?;
            state.step.store(step, SeqCst);
            drop(roster);
            return Outcome::json(&Clock {
                step,
                rate: state.catalog.read().rate(step),
            });
        }
        Control::Barrier { generation } => return barrier(state, generation, request),
        Control::StopWaiting => state
            .roster
            .write()
            .stop_waiting(session.require_rank("wait at a barrier")?),
        Control::Deadlock { table, ranks } => {
            let (rank, catalog) = (
                session.require_rank("wait in a round")?,
                state.catalog.read(),
            );
            state
                .roster
                .write()
                .break_deadlock(&catalog.get(table)?.spec.name, rank, &ranks);
        }
        Control::FinishRounds => {
            state
                .roster
                .write()
                .finish_rounds(session.require_rank("finish rounds")?);
            apply::advance_all(state);
        }
        Control::Unapplied { table } => {
            let catalog = state.catalog.read();
            let Some(rounds) = catalog.get(table)?.rounds() else {
                return Outcome::json(&0);
            };
            rounds.check()?;
            return Outcome::json(&session.rank.map_or(0, |rank| rounds.unapplied(rank)));
        }
        Control::FailRound { table, cause } => {
            session.require_rank("fail a round")?;
            if let Some(mut rounds) = state.catalog.read().get(table)?.rounds() {
                rounds.fail(cause);
            }
        }
    }
    Ok(Outcome::EMPTY)
}

fn join(
    state: &State,
    session: &mut Session,
    place: Place,
    rank: Option<Rank>,
    workers: Option<u32>,
    run: Option<u64>,
) -> Result<Joined> {
    if session.joined
        || place.server.index() >= place.map.servers
        || place.map.servers > MAX_SERVERS
    {
        return Err(Error::protocol(
            "a client joins once, with a place inside a list",
        ));
    }
    // The place is set under this lock.
    let mut roster = state.roster.write();
    if let Some(held) = state.place.get() {
        held.check(place)?;
    }
    if let Some(workers) = workers {
        roster.expect(workers)?;
    }
    if let Some(rank) = rank {
        roster.join(Joiner { place, rank, run })?;
    }
    state.place.get_or_init(|| place);
    (session.rank, session.joined) = (rank, true);
    let (barrier, run) = roster.position();
    Ok(Joined {
        workers: roster.size(),
        barrier,
        run,
        is_read_only: false,
    })
}

fn barrier<O>(state: &State, generation: u64, request: &Request<'_, O>) -> Result<Outcome> {
    let session = &*request.session;
    let rank = session.require_rank("wait at a barrier")?;
    // Any later write shows that the worker is not blocked.
    let is_waiting = request.id > session.last_id;
    let mut roster = state.roster.write();
    let version = roster.version();
    let is_released = roster.arrive(rank, generation, is_waiting, request.waker);
    if roster.version() != version {
        state.record(|| Event::Arrive(rank, is_released.is_ok()), &[]);
    }
    if !is_released? {
        return Ok(request.park(|| Waiting::Workers {
            what: "a barrier".into(),
            ranks: roster.barrier_awaits(),
        }));
    }
    drop(roster);
    // A worker that had finished early has no push in the last rounds, so its pulls would not wait for them.
    let catalog = state.catalog.read();
    let mut rounds = catalog.tables().filter_map(Table::rounds);
    if rounds.any(|mut rounds| rounds.is_behind(session.client, request.waker)) {
        return Ok(request.park(|| Waiting::Change));
    }
    Ok(Outcome::EMPTY)
}

fn claim<O>(state: &State, table: TableId, request: &Request<'_, O>) -> Result<Outcome> {
    let (catalog, Session { client, rank, .. }) = (state.catalog.read(), &*request.session);
    let table = catalog.get(table)?;
    let claim = &mut *table.claim.lock();
    match claim {
        Claim::Done => return Outcome::json(&false),
        Claim::Held {
            client: holder,
            rank,
            waiters,
        } if holder != client => {
            waiters.add(*client, request.waker);
            let what = || format!("the initialisation of {:?}", table.spec.name);
            return Ok(request.park(|| Waiting::Workers {
                what: what(),
                ranks: Vec::from_iter(*rank),
            }));
        }
        Claim::Held { .. } => {}
        Claim::Free => {
            *claim = Claim::held_by(*client, *rank);
            state.record(|| Event::Claim(table.id, *client, *rank), &[]);
        }
    }
    Outcome::json(&true)
}

fn map(
    state: &State,
    table: TableId,
    from: usize,
    request: &mut Request<'_, impl Outbox>,
) -> Result<Outcome> {
    let (address, seed, loads) = {
        let catalog = state.catalog.read();
        let table = catalog.get(table)?;
        (
            table.contents.rows.address(),
            table.spec.options.init.seed(),
            catalog.loads,
        )
    };
    let shared = state.pool.share(from, SEGMENTS_AT_ONCE);
    let descriptors = Vec::from_iter(shared.iter().map(|(_, descriptor)| descriptor.as_fd()));
    if !descriptors.is_empty() && !request.outbox.pass(&descriptors) {
        return Err(Error::new(
            ErrorKind::Refused,
            "this connection cannot share memory",
        ));
    }
    let mapping = Mapping {
        offset: address.offset,
        generation: address.generation,
        seed: seed.unwrap_or(0),
        loads,
        segments: shared
            .iter()
            .map(|(segment, _)| (segment.offset, segment.len))
            .collect(),
        lease: request.outbox.lease(),
    };
    let mut header = Header::new(Op::Done, request.id);
    header.sections = descriptors.len() as u16;
    send_frame(request.outbox, header, &to_json(&mapping));
    Ok(Outcome::Sent)
}
