//! Reads the rows of a server on this host from its memory.

use sparsewire_protocol::ServerId;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Instant;

use arc_swap::ArcSwap;
use crossbeam::atomic::AtomicCell;

use crate::Session;
use crate::call::Call;
use crate::limits::MAX_KEYS;
use crate::state::{Location, TableState};
use crate::{ErrorKind, Result};
use sparsewire_protocol::{Control, Mapping, from_json};
use sparsewire_store::{Address, PoolView, ReadError, Segment};

/// Reads of one batch, each after catching up with the server's memory, before asking the server.
const ATTEMPTS: usize = 4;

/// One server's memory.
pub(crate) struct Memory(ArcSwap<View>);

/// The memory of one server process, or of one copy of a cluster's shard.
pub(crate) struct View {
    /// Counts the views of this server so far.
    number: u64,
    pool: PoolView,
    /// Mapping failed, and the server is asked from now on.
    broken: AtomicBool,
    lease: Option<Lease>,
}

/// Where a primary shows when its lease ends.
struct Lease {
    address: Address,
    /// A moment at which its clock showed at most so many microseconds.
    clock: AtomicCell<(Instant, u64)>,
}

impl View {
    fn new(number: u64, lease: Option<Lease>) -> Arc<Self> {
        let (pool, broken) = (PoolView::new(), AtomicBool::new(false));
        Arc::new(Self {
            number,
            pool,
            broken,
            lease,
        })
    }

    /// Fails unless the rows are their shard's latest. They only become later from then on.
    #[inline]
    fn check_lease(&self) -> Result<(), ReadError> {
        let Some(Lease { address, clock }) = &self.lease else {
            return Ok(());
        };
        let (then, then_us) = clock.load();
        let now_us = then_us.saturating_add(then.elapsed().as_micros() as u64);
        match self.pool.mark(*address) {
            Ok(end_us) if now_us < end_us => Ok(()),
            // Another server may lead by now.
            Ok(_) | Err(ReadError::Dead) => Err(ReadError::Stale),
            Err(error) => Err(error),
        }
    }

    #[inline]
    fn locate(&self, table: &TableState, server: ServerId) -> Option<Location> {
        table.locations[server]
            .load()
            .filter(|at| at.view == self.number)
    }
}

impl Memory {
    pub fn new() -> Self {
        Self(ArcSwap::new(View::new(0, None)))
    }

    /// Starts again, for another server process. The old one's memory goes with its last reader.
    pub fn forget(&self) {
        self.0.store(View::new(self.0.load().number + 1, None));
    }
}

/// A whole pull, if it needs no request, no routing and no round. Returns false, having counted
/// nothing, in any other case, a caller's mistake included.
#[inline]
pub(crate) fn pull_at_once(
    session: &Session,
    table: &TableState,
    keys: &[u64],
    out: &mut [f32],
) -> bool {
    let [Some(memory)] = &session.memories[..] else {
        return false;
    };
    let is_plain = session.exchange.check_origin().is_ok()
        && keys.len() <= MAX_KEYS
        && out.len() == keys.len() * table.dim
        && !table.spec.is_sync()
        && table.is_settled()
        && !session.exchange.counters.has_late_failure.load(SeqCst)
        && table.placement.is_in_range(keys);
    if !is_plain {
        return false;
    }
    let view = memory.0.load();
    let Some(at) = view
        .locate(table, ServerId::FIRST)
        .filter(|_| is_readable(session, ServerId::FIRST, &view) && view.check_lease().is_ok())
    else {
        return false;
    };
    let init = &table.spec.options.init;
    let fill = |i: usize, row: &mut [f32]| init.fill_seeded(at.seed, keys[i], 0, row);
    let is_read = view
        .pool
        .read(at.address, table.dim, keys, out, fill)
        .is_ok();
    if is_read {
        crate::pull::count_pull(session, keys.len());
        session.exchange.counters.mapped_reads.fetch_add(1, Relaxed);
    }
    is_read
}

#[inline]
fn is_readable(session: &Session, server: ServerId, view: &View) -> bool {
    session.exchange.counters.is_local[server].load(SeqCst) && !view.broken.load(Relaxed)
}

/// Returns the count of loads that the rows belong to, if `read` succeeded. If not, the server is to be asked, and has either the
/// rows or the reason.
#[inline]
pub(crate) fn read_mapped(
    session: &Session,
    table: &TableState,
    server: ServerId,
    mut read: impl FnMut(&PoolView, Location) -> Result<(), ReadError>,
) -> Result<Option<u32>> {
    let Some(memory) = &session.memories[server] else {
        return Ok(None);
    };
    for _ in 0..ATTEMPTS {
        let view = memory.0.load();
        if !is_readable(session, server, &view) {
            break;
        }
        let location = view.locate(table, server).ok_or(ReadError::Stale);
        let mark = location.and_then(|location| {
            view.check_lease()?;
            read(&view.pool, location)?;
            if table.spec.is_sync() {
                view.pool.mark(location.address)
            } else {
                Ok(0)
            }
        });
        match mark {
            Ok(0) => {
                session.exchange.counters.mapped_reads.fetch_add(1, Relaxed);
                return Ok(location.ok().map(|it| it.loads));
            }
            Err(ReadError::Stale | ReadError::Unmapped) => {
                catch_up(session, table, server, memory)?
            }
            // Any other mark is a failed table's.
            Ok(_) | Err(ReadError::Busy | ReadError::Dead) => break,
        }
    }
    session
        .exchange
        .counters
        .mapped_fallbacks
        .fetch_add(1, Relaxed);
    Ok(None)
}

/// Maps a table that has just been opened, so that its first pull costs no more than any other.
pub(crate) fn prepare(session: &Session, table: &TableState) -> Result<()> {
    for server in session.all() {
        if let Some(memory) = &session.memories[server]
            && let view = memory.0.load_full()
            && is_readable(session, server, &view)
            && view.locate(table, server).is_none()
        {
            match catch_up(session, table, server, memory) {
                // Its first use says that it has been dropped again.
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                result => result?,
            }
        }
    }
    Ok(())
}

/// Maps the segments that the server has added, and learns where the table is.
#[cold]
fn catch_up(
    session: &Session,
    table: &TableState,
    server: ServerId,
    memory: &Memory,
) -> Result<()> {
    loop {
        let (view, asked_at) = (memory.0.load_full(), Instant::now());
        let give_up = |cause: &dyn std::fmt::Display| {
            let holder = session.exchange.holders().name(server.index());
            tracing::warn!(
                "cannot map the tables of {holder}, so pulls will go through it: {cause}"
            );
            view.broken.store(true, Relaxed);
            Ok(())
        };
        let (from, mut mapping) = (view.pool.segments(), None);
        let call = Call::control(
            [server],
            &Control::Map {
                table: table.id(),
                from,
            },
        );
        let mut call = match session.exchange.run(call, &mut |_, body| {
            from_json::<Mapping>(body).map(|got| mapping = Some(got))
        }) {
            // The shard has just moved to another host.
            Err(error) if error.kind() == ErrorKind::Refused && session.exchange.is_cluster => {
                return Ok(());
            }
            Err(error) if error.kind() == ErrorKind::Refused => return give_up(&error),
            result => result?,
        };
        let Mapping {
            offset,
            generation,
            seed,
            loads,
            segments,
            lease,
        } = mapping.expect("the call had one request");
        if let Some(lease) = lease {
            let (offset, generation) = (lease.offset, lease.generation);
            let (address, clock) = (Address { offset, generation }, (asked_at, lease.now_us));
            let Some(known) = view.lease.as_ref().filter(|it| it.address == address) else {
                let clock = clock.into();
                let next = View::new(view.number + 1, Some(Lease { address, clock }));
                memory.0.compare_and_swap(&view, next);
                continue;
            };
            known.clock.store(clock);
        }
        if segments.is_empty() {
            let (view, address) = (view.number, Address { offset, generation });
            table.locations[server].store(Some(Location {
                view,
                address,
                seed,
                loads,
            }));
            return Ok(());
        }
        if call.descriptors.len() != segments.len() {
            return give_up(&"their descriptors did not arrive; check `ulimit -n`");
        }
        for (index, ((offset, len), descriptor)) in
            (from..).zip(segments.into_iter().zip(call.descriptors.drain(..)))
        {
            if let Err(error) = view.pool.add(index, Segment { offset, len }, descriptor) {
                return give_up(&error);
            }
        }
    }
}
