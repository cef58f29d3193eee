//! The timing loop.

use std::collections::VecDeque;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::machine;
use super::peer::Peer;
use crate::cli::bench::Args;

/// Ends a run of a given duration early, so that its samples take at most 256 MiB a client.
const MAX_TIMED_SAMPLES: u64 = 1 << 25;
/// A paced client spins this close to a start, because sleeping overshoots.
const SLEEP_MARGIN: Duration = Duration::from_micros(200);

/// Something to time. Operations finish in the order in which they start.
pub(super) trait Operation: Send {
    /// Makes the input of the next start, off the clock.
    fn prepare(&mut self) {}
    fn start(&mut self) -> Result<()>;
    fn finish(&mut self) -> Result<()>;
    /// Checks the result of the last finish, off the clock.
    fn verify(&mut self) -> Result<()>;
}

/// When a client stops.
#[derive(Clone, Copy)]
pub(super) enum Limit {
    Count(u64),
    Time(Duration),
}

/// How clients issue their operations.
#[derive(Clone, Copy)]
struct Pace {
    depth: usize,
    /// Starts a second, whether or not the peer keeps up.
    rate: Option<f64>,
}

/// The outcome of a run.
pub(super) struct Measured {
    /// Each client's times, in order.
    pub samples_ns: Vec<Vec<u64>>,
    pub elapsed: Duration,
    /// In percent of one core.
    pub own_cpu: f64,
    pub peer_cpu: Option<f64>,
}

impl Measured {
    /// Runs `work`, and notes what both processes used meanwhile.
    pub fn during(peer: &Peer, work: impl FnOnce() -> Result<Vec<Vec<u64>>>) -> Result<Self> {
        let (peer_before, own_before) = (peer.cpu_time(), machine::own_cpu_time());
        let start = Instant::now();
        let samples_ns = work()?;
        let elapsed = start.elapsed();
        let percent = |used: Duration| (1e4 * used.div_duration_f64(elapsed)).round() / 100.0;
        let own_cpu = percent(machine::own_cpu_time() - own_before);
        let peer_used = peer.cpu_time().zip(peer_before);
        let peer_cpu = peer_used.map(|(after, before)| percent(after.saturating_sub(before)));
        Ok(Self {
            samples_ns,
            elapsed,
            own_cpu,
            peer_cpu,
        })
    }

    pub fn count(&self) -> u64 {
        self.samples_ns
            .iter()
            .map(|samples| samples.len() as u64)
            .sum()
    }
}

/// Runs operations as the flags ask, one thread a client.
pub(super) struct Meter<'a> {
    pub args: &'a Args,
    pub peer: &'a Peer,
    /// How many of what `--iters` and `--rate` count make one operation.
    pub burst: u64,
}

impl Meter<'_> {
    /// Runs the warm-up, and returns how many operations that took.
    pub fn warm_up(&self, clients: &mut [impl Operation]) -> Result<u64> {
        let limit = match (self.args.warmup, self.limit()) {
            (Some(count), _) => Limit::Count(count.div_ceil(self.burst)),
            (None, Limit::Count(count)) => Limit::Count(count.div_ceil(10)),
            (None, Limit::Time(time)) => Limit::Time(time / 10),
        };
        Ok(self.run(clients, limit)?.count())
    }

    /// The length of the run proper.
    pub fn limit(&self) -> Limit {
        match self.args.iters {
            Some(count) => Limit::Count(count.div_ceil(self.burst)),
            None => Limit::Time(self.args.seconds),
        }
    }

    pub fn run(&self, clients: &mut [impl Operation], limit: Limit) -> Result<Measured> {
        let pace = Pace {
            depth: self.args.depth(),
            rate: self
                .args
                .rate
                .map(|rate| f64::from(rate) / self.burst as f64),
        };
        let cpus = &self.args.cpu;
        // The calling thread stays unpinned, and so do the threads that the library starts from it.
        Measured::during(self.peer, || {
            thread::scope(|scope| {
                let threads = clients.iter_mut().enumerate().map(|(nth, client)| {
                    thread::Builder::new().spawn_scoped(scope, move || {
                        machine::pin(None, cpus, nth)?;
                        time(client, pace, limit)
                    })
                });
                let threads: Vec<_> = threads
                    .collect::<Result<_, _>>()
                    .context("cannot start a thread")?;
                let joined = threads
                    .into_iter()
                    .map(|thread| thread.join().ok().context("a client panicked")?);
                joined.collect()
            })
        })
    }
}

fn time(operation: &mut impl Operation, pace: Pace, limit: Limit) -> Result<Vec<u64>> {
    let origin = Instant::now();
    let (mut count, deadline) = match limit {
        Limit::Count(count) => (count, None),
        Limit::Time(time) => (MAX_TIMED_SAMPLES, Some(origin + time)),
    };
    let mut samples_ns = Vec::with_capacity(count.min(MAX_TIMED_SAMPLES) as usize);
    let mut in_flight = VecDeque::with_capacity(pace.depth);
    let mut started = 0;
    loop {
        while started < count && in_flight.len() < pace.depth {
            let due = pace
                .rate
                .map(|rate| origin + Duration::from_secs_f64(started as f64 / rate));
            if !in_flight.is_empty() && due.is_some_and(|due| due > Instant::now()) {
                break;
            }
            operation.prepare();
            in_flight.push_back(due.map_or_else(Instant::now, wait_until));
            operation.start()?;
            started += 1;
        }
        let Some(start) = in_flight.pop_front() else {
            return Ok(samples_ns);
        };
        operation.finish()?;
        let end = Instant::now();
        samples_ns.push((end - start).as_nanos() as u64);
        operation.verify()?;
        if deadline.is_some_and(|deadline| end >= deadline) {
            count = started;
        }
    }
}

fn wait_until(due: Instant) -> Instant {
    while let Some(left) = due.checked_duration_since(Instant::now()) {
        match left.checked_sub(SLEEP_MARGIN) {
            Some(nap) => thread::sleep(nap),
            None => std::hint::spin_loop(),
        }
    }
    due
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Default)]
    struct Fake {
        first_takes: Duration,
        open: usize,
        most_open: usize,
    }

    impl Operation for Fake {
        fn start(&mut self) -> Result<()> {
            self.open += 1;
            self.most_open = self.most_open.max(self.open);
            Ok(())
        }

        fn finish(&mut self) -> Result<()> {
            thread::sleep(std::mem::take(&mut self.first_takes));
            self.open -= 1;
            Ok(())
        }

        fn verify(&mut self) -> Result<()> {
            Ok(())
        }
    }

    #[test]
    fn at_a_fixed_rate_a_stall_counts_against_the_operations_that_it_delays() {
        let mut fake = Fake {
            first_takes: Duration::from_millis(50),
            ..Fake::default()
        };
        let pace = Pace {
            depth: 1,
            rate: Some(1000.0),
        };
        let samples = time(&mut fake, pace, Limit::Count(10)).unwrap();
        assert_eq!(samples.len(), 10);
        assert!(samples.iter().all(|&ns| ns >= 40_000_000), "{samples:?}");
    }

    #[test]
    fn the_pipeline_fills_to_its_depth_and_drains() {
        let mut fake = Fake::default();
        let samples = time(
            &mut fake,
            Pace {
                depth: 4,
                rate: None,
            },
            Limit::Count(9),
        )
        .unwrap();
        assert_eq!((samples.len(), fake.most_open, fake.open), (9, 4, 0));
    }
}
