//! `pull`, `push`, `grow` and `idle`.
//!
//! A row's first value names its key, and its gradient is always zero. The others start equal and get
//! equal gradients. So a wrong or torn row shows, however many pushes the table has had.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use sparsewire::transport::Spin;
use sparsewire::{Client, ClientConfig, Optimizer, PendingPull, PendingPush, Table, TableOptions};

use super::keys::Keys;
use super::measure::{Limit, Measured, Meter, Operation};
use super::peer::Peer;
use super::report::{Percentiles, Report, merged};
use super::{Test, machine};
use crate::cli::bench::Args;

/// Values in each call that fills the table or maps it in.
const PASS_VALUES: usize = 1 << 19;
/// A new client's first calls, which are reported apart.
const COLD_CALLS: u64 = 32;
const GROWTH_LINES: u64 = 10;
/// Long enough for the server to finish what connecting started.
const IDLE_SETTLING: Duration = Duration::from_millis(300);

/// Exact in an `f32`, and never the zero of a missing row.
fn mark(key: u64) -> f32 {
    (key % 16_777_213 + 1) as f32
}

fn check_row(key: u64, row: &[f32]) -> Result<()> {
    let is_whole = row[1..].windows(2).all(|pair| pair[0] == pair[1]);
    ensure!(
        row[0] == mark(key) && is_whole,
        "key {key} gave a wrong or torn row"
    );
    Ok(())
}

enum Pending {
    Pull(PendingPull, Vec<u64>),
    Push(PendingPush),
}

/// One client's pulls or pushes.
struct Caller {
    client: Client,
    table: Table,
    pushes: bool,
    pipelined: bool,
    check: bool,
    supply: Keys,
    keys: Vec<u64>,
    /// Gradients, or where rows land.
    values: Vec<f32>,
    pending: VecDeque<Pending>,
}

impl Operation for Caller {
    fn prepare(&mut self) {
        self.supply.fill(&mut self.keys);
    }

    fn start(&mut self) -> Result<()> {
        let (table, keys) = (&self.table, &self.keys);
        match (self.pipelined, self.pushes) {
            (false, false) => table.pull(keys, &mut self.values)?,
            (false, true) => table.push(keys, &self.values)?,
            (true, false) => self
                .pending
                .push_back(Pending::Pull(table.pull_async(keys)?, keys.clone())),
            (true, true) => self
                .pending
                .push_back(Pending::Push(table.push_async(keys, &self.values)?)),
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        match self.pending.pop_front() {
            Some(Pending::Pull(pull, keys)) => {
                pull.wait(&mut self.values)?;
                self.keys = keys;
            }
            Some(Pending::Push(push)) => push.wait()?,
            None => {}
        }
        Ok(())
    }

    fn verify(&mut self) -> Result<()> {
        if self.pushes {
            return Ok(());
        }
        let step = if self.check {
            1
        } else {
            (self.keys.len() - 1).max(1)
        };
        let rows = self
            .keys
            .iter()
            .zip(self.values.chunks_exact(self.table.dim()));
        rows.step_by(step)
            .try_for_each(|(&key, row)| check_row(key, row))
    }
}

/// The table under test. Unless it was named, it is deleted when this is dropped.
struct Subject<'a> {
    args: &'a Args,
    config: ClientConfig,
    name: String,
}

impl<'a> Subject<'a> {
    fn new(args: &'a Args, peer: &Peer) -> Result<Self> {
        let config = ClientConfig::default()
            .servers([peer.address()])
            .transport(args.config()?)
            .mapped_reads(!args.no_mapped_reads);
        let name = args
            .table
            .clone()
            .unwrap_or_else(|| format!("bench-{:016x}", fastrand::u64(..)));
        // Nothing needs deleting on a server that cannot be reached.
        let client = Client::connect(&config)?;
        let subject = Self { args, config, name };
        subject.open(&client)?;
        Ok(subject)
    }

    fn open(&self, client: &Client) -> Result<Table> {
        let (options, dim) = (
            TableOptions::new(Optimizer::adagrad(0.01)),
            self.args.dim as usize,
        );
        Ok(if self.args.bounded {
            client.bounded_table(&self.name, self.args.rows, dim, &options)?
        } else {
            client.sparse_table(&self.name, dim, &options)?
        })
    }

    /// Calls `visit` with every key, in large batches, and room for their rows.
    fn pass(&self, mut visit: impl FnMut(&[u64], &mut [f32]) -> Result<()>) -> Result<()> {
        let (rows, dim) = (self.args.rows, self.args.dim as usize);
        let batch = PASS_VALUES / dim;
        let mut values = vec![0.0; batch * dim];
        (0..rows).step_by(batch).try_for_each(|first| {
            let keys: Vec<_> = (first..rows).take(batch).collect();
            visit(&keys, &mut values[..keys.len() * dim])
        })
    }

    fn fill(&self) -> Result<()> {
        let client = Client::connect(&self.config)?;
        let table = self.open(&client)?;
        let holds_mark = |key: u64| -> Result<bool> {
            let mut row = vec![0.0; table.dim()];
            table.pull(&[key], &mut row)?;
            Ok(row[0] == mark(key))
        };
        ensure!(
            holds_mark(0)?
                || table
                    .stats()?
                    .iter()
                    .all(|share| share.updates == 0 && (self.args.bounded || share.rows == 0)),
            "table {:?} holds rows that the benchmark did not write: choose another name",
            self.name
        );
        if holds_mark(self.args.rows - 1)? {
            return Ok(());
        }
        self.pass(|keys, rows| {
            let heads = rows.iter_mut().step_by(table.dim());
            heads.zip(keys).for_each(|(head, &key)| *head = mark(key));
            table.assign(keys, rows).context("cannot fill the table")
        })
    }

    fn caller(&self, config: &ClientConfig, keys: usize, pushes: bool) -> Result<Caller> {
        let args = self.args;
        let client = Client::connect(config)?;
        let table = self.open(&client)?;
        let mut values = vec![0.01; keys * table.dim()];
        values
            .iter_mut()
            .step_by(table.dim())
            .for_each(|head| *head = 0.0);
        Ok(Caller {
            client,
            table,
            pushes,
            pipelined: args.depth() > 1,
            check: args.check,
            supply: Keys::random(args.rows, args.zipf),
            keys: vec![0; keys],
            values,
            pending: VecDeque::new(),
        })
    }

    /// Clients that have made one request each.
    fn idle_clients(&self, default: u16) -> Result<Vec<(Client, Table)>> {
        let connect = |_| {
            let client = Client::connect(&self.config)?;
            let table = self.open(&client)?;
            Ok((client, table))
        };
        (0..self.args.idle_clients.unwrap_or(default))
            .map(connect)
            .collect()
    }

    /// Runs `work` while `--pushers` push, and also returns how many pushes they made.
    fn contended<T>(&self, keys: usize, work: impl FnOnce() -> Result<T>) -> Result<(T, u64)> {
        let sleepy = self
            .config
            .clone()
            .transport(self.args.config()?.spin(Spin::Never));
        let pushers = (0..self.args.pushers).map(|_| self.caller(&sleepy, keys, true));
        let pushers = pushers.collect::<Result<Vec<_>>>()?;
        let (stop, pushes) = (&AtomicBool::new(false), &AtomicU64::new(0));
        let push = |nth, mut pusher: Caller| -> Result<()> {
            machine::pin(None, &self.args.peer_cpu, nth)?;
            loop {
                pusher.prepare();
                pusher.table.push(&pusher.keys, &pusher.values)?;
                pushes.fetch_add(1, Relaxed);
                if stop.load(Relaxed) {
                    return Ok(());
                }
            }
        };
        thread::scope(|scope| {
            let threads: Vec<_> = pushers
                .into_iter()
                .enumerate()
                .map(|(nth, pusher)| scope.spawn(move || push(nth, pusher)))
                .collect();
            let outcome = work();
            stop.store(true, Relaxed);
            for thread in threads {
                thread.join().ok().context("a pusher panicked")??;
            }
            Ok((outcome?, pushes.load(Relaxed)))
        })
    }

    /// The workload and the server's memory, for the report.
    fn describe(&self, caller: &Caller) -> Result<Value> {
        let (args, server) = (self.args, caller.client.server_stats()?.remove(0));
        Ok(json!({
            "keys": caller.keys.len(),
            "dim": args.dim,
            "rows": args.rows,
            "bounded": args.bounded,
            "zipf": args.zipf,
            "idle_clients": args.idle_clients.unwrap_or(0),
            "huge_pages": server.huge_page_bytes > server.allocated_bytes / 2,
            "huge_page_bytes": server.huge_page_bytes,
            "allocated_bytes": server.allocated_bytes,
        }))
    }
}

impl Drop for Subject<'_> {
    fn drop(&mut self) {
        if self.args.table.is_none() && self.args.connect.is_some() {
            // If the server is gone, so is the table.
            _ = Client::connect(&self.config).and_then(|client| client.drop_table(&self.name));
        }
    }
}

fn updates(table: &Table) -> Result<u64> {
    Ok(table.stats()?.iter().map(|share| share.updates).sum())
}

/// Fails unless the server has counted `pushes` since `before`, and the last one shows in its rows.
fn check_pushes(caller: &Caller, before: u64, pushes: u64) -> Result<()> {
    let applied = updates(&caller.table)?.saturating_sub(before);
    ensure!(
        applied >= pushes,
        "{pushes} pushes were acknowledged, and {applied} applied"
    );
    let mut rows = vec![0.0; caller.values.len()];
    caller.table.pull(&caller.keys, &mut rows)?;
    for (&key, row) in caller
        .keys
        .iter()
        .zip(rows.chunks_exact(caller.table.dim()))
    {
        check_row(key, row)?;
        ensure!(
            row[1..].iter().all(|&value| value < 0.0),
            "the push to key {key} was lost"
        );
    }
    Ok(())
}

/// `pull` and `push`. Each number of keys gets new clients, so each has a cold pass.
pub(super) fn run(args: &Args, peer: &Peer, report: &mut Report<'_>) -> Result<()> {
    let subject = Subject::new(args, peer)?;
    subject.fill()?;
    let _idle = subject.idle_clients(0)?;
    let (meter, pushes) = (
        Meter {
            args,
            peer,
            burst: 1,
        },
        args.test == Test::Push,
    );
    for keys in args.amounts() {
        let start = Instant::now();
        let callers = (0..args.clients).map(|_| subject.caller(&subject.config, keys, pushes));
        let mut callers = callers.collect::<Result<Vec<_>>>()?;
        let connecting = start.elapsed() / args.clients.into();
        let updates_before = updates(&callers[0].table)?;

        let cold = meter.run(
            &mut callers,
            Limit::Count(COLD_CALLS.min(args.iters.unwrap_or(u64::MAX))),
        )?;
        let mapped = callers[0].client.stats().mapped_reads > 0;
        for caller in callers.iter().filter(|_| mapped) {
            // Random keys would take far longer than a warm-up to touch every page.
            subject.pass(|keys, rows| Ok(caller.table.pull(keys, rows)?))?;
        }
        let warming = meter.warm_up(&mut callers)?;
        let (measured, other_pushes) =
            subject.contended(keys, || meter.run(&mut callers, meter.limit()))?;
        if pushes {
            check_pushes(
                &callers[0],
                updates_before,
                cold.count() + warming + measured.count() + other_pushes,
            )?;
        }

        let cold_times = Percentiles::of(&cold.samples_ns);
        let details = json!({
            "mapped_reads": mapped,
            "mapped_fallbacks": callers.iter().map(|caller| caller.client.stats().mapped_fallbacks).sum::<u64>(),
            "pushers": args.pushers,
            "pushers_per_s": (other_pushes as f64 / measured.elapsed.as_secs_f64()).round(),
            "connect_ns": connecting.as_nanos() as u64,
            "cold_first_ns": cold.samples_ns[0][0],
            "cold_p50_ns": cold_times.p50_ns,
            "cold_mean_ns": cold_times.mean_ns,
        });
        let details = merged(subject.describe(&callers[0])?, details);
        report.line(
            &callers[0].client.transports()[0],
            keys,
            1,
            &measured,
            details,
        )?;
    }
    Ok(())
}

pub(super) fn grow(args: &Args, peer: &Peer, report: &mut Report<'_>) -> Result<()> {
    let subject = Subject::new(args, peer)?;
    let _idle = subject.idle_clients(0)?;
    let (meter, keys) = (
        Meter {
            args,
            peer,
            burst: 1,
        },
        args.amounts()[0],
    );
    let mut callers = [subject.caller(&subject.config, keys, true)?];
    callers[0].supply = Keys::Fresh { drawn: 0 };
    let mut rows = 0;
    for line in 1..=GROWTH_LINES {
        let calls = (args.rows * line / GROWTH_LINES)
            .saturating_sub(rows)
            .div_ceil(keys as u64);
        if calls == 0 {
            continue;
        }
        let measured = meter.run(&mut callers, Limit::Count(calls))?;
        rows += calls * keys as u64;
        let stored = callers[0].table.len()?;
        ensure!(
            stored == rows,
            "{rows} new keys were pushed, and the table has {stored} rows"
        );
        let details = subject.describe(&callers[0])?;
        let allocated_bytes = details["allocated_bytes"].as_f64().unwrap_or_default();
        let growth = json!({
            "rows": rows,
            "ns_per_row": Percentiles::of(&measured.samples_ns).mean_ns as f64 / keys as f64,
            "bytes_per_row": allocated_bytes / rows as f64,
        });
        report.line(
            &callers[0].client.transports()[0],
            rows as usize,
            1,
            &measured,
            merged(details, growth),
        )?;
    }
    Ok(())
}

pub(super) fn idle(args: &Args, peer: &Peer, report: &mut Report<'_>) -> Result<()> {
    let subject = Subject::new(args, peer)?;
    let clients = subject.idle_clients(64)?;
    let (first, _) = clients.first().context("idle needs at least one client")?;
    thread::sleep(IDLE_SETTLING);
    let measured = Measured::during(peer, || {
        thread::sleep(args.seconds);
        Ok(Vec::new())
    })?;
    report.idle(&first.transports()[0], clients.len(), &measured)
}

#[cfg(test)]
mod tests {
    use super::{check_row, mark};

    #[test]
    fn a_missing_torn_or_foreign_row_is_noticed() {
        check_row(7, &[mark(7), -1.0, -1.0]).unwrap();
        assert!(check_row(0, &[0.0, 0.0, 0.0]).is_err());
        assert!(check_row(7, &[mark(7), -1.0, -2.0]).is_err());
        assert!(check_row(7, &[mark(8), -1.0, -1.0]).is_err());
    }
}
