//! Tokens, versions, and the choice of transport.

use std::net::SocketAddr;
use std::time::Duration;

use rustix::net::{AddressFamily, SocketType};
use sparsewire_transport::backend::{Backend, Link, Role, Setup, SetupError};
use sparsewire_transport::{Config, ErrorKind, connect};

use crate::raw::{self, Raw};
use crate::{PATIENCE, assert_fails, bind, config, pair};

/// Exchanges messages until one side declines, after `steps` of them.
struct Declines {
    side: Role,
    steps: usize,
}

impl Backend for Declines {
    fn name(&self) -> &'static str {
        "moody"
    }

    fn establish(&self, setup: &mut Setup<'_>) -> Result<Box<dyn Link>, SetupError> {
        for step in 0.. {
            if setup.role() == self.side && step == self.steps {
                break;
            }
            setup.send(&[step as u8])?;
            assert_eq!(setup.recv()?, [step as u8]);
        }
        Err(SetupError::decline("not\ntoday"))
    }
}

#[test]
fn the_default_on_one_host_is_shared_memory_and_the_clients_order_counts() {
    let (client, server) = pair(&Config::default());
    assert_eq!((client.transport(), server.transport()), ("shm", "shm"));
    assert_eq!(client.skipped(), []);
    let listener = bind(&Config::default());
    assert_eq!(
        connect(listener.local_addr(), &config("tcp,shm"))
            .unwrap()
            .transport(),
        "tcp"
    );
}

#[test]
fn either_side_may_decline_at_any_step_and_both_learn_why() {
    for (side, name) in [(Role::Client, "client"), (Role::Server, "server")] {
        for steps in 0..3 {
            let config = Config::default().register(Declines { side, steps });
            let (mut client, mut server) = pair(&config);
            for channel in [&client, &server] {
                let [skipped] = channel.skipped() else {
                    panic!("{:?}", channel.skipped())
                };
                assert_eq!(
                    skipped.to_string().replace('\n', " "),
                    format!("moody: on the {name}, not today")
                );
            }
            client.send(b"hi").unwrap();
            assert_eq!(&*server.recv().unwrap(), b"hi");
        }
    }
}

#[test]
fn a_transport_that_the_server_excludes_is_skipped_and_a_list_of_one_never_falls_back() {
    let listener = bind(&config("tcp"));
    let client = connect(listener.local_addr(), &config("shm,tcp")).unwrap();
    assert_eq!(client.transport(), "tcp");
    assert_eq!(
        client.skipped()[0].to_string(),
        "shm: on the server, its list is tcp"
    );
    let refused = connect(listener.local_addr(), &config("shm"));
    assert_fails(
        refused,
        ErrorKind::Refused,
        "shm: on the server, its list is tcp",
    );
}

#[test]
fn both_sides_need_the_same_token() {
    let with = |token: &str| Config::default().token(token);
    for (server, client, words) in [
        ("sesame", "barley", "tokens differ"),
        ("sesame", "", "requires a token"),
        ("", "sesame", "server has none"),
    ] {
        let listener = bind(&with(server));
        assert_fails(
            connect(listener.local_addr(), &with(client)),
            ErrorKind::Refused,
            words,
        );
        assert_fails(
            listener.accept(Duration::ZERO),
            ErrorKind::TimedOut,
            listener.local_addr(),
        );
        connect(listener.local_addr(), &with(server)).unwrap();
    }
}

#[test]
fn a_server_that_cannot_prove_the_token_is_refused() {
    let mock = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let addr = mock.local_addr().unwrap().to_string();
    let client = std::thread::spawn(move || connect(&addr, &Config::default().token("sesame")));
    let mut raw = Raw(mock.accept().unwrap().0);
    let hello = raw.expect(raw::HELLO);
    raw.send(&raw::frame(raw::HELLO, &hello));
    let proof = raw.expect(raw::PROOF);
    raw.send(&raw::frame(raw::PROOF, &proof));
    assert_fails(client.join().unwrap(), ErrorKind::Refused, "tokens differ");
}

#[test]
fn another_version_is_told_both_versions() {
    let listener = bind(&Config::default());
    let mut raw = Raw::connect(listener.local_addr());
    raw.send(&raw::frame(
        raw::HELLO,
        &[raw::hello(9, false), vec![0; 20]].concat(),
    ));
    assert!(raw.refusal().contains("version 9 and the server version 1"));
}

#[test]
fn garbage_and_skipped_steps_end_only_that_connection() {
    let listener = bind(&Config::default());
    for bytes in [
        &b"GET / HTTP/1.1\r\n\r\n"[..],
        b"SPWR\x01\0\xff\xff",
        &raw::frame(raw::TRY, b"shm"),
        &raw::frame(99, b""),
    ] {
        let mut raw = Raw::connect(listener.local_addr());
        raw.send(bytes);
        raw.expect_end();
    }
    let _client = connect(listener.local_addr(), &Config::default()).unwrap();
    listener.accept(PATIENCE).unwrap();
}

#[test]
fn a_silent_server_times_out_and_a_missing_one_is_unreachable() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let addr = silent.local_addr().unwrap().to_string();
    let hasty = Config::default().timeout(Duration::from_millis(100));
    assert_fails(connect(&addr, &hasty), ErrorKind::TimedOut, &addr);

    // A bound socket keeps its port from listeners, and from being `connect`'s own end.
    let holder = rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    rustix::net::bind(&holder, &SocketAddr::from(([127, 0, 0, 1], 0))).unwrap();
    let addr = SocketAddr::try_from(rustix::net::getsockname(&holder).unwrap())
        .unwrap()
        .to_string();
    assert_fails(
        connect(&addr, &Config::default()),
        ErrorKind::Unreachable,
        &addr,
    );
    assert!(connect(&addr, &Config::default()).is_err_and(|error| error.is_vacant()));
    for addr in ["", "localhost", "localhost:http", ":1", "unix:"] {
        assert_fails(
            connect(addr, &hasty),
            ErrorKind::Config,
            "host:port or unix:PATH",
        );
    }
}
