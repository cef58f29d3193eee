//! Where a job's server listens, and the address by which the others are told to reach it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};

use crate::deadline::{Attempt, Deadline};
use crate::env::Variables;
use crate::meeting::{self, Meeting, is_loopback};
use sparsewire_protocol::Result;

use crate::{failed, invalid};

/// How this host takes part.
#[derive(Debug, PartialEq)]
pub struct Endpoint {
    listen: IpAddr,
    /// Empty on the coordinator's host, which each member already has a way to.
    host: String,
}

impl Endpoint {
    /// For a job on one machine.
    pub fn loopback() -> Self {
        Self::at(Ipv4Addr::LOCALHOST.into())
    }

    fn at(address: IpAddr) -> Self {
        Self {
            listen: address,
            host: address.to_string(),
        }
    }

    /// The host or the interface that the variables name, or else the interface that leads to the
    /// coordinator.
    pub fn choose(meeting: &Meeting, variables: &Variables, deadline: &Deadline) -> Result<Self> {
        let either = |names: [&'static str; 2]| {
            let mut set = names.into_iter();
            set.find_map(|name| Some((name, variables.text(name)?)))
        };
        if let Some((_, host)) = either(["SPARSEWIRE_HOST", "DMLC_NODE_HOST"]) {
            let host = host.trim_matches(['[', ']']).to_owned();
            // It may be an address that is translated on the way, and so cannot be bound.
            return Ok(Self {
                listen: listen_for(&host),
                host,
            });
        }
        if let Some((variable, name)) = either(["SPARSEWIRE_INTERFACE", "DMLC_INTERFACE"]) {
            return interface_address(variable, name).map(Self::at);
        }
        if is_loopback(&meeting.host) {
            return Ok(Self::at(listen_for(&meeting.host)));
        }
        Self::toward(meeting, deadline)
    }

    fn toward(meeting: &Meeting, deadline: &Deadline) -> Result<Self> {
        let awaited = format!("a route to the coordinator on {}", meeting.host);
        deadline.retry(&awaited, || {
            let target = (meeting.host.clone(), meeting.port);
            Ok(match deadline.wait_for(&awaited, move || route(target))? {
                Ok((local, remote)) => Attempt::Ready(Self::routed(local, remote)),
                Err(cause) => Attempt::NotYet(cause.to_string()),
            })
        })
    }

    /// Whether this is the coordinator's host. It waits for that host's name to resolve.
    pub(crate) fn is_first_host(meeting: &Meeting, deadline: &Deadline) -> Result<bool> {
        Ok(is_loopback(&meeting.host) || Self::toward(meeting, deadline)?.host.is_empty())
    }

    fn routed(local: IpAddr, coordinator: IpAddr) -> Self {
        // A host's own name often stands for a loopback address, but only on that host.
        let is_first_host = local == coordinator || local.is_loopback();
        Self {
            listen: wildcard(local),
            host: if is_first_host {
                String::new()
            } else {
                local.to_string()
            },
        }
    }

    /// The address to bind, with any free port.
    pub fn listen(&self) -> String {
        SocketAddr::new(self.listen, 0).to_string()
    }

    /// What to tell the others about a server that is bound to `bound`.
    pub fn advertise(&self, bound: &str) -> Result<String> {
        let parsed = bound.parse::<SocketAddr>();
        let bound = parsed.map_err(|cause| failed(format_args!("address {bound:?}"), cause))?;
        Ok(meeting::address(&self.host, bound.port()))
    }
}

fn wildcard(family: IpAddr) -> IpAddr {
    match family {
        IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    }
}

/// What to bind in order to be reached as `host`.
pub(crate) fn listen_for(host: &str) -> IpAddr {
    match host.parse::<IpAddr>() {
        Ok(address) if is_loopback(host) => address,
        Ok(address) => wildcard(address),
        Err(_) if is_loopback(host) => Ipv4Addr::LOCALHOST.into(),
        Err(_) => resolve((host.to_owned(), 0))
            .map_or(Ipv4Addr::UNSPECIFIED.into(), |found| wildcard(found.ip())),
    }
}

/// A host's address, IPv4 if it has one.
fn resolve(target: impl ToSocketAddrs) -> std::io::Result<SocketAddr> {
    let best = target.to_socket_addrs()?.min_by_key(SocketAddr::is_ipv6);
    best.ok_or_else(|| std::io::Error::other("the name has no address"))
}

/// The two ends of the way to `target`. Connecting a UDP socket asks the routing table, and sends
/// nothing.
pub fn route(target: impl ToSocketAddrs) -> std::io::Result<(IpAddr, IpAddr)> {
    let remote = resolve(target)?;
    let socket = UdpSocket::bind((wildcard(remote.ip()), 0))?;
    socket.connect(remote)?;
    Ok((socket.local_addr()?.ip(), remote.ip()))
}

fn interface_address(variable: &str, name: &str) -> Result<IpAddr> {
    let mut all = if_addrs::get_if_addrs()
        .map_err(|cause| failed("cannot list the network interfaces", cause))?;
    all.retain(|interface| !(interface.ip().is_ipv6() && interface.is_link_local()));
    let named = all.iter().filter(|interface| interface.name == name);
    let best = named
        .map(|interface| interface.ip())
        .min_by_key(IpAddr::is_ipv6);
    best.ok_or_else(|| {
        let mut names: Vec<_> = all.iter().map(|found| found.name.as_str()).collect();
        names.sort_unstable();
        names.dedup();
        invalid(format!(
            "{variable} is {name:?}, but the interfaces with an address are {}",
            names.join(", ")
        ))
    })
}
