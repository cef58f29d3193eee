//! One worker's pushes to a synchronous table, from their arrival until their round takes them.

use std::collections::VecDeque;
use std::sync::Arc;

use super::table::Table;
use crate::store::{Charge, Pool};
use crate::wire::flag;
use crate::{Error, Result};

/// One worker's push, with distinct keys.
#[derive(Default)]
pub(super) struct Contribution {
    pub keys: Vec<u64>,
    pub grads: Vec<f32>,
    /// The worker's part of the global step when it pushed.
    pub steps: u64,
    pub lr: Option<f64>,
    pub has_gradient: bool,
    /// Its request's number, until the worker has confirmed that every server has the push.
    pub unconfirmed: Option<u64>,
    /// Its round, once that has closed.
    pub round: Option<u64>,
    /// Its largest size so far, which counts against the memory limit.
    charge: Option<Charge>,
}

impl Contribution {
    fn extend(&mut self, keys: &[u64], grads: &[f32], pool: &Arc<Pool>) -> Result<()> {
        let bytes =
            ((self.keys.len() + keys.len()) * 8 + (self.grads.len() + grads.len()) * 4) as u64;
        if bytes > self.charge.as_ref().map_or(0, Charge::bytes) {
            self.charge = None;
            self.charge = Some(pool.charge(bytes)?);
        }
        self.keys.try_reserve(keys.len())?;
        self.grads.try_reserve(grads.len())?;
        self.keys.extend_from_slice(keys);
        self.grads.extend_from_slice(grads);
        Ok(())
    }
}

/// A push as it arrives, or a piece of one.
pub(super) struct Piece<'a> {
    pub rank: u32,
    /// The request's number.
    pub seq: u64,
    /// The worker's part of the global step.
    pub steps: u64,
    pub flags: u32,
    pub lr: Option<f64>,
    pub keys: &'a [u64],
    pub grads: &'a [f32],
}

#[derive(Default)]
pub(super) struct Lane {
    pub staged: VecDeque<Contribution>,
    /// The pieces so far of a push that comes in several.
    partial: Option<Contribution>,
    /// The requests whose pushes went into a round ahead of their confirmation.
    pub taken_early: Vec<u64>,
}

impl Lane {
    /// The push that the next round takes, if it is confirmed.
    pub fn next(&self) -> Option<&Contribution> {
        let next = self.staged.iter().find(|push| push.round.is_none());
        next.filter(|push| push.unconfirmed.is_none())
    }

    /// Whether it has a push that some server may lack.
    pub fn is_in_doubt(&self) -> bool {
        self.partial.is_some() || self.staged.iter().any(|push| push.unconfirmed.is_some())
    }

    /// Adds a piece, reusing the memory of a `spare` push. Returns the push once it is whole.
    pub fn stage(
        &mut self,
        table: &Table,
        piece: &Piece<'_>,
        spare: &mut Vec<Contribution>,
        pool: &Arc<Pool>,
    ) -> Result<Option<&mut Contribution>> {
        let &Piece {
            rank, flags, keys, ..
        } = piece;
        let mut push = match (self.partial.take(), flags & flag::CONTINUED != 0) {
            (Some(partial), true) => partial,
            (None, true) => {
                return Err(Error::invalid(format!(
                    "it was cleared or loaded in the middle of rank {rank}'s push"
                )));
            }
            (abandoned, false) => {
                let mut push = abandoned.or_else(|| spare.pop()).unwrap_or_default();
                push.keys.clear();
                push.grads.clear();
                push
            }
        };
        // Only a tensor's push comes in pieces, and they rise, which bounds them and keeps keys distinct.
        let in_pieces = flags & (flag::MORE | flag::CONTINUED) != 0;
        let rises = || {
            push.keys
                .last()
                .into_iter()
                .chain(keys)
                .is_sorted_by(|a, b| a < b)
        };
        if in_pieces && !(table.spec.kind.is_dense() && rises()) {
            return Err(Error::protocol(format!(
                "rank {rank} sent pieces that are not a dense tensor's in order"
            )));
        }
        push.extend(keys, piece.grads, pool)
            .map_err(|error| error.context("no room to stage a push"))?;
        (push.steps, push.lr, push.round) = (piece.steps, piece.lr, None);
        push.has_gradient = flags & flag::NO_GRADIENT == 0;
        push.unconfirmed = Some(piece.seq);
        if flags & flag::MORE != 0 {
            self.partial = Some(push);
            return Ok(None);
        }
        self.staged.push_back(push);
        Ok(self.staged.back_mut())
    }
}
