//! Finds the user who owns the other end of a connection.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::{fs, io};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketType};

use super::{diag, proc_net};
use crate::socket::FLAGS;
use crate::sys::{self, Fd};

/// The kernel's default for the id that stands for every user whom a namespace does not map.
const OVERFLOW_UID: u32 = 65_534;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Owner {
    User(u32),
    /// No process holds the socket any more.
    Closed,
    /// The socket is on another host, or in another network namespace.
    Elsewhere,
}

impl Owner {
    /// From an entry of the kernel's table of TCP sockets. One that is closing or in TIME_WAIT has
    /// no inode, and may show root as its user.
    pub fn of_entry(uid: u32, inode: u64) -> Self {
        match inode {
            0 => Self::Closed,
            _ => Self::User(uid),
        }
    }
}

pub(super) fn of_peer(socket: BorrowedFd<'_>) -> io::Result<Owner> {
    let near = net::getsockname(socket)?;
    let owner = if near.address_family() == AddressFamily::UNIX {
        Owner::User(sys::peer_credentials(socket)?.uid)
    } else {
        match net::getpeername(socket) {
            Ok(Some(far)) => of_tcp(canonical(far.try_into()?), canonical(near.try_into()?))?,
            Ok(None) | Err(Errno::NOTCONN) => Owner::Closed,
            Err(cause) => return Err(cause.into()),
        }
    };
    match owner {
        Owner::User(uid) if uid == overflow_uid() && !maps_every_user() => Err(io::Error::other(
            format!("this user namespace shows every user that it does not map as uid {uid}"),
        )),
        // A socket that was reset has left the table too.
        Owner::Elsewhere if net::getpeername(socket).is_err() => Ok(Owner::Closed),
        owner => Ok(owner),
    }
}

/// The owner of the socket at `far` that is connected to `near`.
fn of_tcp(far: SocketAddr, near: SocketAddr) -> io::Result<Owner> {
    if far.ip() != near.ip() && !is_local(far.ip())? {
        return Ok(Owner::Elsewhere);
    }
    // The quick way needs a kernel module, and misses a socket that is bound to a device.
    if let Ok(Some(owner)) = diag::find(far, near) {
        return Ok(owner);
    }
    // A local address without a socket is one that the host translates, as for a container's port.
    Ok(proc_net::find(far, near)?.unwrap_or(Owner::Elsewhere))
}

/// An IPv4 address as such, even if an IPv6 socket has it, and without a scope or a flow label.
pub(super) fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

/// Whether this network namespace has an address that differs from a connection's near end.
fn is_local(ip: IpAddr) -> io::Result<bool> {
    // IPv6 reaches each of a host's addresses from that same address.
    if ip.is_loopback() || ip.is_ipv6() {
        return Ok(ip.is_loopback());
    }
    // Binding is not enough under `ip_nonlocal_bind`. Connecting a UDP socket sends nothing.
    let probe =
        Fd::create(|| net::socket_with(AddressFamily::INET, SocketType::DGRAM, FLAGS, None))?;
    let routed = net::bind(&probe, &SocketAddr::new(ip, 0))
        .and_then(|()| net::connect(&probe, &SocketAddr::new(ip, 9)));
    match routed {
        Ok(()) => Ok(true),
        Err(Errno::ADDRNOTAVAIL | Errno::NETUNREACH | Errno::INVAL) => Ok(false),
        Err(cause) => Err(cause.into()),
    }
}

fn overflow_uid() -> u32 {
    let text = fs::read_to_string("/proc/sys/kernel/overflowuid").unwrap_or_default();
    text.trim().parse().unwrap_or(OVERFLOW_UID)
}

/// Whether the overflow id can only be a real user, usually `nobody`.
fn maps_every_user() -> bool {
    match fs::read_to_string("/proc/self/uid_map") {
        Ok(map) => {
            let counts = map.split_whitespace().skip(2).step_by(3);
            counts.flat_map(str::parse::<u64>).sum::<u64>() >= u32::MAX.into()
        }
        // A kernel without user namespaces.
        Err(cause) => cause.kind() == io::ErrorKind::NotFound && fs::metadata("/proc/self").is_ok(),
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};
    use std::os::fd::AsFd;

    use super::*;

    /// A client and its server for each mix of families that this host has.
    fn connections() -> Vec<(TcpStream, TcpStream)> {
        let mut hosts = vec![("127.0.0.1", "127.0.0.1"), ("127.0.0.2", "127.0.0.2")];
        if TcpListener::bind("[::1]:0").is_ok() {
            let mapped = "::ffff:127.0.0.1";
            hosts.extend([("::1", "::1"), ("127.0.0.1", mapped), (mapped, "127.0.0.1")]);
        } else {
            _ = writeln!(io::stderr(), "SKIPPED for IPv6: this host has no ::1");
        }
        let connect = |(listen, dial)| {
            let listener = TcpListener::bind((listen, 0)).unwrap();
            let client = TcpStream::connect((dial, listener.local_addr().unwrap().port()));
            (client.unwrap(), listener.accept().unwrap().0)
        };
        hosts.into_iter().map(connect).collect()
    }

    /// The answer, after checking that each way of asking gives it.
    fn owner(stream: &TcpStream) -> Owner {
        let [far, near] = [stream.peer_addr(), stream.local_addr()].map(|a| canonical(a.unwrap()));
        let owner = of_peer(stream.as_fd()).unwrap();
        assert_eq!(proc_net::find(far, near).unwrap(), Some(owner));
        match diag::find(far, near) {
            Ok(Some(found)) => assert_eq!(found, owner),
            other => _ = writeln!(io::stderr(), "SKIPPED for sock_diag, which gave {other:?}"),
        }
        owner
    }

    #[test]
    fn each_end_knows_the_others_user_in_every_family() {
        let own = Owner::User(crate::access::own_uid());
        for (client, server) in connections() {
            assert_eq!([owner(&client), owner(&server)], [own; 2]);
            client.shutdown(std::net::Shutdown::Write).unwrap();
            assert_eq!(owner(&server), own, "half closed, it is still held");
        }
    }

    #[test]
    fn a_closed_socket_belongs_to_nobody_and_not_to_root() {
        for (client, mut server) in connections() {
            drop(client);
            assert_eq!(server.read(&mut [0]).unwrap(), 0);
            assert_eq!(owner(&server), Owner::Closed);
        }
    }

    #[test]
    fn a_listener_is_not_taken_for_a_connection_that_does_not_exist() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (far, near) = (listener.local_addr().unwrap(), ([127, 0, 0, 1], 1).into());
        assert_eq!(of_tcp(far, near).unwrap(), Owner::Elsewhere);
    }
}
