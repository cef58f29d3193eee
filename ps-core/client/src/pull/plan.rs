//! A pull of several tables, from its mapped reads to its last reply.

use std::cell::RefCell;
use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::fence;
use std::thread::LocalKey;

use super::part::Part;
use super::requests::{Piece, Requests};
use super::{Loads, Pull};
use crate::Result;
use crate::Session;
use crate::call::{Access, Call};
use crate::recycle::{Recycle, Recycled, Shelf};
use crate::route::BagShare;

#[derive(Default)]
pub(super) struct PullPlan {
    /// The first `len` are in use.
    parts: Vec<Part>,
    len: usize,
    /// In the order of their requests, and within one in the order of its sections.
    pieces: Vec<Piece>,
    /// For each server, the request that is being filled and the size of its reply so far.
    open: Vec<Option<(usize, usize)>>,
    share: BagShare,
    stored: Vec<u64>,
}

impl Recycle for PullPlan {
    fn shelf() -> &'static LocalKey<RefCell<Shelf<Self>>> {
        thread_local!(static SHELF: RefCell<Shelf<PullPlan>> = const { Shelf::new() });
        &SHELF
    }

    fn reset(&mut self) -> usize {
        self.len = 0;
        self.parts.iter_mut().map(Part::reset).sum()
    }
}

impl PullPlan {
    /// The length and the dimension of each part's result.
    pub fn outputs(&self) -> impl ExactSizeIterator<Item = (usize, usize)> {
        self.parts[..self.len]
            .iter()
            .map(|part| (part.output_len, part.dim))
    }

    /// Does the mapped reads, and returns the call for the rest. `outs` is empty if the caller's
    /// buffers come later.
    pub fn fetch(
        &mut self,
        session: &Session,
        pulls: &[Pull<'_>],
        outs: &mut [&mut [f32]],
        may_map: bool,
        priority: i32,
    ) -> Result<Option<Recycled<Call>>> {
        self.len = pulls.len();
        if self.parts.len() < self.len {
            self.parts.resize_with(self.len, Part::default);
        }
        self.pieces.clear();
        self.open.clear();
        let mut requests = Requests {
            session,
            call: None,
            pieces: &mut self.pieces,
            open: &mut self.open,
        };
        for (index, (part, pull)) in self.parts.iter_mut().zip(pulls).enumerate() {
            if may_map && session.all_mapped && !outs.is_empty() {
                let tables = pulls[index..].iter().map(|pull| &pull.table.state);
                crate::order::settle_first(session, tables, priority)?;
            }
            part.begin(pull, !outs.is_empty(), may_map, session);
            let out = outs.get_mut(index).map_or(&mut [][..], |out| out);
            part.fetch(
                index,
                pull,
                out,
                &mut requests,
                &mut self.share,
                &mut self.stored,
            )?;
        }
        let Some(mut call) = requests.call else {
            return Ok(None);
        };
        call.access = Access::Read;
        self.pieces
            .sort_unstable_by_key(|piece| (piece.request, piece.part, piece.slots.start));
        Ok(Some(call))
    }

    /// Whether another thread has pushed to a synchronous table since the mapped reads began, so
    /// that they may have seen a part of the next round.
    pub fn is_overtaken(&self) -> bool {
        fence(Acquire);
        self.parts[..self.len].iter().any(Part::is_overtaken)
    }

    pub fn parts(&self) -> &[Part] {
        &self.parts[..self.len]
    }

    /// That of its mapped reads.
    pub fn loads(&self) -> Loads {
        let mut loads = Loads::Unknown;
        self.parts().iter().for_each(|part| loads.add(part.loads));
        loads
    }

    pub fn remember(&mut self, pulls: &[Pull<'_>]) {
        self.parts
            .iter_mut()
            .zip(pulls)
            .for_each(|(part, pull)| part.remember(pull));
    }

    pub fn prepare(&self, outs: &mut [&mut [f32]]) {
        self.parts
            .iter()
            .zip(outs)
            .for_each(|(part, out)| part.prepare(out));
    }

    pub fn absorb(
        &mut self,
        request: usize,
        mut body: &[u8],
        outs: &mut [&mut [f32]],
    ) -> Result<()> {
        let start = self.pieces.partition_point(|piece| piece.request < request);
        let mut pieces = self.pieces[start..]
            .iter()
            .take_while(|piece| piece.request == request);
        pieces.try_for_each(|piece| {
            self.parts[piece.part].absorb(piece.slots.clone(), &mut body, outs[piece.part])
        })
    }

    pub fn finish(&mut self, outs: &mut [&mut [f32]]) {
        self.parts
            .iter_mut()
            .zip(outs)
            .for_each(|(part, out)| part.finish(out));
    }
}
