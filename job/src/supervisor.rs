//! Watches a launch's processes, and stops them in order: workers, then servers, then strays.

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::deadline::TICK;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use signal_hook::consts::{SIGHUP, SIGUSR1, SIGUSR2};
use signal_hook::iterator::{Handle, Signals};
use sparsewire_protocol::{Error, ErrorKind, Result};

use crate::child::{self, Exit};
use crate::guard::{self, Guard};
use crate::output::{self, Sink, Source};
use crate::{failed, node, spawn_thread};

/// From SIGTERM to SIGKILL, for the workers of a job that has failed.
const FAILURE_GRACE: Duration = Duration::from_secs(5);
/// How long the last output may take to be read from here.
const DRAINING: Duration = Duration::from_secs(30);

/// A server that has been started again so often within this time is left dead.
const RESTARTS: (usize, Duration) = (10, Duration::from_secs(10));

enum Event {
    Listening(usize, String),
    Exited(usize, Exit),
    Signalled(i32),
}

struct Process {
    source: Source,
    child: Child,
    address: Option<String>,
    is_running: bool,
    /// For a server whose shards have copies elsewhere.
    successor: Option<Successor>,
}

/// How a server is started again.
struct Successor {
    command: Box<dyn Fn() -> Result<Command>>,
    line: Vec<u8>,
    /// When that has been done, of late.
    times: Vec<Instant>,
}

pub(crate) struct Supervisor {
    processes: Vec<Process>,
    guard: Option<Guard>,
    id: String,
    sink: Sink,
    relays: Vec<JoinHandle<()>>,
    events: Receiver<Event>,
    sender: Sender<Event>,
    signals: Option<Handle>,
    grace: Duration,
    /// When those who were told to stop are killed.
    deadline: Option<Instant>,
    is_signalled: bool,
    /// The first failure, and the status that it gives.
    failure: Option<(u8, String)>,
    /// Set by other threads when there is an event that should end a wait for other nodes.
    pub alarm: Arc<AtomicBool>,
}

fn is_worker(source: Source) -> bool {
    matches!(source, Source::Worker(_))
}

fn is_ending(signal: i32) -> bool {
    !matches!(signal, SIGUSR1 | SIGUSR2)
}

/// Whether this process was started with SIGHUP ignored, as by `nohup`.
fn ignores_hangups() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let mask = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    mask.is_some_and(|mask| mask & (1 << (SIGHUP - 1)) != 0)
}

impl Supervisor {
    pub fn start(cli: &[OsString], id: &str, sink: Sink, grace: Duration) -> Result<Self> {
        let (sender, events) = mpsc::channel();
        Ok(Self {
            processes: Vec::new(),
            guard: Some(Guard::start(cli, id)?),
            id: id.to_owned(),
            sink,
            relays: Vec::new(),
            events,
            sender,
            signals: None,
            grace,
            deadline: None,
            is_signalled: false,
            failure: None,
            alarm: Arc::default(),
        })
    }

    pub fn forward_signals(&mut self) -> Result<()> {
        let wanted = child::FORWARDED.into_iter();
        let mut signals = Signals::new(wanted.filter(|&s| s != SIGHUP || !ignores_hangups()))
            .map_err(|cause| failed("cannot handle signals", cause))?;
        self.signals = Some(signals.handle());
        let (sender, alarm) = (self.sender.clone(), self.alarm.clone());
        let forward = move || {
            for signal in &mut signals {
                _ = sender.send(Event::Signalled(signal));
                alarm.fetch_or(is_ending(signal), SeqCst);
            }
        };
        spawn_thread("sw-signals", forward).map(drop)
    }

    /// Starts a process. If it cannot be run, the job fails with the status that a shell gives.
    pub fn spawn(&mut self, source: Source, mut command: Command) -> Result<()> {
        command.env(guard::MARK, &self.id);
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        child::detach(&mut command, true);
        let mut child = match command.spawn() {
            Ok(child) => child,
            Err(cause) => {
                let is_missing = cause.kind() == io::ErrorKind::NotFound;
                let message = child::cannot_run(&command, &cause).to_string();
                self.fail(if is_missing { 127 } else { 126 }, message);
                return Ok(());
            }
        };
        let (pid, index) = (Pid::from_child(&child), self.processes.len());
        self.guard.iter_mut().for_each(|guard| guard.watch(pid));
        let stdout = child.stdout.take().expect("it is piped");
        let stderr = child.stderr.take().expect("it is piped");
        self.processes.push(Process {
            source,
            child,
            address: None,
            is_running: false,
            successor: None,
        });

        let (sender, alarm) = (self.sender.clone(), self.alarm.clone());
        spawn_thread("sw-wait", move || {
            _ = sender.send(Event::Exited(index, Exit::wait(pid)));
            alarm.store(true, SeqCst);
        })?;
        self.processes[index].is_running = true;
        let (sender, sink) = (self.sender.clone(), self.sink.clone());
        self.relays.push(spawn_thread("sw-stdout", move || {
            output::relay(stdout, source, false, |line| {
                match line.bytes.strip_prefix(node::READY.as_bytes()) {
                    Some(address) if !is_worker(source) => {
                        let address = String::from_utf8_lossy(address).into_owned();
                        _ = sender.send(Event::Listening(index, address));
                    }
                    _ => sink(line),
                }
            });
        })?);
        let sink = self.sink.clone();
        let relay = move || output::relay(stderr, source, true, &*sink);
        self.relays.push(spawn_thread("sw-stderr", relay)?);
        Ok(())
    }

    /// The addresses of these processes, once they have all told theirs.
    pub fn addresses(&self, is_wanted: impl Fn(Source) -> bool) -> Option<Vec<String>> {
        let wanted = self.processes.iter().filter(|p| is_wanted(p.source));
        wanted.map(|p| p.address.clone()).collect()
    }

    /// Makes a process's address unknown, until it tells it again.
    pub fn forget_address(&mut self, source: Source) {
        if let Some(process) = self.latest(source) {
            process.address = None;
        }
    }

    fn latest(&mut self, source: Source) -> Option<&mut Process> {
        self.processes.iter_mut().rfind(|p| p.source == source)
    }

    /// Writes a line to a process's stdin. If it has ended, that is reported.
    pub fn tell(&mut self, source: Source, line: &[u8]) {
        if let Some(stdin) = self.latest(source).and_then(|p| p.child.stdin.as_mut()) {
            _ = stdin.write_all(&[line, b"\n"].concat());
        }
    }

    /// Tells a server `line`. If it dies from now on, `command` takes its place and is told the same.
    pub fn keep_alive(
        &mut self,
        source: Source,
        command: Box<dyn Fn() -> Result<Command>>,
        line: Vec<u8>,
    ) {
        self.tell(source, &line);
        if let Some(process) = self.latest(source) {
            let times = Vec::new();
            process.successor = Some(Successor {
                command,
                line,
                times,
            });
        }
    }

    fn restart(&mut self, source: Source, mut successor: Successor, news: &str) {
        successor.times.retain(|time| time.elapsed() < RESTARTS.1);
        successor.times.push(Instant::now());
        let is_hopeless = successor.times.len() > RESTARTS.0;
        let next = if is_hopeless {
            "too often to be started again"
        } else {
            "and is started again"
        };
        _ = io::stderr().write_all(format!("sparsewire: {news}, {next}\n").as_bytes());
        if is_hopeless {
            return;
        }
        if let Err(error) = (successor.command)().and_then(|command| self.spawn(source, command)) {
            return self.fail(1, error.to_string());
        }
        self.tell(source, &successor.line);
        if let Some(process) = self.latest(source) {
            process.successor = Some(successor);
        }
    }

    pub fn has_workers(&self) -> bool {
        self.running().any(|process| is_worker(process.source))
    }

    /// Whether the job has failed or was told to stop.
    pub fn is_stopping(&self) -> bool {
        self.deadline.is_some()
    }

    /// Whether the time to stop has run out.
    pub fn is_overdue(&self) -> bool {
        self.deadline.is_some_and(|at| Instant::now() >= at)
    }

    /// The first failure, for the other nodes.
    pub fn failure(&self) -> Option<Error> {
        let (_, message) = self.failure.as_ref()?;
        Some(Error::new(ErrorKind::WorkerDied, message))
    }

    fn running(&self) -> impl Iterator<Item = &Process> {
        self.processes.iter().filter(|process| process.is_running)
    }

    fn signal(&self, workers: bool, signal: Signal) {
        for process in self.running().filter(|p| is_worker(p.source) == workers) {
            _ = kill_process_group(Pid::from_child(&process.child), signal);
        }
    }

    /// Records a failure, if it is the first, and tells the workers to stop.
    pub fn fail(&mut self, status: u8, message: String) {
        if self.failure.is_none() {
            _ = io::stderr().write_all(format!("sparsewire: {message}\n").as_bytes());
            self.failure = Some((status, message));
        }
        if self.deadline.is_none() {
            self.deadline = Some(Instant::now() + self.grace.min(FAILURE_GRACE));
            self.signal(true, Signal::TERM);
        }
    }

    /// Handles what has happened, waiting up to `timeout` for something to.
    pub fn step(&mut self, timeout: Duration) {
        let first = self.events.recv_timeout(timeout).ok();
        let mut events: Vec<_> = first.into_iter().chain(self.events.try_iter()).collect();
        // When a server dies its workers fail, and may be seen to first.
        events.sort_by_key(|event| {
            matches!(event, Event::Exited(index, _) if is_worker(self.processes[*index].source))
        });
        for event in events {
            match event {
                Event::Listening(index, address) => self.processes[index].address = Some(address),
                Event::Exited(index, exit) => self.exited(index, exit),
                Event::Signalled(signal) => self.signalled(signal),
            }
        }
        if self.is_overdue() {
            self.signal(true, Signal::KILL);
        }
    }

    fn exited(&mut self, index: usize, exit: Exit) {
        let process = &mut self.processes[index];
        process.is_running = false;
        let (source, is_dismissed) = (process.source, process.child.stdin.is_none());
        let name = format!("{source} (process {})", process.child.id());
        // One that refuses its settings at its first start would do so again.
        let may_restart =
            |it: &Successor| !is_dismissed && (exit != Exit::Code(1) || !it.times.is_empty());
        // Nothing depends on these alone.
        let is_spare = (is_dismissed && process.successor.is_some())
            || (source == Source::Etcd && process.address.is_some());
        if let Some(successor) = process.successor.take().filter(may_restart) {
            self.restart(source, successor, &format!("{name} {exit}"));
        } else if is_spare && matches!(exit, Exit::Signal(_)) {
            _ = io::stderr().write_all(format!("sparsewire: {name} {exit}\n").as_bytes());
        } else if exit != Exit::Code(0) {
            self.fail(exit.status(), format!("{name} {exit}"));
        } else if !is_worker(source) && !is_dismissed {
            self.fail(1, format!("{name} ended before the workers"));
        }
    }

    fn signalled(&mut self, number: i32) {
        let Some(signal) = Signal::from_named_raw(number) else {
            return;
        };
        if !is_ending(number) {
            // Not to its group: a worker's helpers have no handler for these, and would die.
            for worker in self.running().filter(|process| is_worker(process.source)) {
                _ = kill_process(Pid::from_child(&worker.child), signal);
            }
            return;
        }
        self.signal(true, signal);
        // A scheduler may send SIGTERM by several ways at once, so only a second Ctrl-C hurries.
        if self.is_signalled && signal == Signal::INT {
            self.grace = Duration::ZERO;
            self.deadline = Some(Instant::now());
        }
        self.is_signalled = true;
        self.deadline.get_or_insert(Instant::now() + self.grace);
        if !self.has_workers() {
            let exit = Exit::Signal(number);
            let name = signal_hook::low_level::signal_name(number).unwrap_or("a signal");
            self.fail(exit.status(), format!("stopped by {name}"));
        }
    }

    /// Waits for the workers, ends the servers, and returns the job's status. The servers of a job
    /// that went well have `saving` to finish their saves.
    pub fn finish(mut self, saving: Duration) -> u8 {
        while self.has_workers() {
            self.step(TICK);
        }
        // Those that were replaced say nothing about the end.
        let replaced = Vec::from_iter(self.processes.iter().map(|it| !it.is_running));
        let (since, mut first_end) = (Instant::now(), None);
        while self.running().next().is_some() {
            // The servers use etcd to their end.
            let has_servers = self.running().any(|process| process.source != Source::Etcd);
            for process in &mut self.processes {
                process
                    .child
                    .stdin
                    .take_if(|_| process.source != Source::Etcd || !has_servers);
            }
            self.step(TICK);
            // A save needs every shard, so none is under way once a cluster's server has ended.
            if (self.processes.iter().zip(&replaced))
                .any(|(it, replaced)| !it.is_running && !replaced)
                && first_end.get_or_insert_with(Instant::now).elapsed() > FAILURE_GRACE
            {
                for frozen in self.running().filter(|it| it.successor.is_some()) {
                    _ = kill_process_group(Pid::from_child(&frozen.child), Signal::KILL);
                }
            }
            let limit = self.deadline.map_or(saving, |_| self.grace);
            let late = self.running().next().filter(|_| since.elapsed() > limit);
            if let Some(source) = late.map(|process| process.source) {
                self.fail(1, format!("{source} did not end within {limit:?}"));
                self.signal(false, Signal::KILL);
            }
        }
        self.failure.as_ref().map_or(0, |(status, _)| *status)
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        self.guard = None;
        for process in &mut self.processes {
            _ = process.child.try_wait();
        }
        let since = Instant::now();
        while !self.relays.iter().all(JoinHandle::is_finished) && since.elapsed() < DRAINING {
            std::thread::sleep(TICK / 25);
        }
        self.signals.iter().for_each(Handle::close);
    }
}
