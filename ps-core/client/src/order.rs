//! Keeps one client's pulls and pushes to a table in order, across its threads and servers.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use crate::Result;
use crate::Session;
use crate::call::{Access, Call};
use crate::limits::MAX_STAGED;
use crate::recycle::Recycled;
use crate::state::TableState;
use sparsewire_protocol::{Control, Op, flag};

/// Tables, to be gone through more than once.
pub(crate) trait Tables<'a>: Iterator<Item = &'a Arc<TableState>> + Clone {}
impl<'a, T: Iterator<Item = &'a Arc<TableState>> + Clone> Tables<'a> for T {}

/// The sole right to push to some synchronous tables. Reads of them wait until it is dropped.
pub(crate) struct PushTurn<'a, T: Tables<'a>> {
    session: &'a Session,
    tables: T,
}

/// A pull of no keys from every server, which waits as any pull does.
fn fence<'a>(session: &Session, tables: impl Tables<'a>, flags: u16) -> Recycled<Call> {
    let mut call = Recycled::<Call>::new();
    call.tables.extend(tables.cloned());
    for server in session.all() {
        let number = call.add(server, Op::Pull);
        for at in 0..call.tables.len() {
            let target = call.tables[at].target();
            call.requests_mut()[number]
                .frame
                .append_section(target, flags, &[], None);
        }
    }
    call
}

/// Waits until this client's pushes so far are applied.
pub(crate) fn settle<'a>(session: &Session, tables: impl Tables<'a>, priority: i32) -> Result<()> {
    if tables.clone().next().is_none() {
        return Ok(());
    }
    let mut call = fence(session, tables, 0);
    (call.access, call.priority) = (Access::Read, priority);
    // Pushes that other threads make meanwhile are not covered.
    for at in 0..call.tables.len() {
        let pushed = call.tables[at].pushed.load(SeqCst);
        call.pushed.push(pushed);
    }
    session
        .exchange
        .run(call, &mut |_, _| Ok(()))?
        .note_applied();
    Ok(())
}

/// Waits until the servers' memory shows this client's pushes so far to the first of `tables`. Later
/// tables may still be worked on, unless it takes a request to find out.
pub(crate) fn settle_first<'a>(
    session: &Session,
    tables: impl Tables<'a>,
    priority: i32,
) -> Result<()> {
    let Some(table) = tables.clone().next() else {
        return Ok(());
    };
    if table.writes.load(SeqCst) > 0 || session.exchange.counters.streaming.load(Relaxed) > 0 {
        let mut turn = session.exchange.enter()?;
        // That keeps the servers supplied while this thread reads.
        turn.drive(Duration::ZERO, None);
        // Other threads may go on writing.
        let begun = table.writes_begun.load(SeqCst);
        turn.wait(None, true, None, |_| {
            table.writes_begun.load(SeqCst) - table.writes.load(SeqCst) as u64 >= begun
        })?;
    }
    if table.is_settled() {
        return Ok(());
    }
    settle(
        session,
        tables.filter(|table| !table.is_settled()),
        priority,
    )
}

/// Waits until this client's pushes count on every server, or have failed.
pub(crate) fn await_confirmations(session: &Session) -> Result<()> {
    let mut turn = session.exchange.enter()?;
    let pushes = turn.machine().pushes();
    turn.wait(None, true, None, |machine| machine.has_confirmed(pushes))
        .map(drop)
}

/// Takes the worker out of rounds. Those then go on without it, so its pulls must be over.
pub(crate) fn finish_rounds(session: &Session) -> Result<()> {
    session.exchange.check_origin()?;
    let mut tables = session.catalog.tables();
    tables.retain(|table| table.spec.is_sync());
    session.exchange.enter()?.wait(None, true, None, |_| {
        tables.iter().all(|table| table.reads.load(SeqCst) == 0)
    })?;
    await_confirmations(session)?;
    session.is_out_of_rounds.store(true, SeqCst);
    session.tell_all(&Control::FinishRounds)
}

/// Waits for this client's earlier pulls of the synchronous ones among `tables`, and for room
/// to stage another push. Then it counts that push as made.
pub(crate) fn take_push_turn<'a>(
    session: &'a Session,
    tables: impl Tables<'a>,
) -> Result<Option<PushTurn<'a, impl Tables<'a>>>> {
    let tables = tables.filter(|table| table.spec.is_sync());
    if tables.clone().next().is_none() {
        return Ok(None);
    }
    let mut turn = session.exchange.enter()?;
    turn.wait(None, true, None, |_| {
        tables
            .clone()
            .all(|table| !table.pushing.load(SeqCst) && table.reads.load(SeqCst) == 0)
    })?;
    tables
        .clone()
        .for_each(|table| table.pushing.store(true, SeqCst));
    drop(turn);
    let push_turn = PushTurn {
        session,
        tables: tables.clone(),
    };

    let full = tables
        .clone()
        .filter(|table| table.unapplied() >= MAX_STAGED as u64);
    if full.clone().next().is_some() {
        let call = session
            .exchange
            .run(fence(session, full, flag::ROOM), &mut |_, _| Ok(()))?;
        for table in &call.tables {
            table
                .applied
                .fetch_max(table.pushed.load(SeqCst) + 1 - MAX_STAGED as u64, SeqCst);
        }
    }
    tables.for_each(|table| _ = table.pushed.fetch_add(1, SeqCst));
    Ok(Some(push_turn))
}

impl<'a, T: Tables<'a>> Drop for PushTurn<'a, T> {
    fn drop(&mut self) {
        // Under the lock, whose release wakes the threads that wait for this.
        let _turn = self.session.exchange.enter();
        self.tables
            .clone()
            .for_each(|table| table.pushing.store(false, SeqCst));
    }
}
