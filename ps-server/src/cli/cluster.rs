//! `sparsewire cluster`.

use std::io::{self, Write};
use std::time::Duration;

use indicatif::HumanBytes;
use serde_json::json;
use sparsewire::ClientConfig;
use sparsewire::cluster::{self, ClusterStats, MemberStats};
use sparsewire_transport::Config;

use super::stats::columns;
use crate::metrics::text::Plain;

/// How long `status` waits for the figures of the other servers.
const PATIENCE: Duration = Duration::from_secs(1);
/// The most servers that it asks at once.
const AT_ONCE: usize = 64;

/// Look at a replicated cluster, and change its servers.
///
/// It uses SPARSEWIRE_TOKEN.
#[derive(clap::Args)]
pub(super) struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show the servers, their copies and lag, and what is moving
    Status {
        /// Any of the cluster's servers
        #[arg(value_name = "ADDR")]
        address: String,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Move all that a server holds to the others, and return when it holds nothing
    Drain {
        /// That server
        #[arg(value_name = "ADDR")]
        address: String,
    },
    /// Compare every backup with its primary, bit for bit, while training goes on
    Verify {
        /// Any of the cluster's servers
        #[arg(value_name = "ADDR")]
        address: String,
    },
    /// Say that a silent server will not come back. Shards that only it held then start empty
    Forget {
        /// Any of the cluster's servers that is up
        #[arg(value_name = "ADDR")]
        address: String,
        /// The server that is gone, as `status` names it
        gone: String,
    },
}

pub(super) fn run(args: Args) -> anyhow::Result<u8> {
    let config = ClientConfig::from_env()?;
    let page = match args.command {
        Command::Status { address, json } => status(&address, json, &config),
        Command::Drain { address } => cluster::drain(&address, &config)
            .map(|()| format!("{} holds nothing\n", Plain(address))),
        Command::Verify { address } => cluster::verify(&address, &config)
            .map(|count| format!("all {count} backups equal their primaries\n")),
        Command::Forget { address, gone } => cluster::forget(&address, &gone, &config)
            .map(|()| format!("{} counts as dead\n", Plain(gone))),
    };
    let page = page.map_err(|error| anyhow::anyhow!("{}", Plain(error)))?;
    match io::stdout().write_all(page.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(0),
    }
}

fn status(address: &str, is_json: bool, config: &ClientConfig) -> sparsewire::Result<String> {
    let stats = cluster::status(address, config)?;
    let config = config
        .clone()
        .transport(Config::from_env()?.timeout(PATIENCE));
    let own = |member: &MemberStats| {
        let is_there = matches!(&*member.state, "up" | "draining");
        is_there.then(|| cluster::status(&member.address, &config).ok())?
    };
    let mut owns = Vec::new();
    for members in stats.servers.chunks(AT_ONCE) {
        std::thread::scope(|scope| {
            let threads = Vec::from_iter(members.iter().map(|it| scope.spawn(|| own(it))));
            owns.extend(threads.into_iter().map(|it| it.join().ok().flatten()));
        });
    }
    let servers = stats.servers.iter().zip(&owns);
    if is_json {
        let server = |(member, own): (&MemberStats, &Option<ClusterStats>)| {
            let mut server = json!(member);
            server["lag_bytes"] = json!(own.as_ref().map(|it| it.lag_bytes));
            server["unapplied_bytes"] = json!(own.as_ref().map(|it| it.unapplied_bytes));
            server
        };
        let status = json!({
            "healthy": stats.healthy,
            "epoch": stats.epoch,
            "replicas": stats.replicas,
            "shards": stats.shards,
            "short_shards": stats.short_shards,
            "servers": Vec::from_iter(servers.map(server)),
            "moves": stats.moves,
            "problems": stats.problems,
        });
        return Ok(format!("{status}\n"));
    }
    let mut lines = vec![
        [
            "SERVER",
            "HOST",
            "STATE",
            "PRIMARY SLOTS",
            "BACKUP SLOTS",
            "LAG",
            "UNAPPLIED",
        ]
        .map(Into::into),
    ];
    lines.extend(servers.map(|(member, own)| {
        let bytes = |of: fn(&ClusterStats) -> u64| {
            own.as_ref()
                .map_or("-".into(), |it| HumanBytes(of(it)).to_string())
        };
        [
            member.address.clone(),
            member.host.clone(),
            member.state.clone(),
            member.primary_slots.to_string(),
            member.backup_slots.to_string(),
            bytes(|it| it.lag_bytes),
            bytes(|it| it.unapplied_bytes),
        ]
    }));
    Ok(columns(summary(&stats), 0..0) + "\n" + &columns(lines, 3..7))
}

/// In a few words, whether every shard has its copies.
pub(super) fn health(stats: &ClusterStats) -> String {
    let state = match (stats.healthy, stats.short_shards.len()) {
        _ if stats.epoch == 0 => return "not formed".into(),
        (true, _) => "healthy".into(),
        (false, 0) => "moving".into(),
        (false, short) => format!("{short} shards lack copies"),
    };
    format!(
        "{state}; epoch {}, {} shards, replicas {}",
        stats.epoch, stats.shards, stats.replicas
    )
}

/// Lines about the cluster as a whole.
pub(super) fn summary(stats: &ClusterStats) -> Vec<[String; 2]> {
    let mut lines = vec![["cluster".into(), health(stats)]];
    lines.extend(stats.moves.iter().map(|it| {
        let from = it
            .from
            .as_ref()
            .map_or(String::new(), |from| format!(", in place of {from}"));
        [
            "move".into(),
            format!("shard {} to {}{from}", it.shard, it.to),
        ]
    }));
    lines.extend(
        stats
            .problems
            .iter()
            .map(|it| ["problem".into(), it.clone()]),
    );
    lines
}
