//! What a follower is told: which tables there are, and which of their keys have changed.

use serde::{Deserialize, Serialize};
use zerocopy::IntoBytes;

use crate::{CheckpointInfo, Result, TableId, TableSpec, take_array};

/// The reply to [`Control::Catalog`](crate::Control::Catalog).
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Listing {
    /// The server's count of loads.
    pub loads: u32,
    /// The checkpoint of the last.
    pub checkpoint: Option<CheckpointInfo>,
    /// The global step.
    pub step: u64,
    /// The tables, in order of creation.
    pub tables: Vec<Listed>,
}

/// One table of a [`Listing`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Listed {
    /// Its id.
    pub id: TableId,
    /// Its definition.
    pub spec: TableSpec,
    /// The number of the load that its rows began with, or 0.
    pub loaded: u32,
    /// Whether it has been written to.
    pub used: bool,
}

/// The reply to [`Control::Changes`](crate::Control::Changes).
///
/// A server logs the keys that change. A new follower, and one that has fallen too far behind for the log, also gets
/// a *pass*: all keys, over many replies.
#[derive(Clone, Copy, Debug, Default)]
pub struct Delta<'a> {
    /// The server's count of loads.
    pub loads: u32,
    /// The constants of this type.
    pub flags: u64,
    /// Keys whose rows are to be read, with repeats.
    pub written: &'a [u64],
    /// Keys that have no row now, whatever the replies since the last one without [`MORE`](Self::MORE) have said.
    pub removed: &'a [u64],
}

impl<'a> Delta<'a> {
    /// More of the log, as it was at the first of these replies, is waiting.
    pub const MORE: u64 = 1;
    /// A pass begins with this reply.
    pub const BEGINS: u64 = 2;
    /// Removals were missed, so keys that the pass which begins does not name are gone.
    pub const SWEEPS: u64 = 4;
    /// A pass goes on after this reply.
    pub const PASSING: u64 = 8;
    /// The log has gaps, which the next pass will fill.
    pub const GAPS: u64 = 16;

    /// Whether it has any of these flags.
    pub fn has(&self, flags: u64) -> bool {
        self.flags & flags != 0
    }

    /// A reply's body: the count of loads, the flags and the two lengths, then the keys, all as `u64`.
    pub fn encode(&self) -> Vec<u8> {
        let head = [
            self.loads.into(),
            self.flags,
            self.written.len() as u64,
            self.removed.len() as u64,
        ];
        [
            head.as_bytes(),
            self.written.as_bytes(),
            self.removed.as_bytes(),
        ]
        .concat()
    }

    /// Reads such a body.
    pub fn parse(mut body: &'a [u8]) -> Result<Self> {
        let head: &[u64] = take_array(&mut body, 4)?;
        Ok(Self {
            loads: head[0] as u32,
            flags: head[1],
            written: take_array(&mut body, head[2] as usize)?,
            removed: take_array(&mut body, head[3] as usize)?,
        })
    }
}
