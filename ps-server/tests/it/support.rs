//! Starts servers and workers as processes, and runs one test over every transport.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use serde_json::Value;
use sparsewire::{Client, ClientConfig, Error, ErrorKind, Table, transport};

/// Long enough for a loaded machine, and for emulation.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Makes tests of functions that take a transport's name. `scripts/test-rdma` runs the RDMA ones.
macro_rules! on_every_transport {
    ($($test:ident),* $(,)?) => {
        mod shm {
            $(#[test] fn $test() { super::$test("shm") })*
        }
        mod tcp {
            $(#[test] fn $test() { super::$test("tcp") })*
        }
        mod rdma_in_guest {
            $(#[test] #[ignore = "needs an RDMA device"] fn $test() { super::$test("rdma") })*
        }
    };
}

/// A count of repetitions, cut down for the emulated guest.
pub fn scaled(transport: &str, count: usize) -> usize {
    if transport == "rdma" {
        count.div_ceil(50)
    } else {
        count
    }
}

/// Waits until `condition` holds.
#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "the condition never held");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// A child process that is killed when this is dropped.
pub struct Process(pub Child);

impl Process {
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    /// Stops it, and waits until every thread has stopped.
    pub fn stop(&self) {
        self.signal(Signal::STOP);
        waitpid(Some(Pid::from_child(&self.0)), WaitOptions::UNTRACED).unwrap();
    }

    pub fn descriptors(&self) -> usize {
        std::fs::read_dir(format!("/proc/{}/fd", self.0.id()))
            .unwrap()
            .count()
    }

    pub fn resident_bytes(&self) -> usize {
        let statm = std::fs::read_to_string(format!("/proc/{}/statm", self.0.id())).unwrap();
        statm.split(' ').nth(1).unwrap().parse::<usize>().unwrap() * rustix::param::page_size()
    }

    /// A size from its `/proc/PID/status`, such as `VmHWM`.
    pub fn status_bytes(&self, field: &str) -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.0.id())).unwrap();
        let line = status.lines().find(|line| line.starts_with(field)).unwrap();
        line.split_whitespace()
            .nth(1)
            .unwrap()
            .parse::<usize>()
            .unwrap()
            << 10
    }

    pub fn kill(&mut self) {
        _ = self.0.kill();
        self.0.wait().unwrap();
    }

    /// Reads its output up to a line that contains `marker`, and returns the rest of that line.
    pub fn expect_line(&mut self, marker: &str) -> String {
        // One byte at a time, so that nothing after the line is consumed.
        let mut lines = BufReader::with_capacity(1, self.0.stdout.as_mut().unwrap()).lines();
        let found = lines.find_map(|line| Some(line.unwrap().split_once(marker)?.1.to_owned()));
        found.unwrap_or_else(|| panic!("the process ended without printing {marker:?}"))
    }

    pub fn expect_success(mut self) {
        assert!(self.0.wait().unwrap().success());
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// The `sparsewire` command.
pub fn sparsewire() -> Command {
    Command::new(env!("CARGO_BIN_EXE_sparsewire"))
}

/// Starts `sparsewire serve`, and returns it with its address.
pub fn serve(listen: &str, args: &[&str]) -> (Process, String) {
    let mut command = sparsewire();
    command.args(["serve", "--listen", listen]).args(args);
    if !args.contains(&"--threads") {
        command.args(["--threads", "2"]);
    }
    let mut server = Process(command.stdout(Stdio::piped()).spawn().unwrap());
    let address = server.expect_line("listening on ");
    (server, address)
}

/// Server processes, and the transport that their clients use.
pub struct Cluster {
    pub transport: String,
    pub servers: Vec<Process>,
    pub addresses: Vec<String>,
}

impl Cluster {
    pub fn start(transport: &str, servers: usize) -> Self {
        Self::with_args(transport, servers, &[])
    }

    pub fn for_workers(transport: &str, servers: usize, workers: u32) -> Self {
        Self::with_args(transport, servers, &["--workers", &workers.to_string()])
    }

    pub fn with_args(transport: &str, servers: usize, args: &[&str]) -> Self {
        let (servers, addresses) = (0..servers).map(|_| serve("127.0.0.1:0", args)).unzip();
        Self {
            transport: transport.to_owned(),
            servers,
            addresses,
        }
    }

    pub fn transport_config(&self) -> transport::Config {
        transport::Config::default()
            .transports(&self.transport)
            .unwrap()
            .timeout(PATIENCE)
    }

    pub fn config(&self) -> ClientConfig {
        ClientConfig::default()
            .servers(&self.addresses)
            .transport(self.transport_config())
            .round_timeout(PATIENCE)
    }

    /// A client without a rank.
    pub fn client(&self) -> Client {
        let client = Client::connect(&self.config()).unwrap();
        assert!(
            client
                .transports()
                .iter()
                .all(|chosen| *chosen == self.transport)
        );
        client
    }

    pub fn worker(&self, rank: u32) -> Client {
        Client::connect(&self.config().rank(rank)).unwrap()
    }

    /// Runs `work` for each rank on a thread and a client of its own.
    pub fn run_workers<T: Send>(
        &self,
        workers: u32,
        work: impl Fn(Client, u32) -> T + Sync,
    ) -> Vec<T> {
        std::thread::scope(|scope| {
            let work = &work;
            let threads: Vec<_> = (0..workers)
                .map(|rank| scope.spawn(move || work(self.worker(rank), rank)))
                .collect();
            threads
                .into_iter()
                .map(|thread| thread.join().unwrap())
                .collect()
        })
    }

    /// Runs the current test again in another process, where [`child_role`] returns `role`.
    pub fn spawn_child(&self, role: &str) -> Process {
        let test = std::thread::current().name().unwrap().to_owned();
        let mut command = Command::new(std::env::current_exe().unwrap());
        command
            .args([&test, "--exact", "--include-ignored", "--nocapture"])
            .stdout(Stdio::piped());
        command
            .env("TEST_CHILD_ROLE", role)
            .env("SPARSEWIRE_SERVERS", self.addresses.join(","));
        command
            .env("SPARSEWIRE_TRANSPORT", &self.transport)
            .env("SPARSEWIRE_TIMEOUT", PATIENCE.as_secs().to_string());
        Process(command.spawn().unwrap())
    }
}

/// In a process from [`Cluster::spawn_child`], its role and the settings that reach the cluster.
pub fn child_role() -> Option<(String, ClientConfig)> {
    Some((
        std::env::var("TEST_CHILD_ROLE").ok()?,
        ClientConfig::from_env().unwrap(),
    ))
}

/// Makes a control request without a client, and returns the answer: null if that is empty.
pub fn ask(channel: &mut transport::Channel, seq: u64, message: &Value) -> Value {
    let body = message.to_string();
    channel
        .post(&[&1u64.to_le_bytes(), &seq.to_le_bytes(), body.as_bytes()])
        .unwrap();
    let reply = channel.recv().unwrap();
    assert_eq!(reply[0], 0x81, "{}", String::from_utf8_lossy(&reply[16..]));
    serde_json::from_slice(&reply[16..]).unwrap_or_default()
}

pub fn pull(table: &Table, keys: &[u64]) -> Vec<f32> {
    let mut rows = vec![f32::NAN; keys.len() * table.dim()];
    table.pull(keys, &mut rows).unwrap();
    rows
}

/// Seeded values in -1..1.
pub fn random_values(rng: &mut fastrand::Rng, len: usize) -> Vec<f32> {
    (0..len).map(|_| rng.f32() * 2.0 - 1.0).collect()
}

#[track_caller]
pub fn assert_close(got: &[f32], expected: &[f32], tolerance: f32) {
    assert_eq!(got.len(), expected.len());
    for (i, (got, expected)) in got.iter().zip(expected).enumerate() {
        assert!(
            (got - expected).abs() <= tolerance,
            "value {i} is {got}, not {expected}"
        );
    }
}

#[track_caller]
pub fn assert_error(error: Error, kind: ErrorKind, words: &[&str]) {
    let message = error.to_string();
    assert_eq!(error.kind(), kind, "{message}");
    for word in words {
        assert!(message.contains(word), "{word:?} is not in: {message}");
    }
}
