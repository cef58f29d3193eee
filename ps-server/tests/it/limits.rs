//! The memory limit, the number of clients, and who may connect.

use sparsewire::limits::{MAX_DIM, MAX_FRAME_BYTES, MAX_KEYS, MAX_TABLES};
use sparsewire::{Client, ClientConfig, Error, ErrorKind, transport};
use sparsewire_server::{Server, ServerConfig};

use crate::sparse::plain_sgd;
use crate::support::{Cluster, pull, serve};

on_every_transport!(
    at_the_memory_limit_new_rows_are_refused_whole_and_old_ones_train,
    the_token_and_the_job_are_checked
);

fn at_the_memory_limit_new_rows_are_refused_whole_and_old_ones_train(transport: &str) {
    const DIM: usize = 1024;
    let mut cluster = Cluster::with_args(transport, 1, &["--memory-limit", "16MiB"]);
    let (roomy, address) = serve("127.0.0.1:0", &[]);
    cluster.servers.push(roomy);
    cluster.addresses.push(address);
    let client = cluster.client();
    let table = client.sparse_table("t", DIM, &plain_sgd()).unwrap();
    let push = |keys: &[u64]| table.push(keys, &vec![-1.0; keys.len() * DIM]);
    let mut batches = (0..100).map(|batch| (batch * 500..(batch + 1) * 500).collect::<Vec<u64>>());
    let (batch, error) = batches
        .find_map(|batch| push(&batch).err().map(|error| (batch, error)))
        .unwrap();

    assert_eq!(error.kind(), ErrorKind::PartlyApplied);
    for word in ["partly applied", "memory limit", &cluster.addresses[0]] {
        assert!(error.to_string().contains(word), "{error}");
    }
    for (key, row) in batch.iter().zip(pull(&table, &batch).chunks(DIM)) {
        assert_eq!(row[0], if error.keys().contains(key) { 0.0 } else { 1.0 });
    }
    let again = push(error.keys()).unwrap_err();
    assert_eq!(
        (again.kind(), again.keys()),
        (ErrorKind::OutOfMemory, error.keys())
    );
    let full = &client.server_stats().unwrap()[0];
    assert!(
        full.used_bytes > 8 << 20 && full.allocated_bytes <= 16 << 20,
        "{full:?}"
    );
    assert_eq!(
        client
            .bounded_table("big", 1 << 20, DIM, &plain_sgd())
            .unwrap_err()
            .kind(),
        ErrorKind::OutOfMemory
    );

    let old: Vec<u64> = (0..1000).collect();
    push(&old).unwrap();
    assert!(pull(&table, &old).iter().all(|value| *value == 2.0));
    table.clear().unwrap();
    push(&batch).unwrap();
}

fn the_token_and_the_job_are_checked(transport: &str) {
    let with_token = |token: &str| {
        transport::Config::default()
            .transports(transport)
            .unwrap()
            .token(token)
    };
    let server = Server::start(
        &ServerConfig::default()
            .transport(with_token("s3cret"))
            .job("a"),
    )
    .unwrap();
    let config = ClientConfig::default().servers([server.address()]);
    for wrong in [
        config.clone(),
        config.clone().transport(with_token("guess")),
        config.clone().transport(with_token("s3cret")).job("b"),
    ] {
        let error = Client::connect(&wrong).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Refused, "{error}");
        assert!(!format!("{error} {wrong:?} {server:?}").contains("s3cret"));
    }
    Client::connect(&config.transport(with_token("s3cret")).job("a")).unwrap();
}

#[test]
fn one_client_too_many_is_refused_until_another_leaves() {
    let server = Server::start(&ServerConfig::default().max_clients(2)).unwrap();
    let config = ClientConfig::default().servers([server.address()]);
    let clients = [(); 2].map(|()| Client::connect(&config).unwrap());
    assert_eq!(
        Client::connect(&config).unwrap_err().kind(),
        ErrorKind::LimitExceeded
    );
    clients[0].close().unwrap();
    Client::connect(&config).unwrap();
}

#[test]
fn too_many_keys_bytes_or_tables_are_refused_by_name() {
    let server = Server::start(&ServerConfig::default()).unwrap();
    let client = Client::connect(&ClientConfig::default().servers([server.address()])).unwrap();
    let refuses = |error: Error, what: &str| {
        assert_eq!(error.kind(), ErrorKind::LimitExceeded, "{error}");
        assert!(error.to_string().contains(what), "{error}");
    };
    // Zeros that are never touched take no memory.
    let table = client.sparse_table("t", MAX_DIM, &plain_sgd()).unwrap();
    refuses(table.remove(&vec![0; MAX_KEYS + 1]).unwrap_err(), "keys");
    let keys = Vec::from_iter(0..(MAX_FRAME_BYTES / 4 / MAX_DIM) as u64);
    refuses(
        table
            .push(&keys, &vec![0.0; keys.len() * MAX_DIM])
            .unwrap_err(),
        "bytes",
    );

    for number in 1..MAX_TABLES {
        client
            .sparse_table(&number.to_string(), 1, &plain_sgd())
            .unwrap();
    }
    // It would be refused for its memory, if that were asked for first.
    refuses(
        client
            .bounded_table("big", 1 << 40, 8, &plain_sgd())
            .unwrap_err(),
        "tables",
    );
    client.drop_table("t").unwrap();
    client.sparse_table("small", 1, &plain_sgd()).unwrap();
}

#[test]
fn listening_beyond_loopback_needs_a_token() {
    let error = Server::start(&ServerConfig::default().listen("0.0.0.0:0")).unwrap_err();
    assert!(error.to_string().contains("token"), "{error}");
}
