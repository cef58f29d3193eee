//! Training over real verbs, between the Soft-RoCE guest's two devices. These tests change the
//! guest's network, so they run one at a time, and nowhere else.
#![allow(unsafe_code)]

use std::process::Command;
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, setrlimit};
use sparsewire::transport::rdma::Rdma;
use sparsewire::{Client, ClientConfig, ErrorKind, transport};

use crate::sparse::plain_sgd;
use crate::stage::{again, cluster_of, expect_pass, train_exactly};
use crate::support::{Cluster, child_role, eventually, sparsewire};

fn shell(script: &str) -> String {
    let is_guest = std::env::var_os("SOFTROCE_GUEST").is_some();
    assert!(is_guest, "run this with scripts/test-rdma");
    let output = Command::new("sh").args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{script}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// A fault in the guest's network, until it is dropped.
struct Fault;

impl Fault {
    fn new(script: &str) -> Self {
        shell(script);
        Self
    }
}

impl Drop for Fault {
    fn drop(&mut self) {
        shell("softroce-repair");
        for device in ["rxe0", "rxe1"] {
            let rdma = Rdma::from_env_with(&[("SPARSEWIRE_IB_HCA", device)]).unwrap();
            eventually(|| rdma.report(None).problem.is_none());
        }
    }
}

/// Servers on one device, and the transport for clients on the other.
fn across_the_link(servers: usize, settings: &[(&str, &str)]) -> (Cluster, transport::Config) {
    let on = |device| [&[("SPARSEWIRE_IB_HCA", device)], settings].concat();
    let serve = |_| {
        let mut command = sparsewire();
        command
            .args(["serve", "--listen", "127.0.0.1:0", "--workers", "2"])
            .envs(on("rxe0"));
        command
    };
    let cluster = cluster_of("rdma", (0..servers).map(serve));
    let transport = cluster
        .transport_config()
        .register(Rdma::from_env_with(&on("rxe1")).unwrap());
    (cluster, transport)
}

#[test]
#[ignore = "needs the Soft-RoCE guest: scripts/test-rdma"]
fn synchronous_training_is_exact_under_packet_loss() {
    let _fault = Fault::new("for n in 0 1; do tc qdisc add dev rx$n root netem loss 2%; done");
    // A loss at the end of a burst costs one acknowledgement timeout, so make that 134 ms.
    let (cluster, transport) = across_the_link(2, &[("SPARSEWIRE_IB_TIMEOUT", "15")]);
    let config = cluster.config().transport(transport);
    let clients = [0, 1].map(|rank| Client::connect(&config.clone().rank(rank)).unwrap());
    std::thread::scope(|scope| {
        for client in &clients {
            scope.spawn(|| train_exactly(client, 20, 512));
        }
    });
    for interface in ["rx0", "rx1"] {
        let counts = shell(&format!("tc -s qdisc show dev {interface}"));
        assert!(
            counts.contains("(dropped ") && !counts.contains("(dropped 0,"),
            "{counts}"
        );
    }
}

#[test]
#[ignore = "needs the Soft-RoCE guest: scripts/test-rdma"]
fn a_link_taken_down_names_the_server_and_the_completion_status() {
    let (cluster, transport) = across_the_link(1, &[]);
    let deadline = transport::Config::default().get_timeout();
    let client = Client::connect(&cluster.config().transport(transport.timeout(deadline))).unwrap();
    let table = client.sparse_table("t", 1, &plain_sgd()).unwrap();
    table.push(&[1], &[1.0]).unwrap();

    let _fault = Fault::new("ip link set rx1 down");
    let start = Instant::now();
    let error = table.push(&[1], &[1.0]).unwrap_err();
    println!("after {:?}: {error}", start.elapsed());
    assert!(
        start.elapsed() < deadline + Duration::from_secs(2),
        "{error}"
    );
    assert_eq!(error.kind(), ErrorKind::Disconnected, "{error}");
    for part in [&cluster.addresses[0], "completion status", "IBV_WC_"] {
        assert!(error.to_string().contains(part), "{error}");
    }
}

/// Becomes a user without the right to ignore the memlock limit.
fn drop_privileges(memlock_bytes: u64) {
    let (current, maximum) = (Some(memlock_bytes), Some(memlock_bytes));
    setrlimit(Resource::Memlock, Rlimit { current, maximum }).unwrap();
    // SAFETY: it takes no pointers.
    assert_eq!(unsafe { libc::setuid(65534) }, 0);
}

fn serve_unprivileged(memlock_bytes: u64) {
    drop_privileges(memlock_bytes);
    let args = [
        "sparsewire",
        "serve",
        "--listen",
        "127.0.0.1:0",
        "--workers",
        "4",
    ];
    assert_eq!(sparsewire_server::cli::run(args), 0);
}

#[test]
#[ignore = "needs the Soft-RoCE guest: scripts/test-rdma"]
fn two_servers_and_four_workers_train_within_an_unprivileged_8_mib() {
    if let Some((role, config)) = child_role() {
        let Ok(rank) = role.parse() else {
            return serve_unprivileged(8 << 20);
        };
        drop_privileges(8 << 20);
        let client = Client::connect(&config.rank(rank)).unwrap();
        assert_eq!(client.transports(), ["rdma"; 2]);
        train_exactly(&client, 3, 4096);
        let servers = client.server_stats().unwrap();
        assert!(
            servers
                .iter()
                .all(|server| (1..8 << 20).contains(&server.rdma_pinned_bytes))
        );
        return;
    }
    let cluster = cluster_of("rdma", ["server"; 2].map(|role| again(&[], role)));
    let workers = ["0", "1", "2", "3"].map(|rank| cluster.spawn_child(rank));
    workers.into_iter().for_each(expect_pass);
}

#[test]
#[ignore = "needs the Soft-RoCE guest: scripts/test-rdma"]
fn a_64_kib_limit_on_either_side_gives_the_limit_the_need_and_the_remedy() {
    // The two sides belong to different users.
    const TOKEN: &str = "a token that both of them have";
    let with_token = |mut server: Command| {
        server.env("SPARSEWIRE_TOKEN", TOKEN);
        cluster_of("rdma", [server])
    };
    let expect_refusal = |config: ClientConfig, side: &str| {
        let config = config.transport(Cluster::start("rdma", 0).transport_config().token(TOKEN));
        let error = Client::connect(&config).unwrap_err().to_string();
        let remedies = ["ulimit -l", "SPARSEWIRE_IB_RING_BYTES"];
        for part in [
            [side, "memlock limit is 64 KiB", "needs at least"].as_slice(),
            &remedies,
        ]
        .concat()
        {
            assert!(error.contains(part), "{error}");
        }
    };
    match child_role() {
        Some((role, _)) if role == "server" => serve_unprivileged(64 << 10),
        Some((_, config)) => {
            drop_privileges(64 << 10);
            expect_refusal(config, "on the client");
        }
        None => {
            let mut server = crate::support::sparsewire();
            server.args(["serve", "--listen", "127.0.0.1:0"]);
            let roomy = with_token(server);
            expect_pass(roomy.spawn_child("client"));
            let cramped = with_token(again(&[], "server"));
            expect_refusal(cramped.config(), "on the server");
        }
    }
}
