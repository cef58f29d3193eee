//! `sparsewire doctor --report`: every host's checks, and timings between every two, in one file.
//!
//! One process of each host is its [agent]. The first process is also the [leader], which tells the
//! agents what to do and writes the file. They need only reach the leader, and not each other.

mod agent;
mod leader;
mod perftest;
mod secrets;
mod timing;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use sparsewire::Result;
use sparsewire_job::deadline::{self, Deadline};
use sparsewire_job::env::Variables;
use sparsewire_job::meeting::{Meeting, Shape};
use sparsewire_job::peers::Peers;
use sparsewire_transport::Config;

use self::leader::Leader;
use super::{Check, Status};

/// For the other processes to come, unless `SPARSEWIRE_ROUND_TIMEOUT` is set.
const GATHERING: Duration = Duration::from_secs(120);
/// For a connection or a request, unless `SPARSEWIRE_TIMEOUT` is set.
const TIMEOUT: Duration = Duration::from_secs(10);

/// An agent's first message. The answer is a [`Welcome`].
#[derive(Serialize, Deserialize)]
struct Hello {
    job: String,
    rank: u32,
    /// The same for all processes of a host, or of a container with a network of its own.
    host_id: String,
}

#[derive(Serialize, Deserialize)]
enum Welcome {
    Stay,
    /// Another process speaks for the host.
    Leave,
    OtherJob,
}

/// From the leader. The answer to each is a `Result` with a text for its error.
#[derive(Serialize, Deserialize)]
enum Order {
    /// Answered by a [`Host`].
    Examine,
    /// Answered by [`Timings`](timing::Timings).
    Time { transport: String, target: Target },
    /// Start perftest's waiting side. Answered by its port.
    Await(perftest::Program),
    /// Run its other side. Answered by its figure.
    Compare(perftest::Program, String, u16),
    /// Not answered.
    End,
}

/// Where a host is tried.
#[derive(Clone, Serialize, Deserialize)]
struct Target {
    server: String,
    echo: String,
}

#[derive(Clone, Serialize, Deserialize)]
struct Host {
    name: String,
    /// Of the process that speaks for it.
    rank: u32,
    machine: Value,
    variables: BTreeMap<String, String>,
    checks: Vec<Check>,
    rdma: Value,
    /// Those that are allowed, and that it has.
    transports: Vec<String>,
    has_perftest: bool,
    target: Option<Target>,
}

/// The longest that an agent takes over an order, after which it gives up on that.
fn order_limit(transport: &Config) -> Duration {
    transport.get_timeout().min(Duration::from_secs(3600)) * 3 + Duration::from_secs(10)
}

fn alone() -> Peers {
    let shape = Shape {
        servers: 0,
        workers: 0,
        nodes: 1,
    };
    Peers {
        rank: 0,
        count: 1,
        meeting: Meeting::new("doctor".into(), "127.0.0.1", 0, shape),
    }
}

/// Takes this process's part. The first one gets the checks that sum the report up.
pub(super) fn run(path: &Path) -> Result<Option<Vec<Check>>> {
    let variables = Variables::of_process();
    // The host's checks name a wrong setting.
    let mut transport =
        Config::from_env().unwrap_or_else(|_| variables.with_token(Config::default()));
    if variables.text("SPARSEWIRE_TIMEOUT").is_none() {
        transport = transport.timeout(TIMEOUT);
    }
    let patience = variables.text("SPARSEWIRE_ROUND_TIMEOUT");
    let patience = patience.and_then(|_| deadline::timeout_from_env().ok());
    let deadline = Deadline::new(patience.unwrap_or(GATHERING), None);
    let mut peers = Peers::find(&variables, &transport, &deadline)?.unwrap_or_else(alone);
    if peers.rank != 0 {
        if let Err(error) = agent::run(&peers, &transport, &deadline) {
            // A failure here would have the launcher stop the first process, which reports it.
            tracing::error!("rank {} has dropped out of the report: {error}", peers.rank);
        }
        return Ok(None);
    }
    let mut leader = Leader::new(path, &transport)?;
    let listeners = peers.listen(&transport).or_else(|error| {
        let remedy = "Only this host is in the report. Mend that, and run it again.";
        leader.note(Check::ok("meeting", error.to_string()).is(Status::Failed, remedy));
        peers = alone();
        peers.listen(&transport)
    })?;
    // The other port, if there is one, may be anyone's.
    let bound = listeners
        .first()
        .and_then(|it| it.local_addr().rsplit_once(':')?.1.parse().ok());
    (peers.meeting.port, peers.meeting.spare_port) = (bound.unwrap_or(peers.meeting.port), None);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            if let Err(error) = agent::run(&peers, &transport, &deadline) {
                tracing::error!("rank 0 has dropped out of the report: {error}");
            }
        });
        leader.run(listeners, &peers, &deadline).map(Some)
    })
}
