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

/// A request has a read for each of its tables, and a long pull comes as several requests.
const READS_AT_ONCE: usize = 4;

/// One connection's reads, which are numbered from 1 and started in order.
#[derive(Default)]
pub(crate) struct Warmer(Arc<Mutex<Queue>>);

#[derive(Default)]
struct Queue {
    jobs: VecDeque<Job>,
    /// The number of the last one that has left the queue.
    started: u64,
    /// The numbers of those that are under way, in order.
    running: Vec<u64>,
    tasks: usize,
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
                // The disk keeps what was scanned last.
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
    /// The number of the latest read, and that up to which all are done.
    pub fn progress(&self) -> (u64, u64) {
        let queue = self.0.lock();
        (
            queue.started + queue.jobs.len() as u64,
            queue
                .running
                .first()
                .map_or(queue.started, |first| first - 1),
        )
    }

    /// Starts the reads that a request needs, and says whether there are any. `waker` is woken after each.
    pub fn start(&self, state: &State, header: &Header, body: &[u8], waker: &Waker) -> bool {
        let Some(jobs) = jobs_for(state, header, body).filter(|jobs| !jobs.is_empty()) else {
            return false;
        };
        let mut queue = self.0.lock();
        for _ in 0..jobs.len().min(READS_AT_ONCE - queue.tasks) {
            let task = Task::new(run(self.0.clone(), waker.clone()));
            queue.tasks += usize::from(state.host.spawn(task).is_ok());
        }
        if queue.tasks > 0 {
            queue.jobs.extend(jobs);
        }
        queue.tasks > 0
    }
}

impl Drop for Warmer {
    fn drop(&mut self) {
        self.0.lock().jobs.clear();
    }
}

async fn run(shared: Arc<Mutex<Queue>>, waker: Waker) {
    loop {
        let (number, job) = {
            let queue = &mut *shared.lock();
            let Some(job) = queue.jobs.pop_front() else {
                queue.tasks -= 1;
                return;
            };
            queue.started += 1;
            queue.running.push(queue.started);
            (queue.started, job)
        };
        job();
        shared.lock().running.retain(|&it| it != number);
        waker.wake_by_ref();
        pause().await;
    }
}
