//! What the engine asks of a real server: threads for its tasks, help from the serving threads, and the date.

use std::io;
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::SystemTime;

use sparsewire::ServerStats;
use sparsewire_engine::{Host, Task};

use crate::metrics::Monitor;
use crate::serving::ThreadHandle;

pub(crate) struct Threads {
    pub serving: Vec<Arc<ThreadHandle>>,
    pub monitor: Monitor,
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl Host for Threads {
    fn spawn(&self, mut task: Task) -> io::Result<()> {
        let run = move || {
            let waker = Waker::from(Arc::new(Unpark(thread::current())));
            while task.step(&waker).is_pending() {
                thread::park();
            }
        };
        thread::Builder::new()
            .name("sw-task".into())
            .spawn(run)
            .map(drop)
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
