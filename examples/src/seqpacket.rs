//! A transport backend written outside the transport crate: one record a packet, on a Unix
//! `SOCK_SEQPACKET` socket. `tests/transport.rs` runs the conformance suite on it.
//!
//! ```
//! use sparsewire_examples::seqpacket::Seqpacket;
//! use sparsewire_transport::{Config, Listener, connect};
//!
//! let config = Config::default().register(Seqpacket);
//! let listener = Listener::bind("127.0.0.1:0", &config)?;
//! assert_eq!(connect(listener.local_addr(), &config)?.transport(), "seqpacket");
//! # Ok::<(), sparsewire_transport::Error>(())
//! ```

use std::os::fd::{AsFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use sparsewire_transport::backend::{Backend, Link, Readiness, Record, Role, Setup, SetupError};
use sparsewire_transport::fork::CloseOnFork;
use sparsewire_transport::{Error, ErrorKind, Result};
use zerocopy::IntoBytes;

const MAX_RECORD_BYTES: usize = 32 << 10;
/// A packet starts with its tag, padded so that the payload is aligned.
const HEADER_BYTES: usize = 8;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

type Socket = CloseOnFork<OwnedFd>;

/// The backend, for [`Config::register`](sparsewire_transport::Config::register).
#[derive(Debug)]
pub struct Seqpacket;

impl Backend for Seqpacket {
    fn name(&self) -> &'static str {
        "seqpacket"
    }

    fn establish(&self, setup: &mut Setup<'_>) -> Result<Box<dyn Link>, SetupError> {
        let socket = match setup.role() {
            Role::Server => accept(setup)?,
            Role::Client => connect(setup)?,
        };
        let packet = || vec![0; (HEADER_BYTES + MAX_RECORD_BYTES) / 8];
        Ok(Box::new(Packets {
            socket,
            output: packet(),
            unsent: None,
            input: packet(),
            received: None,
        }))
    }
}

/// Tells the client a socket's name, and a secret that shows that it is the one who connected.
fn accept(setup: &mut Setup<'_>) -> Result<Socket, SetupError> {
    let mut invitation = [0; 32];
    getrandom::fill(&mut invitation).map_err(|cause| SetupError::decline(cause.to_string()))?;
    let (name, secret) = invitation.split_at(16);
    let listener = open()?;
    net::bind(&listener, &address(name)?).map_err(os)?;
    net::listen(&listener, 1).map_err(os)?;
    setup.send(&invitation)?;
    setup.recv()?;
    let socket = Socket::create(|| net::accept_with(&listener, FLAGS)).map_err(os)?;
    let mut shown = [0; 16];
    net::recv(&socket, &mut shown, RecvFlags::empty()).map_err(os)?;
    if shown != secret {
        return Err(SetupError::decline("another process connected"));
    }
    Ok(socket)
}

fn connect(setup: &mut Setup<'_>) -> Result<Socket, SetupError> {
    let invitation = setup.recv()?;
    let (name, secret) = invitation.split_at(invitation.len() / 2);
    let socket = open()?;
    net::connect(&socket, &address(name)?)
        .map_err(|_| SetupError::decline("the server is on another host"))?;
    net::send(&socket, secret, SendFlags::NOSIGNAL).map_err(os)?;
    setup.send(&[])?;
    Ok(socket)
}

fn open() -> Result<Socket> {
    Socket::create(|| net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None))
        .map_err(os)
}

fn address(name: &[u8]) -> Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(name).map_err(os)
}

fn os(cause: Errno) -> Error {
    Error::io("a packet socket failed", cause)
}

/// One packet's room in each direction. The kernel's buffer does the work of a ring.
struct Packets {
    socket: Socket,
    output: Vec<u64>,
    /// The size of the packet in `output`, until the socket has taken it.
    unsent: Option<usize>,
    input: Vec<u64>,
    /// The size of the packet in `input`, until it is released.
    received: Option<usize>,
}

impl Link for Packets {
    fn max_record_bytes(&self) -> usize {
        MAX_RECORD_BYTES
    }

    fn readiness(&self) -> Readiness<'_> {
        Readiness::Socket(self.socket.as_fd())
    }

    fn reserve(&mut self, len: usize) -> Result<Option<&mut [u8]>> {
        Ok(self
            .flush()?
            .then(|| &mut self.output.as_mut_bytes()[HEADER_BYTES..][..len]))
    }

    fn commit(&mut self, len: usize, tag: u8) -> Result<()> {
        self.output.as_mut_bytes()[0] = tag;
        self.unsent = Some(HEADER_BYTES + len);
        Ok(())
    }

    fn flush(&mut self) -> Result<bool> {
        if let Some(size) = self.unsent {
            match net::send(
                &self.socket,
                &self.output.as_bytes()[..size],
                SendFlags::NOSIGNAL,
            ) {
                Ok(_) => self.unsent = None,
                Err(Errno::AGAIN) => {}
                Err(cause) => return Err(os(cause)),
            }
        }
        Ok(self.unsent.is_none())
    }

    fn peek(&mut self) -> Result<Option<Record<'_>>> {
        let packet = self.input.as_bytes();
        Ok(self.received.map(|size| Record {
            tag: packet[0],
            bytes: &packet[HEADER_BYTES..size],
        }))
    }

    fn release(&mut self) {
        self.received = None;
    }

    fn read_descriptor(&mut self) -> Result<bool> {
        match net::recv(&self.socket, self.input.as_mut_bytes(), RecvFlags::empty()) {
            Ok((0, _)) => return Err(Error::new(ErrorKind::PeerDied, "the packet socket ended")),
            Ok((..HEADER_BYTES, _)) => {
                return Err(Error::new(ErrorKind::Protocol, "a packet is too short"));
            }
            Ok((size, _)) => self.received = Some(size),
            Err(Errno::AGAIN) => return Ok(false),
            // Reported once, ahead of packets that are still queued.
            Err(Errno::CONNRESET) => {}
            Err(cause) => return Err(os(cause)),
        }
        Ok(true)
    }
}
