//! What a host and its callers say to each other. Threads of the host's own process hand it the same
//! frames, without encoding them.
//!
//! A connection has one request open at a time, and the host answers it once.

mod body;
mod chunks;
#[cfg(test)]
mod tests;

pub(crate) use chunks::{Incoming, Outgoing};

use zerocopy::{Immutable, IntoBytes, KnownLayout, TryFromBytes};

use crate::{Error, ErrorKind, Result, Tensors};

pub(crate) const VERSION: u64 = 1;

/// An error's text is cut to this length.
const MAX_ERROR_BYTES: usize = 16 << 10;

/// In place of a consumer's number: the queue as a whole.
pub(crate) const WHOLE: u64 = u64::MAX;

/// What is at an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Queue = 1,
    Stage = 2,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Queue => "queue",
            Self::Stage => "stage",
        }
    }
}

/// What a frame means. Brackets give its arguments, and an arrow those of the reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(u8)]
pub(crate) enum Op {
    /// A connection's first request: `[version, kind, client, process id]` -> `[capacity, _, _, host]`.
    Hello = 1,
    /// Ends the open request's wait. Its reply says whether it had been carried out.
    Cancel = 2,
    /// The caller has the [`Op::Item`].
    Taken = 3,
    /// The caller has stopped listening for the reply. An [`Op::Item`] goes back to its queue.
    Abandon = 4,
    /// The client has failed, as the text says, and counts as dead.
    Abort = 5,

    /// Success.
    Done = 16,
    /// `[error kind, the number of a death]` and the text.
    Failed = 17,
    /// A popped item, on loan until [`Op::Taken`].
    Item = 18,
    /// The host's last words, laid out as [`Op::Failed`]: the answer to everything from now on.
    Farewell = 19,

    Push = 32,
    /// `[consumer, the last death that the caller knows of]` -> [`Op::Item`].
    Pop = 33,
    /// `[consumer]` -> `[size, capacity, epoch, consumers << 2 | killed << 1 | closed]`.
    Status = 34,
    Close = 35,
    Reopen = 36,
    Kill = 37,
    /// `[count]`.
    SetConsumers = 38,
    /// -> `[count]`.
    AwaitConsumers = 39,
    AwaitDrained = 40,
    Reset = 41,
    /// Registers a reset callback: `[consumer]` -> `[watcher, resets so far]`.
    Subscribe = 42,
    /// Awaits a reset: `[watcher, the last reset it dealt with]` -> `[reset]`. Text is its failure.
    Watch = 43,

    /// `[whether every result is wanted]`. The text is the name and the wanted names, NUL between.
    Call = 64,
    /// `[mini-batch, micro-batch]`. The text is the name.
    Send = 65,
    Stop = 66,

    // Only a stage's own process may send the rest.
    Ready = 96,
    /// `[mini-batch]` -> [`Op::Item`] with the arguments and text of the [`Op::Send`].
    PopBatch = 97,
    AwaitEnd = 98,
    /// Awaits an [`Op::Call`], whose last argument becomes its number.
    Work = 99,
    /// `[error kind or 0, _, _, the call's number]`, with the error's text or the results.
    Finish = 100,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Frame {
    pub op: Op,
    pub args: [u64; 4],
    pub text: String,
    pub tensors: Tensors,
}

impl Frame {
    pub fn new<const N: usize>(op: Op, args: [u64; N]) -> Self {
        Self {
            op,
            args: std::array::from_fn(|at| args.get(at).copied().unwrap_or(0)),
            text: String::new(),
            tensors: Tensors::default(),
        }
    }

    pub fn done() -> Self {
        Self::new(Op::Done, [])
    }

    pub fn text(self, text: impl Into<String>) -> Self {
        Self {
            text: text.into(),
            ..self
        }
    }

    pub fn tensors(self, tensors: Tensors) -> Self {
        Self { tensors, ..self }
    }

    pub fn failed(kind: ErrorKind, text: impl Into<String>) -> Self {
        Self::new(Op::Failed, [kind as u64]).text(brief(text.into()))
    }

    /// The error that a [`Op::Failed`] or [`Op::Farewell`] stands for.
    pub fn into_error(self) -> Error {
        Error::new(ErrorKind::from_code(self.args[0]), self.text)
    }

    pub fn into_result(self) -> Result<Self> {
        match self.op {
            Op::Failed => Err(self.into_error()),
            _ => Ok(self),
        }
    }
}

impl From<&Error> for Frame {
    fn from(error: &Error) -> Self {
        Self::failed(error.kind(), error.to_string())
    }
}

/// Cuts the text of an error to a length that is fit to keep and to send.
pub(crate) fn brief(mut text: String) -> String {
    if let Some(end) = (MAX_ERROR_BYTES..text.len()).find(|&end| text.is_char_boundary(end)) {
        text.truncate(end);
        text.shrink_to_fit();
    }
    text
}
