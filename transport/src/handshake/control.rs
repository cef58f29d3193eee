//! The control socket while the handshake runs: whole frames, under one deadline.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;

use rustix::event::PollFlags;

use super::Frame;
use crate::sys::{self, Fd};
use crate::{Error, ErrorKind, Result};

/// More descriptors than this with one frame are closed unseen.
const MAX_FRAME_FDS: usize = 4;

pub(crate) struct Control {
    socket: Arc<Fd>,
    peer: String,
    deadline: Instant,
    /// Once the stream has failed, its place between frames is lost for good.
    failure: Option<Error>,
    /// The descriptors that came with the last frame.
    pub fds: Vec<Fd>,
}

impl Control {
    pub fn new(socket: Arc<Fd>, peer: String, deadline: Instant) -> Self {
        Self {
            socket,
            peer,
            deadline,
            failure: None,
            fds: Vec::new(),
        }
    }

    pub fn socket(&self) -> &Arc<Fd> {
        &self.socket
    }

    pub fn peer(&self) -> &str {
        &self.peer
    }

    pub fn deadline(&self) -> Instant {
        self.deadline
    }

    pub fn local_addr(&self) -> Option<SocketAddr> {
        rustix::net::getsockname(&self.socket).ok()?.try_into().ok()
    }

    pub fn fail(&mut self, error: Error) -> Error {
        self.failure.get_or_insert(error).clone()
    }

    pub fn send(&mut self, frame: &Frame) -> Result<()> {
        self.send_with_fds(frame, &[])
    }

    pub fn send_with_fds(&mut self, frame: &Frame, mut fds: &[BorrowedFd<'_>]) -> Result<()> {
        self.guarded(|this| {
            let bytes = frame.encode();
            let mut rest = &bytes[..];
            while !rest.is_empty() {
                match sys::send_with_fds(this.socket.as_fd(), rest, fds) {
                    Ok(Some(sent)) => (rest, fds) = (&rest[sent..], &[]),
                    Ok(None) => this.wait(PollFlags::OUT)?,
                    // The next read shows this too, after the reason that the peer may have left.
                    Err(error) if error.kind() == ErrorKind::PeerDied => break,
                    Err(error) => return Err(error),
                }
            }
            Ok(())
        })
    }

    /// Reads one frame and not a byte more, since a link may take over the socket after it.
    pub fn recv(&mut self) -> Result<Frame> {
        self.fds.clear();
        self.guarded(|this| {
            let mut bytes = Vec::new();
            loop {
                if let Some((frame, _)) = Frame::decode(&bytes)? {
                    return Ok(frame);
                }
                this.wait(PollFlags::IN)?;
                let have = bytes.len();
                bytes.resize(have + Frame::missing(&bytes)?, 0);
                let socket = this.socket.as_fd();
                let read = sys::recv_with_fds(socket, &mut bytes[have..], &mut this.fds)?;
                this.fds.truncate(MAX_FRAME_FDS);
                bytes.truncate(have + read.unwrap_or(0));
            }
        })
    }

    fn guarded<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        match &self.failure {
            Some(error) => Err(error.clone()),
            None => work(self).map_err(|error| self.fail(error)),
        }
    }

    fn wait(&self, flags: PollFlags) -> Result<()> {
        if sys::wait_for(self.socket.as_fd(), flags, self.deadline)? {
            return Ok(());
        }
        Err(Error::new(ErrorKind::TimedOut, "the handshake timed out"))
    }
}
