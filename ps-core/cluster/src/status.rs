//! What a server reports of itself and its cluster.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use sparsewire_protocol::{
    ClusterMap, ClusterStats, Health, Member, MemberStats, MoveStats, ServerId, ServerStats,
};

use crate::replica::Role;
use crate::{Node, plan};

impl Node {
    /// Its state, with the tables and clients of the shards that it leads.
    pub fn stats(&self) -> ServerStats {
        let (context, mut stats) = (&self.0.context, ServerStats::default());
        for replica in self.replicas() {
            if replica.state.lock().leader().is_some() {
                stats.add_shard(replica.engine.own_stats());
            }
        }
        stats.used_bytes = context.pool.used_bytes();
        stats.allocated_bytes = context.pool.allocated_bytes();
        stats.huge_page_bytes = context.pool.huge_page_bytes();
        stats.limit_bytes = context.pool.limit_bytes();
        context.host.report(&mut stats);
        stats.cluster = Some(self.cluster_stats());
        stats
    }

    /// Whether it leads the first shard, and so is one server of all.
    pub fn is_first(&self) -> bool {
        let first = self.replica(ServerId::FIRST);
        first.is_some_and(|replica| replica.state.lock().leader().is_some())
    }

    /// Whether a shard that it leads has prepared a change whose client is lost. Any client that is connected
    /// for a few ticks settles that, and until then the shard gets no new copy. So its driver connects one.
    pub fn needs_a_client(&self) -> bool {
        self.replicas().iter().any(|replica| {
            replica.engine.change_in_doubt().is_some() && replica.state.lock().leader().is_some()
        })
    }

    /// What it knows of its cluster.
    pub fn cluster_stats(&self) -> ClusterStats {
        let (context, mut stats) = (&self.0.context, ClusterStats::default());
        stats.address = context.settings.address.clone();
        stats.copied_bytes = context.counts.copied_bytes.load(Relaxed);
        stats.promotions = context.counts.promotions.load(Relaxed);
        stats.failed_copies = context.counts.failed_copies.load(Relaxed);
        let (mut is_serving, now) = (true, context.now());
        for replica in self.replicas() {
            let state = replica.state.lock();
            if let Role::Leader(leader) = &state.role {
                stats.lag_bytes += state.log.bytes(state.commit, u64::MAX);
                is_serving &= leader.has_lease(now);
            } else {
                stats.unapplied_bytes += state.log.bytes(state.applied, u64::MAX);
            }
        }
        let membership = self.0.membership.lock();
        let (outage, registered) = (membership.outage.clone(), membership.registered.len());
        drop(membership);
        let waits = |(cause, _)| format!("{cause}. Training goes on, but the map cannot change");
        stats.problems.extend(outage.map(waits));
        let Some(map) = context.map() else {
            let servers = context.settings.servers;
            let problem = format!(
                "the cluster has not formed: {registered} of {servers} servers have joined"
            );
            stats.problems.push(problem);
            return stats;
        };
        describe(&map, &mut stats);
        stats.healthy &= is_serving && map.health(context.id()) == Health::Up;
        if let (Some(ours), Some(theirs)) = (context.engine.workers, map.shards[0].workers)
            && ours != theirs
        {
            let problem =
                format!("the cluster's job has {theirs} workers, and this server was told {ours}");
            stats.problems.push(problem);
        }
        stats
    }
}

fn describe(map: &ClusterMap, stats: &mut ClusterStats) {
    (stats.epoch, stats.replicas, stats.shards) = (map.epoch, map.replicas, map.shards.len());
    let mut slots = BTreeMap::<_, [u64; 2]>::new();
    for (shard, copies) in ServerId::all(map.shards.len()).zip(&map.shards) {
        for id in copies.holders() {
            slots.entry(id).or_default()[usize::from(id != copies.primary)] += map.slots(shard);
        }
        if copies
            .holders()
            .filter(|&id| map.health(id) == Health::Up)
            .count()
            < map.replicas
        {
            stats.short_shards.push(shard.0);
        }
        stats.problems.extend(map.outage(shard));
        stats.moves.extend(copies.joining.map(|joining| {
            let mut stats = MoveStats::default();
            (stats.shard, stats.to) = (shard.0, map.address(joining.to).to_owned());
            stats.from = joining.from.map(|id| map.address(id).to_owned());
            stats
        }));
    }
    let describe = |member: &Member| {
        let mut stats = MemberStats::default();
        (stats.address, stats.host) = (member.address.clone(), member.host.clone());
        [stats.primary_slots, stats.backup_slots] =
            slots.get(&member.id).copied().unwrap_or_default();
        stats.state = match member.health {
            Health::Up if member.is_draining => "draining",
            Health::Up => "up",
            Health::Away => "away",
            Health::Dead => "dead",
        }
        .into();
        stats
    };
    stats.servers = map.servers.iter().map(describe).collect();
    stats.healthy =
        stats.short_shards.is_empty() && stats.moves.is_empty() && plan::next_step(map).is_none();
}
