//! The requests that write rows: push, assign and remove. Each takes all its sections, or none.

use super::Engine;
use super::catalog::{Catalog, Moment};
use super::lane::Piece;
use super::peer::Outcome;
use super::sum::Sum;
use super::table::{Table, Work};
use crate::distinct::Distinct;
use crate::finite::check_finite;
use crate::limits::MAX_FRAME_BYTES;
use crate::wire::{Section, Sections, flag};
use crate::{Error, Result};

/// About what a batch needs for a key.
const BYTES_A_KEY: usize = 64;

/// Memory that one thread reuses from write to write.
#[derive(Default)]
pub(super) struct Writer {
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
    work: Work,
    /// For a push that is applied at once.
    moment: Option<Moment>,
}

impl Writer {
    pub fn capacity_bytes(&self) -> usize {
        let batches = self
            .batches
            .iter()
            .map(|batch| size_of::<Batch>() + batch.peak_bytes);
        batches.sum()
    }

    /// Earlier writes' memory is reused unless it has grown past `kept_bytes`.
    fn batches(&mut self, sections: Sections<'_>, kept_bytes: usize) -> &mut [Batch] {
        if self.batches.len() < sections.len() {
            self.batches.resize_with(sections.len(), Batch::default);
        }
        // Each batch keeps its largest size, so requests that are large in different sections
        // would add up.
        if self
            .batches
            .iter()
            .map(|batch| batch.peak_bytes)
            .sum::<usize>()
            > kept_bytes
        {
            self.batches.fill_with(Batch::default);
        }
        for (batch, section) in self.batches.iter_mut().zip(sections) {
            let row_bytes = if is_summed(&section) {
                0
            } else {
                section.dim * 4
            };
            batch.peak_bytes = batch
                .peak_bytes
                .max(section.keys.len() * (row_bytes + BYTES_A_KEY));
        }
        &mut self.batches[..sections.len()]
    }
}

fn is_summed(section: &Section<'_>) -> bool {
    section.has(flag::DISTINCT) && section.bags.is_none()
}

/// A push's distinct keys and their gradients.
fn summed<'a>(section: &Section<'a>, sum: &'a Sum) -> (&'a [u64], &'a [f32]) {
    if is_summed(section) {
        (section.keys, section.values)
    } else {
        sum.get()
    }
}

impl Engine {
    fn batches<'a>(&self, writer: &'a mut Writer, sections: Sections<'_>) -> &'a mut [Batch] {
        writer.batches(sections, self.config.max_request_bytes() / 4)
    }

    /// The first of several servers replies with the generation of each synchronous table.
    pub(super) fn push(
        &self,
        sections: Sections<'_>,
        writer: &mut Writer,
        rank: Option<u32>,
        seq: u64,
    ) -> Result<Outcome> {
        let catalog = self.catalog.read();
        let mut admission = false;
        writer.tables.reset(sections.len());
        for section in sections {
            let table = catalog.get(section.table)?;
            if !writer.tables.insert(section.table.into()).1 {
                return Err(Error::invalid(format!(
                    "table {:?} is in one push twice",
                    table.spec.name
                )));
            }
            self.admit_push(table, rank)?;
            if let Some(lr) = section.lr.filter(|_| table.rounds.is_some()) {
                // Here a bad rate is refused alike on every server, and so fails no round.
                catalog.rule_at(table, lr)?;
            }
            admission |= table.rounds.is_none() && table.contents.candidates.is_some();
        }
        let _admission = admission.then(|| self.admission.lock());
        let batches = self.batches(writer, sections);
        // All that can fail comes before any asynchronous table changes.
        let taken = self
            .prepare(&catalog, sections, batches)
            .and_then(|()| self.stage_push(&catalog, sections, batches, rank, seq));
        let generations = taken.inspect_err(|error| {
            batches.iter_mut().for_each(|batch| batch.work.cancel());
            // Other servers may have staged their part, so the rounds can no longer agree.
            for (table, _) in catalog.with_tables(sections) {
                if let Some(rounds) = &table.rounds {
                    rounds.lock().fail(table, error.clone());
                }
            }
            self.changed();
        })?;
        for ((table, section), batch) in catalog.with_tables(sections).zip(batches) {
            if let Some(moment) = batch.moment.take() {
                let (keys, grads) = summed(&section, &batch.sum);
                table.apply_push(keys, grads, &moment, &mut batch.work);
            }
        }
        Ok(Outcome::Done(generations))
    }

    /// Checks and sums every section, and reserves the rows of those that apply at once.
    fn prepare(
        &self,
        catalog: &Catalog,
        sections: Sections<'_>,
        batches: &mut [Batch],
    ) -> Result<()> {
        // A pooled push is small, and its gradients by key need not be.
        let bytes: usize = sections.map(|it| it.keys.len() * it.dim * 4).sum();
        let limit = self.config.max_request_bytes();
        if bytes > MAX_FRAME_BYTES {
            return Err(Error::limit(
                "bytes of rows in a request",
                bytes,
                MAX_FRAME_BYTES,
            ));
        } else if bytes > limit {
            return Err(Error::beyond_memory(bytes, limit));
        }
        for (section, batch) in sections.zip(batches) {
            let table = catalog.table_of(&section)?;
            if !is_summed(&section) {
                batch.sum.set(&section)?;
            }
            let (keys, grads) = summed(&section, &batch.sum);
            table.check_gradients(keys, grads)?;
            batch.moment = None;
            if table.rounds.is_none() && !section.has(flag::NO_GRADIENT) {
                batch.moment = Some(catalog.moment(table, self.step(), section.lr)?);
                table.reserve_push(keys, &mut batch.work)?;
            }
        }
        Ok(())
    }

    /// Stages the sections of synchronous tables, and applies the rounds that this closes.
    fn stage_push(
        &self,
        catalog: &Catalog,
        sections: Sections<'_>,
        batches: &[Batch],
        rank: Option<u32>,
        seq: u64,
    ) -> Result<Vec<u8>> {
        let (mut generations, mut is_staged) = (Vec::new(), false);
        let Some(rank) = rank else {
            return Ok(generations);
        };
        for ((table, section), batch) in catalog.with_tables(sections).zip(batches) {
            let Some(mut rounds) = table.rounds.as_ref().map(|rounds| rounds.lock()) else {
                continue;
            };
            let (keys, grads) = summed(&section, &batch.sum);
            let piece = Piece {
                rank,
                seq,
                steps: self.roster.lock().workers[rank as usize].steps,
                flags: section.flags,
                lr: section.lr,
                keys,
                grads,
            };
            if let Err(cause) = rounds.stage(table, &piece, &self.pool) {
                rounds.fail(table, cause);
            }
            rounds.check()?;
            is_staged = true;
            if table.server == 0 && table.placement.servers() > 1 && !section.has(flag::MORE) {
                generations.extend(rounds.generation().to_le_bytes());
            }
        }
        if is_staged {
            self.advance(
                catalog,
                catalog.with_tables(sections).map(|(table, _)| table),
            )?;
        }
        Ok(generations)
    }

    /// Counts a push that every server has staged.
    pub(super) fn confirm(&self, rank: u32, seq: u64, tables: &[(u32, u64)]) -> Result<Outcome> {
        let catalog = self.catalog.read();
        // A table that was dropped meanwhile has taken the push with it.
        let found = tables
            .iter()
            .filter_map(|&(id, generation)| Some((catalog.get(id).ok()?, generation)));
        for (table, generation) in found.clone() {
            if let Some(mut rounds) = table.rounds.as_ref().map(|rounds| rounds.lock()) {
                let before = (rounds.generation(), rounds.unapplied(rank));
                rounds.confirm(table, rank, seq, generation);
                // A pull may be waiting for a push that was discarded.
                if before != (rounds.generation(), rounds.unapplied(rank)) {
                    self.changed();
                }
            }
        }
        self.advance(&catalog, found.map(|(table, _)| table))?;
        Ok(Outcome::EMPTY)
    }

    /// Applies the rounds that these tables can close, until one of them fails.
    fn advance<'a>(
        &self,
        catalog: &Catalog,
        mut tables: impl Iterator<Item = &'a Table>,
    ) -> Result<()> {
        let mut news = false;
        let advanced = tables.try_for_each(|table| {
            let Some(mut rounds) = table.rounds.as_ref().map(|rounds| rounds.lock()) else {
                return Ok(());
            };
            news |= rounds.advance(table, catalog, &self.roster);
            rounds.check()
        });
        if news {
            self.changed();
        }
        advanced
    }

    /// Whether this client may push to the table at all.
    fn admit_push(&self, table: &Table, rank: Option<u32>) -> Result<()> {
        let name = &table.spec.name;
        match (&table.rounds, rank) {
            (Some(rounds), Some(rank)) => rounds.lock().admit_push(rank, &self.roster),
            (Some(_), None) => Err(Error::invalid(format!(
                "only a client with a rank can push to synchronous table {name:?}"
            ))),
            (None, _) if table.contents.optimizer.is_none() => Err(Error::invalid(format!(
                "asynchronous table {name:?} has no optimizer: set one before pushing"
            ))),
            (None, _) => Ok(()),
        }
    }

    pub(super) fn assign(&self, sections: Sections<'_>, writer: &mut Writer) -> Result<Outcome> {
        let catalog = self.catalog.read();
        let batches = self.batches(writer, sections);
        let reserved = sections
            .zip(&mut *batches)
            .try_for_each(|(section, batch)| {
                let table = catalog.table_of(&section)?;
                check_finite(&table.spec.name, section.keys, section.values)?;
                check_state(table, &section)?;
                table.reserve_assign(section.keys, &mut batch.work)
            });
        reserved.inspect_err(|_| batches.iter_mut().for_each(|batch| batch.work.cancel()))?;
        for ((table, section), batch) in catalog.with_tables(sections).zip(batches) {
            let state = section.state.map(|(_, state)| state);
            table.apply_assign(
                section.keys,
                section.values,
                state,
                self.step(),
                &mut batch.work,
            );
        }
        Ok(Outcome::EMPTY)
    }

    pub(super) fn remove(&self, sections: Sections<'_>) -> Result<Outcome> {
        let catalog = self.catalog.read();
        for section in sections {
            catalog
                .table_of(&section)?
                .require_sparse("remove rows from")?;
        }
        let removed: u64 = catalog
            .with_tables(sections)
            .map(|(table, section)| table.remove(section.keys))
            .sum();
        Ok(Outcome::Done(removed.to_le_bytes().into()))
    }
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
