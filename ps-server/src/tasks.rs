//! Gives each task a thread of its own. A thread stays a moment for the next, since every read of a disk is a task.

use std::io;
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use crossbeam::channel::{Receiver, Sender, bounded};
use sparsewire_engine::Task;

const LINGER: Duration = Duration::from_millis(100);

/// Its channel has no capacity, so it takes a task only if a thread is waiting.
pub(crate) struct Tasks(Sender<Task>, Receiver<Task>);

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl Tasks {
    pub fn new() -> Self {
        let (sender, receiver) = bounded(0);
        Self(sender, receiver)
    }

    pub fn spawn(&self, task: Task) -> io::Result<()> {
        let Err(refused) = self.0.try_send(task) else {
            return Ok(());
        };
        let (first, later) = (refused.into_inner(), self.1.clone());
        let run = move || {
            let waker = Waker::from(Arc::new(Unpark(thread::current())));
            let later = std::iter::from_fn(|| later.recv_timeout(LINGER).ok());
            for mut task in [first].into_iter().chain(later) {
                while task.step(&waker).is_pending() {
                    thread::park();
                }
            }
        };
        thread::Builder::new()
            .name("sw-task".into())
            .spawn(run)
            .map(drop)
    }
}
