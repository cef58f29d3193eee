//! What a host holds on its cards, and what the mlx5 provider would pin for that.

use std::ops::Range;

use super::queue_pair::send_slot_bytes;
use super::wire::World;

const PAGE_BYTES: usize = 4096;
const RECEIVE_BYTES: usize = 16;
const COMPLETION_BYTES: usize = 64;
/// Each queue pair and completion queue has one, in pages that a device's context shares.
const DOORBELL_BYTES: usize = 64;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Usage {
    pub queue_pairs: usize,
    pub completion_queues: usize,
    pub regions: usize,
    pub region_bytes: usize,
    pub queue_bytes: usize,
}

impl World {
    pub fn usage(&self, cards: Range<usize>) -> Usage {
        let mut usage = Usage::default();
        let pages = |bytes: usize| bytes.next_multiple_of(PAGE_BYTES);
        for card in cards {
            let is_here = |context: u32| self.contexts[&context].card == card;
            let mut doorbells = 0;
            for pair in self.queue_pairs.values().filter(|pair| pair.card == card) {
                let sends = (pair.cap.max_send_wr * send_slot_bytes(pair.cap)).next_power_of_two();
                let receives = pair.cap.max_recv_wr.next_power_of_two();
                usage.queue_pairs += 1;
                usage.queue_bytes += pages(sends as usize + receives as usize * RECEIVE_BYTES);
                doorbells += 1;
            }
            for queue in self.queues.values().filter(|queue| is_here(queue.context)) {
                usage.completion_queues += 1;
                usage.queue_bytes +=
                    pages((queue.capacity + 1).next_power_of_two() * COMPLETION_BYTES);
                doorbells += 1;
            }
            usage.queue_bytes += pages(doorbells * DOORBELL_BYTES);
            for region in self
                .regions
                .values()
                .filter(|region| is_here(self.domains[&region.domain]))
            {
                usage.regions += 1;
                usage.region_bytes +=
                    pages(region.range.end) - region.range.start / PAGE_BYTES * PAGE_BYTES;
            }
        }
        usage
    }
}
