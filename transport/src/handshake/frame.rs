//! The frames of the control socket, as bytes. `docs/transport.md` gives their layout.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::{Error, ErrorKind, Result};

pub(crate) const VERSION: u16 = 1;
pub(crate) const MAX_STEP_BYTES: usize = 4096;
pub(crate) const HEADER_BYTES: usize = size_of::<Header>();
const MAGIC: [u8; 4] = *b"SPWR";

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Header {
    magic: [u8; 4],
    kind: U16,
    len: U16,
}

/// Each side's first frame.
#[derive(Clone, Debug, PartialEq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Hello {
    pub version: U16,
    /// Bit 0: the sender has a token. The others are ignored.
    pub flags: U16,
    pub ring_bytes: U32,
    pub max_message_bytes: U64,
    pub nonce: [u8; 32],
}

const _: () = assert!(HEADER_BYTES == 8 && size_of::<Hello>() == 48);

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Frame {
    Hello(Hello),
    Proof([u8; 32]),
    /// Ends the handshake, with the reason.
    Refuse(String),
    /// The client starts an attempt at the named transport.
    Try(String),
    Step(Vec<u8>),
    Ready,
    Decline(String),
    /// A clean close, after this many records.
    Goodbye(u64),
    /// Ends the handshake for want of room. The client may try again.
    Overloaded,
}

impl Frame {
    pub fn encode(&self) -> Vec<u8> {
        let (kind, body): (u16, &[u8]) = match self {
            Self::Hello(hello) => (1, hello.as_bytes()),
            Self::Proof(proof) => (2, proof),
            Self::Refuse(reason) => (3, reason.as_bytes()),
            Self::Try(name) => (4, name.as_bytes()),
            Self::Step(bytes) => (5, bytes),
            Self::Ready => (6, &[]),
            Self::Decline(reason) => (7, reason.as_bytes()),
            Self::Goodbye(records) => (8, &records.to_le_bytes()),
            Self::Overloaded => (9, &[]),
        };
        let body = &body[..body.len().min(MAX_STEP_BYTES)];
        let header = Header {
            magic: MAGIC,
            kind: kind.into(),
            len: (body.len() as u16).into(),
        };
        [header.as_bytes(), body].concat()
    }

    /// How many more bytes the frame that starts with `bytes` is known to need.
    pub fn missing(bytes: &[u8]) -> Result<usize> {
        if !MAGIC.starts_with(&bytes[..bytes.len().min(MAGIC.len())]) {
            return Err(malformed("the peer does not speak Sparsewire's protocol"));
        }
        let Ok((header, body)) = Header::ref_from_prefix(bytes) else {
            return Ok(HEADER_BYTES - bytes.len());
        };
        let len = usize::from(header.len.get());
        if len > MAX_STEP_BYTES {
            return Err(malformed("the peer sent an oversized control frame"));
        }
        Ok(len.saturating_sub(body.len()))
    }

    /// Decodes the frame at the start of `bytes`, with its size, if all of it is there.
    pub fn decode(bytes: &[u8]) -> Result<Option<(Self, usize)>> {
        let (0, Ok((header, rest))) = (Self::missing(bytes)?, Header::ref_from_prefix(bytes))
        else {
            return Ok(None);
        };
        let body = &rest[..usize::from(header.len.get())];
        let frame = match header.kind.get() {
            // A later version may add fields, and must still be told which version we speak.
            1 => Hello::read_from_prefix(body)
                .ok()
                .map(|(h, _)| Self::Hello(h)),
            2 => body.try_into().ok().map(Self::Proof),
            3 => Some(Self::Refuse(text(body))),
            4 => Some(Self::Try(text(body))),
            5 => Some(Self::Step(body.to_vec())),
            6 => body.is_empty().then_some(Self::Ready),
            7 => Some(Self::Decline(text(body))),
            8 => U64::read_from_bytes(body)
                .ok()
                .map(|n| Self::Goodbye(n.get())),
            9 => body.is_empty().then_some(Self::Overloaded),
            _ => None,
        };
        let frame = frame.ok_or_else(|| malformed("the peer sent a malformed control frame"))?;
        Ok(Some((frame, HEADER_BYTES + body.len())))
    }
}

/// A peer's words, made fit for one line of a log.
fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).replace(char::is_control, " ")
}

fn malformed(message: &str) -> Error {
    Error::new(ErrorKind::Protocol, message)
}
