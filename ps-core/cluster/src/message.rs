//! What servers say to each other. Every frame has the operation `Replicate`, and its kind in the flags.

use serde::{Deserialize, Serialize};
use sparsewire_engine::Outbox;
use sparsewire_protocol::{
    ClusterMap, Error, ErrorKind, Header, MemberId, Op, Result, ServerId, from_json, to_json,
};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const NOTE: u8 = 0;
const PIECE: u8 = 1;
const ACK: u8 = 2;

/// The rare messages, which are JSON.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Note {
    /// Opens a stream of the shard's entries, from its primary in `term` to a backup or to a move's new copy.
    Follow {
        to: MemberId,
        shard: ServerId,
        term: u64,
        learner: Option<u64>,
        map: ClusterMap,
    },
    /// Accepts the stream. The copy cannot take back its entries up to `index`, which is of `term`.
    Following {
        index: u64,
        term: u64,
    },
    /// Ends a stream. From a primary, it also says that all its entries are sent and its lease is given up.
    End(ClusterMap),
    /// Ends a stream, because the copy is of no further use.
    Failed(Error),
    /// Asks whether this server is at the address.
    Probe(MemberId),
    Present,
    /// Another process has the address.
    Stranger,
}

/// A part of an entry, which follows it. With `term` 0 it is only a beat, and says that the receiver has the
/// entries up to `index`.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Piece {
    pub index: u64,
    pub term: u64,
    /// The whole entry's length.
    pub len: u64,
    /// All backups have the entries up to here.
    pub commit: u64,
    pub sent_us: u64,
    /// Not 0 if the primary waits for entries to be applied.
    pub is_eager: u64,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Ack {
    pub received: u64,
    pub applied: u64,
    /// It rises while the copy is busy with one long entry.
    pub work: u64,
    /// The `sent_us` of the last piece for which the lease was granted, or 0.
    pub granted_us: u64,
    /// The bytes of all pieces so far.
    pub stream_bytes: u64,
}

pub(crate) enum Message<'a> {
    Note(Note),
    Piece(Piece, &'a [u8]),
    Ack(Ack),
}

pub(crate) fn out_of_turn() -> Error {
    Error::protocol("a server has sent a message out of turn")
}

impl<'a> Message<'a> {
    pub fn parse(frame: &'a [u8]) -> Result<Self> {
        let (header, body) = Header::split(frame)?;
        let message = match (header.op()?, header.flags) {
            (Op::Replicate, NOTE) => Some(Self::Note(from_json(body)?)),
            (Op::Replicate, PIECE) => {
                (Piece::read_from_prefix(body).ok()).map(|(piece, rest)| Self::Piece(piece, rest))
            }
            (Op::Replicate, ACK) => Ack::read_from_bytes(body).ok().map(Self::Ack),
            (Op::Failed, _) => match from_json::<Error>(body)? {
                // Only a server without a cluster answers so.
                error if error.kind() == ErrorKind::WrongServerList => {
                    Some(Self::Note(Note::Stranger))
                }
                error => return Err(error),
            },
            _ => None,
        };
        message.ok_or_else(out_of_turn)
    }
}

fn send(outbox: &mut impl Outbox, kind: u8, head: &[u8], rest: &[u8]) {
    let mut header = Header::new(Op::Replicate, 0);
    header.flags = kind;
    let parts = [header.as_bytes(), head, rest];
    outbox.send_with(parts.iter().map(|part| part.len()).sum(), |mut frame| {
        for part in parts {
            let to = frame.split_off_mut(..part.len());
            to.expect("it was measured").copy_from_slice(part);
        }
    });
}

impl Note {
    pub fn send(&self, outbox: &mut impl Outbox) {
        send(outbox, NOTE, &to_json(self), &[]);
    }
}

impl Piece {
    pub fn send(&self, outbox: &mut impl Outbox, bytes: &[u8]) {
        send(outbox, PIECE, self.as_bytes(), bytes);
    }

    /// What one with these bytes counts for in a stream's window.
    pub fn cost(bytes: &[u8]) -> u64 {
        (size_of::<Header>() + size_of::<Self>() + bytes.len()) as u64
    }
}

impl Ack {
    pub fn send(&self, outbox: &mut impl Outbox) {
        send(outbox, ACK, self.as_bytes(), &[]);
    }
}
