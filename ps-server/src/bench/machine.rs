//! The host: its description, its cores, and what processes use of them.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Resource, getrlimit, setrlimit};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde_json::{Value, json};

/// What a reader needs to know about the host to judge a figure.
pub(crate) fn describe() -> Value {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = cpuinfo
        .lines()
        .find_map(|line| Some(line.strip_prefix("model name")?.split_once(':')?.1.trim()));
    let system = rustix::system::uname();
    json!({
        "cpu": model.unwrap_or(std::env::consts::ARCH),
        "cores": std::thread::available_parallelism().map_or(1, usize::from),
        "arch": std::env::consts::ARCH,
        "kernel": system.release().to_string_lossy(),
        "version": env!("CARGO_PKG_VERSION"),
        "debug_build": cfg!(debug_assertions),
    })
}

/// The cost of reading the clock, which every sample includes once.
pub(super) fn clock_cost_ns() -> u64 {
    const READINGS: u32 = 200;
    let batch = |_| {
        let start = Instant::now();
        (0..READINGS).for_each(|_| _ = std::hint::black_box(Instant::now()));
        start.elapsed() / READINGS
    };
    (0..10).map(batch).min().unwrap_or_default().as_nanos() as u64
}

/// Fails unless this process may run on each of `cpus`.
pub(crate) fn check_cpus(cpus: &[usize]) -> Result<()> {
    if cpus.is_empty() {
        return Ok(());
    }
    let set = sched_getaffinity(None).context("cannot list this process's cores")?;
    let allowed: Vec<_> = (0..CpuSet::MAX_CPU)
        .filter(|&cpu| set.is_set(cpu))
        .collect();
    for cpu in cpus {
        ensure!(
            allowed.contains(cpu),
            "cannot pin to core {cpu}: this process may use {allowed:?}"
        );
    }
    Ok(())
}

/// Pins a thread, by default the caller, to the `nth` of `cpus`, going round. Without any it stays free.
pub(super) fn pin(thread: Option<Pid>, cpus: &[usize], nth: usize) -> Result<()> {
    let Some(&cpu) = cpus.iter().cycle().nth(nth) else {
        return Ok(());
    };
    let mut set = CpuSet::new();
    set.set(cpu);
    sched_setaffinity(thread, &set).with_context(|| format!("cannot pin to core {cpu}"))
}

/// The threads of this process whose names start with `prefix`.
pub(super) fn threads_named(prefix: &str) -> Vec<Pid> {
    let tasks = fs::read_dir("/proc/self/task")
        .into_iter()
        .flatten()
        .flatten();
    tasks
        .filter(|task| {
            fs::read_to_string(task.path().join("comm")).is_ok_and(|name| name.starts_with(prefix))
        })
        .filter_map(|task| Pid::from_raw(task.file_name().to_str()?.parse().ok()?))
        .collect()
}

/// The CPU time of this process.
pub(super) fn own_cpu_time() -> Duration {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime);
    time.try_into().unwrap_or_default()
}

/// The CPU time of another process's living threads, if the kernel tells.
pub(super) fn cpu_time(pid: u32) -> Option<Duration> {
    let tasks = fs::read_dir(format!("/proc/{pid}/task")).ok()?.flatten();
    let times = tasks.filter_map(|task| {
        let figures = fs::read_to_string(task.path().join("schedstat")).ok()?;
        figures
            .split(' ')
            .next()?
            .parse()
            .ok()
            .map(Duration::from_nanos)
    });
    times.reduce(|sum, time| sum + time)
}

/// Raises the limit on open files as far as it goes, for runs with hundreds of clients.
pub(super) fn allow_many_descriptors() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    // If the old limit turns out too low, connecting says so.
    _ = setrlimit(Resource::Nofile, limit);
}
