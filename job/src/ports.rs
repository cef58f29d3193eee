//! A meeting's ports: listening on those that are free, and finding the one that the job has.
//!
//! The spare port follows from the job's id, so whoever refuses a member there is taken to be its
//! coordinator. The first port may be anyone's, such as that of the job with the next `MASTER_PORT`.

use std::net::SocketAddr;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use sparsewire_protocol::{Error, ErrorKind, Result};
use sparsewire_transport::{self as transport, Channel, Config, Listener};

use crate::deadline::{Attempt, Deadline, TICK};
use crate::meeting::{Meeting, address};
use crate::{failed, spawn_thread};

/// Derived ports stay below the kernel's range for outgoing connections, and below torchrun's 29500.
const DERIVED: std::ops::Range<u64> = 15_000..29_000;
/// How long the job before this one may take to free a port.
const PORT_WAIT: Duration = Duration::from_secs(3);
/// How long a silent port keeps a member from trying the other.
const HEAD_START: Duration = Duration::from_secs(1);

pub(crate) fn derive(job: &str, seed: u64) -> u16 {
    let hash = xxhash_rust::xxh3::xxh3_64_with_seed(job.as_bytes(), seed);
    (DERIVED.start + hash % (DERIVED.end - DERIVED.start)) as u16
}

pub(crate) fn of(meeting: &Meeting) -> impl Iterator<Item = u16> {
    [meeting.port].into_iter().chain(meeting.spare_port)
}

/// Binds each of the meeting's ports that is free, and fails if none is.
pub(crate) fn listen(meeting: &Meeting, config: &Config) -> Result<Vec<Listener>> {
    let host = crate::address::listen_for(&meeting.host);
    let since = Instant::now();
    loop {
        let (mut listeners, mut errors) = (Vec::new(), Vec::new());
        for port in of(meeting) {
            match Listener::bind(&SocketAddr::new(host, port).to_string(), config) {
                Ok(listener) => listeners.push(listener),
                Err(error) if error.kind() != transport::ErrorKind::Io => return Err(error.into()),
                Err(error) => errors.push(error.to_string()),
            }
        }
        if !listeners.is_empty() {
            return Ok(listeners);
        }
        if since.elapsed() >= PORT_WAIT {
            let errors = errors.join("; ");
            let remedy = "If another job has the port, give this one its own in SPARSEWIRE_PORT or DMLC_PS_ROOT_PORT";
            return Err(failed(
                "the coordinator",
                format_args!("{errors}. {remedy}"),
            ));
        }
        std::thread::sleep(TICK);
    }
}

/// The attempts to connect to one port, of which at most one is under way.
struct Dialer {
    address: String,
    pending: Option<Receiver<transport::Result<Channel>>>,
}

impl Dialer {
    /// How the attempt went, unless it goes on for longer than the head start.
    fn poll(
        &mut self,
        config: &Config,
        deadline: &Deadline,
        awaited: &str,
    ) -> Result<Option<transport::Result<Channel>>> {
        let pending = match self.pending.take() {
            Some(pending) => pending,
            None => {
                let (sender, receiver) = mpsc::channel();
                let (address, config) = (self.address.clone(), config.clone());
                spawn_thread("sw-start", move || {
                    _ = sender.send(transport::connect(&address, &config))
                })?;
                receiver
            }
        };
        let since = Instant::now();
        while since.elapsed() < HEAD_START {
            if let Ok(outcome) = pending.recv_timeout(TICK) {
                return Ok(Some(outcome));
            }
            deadline.check(Duration::ZERO, awaited)?;
        }
        self.pending = Some(pending);
        Ok(None)
    }
}

/// Connects to the meeting, whenever it comes up, until `greet` has found that it is the right one.
pub(crate) fn reach<T>(
    meeting: &Meeting,
    config: &Config,
    deadline: &Deadline,
    mut greet: impl FnMut(Channel) -> Result<Attempt<T>>,
) -> Result<T> {
    let config = meeting.transport(config)?;
    let awaited = format!(
        "the coordinator at {}",
        address(&meeting.host, meeting.port)
    );
    let mut dialers = Vec::from_iter(of(meeting).map(|port| Dialer {
        address: address(&meeting.host, port),
        pending: None,
    }));
    let has_spare = meeting.spare_port.is_some();
    deadline.retry(&awaited, || {
        let mut reasons = Vec::new();
        for (index, dialer) in dialers.iter_mut().enumerate() {
            let attempt = match dialer.poll(&config, deadline, &awaited)? {
                None => Attempt::NotYet(format!("{} does not answer", dialer.address)),
                Some(Ok(channel)) => greet(channel)?,
                Some(Err(error)) => {
                    let is_strangers =
                        has_spare && (index == 0 || error.kind() == transport::ErrorKind::Protocol);
                    if is_strangers || error.is_overload() {
                        Attempt::NotYet(error.to_string())
                    } else {
                        retry_unless_refused(error.into())?
                    }
                }
            };
            match attempt {
                Attempt::NotYet(reason) => reasons.push(reason),
                ready => return Ok(ready),
            }
        }
        Ok(Attempt::NotYet(reasons.join("; ")))
    })
}

pub(crate) fn retry_unless_refused<T>(error: Error) -> Result<Attempt<T>> {
    match error.kind() {
        ErrorKind::Refused | ErrorKind::InvalidArgument | ErrorKind::Protocol => {
            Err(error.context("cannot join the job"))
        }
        _ => Ok(Attempt::NotYet(error.to_string())),
    }
}
