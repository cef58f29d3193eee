//! The key-value store.

use std::sync::{Arc, Mutex};

use sparsewire::kvstore::{Key, KvStore, StoreType, Value};
use sparsewire::optim::{Registry, Step, UpdateRule};
use sparsewire::{Client, ClientConfig, Error, ErrorKind, Optimizer};
use sparsewire_server::{Server, ServerConfig};

use crate::support::Cluster;

on_every_transport!(
    every_type_of_store_holds_dense_and_row_sparse_values,
    dist_sync_starts_from_rank_0_and_sums,
    dist_async_needs_an_optimizer,
    an_urgent_key_overtakes_a_large_transfer_and_one_keys_order_is_kept,
);

fn read(store: &KvStore, key: impl Into<Key> + Clone) -> Vec<f32> {
    let mut value = vec![f32::NAN; store.shape(key.clone()).unwrap().iter().product()];
    store.pull(key, &mut value).unwrap();
    value
}

fn every_type_of_store_holds_dense_and_row_sparse_values(transport: &str) {
    for name in ["local", "dist_sync", "dist_async"] {
        let cluster = Cluster::for_workers(transport, 2, 1);
        let store = match name.parse().unwrap() {
            StoreType::Local => KvStore::create(name).unwrap(),
            store_type => KvStore::with_client(store_type, cluster.worker(0)).unwrap(),
        };
        assert_eq!(
            (store.store_type().name(), store.rank(), store.num_workers()),
            (name, 0, 1)
        );
        let first = [0.0, 1.0, 2.0, 3.0, 4.0, 5.0];
        // The optimizer comes after one key and before the others.
        store.init(3, Value::dense(&[3, 2], &first)).unwrap();
        store
            .set_optimizer(&Optimizer::from_mxnet("opt_type=ccsgd\nlr=0.5f\nwd=0.f").unwrap())
            .unwrap();
        let large = vec![1.0; 40_001];
        store
            .init_many(&[
                ("3".into(), Value::row_sparse(&[3, 2], &first)),
                ("large".into(), Value::dense(&[40_001], &large)),
            ])
            .unwrap();

        for key in [Key::from(3), Key::from("3")] {
            store
                .push_many(&[
                    (key.clone(), &[1.0; 6]),
                    ("large".into(), &large),
                    (key.clone(), &[3.0; 6]),
                ])
                .unwrap();
            store
                .push_rows(key.clone(), &[2, 2], &[2.0, 4.0, 2.0, 4.0])
                .unwrap();
            let mut rows = [f32::NAN; 6];
            store
                .row_sparse_pull(key.clone(), &[2, 0, 2], &mut rows)
                .unwrap();
            assert_eq!(rows, [0.0, -1.0, -2.0, -1.0, 0.0, -1.0]);
            store.push_pull(key.clone(), &[-2.0; 6], &mut rows).unwrap();
            assert_eq!(rows, [-1.0, 0.0, 1.0, 2.0, 1.0, 0.0]);

            assert_eq!(
                store
                    .row_sparse_pull(key.clone(), &[3], &mut [0.0; 2])
                    .unwrap_err()
                    .kind(),
                ErrorKind::OutOfRange
            );
            assert_eq!(
                store.push(key.clone(), &[1.0]).unwrap_err().kind(),
                ErrorKind::InvalidArgument
            );
            assert_eq!(
                store
                    .push_many(&[("large".into(), &large), (key, &[f32::NAN; 6])])
                    .unwrap_err()
                    .kind(),
                ErrorKind::NotFinite
            );
        }
        let (mut small, mut large) = ([f32::NAN; 6], large);
        store
            .pull_many(&mut [(3.into(), &mut small), ("large".into(), &mut large)])
            .unwrap();
        assert!(small == [-1.0, 0.0, 1.0, 2.0, 1.0, 0.0] && large == [0.0; 40_001]);
        assert_eq!(
            store.pull(4, &mut small).unwrap_err().kind(),
            ErrorKind::NotFound
        );
        assert_eq!(
            store
                .init(3, Value::dense(&[3, 2], &first))
                .unwrap_err()
                .kind(),
            ErrorKind::Conflict
        );
    }
}

#[test]
fn an_unknown_type_lists_the_known_ones() {
    let error = KvStore::create("dist_device_sync").unwrap_err().to_string();
    assert!(
        error.contains("dist_device_sync") && error.contains("local, dist_sync and dist_async"),
        "{error}"
    );
}

#[test]
fn a_local_store_replaces_by_the_sum_or_calls_its_updater() {
    let store = KvStore::create("local").unwrap();
    store.init(1, Value::dense(&[2], &[9.0, 9.0])).unwrap();
    store
        .push_many(&[(1.into(), &[1.0, 2.0]), (1.into(), &[3.0, 4.0])])
        .unwrap();
    assert_eq!(read(&store, 1), [4.0, 6.0]);

    let updater = |key: &Key, grad: &[f32], value: &mut [f32]| {
        assert_eq!(*key, Key::Int(1));
        value
            .iter_mut()
            .zip(grad)
            .for_each(|(value, grad)| *value *= grad);
        if grad[0] == 0.0 {
            Err(Error::new(ErrorKind::Other, "no zeros"))
        } else {
            Ok(())
        }
    };
    store.set_updater(updater).unwrap();
    store.push(1, &[2.0, 3.0]).unwrap();
    assert_eq!(
        store.push(1, &[0.0, 3.0]).unwrap_err().to_string(),
        "key 1: no zeros"
    );
    assert_eq!(read(&store, 1), [8.0, 18.0]);
}

fn dist_sync_starts_from_rank_0_and_sums(transport: &str) {
    let cluster = Cluster::for_workers(transport, 2, 3);
    cluster.run_workers(3, |client, rank| {
        let store = KvStore::with_client(StoreType::DistSync, client).unwrap();
        assert_eq!((store.rank(), store.num_workers()), (rank, 3));
        let mine = [rank as f32 + 1.0; 4];
        store
            .init_many(&[
                (0.into(), Value::dense(&[4], &mine)),
                (1.into(), Value::row_sparse(&[4], &mine)),
            ])
            .unwrap();
        for key in [0, 1] {
            assert_eq!(read(&store, key), [1.0; 4]);
            store.push(key, &mine).unwrap();
            assert_eq!(
                read(&store, key),
                [6.0; 4],
                "with no optimizer the sum replaces the value"
            );
        }
        if rank == 0 {
            store.set_optimizer(&Optimizer::sgd(0.5)).unwrap();
        }
        store.barrier().unwrap();
        store.push(0, &mine).unwrap();
        assert_eq!(read(&store, 0), [3.0; 4]);
    });
}

fn dist_async_needs_an_optimizer(transport: &str) {
    let cluster = Cluster::start(transport, 2);
    let store = KvStore::with_client(StoreType::DistAsync, cluster.client()).unwrap();
    store.init("w", Value::dense(&[1], &[1.0])).unwrap();
    assert!(
        store
            .push("w", &[1.0])
            .unwrap_err()
            .to_string()
            .contains("set_optimizer")
    );
    let error = cluster
        .client()
        .open_tensor("kv/w")
        .unwrap()
        .push(&[1.0])
        .unwrap_err();
    assert!(error.to_string().contains("no optimizer"), "{error}");

    // Another worker's optimizer counts.
    KvStore::with_client(StoreType::DistAsync, cluster.client())
        .unwrap()
        .set_optimizer(&Optimizer::sgd(1.0))
        .unwrap();
    store.push("w", &[3.0]).unwrap();
    assert_eq!(read(&store, "w"), [-2.0]);
    assert_eq!(
        store.set_updater(|_, _, _| Ok(())).unwrap_err().kind(),
        ErrorKind::InvalidArgument
    );

    // A push that fails after it has returned is reported by the next call that waits.
    cluster.client().drop_table("kv/w").unwrap();
    store.init("v", Value::dense(&[1], &[1.0])).unwrap();
    store.push("w", &[1.0]).unwrap();
    store.client().unwrap().server_stats().unwrap();
    assert_eq!(
        store.pull("v", &mut [0.0]).unwrap_err().kind(),
        ErrorKind::NotFound
    );
}

/// Logs each gradient's first value, and holds the server up until the test lets go of the log.
struct Logging(Arc<Mutex<Vec<f32>>>);

impl UpdateRule for Logging {
    fn state_len(&self, _: usize) -> usize {
        0
    }

    fn update(&self, _: &Step, weights: &mut [f32], _: &mut [f32], grad: &[f32]) {
        self.0.lock().unwrap().push(grad[0]);
        weights.copy_from_slice(grad);
    }
}

fn an_urgent_key_overtakes_a_large_transfer_and_one_keys_order_is_kept(transport: &str) {
    const PIECES: usize = 200;
    let (log, mut registry) = (Arc::new(Mutex::new(Vec::new())), Registry::default());
    let theirs = log.clone();
    registry.register_rule("logging", move |_| Ok(Arc::new(Logging(theirs.clone()))));
    let server = Server::start(&ServerConfig::default().registry(registry)).unwrap();
    let cluster = Cluster {
        transport: transport.into(),
        servers: Vec::new(),
        addresses: vec![server.address().into()],
    };
    let store = KvStore::with_client(StoreType::DistAsync, cluster.client()).unwrap();
    let large = |value| vec![value; PIECES * 16_384];
    store.set_optimizer(&Optimizer::custom("logging")).unwrap();
    store
        .init("large", Value::dense(&[PIECES, 16_384], &large(0.0)))
        .unwrap();
    store.init("small", Value::dense(&[1], &[0.0])).unwrap();
    store.push_pull("small", &[0.0], &mut [0.0]).unwrap();

    let (held, urgent) = (log.lock().unwrap(), store.with_priority(1));
    store.push("large", &large(1.0)).unwrap();
    urgent.push("small", &[2.0]).unwrap();
    let between = urgent.pull_async("small").unwrap();
    store.with_priority(2).push("small", &[3.0]).unwrap();
    urgent.push("large", &large(4.0)).unwrap();
    drop(held);
    store.flush().unwrap();

    let mut small = [0.0];
    between.wait(&mut small).unwrap();
    assert_eq!(small, [2.0]);
    let mut log = log.lock().unwrap();
    assert!(
        log.iter().position(|&value| value == 3.0).unwrap() < PIECES / 4,
        "{log:?}"
    );
    log.dedup();
    assert!(log.ends_with(&[2.0, 3.0, 1.0, 4.0]), "{log:?}");
}

#[test]
fn commands_reach_every_servers_handler() {
    let servers = [0, 1].map(|number| {
        let handler = move |head, body: &str| match head {
            0 => Err(Error::new(ErrorKind::InvalidArgument, "no such command")),
            _ => Ok(format!("{number}: {head} {body}")),
        };
        Server::start(&ServerConfig::default().command_handler(handler)).unwrap()
    });
    let client =
        Client::connect(&ClientConfig::default().servers(servers.iter().map(Server::address)))
            .unwrap();
    let store = KvStore::with_client(StoreType::DistAsync, client).unwrap();
    assert!(
        store
            .send_command(0, "")
            .unwrap_err()
            .to_string()
            .contains("no such command")
    );
    assert_eq!(
        store.send_command(7, "hello").unwrap(),
        ["0: 7 hello", "1: 7 hello"]
    );
}
