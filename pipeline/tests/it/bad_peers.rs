//! A host goes on serving whatever its peers send.

use sparsewire_pipeline::{ErrorKind::*, FOREVER, Queue, Stage};
use sparsewire_transport::{Channel, connect};

use crate::support::*;

const HELLO: u8 = 1;
const FAILED: u8 = 17;
const POP: u8 = 33;
const KILL: u8 = 37;

fn header(op: u8, request: u64, args: [u64; 4]) -> Vec<u8> {
    [op.into(), request, 0]
        .into_iter()
        .chain(args)
        .flat_map(u64::to_le_bytes)
        .collect()
}

/// A connection that has said hello to a queue (1) or a stage (2).
fn greeted(address: &str, kind: u64, client: u64) -> Channel {
    let mut channel = connect(address, &config("shm")).unwrap();
    channel
        .send(&header(HELLO, 0, [1, kind, client, 1]))
        .unwrap();
    assert_ne!(channel.recv().unwrap()[0], FAILED);
    channel
}

#[test]
fn nonsense_ends_the_connection_and_counts_as_a_death() {
    let host = host(Queue::builder(1), "shm");
    let mut channel = greeted(host.address().unwrap(), 1, 5);
    channel.send(b"nonsense").unwrap();
    assert_fails(host.pop(FOREVER), PeerDied, "malformed");
    assert!(channel.recv().is_err());
    push(&join(&host, "shm"), [1]);
    assert_eq!(pop(&host), Some(1));
}

#[test]
fn a_peer_that_pops_and_never_reads_holds_one_item() {
    let host = host(Queue::builder(50), "shm");
    push(&host, 0..50);
    let mut channel = greeted(host.address().unwrap(), 1, 5);
    for request in 1..1000 {
        channel
            .send(&header(POP, request, [u64::MAX, 0, 0, 0]))
            .unwrap();
    }
    eventually(|| host.status().unwrap().size == 49);
    drop(channel);
    host.close().unwrap();
    let mut left = drain(&host);
    left.sort_unstable();
    assert!(left.into_iter().eq(0..50));
}

#[test]
fn random_requests_break_neither_a_queue_nor_a_stage() {
    let queue = host(Queue::builder(2).multi_consumer(true), "shm");
    let stage = Stage::builder()
        .fan_in(1000)
        .listen("127.0.0.1:0", &config("shm"))
        .unwrap();
    stage.ready().unwrap();
    let mut rng = fastrand::Rng::with_seed(3);
    let ops = (2..5)
        .chain(16..20)
        .chain(32..44)
        .chain(64..67)
        .chain(96..101);
    let ops: Vec<u8> = ops.filter(|&op| op != KILL).collect();
    for (address, kind) in [(queue.address().unwrap(), 1), (stage.address(), 2)] {
        let mut channels = [1, 1, 2].map(|client| greeted(address, kind, client));
        for _ in 0..20_000 {
            let args = [(); 4].map(|()| rng.choice([0, 1, 2, 3, u64::MAX]).unwrap());
            let frame = header(*rng.choice(&ops).unwrap(), rng.u64(..3), args);
            rng.choice(&mut channels).unwrap().send(&frame).unwrap();
        }
        for mut channel in channels {
            // A second hello ends the connection, once the host has dealt with all the rest.
            channel.send(&header(HELLO, 0, [0; 4])).unwrap();
            let end = std::iter::repeat_with(|| channel.recv().err())
                .flatten()
                .next()
                .unwrap();
            assert_ne!(end.kind(), sparsewire_transport::ErrorKind::TimedOut);
        }
    }
    let client = join(&queue, "shm");
    client.reset(PATIENCE).unwrap();
    push(&client, [4]);
    let client =
        sparsewire_pipeline::StageClient::connect(stage.address(), &config("shm"), PATIENCE)
            .unwrap();
    client.send("x", 0, 0, &item(4), PATIENCE).unwrap();
    assert_eq!(stage.pop(0, PATIENCE).unwrap().unwrap().tensors, item(4));
}
