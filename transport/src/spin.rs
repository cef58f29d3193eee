//! When to spin and when to sleep.
//!
//! A spin is all or nothing: it lasts [`BUDGET`], long enough for a peer that has real work to do.
//! What adapts is how often one is tried. Each spin that ends in sleep doubles a pause during which
//! the thread sleeps at once, and spins that succeed shorten it again. The pause is a time, not a
//! count of waits, so after a quiet spell it has already run out.
#![allow(unsafe_code)]

use std::time::{Duration, Instant};

use crate::Spin;

const BUDGET: Duration = Duration::from_micros(500);

/// The longest pause is `BUDGET << MAX_LEVEL`, so useless spins take under 0.4% of a core.
const MAX_LEVEL: u32 = 8;

/// On a core that others want, a failed spin has held them up for the whole budget, while a good
/// one saves only a wake-up. It then takes this many good ones to make up for a failure.
const CONTENDED_COST: u32 = 32;

/// A spinning thread reads the clock once in this many looks.
pub(crate) const LOOKS_A_CLOCK: u32 = 32;

pub(crate) struct Spinner {
    mode: Spin,
    /// Failures not yet made up for, in units of `1 / CONTENDED_COST`.
    debt: u32,
    /// What a good spin takes off the debt.
    credit: u32,
    resume_at: Option<Instant>,
    /// The last wait ended with nothing, so the next is unlikely to be short.
    is_idle: bool,
    preemptions: i64,
}

impl Spinner {
    pub fn new(mode: Spin) -> Self {
        Self {
            mode,
            debt: 0,
            credit: CONTENDED_COST,
            resume_at: None,
            is_idle: false,
            preemptions: 0,
        }
    }

    pub fn mode(&self) -> Spin {
        self.mode
    }

    /// Whether a wait should begin by spinning. The clock is read only during a pause.
    #[inline]
    pub fn should_spin(&mut self, now: impl FnOnce() -> Instant) -> bool {
        match self.mode {
            Spin::Always => true,
            Spin::Never => false,
            Spin::Adaptive => {
                self.resume_at.take_if(|resume_at| *resume_at <= now());
                self.resume_at.is_none() && !self.is_idle
            }
        }
    }

    /// Whether a spin that began at `start` should go on. If not, it counts as a failure.
    pub fn should_go_on(&mut self, start: Instant, now: Instant) -> bool {
        if self.mode == Spin::Always || now - start < BUDGET {
            return true;
        }
        let preemptions = preemptions();
        let is_contended = std::mem::replace(&mut self.preemptions, preemptions) != preemptions;
        self.failed(now, is_contended);
        false
    }

    fn failed(&mut self, now: Instant, is_contended: bool) {
        self.credit = if is_contended { 1 } else { CONTENDED_COST };
        // One failure alone is just the end of a burst.
        let level = self.debt / CONTENDED_COST;
        self.resume_at = (level > 0).then(|| now + BUDGET * (1 << level));
        self.debt = (self.debt + CONTENDED_COST).min(MAX_LEVEL * CONTENDED_COST);
    }

    /// A wait got what it wanted, by spinning or otherwise.
    #[inline]
    pub fn satisfied(&mut self, by_spinning: bool) {
        self.is_idle = false;
        if by_spinning {
            self.debt = self.debt.saturating_sub(self.credit);
        }
    }

    /// A wait slept until its deadline.
    pub fn timed_out(&mut self) {
        self.is_idle = true;
    }
}

/// How often this thread has had to give up its core.
fn preemptions() -> i64 {
    // SAFETY: `rusage` is plain integers, and the kernel writes no more than one of them.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage
    };
    usage.ru_nivcsw
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    /// Runs waits in virtual time, and returns the time lost in failed spins and the good spins.
    fn run(
        spinner: &mut Spinner,
        now: &mut Instant,
        waits: u32,
        is_contended: bool,
        pays: impl Fn(u32) -> bool,
    ) -> (Duration, u32) {
        let (mut lost, mut good) = (Duration::ZERO, 0);
        for wait in 0..waits {
            let spins = spinner.should_spin(|| *now);
            if spins && !pays(wait) {
                (*now, lost) = (*now + BUDGET, lost + BUDGET);
                spinner.failed(*now, is_contended);
            }
            good += u32::from(spins && pays(wait));
            spinner.satisfied(spins && pays(wait));
            *now += Duration::from_micros(10);
        }
        (lost, good)
    }

    #[test]
    fn spinning_that_does_not_pay_all_but_stops_and_recovers_after_a_quiet_spell() {
        let (mut spinner, mut now) = (Spinner::new(Spin::Adaptive), Instant::now());
        let (lost, _) = run(&mut spinner, &mut now, 100_000, true, |_| false);
        assert!(lost < Duration::from_millis(10), "{lost:?} of a second");
        now += Duration::from_millis(100);
        assert_eq!(run(&mut spinner, &mut now, 1000, false, |_| true).1, 1000);
    }

    #[test]
    fn bursts_keep_spinning_on_a_free_core_but_not_on_a_contended_one() {
        let bursts = |wait| wait % 4 != 3;
        let mut now = Instant::now();
        let (_, good) = run(
            &mut Spinner::new(Spin::Adaptive),
            &mut now,
            1000,
            false,
            bursts,
        );
        assert_eq!(good, 750);
        let (lost, _) = run(
            &mut Spinner::new(Spin::Adaptive),
            &mut now,
            100_000,
            true,
            bursts,
        );
        assert!(lost < Duration::from_millis(10), "{lost:?} of a second");
    }

    #[test]
    fn a_spin_covers_a_slow_peer_and_an_idle_thread_does_not_spin() {
        let (mut spinner, now) = (Spinner::new(Spin::Adaptive), Instant::now());
        assert!(spinner.should_go_on(now, now + Duration::from_micros(250)));
        spinner.timed_out();
        assert!(!spinner.should_spin(|| now + Duration::from_secs(1)));
    }
}
