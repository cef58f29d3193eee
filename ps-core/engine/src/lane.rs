//! One worker's pushes to a synchronous table, from their arrival until their round is applied.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;

use serde::{Deserialize, Serialize};
use sparsewire_protocol::{Result, Round};
use sparsewire_store::{Buffer, Pool};

use crate::shard::ShardKeys;

/// One shard's distinct keys of a push, and their gradients.
#[derive(Default)]
pub(crate) struct Share {
    pub keys: Buffer<u64>,
    pub grads: Buffer<f32>,
}

/// A staged push.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Push {
    /// By shard.
    #[serde(skip)]
    pub shares: Vec<Share>,
    /// The worker's part of the global step when it pushed.
    pub steps: u64,
    /// See [`Roster::batch`](crate::roster::Roster::batch).
    pub batch: u64,
    pub lr: Option<f64>,
    pub has_gradient: bool,
    /// The first round that it may join.
    pub earliest: Round,
    /// Its request's id, until the worker has confirmed that every server has the push.
    pub unconfirmed: Option<u64>,
    /// The number of its round, once that has closed.
    pub round: Option<u64>,
    /// The last key so far of a push that comes in pieces.
    pub last_key: Option<u64>,
}

impl Push {
    /// Empties it, and keeps its memory.
    pub fn clear(&mut self) {
        for share in &mut self.shares {
            share.keys.clear();
            share.grads.clear();
        }
        (self.last_key, self.round, self.unconfirmed) = (None, None, None);
    }

    /// Adds a piece, whose keys `shards` gives for each shard in turn.
    pub fn extend<'a>(
        &mut self,
        shards: impl ExactSizeIterator<Item = ShardKeys<'a>>,
        grads: &[f32],
        dim: usize,
        pool: &Arc<Pool>,
    ) -> Result<()> {
        self.shares.resize_with(shards.len(), Share::default);
        for (share, batch) in self.shares.iter_mut().zip(shards) {
            share
                .keys
                .append(pool, batch.keys.len())?
                .copy_from_slice(batch.keys);
            let rows = share.grads.append(pool, batch.keys.len() * dim)?;
            if rows.len() == grads.len() {
                rows.copy_from_slice(grads);
            } else {
                for (i, row) in rows.chunks_exact_mut(dim).enumerate() {
                    row.copy_from_slice(batch.row(i, grads, dim));
                }
            }
        }
        Ok(())
    }
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Lane {
    pub staged: VecDeque<Push>,
    /// The pieces so far of a push that comes in several.
    pub partial: Option<Push>,
    /// Whether the round that is being applied has a push from here.
    pub is_applying: bool,
    /// The batches of its last push, and of the last that was applied.
    pub batch: u64,
    pub applied_batch: u64,
    /// The requests whose pushes went into a round ahead of their confirmation.
    pub taken_early: Vec<u64>,
    /// The worker's connection, while it has a pull parked.
    #[serde(skip)]
    pub waker: Option<Waker>,
}

impl Lane {
    /// Its first push that is in no round.
    pub fn next(&mut self) -> Option<&mut Push> {
        self.staged.iter_mut().find(|push| push.round.is_none())
    }

    pub fn is_ready(&self) -> bool {
        let next = self.staged.iter().find(|push| push.round.is_none());
        next.is_some_and(|push| push.unconfirmed.is_none())
    }

    pub fn unapplied(&self) -> usize {
        self.staged.len() + usize::from(self.is_applying)
    }

    /// Whether it has a push that some server may lack.
    pub fn is_in_doubt(&self) -> bool {
        self.partial.is_some() || self.staged.iter().any(|push| push.unconfirmed.is_some())
    }

    pub fn wake(&mut self) {
        self.waker.take().into_iter().for_each(Waker::wake);
    }
}

/// A pull must not wait on for a table that is gone.
impl Drop for Lane {
    fn drop(&mut self) {
        self.wake();
    }
}
