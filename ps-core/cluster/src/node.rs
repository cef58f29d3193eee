//! One server of a cluster: it holds the copies that the latest map gives it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sparsewire_engine::EngineConfig;
use sparsewire_protocol::limits::MAX_WORKERS;
use sparsewire_protocol::{ClusterMap, Comparison, Error, Health, MemberId, Result, ServerId};
use sparsewire_store::Pool;

use crate::context::{Context, Counts};
use crate::leader::Check;
use crate::membership::Membership;
use crate::replica::Replica;
use crate::{Dial, Host, Settings, TICK};

/// How often a server that is away is looked for.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);

/// A cluster's server. Clones are handles to the same one.
#[derive(Clone)]
pub struct Node(pub(crate) Arc<Inner>);

pub(crate) struct Inner {
    pub context: Arc<Context>,
    /// Held while the replicas follow a map. It says whether the node has stopped.
    observing: Mutex<bool>,
    replicas: Mutex<BTreeMap<ServerId, Arc<Replica>>>,
    pub membership: Mutex<Membership>,
}

impl Node {
    /// One that has no map yet.
    pub fn new(
        settings: Settings,
        engine: EngineConfig,
        pool: Arc<Pool>,
        host: Arc<dyn Host>,
    ) -> Result<Self> {
        settings.check()?;
        if let Some(workers) = engine.workers.filter(|it| !(1..=MAX_WORKERS).contains(it)) {
            let message =
                format!("the number of workers must be from 1 to {MAX_WORKERS}, not {workers}");
            return Err(Error::invalid(message));
        }
        let origin = host.now();
        Ok(Self(Arc::new_cyclic(|node| Inner {
            context: Arc::new(Context {
                settings,
                engine,
                pool,
                host,
                node: node.clone(),
                origin,
                map: Mutex::default(),
                dead: Mutex::default(),
                counts: Counts::default(),
            }),
            observing: Mutex::default(),
            replicas: Mutex::default(),
            membership: Mutex::new(Membership::new(origin)),
        })))
    }

    /// What it was made with.
    pub fn settings(&self) -> &Settings {
        &self.0.context.settings
    }

    /// The latest map that it knows.
    pub fn map(&self) -> Option<Arc<ClusterMap>> {
        self.0.context.map()
    }

    pub(crate) fn replica(&self, shard: ServerId) -> Option<Arc<Replica>> {
        self.0.replicas.lock().get(&shard).cloned()
    }

    pub(crate) fn replicas(&self) -> Vec<Arc<Replica>> {
        self.0.replicas.lock().values().cloned().collect()
    }

    /// Follows a map that has been stored, unless it knows a later one.
    pub fn observe(&self, map: ClusterMap) {
        let (context, is_stopped) = (&self.0.context, self.0.observing.lock());
        let known = context.map();
        let is_next = |known: &Arc<ClusterMap>| {
            (known.cluster, known.shards.len()) == (map.cluster, map.shards.len())
                && known.epoch < map.epoch
        };
        if *is_stopped || !known.as_ref().is_none_or(is_next) || map.check().is_err() {
            return;
        }
        let map = Arc::new(map);
        *context.map.lock() = Some(map.clone());
        for member in &map.servers {
            let was_up =
                (known.as_ref()).is_some_and(|known| known.health(member.id) == Health::Up);
            match member.health {
                Health::Dead if member.id != context.id() => context.dead.lock().insert(member.id),
                // Only the server itself says that it is back.
                Health::Up if !was_up => context.dead.lock().remove(&member.id),
                _ => false,
            };
        }
        known.inspect(|known| report_losses(known, &map));
        for shard in ServerId::all(map.shards.len()) {
            self.follow_shard(&map, shard);
        }
        context.host.wake_keeper();
    }

    fn follow_shard(&self, map: &ClusterMap, shard: ServerId) {
        let (context, copies) = (&self.0.context, &map.shards[shard]);
        let is_holder = copies.holders().any(|id| id == context.id());
        let joining = copies
            .joining
            .filter(|it| it.to == context.id() && !is_holder);
        let move_id = joining.map(|it| it.id);
        if let Some(replica) = self.replica(shard) {
            let is_listed = is_holder || (move_id.is_some() && replica.move_id == move_id);
            if is_listed && replica.incarnation == copies.incarnation {
                return replica.follow_map(copies);
            }
            replica.end(None);
            self.0.replicas.lock().remove(&shard);
        }
        // A holder without a copy has been one from the shard's start, so nothing is committed yet.
        if is_holder || move_id.is_some() {
            let replica = Replica::start(context, map, shard, move_id);
            self.0.replicas.lock().insert(shard, replica);
        }
    }

    pub(crate) fn tick(&self) {
        let (context, mut membership) = (&self.0.context, self.0.membership.lock());
        let now = context.now();
        // Every serving thread ticks.
        if now - membership.ticked_at < TICK / 2 {
            return;
        }
        context.earn(now - membership.ticked_at);
        let since = membership.note_tick(now, context.host.longest_stall());
        let looks_for_all = now - membership.probed_at >= PROBE_INTERVAL;
        if looks_for_all {
            membership.probed_at = now;
        }
        drop(membership);
        for replica in self.replicas() {
            replica
                .tick(since, now)
                .inspect(|&missed| self.probe(missed));
        }
        if let Some(map) = context.map().filter(|_| looks_for_all) {
            let latest = BTreeMap::from_iter(map.servers.iter().map(|it| (&it.address, it.id)));
            let servers = map.servers.iter();
            let doubtful =
                servers.filter(|it| it.health == Health::Away || latest[&it.address] != it.id);
            doubtful.for_each(|member| self.probe(member.id));
        }
    }

    /// Finds out whether a server's process has ended.
    pub(crate) fn probe(&self, id: MemberId) {
        let context = &self.0.context;
        if id != context.id() && !context.is_dead(id) && self.0.membership.lock().probing.insert(id)
        {
            Dial::probe(self, id);
        }
    }

    pub(crate) fn end_probe(&self, id: MemberId) {
        self.0.membership.lock().probing.remove(&id);
    }

    pub(crate) fn note_dead(&self, id: MemberId) {
        if self.0.context.dead.lock().insert(id) {
            self.0.context.host.wake_keeper();
            for replica in self.replicas() {
                replica.state.lock().wake_worker();
            }
        }
    }

    /// Compares the copies of the shards that it leads, unless it has for this `id`. Says how far that is.
    pub fn verify(&self, id: u64) -> Vec<Comparison> {
        let compare = |replica: &Arc<Replica>| {
            let mut state = replica.state.lock();
            let leader = state.leader().filter(|leader| leader.is_open)?;
            // Another operator's is seen to its end.
            (leader.check).take_if(|check| check.id != id && check.outcome.is_some());
            let check = leader.check.get_or_insert(Check {
                id,
                bytes: 0,
                step: 0,
                is_sent: false,
                outcome: None,
            });
            let comparison = Comparison {
                shard: replica.shard,
                bytes: check.bytes,
                outcome: check.outcome.clone(),
            };
            state.wake_worker();
            Some(comparison)
        };
        self.replicas().iter().filter_map(compare).collect()
    }

    /// Gives up all its copies for good, so that it serves nothing once its address is free.
    pub fn stop(&self) {
        let mut is_stopped = self.0.observing.lock();
        *is_stopped = true;
        let replicas = std::mem::take(&mut *self.0.replicas.lock());
        replicas.values().for_each(|replica| replica.end(None));
    }
}

fn report_losses(before: &ClusterMap, map: &ClusterMap) {
    for member in before.servers.iter().filter(|it| it.health == Health::Up) {
        let held = before
            .shards
            .iter()
            .any(|copies| copies.involves(member.id));
        if map.health(member.id) != Health::Up && (held || !member.is_draining) {
            tracing::warn!("server {} has failed or is silent", member.address);
        }
    }
    for (shard, (before, copies)) in before.shards.iter().zip(&map.shards).enumerate() {
        if before.incarnation != copies.incarnation {
            tracing::error!("every copy of shard {shard} was lost. Load a checkpoint");
        }
    }
}
