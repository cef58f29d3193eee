//! The requests that read rows: pulls, pooled lookups, pulls into granted memory, and scans.

use sparsewire_protocol::limits::{MAX_REPLY_BYTES, MAX_STAGED};
use sparsewire_protocol::pooling::Pooling;
use sparsewire_protocol::{
    Error, Frame, HEADER_BYTES, Header, Op, Result, Section, Sections, WireBags, array_mut, flag,
    padded, take_array,
};
use sparsewire_store::Dtype;
use zerocopy::IntoBytes;

use crate::catalog::Catalog;
use crate::request::{Outbox, Outcome, Request};
use crate::state::State;
use crate::table::Table;

/// About the size of a scan's reply.
const SCAN_BYTES: usize = 1 << 20;
/// A lookup gathers about this much of its rows at a time, which stays in cache until it is pooled.
const GATHER_BYTES: usize = 64 << 10;

/// Memory that one thread reuses from read to read. No request makes it large.
#[derive(Default)]
pub(crate) struct Reader {
    stored: Vec<u64>,
    keys: Vec<u64>,
    rows: Vec<f32>,
    /// A reply that may yet fail.
    reply: Frame,
}

impl Reader {
    fn read(&mut self, table: &Table, section: &Section<'_>, out: &mut [f32]) -> Result<()> {
        let (keys, zeros) = (section.keys, section.has(flag::ZEROS));
        match section.bags {
            Some(bags) => self.pool(table, section, bags, out),
            None if section.target.element == Dtype::Float32 => {
                table.read(keys, zeros, out, &mut self.stored)
            }
            None => table.read_words(keys, zeros, out, &mut self.stored),
        }
    }

    /// Fills the reply to a pull.
    fn fill(
        &mut self,
        catalog: &Catalog,
        sections: Sections<'_>,
        id: u64,
        frame: &mut [u8],
    ) -> Result<()> {
        let (header, mut rest) = frame.split_at_mut(HEADER_BYTES);
        let mut done = Header::new(Op::Done, id);
        done.behind = catalog.loads;
        header.copy_from_slice(done.as_bytes());
        for (table, section) in catalog.with_tables(sections) {
            let bytes = section.values_len() * 4;
            let (out, padding) = rest
                .split_off_mut(..padded(bytes))
                .expect("it was measured")
                .split_at_mut(bytes);
            padding.fill(0);
            self.read(table, &section, array_mut(out))?;
        }
        Ok(())
    }

    fn pool(
        &mut self,
        table: &Table,
        section: &Section<'_>,
        bags: WireBags<'_>,
        out: &mut [f32],
    ) -> Result<()> {
        let pooling = if section.has(flag::MAX) {
            Pooling::Max
        } else {
            Pooling::Sum
        };
        out.fill(pooling.identity());
        let (dim, mut bag, mut entry) = (section.target.dim, 0, 0);
        for positions in bags.rows.chunks(GATHER_BYTES.div_ceil(dim * 4)) {
            self.keys.clear();
            let keys = positions.iter().map(|&at| section.keys[at as usize]);
            self.keys.extend(keys);
            let rows = room(&mut self.rows, positions.len() * dim);
            table.read(&self.keys, section.has(flag::ZEROS), rows, &mut self.stored)?;
            for row in rows.chunks_exact(dim) {
                while bags.ends[bag] as usize <= entry {
                    bag += 1;
                }
                let weight = bags.weights.map(|weights| weights[entry]);
                pooling.add(&mut out[bag * dim..][..dim], row, weight);
                entry += 1;
            }
        }
        Ok(())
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

impl Reader {
    pub(crate) fn pull(
        &mut self,
        state: &State,
        sections: Sections<'_>,
        request: &mut Request<'_, impl Outbox>,
    ) -> Result<Outcome> {
        let catalog = state.catalog.read();
        if let Some(parked) = admit_pull(state, &catalog, sections, request)? {
            return Ok(parked);
        }
        let len = HEADER_BYTES + reply_bytes(sections);
        if state.pool.spill().is_none() {
            let mut fill = |frame: &mut [u8]| self.fill(&catalog, sections, request.id, frame);
            request.outbox.send_with(len, |frame| {
                fill(frame).expect("only a disk can fail a read")
            });
            return Ok(Outcome::Sent);
        }
        let mut reply = std::mem::take(&mut self.reply);
        reply.truncate(0);
        self.fill(&catalog, sections, request.id, reply.append(len))?;
        request
            .outbox
            .send_with(len, |frame| frame.copy_from_slice(reply.bytes()));
        self.reply = reply;
        Ok(Outcome::Sent)
    }

    /// Writes each row to its place in the whole array, in the memory that the client has granted.
    pub(crate) fn pull_into(
        &mut self,
        state: &State,
        header: &Header,
        mut body: &[u8],
        request: &mut Request<'_, impl Outbox>,
    ) -> Result<Outcome> {
        let token_len = take_array::<u64>(&mut body, 1)?[0];
        let token = take_array::<u8>(&mut body, token_len as usize)?;
        let (sections, catalog) = (Sections::parse(header, body)?, state.catalog.read());
        if let Some(parked) = admit_pull(state, &catalog, sections, request)? {
            return Ok(parked);
        }
        for (table, section) in catalog.with_tables(sections) {
            if !table.spec.kind.is_dense() || section.bags.is_some() {
                return Err(Error::protocol(
                    "only a dense tensor is written into a grant",
                ));
            }
            let row = room(&mut self.rows, table.dim);
            for &key in section.keys {
                table.read(&[key], false, row, &mut self.stored)?;
                request
                    .outbox
                    .write(token, key as usize * table.dim * 4, row.as_bytes())?;
            }
        }
        Ok(Outcome::EMPTY)
    }
}

/// Checks a pull, and returns its outcome if it has to wait for a round.
fn admit_pull<O>(
    state: &State,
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
        if ![Dtype::Float32, table.spec.options.dtype].contains(&section.target.element) {
            return Err(table.blame(Error::protocol("its rows are asked for in another type")));
        }
        let Some(mut rounds) = table.rounds() else {
            continue;
        };
        rounds.check()?;
        let limit = if section.has(flag::ROOM) {
            MAX_STAGED
        } else {
            1
        };
        // Once it is admitted, no round can close before this worker's next request.
        if let Some(rank) = request.session.rank
            && !rounds.admit_pull(rank, limit, request.waker)
        {
            return Ok(Some(
                request.park(|| rounds.explain(table.id, rank, &state.roster.read())),
            ));
        }
    }
    Ok(None)
}

pub(crate) fn rows_a_scan(table: &Table, with_state: bool) -> usize {
    let state_len = table.contents.rows.layout().state_len * usize::from(with_state);
    SCAN_BYTES / (8 + (table.dim + state_len) * 4)
}

/// The body of the reply to a scan.
pub(crate) fn scan(table: &Table, cursor: u64, with_state: bool) -> Result<Vec<u8>> {
    table.check_present()?;
    let stored = &table.contents.rows;
    let state_len = if with_state {
        stored.layout().state_len
    } else {
        0
    };
    let (mut keys, mut rows, mut state) = (Vec::new(), Vec::new(), Vec::new());
    let next = stored.scan(cursor, rows_a_scan(table, with_state), |stored, row| {
        keys.push(table.placement.key_of(table.place.server, stored));
        rows.extend_from_slice(row.weights);
        state.extend_from_slice(&row.state[..state_len]);
    });
    let next = next.map_err(|error| table.blame(error))?;
    rows.resize(rows.len().next_multiple_of(2), 0.0);
    state.resize(state.len().next_multiple_of(2), 0.0);
    let head = [
        next.unwrap_or(0),
        next.is_some().into(),
        keys.len() as u64,
        state_len as u64,
    ];
    Ok([
        head.as_bytes(),
        keys.as_bytes(),
        rows.as_bytes(),
        state.as_bytes(),
    ]
    .concat())
}
