//! Calls to a host in another process.
//!
//! Each call has a connection to itself, so a thread that waits holds up no other. A time-out is
//! settled by the host: the caller cancels, and the one reply says whether it was too late for that.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, OnceLock, mpsc};
use std::time::{Duration, Instant};

use sparsewire_transport::{self as transport, Channel};

use crate::endpoint::unique_id;
use crate::tensor::Pool;
use crate::wait::{SLICE, Wait};
use crate::wire::{Frame, Incoming, Kind, Op, Outgoing, VERSION};
use crate::{Config, Error, ErrorKind, Result, lock};

/// After its deadline, a call goes on until the host has been silent for this long.
const GRACE: Duration = Duration::from_secs(2);
/// The same after an interruption.
const SHORT_GRACE: Duration = Duration::from_millis(80);

pub(crate) struct Remote {
    kind: Kind,
    address: String,
    config: Config,
    client: u64,
    /// The host's id, once known.
    host: AtomicU64,
    idle: Mutex<Vec<Connection>>,
    /// The answer to every call from now on.
    ended: OnceLock<Error>,
    /// What to tell the host, if this client has failed.
    fault: OnceLock<String>,
}

struct Connection {
    channel: Channel,
    requests: u64,
    incoming: Incoming,
    pool: Pool,
}

/// What the first connection learnt.
pub(crate) struct Greeting {
    pub capacity: usize,
    pub transport: String,
}

/// Why a call has no reply.
enum Failure {
    /// The connection is still good.
    Call(Error),
    Connection(Error),
}

impl Remote {
    pub fn connect(
        kind: Kind,
        address: &str,
        config: &Config,
        timeout: Duration,
    ) -> Result<(Self, Greeting)> {
        let remote = Self {
            kind,
            address: address.into(),
            config: config.clone(),
            client: unique_id(),
            host: AtomicU64::new(0),
            idle: Mutex::default(),
            ended: OnceLock::new(),
            fault: OnceLock::new(),
        };
        let wait = &mut Wait::new(timeout);
        let (connection, hello) = loop {
            match remote.open(wait) {
                // Stages start in any order.
                Err(error) if kind == Kind::Stage && error.kind() == ErrorKind::Unreachable => {
                    if wait.left(Instant::now()).is_zero() {
                        return Err(error);
                    }
                    if wait.check() {
                        return Err(Error::interrupted());
                    }
                    std::thread::sleep(SLICE);
                }
                result => break result?,
            }
        };
        remote.host.store(hello.args[3], Ordering::Relaxed);
        let greeting = Greeting {
            capacity: hello.args[0] as usize,
            transport: connection.channel.transport().into(),
        };
        remote.put_back(connection);
        Ok((remote, greeting))
    }

    pub fn call(&self, request: Frame, timeout: Duration) -> Result<Frame> {
        if let Some(ended) = self.ended.get() {
            return Err(ended.clone());
        }
        let wait = &mut Wait::new(timeout);
        let idle = lock(&self.idle).pop();
        let mut connection = idle.map_or_else(|| self.open_another(), Ok)?;
        let result = match connection.exchange(request, wait, &self.ended) {
            Ok(reply) => Ok(reply),
            Err(Failure::Call(error)) => Err(error),
            Err(Failure::Connection(error)) => Err(self.lose(error)),
        };
        self.put_back(connection);
        result
    }

    pub fn has_ended(&self) -> bool {
        self.ended.get().is_some()
    }

    /// Leaves the host. With a `fault`, it takes this for a death.
    pub fn shut_down(&self, fault: Option<String>) {
        if let Some(fault) = fault {
            let _ = self.fault.set(fault);
        }
        let _ = self
            .ended
            .set(Error::invalid("this handle has been disconnected"));
        let idle = std::mem::take(&mut *lock(&self.idle));
        idle.into_iter()
            .for_each(|connection| connection.close(self.fault.get()));
    }

    fn put_back(&self, connection: Connection) {
        let mut idle = lock(&self.idle);
        if self.ended.get().is_none() {
            return idle.push(connection);
        }
        drop(idle);
        connection.close(self.fault.get());
    }

    /// Ends this handle, because one of its connections has ended.
    fn lose(&self, error: Error) -> Error {
        let error = match (error.kind(), self.kind) {
            (ErrorKind::PeerDied, Kind::Queue) => {
                Error::new(ErrorKind::Killed, format!("its host is gone: {error}"))
            }
            (ErrorKind::PeerDied, Kind::Stage) => error.context("it died"),
            _ => error,
        };
        let error = self.ended.get_or_init(|| error).clone();
        self.shut_down(Some(error.to_string()));
        error
    }

    fn open_another(&self) -> Result<Connection> {
        match self.open(&mut Wait::new(self.config.get_timeout())) {
            Ok((connection, hello)) if hello.args[3] == self.host.load(Ordering::Relaxed) => {
                Ok(connection)
            }
            Ok(_) => Err(self.lose(Error::new(ErrorKind::PeerDied, "another has its address"))),
            Err(error) if matches!(error.kind(), ErrorKind::Unreachable | ErrorKind::PeerDied) => {
                Err(self.lose(Error::new(ErrorKind::PeerDied, error.to_string())))
            }
            Err(error) => Err(error),
        }
    }

    fn open(&self, wait: &mut Wait) -> Result<(Connection, Frame)> {
        let channel = self.dial(wait)?;
        let mut connection = Connection {
            channel,
            requests: 0,
            incoming: Incoming::default(),
            pool: Pool::default(),
        };
        let hello = [
            VERSION,
            self.kind as u64,
            self.client,
            std::process::id().into(),
        ];
        match connection.exchange(Frame::new(Op::Hello, hello), wait, &self.ended) {
            Ok(reply) => Ok((connection, reply.into_result()?)),
            Err(Failure::Call(error) | Failure::Connection(error)) => Err(error),
        }
    }

    /// The handshake runs on a thread of its own, so that waiting for it can be interrupted.
    fn dial(&self, wait: &mut Wait) -> Result<Channel> {
        let limit = wait
            .left(Instant::now())
            .max(GRACE)
            .min(self.config.get_timeout());
        let (address, config) = (self.address.clone(), self.config.clone().timeout(limit));
        let (sender, receiver) = mpsc::channel();
        crate::spawn("sw-connect", move || {
            drop(sender.send(transport::connect(&address, &config)))
        })?;
        loop {
            match receiver.recv_timeout(SLICE) {
                Ok(Err(error)) if error.kind() == transport::ErrorKind::TimedOut => {
                    return Err(Error::new(
                        ErrorKind::TimedOut,
                        format!("a connection ({error})"),
                    ));
                }
                Ok(channel) => return Ok(channel?),
                Err(mpsc::RecvTimeoutError::Timeout) if wait.check() => {
                    return Err(Error::interrupted());
                }
                Err(mpsc::RecvTimeoutError::Timeout) => {}
                Err(_) => return Err(Error::new(ErrorKind::Io, "the handshake panicked")),
            }
        }
    }
}

impl Connection {
    fn exchange(
        &mut self,
        request: Frame,
        wait: &mut Wait,
        ended: &OnceLock<Error>,
    ) -> Result<Frame, Failure> {
        self.requests += 1;
        // Whether the caller must be told if the request may have been carried out.
        let has_effect = !matches!(
            request.op,
            Op::Hello | Op::Pop | Op::Status | Op::AwaitConsumers | Op::AwaitDrained | Op::Call
        );
        let outgoing = Outgoing::new(self.requests, request, self.channel.max_message_bytes());
        let result = self
            .send(outgoing.map_err(Failure::Call)?, wait, ended)
            .and_then(|()| self.receive(wait, has_effect, ended));
        match &result {
            Ok(reply) if reply.op == Op::Item => self.signal(Frame::new(Op::Taken, []), GRACE),
            Err(Failure::Call(_)) => self.signal(Frame::new(Op::Abandon, []), Duration::ZERO),
            _ => {}
        }
        result
    }

    /// Sends a request. If this fails, the host never gets all of it.
    fn send(
        &mut self,
        mut outgoing: Outgoing,
        wait: &mut Wait,
        ended: &OnceLock<Error>,
    ) -> Result<(), Failure> {
        self.channel.set_timeout(SLICE);
        let mut stalled_since = None;
        while let Some(len) = outgoing.next_len(self.channel.max_in_place_bytes()) {
            if wait.is_interrupted(false) {
                return Err(Failure::Call(Error::interrupted()));
            }
            match self.channel.reserve(len) {
                Ok(mut chunk) => {
                    outgoing.fill(&mut chunk);
                    // After a time-out the chunk still goes, and any other failure shows again.
                    let _ = chunk.commit();
                    stalled_since = None;
                }
                Err(error) if error.kind() == transport::ErrorKind::TimedOut => {
                    let now = Instant::now();
                    if let Some(ended) = ended.get() {
                        return Err(Failure::Call(ended.clone()));
                    }
                    if now - *stalled_since.get_or_insert(now) >= GRACE && wait.left(now).is_zero()
                    {
                        return Err(Failure::Call(Error::new(
                            ErrorKind::TimedOut,
                            "its host to read",
                        )));
                    }
                }
                Err(error) => {
                    return Err(Failure::Connection(
                        self.last_words().unwrap_or(error.into()),
                    ));
                }
            }
        }
        Ok(())
    }

    /// The farewell among the unread messages of a connection that has ended.
    fn last_words(&mut self) -> Option<Error> {
        loop {
            if let Err(error) = self
                .read(Duration::ZERO)
                .ok()??
                .map(unless_farewell)
                .transpose()
            {
                return Some(error);
            }
        }
    }

    fn receive(
        &mut self,
        wait: &mut Wait,
        has_effect: bool,
        ended: &OnceLock<Error>,
    ) -> Result<Frame, Failure> {
        // Once the request is cancelled: when the host was last heard.
        let mut heard_at: Option<Instant> = None;
        let mut is_interrupted = false;
        loop {
            let now = Instant::now();
            if heard_at.is_none() && (is_interrupted || wait.left(now).is_zero()) {
                self.signal(Frame::new(Op::Cancel, []), Duration::ZERO);
                heard_at = Some(now);
            }
            let timeout = if heard_at.is_some() {
                SLICE / 2
            } else {
                wait.slice(now).min(SLICE)
            };
            let heard = self.read(timeout).map_err(Failure::Connection)?;
            heard_at = heard_at.map(|then| {
                if heard.is_some() {
                    Instant::now()
                } else {
                    then
                }
            });
            let reply = heard
                .flatten()
                .map(unless_farewell)
                .transpose()
                .map_err(Failure::Connection)?;
            let reply = reply
                .filter(|(request, _)| *request == self.requests)
                .map(|(_, reply)| reply);

            let has_item = reply.as_ref().is_some_and(|reply| reply.op == Op::Item);
            if !is_interrupted && (reply.is_none() || has_item) {
                is_interrupted = wait.is_interrupted(has_item);
            }
            let grace = if is_interrupted { SHORT_GRACE } else { GRACE };
            let is_silent = heard_at.is_some_and(|then| then.elapsed() >= grace);
            let error = match (reply, ended.get()) {
                (Some(reply), _) if !is_interrupted || reply.op == Op::Done => return Ok(reply),
                (Some(_), _) => Error::interrupted(),
                (None, Some(ended)) => ended.clone(),
                (None, _) if is_interrupted && !has_effect => Error::interrupted(),
                (None, _) if !is_silent => continue,
                (None, _) if has_effect => Error::new(
                    ErrorKind::OutcomeUnknown,
                    "its host does not answer, and may yet carry out the request",
                ),
                (None, _) => Error::new(ErrorKind::TimedOut, "its host to answer"),
            };
            return Err(Failure::Call(error));
        }
    }

    /// Waits for a chunk, and returns the frame that it completes, if it does.
    fn read(&mut self, timeout: Duration) -> Result<Option<Option<(u64, Frame)>>> {
        let max_bytes = self.channel.max_message_bytes();
        match self.channel.recv_timeout(Some(timeout)) {
            Ok(chunk) => self
                .incoming
                .accept(&chunk, max_bytes, &mut self.pool)
                .map(Some),
            Err(error) if error.kind() == transport::ErrorKind::TimedOut => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    /// Sends a short frame about the open request. A failure shows in the next read.
    fn signal(&mut self, frame: Frame, timeout: Duration) {
        let Ok(mut outgoing) = Outgoing::new(self.requests, frame, usize::MAX) else {
            return;
        };
        while let Some(len) = outgoing.next_len(self.channel.max_in_place_bytes()) {
            if self
                .channel
                .post_with(len, |chunk| outgoing.fill(chunk))
                .is_err()
            {
                return;
            }
        }
        self.channel.set_timeout(timeout);
        let _ = self.channel.flush();
    }

    fn close(mut self, fault: Option<&String>) {
        if let Some(fault) = fault {
            self.signal(
                Frame::new(Op::Abort, []).text(crate::wire::brief(fault.clone())),
                Duration::ZERO,
            );
        }
        self.channel.set_timeout(GRACE);
        // A host that misses the goodbye reports a death, and there is nobody else to tell.
        let _ = self.channel.close();
    }
}

/// Makes an error of the host's farewell.
fn unless_farewell((request, frame): (u64, Frame)) -> Result<(u64, Frame)> {
    match frame.op {
        Op::Farewell => Err(frame.into_error()),
        _ => Ok((request, frame)),
    }
}
