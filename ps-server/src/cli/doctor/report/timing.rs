//! What is timed between two hosts: messages to an echo, and pulls and pushes to a server.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use sparsewire::{Client, ClientConfig, Error, ErrorKind, Optimizer, Result, TableOptions};
use sparsewire_transport::{self as transport, Channel, Config, Listener};

use super::Target;

pub(super) const PING_BYTES: usize = 8;
pub(super) const STREAM_BYTES: usize = 64 << 10;
const KEYS: u64 = 1024;
const DIM: usize = 32;
/// A measurement ends after this time or so many samples, so that hundreds of hosts take minutes.
const TIME: Duration = Duration::from_millis(100);
const SAMPLES: usize = 5000;
const WARM_UPS: usize = 3;

/// Whole round trips.
#[derive(Serialize, Deserialize)]
struct Latency {
    samples: usize,
    p50_us: f64,
    p99_us: f64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Timings {
    ping_8_bytes: Latency,
    stream_64_kib_gbps: f64,
    pull_1_key: Latency,
    pull_1024_keys: Latency,
    push_1024_keys: Latency,
}

impl fmt::Display for Timings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "ping {:.1} us, stream {:.2} Gb/s, {KEYS} keys: pull {:.0} us, push {:.0} us",
            self.ping_8_bytes.p50_us,
            self.stream_64_kib_gbps,
            self.pull_1024_keys.p50_us,
            self.push_1024_keys.p50_us
        )
    }
}

/// Sends pings back and drops all else, until it is dropped.
pub(super) struct Echo {
    pub address: String,
    is_stopped: Arc<AtomicBool>,
}

impl Echo {
    pub fn start(listen: &str, config: &Config) -> Result<Self> {
        let listener = Listener::bind(listen, config)?;
        let (address, is_stopped) = (
            listener.local_addr().to_owned(),
            Arc::<AtomicBool>::default(),
        );
        let (thread, stop) = (
            || std::thread::Builder::new().name("sw-echo".into()),
            is_stopped.clone(),
        );
        let answer = |mut channel: Channel| -> transport::Result<()> {
            loop {
                if channel.recv()?.len() == PING_BYTES {
                    channel.send(&[0; PING_BYTES])?;
                }
            }
        };
        let accept = move || {
            while !stop.load(SeqCst) {
                if let Ok(channel) = listener.accept(TIME) {
                    _ = thread().spawn(move || answer(channel));
                }
            }
        };
        let failed =
            |cause| Error::new(ErrorKind::Other, format!("cannot start a thread: {cause}"));
        thread().spawn(accept).map_err(failed)?;
        Ok(Self {
            address,
            is_stopped,
        })
    }
}

impl Drop for Echo {
    fn drop(&mut self) {
        self.is_stopped.store(true, SeqCst);
    }
}

fn sample(mut operation: impl FnMut() -> Result<()>) -> Result<Latency> {
    (0..WARM_UPS).try_for_each(|_| operation())?;
    let (start, mut times) = (Instant::now(), Vec::with_capacity(SAMPLES));
    while times.is_empty() || (times.len() < SAMPLES && start.elapsed() < TIME) {
        let before = Instant::now();
        operation()?;
        times.push(before.elapsed());
    }
    times.sort_unstable();
    let at = |percent: usize| times[times.len() * percent / 100].as_nanos() as f64 / 1e3;
    Ok(Latency {
        samples: times.len(),
        p50_us: at(50),
        p99_us: at(99),
    })
}

fn ping(channel: &mut Channel) -> Result<()> {
    channel.send(&[0; PING_BYTES])?;
    Ok(channel.recv().map(drop)?)
}

fn stream_gbps(channel: &mut Channel) -> Result<f64> {
    let (start, message, mut bytes) = (Instant::now(), vec![1; STREAM_BYTES], 0);
    while bytes == 0 || start.elapsed() < TIME {
        channel.send(&message)?;
        bytes += STREAM_BYTES;
    }
    ping(channel)?;
    Ok(bytes as f64 * 8.0 / start.elapsed().as_nanos() as f64)
}

/// `config` allows one transport. It fails if a row comes back wrong.
pub(super) fn measure(target: &Target, config: &Config) -> Result<Timings> {
    let mut channel = transport::connect(&target.echo, config)?;
    let ping_8_bytes = sample(|| ping(&mut channel)).map_err(|error| error.context("ping"))?;
    let stream_64_kib_gbps = stream_gbps(&mut channel).map_err(|error| error.context("stream"))?;
    channel.close()?;

    let config = ClientConfig::default().transport(config.clone());
    let client = Client::connect(&config.servers([&target.server]).mapped_reads(false))?;
    // A trial that failed may have left its table.
    let name = format!("trial-{:016x}", fastrand::u64(..));
    let table = client.sparse_table(&name, DIM, &TableOptions::new(Optimizer::sgd(1.0)))?;
    let keys = Vec::from_iter(0..KEYS);
    // Small whole numbers add up exactly.
    let grads = Vec::from_iter((0..keys.len() * DIM).map(|i| (i % 251) as f32));
    let mut rows = vec![f32::NAN; grads.len()];
    let push_1024_keys = sample(|| table.push(&keys, &grads))?;
    let pull_1_key = sample(|| table.pull(&keys[..1], &mut rows[..DIM]))?;
    let pull_1024_keys = sample(|| table.pull(&keys, &mut rows))?;
    let pushes = (WARM_UPS + push_1024_keys.samples) as f32;
    if let Some(at) = rows
        .iter()
        .zip(&grads)
        .position(|(row, grad)| *row != -grad * pushes)
    {
        return Err(Error::new(
            ErrorKind::Other,
            format!("the row of key {} came back wrong", at / DIM),
        ));
    }
    client.drop_table(&name)?;
    client.close()?;
    Ok(Timings {
        ping_8_bytes,
        stream_64_kib_gbps,
        pull_1_key,
        pull_1024_keys,
        push_1024_keys,
    })
}
