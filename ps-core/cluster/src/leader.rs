//! What a shard's primary knows of the other copies: which entries are committed, and for how long it may serve.

use std::collections::{BTreeMap, BTreeSet};
use std::task::Waker;
use std::time::{Duration, Instant};

use sparsewire_protocol::{Copies, Error, ErrorKind, MemberId, Result};

use crate::LEASE;
use crate::log::Log;

/// Training waits for a new copy that is so far behind.
const LEARNER_LAG_BYTES: u64 = 16 << 20;
/// A copy that speaks, and takes no entry for so long, is given up.
const STALL: Duration = Duration::from_secs(10);

pub(crate) struct Leader {
    pub term: u64,
    /// Whether its engine leads yet.
    pub is_open: bool,
    pub others: Vec<Other>,
    pub lease_end: Option<Instant>,
    /// Its clients' connections, by number.
    pub clients: BTreeMap<u64, Waker>,
    /// The entries that their next replies wait for.
    pub waiting: BTreeSet<(u64, u64)>,
    pub check: Option<Check>,
    /// The tasks that wait for all copies to apply an entry.
    pub loads: Vec<Waker>,
}

/// A backup, or a new copy.
pub(crate) struct Other {
    pub id: MemberId,
    pub link: Link,
    pub received: u64,
    pub applied: u64,
    pub work: u64,
    /// When the last piece was sent for which it has granted the lease.
    pub granted_at: Option<Instant>,
    pub heard_at: Instant,
    /// When it last took an entry, or lacked none.
    pub progress_at: Instant,
    pub has_failed: bool,
    pub learner: Option<Learner>,
}

/// The stream to another copy, by its number.
pub(crate) enum Link {
    Down,
    Dialing(u64),
    Up(u64, Waker),
}

pub(crate) struct Learner {
    /// That of its move.
    pub id: u64,
    /// The entry of its snapshot, and the last two steps of copying.
    pub start: Option<u64>,
    pub steps: [u64; 2],
    /// The last entry and the time, when all rows had been sent. From then on it counts as a backup does.
    pub copied: Option<(u64, Instant)>,
    /// Once it may be a backup in the map, only the map can say that it is not.
    pub is_proposed: bool,
}

/// A comparison of the copies.
pub(crate) struct Check {
    pub id: u64,
    pub bytes: u64,
    /// The entry of its last step so far, and whether no more follow.
    pub step: u64,
    pub is_sent: bool,
    pub outcome: Option<Result<usize>>,
}

impl Link {
    pub fn is(&self, number: u64) -> bool {
        matches!(self, Self::Dialing(own) | Self::Up(own, _) if *own == number)
    }
}

impl Other {
    fn new(id: MemberId, received: u64, learner: Option<u64>, now: Instant) -> Self {
        Self {
            id,
            link: Link::Down,
            received,
            applied: 0,
            work: 0,
            granted_at: None,
            heard_at: now,
            progress_at: now,
            has_failed: false,
            learner: learner.map(|id| Learner {
                id,
                start: None,
                steps: [0; 2],
                copied: None,
                is_proposed: false,
            }),
        }
    }

    pub fn move_id(&self) -> Option<u64> {
        self.learner.as_ref().map(|learner| learner.id)
    }

    /// Whether the map may name it as the next primary, so that replies and the lease depend on it.
    fn counts(&self) -> bool {
        self.learner.as_ref().is_none_or(|learner| {
            learner.is_proposed || (learner.copied.is_some() && !self.has_failed)
        })
    }

    /// Whether it needs the entries after those that it has received.
    pub fn takes_entries(&self) -> bool {
        let has_started = self.learner.as_ref().is_some_and(|it| it.start.is_some());
        self.counts() || (has_started && !self.has_failed)
    }

    /// Whether it is a new copy that could take over: it has all that was committed, and has granted every
    /// lease that still runs.
    pub fn is_ready(&self) -> bool {
        let copied = self.learner.as_ref().and_then(|learner| learner.copied);
        !self.has_failed
            && copied
                .is_some_and(|(index, at)| self.applied >= index && self.granted_at >= Some(at))
    }

    /// Whether it is to be given up, having been awaited for all the time since `since`.
    pub fn is_lost(&self, since: Instant, patience: Duration, now: Instant) -> bool {
        self.has_failed
            || now - self.heard_at.max(since) >= patience
            || now - self.progress_at.max(since) >= STALL
    }
}

impl Leader {
    /// All backups have the entries up to `commit`.
    pub fn new(copies: &Copies, commit: u64, now: Instant) -> Self {
        let backup = |&id: &MemberId| Other::new(id, commit, None, now);
        let mut leader = Self {
            term: copies.term,
            is_open: false,
            others: copies.backups.iter().map(backup).collect(),
            lease_end: None,
            clients: BTreeMap::new(),
            waiting: BTreeSet::new(),
            check: None,
            loads: Vec::new(),
        };
        leader.follow_map(copies, now);
        leader
    }

    pub fn follow_map(&mut self, copies: &Copies, now: Instant) {
        let joining = copies.joining.map(|it| (it.to, Some(it.id)));
        let mut has_lost_one = false;
        self.others.retain_mut(|other| {
            if copies.backups.contains(&other.id) {
                other.learner = None;
                return true;
            }
            has_lost_one |= other.learner.is_none();
            joining == Some((other.id, other.move_id()))
        });
        if has_lost_one {
            self.end_check(Err(Error::new(
                ErrorKind::Disconnected,
                "a backup has gone during the comparison",
            )));
        }
        if let Some((to, id)) = joining.filter(|_| self.learner().is_none()) {
            self.others.push(Other::new(to, 0, id, now));
        }
    }

    pub fn learner(&mut self) -> Option<&mut Other> {
        self.others.iter_mut().find(|it| it.learner.is_some())
    }

    pub fn linked(&mut self, number: u64) -> Option<&mut Other> {
        self.others.iter_mut().find(|other| other.link.is(number))
    }

    pub fn has_lease(&self, now: Instant) -> bool {
        self.lease_end.is_some_and(|end| now < end)
    }

    pub fn renew_lease(&mut self, now: Instant) {
        let counted = self.others.iter().filter(|other| other.counts());
        let granted_at = counted
            .map(|other| other.granted_at)
            .fold(Some(now), Option::min);
        self.lease_end = granted_at.map(|at| at + LEASE);
    }

    /// Moves `commit` on, wakes the replies that waited for that, and trims the log.
    pub fn advance(&mut self, log: &mut Log, commit: &mut u64) {
        let (mut committed, mut needed) = (log.last(), u64::MAX);
        for other in self.others.iter().filter(|other| other.takes_entries()) {
            needed = needed.min(other.received);
            if other.counts() || log.bytes(other.received, u64::MAX) > LEARNER_LAG_BYTES {
                committed = committed.min(other.received);
            }
        }
        let is_news = committed > *commit;
        *commit = committed.max(*commit);
        log.trim(needed.min(*commit));
        while let Some(&(_, client)) = self.waiting.first().filter(|it| it.0 <= *commit) {
            self.waiting.pop_first();
            self.clients.get(&client).inspect(|it| it.wake_by_ref());
        }
        if is_news && self.others.iter().any(|other| self.is_eager(other)) {
            self.wake_streams();
        }
        let backups = || self.others.iter().filter(|other| other.learner.is_none());
        if let Some(check) = self.check.as_ref().filter(|check| check.is_sent)
            && backups().all(|backup| backup.applied >= check.step)
        {
            self.end_check(Ok(backups().count()));
        }
    }

    /// Whether something waits for that copy to apply entries.
    pub fn is_eager(&self, other: &Other) -> bool {
        other.learner.is_some()
            || !self.loads.is_empty()
            || self.check.as_ref().is_some_and(|it| it.outcome.is_none())
    }

    pub fn end_check(&mut self, outcome: Result<usize>) {
        if let Some(check) = &mut self.check {
            check.outcome.get_or_insert(outcome);
        }
    }

    pub fn wake_streams(&self) {
        for other in &self.others {
            if let Link::Up(_, waker) = &other.link {
                waker.wake_by_ref();
            }
        }
    }
}
