//! The coordinator's thread, which joins a [`Roll`] to its members' connections.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::deadline::{Deadline, Reminder, TICK};
use crate::meeting::Meeting;
use crate::roll::Roll;
use sparsewire_protocol::{Error, ErrorKind, Result};
use sparsewire_protocol::{from_json, to_json};
use sparsewire_transport::{self as transport, Acceptor, ChannelId, Config, Event, Poller};

use crate::{failed, ports, spawn_thread};

/// How long the last words may take, for all members together.
const PARTING: Duration = Duration::from_secs(2);
/// A member that lets this much pile up is not reading.
const MAX_BACKLOG_BYTES: usize = 4 << 20;

/// Runs until the job is over. Dropping it sooner fails the job.
pub(crate) struct Coordinator {
    thread: Option<JoinHandle<Result<()>>>,
    stop: Arc<AtomicBool>,
}

impl Coordinator {
    pub fn start(meeting: &Meeting, config: &Config, deadline: &Deadline) -> Result<Self> {
        let config = meeting.transport(config)?;
        // Each member keeps a connection.
        crate::resources::raise_descriptor_limit();
        let poller = Poller::new(&config)?;
        let listeners = ports::listen(meeting, &config)?.into_iter();
        let acceptors = listeners.map(|listener| listener.serve(vec![poller.handle()]));
        let acceptors = acceptors.collect::<Result<_, _>>()?;
        let stop = Arc::new(AtomicBool::new(false));
        let desk = Desk {
            roll: Roll::new(meeting.job.clone(), meeting.shape, deadline.left()),
            poller,
            acceptors,
            channels: HashMap::new(),
            reminder: Reminder::new(deadline.timeout()),
            since: Instant::now(),
            stop: stop.clone(),
        };
        let thread = Some(spawn_thread("sw-coordinator", move || desk.run())?);
        Ok(Self { thread, stop })
    }

    /// Waits for the job to be over, for at most `timeout` if there is one.
    pub fn finish(mut self, timeout: Option<Duration>) -> Result<()> {
        let thread = self.thread.take().expect("only this takes the thread");
        if let Some(timeout) = timeout {
            let since = Instant::now();
            while !thread.is_finished() && since.elapsed() < timeout {
                std::thread::sleep(TICK / 10);
            }
            self.stop.store(true, SeqCst);
        }
        let panicked = |_| failed("the coordinator", "it panicked");
        thread.join().map_err(panicked)?
    }
}

impl Drop for Coordinator {
    fn drop(&mut self) {
        self.stop.store(true, SeqCst);
        _ = self.thread.take().map(JoinHandle::join);
    }
}

struct Desk {
    roll: Roll,
    poller: Poller,
    acceptors: Vec<Acceptor>,
    channels: HashMap<usize, ChannelId>,
    reminder: Reminder,
    since: Instant,
    stop: Arc<AtomicBool>,
}

impl Desk {
    fn run(mut self) -> Result<()> {
        let mut events = Vec::new();
        let outcome = loop {
            let is_stopped = self.stop.load(SeqCst);
            if let Err(error) = self.poller.poll(&mut events, TICK) {
                self.roll.fail(error.into());
            }
            for &event in &events {
                match event {
                    Event::Accepted(id) => _ = self.channels.insert(id.index(), id),
                    Event::Readable(id) => self.read(id),
                    _ => {}
                }
            }
            if is_stopped {
                let message = "the first node, which coordinates the job, has stopped";
                self.roll.fail(Error::new(ErrorKind::Disconnected, message));
            }
            self.roll.tick(self.since.elapsed());
            if self.reminder.is_due(self.since.elapsed())
                && let Some(missing) = self.roll.missing()
            {
                tracing::warn!("waiting for {missing}");
            }
            if self.roll.has_ended() || self.roll.outcome().is_some() {
                // Before anyone hears of the end, so that a restart finds the port free.
                self.acceptors.clear();
            }
            self.write();
            if let Some(outcome) = self.roll.outcome() {
                break outcome.clone();
            }
        };
        let parting = Instant::now();
        for id in self.channels.into_values() {
            if let Some(mut channel) = self.poller.remove(id) {
                channel.set_timeout(PARTING.saturating_sub(parting.elapsed()));
                _ = channel.close();
            }
        }
        outcome
    }

    fn read(&mut self, id: ChannelId) {
        let Some(channel) = self.poller.channel(id) else {
            return;
        };
        let request = match channel.try_recv() {
            Ok(None) => return,
            Ok(Some(message)) => from_json(&message).map_err(|_| false),
            Err(error) => Err(error.kind() == transport::ErrorKind::Closed),
        };
        match request {
            Ok(request) => self.roll.receive(id.index(), request, self.since.elapsed()),
            Err(is_clean) => self.remove(id, is_clean),
        }
    }

    fn write(&mut self) {
        while !self.roll.outbox.is_empty() {
            for (connection, reply) in std::mem::take(&mut self.roll.outbox) {
                if let Some(&id) = self.channels.get(&connection)
                    && let Some(channel) = self.poller.channel(id)
                {
                    // A broken connection shows when it is read, after the member's last words.
                    _ = channel.post(&[&to_json(&reply)]);
                    if channel.backlog_bytes() > MAX_BACKLOG_BYTES {
                        self.remove(id, false);
                    }
                }
            }
        }
    }

    fn remove(&mut self, id: ChannelId, is_clean: bool) {
        self.poller.remove(id);
        self.channels.remove(&id.index());
        self.roll.lose(id.index(), is_clean);
    }
}
