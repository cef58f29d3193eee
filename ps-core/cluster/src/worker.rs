//! A replica's long work: it applies a follower's entries, and copies or checks a leader's rows.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;

use sparsewire_engine::{Pass, Replayer, Stepped, pause};
use sparsewire_protocol::Frame;

use crate::leader::Link;
use crate::replica::{Replica, Role, State};

enum Job {
    Replay(Arc<Frame>),
    Lead,
    Step(Purpose),
    End,
}

/// What a pass is for: a term, and the id of a move or else of a check.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Copy(u64, u64),
    Check(u64, u64),
}

pub(crate) async fn run(replica: Arc<Replica>) {
    let mut replayer = Replayer::new(&replica.engine);
    let (mut copy, mut check, mut is_blocked) = (None, None, false);
    loop {
        let job = poll_fn(|context| {
            let mut state = replica.state.lock();
            let job = next_job(&replica, &mut state);
            match job {
                Some(Job::Step(_)) if std::mem::take(&mut is_blocked) => {}
                Some(job) => return Poll::Ready(job),
                None => {}
            }
            state.worker = Some(context.waker().clone());
            drop(state);
            replayer.work_ahead(context);
            Poll::Pending
        });
        match job.await {
            Job::Replay(entry) if entry.bytes().is_empty() => note_applied(&replica),
            Job::Replay(entry) => match replayer.replay(entry.bytes()).await {
                Ok(()) => note_applied(&replica),
                Err(error) => replica.end(Some(error)),
            },
            Job::Lead => replica.lead(),
            Job::Step(purpose) => {
                let (pass, learner) = match purpose {
                    Purpose::Copy(_, id) => (&mut copy, Some(id)),
                    Purpose::Check(..) => (&mut check, None),
                };
                pass.take_if(|(own, _)| *own != purpose);
                let start = || (purpose, Pass::new(&replica.engine, learner));
                let stepped = pass.get_or_insert_with(start).1.step();
                is_blocked = stepped == Stepped::Blocked;
                note_step(&replica, purpose, stepped);
                pause().await;
            }
            Job::End => return,
        }
    }
}

fn next_job(replica: &Replica, state: &mut State) -> Option<Job> {
    let leader = match &mut state.role {
        Role::Gone(_) => return Some(Job::End),
        Role::Leader(leader) => leader,
        Role::Follower(_) => {
            // An entry that not all backups have may yet be replaced, unless this copy leads next.
            let may_lead = state.may_lead(&replica.context);
            let next = state.log.get(state.taken + 1);
            return match next.filter(|_| may_lead || state.taken < state.commit) {
                Some(entry) => {
                    state.taken += 1;
                    Some(Job::Replay(entry.frame.clone()))
                }
                None => may_lead.then_some(Job::Lead),
            };
        }
    };
    let term = leader.term;
    let copy = leader.learner().and_then(|other| {
        let learner = other.learner.as_ref()?;
        let is_due = matches!(other.link, Link::Up(..)) && other.received >= learner.steps[0];
        (is_due && learner.copied.is_none() && !other.has_failed)
            .then_some(Purpose::Copy(term, learner.id))
    });
    let check = leader.check.as_ref().and_then(|check| {
        (check.outcome.is_none() && !check.is_sent && state.commit >= check.step)
            .then_some(Purpose::Check(term, check.id))
    });
    let purpose = copy.or(check).filter(|_| replica.context.may_copy());
    purpose.map(Job::Step)
}

fn note_applied(replica: &Replica) {
    let state = &mut *replica.state.lock();
    state.applied = state.taken;
    state.log.trim(state.applied.min(state.commit));
    if let Role::Follower(follower) = &state.role
        && let Some((_, stream)) = follower.stream.as_ref().filter(|_| follower.reports)
    {
        stream.wake_by_ref();
    }
}

fn note_step(replica: &Replica, purpose: Purpose, stepped: Stepped) {
    let (context, state) = (&replica.context, &mut *replica.state.lock());
    let (Purpose::Copy(term, id) | Purpose::Check(term, id)) = purpose;
    let (last, now) = (state.log.last(), context.now());
    let Some(leader) = state.leader_in(term) else {
        return;
    };
    let bytes = match stepped {
        Stepped::Bytes(bytes) => bytes,
        Stepped::Blocked => return,
        Stepped::Done => 0,
    };
    context.spend(bytes);
    if let Purpose::Copy(..) = purpose {
        context.counts.copied_bytes.fetch_add(bytes, Relaxed);
        let learner = leader.learner().and_then(|other| other.learner.as_mut());
        if let Some(learner) = learner.filter(|it| it.id == id && stepped == Stepped::Done) {
            learner.copied = Some((last, now));
            leader.wake_streams();
        }
    } else if let Some(check) = leader.check.as_mut().filter(|check| check.id == id) {
        check.bytes += bytes;
        (check.step, check.is_sent) = (last, stepped == Stepped::Done);
    }
    replica.settle(state, now);
}
