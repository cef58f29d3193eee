//! What an engine and a cluster's node ask of a real server: threads, connections to other servers, and the time.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use sparsewire::ServerStats;
use sparsewire_cluster::Dial;
use sparsewire_engine::{Host, Task};
use sparsewire_transport::Config;

use crate::cluster::Alarm;
use crate::metrics::Monitor;
use crate::serving::ThreadHandle;
use crate::tasks::Tasks;

pub(crate) struct Threads {
    pub serving: Vec<Arc<ThreadHandle>>,
    pub tasks: Tasks,
    pub monitor: Monitor,
    /// For connections to other servers, and how many there have been.
    pub transport: Config,
    pub dials: AtomicUsize,
    pub keeper: Arc<Alarm>,
}

impl Host for Threads {
    fn spawn(&self, task: Task) -> io::Result<()> {
        self.tasks.spawn(task)
    }

    fn ask_for_help(&self) {
        self.serving.iter().for_each(|thread| thread.wake());
    }

    fn date_ms(&self) -> u64 {
        SystemTime::UNIX_EPOCH
            .elapsed()
            .unwrap_or_default()
            .as_millis() as u64
    }

    fn report(&self, stats: &mut ServerStats) {
        self.monitor.report(stats);
    }
}

impl sparsewire_cluster::Host for Threads {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn longest_stall(&self) -> Duration {
        let silences = self.serving.iter().filter_map(|it| it.meter.silence());
        silences.max().unwrap_or_default()
    }

    fn dial(&self, dial: Dial) {
        let thread = self.serving[self.dials.fetch_add(1, Relaxed) % self.serving.len()].clone();
        let transport = self.transport.clone();
        let connect = move || thread.dial(dial, &transport);
        if let Err(error) = thread::Builder::new().name("sw-dial".into()).spawn(connect) {
            tracing::warn!("cannot start a thread to connect: {error}");
        }
    }

    fn wake_keeper(&self) {
        self.keeper.ring();
    }
}
