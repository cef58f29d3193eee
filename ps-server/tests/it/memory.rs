//! What requests can make a server hold beside its tables.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rustix::process::{Pid, Resource, Rlimit, prlimit};
use sparsewire::{Bags, ErrorKind, Init, Pooling, transport};

use crate::proxy::Proxy;
use crate::sparse::plain_sgd;
use crate::support::{Cluster, assert_error, eventually, pull, random_values, scaled};

on_every_transport!(
    small_requests_for_many_rows_take_little_memory,
    a_lookup_of_more_bags_than_a_reply_holds_is_whole,
    long_requests_from_many_clients_take_turns,
);

const MIB: usize = 1 << 20;
const WIDE: usize = 65_536;

fn small_server(transport: &str) -> Cluster {
    Cluster::with_args(transport, 1, &["--memory-limit", "64MiB"])
}

fn peak_bytes(cluster: &Cluster) -> usize {
    cluster.servers[0].status_bytes("VmHWM")
}

fn small_requests_for_many_rows_take_little_memory(transport: &str) {
    let cluster = small_server(transport);
    let client = sparsewire::Client::connect(&cluster.config().mapped_reads(false)).unwrap();
    let ones = plain_sgd().init(Init::constant(1.0));
    let table = client.sparse_table("t", WIDE, &ones).unwrap();
    let (keys, before) = (Vec::from_iter(0..300), peak_bytes(&cluster));

    let (one_bag, mut sum) = (Bags::new(&[0], Pooling::Sum), vec![0.0; WIDE]);
    table.lookup(&keys, one_bag, &mut sum).unwrap();
    assert!(sum.iter().all(|&value| value == 300.0));
    let pairs = Vec::from_iter((0..300).step_by(2));
    let mut sums = vec![0.0; pairs.len() * WIDE];
    table
        .lookup(&keys, Bags::new(&pairs, Pooling::Sum), &mut sums)
        .unwrap();
    assert!(sums.iter().all(|&value| value == 2.0));
    let refused = table.push_pooled(&keys, one_bag, &sum).unwrap_err();
    assert_error(refused, ErrorKind::OutOfMemory, &["--memory-limit"]);
    let refused = table.push(&keys, &vec![0.0; 300 * WIDE]).unwrap_err();
    assert_eq!(refused.keys(), keys);
    assert_error(refused, ErrorKind::OutOfMemory, &["--memory-limit"]);

    // The rows of those keys are 75 MiB.
    assert!(peak_bytes(&cluster) - before < 32 * MIB);
}

fn a_lookup_of_more_bags_than_a_reply_holds_is_whole(transport: &str) {
    const DIM: usize = 4096;
    let cluster = Cluster::start(transport, 2);
    let client = sparsewire::Client::connect(&cluster.config().mapped_reads(false)).unwrap();
    let table = client
        .sparse_table("t", DIM, &plain_sgd().init(Init::normal(0.0, 1.0, 1)))
        .unwrap();
    let mut rng = fastrand::Rng::with_seed(3);
    let (mut keys, mut offsets) = (Vec::new(), Vec::new());
    for bag in 0..300 {
        offsets.push(keys.len());
        // One whole piece has only empty bags.
        let len = if (60..130).contains(&bag) {
            0
        } else {
            rng.usize(..4)
        };
        keys.extend((0..len).map(|_| rng.u64(..50)));
    }
    let weights = random_values(&mut rng, keys.len());
    for pooling in [Pooling::Mean, Pooling::Max] {
        let (mut whole, mut one) = (vec![0.0; 300 * DIM], vec![0.0; DIM]);
        table
            .lookup(
                &keys,
                Bags::new(&offsets, pooling).weights(&weights),
                &mut whole,
            )
            .unwrap();
        for (bag, got) in whole
            .chunks(DIM)
            .enumerate()
            .step_by(if transport == "rdma" { 31 } else { 1 })
        {
            let range = offsets[bag]..*offsets.get(bag + 1).unwrap_or(&keys.len());
            let alone = Bags::new(&[0], pooling).weights(&weights[range.clone()]);
            table.lookup(&keys[range], alone, &mut one).unwrap();
            assert!(got == one, "bag {bag}");
        }
    }
}

fn long_requests_from_many_clients_take_turns(transport: &str) {
    const ROWS: usize = 32;
    let (cluster, clients) = (small_server(transport), scaled(transport, 24).max(4));
    let table = cluster
        .client()
        .bounded_table("t", ROWS as u64, WIDE, &plain_sgd())
        .unwrap();
    let (keys, grads) = (Vec::from_iter(0..ROWS as u64), vec![-1.0; ROWS * WIDE]);
    let tables = Vec::from_iter((0..clients).map(|_| cluster.client().open_table("t").unwrap()));
    let before = peak_bytes(&cluster);
    std::thread::scope(|scope| {
        for table in &tables {
            scope.spawn(|| (0..2).for_each(|_| table.push(&keys, &grads).unwrap()));
        }
    });
    assert!(
        pull(&table, &keys)
            .iter()
            .all(|&value| value == 2.0 * clients as f32)
    );
    // Each request is 8 MiB. The budget is 16 MiB, and each connection has its rings.
    let grown = peak_bytes(&cluster) - before;
    assert!(grown < (56 + 2 * clients) * MIB, "{} MiB", grown / MIB);
}

#[test]
fn a_client_that_stops_in_a_long_request_loses_its_turn() {
    let cluster = small_server("tcp");
    let table = cluster
        .client()
        .bounded_table("t", 16, WIDE, &plain_sgd())
        .unwrap();
    let proxy = Proxy::start(&cluster.addresses[0]);
    proxy.switches.allowance.store(24 * MIB, SeqCst);
    let mut stuck = transport::connect(&proxy.address, &cluster.transport_config()).unwrap();
    let before = cluster.servers[0].resident_bytes();
    stuck.post(&[&vec![0; 60 * MIB]]).unwrap();
    eventually(|| {
        stuck.try_recv().unwrap();
        std::thread::sleep(Duration::from_millis(5));
        cluster.servers[0].resident_bytes() > before + 20 * MIB
    });
    let keys = Vec::from_iter(0..16);
    table.push(&keys, &vec![-1.0; 16 * WIDE]).unwrap();
    assert_eq!(pull(&table, &[3])[0], 1.0);
    let connections = &cluster.client().server_stats().unwrap()[0].connections;
    assert_eq!(connections["tcp"], 2, "the one that stopped is gone");
    proxy.switches.allowance.store(0, SeqCst);
    let end = stuck.recv().map(drop).unwrap_err();
    assert_ne!(
        end.kind(),
        transport::ErrorKind::Closed,
        "a client would not resume"
    );
}

#[test]
fn memory_that_the_system_refuses_is_an_error_and_no_abort() {
    let cluster = Cluster::with_args("tcp", 1, &["--threads", "1"]);
    let table = cluster
        .client()
        .sparse_table("t", WIDE, &plain_sgd())
        .unwrap();
    let server = &cluster.servers[0];
    let limit = Rlimit {
        current: Some((server.status_bytes("VmSize") + 128 * MIB) as u64),
        maximum: None,
    };
    prlimit(Some(Pid::from_child(&server.0)), Resource::As, limit).unwrap();
    // A push of 256 KiB, whose gradients by key take 750 MiB.
    let (keys, one_bag) = (Vec::from_iter(0..3000), Bags::new(&[0], Pooling::Sum));
    let refused = table
        .push_pooled(&keys, one_bag, &vec![1.0; WIDE])
        .unwrap_err();
    assert_error(refused, ErrorKind::OutOfMemory, &["the system refuses"]);
    table.push(&[1], &vec![1.0; WIDE]).unwrap();
}
