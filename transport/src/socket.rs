//! Addresses, and the sockets on which connections start.

use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::AsFd;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType, sockopt};

use crate::backend::{Groups, Role};
use crate::handshake::{self, Control};
use crate::sys::{self, Fd};
use crate::{Channel, Config, Error, ErrorKind, Result, liveness};

pub(crate) const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// The bounds of the pause before another attempt at an overloaded listener. It doubles each time.
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// Connects to a [`Listener`](crate::Listener) at `host:port` or `unix:PATH`, within the
/// [time-out](Config::timeout). It tries again while the listener has too many pending handshakes,
/// and after no other failure.
pub fn connect(addr: &str, config: &Config) -> Result<Channel> {
    connect_in(addr, config, &Groups::default())
}

pub(crate) fn connect_in(addr: &str, config: &Config, groups: &Groups) -> Result<Channel> {
    let deadline = sys::deadline_after(config.get_timeout());
    let connected = Address::parse(addr, deadline).and_then(|address| {
        retry_while_overloaded(deadline, || {
            let socket = Arc::new(address.connect(config, deadline)?);
            let mut control = Control::new(socket, addr.to_owned(), deadline);
            handshake::authenticate(&mut control, config, Role::Client)?.choose(groups)
        })
    });
    connected.map_err(|error| error.context(format_args!("cannot connect to {addr}")))
}

fn retry_while_overloaded(
    deadline: Instant,
    attempt: impl Fn() -> Result<Channel>,
) -> Result<Channel> {
    let mut longest = FIRST_PAUSE;
    let mut outcome = attempt();
    while outcome.as_ref().is_err_and(Error::is_overload) {
        // From the system, since workers that were forked together share a generator's state.
        let share = f64::from(u16::from_ne_bytes(sys::random()?)) / f64::from(u16::MAX);
        let left = deadline.saturating_duration_since(Instant::now());
        std::thread::sleep(longest.mul_f64(share).min(left));
        longest = (longest * 2).min(LONGEST_PAUSE);
        if Instant::now() >= deadline {
            break;
        }
        match attempt() {
            // The deadline cut this attempt short, and the overload is why it came so late.
            Err(error) if error.kind() == ErrorKind::TimedOut => break,
            latest => outcome = latest,
        }
    }
    outcome
}

pub(crate) enum Address<'a> {
    Unix(&'a str),
    Inet(Vec<SocketAddr>),
}

impl<'a> Address<'a> {
    pub fn parse(addr: &'a str, deadline: Instant) -> Result<Self> {
        if let Some(path) = addr.strip_prefix("unix:").filter(|path| !path.is_empty()) {
            return Ok(Self::Unix(path));
        }
        if let Ok(address) = addr.parse() {
            return Ok(Self::Inet(vec![address]));
        }
        match addr
            .rsplit_once(':')
            .map(|(host, port)| (host, port.parse::<u16>()))
        {
            Some((host, Ok(port))) if !host.is_empty() && !host.contains([':', '/']) => {
                resolve(host.to_owned(), port, deadline).map(Self::Inet)
            }
            _ => Err(Error::new(
                ErrorKind::Config,
                "an address is host:port or unix:PATH",
            )),
        }
    }

    fn connect(&self, config: &Config, deadline: Instant) -> Result<Fd> {
        let addresses = match self {
            Self::Unix(path) => return connect_unix(&unix_address(path)?, deadline),
            Self::Inet(addresses) => addresses,
        };
        let socket = first_success(addresses, |address, others| {
            // An address that swallows packets must leave time for the rest.
            let share = deadline.saturating_duration_since(Instant::now()) / (others as u32 + 1);
            connect_inet(address, Instant::now() + share)
        })?;
        tune(&socket, liveness::silence_limit(config))
            .map_err(|cause| Error::io("cannot set socket options", cause))?;
        Ok(socket)
    }
}

/// Looks a name up on a thread of its own, since the resolver takes no deadline.
fn resolve(host: String, port: u16, deadline: Instant) -> Result<Vec<SocketAddr>> {
    let (sender, receiver) = mpsc::channel();
    std::thread::Builder::new()
        .name("sw-resolve".into())
        .spawn(move || sender.send((host, port).to_socket_addrs()))
        .map_err(|cause| Error::io("cannot start a thread", cause))?;
    match receiver.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
        Ok(Ok(addresses)) => Ok(addresses.collect()),
        Ok(Err(cause)) => Err(Error::new(ErrorKind::Unreachable, cause.to_string())),
        Err(_) => Err(Error::new(
            ErrorKind::TimedOut,
            "looking up the name timed out",
        )),
    }
}

/// Tries each address, telling `attempt` how many remain after it.
pub(crate) fn first_success(
    addresses: &[SocketAddr],
    mut attempt: impl FnMut(SocketAddr, usize) -> Result<Fd>,
) -> Result<Fd> {
    let mut first_error = None;
    for (index, &address) in addresses.iter().enumerate() {
        match attempt(address, addresses.len() - index - 1) {
            Ok(socket) => return Ok(socket),
            // A name is vacant only if all its addresses are.
            Err(error) if first_error.as_ref().is_none_or(Error::is_vacant) => {
                first_error = Some(error)
            }
            Err(_) => {}
        }
    }
    Err(first_error
        .unwrap_or_else(|| Error::new(ErrorKind::Unreachable, "the name has no address")))
}

pub(crate) fn unix_address(path: &str) -> Result<SocketAddrUnix> {
    let message = "a Unix socket's path has at most 107 bytes, and no NUL";
    SocketAddrUnix::new(path).map_err(|_| Error::new(ErrorKind::Config, message))
}

pub(crate) fn open(family: AddressFamily) -> Result<Fd> {
    Fd::create(|| net::socket_with(family, SocketType::STREAM, FLAGS, None))
        .map_err(|cause| Error::io("cannot open a socket", cause))
}

pub(crate) fn open_for(address: SocketAddr) -> Result<Fd> {
    open(if address.is_ipv4() {
        AddressFamily::INET
    } else {
        AddressFamily::INET6
    })
}

fn connect_inet(address: SocketAddr, deadline: Instant) -> Result<Fd> {
    let socket = open_for(address)?;
    let mut outcome = net::connect(&socket, &address);
    if outcome == Err(Errno::INPROGRESS) {
        if !sys::wait_for(socket.as_fd(), PollFlags::OUT, deadline)? {
            return Err(unreachable(Errno::TIMEDOUT));
        }
        outcome = sockopt::socket_error(&socket).flatten();
    }
    outcome.map_err(unreachable)?;
    // TCP lets a socket connect to itself when it is given the very port that nobody listens on.
    if net::getsockname(&socket).is_ok_and(|local| local == address.into()) {
        return Err(unreachable(Errno::CONNREFUSED));
    }
    Ok(socket)
}

pub(crate) fn connect_unix(address: &SocketAddrUnix, deadline: Instant) -> Result<Fd> {
    let socket = open(AddressFamily::UNIX)?;
    loop {
        match net::connect(&socket, address) {
            Ok(()) => return Ok(socket),
            // The listener's queue is full, and nothing announces room in it.
            Err(Errno::AGAIN) if Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(2))
            }
            Err(Errno::AGAIN) => return Err(unreachable(Errno::TIMEDOUT)),
            Err(cause @ Errno::ACCESS) => {
                let message = format!(
                    "{cause}. Without a token, a socket is open only to its own user: give both sides the same SPARSEWIRE_TOKEN, and a directory that both may enter"
                );
                return Err(Error::new(ErrorKind::Refused, message));
            }
            Err(cause) => return Err(unreachable(cause)),
        }
    }
}

fn unreachable(cause: Errno) -> Error {
    let kind = match cause {
        Errno::CONNREFUSED => return Error::vacancy(cause.to_string()),
        Errno::TIMEDOUT => ErrorKind::TimedOut,
        Errno::ACCESS | Errno::PERM => ErrorKind::Io,
        _ => ErrorKind::Unreachable,
    };
    Error::new(kind, cause.to_string())
}

/// No Nagle delay, and an end to the connection once the peer's host is silent for `limit`.
pub(crate) fn tune(socket: &Fd, limit: Duration) -> rustix::io::Result<()> {
    sockopt::set_tcp_nodelay(socket, true)?;
    liveness::limit_silence(socket, limit)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_vacant_only_if_all_its_addresses_are() {
        let addresses = [1, 2].map(|port| SocketAddr::from(([127, 0, 0, 1], port)));
        let is_vacant = |causes: [Errno; 2]| {
            let attempt = |_, others: usize| Err(unreachable(causes[others]));
            first_success(&addresses, attempt).is_err_and(|error| error.is_vacant())
        };
        assert!(is_vacant([Errno::CONNREFUSED, Errno::CONNREFUSED]));
        assert!(!is_vacant([Errno::CONNREFUSED, Errno::TIMEDOUT]));
        assert!(!is_vacant([Errno::HOSTUNREACH, Errno::CONNREFUSED]));
    }
}
