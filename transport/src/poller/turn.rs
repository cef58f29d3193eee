//! The poller's loop: look at the hot channels, now and then at the descriptors, and sleep.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::handle::{MAIL, WOKEN};
use super::{CONTROL, Entry, Event, Inner, LINK};
use crate::backend::{Armed, Interest};
use crate::channel::{Mode, NAP};
use crate::liveness::CHECK_EVERY;
use crate::spin::LOOKS_A_CLOCK;
use crate::{Error, Result, sys};

/// How often a busy poller asks `epoll`, if it has channels that only `epoll` can report.
const LOOK_FOR_DATA: Duration = Duration::from_micros(25);
/// How often it asks when only a peer's end can be news.
const LOOK_FOR_ENDS: Duration = Duration::from_millis(10);
/// A channel that is unused from one sweep to the next is parked.
const SWEEP: Duration = Duration::from_millis(1);
/// So few idle rings cost less to look at than their doorbells would.
const FEW_RINGS: usize = 4;
const MAINTAIN: Duration = Duration::from_millis(100);

const EVERYTHING: Interest = Interest {
    data: true,
    room: true,
};

impl Entry {
    /// Moves the backlog and reports what there is to report.
    #[inline]
    fn serve(&mut self, events: &mut Vec<Event>) {
        let state = self.channel.state();
        if state.was_backlogged {
            let progress = state.progress();
            // A failure to send shows as the end of the messages.
            if state.push().is_ok() && !state.has_output() {
                state.was_backlogged = false;
                events.push(Event::Drained(self.id));
            }
            if state.progress() != progress {
                (self.is_active, self.armed_at) = (true, None);
            }
        }
        let is_readable = if self.is_paused {
            state.is_ending()
        } else {
            state.has_input()
        };
        if is_readable {
            (self.is_active, self.armed_at) = (true, None);
            events.push(Event::Readable(self.id));
        }
    }

    /// Arms the channel, and returns whether it can now be left to its descriptors.
    fn try_park(&mut self, now: Instant) -> bool {
        let state = self.channel.state();
        let is_settled = match self.armed_at {
            Some(armed_at) => now - armed_at >= NAP,
            None => {
                self.armed_at = Some(now);
                state.arm(Interest {
                    data: !self.is_paused,
                    room: state.has_output(),
                }) == Armed::Surely
            }
        };
        let (progress, had_output) = (state.progress(), state.has_output());
        let is_quiet = state.push().is_ok()
            && (state.progress(), state.has_output()) == (progress, had_output)
            && state.was_backlogged == had_output
            && (self.is_paused || !state.has_input() && !state.has_unread_socket());
        if !is_quiet {
            self.armed_at = None;
        }
        is_quiet && is_settled && !state.is_ending()
    }
}

impl Inner {
    /// Has the coming turns look at a channel.
    #[inline]
    pub(super) fn heat(&mut self, index: usize) {
        let entry = &mut self.entries[index];
        (entry.is_active, entry.armed_at) = (true, None);
        if !entry.is_hot {
            entry.is_hot = true;
            let state = entry.channel.state();
            state.disarm(EVERYTHING);
            self.hot_sockets += usize::from(state.mode == Mode::Socket);
            self.parked_descriptors -= usize::from(state.mode != Mode::Notified);
            self.hot.push(index);
        }
    }

    /// Takes the channel at this place in the hot list off it.
    pub(super) fn cool(&mut self, at: usize) {
        let entry = &mut self.entries[self.hot.swap_remove(at)];
        entry.is_hot = false;
        self.needs_check |= entry.channel.state().needs_check();
        let mode = entry.channel.state().mode;
        self.hot_sockets -= usize::from(mode == Mode::Socket);
        self.parked_descriptors += usize::from(mode != Mode::Notified);
    }

    pub(super) fn poll(&mut self, events: &mut Vec<Event>, timeout: Duration) -> Result<()> {
        let start = Instant::now();
        let (mut now, mut spin_start) = (start, start);
        self.keep_house(now)?;
        let mut is_spinning = self.spinner.should_spin(|| now);
        let (mut turns, mut has_slept) = (0u32, false);
        loop {
            // One hot socket is read directly. For more, one `epoll` is cheaper than a read of each.
            let is_due = turns > 0 || self.looked_at != now;
            let has_only_epoll = self.hot.is_empty() && self.parked_descriptors > 0;
            if is_due && !has_slept && (self.hot_sockets > 1 || has_only_epoll && is_spinning) {
                self.look(Duration::ZERO)?;
            }
            let is_direct = self.hot_sockets == 1 && (is_spinning || timeout.is_zero());
            if self.turn(events, is_direct) || !events.is_empty() {
                self.spinner.satisfied(is_spinning && turns > 0);
                return Ok(());
            }
            turns = turns.wrapping_add(1);
            if timeout.is_zero() {
                return Ok(());
            }
            if is_spinning && !turns.is_multiple_of(LOOKS_A_CLOCK) {
                std::hint::spin_loop();
                continue;
            }
            now = Instant::now();
            let left = timeout.saturating_sub(now - start);
            if left.is_zero() {
                if has_slept {
                    self.spinner.timed_out();
                }
                return Ok(());
            }
            if is_spinning {
                self.keep_house(now)?;
                if self.has_moved() {
                    spin_start = now;
                }
                is_spinning = self.spinner.should_go_on(spin_start, now);
            } else {
                self.sleep(now, left)?;
                has_slept = true;
            }
        }
    }

    /// Whether a record has moved since this was last asked.
    fn has_moved(&mut self) -> bool {
        let progress = self
            .hot
            .iter()
            .map(|&index| self.entries[index].channel.state().progress())
            .sum();
        std::mem::replace(&mut self.progress, progress) != progress
    }

    /// One pass over the groups, the mailbox and the hot channels. Returns whether it was woken.
    #[inline]
    fn turn(&mut self, events: &mut Vec<Event>, read_sockets: bool) -> bool {
        self.groups.iter().for_each(|(group, _)| group.poll());
        let signals = self.shared.take_signals();
        if signals & MAIL != 0 {
            self.read_mail(events);
        }
        for &index in &self.hot {
            let entry = &mut self.entries[index];
            entry.channel.state().maybe_readable |= read_sockets;
            entry.serve(events);
        }
        signals & WOKEN != 0
    }

    fn read_mail(&mut self, events: &mut Vec<Event>) {
        let mut mailbox = self.shared.mailbox.lock();
        std::mem::swap(&mut mailbox.notified, &mut self.notified);
        let accepted = std::mem::take(&mut mailbox.accepted);
        drop(mailbox);
        while let Some(id) = self.notified.pop() {
            if self
                .entries
                .get(id.index)
                .is_some_and(|entry| entry.id == id)
            {
                self.heat(id.index);
            }
        }
        for channel in accepted {
            match self.insert(channel) {
                Ok(id) => events.push(Event::Accepted(id)),
                Err(error) => tracing::warn!(%error, "dropped a new channel"),
            }
            self.shared.load.fetch_sub(1, Ordering::Relaxed);
        }
    }

    /// What is due by the clock, so that busy channels cannot starve it.
    #[inline]
    fn keep_house(&mut self, now: Instant) -> Result<()> {
        let may_starve = self.parked_descriptors > 0 || self.hot_sockets > 0 && self.hot.len() > 1;
        let interval = if may_starve {
            LOOK_FOR_DATA
        } else {
            LOOK_FOR_ENDS
        };
        if now - self.looked_at >= interval {
            self.looked_at = now;
            self.look(Duration::ZERO)?;
        }
        if now - self.swept_at >= SWEEP {
            self.sweep(now);
        }
        Ok(())
    }

    fn sweep(&mut self, now: Instant) {
        self.swept_at = now;
        self.check_links(now);
        let is_crowded = self.hot.len() > FEW_RINGS;
        for at in (0..self.hot.len()).rev() {
            let entry = &mut self.entries[self.hot[at]];
            let is_dear = is_crowded || entry.channel.state().mode == Mode::Socket;
            if !std::mem::take(&mut entry.is_active) && is_dear && entry.try_park(now) {
                self.cool(at);
            }
        }
        if now - self.maintained_at >= MAINTAIN {
            self.maintained_at = now;
            self.groups.iter().for_each(|(group, _)| group.maintain());
        }
    }

    /// Checks the links that ask for it, if that is due, and heats those that have failed.
    fn check_links(&mut self, now: Instant) {
        if now - self.checked_at < CHECK_EVERY {
            return;
        }
        self.checked_at = now;
        for &index in &self.hot {
            self.entries[index].channel.state().check_link();
        }
        if !std::mem::take(&mut self.needs_check) {
            return;
        }
        let mut failed = Vec::new();
        for (index, entry) in &mut self.entries {
            let state = entry.channel.state();
            if state.needs_check() {
                state.check_link();
                self.needs_check |= state.needs_check();
                if state.is_ending() {
                    failed.push(index);
                }
            }
        }
        failed.into_iter().for_each(|index| self.heat(index));
    }

    /// Parks every channel and sleeps, unless there turns out to be something to do.
    fn sleep(&mut self, now: Instant, mut left: Duration) -> Result<()> {
        self.check_links(now);
        for at in (0..self.hot.len()).rev() {
            let entry = &mut self.entries[self.hot[at]];
            if entry.try_park(now) {
                self.cool(at);
            } else {
                left = left.min(if entry.armed_at.is_some() {
                    NAP
                } else {
                    Duration::ZERO
                });
            }
        }
        if self.needs_check {
            left = left.min(CHECK_EVERY);
        }
        for (group, _) in &self.groups {
            group.arm();
            group.poll();
        }
        if !self.shared.try_fall_asleep() {
            left = Duration::ZERO;
        }
        let looked = self.look(left);
        self.shared.wake_up();
        self.looked_at = Instant::now();
        looked
    }

    /// Asks `epoll`, and heats the channels that it names.
    fn look(&mut self, timeout: Duration) -> Result<()> {
        match self.epoll.poll(&mut self.ready, Some(timeout)) {
            Err(cause) if cause.kind() == std::io::ErrorKind::Interrupted => return Ok(()),
            result => result.map_err(|cause| Error::io("cannot wait for channels", cause))?,
        }
        // An empty list allocates nothing.
        let ready = std::mem::replace(&mut self.ready, mio::Events::with_capacity(0));
        for event in &ready {
            let (index, source) = (event.token().0 >> 2, event.token().0 & 3);
            let Some(entry) = self.entries.get_mut(index) else {
                continue;
            };
            let state = entry.channel.state();
            match source {
                CONTROL => state.read_control(),
                LINK => {
                    state.maybe_readable |= event.is_readable();
                    if state.mode == Mode::Doorbell {
                        state.read_descriptor();
                    }
                    if event.is_read_closed() || event.is_error() {
                        state.link_failed(sys::ended());
                    }
                }
                _ => continue,
            }
            self.heat(index);
        }
        self.ready = ready;
        Ok(())
    }
}
