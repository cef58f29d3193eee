//! The blocking calls: try, spin, arm, try again, sleep.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};

use super::outgoing::Fragment;
use super::state::{Mode, State};
use crate::backend::{Armed, Interest, Link};
use crate::liveness::CHECK_EVERY;
use crate::spin::{LOOKS_A_CLOCK, Spinner};
use crate::sys::{self, Bell};
use crate::{Config, Error, ErrorKind, Result, Spin};

/// The longest sleep while something may happen without a wake-up.
pub(crate) const NAP: Duration = Duration::from_millis(1);

/// The way to a channel's state: directly, or through the lock of a split channel.
pub(super) trait Access {
    fn with<R>(&mut self, work: impl FnOnce(&mut State) -> R) -> R;
}

impl Access for State {
    #[inline]
    fn with<R>(&mut self, work: impl FnOnce(&mut State) -> R) -> R {
        work(self)
    }
}

/// Which directions a waiter looks after.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Duty {
    Both,
    Sending,
    Receiving,
}

/// What a call waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Goal {
    Message,
    Room,
    /// Something that no wake-up announces.
    Delivery,
}

/// A time limit that starts when a call first has to wait.
pub(super) struct Limit {
    timeout: Option<Duration>,
    start: Option<Instant>,
}

impl Limit {
    #[inline]
    pub fn new(timeout: Option<Duration>) -> Self {
        Self {
            timeout,
            start: None,
        }
    }

    fn left(&mut self, now: Instant) -> Option<Duration> {
        Some(
            self.timeout?
                .saturating_sub(now - *self.start.get_or_insert(now)),
        )
    }
}

/// What one blocking thread keeps between calls.
pub(super) struct Waiter {
    spinner: Spinner,
    pub timeout: Duration,
    duty: Duty,
    /// Ends this waiter's sleep. It is made when first needed.
    bell: Option<Arc<Bell>>,
    /// The bell of a split channel's other half.
    sibling: Option<Arc<Bell>>,
}

/// The descriptors to sleep on: the link's, the control socket, the group's and the bell.
type Watch = [Option<(RawFd, PollFlags)>; 4];

impl Waiter {
    pub fn new(config: &Config) -> Self {
        Self::with(config.get_spin(), config.get_timeout(), Duty::Both)
    }

    fn with(spin: Spin, timeout: Duration, duty: Duty) -> Self {
        Self {
            spinner: Spinner::new(spin),
            timeout,
            duty,
            bell: None,
            sibling: None,
        }
    }

    /// The waiters of a split channel's sender and receiver.
    pub fn split(&self, state: &State) -> Result<[Self; 2]> {
        let mut halves = [Duty::Sending, Duty::Receiving]
            .map(|duty| Self::with(self.spinner.mode(), self.timeout, duty));
        halves[1].sibling = Some(halves[0].make_bell(state)?);
        halves[0].sibling = Some(halves[1].make_bell(state)?);
        Ok(halves)
    }

    fn make_bell(&mut self, state: &State) -> Result<Arc<Bell>> {
        let bell = Arc::new(Bell::new().map_err(|error| state.named(&error))?);
        let slot = if self.duty == Duty::Receiving { 2 } else { 1 };
        state.notifier.set_waker(slot, Some(bell.clone().into()));
        Ok(self.bell.insert(bell).clone())
    }

    #[inline]
    pub fn limit(&self) -> Limit {
        Limit::new(Some(self.timeout))
    }

    /// Repeats `attempt` until it gives a value, fails, or runs out of time. The state is not
    /// touched after an attempt that succeeds, so the value may point into it.
    pub fn block_on<T>(
        &mut self,
        access: &mut impl Access,
        goal: Goal,
        limit: &mut Limit,
        mut attempt: impl FnMut(&mut State) -> Result<Option<T>>,
    ) -> Result<T> {
        let duty = self.duty;
        let mut attempt = |state: &mut State| {
            // This call does its own reading, whether or not a poller holds the channel.
            let was_polled = std::mem::replace(&mut state.is_polled, false);
            match (goal, duty) {
                // A failure to send shows as the end of the messages.
                (Goal::Message, Duty::Both) => drop(state.push()),
                (Goal::Message, _) => {}
                (_, Duty::Both) if state.can_absorb() => drop(state.absorb()),
                _ => state.poll_group(),
            }
            state.is_polled = was_polled;
            state.maybe_readable = true;
            if was_polled {
                state.poll_group();
            }
            attempt(state)
        };
        let mut progress = access.with(|state| state.progress());
        let mut is_spinning = self.spinner.should_spin(Instant::now);
        let (mut looks, mut spin_start) = (0u32, None);
        loop {
            if let Some(value) = access.with(&mut attempt)? {
                self.spinner.satisfied(is_spinning && looks > 0);
                return Ok(value);
            }
            looks = looks.wrapping_add(1);
            if is_spinning && !looks.is_multiple_of(LOOKS_A_CLOCK) {
                std::hint::spin_loop();
                continue;
            }
            let now = Instant::now();
            let left = limit.left(now);
            if left.is_some_and(|left| left.is_zero()) {
                return access.with(|state| {
                    state.read_control();
                    state.check_link();
                    attempt(state)?.ok_or_else(|| timed_out(state, goal, limit))
                });
            }
            let latest = access.with(|state| {
                if is_spinning {
                    state.check_if_quiet();
                }
                state.progress()
            });
            if std::mem::replace(&mut progress, latest) != latest && duty == Duty::Both {
                // A large message is moving, and each of its fragments is a wait of its own.
                spin_start = None;
                is_spinning = self.spinner.should_spin(|| now);
            } else if is_spinning {
                is_spinning = self
                    .spinner
                    .should_go_on(*spin_start.get_or_insert(now), now);
            } else if let Some(value) = self.sleep(access, goal, left, &mut attempt)? {
                self.spinner.satisfied(false);
                return Ok(value);
            } else if limit
                .left(Instant::now())
                .is_some_and(|left| left.is_zero())
            {
                self.spinner.timed_out();
            }
        }
    }

    fn sleep<T>(
        &mut self,
        access: &mut impl Access,
        goal: Goal,
        mut left: Option<Duration>,
        attempt: &mut impl FnMut(&mut State) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let mut interest = Interest {
            data: false,
            room: false,
        };
        let mut watch = None;
        let value = access.with(|state| {
            let is_both = self.duty == Duty::Both;
            interest.data = goal == Goal::Message || is_both && state.can_absorb();
            interest.room = goal == Goal::Room || is_both && state.has_output();
            if state.mode == Mode::Notified && self.bell.is_none() {
                self.make_bell(state)?;
            }
            state.group.iter().for_each(|group| group.arm());
            let armed = state.arm(interest);
            let progress = state.progress();
            // If this succeeds the link stays armed, which costs the peer one needless wake-up.
            // A socket stays readable and writable by itself, so another look would only cost a call.
            let is_level = is_both && state.mode == Mode::Socket && goal == Goal::Message;
            let value = if is_level { None } else { attempt(state)? };
            if armed != Armed::Surely || goal == Goal::Delivery || state.is_ending() {
                left = Some(left.map_or(NAP, |left| left.min(NAP)));
            } else if state.needs_check() {
                left = Some(left.map_or(CHECK_EVERY, |left| left.min(CHECK_EVERY)));
            }
            if value.is_none() && state.progress() == progress {
                watch = Some(self.watch(state, interest));
            }
            Ok::<_, Error>(value)
        })?;
        if value.is_some() {
            return Ok(value);
        }
        let events = watch.map_or(Ok([PollFlags::empty(); 4]), |watch| poll(watch, left));
        access.with(|state| {
            state.disarm(interest);
            self.woken(state, events.map_err(|error| state.named(&error))?);
            Ok(None)
        })
    }

    fn watch(&self, state: &State, interest: Interest) -> Watch {
        let mut link_flags = PollFlags::RDHUP;
        link_flags.set(PollFlags::IN, interest.data || state.mode == Mode::Doorbell);
        link_flags.set(PollFlags::OUT, interest.room && state.mode == Mode::Socket);
        // Descriptors at their end would be ready for ever.
        let is_open = !state.is_ending();
        [
            (state.link_descriptor().filter(|_| is_open), link_flags),
            (
                state.control_descriptor().filter(|_| is_open),
                PollFlags::IN,
            ),
            (
                state.group.as_ref().map(|group| group.descriptor()),
                PollFlags::IN,
            ),
            (self.bell.as_ref().map(|bell| bell.as_fd()), PollFlags::IN),
        ]
        .map(|(fd, flags)| Some((fd?.as_raw_fd(), flags)))
    }

    fn woken(&self, state: &mut State, [link, control, _group, bell]: [PollFlags; 4]) {
        if let Some(own) = self.bell.as_ref().filter(|_| !bell.is_empty()) {
            own.silence();
        }
        if !control.is_empty() {
            state.read_control();
        }
        if link.is_empty() {
            state.check_link();
        }
        let rang = state.mode == Mode::Doorbell && !link.is_empty();
        if rang {
            state.read_descriptor();
        }
        if link.intersects(PollFlags::RDHUP | PollFlags::HUP | PollFlags::ERR) {
            state.link_failed(sys::ended());
        }
        // What this half has just consumed may have been meant for the other.
        if let Some(sibling) = self.sibling.as_ref().filter(|_| rang || state.is_ending()) {
            sibling.ring();
        }
    }

    /// Sends one message of `len` bytes, after the backlog, by having `write` send its fragments.
    pub fn send_fragments(
        &mut self,
        access: &mut impl Access,
        len: usize,
        mut write: impl FnMut(&mut dyn Link, Fragment) -> Result<bool>,
    ) -> Result<()> {
        access.with(|state| state.admit(len))?;
        let (mut sent, mut is_written) = (None, false);
        self.block_on(access, Goal::Room, &mut self.limit(), |state| {
            if !is_written {
                state.admit(len)?;
            }
            state.push()?;
            if !is_written && state.backlog.is_empty() {
                is_written =
                    state.write_fragments(len, state.max_record_bytes, &mut sent, &mut write)?;
            }
            Ok((is_written && !state.has_output()).then_some(()))
        })
    }

    #[inline]
    pub fn send(&mut self, access: &mut impl Access, bytes: &[u8]) -> Result<()> {
        let (is_written, has_output) = access.with(|state| {
            state.admit(bytes.len())?;
            Ok::<_, Error>((state.try_whole(&[bytes], bytes.len())?, state.has_output()))
        })?;
        match (is_written, has_output) {
            (true, false) => Ok(()),
            (true, true) => self.flush(access, &mut self.limit()),
            (false, _) => self.send_fragments(access, bytes.len(), |link, fragment| {
                fragment.write(link, &[bytes])
            }),
        }
    }

    pub fn flush(&mut self, access: &mut impl Access, limit: &mut Limit) -> Result<()> {
        let has_output = access.with(|state| {
            state.check_origin()?;
            // Messages that were dropped with the backlog must not pass for flushed.
            if state.lost_output {
                Err(state.send_error())
            } else {
                Ok(state.has_output())
            }
        })?;
        if !has_output {
            return Ok(());
        }
        self.block_on(access, Goal::Room, limit, |state| {
            state.push()?;
            Ok((!state.has_output()).then_some(()))
        })
    }

    pub fn close(&mut self, access: &mut impl Access) -> Result<()> {
        access.with(|state| state.check_origin())?;
        let limit = &mut self.limit();
        let flushed = self.flush(access, limit);
        let mut result = flushed
            .clone()
            .and_then(|()| self.deliver(access, limit))
            .and_then(|()| {
                // Delivery also ends with a failure of the link, which loses what was under way.
                access.with(|state| match state.link.is_delivered() {
                    Ok(true) => Ok(()),
                    _ => Err(state.send_error()),
                })
            });
        if result.is_ok() {
            result = self.block_on(access, Goal::Room, limit, |state| {
                Ok((state.is_ending() || state.try_goodbye()?).then_some(()))
            });
        }
        let result = result.and_then(|()| self.flush(access, limit));
        let result = result.and_then(|()| self.deliver(access, limit));
        access.with(|state| state.end(Error::new(ErrorKind::Closed, "this side closed it")));
        self.sibling.iter().for_each(|sibling| sibling.ring());
        flushed?;
        // A peer that left first, having been handed everything, makes no failure of ours.
        result.or_else(|error| match error.kind() {
            ErrorKind::Closed | ErrorKind::PeerDied => Ok(()),
            _ => Err(error),
        })
    }

    fn deliver(&mut self, access: &mut impl Access, limit: &mut Limit) -> Result<()> {
        self.block_on(access, Goal::Delivery, limit, |state| {
            let is_over = state.is_ending()
                || state
                    .link
                    .is_delivered()
                    .map_err(|e| state.send_failed(e))?;
            Ok(is_over.then_some(()))
        })
    }
}

fn poll(watch: Watch, timeout: Option<Duration>) -> Result<[PollFlags; 4]> {
    let Some((filler, _)) = watch.into_iter().flatten().next() else {
        // Only an ending channel has nothing to watch.
        std::thread::sleep(timeout.unwrap_or(NAP));
        return Ok([PollFlags::empty(); 4]);
    };
    let mut used = watch.into_iter().flatten();
    let mut fds: [PollFd<'_>; 4] = std::array::from_fn(|_| {
        let (fd, flags) = used.next().unwrap_or((filler, PollFlags::empty()));
        // SAFETY: the channel's state or its waiter owns the descriptor, never replaces it, and is
        // kept alive by the caller. Only the lock on the state has been given up.
        PollFd::from_borrowed_fd(unsafe { BorrowedFd::borrow_raw(fd) }, flags)
    });
    sys::poll(&mut fds[..watch.iter().flatten().count()], timeout)?;
    let mut events = fds.iter().map(PollFd::revents);
    Ok(watch.map(|slot| {
        slot.and_then(|_| events.next())
            .unwrap_or(PollFlags::empty())
    }))
}

#[cold]
fn timed_out(state: &State, goal: Goal, limit: &Limit) -> Error {
    let awaited = match goal {
        Goal::Message => "a message",
        Goal::Room | Goal::Delivery => "the peer to take what was sent",
    };
    let timeout = limit.timeout.unwrap_or_default();
    let message = format!("timed out after {timeout:?} waiting for {awaited}");
    state.named(&Error::new(ErrorKind::TimedOut, message))
}
