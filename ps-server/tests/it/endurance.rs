//! Nothing piles up, and nothing is left behind. `SPARSEWIRE_LONG_TESTS=1` runs the full counts.

use std::fs;
use std::os::unix::process::CommandExt;

use rustix::io::Errno;
use rustix::process::{Pid, Signal, test_kill_process_group};
use sparsewire::{Client, ErrorKind};

use crate::sparse::plain_sgd;
use crate::stage::{alone, cluster_of, count, own_host, spawn};
use crate::support::{Cluster, eventually, pull, scaled, sparsewire};

on_every_transport!(
    a_hundred_kills_and_restarts_leave_no_file_segment_or_process,
    memory_stays_flat_over_requests_with_dropped_handles_and_time_outs,
    memory_and_descriptors_stay_flat_over_connections,
);

/// What a process holds.
#[derive(Debug)]
struct Holdings {
    private_bytes: usize,
    threads: usize,
    descriptors: usize,
    shared_mappings: Vec<String>,
}

impl Holdings {
    fn of(pid: u32) -> Self {
        let read = |file| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
        let (status, maps) = (read("status"), read("maps"));
        let field = |name| -> usize {
            let rest = status.split_once(name).unwrap().1;
            rest.split_whitespace().next().unwrap().parse().unwrap()
        };
        let is_shared = |line: &&str| line.split(' ').nth(1).unwrap().ends_with('s');
        Self {
            private_bytes: field("RssAnon:") << 10,
            threads: field("Threads:"),
            descriptors: fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count(),
            shared_mappings: maps.lines().filter(is_shared).map(Into::into).collect(),
        }
    }

    /// Waits until the process holds no more than it did, give or take the allocator's slack.
    fn expect_no_more_in(&self, pid: u32, transport: &str) {
        const SLACK_BYTES: usize = 1 << 20;
        // Each thread keeps its completion queue, from its first RDMA connection on.
        let queues = if transport == "rdma" { 4 } else { 0 };
        let start = std::time::Instant::now();
        eventually(|| {
            let now = Self::of(pid);
            let is_flat = now.private_bytes <= self.private_bytes + SLACK_BYTES
                && now.threads <= self.threads
                && now.descriptors <= self.descriptors + queues
                && now.shared_mappings.len() <= self.shared_mappings.len() + queues;
            assert!(
                is_flat || start.elapsed().as_secs() < 30,
                "from {self:?}\nto {now:?}"
            );
            is_flat
        });
    }
}

/// Runs `body` alone, and without huge pages for it or its servers: the kernel may otherwise round
/// a few bytes up to 2 MiB at any moment.
fn on_small_pages(body: impl FnOnce()) {
    alone(&[], || {
        rustix::thread::disable_transparent_huge_pages(true).unwrap();
        body();
    });
}

/// Runs `cycle` to warm up, then eight times more, which must leave both sides holding no more.
fn expect_flat(cluster: &Cluster, mut cycle: impl FnMut()) {
    let pids = [std::process::id(), cluster.servers[0].0.id()];
    (0..2).for_each(|_| cycle());
    let before = pids.map(Holdings::of);
    (0..8).for_each(|_| cycle());
    for (before, pid) in before.iter().zip(pids) {
        before.expect_no_more_in(pid, &cluster.transport);
        let (from, to) = (before.private_bytes, Holdings::of(pid).private_bytes);
        println!("process {pid} went from {from} to {to} private bytes");
    }
}

#[test]
fn an_idle_connection_gives_its_buffers_back() {
    const DIM: usize = 1 << 16;
    let cluster = Cluster::start("shm", 1);
    let client = Client::connect(&cluster.config().mapped_reads(false)).unwrap();
    let table = client.sparse_table("t", DIM, &plain_sgd()).unwrap();
    let private_bytes = || Holdings::of(cluster.servers[0].0.id()).private_bytes;
    let (before, keys) = (private_bytes(), Vec::from_iter(0..160));
    table.push(&keys, &vec![1.0; keys.len() * DIM]).unwrap();
    assert!(private_bytes() > before + (32 << 20));
    eventually(|| private_bytes() < before + (8 << 20));
    assert_eq!(pull(&table, &[7]), [-1.0; DIM]);
}

fn a_hundred_kills_and_restarts_leave_no_file_segment_or_process(transport: &str) {
    on_small_pages(|| {
        let directory = tempfile::tempdir().unwrap();
        let serve = |address: &str| {
            let mut command = sparsewire();
            command.args(["serve", "--memory-limit", "4MiB", "--listen", address]);
            command
                .envs(["HOME", "TMPDIR", "XDG_RUNTIME_DIR"].map(|name| (name, directory.path())));
            command.current_dir(&directory).process_group(0);
            command
        };
        let mut cluster = cluster_of(transport, [serve(&own_host(1))]);
        let (mut client, mut before) = (cluster.client(), None);
        for _ in 0..scaled(transport, 100) {
            let table = client.sparse_table("t", 1, &plain_sgd()).unwrap();
            table.push(&[1], &[1.0]).unwrap();
            assert_eq!(pull(&table, &[1]), [-1.0]);
            before.get_or_insert_with(|| Holdings::of(std::process::id()));
            // Memory without a name goes with the last process that holds it.
            let shared = Holdings::of(cluster.servers[0].0.id()).shared_mappings;
            let is_nameless =
                |line: &String| line.contains(" /memfd:") || line.contains("infiniband");
            assert!(
                !shared.is_empty() && shared.iter().all(is_nameless),
                "{shared:#?}"
            );

            let _in_flight = table.push_async(&[2], &[1.0]).unwrap();
            let group = Pid::from_child(&cluster.servers[0].0);
            cluster.servers[0].kill();
            assert_eq!(test_kill_process_group(group), Err(Errno::SRCH));
            cluster.servers[0] = spawn(&mut serve(&cluster.addresses[0]));
            cluster.servers[0].expect_line("listening on ");
            client = client.reconnect().unwrap();
        }
        before
            .unwrap()
            .expect_no_more_in(std::process::id(), transport);
        assert_eq!(fs::read_dir(&directory).unwrap().count(), 0);
    });
}

fn memory_stays_flat_over_requests_with_dropped_handles_and_time_outs(transport: &str) {
    const BATCH: usize = 200;
    on_small_pages(|| {
        let cluster = Cluster::start(transport, 1);
        let config = cluster.config().mapped_reads(false);
        let client = Client::connect(&config).unwrap();
        let table = client.sparse_table("t", 4, &plain_sgd()).unwrap();
        let timeout_ms = if transport == "rdma" { 4000 } else { 200 };
        let timeout = std::time::Duration::from_millis(timeout_ms);
        let hasty = config.transport(cluster.transport_config().timeout(timeout));
        let mut opened = None;
        eventually(|| {
            opened = Client::connect(&hasty)
                .and_then(|client| client.open_table("t"))
                .ok();
            opened.is_some()
        });
        let (hasty, mut pushes) = (opened.unwrap(), 0);
        let requests = count(transport, 80_000, 10_000_000);
        expect_flat(&cluster, || {
            for _ in 0..(requests / 8).div_ceil(BATCH) {
                for _ in 0..BATCH / 4 {
                    drop(table.pull_async(&[1, 2]).unwrap());
                    drop(table.push_async(&[1], &[-1.0; 4]).unwrap());
                }
                let start = |_| {
                    (
                        table.pull_async(&[1]).unwrap(),
                        table.push_async(&[1], &[-1.0; 4]).unwrap(),
                    )
                };
                for (pull, push) in Vec::from_iter((0..BATCH / 4).map(start)) {
                    pull.wait(&mut [0.0; 4]).and(push.wait()).unwrap();
                }
                pushes += BATCH / 2;
            }
            cluster.servers[0].stop();
            let start = |_| hasty.pull_async(&[1; 256]).unwrap();
            for pull in Vec::from_iter((0..BATCH).map(start)) {
                assert_eq!(
                    pull.wait(&mut [0.0; 1024]).unwrap_err().kind(),
                    ErrorKind::TimedOut
                );
            }
            cluster.servers[0].signal(Signal::CONT);
            eventually(|| hasty.pull(&[1], &mut [0.0; 4]).is_ok());
        });
        assert_eq!(pull(&table, &[1]), [pushes as f32; 4]);
        assert!(client.stats().requests >= requests as u64);
    });
}

fn memory_and_descriptors_stay_flat_over_connections(transport: &str) {
    on_small_pages(|| {
        let cluster = Cluster::start(transport, 1);
        let observer = cluster.client();
        let table = observer.sparse_table("t", 1, &plain_sgd()).unwrap();
        let mut visits = 0;
        expect_flat(&cluster, || {
            for _ in 0..count(transport, 160, 10_000).div_ceil(8) {
                let client = cluster.client();
                let table = client.open_table("t").unwrap();
                table.push(&[1], &[-1.0]).unwrap();
                visits += 1;
                assert_eq!(pull(&table, &[1]), [visits as f32]);
                if visits % 4 == 0 {
                    client.abort();
                }
            }
            eventually(|| observer.server_stats().unwrap()[0].connections[transport] == 1);
        });
        eventually(|| observer.server_stats().unwrap()[0].clients == 1);
        assert_eq!(pull(&table, &[1]), [visits as f32]);
    });
}
