//! Jobs, as real processes. Most workers are `sparsewire doctor --job`, which checks a round's sum.

mod coordinator;
mod launch;
mod meeting;
mod nodes;
mod options;
mod replication;
mod report;
mod torchrun;

use std::fs::{self, File};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

use crate::support::{PATIENCE, Process};

const SPARSEWIRE: &str = env!("CARGO_BIN_EXE_sparsewire");
const DOCTOR: [&str; 3] = [SPARSEWIRE, "doctor", "--job"];

/// A command that no launcher around the tests has a say in.
pub fn command(words: &[&str]) -> Command {
    let mut command = Command::new(words[0]);
    command.args(&words[1..]).stdin(Stdio::null()).env_clear();
    let kept = ["PATH", "LD_LIBRARY_PATH", "LLVM_PROFILE_FILE"];
    command.envs(std::env::vars().filter(|(name, _)| kept.contains(&name.as_str())));
    let patience = PATIENCE.as_secs().to_string();
    command.env("SPARSEWIRE_TIMEOUT", &patience);
    command.env("SPARSEWIRE_ROUND_TIMEOUT", &patience);
    command
}

fn launch(options: &str, program: &[&str]) -> Command {
    let mut command = command(&[SPARSEWIRE, "launch"]);
    command.args(options.split_whitespace()).arg("--");
    command.args(program);
    command
}

/// The words that run the current test again, where `TEST_PART` tells it what to do.
fn this_test(part: &str) -> Vec<String> {
    let program = std::env::current_exe().unwrap().display().to_string();
    let test = std::thread::current().name().unwrap().to_owned();
    let part = format!("TEST_PART={part}");
    [
        "env",
        &part,
        &program,
        &test,
        "--exact",
        "--include-ignored",
        "--nocapture",
    ]
    .map(Into::into)
    .into()
}

fn words(owned: &[String]) -> Vec<&str> {
    owned.iter().map(String::as_str).collect()
}

fn part() -> Option<String> {
    std::env::var("TEST_PART").ok()
}

/// A port that nothing has, outside the range that the kernel gives out by itself.
fn free_port() -> u16 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    loop {
        let turn = std::process::id() % 100 * 40 + NEXT.fetch_add(1, Ordering::Relaxed);
        let port = 10_000 + (turn % 4_000) as u16;
        if std::net::TcpListener::bind(("127.0.0.1", port)).is_ok() {
            return port;
        }
    }
}

#[track_caller]
fn eventually<T>(what: impl Fn() -> String, mut probe: impl FnMut() -> Option<T>) -> T {
    let since = Instant::now();
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(since.elapsed() < PATIENCE, "still waiting for {}", what());
        std::thread::sleep(Duration::from_millis(20));
    }
}

fn is_alive(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

#[track_caller]
fn expect_gone(pids: &[u32]) {
    eventually(
        || format!("the end of {pids:?}"),
        || pids.iter().all(|&pid| !is_alive(pid)).then_some(()),
    );
}

/// The processes that any thread of `pid` has started, in order.
fn children(pid: u32) -> Vec<u32> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let lists = threads.flat_map(|thread| fs::read_to_string(thread.path().join("children")));
    let lists: String = lists.collect();
    let ids = lists.split_whitespace();
    ids.map(|id| id.parse().unwrap()).collect()
}

fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

/// A process, and all that it has written to either stream.
pub struct Running {
    process: Process,
    log: NamedTempFile,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        let append = || File::options().append(true).open(log.path()).unwrap();
        let child = command.stdout(append()).stderr(append()).spawn().unwrap();
        Self {
            process: Process(child),
            log,
        }
    }

    fn id(&self) -> u32 {
        self.process.0.id()
    }

    fn output(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log.path()).unwrap()).into_owned()
    }

    /// Waits for `count` lines with `marker`, and returns what follows it in each.
    #[track_caller]
    fn expect_lines(&self, marker: &str, count: usize) -> Vec<String> {
        eventually(
            || format!("{count} of {marker:?} in:\n{}", self.output()),
            || Some(after(&self.output(), marker)).filter(|found| found.len() >= count),
        )
    }

    /// Waits for the process to exit with `status`, and returns its output.
    #[track_caller]
    pub fn expect_exit(mut self, status: i32) -> String {
        let log = self.log.path();
        let exit = eventually(
            || format!("the end of:\n{}", fs::read_to_string(log).unwrap()),
            || self.process.0.try_wait().unwrap(),
        );
        let output = self.output();
        assert_eq!(exit.code(), Some(status), "{exit}:\n{output}");
        output
    }
}

/// What follows `marker` in each whole line that has it, sorted.
fn after(output: &str, marker: &str) -> Vec<String> {
    let lines = output.split_inclusive('\n');
    let rests = lines.filter_map(|line| Some(line.strip_suffix('\n')?.split_once(marker)?.1));
    let mut rests: Vec<String> = rests.map(Into::into).collect();
    rests.sort();
    rests
}

#[track_caller]
pub fn assert_has(output: &str, words: &str) {
    assert!(output.contains(words), "{words:?} is not in:\n{output}");
}

/// Checks the output of `doctor --job`: each rank once, with an exact round on every server.
#[track_caller]
fn assert_job_ran(output: &str, servers: usize, workers: usize) {
    let ranks: Vec<_> = (0..workers).map(|r| format!("{r} of {workers}")).collect();
    assert_eq!(after(output, "  rank "), ranks, "{output}");
    assert_eq!(after(output, "is exact").len(), workers, "{output}");
    let paths = after(output, "ok      server ");
    assert_eq!(paths.len(), servers * workers, "{output}");
}
