//! What a pool needs of a disk, for the rows that do not fit in memory.

use std::io;
use std::sync::Arc;

/// A row's position in a scan, and its key. Records are kept in this order.
pub type ShelfKey = (u64, u64);

/// A disk that sparse tables' cold rows move to.
pub trait Spill: Send + Sync {
    /// A new place for one table's records, which have one length. Dropping it gives its space back.
    fn shelf(&self, record_bytes: usize) -> io::Result<Arc<dyn Shelf>>;

    /// Runs `work` soon, where it holds up no request.
    fn in_background(&self, work: Box<dyn FnOnce() + Send>);

    /// The space that it takes on disk.
    fn bytes(&self) -> u64;
}

/// One table's records, which need not outlast the process. A damaged one is an error.
pub trait Shelf: Send + Sync {
    /// Waits until about a megabyte more can be written. Fails if the disk is full.
    fn make_room(&self) -> io::Result<()>;

    /// The same for work that cannot be refused, and that adds no row. It fails only if the disk does.
    fn keep_pace(&self) -> io::Result<()>;

    /// Fails unless there is room to write every record once more.
    fn check_rewrite(&self) -> io::Result<()> {
        self.make_room()
    }

    /// Sets a record, or with `None` deletes it. It does not wait for the disk.
    fn write(&self, key: ShelfKey, record: Option<&[u8]>);

    /// Shows `found` the records of those keys that have one, in any order. It must not use the shelf.
    fn read(&self, keys: &[ShelfKey], found: &mut dyn FnMut(ShelfKey, &[u8])) -> io::Result<()>;

    /// Shows `visit` the records from a position on, in order, for as long as it returns true. The last few
    /// megabytes are quick to read again.
    fn scan(&self, position: u64, visit: &mut dyn FnMut(ShelfKey, &[u8]) -> bool)
    -> io::Result<()>;

    /// The space that it takes on disk.
    fn bytes(&self) -> u64;
}

/// What a table has on disk, and has done with it.
#[derive(Clone, Copy, Debug, Default)]
pub struct TierStats {
    /// The rows that are not in memory.
    pub rows: u64,
    /// The space on disk, with records that are outdated.
    pub bytes: u64,
    /// The keys that the server has read or written since its memory first filled.
    pub lookups: u64,
    /// The rows that were read from disk for those.
    pub reads: u64,
    /// The rows that have gone to disk.
    pub writes: u64,
}
