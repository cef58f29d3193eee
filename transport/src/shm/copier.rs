//! Copies long payloads into a ring, through the caches or past them, whichever is faster now.
//!
//! Cores that share a cache hand lines over several times faster than memory does. Between chiplets
//! or sockets it is the other way round. A virtual machine hides which it is, and threads move, so
//! the writer measures.
//!
//! What a cached write costs depends on how its lines were written a lap earlier. So the start of the
//! ring is always written that way, and timed. The piece after it is where streaming is timed.

use std::time::Instant;

use super::cache::{CAN_STREAM, stream};
use crate::buffer::copy_across;

const PIECE_BYTES: usize = 16 << 10;
/// For less, the fence after a stream and the clock are a good part of the cost.
pub(super) const LONG_BYTES: usize = 4 << 10;
/// In a smaller ring the timed pieces would be much of a lap.
const MIN_RING_BYTES: usize = 32 * PIECE_BYTES;
/// While the caches are in use, streaming is timed once in so many laps.
const LAPS_A_TRIAL: u32 = 8;
/// How much dearer a cached write must be, since streaming also sends the reader to memory.
const MARGIN: f32 = 2.5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Way {
    Cached,
    Streamed,
}

/// The last two times a byte. Page faults and preemption only add, so the lesser counts.
#[derive(Clone, Copy, Default)]
struct Cost([f32; 2]);

impl Cost {
    fn note(&mut self, ns_per_byte: f32) {
        self.0 = [self.0[1], ns_per_byte];
    }

    /// Zero until there are two.
    fn get(self) -> f32 {
        self.0[0].min(self.0[1])
    }
}

#[derive(Default)]
pub(super) struct Copier {
    cached: Cost,
    streamed: Cost,
    /// Timings of `cached` since the last of `streamed`. Short records give several a lap.
    laps: u32,
}

impl Copier {
    /// `None` where it would gain nothing.
    pub fn new(ring_bytes: usize) -> Option<Self> {
        (CAN_STREAM && ring_bytes >= MIN_RING_BYTES).then(Self::default)
    }

    pub fn is_streaming(&self) -> bool {
        self.best() == Way::Streamed
    }

    fn best(&self) -> Way {
        let (cached, streamed) = (self.cached.get(), self.streamed.get());
        if streamed > 0.0 && cached > MARGIN * streamed {
            Way::Streamed
        } else {
            Way::Cached
        }
    }

    /// How to write a piece that starts `offset` bytes into the ring, and whether to time it.
    fn plan(&self, offset: usize) -> (Way, bool) {
        let is_trial_due = self.streamed.get() == 0.0 || self.laps >= LAPS_A_TRIAL;
        match (offset / PIECE_BYTES, self.best()) {
            (0, _) => (Way::Cached, true),
            (1, best) if best == Way::Streamed || is_trial_due => (Way::Streamed, true),
            (_, best) => (best, false),
        }
    }

    fn note(&mut self, way: Way, ns_per_byte: f32) {
        match way {
            Way::Cached => {
                self.cached.note(ns_per_byte);
                self.laps = self.laps.saturating_add(1);
            }
            Way::Streamed => {
                self.streamed.note(ns_per_byte);
                self.laps = 0;
            }
        }
    }

    /// Copies `parts`, one after another, into `room`, which starts `offset` bytes into the ring.
    pub fn gather(&mut self, mut room: &mut [u8], mut offset: usize, parts: &[&[u8]]) {
        for piece in parts.iter().flat_map(|part| part.chunks(PIECE_BYTES)) {
            let to = room.split_off_mut(..piece.len()).expect("the parts fit");
            let (way, is_timed) = match piece.len() {
                LONG_BYTES.. => self.plan(offset),
                _ => (Way::Cached, false),
            };
            let start = is_timed.then(Instant::now);
            match way {
                Way::Cached => copy_across(to, piece),
                Way::Streamed => stream(to, piece),
            }
            if let Some(start) = start {
                self.note(way, start.elapsed().as_nanos() as f32 / piece.len() as f32);
            }
            offset += piece.len();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PIECES: usize = 64;

    /// Goes once round a ring at these costs, and returns how many pieces were streamed.
    fn lap(copier: &mut Copier, cached: f32, streamed: f32) -> usize {
        let is_streamed = |&piece: &usize| {
            let (way, is_timed) = copier.plan(piece * PIECE_BYTES + 8);
            if is_timed {
                copier.note(way, if way == Way::Cached { cached } else { streamed });
            }
            way == Way::Streamed
        };
        (0..PIECES).filter(is_streamed).count()
    }

    #[test]
    fn it_streams_while_the_caches_are_slow_and_ignores_one_outlier() {
        let copier = &mut Copier::default();
        let near: usize = (0..80).map(|_| lap(copier, 0.04, 0.06)).sum();
        assert!((1..=12).contains(&near), "{near} trials");
        assert!(lap(copier, 100.0, 0.06) <= 1);
        assert!(lap(copier, 0.04, 0.06) <= 1);

        lap(copier, 0.33, 0.09);
        assert_eq!(lap(copier, 0.33, 0.09), PIECES - 1);
        assert_eq!(lap(copier, 0.33, 100.0), PIECES - 1);
        assert_eq!(lap(copier, 0.33, 0.09), PIECES - 1);
        assert!(lap(copier, 0.04, 0.06) <= 1);
    }

    #[test]
    fn slow_first_trials_are_replaced_however_many_timings_a_lap_gives() {
        for extra in 0..4 {
            let copier = &mut Copier::default();
            (0..2).for_each(|_| _ = lap(copier, 0.33, 100.0));
            copier.note(Way::Cached, 0.33);
            for _ in 0..LAPS_A_TRIAL {
                (0..extra).for_each(|_| copier.note(Way::Cached, 0.33));
                lap(copier, 0.33, 0.09);
            }
            assert!(copier.is_streaming(), "with {extra} more");
        }
    }

    #[test]
    fn either_way_gathers_the_same_bytes() {
        let bytes = Vec::from_iter((0..100_000).map(|i| (i % 251) as u8));
        let parts = [&bytes[..5], &[], &bytes[5..70_001], &bytes[70_001..]];
        for (cached, way) in [(0.0, Way::Cached), (1e9, Way::Streamed)] {
            let mut copier = Copier {
                cached: Cost([cached; 2]),
                streamed: Cost([1.0; 2]),
                laps: 0,
            };
            let mut room = vec![255; bytes.len()];
            copier.gather(&mut room, 2 * PIECE_BYTES, &parts);
            assert_eq!(copier.best(), way);
            assert!(room == bytes);
        }
    }
}
