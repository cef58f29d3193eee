//! Reads the rows that a connection's requests need from disk, so that no serving thread waits for that.
//!
//! It only saves time: a request that finds a row on disk after all reads it itself.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;

use parking_lot::Mutex;
use sparsewire_protocol::{Control, Header, Op, Sections};

use crate::peer::decode_control;
use crate::read;
use crate::state::State;
use crate::task::{Task, pause};

type Job = Box<dyn FnOnce() + Send>;

/// One connection's reads, which are numbered from 1 and done in order.
#[derive(Default)]
pub(crate) struct Warmer(Arc<Mutex<Queue>>);

#[derive(Default)]
struct Queue {
    jobs: VecDeque<Job>,
    begun: u64,
    done: u64,
}

fn jobs_for(state: &State, header: &Header, body: &[u8]) -> Option<Vec<Job>> {
    let (catalog, mut jobs) = (state.catalog.read(), Vec::<Job>::new());
    match header.op().ok()? {
        Op::Pull | Op::Push | Op::Assign | Op::Remove => {
            for section in Sections::parse(header, body).ok()? {
                for rows in catalog.get(section.target.table).ok()?.contents.sets() {
                    let (rows, keys) = (rows.clone(), rows.cold_keys(section.keys));
                    if !keys.is_empty() {
                        jobs.push(Box::new(move || _ = rows.warm(&keys)));
                    }
                }
            }
        }
        Op::Control => {
            if let Control::Scan {
                table,
                cursor,
                state,
            } = decode_control(body).ok()?
                && let table = catalog.get(table).ok()?
                && table.contents.rows.tier_stats().rows > 0
            {
                // The system's cache then has them.
                let (rows, most) = (table.contents.rows.clone(), read::rows_a_scan(table, state));
                jobs.push(Box::new(move || {
                    _ = rows.scan_words(cursor, most, |_, _| {})
                }));
            }
        }
        _ => {}
    }
    Some(jobs)
}

impl Warmer {
    /// The number of the latest read, and that of the latest that is done.
    pub fn progress(&self) -> (u64, u64) {
        let queue = self.0.lock();
        (queue.begun, queue.done)
    }

    /// Starts the reads that a request needs, and says whether there are any. `waker` is woken after each.
    pub fn start(&self, state: &State, header: &Header, body: &[u8], waker: &Waker) -> bool {
        let Some(jobs) = jobs_for(state, header, body).filter(|jobs| !jobs.is_empty()) else {
            return false;
        };
        let mut queue = self.0.lock();
        let is_running = queue.begun > queue.done;
        if !is_running
            && state
                .host
                .spawn(Task::new(run(self.0.clone(), waker.clone())))
                .is_err()
        {
            return false;
        }
        queue.begun += jobs.len() as u64;
        queue.jobs.extend(jobs);
        true
    }
}

impl Drop for Warmer {
    fn drop(&mut self) {
        self.0.lock().jobs.clear();
    }
}

async fn run(shared: Arc<Mutex<Queue>>, waker: Waker) {
    loop {
        let Some(job) = shared.lock().jobs.pop_front() else {
            return;
        };
        job();
        let is_last = {
            let mut queue = shared.lock();
            queue.done += 1;
            queue.done == queue.begun
        };
        waker.wake_by_ref();
        if is_last {
            return;
        }
        pause().await;
    }
}
