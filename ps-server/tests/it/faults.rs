//! Servers and clients that die, stop or lose their connections.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use rustix::process::Signal;
use sparsewire::{Client, ErrorKind, Table};

use crate::proxy::Proxy;
use crate::rounds::summing;
use crate::sparse::plain_sgd;
use crate::stage::own_host;
use crate::support::{Cluster, child_role, eventually, pull, scaled, serve};

on_every_transport!(
    a_killed_server_fails_pending_and_later_calls_by_name,
    a_stopped_server_times_out_and_its_late_reply_lands_nowhere,
    a_restarted_server_is_recognised,
    clients_killed_at_any_moment_leave_nothing_behind,
    acknowledged_pushes_are_exact_through_a_thousand_cuts,
    rounds_and_barriers_survive_cuts,
    an_idle_client_heals_by_itself_and_a_forgotten_one_never_replays,
    an_interrupt_ends_a_wait_and_closing_ends_another_threads,
);

const KEYS: [u64; 16] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15];

fn a_killed_server_fails_pending_and_later_calls_by_name(transport: &str) {
    let mut cluster = Cluster::for_workers(transport, 2, 2);
    let tables = [(); 2].map(|()| {
        cluster
            .client()
            .sparse_table("t", 1024, &plain_sgd())
            .unwrap()
    });
    let worker = cluster.worker(0);
    let pull = || tables[0].pull(&KEYS, &mut [0.0; 16 * 1024]);
    let push = || tables[1].push(&KEYS, &[1.0; 16 * 1024]);
    let calls: [&(dyn Fn() -> sparsewire::Result<()> + Sync); 3] =
        [&pull, &push, &|| worker.barrier()];
    let check = |error: sparsewire::Error, address: &str| {
        assert!(
            error.kind() == ErrorKind::Disconnected && error.to_string().contains(address),
            "{error:?}"
        );
    };
    std::thread::scope(|scope| {
        let busy = calls.map(|call| {
            scope.spawn(move || std::iter::repeat_with(call).find_map(Result::err).unwrap())
        });
        eventually(|| worker.server_stats().unwrap()[1].tables[0].updates > 10);
        cluster.servers[1].kill();
        let [puller, pusher, waiter] = busy;
        [puller, pusher, waiter]
            .into_iter()
            .for_each(|thread| check(thread.join().unwrap(), &cluster.addresses[1]));
    });
    for call in calls {
        check(call().unwrap_err(), &cluster.addresses[1]);
    }
}

fn a_stopped_server_times_out_and_its_late_reply_lands_nowhere(transport: &str) {
    let cluster = Cluster::start(transport, 1);
    let timeout = Duration::from_secs(if transport == "rdma" { 10 } else { 2 });
    let config = cluster
        .config()
        .transport(cluster.transport_config().timeout(timeout))
        .mapped_reads(false);
    let client = Client::connect(&config).unwrap();
    let table = client.sparse_table("t", 1, &plain_sgd()).unwrap();
    table.assign(&[1, 2], &[1.0, 2.0]).unwrap();

    cluster.servers[0].stop();
    let (start, mut row) = (Instant::now(), [0.0]);
    let error = table.pull(&[1], &mut row).unwrap_err();
    assert!(
        error.kind() == ErrorKind::TimedOut && error.to_string().contains(&cluster.addresses[0]),
        "{error:?}"
    );
    assert!(start.elapsed() >= timeout);
    let next = table.pull_async(&[2]).unwrap();
    cluster.servers[0].signal(Signal::CONT);
    next.wait(&mut row).unwrap();
    assert_eq!((row, client.stats().timeouts), ([2.0], 1));
}

fn a_restarted_server_is_recognised(transport: &str) {
    let mut cluster = Cluster::start(transport, 0);
    let host = own_host(if transport == "shm" { 3 } else { 4 });
    (cluster.servers, cluster.addresses) = (0..2).map(|_| serve(&host, &[])).unzip();
    let client = cluster.client();
    let table = client.sparse_table("t", 1, &plain_sgd()).unwrap();
    table.push(&KEYS, &[1.0; 16]).unwrap();
    pull(&table, &KEYS);
    cluster.servers[1].kill();
    assert_eq!(
        table.pull(&KEYS, &mut [0.0; 16]).unwrap_err().kind(),
        ErrorKind::Disconnected
    );
    cluster.servers[1] = serve(&cluster.addresses[1], &[]).0;
    for _ in 0..2 {
        assert_eq!(
            table.pull(&KEYS, &mut [0.0; 16]).unwrap_err().kind(),
            ErrorKind::ServerRestarted
        );
        assert_eq!(
            table.push(&KEYS, &[1.0; 16]).unwrap_err().kind(),
            ErrorKind::ServerRestarted
        );
    }

    // Not even a new client takes the half that is left for the table.
    let client = client.reconnect().unwrap();
    for _ in 0..2 {
        assert_eq!(
            client
                .sparse_table("t", 1, &plain_sgd())
                .unwrap_err()
                .kind(),
            ErrorKind::ServerRestarted
        );
    }
    client.drop_table("t").unwrap();
    client
        .sparse_table("t", 1, &plain_sgd())
        .unwrap()
        .push(&KEYS, &[1.0; 16])
        .unwrap();
}

fn clients_killed_at_any_moment_leave_nothing_behind(transport: &str) {
    const DIM: usize = 16_384;
    if let Some((_, config)) = child_role() {
        println!("connecting");
        let table = Client::connect(&config).unwrap().open_table("t").unwrap();
        loop {
            table.push(&KEYS, &vec![1.0; 16 * DIM]).unwrap();
        }
    }
    let cluster = Cluster::start(transport, 1);
    let client = cluster.client();
    let table = client.bounded_table("t", 16, DIM, &plain_sgd()).unwrap();
    let (descriptors, mut rng) = (
        cluster.servers[0].descriptors(),
        fastrand::Rng::with_seed(1),
    );
    for _ in 0..scaled(transport, 60).max(4) {
        let mut victim = cluster.spawn_child("victim");
        victim.expect_line("connecting");
        // From inside the handshake to well into the pushes.
        std::thread::sleep(
            Duration::from_micros(1 << rng.u32(4..17)) * if transport == "rdma" { 50 } else { 1 },
        );
        victim.kill();
        table.push(&KEYS, &vec![1.0; 16 * DIM]).unwrap();
    }
    eventually(|| client.server_stats().unwrap()[0].clients == 1);
    // A server thread keeps its completion queue after its last RDMA client.
    eventually(|| {
        cluster.servers[0].descriptors() <= descriptors + if transport == "rdma" { 4 } else { 0 }
    });
    let rows = pull(&table, &KEYS);
    assert!(
        rows.iter().all(|value| *value == rows[0]),
        "only whole pushes were applied"
    );
}

/// Cuts connections at random moments, `cuts` times, while `work` runs until it is told to end.
fn with_cuts<T: Send>(
    proxies: &[Proxy],
    cuts: usize,
    clients: &[Client],
    work: impl FnOnce(&AtomicBool) -> T + Send,
) -> T {
    let (done, mut rng) = (AtomicBool::new(false), fastrand::Rng::with_seed(7));
    let reconnects = || {
        clients
            .iter()
            .map(|client| client.stats().reconnects)
            .sum::<u64>()
    };
    std::thread::scope(|scope| {
        let worker = scope.spawn(|| work(&done));
        for cut in 0..cuts {
            let before = reconnects();
            let proxy = rng.choice(proxies).unwrap();
            std::thread::sleep(Duration::from_micros(rng.u64(0..1500)));
            proxy.cut();
            // Some cuts fall into the handshake that follows the last.
            if cut % 8 == 0 {
                std::thread::sleep(Duration::from_micros(rng.u64(0..1000)));
                proxy.cut();
            }
            eventually(|| reconnects() > before || worker.is_finished());
        }
        done.store(true, SeqCst);
        worker.join().unwrap()
    })
}

fn proxies(cluster: &Cluster) -> Vec<Proxy> {
    cluster
        .addresses
        .iter()
        .map(|address| Proxy::start(address))
        .collect()
}

fn through(proxies: &[Proxy], cluster: &Cluster) -> sparsewire::ClientConfig {
    cluster
        .config()
        .servers(proxies.iter().map(|proxy| &proxy.address))
}

fn acknowledged_pushes_are_exact_through_a_thousand_cuts(transport: &str) {
    let cluster = Cluster::start(transport, 2);
    let (proxies, cuts) = (proxies(&cluster), scaled(transport, 1000));
    let clients = [Client::connect(&through(&proxies, &cluster)).unwrap()];
    let table = clients[0].sparse_table("t", 100, &plain_sgd()).unwrap();
    let pushes = with_cuts(&proxies, cuts, &clients, |done| {
        let mut pushes = 0;
        while !done.load(SeqCst) {
            let pending = [(); 4].map(|()| table.push_async(&KEYS, &[-1.0; 1600]).unwrap());
            clients[0].advance_step(4).unwrap();
            pending.into_iter().for_each(|push| push.wait().unwrap());
            pushes += 4;
            assert_eq!(pull(&table, &KEYS), [pushes as f32; 1600]);
        }
        pushes
    });
    assert!(clients[0].stats().reconnects >= cuts as u64);
    assert!(
        clients[0]
            .server_stats()
            .unwrap()
            .iter()
            .all(|server| server.step == pushes)
    );
}

fn rounds_and_barriers_survive_cuts(transport: &str) {
    let cluster = Cluster::for_workers(transport, 2, 2);
    let proxies = [proxies(&cluster), proxies(&cluster)];
    let clients = [0, 1]
        .map(|rank| Client::connect(&through(&proxies[rank], &cluster).rank(rank as u32)).unwrap());
    let proxies: Vec<Proxy> = proxies.into_iter().flatten().collect();
    let train = |client: &Client, table: Table, done: &AtomicBool| {
        // Key 99 counts the votes to stop, so that both workers stop at one round.
        for round in 1.. {
            let vote = if done.load(SeqCst) { 1.0 } else { 0.0 };
            table
                .push(&[1, 2, 3, 99], &[-1.0, -1.0, -1.0, vote])
                .unwrap();
            let rows = pull(&table, &[1, 2, 3, 99]);
            assert_eq!(rows[..3], [2.0 * round as f32; 3]);
            client.barrier().unwrap();
            if rows[3] != 0.0 {
                return;
            }
        }
    };
    let tables = clients
        .each_ref()
        .map(|client| client.sparse_table("t", 1, &summing()).unwrap());
    with_cuts(&proxies, scaled(transport, 300), &clients, |done| {
        std::thread::scope(|scope| {
            clients
                .iter()
                .zip(tables)
                .for_each(|(client, table)| _ = scope.spawn(|| train(client, table, done)))
        });
    });
}

fn an_idle_client_heals_by_itself_and_a_forgotten_one_never_replays(transport: &str) {
    let cluster = Cluster::start(transport, 1);
    let (proxies, observer) = (proxies(&cluster), cluster.client());
    let client = Client::connect(&through(&proxies, &cluster)).unwrap();
    let table = client.sparse_table("t", 1, &plain_sgd()).unwrap();
    proxies[0].cut();
    eventually(|| client.stats().reconnects == 1);

    proxies[0].switches.refusing.store(true, SeqCst);
    proxies[0].cut();
    eventually(|| observer.server_stats().unwrap()[0].clients == 1);
    assert_eq!(
        table.push(&[1], &[1.0]).unwrap_err().kind(),
        ErrorKind::Disconnected
    );
    proxies[0].switches.refusing.store(false, SeqCst);
    assert_eq!(
        table.push(&[1], &[1.0]).unwrap_err().kind(),
        ErrorKind::OutcomeUnknown
    );
    assert_eq!(
        pull(&client.reconnect().unwrap().open_table("t").unwrap(), &[1]),
        [0.0]
    );
}

fn an_interrupt_ends_a_wait_and_closing_ends_another_threads(transport: &str) {
    let cluster = Cluster::for_workers(transport, 1, 2);
    let pending = Arc::new(AtomicBool::new(true));
    let theirs = pending.clone();
    let config = cluster.config().rank(0).interrupt(move || {
        std::thread::current().name() == Some("impatient") && theirs.swap(false, SeqCst)
    });
    let client = Client::connect(&config).unwrap();
    let table = client.sparse_table("t", 1, &summing()).unwrap();
    table.push(&[1], &[1.0]).unwrap();
    std::thread::scope(|scope| {
        let patient = scope.spawn(|| table.pull(&[1], &mut [0.0]));
        let impatient = std::thread::Builder::new()
            .name("impatient".into())
            .spawn_scoped(scope, || client.barrier());
        assert_eq!(
            impatient.unwrap().join().unwrap().unwrap_err().kind(),
            ErrorKind::Interrupted
        );
        assert!(!pending.load(SeqCst) && !patient.is_finished());
        client.close().unwrap();
        assert_eq!(
            patient.join().unwrap().unwrap_err().kind(),
            ErrorKind::Closed
        );
    });
    assert_eq!(
        table.pull(&[], &mut []).unwrap_err().kind(),
        ErrorKind::Closed
    );
}
