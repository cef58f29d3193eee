//! Opening tables while others create and drop them.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use sparsewire::{ErrorKind, Optimizer};

use crate::sparse::plain_sgd;
use crate::support::{Cluster, scaled};

on_every_transport!(
    opening_never_brings_a_dropped_table_back,
    a_dropped_tables_handle_tells_nothing_of_its_successor
);

fn opening_never_brings_a_dropped_table_back(transport: &str) {
    let cluster = Cluster::start(transport, 2);
    let (owner, reader, done) = (cluster.client(), cluster.client(), AtomicBool::new(false));
    let mut revived = 0;
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(SeqCst) {
                for error in [reader.open_table("t").err(), reader.open_tensor("d").err()] {
                    assert!(
                        error.iter().all(|it| it.kind() == ErrorKind::NotFound),
                        "{error:?}"
                    );
                }
            }
        });
        for _ in 0..scaled(transport, 200) {
            owner.sparse_table("t", 1, &plain_sgd()).unwrap();
            owner.dense_tensor("d", &[1], &plain_sgd()).unwrap();
            ["t", "d"]
                .iter()
                .for_each(|name| owner.drop_table(name).unwrap());
            std::thread::sleep(std::time::Duration::from_millis(1));
            let servers = owner.server_stats().unwrap();
            revived += servers.iter().map(|it| it.tables.len()).sum::<usize>();
        }
        done.store(true, SeqCst);
    });
    assert_eq!(revived, 0);
}

fn a_dropped_tables_handle_tells_nothing_of_its_successor(transport: &str) {
    let cluster = Cluster::start(transport, 1);
    let client = cluster.client();
    let old = client.sparse_table("t", 1, &plain_sgd()).unwrap();
    client.drop_table("t").unwrap();
    let new = client.sparse_table("t", 1, &plain_sgd()).unwrap();
    assert_eq!(old.optimizer().unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(new.optimizer().unwrap(), Some(Optimizer::sgd(1.0)));
}
