//! A client written from `docs/protocol.md` alone, and what the server does with a wrong one.

use serde_json::{Value, json};
use sparsewire::transport::{Channel, connect};

use crate::sparse::plain_sgd;
use crate::support::{Cluster, pull, scaled};

on_every_transport!(
    the_documented_bytes_push_and_pull,
    a_repeated_push_applies_once_and_the_old_connection_is_fenced,
    the_server_checks_what_a_client_should_have,
    a_client_that_never_reads_slows_no_one,
);

const DONE: u8 = 0x81;
const FAILED: u8 = 0x82;

struct Raw {
    channel: Channel,
    seq: u64,
}

/// A section's header, for epoch 1 and `f32` values.
fn head(table: u64, keys: u32, dim: u32, flags: u16) -> Vec<u8> {
    let counts = [1, keys, dim].map(u32::to_le_bytes).concat();
    [
        &table.to_le_bytes()[..],
        &counts,
        &flags.to_le_bytes(),
        &[1, 0],
    ]
    .concat()
}

pub fn section(table: u64, dim: u32, flags: u16, keys: &[u64], values: &[f32]) -> Vec<u8> {
    let mut bytes = head(table, keys.len() as u32, dim, flags);
    bytes.extend(keys.iter().flat_map(|key| key.to_le_bytes()));
    bytes.extend(values.iter().flat_map(|value| value.to_le_bytes()));
    bytes.resize(bytes.len().next_multiple_of(8), 0);
    bytes
}

impl Raw {
    /// Returns the client and the server's welcome.
    fn greet(cluster: &Cluster, resume: Value) -> (Self, Value) {
        let mut raw = Self {
            channel: connect(&cluster.addresses[0], &cluster.transport_config()).unwrap(),
            seq: 0,
        };
        let welcome =
            raw.control(json!({"op": "hello", "version": 2, "client": 77, "resume": resume}));
        (raw, welcome)
    }

    /// Joins a lone server that has a place already, and opens its table "t".
    fn join(cluster: &Cluster) -> (Self, Value, u64) {
        let (mut raw, welcome) = Self::greet(cluster, Value::Null);
        raw.control(json!({"op": "join", "place": welcome["place"]}));
        let table = raw.control(json!({"op": "open", "name": "t"}))["table"]
            .as_u64()
            .unwrap();
        (raw, welcome, table)
    }

    fn post(&mut self, op: u8, body: &[u8]) {
        let sections = u8::from(op != 1);
        self.channel
            .post(&[
                &[op, 0, sections, 0, 0, 0, 0, 0],
                &self.seq.to_le_bytes(),
                body,
            ])
            .unwrap();
        self.seq += 1;
    }

    fn call(&mut self, op: u8, body: &[u8]) -> (u8, Vec<u8>) {
        self.post(op, body);
        let reply = self.channel.recv().unwrap();
        assert_eq!(reply[8..16], (self.seq - 1).to_le_bytes());
        (reply[0], reply[16..].to_vec())
    }

    fn control(&mut self, message: Value) -> Value {
        let (op, body) = self.call(1, message.to_string().as_bytes());
        assert_eq!(op, DONE, "{}", String::from_utf8_lossy(&body));
        serde_json::from_slice(&body).unwrap()
    }

    fn refusal(&mut self, op: u8, body: &[u8]) -> Value {
        let (op, body) = self.call(op, body);
        assert_eq!(op, FAILED);
        serde_json::from_slice(&body).unwrap()
    }
}

fn the_documented_bytes_push_and_pull(transport: &str) {
    let cluster = Cluster::start(transport, 1);
    let options = sparsewire::TableOptions::new(sparsewire::Optimizer::adagrad(1.0));
    let _table = cluster.client().sparse_table("t", 1, &options).unwrap();
    let (mut raw, _, table) = Raw::join(&cluster);
    // The server sums key 5's gradients, and takes one step of Adagrad's rate.
    assert_eq!(
        raw.call(3, &section(table, 1, 0, &[5, 6, 5], &[1.0, -2.0, 3.0])),
        (DONE, vec![])
    );
    let rows = [-1.0f32, 0.0, 1.0, 0.0].map(f32::to_le_bytes).concat();
    assert_eq!(
        raw.call(2, &section(table, 1, 0, &[5, 7, 6], &[])),
        (DONE, rows)
    );

    // Two bags, of keys (6, 6) and (5).
    let bags = [2u32, 3, 2, 3, 1, 1, 0, 0].map(u32::to_le_bytes).concat();
    let pooled = [2.0f32, -1.0].map(f32::to_le_bytes).concat();
    assert_eq!(
        raw.call(2, &[section(table, 1, 1, &[5, 6], &[]), bags].concat()),
        (DONE, pooled)
    );
    assert_eq!(
        raw.call(5, &section(table, 1, 0, &[5, 7], &[])),
        (DONE, 1u64.to_le_bytes().into())
    );
}

fn a_repeated_push_applies_once_and_the_old_connection_is_fenced(transport: &str) {
    let cluster = Cluster::start(transport, 1);
    let observer = cluster.client().sparse_table("t", 1, &plain_sgd()).unwrap();
    let (mut old, welcome, table) = Raw::join(&cluster);
    let push = section(table, 1, 0, &[5], &[1.0]);
    assert_eq!(old.call(3, &push).0, DONE);

    let (mut new, _) = Raw::greet(&cluster, welcome["incarnation"].clone());
    new.seq = old.seq - 1;
    assert_eq!(new.call(3, &push).0, DONE);
    old.post(3, &push);
    assert!(
        old.channel.recv().is_err(),
        "the server closes it without an answer"
    );
    assert_eq!(pull(&observer, &[5]), [-1.0]);
    assert_eq!(new.call(3, &push).0, DONE);
    assert_eq!(pull(&observer, &[5]), [-2.0]);
}

fn the_server_checks_what_a_client_should_have(transport: &str) {
    let cluster = Cluster::start(transport, 1);
    let observer = cluster
        .client()
        .bounded_table("t", 10, 4096, &plain_sgd())
        .unwrap();
    let (mut raw, _, table) = Raw::join(&cluster);
    let mut values = [1.0; 8192];
    values[5000] = f32::NAN;
    let refusal = raw.refusal(3, &section(table, 4096, 0, &[1, 2], &values));
    assert_eq!(
        (&refusal["kind"], &refusal["keys"]),
        (&json!("not_finite"), &json!([2]))
    );
    let with_byte = |at: usize, byte| {
        let mut pull = section(table, 4096, 0, &[1], &[]);
        pull[at] = byte;
        pull
    };
    let (other_epoch, other_element) = (with_byte(8, 2), with_byte(22, 9));
    for (op, body, kind) in [
        (2, other_epoch, "wrong_server_list"),
        (2, other_element, "protocol"),
        (4, section(table, 4096, 0, &[1, 2], &values), "not_finite"),
        (
            3,
            section(table, 4096, 0, &[10], &values[..4096]),
            "out_of_range",
        ),
        (3, section(table, 4096, 0, &[1], &values[..10]), "protocol"),
        (2, section(table, 8, 0, &[1], &[]), "invalid_argument"),
        (2, section(table ^ 1, 4096, 0, &[1], &[]), "not_found"),
        (
            2,
            section(table, 4096, 0, &[1; 70_000], &[]),
            "limit_exceeded",
        ),
        (2, head(table, u32::MAX, 1, 0), "limit_exceeded"),
        (1, vec![b' '; (1 << 20) + 1], "limit_exceeded"),
        (1, br#"{"op": "format_disk"}"#.into(), "protocol"),
        (99, Vec::new(), "protocol"),
    ] {
        assert_eq!(raw.refusal(op, &body)["kind"], kind);
    }
    assert_eq!(pull(&observer, &[1, 2]), [0.0; 8192]);
}

fn a_client_that_never_reads_slows_no_one(transport: &str) {
    let cluster = Cluster::with_args(transport, 1, &["--threads", "1"]);
    let other = cluster
        .client()
        .sparse_table("t", 256, &plain_sgd())
        .unwrap();
    let (mut deaf, _, table) = Raw::join(&cluster);
    let resident_bytes = cluster.servers[0].resident_bytes();
    // Their replies would come to 4 GiB.
    let request = section(table, 256, 0, &(0..1024).collect::<Vec<_>>(), &[]);
    (0..4096).for_each(|_| deaf.post(2, &request));
    let pushes = scaled(transport, 2000);
    for _ in 0..pushes {
        deaf.post(2, &request[..0]);
        other.push(&[1], &[-1.0; 256]).unwrap();
    }
    assert_eq!(pull(&other, &[1])[0], pushes as f32);
    assert!(cluster.servers[0].resident_bytes() < resident_bytes + (64 << 20));
    assert_eq!(
        deaf.channel.recv().unwrap().len(),
        16 + (1 << 20),
        "it is served when it does read"
    );
}

#[test]
fn another_version_is_refused_with_both_numbers() {
    let cluster = Cluster::start("tcp", 1);
    let channel = connect(&cluster.addresses[0], &cluster.transport_config()).unwrap();
    let hello = json!({"op": "hello", "version": 1, "client": 77}).to_string();
    let refusal = Raw { channel, seq: 0 }.refusal(1, hello.as_bytes());
    assert_eq!(refusal["message"], "it speaks protocol version 2, not 1");
}
