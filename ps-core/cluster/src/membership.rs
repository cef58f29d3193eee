//! The next map that a server proposes: what it has seen for itself, and then what the [plan](crate::plan) says.
//!
//! A proposal holds only if it follows the very map that it was made from, so servers that disagree need no
//! other arbiter.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use sparsewire_protocol::{
    ClusterMap, Copies, Error, ErrorKind, Health, Member, MemberId, Result, ServerId, hash_key,
};

use crate::leader::Leader;
use crate::plan::{self, Step};
use crate::replica::{Replica, Role};
use crate::{Node, SILENCE};

/// A server that has not ticked for so long was stopped, and cannot blame others for the silence.
const LAPSE: Duration = Duration::from_secs(1);
/// The bounds of the time for which a server that is taken for away waits to deny it. It doubles each time.
const REVIVAL: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(10)];

pub(crate) struct Membership {
    pub ticked_at: Instant,
    awake_since: Instant,
    pub probed_at: Instant,
    pub probing: BTreeSet<MemberId>,
    /// The servers that hold a lease where the map is kept, and the map's servers that do not.
    pub registered: Vec<Member>,
    unregistered: Vec<MemberId>,
    /// Why the keeper cannot reach the map, and since when.
    pub outage: Option<(String, Instant)>,
    forgotten: BTreeSet<MemberId>,
    is_draining: bool,
    is_leaving: bool,
    has_joined: bool,
    /// When it will say that it is up, and how long it last waited for that.
    revive_at: Option<Instant>,
    revival: (Duration, Instant),
    /// The last map that the plan had nothing to add to.
    planned: u64,
}

/// When a silence counts.
#[derive(Clone, Copy)]
struct Suspicion {
    since: Instant,
    patience: Duration,
    now: Instant,
}

impl Membership {
    pub fn new(now: Instant) -> Self {
        Self {
            ticked_at: now,
            awake_since: now,
            probed_at: now,
            probing: BTreeSet::new(),
            registered: Vec::new(),
            unregistered: Vec::new(),
            outage: None,
            forgotten: BTreeSet::new(),
            is_draining: false,
            is_leaving: false,
            has_joined: false,
            revive_at: None,
            revival: (Duration::ZERO, now),
            planned: 0,
        }
    }

    fn awake_since(&self, now: Instant) -> Instant {
        if now - self.ticked_at >= LAPSE {
            now
        } else {
            self.awake_since
        }
    }

    /// Returns since when all its threads have been running, of which one has not ticked for `stall`.
    pub fn note_tick(&mut self, now: Instant, stall: Duration) -> Instant {
        let since = self.awake_since(now);
        (self.awake_since, self.ticked_at) = (if stall >= LAPSE { now } else { since }, now);
        self.awake_since
    }

    /// Whether it has been taken for away long enough. One that others cannot reach is so again and again.
    fn may_revive(&mut self, now: Instant) -> bool {
        let [shortest, longest] = REVIVAL;
        let revive_at = *self.revive_at.get_or_insert_with(|| {
            let (last, at) = self.revival;
            let is_again = now.saturating_duration_since(at) < 2 * SILENCE;
            let wait = (last * 2 * u32::from(is_again)).clamp(shortest, longest);
            self.revival = (wait, now + wait);
            now + wait
        });
        now >= revive_at
    }
}

fn worsen(map: &mut ClusterMap, id: MemberId, health: Health) {
    if let Some(member) = map.member_mut(id) {
        member.health = member.health.max(health);
    }
}

impl Node {
    /// These servers held a lease, at some time after the keeper had read the map `known`.
    pub fn note_registered(&self, known: Option<&ClusterMap>, registered: Vec<Member>) {
        let (ids, mut membership) = (
            BTreeSet::from_iter(registered.iter().map(|member| member.id)),
            self.0.membership.lock(),
        );
        let listed = known.iter().flat_map(|map| &map.servers).map(|it| it.id);
        membership.unregistered = listed.filter(|id| !ids.contains(id)).collect();
        membership.registered = registered;
    }

    /// Why the keeper's last attempt has failed, if it has.
    pub fn note_outage(&self, cause: Option<String>) {
        let (context, outage) = (&self.0.context, &mut self.0.membership.lock().outage);
        let now = context.now();
        if cause.is_none() {
            context.counts.kept_us.store(context.micros(now), Relaxed);
        }
        let since = outage.take().map_or(now, |it| it.1);
        *outage = cause.map(|cause| (cause, since));
    }

    /// The map that is to follow its latest, if that should change. The keeper stores it only if the stored
    /// map is still of the epoch before, and has the node [observe](Self::observe) whichever is stored then.
    pub fn proposal(&self) -> Option<ClusterMap> {
        let (context, replicas) = (&self.0.context, self.replicas());
        let is_changing = Vec::from_iter(replicas.iter().map(|it| it.engine.is_changing()));
        let (membership, now) = (&mut *self.0.membership.lock(), context.now());
        let Some(map) = context.map() else {
            let registered = membership.registered.clone();
            let is_complete = registered.len() >= context.settings.servers;
            return is_complete
                .then(|| plan::found(registered, &context.settings, context.engine.workers));
        };
        let mut next = ClusterMap::clone(&map);
        next.epoch += 1;
        self.amend_servers(&mut next, membership, now);

        // If only this server is cut off from the others, they are to give it up before it does them.
        let is_alone = context.is_stale(&context.counts.heard_us, now);
        let suspicion = Suspicion {
            since: membership.awake_since(now),
            patience: SILENCE + SILENCE / 2 * u32::from(is_alone && map.servers.len() > 2),
            now,
        };
        for (replica, &is_changing) in replicas.iter().zip(&is_changing) {
            amend_shard(replica, &mut next, suspicion, is_changing);
        }
        self.restart_lost_shards(&mut next, &membership.registered);
        let is_gone = |member: &Member| match member.id == context.id() {
            true => membership.is_leaving,
            false => member.health == Health::Dead || membership.unregistered.contains(&member.id),
        };
        let ClusterMap {
            servers, shards, ..
        } = &mut next;
        servers.retain(|it| !is_gone(it) || shards.iter().any(|copies| copies.involves(it.id)));
        membership.unregistered.clear();

        let is_same = |next: &ClusterMap| {
            (&next.servers, &next.shards, next.replicas)
                == (&map.servers, &map.shards, map.replicas)
        };
        if membership.planned != map.epoch || !is_same(&next) {
            match plan::advance(&mut next) {
                None if is_same(&next) => membership.planned = map.epoch,
                Some(step @ Step::HandOver { shard, .. }) => {
                    let own = replicas.iter().position(|it| it.shard == shard);
                    if own
                        .is_some_and(|at| may_hand_over(&replicas[at], &next, is_changing[at], now))
                    {
                        step.apply(&mut next);
                    }
                }
                _ => {}
            }
        }
        (!is_same(&next)).then_some(next)
    }

    fn amend_servers(&self, next: &mut ClusterMap, membership: &mut Membership, now: Instant) {
        let context = &self.0.context;
        let id = context.id();
        if next.health(id) == Health::Up {
            (membership.has_joined, membership.revive_at) = (true, None);
        } else if !membership.has_joined {
            next.replicas = context.settings.replicas.unwrap_or(next.replicas);
        }
        if next.health(id) != Health::Up
            && !membership.is_leaving
            && (!membership.has_joined || membership.may_revive(now))
        {
            match next.member_mut(id) {
                Some(member) => member.health = Health::Up,
                None => next.servers.push(context.settings.member()),
            }
        }
        if let Some(member) = next.member_mut(id) {
            member.is_draining = membership.is_draining;
        }
        for &other in membership.unregistered.iter().filter(|&&other| other != id) {
            worsen(next, other, Health::Away);
        }
        (membership.forgotten).retain(|&other| {
            next.member(other)
                .is_some_and(|it| it.health == Health::Away)
        });
        for &other in context.dead.lock().iter().chain(&membership.forgotten) {
            worsen(next, other, Health::Dead);
        }
    }

    /// Starts the shards whose every copy is gone again, empty. Their clients are refused until they load.
    ///
    /// A firewall can make a server look dead to one other, so its lease must have ended too.
    fn restart_lost_shards(&self, next: &mut ClusterMap, registered: &[Member]) {
        let context = &self.0.context;
        let is_gone = |id| registered.iter().all(|member| member.id != id);
        for shard in ServerId::all(next.shards.len()) {
            let is_lost = next.shards[shard]
                .holders()
                .all(|id| next.health(id) == Health::Dead && is_gone(id));
            if let Some(primary) = is_lost.then(|| plan::least_loaded(next)).flatten() {
                restart(next, shard, primary, context.engine.workers);
            }
        }
    }

    /// Has its copies moved to other servers, and returns how many are left.
    pub fn drain(&self) -> Result<usize> {
        let (context, mut membership) = (&self.0.context, self.0.membership.lock());
        let Some(map) = context.map() else {
            return Ok(0);
        };
        let is_other = |it: &Member| it.id != context.id() && plan::is_usable(it);
        let left = map
            .shards
            .iter()
            .filter(|it| it.involves(context.id()))
            .count();
        if left > 0 && !map.servers.iter().any(is_other) {
            return Err(Error::invalid("no other server is up to take its shards"));
        }
        let outage = membership
            .outage
            .clone()
            .filter(|it| context.now() - it.1 >= SILENCE);
        if let Some((cause, _)) = outage.as_ref().filter(|_| left > 0) {
            return Err(Error::new(ErrorKind::Disconnected, cause));
        }
        membership.is_draining = true;
        context.host.wake_keeper();
        // Until the map says so, it may yet be given a copy.
        let is_known = outage.is_some() || map.member(context.id()).is_none_or(|it| it.is_draining);
        Ok(left.max(usize::from(!is_known)))
    }

    /// Has it taken out of the map once it holds nothing. Returns whether it is.
    pub fn leave(&self) -> bool {
        let context = &self.0.context;
        self.0.membership.lock().is_leaving = true;
        context.host.wake_keeper();
        context
            .map()
            .is_none_or(|map| map.member(context.id()).is_none())
    }

    /// Counts the servers at an address that are away as dead. Returns whether the map does.
    pub fn forget(&self, address: &str) -> Result<bool> {
        let (map, mut membership) = (self.map(), self.0.membership.lock());
        let members = map.iter().flat_map(|map| &map.servers);
        let members = Vec::from_iter(members.filter(|member| member.address == address));
        if members.iter().any(|member| member.health == Health::Up) {
            let message =
                format!("server {address} is up. Drain it, or stop it and wait until it is away");
            return Err(Error::invalid(message));
        }
        let away = members.iter().filter(|it| it.health == Health::Away);
        membership.forgotten.extend(away.clone().map(|it| it.id));
        self.0.context.host.wake_keeper();
        Ok(away.count() == 0)
    }
}

fn restart(next: &mut ClusterMap, shard: ServerId, primary: MemberId, workers: Option<u32>) {
    let copies = &mut next.shards[shard];
    *copies = Copies {
        incarnation: hash_key(next.epoch.to_le_bytes(), copies.incarnation),
        workers,
        term: copies.term + 1,
        primary,
        backups: Vec::new(),
        joining: None,
    };
}

/// A change that is being made would start again, which only a drain is worth.
fn may_hand_over(replica: &Replica, next: &ClusterMap, is_changing: bool, now: Instant) -> bool {
    let is_draining = next
        .member(replica.context.id())
        .is_some_and(|it| it.is_draining);
    let mut state = replica.state.lock();
    let leader = state.leader_in(next.shards[replica.shard].term);
    leader.is_some_and(|leader| leader.has_lease(now)) && (is_draining || !is_changing)
}

fn amend_shard(replica: &Replica, next: &mut ClusterMap, suspicion: Suspicion, is_changing: bool) {
    let (context, shard) = (&replica.context, replica.shard);
    let (id, copies) = (context.id(), &mut next.shards[shard]);
    let state = &mut *replica.state.lock();
    // It may have followed a later map than this proposal does, or have yet to follow this one.
    if copies.incarnation != replica.incarnation {
        return;
    }
    match &mut state.role {
        Role::Leader(leader) if leader.term == copies.term => {
            amend_as_leader(replica, leader, next, suspicion, is_changing)
        }
        Role::Follower(follower)
            if state.copies.term == copies.term && copies.backups.contains(&id) =>
        {
            let (primary, silence) = (
                copies.primary,
                suspicion.now - follower.heard_at.max(suspicion.since),
            );
            if silence >= suspicion.patience || context.is_dead(primary) {
                plan::hand_over(copies, id, false);
                worsen(next, primary, Health::Away);
            }
        }
        Role::Gone(Some(_)) if copies.involves(id) => {
            copies.backups.retain(|&backup| backup != id);
            copies.joining.take_if(|it| it.to == id);
            match copies.backups.first() {
                _ if copies.primary != id => {}
                Some(&backup) => plan::hand_over(copies, backup, false),
                None => restart(next, shard, id, context.engine.workers),
            }
            worsen(next, id, Health::Away);
        }
        _ => {}
    }
}

fn amend_as_leader(
    replica: &Replica,
    leader: &mut Leader,
    next: &mut ClusterMap,
    Suspicion {
        since,
        patience,
        now,
    }: Suspicion,
    is_changing: bool,
) {
    let (id, shard) = (replica.context.id(), replica.shard);
    let is_draining = next.member(id).is_some_and(|member| member.is_draining);
    for other in &mut leader.others {
        let is_lost = replica.context.is_dead(other.id) || other.is_lost(since, patience, now);
        let is_wanted = next.member(other.id).is_some_and(plan::is_usable);
        let copies = &mut next.shards[shard];
        let joining = copies.joining.filter(|it| Some(it.id) == other.move_id());
        if is_lost {
            copies.backups.retain(|&backup| backup != other.id);
            copies.joining.take_if(|it| Some(*it) == joining);
            worsen(next, other.id, Health::Away);
        } else if let Some(joining) = joining {
            let hands_over = joining.from == Some(id);
            if !is_wanted {
                copies.joining = None;
            } else if other.is_ready() && (!hands_over || is_draining || !is_changing) {
                other
                    .learner
                    .iter_mut()
                    .for_each(|it| it.is_proposed = true);
                plan::finish_move(copies);
            }
        }
    }
}
