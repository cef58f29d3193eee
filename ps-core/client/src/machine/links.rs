//! What the machine sends, and what becomes of requests as connections come and go.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use sparsewire_protocol::limits::{MAX_FRAME_BYTES, MAX_IN_FLIGHT};
use sparsewire_protocol::{Control, Frame, Header, Op, ServerId, VERSION};

use super::Machine;
use crate::call::{Answer, Call, Request};
use crate::connection::{Action, Transition};
use crate::link::RequestKey;
use crate::network::{Abilities, ConnectionId};
use crate::{Error, ErrorKind, Result};

/// Bulk bytes in flight to one server: enough to fill the pipe, and all that an urgent request
/// has to wait for.
const BULK_WINDOW_BYTES: usize = 2 << 20;
const CHECK_INTERVAL: Duration = Duration::from_millis(10);
const RENEWAL_INTERVAL: Duration = Duration::from_millis(250);

impl Machine {
    /// Opens a session on a server.
    pub fn connect(&mut self, server: ServerId) {
        self.links[server].connection.open(&mut self.actions);
        self.is_connecting = true;
    }

    /// Ends the session on a server, and fails its requests.
    pub fn disconnect(&mut self, server: ServerId, reason: Error) {
        let transition = self.links[server].connection.end(reason, &mut self.actions);
        self.follow(server, Some(transition));
    }

    /// Whether it may have an action, or a request to send.
    #[inline]
    pub fn has_output(&self) -> bool {
        !self.ready.is_empty() || !self.actions.is_empty()
    }

    #[inline]
    pub fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// The frame for [`Action::Greet`].
    pub fn hello(&self, server: ServerId, resume: Option<u64>) -> Frame {
        let map = self.followed().filter(|_| !self.is_watch(server));
        let mut frame = Frame::default();
        frame.set_json(
            Op::Control,
            &Control::Hello {
                version: VERSION,
                client: self.client,
                job: self.job.clone(),
                resume,
                shard: map.map(|map| map.place(server)),
            },
        );
        frame
    }

    /// The link may be able to send a request that it could not before.
    #[inline]
    pub fn note_ready(&mut self, server: ServerId) {
        let link = &mut self.links[server];
        if !link.queue.is_empty() && !std::mem::replace(&mut link.is_ready, true) {
            self.ready.push_back(server);
        }
    }

    /// A connection that may have requests to [`transmit`](Self::transmit). Those of a link that is down
    /// stay, unless they can never be sent.
    #[inline]
    pub fn next_ready(&mut self) -> Option<ConnectionId> {
        loop {
            let server = self.ready.pop_front()?;
            let link = &mut self.links[server];
            link.is_ready = false;
            match link.connection.up() {
                Some(id) => return Some(id),
                None if link.queue.is_empty() => {}
                None => match link.connection.demand(&mut self.actions) {
                    Ok(()) => self.is_connecting = true,
                    Err(error) => self.fail_all(server, error),
                },
            }
        }
    }

    /// Whether [`transmit`](Self::transmit) has a request. The others stay queued, where an urgent one
    /// can overtake them.
    #[inline]
    pub fn can_transmit(&self, id: ConnectionId) -> bool {
        let link = &self.links[id.server];
        let Some(key) = link
            .queue
            .front()
            .filter(|_| link.connection.up() == Some(id))
        else {
            return false;
        };
        let request = &self.calls[key.call].requests()[key.number];
        // The last place is kept for a confirmation, which all the others may be waiting for.
        let has_place = link.sent.len() + 1 < MAX_IN_FLIGHT
            || (link.sent.len() < MAX_IN_FLIGHT && request.is(Op::Confirm));
        has_place && (request.bulk_bytes == 0 || link.bulk_bytes < BULK_WINDOW_BYTES)
    }

    /// The next request for a server, which counts as sent from now on.
    #[inline]
    pub fn transmit(&mut self, server: ServerId) -> &Request {
        let link = &mut self.links[server];
        let key = link.queue.pop_front().expect("it can transmit");
        let request = &mut self.calls[key.call].requests_mut()[key.number];
        if request.id == 0 {
            self.last_id += 1;
            request.id = self.last_id;
        }
        link.sent.push_back((request.id, key));
        link.bulk_bytes += request.bulk_bytes;
        let header = request.frame.header_mut();
        (header.id, header.behind) = (
            request.id,
            (request.id - link.sent[0].0).try_into().unwrap_or(u32::MAX),
        );
        header.flags = header.flags & !Header::BULK
            | if request.bulk_bytes > 0 {
                Header::BULK
            } else {
                0
            };
        request
    }

    /// The transport has refused the last request for a server as too large.
    #[cold]
    pub fn refuse_last(&mut self, server: ServerId, error: Error) {
        let link = &self.links[server];
        let (at, limit) = (link.sent.len() - 1, link.connection.max_request_bytes());
        let key = link.sent[at].1;
        let bytes = self.calls[key.call].requests()[key.number]
            .frame
            .bytes()
            .len();
        let error = if bytes > limit && limit < MAX_FRAME_BYTES {
            Error::beyond_memory(bytes, limit)
        } else {
            error
        };
        self.answer_sent(server, at, Answer::Refused(link.blame(error)));
    }

    pub fn dialed(&mut self, id: ConnectionId, result: Result<Abilities>, now: Instant) {
        let transition = self.links[id.server].connection.dialed(
            id,
            result,
            now,
            self.timeout,
            &mut self.actions,
        );
        self.follow(id.server, transition);
    }

    pub fn broke(&mut self, id: ConnectionId, error: Error, now: Instant) {
        let transition = self.links[id.server]
            .connection
            .broke(id, error, now, &mut self.actions);
        self.follow(id.server, transition);
    }

    pub(super) fn follow(&mut self, server: ServerId, transition: Option<Transition>) {
        let Some(transition) = transition else { return };
        let link = &self.links[server];
        self.counters.is_local[server].store(link.connection.shares_memory(), SeqCst);
        self.is_connecting = self
            .links
            .iter()
            .any(|link| link.connection.is_connecting());
        self.dial_at = self
            .dial_at
            .into_iter()
            .chain(link.connection.next_dial())
            .min();
        self.has_news = true;
        match transition {
            Transition::Up { is_resumed } => {
                if is_resumed && !self.is_watch(server) {
                    tracing::info!(
                        server = link.address,
                        "resumed the session on a new connection"
                    );
                    self.counters.reconnects.fetch_add(1, Relaxed);
                }
                for key in Vec::from_iter(link.queue.iter().map(|key| key.call)) {
                    self.leave(key, true);
                }
                self.note_ready(server);
            }
            Transition::Down => {
                // A grant ends with its connection, so a request that names one cannot be sent again.
                let link = &mut self.links[server];
                link.requeue();
                let is_void =
                    |key: &RequestKey| self.calls[key.call].requests()[key.number].is(Op::PullInto);
                let void: VecDeque<_>;
                (void, link.queue) = link.queue.drain(..).partition(is_void);
                let error = link.blame(Error::new(ErrorKind::Disconnected, "the connection broke"));
                void.into_iter()
                    .for_each(|key| self.answer(key, Answer::Lost(error.clone())));
            }
            Transition::Lost(error) => self.fail_all(server, error),
            Transition::Silent(error) => {
                self.counters.timeouts.fetch_add(1, Relaxed);
                self.fail_all(server, error);
            }
        }
    }

    /// When it next has to be given the time, if that is sooner than a driver's usual slice.
    #[inline]
    pub fn next_deadline(&self) -> Option<Instant> {
        self.dial_at
    }

    /// Acts on the deadlines that have passed. `backlog_bytes` gives a connection's.
    #[inline]
    pub fn tick(&mut self, now: Instant, backlog_bytes: impl FnMut(ConnectionId) -> usize) {
        if now >= self.check_at || self.dial_at.is_some_and(|at| now >= at) {
            self.check(now, backlog_bytes);
        }
    }

    fn check(&mut self, now: Instant, mut backlog_bytes: impl FnMut(ConnectionId) -> usize) {
        self.check_at = now + CHECK_INTERVAL;
        for server in ServerId::all(self.links.len()) {
            let link = &mut self.links[server];
            let (is_owed, up) = (!link.is_idle(), link.connection.up());
            let backlog_bytes = up.filter(|_| is_owed).map_or(0, &mut backlog_bytes);
            let transition =
                link.connection
                    .check(now, self.timeout, is_owed, backlog_bytes, &mut self.actions);
            self.follow(server, transition);
        }
        self.check_watch(now);
        self.is_connecting = self
            .links
            .iter()
            .any(|link| link.connection.is_connecting());
        self.dial_at = self
            .links
            .iter()
            .filter_map(|link| link.connection.next_dial())
            .min();
        while let Some(lease) = self
            .leases
            .iter_mut()
            .find(|(_, renewed_at)| now - *renewed_at >= RENEWAL_INTERVAL)
        {
            let renewal = Control::Renew { id: lease.0 };
            lease.1 = now;
            self.notify(Call::control(ServerId::all(self.servers), &renewal));
        }
    }

    /// Says whose failure it is.
    pub fn blame(&self, server: ServerId, error: Error) -> Error {
        let map = self.followed().filter(|_| !self.is_watch(server));
        match (error.kind(), map.and_then(|map| map.outage(server))) {
            (ErrorKind::Closed, _) => error,
            (ErrorKind::Disconnected | ErrorKind::TimedOut, Some(outage)) => {
                Error::new(ErrorKind::Disconnected, outage)
            }
            _ => self.links[server].blame(error),
        }
    }

    /// Fails every request queued for the server or in flight.
    fn fail_all(&mut self, server: ServerId, error: Error) {
        let error = self.blame(server, error);
        let link = &mut self.links[server];
        link.requeue();
        for key in std::mem::take(&mut link.queue) {
            self.answer(key, Answer::Lost(error.clone()));
        }
    }
}
