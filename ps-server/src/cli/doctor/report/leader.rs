//! Gathers the hosts, has every one try every other, and writes the file.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use sparsewire::{Error, ErrorKind, Result};
use sparsewire_job::deadline::{Deadline, Reminder};
use sparsewire_job::peers::Peers;
use sparsewire_protocol::{Rank, Ranks, from_json, to_json};
use sparsewire_transport::{Channel, Config, Listener};

use super::perftest::{Figure, Program};
use super::secrets::Secrets;
use super::timing::Timings;
use super::{Check, Hello, Host, Order, Status, Welcome, order_limit};

/// How long it waits at one port before it looks at the other.
const TURN: Duration = Duration::from_millis(10);

/// The connection to an agent, or why there is none any more.
struct Link {
    rank: u32,
    channel: Mutex<Result<Channel, String>>,
    patience: Duration,
}

impl Link {
    fn ask<T: DeserializeOwned>(&self, order: &Order) -> Result<T, String> {
        let mut link = self.channel.lock();
        let channel = link.as_mut().map_err(|reason| reason.clone())?;
        let mut exchange = || -> Result<Result<T, String>> {
            channel.send(&to_json(order))?;
            from_json(&channel.recv_timeout(Some(self.patience))?)
        };
        exchange().unwrap_or_else(|error| {
            let reason = format!("lost rank {}: {error}", self.rank);
            *link = Err(reason.clone());
            Err(reason)
        })
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        if let Ok(mut channel) = std::mem::replace(self.channel.get_mut(), Err(String::new())) {
            _ = channel.send(&to_json(&Order::End));
            _ = channel.close();
        }
    }
}

/// One direction between two hosts, over one transport.
#[derive(Serialize)]
struct Trial {
    /// Indices into the hosts.
    from: usize,
    to: usize,
    transport: String,
    status: Status,
    error: Option<String>,
    timings: Option<Timings>,
    perftest: Vec<Figure>,
}

pub(super) struct Leader {
    path: PathBuf,
    limit: Duration,
    secrets: Secrets,
    /// Those that are about no one host.
    checks: Vec<Check>,
    hosts: Vec<Host>,
    trials: Vec<Trial>,
}

/// The pairs of round `round`, of as many rounds as there are hosts. No host is in two of them.
fn pairs(hosts: usize, round: usize) -> impl Iterator<Item = (usize, usize)> {
    let all = (0..hosts).map(move |host| (host, (round + hosts - host) % hosts));
    all.filter(|(a, b)| a <= b)
}

fn in_parallel<T: Send, R: Send>(
    items: impl Iterator<Item = T>,
    work: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    std::thread::scope(|scope| {
        let work = &work;
        let threads = Vec::from_iter(items.map(|item| scope.spawn(move || work(item))));
        let join = |thread: std::thread::ScopedJoinHandle<'_, R>| {
            thread
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        threads.into_iter().map(join).collect()
    })
}

impl Leader {
    /// It fails at once if the file cannot be written.
    pub fn new(path: &Path, transport: &Config) -> Result<Self> {
        let this = Self {
            path: path.to_owned(),
            limit: order_limit(transport),
            secrets: Secrets::of_process(),
            checks: Vec::new(),
            hosts: Vec::new(),
            trials: Vec::new(),
        };
        this.write(false).map(|()| this)
    }

    pub fn note(&mut self, mut check: Check) {
        check.detail = self.secrets.hide(&check.detail);
        self.checks.push(check);
    }

    pub fn run(
        mut self,
        listeners: Vec<Listener>,
        peers: &Peers,
        deadline: &Deadline,
    ) -> Result<Vec<Check>> {
        let gathered = self.gather(listeners, peers, deadline);
        let examined = in_parallel(gathered.iter(), |link| link.ask::<Host>(&Order::Examine));
        let mut links = Vec::new();
        for (link, host) in gathered.into_iter().zip(examined) {
            match host {
                Ok(host) => {
                    self.hosts.push(host);
                    links.push(link);
                }
                Err(error) => self.note(
                    Check::ok("hosts", error).is(Status::Failed, "Run `sparsewire doctor` there."),
                ),
            }
        }
        for round in 0..links.len() {
            // A run that is stopped leaves what it has found.
            if round == 0 || round.is_power_of_two() {
                self.write(false)?;
            }
            let tried = in_parallel(pairs(links.len(), round), |(a, b)| {
                let mut trials = self.try_path(&links, a, b);
                if a != b {
                    trials.extend(self.try_path(&links, b, a));
                }
                trials
            });
            self.trials.extend(tried.into_iter().flatten());
        }
        self.trials.sort_by_key(|trial| (trial.from, trial.to));
        self.write(true)?;
        Ok(self.summary())
    }

    /// Keeps the first process to come from each host. Those that are late are left out.
    fn gather(
        &mut self,
        listeners: Vec<Listener>,
        peers: &Peers,
        deadline: &Deadline,
    ) -> Vec<Link> {
        let mut missing = BTreeSet::from_iter(0..peers.count);
        let (mut hosts, mut links) = (BTreeSet::new(), Vec::new());
        let mut reminder = Reminder::new(deadline.timeout());
        let named = |missing: &BTreeSet<u32>| {
            Ranks(&Vec::from_iter(missing.iter().copied().map(Rank))).to_string()
        };
        for listener in listeners.iter().cycle() {
            if missing.is_empty() || deadline.left().is_zero() {
                break;
            }
            if reminder.is_due(deadline.timeout() - deadline.left()) {
                tracing::warn!("waiting for {}", named(&missing));
            }
            while let Ok(mut channel) = listener.accept(TURN) {
                let hello = channel
                    .recv()
                    .map_err(Error::from)
                    .and_then(|it| from_json::<Hello>(&it));
                let welcome = match &hello {
                    Ok(hello) if hello.job == peers.meeting.job => {
                        if missing.remove(&hello.rank) && hosts.insert(hello.host_id.clone()) {
                            Welcome::Stay
                        } else {
                            Welcome::Leave
                        }
                    }
                    _ => Welcome::OtherJob,
                };
                // A broken connection shows at the first order.
                _ = channel.send(&to_json(&welcome));
                match (welcome, hello) {
                    (Welcome::Stay, Ok(Hello { rank, .. })) => {
                        // A host's checks wait for each transport in turn.
                        links.push(Link {
                            rank,
                            channel: Mutex::new(Ok(channel)),
                            patience: self.limit * 2,
                        });
                    }
                    _ => _ = channel.close(),
                }
                if missing.is_empty() || deadline.left().is_zero() {
                    break;
                }
            }
        }
        if !missing.is_empty() {
            let detail = format!(
                "{} did not come within {:?}",
                named(&missing),
                deadline.timeout()
            );
            let remedy = "See their output. Each needs the same SPARSEWIRE_TOKEN, and a way to the first host.";
            self.note(Check::ok("meeting", detail).is(Status::Failed, remedy));
        }
        links.sort_by_key(|link| link.rank);
        links
    }

    fn try_path(&self, links: &[Link], from: usize, to: usize) -> Vec<Trial> {
        let (client, server) = (&self.hosts[from], &self.hosts[to]);
        let either = BTreeSet::from_iter(client.transports.iter().chain(&server.transports));
        let trial = |transport: &String| {
            let is_shared =
                client.transports.contains(transport) && server.transports.contains(transport);
            let outcome = match &server.target {
                _ if !is_shared => Err(format!("only one of the two has {transport}")),
                None => Err("that host has no server".into()),
                Some(target) => links[from].ask(&Order::Time {
                    transport: transport.clone(),
                    target: target.clone(),
                }),
            };
            // After a failure too: it tells whether the fabric is at fault.
            let compares = transport == "rdma" && client.has_perftest && server.has_perftest;
            let target = server.target.as_ref().filter(|_| compares);
            let perftest = target.iter().flat_map(|target| {
                Program::ALL.map(|program| {
                    let port = links[to].ask(&Order::Await(program));
                    let compare = |port| {
                        links[from].ask(&Order::Compare(program, target.server.clone(), port))
                    };
                    Figure::new(program, port.and_then(compare))
                })
            });
            Trial {
                from,
                to,
                transport: transport.clone(),
                status: match outcome {
                    Ok(_) => Status::Ok,
                    Err(_) if is_shared => Status::Failed,
                    Err(_) => Status::Warning,
                },
                error: outcome
                    .as_ref()
                    .err()
                    .map(|error: &String| self.secrets.hide(error)),
                timings: outcome.ok(),
                perftest: perftest.collect(),
            }
        };
        let possible = either
            .into_iter()
            .filter(|&name| name != "shm" || from == to);
        let mut trials = Vec::from_iter(possible.map(trial));
        if trials.iter().all(|trial| trial.status == Status::Warning) {
            trials.push(Trial {
                from,
                to,
                transport: "any".into(),
                status: Status::Failed,
                error: Some("the two have no transport in common that reaches another host".into()),
                timings: None,
                perftest: Vec::new(),
            });
        }
        trials
    }

    /// The problems of each host, and a line for each trial.
    fn summary(&self) -> Vec<Check> {
        let name = |index: usize| {
            let Host { name, rank, .. } = &self.hosts[index];
            match self
                .hosts
                .iter()
                .filter(|other| other.name == *name)
                .count()
            {
                1 => name.clone(),
                _ => format!("{name}/{rank}"),
            }
        };
        let (mut checks, names) = (
            self.checks.clone(),
            Vec::from_iter((0..self.hosts.len()).map(name)),
        );
        for (host, name) in self.hosts.iter().zip(&names) {
            let problems = host
                .checks
                .iter()
                .filter(|it| matches!(it.status, Status::Warning | Status::Failed));
            checks.extend(problems.map(|check| Check {
                name: format!("{name}: {}", check.name),
                ..check.clone()
            }));
        }
        for trial in &self.trials {
            let title = format!(
                "{} to {}, {}",
                names[trial.from], names[trial.to], trial.transport
            );
            let mut parts = Vec::from_iter(
                trial
                    .timings
                    .iter()
                    .map(Timings::to_string)
                    .chain(trial.error.clone()),
            );
            parts.extend(trial.perftest.iter().map(Figure::to_string));
            let check = Check::ok(title, parts.join("; "));
            checks.push(match (trial.status, trial.transport.as_str()) {
                (Status::Ok, _) => check,
                (status, "rdma") => check.is(status, "Compare the two hosts' ports and GIDs in the report."),
                (status, _) => check.is(status, "Check the route and any firewall between the two, and SPARSEWIRE_INTERFACE and _TRANSPORT."),
            });
        }
        checks.push(Check::ok(
            "report",
            format!("written to {}", self.path.display()),
        ));
        checks
    }

    fn write(&self, is_complete: bool) -> Result<()> {
        let report = json!({
            "version": env!("CARGO_PKG_VERSION"),
            "complete": is_complete,
            "ok": is_complete && self.summary().iter().all(|check| check.status != Status::Failed),
            "checks": self.checks,
            "hosts": self.hosts,
            "pairs": self.trials,
        });
        std::fs::write(&self.path, format!("{report:#}\n")).map_err(|cause| {
            Error::new(
                ErrorKind::Other,
                format!("cannot write the report to {:?}: {cause}", self.path),
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_pair_has_one_round_and_no_host_has_two_pairs_in_it() {
        for hosts in 1..10 {
            let mut seen = BTreeSet::new();
            for round in 0..hosts {
                let mut busy = BTreeSet::new();
                for (a, b) in pairs(hosts, round) {
                    assert!(seen.insert((a, b)) && busy.insert(a) && (a == b || busy.insert(b)));
                }
            }
            assert_eq!(seen.len(), hosts * (hosts + 1) / 2);
        }
    }
}
