//! The requests that write rows: push, assign and remove. Each takes all its sections, or none.

use smallvec::SmallVec;
use sparsewire_protocol::finite::{check_finite, check_weights};
use sparsewire_protocol::limits::MAX_FRAME_BYTES;
use sparsewire_protocol::{
    Error, Header, OperationId, Rank, Result, Section, Sections, TableId, flag, take_array,
};
use sparsewire_store::{Distinct, Dtype, Stamp};

use crate::apply::advance;
use crate::catalog::Catalog;
use crate::evict;
use crate::lane::Push;
use crate::shard::{ShardSet, Split};
use crate::state::State;
use crate::sum::Sum;
use crate::table::Table;
use crate::update::{self, Count, Settings, ShardWrite, Update};

/// About what a batch needs for a key.
const BYTES_A_KEY: usize = 80;

/// Who makes a write.
#[derive(Clone, Copy)]
pub(crate) struct Origin {
    pub operation: OperationId,
    pub rank: Option<Rank>,
}

/// A push's sections and their tables, decoded once.
type Parts<'a> = [(&'a Table, Section<'a>)];

/// Memory that one thread reuses from write to write.
#[derive(Default)]
pub(crate) struct Writer {
    /// One for each section.
    batches: Vec<Batch>,
    /// The tables of a push.
    tables: Distinct,
}

#[derive(Default)]
struct Batch {
    /// About the memory that its largest section took.
    peak_bytes: usize,
    sum: Sum,
    split: Split,
    /// The shards that it writes to now.
    shards: ShardSet,
    /// By shard.
    writes: Vec<ShardWrite>,
    /// For a push that is applied at once: before it is counted, and after.
    settings: Option<Settings>,
    update: Option<Update>,
    /// The date of an assign.
    written_us: u64,
}

fn is_summed(section: &Section<'_>) -> bool {
    section.has(flag::DISTINCT)
        && section.bags.is_none()
        && section.target.element == Dtype::Float32
}

/// A push's distinct keys and their gradients.
fn summed<'a>(section: &Section<'a>, sum: &'a Sum) -> (&'a [u64], &'a [f32]) {
    if is_summed(section) {
        (section.keys, section.values)
    } else {
        sum.get()
    }
}

fn split(split: &mut Split, table: &Table, keys: &[u64]) -> Result<ShardSet> {
    split.set(keys, table.contents.rows.shards(), |key| {
        table.shard_of(key)
    })
}

fn all_shards(batches: &[Batch]) -> ShardSet {
    let mut shards = ShardSet::default();
    batches.iter().for_each(|batch| shards.add(batch.shards));
    shards
}

fn cancel(batches: &mut [Batch]) {
    batches
        .iter_mut()
        .flat_map(|batch| &mut batch.writes)
        .for_each(ShardWrite::cancel);
}

impl Writer {
    pub fn capacity_bytes(&self) -> usize {
        let fixed_bytes = |batch: &Batch| size_of::<Batch>() + size_of_val(&batch.writes[..]);
        self.batches
            .iter()
            .map(|batch| fixed_bytes(batch) + batch.peak_bytes)
            .sum()
    }

    fn batches<'a>(
        &mut self,
        state: &State,
        sections: impl ExactSizeIterator<Item = Section<'a>>,
    ) -> &mut [Batch] {
        // Each batch keeps its largest size, so requests that are large in different sections
        // would add up.
        if self
            .batches
            .iter()
            .map(|batch| batch.peak_bytes)
            .sum::<usize>()
            > state.max_request_bytes() / 4
        {
            self.batches.clear();
        }
        let count = sections.len();
        if self.batches.len() < count {
            self.batches.resize_with(count, Batch::default);
        }
        for (batch, section) in self.batches.iter_mut().zip(sections) {
            let row_bytes = if is_summed(&section) {
                0
            } else {
                section.target.dim * 4
            };
            batch.peak_bytes = batch
                .peak_bytes
                .max(section.keys.len() * (row_bytes + BYTES_A_KEY));
            batch
                .writes
                .resize_with(state.shards.count(), ShardWrite::default);
            (batch.shards, batch.settings, batch.update) = Default::default();
        }
        &mut self.batches[..count]
    }

    /// Returns the reply's body.
    pub fn push(
        &mut self,
        state: &State,
        flags: u8,
        sections: Sections<'_>,
        origin: Origin,
    ) -> Result<Vec<u8>> {
        let catalog = state.catalog.read();
        let mut parts = SmallVec::<[_; 2]>::with_capacity(sections.len());
        let has_several = sections.len() > 1;
        if has_several {
            self.tables.reset(sections.len());
        }
        for section in sections {
            let table = catalog.get(section.target.table)?;
            if has_several && !self.tables.insert(table.id.0).1 {
                return Err(Error::invalid(format!(
                    "table {:?} is in one push twice",
                    table.spec.name
                )));
            }
            admit_push(state, table, origin.rank)?;
            if let Some(lr) = section.lr.filter(|_| table.is_sync()) {
                // Here a bad rate is refused alike on every server, and so fails no round.
                catalog.rule_at(table, lr)?;
            }
            parts.push((table, section));
        }
        let (tables, batches) = (
            parts.iter(),
            self.batches(state, parts.iter().map(|part| part.1)),
        );
        // All that can fail comes before any asynchronous table changes.
        let staged = state
            .fallible(|| reserve_push(state, &catalog, &parts, batches))
            .and_then(|()| stage(state, &catalog, &parts, batches, origin));
        let mut reply = staged.inspect_err(|error| {
            cancel(batches);
            // Other servers may have staged their part, so the rounds can no longer agree.
            let rounds = tables.clone().filter_map(|(table, _)| table.rounds());
            rounds.for_each(|mut rounds| rounds.fail(error.clone()));
        })?;
        let count = if flags & Header::PARTIAL == 0 {
            Count::Whole
        } else if tables.clone().any(|(table, _)| table.needs_every_push()) {
            // The client then visits the other servers too.
            reply.extend(1u64.to_le_bytes());
            Count::Whole
        } else if flags & Header::COUNTED == 0 {
            Count::Elsewhere
        } else {
            Count::Partial
        };
        for ((table, _), batch) in tables.clone().zip(&mut *batches) {
            batch.update = batch
                .settings
                .take()
                .map(|settings| Update::begin(state, table, settings, count));
        }
        state
            .shards
            .write(origin.operation, all_shards(batches), |writing| {
                for ((table, section), batch) in tables.clone().zip(&mut *batches) {
                    if let Some(update) = &mut batch.update
                        && batch.shards.contains(writing.shard)
                    {
                        // Read under the shard, so that no row's stamp goes back.
                        update.restamp(table.stamp(state.step()));
                        let (keys, grads) = summed(section, &batch.sum);
                        let keys = batch.split.of(keys, writing.shard);
                        batch.writes[writing.shard].push(table, keys, grads, update, writing);
                    }
                }
            });
        let mut ended = Ok(reply);
        for ((table, _), batch) in tables.zip(&*batches) {
            if let Some(Err(error)) = batch.update.as_ref().map(|it| it.end(state, table)) {
                ended = Err(error);
            }
        }
        ended
    }

    pub fn assign(
        &mut self,
        state: &State,
        sections: Sections<'_>,
        origin: Origin,
    ) -> Result<Vec<u8>> {
        let (catalog, batches) = (state.catalog.read(), self.batches(state, sections));
        let reserved = state.fallible(|| {
            sections
                .zip(&mut *batches)
                .try_for_each(|(section, batch)| {
                    let table = catalog.table_of(&section)?;
                    if section.target.element != Dtype::Float32 {
                        return Err(Error::protocol("rows are assigned as float32"));
                    }
                    check_weights(
                        &table.spec.name,
                        section.keys,
                        section.values,
                        table.spec.options.dtype,
                    )?;
                    check_state(table, &section)?;
                    update::look_ahead(table, section.keys)?;
                    batch.shards = split(&mut batch.split, table, section.keys)?;
                    let mut shards = batch.shards.iter();
                    shards.try_for_each(|shard| {
                        batch.writes[shard]
                            .reserve_rows(table, batch.split.of(section.keys, shard).keys)
                    })
                })
        });
        reserved.inspect_err(|_| cancel(batches))?;
        for ((table, _), batch) in catalog.with_tables(sections).zip(&mut *batches) {
            table.note_use();
            batch.written_us = table.tick(state);
        }
        state
            .shards
            .write(origin.operation, all_shards(batches), |writing| {
                for ((table, section), batch) in catalog.with_tables(sections).zip(&mut *batches) {
                    if batch.shards.contains(writing.shard) {
                        let (keys, stamp) = (
                            batch.split.of(section.keys, writing.shard),
                            Stamp {
                                step: table.stamp(state.step()),
                                written_us: batch.written_us,
                            },
                        );
                        let row_state = section.state.map(|(_, state)| state);
                        batch.writes[writing.shard].assign(
                            table,
                            keys,
                            section.values,
                            row_state,
                            stamp,
                            writing,
                        );
                    }
                }
            });
        for ((table, _), batch) in catalog.with_tables(sections).zip(&*batches) {
            evict::after_write(state, table, batch.written_us);
        }
        check_disks(&catalog, sections).map(|()| Vec::new())
    }

    pub fn remove(
        &mut self,
        state: &State,
        sections: Sections<'_>,
        origin: Origin,
    ) -> Result<Vec<u8>> {
        let (catalog, batches) = (state.catalog.read(), self.batches(state, sections));
        for (section, batch) in sections.zip(&mut *batches) {
            let table = catalog.table_of(&section)?;
            table.require_sparse("remove rows from")?;
            batch.shards = split(&mut batch.split, table, section.keys)?;
        }
        let mut removed = 0u64;
        state
            .shards
            .write(origin.operation, all_shards(batches), |writing| {
                for ((table, section), batch) in catalog.with_tables(sections).zip(&*batches) {
                    removed += update::remove(
                        table,
                        batch.split.of(section.keys, writing.shard).keys,
                        writing,
                    );
                }
            });
        let removed = state.agreed(removed);
        check_disks(&catalog, sections).map(|()| removed.to_le_bytes().into())
    }
}

fn check_disks(catalog: &Catalog, sections: Sections<'_>) -> Result<()> {
    (catalog.with_tables(sections)).try_for_each(|(table, _)| table.check_disk())
}

/// Whether this client may push to the table at all.
fn admit_push(state: &State, table: &Table, rank: Option<Rank>) -> Result<()> {
    let name = &table.spec.name;
    match (table.rounds(), rank) {
        (Some(rounds), Some(rank)) if state.roster.read().is_in_rounds(rank) => {
            rounds.admit_push(rank)
        }
        (Some(rounds), Some(rank)) => rounds.check().and(Err(Error::invalid(format!(
            "rank {rank} called finish_rounds, and cannot push before the next barrier"
        )))),
        (Some(_), None) => Err(Error::invalid(format!(
            "only a client with a rank can push to synchronous table {name:?}"
        ))),
        (None, _) if table.contents.optimizer.is_none() => Err(Error::invalid(format!(
            "asynchronous table {name:?} has no optimizer: set one before pushing"
        ))),
        (None, _) => Ok(()),
    }
}

/// Checks, sums and splits every section, and reserves the rows of those that apply at once.
fn reserve_push(
    state: &State,
    catalog: &Catalog,
    parts: &Parts<'_>,
    batches: &mut [Batch],
) -> Result<()> {
    // A pooled push is small, and its gradients by key need not be.
    let bytes: usize = parts
        .iter()
        .map(|(_, it)| it.keys.len() * it.target.dim * 4)
        .sum();
    if bytes > MAX_FRAME_BYTES {
        return Err(Error::limit(
            "bytes of rows in a request",
            bytes,
            MAX_FRAME_BYTES,
        ));
    } else if bytes > state.max_request_bytes() {
        return Err(Error::beyond_memory(bytes, state.max_request_bytes()));
    }
    for ((table, section), batch) in parts.iter().zip(batches) {
        table.check(section)?;
        if !is_summed(section) {
            batch.sum.set(section)?;
        }
        let (keys, grads) = summed(section, &batch.sum);
        table.check_gradients(keys, grads)?;
        let with_keys = split(&mut batch.split, table, keys)?;
        if table.is_sync() || section.has(flag::NO_GRADIENT) {
            continue;
        }
        update::look_ahead(table, keys)?;
        let settings = batch
            .settings
            .insert(catalog.settings(table, state.step(), section.lr)?);
        batch.shards = if update::sweeps(table, settings) {
            ShardSet::all(state.shards.count())
        } else {
            with_keys
        };
        for shard in batch.shards.iter() {
            let keys = batch.split.of(keys, shard).keys;
            batch.writes[shard].reserve_push(table, settings, keys, shard)?;
        }
    }
    Ok(())
}

/// Stages the sections of synchronous tables, and applies the rounds that this closes. The first of
/// several servers returns the generation of each. An only server says whether all are applied.
fn stage(
    state: &State,
    catalog: &Catalog,
    parts: &Parts<'_>,
    batches: &[Batch],
    origin: Origin,
) -> Result<Vec<u8>> {
    let mut reply = Vec::new();
    let Some(rank) = origin.rank else {
        return Ok(reply);
    };
    let staged = parts
        .iter()
        .zip(batches)
        .filter(|((table, _), _)| table.is_sync());
    if staged.clone().next().is_none() {
        return Ok(reply);
    }
    let (mut number, is_over) = {
        let roster = state.roster.read();
        (roster.batch(rank), roster.is_batch_over(rank))
    };
    let begins =
        |table: &Table| is_over || table.rounds().is_some_and(|it| it.batch(rank) == number);
    if staged
        .clone()
        .any(|((table, section), _)| !section.has(flag::CONTINUED) && begins(table))
    {
        number = state.roster.write().next_batch(rank);
    }
    for ((table, section), batch) in staged.clone() {
        let rounds = || table.rounds().expect("it is synchronous");
        let generation = stage_section(
            state,
            catalog,
            table,
            section,
            batch,
            (rank, number),
            origin.operation.number,
        )
        .or_else(|cause| {
            let mut rounds = rounds();
            rounds.fail(cause);
            rounds.check().map(|()| 0)
        })?;
        if table.place.is_first() && table.placement.servers() > 1 && !section.has(flag::MORE) {
            reply.extend(generation.to_le_bytes());
        }
    }
    let mut is_applied = state.place()?.map.servers == 1;
    for ((table, _), _) in staged {
        advance(state, catalog, table)?;
        is_applied = is_applied
            && table
                .rounds()
                .is_some_and(|rounds| rounds.unapplied(rank) == 0 && rounds.failure().is_none());
    }
    if is_applied {
        // That spares the worker's next pull from asking.
        reply.extend(1u64.to_le_bytes());
    }
    Ok(reply)
}

/// The gradients are copied with no lock held. Returns the generation that they are staged in.
fn stage_section(
    state: &State,
    catalog: &Catalog,
    table: &Table,
    section: &Section<'_>,
    batch: &Batch,
    (rank, number): (Rank, u64),
    id: u64,
) -> Result<u64> {
    let rounds = || table.rounds().expect("it is synchronous");
    let (keys, grads) = summed(section, &batch.sum);
    let mut push = rounds().lend(rank, section.has(flag::CONTINUED))?;
    // Only a tensor's push comes in pieces, and they rise, which bounds them and keeps keys distinct.
    if section.has(flag::MORE | flag::CONTINUED) {
        if !table.spec.kind.is_dense()
            || !push.last_key.iter().chain(keys).is_sorted_by(|a, b| a < b)
        {
            return Err(Error::protocol(format!(
                "rank {rank} sent pieces that are not a dense tensor's in order"
            )));
        }
        push.last_key = keys.last().copied().or(push.last_key);
    }
    let extend = |push: &mut Push| {
        let shards = (0..state.shards.count()).map(|shard| batch.split.of(keys, shard));
        push.extend(shards, grads, table.dim, &state.pool)
    };
    state
        .fallible(|| match extend(&mut push) {
            // What it lacks may be in the buffers that tables keep ready.
            Err(_) if !section.has(flag::CONTINUED) => {
                push.shares.clear();
                let all = catalog.tables().filter_map(Table::rounds);
                all.for_each(|mut rounds| rounds.free_spares());
                extend(&mut push)
            }
            result => result,
        })
        .map_err(|error| error.context("no room to stage a push"))?;
    (push.steps, push.lr) = (state.roster.read().steps(rank), section.lr);
    push.batch = number;
    push.earliest = section.target.round.unwrap_or_default();
    push.has_gradient = !section.has(flag::NO_GRADIENT);
    let mut rounds = rounds();
    rounds.stage(rank, push, id, section.has(flag::MORE))?;
    Ok(rounds.open().generation)
}

/// Counts a push that every server has staged.
pub(crate) fn confirm(state: &State, mut body: &[u8], rank: Rank) -> Result<Vec<u8>> {
    let id = take_array::<u64>(&mut body, 1)?[0];
    let count = body.len() / 16;
    let (catalog, tables) = (
        state.catalog.read(),
        take_array::<[u64; 2]>(&mut body, count)?,
    );
    // A table that was dropped meanwhile has taken the push with it.
    let found = tables
        .iter()
        .filter_map(|&[table, generation]| Some((catalog.get(TableId(table)).ok()?, generation)));
    for (table, generation) in found.clone() {
        if let Some(mut rounds) = table.rounds() {
            rounds.confirm(rank, id, generation);
        }
    }
    // Every table's rounds go on, whichever has failed.
    let mut result = Ok(());
    for (table, _) in found {
        result = result.and(advance(state, &catalog, table));
    }
    result.map(|()| Vec::new())
}

/// Refuses optimizer state that cannot be the table's.
fn check_state(table: &Table, section: &Section<'_>) -> Result<()> {
    let Some((state_len, state)) = section.state else {
        return Ok(());
    };
    let (name, expected) = (&table.spec.name, table.contents.rows.layout().state_len);
    if state_len != expected && !section.keys.is_empty() {
        return Err(Error::invalid(format!(
            "the optimizer of table {name:?} keeps {expected} values of state a row, not {state_len}"
        )));
    }
    check_finite(name, section.keys, state)
}
