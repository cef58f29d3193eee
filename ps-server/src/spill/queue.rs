//! Many reads or writes at once, through Linux's native asynchronous calls. Containers allow those, and mostly
//! forbid `io_uring`.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::ptr;

use libc::{c_long, c_ulong};
use rustix::fs::OFlags;

/// The transfers in flight, which a disk needs many of to be fast.
pub(super) const DEPTH: usize = 256;

/// So many bytes of a file, and where they are in a buffer.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub offset: u64,
    pub at: usize,
    pub len: usize,
}

#[derive(Clone, Copy)]
pub(super) enum Direction {
    Read = 0,
    Write = 1,
}

/// `struct iocb` of `linux/aio_abi.h`.
#[derive(Default)]
#[repr(C)]
struct Request {
    data: u64,
    key_and_flags: u64,
    opcode: u16,
    priority: i16,
    descriptor: u32,
    address: u64,
    len: u64,
    offset: u64,
    reserved: [u64; 2],
}

/// `struct io_event`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Event {
    data: u64,
    request: u64,
    result: i64,
    reserved: i64,
}

/// Where the kernel has no context to give, it transfers one span at a time.
pub(super) struct Queue(Option<Context>);

struct Context(c_ulong);

impl Queue {
    pub fn new() -> Self {
        let mut id: c_ulong = 0;
        // SAFETY: the call writes only to `id`.
        let result = unsafe { libc::syscall(libc::SYS_io_setup, DEPTH as c_long, &raw mut id) };
        if result != 0 {
            let cause = io::Error::last_os_error();
            tracing::warn!("rows on disk will be slow to reach: io_setup has failed: {cause}");
        }
        Self((result == 0).then(|| Context(id)))
    }

    pub fn transfer(
        &mut self,
        direction: Direction,
        file: &File,
        buffer: &mut [u8],
        spans: &[Span],
    ) -> io::Result<()> {
        for spans in spans.chunks(DEPTH) {
            let mut is_done = [false; DEPTH];
            self.0 =
                (self.0.take()).and_then(|it| it.run(direction, file, buffer, spans, &mut is_done));
            // The plain call finishes a short transfer, or says what is wrong.
            for (span, _) in spans.iter().zip(is_done).filter(|it| !it.1) {
                let bytes = &mut buffer[span.at..][..span.len];
                let mut transfer = || match direction {
                    Direction::Read => file.read_exact_at(bytes, span.offset),
                    Direction::Write => file.write_all_at(bytes, span.offset),
                };
                match transfer() {
                    // Direct I/O on this disk needs larger blocks.
                    Err(error) if error.kind() == io::ErrorKind::InvalidInput => {
                        rustix::fs::fcntl_setfl(file, OFlags::empty())?;
                        transfer()?
                    }
                    result => result?,
                }
            }
        }
        Ok(())
    }
}

impl Context {
    /// Marks the spans that were transferred whole. Returns itself, unless it has broken.
    fn run(
        self,
        direction: Direction,
        file: &File,
        buffer: &mut [u8],
        spans: &[Span],
        is_done: &mut [bool; DEPTH],
    ) -> Option<Self> {
        let (start, len) = (buffer.as_mut_ptr(), buffer.len());
        let request = |(number, span): (usize, &Span)| {
            assert!(span.at <= len && span.len <= len - span.at);
            Request {
                data: number as u64,
                opcode: direction as u16,
                descriptor: file.as_raw_fd() as u32,
                address: (start.expose_provenance() + span.at) as u64,
                len: span.len as u64,
                offset: span.offset,
                ..Request::default()
            }
        };
        let mut requests = Vec::from_iter(spans.iter().enumerate().map(request));
        let pointers = Vec::from_iter(requests.iter_mut().map(ptr::from_mut));
        let mut events = [Event::default(); DEPTH];
        // SAFETY: each request names a part of `buffer`, which stays borrowed until the kernel is done with it: this
        // function returns only with every event in, or after dropping the context, which waits for them.
        let submitted = unsafe {
            libc::syscall(
                libc::SYS_io_submit,
                self.0,
                pointers.len(),
                pointers.as_ptr(),
            )
        };
        let mut left = submitted.max(0) as usize;
        while left > 0 {
            let no_timeout = ptr::null::<libc::timespec>();
            // SAFETY: `events` has room for all that the context can have in flight.
            let count = unsafe {
                libc::syscall(
                    libc::SYS_io_getevents,
                    self.0,
                    left,
                    DEPTH,
                    events.as_mut_ptr(),
                    no_timeout,
                )
            };
            if count < 0 && io::Error::last_os_error().kind() != io::ErrorKind::Interrupted {
                return None;
            }
            for event in &events[..count.max(0) as usize] {
                is_done[event.data as usize] =
                    event.result == spans[event.data as usize].len as i64;
                left -= 1;
            }
        }
        Some(self)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: the context is this value's own, and the call touches no other memory.
        unsafe { libc::syscall(libc::SYS_io_destroy, self.0) };
    }
}
