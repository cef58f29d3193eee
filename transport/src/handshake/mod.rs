//! The start of every connection: version, authentication, and the choice of transport.

mod control;
mod frame;

use std::fmt;
use std::os::fd::AsFd;
use std::sync::Arc;

use hmac::{Hmac, Mac};
use sha2::Sha256;
use zerocopy::IntoBytes;

pub(crate) use control::Control;
pub(crate) use frame::{Frame, MAX_STEP_BYTES};
use frame::{Hello, VERSION};

use crate::access::{self, Distrust};
use crate::backend::{Group, Groups, Link, Notifier, Role, Setup, SetupError};
use crate::config::MIN_RING_BYTES;
use crate::sys::{self, Fd};
use crate::{Channel, Config, Error, ErrorKind, Result};

const HAS_TOKEN: u16 = 1;

/// A server takes part in at most this many attempts a connection.
const MAX_ATTEMPTS: usize = 32;

/// A transport that was tried and passed over.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Skipped {
    /// Its name.
    pub transport: String,
    /// Why it could not be used.
    pub reason: String,
}

impl fmt::Display for Skipped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.transport, self.reason)
    }
}

/// A link that both sides have accepted, with what its channel needs.
pub(crate) struct Established {
    pub link: Box<dyn Link>,
    pub group: Option<Arc<dyn Group>>,
    pub notifier: Notifier,
    pub socket: Arc<Fd>,
    pub takes_socket: bool,
    pub is_guest: bool,
    pub max_message_bytes: usize,
}

/// A connection whose two sides trust each other: by the token or, without one, by their users.
pub(crate) struct Authenticated<'a> {
    control: &'a mut Control,
    config: &'a Config,
    role: Role,
    is_guest: bool,
    ring_bytes: usize,
    max_message_bytes: usize,
}

/// Exchanges hellos and proofs. The client speaks first, and proves first.
pub(crate) fn authenticate<'a>(
    control: &'a mut Control,
    config: &'a Config,
    role: Role,
) -> Result<Authenticated<'a>> {
    let own = Hello {
        version: VERSION.into(),
        flags: config.get_token().map_or(0, |_| HAS_TOKEN).into(),
        ring_bytes: (config.get_ring_bytes() as u32).into(),
        max_message_bytes: (config.get_max_message_bytes() as u64).into(),
        nonce: sys::random()?,
    };
    let peer_role = if role == Role::Client {
        Role::Server
    } else {
        Role::Client
    };
    let other = exchange(
        control,
        role,
        Frame::Hello(own.clone()),
        |control, frame| {
            let other = hello(control, frame, &own, role)?;
            check_user(control, config, role).map(|()| other)
        },
    )?;
    let (client, server) = if role == Role::Client {
        (&own, &other)
    } else {
        (&other, &own)
    };
    let mac = |key: &str, prover| {
        let label = if prover == Role::Client {
            "sparsewire client"
        } else {
            "sparsewire server"
        };
        let mac =
            Hmac::<Sha256>::new_from_slice(key.as_bytes()).expect("HMAC takes a key of any length");
        mac.chain_update(label)
            .chain_update(client.as_bytes())
            .chain_update(server.as_bytes())
    };
    let proof = |key| Frame::Proof(mac(key, role).finalize().into_bytes().into());
    let token = config.get_token().unwrap_or("");
    if role == Role::Client {
        control.send(&proof(token))?;
    }
    let theirs = match control.recv()? {
        Frame::Proof(proof) => proof,
        frame => return Err(unexpected(frame)),
    };
    let guest_token =
        (config.guest_token.as_deref()).filter(|_| role == Role::Server && !token.is_empty());
    let mut keys = [token].into_iter().chain(guest_token);
    let Some(key) = keys.find(|key| mac(key, peer_role).verify_slice(&theirs).is_ok()) else {
        return Err(refuse(
            control,
            "the tokens differ: give both sides the same SPARSEWIRE_TOKEN",
        ));
    };
    if role == Role::Server {
        control.send(&proof(key))?;
    }
    Ok(Authenticated {
        control,
        config,
        role,
        is_guest: key != token,
        ring_bytes: own.ring_bytes.min(other.ring_bytes).get() as usize,
        max_message_bytes: own.max_message_bytes.min(other.max_message_bytes).get() as usize,
    })
}

/// One frame each way. The server answers only if `check` accepts the client's.
fn exchange<T>(
    control: &mut Control,
    role: Role,
    own: Frame,
    check: impl FnOnce(&mut Control, Frame) -> Result<T>,
) -> Result<T> {
    if role == Role::Client {
        control.send(&own)?;
    }
    let frame = control.recv()?;
    let value = check(control, frame)?;
    if role == Role::Server {
        control.send(&own)?;
    }
    Ok(value)
}

fn hello(control: &mut Control, frame: Frame, own: &Hello, role: Role) -> Result<Hello> {
    let Frame::Hello(other) = frame else {
        return Err(unexpected(frame));
    };
    let (client, server) = if role == Role::Client {
        (own, &other)
    } else {
        (&other, own)
    };
    let has_token = |hello: &Hello| hello.flags.get() & HAS_TOKEN != 0;
    let ring_bytes = other.ring_bytes.get() as usize;
    let reason = if other.version != own.version {
        let (client, server) = (client.version, server.version);
        format!(
            "the client speaks protocol version {client} and the server version {server}: upgrade the older"
        )
    } else if has_token(server) && !has_token(client) {
        "the server requires a token: set SPARSEWIRE_TOKEN".into()
    } else if has_token(client) && !has_token(server) {
        "the client has a token and the server has none: give both the same SPARSEWIRE_TOKEN".into()
    } else if !ring_bytes.is_power_of_two() || ring_bytes < MIN_RING_BYTES {
        format!("{ring_bytes} bytes is not a valid ring size")
    } else {
        return Ok(other);
    };
    Err(refuse(control, &reason))
}

fn check_user(control: &mut Control, config: &Config, role: Role) -> Result<()> {
    match access::check(control.socket().as_fd(), config, role) {
        Ok(()) => Ok(()),
        Err(Distrust::Refused(reason)) => Err(refuse(control, &reason)),
        // The peer may have left its reason.
        Err(Distrust::Closed) => Err(unexpected(control.recv()?)),
    }
}

/// Tells the peer why the handshake ends, and returns that as the error.
pub(crate) fn refuse(control: &mut Control, reason: &str) -> Error {
    let _ = control.send(&Frame::Refuse(reason.into()));
    Error::new(ErrorKind::Refused, reason)
}

pub(crate) fn unexpected(frame: Frame) -> Error {
    match frame {
        Frame::Refuse(reason) => Error::new(ErrorKind::Refused, reason),
        Frame::Overloaded => Error::overload(),
        _ => Error::new(
            ErrorKind::Protocol,
            "the peer sent a handshake frame out of turn",
        ),
    }
}

impl Authenticated<'_> {
    /// Tries the client's transports in its order, and makes a channel of the first that works.
    pub fn choose(mut self, groups: &Groups) -> Result<Channel> {
        let allowed = self.config.get_transports();
        let mut skipped = Vec::new();
        while let Some(name) = self.next_name(&allowed, skipped.len())? {
            let known = allowed.iter().copied().find(|allowed| *allowed == name);
            match self.attempt(known, groups)? {
                Ok((transport, made)) => {
                    let peer = self.control.peer().to_owned();
                    tracing::info!(%peer, transport, skipped = %list(&skipped), "connected");
                    if transport == "tcp" && allowed.contains(&"rdma") {
                        crate::rdma::warn_if_unused(&peer, &skipped);
                    }
                    return Ok(Channel::new(made, transport, peer, skipped, self.config));
                }
                Err(reason) => skipped.push(Skipped {
                    transport: name,
                    reason,
                }),
            }
        }
        Err(refuse(
            self.control,
            &format!("no transport works ({})", list(&skipped)),
        ))
    }

    fn next_name(&mut self, allowed: &[&str], tried: usize) -> Result<Option<String>> {
        match self.role {
            Role::Client => {
                let Some(&name) = allowed.get(tried) else {
                    return Ok(None);
                };
                self.control.send(&Frame::Try(name.into()))?;
                Ok(Some(name.into()))
            }
            Role::Server => match self.control.recv()? {
                Frame::Try(name) => Ok((tried < MAX_ATTEMPTS).then_some(name)),
                frame => Err(unexpected(frame)),
            },
        }
    }

    /// Runs one backend's set-up, which each side ends with one verdict. The inner error is why the
    /// transport was declined.
    fn attempt(
        &mut self,
        name: Option<&'static str>,
        groups: &Groups,
    ) -> Result<Result<(&'static str, Established), String>> {
        let mut setup = Setup {
            control: self.control,
            config: self.config,
            groups,
            role: self.role,
            ring_bytes: self.ring_bytes,
            notifier: Notifier::default(),
            group: None,
            verdict: None,
            takes_socket: false,
        };
        let made = match name.map(|name| (name, self.config.backend(name))) {
            Some((name, Some(backend))) => backend.establish(&mut setup).map(|link| (name, link)),
            Some((_, None)) => Err(SetupError::decline("this build does not have it")),
            None => {
                let allowed = self.config.get_transports().join(",");
                Err(SetupError::decline(format!("its list is {allowed}")))
            }
        };
        let peer_declined_first = matches!(setup.verdict, Some(Err(_)));
        setup.control.send(&match &made {
            Ok(_) => Frame::Ready,
            Err(error) => Frame::Decline(error.to_string()),
        })?;
        while setup.next_step()?.is_some() {}
        let (own, peer) = if self.role == Role::Client {
            ("client", "server")
        } else {
            ("server", "client")
        };
        Ok(match (made, setup.verdict) {
            (Err(error), _) if !peer_declined_first => Err(format!("on the {own}, {error}")),
            (Ok((name, link)), Some(Ok(()))) => Ok((
                name,
                Established {
                    link,
                    group: setup.group,
                    notifier: setup.notifier,
                    socket: setup.control.socket().clone(),
                    takes_socket: setup.takes_socket,
                    is_guest: self.is_guest,
                    max_message_bytes: self.max_message_bytes,
                },
            )),
            (_, verdict) => Err(format!(
                "on the {peer}, {}",
                verdict.and_then(Result::err).unwrap_or_default()
            )),
        })
    }
}

fn list(skipped: &[Skipped]) -> String {
    let skipped: Vec<_> = skipped.iter().map(Skipped::to_string).collect();
    skipped.join("; ")
}
