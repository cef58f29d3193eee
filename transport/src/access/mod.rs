//! Who may be at the other end of a connection that has no token: the kernel's word on the peer.

mod diag;
mod owner;
mod proc_net;

use std::os::fd::{AsFd, BorrowedFd};

use crate::Config;
use crate::backend::Role;
use owner::Owner;

const REMEDY: &str = "run both sides as one user, or give both the same SPARSEWIRE_TOKEN";

/// Why a peer is not trusted.
pub(crate) enum Distrust {
    /// It has closed its end, so the kernel no longer knows whose that was.
    Closed,
    /// The reason, with its remedy.
    Refused(String),
}

/// Whether the other end of a TCP or Unix connection is an open socket of this process's user, on
/// this host. It is `false` whenever that cannot be told.
///
/// ```
/// let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
/// let _client = std::net::TcpStream::connect(listener.local_addr()?)?;
/// assert!(sparsewire_transport::is_own_user(listener.accept()?.0));
/// # Ok::<(), std::io::Error>(())
/// ```
pub fn is_own_user(socket: impl AsFd) -> bool {
    matches!(owner::of_peer(socket.as_fd()), Ok(Owner::User(uid)) if uid == own_uid())
}

/// Checks the peer of `socket`, where this side plays `role`. A client must first have heard from
/// the server, because a TCP socket has no owner until it is accepted.
pub(crate) fn check(socket: BorrowedFd<'_>, config: &Config, role: Role) -> Result<(), Distrust> {
    if config.get_token().is_some() || config.insecure {
        return Ok(());
    }
    let own = own_uid();
    let problem = match (role, owner::of_peer(socket)) {
        (_, Ok(Owner::User(uid))) if uid == own => return Ok(()),
        (_, Ok(Owner::Closed)) => return Err(Distrust::Closed),
        // Root can read this process's memory anyway, and runs the proxies of containers' ports.
        (Role::Client, Ok(Owner::User(0))) => return Ok(()),
        // Only an insecure server lets such a client in, and the caller chose its host.
        (Role::Client, Ok(Owner::Elsewhere)) => return Ok(()),
        (Role::Client, Ok(Owner::User(uid))) => format!(
            "the server belongs to another user (uid {uid}), and without a token the client trusts only its own (uid {own})"
        ),
        (Role::Server, Ok(Owner::User(uid))) => format!(
            "the client belongs to another user (uid {uid}), and without a token the server admits only its own (uid {own})"
        ),
        (Role::Server, Ok(Owner::Elsewhere)) => {
            "the client is on another host or in another network namespace, and without a token the server admits only its own user".into()
        }
        (Role::Client, Err(cause)) => format!("cannot tell which user runs the server: {cause}"),
        (Role::Server, Err(cause)) => format!("cannot tell which user runs the client: {cause}"),
    };
    Err(Distrust::Refused(format!("{problem}: {REMEDY}")))
}

fn own_uid() -> u32 {
    rustix::process::geteuid().as_raw()
}
