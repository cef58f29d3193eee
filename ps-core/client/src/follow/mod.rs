//! Keeps a follower's tables equal to those of servers that train. `sparsewire serve --follow` runs this.

mod copy;

use std::collections::BTreeMap;
use std::time::Instant;

use sparsewire_engine::Mirror;
use sparsewire_protocol::{Control, Listed, Listing, TableId};

use self::copy::{Followed, Round};
use crate::{Client, ErrorKind, Result};

/// Which rows a table began with. A copy follows one origin, and is replaced whole for another.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Origin {
    /// The list of servers, or the cluster.
    source: u64,
    id: TableId,
    loaded: u32,
}

/// A follower's state between its [steps](Self::step). It outlasts any connection.
pub struct Follower {
    mirror: Mirror,
    /// The copies that clients see, and those that are being filled beside them.
    live: BTreeMap<String, Followed>,
    next: BTreeMap<String, Followed>,
    round: Round,
    as_of: Option<Instant>,
}

impl Follower {
    /// One that has nothing yet.
    pub fn new(mirror: Mirror) -> Self {
        Self {
            mirror,
            live: BTreeMap::new(),
            next: BTreeMap::new(),
            round: Round::default(),
            as_of: None,
        }
    }

    /// Its clients see everything that was acknowledged before this moment.
    pub fn as_of(&self) -> Option<Instant> {
        self.as_of
    }

    /// Fetches what has changed on the servers of `source`, and some of what it lacks. Returns whether it lacks more,
    /// so that the next step is due at once. A failure leaves every row as it was at some time.
    pub fn step(&mut self, source: &Client) -> Result<bool> {
        let session = &source.session;
        let start = session.exchange.enter()?.now();
        let listing: Listing = session.ask_first(&Control::Catalog { tables: true })?;
        self.round.begin(start, listing.loads);
        let listed = listing.tables.iter().filter(|it| !it.spec.is_scratch());
        let listed = BTreeMap::from_iter(listed.map(|it| (&*it.spec.name, it)));
        self.next.retain(|name, _| listed.contains_key(&**name));

        let (mut result, mut is_busy, mut as_of) = (Ok(()), false, Some(start));
        for table in listed.values() {
            let origin = Origin {
                source: session.map.cluster,
                id: table.id,
                loaded: table.loaded,
            };
            match self.follow(source, table, origin) {
                Ok((has_more, fresh)) => (is_busy, as_of) = (is_busy || has_more, as_of.min(fresh)),
                // The next listing says what has become of it.
                Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Moved) => {
                    as_of = None
                }
                Err(error) if is_tables_own(error.kind()) => {
                    (result, as_of) = (result.and(Err(error)), None)
                }
                Err(error) => return Err(error),
            }
        }
        // Servers that have started anew lack tables that no one has dropped.
        let is_dropped = |name: &str, it: &Followed| {
            it.origin.source == session.map.cluster && !listed.contains_key(name)
        };
        let has_news =
            !self.next.is_empty() || self.live.iter().any(|(name, it)| is_dropped(name, it));
        if has_news && self.round.has_all && self.next.values().all(Followed::is_whole) {
            let copies = Vec::from_iter(self.next.values().map(|it| &it.copy));
            let gone = |name: &str| self.live.get(name).is_some_and(|it| is_dropped(name, it));
            self.mirror
                .publish(&copies, &gone, listing.checkpoint.clone())?;
            self.live.retain(|name, it| !is_dropped(name, it));
            self.live.append(&mut self.next);
        }
        if self.next.is_empty() && (self.live.is_empty() || !listed.is_empty()) {
            self.as_of = self.as_of.max(as_of);
            self.mirror.set_step(listing.step);
        }
        result.map(|()| is_busy)
    }

    /// Updates one table's copy. Returns whether it lacks more, and the moment that it has everything of.
    fn follow(
        &mut self,
        source: &Client,
        table: &Listed,
        origin: Origin,
    ) -> Result<(bool, Option<Instant>)> {
        let name = &table.spec.name;
        self.next
            .get(name)
            .is_some_and(|it| it.origin != origin)
            .then(|| self.next.remove(name));
        let followed = match self.live.get_mut(name) {
            Some(live) if live.origin == origin => live,
            // A job that has restarted creates its tables before it loads them.
            Some(_) if !table.used => return Ok((false, None)),
            _ if self.next.contains_key(name) => self.next.get_mut(name).expect("it is there"),
            _ => {
                let copy = self
                    .mirror
                    .allocate(&table.spec)
                    .inspect_err(|_| self.round.has_all = false)?;
                self.next
                    .entry(name.clone())
                    .or_insert(Followed::new(origin, copy))
            }
        };
        let has_more = followed.update(source, name, &mut self.round)?;
        Ok((has_more, followed.as_of()))
    }
}

/// Whether other tables can still be followed.
fn is_tables_own(kind: ErrorKind) -> bool {
    use ErrorKind::*;
    matches!(
        kind,
        OutOfMemory
            | Disk
            | NotFinite
            | RoundFailed
            | WorkerDied
            | Conflict
            | LimitExceeded
            | InvalidArgument
    )
}
