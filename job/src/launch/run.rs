//! One launch under way: its servers, its meeting with the other nodes, and its workers.

use std::ffi::OsString;
use std::net::TcpListener;
use std::process::{Command, Stdio};
use std::time::Duration;

use sparsewire_protocol::limits::{MAX_REPLICAS, MAX_SERVERS, MAX_WORKERS};
use sparsewire_protocol::{Result, to_json};
use sparsewire_transport::Config;

use super::Launch;
use super::torch::Ranks;
use crate::address::Endpoint;
use crate::cluster::Node;
use crate::coordinator::Coordinator;
use crate::cores::{self, Cores};
use crate::deadline::{Deadline, TICK};
use crate::env::Variables;
use crate::meeting::{Attendee, Kind, Member, Request, Start};
use crate::node::Listing;
use crate::output::Source;
use crate::replicas::{self, Cluster, Enrolment};
use crate::supervisor::Supervisor;
use crate::{child, failed, invalid};

pub(super) struct Run<'a> {
    launch: &'a Launch,
    program: Vec<OsString>,
    servers: u32,
    variables: Variables,
    pub timeout: Duration,
    transport: Config,
    /// Of this launch, where `job` is of all nodes together.
    pub id: String,
    job: String,
    node: Option<Node>,
    pub coordinator: Option<Coordinator>,
    attendee: Option<Attendee>,
}

fn random_text() -> Result<String> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(|cause| failed("cannot get random bytes", cause))?;
    Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
}

/// Tells the job's first server of the others, and waits while it restores them, if it is to.
fn restore(supervisor: &mut Supervisor, servers: Vec<String>, deadline: &Deadline) -> Result<()> {
    const FIRST: Source = Source::Server(0);
    supervisor.forget_address(FIRST);
    supervisor.tell(
        FIRST,
        &to_json(&Listing {
            servers,
            is_first: true,
        }),
    );
    while supervisor.addresses(|source| source == FIRST).is_none() {
        supervisor.step(TICK);
        if let Some(error) = supervisor.failure() {
            return Err(error);
        }
        deadline.check(Duration::ZERO, "the end of the first server's restore")?;
    }
    Ok(())
}

impl<'a> Run<'a> {
    pub fn prepare(launch: &'a Launch, program: Vec<OsString>) -> Result<Self> {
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
    pub fn start(&mut self, supervisor: &mut Supervisor, deadline: &Deadline) -> Result<()> {
        let mut endpoint = Endpoint::loopback();
        if let Some(Node { index, meeting }) = &self.node {
            if *index == 0 {
                self.coordinator = Some(Coordinator::start(meeting, &self.transport, deadline)?);
            }
            endpoint = Endpoint::choose(meeting, &self.variables, deadline)?;
        }
        let started = self.start_servers(supervisor, deadline, &endpoint);
        let (bound, mut start) = started.inspect_err(|_| self.withdraw(supervisor))?;
        // It is held until the workers start, so that nothing takes the port meanwhile.
        let store = self
            .is_first()
            .then(|| TcpListener::bind(endpoint.listen()));
        let no_port = |cause| failed("cannot find a port for MASTER_PORT", cause);
        let store = store.transpose().map_err(no_port)?;
        if let Some(store) = &store {
            let bound = store.local_addr().map_err(no_port)?;
            start.store = Some(endpoint.advertise(&bound.to_string())?);
        }
        let is_list = self.launch.replicas.is_none();
        if let Some(Node { index, meeting }) = &self.node {
            let mut member = Member::new(Kind::Node, Some(*index));
            (member.addresses, member.ranks) = (start.servers, start.workers);
            (member.cluster, member.store) = (start.cluster, start.store);
            member.prepares = is_list;
            let mut prepare = |servers| restore(supervisor, servers, deadline);
            let (attendee, told) =
                meeting.attend_preparing(&member, &self.transport, deadline, &mut prepare)?;
            (self.attendee, start) = (Some(attendee), told);
        } else if is_list {
            restore(supervisor, start.servers.clone(), deadline)?;
        }
        if is_list {
            let (servers, is_first) = (start.servers.clone(), false);
            let listing = to_json(&Listing { servers, is_first });
            for index in u32::from(self.is_first())..self.servers {
                supervisor.tell(Source::Server(index), &listing);
            }
        }
        self.enrol(supervisor, &endpoint, bound, &start)?;
        drop(store);
        for local_rank in 0..self.launch.workers {
            if !supervisor.is_stopping() {
                let source = Source::Worker(start.rank.saturating_add(local_rank));
                supervisor.spawn(source, self.worker(&start, local_rank)?)?;
            }
        }
        Ok(())
    }

    fn is_first(&self) -> bool {
        self.node.as_ref().is_none_or(|node| node.index == 0)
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
        let mut cluster = self
            .launch
            .replicas
            .filter(|_| self.is_first())
            .map(|_| Cluster {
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
            supervisor.spawn(
                Source::Server(index),
                self.server(index, endpoint.listen())()?,
            )?;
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
            store: None,
        };
        Ok((bound, start))
    }

    /// What starts a server at an address, any number of times.
    fn server(&self, index: u32, listen: String) -> Box<dyn Fn() -> Result<Command>> {
        let (launch, servers) = (self.launch.clone(), self.servers);
        let (job, transport) = (self.job.clone(), self.transport.clone());
        Box::new(move || {
            let mut command = launch.command(&launch.cli, &transport)?;
            command
                .args(["launch-server", &listen])
                .arg(format!("--job={job}"))
                .args([format!("--index={index}"), format!("--servers={servers}")])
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
                self.server(index, bound),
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
        let ranks = Ranks {
            global: (rank, start.workers),
            local: (local_rank, self.launch.workers),
            node: self
                .node
                .as_ref()
                .map_or((0, 1), |it| (it.index, it.meeting.shape.nodes)),
        };
        ranks.tell(&mut command, start.store.as_deref(), &self.variables);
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
    pub fn watch(&mut self, supervisor: &mut Supervisor) {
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
