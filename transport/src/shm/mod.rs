//! Shared memory: a ring each way in a sealed memfd, which the server passes over a Unix socket.
//!
//! That is the control socket if it is one. Otherwise the server names an abstract socket, which
//! only a process in its network namespace can reach, and each side shows there a secret that was
//! given on the control socket.

mod cache;
mod copier;
mod link;
#[cfg(all(test, loom))]
mod loom_models;
mod mapping;
pub(crate) mod ring;

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketType};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::backend::{Backend, Link, Role, Setup, SetupError};
use crate::handshake::Frame;
use crate::sys::{self, Fd};
use crate::{Error, Result, access, socket};
use link::ShmLink;

/// How many connections to the abstract socket are queued, and looked at for the client's.
const MAX_CALLERS: i32 = 16;

pub(crate) struct Shm;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Invitation {
    name: [u8; 16],
    client_secret: [u8; 16],
    server_secret: [u8; 16],
}

impl Invitation {
    fn address(&self) -> Result<SocketAddrUnix> {
        let name = format!("sparsewire-{:032x}", u128::from_be_bytes(self.name));
        SocketAddrUnix::new_abstract_name(name.as_bytes())
            .map_err(|cause| Error::io("cannot name a socket", cause))
    }
}

impl Backend for Shm {
    fn name(&self) -> &'static str {
        "shm"
    }

    fn establish(&self, setup: &mut Setup<'_>) -> Result<Box<dyn Link>, SetupError> {
        let is_unix = setup.local_addr().is_none();
        let fds = match setup.role() {
            Role::Server => {
                let caller = if is_unix { None } else { Some(invite(setup)?) };
                let file = mapping::create(link::file_bytes(setup.ring_bytes()))?;
                let (doorbell, courier) = (socket_pair()?, socket_pair()?);
                let theirs = [file.as_fd(), doorbell.1.as_fd(), courier.1.as_fd()];
                hand_over(setup, caller, &theirs)?;
                [file, doorbell.0, courier.0]
            }
            Role::Client => {
                let fds = if is_unix {
                    setup
                        .recv()
                        .map(|_| std::mem::take(&mut setup.control.fds))?
                } else {
                    visit(setup)?
                };
                let reason =
                    "the descriptors did not arrive: is there a proxy, or is ulimit -n too low?";
                fds.try_into().map_err(|_| SetupError::decline(reason))?
            }
        };
        Ok(Box::new(ShmLink::new(
            fds,
            setup.ring_bytes(),
            setup.role(),
        )?))
    }
}

fn socket_pair() -> Result<(Fd, Fd)> {
    let pair = net::socketpair(AddressFamily::UNIX, SocketType::STREAM, socket::FLAGS, None);
    let (ours, theirs) = pair.map_err(|cause| Error::io("cannot open a socket pair", cause))?;
    Ok((Fd::new(ours), Fd::new(theirs)))
}

/// Returns the client's connection to a fresh abstract socket, and the secret to answer with.
fn invite(setup: &mut Setup<'_>) -> Result<(Fd, [u8; 16]), SetupError> {
    let invitation = Invitation {
        name: sys::random()?,
        client_secret: sys::random()?,
        server_secret: sys::random()?,
    };
    let listener = socket::open(AddressFamily::UNIX)?;
    net::bind(&listener, &invitation.address()?)
        .and_then(|()| net::listen(&listener, MAX_CALLERS))
        .map_err(|cause| Error::io("cannot listen on an abstract socket", cause))?;
    setup.send(invitation.as_bytes())?;
    // The client answers after it has connected and written, so nothing below has to wait.
    setup.recv()?;
    for _ in 0..=MAX_CALLERS {
        let caller = Fd::create(|| net::accept_with(&listener, socket::FLAGS))
            .map_err(|cause| Error::io("cannot accept the client on the abstract socket", cause))?;
        let mut secret = [0; 16];
        if matches!(sys::recv(caller.as_fd(), &mut secret), Ok(Some(16)))
            && secret == invitation.client_secret
        {
            return Ok((caller, invitation.server_secret));
        }
    }
    Err(SetupError::decline(
        "the client did not come to the abstract socket",
    ))
}

fn hand_over(
    setup: &mut Setup<'_>,
    caller: Option<(Fd, [u8; 16])>,
    fds: &[BorrowedFd<'_>],
) -> Result<(), SetupError> {
    let Some((caller, secret)) = caller else {
        return Ok(setup.control.send_with_fds(&Frame::Step(Vec::new()), fds)?);
    };
    sys::send_with_fds(caller.as_fd(), &secret, fds)?;
    setup.send(&[])
}

/// Follows the server's invitation, and returns the descriptors that it passes.
fn visit(setup: &mut Setup<'_>) -> Result<Vec<Fd>, SetupError> {
    let invitation = Invitation::read_from_bytes(&setup.recv()?)
        .map_err(|_| SetupError::decline("the invitation is malformed"))?;
    let deadline = setup
        .deadline()
        .min(Instant::now() + Duration::from_secs(1));
    let socket =
        socket::connect_unix(&invitation.address()?, deadline).map_err(|error| {
            match error.kind() {
                crate::ErrorKind::Unreachable => SetupError::decline(
                    "the server is on another host or in another network namespace",
                ),
                _ => error.into(),
            }
        })?;
    if access::check(socket.as_fd(), setup.config(), Role::Client).is_err() {
        return Err(SetupError::decline("the abstract socket is another user's"));
    }
    sys::send(socket.as_fd(), &invitation.client_secret)?;
    setup.send(&[])?;
    setup.recv()?;
    let (mut secret, mut fds) = ([0; 16], Vec::new());
    sys::recv_with_fds(socket.as_fd(), &mut secret, &mut fds)?;
    if secret != invitation.server_secret {
        return Err(SetupError::decline(
            "another process answered on the abstract socket",
        ));
    }
    Ok(fds)
}
