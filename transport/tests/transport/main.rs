//! The transport through its public interface. RDMA has tests of its own.
#![cfg(not(loom))]

mod access;
mod bad_peers;
mod conformance;
mod costs;
mod fork;
mod handshake;
mod hosts;
mod listener;
mod poller;
mod process;
mod properties;
mod raw;
mod silence;

use std::time::Duration;

use sparsewire_transport::{Channel, Config, Error, ErrorKind, Listener, connect};

const PATIENCE: Duration = Duration::from_secs(30);
const TRANSPORTS: [&str; 2] = ["shm", "tcp"];

fn config(transports: &str) -> Config {
    Config::default().transports(transports).unwrap()
}

fn bind(config: &Config) -> Listener {
    Listener::bind("127.0.0.1:0", config).unwrap()
}

/// A client and its server.
fn pair(config: &Config) -> (Channel, Channel) {
    let listener = bind(config);
    (
        connect(listener.local_addr(), config).unwrap(),
        listener.accept(PATIENCE).unwrap(),
    )
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: Result<T, Error>, kind: ErrorKind, words: &str) {
    let error = result.unwrap_err();
    assert!(
        error.kind() == kind && error.to_string().contains(words),
        "{error:?}"
    );
}
