//! What a replicated cluster adds: etcd, each server's keeper, and the faults that the cluster must survive.

use std::collections::BTreeMap;
use std::time::Duration;

use sparsewire_cluster::{Node, TICK};
use sparsewire_protocol::{ClusterMap, Member, MemberId};

use crate::faults::{Fault, Link};
use crate::world::{Event, Shared, World};

const LEASE: Duration = Duration::from_secs(5);
const ETCD_TIMEOUT: Duration = Duration::from_secs(2);
/// Long enough for a server to be given up, and for its lease in etcd to run out.
const LONGEST_FAULT: Duration = Duration::from_secs(7);

/// Makes a simulation's servers one replicated cluster.
#[derive(Clone, Copy, Debug)]
pub struct Replication {
    /// The servers that it starts with. The others join when they are [started](Fault::StartServer).
    pub founders: usize,
    /// Copies of each shard.
    pub replicas: usize,
    /// The number of shards.
    pub shards: usize,
    /// The most by which a server's clock is fast or slow, as a share.
    pub drift: f64,
    /// The bytes a second at which copies are made.
    pub copy_rate: u64,
}

#[derive(Default)]
pub(crate) struct Etcd {
    pub map: Option<ClusterMap>,
    /// Each with the end of its lease.
    members: BTreeMap<MemberId, (Member, Duration)>,
    /// The servers that cannot reach it, or all, and until when.
    pub outages: Vec<(Option<usize>, Duration)>,
}

/// Where a keeper's round trip to etcd is. Its server may stall, crash or be cut off at any of these.
#[derive(Default)]
pub(crate) enum Keeper {
    #[default]
    Waiting,
    /// With the epoch that it expects, and its proposal.
    Asking(u64, Option<ClusterMap>),
    /// With the stored map if that is news, and the members.
    Answered(Option<ClusterMap>, Vec<Member>),
    Failed,
}

impl Keeper {
    pub fn step(&mut self, node: &Node, server: usize, shared: &Shared) {
        let is_cut_off = {
            let world = shared.lock();
            let mut outages = world.etcd.outages.iter();
            outages.any(|&(who, until)| until > world.now && who.is_none_or(|who| who == server))
        };
        *self = match std::mem::take(self) {
            Self::Waiting => {
                shared.lock().servers[server].is_keeper_woken = false;
                let next = node.proposal();
                let known = node.map().map_or(0, |map| map.epoch);
                Self::Asking(next.as_ref().map_or(known, |next| next.epoch - 1), next)
            }
            Self::Asking(..) | Self::Answered(..) if is_cut_off => Self::Failed,
            Self::Asking(epoch, next) => shared.lock().ask_etcd(node, server, epoch, next),
            Self::Answered(map, members) => {
                let known = map.clone().or(node.map().as_deref().cloned());
                map.into_iter().for_each(|map| node.observe(map));
                // Another server may have told it of a later map than etcd had then.
                let is_current = node.map().map(|it| it.epoch) == known.as_ref().map(|it| it.epoch);
                node.note_registered(known.as_ref().filter(|_| is_current), members);
                node.note_outage(None);
                Self::Waiting
            }
            Self::Failed => {
                node.note_outage(Some("etcd does not answer".into()));
                Self::Waiting
            }
        };
        let world = &mut *shared.lock();
        let delay = match self {
            Self::Waiting if !world.servers[server].is_keeper_woken => TICK,
            Self::Failed => world.up_to(ETCD_TIMEOUT),
            _ => world.up_to(world.settings.latency * 4),
        };
        world.servers[server].is_keeper_idle = matches!(self, Self::Waiting);
        world.call_keeper(server, delay);
    }
}

impl World {
    /// Has a keeper take its next step after `delay`, in place of any that is due.
    pub fn call_keeper(&mut self, server: usize, delay: Duration) {
        self.servers[server].keeper_calls += 1;
        self.after(
            delay,
            Event::Keep(server, self.servers[server].keeper_calls),
        );
    }

    fn ask_etcd(
        &mut self,
        node: &Node,
        server: usize,
        epoch: u64,
        next: Option<ClusterMap>,
    ) -> Keeper {
        let (now, member) = (self.now, node.settings().member());
        if let Some(next) =
            next.filter(|_| self.etcd.map.as_ref().map_or(0, |it| it.epoch) == epoch)
        {
            next.check().expect("a server proposes only sound maps");
            if self.is_traced {
                self.trace(format_args!("server {server} stores {}", describe(&next)));
            }
            self.etcd.map = Some(next);
        }
        let etcd = &mut self.etcd;
        etcd.members.insert(member.id, (member, now + LEASE));
        etcd.members.retain(|_, (_, end)| *end > now);
        let members = etcd.members.values().map(|(member, _)| member.clone());
        Keeper::Answered(
            etcd.map.as_ref().filter(|map| map.epoch != epoch).cloned(),
            members.collect(),
        )
    }

    /// Whether each shard keeps a copy without that server, whatever moves and drains under way release.
    fn survives_without(&self, victim: usize) -> bool {
        let lasts = |id: MemberId| {
            let mut servers = self.servers.iter().enumerate();
            servers
                .any(|(server, it)| it.id == id && it.is_up && !it.is_draining && server != victim)
        };
        self.etcd
            .map
            .iter()
            .flat_map(|map| &map.shards)
            .all(|copies| {
                let released = copies.joining.and_then(|it| it.from);
                copies.holders().any(|id| lasts(id) && Some(id) != released)
            })
    }

    /// A drain may leave a shard one copy, which must not be on a server that has died unnoticed.
    fn may_drain(&self) -> bool {
        let is_up = |id| self.servers.iter().any(|it| it.id == id && it.is_up);
        let mut listed = self.etcd.map.iter().flat_map(|map| &map.servers);
        !self.servers.iter().any(|it| it.is_draining) && listed.all(|member| is_up(member.id))
    }

    /// Makes something go wrong with a server, or with etcd, that no client may notice.
    pub fn inject_survivable(&mut self, server: usize) {
        let (time, other) = (
            self.up_to(LONGEST_FAULT),
            self.rng.usize(..self.servers.len()),
        );
        let all = Link {
            process: None,
            server: Some(server),
        };
        let faults: &[Fault] = match self.rng.u32(..14) {
            0..=3 if self.survives_without(server) => &[Fault::CrashServer(server, Some(time / 2))],
            0..=4 => &[Fault::StallServer(server, time)],
            5 => &[
                Fault::Partition(all, time),
                Fault::LoseEtcd(Some(server), time),
            ],
            // Its clients still reach it, and so would read what is stale.
            6 => &[
                Fault::Sever(server, None, time),
                Fault::LoseEtcd(Some(server), time),
            ],
            7 => &[Fault::Sever(server, Some(other), time)],
            8 => &[Fault::Partition(all, time)],
            9 => &[Fault::LoseEtcd(
                Some(other).filter(|_| other != server),
                time,
            )],
            10 | 11 if self.may_drain() => &[Fault::RestartServer(server)],
            10..=12 => &[Fault::StartServer(self.servers.len() - 1)],
            _ => &[Fault::Verify(server)],
        };
        faults.iter().for_each(|&fault| self.inject(fault));
    }
}

fn describe(map: &ClusterMap) -> String {
    let name = |id| map.address(id).trim_start_matches("server-").to_owned();
    let servers = map.servers.iter().map(|it| {
        format!(
            "{} {:?}{}",
            name(it.id),
            it.health,
            if it.is_draining { " draining" } else { "" }
        )
    });
    let shards = map.shards.iter().map(|copies| {
        let holders = Vec::from_iter(copies.holders().map(name)).join(",");
        let joining = copies
            .joining
            .map(|it| format!(" +{} -{:?}", name(it.to), it.from.map(name)));
        format!(
            "term {}: {holders}{}",
            copies.term,
            joining.unwrap_or_default()
        )
    });
    format!(
        "map {}: {:?} {:?}",
        map.epoch,
        Vec::from_iter(servers),
        Vec::from_iter(shards)
    )
}
