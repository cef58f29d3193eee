//! What the machine makes of servers' messages: replies, and the reasons why requests wait.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use sparsewire_protocol::{Control, Header, Op, ServerId, Waiting, from_json};

use super::{Machine, Own};
use crate::call::{Answer, Call, FollowUp};
use crate::network::ConnectionId;
use crate::pull::Loads;
use crate::{Error, ErrorKind, Result};

/// How long a deadlock must last to count. The news of it may be old, and another thread of either
/// worker may be about to end it.
const DEADLOCK_PATIENCE: Duration = Duration::from_millis(500);

impl Machine {
    /// Handles a message. Returns how many descriptors came with it, and the call that they are for.
    #[inline]
    pub fn receive(
        &mut self,
        id: ConnectionId,
        message: &[u8],
        own: &mut Own<'_, '_>,
        now: Instant,
    ) -> (usize, Option<usize>) {
        self.read(id, message, own, now).unwrap_or_else(|error| {
            self.disconnect(id.server, error);
            (0, None)
        })
    }

    pub fn give_descriptors(&mut self, key: usize, descriptors: Vec<OwnedFd>) {
        self.calls[key].descriptors.extend(descriptors);
    }

    #[inline]
    fn read(
        &mut self,
        id: ConnectionId,
        message: &[u8],
        own: &mut Own<'_, '_>,
        now: Instant,
    ) -> Result<(usize, Option<usize>)> {
        let link = &mut self.links[id.server];
        let Some(is_greeting) = link.connection.is_greeting_on(id) else {
            return Ok((0, None));
        };
        let (header, body) = Header::split(message)?;
        let op = header.op()?;
        if is_greeting && op != Op::Waiting {
            let welcome = if op == Op::Done {
                from_json(body)
            } else {
                Err(from_json(body)?)
            };
            let transition = link.connection.welcomed(welcome, now, &mut self.actions);
            self.follow(id.server, Some(transition));
            return Ok((0, None));
        }
        link.connection.hear(&mut self.actions);
        let (at, descriptors) = (link.find(header.id), header.sections.into());
        match (op, at) {
            (Op::Waiting, _) => match (from_json(body)?, at) {
                (Waiting::Outcome { id }, _) => self.settle_change(id),
                (Waiting::Map { map }, _) => {
                    map.into_iter().for_each(|map| self.follow_map(*map, now))
                }
                (reason, Some(at)) => self.note_waiting(id.server, at, reason, now),
                (_, None) => {}
            },
            (Op::Failed, Some(at)) => {
                let error = link.blame(from_json(body)?);
                self.answer_sent(id.server, at, Answer::Refused(error));
            }
            (Op::Done, Some(at)) => {
                let key = link.sent[at].1;
                let call = &mut self.calls[key.call];
                call.loads.add(Loads::One(header.behind));
                let answer = match own {
                    _ if call.follow_up != FollowUp::None => call.keep_for_follow_up(body),
                    Some((own, sink)) if *own == key.call => match sink(key.number, body) {
                        Ok(()) => Answer::Delivered,
                        Err(error) => Answer::Lost(link.blame(error)),
                    },
                    _ if call.is_abandoned => Answer::Delivered,
                    _ => {
                        call.requests_mut()[key.number].reply.set(body);
                        Answer::Kept
                    }
                };
                let collected = (!call.is_abandoned).then_some(key.call);
                self.answer_sent(id.server, at, answer);
                return Ok((descriptors, collected));
            }
            // Its caller has timed out and gone.
            (Op::Done | Op::Failed, None) => {}
            _ => return Err(Error::protocol("it sent a request in place of a reply")),
        }
        Ok((descriptors, None))
    }

    /// A request is parked. Its deadline depends on what it waits for.
    fn note_waiting(&mut self, server: ServerId, at: usize, reason: Waiting, now: Instant) {
        let link = &mut self.links[server];
        let key = link.sent[at].1;
        let call = &mut self.calls[key.call];
        if let Some(error) = call.failed_elsewhere(&reason) {
            return self.answer_sent(server, at, Answer::Lost(error));
        }
        let is_stuck = call.is_awaited
            && matches!(reason, Waiting::Barrier { .. })
            && now - *call.warned_at.get_or_insert(now) >= DEADLOCK_PATIENCE;
        let request = &mut call.requests_mut()[key.number];
        link.bulk_bytes -= std::mem::take(&mut request.bulk_bytes);
        let for_this = request.note_waiting(&reason, now);
        let is_overdue = request.waited + for_this >= self.round_timeout;
        let error = match reason {
            Waiting::Barrier { table, name, ranks }
                if is_stuck && for_this >= DEADLOCK_PATIENCE =>
            {
                let error = Error::deadlock(&name, self.rank.unwrap_or_default(), &ranks);
                self.answer_sent(server, at, Answer::Lost(error));
                return self.notify(Call::control([server], &Control::Deadlock { table, ranks }));
            }
            Waiting::Barrier { name, ranks, .. } if is_overdue => Error::late(
                &format!("a round of table {name:?}"),
                &ranks,
                self.round_timeout,
            ),
            Waiting::Workers { what, ranks } if is_overdue => {
                Error::late(&what, &ranks, self.round_timeout)
            }
            Waiting::Work { .. } if for_this >= self.timeout => Error::new(
                ErrorKind::TimedOut,
                format!("the operation made no progress for {:?}", self.timeout),
            ),
            _ => return self.note_ready(server),
        };
        let error = link.blame(error);
        self.answer_sent(server, at, Answer::Lost(error));
    }
}
