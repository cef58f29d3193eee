//! The listening socket.

use std::cell::Cell;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, io};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, sockopt};

use crate::socket::{self, Address};
use crate::sys::{self, Fd};
use crate::{Config, Error, ErrorKind, Result, liveness};

/// As many as the host allows: the kernel lowers this to `net.core.somaxconn`.
const BACKLOG: i32 = i32::MAX;

pub(super) struct Bound {
    pub socket: Fd,
    pub addr: String,
    /// A Unix socket's file and its inode, so that a successor's file is left alone.
    file: Option<(PathBuf, u64)>,
    /// A descriptor to give up when there is no other, so that a newcomer can be told so.
    spare: Cell<Option<Fd>>,
    silence_limit: Duration,
}

impl Bound {
    pub fn new(addr: &str, config: &Config) -> Result<Self> {
        match Address::parse(addr, sys::deadline_after(config.get_timeout()))? {
            Address::Unix(path) => Self::unix(path, config),
            Address::Inet(addresses) => {
                let socket = socket::first_success(&addresses, |address, _| inet(address, config))?;
                let local = net::getsockname(&socket).and_then(SocketAddr::try_from);
                Ok(Self {
                    addr: local.map_err(os)?.to_string(),
                    socket,
                    file: None,
                    silence_limit: liveness::silence_limit(config),
                    spare: Cell::new(spare()),
                })
            }
        }
    }

    fn unix(path: &str, config: &Config) -> Result<Self> {
        let address = socket::unix_address(path)?;
        let socket = socket::open(AddressFamily::UNIX)?;
        let mut bound = net::bind(&socket, &address);
        if bound == Err(Errno::ADDRINUSE)
            && fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket())
            && socket::connect_unix(&address, Instant::now())
                .is_err_and(|error| error.kind() == ErrorKind::Unreachable)
        {
            fs::remove_file(path)
                .map_err(|cause| Error::io("cannot remove the stale socket", cause))?;
            bound = net::bind(&socket, &address);
        }
        bound.map_err(os)?;
        if let Err(cause) = set_permissions(path, config) {
            // The handshake decides who gets in, whatever the file allows.
            tracing::warn!(path, %cause, "cannot set the socket's permissions");
        }
        net::listen(&socket, BACKLOG).map_err(os)?;
        let file = std::path::absolute(path).map_err(os)?;
        let inode = fs::symlink_metadata(&file).map_err(os)?.ino();
        Ok(Self {
            socket,
            addr: format!("unix:{path}"),
            file: Some((file, inode)),
            silence_limit: liveness::silence_limit(config),
            spare: Cell::new(spare()),
        })
    }

    /// Takes the next waiting connection with the spare descriptor, for `refuse` to close.
    pub fn turn_away(&self, refuse: impl FnOnce(Fd, String)) -> rustix::io::Result<()> {
        drop(self.spare.take());
        let refused = self.accept().map(|(socket, peer)| refuse(socket, peer));
        self.spare.set(spare());
        refused
    }

    /// Gets the spare descriptor back, if another thread took its place.
    pub fn restock(&self) {
        self.spare.set(self.spare.take().or_else(spare));
    }

    /// The next waiting connection and its peer's name.
    pub fn accept(&self) -> rustix::io::Result<(Fd, String)> {
        let socket = Fd::create(|| net::accept_with(&self.socket, socket::FLAGS))?;
        let peer = if self.file.is_some() {
            // A process in another PID namespace has no number here.
            match sys::peer_credentials(socket.as_fd()) {
                Ok(peer) if peer.pid != 0 => format!("process {} at {}", peer.pid, self.addr),
                _ => format!("a process at {}", self.addr),
            }
        } else {
            socket::tune(&socket, self.silence_limit)?;
            SocketAddr::try_from(net::getpeername(&socket)?.ok_or(Errno::NOTCONN)?)?.to_string()
        };
        Ok((socket, peer))
    }
}

impl Drop for Bound {
    fn drop(&mut self) {
        if let Some((path, inode)) = &self.file
            && fs::symlink_metadata(path).is_ok_and(|file| file.ino() == *inode)
        {
            let _ = fs::remove_file(path);
        }
        // Frees the port even while a child that is about to `exec` still holds the socket.
        let _ = net::shutdown(&self.socket, net::Shutdown::Both);
    }
}

/// Opens a socket's file to every user if there is a token to ask them for, and else to its own.
/// An insecure listener's is left to the umask.
fn set_permissions(path: &str, config: &Config) -> io::Result<()> {
    let mode = match config.get_token() {
        Some(_) => 0o666,
        None if config.insecure => return Ok(()),
        None => 0o600,
    };
    // Through a descriptor, so that whoever can write to the directory cannot swap in another file.
    let file = fs::File::options()
        .read(true)
        .custom_flags(libc::O_PATH | libc::O_NOFOLLOW)
        .open(path)?;
    let found = file.metadata()?;
    if !found.file_type().is_socket() || found.nlink() != 1 {
        return Err(io::Error::other("another file has taken its place"));
    }
    let link = format!("/proc/self/fd/{}", file.as_raw_fd());
    fs::set_permissions(link, fs::Permissions::from_mode(mode))
}

fn spare() -> Option<Fd> {
    socket::open(AddressFamily::UNIX).ok()
}

fn inet(address: SocketAddr, config: &Config) -> Result<Fd> {
    if !address.ip().to_canonical().is_loopback()
        && config.get_token().is_none()
        && !config.insecure
    {
        let message = "listening beyond loopback needs a token: set SPARSEWIRE_TOKEN, or allow anyone with --insecure";
        return Err(Error::new(ErrorKind::Config, message));
    }
    let socket = socket::open_for(address)?;
    sockopt::set_socket_reuseaddr(&socket, true).map_err(os)?;
    net::bind(&socket, &address).map_err(os)?;
    net::listen(&socket, BACKLOG).map_err(os)?;
    Ok(socket)
}

fn os(cause: impl Into<io::Error>) -> Error {
    Error::new(ErrorKind::Io, cause.into().to_string())
}
