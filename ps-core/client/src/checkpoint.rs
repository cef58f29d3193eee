//! Saving and loading, each of which is a [change](crate::change).

use std::fmt;
use std::sync::Arc;

use sparsewire_protocol::{Change, CheckpointInfo, Control, Listing, check_checkpoint_name};

use crate::change::{Lock, persist};
use crate::{Client, Error, ErrorKind, Result, Session, order};

/// Which tables to save or load, and whom to tell how far it has come.
///
/// ```no_run
/// # use sparsewire::*;
/// # let client = Client::connect(&ClientConfig::from_env()?)?;
/// let options = CheckpointOptions::default()
///     .tables(["items", "users"])
///     .progress(|done, total| eprintln!("{done} of {total} bytes"));
/// client.save_with("step-100", options)?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Default)]
pub struct CheckpointOptions {
    tables: Option<Vec<String>>,
    base: Option<String>,
    keep_modes: bool,
    is_last: bool,
    progress: Option<Arc<dyn Fn(u64, u64) + Send + Sync>>,
}

impl CheckpointOptions {
    /// Only these tables and tensors. A load of some tables leaves the global step, the schedule
    /// and the default optimizer as they are.
    pub fn tables(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.tables = Some(names.into_iter().map(Into::into).collect());
        self
    }

    /// Has a save write only what has changed since this checkpoint was saved or loaded, and share the rest with it.
    /// The result loads like any other, whatever becomes of the base. Tables are written whole where that is
    /// better, or where the servers cannot tell what has changed.
    pub fn base(self, name: impl Into<String>) -> Self {
        Self {
            base: Some(name.into()),
            ..self
        }
    }

    /// In a load, tables that exist keep their [`mode`](crate::TableOptions::mode), `reduce`, types and settings
    /// for eviction. So what a job trained synchronously can go on in one process, or in 16 bits.
    pub fn keep_modes(self, keep_modes: bool) -> Self {
        Self { keep_modes, ..self }
    }

    /// Makes a save the one that servers started with `--save-on-exit` wait for.
    pub fn last(self) -> Self {
        Self {
            is_last: true,
            ..self
        }
    }

    /// Is called on the caller's thread, about ten times a second, with the bytes done and the
    /// bytes in all. The two are equal in the last call, which comes once all rows are through.
    pub fn progress(mut self, report: impl Fn(u64, u64) + Send + Sync + 'static) -> Self {
        self.progress = Some(Arc::new(report));
        self
    }
}

impl fmt::Debug for CheckpointOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CheckpointOptions")
            .field("tables", &self.tables)
            .field("base", &self.base)
            .field("keep_modes", &self.keep_modes)
            .finish_non_exhaustive()
    }
}

impl Client {
    /// Saves all tables, their optimizer state and the global step under `name`, in the servers'
    /// checkpoint directory. It replaces a checkpoint of that name only once it is whole.
    ///
    /// One client calls this, and the others may go on training. It includes this client's earlier
    /// pushes, so a worker first waits for their rounds. It times out only without progress.
    pub fn save(&self, name: &str) -> Result<()> {
        self.save_with(name, CheckpointOptions::default())
    }

    /// A [`save`](Self::save) with options.
    pub fn save_with(&self, name: &str, options: CheckpointOptions) -> Result<()> {
        self.session.finish_streams()?;
        let (tables, is_last) = (options.tables.clone(), options.is_last);
        self.checkpoint(
            "save",
            name,
            &options,
            Change::Save {
                name: name.to_owned(),
                base: options.base.clone(),
                tables,
                is_last,
            },
        )
    }

    /// Loads the checkpoint `name`, which any number of servers may have saved. Its tables are
    /// created or replaced, and every client's handles stay valid. Other tables stay as they are.
    ///
    /// Every server verifies its share before any replaces a table, so a damaged checkpoint
    /// changes nothing. It times out only without progress.
    pub fn load(&self, name: &str) -> Result<()> {
        self.load_with(name, CheckpointOptions::default())
    }

    /// A [`load`](Self::load) with options.
    pub fn load_with(&self, name: &str, options: CheckpointOptions) -> Result<()> {
        let (tables, keep_modes) = (options.tables.clone(), options.keep_modes);
        self.checkpoint(
            "load",
            name,
            &options,
            Change::Load {
                name: name.to_owned(),
                tables,
                keep_modes,
            },
        )
    }

    /// The checkpoints in the servers' directory, the oldest first.
    pub fn list_checkpoints(&self) -> Result<Vec<CheckpointInfo>> {
        self.session.ask_first(&Control::Checkpoints)
    }

    /// The checkpoint that the servers have loaded last, or that a follower serves.
    pub fn loaded_checkpoint(&self) -> Result<Option<CheckpointInfo>> {
        let listing: Listing = self
            .session
            .ask_first(&Control::Catalog { tables: false })?;
        Ok(listing.checkpoint)
    }

    fn checkpoint(
        &self,
        verb: &str,
        name: &str,
        options: &CheckpointOptions,
        change: Change,
    ) -> Result<()> {
        self.session.exchange.check_origin()?;
        check_checkpoint_name(name)?;
        options
            .base
            .as_deref()
            .map_or(Ok(()), check_checkpoint_name)?;
        if options.tables.as_ref().is_some_and(Vec::is_empty) {
            return Err(Error::invalid("the list of tables is empty"));
        }
        let report = |done, total| {
            options
                .progress
                .iter()
                .for_each(|report| report(done, total))
        };
        let settled = match &change {
            Change::Save { tables, .. } => await_own_rounds(&self.session, tables.as_deref()),
            _ => Ok(()),
        };
        let session = &self.session;
        let make = || {
            persist(session, || {
                Lock::take(session)?.apply(change.clone(), &report)
            })
        };
        let may_recover = session.exchange.is_cluster && matches!(change, Change::Load { .. });
        let made = match settled.and_then(|()| make()) {
            // A shard that was lost has started again, and does not know this client.
            Err(error) if may_recover && error.kind() == ErrorKind::ServerRestarted => {
                session.reconnect().and_then(|()| make())
            }
            made => made,
        };
        made.map_err(|error| error.context(format_args!("cannot {verb} checkpoint {name:?}")))
    }
}

/// No later round closes without this worker, so all its tables are then at one batch.
fn await_own_rounds(session: &Session, names: Option<&[String]>) -> Result<()> {
    for table in session.catalog.tables() {
        let is_saved = names.map_or(!table.spec.is_scratch(), |names| {
            names.contains(&table.spec.name)
        });
        if !is_saved || !table.spec.is_sync() {
            continue;
        }
        match order::settle(session, [&table].into_iter(), 0) {
            // A table that failed is saved as of its last round, and one that is gone is not.
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::RoundFailed | ErrorKind::WorkerDied | ErrorKind::NotFound
                ) => {}
            result => result?,
        }
    }
    Ok(())
}
