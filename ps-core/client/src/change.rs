//! Leads the servers through a [change](sparsewire_protocol::Change).

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use sparsewire_protocol::{
    Busy, Change, ChangeId, Control, Decision, Held, SaveStep, Saved, ServerId, TableId,
};

use crate::call::Call;
use crate::{Error, ErrorKind, Result, Session, order};

/// Servers wait for a silent client twice its time-out, and at least this long.
const SHORTEST_LEASE: Duration = Duration::from_secs(2);
const SHORTEST_PAUSE: Duration = Duration::from_micros(200);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);
/// How long a save waits for the rest of a batch that may never come.
const BATCH_PATIENCE: Duration = Duration::from_secs(5);

/// Makes a change on every server, or on none.
pub(crate) fn make(session: &Session, change: Change) -> Result<()> {
    persist(session, || {
        Lock::take(session)?.apply(change.clone(), &|_, _| {})
    })
}

/// Tries a change again for as long as a cluster's failovers and moves interrupt it.
pub(crate) fn persist<T>(session: &Session, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let (mut paused, timeout) = (
        Duration::ZERO,
        session.exchange.config.transport.get_timeout(),
    );
    loop {
        match attempt() {
            Err(error) if error.kind() == ErrorKind::Moved && paused >= timeout => {
                return Err(error.with_kind(ErrorKind::TimedOut));
            }
            Err(error) if error.kind() == ErrorKind::Moved => {
                let pause = (paused / 2).clamp(SHORTEST_PAUSE, 5 * LONGEST_PAUSE);
                session.exchange.enter()?.pause(pause)?;
                paused += pause;
            }
            result => return result,
        }
    }
}

/// Every server's lock on changes. Dropping it gives the change up.
pub(crate) struct Lock<'a> {
    session: &'a Session,
    id: ChangeId,
    stage: Stage,
    /// Whether giving up is waited for, because the servers have files to remove.
    has_files: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// No server has a lock to free.
    Free,
    Locked,
    /// The first server has been asked to commit.
    Committing,
}

impl<'a> Lock<'a> {
    /// Waits for the lock, for as long as other changes get on.
    pub fn take(session: &'a Session) -> Result<Self> {
        Ok(Self::take_unless(session, || Ok(false))?.expect("it is never moot"))
    }

    /// The same, but each time that it had to wait, it asks `is_moot` whether it still needs the lock.
    pub fn take_unless(
        session: &'a Session,
        mut is_moot: impl FnMut() -> Result<bool>,
    ) -> Result<Option<Self>> {
        // The change comes after this client's earlier pushes.
        order::await_confirmations(session)?;
        let (exchange, timeout) = (
            &session.exchange,
            session.exchange.config.transport.get_timeout(),
        );
        let (start, id) = exchange
            .enter()
            .and_then(|mut turn| Ok((turn.now(), ChangeId(turn.random()?))))?;
        let mut lock = Self {
            session,
            id,
            stage: Stage::Free,
            has_files: false,
        };
        let (mut seen, mut since) = (None, start);
        while let Some((server, busy)) =
            lock.try_once(timeout.saturating_mul(2).max(SHORTEST_LEASE))?
        {
            let mut turn = exchange.enter()?;
            let now = turn.now();
            if seen.replace(busy) != Some(busy) {
                since = now;
            } else if now - since >= timeout {
                let holder = exchange.holders().name(server.index());
                let message =
                    format!("{holder}: another client's change made no progress for {timeout:?}");
                return Err(Error::new(ErrorKind::TimedOut, message));
            }
            if server != ServerId::FIRST {
                // The first server is done with that change, so its outcome is known.
                turn.input(|machine| machine.settle_change(busy.id));
            }
            // Clients that started together come back at different moments.
            let pause = ((now - start) / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
            turn.pause(pause.mul_f64(0.5 + f64::from(id.0 as u8) / 512.0))?;
            drop(turn);
            if is_moot()? {
                return Ok(None);
            }
        }
        Ok(Some(lock))
    }

    /// Returns a server that is busy, if there is one.
    fn try_once(&mut self, lease: Duration) -> Result<Option<(ServerId, Busy)>> {
        let (session, id) = (self.session, self.id);
        let lock = Control::Lock {
            id,
            lease_ms: lease.as_millis().try_into().unwrap_or(u64::MAX),
        };
        let before = std::mem::replace(&mut self.stage, Stage::Locked);
        if let Some(busy) = session.ask_first(&lock)? {
            self.stage = before;
            return Ok(Some((ServerId::FIRST, busy)));
        }
        let mut turn = session.exchange.enter()?;
        let now = turn.now();
        turn.input(|machine| machine.hold_lease(id, now));
        drop(turn);
        let others: Vec<Option<Busy>> = session.ask_each(session.others(), |_| lock.clone())?;
        Ok(session
            .others()
            .zip(others)
            .find_map(|(server, busy)| Some((server, busy?))))
    }

    /// Makes the change. `report` is told the bytes of a save or a load that are done, and those in all.
    pub fn apply(mut self, change: Change, report: &dyn Fn(u64, u64)) -> Result<()> {
        let (session, id, is_save) = (self.session, self.id, matches!(change, Change::Save { .. }));
        // A table can grow while it is saved.
        let progress = |done: u64, total: u64| {
            if total > 0 {
                report(done.min(total - 1), total);
            }
        };
        self.has_files = is_save;
        let term = self.first_term()?;
        let held: Vec<Held> = session.watch(
            &Control::Prepare {
                id,
                change: change.clone(),
            },
            &progress,
        )?;
        let mut decision = Decision::new(&change, &held, session.exchange.holders())?;
        let bytes = if is_save {
            self.level(&held, &mut decision)?;
            self.save(SaveStep::Mark(decision.clone()), &progress)?;
            let written = self.write(term, &progress)?;
            Vec::from_iter(written.iter().map(|it| it.bytes))
        } else {
            held.iter().map(|held| held.bytes).collect()
        };
        let bytes = bytes.into_iter().fold(0, u64::saturating_add);
        report(bytes, bytes);
        if matches!(change, Change::SetOptimizer { .. } | Change::Load { .. }) {
            session
                .catalog
                .tables()
                .iter()
                .for_each(|table| table.forget_rule());
        }

        let commit = Control::Commit { id, decision };
        self.stage = Stage::Committing;
        match session.tell([ServerId::FIRST], &commit) {
            Err(error) if !is_save => {
                return Err(error.context("the change is made on all servers or on none"));
            }
            decided => decided?,
        }
        match session.tell(session.others(), &commit) {
            Ok(()) => self.stage = Stage::Free,
            // The first server's commit has made the checkpoint whole.
            Err(_) if is_save => self.has_files = false,
            Err(error) => {
                return Err(error.context("the change is decided, and not yet made everywhere"));
            }
        }
        Ok(())
    }

    fn save(&self, step: SaveStep, progress: &dyn Fn(u64, u64)) -> Result<Vec<Saved>> {
        self.session
            .watch(&Control::Save { id: self.id, step }, progress)
    }

    /// In a cluster, the latest term of the first shard that this client knows of.
    fn first_term(&self) -> Result<Option<u64>> {
        let turn = self.session.exchange.enter()?;
        Ok((turn.machine().map()).map(|map| map.shards[ServerId::FIRST].term))
    }

    /// A primary of the first shard that is replaced after `term` takes the save's files away from under the
    /// other shards, whose errors then only mean that the save is to be repeated.
    fn write(&self, term: Option<u64>, progress: &dyn Fn(u64, u64)) -> Result<Vec<Saved>> {
        match self.save(SaveStep::Write, progress) {
            Err(error) if error.kind() == ErrorKind::Checkpoint && term.is_some() => {
                // Only its present primary answers.
                (self.session).tell([ServerId::FIRST], &Control::Renew { id: self.id })?;
                Err(match self.first_term()? == term {
                    true => error,
                    false => Error::new(ErrorKind::Moved, "the first shard's primary was replaced"),
                })
            }
            written => written,
        }
    }

    /// Brings synchronous tables that were held in the middle of a batch to its end. A worker in rounds that
    /// saves has chosen the moment itself.
    fn level(&self, held: &[Held], decision: &mut Decision) -> Result<()> {
        let exchange = &self.session.exchange;
        let synchronous = held[0].tables.iter().filter(|it| it.round.is_some());
        let is_in_rounds =
            exchange.config.rank.is_some() && !self.session.is_out_of_rounds.load(SeqCst);
        if is_in_rounds || synchronous.count() < 2 {
            return Ok(());
        }
        let mut rounds = BTreeMap::<TableId, u64>::new();
        let mut raise = |found: &mut dyn Iterator<Item = (TableId, u64)>| {
            for (id, round) in found {
                let known = rounds.entry(id).or_default();
                *known = round.max(*known);
            }
            Vec::from_iter(rounds.clone())
        };
        decision.rounds = raise(
            &mut held
                .iter()
                .flat_map(|it| &it.tables)
                .filter_map(|it| Some((it.id, it.round?))),
        );
        let mut since = exchange.enter()?.now();
        loop {
            let replies = self.save(SaveStep::Level(decision.rounds.clone()), &|_, _| {})?;
            let next = raise(&mut replies.iter().flat_map(|it| it.rounds.iter().copied()));
            let mut turn = exchange.enter()?;
            let waited = turn.now() - since;
            if next != decision.rounds {
                (decision.rounds, since) = (next, turn.now());
            } else if !replies.iter().any(|it| it.is_mid_batch) {
                return Ok(());
            } else if waited >= BATCH_PATIENCE {
                tracing::warn!(
                    "saving in the middle of a batch, which the workers have not gone on with for {BATCH_PATIENCE:?}"
                );
                return Ok(());
            } else {
                turn.pause((waited / 8).clamp(SHORTEST_PAUSE, LONGEST_PAUSE))?;
            }
        }
    }
}

impl Drop for Lock<'_> {
    fn drop(&mut self) {
        let (session, id) = (self.session, self.id);
        if let Ok(mut turn) = session.exchange.enter() {
            turn.input(|machine| machine.drop_lease(id));
        }
        // A server that misses this gives the change up when the lease runs out.
        let release = Control::Release {
            id,
            abort: self.stage == Stage::Locked,
        };
        match self.stage {
            Stage::Free => {}
            _ if self.has_files => _ = session.tell_all(&release),
            _ => session
                .exchange
                .notify(Call::control(session.all(), &release)),
        }
    }
}
