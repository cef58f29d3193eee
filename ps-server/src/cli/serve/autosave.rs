//! The checkpoints that `serve` makes and restores by itself. The first server of a list does this
//! as a client of the whole list, so they are as consistent as any client's.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use sparsewire::{CheckpointOptions, Client, ClientConfig, ErrorKind};
use sparsewire_checkpoint::Directory;
use sparsewire_cluster::Service;
use sparsewire_protocol::check_checkpoint_name;

use crate::cli::checkpoint::Meter;
use crate::{Server, ServerConfig};

/// The checkpoints that are made here, and that `--keep` may delete, have this and a number.
const PREFIX: &str = "auto-";
/// How long a restore waits for the other servers to start.
const START_UP_TIMEOUT: Duration = Duration::from_secs(30 * 60);

#[derive(clap::Args)]
#[command(next_help_heading = "Checkpoints")]
pub(super) struct AutoSave {
    /// Load this checkpoint before serving. Without a name, the newest, if there is one
    #[arg(long, value_name = "NAME")]
    restore: Option<Option<String>>,
    /// Save as auto-NUMBER at this interval, such as 90s, 10m or 2h
    #[arg(long, value_name = "TIME", value_parser = parse_interval)]
    pub save_every: Option<Duration>,
    /// Save as auto-NUMBER on SIGTERM or SIGINT. Give it to every server of a list
    #[arg(long)]
    save_on_exit: bool,
    /// How many auto-NUMBER checkpoints to keep
    #[arg(long, value_name = "N", default_value = "3")]
    keep: NonZeroUsize,
    /// For the first server of a list: the others, in order. It restores and saves for all
    #[arg(long, value_name = "ADDR,...", value_delimiter = ',')]
    peers: Vec<String>,
}

fn parse_interval(text: &str) -> Result<Duration, String> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let units = [("", 1.0), ("s", 1.0), ("m", 60.0), ("h", 3600.0)];
    let seconds = units.iter().find(|(name, _)| *name == unit);
    (number.parse::<f64>().ok().zip(seconds))
        .and_then(|(number, (_, seconds))| Duration::try_from_secs_f64(number * seconds).ok())
        .filter(|interval| !interval.is_zero())
        .ok_or_else(|| format!("{text:?} is not a time above 0, such as 90s, 10m or 2h"))
}

/// What a server is in its list.
enum Role {
    /// It has no tables, and a save would only push good checkpoints out.
    Empty,
    First,
    Other,
}

impl AutoSave {
    /// Starts the server, with its tables restored before any other client is served.
    pub fn start(&self, config: &ServerConfig, stop: &Arc<AtomicBool>) -> anyhow::Result<Server> {
        let is_wanted = self.restore.is_some() || self.save_every.is_some() || self.save_on_exit;
        if config.cluster.is_some()
            && (self.restore.is_some() || self.save_on_exit || !self.peers.is_empty())
        {
            bail!(
                "--restore, --save-on-exit and --peers are for a list of servers. A cluster outlives each of its own, so a client loads it and saves it at the end"
            );
        }
        let name = match (&self.restore, &config.checkpoint_dir) {
            (_, None) if is_wanted => {
                bail!("--restore, --save-every and --save-on-exit need --checkpoint-dir")
            }
            (Some(Some(name)), _) => check_checkpoint_name(name).map(|()| Some(name.clone()))?,
            (Some(None), Some(directory)) => newest(&Directory::create(directory)?)?,
            _ => None,
        };
        let Some(name) = name else {
            return Ok(Server::start(config)?);
        };
        let restore = |address: &str| {
            let stop = stop.clone();
            let list = self.list(config, address);
            let client = self.await_peers(&list.interrupt(move || stop.load(SeqCst)))?;
            let meter = Meter::new("restoring");
            client.load_with(&name, reporting(CheckpointOptions::default(), &meter))
        };
        Ok(Server::start_after(config, Some(&restore))?)
    }

    fn list(&self, config: &ServerConfig, own_address: &str) -> ClientConfig {
        let peers = self.peers.iter().map(String::as_str);
        ClientConfig::default()
            .servers([own_address].into_iter().chain(peers))
            .transport(config.transport.clone())
    }

    fn await_peers(&self, list: &ClientConfig) -> sparsewire::Result<Client> {
        let (start, mut has_warned) = (Instant::now(), false);
        loop {
            match Client::connect(list) {
                Err(error)
                    if matches!(error.kind(), ErrorKind::Disconnected | ErrorKind::TimedOut)
                        && !self.peers.is_empty()
                        && start.elapsed() < START_UP_TIMEOUT =>
                {
                    if !std::mem::replace(&mut has_warned, true) {
                        tracing::warn!("waiting for the other servers, to restore: {error}");
                    }
                    std::thread::sleep(Duration::from_millis(200));
                }
                result => return result,
            }
        }
    }

    fn role(&self, server: &Server) -> anyhow::Result<Role> {
        let place = match &*server.service {
            Service::Member(node) if !node.is_first() => return Ok(Role::Other),
            Service::Member(_) if server.stats().tables.is_empty() => return Ok(Role::Empty),
            Service::Member(_) => return Ok(Role::First),
            Service::Alone(engine) => engine.place(),
        };
        let Some(place) = place else {
            return Ok(Role::Empty);
        };
        match place.server.index() {
            _ if server.stats().tables.is_empty() => Ok(Role::Empty),
            0 if place.map.servers == self.peers.len() + 1 => Ok(Role::First),
            1.. if self.peers.is_empty() => Ok(Role::Other),
            index => bail!(
                "cannot save: this is number {} of {} servers, and has {} --peers. Give the first server, and no other, the addresses of the rest",
                index + 1,
                place.map.servers,
                self.peers.len()
            ),
        }
    }

    /// The save of `--save-every`.
    pub fn save_now(&self, server: &Server, config: &ServerConfig) -> anyhow::Result<()> {
        match self.role(server)? {
            Role::First => self.save(server, config, CheckpointOptions::default()),
            Role::Empty | Role::Other => Ok(()),
        }
    }

    /// The save of `--save-on-exit`.
    pub fn finish(&self, server: &Server, config: &ServerConfig) -> anyhow::Result<()> {
        if !self.save_on_exit {
            return Ok(());
        }
        let timeout = config.transport.get_timeout();
        match self.role(server)? {
            Role::Empty => Ok(()),
            Role::First => self.save(server, config, CheckpointOptions::default().last()),
            Role::Other => match await_last_save(server, timeout) {
                Some(true) => Ok(()),
                Some(false) => bail!("the save on exit failed; the first server's log says why"),
                None => bail!(
                    "nothing was saved on exit: the first server began no save within {timeout:?}. It needs --save-on-exit, --peers and a signal too"
                ),
            },
        }
    }

    fn save(
        &self,
        server: &Server,
        config: &ServerConfig,
        options: CheckpointOptions,
    ) -> anyhow::Result<()> {
        let directory = server
            .engine_config
            .checkpoints
            .as_ref()
            .context("saving needs --checkpoint-dir")?;
        let mut numbered: Vec<(u64, String)> = (directory.names()?.into_iter())
            .filter_map(|name| Some((name.strip_prefix(PREFIX)?.parse().ok()?, name)))
            .filter(|(number, name)| *name == name_of(*number))
            .collect();
        numbered.sort();
        let number = numbered
            .last()
            .map_or(1, |(last, _)| last.saturating_add(1));
        numbered.retain(|(earlier, _)| *earlier < number);

        let client = Client::connect(&self.list(config, server.address()));
        let client = client.context("cannot reach the servers to save them")?;
        client.save_with(&name_of(number), reporting(options, &Meter::new("saving")))?;
        for (_, name) in numbered.iter().rev().skip(self.keep.get() - 1) {
            if let Err(error) = directory.remove(name) {
                tracing::warn!("an old checkpoint stays: {error}");
            }
        }
        Ok(())
    }
}

/// Waits for the first server to lead the list's last save, and returns whether that succeeded. Gives
/// `None` once nothing has been going on for `timeout`.
fn await_last_save(server: &Server, timeout: Duration) -> Option<bool> {
    let mut busy_at = Instant::now();
    loop {
        let status = server.checkpoint_statuses().next()?;
        if status.is_running {
            busy_at = Instant::now();
        } else if status.last_save.is_some() || busy_at.elapsed() >= timeout {
            return status.last_save;
        }
        std::thread::sleep(crate::server::POLL);
    }
}

fn name_of(number: u64) -> String {
    format!("{PREFIX}{number:06}")
}

fn reporting(options: CheckpointOptions, meter: &Meter) -> CheckpointOptions {
    let meter = meter.clone();
    options.progress(move |done, total| meter.set(done, total))
}

/// A manifest that cannot be read might be the newest, so it is an error.
fn newest(directory: &Directory) -> anyhow::Result<Option<String>> {
    let mut newest = None;
    for name in directory.names()? {
        let checkpoint = directory.open(&name);
        let checkpoint = checkpoint.context("cannot find the newest; give --restore a name")?;
        newest = newest.max(Some((checkpoint.manifest().saved_at_ms, name)));
    }
    if newest.is_none() {
        let path = directory.path();
        tracing::warn!("there is no checkpoint in {path:?} yet, so the server starts empty");
    }
    Ok(newest.map(|(_, name)| name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interval_has_a_unit_or_is_in_seconds() {
        for (text, seconds) in [("90", 90.0), ("0.5s", 0.5), ("10m", 600.0), ("2h", 7200.0)] {
            assert_eq!(parse_interval(text), Ok(Duration::from_secs_f64(seconds)));
        }
        for text in ["", "0", "-1s", "5d", "nan", "m"] {
            assert!(parse_interval(text).is_err(), "{text}");
        }
    }
}
