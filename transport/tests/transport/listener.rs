//! Addresses, and the bounds on pending handshakes.

use std::process::Command;
use std::time::Duration;

use sparsewire_transport::{Config, ErrorKind, Listener, connect};

use crate::process::{self, IF_EQUAL, LOAD, RETURN, alone, bpf};
use crate::raw::{self, Raw};
use crate::{PATIENCE, assert_fails, bind, config, pair};

#[test]
fn listening_beyond_loopback_needs_a_token() {
    assert_fails(
        Listener::bind("0.0.0.0:0", &Config::default()),
        ErrorKind::Config,
        "SPARSEWIRE_TOKEN",
    );
    let by_name = Listener::bind("localhost:0", &Config::default()).unwrap();
    connect(by_name.local_addr(), &Config::default()).unwrap();
}

#[test]
fn a_stale_socket_file_is_replaced_but_a_live_one_or_another_file_is_not() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("socket");
    let (addr, config) = (format!("unix:{}", path.display()), Config::default());
    // Bound but never listening, so that it is dead even while another test's child holds it.
    let stale = rustix::net::socket(
        rustix::net::AddressFamily::UNIX,
        rustix::net::SocketType::STREAM,
        None,
    )
    .unwrap();
    rustix::net::bind(&stale, &rustix::net::SocketAddrUnix::new(&path).unwrap()).unwrap();
    drop(stale);

    let listener = Listener::bind(&addr, &config).unwrap();
    assert_fails(Listener::bind(&addr, &config), ErrorKind::Io, "in use");
    connect(&addr, &config).unwrap();
    drop(listener);
    assert!(!path.exists());

    std::fs::write(&path, "precious").unwrap();
    assert_fails(Listener::bind(&addr, &config), ErrorKind::Io, "in use");
    assert_eq!(std::fs::read(&path).unwrap(), b"precious");
}

#[test]
fn stalled_peers_hold_up_nobody_and_lose_their_place_when_it_is_needed() {
    let config = Config::default()
        .max_pending_handshakes(3)
        .timeout(10 * PATIENCE);
    let listener = bind(&config);
    let mut stalled: Vec<_> = (0..3)
        .map(|_| Raw::connect(listener.local_addr()))
        .collect();
    stalled[1].send(b"SPW");
    for _ in 0..2 {
        connect(listener.local_addr(), &Config::default()).unwrap();
        listener.accept(PATIENCE).unwrap();
    }
    stalled[0].expect(raw::OVERLOADED);
    drop(listener);
    stalled[2].expect_end();
}

#[test]
fn a_stalled_handshake_ends_at_the_deadline() {
    let listener = bind(&Config::default().timeout(Duration::from_millis(100)));
    Raw::connect(listener.local_addr()).expect_end();
}

#[test]
fn channels_that_nobody_accepts_are_bounded() {
    let config = Config::default().max_pending_handshakes(1);
    let listener = bind(&config);
    let _first = connect(listener.local_addr(), &config).unwrap();
    let hasty = config.clone().timeout(Duration::from_secs(2));
    let refused = connect(listener.local_addr(), &hasty);
    assert!(refused.as_ref().is_err_and(|error| error.is_overload()));
    assert_fails(refused, ErrorKind::Refused, "too many pending");
    listener.accept(PATIENCE).unwrap();
    connect(listener.local_addr(), &config).unwrap();
}

#[test]
fn a_client_tries_again_after_an_overload_and_after_no_other_refusal() {
    let mock = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let addr = mock.local_addr().unwrap().to_string();
    let words = "too many pending handshakes: try again";
    std::thread::spawn(move || {
        let next = || Raw(mock.accept().unwrap().0);
        let overloaded = raw::frame(raw::OVERLOADED, &[]);
        next().send(&overloaded);
        // A handshake can also lose its place after the hellos, and its socket may then be closed.
        for _ in 0..3 {
            let mut raw = next();
            let hello = raw.expect(raw::HELLO);
            raw.send(&[raw::frame(raw::HELLO, &hello), overloaded.clone()].concat());
        }
        next().send(&raw::frame(raw::REFUSE, words.as_bytes()));
    });
    let refused = connect(&addr, &Config::default());
    assert!(refused.as_ref().is_err_and(|error| !error.is_overload()));
    assert_fails(refused, ErrorKind::Refused, words);
}

#[test]
fn a_crowd_gets_in_although_the_listener_is_slow_to_accept() {
    const CROWD: usize = 64;
    let config = Config::default().max_pending_handshakes(4).ring_bytes(4096);
    let (config, listener) = (config.clone().timeout(4 * PATIENCE), bind(&config));
    std::thread::scope(|scope| {
        for _ in 0..CROWD {
            scope.spawn(|| connect(listener.local_addr(), &config).unwrap());
        }
        std::thread::sleep(Duration::from_secs(1));
        (0..CROWD).for_each(|_| drop(listener.accept(PATIENCE).unwrap()));
    });
}

#[test]
fn a_crowd_larger_than_the_limit_waits_its_turn() {
    let config = Config::default().max_pending_handshakes(4);
    let poller = sparsewire_transport::Poller::new(&config).unwrap();
    let acceptor = bind(&config).serve(vec![poller.handle()]).unwrap();
    std::thread::scope(|scope| {
        for _ in 0..32 {
            scope.spawn(|| connect(acceptor.local_addr(), &config).unwrap());
        }
    });
}

#[test]
fn shared_memory_works_on_a_kernel_without_noexec_seals() {
    alone(
        "listener::shared_memory_works_on_a_kernel_without_noexec_seals",
        || {
            // As before Linux 6.3, `memfd_create` rejects the flag.
            process::seccomp(&mut [
                bpf(LOAD, 0, 0, 0),
                bpf(IF_EQUAL, libc::SYS_memfd_create as u32, 0, 3),
                bpf(LOAD, 24, 0, 0),
                bpf(libc::BPF_JMP | libc::BPF_JSET, libc::MFD_NOEXEC_SEAL, 0, 1),
                bpf(RETURN, libc::SECCOMP_RET_ERRNO | libc::EINVAL as u32, 0, 0),
                bpf(RETURN, libc::SECCOMP_RET_ALLOW, 0, 0),
            ]);
            let refused = rustix::fs::memfd_create("probe", rustix::fs::MemfdFlags::NOEXEC_SEAL);
            assert_eq!(refused.unwrap_err(), rustix::io::Errno::INVAL);
            let (mut client, mut server) = pair(&config("shm"));
            client.send(b"old").unwrap();
            assert_eq!(&*server.recv().unwrap(), b"old");
        },
    );
}

#[test]
#[ignore = "needs unshare(1) and user namespaces"]
fn a_unix_socket_gives_shared_memory_across_network_and_pid_namespaces() {
    const TEST: &str =
        "listener::a_unix_socket_gives_shared_memory_across_network_and_pid_namespaces";
    if let Ok(addr) = std::env::var("SPARSEWIRE_TEST_ADDR") {
        // This namespace has no network at all, so here it is safe to listen everywhere.
        Listener::bind("0.0.0.0:0", &Config::default().token("sesame")).unwrap();
        Listener::bind("0.0.0.0:0", &Config::default().insecure(true)).unwrap();
        let mut channel = connect(&addr, &Config::default()).unwrap();
        channel.send(&std::process::id().to_le_bytes()).unwrap();
        return channel.close().unwrap();
    }
    let dir = tempfile::tempdir().unwrap();
    let addr = format!("unix:{}/socket", dir.path().display());
    let listener = Listener::bind(&addr, &Config::default()).unwrap();
    let output = Command::new("unshare")
        .args(["--map-root-user", "--net", "--pid", "--fork"])
        .arg(std::env::current_exe().unwrap())
        .args(["--exact", TEST, "--ignored"])
        .env("SPARSEWIRE_TEST_ADDR", &addr)
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    let mut channel = listener.accept(PATIENCE).unwrap();
    assert_eq!(channel.transport(), "shm");
    assert_eq!(*channel.recv().unwrap(), 1u32.to_le_bytes());
}
