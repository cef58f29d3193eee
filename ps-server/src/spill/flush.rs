//! Takes a table's changes to its file, and keeps the file short.
//!
//! Changes are appended to their partitions. One whose tail gets too long is merged: its live records are sorted and
//! written to other chunks, as one partition or as several. So no record is ever overwritten, and a write that
//! fails loses nothing.

use std::collections::btree_map::Entry;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use sparsewire_store::ShelfKey;

use super::channel::{BLOCK_BYTES, Buffer, Channel};
use super::partition::Partition;
use super::queue::{Direction, Span};
use super::record::{Change, Extent, is_damage, overlay};
use super::shelf::{Index, Records, cost};
use super::space::{CHUNK_BYTES, Space};

/// The partitions that one step of a pass looks at.
const PARTITIONS_A_STEP: usize = 1024;

/// What the writing thread reuses from table to table.
pub(super) struct Workspace {
    channel: Channel,
    output: Buffer,
}

impl Workspace {
    pub fn new() -> Self {
        Self {
            channel: Channel::new(),
            output: Buffer::default(),
        }
    }
}

/// What it keeps for each table.
pub(super) struct Writer {
    space: Space,
    /// Where the next flush starts.
    hand: u64,
    usual_pass: Pass,
    /// The one for when space is tight.
    tight_pass: Pass,
}

/// A search through all partitions, for those whose merging would shorten the file.
#[derive(Default)]
struct Pass {
    position: Option<u64>,
    is_due: bool,
}

/// The changes to the partition that starts at a position.
type Batch = (u64, Vec<Change>);

impl Writer {
    pub fn new(sorted_bytes: usize) -> Self {
        Self {
            space: Space::new((sorted_bytes + CHUNK_BYTES) * 3 / 2),
            hand: 0,
            usual_pass: Pass::default(),
            tight_pass: Pass::default(),
        }
    }
}

impl Records {
    /// What counts against the limit on the disk.
    pub fn claimed_bytes(&self) -> u64 {
        (self.file_bytes.load(Relaxed)).max(self.needed_bytes.load(Relaxed))
    }

    /// Gives up the space that readers are done with, and says whether there was any.
    fn collect(&self, writer: &mut Writer, is_tight: bool) -> bool {
        let (has_freed, before) = (
            writer.space.collect(&self.file, is_tight),
            self.claimed_bytes(),
        );
        self.file_bytes.store(writer.space.file_bytes(), Relaxed);
        self.needed_bytes
            .store(writer.space.needed_bytes(), Relaxed);
        (self.disk.claimed_bytes).fetch_add(self.claimed_bytes().wrapping_sub(before), Relaxed);
        writer.usual_pass.is_due |= has_freed && writer.space.is_loose();
        writer.tight_pass.is_due |= has_freed;
        has_freed
    }

    /// Writes about a partition's worth of changes. It fails only if none can be written.
    pub fn flush(&self, workspace: &mut Workspace) -> io::Result<()> {
        let (writer, mut failure) = (&mut *self.writer.lock(), None);
        // From anywhere but the start, the hand has been all the way round once it has passed the end twice.
        let mut ends = u32::from(writer.hand == 0);
        while ends < 2 {
            let (batches, is_merge) = self.gather(&mut writer.hand);
            ends += u32::from(writer.hand == 0);
            let mut has_written = false;
            // A merge reads first, which on a full disk is mostly in vain. So each flush tries only one.
            if let Some((start, changes)) = batches.first()
                && !(is_merge && failure.is_some())
            {
                let result = match is_merge {
                    true => self.merge(writer, workspace, &[*start], changes),
                    false => self.append(writer, workspace, &batches),
                };
                match result {
                    Ok(()) => has_written = true,
                    Err(cause) => _ = failure.get_or_insert((cause, writer.hand)),
                }
            }
            has_written = has_written
                || batches
                    .iter()
                    .any(|batch| self.merge_deletions(writer, workspace, batch.0));
            self.collect(writer, false);
            if has_written {
                writer.tight_pass.is_due = true;
                return Ok(());
            }
        }
        let Some((cause, next)) = failure else {
            return Ok(());
        };
        writer.hand = next;
        Err(self.blame(cause))
    }

    /// On a full disk there is no room to append a deletion, but the reserve has room to merge it.
    fn merge_deletions(&self, writer: &mut Writer, workspace: &mut Workspace, start: u64) -> bool {
        let index = self.index.read();
        let deletions = Vec::from_iter(index.changes_from(start).filter(|it| it.1.is_none()));
        let is_useful = !deletions.is_empty() && !index.partitions[&start].is_damaged;
        drop(index);
        is_useful && self.merge(writer, workspace, &[start], &deletions).is_ok()
    }

    /// The changes from `hand` on that can be appended together, or else those of one partition, which is to be merged.
    fn gather(&self, hand: &mut u64) -> (Vec<Batch>, bool) {
        let (index, mut batches, mut bytes) = (self.index.read(), Vec::new(), 0);
        while let Some((&(position, _), _)) = index.changes.range((*hand, 0)..).next() {
            let (start, partition) = index.partition(position);
            let changes = Vec::from_iter(index.changes_from(position).take(2 * self.most_records));
            let is_merge = !partition.takes(&changes);
            if is_merge && !batches.is_empty() {
                return (batches, false);
            }
            *hand = index.next_start(position).unwrap_or(0);
            bytes += changes.len() * self.record_bytes + BLOCK_BYTES;
            batches.push((start, changes));
            if is_merge || *hand == 0 || bytes >= self.disk.budget.partition_bytes {
                return (batches, is_merge);
            }
        }
        *hand = 0;
        (batches, false)
    }

    /// Drops changes that the partitions now have, unless their keys have changed again.
    fn settle(&self, index: &mut Index, changes: &[Change]) {
        let address = |row: &Option<Arc<[u8]>>| row.as_ref().map(|row| row.as_ptr());
        for (key, row) in changes {
            if let Entry::Occupied(entry) = index.changes.entry(*key)
                && address(entry.get()) == address(row)
            {
                self.note_buffered(0, cost(&entry.remove()));
            }
        }
    }

    fn chunks_for(&self, records: usize) -> usize {
        (records * self.record_bytes).div_ceil(CHUNK_BYTES)
    }

    fn append(
        &self,
        writer: &mut Writer,
        workspace: &mut Workspace,
        batches: &[Batch],
    ) -> io::Result<()> {
        let stored = |(start, changes): &Batch| {
            let partition = &self.index.read().partitions[start];
            let slots = partition.len()..partition.len() + changes.len();
            let lacking = self.chunks_for(slots.end) - partition.chunks.len();
            (partition.id, partition.chunks.clone(), slots, lacking)
        };
        let stored = Vec::from_iter(batches.iter().map(stored));
        let fresh = (writer.space).take(&self.file, stored.iter().map(|it| it.3).sum(), 0)?;
        let (mut left, mut extents, mut len) = (&fresh[..], Vec::new(), 0);
        for (id, mut chunks, slots, lacking) in stored {
            let added = left.split_off(..lacking).expect("they were counted");
            chunks.extend_from_slice(added);
            let extent = Extent::new(id, &chunks, self.record_bytes, slots);
            len += extent.bytes();
            extents.push((len - extent.bytes(), extent, added));
        }

        let Channel { queue, buffer } = &mut workspace.channel;
        let mut write = || {
            let blocks = buffer.room(len)?;
            // A block that earlier records lie in is written again with them.
            let shared = extents.iter().filter(|it| it.1.lead() > 0);
            let shared = shared.filter_map(|(at, extent, _)| extent.spans(*at).next());
            let spans = Vec::from_iter(shared.map(|span| Span {
                len: BLOCK_BYTES,
                ..span
            }));
            queue.transfer(Direction::Read, &self.file, blocks, &spans)?;
            for ((at, extent, _), (_, changes)) in extents.iter().zip(batches) {
                let records = changes.iter().map(|(key, row)| (*key, row.as_deref()));
                extent.encode(&mut blocks[*at..], records);
            }
            let spans =
                Vec::from_iter(extents.iter().flat_map(|(at, extent, _)| extent.spans(*at)));
            queue.transfer(Direction::Write, &self.file, blocks, &spans)
        };
        if let Err(error) = write() {
            writer.space.give(fresh);
            return Err(error);
        }

        for ((start, changes), (_, _, added)) in batches.iter().zip(extents) {
            let index = &mut *self.index.write();
            let partition = index
                .partitions
                .get_mut(start)
                .expect("only the writer removes one");
            let before = partition.memory_bytes();
            partition.append(changes, added);
            (self.disk.index_bytes).fetch_add(partition.memory_bytes() - before, Relaxed);
            self.settle(index, changes);
        }
        Ok(())
    }

    /// Replaces the neighbours at `starts` with partitions of their live records, after `changes`. One that is
    /// damaged is left as it is, so that its keys go on giving errors.
    fn merge(
        &self,
        writer: &mut Writer,
        workspace: &mut Workspace,
        starts: &[u64],
        changes: &[Change],
    ) -> io::Result<()> {
        let whole = |start| {
            let partition = &self.index.read().partitions[start];
            partition.extent(self.record_bytes, 0..partition.len())
        };
        let (sources, Channel { queue, buffer }) = (
            Vec::from_iter(starts.iter().map(whole)),
            &mut workspace.channel,
        );
        let read = self
            .read_extents(queue, buffer, sources.iter())
            .and_then(|mut blocks| {
                let live = sources.iter().map(|extent| {
                    let own = blocks.split_off(..extent.bytes()).expect("it was read");
                    Ok((extent, own, extent.live(own)?))
                });
                live.collect::<io::Result<Vec<_>>>()
            });
        let read = match read {
            Ok(read) => read,
            Err(cause) if !is_damage(&cause) => return Err(cause),
            // Only tidying joins partitions, and it has no changes.
            Err(_) if starts.len() > 1 => {
                return (starts.iter())
                    .try_for_each(|&start| self.merge(writer, workspace, &[start], &[]));
            }
            Err(cause) => {
                tracing::error!("cannot merge rows on disk: {}", self.blame(cause));
                (self.index.write().partitions.entry(starts[0]))
                    .and_modify(|it| it.is_damaged = true);
                return Ok(());
            }
        };
        let stored = read
            .iter()
            .flat_map(|(extent, blocks, live)| extent.rows(blocks, live));
        let rows = Vec::from_iter(overlay(stored, changes));

        let parts = self.divide(&rows);
        let frees = sources.iter().map(|it| self.chunks_for(it.slots.end)).sum();
        let count = parts.iter().map(|part| self.chunks_for(part.len())).sum();
        let fresh = writer.space.take(&self.file, count, frees)?;
        let (mut left, mut partitions) = (&fresh[..], Vec::new());
        let written = parts.iter().try_for_each(|part| {
            let chunks = left
                .split_off(..self.chunks_for(part.len()))
                .expect("they were counted");
            let positions = Vec::from_iter(part.iter().map(|row| row.0.0));
            let partition = Partition::new(
                self.disk.next_id(),
                chunks.into(),
                &positions,
                self.stride(),
            );
            let extent = partition.extent(self.record_bytes, 0..part.len());
            let blocks = workspace.output.room(extent.bytes())?;
            extent.encode(blocks, part.iter().map(|&(key, row)| (key, Some(row))));
            partitions.push((
                if partitions.is_empty() {
                    starts[0]
                } else {
                    positions[0]
                },
                partition,
            ));
            queue.transfer(
                Direction::Write,
                &self.file,
                blocks,
                &Vec::from_iter(extent.spans(0)),
            )
        });
        if let Err(error) = written {
            writer.space.give(fresh);
            return Err(error);
        }
        writer.usual_pass.is_due |= rows.len() < self.most_records / 2;
        self.replace(&mut writer.space, starts, partitions, changes);
        Ok(())
    }

    /// Cuts rows into about equal parts that are small enough. No part ends between two keys of one position.
    fn divide<'a, T>(&self, mut rows: &'a [(ShelfKey, T)]) -> Vec<&'a [(ShelfKey, T)]> {
        let mut parts = Vec::new();
        while !rows.is_empty() {
            let mut len = rows.len() / rows.len().div_ceil(self.most_records);
            if len < rows.len() {
                // Parts that fill their chunks need no more of them than the whole did, which a full disk may lack.
                len = (self.chunks_for(len) * CHUNK_BYTES / self.record_bytes).min(rows.len());
            }
            let last = rows[len - 1].0.0;
            parts.extend(rows.split_off(..rows.partition_point(|row| row.0.0 <= last)));
        }
        parts
    }

    /// Beyond their budget, indexes only narrow a key down to about a block.
    fn stride(&self) -> usize {
        match self.disk.index_bytes.load(Relaxed) < self.disk.budget.index_bytes {
            true => 1,
            false => (BLOCK_BYTES / self.record_bytes).max(1),
        }
    }

    fn replace(
        &self,
        space: &mut Space,
        starts: &[u64],
        mut partitions: Vec<(u64, Partition)>,
        changes: &[Change],
    ) {
        if partitions.is_empty() {
            partitions.push((starts[0], Partition::default()));
        }
        let (index, mut chunks) = (&mut *self.index.write(), Vec::new());
        for old in starts
            .iter()
            .filter_map(|start| index.partitions.remove(start))
        {
            self.disk.index_bytes.fetch_sub(old.memory_bytes(), Relaxed);
            chunks.extend(old.chunks);
        }
        for (start, new) in partitions {
            self.disk.index_bytes.fetch_add(new.memory_bytes(), Relaxed);
            index.partitions.insert(start, new);
        }
        space.retire(chunks, std::mem::take(&mut index.epoch));
        self.settle(index, changes);
    }

    /// Takes a step towards a shorter file, and says whether there was one. It joins small partitions, moves those
    /// at the end of the file forward, and if space `is_tight` merges short tails too.
    pub fn tidy(&self, workspace: &mut Workspace, is_tight: bool) -> bool {
        let writer = &mut *self.writer.lock();
        let has_freed = self.collect(writer, is_tight);
        let (watermark, pass) = (
            writer.space.watermark(is_tight),
            if is_tight {
                &mut writer.tight_pass
            } else {
                &mut writer.usual_pass
            },
        );
        let Some(position) =
            (pass.position).or_else(|| std::mem::take(&mut pass.is_due).then_some(0))
        else {
            return has_freed;
        };
        let (index, mut starts) = (self.index.read(), Vec::new());
        for (&start, partition) in index.partitions.range(position..).take(PARTITIONS_A_STEP) {
            let mut len = 0;
            let small = index.partitions.range(start..).take_while(|(_, it)| {
                len += it.len();
                len <= self.most_records / 2 && !it.is_damaged
            });
            starts = Vec::from_iter(small.take(PARTITIONS_A_STEP).map(|it| *it.0));
            pass.position = Some(start);
            let is_far = partition
                .chunks
                .iter()
                .any(|&chunk| chunk as usize >= watermark);
            if starts.len() < 2 {
                let is_wasteful = is_far || (is_tight && partition.has_slack());
                starts = Vec::from_iter((is_wasteful && !partition.is_damaged).then_some(start));
            }
            if !starts.is_empty() {
                break;
            }
        }
        let last = starts.last().copied().or(pass.position);
        pass.position = last.and_then(|last| index.next_start(last.max(position)));
        drop(index);
        if !starts.is_empty() {
            // If the disk is too full for it, the next flush says so.
            _ = self.merge(writer, workspace, &starts, &[]);
            self.collect(writer, is_tight);
        }
        true
    }
}
