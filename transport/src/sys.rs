//! Small wrappers of system calls. None blocks unless it takes a deadline, and none raises SIGPIPE.

use std::io::{IoSlice, IoSliceMut};
use std::mem::{MaybeUninit, offset_of};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use zerocopy::FromZeros;

use crate::fork::CloseOnFork;
use crate::{Error, ErrorKind, Result};

/// Every descriptor of the transport is one of these.
pub(crate) type Fd = CloseOnFork<OwnedFd>;

/// The most descriptors that one call passes. The kernel's own limit is 253.
pub(crate) const MAX_FDS: usize = 200;

pub(crate) const SEND_FLAGS: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);

/// `timeout` from now. One too long to represent is as good as a century.
pub(crate) fn deadline_after(timeout: Duration) -> Instant {
    Instant::now() + timeout.min(Duration::from_secs(100 * 365 * 86_400))
}

/// A clock that ticks every few milliseconds and costs about as much as a load.
#[inline]
pub(crate) fn coarse_ms() -> u64 {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::MonotonicCoarse);
    now.tv_sec as u64 * 1000 + now.tv_nsec as u64 / 1_000_000
}

pub(crate) fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)
        .map_err(|cause| Error::new(ErrorKind::Io, format!("cannot get random bytes: {cause}")))?;
    Ok(bytes)
}

/// `poll(2)`. A signal only makes it return early.
pub(crate) fn poll(fds: &mut [PollFd<'_>], timeout: Option<Duration>) -> Result<()> {
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    match rustix::event::poll(fds, timeout.as_ref()) {
        Ok(_) | Err(Errno::INTR) => Ok(()),
        Err(cause) => Err(Error::io("cannot wait", cause)),
    }
}

/// Whether `fd` became ready before the deadline.
pub(crate) fn wait_for(fd: BorrowedFd<'_>, flags: PollFlags, deadline: Instant) -> Result<bool> {
    while let Some(left) = deadline.checked_duration_since(Instant::now()) {
        let mut fds = [PollFd::new(&fd, flags)];
        poll(&mut fds, Some(left))?;
        if !fds[0].revents().is_empty() {
            return Ok(true);
        }
    }
    Ok(false)
}

/// The bytes that a write took, or `None` if it would block.
#[inline]
pub(crate) fn sent(result: rustix::io::Result<usize>) -> Result<Option<usize>> {
    match result {
        Ok(count) => Ok(Some(count)),
        Err(Errno::AGAIN) => Ok(None),
        Err(cause) => Err(broken("cannot send", cause)),
    }
}

/// A failure on a connection. When the kernel gives up on a silent host it reports a time-out or
/// the last routing error, and either is the end of the connection.
#[cold]
fn broken(action: &str, cause: Errno) -> Error {
    let error = Error::io(action, cause);
    match error.kind() {
        ErrorKind::TimedOut | ErrorKind::Unreachable => {
            Error::new(ErrorKind::PeerDied, error.to_string())
        }
        _ => error,
    }
}

pub(crate) fn ended() -> Error {
    Error::new(ErrorKind::PeerDied, "the connection ended")
}

/// The bytes that a read gave, or `None` if it would block. The end of the stream is an error.
#[inline]
fn received(result: rustix::io::Result<usize>) -> Result<Option<usize>> {
    match result {
        Ok(0) => Err(ended()),
        Ok(count) => Ok(Some(count)),
        Err(Errno::AGAIN) => Ok(None),
        Err(cause) => Err(broken("cannot receive", cause)),
    }
}

#[inline]
pub(crate) fn send(socket: BorrowedFd<'_>, bytes: &[u8]) -> Result<Option<usize>> {
    sent(net::send(socket, bytes, SEND_FLAGS))
}

#[inline]
pub(crate) fn recv(socket: BorrowedFd<'_>, buffer: &mut [u8]) -> Result<Option<usize>> {
    received(net::recv(socket, buffer, RecvFlags::DONTWAIT).map(|(count, _)| count))
}

pub(crate) fn send_with_fds(
    socket: BorrowedFd<'_>,
    bytes: &[u8],
    fds: &[BorrowedFd<'_>],
) -> Result<Option<usize>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
    let mut extra = SendAncillaryBuffer::new(&mut space);
    if fds.len() > MAX_FDS || !(fds.is_empty() || extra.push(SendAncillaryMessage::ScmRights(fds)))
    {
        let message = format!(
            "cannot pass {} descriptors at once: the limit is {MAX_FDS}",
            fds.len()
        );
        return Err(Error::new(ErrorKind::TooLarge, message));
    }
    sent(net::sendmsg(
        socket,
        &[IoSlice::new(bytes)],
        &mut extra,
        SEND_FLAGS,
    ))
}

/// Appends to `fds` those that come with the bytes, as far as the descriptor limit allows.
pub(crate) fn recv_with_fds(
    socket: BorrowedFd<'_>,
    buffer: &mut [u8],
    fds: &mut Vec<Fd>,
) -> Result<Option<usize>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
    let mut extra = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let result = net::recvmsg(socket, &mut [IoSliceMut::new(buffer)], &mut extra, flags);
    for message in extra.drain() {
        if let RecvAncillaryMessage::ScmRights(passed) = message {
            fds.extend(passed.map(Fd::new));
        }
    }
    received(result.map(|message| message.bytes))
}

/// An eventfd, with which one thread ends another's sleep.
pub(crate) struct Bell(Fd);

impl Bell {
    pub fn new() -> Result<Self> {
        Fd::create(|| rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK))
            .map(Self)
            .map_err(|cause| Error::io("cannot create an eventfd", cause))
    }

    pub fn ring(&self) {
        // It fails only when the counter is full, and then the bell is ringing already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub fn silence(&self) {
        // It fails only when the bell is silent already.
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl std::task::Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.ring();
    }
}

/// Who made the other end of a Unix socket. The process id is 0 if this PID namespace cannot see it.
#[allow(unsafe_code)]
pub(crate) fn peer_credentials(socket: BorrowedFd<'_>) -> std::io::Result<libc::ucred> {
    // Not `rustix`'s call, whose result cannot hold that zero.
    let mut peer = libc::ucred {
        pid: 0,
        uid: 0,
        gid: 0,
    };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    let (fd, out) = (socket.as_raw_fd(), (&raw mut peer).cast());
    // SAFETY: `out` points to `len` writable bytes.
    match unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERCRED, out, &mut len) } {
        0 => Ok(peer),
        _ => Err(std::io::Error::last_os_error()),
    }
}

/// The start of the kernel's `tcp_info`. What a kernel does not report is zero, as the window is
/// before Linux 5.4.
#[derive(FromZeros)]
#[repr(C)]
pub(crate) struct TcpInfo {
    _states: [u8; 2],
    pub retransmits: u8,
    pub unanswered_probes: u8,
    _timers: [u32; 3],
    pub segment_bytes: u32,
    _counts: [u32; 9],
    pub since_ack_ms: u32,
    _statistics: [u32; 42],
    pub send_window_bytes: u32,
}

const _: () = assert!(offset_of!(TcpInfo, since_ack_ms) == 56 && size_of::<TcpInfo>() == 232);

#[allow(unsafe_code)]
pub(crate) fn tcp_info(socket: &Fd) -> TcpInfo {
    let mut info = TcpInfo::new_zeroed();
    let mut len = size_of_val(&info) as libc::socklen_t;
    let (fd, out) = (socket.as_raw_fd(), (&raw mut info).cast());
    // SAFETY: `out` points to `len` writable bytes, for which any value is valid.
    unsafe { libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, out, &mut len) };
    info
}

/// How many bytes written to a TCP socket the peer's kernel has not acknowledged.
#[allow(unsafe_code)]
pub(crate) fn unacknowledged_bytes(socket: &Fd) -> usize {
    let mut count: libc::c_int = 0;
    // SAFETY: this request writes one `int`.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &mut count) };
    count as usize
}
