//! A queue's rules: what each request does, and which waiting ones it lets go on.

use std::collections::{BTreeSet, HashSet, VecDeque};

use super::resets::Resets;
use crate::host::{Caller, ClientId, Replies, Service, take};
use crate::wire::{Frame, Op, WHOLE};
use crate::{Error, ErrorKind, Result, Tensors};

const MAX_CONSUMERS: u64 = 4096;
/// A consumer that is further behind than this misses the oldest deaths.
const MAX_DEATHS: usize = 64;

#[derive(Default)]
pub(super) struct QueueState {
    capacity: usize,
    is_replaying: bool,
    is_dealt: bool,
    /// One for each consumer, and so none until their count is set.
    lanes: Vec<Lane>,
    /// The lane that gets the next item.
    turn: usize,
    /// How many items have ever entered.
    entered: u64,
    epoch: u64,
    is_closed: bool,
    is_killed: bool,

    pushes: VecDeque<(Caller, Tensors)>,
    pops: Vec<(Caller, Pop)>,
    /// Popped items whose consumers do not have them yet, each with its lane.
    loans: Vec<(Caller, (usize, Item))>,
    /// Requests that wait for the count of consumers, or for the last item to go.
    awaiting: Vec<(Caller, Op)>,
    resets: Resets,

    /// The clients that have pushed.
    producers: HashSet<ClientId>,
    /// The clients that have popped, or asked to hear of resets.
    consumers: HashSet<ClientId>,
    deaths: VecDeque<Death>,
    death_count: u64,
}

#[derive(Default)]
struct Lane {
    items: VecDeque<Item>,
    clients: BTreeSet<ClientId>,
    /// How the last of its clients died, until another pops.
    orphaned: Option<String>,
}

struct Item {
    number: u64,
    tensors: Tensors,
}

#[derive(Clone, Copy)]
struct Pop {
    consumer: u64,
    known_death: u64,
}

struct Death {
    number: u64,
    /// It is reported after the items that had entered by then.
    entered: u64,
    text: String,
}

impl QueueState {
    pub fn new(capacity: usize, is_replaying: bool, is_dealt: bool) -> Self {
        let lanes = if is_dealt {
            Vec::new()
        } else {
            vec![Lane::default()]
        };
        Self {
            capacity,
            is_replaying,
            is_dealt,
            lanes,
            ..Self::default()
        }
    }

    fn lane_capacity(&self) -> usize {
        self.capacity.div_ceil(self.lanes.len().max(1))
    }

    /// The lane of a consumer, or nothing while their count is not set.
    fn lane_of(&self, consumer: u64) -> Result<Option<usize>> {
        match consumer {
            WHOLE if self.is_dealt => Err(Error::invalid(
                "it has several consumers: pop from consumer(index)",
            )),
            WHOLE => Ok(Some(0)),
            _ if self.lanes.is_empty() => Ok(None),
            index if index < self.lanes.len() as u64 => Ok(Some(index as usize)),
            index => Err(Error::invalid(format!(
                "it has no consumer {index}, only {} in all",
                self.lanes.len()
            ))),
        }
    }

    fn size(&self) -> usize {
        self.lanes.iter().map(|lane| lane.items.len()).sum()
    }

    fn status(&self, consumer: u64) -> Result<Frame> {
        let (size, capacity) = match consumer {
            WHOLE => (self.size(), self.capacity),
            _ => (
                self.lane_of(consumer)?
                    .map_or(0, |lane| self.lanes[lane].items.len()),
                self.lane_capacity(),
            ),
        };
        let flags = (self.lanes.len() as u64) << 2
            | u64::from(self.is_killed) << 1
            | u64::from(self.is_closed);
        Ok(Frame::new(
            Op::Done,
            [size as u64, capacity as u64, self.epoch, flags],
        ))
    }

    fn set_consumers(&mut self, count: u64) -> Result<Frame> {
        let known = self.lanes.len() as u64;
        if !(1..=MAX_CONSUMERS).contains(&count) {
            return Err(Error::invalid(format!(
                "it can have 1 to {MAX_CONSUMERS} consumers, not {count}"
            )));
        }
        if known != 0 && known != count {
            return Err(Error::invalid(format!(
                "its count of consumers is already set to {known}"
            )));
        }
        self.lanes.resize_with(count as usize, Lane::default);
        Ok(Frame::done())
    }

    fn refuse_pushes(&mut self, failure: &Frame, replies: &mut Replies) {
        replies.extend(
            self.pushes
                .drain(..)
                .map(|(caller, _)| (caller, failure.clone())),
        );
    }

    fn start_epoch(&mut self, replies: &mut Replies) {
        // Their items belong with those that are discarded.
        self.refuse_pushes(
            &Frame::failed(ErrorKind::Closed, "its epoch ended while the push waited"),
            replies,
        );
        for lane in &mut self.lanes {
            lane.items.clear();
            lane.orphaned = None;
        }
        self.loans.clear();
        self.deaths.clear();
        (self.turn, self.epoch, self.is_closed) = (0, self.epoch + 1, false);
    }

    fn kill(&mut self, replies: &mut Replies) {
        (self.is_killed, self.is_closed) = (true, true);
        self.lanes.iter_mut().for_each(|lane| lane.items.clear());
        self.loans.clear();
        self.refuse_pushes(&killed(), replies);
        replies.extend(self.pops.drain(..).map(|(caller, _)| (caller, killed())));
        replies.extend(
            self.awaiting
                .drain(..)
                .map(|(caller, _)| (caller, killed())),
        );
        self.resets.fail_all(&killed(), replies);
    }

    /// Answers every waiting request that can be answered, the oldest first.
    fn advance(&mut self, replies: &mut Replies) {
        if self.resets.try_finish(replies) {
            self.start_epoch(replies);
        }
        loop {
            let before = replies.len();
            let mut pops = std::mem::take(&mut self.pops);
            pops.retain(|&(caller, pop)| {
                let reply = self
                    .try_pop(caller, pop)
                    .unwrap_or_else(|error| Some(Frame::from(&error)));
                reply.map(|reply| replies.push((caller, reply))).is_none()
            });
            self.pops = pops;
            self.admit_pushes(replies);
            if replies.len() == before {
                break;
            }
        }
        let has_count = !self.lanes.is_empty();
        let is_drained = !self.awaiting.is_empty() && self.size() == 0 && self.loans.is_empty();
        let over = |(_, op): &mut (Caller, Op)| {
            if *op == Op::AwaitDrained {
                is_drained
            } else {
                has_count
            }
        };
        let reply = Frame::new(Op::Done, [self.lanes.len() as u64]);
        replies.extend(
            self.awaiting
                .extract_if(.., over)
                .map(|(caller, _)| (caller, reply.clone())),
        );
        self.fail_hopeless_waits(replies);
    }

    fn admit_pushes(&mut self, replies: &mut Replies) {
        let capacity = self.lane_capacity();
        while let Some(lane) = self
            .lanes
            .get_mut(self.turn)
            .filter(|lane| lane.items.len() < capacity)
            && let Some((caller, tensors)) = self.pushes.pop_front()
        {
            lane.items.push_back(Item {
                number: self.entered,
                tensors,
            });
            self.entered += 1;
            self.turn = (self.turn + 1) % self.lanes.len();
            replies.push((caller, Frame::done()));
        }
    }

    /// Fails those who wait for a consumer that has died.
    fn fail_hopeless_waits(&mut self, replies: &mut Replies) {
        let failure = |death: &String| {
            Frame::failed(
                ErrorKind::PeerDied,
                format!("nobody is left to pop: its consumer, {death}"),
            )
        };
        if !self.pushes.is_empty()
            && let Some(death) = self
                .lanes
                .get(self.turn)
                .and_then(|lane| lane.orphaned.as_ref())
        {
            self.refuse_pushes(&failure(death), replies);
        }
        if !self.awaiting.is_empty()
            && let Some(death) = self
                .lanes
                .iter()
                .filter(|lane| !lane.items.is_empty())
                .find_map(|lane| lane.orphaned.as_ref())
        {
            replies.extend(
                self.awaiting
                    .drain(..)
                    .map(|(caller, _)| (caller, failure(death))),
            );
        }
    }

    fn try_pop(&mut self, caller: Caller, pop: Pop) -> Result<Option<Frame>> {
        let index = self.lane_of(pop.consumer)?;
        let mut lane = index.map(|index| &mut self.lanes[index]);
        if let Some(lane) = &mut lane {
            lane.clients.insert(caller.client);
            lane.orphaned = None;
        }
        let next = lane.as_ref().and_then(|lane| lane.items.front());
        if let Some(death) = self
            .deaths
            .iter()
            .find(|death| death.number > pop.known_death)
            && next.is_none_or(|item| item.number >= death.entered)
        {
            let mut reply = Frame::failed(ErrorKind::PeerDied, &*death.text);
            reply.args[1] = death.number;
            return Ok(Some(reply));
        }
        if let Some(item) = next {
            let reply = Frame::new(Op::Item, []).tensors(item.tensors.clone());
            if !self.is_replaying {
                let item = lane.and_then(|lane| lane.items.pop_front());
                self.loans
                    .extend(index.zip(item).map(|loan| (caller, loan)));
            }
            return Ok(Some(reply));
        }
        // An item on loan may still come back.
        let is_over = self.is_closed && !self.loans.iter().any(|(_, loan)| Some(loan.0) == index);
        Ok(is_over.then(closed))
    }
}

impl Service for QueueState {
    fn request(&mut self, caller: Caller, request: Frame, replies: &mut Replies) {
        let [first, second, ..] = request.args;
        let reply = match request.op {
            Op::Hello => Some(Ok(Frame::new(Op::Done, [self.capacity as u64]))),
            Op::Status => Some(self.status(first)),
            Op::Kill => {
                self.kill(replies);
                Some(Ok(Frame::done()))
            }
            _ if self.is_killed => Some(Ok(killed())),
            Op::Push if self.is_closed => Some(Ok(closed())),
            Op::Push => {
                self.producers.insert(caller.client);
                self.pushes.push_back((caller, request.tensors));
                None
            }
            Op::Pop => {
                self.consumers.insert(caller.client);
                self.pops.push((
                    caller,
                    Pop {
                        consumer: first,
                        known_death: second,
                    },
                ));
                None
            }
            Op::Close => {
                self.is_closed = true;
                self.refuse_pushes(&closed(), replies);
                Some(Ok(Frame::done()))
            }
            Op::Reopen => {
                self.start_epoch(replies);
                Some(Ok(Frame::done()))
            }
            Op::SetConsumers => Some(self.set_consumers(first)),
            Op::AwaitConsumers | Op::AwaitDrained => {
                self.awaiting.push((caller, request.op));
                None
            }
            Op::Reset => {
                self.resets.begin(caller, replies);
                None
            }
            Op::Subscribe => {
                self.consumers.insert(caller.client);
                Some(Ok(self.resets.subscribe(caller.client, first)))
            }
            Op::Watch => {
                self.resets.watch(caller, request, replies);
                None
            }
            op => Some(Err(Error::protocol(format!(
                "a queue does not answer {op:?}"
            )))),
        };
        replies
            .extend(reply.map(|reply| (caller, reply.unwrap_or_else(|error| Frame::from(&error)))));
        self.advance(replies);
    }

    fn withdraw(&mut self, caller: Caller) -> Option<String> {
        let uncounted = self
            .lanes
            .is_empty()
            .then(|| "the count of consumers to be set".to_owned());
        let awaited = if let Some(at) = self.pushes.iter().position(|(other, _)| *other == caller) {
            self.pushes.remove(at);
            match self.is_dealt {
                true => format!("consumer {} to make room", self.turn),
                false => "a consumer to make room".into(),
            }
        } else if take(&mut self.pops, caller).is_some() {
            match self.is_closed {
                true => "another consumer to take or give back the last item".into(),
                false => "a producer to push".into(),
            }
        } else if take(&mut self.awaiting, caller).is_some() {
            format!("consumers to take {} items", self.size() + self.loans.len())
        } else {
            return self.resets.withdraw(caller);
        };
        Some(uncounted.unwrap_or(awaited))
    }

    fn settle(&mut self, caller: Caller, is_taken: bool, replies: &mut Replies) {
        let Some((lane, item)) = take(&mut self.loans, caller) else {
            return;
        };
        if !is_taken {
            let items = &mut self.lanes[lane].items;
            items.insert(
                items.partition_point(|other| other.number < item.number),
                item,
            );
        }
        self.advance(replies);
    }

    fn left(&mut self, client: ClientId, death: Option<String>, replies: &mut Replies) {
        self.resets.left(client);
        for lane in &mut self.lanes {
            if lane.clients.remove(&client) && lane.clients.is_empty() {
                lane.orphaned.clone_from(&death);
            }
        }
        let role = match (
            self.producers.remove(&client),
            self.consumers.remove(&client),
        ) {
            (true, _) => Some("a producer"),
            // It may have been about to push, and consumers must not wait for it.
            (false, false) => Some("a client that had yet to push or pop"),
            (false, true) => None,
        };
        if let Some((role, death)) = role.zip(death).filter(|_| !self.is_closed) {
            if self.deaths.len() == MAX_DEATHS {
                self.deaths.pop_front();
            }
            self.death_count += 1;
            self.deaths.push_back(Death {
                number: self.death_count,
                entered: self.entered,
                text: format!("{role}, {death}"),
            });
        }
        self.advance(replies);
    }

    fn farewell(&self) -> Frame {
        match self.size() {
            _ if self.is_killed => killed(),
            0 if self.is_closed => closed(),
            size => Frame::failed(
                ErrorKind::Killed,
                format!("its host shut it down with {size} items in it"),
            ),
        }
    }
}

fn closed() -> Frame {
    Frame::failed(ErrorKind::Closed, "it is closed")
}

fn killed() -> Frame {
    Frame::failed(ErrorKind::Killed, "it was killed")
}
