//! The coordinator's logic: who has come, who is missing, and when the job starts and ends.
//!
//! It touches no socket and reads no clock. Connections are numbers, and time counts from its start.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::meeting::{Kind, Member, Reply, Request, Shape, Start};
use sparsewire_protocol::limits::{MAX_SERVERS, MAX_WORKERS};
use sparsewire_protocol::{Error, ErrorKind, Result};
use sparsewire_protocol::{Rank, Ranks};

/// The longest host name, with brackets and a port.
const MAX_ADDRESS_BYTES: usize = 264;
const COUNTED: [Kind; 3] = [Kind::Node, Kind::Server, Kind::Worker];

/// One job's members.
#[derive(Debug)]
pub struct Roll {
    job: String,
    shape: Shape,
    deadline: Duration,
    /// By connection. Once the job has started, those that are not done.
    members: BTreeMap<usize, Member>,
    /// What an observer is told, once the job has started.
    start: Option<Start>,
    /// The member that the start waits for, once everyone is here.
    preparing: Option<usize>,
    has_ended: bool,
    outcome: Option<Result<()>>,
    /// Servers and nodes that are done, and wait for the end.
    done: BTreeMap<usize, Member>,
    /// What to send, and on which connection.
    pub outbox: Vec<(usize, Reply)>,
}

impl Roll {
    /// A job that must start within `timeout`, or sooner if a member will not wait so long.
    pub fn new(job: String, shape: Shape, timeout: Duration) -> Self {
        Self {
            job,
            shape,
            deadline: timeout,
            members: BTreeMap::new(),
            start: None,
            preparing: None,
            has_ended: false,
            outcome: None,
            done: BTreeMap::new(),
            outbox: Vec::new(),
        }
    }

    /// Whether every worker has ended.
    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// How the job went, once the coordinator has nothing left to do.
    pub fn outcome(&self) -> Option<&Result<()>> {
        self.outcome.as_ref()
    }

    /// Handles a message.
    pub fn receive(&mut self, connection: usize, request: Request, now: Duration) {
        match request {
            Request::Register { job, .. } if job != self.job => {
                let reply = Reply::OtherJob(self.job.clone());
                self.outbox.push((connection, reply));
            }
            // It belongs to the next job on this port, and will try again.
            Request::Register { .. } if self.has_ended => {
                self.outbox.push((connection, Reply::End))
            }
            Request::Register {
                shape,
                member,
                patience_ms,
                ..
            } => match self.admit(connection, shape, &member) {
                Ok(()) => self.enter(connection, member, now, patience_ms),
                Err(error) => self.outbox.push((connection, Reply::Failed(error))),
            },
            Request::Withdraw { job, member, error } => {
                if job == self.job && self.start.is_none() {
                    self.fail(error.context(describe(&member)));
                }
            }
            Request::Prepared if self.preparing == Some(connection) => self.begin(),
            Request::Prepared => {}
            Request::Done if self.start.is_some() => {
                if let Some(member) = self.members.remove(&connection) {
                    self.done.insert(connection, member);
                    self.end_if_complete();
                }
            }
            Request::Done => self.lose(connection, true),
            Request::Fail(error) => {
                if let Some(member) = self.members.get(&connection).or(self.done.get(&connection)) {
                    self.fail(error.context(describe(member)));
                }
            }
        }
    }

    fn admit(&self, connection: usize, shape: Shape, member: &Member) -> Result<()> {
        let conflict = |message| Err(Error::new(ErrorKind::Conflict, message));
        let mut names = member
            .addresses
            .iter()
            .chain([&member.host])
            .chain(&member.store);
        let (servers, ranks) = (member.addresses.len(), member.ranks);
        let is_sound = match member.kind {
            Kind::Server => (servers, ranks) == (1, 0),
            Kind::Worker => (servers, ranks) == (0, 1),
            Kind::Observer => (servers, ranks) == (0, 0),
            Kind::Node => servers <= MAX_SERVERS && ranks <= MAX_WORKERS,
        };
        if !is_sound
            || names.any(|name| name.len() > MAX_ADDRESS_BYTES)
            || self.members.contains_key(&connection)
        {
            return Err(Error::protocol("the registration is malformed"));
        }
        if shape != self.shape {
            let ours = self.shape;
            return conflict(format!(
                "the job has {ours}, but this process was told {shape}"
            ));
        }
        if member.kind == Kind::Observer {
            return Ok(());
        }
        let (noun, expected) = (noun(member.kind), self.expected(member.kind));
        if let Some(index) = member.index {
            if index >= expected {
                let message = format!("{noun} {index} is outside a job of {expected} {noun}s");
                return Err(Error::invalid(message));
            }
            if let Some(holder) = self.of(member.kind).find(|m| m.index == Some(index)) {
                let host = &holder.host;
                return conflict(format!("{noun} {index} is taken by a process on {host}"));
            }
        }
        // A server may come before the worker that started it.
        let room = match member.kind {
            Kind::Server if self.shape.is_open() => self.shape.workers,
            _ => expected,
        };
        let is_complete = self.start.is_some() || self.preparing.is_some();
        if is_complete || self.of(member.kind).count() == room as usize {
            let job = &self.job;
            return conflict(format!("job {job:?} already has its {expected} {noun}s"));
        }
        Ok(())
    }

    fn enter(&mut self, connection: usize, member: Member, now: Duration, patience_ms: u64) {
        if let Some(start) = &self.start {
            return self.outbox.push((connection, Reply::Start(start.clone())));
        }
        if member.kind != Kind::Observer {
            let theirs = now.saturating_add(Duration::from_millis(patience_ms));
            self.deadline = self.deadline.min(theirs);
        }
        self.members.insert(connection, member);
        self.outbox.push((connection, Reply::Registered));
        if self.preparing.is_none() && COUNTED.iter().all(|&kind| self.absent(kind) == 0) {
            self.begin();
        }
    }

    /// Numbers the members that have no number, host by host. It tells everyone, unless the first
    /// server has yet to prepare.
    fn begin(&mut self) {
        for kind in COUNTED {
            let free = self.untaken(kind);
            let members = self.members.values_mut();
            let mut new: Vec<_> = members
                .filter(|member| member.kind == kind && member.index.is_none())
                .collect();
            new.sort_by(|a, b| a.host.cmp(&b.host));
            for (member, index) in new.into_iter().zip(free) {
                member.index = Some(index);
            }
        }
        let mut order: Vec<_> = self.members.iter().collect();
        order.sort_by_key(|(_, member)| member.index);
        let servers = order.iter().flat_map(|(_, member)| &member.addresses);
        let servers: Vec<String> = servers.cloned().collect();
        let workers: u64 = order.iter().map(|(_, m)| u64::from(m.ranks)).sum();
        if servers.len() > MAX_SERVERS {
            return self.fail(Error::limit("servers", servers.len(), MAX_SERVERS));
        }
        if workers > MAX_WORKERS.into() {
            return self.fail(Error::limit("workers", workers, MAX_WORKERS));
        }
        let first = order.iter().find(|(_, m)| !m.addresses.is_empty());
        if self.preparing.take().is_none()
            && let Some(&(&connection, _)) = first.filter(|(_, member)| member.prepares)
        {
            self.preparing = Some(connection);
            return self.outbox.push((connection, Reply::Prepare(servers)));
        }
        let mut start = Start {
            servers,
            workers: workers as u32,
            rank: 0,
            cluster: order.iter().find_map(|(_, member)| member.cluster.clone()),
            store: order.iter().find_map(|(_, member)| member.store.clone()),
        };
        self.start = Some(start.clone());
        for (&connection, member) in order {
            self.outbox.push((connection, Reply::Start(start.clone())));
            start.rank += member.ranks;
        }
        self.members.retain(|_, m| m.kind != Kind::Observer);
    }

    /// Handles a connection's end. Before the start, a clean one gives the member's place up.
    pub fn lose(&mut self, connection: usize, is_clean: bool) {
        // A node whose workers are done still has servers that the other nodes need.
        let done = self.done.remove(&connection);
        let needed = done.filter(|member| member.kind == Kind::Node && !self.has_ended);
        let Some(member) = self.members.remove(&connection).or(needed) else {
            return;
        };
        let when = match (member.kind, &self.start) {
            (Kind::Observer, _) => return,
            (_, None) if is_clean && self.preparing.is_none() => return,
            // The servers see how a worker ended, and tell the others.
            (Kind::Worker, Some(_)) => return self.end_if_complete(),
            (_, None) => "before the job started",
            (_, Some(_)) => "while the job ran",
        };
        let message = format!("{} died {when}", describe(&member));
        self.fail(Error::new(ErrorKind::Disconnected, message));
    }

    fn end_if_complete(&mut self) {
        let is_served = self.members.values().any(|m| m.kind != Kind::Worker);
        let is_worked = self.members.values().any(|m| m.kind != Kind::Server);
        if !(self.has_ended || is_served && is_worked) {
            self.has_ended = true;
            self.tell_all(&Reply::End);
        }
        if !is_served {
            self.outcome.get_or_insert(Ok(()));
        }
    }

    /// Fails the job if it is late to start.
    pub fn tick(&mut self, now: Duration) {
        if now >= self.deadline
            && let Some(missing) = self.missing()
        {
            let seconds = now.as_secs_f64();
            let message = format!("the job did not start within {seconds:.1}s: missing {missing}");
            let ranks = self.missing_indices(Kind::Worker).unwrap_or_default();
            self.fail(Error::new(ErrorKind::TimedOut, message).with_ranks(&ranks));
        }
    }

    /// Ends the job for everyone.
    pub fn fail(&mut self, error: Error) {
        if self.outcome.is_none() {
            self.tell_all(&Reply::Failed(error.clone()));
            self.outcome = Some(Err(error));
        }
    }

    fn tell_all(&mut self, reply: &Reply) {
        let everyone = self.members.keys().chain(self.done.keys());
        self.outbox.extend(everyone.map(|&to| (to, reply.clone())));
    }

    /// Who the start waits for, in words.
    pub fn missing(&self) -> Option<String> {
        if self.preparing.is_some() && self.outcome.is_none() {
            return Some("the end of the first server's restore".into());
        }
        let kinds = COUNTED.into_iter().filter(|&kind| self.absent(kind) > 0);
        let parts = kinds.map(|kind| {
            let (absent, expected, noun) = (self.absent(kind), self.expected(kind), noun(kind));
            let detail = match self.missing_indices(kind) {
                Some(indices) => Ranks(&indices).to_string(),
                None => {
                    let hosts: BTreeSet<_> = self.of(kind).map(|m| m.host.as_str()).collect();
                    let shown: Vec<_> = hosts.iter().copied().take(32).collect();
                    let more = if shown.len() < hosts.len() {
                        ", ..."
                    } else {
                        ""
                    };
                    format!("the others are on {}{more}", shown.join(", "))
                }
            };
            format!("{absent} of {expected} {noun}s ({detail})")
        });
        let is_waiting = self.start.is_none() && self.outcome.is_none();
        is_waiting.then(|| parts.collect::<Vec<_>>().join(" and "))
    }

    /// The numbers of those missing, if everyone present has one.
    fn missing_indices(&self, kind: Kind) -> Option<Vec<Rank>> {
        let free = self.untaken(kind);
        (free.len() == self.absent(kind)).then(|| free.into_iter().map(Rank).collect())
    }

    fn untaken(&self, kind: Kind) -> Vec<u32> {
        let taken: BTreeSet<u32> = self.of(kind).filter_map(|member| member.index).collect();
        (0..self.expected(kind))
            .filter(|index| !taken.contains(index))
            .collect()
    }

    fn of(&self, kind: Kind) -> impl Iterator<Item = &Member> {
        self.members.values().filter(move |m| m.kind == kind)
    }

    fn absent(&self, kind: Kind) -> usize {
        (self.expected(kind) as usize).saturating_sub(self.of(kind).count())
    }

    fn expected(&self, kind: Kind) -> u32 {
        match kind {
            Kind::Server if self.shape.is_open() => {
                self.members.values().filter(|m| m.has_server).count() as u32
            }
            Kind::Server => self.shape.servers,
            Kind::Worker => self.shape.workers,
            Kind::Node => self.shape.nodes,
            Kind::Observer => 0,
        }
    }
}

fn noun(kind: Kind) -> &'static str {
    match kind {
        Kind::Server => "server",
        Kind::Worker => "worker",
        Kind::Node => "node",
        Kind::Observer => "client",
    }
}

fn describe(member: &Member) -> String {
    let (noun, host) = (noun(member.kind), &member.host);
    match member.index {
        Some(index) => format!("{noun} {index} on {host}"),
        None => format!("a {noun} on {host}"),
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    const SHAPE: Shape = Shape {
        servers: 2,
        workers: 3,
        nodes: 0,
    };

    fn register(kind: Kind, index: Option<u32>) -> Request {
        let mut member = Member::new(kind, index);
        member.addresses = vec!["a:1".into(); (kind == Kind::Server).into()];
        Request::Register {
            job: "job".into(),
            shape: SHAPE,
            member,
            patience_ms: u64::MAX,
        }
    }

    #[test]
    fn any_comings_and_goings_give_each_rank_once() {
        let mut started = 0;
        for seed in 0..500 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut roll = Roll::new("job".into(), SHAPE, Duration::MAX);
            let mut asked = Vec::new();
            while roll.missing().is_some() && asked.len() < 30 {
                let kinds = [Kind::Server, Kind::Worker, Kind::Observer, Kind::Node];
                let (kind, index) = (kinds[rng.usize(..4)], rng.bool().then(|| rng.u32(..5)));
                if rng.u8(..4) == 0 {
                    roll.lose(rng.usize(..=asked.len()), true);
                }
                roll.receive(asked.len(), register(kind, index), Duration::from_secs(1));
                asked.push((kind, index));
            }
            let mut ranks = Vec::new();
            for (to, reply) in &roll.outbox {
                if let (Reply::Start(start), (Kind::Worker, index)) = (reply, asked[*to]) {
                    assert_eq!((start.servers.len(), start.workers), (2, 3));
                    assert_eq!(start.rank, index.unwrap_or(start.rank), "seed {seed}");
                    ranks.push(start.rank);
                }
            }
            ranks.sort_unstable();
            if roll.missing().is_none() {
                assert_eq!(ranks, [0, 1, 2], "seed {seed}");
                started += 1;
            }
        }
        assert!(started > 100, "{started}");
    }

    #[test]
    fn no_one_starts_before_the_first_server_has_prepared() {
        let mut roll = Roll::new("job".into(), SHAPE, Duration::MAX);
        let servers = [1, 0].map(|index| (Kind::Server, Some(index)));
        let others =
            [Kind::Worker, Kind::Worker, Kind::Worker, Kind::Observer].map(|it| (it, None));
        for (connection, (kind, index)) in servers.into_iter().chain(others).enumerate() {
            let mut request = register(kind, index);
            if let Request::Register { member, .. } = &mut request {
                member.prepares = kind == Kind::Server;
            }
            roll.receive(connection, request, Duration::ZERO);
        }
        roll.receive(0, Request::Prepared, Duration::ZERO);
        roll.outbox
            .retain(|(_, it)| !matches!(it, Reply::Registered));
        assert!(matches!(roll.outbox[..], [(1, Reply::Prepare(_))]));
        roll.outbox.clear();
        roll.receive(1, Request::Prepared, Duration::ZERO);
        let starts = roll
            .outbox
            .iter()
            .filter(|it| matches!(it.1, Reply::Start(_)));
        assert_eq!(starts.count(), 6);
    }

    #[test]
    fn the_deadline_gives_the_missing_ranks() {
        let mut roll = Roll::new("job".into(), SHAPE, Duration::from_secs(2));
        roll.receive(0, register(Kind::Worker, Some(1)), Duration::ZERO);
        roll.tick(Duration::from_secs(1));
        assert!(roll.outcome().is_none());
        roll.tick(Duration::from_secs(2));
        let Some((0, Reply::Failed(error))) = roll.outbox.last() else {
            panic!("{:?}", roll.outbox);
        };
        assert_eq!(error.ranks(), [0, 2]);
    }
}
