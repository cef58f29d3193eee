//! Where copies should be. Every server works out the same steps from the same map.
//!
//! In order of urgency: primaries leave a server that drains, shards get the copies that they lack, copies go to
//! different hosts, servers hold equally many, and they lead equally many. A server sends one new copy at a
//! time and receives one, and no copy moves that need not.

use std::collections::{BTreeMap, VecDeque};

use sparsewire_protocol::limits::MAX_SERVERS;
use sparsewire_protocol::{ClusterMap, Copies, Health, Member, MemberId, Move, ServerId, hash_key};

use crate::Settings;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    /// A new copy, which may replace one.
    Copy {
        shard: ServerId,
        to: MemberId,
        from: Option<MemberId>,
    },
    Drop {
        shard: ServerId,
        backup: MemberId,
    },
    /// A backup and the primary change places. Only the primary knows when that is quick.
    HandOver {
        shard: ServerId,
        to: MemberId,
    },
}

impl Step {
    pub fn apply(self, map: &mut ClusterMap) {
        match self {
            Self::Copy { shard, to, from } => {
                let id = map.epoch;
                map.shards[shard].joining = Some(Move { id, to, from });
            }
            Self::Drop { shard, backup } => map.shards[shard].backups.retain(|&it| it != backup),
            Self::HandOver { shard, to } => hand_over(&mut map.shards[shard], to, true),
        }
    }
}

pub(crate) fn is_usable(member: &Member) -> bool {
    member.health == Health::Up && !member.is_draining
}

/// Makes a backup the primary. The last one becomes a backup if it `stays`.
pub(crate) fn hand_over(copies: &mut Copies, to: MemberId, stays: bool) {
    copies.backups.retain(|&backup| backup != to);
    copies.backups.extend(stays.then_some(copies.primary));
    (copies.primary, copies.term, copies.joining) = (to, copies.term + 1, None);
}

/// Makes the new copy one of the shard's, in place of the one that it replaces.
pub(crate) fn finish_move(copies: &mut Copies) {
    let Some(Move { to, from, .. }) = copies.joining.take() else {
        return;
    };
    if from == Some(copies.primary) {
        return hand_over(copies, to, false);
    }
    copies.backups.retain(|&backup| Some(backup) != from);
    copies.backups.push(to);
}

/// A cluster's first map.
pub(crate) fn found(
    mut servers: Vec<Member>,
    settings: &Settings,
    workers: Option<u32>,
) -> ClusterMap {
    servers.sort_by(|a, b| (&a.address, a.id).cmp(&(&b.address, b.id)));
    let cluster = hash_key("cluster", settings.id.0);
    let shards = (settings.shards).unwrap_or((4 * settings.servers).clamp(8, MAX_SERVERS));
    let copies = |shard: usize| Copies {
        incarnation: hash_key(shard.to_le_bytes(), cluster),
        workers,
        term: 1,
        primary: servers[shard % servers.len()].id,
        backups: Vec::new(),
        joining: None,
    };
    let mut map = ClusterMap {
        cluster,
        epoch: 1,
        replicas: settings.replicas.unwrap_or(settings.servers.min(2)),
        shards: (0..shards).map(copies).collect(),
        servers,
    };
    // No rows exist yet, so each move is over at once.
    while let Some(step) = next_step(&map) {
        step.apply(&mut map);
        map.shards.iter_mut().for_each(finish_move);
    }
    map
}

/// Takes the steps that any server may, and returns the one that then waits for a primary.
pub(crate) fn advance(map: &mut ClusterMap) -> Option<Step> {
    loop {
        match next_step(map)? {
            step @ Step::HandOver { .. } => return Some(step),
            step => step.apply(map),
        }
    }
}

pub(crate) fn next_step(map: &ClusterMap) -> Option<Step> {
    let view = View::new(map);
    let step = view.release();
    let step = step.or_else(|| view.startable(view.repairs()));
    if step.is_some() || view.repairs().next().is_some() {
        return step;
    }
    let step = view.startable(view.spreads().chain(view.balances()));
    let is_moving = view.servers.values().any(|server| server.is_sending);
    step.or_else(|| view.balance_primaries().filter(|_| !is_moving))
}

pub(crate) fn least_loaded(map: &ClusterMap) -> Option<MemberId> {
    View::new(map).by_load.first().copied()
}

struct Server<'a> {
    member: &'a Member,
    /// The shards that it holds once the moves under way are over, and those that it leads.
    shards: Vec<ServerId>,
    leads: Vec<ServerId>,
    is_sending: bool,
    is_receiving: bool,
}

struct View<'a> {
    map: &'a ClusterMap,
    servers: BTreeMap<MemberId, Server<'a>>,
    /// The usable ones, the least loaded first.
    by_load: Vec<MemberId>,
}

impl<'a> View<'a> {
    fn new(map: &'a ClusterMap) -> Self {
        let server = |member| Server {
            member,
            shards: Vec::new(),
            leads: Vec::new(),
            is_sending: false,
            is_receiving: false,
        };
        let mut servers = BTreeMap::from_iter(map.servers.iter().map(|it| (it.id, server(it))));
        for (shard, copies) in ServerId::all(map.shards.len()).zip(&map.shards) {
            let joining =
                (copies.joining).filter(|_| servers[&copies.primary].member.health == Health::Up);
            let mut edit = |id, change: &dyn Fn(&mut Server<'_>)| servers.get_mut(&id).map(change);
            let stays = copies
                .holders()
                .filter(|&id| joining.is_none_or(|it| it.from != Some(id)));
            for id in stays.chain(joining.map(|it| it.to)) {
                edit(id, &|server| server.shards.push(shard));
            }
            edit(copies.primary, &|server| server.leads.push(shard));
            if let Some(joining) = joining {
                edit(copies.primary, &|server| server.is_sending = true);
                edit(joining.to, &|server| server.is_receiving = true);
            }
        }
        let mut by_load = Vec::from_iter(
            map.servers
                .iter()
                .filter(|it| is_usable(it))
                .map(|it| it.id),
        );
        by_load.sort_by_key(|id| servers[id].shards.len());
        Self {
            map,
            servers,
            by_load,
        }
    }

    fn member(&self, id: MemberId) -> &Member {
        self.servers[&id].member
    }

    fn is_movable(&self, copies: &Copies) -> bool {
        copies.joining.is_none() && self.member(copies.primary).health == Health::Up
    }

    fn movable(&self) -> impl Iterator<Item = (ServerId, &Copies)> {
        let shards = ServerId::all(self.map.shards.len()).zip(&self.map.shards);
        shards.filter(|(_, copies)| self.is_movable(copies))
    }

    /// The holders that are not draining.
    fn staying(&self, copies: &Copies) -> impl Iterator<Item = MemberId> + Clone {
        copies.holders().filter(|&id| !self.member(id).is_draining)
    }

    /// Whether no holder that stays, but for `except`, is on the server's host.
    fn is_new_host(&self, copies: &Copies, to: MemberId, except: Option<MemberId>) -> bool {
        let mut others = self.staying(copies).filter(|&id| Some(id) != except);
        others.all(|id| self.member(id).host != self.member(to).host)
    }

    /// The best place for another copy. Equal servers take turns, so that a failure's work is shared.
    fn target(&self, shard: ServerId, copies: &Copies) -> Option<MemberId> {
        let free = self
            .by_load
            .iter()
            .copied()
            .filter(|&id| !copies.involves(id));
        free.min_by_key(|&id| {
            let server = &self.servers[&id];
            let turn = hash_key(&server.member.address, shard.0.into());
            (
                !self.is_new_host(copies, id, None),
                server.shards.len(),
                server.is_receiving,
                turn,
            )
        })
    }

    /// The first of these copies whose two ends are free.
    fn startable(&self, mut steps: impl Iterator<Item = Step>) -> Option<Step> {
        steps.find(|step| {
            matches!(*step, Step::Copy { shard, to, .. }
                if !self.servers[&to].is_receiving && !self.servers[&self.map.shards[shard].primary].is_sending)
        })
    }

    /// What moves no rows: a primary that drains hands over, and a copy that no other need replace goes.
    fn release(&self) -> Option<Step> {
        self.movable().find_map(|(shard, copies)| {
            let backups = copies.backups.iter().copied();
            if self.member(copies.primary).is_draining {
                let usable = backups.filter(|&id| is_usable(self.member(id)));
                let to = usable.min_by_key(|id| self.servers[id].leads.len())?;
                return Some(Step::HandOver { shard, to });
            }
            let backup = backups.max_by_key(|id| {
                let is_twin = !self.is_new_host(copies, *id, Some(*id));
                (
                    self.member(*id).is_draining,
                    is_twin,
                    self.servers[id].shards.len(),
                )
            })?;
            let is_spare = copies.holders().count() > self.map.replicas
                || (self.member(backup).is_draining && self.target(shard, copies).is_none());
            is_spare.then_some(Step::Drop { shard, backup })
        })
    }

    /// The copies that shards lack, those with the fewest first.
    fn repairs(&self) -> impl Iterator<Item = Step> {
        (0..self.map.replicas).flat_map(move |count| {
            let short = self
                .movable()
                .filter(move |(_, copies)| self.staying(copies).count() == count);
            short.filter_map(|(shard, copies)| {
                let draining = copies
                    .holders()
                    .filter(|&id| self.member(id).is_draining)
                    .last();
                Some(Step::Copy {
                    shard,
                    to: self.target(shard, copies)?,
                    from: draining.filter(|_| copies.holders().count() >= self.map.replicas),
                })
            })
        })
    }

    fn spreads(&self) -> impl Iterator<Item = Step> {
        self.movable().filter_map(|(shard, copies)| {
            let mut backups = copies.backups.iter().copied();
            let from = Some(backups.find(|&id| !self.is_new_host(copies, id, Some(id)))?);
            let to = self.target(shard, copies)?;
            (self.is_new_host(copies, to, None)).then_some(Step::Copy { shard, to, from })
        })
    }

    /// Moves to the least loaded server that can take one, from the most loaded that can give one.
    fn balances(&self) -> impl Iterator<Item = Step> {
        let load = |id: &MemberId| self.servers[id].shards.len();
        let pairs = self.by_load.iter().flat_map(move |to| {
            let fuller = self
                .by_load
                .iter()
                .rev()
                .take_while(move |from| load(from) >= load(to) + 2);
            fuller.map(move |from| (*from, *to))
        });
        let moves = |(from, to): (MemberId, MemberId)| {
            let (giver, taker) = (&self.servers[&from], &self.servers[&to]);
            let mut shards = giver.shards.clone();
            shards.retain(|&shard| {
                let copies = &self.map.shards[shard];
                let is_spread = self.is_new_host(copies, to, Some(from))
                    || giver.member.host == taker.member.host;
                self.is_movable(copies) && !copies.involves(to) && is_spread
            });
            let gives_lead = giver.leads.len() > taker.leads.len() + 1;
            shards.sort_by_key(|shard| giver.leads.contains(shard) != gives_lead);
            let from = Some(from);
            Vec::from_iter(
                shards
                    .into_iter()
                    .map(|shard| Step::Copy { shard, to, from }),
            )
        };
        pairs
            .map(moves)
            .find(|moves| !moves.is_empty())
            .into_iter()
            .flatten()
    }

    /// The last step of the shortest chain of handovers from a server to one that leads two fewer.
    fn balance_primaries(&self) -> Option<Step> {
        let leads = |id: &MemberId| self.servers[id].leads.len();
        let least = self.by_load.iter().map(leads).min()?;
        let mut starts = Vec::from_iter(self.by_load.iter().filter(|id| leads(id) >= least + 2));
        starts.sort_by_key(|id| std::cmp::Reverse(leads(id)));
        starts.into_iter().find_map(|start| {
            let (mut seen, mut next) = (vec![*start], VecDeque::from([*start]));
            while let Some(at) = next.pop_front() {
                for &shard in &self.servers[&at].leads {
                    for &to in &self.map.shards[shard].backups {
                        if !is_usable(self.member(to)) || seen.contains(&to) {
                            continue;
                        } else if leads(&to) + 2 <= leads(start) {
                            return Some(Step::HandOver { shard, to });
                        }
                        seen.push(to);
                        next.push_back(to);
                    }
                }
            }
            None
        })
    }
}

#[cfg(test)]
mod tests;
