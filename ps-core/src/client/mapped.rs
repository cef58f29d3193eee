//! Reads the rows of a server on this host from its memory.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::Session;
use super::call::Call;
use super::state::TableState;
use crate::limits::MAX_KEYS;
use crate::store::{Address, PoolView, ReadError, Segment};
use crate::wire::{Control, Mapping, from_json};
use crate::{ErrorKind, Result};

/// Reads of one batch, each after catching up with the server's memory, before asking the server.
const ATTEMPTS: usize = 4;

/// One server's memory.
pub(super) struct Memory {
    view: PoolView,
    /// Mapping failed, and the server is asked from now on.
    broken: AtomicBool,
}

impl Memory {
    pub fn new() -> Self {
        Self {
            view: PoolView::new(),
            broken: AtomicBool::new(false),
        }
    }
}

impl Session {
    /// A whole pull, if it needs no request, no routing and no round. Returns false, having counted
    /// nothing, in any other case, a caller's mistake included.
    #[inline]
    pub fn pull_at_once(&self, table: &TableState, keys: &[u64], out: &mut [f32]) -> bool {
        let [Some(memory)] = &self.memories[..] else {
            return false;
        };
        let is_plain = self.exchange.check_origin().is_ok()
            && keys.len() <= MAX_KEYS
            && out.len() == keys.len() * table.dim
            && !table.spec.is_sync()
            && table.is_settled()
            && table.placement.is_in_range(keys)
            && self.is_readable(0, memory);
        let Some(address) = is_plain.then(|| table.addresses[0].load()).flatten() else {
            return false;
        };
        let fill = |i: usize, row: &mut [f32]| table.spec.options.init.fill(keys[i], row);
        let is_read = memory
            .view
            .read(address, table.dim, keys, out, fill)
            .is_ok();
        if is_read {
            self.count_pull(keys.len());
            self.exchange.counters.mapped_reads.fetch_add(1, Relaxed);
        }
        is_read
    }

    #[inline]
    fn is_readable(&self, server: usize, memory: &Memory) -> bool {
        self.exchange.reachable[server].load(SeqCst) && !memory.broken.load(Relaxed)
    }

    /// Returns whether `read` succeeded. If not, the server is to be asked, and has either the
    /// rows or the reason.
    #[inline]
    pub fn read_mapped(
        &self,
        table: &TableState,
        server: usize,
        mut read: impl FnMut(&PoolView, Address) -> Result<(), ReadError>,
    ) -> Result<bool> {
        let Some(memory) = &self.memories[server] else {
            return Ok(false);
        };
        for _ in 0..ATTEMPTS {
            if !self.is_readable(server, memory) {
                break;
            }
            let address = table.addresses[server].load().ok_or(ReadError::Stale);
            let mark = address.and_then(|address| {
                read(&memory.view, address)?;
                if table.spec.is_sync() {
                    memory.view.mark(address)
                } else {
                    Ok(0)
                }
            });
            match mark {
                Ok(0) => {
                    self.exchange.counters.mapped_reads.fetch_add(1, Relaxed);
                    return Ok(true);
                }
                Err(ReadError::Stale | ReadError::Unmapped) => {
                    self.catch_up(table, server, memory)?
                }
                // Any other mark is a failed table's.
                Ok(_) | Err(ReadError::Busy | ReadError::Dead) => break,
            }
        }
        self.exchange
            .counters
            .mapped_fallbacks
            .fetch_add(1, Relaxed);
        Ok(false)
    }

    /// Maps the segments that the server has added, and learns where the table is.
    #[cold]
    fn catch_up(&self, table: &TableState, server: usize, memory: &Memory) -> Result<()> {
        let give_up = |cause: &dyn std::fmt::Display| {
            let address = &self.exchange.config.servers[server];
            tracing::warn!(
                "cannot map the tables of server {address}, so pulls will go through it: {cause}"
            );
            memory.broken.store(true, Relaxed);
            Ok(())
        };
        loop {
            let (from, mut mapping) = (memory.view.segments(), None);
            let call = Call::control([server], |_| Control::Map {
                table: table.ids[server],
                from,
            });
            let mut call = match self.exchange.run(call, &mut |_, body| {
                from_json::<Mapping>(body).map(|got| mapping = Some(got))
            }) {
                Err(error) if error.kind() == ErrorKind::Refused => return give_up(&error),
                result => result?,
            };
            let Mapping {
                offset,
                generation,
                segments,
            } = mapping.expect("the call had one request");
            if segments.is_empty() {
                table.addresses[server].store(Some(Address { offset, generation }));
                return Ok(());
            }
            if call.descriptors.len() != segments.len() {
                return give_up(&"their descriptors did not arrive; check `ulimit -n`");
            }
            for (index, ((offset, len), descriptor)) in
                (from..).zip(segments.into_iter().zip(call.descriptors.drain(..)))
            {
                if let Err(error) = memory.view.add(index, Segment { offset, len }, descriptor) {
                    return give_up(&error);
                }
            }
        }
    }
}
