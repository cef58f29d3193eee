//! Where a job's processes meet, and what they and the coordinator say: one JSON value a message.
//!
//! A member keeps its connection for as long as it lives, which is how the coordinator sees it end.

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use sparsewire_transport::{self as transport, Channel, Config, Spin};

use crate::deadline::{Attempt, Deadline, TICK};
use crate::ports::{self, retry_unless_refused};
use crate::replicas::Cluster;
use sparsewire_protocol::{Error, Result};
use sparsewire_protocol::{from_json, to_json};

/// Room for the longest list of servers.
const MAX_MESSAGE_BYTES: usize = 2 << 20;
/// The coordinator keeps the deadline, as it knows who is missing. Its word may be this late.
const SLACK: Duration = Duration::from_secs(5);

/// How many members of each kind a job has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape {
    /// Servers that come by themselves. With workers, 0 means as many as those have started.
    pub servers: u32,
    /// Workers that come by themselves.
    pub workers: u32,
    /// Launchers, each of which brings servers and workers.
    pub nodes: u32,
}

impl Shape {
    /// Whether the number of servers shows only as the workers come.
    pub fn is_open(self) -> bool {
        self.servers == 0 && self.workers > 0
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.nodes {
            0 if self.is_open() => write!(f, "{} workers on any number of hosts", self.workers),
            0 => write!(f, "{} servers and {} workers", self.servers, self.workers),
            nodes => write!(f, "{nodes} nodes"),
        }
    }
}

/// What a member is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// One server.
    Server,
    /// One worker.
    Worker,
    /// A launcher.
    Node,
    /// It only asks for the addresses.
    Observer,
}

/// A process, as it presents itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Member {
    /// What it is.
    pub kind: Kind,
    /// Its number among its kind, if its launcher gave it one.
    pub index: Option<u32>,
    /// Its servers' addresses. `:PORT` is on the coordinator's host, by whatever name.
    pub addresses: Vec<String>,
    /// How many ranks it needs.
    pub ranks: u32,
    /// Its host's name, for messages.
    pub host: String,
    /// From the first node of a job with replicas.
    pub cluster: Option<Cluster>,
    /// From the first node: an address that it keeps free for PyTorch's store.
    pub store: Option<String>,
    /// Whether the start is to wait for it, if it has the first server.
    #[serde(default)]
    pub prepares: bool,
    /// Whether this worker has started a server.
    #[serde(default)]
    pub has_server: bool,
}

impl Member {
    /// A process on this host, with no servers.
    pub fn new(kind: Kind, index: Option<u32>) -> Self {
        let system = rustix::system::uname();
        Self {
            kind,
            index,
            addresses: Vec::new(),
            ranks: (kind == Kind::Worker).into(),
            host: system.nodename().to_string_lossy().into_owned(),
            cluster: None,
            store: None,
            prepares: false,
            has_server: false,
        }
    }
}

/// To the coordinator.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// The first message.
    Register {
        /// The job's id.
        job: String,
        /// The job, as the member knows it.
        shape: Shape,
        /// Who it is.
        member: Member,
        /// How long it will wait.
        patience_ms: u64,
    },
    /// In place of registering: a member cannot come.
    Withdraw {
        /// The job's id.
        job: String,
        /// Who it is.
        member: Member,
        /// Why not.
        error: Error,
    },
    /// The answer to [`Reply::Prepare`].
    Prepared,
    /// A server has seen the last worker leave, or a node's workers have ended.
    Done,
    /// The job cannot go on.
    Fail(Error),
}

/// From the coordinator.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    /// The member is counted, and others are awaited.
    Registered,
    /// Everyone is here, and waits for this member to prepare these servers.
    Prepare(Vec<String>),
    /// The job runs.
    Start(Start),
    /// Every worker has ended.
    End,
    /// This coordinator is another job's, which may be about to free the port.
    OtherJob(String),
    /// The member is refused, or the job has failed.
    Failed(Error),
}

/// What a member needs to know.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Start {
    /// All servers, in order.
    pub servers: Vec<String>,
    /// The number of workers.
    pub workers: u32,
    /// The first of the member's ranks.
    pub rank: u32,
    /// What the servers join, if the job has replicas.
    pub cluster: Option<Cluster>,
    /// Where rank 0 of a launch may put PyTorch's store.
    pub store: Option<String>,
}

/// A job and its coordinator's address.
#[derive(Clone, Debug, PartialEq)]
pub struct Meeting {
    /// The job's id.
    pub job: String,
    /// A name or an IP address, without brackets.
    pub host: String,
    /// The port.
    pub port: u16,
    /// A second one, unless the user chose the first. The coordinator needs only one of them.
    pub spare_port: Option<u16>,
    /// Who is expected.
    pub shape: Shape,
}

/// Whether `host` means this machine on every machine.
pub fn is_loopback(host: &str) -> bool {
    let address = host.parse::<IpAddr>();
    host == "localhost" || address.is_ok_and(|address| address.to_canonical().is_loopback())
}

/// `host:port`, with brackets around an IPv6 address.
pub fn address(host: &str, port: u16) -> String {
    if host.contains(':') {
        format!("[{host}]:{port}")
    } else {
        format!("{host}:{port}")
    }
}

impl Meeting {
    /// A meeting at `host`, which may be in brackets.
    pub fn new(job: String, host: &str, port: u16, shape: Shape) -> Self {
        Self {
            job,
            host: host.trim_matches(['[', ']']).to_owned(),
            port,
            spare_port: None,
            shape,
        }
    }

    /// A meeting at ports that no one chose, and that another program may therefore have.
    pub fn with_spare_port(job: String, host: &str, port: Option<u16>, shape: Shape) -> Self {
        let port = port.unwrap_or_else(|| ports::derive(&job, 0));
        let spare_port = (1..)
            .map(|seed| ports::derive(&job, seed))
            .find(|&it| it != port);
        Self {
            spare_port,
            ..Self::new(job, host, port, shape)
        }
    }

    /// The settings of connections to the coordinator. It fails if they need a token and have none.
    pub fn transport(&self, config: &Config) -> Result<Config> {
        if !is_loopback(&self.host) && config.get_token().is_none() {
            return Err(Error::invalid(format!(
                "a job that meets at {}, beyond loopback, needs a token: set SPARSEWIRE_TOKEN to the same secret on every node",
                self.host
            )));
        }
        let config = config.clone().transports("tcp")?.spin(Spin::Never);
        Ok(config
            .ring_bytes(16 << 10)
            .max_message_bytes(MAX_MESSAGE_BYTES))
    }

    /// Registers with the coordinator, whenever that comes up, and waits for everyone else.
    pub fn attend(
        &self,
        member: &Member,
        config: &Config,
        deadline: &Deadline,
    ) -> Result<(Attendee, Start)> {
        self.attend_preparing(member, config, deadline, &mut |_| Ok(()))
    }

    /// The same. If the member [prepares](Member::prepares) and has the first server, `prepare` is
    /// given all the servers before anyone may use them.
    pub fn attend_preparing(
        &self,
        member: &Member,
        config: &Config,
        deadline: &Deadline,
        prepare: &mut dyn FnMut(Vec<String>) -> Result<()>,
    ) -> Result<(Attendee, Start)> {
        let awaited = format!("the coordinator at {}", address(&self.host, self.port));
        let (attendee, mut start) = ports::reach(self, config, deadline, |channel| {
            let mut attendee = Attendee(channel);
            let request = Request::Register {
                job: self.job.clone(),
                shape: self.shape,
                member: member.clone(),
                patience_ms: deadline.left().as_millis().try_into().unwrap_or(u64::MAX),
            };
            attendee.tell(&request);
            let mut is_registered = false;
            loop {
                match attendee.listen(TICK) {
                    Ok(None) => deadline.check(SLACK, &format!("word from {awaited}"))?,
                    Ok(Some(Reply::Registered)) => is_registered = true,
                    Ok(Some(Reply::Prepare(servers))) => {
                        let servers = servers.iter().map(|it| self.complete(it));
                        if let Err(error) = prepare(servers.collect()) {
                            attendee.leave(&Err(error.clone()));
                            return Err(error);
                        }
                        attendee.tell(&Request::Prepared);
                    }
                    Ok(Some(Reply::Start(start))) => return Ok(Attempt::Ready((attendee, start))),
                    Ok(Some(Reply::Failed(error))) => return Err(error),
                    Ok(Some(Reply::OtherJob(job))) => {
                        let ours = &self.job;
                        let reason = format!("job {job:?} has that port, and this is {ours:?}");
                        return Ok(Attempt::NotYet(reason));
                    }
                    Ok(Some(Reply::End)) => return Ok(Attempt::NotYet("its job ended".into())),
                    Err(error) if is_registered => return Err(error),
                    Err(error) => return retry_unless_refused(error),
                }
            }
        })?;
        let etcd = start
            .cluster
            .iter_mut()
            .flat_map(|it| &mut it.etcd)
            .map(|it| &mut it.0);
        for server in start.servers.iter_mut().chain(etcd).chain(&mut start.store) {
            *server = self.complete(server);
        }
        Ok((attendee, start))
    }

    /// Gives an address on the coordinator's host the name that this member knows it by.
    pub fn complete(&self, server: &str) -> String {
        match server.strip_prefix(':').map(str::parse) {
            Some(Ok(port)) => address(&self.host, port),
            _ => server.to_owned(),
        }
    }

    /// Fails the job in the name of a member that cannot attend, if the coordinator is up.
    pub fn withdraw(&self, member: &Member, config: &Config, error: Error) {
        let Ok(config) = self.transport(config).map(|it| it.timeout(SLACK)) else {
            return;
        };
        let connect = |port| transport::connect(&address(&self.host, port), &config);
        // The first to answer may be another job's.
        for channel in ports::of(self).flat_map(connect) {
            let mut attendee = Attendee(channel);
            attendee.tell(&Request::Withdraw {
                job: self.job.clone(),
                member: member.clone(),
                error: error.clone(),
            });
            _ = attendee.0.close();
        }
    }
}

/// A member's connection to the coordinator.
#[derive(Debug)]
pub struct Attendee(Channel);

impl Attendee {
    /// Sends a request. A broken connection shows in [`listen`](Self::listen).
    pub fn tell(&mut self, request: &Request) {
        _ = self.0.send(&to_json(request));
    }

    /// The next reply, if it comes within `timeout`.
    pub fn listen(&mut self, timeout: Duration) -> Result<Option<Reply>> {
        match self.0.recv_timeout(Some(timeout)) {
            Ok(message) => from_json(&message).map(Some),
            Err(error) if error.kind() == transport::ErrorKind::TimedOut => Ok(None),
            Err(error) => Err(Error::from(error).context("lost the job's coordinator")),
        }
    }

    /// Whether the job has ended, waiting up to `timeout` to hear so. It fails if the job has.
    pub fn has_ended(&mut self, timeout: Duration) -> Result<bool> {
        match self.listen(timeout)? {
            Some(Reply::End) => Ok(true),
            Some(Reply::Failed(error)) => Err(error),
            _ => Ok(false),
        }
    }

    /// Says how the member's part ended, and leaves.
    pub fn leave(mut self, outcome: &Result<()>) {
        self.tell(
            &outcome
                .clone()
                .map_or_else(Request::Fail, |()| Request::Done),
        );
        // A coordinator that has gone needs no goodbye.
        _ = self.0.close();
    }
}
