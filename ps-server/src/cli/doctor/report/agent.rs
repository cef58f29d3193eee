//! The process that speaks for a host: it serves the others' trials, and carries out the leader's orders.

use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use serde_json::{Value, json};
use sparsewire::{Error, Result};
use sparsewire_job::address::Endpoint;
use sparsewire_job::deadline::{Attempt, Deadline};
use sparsewire_job::env::Variables;
use sparsewire_job::peers::Peers;
use sparsewire_protocol::{from_json, to_json};
use sparsewire_transport::{Channel, Config};

use super::secrets::{self, Secrets};
use super::timing::{self, Echo};
use super::{Check, Hello, Host, Order, Status, Target, Welcome, order_limit, perftest};
use crate::{Server, ServerConfig};

/// Each host gets an order in every round, so this is far more than it waits for a living leader.
const LONGEST_IDLE: Duration = Duration::from_secs(30 * 60);

struct Agent<'a> {
    peers: &'a Peers,
    transport: &'a Config,
    secrets: Secrets,
    serving: Option<(Server, Echo)>,
    port: Option<perftest::Port>,
    waiting: Option<perftest::Running>,
}

fn host_name() -> String {
    rustix::system::uname()
        .nodename()
        .to_string_lossy()
        .into_owned()
}

fn host_id() -> String {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let network = std::fs::metadata("/proc/self/ns/net").map_or(0, |it| it.ino());
    format!("{} {} {network}", host_name(), boot.trim())
}

/// Returns when the leader no longer needs this process.
pub(super) fn run(peers: &Peers, transport: &Config, deadline: &Deadline) -> Result<()> {
    let hello = to_json(&Hello {
        job: peers.meeting.job.clone(),
        rank: peers.rank,
        host_id: host_id(),
    });
    let greet = |channel: &mut Channel| -> Result<Welcome> {
        channel.send(&hello)?;
        from_json(&channel.recv()?)
    };
    let channel = peers.reach(transport, deadline, |mut channel| {
        Ok(match greet(&mut channel) {
            Ok(Welcome::Stay) => Attempt::Ready(Some(channel)),
            Ok(Welcome::Leave) => Attempt::Ready(None),
            Ok(Welcome::OtherJob) => Attempt::NotYet("another job has that port".into()),
            Err(error) => Attempt::NotYet(error.to_string()),
        })
    })?;
    let Some(mut channel) = channel else {
        return Ok(());
    };
    let mut agent = Agent {
        peers,
        transport,
        secrets: Secrets::of_process(),
        serving: None,
        port: None,
        waiting: None,
    };
    loop {
        let idle = LONGEST_IDLE.saturating_add(deadline.left());
        let order = from_json(&channel.recv_timeout(Some(idle))?)?;
        let Some(answer) = agent.obey(order).transpose() else {
            return Ok(());
        };
        channel.send(&to_json(
            &answer.map_err(|error| agent.secrets.hide(&error.to_string())),
        ))?;
    }
}

impl Agent<'_> {
    fn obey(&mut self, order: Order) -> Result<Option<Value>> {
        // A host that tries itself is both sides of a comparison. Any other order follows its end.
        self.waiting
            .take_if(|_| !matches!(order, Order::Compare(..)));
        let limit = order_limit(self.transport);
        let no_port = || Error::invalid("this host has no usable RDMA port");
        Ok(Some(match order {
            Order::End => return Ok(None),
            Order::Examine => json!(self.examine()),
            Order::Time { transport, target } => {
                let config = self.transport.clone().transports(&transport)?;
                let [server, echo] =
                    [target.server, target.echo].map(|it| self.peers.meeting.complete(&it));
                let trial = move || timing::measure(&Target { server, echo }, &config);
                let stuck = |_| {
                    Error::new(
                        sparsewire::ErrorKind::TimedOut,
                        format!("the trial did not end within {limit:?}"),
                    )
                };
                json!(
                    Deadline::new(limit, None)
                        .wait_for("the trial", trial)
                        .map_err(stuck)??
                )
            }
            Order::Await(program) => {
                let (running, port) = program.wait(self.port.as_ref().ok_or_else(no_port)?)?;
                self.waiting = Some(running);
                json!(port)
            }
            Order::Compare(program, server, port) => {
                let server = self.peers.meeting.complete(&server);
                let host = server
                    .rsplit_once(':')
                    .map_or("", |(host, _)| host.trim_matches(['[', ']']));
                json!(program.measure(
                    self.port.as_ref().ok_or_else(no_port)?,
                    (host, port),
                    limit
                )?)
            }
        }))
    }

    fn examine(&mut self) -> Host {
        let (mut checks, rdma) = crate::cli::doctor::examine(None);
        let has_rdma = rdma.as_ref().is_some_and(|it| it.problem.is_none());
        let mut transports = self.transport.get_transports();
        transports.retain(|&name| name != "rdma" || has_rdma);
        self.port = rdma.as_ref().and_then(perftest::Port::best);
        let target = self.serve().map_err(|error| {
            let remedy =
                "No host can try this one. Check SPARSEWIRE_INTERFACE, _HOST and _TRANSPORT.";
            checks.push(Check::ok("server", error.to_string()).is(Status::Failed, remedy));
        });
        checks
            .iter_mut()
            .for_each(|check| check.detail = self.secrets.hide(&check.detail));
        Host {
            name: host_name(),
            rank: self.peers.rank,
            machine: crate::bench::describe_machine(),
            variables: secrets::variables(&self.secrets),
            checks,
            rdma: json!(rdma),
            transports: transports.into_iter().map(Into::into).collect(),
            has_perftest: self.port.is_some() && perftest::is_installed(),
            target: target.ok(),
        }
    }

    fn serve(&mut self) -> Result<Target> {
        let deadline = Deadline::new(self.transport.get_timeout(), None);
        let endpoint = match self.peers.count {
            1 => Endpoint::loopback(),
            _ => Endpoint::choose(&self.peers.meeting, &Variables::of_process(), &deadline)?,
        };
        let config = ServerConfig::default().listen(endpoint.listen()).threads(1);
        let server = Server::start(&config.transport(self.transport.clone()))?;
        let echo = Echo::start(&endpoint.listen(), self.transport)?;
        let target = Target {
            server: endpoint.advertise(server.address())?,
            echo: endpoint.advertise(&echo.address)?,
        };
        self.serving = Some((server, echo));
        Ok(target)
    }
}
