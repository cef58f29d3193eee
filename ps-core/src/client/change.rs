//! Leads the servers through a [change](crate::wire::Change), and finishes one that another client
//! has left open.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::Session;
use super::call::Call;
use super::exchange::Exchange;
use crate::wire::{Busy, Change, Control, Decision, HeldTable};
use crate::{Error, ErrorKind, Result};

/// Servers wait for a silent client twice its time-out, and at least this long.
const SHORTEST_LEASE: Duration = Duration::from_secs(2);
const RENEWAL_INTERVAL: Duration = Duration::from_millis(250);
const SHORTEST_PAUSE: Duration = Duration::from_micros(200);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

/// Every server's lock on changes. Dropping it gives the change up.
pub(super) struct Lock<'a> {
    session: &'a Session,
    id: u64,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// No server has a lock to free.
    Free,
    Locked,
    /// The first server has been asked to commit.
    Committing,
}

impl Session {
    /// Makes a change on every server, or on none. `change` gives it for a server.
    pub fn change(&self, change: impl Fn(usize) -> Change) -> Result<()> {
        if self.servers() == 1 {
            return self.tell([0], |_| Control::Change { change: change(0) });
        }
        self.lock()?.apply(change)
    }

    /// How long the servers wait for a sign of an operation that this client leads.
    pub fn lease(&self) -> Duration {
        let timeout = self.exchange.config.transport.get_timeout();
        timeout.saturating_mul(2).max(SHORTEST_LEASE)
    }

    /// Waits for the lock, for as long as other changes get on.
    pub fn lock(&self) -> Result<Lock<'_>> {
        Ok(self.lock_unless(|| Ok(false))?.expect("it is never moot"))
    }

    /// The same, but each time that it had to wait, it asks `is_moot` whether it still needs the lock.
    pub fn lock_unless(
        &self,
        mut is_moot: impl FnMut() -> Result<bool>,
    ) -> Result<Option<Lock<'_>>> {
        // The change comes after this client's earlier pushes.
        self.await_confirmations()?;
        let (start, timeout) = (Instant::now(), self.exchange.config.transport.get_timeout());
        let mut lock = Lock {
            session: self,
            id: crate::random_id()?,
            stage: Stage::Free,
        };
        let mut seen = None;
        while let Some((server, busy)) = lock.take()? {
            let now = Instant::now();
            let (_, since) = *seen.insert(
                seen.filter(|&(last, _)| last == busy)
                    .unwrap_or((busy, now)),
            );
            if now - since >= timeout {
                let address = &self.exchange.config.servers[server];
                let message = format!(
                    "server {address}: another client's change made no progress for {timeout:?}"
                );
                return Err(Error::new(ErrorKind::TimedOut, message));
            }
            // Clients that started together come back at different moments.
            let pause = ((now - start) / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
            let pause = pause.mul_f64(0.5 + f64::from(lock.id as u8) / 512.0);
            self.exchange
                .enter()?
                .wait(Some(now + pause), true, None, |_| false)?;
            if is_moot()? {
                return Ok(None);
            }
        }
        Ok(Some(lock))
    }
}

impl Lock<'_> {
    /// Tries once. Returns a server that is busy, if there is one.
    fn take(&mut self) -> Result<Option<(usize, Busy)>> {
        let (session, id) = (self.session, self.id);
        let lease_ms = session.lease().as_millis().try_into().unwrap_or(u64::MAX);
        let before = std::mem::replace(&mut self.stage, Stage::Locked);
        if let Some(busy) = session.ask(0, Control::Lock { id, lease_ms })? {
            self.stage = before;
            return Ok(Some((0, busy)));
        }
        let others: Vec<Option<Busy>> =
            session.ask_each(1..session.servers(), |_| Control::Lock { id, lease_ms })?;
        let busy = (1..)
            .zip(others)
            .find_map(|(server, busy)| Some((server, busy?)));
        if let Some((_, earlier)) = busy {
            // The first server is done with that change, so its outcome is known.
            session.exchange.settle_change(earlier.id)?;
        }
        Ok(busy)
    }

    /// Makes the change.
    pub fn apply(mut self, change: impl Fn(usize) -> Change) -> Result<()> {
        let (session, id, all) = (self.session, self.id, 0..self.session.servers());
        let prepare = Call::control(all.clone(), |server| Control::Prepare {
            id,
            change: change(server),
        });
        let mut renewed_at = Instant::now();
        let held: Vec<Vec<HeldTable>> = session.watch(prepare, &mut |_, _| {
            if renewed_at.elapsed() >= RENEWAL_INTERVAL {
                renewed_at = Instant::now();
                session
                    .exchange
                    .notify(Call::control(all.clone(), |_| Control::Renew { id }));
            }
        })?;
        let decision = Decision::new(&change(0), &Vec::from_iter(held.iter().map(Vec::as_slice)))?;
        let commit = |_| Control::Commit {
            id,
            decision: decision.clone(),
        };
        self.stage = Stage::Committing;
        session
            .tell([0], commit)
            .map_err(|error| error.context("the change is made on all servers or on none"))?;
        session
            .tell(1..all.end, commit)
            .map_err(|error| error.context("the change is decided, and not yet made everywhere"))?;
        self.stage = Stage::Free;
        Ok(())
    }
}

impl Drop for Lock<'_> {
    fn drop(&mut self) {
        if self.stage != Stage::Free {
            let (id, abort) = (self.id, self.stage == Stage::Locked);
            let release = Call::control(0..self.session.servers(), |_| Control::Release {
                id,
                abort,
            });
            // A server that misses this gives the change up when the lease runs out.
            self.session.exchange.notify(release);
        }
    }
}

impl Exchange {
    /// Asks the first server what became of the change `id`, and tells the others.
    fn settle_change(&self, id: u64) -> Result<()> {
        let mut outcome: Option<Decision> = None;
        self.run(
            Call::control([0], |_| Control::Outcome { id }),
            &mut |_, body| crate::wire::from_json(body).map(|decision| outcome = decision),
        )?;
        let tell = Call::control(1..self.config.servers.len(), |_| match outcome.clone() {
            Some(decision) => Control::Commit { id, decision },
            None => Control::Release { id, abort: true },
        });
        self.run(tell, &mut |_, _| Ok(())).map(drop)
    }

    /// Does that for a server that has asked. It asks again for as long as it has to.
    pub fn settle_change_for_server(&self, id: u64) {
        if let Err(error) = self.settle_change(id) {
            tracing::debug!("cannot finish another client's change: {error}");
        }
        self.is_settling.store(false, SeqCst);
    }
}
