//! Runs a job's servers and workers on this machine, alone or as one node of several.

mod run;
mod torch;

use std::ffi::OsString;
use std::fmt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use sparsewire_protocol::{ErrorKind, Result};
use sparsewire_transport::Config;

use self::run::Run;
use crate::deadline::Deadline;
use crate::output::{Line, Sink};
use crate::supervisor::Supervisor;
use crate::{child, node};

/// `sparsewire launch`, as a library. Its workers call `Client::join`.
///
/// It stops everything when one process fails, and leaves no process behind even if the caller is
/// killed. Under `srun` or `mpirun` it is one node of the job, and its counts are per node.
///
/// ```no_run
/// use sparsewire_server::job::Launch;
///
/// let status = Launch::new(["sparsewire"]).servers(2).workers(4).run(["python", "train.py"])?;
/// std::process::exit(status.into());
/// # Ok::<(), sparsewire::Error>(())
/// ```
#[derive(Clone)]
pub struct Launch {
    cli: Vec<OsString>,
    servers: Option<u32>,
    replicas: Option<u32>,
    etcd: Vec<OsString>,
    workers: u32,
    transports: Option<String>,
    checkpoint_dir: Option<PathBuf>,
    server_variables: Vec<(OsString, OsString)>,
    grace: Duration,
    forwards_signals: bool,
    is_standalone: bool,
    sink: Sink,
}

impl Launch {
    /// One server and one worker. `command` runs the `sparsewire` command, or any program that
    /// hands its further arguments to `sparsewire_server::cli::run`.
    pub fn new(command: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        Self {
            cli: command.into_iter().map(Into::into).collect(),
            servers: None,
            replicas: None,
            etcd: Vec::new(),
            workers: 1,
            transports: None,
            checkpoint_dir: None,
            server_variables: Vec::new(),
            grace: Duration::from_secs(30),
            forwards_signals: false,
            is_standalone: false,
            sink: Arc::new(|line| line.print()),
        }
    }

    /// The number of servers on this machine. By default one, or one for each replica if the job has no other
    /// machine.
    pub fn servers(mut self, servers: u32) -> Self {
        self.servers = Some(servers);
        self
    }

    /// Makes the servers one cluster with so many copies of each shard, and starts any server that dies again.
    /// Unless it is given an [etcd](Self::etcd), it runs one of its own from the `PATH`.
    pub fn replicas(mut self, replicas: u32) -> Self {
        self.replicas = Some(replicas);
        self
    }

    /// The flags of `serve` that name a running etcd, such as `["--etcd=http://etcd:2379"]`.
    pub fn etcd(mut self, flags: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.etcd = flags.into_iter().map(Into::into).collect();
        self
    }

    /// The number of workers on this machine.
    pub fn workers(mut self, workers: u32) -> Self {
        self.workers = workers;
        self
    }

    /// Each server's serving threads. By default the servers share what one would take.
    pub fn threads(self, threads: usize) -> Self {
        self.server_variable("SPARSEWIRE_THREADS", threads.to_string())
    }

    /// Each server's memory for tables. By default the servers share what one would take.
    pub fn memory_limit_bytes(self, bytes: u64) -> Self {
        self.server_variable("SPARSEWIRE_MEMORY_LIMIT", bytes.to_string())
    }

    /// The transports to try, as a comma-separated list, in place of `SPARSEWIRE_TRANSPORT`.
    pub fn transports(mut self, list: impl Into<String>) -> Self {
        self.transports = Some(list.into());
        self
    }

    /// Where the servers keep checkpoints, in place of `SPARSEWIRE_CHECKPOINT_DIR`.
    pub fn checkpoint_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.checkpoint_dir = Some(dir.into());
        self
    }

    /// Sets a variable for the servers alone, such as `SPARSEWIRE_SAVE_EVERY`. Each of their options has one.
    pub fn server_variable(
        mut self,
        name: impl Into<OsString>,
        value: impl Into<OsString>,
    ) -> Self {
        self.server_variables.push((name.into(), value.into()));
        self
    }

    /// How long workers have to end after a signal, before they are killed. 30 seconds by default.
    /// After a failure they have at most 5.
    pub fn grace(mut self, grace: Duration) -> Self {
        self.grace = grace.min(Duration::from_secs(u32::MAX.into()));
        self
    }

    /// Whether to pass SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1 and SIGUSR2 on to the workers. It
    /// is off by default, because those signals then never again end this process.
    pub fn forward_signals(mut self, forward: bool) -> Self {
        self.forwards_signals = forward;
        self
    }

    /// Whether to run a whole job on this machine even as a task of `srun` or `mpirun`.
    pub fn standalone(mut self, standalone: bool) -> Self {
        self.is_standalone = standalone;
        self
    }

    /// Takes each line of output, on one of several threads, in place of [`Line::print`].
    pub fn on_output(mut self, sink: impl Fn(Line<'_>) + Send + Sync + 'static) -> Self {
        self.sink = Arc::new(sink);
        self
    }

    fn command(&self, words: &[OsString], transport: &Config) -> Result<Command> {
        let mut command = child::command(words)?;
        node::pass_settings(&mut command, transport);
        if let Some(dir) = &self.checkpoint_dir {
            command.env("SPARSEWIRE_CHECKPOINT_DIR", dir);
        }
        Ok(command)
    }

    /// Runs `program`, with its arguments, as each worker, and waits for the job to end.
    ///
    /// It returns 0, or else the status of the first process that failed, which it names on stderr:
    /// 128 plus the signal's number for one that was killed, and 1 for a failure on another node.
    /// Wrong settings are an error.
    pub fn run(&self, program: impl IntoIterator<Item = impl Into<OsString>>) -> Result<u8> {
        let program: Vec<OsString> = program.into_iter().map(Into::into).collect();
        let mut run = Run::prepare(self, program)?;
        let mut supervisor = Supervisor::start(&self.cli, &run.id, self.sink.clone(), self.grace)?;
        if self.forwards_signals {
            supervisor.forward_signals()?;
        }
        let alarm = supervisor.alarm.clone();
        let deadline = Deadline::new(run.timeout, Some(Arc::new(move || alarm.load(SeqCst))));
        if let Err(error) = run.start(&mut supervisor, &deadline) {
            if error.kind() == ErrorKind::Interrupted {
                supervisor.step(Duration::ZERO);
            }
            supervisor.fail(1, error.to_string());
        }
        run.watch(&mut supervisor);
        let status = supervisor.finish(deadline.timeout());
        if let Some(coordinator) = run.coordinator {
            // It has nothing to add: this node heard from it how the job went.
            _ = coordinator.finish(Some(Duration::from_secs(1)));
        }
        Ok(status)
    }
}

impl fmt::Debug for Launch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Launch")
            .field("servers", &self.servers)
            .field("workers", &self.workers)
            .finish_non_exhaustive()
    }
}
