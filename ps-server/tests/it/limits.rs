//! The memory limit, the number of clients, and who may connect.

use sparsewire::{Client, ClientConfig, ErrorKind, transport};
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
fn listening_beyond_loopback_needs_a_token() {
    let error = Server::start(&ServerConfig::default().listen("0.0.0.0:0")).unwrap_err();
    assert!(error.to_string().contains("token"), "{error}");
}
