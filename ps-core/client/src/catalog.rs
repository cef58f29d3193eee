//! Creates, opens and drops tables, and finds a handle's table again after a server has restarted.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use sparsewire_protocol::{Change, Control, Opened, ServerId, TableId};
use sparsewire_transport::lock::Mutex;

use crate::change::{self, Lock};
use crate::state::TableState;
use crate::{Error, ErrorKind, Result, Session, Table, TableSpec};

const READER_PAUSE: Duration = Duration::from_millis(20);
const READER_PAUSES: u32 = 100;

/// The tables that a client has opened. All its handles to one table share their state.
#[derive(Default)]
pub(crate) struct Catalog(Mutex<BTreeMap<String, Arc<TableState>>>);

/// Each server's share of a table, where it has one.
type Shares = Vec<Option<Opened>>;

/// Whether every server has the same table. A drop and a create may have reached only some.
fn is_whole(shares: &Shares) -> bool {
    let id = |share: &Option<Opened>| share.as_ref().map(|share| share.table);
    shares[0].is_some() && shares.iter().all(|share| id(share) == id(&shares[0]))
}

fn seed_of(shares: &Shares) -> Option<u64> {
    shares.iter().flatten().next()?.spec.options.init.seed()
}

/// Asks every server for its share. With `spec`, it must have that definition; without, the first
/// server must have one.
fn look(session: &Session, name: &str, spec: Option<&TableSpec>) -> Result<Shares> {
    session.ask_each(session.all(), |server| Control::Open {
        name: name.to_owned(),
        optional: spec.is_some() || server != ServerId::FIRST,
        spec: spec.cloned(),
    })
}

/// Every server's share of the table.
fn require(session: &Session, name: &str) -> Result<Vec<Opened>> {
    let (mut shares, mut pauses) = (look(session, name, None)?, 0);
    // A change may be on its way to the other servers. Under the lock, none is.
    while !is_whole(&shares) {
        let lock = Lock::take_unless(session, || {
            look(session, name, None).map(|it| is_whole(&it))
        });
        let lock = match lock {
            // A client that may only read gives the change time instead.
            Err(error) if error.kind() == ErrorKind::Refused => {
                session.exchange.enter()?.pause(READER_PAUSE)?;
                pauses += 1;
                None
            }
            lock => lock?,
        };
        shares = look(session, name, None)?;
        if (lock.is_some() || pauses == READER_PAUSES) && !is_whole(&shares) {
            let is_used = shares.iter().flatten().any(|share| share.used);
            return Err(match shares.iter().position(Option::is_none) {
                Some(server) if is_used => session.exchange.holders().lost_share(server, name),
                _ => Error::new(ErrorKind::NotFound, format!("there is no table {name:?}")),
            });
        }
    }
    Ok(shares.into_iter().flatten().collect())
}

impl Catalog {
    pub fn tables(&self) -> Vec<Arc<TableState>> {
        self.0.lock().values().cloned().collect()
    }

    /// Creates the table where it is missing, and opens it.
    pub fn create(&self, session: &Arc<Session>, spec: TableSpec) -> Result<Table> {
        spec.validate()?;
        change::persist(session, || self.try_create(session, spec.clone())).map_err(|error| {
            match error.kind() {
                ErrorKind::Refused => {
                    error.context(format_args!("cannot create table {:?}", spec.name))
                }
                _ => error,
            }
        })
    }

    fn try_create(&self, session: &Arc<Session>, spec: TableSpec) -> Result<Table> {
        let look = || look(session, &spec.name, Some(&spec));
        let mut shares = look()?;
        // Another client may create it first, or drop it again.
        while !is_whole(&shares) {
            if let Some(lock) = Lock::take_unless(session, || look().map(|it| is_whole(&it)))? {
                shares = look()?;
                if is_whole(&shares) {
                    break;
                } else if shares.iter().all(Option::is_some) {
                    let message = format!(
                        "the servers hold different tables named {:?}. Drop it",
                        spec.name
                    );
                    return Err(Error::new(ErrorKind::Conflict, message));
                }
                let spec = seed_of(&shares).map_or(spec.clone(), |seed| spec.clone().or_seed(seed));
                lock.apply(Change::Create { spec }, &|_, _| {})?;
            }
            shares = look()?;
        }
        let (seed, shares) = (
            seed_of(&shares).unwrap_or(0),
            Vec::from_iter(shares.into_iter().flatten()),
        );
        let spec = if shares[0].is_copy {
            shares[0].spec.clone()
        } else {
            spec.or_seed(seed)
        };
        self.handle(session, spec, &shares)
    }

    /// A handle to the table of this name and id, if it is open.
    pub fn known(&self, session: &Arc<Session>, name: &str, id: TableId) -> Option<Table> {
        let state = self.0.lock().get(name).filter(|it| it.id() == id)?.clone();
        Some(Table {
            session: session.clone(),
            state,
            priority: 0,
        })
    }

    /// Opens a table that is on every server.
    pub fn open(&self, session: &Arc<Session>, name: &str) -> Result<Table> {
        let shares = require(session, name)?;
        self.handle(session, shares[0].spec.clone(), &shares)
    }

    fn handle(&self, session: &Arc<Session>, spec: TableSpec, shares: &[Opened]) -> Result<Table> {
        let mut tables = self.0.lock();
        let state = match tables.get(&spec.name) {
            Some(known) if known.id() == shares[0].table || known.may_become(&spec) => {
                known.clone()
            }
            _ => Arc::new(TableState::new(spec, session.map)),
        };
        state.bind(shares);
        tables.insert(state.spec.name.clone(), state.clone());
        drop(tables);
        crate::mapped::prepare(session, &state)?;
        Ok(Table {
            session: session.clone(),
            state,
            priority: 0,
        })
    }

    pub fn drop_table(&self, session: &Session, name: &str) -> Result<()> {
        let dropped = change::make(
            session,
            Change::Drop {
                name: name.to_owned(),
            },
        );
        let mut tables = self.0.lock();
        match &dropped {
            // A load may yet bring back a table that went with its servers.
            Err(_)
                if tables
                    .get(name)
                    .is_some_and(|state| state.is_unbound.load(SeqCst)) => {}
            Err(error) if error.kind() != ErrorKind::NotFound => {}
            _ => _ = tables.remove(name),
        }
        dropped
    }

    /// A worker that had left is back, and each server awaits it from another round on.
    pub fn note_rejoined(&self, session: &Session) {
        let is_affected = |table: &Arc<TableState>| {
            table.push_target().round.is_some() && !table.is_unbound.load(SeqCst)
        };
        for table in self.tables().into_iter().filter(is_affected) {
            // A table that is gone, or a server that is, says so to the next call.
            if let Ok(shares) = session.ask_all(&Control::Describe { table: table.id() }) {
                table.bind(&shares);
            }
        }
    }
}

impl TableState {
    /// Whether its handles, whose table went with a server, can refer to one of this definition.
    fn may_become(&self, spec: &TableSpec) -> bool {
        self.is_unbound.load(SeqCst) && spec.can_replace(&self.spec).is_ok()
    }
}

impl Table {
    /// Makes sure that the handle has its table's id.
    #[inline]
    pub(crate) fn bind(&self) -> Result<()> {
        if self.state.is_unbound.load(SeqCst) {
            return self.bind_by_name();
        }
        Ok(())
    }

    #[cold]
    fn bind_by_name(&self) -> Result<()> {
        let (name, ours) = (self.name(), self.spec());
        let shares = require(&self.session, name).map_err(|error| match error.kind() {
            ErrorKind::NotFound => Error::new(
                ErrorKind::ServerRestarted,
                format!("table {name:?} was lost when its servers restarted. Load a checkpoint, or create it again"),
            ),
            _ => error,
        })?;
        let theirs = &shares[0].spec;
        theirs.can_replace(ours).map_err(|problem| {
            let message = format!(
                "table {name:?} has {problem} since its servers restarted: it was ({ours}), and is ({theirs}). Open it again"
            );
            Error::new(ErrorKind::Conflict, message)
        })?;
        let tables = self.session.catalog.0.lock();
        if !tables
            .get(name)
            .is_some_and(|known| Arc::ptr_eq(known, &self.state))
        {
            return Err(Error::new(
                ErrorKind::NotFound,
                "the table has been dropped",
            ));
        }
        self.state.bind(&shares);
        Ok(())
    }
}
