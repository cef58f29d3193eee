//! Applies a table's closed rounds, on all serving threads.
//!
//! A round has two phases: every shard sums its gradients and reserves its rows, and only if all of
//! them can, every shard takes its step. The thread that closed the round offers each phase's shards
//! to the others, works on them itself, and then waits only for those that are under way.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};

use parking_lot::{Condvar, Mutex};
use sparsewire_checkpoint::RowSet;
use sparsewire_protocol::finite::check_finite;
use sparsewire_protocol::{Reduce, Result, TableId};
use sparsewire_store::optim::vector;

use crate::catalog::Catalog;
use crate::lane::Share;
use crate::lock::Work;
use crate::rounds::ClosedRound;
use crate::shard::ShardKeys;
use crate::state::State;
use crate::sum::Sum;
use crate::table::Table;
use crate::task::{Task, pause, unless_it_panics};
use crate::update::{Count, Settings, ShardWrite, Update, sweeps};

/// A round of fewer values takes less time than waking another thread does.
const SHARED_VALUES: usize = 1 << 14;
const ROUNDS_A_TURN: usize = 8;

/// One shard's part of a round. Its memory is reused from round to round.
#[derive(Default)]
struct ShardRound {
    /// In order of rank.
    shares: Vec<Share>,
    /// The total is in the first share if all have the same keys, and else here.
    sum: Sum,
    is_in_place: bool,
    write: ShardWrite,
}

type ShardRounds = Arc<[Mutex<ShardRound>]>;

enum Phase {
    Reserve(Settings),
    Step(Update),
}

/// One phase of one round.
struct Job {
    table: TableId,
    phase: Phase,
    shards: ShardRounds,
    /// The first shard that no thread has taken.
    next: AtomicUsize,
    /// What became of each shard that is done.
    results: Mutex<Vec<(usize, Result<()>)>>,
    is_done: Condvar,
}

/// The phases that other threads can help with, and memory for rounds.
#[derive(Default)]
pub(crate) struct Helpers {
    has_work: AtomicBool,
    jobs: Mutex<Vec<Arc<Job>>>,
    spare: Mutex<Vec<ShardRounds>>,
    /// How many rounds have used that memory.
    rounds: AtomicU64,
}

impl Helpers {
    #[inline]
    pub fn has_work(&self) -> bool {
        self.has_work.load(SeqCst)
    }

    fn offer(&self, job: &Arc<Job>) {
        let mut jobs = self.jobs.lock();
        jobs.push(job.clone());
        self.has_work.store(true, SeqCst);
    }

    fn withdraw(&self, job: &Arc<Job>) {
        let mut jobs = self.jobs.lock();
        jobs.retain(|other| !Arc::ptr_eq(other, job));
        self.has_work.store(!jobs.is_empty(), SeqCst);
    }

    pub fn rounds(&self) -> u64 {
        self.rounds.load(SeqCst)
    }

    /// Gives back the memory that large rounds took.
    pub fn trim(&self) {
        let spare = std::mem::take(&mut *self.spare.lock());
        drop(spare);
    }
}

/// Applies up to [`ROUNDS_A_TURN`] of the rounds that a table has complete. Returns whether there may be
/// more, or the table's failure.
fn take_turn(state: &State, catalog: &Catalog, table: &Table) -> Result<bool> {
    let Some(mut rounds) = table.rounds() else {
        return Ok(false);
    };
    for _ in 0..ROUNDS_A_TURN {
        let Some(mut closed) = rounds.take(&state.roster.read()) else {
            return rounds.check().map(|()| false);
        };
        drop(rounds);
        let result = unless_it_panics(|| apply(state, catalog, table, &mut closed));
        rounds = table.rounds().expect("it is synchronous");
        rounds.finish(closed, result);
        // A save whose copies have filled their room holds the table until it ends.
        let is_full = std::cell::Cell::new(false);
        let choose = || {
            is_full.set(table.waits_for_save());
            Vec::from_iter(is_full.get().then_some(1))
        };
        state.agreed_list(choose, |_| is_full.set(true));
        if is_full.get() {
            rounds.hold();
        }
    }
    Ok(true)
}

/// Sees to it that the rounds that a table has complete are applied. Returns its failure, if it has one.
pub(crate) fn advance(state: &State, catalog: &Catalog, table: &Table) -> Result<()> {
    // Other threads can close rounds as fast as this one applies them, and it has its own work to do.
    while take_turn(state, catalog, table)? {
        if state.is_replica() {
            // No other thread closes any, and all copies must apply them at the same entry.
            continue;
        }
        let (theirs, id) = (state.this.upgrade().expect("it is in use"), table.id);
        let goes_on = move || {
            let catalog = theirs.catalog.read();
            catalog
                .get(id)
                .and_then(|table| take_turn(&theirs, &catalog, table))
                .unwrap_or(false)
        };
        let task = Task::new(async move {
            while goes_on() {
                pause().await;
            }
        });
        if state.host.spawn(task).is_ok() {
            break;
        }
    }
    Ok(())
}

/// The same for every table, after a change of the workers that rounds wait for.
pub(crate) fn advance_all(state: &State) {
    let catalog = state.catalog.read();
    // A table that has failed says so to whoever uses it.
    catalog
        .tables()
        .for_each(|table| _ = advance(state, &catalog, table));
}

/// Brings held tables to the rounds that another server has applied. Returns the first that cannot.
pub(crate) fn catch_up(work: &Work, targets: &[(TableId, u64)]) -> Result<()> {
    if targets.is_empty() {
        return Ok(());
    }
    let (state, catalog) = (&*work.state, work.state.catalog.read());
    work.check()?;
    for &(id, number) in targets {
        let Some((table, mut rounds)) = catalog
            .get(id)
            .ok()
            .and_then(|table| Some((table, table.rounds()?)))
        else {
            continue;
        };
        rounds.catch_up(number, &state.roster.read());
        drop(rounds);
        while take_turn(state, &catalog, table).unwrap_or(false) {}
    }
    drop(catalog);
    // Another thread may have taken one of those rounds, and has the catalog until it is applied.
    let (catalog, mut result) = (state.catalog.write(), Ok(()));
    work.check()?;
    for &(id, number) in targets {
        if let Some(mut rounds) = catalog.get(id).ok().and_then(Table::rounds)
            && !rounds.has_applied(number)
        {
            rounds.fail(sparsewire_checkpoint::failure(
                "a round's pushes are missing",
            ));
            result = result.and(rounds.check());
        }
    }
    result.map_err(|cause| cause.context("the servers are at different rounds"))
}

fn apply(state: &State, catalog: &Catalog, table: &Table, closed: &mut ClosedRound) -> Result<()> {
    let pushes = &mut closed.pushes;
    if !pushes.iter().any(|(_, push)| push.has_gradient) {
        return Ok(());
    }
    let settings = catalog.settings(
        table,
        closed.step,
        pushes.iter().find_map(|(_, push)| push.lr),
    )?;
    state.helpers.rounds.fetch_add(1, SeqCst);
    let spare = state.helpers.spare.lock().pop();
    let shards = spare.unwrap_or_else(|| {
        (0..state.shards.count())
            .map(|_| Mutex::default())
            .collect()
    });
    let mut values = 0;
    for (shard, round) in shards.iter().enumerate() {
        let shares = pushes
            .iter_mut()
            .map(|(_, push)| std::mem::take(&mut push.shares[shard]));
        round
            .lock()
            .shares
            .extend(shares.inspect(|share| values += share.grads.len()));
    }
    let is_shared = shards.len() > 1 && (values >= SHARED_VALUES || sweeps(table, &settings));
    let run = |phase| run(state, table, &shards, phase, is_shared);
    let result = state
        .fallible(|| {
            table
                .check_present()
                .and_then(|()| run(Phase::Reserve(settings.clone())))
        })
        .and_then(|()| {
            let update = Update::begin(state, table, settings, Count::Whole);
            if let Some(frozen) = table.freezer.as_ref().and_then(|it| it.set(RowSet::Rows))
                && update.sweeps(table)
            {
                frozen.keep_all();
            }
            run(Phase::Step(update.clone()))?;
            update.end(state, table)
        });
    for (shard, round) in shards.iter().enumerate() {
        let round = &mut *round.lock();
        round.write.cancel();
        for ((_, push), share) in pushes.iter_mut().zip(round.shares.drain(..)) {
            push.shares[shard] = share;
        }
    }
    if result.is_ok() {
        state.helpers.spare.lock().push(shards);
    }
    result
}

/// Takes every shard through a phase, and returns the lowest one's error.
fn run(
    state: &State,
    table: &Table,
    shards: &ShardRounds,
    phase: Phase,
    is_shared: bool,
) -> Result<()> {
    if !is_shared {
        return (0..shards.len())
            .try_for_each(|shard| shards[shard].lock().run(state, table, shard, &phase));
    }
    let job = Arc::new(Job {
        table: table.id,
        phase,
        shards: shards.clone(),
        next: AtomicUsize::new(0),
        results: Mutex::default(),
        is_done: Condvar::new(),
    });
    state.helpers.offer(&job);
    state.host.ask_for_help();
    job.work(state, table);
    let mut results = job.results.lock();
    job.is_done
        .wait_while(&mut results, |results| results.len() < shards.len());
    results.sort_by_key(|(shard, _)| *shard);
    results.drain(..).try_for_each(|(_, result)| result)
}

/// Works on the phases that are on offer.
pub(crate) fn help(state: &State) {
    // Before any shard is taken: behind a change, this waits for the round's own thread.
    let catalog = state.catalog.read();
    loop {
        let Some(job) = state.helpers.jobs.lock().first().cloned() else {
            return;
        };
        job.work(
            state,
            catalog
                .get(job.table)
                .expect("the round's thread has the catalog too"),
        );
    }
}

impl Job {
    fn work(self: &Arc<Self>, state: &State, table: &Table) {
        loop {
            let shard = self.next.fetch_add(1, SeqCst);
            let Some(round) = self.shards.get(shard) else {
                return state.helpers.withdraw(self);
            };
            let result = unless_it_panics(|| round.lock().run(state, table, shard, &self.phase));
            let mut results = self.results.lock();
            results.push((shard, result));
            if results.len() == self.shards.len() {
                self.is_done.notify_one();
            }
        }
    }
}

impl ShardRound {
    fn run(&mut self, state: &State, table: &Table, shard: usize, phase: &Phase) -> Result<()> {
        match phase {
            Phase::Reserve(settings) => self.reserve(table, settings, shard),
            Phase::Step(update) => {
                let first = &self.shares[0];
                let (keys, grads) = if self.is_in_place {
                    (&first.keys[..], &first.grads[..])
                } else {
                    self.sum.get()
                };
                if !keys.is_empty() || update.sweeps(table) {
                    table.keep_for_save(keys);
                    self.write.push(
                        table,
                        ShardKeys::whole(keys),
                        grads,
                        update,
                        &state.shards.lock(shard),
                    );
                }
                Ok(())
            }
        }
    }

    /// Sums the shares in their order, and reserves the rows of the total.
    fn reserve(&mut self, table: &Table, settings: &Settings, shard: usize) -> Result<()> {
        let (workers, shares) = (self.shares.len(), &mut self.shares[..]);
        // A dense tensor's pushes all list the same keys.
        self.is_in_place = shares.iter().all(|share| *share.keys == *shares[0].keys);
        let (keys, grads) = if self.is_in_place {
            let (first, rest) = shares.split_first_mut().expect("a round has a push");
            rest.iter()
                .for_each(|share| vector::add(&mut first.grads, &share.grads));
            (&first.keys[..], &mut first.grads[..])
        } else {
            self.sum
                .reset(shares.iter().map(|share| share.keys.len()).sum(), table.dim)?;
            shares
                .iter()
                .for_each(|share| self.sum.add_rows(&share.keys, &share.grads));
            self.sum.get_mut()
        };
        if workers > 1 {
            check_finite(&table.spec.name, keys, grads)
                .map_err(|error| error.context("the round's sum overflowed"))?;
            if table.spec.options.reduce == Reduce::Mean {
                vector::divide(grads, workers as f32);
            }
        }
        self.write.reserve_push(table, settings, keys, shard)
    }
}
