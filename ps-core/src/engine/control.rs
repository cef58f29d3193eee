//! The requests that carry no rows.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use serde::Serialize;
use zerocopy::IntoBytes;

use super::peer::{Outbox, Outcome, Request, send_frame};
use super::roster::{Joiner, Presence};
use super::session::Session;
use super::table::{Claim, Table};
use super::task::Task;
use super::{Engine, Progress};
use crate::limits::{MAX_SERVERS, MAX_TASKS};
use crate::wire::{Clock, Control, Header, Joined, Mapping, Op, Place, Waiting, to_json};
use crate::{Error, ErrorKind, Result};

/// Descriptors passed for one request. The client asks again for more.
const SEGMENTS_AT_ONCE: usize = 64;
/// About the size of a scan's reply.
const SCAN_BYTES: usize = 1 << 20;

fn json(value: &impl Serialize) -> Result<Outcome> {
    Ok(Outcome::Done(to_json(value)))
}

impl Session {
    fn require_rank(&self, what: &str) -> Result<u32> {
        self.rank
            .ok_or_else(|| Error::invalid(format!("only a client with a rank can {what}")))
    }
}

impl Table {
    /// Ends `client`'s claim, if it holds one.
    pub fn end_claim(&self, client: u64, next: Claim) {
        let mut claim = self.claim.lock();
        if matches!(*claim, Claim::Held { client: holder, .. } if holder == client) {
            *claim = next;
        }
    }
}

impl Engine {
    pub(super) fn control(
        self: &Arc<Self>,
        control: Control,
        request: &mut Request<'_, impl Outbox>,
    ) -> Result<Outcome> {
        let session = &mut *request.session;
        match control {
            Control::Hello { .. } => Err(Error::protocol("a connection has only one hello")),
            Control::Join {
                place,
                rank,
                workers,
                run,
            } => json(&self.join(session, place, rank, workers, run)?),
            Control::Goodbye { withdraw } => {
                self.end_session(
                    session,
                    if withdraw {
                        Presence::Absent
                    } else {
                        Presence::Left
                    },
                );
                Ok(Outcome::EMPTY)
            }
            Control::List => json(
                &self
                    .catalog
                    .read()
                    .tables()
                    .map(|table| &table.spec)
                    .collect::<Vec<_>>(),
            ),
            Control::Stats { table: None } => json(&self.report()),
            Control::Stats { table: Some(id) } => {
                json(&self.stats_of([self.catalog.read().get(id)?].into_iter()))
            }
            Control::Service { name, body } => {
                let service = self.config.services.get(&name).cloned();
                let service = service.ok_or_else(|| {
                    Error::invalid(format!("this server has no service {name:?}"))
                })?;
                self.start(request, move |engine, progress| {
                    service.call(engine, body, progress)
                })
            }
            _ if !session.joined => {
                Err(Error::protocol("a client must join before it uses tables"))
            }

            Control::Change { change } => self.start(request, |engine, progress| {
                engine.change_alone(change, progress)
            }),
            Control::Lock { id, lease_ms } => {
                json(&self.lock_change(id, session.client, Duration::from_millis(lease_ms)))
            }
            Control::Renew { id } => {
                self.renew_change(id);
                Ok(Outcome::EMPTY)
            }
            Control::Prepare { id, change } => self.start(request, move |engine, progress| {
                engine.prepare_locked(id, change, progress)
            }),
            Control::Commit { id, decision } => self.start(request, move |engine, progress| {
                engine.commit_change(id, decision, progress)
            }),
            Control::Release { id, abort } => {
                self.release_change(id, abort);
                Ok(Outcome::EMPTY)
            }
            Control::Outcome { id } => json(&self.outcome_of_change(id)?),

            Control::Open {
                name,
                optional,
                spec,
            } => {
                let catalog = self.catalog.read();
                if !optional {
                    catalog.id_of(&name)?;
                }
                spec.map(|spec| catalog.open_as(&spec)).transpose()?;
                json(&catalog.open(&name))
            }
            Control::Describe { table } => json(&self.catalog.read().get(table)?.describe(table)),
            Control::Shrink {
                table,
                idle_steps,
                min_pushes,
            } => self.start(request, move |engine, progress| {
                engine.shrink(table, idle_steps, min_pushes, progress)
            }),
            Control::Map { table, from } => self.map(table, from, request.seq, request.outbox),
            Control::Scan {
                table,
                cursor,
                state,
            } => self.scan(table, cursor, state).map(Outcome::Done),
            Control::SetUpdates { table, updates } => {
                if updates > i64::MAX as u64 {
                    return Err(Error::limit("updates", updates, i64::MAX));
                }
                let catalog = self.catalog.read();
                catalog
                    .get(table)?
                    .updates
                    .store(updates, Ordering::Relaxed);
                Ok(Outcome::EMPTY)
            }
            Control::ClaimInit { table } => self.claim(table, session, request.explain),
            Control::EndInit { table, done } => {
                self.catalog
                    .read()
                    .get(table)?
                    .end_claim(session.client, if done { Claim::Done } else { Claim::Free });
                self.changed();
                Ok(Outcome::EMPTY)
            }

            Control::AdvanceStep { by } => {
                let mut roster = self.roster.lock();
                let step = roster.add_steps(session.rank, self.step(), by)?;
                self.step.advance(by);
                drop(roster);
                json(&Clock {
                    step,
                    rate: self.catalog.read().rate(step),
                })
            }
            Control::Barrier { generation } => self.barrier(
                session.require_rank("wait at a barrier")?,
                generation,
                // Any later write shows that the worker is not blocked.
                request.seq > session.last_seq,
                request.explain,
            ),
            Control::StopWaiting => {
                let rank = session.require_rank("wait at a barrier")?;
                self.roster.lock().workers[rank as usize].stop_waiting();
                Ok(Outcome::EMPTY)
            }
            Control::Deadlock { table, ranks } => {
                let rank = session.require_rank("wait in a round")?;
                let name = self.catalog.read().get(table)?.spec.name.clone();
                self.roster.lock().break_deadlock(&name, rank, &ranks);
                self.changed();
                Ok(Outcome::EMPTY)
            }
            Control::FinishRounds => {
                let rank = session.require_rank("finish rounds")?;
                self.roster.lock().finish_rounds(rank);
                self.advance_rounds();
                Ok(Outcome::EMPTY)
            }
            Control::Unapplied { table } => {
                let catalog = self.catalog.read();
                let Some(rounds) = catalog
                    .get(table)?
                    .rounds
                    .as_ref()
                    .map(|rounds| rounds.lock())
                else {
                    return json(&0);
                };
                rounds.check()?;
                json(&session.rank.map_or(0, |rank| rounds.unapplied(rank)))
            }
            Control::Confirm { seq, tables } => {
                self.confirm(session.require_rank("confirm a push")?, seq, &tables)
            }
            Control::FailRound { table, cause } => {
                session.require_rank("fail a round")?;
                let catalog = self.catalog.read();
                let table = catalog.get(table)?;
                table
                    .rounds
                    .as_ref()
                    .inspect(|rounds| rounds.lock().fail(table, cause));
                self.changed();
                Ok(Outcome::EMPTY)
            }
        }
    }

    /// Why a once-only request cannot be executed yet. Workers that are restarted may come within
    /// the grace period of those that they replace.
    pub(super) fn delay(&self, control: &Control, session: &Session) -> Option<Waiting> {
        let &Control::Join {
            place,
            rank: Some(rank),
            run,
            ..
        } = control
        else {
            return None;
        };
        let ranks = self
            .roster
            .lock()
            .undecided_for(Joiner::new(place, rank, run));
        (!session.joined && !ranks.is_empty()).then(|| Waiting::Workers {
            what: "joining while the fate of earlier workers is open".into(),
            ranks,
        })
    }

    /// Runs `work` as a task, and parks the request until it ends.
    fn start<T: Serialize, O>(
        self: &Arc<Self>,
        request: &mut Request<'_, O>,
        work: impl FnOnce(&Arc<Self>, &Progress) -> Result<T> + Send + 'static,
    ) -> Result<Outcome> {
        let tasks = &mut request.session.tasks;
        if tasks.len() >= MAX_TASKS {
            return Err(Error::limit(
                "long operations at once",
                tasks.len() + 1,
                MAX_TASKS,
            ));
        }
        tasks.push((request.seq, Task::spawn(self, work)?));
        Ok(Outcome::Parked(None))
    }

    fn join(
        &self,
        session: &mut Session,
        place: Place,
        rank: Option<u32>,
        workers: Option<u32>,
        run: Option<u64>,
    ) -> Result<Joined> {
        if session.joined || place.index >= place.count || place.count > MAX_SERVERS {
            return Err(Error::protocol(
                "a client joins once, with a place inside a list",
            ));
        }
        let mut held = self.place.lock();
        held.map_or(Ok(()), |held| held.check(place))?;
        let mut roster = self.roster.lock();
        workers.map(|workers| roster.expect(workers)).transpose()?;
        rank.map(|rank| roster.join(Joiner::new(place, rank, run)))
            .transpose()?;
        (*held, session.rank, session.joined) = (Some(place), rank, true);
        Ok(Joined {
            workers: roster.size(),
            barrier: roster.generation,
            run: roster.run,
        })
    }

    fn barrier(
        &self,
        rank: u32,
        generation: u64,
        is_waiting: bool,
        explain: bool,
    ) -> Result<Outcome> {
        let mut roster = self.roster.lock();
        let before = roster.generation;
        if !roster.arrive(rank, generation, is_waiting)? {
            let waiting = || Waiting::Workers {
                what: "a barrier".into(),
                ranks: roster.barrier_waiting_for(),
            };
            return Ok(Outcome::Parked(explain.then(waiting)));
        }
        drop(roster);
        if before == generation {
            self.changed();
        }
        Ok(Outcome::EMPTY)
    }

    fn claim(&self, table: u32, session: &Session, explain: bool) -> Result<Outcome> {
        let catalog = self.catalog.read();
        let table = catalog.get(table)?;
        let mut claim = table.claim.lock();
        match *claim {
            Claim::Done => json(&false),
            Claim::Held { client, rank } if client != session.client => {
                let what = format!("the initialisation of {:?}", table.spec.name);
                Ok(Outcome::Parked(explain.then(|| Waiting::Workers {
                    what,
                    ranks: rank.into_iter().collect(),
                })))
            }
            Claim::Free | Claim::Held { .. } => {
                *claim = Claim::Held {
                    client: session.client,
                    rank: session.rank,
                };
                json(&true)
            }
        }
    }

    fn map(&self, table: u32, from: usize, seq: u64, outbox: &mut impl Outbox) -> Result<Outcome> {
        let (address, seed) = (self.catalog.read().get(table)).map(|table| {
            (
                table.contents.rows.address(),
                table.spec.options.init.seed(),
            )
        })?;
        let shared = self.pool.share(from, SEGMENTS_AT_ONCE);
        let descriptors: Vec<_> = shared
            .iter()
            .map(|(_, descriptor)| descriptor.as_fd())
            .collect();
        if !descriptors.is_empty() && !outbox.pass(&descriptors) {
            return Err(Error::new(
                ErrorKind::Refused,
                "this connection cannot share memory",
            ));
        }
        let segments = shared
            .iter()
            .map(|(segment, _)| (segment.offset, segment.len))
            .collect();
        let mut header = Header::new(Op::Done, seq);
        header.sections = descriptors.len() as u16;
        send_frame(
            outbox,
            header,
            &to_json(&Mapping {
                offset: address.offset,
                generation: address.generation,
                seed: seed.unwrap_or(0),
                segments,
            }),
        );
        Ok(Outcome::Sent)
    }

    fn scan(&self, table: u32, cursor: u64, with_state: bool) -> Result<Vec<u8>> {
        let catalog = self.catalog.read();
        let table = catalog.get(table)?;
        let stored = &table.contents.rows;
        let state_len = if with_state {
            stored.layout().state_len
        } else {
            0
        };
        let (mut keys, mut rows, mut state) = (Vec::new(), Vec::new(), Vec::new());
        let most = SCAN_BYTES / (8 + (table.dim + state_len) * 4);
        let next = stored.scan(cursor, most, |stored, row| {
            keys.push(table.placement.key_of(table.server, stored));
            rows.extend_from_slice(row.weights);
            state.extend_from_slice(&row.state[..state_len]);
        });
        rows.resize(rows.len().next_multiple_of(2), 0.0);
        state.resize(state.len().next_multiple_of(2), 0.0);
        let head = [
            next.unwrap_or(0),
            next.is_some().into(),
            keys.len() as u64,
            state_len as u64,
        ];
        Ok([
            head.as_bytes(),
            keys.as_bytes(),
            rows.as_bytes(),
            state.as_bytes(),
        ]
        .concat())
    }
}
