//! A stage's rules: its mini-batch queues, its calls, and when it ends.

use std::collections::{HashMap, HashSet, VecDeque};

use super::Limits;
use crate::ErrorKind;
use crate::host::{Caller, ClientId, OWN_PROCESS, Replies, Service, take};
use crate::tensor::check_name;
use crate::wire::{Frame, Op};

/// Deaths beyond this many unreported ones are only logged.
const MAX_DEATHS: usize = 64;

#[derive(Default)]
pub(super) struct StageState {
    limits: Limits,
    is_ready: bool,
    has_ended: bool,
    hellos: Vec<(Caller, ())>,
    stopped: HashSet<ClientId>,
    awaiting_end: Vec<(Caller, ())>,
    /// Deaths that no pop has reported yet, and that no wait for the end has.
    deaths_for_pops: VecDeque<String>,
    deaths_for_waits: VecDeque<String>,

    /// The sends of each mini-batch that has any.
    queues: HashMap<u64, VecDeque<Frame>>,
    sends: Vec<(Caller, Frame)>,
    pops: Vec<(Caller, u64)>,
    loans: Vec<(Caller, Frame)>,

    /// Calls that no worker has begun, and the numbers of those that one has.
    calls: Vec<(Caller, Frame)>,
    running: Vec<(Caller, u64)>,
    call_count: u64,
    idle_workers: Vec<(Caller, ())>,
}

impl StageState {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            ..Self::default()
        }
    }

    fn has_room(&self, mini_batch: u64) -> bool {
        match self.queues.get(&mini_batch) {
            Some(queue) => queue.len() < self.limits.capacity,
            // What the stage is waiting for gets in, however many others are ahead.
            None => {
                self.queues.len() < self.limits.max_mini_batches
                    || self.pops.iter().any(|pop| pop.1 == mini_batch)
            }
        }
    }

    fn next_of(&mut self, mini_batch: u64) -> Option<Frame> {
        let queue = self.queues.get_mut(&mini_batch)?;
        let send = queue.pop_front();
        if queue.is_empty() {
            self.queues.remove(&mini_batch);
        }
        send
    }

    /// Answers every waiting request that can be answered, the oldest first.
    fn advance(&mut self, replies: &mut Replies) {
        loop {
            if let Some(at) = self
                .pops
                .iter()
                .position(|pop| self.queues.contains_key(&pop.1))
            {
                let (caller, mini_batch) = self.pops.remove(at);
                let item = self.next_of(mini_batch).expect("no queue is empty");
                replies.push((
                    caller,
                    Frame {
                        op: Op::Item,
                        ..item.clone()
                    },
                ));
                self.loans.push((caller, item));
            } else if let Some(at) = self
                .sends
                .iter()
                .position(|send| self.has_room(send.1.args[0]))
            {
                let (caller, send) = self.sends.remove(at);
                self.queues.entry(send.args[0]).or_default().push_back(send);
                replies.push((caller, Frame::done()));
            } else {
                break;
            }
        }
        // The worker that was busy last is the likeliest to be awake.
        while !self.calls.is_empty()
            && let Some((worker, ())) = self.idle_workers.pop()
        {
            let (caller, mut call) = self.calls.remove(0);
            self.call_count += 1;
            call.args[3] = self.call_count;
            self.running.push((caller, self.call_count));
            replies.push((worker, call));
        }
        report(&mut self.deaths_for_pops, &mut self.pops, replies);
        report(&mut self.deaths_for_waits, &mut self.awaiting_end, replies);
        if self.is_ready {
            answer(&mut self.hellos, Frame::done, replies);
        }
        if self.has_ended {
            answer(&mut self.hellos, ended, replies);
            answer(&mut self.sends, ended, replies);
            answer(&mut self.calls, ended, replies);
            answer(&mut self.idle_workers, ended, replies);
            answer(&mut self.pops, ended, replies);
            // So that a program which exits at the end cuts off no reply.
            if self.running.is_empty() {
                answer(&mut self.awaiting_end, Frame::done, replies);
            }
        }
    }
}

impl Service for StageState {
    fn request(&mut self, caller: Caller, request: Frame, replies: &mut Replies) {
        let is_own = caller.client == OWN_PROCESS;
        match request.op {
            Op::Hello => self.hellos.push((caller, ())),
            Op::Call | Op::Send if self.has_ended => replies.push((caller, ended())),
            Op::Call => self.calls.push((caller, request)),
            Op::Send => match check_name("a message", &request.text) {
                Ok(()) => self.sends.push((caller, request)),
                Err(error) => replies.push((caller, Frame::from(&error))),
            },
            Op::Stop => {
                if !self.has_ended {
                    self.stopped.insert(caller.client);
                }
                self.has_ended |= is_own || self.stopped.len() >= self.limits.fan_in;
                replies.push((caller, Frame::done()));
            }
            Op::Ready if is_own => {
                self.is_ready = true;
                replies.push((caller, Frame::done()));
            }
            Op::PopBatch if is_own => {
                self.is_ready = true;
                self.pops.push((caller, request.args[0]));
            }
            Op::AwaitEnd if is_own => {
                self.is_ready = true;
                self.awaiting_end.push((caller, ()));
            }
            Op::Work if is_own => self.idle_workers.push((caller, ())),
            Op::Finish if is_own => {
                if let Some(at) = self
                    .running
                    .iter()
                    .position(|call| call.1 == request.args[3])
                {
                    let op = if request.args[0] == 0 {
                        Op::Done
                    } else {
                        Op::Failed
                    };
                    replies.push((self.running.remove(at).0, Frame { op, ..request }));
                }
                replies.push((caller, Frame::done()));
            }
            op => replies.push((
                caller,
                Frame::failed(
                    ErrorKind::Protocol,
                    format!("a stage does not answer {op:?}"),
                ),
            )),
        }
        self.advance(replies);
    }

    fn withdraw(&mut self, caller: Caller) -> Option<String> {
        if let Some(send) = take(&mut self.sends, caller) {
            let mini_batch = send.args[0];
            return Some(match self.queues.contains_key(&mini_batch) {
                true => format!("it to pop from mini-batch {mini_batch}"),
                false => format!("it to finish one of its {} mini-batches", self.queues.len()),
            });
        }
        let (stops, fan_in) = (self.stopped.len(), self.limits.fan_in);
        let end = |()| match self.has_ended {
            true => "its handlers to return".into(),
            false => format!("its clients to say stop: {stops} of {fan_in} have"),
        };
        (take(&mut self.pops, caller)
            .map(|mini_batch| format!("a client to send to mini-batch {mini_batch}")))
        .or_else(|| take(&mut self.hellos, caller).map(|()| "it to be ready".into()))
        .or_else(|| take(&mut self.calls, caller).map(|_| "a free handler thread".into()))
        .or_else(|| take(&mut self.running, caller).map(|_| "its handler to return".into()))
        .or_else(|| take(&mut self.idle_workers, caller).map(|()| "a call".into()))
        .or_else(|| take(&mut self.awaiting_end, caller).map(end))
    }

    fn cancel(&mut self, caller: Caller, replies: &mut Replies) {
        replies.extend(
            self.withdraw(caller)
                .map(|awaited| (caller, Frame::failed(ErrorKind::TimedOut, awaited))),
        );
        // The end may have been waiting for this call.
        self.advance(replies);
    }

    fn settle(&mut self, caller: Caller, is_taken: bool, replies: &mut Replies) {
        if let Some(item) = take(&mut self.loans, caller).filter(|_| !is_taken) {
            self.queues
                .entry(item.args[0])
                .or_default()
                .push_front(item);
        }
        self.advance(replies);
    }

    fn left(&mut self, client: ClientId, death: Option<String>, replies: &mut Replies) {
        if let Some(death) = death.filter(|_| !self.has_ended && !self.stopped.contains(&client)) {
            tracing::warn!("a stage's client, {death}");
            for deaths in [&mut self.deaths_for_pops, &mut self.deaths_for_waits] {
                if deaths.len() < MAX_DEATHS {
                    deaths.push_back(format!("a client, {death}"));
                }
            }
        }
        self.advance(replies);
    }

    fn farewell(&self) -> Frame {
        ended()
    }
}

fn answer<T>(waiting: &mut Vec<(Caller, T)>, reply: impl Fn() -> Frame, replies: &mut Replies) {
    replies.extend(waiting.drain(..).map(|(caller, _)| (caller, reply())));
}

/// Tells everyone who is waiting of the oldest death.
fn report<T>(deaths: &mut VecDeque<String>, waiting: &mut Vec<(Caller, T)>, replies: &mut Replies) {
    if !waiting.is_empty()
        && let Some(death) = deaths.pop_front()
    {
        answer(
            waiting,
            || Frame::failed(ErrorKind::PeerDied, &*death),
            replies,
        );
    }
}

fn ended() -> Frame {
    Frame::failed(ErrorKind::Closed, "it has ended")
}
