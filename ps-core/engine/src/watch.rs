//! What has changed in a table, for incremental checkpoints and for [followers](crate::feed).
//!
//! A write is noted after it is made, and whoever starts to watch reads the rows after that. So none is missed.

use std::collections::BTreeMap;

use crossbeam::utils::CachePadded;
use parking_lot::{Mutex, MutexGuard};
use sparsewire_checkpoint::RowSet;
use sparsewire_protocol::ClientId;

use crate::changed::Changed;
use crate::contents::Contents;
use crate::feed::{Feed, Log};

/// How many of a table's last saves and loads can be the base of the next save.
const BASES: usize = 4;

/// A checkpoint that a table was equal to, and how its rows' counters then told time.
#[derive(Clone)]
pub(crate) struct Base {
    pub id: String,
    pub step_offset: u32,
    pub now_us: u64,
}

pub(crate) struct Watch {
    shards: Box<[CachePadded<Mutex<Shard>>]>,
    /// The oldest first. It is locked before any shard, as the feeds are.
    bases: Mutex<Vec<Base>>,
    pub feeds: Mutex<BTreeMap<ClientId, Feed>>,
}

#[derive(Default)]
pub(crate) struct Shard {
    /// For each base and each set, what has changed between that base and the next.
    intervals: Vec<[Option<Changed>; 2]>,
    pub logs: Vec<(ClientId, Log)>,
}

impl Shard {
    fn current(&mut self, set: RowSet) -> Option<&mut Changed> {
        self.intervals.last_mut()?[set as usize].as_mut()
    }
}

impl Watch {
    pub fn new(shards: usize) -> Self {
        Self {
            shards: (0..shards).map(|_| CachePadded::default()).collect(),
            bases: Mutex::default(),
            feeds: Mutex::default(),
        }
    }

    pub fn shards(&self) -> impl Iterator<Item = MutexGuard<'_, Shard>> {
        self.shards.iter().map(|shard| shard.lock())
    }

    /// The keys are as they are stored.
    #[inline]
    pub fn note_written(&self, shard: usize, set: RowSet, keys: &[u64]) {
        let mut shard = self.shards[shard].lock();
        shard
            .current(set)
            .into_iter()
            .for_each(|it| it.note_written(keys));
        if set == RowSet::Rows {
            shard
                .logs
                .iter_mut()
                .for_each(|(_, log)| log.note(keys, false));
        }
    }

    pub fn note_removed(&self, shard: usize, set: RowSet, keys: &[u64], is_saving: bool) {
        let mut shard = self.shards[shard].lock();
        shard
            .current(set)
            .into_iter()
            .for_each(|it| it.note_removed(keys, is_saving));
        if set == RowSet::Rows {
            shard
                .logs
                .iter_mut()
                .for_each(|(_, log)| log.note(keys, true));
        }
    }

    /// All of a shard's rows were written.
    pub fn note_swept(&self, shard: usize) {
        let mut shard = self.shards[shard].lock();
        shard
            .current(RowSet::Rows)
            .into_iter()
            .for_each(Changed::note_all);
        shard
            .logs
            .iter_mut()
            .for_each(|(_, log)| log.give_up(false));
    }

    /// The table's rows were cleared or replaced.
    pub fn note_replaced(&self) {
        let mut bases = self.bases.lock();
        bases.clear();
        for mut shard in self.shards() {
            shard.intervals.clear();
            shard.logs.iter_mut().for_each(|(_, log)| log.give_up(true));
        }
    }

    /// Starts to note what changes from `base` on. The base that is `in_use` stays one. Nothing writes meanwhile.
    pub fn begin(&self, base: Base, contents: &Contents, in_use: Option<&str>) {
        let mut bases = self.bases.lock();
        let keeps_first = bases
            .first()
            .is_some_and(|first| Some(&*first.id) == in_use);
        let forgotten = (bases.len() == BASES).then_some(usize::from(keeps_first));
        forgotten.inspect(|&at| _ = bases.remove(at));
        bases.push(base);
        for mut shard in self.shards() {
            if let Some(at) = forgotten {
                let interval = shard.intervals.remove(at);
                let earlier = shard.intervals[..at].iter_mut().flatten().flatten();
                earlier
                    .zip(interval.iter().flatten())
                    .for_each(|(own, other)| own.add(other));
            }
            let sets = [RowSet::Rows, RowSet::Candidates];
            shard
                .intervals
                .push(sets.map(|set| contents.set(set).map(|rows| Changed::new(rows))));
        }
    }

    /// What has changed in each shard's `set`, from the base of this id to the latest one.
    pub fn since(&self, id: &str, set: RowSet) -> Option<(Base, Vec<Changed>)> {
        let bases = self.bases.lock();
        let at = bases.iter().rposition(|base| base.id == id)?;
        let union = |shard: MutexGuard<'_, Shard>| {
            let mut intervals = shard.intervals[at..bases.len() - 1]
                .iter()
                .flat_map(|it| &it[set as usize]);
            let mut union = intervals.next()?.clone();
            intervals.for_each(|other| union.add(other));
            (!union.is_all()).then_some(union)
        };
        Some((
            bases[at].clone(),
            self.shards().map(union).collect::<Option<_>>()?,
        ))
    }

    /// The keys that were removed since the latest base.
    pub fn removed_lately(&self, set: RowSet) -> Vec<u64> {
        let removed =
            |mut shard: MutexGuard<'_, Shard>| shard.current(set).map(|it| it.removed.clone());
        self.shards().filter_map(removed).flatten().collect()
    }

    pub fn forget_follower(&self, client: ClientId) {
        if self.feeds.lock().remove(&client).is_some() {
            self.shards()
                .for_each(|mut shard| shard.logs.retain(|(own, _)| *own != client));
        }
    }
}
