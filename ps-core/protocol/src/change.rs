//! Changes that every server makes, or none, and all in one order.
//!
//! ```text
//! Lock (first server)  Lock (others)  Prepare (all)  Commit (first server)  Commit (others)
//!                                                   ^ a save has its steps (all) here
//! ```
//!
//! The first server's lock orders changes, and its commit is the decision. Whatever can fail does
//! so before that. If the client is lost, any other asks the first server for the outcome and
//! passes it on. No change is prepared while an earlier one is open on any server, so the first
//! server need only remember its last.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use sparsewire_store::optim::{Optimizer, Schedule};

use crate::{ChangeId, Error, ErrorKind, Result, TableId, TableSpec, hash_key};

/// What is to change.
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
        table: TableId,
    },
    /// Without a table, it sets the default.
    SetOptimizer {
        table: Option<TableId>,
        optimizer: Optimizer,
    },
    SetSchedule {
        schedule: Schedule,
    },
    /// Saves these tables, or all. With `is_last`, it is the save that exiting servers wait for. With a
    /// `base`, servers write only what has changed since that checkpoint, where they can.
    Save {
        name: String,
        #[serde(default)]
        base: Option<String>,
        tables: Option<Vec<String>>,
        is_last: bool,
    },
    /// Loads these tables, or all. With `keep_modes`, those that exist keep their mode, their way of
    /// reducing, their types and their settings for eviction.
    Load {
        name: String,
        tables: Option<Vec<String>>,
        keep_modes: bool,
    },
}

/// One step of a save that is prepared. Each replies [`Saved`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SaveStep {
    /// Applies rounds up to these, and says which complete the workers' batch.
    Level(Vec<(TableId, u64)>),
    /// Fixes the moment that is saved, and lets the tables apply rounds again.
    Mark(Decision),
    /// Writes the server's share.
    Write,
}

/// The reply to a [`SaveStep`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Saved {
    /// The bytes of rows that were written.
    pub bytes: u64,
    /// For each synchronous table, the last round of the batch that has closed.
    pub rounds: Vec<(TableId, u64)>,
    /// Whether more rounds of the batch are to come.
    pub is_mid_batch: bool,
}

/// Which checkpoint one is.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct CheckpointInfo {
    /// Its name in the checkpoint directory.
    pub name: String,
    /// Tells it from any other, of the same name too.
    pub id: String,
    /// When it was saved, in milliseconds since 1970.
    pub saved_at_ms: u64,
    /// Its global step.
    pub step: u64,
    /// The length of its parts, including those that it shares with other checkpoints.
    pub bytes: u64,
}

/// Refuses a name that is not one plain file name.
pub fn check_checkpoint_name(name: &str) -> Result<()> {
    /// Within every file system's limit.
    const MAX_NAME_BYTES: usize = 200;
    let problem = if name.is_empty() || name.len() > MAX_NAME_BYTES {
        format!("it must have 1 to {MAX_NAME_BYTES} bytes")
    } else if name.starts_with('.') {
        "it cannot start with a dot".into()
    } else if name.contains(|c: char| c.is_control() || c == '/' || c == '\\') {
        "it cannot contain a slash, a backslash or a control character".into()
    } else {
        return Ok(());
    };
    Err(Error::invalid(format!(
        "{name:.200?} is not a valid name in the checkpoint directory: {problem}"
    )))
}

/// The reply to a `Lock` that was not granted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Busy {
    /// The change that has the lock.
    pub id: ChangeId,
    /// It rises while changes get on.
    pub activity: u64,
}

/// The reply to a `Prepare`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Held {
    /// The tables that the change concerns, in order of creation.
    pub tables: Vec<HeldTable>,
    /// The global step.
    pub step: u64,
    /// How many loads the server knows of.
    pub loads: u32,
    /// For a load, the id of the save that was read.
    pub save: Option<String>,
    /// For a load, the bytes that were read.
    pub bytes: u64,
}

/// One server's share of a table that applies no round until the change is over.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HeldTable {
    /// The table's name.
    pub name: String,
    /// Its id.
    pub id: TableId,
    /// Whether it has been written to.
    pub used: bool,
    /// For a synchronous table, the number of the last round applied.
    pub round: Option<u64>,
    /// Its rounds' generation.
    pub generation: u64,
    /// Whether its rounds have failed.
    pub failed: bool,
    /// The pushes that only this server has counted.
    pub partial_updates: u64,
}

/// What every server needs to know of the others, to make a change at the same round.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Decision {
    /// The rounds that tables apply first, because some server has.
    pub rounds: Vec<(TableId, u64)>,
    /// The tables that forget their rounds and their failure, and whether any server's has failed.
    pub restart: Vec<(TableId, bool)>,
    /// The generation of those, and of new tables.
    pub generation: u64,
    /// The ids of the tables that only some servers have, by the [hashes](hash_key) of their names.
    pub ids: Vec<(u64, TableId)>,
    /// The sums of the servers' `partial_updates`, where there are any.
    pub partial_updates: Vec<(TableId, u64)>,
    /// The tables of a save, in order.
    pub saved: Vec<TableId>,
    /// The global step of a save.
    pub step: u64,
    /// The count of loads, with this change. Rows that are read under one count belong together.
    pub loads: u32,
}

/// Who holds the shares of tables, as errors name them.
#[derive(Clone, Copy, Debug)]
pub enum Holders<'a> {
    /// The servers at these addresses.
    List(&'a [String]),
    /// A cluster's shards.
    Shards,
}

impl Holders<'_> {
    /// Such as "server a:7070" or "shard 3".
    pub fn name(self, holder: usize) -> String {
        match self {
            Self::List(addresses) => format!("server {}", addresses[holder]),
            Self::Shards => format!("shard {holder}"),
        }
    }

    /// One of them lacks a table that the others have used.
    pub fn lost_share(self, holder: usize, table: &str) -> Error {
        let cause = match self {
            Self::List(_) => "has restarted and lost",
            Self::Shards => "has lost every copy, and so",
        };
        let message = format!(
            "{} {cause} its share of table {table:?}. Load a checkpoint, or drop the table",
            self.name(holder)
        );
        Error::new(ErrorKind::ServerRestarted, message)
    }
}

/// A table's name, and its share on each server that has one.
type Shares<'a> = (&'a str, Vec<Option<&'a HeldTable>>);

/// Joins the servers' lists of held tables, in the first server's order.
fn by_table(servers: &[Held]) -> Vec<Shares<'_>> {
    let (mut tables, mut positions) = (Vec::<Shares<'_>>::new(), BTreeMap::new());
    for (server, held) in servers.iter().enumerate() {
        for share in &held.tables {
            let position = *positions.entry(&share.name).or_insert_with(|| {
                tables.push((&share.name, vec![None; servers.len()]));
                tables.len() - 1
            });
            tables[position].1[server] = Some(share);
        }
    }
    tables
}

impl Decision {
    /// The decision on `change`, from what the servers have held for it.
    pub fn new(change: &Change, held: &[Held], holders: Holders<'_>) -> Result<Self> {
        let tables = by_table(held);
        check(change, held, &tables, holders)?;
        let latest = held
            .iter()
            .flat_map(|it| &it.tables)
            .map(|it| it.generation)
            .max();
        let mut decision = Self {
            generation: latest.unwrap_or(0).saturating_add(1),
            step: held[0].step,
            loads: (held.iter().map(|it| it.loads).max().unwrap_or(0))
                .saturating_add(matches!(change, Change::Load { .. }).into()),
            ..Self::default()
        };
        for (name, shares) in &tables {
            let found = || shares.iter().flatten();
            let id = found().next().expect("a server has listed it").id;
            let is_whole = shares.iter().all(Option::is_some);
            let has_failed = found().any(|it| it.failed);
            let restarts = match change {
                Change::Clear { .. } => true,
                Change::Create { .. } => !is_whole,
                Change::Load { .. } => !is_whole || has_failed,
                _ => false,
            };
            let rounds = found().filter_map(|it| it.round);
            match (rounds.clone().min(), rounds.max()) {
                (Some(_), _) if restarts => decision.restart.push((id, has_failed)),
                (Some(least), Some(most)) if least < most => decision.rounds.push((id, most)),
                _ => {}
            }
            let partial_updates = found()
                .map(|it| it.partial_updates)
                .fold(0, u64::saturating_add);
            if partial_updates > 0 {
                decision.partial_updates.push((id, partial_updates));
            }
            if !is_whole {
                decision.ids.push((hash_key(name, 0), id));
            } else if matches!(change, Change::Save { .. }) {
                decision.saved.push(id);
            }
        }
        Ok(decision)
    }

    /// The id of a table that the change `id` creates on a server.
    pub fn id_for(&self, name: &str, id: ChangeId) -> TableId {
        let key = hash_key(name, 0);
        match self.ids.iter().find(|(known, _)| *known == key) {
            Some(&(_, known)) => known,
            None => TableId(hash_key(name, id.0)),
        }
    }
}

/// Refuses a change that the servers' tables, taken together, do not allow.
fn check(
    change: &Change,
    held: &[Held],
    tables: &[Shares<'_>],
    holders: Holders<'_>,
) -> Result<()> {
    let missing = |name| {
        Err(Error::new(
            ErrorKind::NotFound,
            format!("there is no table {name:?}"),
        ))
    };
    if matches!(change, Change::Create { .. } | Change::Save { .. }) {
        for (name, shares) in tables {
            if let Some(lost) = shares.iter().position(Option::is_none)
                && shares.iter().flatten().any(|share| share.used)
            {
                return Err(holders.lost_share(lost, name));
            }
        }
    }
    match change {
        Change::Drop { name } if tables.is_empty() => missing(name),
        Change::Save {
            tables: Some(names),
            ..
        } => {
            let whole = tables
                .iter()
                .filter(|(_, shares)| shares.iter().all(Option::is_some));
            let whole = std::collections::BTreeSet::from_iter(whole.map(|(name, _)| *name));
            names
                .iter()
                .find(|name| !whole.contains(name.as_str()))
                .map_or(Ok(()), missing)
        }
        Change::Load { .. } => match held.iter().position(|other| other.save != held[0].save) {
            None => Ok(()),
            Some(other) => {
                let message = format!(
                    "{} and {} see different checkpoints of that name. Give all servers one shared directory",
                    holders.name(0),
                    holders.name(other)
                );
                Err(Error::new(ErrorKind::Checkpoint, message))
            }
        },
        _ => Ok(()),
    }
}
