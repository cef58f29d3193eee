//! A Sparsewire server's logic, as a state machine: requests and the time in, replies out.
//!
//! The engine touches no socket, reads no clock, starts no thread, draws no random number and opens
//! no file. Its driver gives it frames, tells it the time, steps its [`Task`]s, and lends it a
//! [`Pool`] of memory and a checkpoint [`Directory`](sparsewire_checkpoint::Directory). Any number of
//! threads may drive it, each with a [`Workspace`] of its own and a [`Peer`] for each connection. One
//! thread is enough.
//!
//! Locks are taken in this order: a replica's turn, a session, the catalog, a shard or a table's rounds, the roster.
//! Requests share the catalog's, and only a change takes it alone.

mod apply;
mod catalog;
mod change;
mod changed;
mod config;
mod contents;
mod control;
mod copy;
mod evict;
mod feed;
mod freeze;
pub mod fuzz;
mod journal;
mod lane;
mod layer;
mod load;
mod local;
mod lock;
mod mirror;
mod peer;
mod read;
mod replay;
mod request;
mod roster;
mod rounds;
mod save;
mod sessions;
mod shard;
mod shrink;
mod snapshot;
mod state;
mod successor;
mod sum;
mod table;
mod task;
mod update;
mod warm;
mod watch;
mod write;

use std::sync::Arc;
use std::time::Instant;

use sparsewire_protocol::{ChangeId, Error, Place, Result, ServerStats};
use sparsewire_store::Pool;

pub use self::config::{CommandHandler, EngineConfig, Host};
pub use self::copy::{Pass, Stepped};
use self::journal::Event;
pub use self::local::LocalEngine;
pub use self::mirror::{Mirror, TableCopy};
pub use self::peer::{Flow, Peer, Workspace, decode_control};
pub use self::replay::Replayer;
pub use self::request::{Outbox, send, send_error};
pub use self::save::CheckpointStatus;
use self::state::State;
pub use self::task::{Task, pause};

/// One server's tables, workers and clients. Clones are handles to the same engine.
#[derive(Clone)]
pub struct Engine(Arc<State>);

impl Engine {
    /// An engine with no tables. `seed` must differ from that of every other engine.
    pub fn new(
        config: EngineConfig,
        pool: Arc<Pool>,
        host: Arc<dyn Host>,
        seed: u64,
    ) -> Result<Self> {
        State::new(config, pool, host, seed, None).map(Self)
    }

    /// One copy of the cluster's shard at `place`, which is empty and follows. All copies have one `seed`.
    pub fn replica(
        config: EngineConfig,
        pool: Arc<Pool>,
        host: Arc<dyn Host>,
        seed: u64,
        place: Place,
    ) -> Result<Self> {
        let config = EngineConfig {
            shards: 1,
            ..config
        };
        State::new(config, pool, host, seed, Some(place)).map(Self)
    }

    /// Makes a replica execute requests, and [record](Host::record) what they do. Clients that have not
    /// resumed by `deadline` count as dead.
    pub fn lead(&self, deadline: Instant) {
        let (state, _turn) = (&self.0, self.0.turn());
        state.journal.iter().for_each(|it| it.set_leading(true));
        replay::enter_term(state);
        for rank in state.sessions.detach_all(deadline) {
            state.roster.write().set_cut_off(rank, true);
        }
        state.record(|| Event::Term, &[]);
    }

    /// Makes it follow again. It records nothing more, and is equal to a copy that has replayed all so far.
    pub fn step_down(&self) {
        let _turn = self.0.turn();
        self.0.journal.iter().for_each(|it| it.set_leading(false));
        lock::stop_work(&self.0);
    }

    /// Gives clients whose connections have broken their whole grace period from `now`, since it may have
    /// been this server that was cut off.
    pub fn extend_grace(&self, now: Instant) {
        self.0.sessions.postpone(now + self.0.config.grace);
    }

    /// A count that rises while a replica prepares a change as its leader has.
    pub fn work_done(&self) -> u64 {
        self.0.journal.as_ref().map_or(0, |it| it.progress.done())
    }

    /// Whether a change is past its lock, and would have to start again under another leader.
    pub fn is_changing(&self) -> bool {
        self.0.changes.is_begun()
    }

    /// Why a table is of no further use here, if the disk has failed it. Another copy may be whole.
    pub fn disk_failure(&self) -> Option<Error> {
        let catalog = self
            .0
            .catalog
            .try_read()
            .filter(|_| self.0.pool.is_spilling())?;
        catalog.tables().find_map(|table| table.check_disk().err())
    }

    /// The settings that it was made with.
    pub fn config(&self) -> &EngineConfig {
        &self.0.config
    }

    /// The server's place in its list, once a client has fixed it.
    pub fn place(&self) -> Option<Place> {
        self.0.place.get().copied()
    }

    /// Gives up the clients whose grace period is over, and a change whose lease is, and starts to drop rows
    /// that have expired. Returns when it next has to be called, unless a connection ends or a change is made
    /// before that.
    pub fn expire(&self, now: Instant) -> Option<Instant> {
        // A replica's long request must not keep the caller from its other deadlines.
        if self.0.journal.as_ref().is_some_and(|it| it.is_busy()) {
            return Some(now);
        }
        let _turn = self.0.turn_in(self.0.term()).ok()?;
        let (overdue, next) = self.0.sessions.take_overdue(now);
        for attachment in overdue {
            if let Some(mut session) = attachment.lock() {
                if let Some(rank) = session.rank {
                    tracing::warn!("rank {rank} is gone without a goodbye, and counts as dead");
                }
                control::end_session(&self.0, &mut session, roster::Presence::Dead);
                self.0.record(|| Event::Died(session.client), &[]);
            }
        }
        let others = [
            lock::expire(&self.0, now),
            evict::start_expiry(&self.0, now),
        ];
        next.into_iter().chain(others.into_iter().flatten()).min()
    }

    /// Works on a round that another thread is applying, after [`Host::ask_for_help`].
    #[inline]
    pub fn help(&self) {
        if self.0.helpers.has_work() {
            apply::help(&self.0);
        }
    }

    /// A change whose outcome this server needs [a client](Peer::ask_for_outcome) to find out.
    pub fn change_in_doubt(&self) -> Option<ChangeId> {
        self.0.changes.in_doubt()
    }

    /// Refuses saves and loads from now on. Those that have begun go on.
    pub fn close_checkpoints(&self) {
        self.0.checkpoints.close();
    }

    /// What saves and loads are doing.
    pub fn checkpoint_status(&self) -> CheckpointStatus {
        save::status(&self.0)
    }

    /// Once every worker is gone, whether they all left cleanly.
    pub fn job_outcome(&self) -> Option<Result<()>> {
        self.0.roster.read().outcome()
    }

    /// The server's state, with all tables and what its [`Host`] adds.
    pub fn stats(&self) -> ServerStats {
        self.0.report()
    }

    /// The same, without what its [`Host`] adds.
    pub fn own_stats(&self) -> ServerStats {
        self.0.own_stats()
    }

    /// How often rounds and barriers have looked at a worker. Beside [`Workspace::attempts`], this is
    /// the work that grows with the size of a job.
    pub fn workers_visited(&self) -> u64 {
        let catalog = self.0.catalog.read();
        let rounds = catalog
            .tables()
            .filter_map(|table| Some(table.rounds()?.visits()));
        rounds.sum::<u64>() + self.0.roster.read().visits()
    }
}
