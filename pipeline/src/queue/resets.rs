//! Has every consumer run its callback before a queue is reset.

use std::collections::BTreeMap;

use crate::ErrorKind;
use crate::host::{Caller, ClientId, Replies};
use crate::wire::{Frame, Op, WHOLE, brief};

const MAX_WATCHERS: usize = 1 << 16;

#[derive(Default)]
pub(super) struct Resets {
    watchers: BTreeMap<u64, Watcher>,
    subscriptions: u64,
    begun: u64,
    /// Those who asked for the reset under way.
    callers: Vec<Caller>,
    /// The first callback to fail in it.
    failure: Option<String>,
}

/// A callback, and the thread that runs it.
struct Watcher {
    client: ClientId,
    consumer: u64,
    /// The last reset that it has dealt with.
    done: u64,
    waiting: Option<Caller>,
}

impl Resets {
    pub fn subscribe(&mut self, client: ClientId, consumer: u64) -> Frame {
        if self.watchers.len() >= MAX_WATCHERS {
            return Frame::failed(
                ErrorKind::Invalid,
                format!("it has {MAX_WATCHERS} reset callbacks already"),
            );
        }
        self.subscriptions += 1;
        self.watchers.insert(
            self.subscriptions,
            Watcher {
                client,
                consumer,
                done: self.begun,
                waiting: None,
            },
        );
        Frame::new(Op::Done, [self.subscriptions, self.begun])
    }

    pub fn watch(&mut self, caller: Caller, request: Frame, replies: &mut Replies) {
        let [id, done, ..] = request.args;
        let watcher = self.watchers.get_mut(&id);
        let Some(watcher) = watcher.filter(|w| w.client == caller.client && w.waiting.is_none())
        else {
            return replies.push((
                caller,
                Frame::failed(ErrorKind::Protocol, "there is no such callback"),
            ));
        };
        watcher.done = done;
        if done != self.begun {
            return replies.push((caller, Frame::new(Op::Done, [self.begun])));
        }
        watcher.waiting = Some(caller);
        if !request.text.is_empty() && !self.callers.is_empty() {
            self.failure.get_or_insert(brief(request.text));
        }
    }

    /// Starts a reset, or joins the one under way.
    pub fn begin(&mut self, caller: Caller, replies: &mut Replies) {
        if self.callers.is_empty() {
            (self.begun, self.failure) = (self.begun + 1, None);
            let waiting = self
                .watchers
                .values_mut()
                .filter_map(|watcher| watcher.waiting.take());
            replies.extend(waiting.map(|watcher| (watcher, Frame::new(Op::Done, [self.begun]))));
        }
        self.callers.push(caller);
    }

    /// Once every callback has run, answers the callers, and returns whether to empty the queue.
    pub fn try_finish(&mut self, replies: &mut Replies) -> bool {
        if self.callers.is_empty() || self.laggard().is_some() {
            return false;
        }
        let reply = match &self.failure {
            Some(failure) => {
                Frame::failed(ErrorKind::Callback, format!("it was not reset: {failure}"))
            }
            None => Frame::done(),
        };
        replies.extend(self.callers.drain(..).map(|caller| (caller, reply.clone())));
        self.failure.is_none()
    }

    pub fn withdraw(&mut self, caller: Caller) -> Option<String> {
        if let Some(at) = self.callers.iter().position(|other| *other == caller) {
            self.callers.remove(at);
            return Some(match self.laggard().map(|watcher| watcher.consumer) {
                None | Some(WHOLE) => "a reset callback".into(),
                Some(consumer) => format!("the reset callback of consumer {consumer}"),
            });
        }
        let mut watchers = self.watchers.values_mut();
        watchers.find_map(|watcher| watcher.waiting.take_if(|other| *other == caller))?;
        Some("a reset".into())
    }

    pub fn left(&mut self, client: ClientId) {
        self.watchers.retain(|_, watcher| watcher.client != client);
    }

    pub fn fail_all(&mut self, failure: &Frame, replies: &mut Replies) {
        let watchers = std::mem::take(&mut self.watchers)
            .into_values()
            .filter_map(|w| w.waiting);
        replies.extend(
            watchers
                .chain(self.callers.drain(..))
                .map(|caller| (caller, failure.clone())),
        );
    }

    fn laggard(&self) -> Option<&Watcher> {
        self.watchers
            .values()
            .find(|watcher| watcher.done != self.begun)
    }
}
