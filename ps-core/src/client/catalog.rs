//! Creates, opens and drops tables, and finds a handle's table again after a server has restarted.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::state::TableState;
use super::{Session, Table};
use crate::wire::{Change, Control, Opened};
use crate::{Error, ErrorKind, Result, TableSpec};

/// Each server's share of a table, where it has one.
type Shares = Vec<Option<Opened>>;

fn is_whole(shares: &Shares) -> bool {
    shares.iter().all(Option::is_some)
}

fn seed_of(shares: &Shares) -> Option<u64> {
    shares.iter().flatten().next()?.spec.options.init.seed()
}

fn ids_of(shares: &[Opened]) -> Vec<u32> {
    shares.iter().map(|share| share.table).collect()
}

impl Session {
    /// Creates the table where it is missing, and opens it.
    pub fn create(self: &Arc<Self>, spec: TableSpec) -> Result<Table> {
        spec.validate()?;
        let look = || self.look(&spec.name, Some(&spec));
        let mut shares = look()?;
        // Another client may create it first, or drop it again.
        while !is_whole(&shares) {
            if self.servers() == 1 {
                self.change(|_| Change::Create { spec: spec.clone() })?;
            } else if let Some(lock) = self.lock_unless(|| look().map(|it| is_whole(&it)))? {
                shares = look()?;
                self.check_not_lost(&spec.name, &shares)?;
                let spec = seed_of(&shares).map_or(spec.clone(), |seed| spec.clone().or_seed(seed));
                lock.apply(|_| Change::Create { spec: spec.clone() })?;
            }
            shares = look()?;
        }
        let seed = seed_of(&shares).unwrap_or(0);
        let shares = Vec::from_iter(shares.into_iter().flatten());
        Ok(self.handle(spec.or_seed(seed), &ids_of(&shares)))
    }

    /// Opens a table that is on every server.
    pub fn open_table(self: &Arc<Self>, name: &str) -> Result<Table> {
        let shares = self.require(name)?;
        Ok(self.handle(shares[0].spec.clone(), &ids_of(&shares)))
    }

    /// All of a client's handles to one table share their state.
    fn handle(self: &Arc<Self>, spec: TableSpec, ids: &[u32]) -> Table {
        let mut tables = self.tables.lock();
        let state = match tables.get(&spec.name) {
            Some(known) if known.has_ids(ids) || known.may_become(&spec) => known.clone(),
            _ => Arc::new(TableState::new(spec, ids)),
        };
        state.bind(ids);
        tables.insert(state.spec.name.clone(), state.clone());
        Table {
            session: self.clone(),
            state,
            priority: 0,
        }
    }

    /// Every server's share of the table.
    fn require(&self, name: &str) -> Result<Vec<Opened>> {
        let mut shares = self.look(name, None)?;
        if !is_whole(&shares) {
            // A change may be on its way to the other servers. Under the lock, none is.
            let _lock = self.lock_unless(|| self.look(name, None).map(|it| is_whole(&it)))?;
            shares = self.look(name, None)?;
            self.check_not_lost(name, &shares)?;
        }
        let missing = || Error::new(ErrorKind::NotFound, format!("there is no table {name:?}"));
        shares
            .into_iter()
            .collect::<Option<_>>()
            .ok_or_else(missing)
    }

    /// Asks every server for its share. With `spec`, it must have that definition; without, the
    /// first server must have one.
    fn look(&self, name: &str, spec: Option<&TableSpec>) -> Result<Shares> {
        self.ask_each(0..self.servers(), |server| Control::Open {
            name: name.to_owned(),
            optional: spec.is_some() || server > 0,
            spec: spec.cloned(),
        })
    }

    /// Refuses a table that is in use on one server and missing on another.
    fn check_not_lost(&self, name: &str, shares: &Shares) -> Result<()> {
        let is_used = shares.iter().flatten().any(|share| share.used);
        match shares.iter().position(Option::is_none) {
            Some(server) if is_used => Err(Error::lost_share(
                &self.exchange.config.servers[server],
                name,
            )),
            _ => Ok(()),
        }
    }

    pub fn drop_table(&self, name: &str) -> Result<()> {
        let dropped = self.change(|_| Change::Drop {
            name: name.to_owned(),
        });
        let is_unbound = |state: &Arc<TableState>| state.is_unbound.load(SeqCst);
        let mut tables = self.tables.lock();
        match &dropped {
            // A load may yet bring back a table that went with its servers.
            Err(_) if tables.get(name).is_some_and(is_unbound) => {}
            Err(error) if error.kind() != ErrorKind::NotFound => {}
            _ => _ = tables.remove(name),
        }
        dropped
    }
}

impl TableState {
    /// Whether its handles, whose table went with a server, can refer to one of this definition.
    fn may_become(&self, spec: &TableSpec) -> bool {
        self.is_unbound.load(SeqCst) && spec.can_replace(&self.spec).is_ok()
    }
}

impl Table {
    /// Makes sure that the handle has its table's ids.
    #[inline]
    pub(super) fn bind(&self) -> Result<()> {
        if self.state.is_unbound.load(SeqCst) {
            return self.bind_by_name();
        }
        Ok(())
    }

    #[cold]
    fn bind_by_name(&self) -> Result<()> {
        let (name, ours) = (self.name(), self.spec());
        let shares = self.session.require(name).map_err(|error| match error.kind() {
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
        let tables = self.session.tables.lock();
        if !tables
            .get(name)
            .is_some_and(|known| Arc::ptr_eq(known, &self.state))
        {
            return Err(Error::new(
                ErrorKind::NotFound,
                "the table has been dropped",
            ));
        }
        self.state.bind(&ids_of(&shares));
        Ok(())
    }
}
