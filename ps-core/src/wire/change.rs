//! Changes that every server makes, or none, and all in one order.
//!
//! ```text
//! Lock (first server)  Lock (others)  Prepare (all)  Commit (first server)  Commit (others)
//! ```
//!
//! The first server's lock orders changes, and its commit is the decision. Whatever can fail does
//! so in `Prepare`. If the client is lost after that, any other asks the first server for the
//! outcome and passes it on. No change is prepared while an earlier one is open on any server, so
//! the first server need only remember its last.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::optim::{Optimizer, Schedule};
use crate::{Error, ErrorKind, Result, TableSpec};

/// What is to change. Tables go by their ids on the server that is told.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "do", rename_all = "snake_case")]
#[allow(missing_docs, reason = "docs/protocol.md describes the fields")]
pub enum Change {
    /// Creates the table where it is missing.
    Create {
        spec: TableSpec,
    },
    Drop {
        name: String,
    },
    Clear {
        table: u32,
    },
    /// Without a table, it sets the default.
    SetOptimizer {
        table: Option<u32>,
        optimizer: Optimizer,
    },
    SetSchedule {
        schedule: Schedule,
    },
    /// Puts in place what this checkpoint operation has staged.
    Load {
        operation: u64,
    },
}

/// The reply to a `Lock` that was not granted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Busy {
    /// The change that has the lock.
    pub id: u64,
    /// It rises while changes get on.
    pub activity: u64,
}

/// One server's share of a table that is held for a change or a save.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HeldTable {
    /// The table's name.
    pub name: String,
    /// Its id on this server.
    pub id: u32,
    /// Whether it has been written to.
    pub used: bool,
    /// For a synchronous table, the rounds applied.
    pub round: Option<u64>,
    /// Its rounds' generation.
    pub generation: u64,
    /// Whether its rounds have failed.
    pub failed: bool,
}

/// A table's name, and its share on each server that has one.
pub type Shares<'a> = (&'a str, Vec<Option<&'a HeldTable>>);

/// Joins the servers' lists of held tables, in the first server's order.
pub fn by_table<'a>(servers: &[&'a [HeldTable]]) -> Vec<Shares<'a>> {
    let (mut tables, mut positions) = (Vec::<Shares<'_>>::new(), BTreeMap::new());
    for (server, shares) in servers.iter().enumerate() {
        for share in *shares {
            let position = *positions.entry(&share.name).or_insert_with(|| {
                tables.push((&share.name, vec![None; servers.len()]));
                tables.len() - 1
            });
            tables[position].1[server] = Some(share);
        }
    }
    tables
}

/// What every server needs to know of the others, to make a change at the same round. Tables go by
/// the [hashes](crate::hash_key) of their names.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Decision {
    /// The rounds that tables apply first, because some server has.
    pub rounds: Vec<(u64, u64)>,
    /// The tables that forget their rounds and their failure, and whether any server's has failed.
    pub restart: Vec<(u64, bool)>,
    /// The generation of those, and of new tables.
    pub generation: u64,
}

impl Decision {
    /// The decision on `change`, from what each server has held for it.
    pub fn new(change: &Change, held: &[&[HeldTable]]) -> Result<Self> {
        let tables = by_table(held);
        if let (Change::Drop { name }, []) = (change, &tables[..]) {
            let message = format!("there is no table {name:?}");
            return Err(Error::new(ErrorKind::NotFound, message));
        }
        let latest = held.iter().copied().flatten().map(|it| it.generation).max();
        let mut decision = Self {
            generation: latest.unwrap_or(0).saturating_add(1),
            ..Self::default()
        };
        for (name, shares) in &tables {
            let (key, rounds) = (
                crate::hash_key(name, 0),
                shares.iter().flatten().filter_map(|it| it.round),
            );
            let is_whole = shares.iter().all(Option::is_some);
            let has_failed = shares.iter().flatten().any(|it| it.failed);
            let restarts = match change {
                Change::Clear { .. } => true,
                Change::Create { .. } => !is_whole,
                Change::Load { .. } => !is_whole || has_failed,
                _ => false,
            };
            match (rounds.clone().min(), rounds.max()) {
                (Some(_), _) if restarts => decision.restart.push((key, has_failed)),
                (Some(least), Some(most)) if least < most => decision.rounds.push((key, most)),
                _ => {}
            }
        }
        Ok(decision)
    }
}
