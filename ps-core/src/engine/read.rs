//! The requests that read rows: pulls, pooled lookups and pulls into granted memory.

use zerocopy::IntoBytes;

use super::Engine;
use super::catalog::Catalog;
use super::peer::{Outbox, Outcome, Request};
use super::table::{Table, Work};
use crate::limits::MAX_REPLY_BYTES;
use crate::wire::{
    HEADER_BYTES, Header, Op, Section, Sections, WireBags, array_mut, flag, padded, take_array,
};
use crate::{Error, Pooling, Result};

/// A lookup gathers about this much of its rows at a time, which stays in cache until it is pooled.
const GATHER_BYTES: usize = 64 << 10;

/// Memory that one thread reuses from read to read. No request makes it large.
#[derive(Default)]
pub(super) struct Reader {
    work: Work,
    keys: Vec<u64>,
    rows: Vec<f32>,
}

impl Reader {
    fn read(&mut self, table: &Table, section: &Section<'_>, out: &mut [f32]) {
        match section.bags {
            None => table.read(section.keys, section.has(flag::ZEROS), out, &mut self.work),
            Some(bags) => self.pool(table, section, bags, out),
        }
    }

    fn pool(&mut self, table: &Table, section: &Section<'_>, bags: WireBags<'_>, out: &mut [f32]) {
        let pooling = if section.has(flag::MAX) {
            Pooling::Max
        } else {
            Pooling::Sum
        };
        out.fill(pooling.identity());
        let (dim, mut bag, mut entry) = (section.dim, 0, 0);
        for positions in bags.rows.chunks(GATHER_BYTES.div_ceil(dim * 4)) {
            self.keys.clear();
            let keys = positions.iter().map(|&at| section.keys[at as usize]);
            self.keys.extend(keys);
            let rows = room(&mut self.rows, positions.len() * dim);
            table.read(&self.keys, section.has(flag::ZEROS), rows, &mut self.work);
            for row in rows.chunks_exact(dim) {
                while bags.ends[bag] as usize <= entry {
                    bag += 1;
                }
                let weight = bags.weights.map(|weights| weights[entry]);
                pooling.add(&mut out[bag * dim..][..dim], row, weight);
                entry += 1;
            }
        }
    }
}

fn room(rows: &mut Vec<f32>, len: usize) -> &mut [f32] {
    rows.resize(rows.len().max(len), 0.0);
    &mut rows[..len]
}

fn reply_bytes(sections: Sections<'_>) -> usize {
    let bytes = sections.map(|section| padded(section.values_len() * 4));
    bytes.sum()
}

impl Engine {
    pub(super) fn pull(
        &self,
        sections: Sections<'_>,
        reader: &mut Reader,
        request: &mut Request<'_, impl Outbox>,
    ) -> Result<Outcome> {
        let catalog = self.catalog.read();
        if let Some(parked) = self.admit_pull(&catalog, sections, request)? {
            return Ok(parked);
        }
        let len = HEADER_BYTES + reply_bytes(sections);
        request.outbox.send_with(len, |frame| {
            let (header, mut rest) = frame.split_at_mut(HEADER_BYTES);
            header.copy_from_slice(Header::new(Op::Done, request.seq).as_bytes());
            for (table, section) in catalog.with_tables(sections) {
                let bytes = section.values_len() * 4;
                let (out, padding) = rest
                    .split_off_mut(..padded(bytes))
                    .expect("it was measured")
                    .split_at_mut(bytes);
                padding.fill(0);
                reader.read(table, &section, array_mut(out));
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
        let bytes = reply_bytes(sections);
        if bytes > MAX_REPLY_BYTES {
            return Err(Error::limit(
                "bytes of rows in a reply",
                bytes,
                MAX_REPLY_BYTES,
            ));
        }
        for section in sections {
            let table = catalog.table_of(&section)?;
            let Some(rounds) = table.rounds.as_ref().map(|rounds| rounds.lock()) else {
                continue;
            };
            rounds.check()?;
            // Once it is admitted, no round can close before this worker's next request.
            if let Some(rank) = request.session.rank
                && !rounds.admit_pull(rank, section.flags)
            {
                let explain = || rounds.explain(section.table, table, rank, &self.roster.lock());
                return Ok(Some(Outcome::Parked(request.explain.then(explain))));
            }
        }
        Ok(None)
    }

    /// Writes each row to its place in the whole array, in the memory that the client has granted.
    pub(super) fn pull_into(
        &self,
        header: &Header,
        mut body: &[u8],
        reader: &mut Reader,
        request: &mut Request<'_, impl Outbox>,
    ) -> Result<Outcome> {
        let token_len = take_array::<u64>(&mut body, 1)?[0];
        let token = take_array::<u8>(&mut body, token_len as usize)?;
        let (sections, catalog) = (Sections::parse(header, body)?, self.catalog.read());
        if let Some(parked) = self.admit_pull(&catalog, sections, request)? {
            return Ok(parked);
        }
        for (table, section) in catalog.with_tables(sections) {
            if !table.spec.kind.is_dense() || section.bags.is_some() {
                return Err(Error::protocol(
                    "only a dense tensor is written into a grant",
                ));
            }
            let row = room(&mut reader.rows, table.dim);
            for &key in section.keys {
                table.read(&[key], false, row, &mut reader.work);
                request
                    .outbox
                    .write(token, key as usize * table.dim * 4, row.as_bytes())?;
            }
        }
        Ok(Outcome::EMPTY)
    }
}
