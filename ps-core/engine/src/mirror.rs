//! Writes a follower's tables: weights without optimizer state, which its clients can only read.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use sparsewire_checkpoint::{Checkpoint, Loader, RowSet, Tick};
use sparsewire_protocol::finite::check_weights;
use sparsewire_protocol::{
    CheckpointInfo, Error, Place, Result, ServerId, ShardMap, TableId, TableOptions, TableSpec,
    hash_key, to_json,
};
use sparsewire_store::{Dtype, Reservation, Rounding};

use crate::Engine;
use crate::contents::Contents;
use crate::state::State;
use crate::table::{Claim, Table};
use crate::watch::Watch;

/// Rows that are reserved and written at once.
const ROWS_AT_ONCE: usize = 4096;

/// The one writer of a [follower](crate::EngineConfig::is_follower)'s engine, which has one shard.
pub struct Mirror {
    state: Arc<State>,
    place: Place,
    dtype: Option<Dtype>,
}

/// A table's rows on a follower. Clients see them once they are [published](Mirror::publish).
pub struct TableCopy {
    spec: TableSpec,
    contents: Contents,
    watch: Arc<Watch>,
    reservation: Reservation,
}

impl Mirror {
    /// Tables are to be stored as `dtype`, or else each in its own type.
    pub fn new(engine: &Engine, dtype: Option<Dtype>) -> Self {
        let state = engine.0.clone();
        assert!(state.config.is_follower && state.shards.count() == 1);
        let place = Place {
            server: ServerId::FIRST,
            map: ShardMap::fixed(state.incarnation, 1),
        };
        Self {
            place: *state.place.get_or_init(|| place),
            state,
            dtype,
        }
    }

    /// An empty copy of the table that `source` defines.
    pub fn allocate(&self, source: &TableSpec) -> Result<TableCopy> {
        source.validate_copy()?;
        // The package's own tables hold exact numbers.
        let dtype = self
            .dtype
            .filter(|_| !source.kind.is_dense() && !source.is_scratch());
        let options = TableOptions::default()
            .init(source.options.init.clone())
            .dtype(dtype.unwrap_or(source.options.dtype));
        let spec = TableSpec::new(&source.name, source.kind.clone(), &options);
        Ok(TableCopy {
            contents: Contents::allocate(&self.state, &spec, None)?,
            spec,
            watch: Watch::new(1).into(),
            reservation: Reservation::default(),
        })
    }

    /// Puts copies in place of the tables of their names, and drops those that are `gone`. No pull sees a part of this.
    pub fn publish(
        &self,
        copies: &[&TableCopy],
        gone: &dyn Fn(&str) -> bool,
        checkpoint: Option<CheckpointInfo>,
    ) -> Result<()> {
        let mut tables = Vec::new();
        for TableCopy {
            spec,
            contents,
            watch,
            ..
        } in copies
        {
            // Handles stay valid for as long as they can be right, through a restart too.
            let general = spec.options.init.clone().with_seed(None);
            let id = TableId(hash_key(
                to_json(&(&spec.name, &spec.kind, general, spec.options.dtype)),
                0,
            ));
            let mut table = Table::new(&self.state, id, spec.clone(), contents.clone(), 0)?;
            (table.watch, table.claim) = (watch.clone(), Claim::Done.into());
            table.note_use();
            tables.push(table);
        }
        // What is replaced is freed once clients can go on.
        let mut replaced = Vec::new();
        let mut catalog = self.state.catalog.write();
        let names = Vec::from_iter(
            catalog
                .tables()
                .map(|it| it.spec.name.clone())
                .filter(|name| gone(name)),
        );
        replaced.extend(names.iter().filter_map(|name| catalog.remove(name)));
        (catalog.loads, catalog.checkpoint) = (catalog.loads.wrapping_add(1), checkpoint);
        for mut table in tables {
            if catalog
                .named(&table.spec.name)
                .is_some_and(|live| live.id != table.id)
            {
                replaced.extend(catalog.remove(&table.spec.name));
            }
            table.loaded = catalog.loads;
            replaced.extend(catalog.insert(table)?);
        }
        Ok(())
    }

    /// Sets the global step that clients are told.
    pub fn set_step(&self, step: u64) {
        self.state.step.store(step, SeqCst);
    }

    /// Reads the checkpoint of this name beside the live tables, and then serves it and nothing else.
    pub fn load(&self, checkpoint: &Checkpoint, name: &str, tick: Tick<'_>) -> Result<()> {
        let (manifest, mut copies) = (checkpoint.manifest(), Vec::new());
        for entry in &manifest.tables {
            let copy = self.allocate(&entry.definition)?;
            let mut loader = Loader::new(
                checkpoint,
                entry,
                RowSet::Rows,
                self.place,
                &copy.contents.rows,
                0,
            );
            while loader.step(tick)? {}
            copies.push(copy);
        }
        let names =
            std::collections::HashSet::<_>::from_iter(manifest.tables.iter().map(|it| it.name()));
        self.publish(
            &Vec::from_iter(&copies),
            &|name| !names.contains(name),
            Some(manifest.describe(name)),
        )?;
        self.set_step(manifest.step);
        Ok(())
    }
}

impl TableCopy {
    /// Its definition on the follower.
    pub fn spec(&self) -> &TableSpec {
        &self.spec
    }

    fn blame(&self, error: impl Into<Error>) -> Error {
        error
            .into()
            .context(format_args!("table {:?}", self.spec.name))
    }

    /// Sets the rows of distinct keys that are in range, and gives them a `stamp`.
    pub fn write(&mut self, keys: &[u64], values: &[f32], stamp: u32) -> Result<()> {
        let (rows, dim, dtype) = (
            &self.contents.rows,
            self.spec.kind.row_len(),
            self.spec.options.dtype,
        );
        if dtype != Dtype::Float32 {
            check_weights(&self.spec.name, keys, values, dtype)?;
        }
        for (keys, values) in keys
            .chunks(ROWS_AT_ONCE)
            .zip(values.chunks(ROWS_AT_ONCE * dim))
        {
            let reserved = rows.reserve(keys, &mut self.reservation);
            reserved.map_err(|error| self.blame(error))?;
            rows.update_words(keys, &mut self.reservation, &mut |i, row| {
                dtype.encode(&values[i * dim..][..dim], row.weights, Rounding::NEAREST);
                row.counters.last_step = stamp;
            });
            self.reservation.cancel();
            self.watch.note_written(0, RowSet::Rows, keys);
        }
        Ok(())
    }

    /// Removes rows, if the table is sparse.
    pub fn remove(&mut self, keys: &[u64]) {
        if self.spec.kind.fixed_rows().is_none() && self.contents.rows.remove(keys) > 0 {
            self.watch.note_removed(0, RowSet::Rows, keys, false);
        }
    }

    /// Removes the rows that `is_gone` picks by their keys and stamps.
    pub fn sweep(&mut self, is_gone: &dyn Fn(u64, u32) -> bool) -> Result<()> {
        let mut cursor = self.spec.kind.fixed_rows().is_none().then_some(0);
        while let Some(at) = cursor {
            let mut gone = Vec::new();
            let listed = self.contents.rows.list(at, u64::MAX, |key, counters| {
                gone.extend(is_gone(key, counters.last_step).then_some(key))
            });
            cursor = listed.map_err(|error| self.blame(error))?;
            self.remove(&gone);
        }
        Ok(())
    }
}
