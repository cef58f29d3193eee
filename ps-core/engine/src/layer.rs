//! Writes one set of a table's rows to a checkpoint: all of them, or a layer of changes over an earlier one's parts.

use std::sync::Arc;

use sparsewire_checkpoint::{
    Checkpoint, Moment, PartEntry, RowSet, RowWriter, ShareWriter, TableEntry,
};
use sparsewire_protocol::{Place, Placement, Result};
use sparsewire_store::{Counters, Row, Rows};

use crate::changed::Changed;
use crate::freeze::{Freezer, Frozen};
use crate::lock::Work;
use crate::watch::Watch;

/// Bytes of rows that are copied in one step.
const STRETCH_BYTES: u64 = 1 << 20;
/// A whole save ends a chain that would have more layers than this, or more than half as much in them as below them.
const MOST_LAYERS: u32 = 32;

/// What is to be written of one set.
pub(crate) struct Source {
    pub set: RowSet,
    pub rows: Arc<Rows>,
    pub watch: Arc<Watch>,
    pub freezer: Arc<Freezer>,
    pub place: Place,
    pub placement: Placement,
    pub moment: Moment,
}

/// A layer that is worth writing.
pub(crate) struct Layer {
    number: u32,
    below: Vec<PartEntry>,
    /// How long after those it is saved.
    later_us: u64,
    /// By shard.
    changed: Vec<Changed>,
}

impl Layer {
    fn rows(&self) -> u64 {
        self.changed.iter().map(Changed::count).sum()
    }

    fn may_have(&self, rows: &Rows, key: u64) -> bool {
        self.changed[rows.shard_of(key)].may_have(key)
    }
}

/// Private copies of some rows.
#[derive(Default)]
struct Stretch {
    rows: Vec<(u64, Counters)>,
    words: Vec<f32>,
}

impl Stretch {
    fn push(&mut self, key: u64, row: Row<'_>) {
        self.rows.push((key, row.counters));
        self.words.extend_from_slice(row.weights);
        self.words.extend_from_slice(row.state);
    }
}

impl Source {
    fn row_bytes(&self) -> u64 {
        ShareWriter::row_bytes(self.rows.layout())
    }

    /// About what [`write`](Self::write) will report.
    pub fn bytes(&self, layer: Option<&Layer>) -> u64 {
        layer.map_or(self.rows.len(), Layer::rows) * self.row_bytes()
    }

    /// The layer over `saved`, a table of `base`, unless a whole save is needed or is better.
    pub fn plan(&self, base: &Checkpoint, saved: &TableEntry) -> Option<Layer> {
        let server = base.source_for(self.place)?;
        let below = saved.share(self.set, server, self.rows.layout())?;
        let (then, changed) = self.watch.since(&base.manifest().id, self.set)?;
        let layer = Layer {
            number: below.last()?.layer.saturating_add(1),
            later_us: self.moment.now_us.saturating_sub(then.now_us),
            below,
            changed,
        };
        let bytes = |is_first: bool| -> u64 {
            let parts = layer.below.iter().filter(|it| (it.layer == 0) == is_first);
            parts.map(|it| it.bytes).sum()
        };
        let removed: usize = layer.changed.iter().map(|it| it.removed.len()).sum();
        // A row that is removed was loaded for nothing.
        let above = bytes(false) + (layer.rows() + removed as u64) * self.row_bytes();
        let is_short = layer.number <= MOST_LAYERS && above <= bytes(true) / 2;
        (is_short && then.step_offset == self.moment.step_offset).then_some(layer)
    }

    pub async fn write(
        &self,
        work: &Work,
        writer: &mut ShareWriter,
        layer: Option<(&Checkpoint, Layer)>,
    ) -> Result<Vec<PartEntry>> {
        let Some((base, layer)) = layer else {
            return self.write_rows(work, writer, None).await;
        };
        let inherit = |part| {
            work.tick(1)
                .and_then(|()| writer.inherit(base, part, layer.later_us))
        };
        let mut parts = match layer.below.iter().map(inherit).collect::<Result<Vec<_>>>() {
            Ok(parts) => parts,
            Err(error) => {
                work.check()?;
                tracing::warn!("saving a table whole, since its base is of no use: {error}");
                return self.write_rows(work, writer, None).await;
            }
        };
        let rows = self.write_rows(work, writer, Some(&layer)).await?;
        // A row that had changed, and went before it was read, must not come back as it was in the base.
        let mut removed = self.watch.removed_lately(self.set);
        removed.retain(|&key| layer.may_have(&self.rows, key));
        removed.extend(layer.changed.iter().flat_map(|it| &it.removed));
        removed.sort_unstable();
        removed.dedup();
        parts.extend(writer.removals(&removed, layer.number)?);
        parts.extend(rows);
        Ok(parts)
    }

    async fn write_rows(
        &self,
        work: &Work,
        writer: &mut ShareWriter,
        layer: Option<&Layer>,
    ) -> Result<Vec<PartEntry>> {
        let mut parts = writer.rows(
            self.rows.layout(),
            self.moment,
            layer.map_or(0, |it| it.number),
        )?;
        let (frozen, mut stretch, mut cursor) =
            (self.freezer.set(self.set), Stretch::default(), Some(0));
        while let Some(at) = cursor {
            cursor = self.read(at, layer, &mut stretch)?;
            frozen.inspect(|frozen| frozen.pass(cursor));
            let bytes = stretch.rows.len() as u64 * self.row_bytes();
            self.drain(&mut stretch, frozen.filter(|it| it.is_used()), &mut parts)?;
            work.pause(bytes.max(1)).await?;
        }
        if let Some(frozen) = frozen {
            frozen.finish(|key, row| {
                match layer.is_none_or(|it| it.may_have(&self.rows, key)) {
                    true => parts.push(key, row),
                    false => Ok(()),
                }
            })?;
        }
        parts.finish()
    }

    /// Copies the next rows that are to be written, and returns the next cursor.
    fn read(
        &self,
        cursor: u64,
        layer: Option<&Layer>,
        stretch: &mut Stretch,
    ) -> Result<Option<u64>> {
        let (rows, most) = (&*self.rows, (STRETCH_BYTES / self.row_bytes()) as usize);
        // Listing keys is much faster than copying rows, unless they are long or on disk.
        let Some(layer) = layer.filter(|_| most >= 256 && rows.tier_stats().rows == 0) else {
            return Ok(rows.scan_words(cursor, most, |key, row| {
                if layer.is_none_or(|it| it.may_have(rows, key)) {
                    stretch.push(key, row);
                }
            })?);
        };
        let mut keys = Vec::new();
        let next = rows.list_keys(cursor, |key| keys.push(key))?;
        keys.retain(|&key| layer.may_have(rows, key));
        for key in keys {
            rows.peek_words(key, &mut |row| stretch.push(key, row))?;
        }
        Ok(next)
    }

    fn drain(
        &self,
        stretch: &mut Stretch,
        frozen: Option<&Frozen>,
        parts: &mut RowWriter<'_>,
    ) -> Result<()> {
        let layout = self.rows.layout();
        let records = stretch
            .words
            .chunks_exact_mut(layout.words() + layout.state_len);
        for ((key, counters), words) in stretch.rows.drain(..).zip(records) {
            if let Some(counters) = frozen
                .and_then(|it| it.take(key, words))
                .unwrap_or(Some(counters))
            {
                let (weights, state) = words.split_at(layout.words());
                parts.push(
                    self.placement.key_of(self.place.server, key),
                    Row {
                        weights,
                        state,
                        counters,
                    },
                )?;
            }
        }
        stretch.words.clear();
        Ok(())
    }
}
