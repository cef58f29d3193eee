//! Keeps a follower's tables equal to those of servers that train. `sparsewire serve --follow` runs this.

mod copy;

use std::collections::BTreeMap;
use std::time::Instant;

use sparsewire_engine::Mirror;
use sparsewire_protocol::{Control, Listed, Listing, TableId};

use self::copy::{Followed, Round};
use crate::{Client, ClientConfig, Error, ErrorKind, Result};

/// Which rows a table began with. A copy follows one origin, and is replaced whole for another.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Origin {
    /// The list of servers, or the cluster.
    source: u64,
    id: TableId,
    loaded: u32,
}

/// What a [step](Follower::step) has left to do.
#[derive(Debug, Default)]
pub struct Step {
    /// Whether the next step is due at once.
    pub lacks_more: bool,
    /// Why a table cannot be followed. The others are.
    pub failure: Option<Error>,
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

    /// Connects to servers that train. A wrong list fails here, and never for their own clients.
    pub fn connect(config: &ClientConfig) -> Result<Client> {
        Client::connect(&ClientConfig {
            follows: true,
            ..config.clone()
        })
    }

    /// Its clients see everything that was acknowledged before this moment.
    pub fn as_of(&self) -> Option<Instant> {
        self.as_of
    }

    /// Fetches what has changed on the servers of `source`, and some of what it lacks. A failure leaves every row as
    /// it was at some time.
    pub fn step(&mut self, source: &Client) -> Result<Step> {
        let session = &source.session;
        let start = session.exchange.enter()?.now();
        let listing: Listing = session.ask_first(&Control::Catalog { tables: true })?;
        self.round.begin(start, listing.loads);
        // A scratch table that came with a checkpoint has a model's dense weights.
        let is_wanted = |it: &&Listed| !it.spec.is_scratch() || it.loaded != 0;
        let listed = listing.tables.iter().filter(is_wanted);
        let listed = BTreeMap::from_iter(listed.map(|it| (&*it.spec.name, it)));
        self.next.retain(|name, _| listed.contains_key(&**name));

        // A job that has restarted creates its tables, and sets its dense tensors, before it loads them.
        let has_rows = self.live.values().any(|it| !it.copy.spec().kind.is_dense());
        let is_written = |it: &&Listed| it.used && !(has_rows && it.spec.kind.is_dense());
        let has_begun = listing.loads > 0 || listing.step > 0 || listed.values().any(is_written);
        if !has_begun
            && self
                .live
                .values()
                .any(|it| it.origin.source != session.map.cluster)
        {
            return Ok(Step::default());
        }

        let (mut step, mut as_of) = (Step::default(), Some(start));
        for table in listed.values() {
            let origin = Origin {
                source: session.map.cluster,
                id: table.id,
                loaded: table.loaded,
            };
            match self.follow(source, table, origin) {
                Ok((has_more, fresh)) => {
                    (step.lacks_more, as_of) = (step.lacks_more || has_more, as_of.min(fresh))
                }
                // The next listing says what has become of it.
                Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Moved) => {
                    as_of = None
                }
                Err(error) if is_tables_own(error.kind()) => {
                    (step.failure, as_of) = (step.failure.or(Some(error)), None)
                }
                Err(error) => return Err(error),
            }
        }
        // Servers that have started anew lack tables that no one has dropped. Dense weights are of one checkpoint.
        let is_dropped = |name: &str, it: &Followed| {
            (it.origin.source == session.map.cluster || it.copy.spec().is_scratch())
                && !listed.contains_key(name)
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
        Ok(step)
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
