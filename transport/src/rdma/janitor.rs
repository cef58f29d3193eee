//! A thread for what must happen on time though nobody calls: revoking expired grants, and
//! finishing the deliveries of dropped links. It exists only while it has such work.

use std::io;
use std::sync::{Arc, Condvar, PoisonError};
use std::time::{Duration, Instant};

use crate::lock::Mutex;

/// Jobs are asked at least this often, so that finished ones do not pile up.
const MAX_PAUSE: Duration = Duration::from_secs(1);

/// Does what is due, and returns when to be called again, or `None` once it is done.
type Job = Box<dyn FnMut() -> Option<Instant> + Send>;

#[derive(Default)]
pub(super) struct Janitor(Arc<Shared>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    new_jobs: Vec<Job>,
    /// When the thread looks next, if there is one.
    next_look: Option<Instant>,
}

impl Janitor {
    /// Has `job` called no later than `due`.
    pub fn add(
        &self,
        due: Instant,
        job: impl FnMut() -> Option<Instant> + Send + 'static,
    ) -> io::Result<()> {
        let mut state = self.0.state.lock();
        if state.next_look.is_none() {
            let shared = self.0.clone();
            std::thread::Builder::new()
                .name("sw-rdma".into())
                .spawn(move || shared.run())?;
        }
        state.new_jobs.push(Box::new(job));
        if state.next_look.is_none_or(|next_look| due < next_look) {
            state.next_look = Some(due);
            self.0.changed.notify_one();
        }
        Ok(())
    }
}

impl Shared {
    fn run(&self) {
        let mut jobs = Vec::new();
        let mut state = self.state.lock();
        while !(jobs.is_empty() && state.new_jobs.is_empty()) {
            jobs.append(&mut state.new_jobs);
            let mut next_look = Instant::now() + MAX_PAUSE;
            state.next_look = Some(next_look);
            drop(state);
            jobs.retain_mut(|job| {
                job()
                    .inspect(|&due| next_look = next_look.min(due))
                    .is_some()
            });
            state = self.state.lock();
            let next_look = state.next_look.map_or(next_look, |due| due.min(next_look));
            state.next_look = Some(next_look);
            let pause = next_look.saturating_duration_since(Instant::now());
            (state, _) = self
                .changed
                .wait_timeout(state, pause)
                .unwrap_or_else(PoisonError::into_inner);
        }
        state.next_look = None;
    }
}
