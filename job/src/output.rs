//! The output of a launcher's children, line by line.

use std::fmt;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::sync::Arc;

/// A longer line is cut into pieces of this size.
const MAX_LINE_BYTES: usize = 1 << 20;

/// One of a launch's processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// The server with this number on this node.
    Server(u32),
    /// The worker with this rank.
    Worker(u32),
    /// The etcd of a job with replicas.
    Etcd,
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Server(index) => write!(f, "server {index}"),
            Self::Worker(rank) => write!(f, "worker {rank}"),
            Self::Etcd => f.write_str("etcd"),
        }
    }
}

/// A line that a process wrote. See [`Launch::on_output`](crate::Launch::on_output).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Line<'a> {
    /// Who wrote it.
    pub source: Source,
    /// Whether it went to stderr, and not to stdout.
    pub is_stderr: bool,
    /// The line, without its end.
    pub bytes: &'a [u8],
    /// Whether it ended in a lone carriage return, as a progress bar's does.
    is_redrawn: bool,
}

impl Line<'_> {
    /// Writes the line to the same stream of this process, after its source in brackets.
    pub fn print(&self) {
        let prefix = format!("[{}] ", self.source);
        let end = if self.is_redrawn { b"\r" } else { b"\n" };
        let line = [prefix.as_bytes(), self.bytes, end].concat();
        let write = |out: &mut dyn Write| out.write_all(&line).and_then(|()| out.flush());
        // The job goes on if nobody reads its output.
        _ = if self.is_stderr {
            write(&mut io::stderr().lock())
        } else {
            write(&mut io::stdout().lock())
        };
    }
}

pub(crate) type Sink = Arc<dyn Fn(Line<'_>) + Send + Sync>;

/// Hands over each line of `pipe` until that ends.
pub(crate) fn relay(pipe: impl Read, source: Source, is_stderr: bool, sink: impl Fn(Line<'_>)) {
    let emit = |bytes: &[u8], is_redrawn| {
        sink(Line {
            source,
            is_stderr,
            bytes,
            is_redrawn,
        });
    };
    let mut pipe = BufReader::new(pipe);
    let mut line = Vec::new();
    loop {
        let chunk = match pipe.fill_buf() {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            Ok([]) | Err(_) => break,
            Ok(chunk) => chunk,
        };
        for &byte in chunk {
            let after_return = line.pop_if(|last| *last == b'\r').is_some();
            if byte == b'\n' {
                emit(&line, false);
                line.clear();
                continue;
            }
            if (after_return && !line.is_empty()) || line.len() >= MAX_LINE_BYTES {
                emit(&line, after_return);
                line.clear();
            }
            line.push(byte);
        }
        let len = chunk.len();
        pipe.consume(len);
    }
    if !line.is_empty() {
        emit(line.strip_suffix(b"\r").unwrap_or(&line), false);
    }
}
