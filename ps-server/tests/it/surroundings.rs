//! Containers, few descriptors, and what a client can do with the memory that it is shown.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, OwnedFd};
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::fs::{FallocateFlags, fallocate, fstat, ftruncate};
use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap, mprotect, munmap};
use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};
use serde_json::{Value, json};
use sparsewire::optim::{Registry, Step, UpdateRule};
use sparsewire::{Client, ErrorKind, Optimizer, TableOptions, transport};
use sparsewire_server::{Server, ServerConfig};

use crate::sparse::plain_sgd;
use crate::stage::{again, alone, cluster_of, expect_pass, spawn, train_exactly};
use crate::support::{Cluster, child_role, eventually, pull, serve, sparsewire};

fn with_small_dev_shm(transport: &str) {
    const WORKERS: u32 = 8;
    if let Some((role, config)) = child_role()
        && let Ok(rank) = role.parse()
    {
        return train_exactly(&Client::connect(&config.rank(rank)).unwrap(), 5, 1024);
    }
    let mount = r#"mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$0" "$@""#;
    alone(
        &["unshare", "--map-root-user", "--mount", "sh", "-c", mount],
        || {
            let cluster = Cluster::for_workers(transport, 2, WORKERS);
            let client = cluster.client();
            let large = client
                .bounded_table("large", 20_000, 1024, &plain_sgd())
                .unwrap();
            let workers =
                Vec::from_iter((0..WORKERS).map(|rank| cluster.spawn_child(&rank.to_string())));
            workers.into_iter().for_each(expect_pass);
            assert!(
                large
                    .stats()
                    .unwrap()
                    .iter()
                    .map(|share| share.bytes)
                    .sum::<u64>()
                    > 64 << 20
            );
            let space = rustix::fs::statvfs("/dev/shm").unwrap();
            assert_eq!(
                [space.f_blocks, space.f_bfree].map(|n| n * space.f_frsize),
                [64 << 20; 2]
            );
        },
    );
}

#[test]
#[ignore = "needs root or user namespaces"]
fn needs_root_eight_workers_and_two_servers_run_with_a_64_mb_dev_shm_over_shm() {
    with_small_dev_shm("shm");
}

#[test]
#[ignore = "needs root or user namespaces"]
fn needs_root_eight_workers_and_two_servers_run_with_a_64_mb_dev_shm_over_tcp() {
    with_small_dev_shm("tcp");
}

#[test]
#[ignore = "needs root or user namespaces"]
fn needs_root_a_client_in_other_namespaces_gets_shm_and_mapped_reads_through_a_path() {
    if let Some((address, config)) = child_role() {
        assert_eq!(std::process::id(), 1);
        let client = Client::connect(&config.servers([&address])).unwrap();
        let table = client.sparse_table("t", 1, &plain_sgd()).unwrap();
        table.push(&[7], &[-1.0]).unwrap();
        assert_eq!(pull(&table, &[7]), [1.0]);
        assert_eq!(client.transports(), ["shm"]);
        assert_eq!(
            (client.stats().mapped_reads, client.stats().mapped_fallbacks),
            (1, 0)
        );
        println!("reading");
        eventually(|| {
            table.pull(&[7], &mut [0.0]).is_err_and(|error| {
                error.kind() == ErrorKind::Disconnected && error.to_string().contains(&address)
            })
        });
        return;
    }
    let directory = tempfile::tempdir().unwrap();
    let (mut server, address) = serve(&format!("unix:{}/socket", directory.path().display()), &[]);
    let unshare = [
        "unshare",
        "--map-root-user",
        "--pid",
        "--net",
        "--ipc",
        "--kill-child",
    ];
    let mut client = spawn(&mut again(&unshare, &address));
    client.expect_line("reading");
    server.kill();
    expect_pass(client);
}

/// An update rule that calls a function in place of updating.
struct Calls<F>(F);

impl<F: Fn() + Send + Sync> UpdateRule for Calls<F> {
    fn state_len(&self, _dim: usize) -> usize {
        0
    }

    fn update(&self, _: &Step, _: &mut [f32], _: &mut [f32], _: &[f32]) {
        self.0();
    }
}

/// A server on which the optimizer named "calls" runs `hook` while it holds a row.
pub fn calling(hook: impl Fn() + Send + Sync + 'static) -> ServerConfig {
    let (mut registry, rule) = (Registry::default(), Arc::new(Calls(hook)));
    registry.register_rule("calls", move |_| Ok(rule.clone()));
    ServerConfig::default().registry(registry).threads(2)
}

#[test]
fn a_server_killed_while_it_holds_a_rows_lock_fails_mapped_readers_by_name() {
    if child_role().is_some() {
        let linger = || std::thread::sleep(crate::support::PATIENCE);
        let hold = move || {
            println!("holding");
            linger();
        };
        let server = Server::start(&calling(hold)).unwrap();
        println!("listening on {}", server.address());
        return linger();
    }
    let mut cluster = cluster_of("shm", [again(&[], "server")]);
    let options = TableOptions::new(Optimizer::custom("calls"));
    let clients = [cluster.client(), cluster.client()];
    let [writer, reader] = clients
        .each_ref()
        .map(|client| client.sparse_table("t", 1, &options).unwrap());
    writer.assign(&[1], &[1.0]).unwrap();
    assert_eq!(pull(&reader, &[1]), [1.0]);
    // Not a second row of "t": by the table's random seed, it could be under the same lock.
    let other = clients[1].sparse_table("other", 1, &options).unwrap();
    other.assign(&[2], &[2.0]).unwrap();
    assert_eq!(pull(&other, &[2]), [2.0]);
    let push = writer.push_async(&[1], &[1.0]).unwrap();
    cluster.servers[0].expect_line("holding");
    assert_eq!(pull(&other, &[2]), [2.0], "other rows can still be read");

    let waiting = std::thread::scope(|scope| {
        let waiting = scope.spawn(|| reader.pull(&[1], &mut [0.0]));
        eventually(|| clients[1].stats().mapped_fallbacks == 1);
        cluster.servers[0].kill();
        let killed = Instant::now();
        let result = waiting.join().unwrap();
        assert!(killed.elapsed() < Duration::from_secs(2));
        result
    });
    for result in [
        waiting,
        push.wait(),
        reader.pull(&[1], &mut [0.0]),
        other.pull(&[2], &mut [0.0]),
    ] {
        let error = result.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Disconnected, "{error}");
        assert!(error.to_string().contains(&cluster.addresses[0]), "{error}");
    }
}

/// Asks for table "t"'s memory, as a client does.
fn descriptors_of_rows(cluster: &Cluster) -> Vec<OwnedFd> {
    let mut channel =
        transport::connect(&cluster.addresses[0], &cluster.transport_config()).unwrap();
    let mut seq = 0u64;
    let mut ask = |message: Value| -> Value {
        seq += 1;
        crate::support::ask(&mut channel, seq, &message)
    };
    let welcome = ask(json!({"op": "hello", "version": 2, "client": 7}));
    ask(json!({"op": "join", "place": welcome["place"]}));
    let opened = ask(json!({"op": "open", "name": "t"}));
    let mapping = ask(json!({"op": "map", "table": opened["table"], "from": 0}));
    channel
        .take_fds(mapping["segments"].as_array().unwrap().len())
        .unwrap()
}

#[test]
fn a_client_cannot_write_to_or_resize_the_memory_that_it_is_given() {
    let cluster = Cluster::start("shm", 1);
    let table = cluster
        .client()
        .bounded_table("t", 5000, 1024, &plain_sgd())
        .unwrap();
    table.assign(&[1], &[3.0; 1024]).unwrap();
    let mut files = descriptors_of_rows(&cluster);
    assert!(files.len() > 1, "a later segment is among them");
    let reopen = |file: &OwnedFd| {
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        std::fs::File::options()
            .read(true)
            .write(true)
            .open(path)
            .ok()
    };
    files.extend(Vec::from_iter(
        files.iter().filter_map(reopen).map(OwnedFd::from),
    ));
    for file in &files {
        let (len, page) = (
            fstat(file).unwrap().st_size as u64,
            rustix::param::page_size(),
        );
        rustix::io::pwrite(file, b"x", 0).unwrap_err();
        ftruncate(file, 0).unwrap_err();
        ftruncate(file, 2 * len).unwrap_err();
        fallocate(
            file,
            FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
            0,
            len,
        )
        .unwrap_err();
        // SAFETY: the kernel chooses where these mappings go, and nothing here touches them.
        unsafe {
            let map = |access| {
                mmap(
                    std::ptr::null_mut(),
                    page,
                    access,
                    MapFlags::SHARED,
                    file,
                    0,
                )
            };
            map(ProtFlags::READ | ProtFlags::WRITE).unwrap_err();
            let view = map(ProtFlags::READ).unwrap();
            mprotect(view, page, MprotectFlags::READ | MprotectFlags::WRITE).unwrap_err();
            munmap(view, page).unwrap();
        }
    }
    assert_eq!(pull(&table, &[1]), [3.0; 1024]);
}

fn serve_under(ulimit: &str, transport: &str) -> Cluster {
    let mut command = Command::new("sh");
    command.args(["-c", &format!(r#"ulimit {ulimit} && exec "$0" "$@""#)]);
    command
        .arg(sparsewire().get_program())
        .env("SPARSEWIRE_LOG", "error");
    command.args(["serve", "--threads", "1", "--listen", "127.0.0.1:0"]);
    cluster_of(transport, [command])
}

#[test]
fn serve_raises_its_soft_limit_on_descriptors() {
    let cluster = serve_under("-Sn 32", "shm");
    let clients = [(); 16].map(|()| cluster.client());
    assert_eq!(clients[0].server_stats().unwrap()[0].clients, 16);
}

#[test]
fn a_server_without_descriptors_refuses_newcomers_and_serves_the_rest() {
    for transport in ["tcp", "shm"] {
        let cluster = serve_under("-n 32", transport);
        let table = cluster.client().sparse_table("t", 1, &plain_sgd()).unwrap();
        let (mut clients, mut refusals) = (Vec::new(), 0);
        while refusals < 20 {
            match Client::connect(&cluster.config()) {
                Ok(client) => clients.push(client),
                Err(error) => {
                    assert_eq!(error.kind(), ErrorKind::Refused, "{error}");
                    assert!(error.to_string().contains("many open files"), "{error}");
                    refusals += 1;
                }
            }
            assert!(clients.len() < 32);
        }
        table.push(&[1], &[-1.0]).unwrap();
        assert_eq!(pull(&table, &[1]), [1.0]);
        clients.clear();
        eventually(|| Client::connect(&cluster.config()).is_ok());
    }
}

#[test]
fn a_table_that_cannot_grow_for_want_of_descriptors_says_so_and_grows_later() {
    const ROWS: u64 = 8192;
    let cluster = Cluster::start("tcp", 1);
    let client = cluster.client();
    let table = client.sparse_table("t", 1024, &plain_sgd()).unwrap();
    table.assign(&[0], &[1.0; 1024]).unwrap();
    let server = Some(Pid::from_child(&cluster.servers[0].0));
    let none = Rlimit {
        current: Some(0),
        ..getrlimit(Resource::Nofile)
    };
    let plenty = prlimit(server, Resource::Nofile, none).unwrap();

    let (keys, rows) = (Vec::from_iter(0..ROWS), vec![2.0; ROWS as usize * 1024]);
    let sparse = table.assign(&keys, &rows).unwrap_err();
    let bounded = client.bounded_table("b", ROWS, 1024, &plain_sgd());
    for error in [sparse, bounded.unwrap_err()] {
        assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
        assert!(error.to_string().contains("many open files"), "{error}");
    }
    assert_eq!(pull(&table, &[0]), [1.0; 1024]);

    prlimit(server, Resource::Nofile, plenty).unwrap();
    table.assign(&keys, &rows).unwrap();
    assert_eq!(pull(&table, &[0, ROWS - 1]), [2.0; 2048]);
}
