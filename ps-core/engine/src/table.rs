//! One server's share of a table: its definition, its contents and its counts.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed, Ordering::SeqCst};

use parking_lot::{Mutex, MutexGuard, RwLock};
use serde::{Deserialize, Serialize};
use sparsewire_checkpoint::RowSet;
use sparsewire_protocol::finite::check_within;
use sparsewire_protocol::{
    ClientId, Error, ErrorKind, HeldTable, Opened, Place, Placement, Rank, Result, Section,
    TableId, TableSpec, TableStats,
};
use sparsewire_store::optim::Optimizer;
use sparsewire_store::{Rounding, TierStats};

use crate::contents::Contents;
use crate::evict::Eviction;
use crate::freeze::Freezer;
use crate::roster::Roster;
use crate::rounds::Rounds;
use crate::shard::Writing;
use crate::state::State;
use crate::task::Waiters;
use crate::watch::Watch;

/// The mark that sends mapped readers of a failed table to the server, which says why.
const FAILED: u64 = 1;

/// Who sets a dense tensor's first value.
#[derive(Default, Serialize, Deserialize)]
pub(crate) enum Claim {
    #[default]
    Free,
    Held {
        client: ClientId,
        rank: Option<Rank>,
        #[serde(skip)]
        waiters: Waiters,
    },
    Done,
}

impl Claim {
    pub fn held_by(client: ClientId, rank: Option<Rank>) -> Self {
        Self::Held {
            client,
            rank,
            waiters: Waiters::default(),
        }
    }
}

pub(crate) struct Table {
    pub id: TableId,
    /// The definition, with its own optimizer as it is now.
    pub spec: TableSpec,
    /// Its own optimizer at creation. A worker that joins late opens the table with this one.
    pub created_with: Option<Optimizer>,
    pub place: Place,
    pub placement: Placement,
    pub dim: usize,
    pub contents: Contents,
    /// The copy that another kind of optimizer will take over. Every write goes there too.
    pub successor: Option<Contents>,
    pub watch: Arc<Watch>,
    /// While it is being saved.
    pub freezer: Option<Arc<Freezer>>,
    /// The number of the load that its rows began with, or 0.
    pub loaded: u32,
    /// Whether it is a follower's.
    pub is_copy: bool,
    /// Rounds, or pushes that visited every server, applied under the current optimizer state.
    pub updates: AtomicU64,
    /// Pushes that left some servers out, and that this one counts for all.
    pub partial_updates: AtomicU64,
    /// Added to the global step, this gives the clock that rows are stamped by. A load moves the
    /// global step, and must make no row look more or less idle than it is.
    pub step_offset: u32,
    pub claim: Mutex<Claim>,
    pub eviction: Option<Box<Eviction>>,
    used: AtomicBool,
    /// Whether all its rows have their initial values.
    is_pristine: AtomicBool,
    /// With admission, the writes that have ended, by shard.
    writes: Box<[AtomicU64]>,
    rounds: Option<Mutex<Rounds>>,
}

/// A table's rounds. If they have failed by the time that it is dropped, mapped readers are told.
pub(crate) struct RoundsGuard<'a> {
    rounds: MutexGuard<'a, Rounds>,
    table: &'a Table,
}

impl Deref for RoundsGuard<'_> {
    type Target = Rounds;

    fn deref(&self) -> &Rounds {
        &self.rounds
    }
}

impl DerefMut for RoundsGuard<'_> {
    fn deref_mut(&mut self) -> &mut Rounds {
        &mut self.rounds
    }
}

impl Drop for RoundsGuard<'_> {
    fn drop(&mut self) {
        if self.rounds.failure().is_some() {
            self.table.contents.rows.set_mark(FAILED);
        }
    }
}

impl Table {
    /// A table whose rounds, if it has any, start in `generation`.
    pub fn new(
        state: &State,
        id: TableId,
        spec: TableSpec,
        contents: Contents,
        generation: u64,
    ) -> Result<Self> {
        let place = state.place()?;
        let eviction = || Box::new(Eviction::new(state.agreed(state.host.date_ms())));
        let rounds = || Mutex::new(Rounds::new(&spec.name, place.map.servers == 1, generation));
        let counted = contents
            .candidates
            .as_ref()
            .map_or(0, |candidates| candidates.shards());
        Ok(Self {
            id,
            writes: (0..counted).map(|_| AtomicU64::new(0)).collect(),
            created_with: spec.options.optimizer.clone(),
            place,
            placement: Placement::new(&spec, place.map.servers),
            dim: spec.kind.row_len(),
            watch: Watch::new(state.shards.count()).into(),
            freezer: None,
            loaded: 0,
            is_copy: state.config.is_follower,
            contents,
            successor: None,
            updates: AtomicU64::new(0),
            partial_updates: AtomicU64::new(0),
            step_offset: 0,
            claim: Mutex::default(),
            used: AtomicBool::new(false),
            is_pristine: AtomicBool::new(true),
            eviction: spec.options.evicts().then(eviction),
            rounds: spec.is_sync().then(rounds),
            spec,
        })
    }

    pub fn is_sync(&self) -> bool {
        self.rounds.is_some()
    }

    /// Locks its rounds, if it is synchronous.
    pub fn rounds(&self) -> Option<RoundsGuard<'_>> {
        Some(RoundsGuard {
            rounds: self.rounds.as_ref()?.lock(),
            table: self,
        })
    }

    /// Whether a push has to come here even if it has no keys for this server. A dense tensor's pieces
    /// count their own steps.
    pub fn needs_every_push(&self) -> bool {
        let rule = &self.contents.rule;
        !self.spec.kind.is_dense() && (rule.counts_steps() || rule.steps_untouched_rows())
    }

    /// Whether it has been written to.
    pub fn is_used(&self) -> bool {
        self.used.load(Relaxed)
    }

    pub fn is_pristine(&self) -> bool {
        self.is_pristine.load(Relaxed)
    }

    pub fn note_use(&self) {
        if self.is_pristine() {
            self.count_as_used();
            self.is_pristine.store(false, Relaxed);
        }
    }

    /// Makes a server that lacks the table one that has lost it.
    pub fn count_as_used(&self) {
        self.used.store(true, Relaxed);
    }

    /// Removes keys of the shard that is held.
    pub fn remove(&self, set: RowSet, keys: &[u64], writing: &Writing<'_>) -> u64 {
        self.keep_for_save(keys);
        // A key that was admitted during a save can be a candidate and a row at once.
        if let (Some(successor), RowSet::Rows) = (&self.successor, set) {
            successor.rows.remove(keys);
        }
        let removed = self.contents.set(set).map_or(0, |rows| rows.remove(keys));
        if removed > 0 {
            self.watch
                .note_removed(writing.shard, set, keys, self.freezer.is_some());
        }
        self.note_write(writing.shard);
        removed
    }

    /// Precedes a write to keys, or their removal.
    #[inline]
    pub fn keep_for_save(&self, keys: &[u64]) {
        for frozen in self.freezer.iter().flat_map(|it| it.sets()) {
            frozen.keep(self.placement.stored(keys, &mut Vec::new()));
        }
    }

    /// Whether a save has no room for more copies of its rows.
    pub fn waits_for_save(&self) -> bool {
        self.freezer.as_ref().is_some_and(|it| it.is_full())
    }

    /// Puts its name before an error of its rows.
    pub fn blame(&self, error: impl Into<Error>) -> Error {
        error
            .into()
            .context(format_args!("table {:?}", self.spec.name))
    }

    /// Fails if the disk has left a write half done.
    #[inline]
    pub fn check_disk(&self) -> Result<()> {
        let mut sets = self
            .contents
            .sets()
            .chain(self.successor.iter().map(|it| &it.rows));
        sets.try_for_each(|rows| rows.check())
            .map_err(|error| self.blame(error))
    }

    /// Fails if it has no rows to serve.
    #[inline]
    pub fn check_present(&self) -> Result<()> {
        if self.contents.is_vacant {
            let message = "its memory has gone to a load that has not succeeded yet. If that has failed, load or clear it";
            return Err(self.blame(Error::new(ErrorKind::Conflict, message)));
        }
        Ok(())
    }

    /// Changes whenever a shard's counts for admission may have.
    pub fn writes(&self, shard: usize) -> u64 {
        self.writes[shard].load(SeqCst)
    }

    /// Ends a write. The caller still has the shard.
    #[inline]
    pub fn note_write(&self, shard: usize) {
        self.writes
            .get(shard)
            .inspect(|writes| _ = writes.fetch_add(1, SeqCst));
    }

    /// Forgets that it was written to or initialised.
    pub fn forget_use(&mut self) {
        (self.updates, self.partial_updates, self.used, self.claim) = Default::default();
        self.is_pristine = true.into();
    }

    /// What a client is told of the table.
    pub fn describe(&self) -> Opened {
        Opened {
            table: self.id,
            spec: self.spec.clone(),
            used: self.is_used(),
            is_copy: self.is_copy,
            max_gradient: self.contents.max_gradient,
            needs_every_push: self.needs_every_push(),
            round: self.rounds().map(|rounds| rounds.open()),
        }
    }

    /// Keeps it from applying rounds, and says where it stands. No request is running.
    pub fn hold(&mut self) -> HeldTable {
        let mut rounds = self.rounds();
        HeldTable {
            name: self.spec.name.clone(),
            id: self.id,
            used: self.is_used(),
            round: rounds.as_mut().map(|rounds| rounds.hold()),
            generation: rounds.as_ref().map_or(0, |rounds| rounds.open().generation),
            failed: rounds.is_some_and(|rounds| rounds.failure().is_some()),
            partial_updates: self.partial_updates.load(Relaxed),
        }
    }

    /// Swaps in other rows, which sends mapped readers back to the server for the new address.
    pub fn replace_contents(&mut self, contents: Contents) -> Contents {
        let old = std::mem::replace(&mut self.contents, contents);
        drop(self.rounds());
        if !Arc::ptr_eq(&old.rows, &self.contents.rows) {
            old.rows.retire();
            self.watch.note_replaced();
        }
        old
    }

    /// Takes the place of `live`, whose rounds go on.
    pub fn succeed(&mut self, live: &mut Self) {
        self.rounds = live.rounds.take();
        drop(self.rounds());
        live.contents.rows.retire();
    }

    /// See [`Rounds::restart`].
    pub fn restart(&mut self, generation: u64, has_failed: bool) {
        if let Some(mut rounds) = self.rounds() {
            rounds.restart(generation, has_failed);
            if rounds.failure().is_none() {
                self.contents.rows.set_mark(0);
            }
        }
    }

    /// Ends `client`'s claim, if it holds one.
    pub fn end_claim(&self, client: ClientId, next: Claim) {
        let mut claim = self.claim.lock();
        if matches!(*claim, Claim::Held { client: holder, .. } if holder == client) {
            *claim = next;
        }
    }

    /// Its definition, with the optimizer that it was created with.
    pub fn as_created(&self) -> TableSpec {
        let mut spec = self.spec.clone();
        spec.options.optimizer = self.created_with.clone();
        spec
    }

    /// What a row that is written at this global step is stamped with.
    pub fn stamp(&self, step: u64) -> u32 {
        (step as u32).wrapping_add(self.step_offset)
    }

    #[inline]
    pub fn shard_of(&self, key: u64) -> usize {
        self.contents.rows.shard_of(self.placement.stored_key(key))
    }

    /// Refuses gradients that are not finite, or that the rule would overflow on.
    pub fn check_gradients(&self, keys: &[u64], grads: &[f32]) -> Result<()> {
        check_within(&self.spec.name, keys, grads, self.contents.max_gradient)
    }

    /// Refuses a section whose map, row length or keys do not belong here.
    pub fn check(&self, section: &Section<'_>) -> Result<()> {
        let (name, target, epoch) = (&self.spec.name, section.target, self.place.map.epoch);
        if target.epoch != epoch {
            let message = format!(
                "its map has epoch {epoch}, and the request was routed by that of epoch {}",
                target.epoch
            );
            return Err(Error::new(ErrorKind::WrongServerList, message));
        }
        if target.dim != self.dim {
            return Err(Error::invalid(format!(
                "table {name:?} has rows of {} values, not {}",
                self.dim, target.dim
            )));
        }
        self.check_present()?;
        self.placement.check_range(name, section.keys)?;
        let is_foreign = |&&key: &&u64| self.placement.server_of(key) != self.place.server;
        if self.placement.servers() > 1
            && let Some(key) = section.keys.iter().find(is_foreign)
        {
            return Err(Error::protocol(format!(
                "key {key} of table {name:?} belongs on another server"
            )));
        }
        Ok(())
    }

    /// Refuses an operation that makes sense only where rows come and go.
    pub fn require_sparse(&self, verb: &str) -> Result<()> {
        match self.spec.kind.fixed_rows() {
            None => Ok(()),
            Some(_) => Err(Error::invalid(format!(
                "cannot {verb} table {:?}, whose rows are fixed",
                self.spec.name
            ))),
        }
    }

    /// Writes a row of `out` for each key.
    pub fn read(
        &self,
        keys: &[u64],
        zeros: bool,
        out: &mut [f32],
        scratch: &mut Vec<u64>,
    ) -> Result<()> {
        let (init, stored) = (
            &self.spec.options.init,
            self.placement.stored(keys, scratch),
        );
        let fill = |i: usize, row: &mut [f32]| {
            if zeros {
                row.fill(0.0)
            } else {
                init.fill(keys[i], row)
            }
        };
        self.contents
            .rows
            .read(stored, out, fill)
            .map_err(|error| self.blame(error))
    }

    /// The same, in the table's own type.
    pub fn read_words(
        &self,
        keys: &[u64],
        zeros: bool,
        out: &mut [f32],
        scratch: &mut Vec<u64>,
    ) -> Result<()> {
        let (options, mut values) = (&self.spec.options, Vec::new());
        let fill = |i: usize, words: &mut [f32]| {
            values.resize(self.dim, 0.0);
            if !zeros {
                options.init.fill(keys[i], &mut values);
            }
            options.dtype.encode(&values, words, Rounding::NEAREST);
        };
        let stored = self.placement.stored(keys, scratch);
        self.contents
            .rows
            .read_words(stored, out, fill)
            .map_err(|error| self.blame(error))
    }

    pub fn stats(&self, roster: &RwLock<Roster>) -> TableStats {
        let Contents {
            rows, candidates, ..
        } = &self.contents;
        let mut stats = TableStats::default();
        stats.name = self.spec.name.clone();
        (stats.rows, stats.bytes, stats.state_len) =
            (rows.len(), rows.bytes(), rows.layout().state_len);
        if let Some(candidates) = candidates {
            stats.candidates = candidates.len();
            stats.bytes += candidates.bytes();
        }
        stats.disk_rows = rows.tier_stats().rows;
        stats.disk_bytes = self.contents.sets().map(|it| it.tier_stats().bytes).sum();
        let TierStats {
            lookups,
            reads,
            writes,
            ..
        } = rows.tier_stats();
        (stats.lookups, stats.disk_reads, stats.disk_writes) = (lookups, reads, writes);
        stats.evictions = self
            .eviction
            .as_ref()
            .map_or(0, |it| it.evicted.load(Relaxed));
        stats.partial_updates = self.partial_updates.load(Relaxed);
        stats.updates = self.updates.load(Relaxed) + stats.partial_updates;
        if let Some(rounds) = self.rounds() {
            stats.waiting_for = rounds.lacks(&roster.read()).map(|rank| rank.0).collect();
            stats.failure = rounds.failure().map(Error::to_string);
        }
        if let Err(error) = self.check_disk().and(self.check_present()) {
            stats.failure = Some(error.to_string());
        }
        stats
    }
}
