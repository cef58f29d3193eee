//! Workers that have `RANK` and `WORLD_SIZE` and are told nothing of nodes, as in a PyTorchJob's pods.
//!
//! They may be on one host or on many. Rank 0 starts the server of its host, and on each other host
//! the first worker to come does.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use sparsewire_protocol::Result;
use sparsewire_transport::Config;

use crate::address::Endpoint;
use crate::deadline::Deadline;
use crate::env::{Place, Variables};
use crate::meeting::{Meeting, is_loopback};

/// A name that one process of a host has at a time, until it drops this or ends.
#[derive(Debug, Default)]
pub(crate) struct Claim {
    _socket: Option<UnixDatagram>,
}

impl Claim {
    pub fn take(name: &str) -> Option<Self> {
        let hash = xxhash_rust::xxh3::xxh3_64(name.as_bytes());
        let address = SocketAddr::from_abstract_name(format!("sparsewire-claim-{hash:016x}"));
        let socket = UnixDatagram::bind_addr(&address.ok()?).ok()?;
        Some(Self {
            _socket: Some(socket),
        })
    }
}

/// Settles where such workers meet.
pub(crate) fn adjust(
    meeting: &mut Meeting,
    place: Place,
    variables: &Variables,
    transport: &Config,
    deadline: &Deadline,
) -> Result<()> {
    if place.local.is_some() {
        return Ok(());
    }
    let is_first_pod = place.rank == 0 && variables.text("KUBERNETES_SERVICE_HOST").is_some();
    if transport.get_token().is_none() {
        if is_first_pod {
            tracing::warn!(
                "without SPARSEWIRE_TOKEN, only the workers of this pod can join the job"
            );
        }
        // Then the job must be on one host. A worker on another fails, and asks for a token.
        if place.rank == 0 || Endpoint::is_first_host(meeting, deadline)? {
            meeting.host = "127.0.0.1".into();
        }
    } else if is_first_pod && is_loopback(&meeting.host) {
        // Some operators give the first pod `localhost`, and the others its name.
        meeting.host = "0.0.0.0".into();
    }
    Ok(())
}

/// Whether the worker at `place` is the one to start its host's server. The claim must be kept until
/// the job has started.
pub(crate) fn claim_server(
    meeting: &Meeting,
    place: Place,
    deadline: &Deadline,
) -> Result<Option<Claim>> {
    Ok(match place.local {
        Some((0, _)) => Some(Claim::default()),
        Some(_) => None,
        None if place.rank == 0 => Some(Claim::default()),
        None if Endpoint::is_first_host(meeting, deadline)? => None,
        None => Claim::take(&format!("server {} {}", meeting.host, meeting.job)),
    })
}
