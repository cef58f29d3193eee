//! Tells a follower which keys of a table have changed. It reads their rows as any client does.
//!
//! All that a write does for a follower is to append its keys to a log. A log that is full is given up, and a pass
//! over all keys takes its place, so no write waits for a follower and none costs more than a bounded memory.

use sparsewire_protocol::limits::MAX_FOLLOWERS;
use sparsewire_protocol::{ClientId, Delta, Error, Result};

use crate::table::Table;

/// The most keys of the log in one reply, and about those of a pass.
const LOGGED_A_REPLY: usize = 1 << 16;
const LISTED_A_REPLY: usize = 1 << 16;
/// The most pages that one reply's part of a pass looks at, and the most removals that it checks.
const PAGES_A_REPLY: usize = 32;
const REMOVED_A_REPLY: usize = 4096;
/// A log may hold so many keys, or as many as the table has rows, within a 32nd of the memory limit.
const LEAST_LOG: u64 = 1 << 16;
const LIMIT_BYTES_A_KEY: u64 = 32 * 8;

/// The keys that one shard has changed since a follower last asked.
#[derive(Default)]
pub(crate) struct Log {
    written: Vec<u64>,
    removed: Vec<u64>,
    capacity: usize,
    has_gaps: bool,
    lacks_removals: bool,
}

impl Log {
    #[inline]
    pub fn note(&mut self, keys: &[u64], are_removed: bool) {
        if self.has_gaps || self.written.len() + self.removed.len() + keys.len() > self.capacity {
            self.give_up(are_removed);
        } else if are_removed {
            self.removed.extend_from_slice(keys);
        } else {
            self.written.extend_from_slice(keys);
        }
    }

    pub fn give_up(&mut self, lacks_removals: bool) {
        self.lacks_removals |= lacks_removals || !self.removed.is_empty();
        (self.written, self.removed, self.has_gaps) = (Vec::new(), Vec::new(), true);
    }
}

/// One follower's place in a table.
#[derive(Default)]
pub(crate) struct Feed {
    /// The last request and its reply.
    turn: u64,
    reply: Vec<u8>,
    /// What was taken from the logs, and is yet to be sent.
    written: Vec<Vec<u64>>,
    removed: Vec<u64>,
    /// Where the pass is.
    cursor: Option<u64>,
    has_gaps: bool,
}

/// See [`Control::Changes`](sparsewire_protocol::Control::Changes).
pub(crate) fn changes(
    table: &Table,
    client: ClientId,
    turn: u64,
    loads: u32,
    limit_bytes: u64,
) -> Result<Vec<u8>> {
    table.check_present()?;
    let mut feeds = table.watch.feeds.lock();
    match feeds.get(&client) {
        Some(feed) if feed.turn == turn && !feed.reply.is_empty() => return Ok(feed.reply.clone()),
        Some(feed) if feed.turn.wrapping_add(1) == turn && !feed.reply.is_empty() => {}
        None if feeds.len() >= MAX_FOLLOWERS => {
            return Err(table.blame(Error::limit("followers", feeds.len() + 1, MAX_FOLLOWERS)));
        }
        _ => {
            feeds.insert(client, Feed::default());
            for mut shard in table.watch.shards() {
                let mut log = Log::default();
                log.give_up(true);
                shard.logs.retain(|(own, _)| *own != client);
                shard.logs.push((client, log));
            }
        }
    }
    let feed = feeds.get_mut(&client).expect("it was just seen");
    // If this fails, the next request starts anew.
    (feed.turn, feed.reply) = (turn, Vec::new());
    let rows = &table.contents.rows;
    let capacity = rows
        .len()
        .min(limit_bytes / LIMIT_BYTES_A_KEY)
        .max(LEAST_LOG) as usize
        / rows.shards();
    let flags = if feed.has_more() {
        0
    } else {
        feed.take_logs(table, client, capacity)
    };
    feed.reply = feed
        .next(table, loads, flags)
        .map_err(|error| table.blame(error))?;
    Ok(feed.reply.clone())
}

impl Feed {
    fn has_more(&self) -> bool {
        !self.written.is_empty() || !self.removed.is_empty()
    }

    /// Empties the shards' logs. Returns the flags of a pass that begins.
    fn take_logs(&mut self, table: &Table, client: ClientId, capacity: usize) -> u64 {
        let each_log = |visit: &mut dyn FnMut(&mut Log)| {
            for mut shard in table.watch.shards() {
                shard
                    .logs
                    .iter_mut()
                    .filter(|(own, _)| *own == client)
                    .for_each(|(_, log)| visit(log));
            }
        };
        each_log(&mut |log| {
            (self.has_gaps, log.capacity) = (self.has_gaps || log.has_gaps, capacity);
            self.written
                .extend(Some(std::mem::take(&mut log.written)).filter(|it| !it.is_empty()));
            self.removed.append(&mut log.removed);
        });
        if !self.has_gaps || self.cursor.is_some() {
            return 0;
        }
        let mut sweeps = !self.removed.is_empty();
        each_log(&mut |log| {
            log.give_up(false);
            sweeps |= log.lacks_removals;
            (log.has_gaps, log.lacks_removals) = (false, false);
        });
        (self.written, self.removed, self.cursor, self.has_gaps) =
            (Vec::new(), Vec::new(), Some(0), false);
        Delta::BEGINS | if sweeps { Delta::SWEEPS } else { 0 }
    }

    /// Writes come before removals, which are checked as they are sent. So a key's last word is the true one.
    fn next(&mut self, table: &Table, loads: u32, mut flags: u64) -> Result<Vec<u8>> {
        let (rows, mut written, mut removed) = (&table.contents.rows, Vec::new(), Vec::new());
        while let Some(log) = self
            .written
            .last_mut()
            .filter(|_| written.len() < LOGGED_A_REPLY)
        {
            written.extend(log.drain(log.len().saturating_sub(LOGGED_A_REPLY - written.len())..));
            self.written.pop_if(|log| log.is_empty());
        }
        if self.written.is_empty() {
            let keys = (self.removed).split_off(self.removed.len().saturating_sub(REMOVED_A_REPLY));
            // One read of the disk, and not one for each.
            rows.warm(&rows.cold_keys(&keys))?;
            for key in keys {
                if rows.contains(key)? {
                    &mut written
                } else {
                    &mut removed
                }
                .push(key);
            }
        }
        if !self.has_more() {
            let (enough, mut pages) = (written.len() + LISTED_A_REPLY, 0..PAGES_A_REPLY);
            while let Some(at) = self
                .cursor
                .filter(|_| written.len() < enough && pages.next().is_some())
            {
                self.cursor = rows.list_keys(at, |key| written.push(key))?;
            }
        }
        if rows.layout().array_rows.is_some() {
            written
                .iter_mut()
                .for_each(|key| *key = table.placement.key_of(table.place.server, *key));
        }
        for (flag, is_set) in [
            (Delta::MORE, self.has_more()),
            (Delta::PASSING, self.cursor.is_some()),
            (Delta::GAPS, self.has_gaps),
        ] {
            flags |= if is_set { flag } else { 0 };
        }
        Ok(Delta {
            loads,
            flags,
            written: &written,
            removed: &removed,
        }
        .encode())
    }
}
