//! Runs a job's servers and workers on this machine, alone or as one node of several.

use std::ffi::OsString;
use std::fmt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use crate::deadline::{Deadline, TICK};
use crate::env::{OUTER_TORCHRUN, Variables};
use crate::meeting::{Attendee, Kind, Member, Request, Start};
use sparsewire_protocol::limits::{MAX_REPLICAS, MAX_SERVERS, MAX_WORKERS};
use sparsewire_protocol::{ErrorKind, Result, to_json};
use sparsewire_transport::Config;

use crate::address::Endpoint;
use crate::cluster::Node;
use crate::coordinator::Coordinator;
use crate::cores::{self, Cores};
use crate::output::{Line, Sink, Source};
use crate::replicas::{self, Cluster, Enrolment};
use crate::supervisor::Supervisor;
use crate::{child, failed, invalid, node};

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
    threads: Option<usize>,
    memory_limit_bytes: Option<u64>,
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
            threads: None,
            memory_limit_bytes: None,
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
    pub fn threads(mut self, threads: usize) -> Self {
        self.threads = Some(threads);
        self
    }

    /// Each server's memory for tables. By default the servers share what one would take.
    pub fn memory_limit_bytes(mut self, bytes: u64) -> Self {
        self.memory_limit_bytes = Some(bytes);
        self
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

    /// Sets a variable for the servers alone, such as `SPARSEWIRE_SPILL_DIR`.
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

/// One launch under way.
struct Run<'a> {
    launch: &'a Launch,
    program: Vec<OsString>,
    servers: u32,
    variables: Variables,
    timeout: Duration,
    transport: Config,
    /// Of this launch, where `job` is of all nodes together.
    id: String,
    job: String,
    node: Option<Node>,
    coordinator: Option<Coordinator>,
    attendee: Option<Attendee>,
}

fn random_text() -> Result<String> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(|cause| failed("cannot get random bytes", cause))?;
    Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
}

impl<'a> Run<'a> {
    fn prepare(launch: &'a Launch, program: Vec<OsString>) -> Result<Self> {
        child::command(&program)?;
        for (what, count, max) in [
            ("servers", launch.servers.unwrap_or(1), MAX_SERVERS as u32),
            (
                "replicas",
                launch.replicas.unwrap_or(1),
                MAX_REPLICAS as u32,
            ),
            ("workers", launch.workers, MAX_WORKERS),
        ] {
            if !(1..=max).contains(&count) {
                let message = format!("the number of {what} must be from 1 to {max}, not {count}");
                return Err(invalid(message));
            }
        }
        let variables = Variables::of_process();
        let node = if launch.is_standalone {
            None
        } else {
            Node::find(&variables)?
        };
        let nodes = node
            .as_ref()
            .map_or(1, |node| node.meeting.shape.nodes.max(1));
        let servers = (launch.servers).unwrap_or(launch.replicas.unwrap_or(1).div_ceil(nodes));
        match launch.replicas {
            None if !launch.etcd.is_empty() => return Err(invalid("--etcd needs --replicas")),
            Some(replicas) if nodes == 1 && replicas > servers => {
                return Err(invalid(format!(
                    "{replicas} replicas need at least {replicas} servers, not {servers}"
                )));
            }
            Some(_) if launch.etcd.is_empty() && node.as_ref().is_none_or(|it| it.index == 0) => {
                replicas::require_etcd()?
            }
            _ => {}
        }
        let Cores { usable, online } = Cores::of_process();
        let processes = (servers + launch.workers) as usize;
        if node.is_some() && usable < processes.min(online) {
            let remedy = cores::REMEDY;
            tracing::warn!("{processes} processes share {usable} of {online} cores. {remedy}");
        }
        let mut transport = Config::from_env()?;
        if let Some(list) = &launch.transports {
            transport = transport.transports(list)?;
        }
        let id = random_text()?;
        let job = match &node {
            Some(node) => {
                node.meeting.transport(&transport)?;
                node.meeting.job.clone()
            }
            None => {
                if transport.get_token().is_none() {
                    transport = transport.token(random_text()?);
                }
                format!("launch-{}", &id[..12])
            }
        };
        Ok(Self {
            launch,
            program,
            servers,
            variables,
            timeout: crate::deadline::timeout_from_env()?,
            transport,
            id,
            job,
            node,
            coordinator: None,
            attendee: None,
        })
    }

    /// Starts the servers, meets the other nodes, and starts the workers.
    fn start(&mut self, supervisor: &mut Supervisor, deadline: &Deadline) -> Result<()> {
        let mut endpoint = Endpoint::loopback();
        if let Some(Node { index, meeting }) = &self.node {
            if *index == 0 {
                self.coordinator = Some(Coordinator::start(meeting, &self.transport, deadline)?);
            }
            endpoint = Endpoint::choose(meeting, &self.variables, deadline)?;
        }
        let started = self.start_servers(supervisor, deadline, &endpoint);
        let (bound, mut start) = started.inspect_err(|_| self.withdraw(supervisor))?;
        if let Some(Node { index, meeting }) = &self.node {
            let mut member = Member::new(Kind::Node, Some(*index));
            (member.addresses, member.ranks) = (start.servers, start.workers);
            member.cluster = start.cluster;
            let (attendee, told) = meeting.attend(&member, &self.transport, deadline)?;
            (self.attendee, start) = (Some(attendee), told);
        }
        self.enrol(supervisor, &endpoint, bound, &start)?;
        for local_rank in 0..self.launch.workers {
            if !supervisor.is_stopping() {
                let source = Source::Worker(start.rank.saturating_add(local_rank));
                supervisor.spawn(source, self.worker(&start, local_rank)?)?;
            }
        }
        Ok(())
    }

    /// Tells the coordinator, if that is up, not to wait for this node.
    fn withdraw(&self, supervisor: &mut Supervisor) {
        supervisor.step(Duration::ZERO);
        if let (Some(node), Some(error)) = (&self.node, supervisor.failure()) {
            let member = Member::new(Kind::Node, Some(node.index));
            node.meeting.withdraw(&member, &self.transport, error);
        }
    }

    /// Returns the addresses that they are bound to, and the job as it is if this is its only node.
    fn start_servers(
        &self,
        supervisor: &mut Supervisor,
        deadline: &Deadline,
        endpoint: &Endpoint,
    ) -> Result<(Vec<String>, Start)> {
        let is_first = self.node.as_ref().is_none_or(|node| node.index == 0);
        let mut cluster = self.launch.replicas.filter(|_| is_first).map(|_| Cluster {
            name: format!("launch-{}", &self.id[..12]),
            etcd: None,
        });
        let password = random_text()?;
        if cluster.is_some() && self.launch.etcd.is_empty() {
            let mut command = self.command(&self.launch.cli)?;
            command
                .args(["launch-etcd", &endpoint.listen()])
                .stdin(Stdio::piped());
            supervisor.spawn(Source::Etcd, command)?;
            supervisor.tell(Source::Etcd, &to_json(&password));
        }
        for index in 0..self.servers {
            supervisor.spawn(Source::Server(index), self.server(endpoint.listen())()?)?;
            if supervisor.is_stopping() {
                return Err(failed("the servers", "they did not start"));
            }
        }
        let (bound, etcd) = loop {
            let servers = supervisor.addresses(|source| source != Source::Etcd);
            if let Some(found) = servers.zip(supervisor.addresses(|source| source == Source::Etcd))
            {
                break found;
            }
            deadline.check(Duration::ZERO, "this node's servers")?;
            supervisor.step(TICK);
        };
        if let Some((cluster, etcd)) = cluster.as_mut().zip(etcd.first()) {
            cluster.etcd = Some((endpoint.advertise(etcd)?, password));
        }
        let start = Start {
            servers: bound
                .iter()
                .map(|at| endpoint.advertise(at))
                .collect::<Result<_>>()?,
            workers: self.launch.workers,
            rank: 0,
            cluster,
        };
        Ok((bound, start))
    }

    /// What starts a server at an address, any number of times.
    fn server(&self, listen: String) -> Box<dyn Fn() -> Result<Command>> {
        let (launch, share) = (self.launch.clone(), self.servers as usize);
        let threads = (crate::resources::default_threads() / share).max(1);
        let memory_bytes = crate::resources::default_limit_bytes() / share as u64;
        let memory_bytes = launch.memory_limit_bytes.unwrap_or(memory_bytes);
        let (job, transport) = (self.job.clone(), self.transport.clone());
        Box::new(move || {
            let mut command = launch.command(&launch.cli, &transport)?;
            command
                .args(["launch-server", &listen])
                .arg(format!("--job={job}"))
                .arg(format!("--threads={}", launch.threads.unwrap_or(threads)))
                .arg(format!("--memory-limit-bytes={memory_bytes}"))
                .args(launch.replicas.map(|_| "--replicated"))
                .args(&launch.etcd)
                .envs(launch.server_variables.clone())
                .stdin(Stdio::piped());
            Ok(command)
        })
    }

    /// Has this node's servers join the cluster, if the job has replicas.
    fn enrol(
        &self,
        supervisor: &mut Supervisor,
        endpoint: &Endpoint,
        bound: Vec<String>,
        start: &Start,
    ) -> Result<()> {
        let (replicas, cluster) = match (self.launch.replicas, &start.cluster) {
            (None, None) => return Ok(()),
            (Some(replicas), Some(cluster)) => (replicas as usize, cluster),
            _ => {
                return Err(invalid(
                    "only some of the job's nodes were given --replicas",
                ));
            }
        };
        for (index, bound) in (0..).zip(bound) {
            let address = endpoint.advertise(&bound)?;
            let enrolment = Enrolment {
                cluster: cluster.clone(),
                address: self
                    .node
                    .as_ref()
                    .map_or(address.clone(), |it| it.meeting.complete(&address)),
                servers: start.servers.len(),
                replicas,
            };
            supervisor.keep_alive(
                Source::Server(index),
                self.server(bound),
                to_json(&enrolment),
            );
        }
        Ok(())
    }

    fn command(&self, words: &[OsString]) -> Result<Command> {
        self.launch.command(words, &self.transport)
    }

    fn worker(&self, start: &Start, local_rank: u32) -> Result<Command> {
        let rank = start.rank.saturating_add(local_rank);
        let mut command = self.command(&self.program)?;
        command
            .env("SPARSEWIRE_SERVERS", start.servers.join(","))
            .env("SPARSEWIRE_JOB", &self.job)
            .env("SPARSEWIRE_RANK", rank.to_string())
            .env("SPARSEWIRE_LOCAL_RANK", local_rank.to_string())
            .env("SPARSEWIRE_WORKERS", start.workers.to_string())
            .env_remove("DMLC_ROLE");
        if let Some(mark) = self.variables.torchrun_mark() {
            command.env(OUTER_TORCHRUN, mark);
        }
        if self.variables.text("PYTHONUNBUFFERED").is_none() {
            // Python holds back what it prints to a pipe.
            command.env("PYTHONUNBUFFERED", "1");
        }
        if rank != 0 {
            command.stdin(Stdio::null());
        }
        Ok(command)
    }

    /// Returns once this node's servers are no longer needed by another node's workers.
    fn watch(&mut self, supervisor: &mut Supervisor) {
        let Some(mut attendee) = self.attendee.take() else {
            return;
        };
        let mut is_done = false;
        loop {
            supervisor.step(Duration::ZERO);
            if let Some(error) = supervisor.failure() {
                return attendee.leave(&Err(error));
            }
            if !is_done && !supervisor.has_workers() {
                is_done = true;
                attendee.tell(&Request::Done);
            }
            match attendee.has_ended(TICK) {
                Ok(true) => return,
                Ok(false) if is_done && supervisor.is_overdue() => {
                    supervisor.fail(1, "stopped before the other nodes had ended".into());
                }
                Ok(false) => {}
                Err(error) => return supervisor.fail(1, error.to_string()),
            }
        }
    }
}
