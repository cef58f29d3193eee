//! Who gets in without a token, and whom a client trusts.

use std::fs::{self, Permissions};
use std::net::{SocketAddr, TcpListener};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::time::Duration;

use rustix::net::{self, AddressFamily, SocketType};
use sparsewire_transport::{Config, ErrorKind, Listener, connect};
use tempfile::TempDir;

use crate::hosts::{FAR, NOBODY, as_user, has_other_users, in_own_network, ip, on_far_host};
use crate::process::{self, IF_EQUAL, LOAD, RETURN, alone_behind, bpf};
use crate::raw::{self, Raw};
use crate::{PATIENCE, TRANSPORTS, assert_fails, bind, config, pair};

const SOMEBODY: u32 = 4242;

fn shared_directory() -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    fs::set_permissions(&directory, Permissions::from_mode(0o1777)).unwrap();
    directory
}

/// Calls `test` with a listener of `uid` for each kind of address, and an address that reaches it.
fn with_listeners(uid: u32, config: &Config, test: impl Fn(&Listener, &str)) {
    let directory = shared_directory();
    let path = format!("unix:{}/socket", directory.path().display());
    let mut ways = vec![("127.0.0.1:0", ""), (&path, "")];
    if TcpListener::bind("[::1]:0").is_ok() {
        ways.extend([("[::1]:0", ""), ("127.0.0.1:0", "[::ffff:127.0.0.1]")]);
    }
    for (listen, alias) in ways {
        let listener = as_user(uid, || Listener::bind(listen, config).unwrap());
        let addr = match alias {
            "" => listener.local_addr().to_owned(),
            _ => listener.local_addr().replace("127.0.0.1", alias),
        };
        test(&listener, &addr);
    }
}

fn assert_admits(listener: &Listener, addr: &str, uid: u32, config: &Config) {
    let mut client = as_user(uid, || connect(addr, config).unwrap());
    client.send(b"hello").unwrap();
    let mut server = listener.accept(PATIENCE).unwrap();
    assert_eq!(&*server.recv().unwrap(), b"hello");
}

fn assert_refuses(listener: &Listener, addr: &str, uid: u32, config: &Config, cause: &str) {
    let refused = as_user(uid, || connect(addr, config).map(drop));
    assert_fails(refused.clone(), ErrorKind::Refused, cause);
    assert_fails(refused, ErrorKind::Refused, "SPARSEWIRE_TOKEN");
    listener.accept(Duration::ZERO).unwrap_err();
}

fn only_the_listeners_user_gets_in() {
    for transport in TRANSPORTS {
        let config = config(transport);
        // A client that would trust any server leaves the decision to this one.
        let willing = config.clone().insecure(true);
        for (owner, other) in [(0, NOBODY), (NOBODY, SOMEBODY), (SOMEBODY, 0)] {
            with_listeners(owner, &config, |listener, addr| {
                if let Some(path) = addr.strip_prefix("unix:") {
                    fs::set_permissions(path, Permissions::from_mode(0o666)).unwrap();
                }
                let cause = format!("the client belongs to another user (uid {other})");
                assert_refuses(listener, addr, other, &willing, &cause);
                assert_admits(listener, addr, owner, &config);
            });
        }
    }
}

#[test]
#[ignore = "needs root"]
fn needs_root_without_a_token_only_the_listeners_user_gets_in() {
    if has_other_users() {
        only_the_listeners_user_gets_in();
    }
}

fn forbid_netlink() {
    process::seccomp(&mut [
        bpf(LOAD, 0, 0, 0),
        bpf(IF_EQUAL, libc::SYS_socket as u32, 0, 3),
        bpf(LOAD, 16, 0, 0),
        bpf(IF_EQUAL, libc::AF_NETLINK as u32, 0, 1),
        bpf(RETURN, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0, 0),
        bpf(RETURN, libc::SECCOMP_RET_ALLOW, 0, 0),
    ]);
    net::socket(AddressFamily::NETLINK, SocketType::DGRAM, None).unwrap_err();
}

#[test]
#[ignore = "needs root"]
fn needs_root_a_host_without_sock_diag_decides_alike() {
    if has_other_users() {
        alone_behind(&[], || {
            forbid_netlink();
            only_the_listeners_user_gets_in();
        });
    }
}

#[test]
#[ignore = "needs root or user namespaces"]
fn needs_root_a_host_that_cannot_tell_users_asks_for_a_token() {
    let hide_proc = r#"mount -t tmpfs tmpfs /proc && exec "$0" "$@""#;
    let wrapper = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        hide_proc,
    ];
    alone_behind(&wrapper, || {
        forbid_netlink();
        let listener = bind(&Config::default());
        let refused = connect(listener.local_addr(), &Config::default()).map(drop);
        assert_fails(
            refused.clone(),
            ErrorKind::Refused,
            "cannot tell which user",
        );
        assert_fails(refused, ErrorKind::Refused, "SPARSEWIRE_TOKEN");
        pair(&Config::default().token("sesame"));
    });
}

#[test]
#[ignore = "needs root or user namespaces"]
fn needs_root_users_whom_a_namespace_does_not_map_are_not_taken_for_one() {
    alone_behind(&["unshare", "--user"], || {
        let directory = tempfile::tempdir().unwrap();
        let path = format!("unix:{}/socket", directory.path().display());
        for listen in ["127.0.0.1:0", &path] {
            let listener = Listener::bind(listen, &Config::default()).unwrap();
            let refused = connect(listener.local_addr(), &Config::default());
            assert_fails(refused, ErrorKind::Refused, "does not map");
        }
        pair(&Config::default().token("sesame"));
    });
}

#[test]
#[ignore = "needs root"]
fn needs_root_a_client_refuses_another_users_listener_even_if_that_admits_anyone() {
    if !has_other_users() {
        return;
    }
    let open = Config::default().insecure(true);
    with_listeners(NOBODY, &open, |listener, addr| {
        let cause = "the server belongs to another user (uid 65534)";
        assert_refuses(listener, addr, 0, &Config::default(), cause);
        assert_admits(listener, addr, 0, &open);
    });
    let roots = bind(&open);
    assert_admits(&roots, roots.local_addr(), NOBODY, &Config::default());
}

#[test]
#[ignore = "needs root"]
fn needs_root_with_a_token_any_user_gets_in() {
    if !has_other_users() {
        return;
    }
    for transport in TRANSPORTS {
        let config = config(transport).token("sesame");
        with_listeners(NOBODY, &config, |listener, addr| {
            assert_admits(listener, addr, SOMEBODY, &config);
        });
    }
}

#[test]
#[ignore = "needs root"]
fn needs_root_another_user_is_told_why_a_socket_file_is_closed() {
    if !has_other_users() {
        return;
    }
    let (directory, config) = (shared_directory(), Config::default());
    let addr = format!("unix:{}/socket", directory.path().display());
    let listener = Listener::bind(&addr, &config).unwrap();
    assert_refuses(&listener, &addr, NOBODY, &config, "only to its own user");
}

#[test]
fn a_socket_file_is_open_to_others_only_with_a_token() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("socket");
    for (token, mode) in [("", 0o600), ("sesame", 0o666)] {
        let config = Config::default().token(token);
        let _listener = Listener::bind(&format!("unix:{}", path.display()), &config).unwrap();
        assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, mode);
    }
}

#[test]
#[ignore = "needs root or user namespaces"]
fn needs_root_an_insecure_listener_on_another_host_needs_no_token() {
    in_own_network(|| {
        // Under this setting a far address can be bound, and must still count as far.
        fs::write("/proc/sys/net/ipv4/ip_nonlocal_bind", "1").unwrap();
        let open = Config::default().insecure(true);
        let listener = on_far_host(|| Listener::bind(&format!("{FAR}:0"), &open).unwrap());
        let mut client = connect(listener.local_addr(), &Config::default()).unwrap();
        client.send(b"hello").unwrap();
        let mut server = listener.accept(PATIENCE).unwrap();
        assert_eq!(&*server.recv().unwrap(), b"hello");
        assert_eq!(client.transport(), "tcp");
    });
}

#[test]
#[ignore = "needs root"]
#[allow(unsafe_code)]
fn needs_root_another_users_listener_does_not_pass_for_one_on_another_host() {
    if !has_other_users() {
        return;
    }
    in_own_network(|| {
        // The second address is reached from the first, so the two ends differ.
        ip("link add near type veth peer name spare");
        ip("address add 192.0.2.1/24 dev near");
        ip("address add 192.0.2.9/24 dev near");
        ip("link set near up");
        let mock = as_user(NOBODY, || TcpListener::bind("192.0.2.9:0").unwrap());
        let addr: SocketAddr = mock.local_addr().unwrap();
        // `sock_diag` does not find a socket that is bound to a device.
        let (fd, device) = (std::os::fd::AsRawFd::as_raw_fd(&mock), c"near".as_ptr());
        // SAFETY: the kernel reads the four bytes of the name.
        let bound = unsafe {
            libc::setsockopt(
                fd,
                libc::SOL_SOCKET,
                libc::SO_BINDTODEVICE,
                device.cast(),
                4,
            )
        };
        assert_eq!(bound, 0);
        let client = std::thread::spawn(move || connect(&addr.to_string(), &Config::default()));
        let (stream, from) = as_user(NOBODY, || mock.accept().unwrap());
        assert_ne!(from.ip(), addr.ip());
        let mut raw = Raw(stream);
        let hello = raw.expect(raw::HELLO);
        raw.send(&raw::frame(raw::HELLO, &hello));
        assert!(raw.refusal().contains("another user"));
        assert_fails(client.join().unwrap(), ErrorKind::Refused, "uid 65534");
    });
}
