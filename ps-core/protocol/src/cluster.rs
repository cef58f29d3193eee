//! The map of a replicated cluster, and what its servers report of it.

use serde::{Deserialize, Serialize};
use sparsewire_store::SLOT_BITS;

use crate::limits::{MAX_REPLICAS, MAX_SERVERS};
use crate::{Error, MemberId, Place, Result, ServerId, ShardMap};

/// Says which servers hold each shard. To a client, the shards are a list of servers that never changes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClusterMap {
    /// Tells clusters apart.
    pub cluster: u64,
    /// Counts the maps so far, from 1.
    pub epoch: u64,
    /// How many copies a shard should have.
    pub replicas: usize,
    /// In order of joining.
    pub servers: Vec<Member>,
    /// In order of their slots.
    pub shards: Vec<Copies>,
}

/// One server process.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    /// It draws this when it starts.
    pub id: MemberId,
    /// Where clients and other servers reach it.
    pub address: String,
    /// Servers of one host fail together.
    pub host: String,
    /// What the others know of it.
    pub health: Health,
    /// Whether it is to hold nothing.
    pub is_draining: bool,
}

/// What is known of a server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Health {
    /// It takes copies.
    Up,
    /// It has been silent, and may come back with what it held.
    Away,
    /// Its process has ended.
    Dead,
}

/// The servers that hold one shard.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Copies {
    /// Changes only when the shard starts empty, because every copy was lost.
    pub incarnation: u64,
    /// The job's number of workers, if the server that started the shard was told it.
    pub workers: Option<u32>,
    /// Rises with each new primary.
    pub term: u64,
    /// Executes the shard's requests.
    pub primary: MemberId,
    /// Each has all that the primary has acknowledged.
    pub backups: Vec<MemberId>,
    /// A copy that is being made.
    pub joining: Option<Move>,
}

/// A new copy of a shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Move {
    /// The epoch in which it began.
    pub id: u64,
    /// Who gets it.
    pub to: MemberId,
    /// Whose copy it replaces, if anyone's.
    pub from: Option<MemberId>,
}

impl Copies {
    /// The primary, and then the backups.
    pub fn holders(&self) -> impl Iterator<Item = MemberId> + Clone {
        std::iter::once(self.primary).chain(self.backups.iter().copied())
    }

    /// Whether the server has a copy, or is getting one.
    pub fn involves(&self, id: MemberId) -> bool {
        self.holders().any(|holder| holder == id) || self.joining.is_some_and(|it| it.to == id)
    }
}

impl ClusterMap {
    /// Refuses a map that no server would have made.
    pub fn check(&self) -> Result<()> {
        let is_listed = |id| self.member(id).is_some();
        let is_sound = |copies: &Copies| {
            copies.backups.len() < MAX_REPLICAS
                && !copies.backups.contains(&copies.primary)
                && copies.term < u64::MAX / 2
                && copies.holders().all(is_listed)
                && copies.joining.is_none_or(|it| is_listed(it.to))
        };
        if (1..=MAX_SERVERS).contains(&self.shards.len())
            && self.servers.len() <= MAX_SERVERS
            && (1..=MAX_REPLICAS).contains(&self.replicas)
            && self.epoch < u64::MAX / 2
            && self.shards.iter().all(is_sound)
        {
            return Ok(());
        }
        Err(Error::protocol("the cluster's map contradicts itself"))
    }

    /// The server of this id, if it is listed.
    pub fn member(&self, id: MemberId) -> Option<&Member> {
        self.servers.iter().find(|member| member.id == id)
    }

    /// The same, to be changed.
    pub fn member_mut(&mut self, id: MemberId) -> Option<&mut Member> {
        self.servers.iter_mut().find(|member| member.id == id)
    }

    /// A server's address, or nothing if it is not listed.
    pub fn address(&self, id: MemberId) -> &str {
        self.member(id).map_or("", |member| &member.address)
    }

    /// A server's health. One that is not listed counts as away.
    pub fn health(&self, id: MemberId) -> Health {
        self.member(id).map_or(Health::Away, |member| member.health)
    }

    /// A shard's place in the list that clients see.
    pub fn place(&self, shard: ServerId) -> Place {
        Place {
            server: shard,
            map: ShardMap::fixed(self.cluster, self.shards.len()),
        }
    }

    /// The number of a shard's slots.
    pub fn slots(&self, shard: ServerId) -> u64 {
        let first = |shard: u64| (shard << SLOT_BITS).div_ceil(self.shards.len() as u64);
        first(u64::from(shard.0) + 1) - first(shard.0.into())
    }

    /// If no server that holds the shard is up, what that means and what to do.
    pub fn outage(&self, shard: ServerId) -> Option<String> {
        let holders = self.shards[shard].holders();
        holders.clone().all(|id| self.health(id) != Health::Up).then(|| {
            let addresses = Vec::from_iter(holders.map(|id| self.address(id))).join(", ");
            format!(
                "every copy of shard {shard} is lost or out of reach, on {addresses}. If no such server comes back, start another at its address or run `sparsewire cluster forget`, and load a checkpoint"
            )
        })
    }
}

/// What a server knows of its cluster.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ClusterStats {
    /// Whether every shard has its copies on servers that are up, and none is moving or is about to.
    pub healthy: bool,
    /// That of the map, or 0 until there is one.
    pub epoch: u64,
    /// How many copies a shard should have.
    pub replicas: usize,
    /// The number of shards.
    pub shards: usize,
    /// The shards that have fewer copies.
    pub short_shards: Vec<u32>,
    /// The servers in the map.
    pub servers: Vec<MemberStats>,
    /// The copies that are being made.
    pub moves: Vec<MoveStats>,
    /// A sentence for each thing that needs an operator.
    pub problems: Vec<String>,
    /// This server's address.
    pub address: String,
    /// The writes that it has made as a primary, and that some backup has yet to confirm.
    pub lag_bytes: u64,
    /// The writes that it holds as a backup, and has yet to apply.
    pub unapplied_bytes: u64,
    /// What it has sent to make new copies.
    pub copied_bytes: u64,
    /// How often it has become a shard's primary in place of another server.
    pub promotions: u64,
    /// How often one of its copies was given up, because it had no room or differed from the primary's.
    pub failed_copies: u64,
}

/// One server's part in a cluster.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct MemberStats {
    /// Where it is reached.
    pub address: String,
    /// Its host.
    pub host: String,
    /// `up`, `draining`, `away` or `dead`.
    pub state: String,
    /// The slots, of 65,536, that it is the primary of.
    pub primary_slots: u64,
    /// Those that it is a backup of.
    pub backup_slots: u64,
}

/// A copy that is being made.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct MoveStats {
    /// Of which shard.
    pub shard: u32,
    /// The address of the server that gets it.
    pub to: String,
    /// That of the server whose copy it replaces.
    pub from: Option<String>,
}

/// What has come of comparing one shard's copies.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Comparison {
    /// The shard.
    pub shard: ServerId,
    /// The bytes compared so far.
    pub bytes: u64,
    /// Once it is over: how many backups equal the primary, or why not all do.
    pub outcome: Option<Result<usize>>,
}
