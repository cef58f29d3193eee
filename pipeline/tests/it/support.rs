//! Makes items, runs a test over every transport, and starts a test again as another process.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use sparsewire_pipeline::{Config, ErrorKind, Queue, QueueBuilder, Result, Tensor, Tensors};

/// Long enough for a loaded machine, and for emulation.
pub const PATIENCE: Duration = Duration::from_secs(120);
/// A time-out that is meant to pass.
pub const BRIEF: Duration = Duration::from_millis(20);
/// In place of a transport: threads of the host's process.
pub const LOCAL: &str = "local";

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

macro_rules! locally_and_on_every_transport {
    ($($test:ident),* $(,)?) => {
        mod local {
            $(#[test] fn $test() { super::$test(crate::support::LOCAL) })*
        }
        on_every_transport!($($test),*);
    };
}

/// A count of repetitions, cut down for the emulated guest.
pub fn scaled(transport: &str, count: i64) -> i64 {
    if transport == "rdma" {
        count / 20
    } else {
        count
    }
}

pub fn config(transport: &str) -> Config {
    let config = Config::default().timeout(PATIENCE);
    if transport == LOCAL {
        config
    } else {
        config.transports(transport).unwrap()
    }
}

pub fn host(builder: QueueBuilder, transport: &str) -> Queue {
    builder
        .listen("127.0.0.1:0", &config(transport))
        .build()
        .unwrap()
}

/// Another handle on a hosted queue.
pub fn join(host: &Queue, transport: &str) -> Queue {
    if transport == LOCAL {
        return host.clone();
    }
    let queue = Queue::connect(host.address().unwrap(), &config(transport)).unwrap();
    assert_eq!(queue.transport(), Some(transport));
    queue
}

pub fn item(number: i64) -> Tensors {
    large_item(number, 1)
}

/// `len` values that count up from `number`.
pub fn large_item(number: i64, len: usize) -> Tensors {
    let values: Vec<_> = (number..).take(len).collect();
    Tensors::new([Tensor::from_slice("n", &[len], &values).unwrap()]).unwrap()
}

/// The number of an item, which must be whole.
pub fn number(item: &Tensors) -> i64 {
    let values = item.get("n").unwrap().values::<i64>().unwrap();
    assert!(values.iter().copied().eq((values[0]..).take(values.len())));
    values[0]
}

#[track_caller]
pub fn pop(queue: &Queue) -> Option<i64> {
    queue.pop(PATIENCE).unwrap().as_ref().map(number)
}

#[track_caller]
pub fn push(queue: &Queue, numbers: impl IntoIterator<Item = i64>) {
    for number in numbers {
        queue.push(&item(number), PATIENCE).unwrap();
    }
}

pub fn drain(queue: &Queue) -> Vec<i64> {
    std::iter::from_fn(|| pop(queue)).collect()
}

#[track_caller]
pub fn assert_fails<T: std::fmt::Debug>(result: Result<T>, kind: ErrorKind, text: &str) {
    let error = result.unwrap_err();
    assert!(
        error.kind() == kind && error.to_string().contains(text),
        "{error:?}"
    );
}

/// Waits for something that announces itself in no other way.
#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "it never happened");
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// Starts `work` on a thread, and returns once that has had to wait in the pipeline crate.
pub fn blocked<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> std::thread::JoinHandle<T> {
    use std::{cell::Cell, sync::mpsc};
    thread_local! {
        static WAITING: Cell<Option<mpsc::Sender<()>>> = const { Cell::new(None) };
    }
    let (sender, checks) = mpsc::channel();
    let thread = std::thread::spawn(move || {
        WAITING.set(Some(sender));
        let check = || {
            let sender = WAITING.take().unwrap();
            let _ = sender.send(());
            WAITING.set(Some(sender));
            false
        };
        sparsewire_pipeline::interruptible(check, work)
    });
    // Several, so that the host too has had time to see the request.
    for _ in 0..4 {
        checks.recv_timeout(PATIENCE).expect("it did not wait");
    }
    thread
}

/// A child process that is killed when this is dropped.
pub struct Process(Child);

impl Process {
    /// Runs the current test again in another process, where [`child_role`] returns `role`.
    pub fn spawn(role: &str) -> Self {
        let test = std::thread::current().name().unwrap().to_owned();
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args([&test, "--exact", "--include-ignored", "--nocapture"]);
        Self(
            command
                .env("TEST_CHILD_ROLE", role)
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()
                .unwrap(),
        )
    }

    pub fn id(&self) -> u32 {
        self.0.id()
    }

    pub fn close_input(&mut self) {
        self.0.stdin = None;
    }

    pub fn freeze(&self) {
        let pid = Pid::from_child(&self.0);
        kill_process(pid, Signal::STOP).unwrap();
        waitpid(Some(pid), WaitOptions::UNTRACED).unwrap();
    }

    pub fn thaw(&self) {
        kill_process(Pid::from_child(&self.0), Signal::CONT).unwrap();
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
        let _ = self.0.kill();
        self.0.wait().unwrap();
    }
}

pub fn child_role() -> Option<String> {
    std::env::var("TEST_CHILD_ROLE").ok()
}

/// For a child: says that it is ready, and waits to be killed.
pub fn await_death() {
    println!("ready to die");
    std::thread::sleep(PATIENCE);
}
