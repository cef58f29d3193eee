//! Replicated clusters of real servers, with a real etcd. `scripts/test replication` runs these.

/// Makes tests of functions that take a transport's name.
macro_rules! with_etcd {
    ($($test:ident),* $(,)?) => {
        mod shm {
            $(#[test] #[ignore = "needs etcd"] fn $test() { super::$test("shm") })*
        }
        mod tcp {
            $(#[test] #[ignore = "needs etcd"] fn $test() { super::$test("tcp") })*
        }
    };
}

mod access;
mod counting;
mod failover;
mod losses;
mod moves;
mod partition;
mod reports;
mod serving;

use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::time::{Duration, Instant};

use sparsewire::cluster::{self, ClusterStats};
use sparsewire::{Client, ClientConfig, transport};
use tempfile::TempDir;

use crate::stage::{own_host, spawn};
use crate::support::{PATIENCE, Process, sparsewire};

/// A loopback address that no other test has, so that fixed ports are free on it.
fn new_host() -> String {
    static NEXT: AtomicU8 = AtomicU8::new(100);
    own_host(NEXT.fetch_add(1, Relaxed)).replace(":0", "")
}

pub struct Etcd {
    pub url: String,
    process: Option<Process>,
    directory: TempDir,
    args: Vec<String>,
}

impl Etcd {
    pub fn start(args: &[&str]) -> Self {
        Self::at(format!("http://{}:2379", new_host()), args)
    }

    fn at(url: String, args: &[&str]) -> Self {
        let mut etcd = Self {
            url,
            process: None,
            directory: tempfile::tempdir().unwrap(),
            args: args.iter().map(|&arg| arg.into()).collect(),
        };
        etcd.restart();
        etcd
    }

    fn kill(&mut self) {
        self.process = None;
    }

    /// Servers wait for it to answer.
    fn restart(&mut self) {
        let (mut command, peer) = (Command::new("etcd"), "unix://peer:0");
        command
            .args([
                "--listen-client-urls",
                &self.url,
                "--advertise-client-urls",
                &self.url,
            ])
            .args([
                "--listen-peer-urls",
                peer,
                "--initial-advertise-peer-urls",
                peer,
            ])
            .args(["--initial-cluster=default=unix://peer:0", "--bcrypt-cost=4"])
            .args(["--heartbeat-interval=20", "--election-timeout=200"])
            .args(&self.args)
            .current_dir(self.directory.path())
            .stderr(Stdio::null());
        self.process = Some(Process(command.spawn().expect("etcd is installed")));
    }

    fn control(&self, args: &[&str]) -> String {
        let mut command = Command::new("etcdctl");
        command.args([
            "--endpoints",
            &self.url,
            "--command-timeout=60s",
            "--dial-timeout=60s",
        ]);
        let output = command.args(args).env("ETCDCTL_API", "3").output().unwrap();
        assert!(output.status.success(), "{args:?}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    pub fn keys(&self) -> String {
        self.control(&["get", "--prefix", "--keys-only", "/"])
    }
}

struct Replicated {
    servers: Vec<Process>,
    addresses: Vec<String>,
    etcd: Etcd,
    transport: String,
    args: Vec<String>,
    checkpoints: TempDir,
}

impl Replicated {
    fn start(transport: &str, servers: usize, args: &[&str]) -> Self {
        let mut cluster = Self::empty(Etcd::start(&[]), transport, servers, args);
        (0..servers).for_each(|_| cluster.add(&[]));
        cluster.await_health(servers);
        cluster
    }

    /// One whose first `servers` are yet to be added.
    fn empty(etcd: Etcd, transport: &str, servers: usize, args: &[&str]) -> Self {
        let servers = format!("--servers={servers}");
        let args = [&["--cluster=test", &servers, "--etcd", &etcd.url], args].concat();
        Self {
            servers: Vec::new(),
            addresses: Vec::new(),
            args: args.into_iter().map(Into::into).collect(),
            etcd,
            transport: transport.to_owned(),
            checkpoints: tempfile::tempdir().unwrap(),
        }
    }

    fn command(&self, address: &str) -> Command {
        let mut command = sparsewire();
        command
            .args([
                "serve",
                "--threads=2",
                "--listen",
                address,
                "--transport",
                &self.transport,
            ])
            .arg("--checkpoint-dir")
            .arg(self.checkpoints.path())
            .args(&self.args)
            .env("SPARSEWIRE_TIMEOUT", PATIENCE.as_secs().to_string())
            .env("SPARSEWIRE_SPIN", "never");
        command
    }

    fn serve(&self, address: &str, args: &[&str]) -> Process {
        let mut server = spawn(self.command(address).args(args));
        server.expect_line("listening on ");
        server
    }

    fn add(&mut self, args: &[&str]) {
        let host = self.etcd.url.split(['/', ':']).nth(3).unwrap();
        let address = format!("{host}:{}", 7070 + self.servers.len());
        self.servers.push(self.serve(&address, args));
        self.addresses.push(address);
    }

    /// Kills a server, unless it has ended, and starts another at its address.
    fn restart(&mut self, server: usize) {
        self.servers[server].kill();
        self.servers[server] = self.serve(&self.addresses[server], &[]);
    }

    fn config_with(&self, timeout: Duration) -> ClientConfig {
        let transport = transport::Config::from_env()
            .unwrap()
            .transports(&self.transport);
        ClientConfig::default()
            .servers(&self.addresses)
            .transport(
                transport
                    .unwrap()
                    .timeout(timeout)
                    .spin(transport::Spin::Never),
            )
            .round_timeout(PATIENCE)
    }

    fn config(&self) -> ClientConfig {
        self.config_with(PATIENCE)
    }

    fn client(&self) -> Client {
        Client::connect(&self.config()).unwrap()
    }

    fn status(&self, server: usize) -> ClusterStats {
        cluster::status(&self.addresses[server], &self.config()).unwrap()
    }

    #[track_caller]
    fn await_status(
        &self,
        server: usize,
        is_wanted: impl Fn(&ClusterStats) -> bool,
    ) -> ClusterStats {
        let start = Instant::now();
        loop {
            let status = self.status(server);
            if is_wanted(&status) {
                return status;
            }
            assert!(start.elapsed() < PATIENCE, "{status:#?}");
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    /// Waits until the first so many servers agree that they are a healthy cluster.
    #[track_caller]
    fn await_health(&self, servers: usize) -> ClusterStats {
        let is_whole = |it: &ClusterStats| {
            it.healthy
                && it.servers.len() == servers
                && it.servers.iter().all(|it| it.state == "up")
        };
        loop {
            let all =
                Vec::from_iter((0..servers).map(|server| self.await_status(server, is_whole)));
            if all.iter().all(|it| it.epoch == all[0].epoch) {
                return all[0].clone();
            }
        }
    }

    /// Checks that every shard has its backups, equal to its primary, and that none ever was not.
    #[track_caller]
    fn assert_copies_equal(&self, servers: usize) {
        let status = self.await_health(servers);
        let backups = cluster::verify(&self.addresses[0], &self.config()).unwrap();
        assert_eq!(backups, status.shards * (status.replicas - 1));
        assert!((0..servers).all(|server| self.status(server).failed_copies == 0));
    }

    /// The server that leads the most slots.
    fn leader(&self) -> usize {
        let status = self.status(0);
        let most = status
            .servers
            .iter()
            .max_by_key(|it| it.primary_slots)
            .unwrap();
        self.addresses
            .iter()
            .position(|it| *it == most.address)
            .unwrap()
    }

    /// Runs the `sparsewire` command, and returns whether it succeeded and all that it printed.
    fn run(&self, args: &[&str]) -> (bool, String) {
        let output = sparsewire().args(args).output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat());
        (output.status.success(), text.unwrap())
    }
}
