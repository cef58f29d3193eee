//! Real verbs, between the Soft-RoCE guest's two devices. These tests change the guest's network,
//! so they run one at a time, and nowhere else.
#![allow(unsafe_code)]

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use rustix::process::{Resource, Rlimit, setrlimit};
use sparsewire_transport::conformance::Suite;
use sparsewire_transport::rdma::Rdma;
use sparsewire_transport::{
    Channel, Config, ErrorKind, Event, Listener, Poller, RegisteredBuffer, connect,
};

const TIMEOUT: Duration = Duration::from_secs(120);
/// Tells a test that it is a helper process, and which.
const ROLE: &str = "SPARSEWIRE_TEST_ROLE";

fn defaults() -> Config {
    assert!(
        env::var_os("SOFTROCE_GUEST").is_some(),
        "run this with scripts/test-rdma"
    );
    Config::default()
        .timeout(TIMEOUT)
        .transports("rdma")
        .unwrap()
}

fn on(device: &str, settings: &[(&str, &str)]) -> Config {
    let settings = [&[("SPARSEWIRE_IB_HCA", device)], settings].concat();
    defaults().register(Rdma::from_env_with(&settings).unwrap())
}

fn pair(client: &Config, server: &Config) -> (Channel, Channel) {
    let listener = Listener::bind("127.0.0.1:0", server).unwrap();
    (
        connect(listener.local_addr(), client).unwrap(),
        listener.accept(TIMEOUT).unwrap(),
    )
}

fn talk(client: &mut Channel, server: &mut Channel) {
    let bytes: Vec<u8> = (0..100_000u32).map(|n| (n % 251) as u8).collect();
    client.send(&bytes).unwrap();
    assert!(*server.recv().unwrap() == *bytes);
    server.send(b"thanks").unwrap();
    assert_eq!(&*client.recv().unwrap(), b"thanks");
}

fn shell(script: &str) -> String {
    let output = Command::new("sh")
        .args(["-ec", script])
        .stderr(Stdio::inherit())
        .output()
        .unwrap();
    assert!(output.status.success(), "{script} failed");
    String::from_utf8(output.stdout).unwrap()
}

/// A fault in the guest's network, until it is dropped.
struct Fault;

impl Fault {
    fn new(script: &str) -> Self {
        defaults();
        shell(script);
        Self
    }
}

impl Drop for Fault {
    fn drop(&mut self) {
        shell("softroce-repair");
        let start = Instant::now();
        let is_usable = |device: &str| {
            Rdma::from_env_with(&[("SPARSEWIRE_IB_HCA", device)])
                .unwrap()
                .report(None)
                .problem
                .is_none()
        };
        while !(is_usable("rxe0") && is_usable("rxe1")) && start.elapsed() < TIMEOUT {
            thread::sleep(Duration::from_millis(50));
        }
    }
}

fn own_arguments() -> [String; 4] {
    [
        "--exact",
        thread::current().name().unwrap(),
        "--ignored",
        "--nocapture",
    ]
    .map(String::from)
}

fn packets_sent(interface: &str) -> u64 {
    let count =
        std::fs::read_to_string(format!("/sys/class/net/{interface}/statistics/tx_packets"));
    count.unwrap().trim().parse().unwrap()
}

fn conform(settings: &[(&str, &str)], max_bytes: usize) {
    let before = packets_sent("rx1");
    let suite = Suite::new(on("rxe0", settings)).client_config(on("rxe1", settings));
    let report = suite
        .max_bytes(max_bytes)
        .peer_process(own_arguments())
        .run();
    assert_eq!(report.passed.len(), Suite::cases().count());
    assert!(
        packets_sent("rx1") - before > 1000,
        "the traffic did not cross the link"
    );
}

#[test]
#[ignore = "needs the Soft-RoCE guest: scripts/test-rdma"]
fn the_conformance_suite_passes() {
    conform(&[], 8 << 20);
}

#[test]
#[ignore = "needs the Soft-RoCE guest: scripts/test-rdma"]
fn the_conformance_suite_passes_under_packet_loss() {
    // The suite's peer process comes through here too, and finds the fault in place.
    let is_peer = shell("tc qdisc show dev rx0").contains("netem");
    let _fault = (!is_peer)
        .then(|| Fault::new("for n in 0 1; do tc qdisc add dev rx$n root netem loss 2%; done"));
    // A loss at the end of a burst costs one acknowledgement timeout, so make that 134 ms.
    conform(&[("SPARSEWIRE_IB_TIMEOUT", "15")], 256 << 10);
    let statistics = shell("tc -s qdisc show dev rx1");
    assert!(
        statistics.contains("(dropped ") && !statistics.contains("(dropped 0,"),
        "{statistics}"
    );
}

#[test]
#[ignore = "needs the Soft-RoCE guest: scripts/test-rdma"]
fn the_defaults_work_over_any_control_socket_and_use_both_devices() {
    // A success ends any suspicion that an earlier test has cast on the two ports.
    drop(pair(&on("rxe0", &[]), &on("rxe1", &[])));
    let before = packets_sent("rx0");
    // The clients share a turn, so the server's turns are consecutive.
    let clients = Poller::new(&defaults()).unwrap();
    for address in [
        "127.0.0.1:0",
        "192.0.2.2:0",
        "unix:/dev/shm/sparsewire-test",
    ] {
        let config = defaults().token("sesame");
        let listener = Listener::bind(address, &config).unwrap();
        let join = |config: &Config| {
            let mut client = clients
                .handle()
                .connect(listener.local_addr(), config)
                .unwrap();
            let mut server = listener.accept(TIMEOUT).unwrap();
            talk(&mut client, &mut server);
            (client, server)
        };
        let _pairs = [&config; 3].map(join);
        for device in ["rxe0", "rxe1"] {
            let pairs = shell(&format!("rdma resource show qp link {device}/1"));
            assert!(pairs.contains(" type RC "), "{device}: {pairs}");
        }
        // Those keep to a rail, which here is one device. One of these crosses the link.
        let _pairs = [&on("rxe1", &[]).token("sesame"); 2].map(join);
    }
    assert!(packets_sent("rx0") > before);

    let report = Rdma::from_env().unwrap().report("192.0.2.2".parse().ok());
    assert_eq!((&report.library_problem, &report.problem), (&None, &None));
    let mut found: Vec<_> = report
        .devices
        .iter()
        .map(|device| {
            let (port, gid) = (&device.ports[0], device.ports[0].gid.as_ref().unwrap());
            format!(
                "{} {} {} {} {} {}",
                device.name, port.state, port.mtu_bytes, gid.index, gid.address, gid.reason
            )
        })
        .collect();
    found.sort();
    assert_eq!(
        found,
        [
            "rxe0 active 4096 1 192.0.2.1 RoCE v2 over IPv4",
            "rxe1 active 4096 1 192.0.2.2 RoCE v2 on the control socket's address"
        ]
    );
}

#[test]
#[ignore = "needs the Soft-RoCE guest: scripts/test-rdma"]
fn a_link_taken_down_names_the_peer_and_the_completion_status() {
    let (mut client, mut server) = pair(&on("rxe0", &[]), &on("rxe1", &[]));
    talk(&mut client, &mut server);
    let _fault = Fault::new("ip link set rx1 down");
    client.set_timeout(Config::default().get_timeout());
    let error = client
        .send(b"anyone?")
        .and_then(|()| client.recv().map(drop))
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Io, "{error}");
    let text = error.to_string();
    assert!(
        text.contains(client.peer())
            && text.contains("completion status")
            && text.contains("IBV_WC_RETRY_EXC_ERR"),
        "{text}"
    );
}

#[test]
#[ignore = "needs the Soft-RoCE guest: scripts/test-rdma"]
fn a_fabric_that_loses_everything_ends_on_tcp_with_a_warning() {
    let _fault = Fault::new("tc qdisc add dev rx0 root netem loss 100%");
    let config = |device| {
        on(device, &[("SPARSEWIRE_IB_TIMEOUT", "14")])
            .transports("rdma,tcp")
            .unwrap()
    };
    let log = tempfile::NamedTempFile::new().unwrap();
    let logger = tracing_subscriber::fmt()
        .with_max_level(tracing::Level::WARN)
        .with_writer(log.reopen().unwrap())
        .finish();
    tracing::subscriber::set_global_default(logger).unwrap();
    let (mut client, mut server) = pair(&config("rxe0"), &config("rxe1"));
    assert_eq!(client.transport(), "tcp");
    talk(&mut client, &mut server);
    let log = std::fs::read_to_string(log.path()).unwrap();
    assert!(
        log.contains("uses TCP, although this host has the RDMA device rxe")
            && log.contains("192.0.2.2"),
        "{log}"
    );
}

#[test]
#[ignore = "needs the Soft-RoCE guest: scripts/test-rdma"]
fn a_process_that_forks_after_connecting_goes_on_working() {
    let (mut client, mut server) = pair(&on("rxe0", &[]), &on("rxe1", &[]));
    talk(&mut client, &mut server);
    client.send(b"sent before the fork").unwrap();
    let mut buffer = RegisteredBuffer::new(4096).unwrap();
    let grant = client.grant(&mut buffer, 0..4096, TIMEOUT).unwrap();
    // SAFETY: the other threads hold no lock that the child needs, and the child ends in `_exit`.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            let open = std::fs::read_dir("/proc/self/fd")
                .unwrap()
                .filter_map(|fd| fd.unwrap().path().read_link().ok());
            assert_eq!(
                open.filter(|file| file.to_string_lossy().contains("infiniband"))
                    .count(),
                0
            );
            assert_eq!(
                client.send(b"stolen").unwrap_err().kind(),
                ErrorKind::Forked
            );
            assert_eq!(buffer.bytes().unwrap_err().kind(), ErrorKind::Forked);
            drop((client, server, grant, buffer));
            let (mut client, mut server) = pair(&on("rxe0", &[]), &on("rxe1", &[]));
            talk(&mut client, &mut server);
        }));
        // SAFETY: it takes no pointers, and skips the parent's exit handlers.
        unsafe { libc::_exit(outcome.is_err().into()) };
    }
    assert_eq!(&*server.recv().unwrap(), b"sent before the fork");
    (0..4).for_each(|_| talk(&mut client, &mut server));
    let child = rustix::process::Pid::from_raw(child);
    let (_, status) = rustix::process::waitpid(child, rustix::process::WaitOptions::empty())
        .unwrap()
        .unwrap();
    assert_eq!(status.exit_status(), Some(0));
    server.post_write(grant.token(), 0, &[9; 4096]).unwrap();
    talk(&mut client, &mut server);
    grant.revoke().unwrap();
    assert!(buffer.bytes().unwrap() == [9; 4096]);
}

/// Serves until `count` channels have come and gone, and returns the most that was pinned.
fn echo(mut poller: Poller, count: usize) -> u64 {
    let (mut events, mut closed, mut pinned_bytes) = (Vec::new(), 0, 0);
    while closed < count {
        poller.poll(&mut events, TIMEOUT).unwrap();
        assert!(!events.is_empty());
        for &event in &events {
            match event {
                Event::Accepted(_) => {
                    pinned_bytes =
                        pinned_bytes.max(Rdma::from_env().unwrap().report(None).pinned_bytes)
                }
                Event::Readable(id) => {
                    let channel = poller.channel(id).unwrap();
                    match channel
                        .try_recv()
                        .map(|message| message.map(|bytes| bytes.to_vec()))
                    {
                        Ok(message) => message
                            .iter()
                            .for_each(|message| channel.post(&[message]).unwrap()),
                        Err(error) => {
                            assert_eq!(error.kind(), ErrorKind::Closed, "{error}");
                            closed += poller.remove(id).iter().count();
                        }
                    }
                }
                _ => {}
            }
        }
    }
    pinned_bytes
}

#[test]
#[ignore = "needs the Soft-RoCE guest: scripts/test-rdma"]
fn completion_queues_are_added_while_their_links_are_busy() {
    const CLIENTS: u8 = 20;
    let poller = Poller::new(&defaults()).unwrap();
    let listener = Listener::bind("127.0.0.1:0", &on("rxe0", &[]).ring_bytes(16 << 10)).unwrap();
    let acceptor = listener.serve(vec![poller.handle()]).unwrap();
    let server = thread::spawn(move || echo(poller, CLIENTS.into()));
    let mut clients: Vec<Channel> = Vec::new();
    for round in 0..CLIENTS {
        clients
            .iter_mut()
            .for_each(|client| client.send(&[round]).unwrap());
        let newest = connect(acceptor.local_addr(), &on("rxe1", &[])).unwrap();
        clients
            .iter_mut()
            .for_each(|client| assert_eq!(*client.recv().unwrap(), [round]));
        clients.push(newest);
    }
    // Each queue pair counts twice, for its sends and its receives.
    let queues = shell("rdma resource show cq dev rxe0");
    let users = |line: &str| {
        line.split_once(" users ")?
            .1
            .split(' ')
            .next()?
            .parse()
            .ok()
    };
    // The kernel's own queue has a name in brackets.
    let ours = queues.lines().filter(|line| !line.contains('['));
    let mut users: Vec<u32> = ours.filter_map(users).collect();
    users.sort_unstable();
    assert_eq!(users, [1, 1, 2, 4, 4, 8].map(|links| 2 * links), "{queues}");
    clients
        .into_iter()
        .for_each(|client| client.close().unwrap());
    server.join().unwrap();
}

/// Becomes a user without the right to ignore the memlock limit.
fn drop_privileges(soft_bytes: u64, hard_bytes: u64) {
    setrlimit(
        Resource::Memlock,
        Rlimit {
            current: Some(soft_bytes),
            maximum: Some(hard_bytes),
        },
    )
    .unwrap();
    // SAFETY: it takes no pointers.
    assert_eq!(unsafe { libc::setuid(65534) }, 0);
}

/// This test again, as another process. It is killed if it is dropped unfinished.
struct Helper(Child);

impl Helper {
    fn start(role: &str) -> Self {
        let mut command = Command::new(env::current_exe().unwrap());
        command
            .args(own_arguments())
            .env(ROLE, role)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        Self(command.spawn().unwrap())
    }

    /// What it prints after `label`.
    fn answer(&mut self, label: &str) -> String {
        let mut lines = BufReader::with_capacity(1, self.0.stdout.as_mut().unwrap()).lines();
        let answer = lines.find_map(|line| Some(line.unwrap().split_once(label)?.1.to_owned()));
        answer.unwrap_or_else(|| panic!("the helper ended without {label:?}"))
    }

    /// Closes its input, and waits for it to succeed.
    fn finish(mut self) {
        assert!(self.0.wait().unwrap().success());
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[test]
#[ignore = "needs the Soft-RoCE guest: scripts/test-rdma"]
fn two_servers_and_four_workers_fit_an_unprivileged_8_mib() {
    if let Ok(role) = env::var(ROLE) {
        // The backend has to raise the soft limit by itself.
        drop_privileges(64 << 10, 8 << 20);
        if role == "server" {
            let poller = Poller::new(&defaults()).unwrap();
            let acceptor = Listener::bind("127.0.0.1:0", &defaults())
                .unwrap()
                .serve(vec![poller.handle()])
                .unwrap();
            println!("listening on {}", acceptor.local_addr());
            return assert_eq!(echo(poller, 4), 4 * (512 << 10));
        }
        let mut channels: Vec<_> = role
            .split(',')
            .map(|address| connect(address, &defaults()).unwrap())
            .collect();
        // With these the six processes pin 12 MiB, which shows that each has a limit of its own.
        let mut buffer = RegisteredBuffer::new(512 << 10).unwrap();
        buffer.bytes_mut().unwrap().fill(7);
        for channel in &mut channels {
            channel.post_from(&[], &buffer, 0..300_000).unwrap();
            assert!(*channel.recv().unwrap() == [7; 300_000]);
        }
        let report = Rdma::from_env().unwrap().report(None);
        assert_eq!(report.memlock_soft_bytes, Some(8 << 20));
        println!("pinned {}", report.pinned_bytes);
        std::io::stdin().lines().count();
        return channels
            .into_iter()
            .for_each(|channel| channel.close().unwrap());
    }
    let mut servers = ["server"; 2].map(Helper::start);
    let addresses = servers
        .each_mut()
        .map(|server| server.answer("listening on "))
        .join(",");
    let mut workers = [&*addresses; 4].map(Helper::start);
    assert_eq!(
        workers.each_mut().map(|worker| worker.answer("pinned ")),
        ["2097152"; 4]
    );
    workers.into_iter().chain(servers).for_each(Helper::finish);
}

#[test]
#[ignore = "needs the Soft-RoCE guest: scripts/test-rdma"]
fn a_64_kib_limit_gives_the_limit_the_need_and_the_remedy() {
    // The two ends belong to different users.
    const TOKEN: &str = "a token that both of them have";
    if let Ok(address) = env::var(ROLE) {
        drop_privileges(64 << 10, 64 << 10);
        println!(
            "error: {}",
            connect(&address, &defaults().token(TOKEN)).unwrap_err()
        );
        // The remedy that needs no administrator works.
        let mut channel = connect(
            &address,
            &on("rxe", &[("SPARSEWIRE_IB_RING_BYTES", "16KiB")]).token(TOKEN),
        )
        .unwrap();
        let error = channel
            .register(&RegisteredBuffer::new(1 << 20).unwrap())
            .unwrap_err()
            .to_string();
        assert!(
            error.contains("cannot pin 1 MiB for a buffer") && error.contains("limit is 64 KiB"),
            "{error}"
        );
        channel.send(&[7; 100_000]).unwrap();
        return channel.close().unwrap();
    }
    let listener = Listener::bind("127.0.0.1:0", &defaults().token(TOKEN)).unwrap();
    let mut helper = Helper::start(listener.local_addr());
    let error = helper.answer("error: ");
    for part in [
        listener.local_addr(),
        "the memlock limit is 64 KiB",
        "needs at least 616 KiB",
        "ulimit -l",
        "SPARSEWIRE_IB_RING_BYTES",
    ] {
        assert!(error.contains(part), "{error}");
    }
    let mut channel = listener.accept(TIMEOUT).unwrap();
    assert!(*channel.recv().unwrap() == [7; 100_000]);
    helper.finish();
}
