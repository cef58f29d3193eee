//! The checks that move data: within this host, to a server, and through a job.

use std::ffi::OsString;

use sparsewire::{Client, ClientConfig, Error, ErrorKind, Result, ServerStats, Table};
use sparsewire::{Mode, Optimizer, Reduce, TableOptions};
use sparsewire_transport::rdma::Report;
use sparsewire_transport::{self as transport, Config};

use super::{Check, Status, host};
use crate::{Server, ServerConfig};

const TRANSPORTS: [&str; 3] = ["shm", "rdma", "tcp"];
/// With these a push is larger than a ring, and reaches every server of a large job.
const KEYS: u64 = 16_384;
const DIM: usize = 17;

/// Pushes a pattern, and checks that `workers` such pushes arrived.
fn round_trip(table: &Table, workers: u32) -> Result<()> {
    let keys: Vec<u64> = (0..KEYS).collect();
    // Small whole numbers add up exactly, in any order.
    let grads: Vec<f32> = (0..keys.len() * DIM).map(|i| (i % 251) as f32).collect();
    let mut rows = vec![f32::NAN; grads.len()];
    table.push(&keys, &grads)?;
    table.pull(&keys, &mut rows)?;
    let is_wrong = |(row, grad): (&f32, &f32)| *row != -grad * workers as f32;
    match rows.iter().zip(&grads).position(is_wrong) {
        None => Ok(()),
        Some(at) => {
            let message = format!("the row of key {} came back wrong", at / DIM);
            Err(Error::new(ErrorKind::Other, message))
        }
    }
}

fn self_test(name: &str, config: &Config) -> Result<()> {
    let config = config.clone().transports(name)?;
    let server = Server::start(&ServerConfig::default().threads(1).transport(config.clone()))?;
    let client = ClientConfig::default().servers([server.address()]);
    let client = Client::connect(&client.transport(config))?;
    let options = TableOptions::new(Optimizer::sgd(1.0));
    round_trip(&client.sparse_table("trial", DIM, &options)?, 1)
}

pub(super) fn self_tests(config: &Config, report: &Report) -> Vec<Check> {
    let allowed = config.get_transports();
    let check = |name| {
        let title = format!("{name} self-test");
        let outcome = match &report.problem {
            Some(problem) if name == "rdma" => Err(problem.clone()),
            _ => self_test(name, config).map_err(|error| error.to_string()),
        };
        let Err(error) = outcome else {
            return Check::ok(title, format!("{KEYS} rows pushed and pulled"));
        };
        let status = match name {
            _ if allowed == [name] => Status::Failed,
            "rdma" if !host::has_card(report) => Status::Absent,
            _ if allowed.contains(&name) => Status::Failed,
            _ => Status::Warning,
        };
        let remedy = match name {
            "shm" => {
                "A sandbox must allow memfd_create, and passing descriptors over abstract Unix sockets."
            }
            "rdma" if status == Status::Absent => {
                "Nothing, on a host without a card: other hosts are reached over TCP."
            }
            "rdma" => "Mend the RDMA problems above, or leave rdma out of SPARSEWIRE_TRANSPORT.",
            _ => "The loopback interface must be up, and a firewall must let it be.",
        };
        Check::ok(title, error).is(status, remedy)
    };
    TRANSPORTS.map(check).into()
}

/// Which transport a client would get, and whether each one carries a request and its reply.
pub(super) fn path(address: &str, config: &Config, report: &Report) -> Vec<Check> {
    let chosen = match transport::connect(address, config) {
        Ok(channel) => channel.transport().to_owned(),
        Err(error) => {
            let remedy = match error.kind() {
                transport::ErrorKind::Refused => {
                    "Give both sides the same SPARSEWIRE_TOKEN and version, and a transport in common in SPARSEWIRE_TRANSPORT."
                }
                transport::ErrorKind::Config | transport::ErrorKind::Protocol => {
                    "Give the address that the server printed after \"listening on\"."
                }
                _ => {
                    "Check that the server runs, that its --listen is an address that this host can reach, and that no firewall is between."
                }
            };
            return vec![Check::ok("path", error.to_string()).is(Status::Failed, remedy)];
        }
    };
    let mut checks = vec![Check::ok(
        "path",
        format!("{address} is reached over {chosen}"),
    )];
    for name in config.get_transports() {
        let fetch = || {
            let alone = config.clone().transports(name)?;
            ServerStats::fetch(address, &ClientConfig::default().transport(alone))
        };
        let title = format!("{name} path");
        let Err(error) = fetch() else {
            checks.push(Check::ok(title, "the server answers"));
            continue;
        };
        let check = Check::ok(title, error.to_string());
        checks.push(match name {
            _ if name == chosen => check.is(
                Status::Failed,
                "The connection is made, but a request fails. See the server's log, and check the MTU along the path.",
            ),
            "rdma" if chosen == "tcp" && host::has_card(report) => check.is(
                Status::Warning,
                "This host has a card and ends on TCP. Run `sparsewire doctor` on the server's host too, and compare the ports and GIDs.",
            ),
            _ => check.is(Status::Absent, format!("Nothing, if {chosen} is what you expect.")),
        });
    }
    checks.extend(cluster(
        address,
        &ClientConfig::default().transport(config.clone()),
    ));
    checks
}

/// Whether the server's cluster, if it has one, has its copies, and whether this host reaches all its servers.
fn cluster(address: &str, config: &ClientConfig) -> Vec<Check> {
    let Ok(stats) = sparsewire::cluster::status(address, config) else {
        return Vec::new();
    };
    let check = Check::ok("cluster", crate::cli::cluster::health(&stats));
    let mut checks = vec![match stats.short_shards.len() {
        0 => check,
        _ => check.is(
            Status::Warning,
            "Wait for the new copies. If none are being made, start another server.",
        ),
    }];
    checks.extend(stats.problems.iter().map(|problem| {
        Check::ok("cluster", problem).is(
            Status::Failed,
            "See `sparsewire cluster status`, and the servers' logs.",
        )
    }));
    let mut hosts = std::collections::BTreeSet::new();
    for member in stats.servers.iter().filter(|it| it.state == "up") {
        hosts.insert(&member.host);
        checks.push(match sparsewire::cluster::status(&member.address, config) {
            Ok(own) => Check::ok(
                "member",
                format!("{} answers, with {} bytes of lag", member.address, own.lag_bytes),
            ),
            Err(error) => Check::ok("member", error.to_string()).is(
                Status::Failed,
                "A client needs every server. Check that one's --listen or --advertise, and any firewall between.",
            ),
        });
    }
    if (1..stats.replicas).contains(&hosts.len()) {
        let detail = format!(
            "{} copies of each shard, and hosts: {}",
            stats.replicas,
            hosts.len()
        );
        checks.push(Check::ok("hosts", detail).is(
            Status::Warning,
            "Copies that share a host are lost with it. Start servers on another.",
        ));
    }
    checks
}

/// Joins the job, and takes part in one synchronous round on a table that it then drops.
pub(super) fn job(cli: &[OsString]) -> Vec<Check> {
    let join = || crate::job::connect(&ClientConfig::from_env()?, cli);
    let client = match join() {
        Ok(client) => client,
        Err(error) => {
            let remedy = "See the coordinator's log, on the first node, and run `sparsewire doctor` on each node.";
            return vec![Check::ok("job", error.to_string()).is(Status::Failed, remedy)];
        }
    };
    let Some((rank, workers)) = client.rank().zip(client.num_workers()) else {
        let check = Check::ok("job", "this process has servers, but no rank");
        return vec![check.is(Status::Failed, "Run it as a launcher's worker.")];
    };
    let mut checks = vec![Check::ok("job", format!("rank {rank} of {workers}"))];
    let servers = client.servers().iter().zip(client.transports());
    checks.extend(servers.enumerate().map(|(index, (address, transport))| {
        Check::ok(
            format!("server {index}"),
            format!("{address} over {transport}"),
        )
    }));
    let round = || {
        const NAME: &str = "sparsewire.doctor";
        let options = TableOptions::new(Optimizer::sgd(1.0));
        let options = options.mode(Mode::Sync).reduce(Reduce::Sum);
        round_trip(&client.sparse_table(NAME, DIM, &options)?, workers)?;
        client.barrier()?;
        if rank == 0 {
            client.drop_table(NAME)?;
        }
        client.barrier()?;
        client.close()
    };
    checks.push(match round() {
        Ok(()) => Check::ok("round", format!("the sum over {workers} workers is exact")),
        Err(error) => Check::ok("round", error.to_string()).is(
            Status::Failed,
            "Every worker must run this command. See the output of the ranks and servers named.",
        ),
    });
    checks
}
