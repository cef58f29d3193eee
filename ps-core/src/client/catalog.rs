//! Creates, opens and drops tables, and finds a handle's table again after a server has restarted.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::state::TableState;
use super::{Session, Table};
use crate::wire::{Control, Opened};
use crate::{Error, ErrorKind, Result, TableSpec};

/// How often, and how far apart, a table must be seen incomplete before it counts as damaged.
const WHOLENESS_CHECKS: usize = 10;
const WHOLENESS_PAUSE: Duration = Duration::from_millis(50);

fn ids_of(shares: &[Opened]) -> Vec<u32> {
    shares.iter().map(|share| share.table).collect()
}

impl Session {
    /// Creates the table where it is missing, and opens it.
    pub fn create(self: &Arc<Self>, spec: TableSpec) -> Result<Table> {
        spec.validate()?;
        self.find(&spec.name, true)?;
        // The first server decides between clients that race, and on a seed that is left open.
        let first: Opened = self.ask(0, Control::Create { spec: spec.clone() })?;
        let seed = first.spec.options.init.seed().unwrap_or(0);
        let (spec, mut shares) = (spec.or_seed(seed), vec![first]);
        let create = |_| Control::Create { spec: spec.clone() };
        shares.extend(self.ask_each::<Opened>(1..self.servers(), create)?);
        Ok(self.handle(spec, &ids_of(&shares)))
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

    fn require(&self, name: &str) -> Result<Vec<Opened>> {
        let missing = || Error::new(ErrorKind::NotFound, format!("there is no table {name:?}"));
        self.find(name, false)?.ok_or_else(missing)
    }

    /// Every server's share of the table, if all have one. Unless it is `optional`, the first must.
    ///
    /// It refuses a table of which a server has lost its share. No one writes to a table before it
    /// is on every server, so that is the case if it is missing on one and in use on another.
    fn find(&self, name: &str, optional: bool) -> Result<Option<Vec<Opened>>> {
        let open = |server| Control::Open {
            name: name.to_owned(),
            optional: optional || server > 0,
        };
        let mut lost = 0;
        // Servers answer at different moments, and a load or a drop reaches them one by one.
        for _ in 0..WHOLENESS_CHECKS {
            let shares: Vec<Option<Opened>> = self.ask_each(0..self.servers(), open)?;
            match shares.iter().position(Option::is_none) {
                Some(server) if shares.iter().flatten().any(|share| share.used) => lost = server,
                _ => return Ok(shares.into_iter().collect()),
            }
            std::thread::sleep(WHOLENESS_PAUSE);
        }
        let address = &self.exchange.config.servers[lost];
        let message = format!(
            "server {address} has restarted and lost its share of table {name:?}. Load a checkpoint, or drop the table"
        );
        Err(Error::new(ErrorKind::ServerRestarted, message))
    }

    pub fn drop_table(&self, name: &str) -> Result<()> {
        let mut result = Ok(());
        let mut dropped = false;
        // One by one, because a table that is missing on some servers is dropped from the rest.
        for server in (0..self.servers()).rev() {
            result = self.tell([server], |_| Control::Drop {
                name: name.to_owned(),
            });
            match &result {
                Ok(()) => dropped = true,
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(_) => return result,
            }
        }
        self.tables.lock().remove(name);
        if dropped { Ok(()) } else { result }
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
