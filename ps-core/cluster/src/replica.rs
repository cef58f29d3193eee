//! One copy of a shard: its engine, its log, and its role.
//!
//! ```text
//!              the map names it, the last primary's lease is over, and all its entries are applied
//!   Follower  ------------------------------------------------------------------------------------>  Leader
//!      |      <---------------------------- the map has a later term ------------------------------    |
//!      +-------------------> Gone: the map does not list it, or it has failed <------------------------+
//! ```

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sparsewire_engine::{Engine, EngineConfig, Task};
use sparsewire_protocol::limits::MAX_WORKERS;
use sparsewire_protocol::{
    ClusterMap, Copies, Error, ErrorKind, Frame, Lease, MemberId, ServerId, ServerStats,
};
use sparsewire_store::{Layout, Rows};

use crate::context::Context;
use crate::leader::{Leader, Link};
use crate::log::{Entry, Log};
use crate::sender::Stream;
use crate::{Dial, SILENCE, worker};

/// Clients may take a while to learn of a new primary, and count as dead no sooner.
const SHORTEST_GRACE: Duration = Duration::from_secs(10);

pub(crate) struct Replica {
    pub shard: ServerId,
    pub incarnation: u64,
    /// The move that made it, unless it has been there from the shard's start.
    pub move_id: Option<u64>,
    pub context: Arc<Context>,
    pub engine: Engine,
    pub state: Arc<Mutex<State>>,
    /// Held while the role and the engine are brought to agree.
    transition: Mutex<()>,
    /// Its mark tells mapped readers when the lease ends. At the memory limit there is none.
    lease: Option<Rows>,
}

pub(crate) struct State {
    pub role: Role,
    /// The shard's entry in the latest map.
    pub copies: Copies,
    pub log: Log,
    /// The entries that all backups are known to have.
    pub commit: u64,
    /// Those that the engine has been given, and those that it is done with.
    pub taken: u64,
    pub applied: u64,
    pub worker: Option<Waker>,
}

pub(crate) enum Role {
    Follower(Follower),
    Leader(Leader),
    /// With the reason, if it has failed.
    Gone(Option<Error>),
}

pub(crate) struct Follower {
    /// A new copy that has had no entry.
    pub is_blank: bool,
    /// The stream that it takes entries from, by number.
    pub stream: Option<(u64, Waker)>,
    /// Whether that is to be woken when entries have been applied.
    pub reports: bool,
    /// When it last heard the primary, or heard of it.
    pub heard_at: Instant,
    /// Whose lease it must wait out before it leads.
    pub grant: Option<(MemberId, Instant)>,
}

impl Follower {
    fn new(is_blank: bool, now: Instant) -> Self {
        Self {
            is_blank,
            stream: None,
            reports: false,
            heard_at: now,
            grant: None,
        }
    }
}

impl State {
    /// Its leader, if it leads in that term and the map has no later one.
    pub fn leader_in(&mut self, term: u64) -> Option<&mut Leader> {
        match &mut self.role {
            Role::Leader(leader) if leader.term == term && self.copies.term == term => Some(leader),
            _ => None,
        }
    }

    pub fn leader(&mut self) -> Option<&mut Leader> {
        self.leader_in(self.copies.term)
    }

    pub fn wake_worker(&mut self) {
        self.worker.take().into_iter().for_each(Waker::wake);
    }

    /// The committed entries that it has yet to apply.
    pub fn unapplied_bytes(&self) -> u64 {
        self.log.bytes(self.applied, self.commit)
    }

    /// Whether the map names it as the primary, and no other may still be serving.
    pub fn may_lead(&self, context: &Context) -> bool {
        let is_over = |(to, end): (MemberId, Instant)| context.now() >= end || context.is_dead(to);
        matches!(&self.role, Role::Follower(follower)
            if self.copies.primary == context.id() && follower.grant.is_none_or(is_over))
    }
}

/// What a replica's engine asks of it.
struct Recorder {
    context: Arc<Context>,
    state: Arc<Mutex<State>>,
}

impl sparsewire_engine::Host for Recorder {
    fn spawn(&self, task: Task) -> io::Result<()> {
        self.context.host.spawn(task)
    }

    fn date_ms(&self) -> u64 {
        self.context.host.date_ms()
    }

    fn record(&self, frame: Frame, learner: Option<u64>) {
        let State {
            role, log, commit, ..
        } = &mut *self.state.lock();
        let Role::Leader(leader) = role else {
            unreachable!("an engine steps down before its replica does");
        };
        if let Some(other) = leader.learner().filter(|other| other.move_id() == learner) {
            let learner = other.learner.as_mut().expect("it is one");
            if learner.start.is_none() {
                (learner.start, other.received) = (Some(log.last() + 1), log.last());
            }
            learner.steps = [learner.steps[1], log.last() + 1];
        }
        log.push(Entry {
            term: leader.term,
            learner,
            frame: Arc::new(frame),
        });
        leader.advance(log, commit);
        leader.wake_streams();
    }

    fn last_entry(&self) -> u64 {
        self.state.lock().log.last()
    }

    fn poll_replayed(&self, entry: u64, waker: &Waker) -> Result<(), u64> {
        let mut state = self.state.lock();
        let Some(leader) = state.leader() else {
            return Ok(());
        };
        let others = leader.others.iter();
        let behind = others.filter(|other| other.takes_entries() && other.applied < entry);
        let Some(work) = behind.map(|other| other.work).reduce(u64::wrapping_add) else {
            return Ok(());
        };
        leader.loads.push(waker.clone());
        leader.wake_streams();
        Err(work)
    }

    fn report(&self, stats: &mut ServerStats) {
        self.context.host.report(stats);
        stats.cluster = self.context.node().map(|node| node.cluster_stats());
    }
}

impl Replica {
    /// An empty copy: one that the shard starts with, or the new one of a move.
    pub fn start(
        context: &Arc<Context>,
        map: &ClusterMap,
        shard: ServerId,
        move_id: Option<u64>,
    ) -> Arc<Self> {
        let copies = &map.shards[shard];
        let state = Arc::new(Mutex::new(State {
            role: Role::Follower(Follower::new(move_id.is_some(), context.now())),
            copies: copies.clone(),
            log: Log::default(),
            commit: 0,
            taken: 0,
            applied: 0,
            worker: None,
        }));
        let config = EngineConfig {
            workers: copies.workers.filter(|it| (1..=MAX_WORKERS).contains(it)),
            ..context.engine.clone()
        };
        let recorder = Arc::new(Recorder {
            context: context.clone(),
            state: state.clone(),
        });
        let (pool, place) = (context.pool.clone(), map.place(shard));
        let engine = Engine::replica(config, pool, recorder, copies.incarnation, place);
        let replica = Arc::new(Self {
            shard,
            incarnation: copies.incarnation,
            move_id,
            context: context.clone(),
            engine: engine.expect("the number of workers is valid"),
            state,
            transition: Mutex::default(),
            lease: Rows::new(&context.pool, Layout::array(1, 1, 0), 0).ok(),
        });
        if let Err(error) = context.host.spawn(Task::new(worker::run(replica.clone()))) {
            let message = format!("cannot start a thread: {error}");
            replica.end(Some(Error::new(ErrorKind::Other, message)));
        }
        replica
    }

    /// What a mapped reader needs. One that gets no lease finds every table stale, and asks the server.
    pub fn lease(&self, now: Instant) -> Lease {
        let address = self.lease.as_ref().map(Rows::address);
        Lease {
            offset: address.map_or(0, |it| it.offset),
            generation: address.map_or(0, |it| it.generation),
            now_us: self.context.micros(now),
        }
    }

    fn show_lease(&self, end: Option<Instant>) {
        let end_us = end.map_or(0, |end| self.context.micros(end));
        self.lease.iter().for_each(|rows| rows.set_mark(end_us));
    }

    /// Works out what follows from a change in what a leader knows.
    pub fn settle(&self, state: &mut State, now: Instant) {
        if let Role::Leader(leader) = &mut state.role {
            leader.renew_lease(now);
            self.show_lease(leader.lease_end.filter(|_| leader.is_open));
            leader.advance(&mut state.log, &mut state.commit);
            leader.loads.drain(..).for_each(Waker::wake);
        }
    }

    /// Takes the role that a map which lists it gives it.
    pub fn follow_map(self: &Arc<Self>, copies: &Copies) {
        let (transition, now) = (self.transition.lock(), self.context.now());
        let mut state = self.state.lock();
        let is_new_term = std::mem::replace(&mut state.copies, copies.clone()).term != copies.term;
        state.wake_worker();
        match &mut state.role {
            Role::Follower(follower) if is_new_term => follower.heard_at = now,
            Role::Leader(_) if is_new_term => {
                drop(state);
                return self.take_role(Role::Follower(Follower::new(false, now)));
            }
            Role::Leader(leader) => leader.follow_map(copies, now),
            Role::Follower(_) | Role::Gone(_) => {}
        }
        self.settle(&mut state, now);
        drop((state, transition));
        self.dial();
    }

    /// Gives the copy up, for a `failure` or because the map no longer lists it.
    pub fn end(&self, failure: Option<Error>) {
        let _transition = self.transition.lock();
        let mut state = self.state.lock();
        if matches!(state.role, Role::Gone(_)) {
            return;
        }
        if let Some(error) = &failure {
            tracing::warn!("giving up the copy of shard {}: {error}", self.shard);
            // A copy that its primary has dropped can be too late for its last entries. If it was still needed,
            // the primary counts it.
            let is_late = error.kind() == ErrorKind::Conflict;
            (self.context.counts.failed_copies).fetch_add(u64::from(!is_late), Relaxed);
        }
        // Its clients are to see that it is deposed before its engine refuses them.
        state.copies.term += 1;
        drop(state);
        self.take_role(Role::Gone(failure));
        self.context.host.wake_keeper();
    }

    /// The caller has `transition`.
    fn take_role(&self, role: Role) {
        if matches!(self.state.lock().role, Role::Leader(_)) {
            self.engine.step_down();
        }
        let state = &mut *self.state.lock();
        self.show_lease(None);
        match std::mem::replace(&mut state.role, role) {
            Role::Leader(leader) => {
                (state.taken, state.applied) = (state.log.last(), state.log.last());
                leader.wake_streams();
                (leader.clients.into_values().chain(leader.loads)).for_each(Waker::wake);
            }
            Role::Follower(follower) => follower.stream.into_iter().for_each(|it| it.1.wake()),
            Role::Gone(_) => {}
        }
        state.wake_worker();
    }

    /// Starts to lead, if it still may and has applied all its entries.
    pub fn lead(self: &Arc<Self>) {
        let (transition, now) = (self.transition.lock(), self.context.now());
        let mut state = self.state.lock();
        if !state.may_lead(&self.context) || state.applied < state.log.last() {
            return;
        }
        if state.log.last() > 0 {
            self.context.counts.promotions.fetch_add(1, Relaxed);
        }
        tracing::info!("leading shard {} in term {}", self.shard, state.copies.term);
        let leader = Role::Leader(Leader::new(&state.copies, state.commit, now));
        if let Role::Follower(follower) = std::mem::replace(&mut state.role, leader) {
            follower.stream.into_iter().for_each(|it| it.1.wake());
        }
        drop(state);
        self.engine
            .lead(now + self.context.engine.grace.max(SHORTEST_GRACE));
        let mut state = self.state.lock();
        state.leader().into_iter().for_each(|it| it.is_open = true);
        self.settle(&mut state, now);
        drop((state, transition));
        self.dial();
    }

    /// Starts to connect a leader to the copies that it has no stream to.
    pub fn dial(self: &Arc<Self>) {
        let (mut state, mut streams) = (self.state.lock(), Vec::new());
        let Some(leader) = state.leader() else { return };
        for other in &mut leader.others {
            if matches!(other.link, Link::Down) && !other.has_failed {
                let number = self.context.number();
                other.link = Link::Dialing(number);
                streams.push(Stream::new(self, leader.term, other, number));
            }
        }
        drop(state);
        for stream in streams {
            Dial::stream(&self.context, stream);
        }
    }

    /// Acts on the time, having been awake since `since`. Returns a primary that a follower misses.
    pub fn tick(self: &Arc<Self>, since: Instant, now: Instant) -> Option<MemberId> {
        if let Some(failure) = self.engine.disk_failure() {
            self.end(Some(failure));
        }
        let mut guard = self.state.lock();
        let state = &mut *guard;
        state.wake_worker();
        let had_lease = state.leader().is_some_and(|leader| leader.has_lease(now));
        match &mut state.role {
            Role::Follower(follower) => {
                let is_missed = follower.stream.is_none() && now - follower.heard_at >= crate::TICK;
                return is_missed.then_some(state.copies.primary);
            }
            Role::Leader(leader) => {
                for other in &mut leader.others {
                    if !other.takes_entries() || other.received >= state.log.last() {
                        other.progress_at = now;
                    }
                }
                // Training need not wait for the map to be rid of a copy that is no backup yet.
                if let Some(other) = leader.learner() {
                    other.has_failed = other.is_lost(since, SILENCE, now);
                }
            }
            Role::Gone(_) => return None,
        }
        self.settle(state, now);
        drop(guard);
        self.dial();
        if !had_lease || since == now {
            self.engine.extend_grace(now);
        }
        self.engine.expire(now);
        None
    }
}
