//! Flow control: where records go, when credit returns, and which requests are signalled.
//! This is arithmetic only; it touches no card.
//!
//! A record is one `RDMA_WRITE_WITH_IMM` into the peer's ring, with no header. Its length is in the
//! completion, both sides derive its place from the lengths before it, and the rest is immediate:
//!
//! ```text
//!  31      28 27         20 19                    0
//! +----------+-------------+-----------------------+
//! |   kind   | record      | ring credit,          |   kind 0 to 7: a record's tag
//! |          | credit      | in 64-byte units      |   kind 8: credit only, an empty write
//! +----------+-------------+-----------------------+
//! ```
//!
//! A record needs two credits: ring bytes, and one of the peer's receives. Credit rides on records
//! going the other way. With none going it is sent alone, which must not need credit itself, so a
//! few receives are set aside: see [`CREDIT_SLOTS`].

use super::settings::MAX_RING_BYTES;

/// Records start on cache lines, so that the card writes whole ones.
const UNIT_BYTES: usize = 64;
/// Requests in each direction of a queue pair, where the card allows as many.
pub(super) const MAX_DEPTH: u32 = 128;
/// Below this, the slots set aside would leave no window to speak of.
pub(super) const MIN_DEPTH: u32 = 16;
/// Slots of each queue set aside for credit that travels alone.
///
/// Such a message returns at least a quarter of the ring or half of the records, and its receive
/// is posted again before the credit is spent. So at most 4 + 2 are ever outstanding.
const CREDIT_SLOTS: u32 = 6;
const CREDIT_ONLY: u32 = 8;

const _: () = assert!(MAX_RING_BYTES / UNIT_BYTES < 1 << 20 && MAX_DEPTH < 1 << 8);
const _: () = assert!(crate::backend::TAG_LIMIT as u32 <= CREDIT_ONLY);

/// The sizes that both sides agreed on. Both are powers of two.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    pub ring_bytes: usize,
    pub depth: u32,
}

impl Shape {
    /// A quarter of the ring: copying one record overlaps sending the others, and a sender can
    /// only be short of room while more than half the ring is in use.
    pub fn max_record_bytes(self) -> usize {
        self.ring_bytes / 4
    }

    /// How many records may be unreleased.
    pub fn window(self) -> u32 {
        self.depth - CREDIT_SLOTS
    }

    /// Completions that a link can cause at once, since failed requests complete whether signalled
    /// or not. One send slot stays unused, because cards round this number plus one up.
    pub fn completions(self) -> u32 {
        2 * self.depth - 1
    }

    /// The offset of `len` bytes that follow the first `position` bytes ever put in a ring, and the
    /// position after them. What does not fit before the end starts again at the beginning.
    #[inline]
    fn place(self, position: u64, len: usize) -> (usize, u64) {
        let offset = position as usize & (self.ring_bytes - 1);
        let space = len.next_multiple_of(UNIT_BYTES);
        if offset + space <= self.ring_bytes {
            (offset, position + space as u64)
        } else {
            (0, position + (self.ring_bytes - offset + space) as u64)
        }
    }
}

/// The 32 bits that a write carries beside its bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Immediate(pub u32);

impl Immediate {
    /// The record's tag, or `None` for credit alone.
    #[inline]
    pub fn tag(self) -> Option<u8> {
        (self.0 >> 28 < CREDIT_ONLY).then_some((self.0 >> 28) as u8)
    }

    #[inline]
    pub fn record_credit(self) -> u64 {
        u64::from(self.0 >> 20 & 0xff)
    }

    #[inline]
    pub fn byte_credit(self) -> u64 {
        u64::from(self.0 & 0xf_ffff) * UNIT_BYTES as u64
    }
}

/// The sender's view of the peer's ring.
pub(super) struct Credit {
    shape: Shape,
    sent_bytes: u64,
    sent_records: u64,
    returned_bytes: u64,
    returned_records: u64,
}

impl Credit {
    pub fn new(shape: Shape) -> Self {
        Self {
            shape,
            sent_bytes: 0,
            sent_records: 0,
            returned_bytes: 0,
            returned_records: 0,
        }
    }

    #[inline]
    pub fn covers(&self, len: usize) -> bool {
        let (_, end) = self.shape.place(self.sent_bytes, len);
        end - self.returned_bytes <= self.shape.ring_bytes as u64
            && self.sent_records - self.returned_records < self.shape.window().into()
    }

    /// Pays for a record, and returns its offset in the peer's ring.
    #[inline]
    pub fn spend(&mut self, len: usize) -> usize {
        let offset;
        (offset, self.sent_bytes) = self.shape.place(self.sent_bytes, len);
        self.sent_records += 1;
        offset
    }

    /// Takes the totals that the peer has returned. False if that is more than it was sent.
    #[must_use]
    pub fn update(&mut self, bytes: u64, records: u64) -> bool {
        let is_possible = bytes <= self.sent_bytes && records <= self.sent_records;
        if is_possible {
            (self.returned_bytes, self.returned_records) = (bytes, records);
        }
        is_possible
    }
}

/// The receiver's view of its ring, and the credit that it owes.
pub(super) struct Debt {
    shape: Shape,
    position: u64,
    bytes: usize,
    /// Released records whose receives have not been posted again.
    unposted: u32,
    /// Released records whose receives have.
    records: u32,
}

impl Debt {
    pub fn new(shape: Shape) -> Self {
        Self {
            shape,
            position: 0,
            bytes: 0,
            unposted: 0,
            records: 0,
        }
    }

    /// Where the next record lies, given its length.
    #[inline]
    pub fn offset(&self, len: usize) -> usize {
        self.shape.place(self.position, len).0
    }

    #[inline]
    pub fn release(&mut self, len: usize) {
        let (_, end) = self.shape.place(self.position, len);
        self.bytes += (end - self.position) as usize;
        self.position = end;
        self.unposted += 1;
    }

    /// Whether enough receives are missing to be worth a call.
    #[inline]
    pub fn has_batch(&self) -> bool {
        self.unposted >= self.shape.depth / 4
    }

    /// How many receives to post now. Only then may their credit be returned.
    pub fn take_unposted(&mut self) -> u32 {
        self.records += self.unposted;
        std::mem::take(&mut self.unposted)
    }

    /// Whether so much is owed that it cannot wait for a record to ride on. A sender lacks room only
    /// with more than half the ring in use.
    #[inline]
    pub fn is_due(&self) -> bool {
        self.bytes >= self.shape.ring_bytes / 2 || self.are_records_due()
    }

    /// Whether that is so of records, whose receives then have to be posted.
    #[inline]
    pub fn are_records_due(&self) -> bool {
        self.records + self.unposted >= self.shape.window() / 2
    }

    /// Returns what is owed with a record of this tag, or alone.
    #[inline]
    pub fn repay(&mut self, tag: Option<u8>) -> Immediate {
        let kind = tag.map_or(CREDIT_ONLY, u32::from);
        // Only a peer that ignores its credit can be owed more than a ring.
        let units =
            (std::mem::take(&mut self.bytes).min(self.shape.ring_bytes) / UNIT_BYTES) as u32;
        Immediate(kind << 28 | std::mem::take(&mut self.records).min(MAX_DEPTH) << 20 | units)
    }
}

/// The send queue's slots, and the staging ring from which the card reads what is not inline.
///
/// Both come free only when a later signalled request's completion is polled. A request is
/// signalled after half the slots or a quarter of the staging ring, and a sender lacks room only
/// with more than that in use. So whoever waits for room has a signalled request pending.
pub(super) struct SendQueue {
    shape: Shape,
    posted: u32,
    signalled: u32,
    completed: u32,
    staged_bytes: u64,
    signalled_bytes: u64,
    completed_bytes: u64,
    /// `staged_bytes` at each signalled request, by its number modulo the depth.
    marks: Box<[u64]>,
}

impl SendQueue {
    pub fn new(shape: Shape) -> Self {
        Self {
            shape,
            posted: 0,
            signalled: 0,
            completed: 0,
            staged_bytes: 0,
            signalled_bytes: 0,
            completed_bytes: 0,
            marks: vec![0; shape.depth as usize].into(),
        }
    }

    #[inline]
    fn in_use(&self) -> u32 {
        self.posted.wrapping_sub(self.completed)
    }

    /// Whether a write that stages `len` bytes can be posted.
    #[inline]
    pub fn has_room(&self, len: usize) -> bool {
        let (_, end) = self.shape.place(self.staged_bytes, len);
        self.in_use() < self.shape.window() - 1
            && end - self.completed_bytes <= self.shape.ring_bytes as u64
    }

    /// Whether an empty write can be posted, in the slots set aside.
    pub fn has_spare_slot(&self) -> bool {
        self.in_use() < self.shape.depth - 1
    }

    /// Where to stage `len` bytes.
    #[inline]
    pub fn offset(&self, len: usize) -> usize {
        self.shape.place(self.staged_bytes, len).0
    }

    /// Counts a request that keeps `staged_len` bytes. Returns its number and whether to signal it.
    #[inline]
    pub fn post(&mut self, staged_len: usize, must_signal: bool) -> (u32, bool) {
        self.posted = self.posted.wrapping_add(1);
        self.staged_bytes = self.shape.place(self.staged_bytes, staged_len).1;
        let signal = must_signal
            || self.posted.wrapping_sub(self.signalled) >= self.shape.depth / 2
            || self.staged_bytes - self.signalled_bytes >= self.shape.ring_bytes as u64 / 4;
        if signal {
            (self.signalled, self.signalled_bytes) = (self.posted, self.staged_bytes);
            self.marks[(self.posted & (self.shape.depth - 1)) as usize] = self.staged_bytes;
        }
        (self.posted, signal)
    }

    /// Frees everything up to the signalled request `number`.
    pub fn complete(&mut self, number: u32) {
        if number != self.completed {
            self.completed = number;
            self.completed_bytes = self.marks[(number & (self.shape.depth - 1)) as usize];
        }
    }

    /// Whether the request `number` has completed.
    pub fn is_done(&self, number: u32) -> bool {
        self.posted.wrapping_sub(number) >= self.in_use()
    }

    /// Whether a completion will show that the request `number` is done.
    pub fn will_report(&self, number: u32) -> bool {
        self.posted.wrapping_sub(number) >= self.posted.wrapping_sub(self.signalled)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    const SHAPES: [Shape; 3] = [
        Shape {
            ring_bytes: 4096,
            depth: MIN_DEPTH,
        },
        Shape {
            ring_bytes: 4096,
            depth: MAX_DEPTH,
        },
        Shape {
            ring_bytes: MAX_RING_BYTES,
            depth: MAX_DEPTH,
        },
    ];

    fn length(rng: &mut fastrand::Rng, shape: Shape) -> usize {
        let limit = shape.max_record_bytes() >> rng.choice([0, 0, 3, 10]).unwrap();
        rng.usize(0..=limit)
    }

    #[test]
    fn credit_never_stalls_overlaps_or_outruns_its_reserved_receives() {
        for (seed, shape) in (0..60).zip(SHAPES.into_iter().cycle()) {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut credit, mut debt) = (Credit::new(shape), Debt::new(shape));
            let mut unread = VecDeque::<(usize, usize)>::new();
            let (mut bytes, mut records, mut lone_credits) = (0, 0, 0);
            let mut len = 0;
            for _ in 0..500 {
                while credit.covers(len) && rng.u8(..) > 0 {
                    let offset = credit.spend(len);
                    assert!(
                        offset + len <= shape.ring_bytes && unread.len() < shape.window() as usize
                    );
                    assert!(
                        len == 0
                            || unread
                                .iter()
                                .all(|&(at, n)| n == 0 || at + n <= offset || offset + len <= at)
                    );
                    unread.push_back((offset, len));
                    len = length(&mut rng, shape) * (seed % 2) as usize;
                }
                for (offset, len) in unread.drain(..rng.usize(0..=unread.len())) {
                    assert_eq!(debt.offset(len), offset);
                    debt.release(len);
                    if debt.is_due() {
                        if debt.are_records_due() {
                            debt.take_unposted();
                        }
                        let immediate = debt.repay(None);
                        assert_eq!(immediate.tag(), None);
                        bytes += immediate.byte_credit();
                        records += immediate.record_credit();
                        lone_credits += 1;
                        assert!(lone_credits <= CREDIT_SLOTS);
                    }
                }
                if rng.bool() {
                    assert!(credit.update(bytes, records));
                    lone_credits = 0;
                    assert!(
                        !unread.is_empty() || credit.covers(len),
                        "seed {seed} stalls"
                    );
                }
            }
            assert!(!credit.update(credit.sent_bytes + 64, records));
        }
    }

    #[test]
    fn a_sender_without_room_has_a_signalled_request_pending() {
        for (seed, shape) in (0..30).zip(SHAPES.into_iter().cycle()) {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut queue = SendQueue::new(shape);
            // The request numbers wrap around during the run.
            [queue.posted, queue.signalled, queue.completed] = [u32::MAX - 1000; 3];
            let mut pending = VecDeque::new();
            for _ in 0..5000 {
                let len = length(&mut rng, shape) * (seed % 2) as usize;
                while !queue.has_room(len) {
                    let number = pending.pop_front().expect("nothing would ever free a slot");
                    assert!(queue.will_report(number) && !queue.is_done(number));
                    queue.complete(number);
                }
                let (number, signalled) = queue.post(len, false);
                pending.extend(signalled.then_some(number));
            }
        }
    }
}
