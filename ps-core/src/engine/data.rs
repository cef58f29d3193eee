//! The requests that carry rows: pull, push, assign and remove.

use zerocopy::IntoBytes;

use super::Engine;
use super::catalog::Catalog;
use super::peer::{Outbox, Outcome, Request};
use super::rounds::Piece;
use super::sum::Sum;
use super::table::{Table, Work};
use crate::distinct::Distinct;
use crate::limits::MAX_FRAME_BYTES;
use crate::pooling::check_finite;
use crate::wire::{
    HEADER_BYTES, Header, Op, Section, Sections, array_mut, flag, padded, take_array,
};
use crate::{Error, Pooling, Result};

/// What a thread's batches keep from one write to the next, and about what they need for a key.
const KEPT_BATCH_BYTES: usize = 256 << 20;
const BYTES_A_KEY: usize = 64;

/// Memory that one thread reuses from request to request.
#[derive(Default)]
pub(super) struct Scratch {
    /// One for each section of a write.
    batches: Vec<Batch>,
    /// The tables of a push.
    tables: Distinct,
    /// For a pull.
    work: Work,
    /// The rows that a pull pools.
    rows: Vec<f32>,
}

#[derive(Default)]
struct Batch {
    /// About the memory that its largest section took.
    peak_bytes: usize,
    sum: Sum,
    work: Work,
}

impl Scratch {
    pub fn capacity_bytes(&self) -> usize {
        let batches = self
            .batches
            .iter()
            .map(|batch| size_of::<Batch>() + batch.peak_bytes);
        self.rows.capacity() * 4 + batches.sum::<usize>()
    }

    fn batches(&mut self, sections: Sections<'_>) -> &mut [Batch] {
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
            > KEPT_BATCH_BYTES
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

/// Bounds the rows that a request makes the server hold at once.
fn check_volume(sections: Sections<'_>) -> Result<()> {
    let bytes: usize = sections
        .map(|section| section.values_len().max(section.keys.len() * section.dim) * 4)
        .sum();
    if bytes > MAX_FRAME_BYTES - HEADER_BYTES {
        return Err(Error::limit(
            "bytes of rows in a request",
            bytes,
            MAX_FRAME_BYTES,
        ));
    }
    Ok(())
}

fn checked<'a>(catalog: &'a Catalog, section: &Section<'_>) -> Result<&'a Table> {
    let table = catalog.get(section.table)?;
    table.check(section.dim, section.keys)?;
    Ok(table)
}

/// Pairs sections, whose tables are known to exist, with those tables.
fn with_tables<'a>(
    catalog: &'a Catalog,
    sections: Sections<'a>,
) -> impl Iterator<Item = (&'a Table, Section<'a>)> {
    sections.map(|section| {
        (
            catalog.get(section.table).expect("the table was checked"),
            section,
        )
    })
}

impl Engine {
    pub(super) fn pull(
        &self,
        sections: Sections<'_>,
        scratch: &mut Scratch,
        request: &mut Request<'_, impl Outbox>,
    ) -> Result<Outcome> {
        let catalog = self.catalog.read();
        if let Some(parked) = self.admit_pull(&catalog, sections, request)? {
            return Ok(parked);
        }
        let len = HEADER_BYTES
            + sections
                .map(|section| padded(section.values_len() * 4))
                .sum::<usize>();
        request.outbox.send_with(len, |frame| {
            let (header, mut rest) = frame.split_at_mut(HEADER_BYTES);
            header.copy_from_slice(Header::new(Op::Done, request.seq).as_bytes());
            for (table, section) in with_tables(&catalog, sections) {
                let bytes = section.values_len() * 4;
                let (out, padding) = rest
                    .split_off_mut(..padded(bytes))
                    .expect("it was measured")
                    .split_at_mut(bytes);
                padding.fill(0);
                read(table, &section, array_mut(out), scratch);
            }
        });
        Ok(Outcome::Sent)
    }

    /// Checks a pull, and returns its outcome if it has to wait for a round.
    fn admit_pull<O>(
        &self,
        catalog: &Catalog,
        sections: Sections<'_>,
        request: &Request<'_, O>,
    ) -> Result<Option<Outcome>> {
        check_volume(sections)?;
        for section in sections {
            let table = checked(catalog, &section)?;
            let Some(mut rounds) = table.rounds.as_ref().map(|rounds| rounds.lock()) else {
                continue;
            };
            rounds.check()?;
            // Once it is admitted, no round can close before this worker's next request.
            if request
                .session
                .rank
                .is_some_and(|rank| !rounds.admit_pull(rank, section.flags))
            {
                return Ok(Some(Outcome::Parked(
                    request
                        .explain
                        .then(|| rounds.explain(table, &self.roster.lock())),
                )));
            }
        }
        Ok(None)
    }

    /// Writes each row to its place in the whole array, in the memory that the client has granted.
    pub(super) fn pull_into(
        &self,
        header: &Header,
        mut body: &[u8],
        scratch: &mut Scratch,
        request: &mut Request<'_, impl Outbox>,
    ) -> Result<Outcome> {
        let token_len = take_array::<u64>(&mut body, 1)?[0];
        let token = take_array::<u8>(&mut body, token_len as usize)?;
        let (sections, catalog) = (Sections::parse(header, body)?, self.catalog.read());
        if let Some(parked) = self.admit_pull(&catalog, sections, request)? {
            return Ok(parked);
        }
        for (table, section) in with_tables(&catalog, sections) {
            if !table.spec.kind.is_dense() {
                return Err(Error::protocol(
                    "only a dense tensor is written into a grant",
                ));
            }
            scratch.rows.resize(scratch.rows.len().max(table.dim), 0.0);
            let row = &mut scratch.rows[..table.dim];
            for &key in section.keys {
                table.read(&[key], false, row, &mut scratch.work);
                request
                    .outbox
                    .write(token, key as usize * table.dim * 4, row.as_bytes())?;
            }
        }
        Ok(Outcome::EMPTY)
    }

    /// Applies or stages every section, or none.
    pub(super) fn push(
        &self,
        sections: Sections<'_>,
        scratch: &mut Scratch,
        rank: Option<u32>,
    ) -> Result<Outcome> {
        let catalog = self.catalog.read();
        let mut admission = false;
        scratch.tables.reset(sections.len());
        for section in sections {
            let table = catalog.get(section.table)?;
            if !scratch.tables.insert(section.table.into()).1 {
                return Err(Error::invalid(format!(
                    "table {:?} is in one push twice",
                    table.spec.name
                )));
            }
            self.admit_push(table, rank)?;
            admission |= table.rounds.is_none() && table.contents.candidates.is_some();
        }
        let _admission = admission.then(|| self.admission.lock());
        let batches = scratch.batches(sections);
        if let Err(error) = prepare_push(&catalog, sections, batches) {
            batches.iter_mut().for_each(|batch| batch.work.cancel());
            // Other servers may have staged their part, so the rounds can no longer agree.
            for (table, _) in with_tables(&catalog, sections) {
                table
                    .rounds
                    .as_ref()
                    .inspect(|rounds| rounds.lock().fail(table, error.clone()));
            }
            self.changed();
            return Err(error);
        }
        let (mut result, mut news) = (Ok(Outcome::EMPTY), false);
        for ((table, section), batch) in with_tables(&catalog, sections).zip(batches) {
            let (keys, grads) = summed(&section, &batch.sum);
            if let Some((rounds, rank)) = table.rounds.as_ref().zip(rank) {
                let mut rounds = rounds.lock();
                let steps = self.roster.lock().workers[rank as usize].steps;
                let piece = Piece {
                    rank,
                    steps,
                    flags: section.flags,
                    keys,
                    grads,
                };
                if let Err(cause) = rounds.stage(table, &piece, &self.pool) {
                    rounds.fail(table, cause);
                }
                news |= rounds.advance(table, &catalog, &self.roster);
                result = rounds.check().and(result);
            } else {
                table.apply_push(
                    keys,
                    grads,
                    catalog.moment(table, self.step()),
                    &mut batch.work,
                );
            }
        }
        if news {
            self.changed();
        }
        result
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

    /// Overwrites the rows of every section, or of none.
    pub(super) fn assign(&self, sections: Sections<'_>, scratch: &mut Scratch) -> Result<Outcome> {
        let catalog = self.catalog.read();
        let batches = scratch.batches(sections);
        let reserved = sections
            .zip(&mut *batches)
            .try_for_each(|(section, batch)| {
                let table = checked(&catalog, &section)?;
                check_finite(&table.spec.name, section.keys, section.values)?;
                table.reserve_assign(section.keys, &mut batch.work)
            });
        reserved.inspect_err(|_| batches.iter_mut().for_each(|batch| batch.work.cancel()))?;
        for ((table, section), batch) in with_tables(&catalog, sections).zip(batches) {
            table.apply_assign(section.keys, section.values, self.step(), &mut batch.work);
        }
        Ok(Outcome::EMPTY)
    }

    pub(super) fn remove(&self, sections: Sections<'_>) -> Result<Outcome> {
        let catalog = self.catalog.read();
        for section in sections {
            checked(&catalog, &section)?.require_sparse("remove rows from")?;
        }
        let removed: u64 = with_tables(&catalog, sections)
            .map(|(table, section)| table.remove(section.keys))
            .sum();
        Ok(Outcome::Done(removed.to_le_bytes().into()))
    }
}

/// Checks and sums every section, and reserves the rows of those that apply at once.
fn prepare_push(catalog: &Catalog, sections: Sections<'_>, batches: &mut [Batch]) -> Result<()> {
    check_volume(sections)?;
    for (section, batch) in sections.zip(batches) {
        let table = checked(catalog, &section)?;
        if !is_summed(&section) {
            batch.sum.set(&section);
        }
        let (keys, grads) = summed(&section, &batch.sum);
        check_finite(&table.spec.name, keys, grads)?;
        if table.rounds.is_none() {
            table.reserve_push(keys, &mut batch.work)?;
        }
    }
    Ok(())
}

fn read(table: &Table, section: &Section<'_>, out: &mut [f32], scratch: &mut Scratch) {
    let (zeros, dim) = (section.has(flag::ZEROS), section.dim);
    let Some(bags) = section.bags else {
        return table.read(section.keys, zeros, out, &mut scratch.work);
    };
    let len = section.keys.len() * dim;
    if scratch.rows.len() < len {
        scratch.rows.resize(len, 0.0);
    }
    table.read(
        section.keys,
        zeros,
        &mut scratch.rows[..len],
        &mut scratch.work,
    );
    let pooling = if section.has(flag::MAX) {
        Pooling::Max
    } else {
        Pooling::Sum
    };
    pooling.partial(
        dim,
        bags.ends,
        bags.weights,
        |entry| &scratch.rows[bags.rows[entry] as usize * dim..][..dim],
        out,
    );
}
