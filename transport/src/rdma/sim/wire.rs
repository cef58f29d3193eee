//! The state of the simulated cards, and how requests move between them.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use super::{Card, PortSpec, Rule};
use crate::rdma::verbs::sys::*;
use crate::rdma::verbs::zeroed;

/// How long a request goes unanswered before it fails.
const RETRY_TIME: Duration = Duration::from_millis(300);

/// The cost of the backend's work, over all cards.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Counts {
    pub sends: u64,
    pub inline_sends: u64,
    pub send_completions: u64,
    pub receive_calls: u64,
    pub registrations: u64,
    pub relaxed_registrations: u64,
    /// The most bytes that one queue pair had posted and not yet seen completed.
    pub peak_bytes_in_flight: usize,
    pub largest_write: usize,
    /// The address of the latest source that was not inline.
    pub last_source: usize,
    pub last_immediate: [u8; 4],
}

pub(super) struct Context {
    pub card: usize,
    pub bell: OwnedFd,
    /// Event types, with the address of what they concern.
    pub events: VecDeque<(ibv_event_type, usize)>,
}

pub(super) struct Channel {
    pub context: u32,
    pub bell: OwnedFd,
    pub events: VecDeque<u32>,
}

pub(super) struct Region {
    pub domain: u32,
    pub range: Range<usize>,
    pub access: u32,
}

pub(super) struct Queue {
    pub address: usize,
    pub context: u32,
    pub channel: u32,
    pub capacity: usize,
    /// Each with the count of its queue pair's sends that it accounts for, or `None` for a receive.
    pub entries: VecDeque<(ibv_wc, Option<u64>)>,
    pub is_armed: bool,
    pub is_dead: bool,
    pub unacknowledged: u32,
}

pub(super) struct Request {
    pub id: u64,
    pub is_signalled: bool,
    pub immediate: Option<u32>,
    /// The key and address that a request that is not inline is read from.
    pub source: Option<(u32, usize)>,
    /// The bytes as they were when it was posted.
    pub bytes: Vec<u8>,
    pub target: (u32, usize),
    pub unanswered_since: Option<Instant>,
}

/// A write that the responder has accepted, and whose bytes are still on their way to memory.
pub(super) struct Landing {
    pub key: u32,
    address: usize,
    bytes: Vec<u8>,
    pieces: Vec<Range<usize>>,
    completion: Option<ibv_wc>,
}

impl Landing {
    pub fn uses_receive(&self) -> bool {
        self.completion.is_some()
    }
}

pub(super) struct QueuePair {
    pub address: usize,
    pub card: usize,
    pub domain: u32,
    pub queue: u32,
    pub cap: ibv_qp_cap,
    pub attr: ibv_qp_attr,
    /// The card and port that its address leads to.
    pub route: Option<(usize, u8)>,
    pub receives: VecDeque<u64>,
    /// The sends that hold a slot. The first is number `freed` of all time.
    pub sends: VecDeque<Request>,
    pub freed: u64,
    pub acknowledged: u64,
    pub sent: u64,
    pub unsignalled_run: u32,
    pub landing: VecDeque<Landing>,
}

#[derive(Default)]
pub(super) struct World {
    pub rng: fastrand::Rng,
    pub cards: Vec<Card>,
    /// All objects are numbered in one sequence. The number is also a region's keys and a queue
    /// pair's number.
    pub last_handle: u32,
    pub contexts: BTreeMap<u32, Context>,
    pub domains: BTreeMap<u32, u32>,
    pub regions: BTreeMap<u32, Region>,
    pub channels: BTreeMap<u32, Channel>,
    pub queues: BTreeMap<u32, Queue>,
    pub queue_pairs: BTreeMap<u32, QueuePair>,
    /// Addresses of the objects named by events that were read and not acknowledged.
    pub unacknowledged: Vec<usize>,
    pub broken: Vec<(Rule, String)>,
    pub counts: Counts,
    pub is_cut: bool,
    pub is_paused: bool,
    pub is_stopped: bool,
}

pub(super) fn ring(bell: &OwnedFd) {
    rustix::io::write(bell, &1u64.to_ne_bytes()).unwrap();
}

impl World {
    pub fn new(seed: u64) -> Self {
        Self {
            rng: fastrand::Rng::with_seed(seed),
            ..Self::default()
        }
    }

    pub fn live_objects(&self) -> usize {
        self.domains.len()
            + self.regions.len()
            + self.channels.len()
            + self.queues.len()
            + self.queue_pairs.len()
    }

    /// Records a breach unless `holds`, and returns `holds`.
    pub fn require(&mut self, holds: bool, rule: Rule, breach: &str) -> bool {
        if !holds && self.broken.len() < 20 {
            self.broken.push((rule, breach.into()));
        }
        holds
    }

    pub fn port(&self, card: usize, number: u8) -> Option<&PortSpec> {
        self.cards[card]
            .ports
            .get(usize::from(number).checked_sub(1)?)
    }

    pub fn pair(&mut self, number: u32) -> &mut QueuePair {
        self.queue_pairs
            .get_mut(&number)
            .expect("a destroyed queue pair was used")
    }

    pub fn queue(&mut self, handle: u32) -> &mut Queue {
        self.queues
            .get_mut(&handle)
            .expect("a destroyed completion queue was used")
    }

    pub fn covers(
        &self,
        (key, address): (u32, usize),
        len: usize,
        domain: u32,
        access: u32,
    ) -> bool {
        self.regions.get(&key).is_some_and(|region| {
            let is_inside =
                region.range.start <= address && address.saturating_add(len) <= region.range.end;
            region.domain == domain && is_inside && region.access & access == access
        })
    }

    fn raise(&mut self, context: u32, event: ibv_event_type, address: usize) {
        let context = self.contexts.get_mut(&context).unwrap();
        context.events.push_back((event, address));
        ring(&context.bell);
    }

    pub fn kill_devices(&mut self) {
        for context in self.contexts.keys().copied().collect::<Vec<_>>() {
            self.raise(context, IBV_EVENT_DEVICE_FATAL, 0);
        }
    }

    /// Checks that the queue could take a completion for everything posted, as after a failure.
    pub fn check_headroom(&mut self, queue: u32) {
        let pairs = self.queue_pairs.values().filter(|pair| pair.queue == queue);
        let pending: usize = pairs
            .map(|pair| {
                let landing = pair
                    .landing
                    .iter()
                    .filter(|write| write.uses_receive())
                    .count();
                pair.receives.len() + landing + pair.sends.len()
                    - (pair.acknowledged - pair.freed) as usize
            })
            .sum();
        let queue = self.queue(queue);
        let fits = pending + queue.entries.len() <= queue.capacity;
        self.require(
            fits,
            Rule::CompletionOverrun,
            "a failure now would overrun the completion queue",
        );
    }

    fn complete(&mut self, number: u32, mut completion: ibv_wc, sends: Option<u64>) {
        completion.qp_num = number;
        if completion.status != IBV_WC_SUCCESS {
            completion.opcode = self
                .rng
                .choice([IBV_WC_RDMA_WRITE, IBV_WC_RECV_RDMA_WITH_IMM])
                .unwrap();
            completion.byte_len = self.rng.u32(..64);
            completion.__bindgen_anon_1.imm_data = self.rng.u32(..);
        }
        let handle = self.pair(number).queue;
        let queue = self.queue(handle);
        if queue.is_dead {
            return;
        }
        if queue.entries.len() >= queue.capacity {
            queue.is_dead = true;
            let (context, address) = (queue.context, queue.address);
            return self.raise(context, IBV_EVENT_CQ_ERR, address);
        }
        queue.entries.push_back((completion, sends));
        if std::mem::take(&mut queue.is_armed) {
            let channel = queue.channel;
            let channel = self.channels.get_mut(&channel).unwrap();
            channel.events.push_back(handle);
            ring(&channel.bell);
        }
    }

    /// Fails the queue pair. Its oldest unacknowledged send gets `status`, and all else is flushed.
    pub fn fail(&mut self, number: u32, mut status: ibv_wc_status) {
        while self.land(number) {}
        self.pair(number).attr.qp_state = IBV_QPS_ERR;
        loop {
            let pair = self.pair(number);
            let Some(request) = pair.sends.get((pair.acknowledged - pair.freed) as usize) else {
                break;
            };
            let completion = ibv_wc {
                wr_id: request.id,
                status,
                ..zeroed()
            };
            pair.acknowledged += 1;
            pair.sent = pair.acknowledged;
            let sends = Some(pair.acknowledged);
            self.complete(number, completion, sends);
            status = IBV_WC_WR_FLUSH_ERR;
        }
        while let Some(wr_id) = self.pair(number).receives.pop_front() {
            self.complete(
                number,
                ibv_wc {
                    wr_id,
                    status: IBV_WC_WR_FLUSH_ERR,
                    ..zeroed()
                },
                None,
            );
        }
    }

    /// Frees a queue pair's slots up to a completion that was just polled.
    pub fn free_slots(&mut self, number: u32, up_to: u64) {
        while let Some(pair) = self
            .queue_pairs
            .get_mut(&number)
            .filter(|pair| pair.freed < up_to)
        {
            pair.freed += 1;
            let request = pair.sends.pop_front().unwrap();
            if pair.attr.qp_state != IBV_QPS_ERR {
                let is_intact = self
                    .read(&request)
                    .is_some_and(|bytes| bytes == request.bytes);
                self.require(
                    is_intact,
                    Rule::BufferReuse,
                    "a buffer changed before its completion",
                );
            }
        }
    }

    /// The request's bytes as they are now, unless its region is gone.
    fn read<'a>(&self, request: &'a Request) -> Option<&'a [u8]> {
        let Some((key, address)) = request.source else {
            return Some(&request.bytes);
        };
        let start = std::ptr::with_exposed_provenance(address);
        // SAFETY: posting checked that the region covers the range, and its memory is mapped while
        // it is registered.
        self.regions
            .contains_key(&key)
            .then(|| unsafe { std::slice::from_raw_parts(start, request.bytes.len()) })
    }

    /// Lets time pass during a verbs call.
    pub fn idle(&mut self) {
        for _ in 0..self.rng.choice([0, 0, 1, 3, 10]).unwrap() {
            self.step();
        }
    }

    /// Does one of the things that can be done, if there is any.
    pub fn step(&mut self) -> bool {
        if self.is_paused {
            return false;
        }
        let is_busy = |pair: &QueuePair| {
            !pair.landing.is_empty() || pair.acknowledged < pair.freed + pair.sends.len() as u64
        };
        let busy = self.queue_pairs.iter().filter(|(_, pair)| is_busy(pair));
        let mut busy: Vec<u32> = busy.map(|(&number, _)| number).collect();
        self.rng.shuffle(&mut busy);
        let mut actions = [Self::transmit, Self::acknowledge, Self::land];
        self.rng.shuffle(&mut actions);
        busy.into_iter()
            .any(|number| actions.iter().any(|action| action(self, number)))
    }

    /// The queue pair that this one's packets reach.
    fn responder(&self, number: u32) -> Option<u32> {
        let pair = &self.queue_pairs[&number];
        let peer = self.queue_pairs.get(&pair.attr.dest_qp_num)?;
        let [here, there] = [pair, peer].map(|pair| self.port(pair.card, pair.attr.port_num));
        let (here, there) = (here?, there?);
        let pkeys = [
            here.pkeys[usize::from(pair.attr.pkey_index)],
            there.pkeys[usize::from(peer.attr.pkey_index)],
        ];
        let is_partner = (pkeys[0] ^ pkeys[1]) & 0x7fff == 0 && (pkeys[0] | pkeys[1]) & 0x8000 != 0;
        let is_cabled = !self.is_cut && here.switch == there.switch;
        let is_listening = peer.attr.qp_state != IBV_QPS_ERR
            && pair.route == Some((peer.card, peer.attr.port_num));
        (is_partner && is_cabled && is_listening).then_some(pair.attr.dest_qp_num)
    }

    fn transmit(&mut self, number: u32) -> bool {
        let responder = self.responder(number);
        let pair = self.pair(number);
        let (index, is_oldest) = (
            (pair.sent - pair.freed) as usize,
            pair.sent == pair.acknowledged,
        );
        let Some(request) = pair.sends.get_mut(index) else {
            return false;
        };
        let Some(responder) = responder else {
            let gives_up = is_oldest
                && request
                    .unanswered_since
                    .get_or_insert_with(Instant::now)
                    .elapsed()
                    > RETRY_TIME;
            if gives_up {
                self.fail(number, IBV_WC_RETRY_EXC_ERR);
            }
            return gives_up;
        };
        let (pair, peer) = (&self.queue_pairs[&number], &self.queue_pairs[&responder]);
        let request = &pair.sends[index];
        let (immediate, target, len) = (request.immediate, request.target, request.bytes.len());
        let bytes = self.read(request).map(<[u8]>::to_vec);
        let is_ready =
            peer.attr.qp_state >= IBV_QPS_RTR && (immediate.is_none() || !peer.receives.is_empty());
        let is_matched = peer.attr.dest_qp_num == number && peer.attr.rq_psn == pair.attr.sq_psn;
        let same_mtu = peer.attr.path_mtu == pair.attr.path_mtu;
        let is_allowed = peer.attr.qp_access_flags & IBV_ACCESS_REMOTE_WRITE != 0
            && (len == 0 || self.covers(target, len, peer.domain, IBV_ACCESS_REMOTE_WRITE));
        let status = if bytes.is_none() {
            IBV_WC_LOC_PROT_ERR
        } else if !self.require(is_ready, Rule::ReceiveReady, "a write found no receive") {
            IBV_WC_RNR_RETRY_EXC_ERR
        } else if !self.require(
            is_matched,
            Rule::Addressing,
            "the queue pairs are not each other's",
        ) {
            IBV_WC_RETRY_EXC_ERR
        } else if !self.require(
            same_mtu,
            Rule::PathMtu,
            "the two ends have different path MTUs",
        ) {
            IBV_WC_REM_INV_REQ_ERR
        } else if !is_allowed {
            let (queue, address) = (self.pair(responder).queue, self.pair(responder).address);
            let context = self.queue(queue).context;
            self.raise(context, IBV_EVENT_QP_ACCESS_ERR, address);
            self.fail(responder, IBV_WC_WR_FLUSH_ERR);
            IBV_WC_REM_ACCESS_ERR
        } else {
            IBV_WC_SUCCESS
        };
        let (IBV_WC_SUCCESS, Some(bytes)) = (status, bytes) else {
            while self.acknowledge(number) {}
            self.fail(number, status);
            return true;
        };
        let mut cuts = [0, self.rng.usize(..=len), self.rng.usize(..=len), len];
        cuts.sort_unstable();
        let mut pieces: Vec<_> = cuts
            .windows(2)
            .map(|cut| cut[0]..cut[1])
            .filter(|piece| !piece.is_empty())
            .collect();
        self.rng.shuffle(&mut pieces);
        self.pair(number).sent += 1;
        let peer = self.pair(responder);
        let completion = immediate.map(|imm_data| ibv_wc {
            wr_id: peer.receives.pop_front().unwrap(),
            opcode: IBV_WC_RECV_RDMA_WITH_IMM,
            wc_flags: IBV_WC_WITH_IMM,
            byte_len: len as u32,
            __bindgen_anon_1: ibv_wc__bindgen_ty_1 { imm_data },
            ..zeroed()
        });
        peer.landing.push_back(Landing {
            key: target.0,
            address: target.1,
            bytes,
            pieces,
            completion,
        });
        true
    }

    fn acknowledge(&mut self, number: u32) -> bool {
        let pair = self.pair(number);
        if pair.acknowledged == pair.sent {
            return false;
        }
        let request = &pair.sends[(pair.acknowledged - pair.freed) as usize];
        pair.acknowledged += 1;
        if request.is_signalled {
            let completion = ibv_wc {
                wr_id: request.id,
                opcode: IBV_WC_RDMA_WRITE,
                ..zeroed()
            };
            let sends = Some(pair.acknowledged);
            self.counts.send_completions += 1;
            self.complete(number, completion, sends);
        }
        true
    }

    /// Lands one piece of the oldest accepted write, or else completes it.
    pub fn land(&mut self, number: u32) -> bool {
        let landing = &mut self.pair(number).landing;
        let Some(write) = landing.front_mut() else {
            return false;
        };
        if let Some(piece) = write.pieces.pop() {
            let to = std::ptr::with_exposed_provenance_mut::<u8>(write.address + piece.start);
            // SAFETY: a region covers the range, and deregistering lands what was accepted first.
            unsafe { to.copy_from(write.bytes[piece.clone()].as_ptr(), piece.len()) };
        } else if let Some(completion) = landing.pop_front().unwrap().completion {
            self.complete(number, completion, None);
        }
        true
    }
}
