//! Looks one TCP socket up through `sock_diag(7)`. The layouts are those of `linux/inet_diag.h`.

use std::io;
use std::net::{IpAddr, SocketAddr};

use rustix::net::{self, AddressFamily, RecvFlags, SocketType, netlink};
use zerocopy::{FromBytes, Immutable, IntoBytes, network_endian};

use super::owner::Owner;
use crate::socket::FLAGS;
use crate::sys::{Fd, SEND_FLAGS};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const TCP_LISTEN: u8 = 10;
const NO_COOKIE: [u32; 2] = [u32::MAX; 2];

/// `nlmsghdr`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    len: u32,
    kind: u16,
    flags: u16,
    sequence: u32,
    port: u32,
}

/// `inet_diag_sockid`. Each pair has the socket's own end first.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct SocketId {
    ports: [network_endian::U16; 2],
    addresses: [[u8; 16]; 2],
    interface: u32,
    cookie: [u32; 2],
}

/// `inet_diag_req_v2`, after its header.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Request {
    header: Header,
    family: u8,
    protocol: u8,
    extensions: [u8; 2],
    states: u32,
    id: SocketId,
}

/// `inet_diag_msg`, after its header.
#[derive(FromBytes)]
#[repr(C)]
struct Reply {
    header: Header,
    _family: u8,
    state: u8,
    _timer: [u8; 2],
    _id: SocketId,
    _expiry_and_queues: [u32; 3],
    uid: u32,
    inode: u32,
}

const _: () = assert!(size_of::<Request>() == 16 + 56 && size_of::<Reply>() == 16 + 72);

/// The owner of the socket at `own` that is connected to `peer`, if the kernel finds it. An IPv4
/// question also finds an IPv6 socket with mapped addresses.
pub(super) fn find(own: SocketAddr, peer: SocketAddr) -> io::Result<Option<Owner>> {
    let family = match own {
        SocketAddr::V4(_) => libc::AF_INET,
        SocketAddr::V6(_) => libc::AF_INET6,
    };
    let request = Request {
        header: Header {
            len: size_of::<Request>() as u32,
            kind: SOCK_DIAG_BY_FAMILY,
            flags: libc::NLM_F_REQUEST as u16,
            sequence: 0,
            port: 0,
        },
        family: family as u8,
        protocol: libc::IPPROTO_TCP as u8,
        extensions: [0; 2],
        states: u32::MAX,
        id: SocketId {
            ports: [own, peer].map(|end| end.port().into()),
            addresses: [own, peer].map(|end| octets(end.ip())),
            interface: 0,
            cookie: NO_COOKIE,
        },
    };
    let (family, protocol) = (AddressFamily::NETLINK, Some(netlink::SOCK_DIAG));
    let socket = Fd::create(|| net::socket_with(family, SocketType::DGRAM, FLAGS, protocol))?;
    // The kernel answers before this returns, and only the privileged can write to such a socket.
    net::send(&socket, request.as_bytes(), SEND_FLAGS)?;
    let mut bytes = [0; size_of::<Reply>()];
    let (len, _) = net::recv(&socket, &mut bytes, RecvFlags::DONTWAIT)?;
    let Ok(reply) = Reply::read_from_bytes(&bytes[..len]) else {
        return Ok(None);
    };
    // For a connection that it does not have, the kernel offers the listener on that port.
    if reply.header.kind != SOCK_DIAG_BY_FAMILY || reply.state == TCP_LISTEN {
        return Ok(None);
    }
    Ok(Some(Owner::of_entry(reply.uid, reply.inode.into())))
}

fn octets(ip: IpAddr) -> [u8; 16] {
    match ip {
        IpAddr::V4(ip) => (u128::from(ip.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(ip) => ip.octets(),
    }
}
