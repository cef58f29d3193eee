//! The built-in backends pass the public suite.

use sparsewire_transport::conformance::Suite;

fn conforms(test: &str, transport: &str, listen: &str, max_bytes: usize) {
    let config = sparsewire_transport::Config::default()
        .transports(transport)
        .unwrap();
    let suite = Suite::new(config).listen(listen).max_bytes(max_bytes);
    let report = suite
        .peer_process(["--exact", &format!("conformance::{test}")])
        .run();
    assert_eq!(report.passed.len(), Suite::cases().count());
}

#[test]
fn shm_conforms() {
    conforms("shm_conforms", "shm", "127.0.0.1:0", 256 << 20);
}

#[test]
fn tcp_conforms() {
    conforms("tcp_conforms", "tcp", "127.0.0.1:0", 256 << 20);
}

#[test]
fn shm_conforms_through_a_unix_socket() {
    let dir = tempfile::tempdir().unwrap();
    let addr = format!("unix:{}/socket", dir.path().display());
    conforms("shm_conforms_through_a_unix_socket", "shm", &addr, 4 << 20);
}

#[test]
fn tcp_conforms_through_a_unix_socket() {
    let dir = tempfile::tempdir().unwrap();
    let addr = format!("unix:{}/socket", dir.path().display());
    conforms("tcp_conforms_through_a_unix_socket", "tcp", &addr, 4 << 20);
}
