//! The checkpoints that a server makes and restores by itself. The first server of a list does this
//! as a client of the whole list, so they are as consistent as any client's.

use std::fs::{File, TryLockError};
use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use sparsewire::{CheckpointOptions, Client, ClientConfig, Error, ErrorKind};
use sparsewire_checkpoint::Directory;
use sparsewire_cluster::Service;

use super::options::{NEWEST, ServerOptions, value};
use crate::cli::checkpoint::Meter;
use crate::{Server, ServerConfig};

/// The checkpoints that are made here, and that `--keep` may delete, have this and a number.
const PREFIX: &str = "auto-";
/// How long a restore waits for the other servers to start.
const START_UP_TIMEOUT: Duration = Duration::from_secs(30 * 60);
const ONLY_FOR_LISTS: &str = "--restore, --save-on-exit and --peers are for a list of servers. A cluster outlives each of its own, so a client loads it and saves it at the end";
const DEFAULT_KEEP: usize = 3;
/// How often a server that waits for the last save looks whether the first server is still there.
const PROBE: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(crate) struct AutoSave {
    restore: Option<String>,
    pub save_every: Option<Duration>,
    pub save_on_exit: bool,
    keep: usize,
    /// For the first server of a list: the others, in order.
    pub peers: Vec<String>,
    /// In a job: the address of its first server, or of this one if it has replicas.
    pub first: Option<String>,
}

pub(super) fn parse_interval(text: &str) -> Result<Duration, String> {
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
    /// It fails if the options do not go together.
    pub fn new(
        options: &ServerOptions,
        config: &ServerConfig,
        is_replicated: bool,
    ) -> sparsewire::Result<Self> {
        let this = Self {
            restore: value(&options.restore),
            save_every: value(&options.save_every),
            save_on_exit: value(&options.save_on_exit).unwrap_or(false),
            keep: value(&options.keep).map_or(DEFAULT_KEEP, NonZeroUsize::get),
            peers: Vec::new(),
            first: None,
        };
        let needs_list = this.restore.is_some() || this.save_on_exit;
        if is_replicated && needs_list {
            return Err(Error::invalid(ONLY_FOR_LISTS));
        }
        if config.follow.is_some() && (needs_list || this.save_every.is_some()) {
            return Err(Error::invalid(
                "a follower neither saves nor restores. To serve checkpoints, give --follow their directory",
            ));
        }
        if config.checkpoint_dir.is_none() && (needs_list || this.save_every.is_some()) {
            return Err(Error::invalid(
                "--restore, --save-every and --save-on-exit need --checkpoint-dir or SPARSEWIRE_CHECKPOINT_DIR",
            ));
        }
        Ok(this)
    }

    /// Starts the server, with its tables restored before any other client is served.
    pub fn start(&self, config: &ServerConfig) -> anyhow::Result<Server> {
        let stop = &config.stop;
        if config.cluster.is_some() && !self.peers.is_empty() {
            bail!(ONLY_FOR_LISTS);
        }
        let Some(name) = self.name_to_restore(config, &|| stop.load(SeqCst))? else {
            return Ok(Server::start(config)?);
        };
        let restore = |address: &str| {
            let stop = stop.clone();
            let list = self.list(config, address);
            self.load(&name, &list.interrupt(move || stop.load(SeqCst)))
        };
        Ok(Server::start_after(config, Some(&restore))?)
    }

    /// Restores the servers of a job, which holds its workers back meanwhile.
    pub fn restore_running(
        &self,
        server: &Server,
        config: &ServerConfig,
        is_stopped: impl Fn() -> bool + Send + Sync + 'static,
    ) -> anyhow::Result<()> {
        if let Some(name) = self.name_to_restore(config, &is_stopped)? {
            self.load(
                &name,
                &self.list(config, server.address()).interrupt(is_stopped),
            )?;
        }
        Ok(())
    }

    fn name_to_restore(
        &self,
        config: &ServerConfig,
        is_stopped: &dyn Fn() -> bool,
    ) -> anyhow::Result<Option<String>> {
        match (self.restore.as_deref(), &config.checkpoint_dir) {
            (Some(NEWEST), Some(directory)) => {
                let directory = Directory::create(directory)?;
                await_predecessor(directory.path(), is_stopped)?;
                newest(&directory)
            }
            _ => Ok(self.restore.clone()),
        }
    }

    fn load(&self, name: &str, list: &ClientConfig) -> sparsewire::Result<()> {
        let (client, meter) = (self.await_peers(list)?, Meter::new("restoring"));
        client.load_with(name, reporting(CheckpointOptions::default(), &meter))
    }

    fn list(&self, config: &ServerConfig, own_address: &str) -> ClientConfig {
        let peers = self.peers.iter().map(String::as_str);
        let own_address = self.first.as_deref().unwrap_or(own_address);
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
                        && self.first.is_none()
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

    /// The save of `--save-every`. A failure is logged.
    pub fn save_now(&self, server: &Server, config: &ServerConfig) {
        let saved = self.role(server).and_then(|role| match role {
            Role::First => self.save(server, config, CheckpointOptions::default()),
            Role::Empty | Role::Other => Ok(()),
        });
        if let Err(error) = saved {
            tracing::error!("{error:#}");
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
            Role::First => {
                // For `await_predecessor`. Without the lock the save is as good.
                let directory = config
                    .checkpoint_dir
                    .as_ref()
                    .and_then(|it| File::open(it).ok());
                let _lock = directory.inspect(|it| _ = it.try_lock_shared());
                self.save(server, config, CheckpointOptions::default().last())
            }
            Role::Other => match await_last_save(server, config, self.first.as_deref()) {
                Some(true) => Ok(()),
                Some(false) => bail!("the save on exit failed; the first server's log says why"),
                None if self.first.is_some() => bail!(
                    "nothing was saved on exit: the first server has ended, or began no save within {timeout:?}. Every node needs --save-on-exit"
                ),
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
        let base = match numbered.last() {
            Some((_, name)) => Some(name.clone()),
            None => client.loaded_checkpoint()?.map(|it| it.name),
        };
        let options = base.into_iter().fold(options, CheckpointOptions::base);
        client.save_with(&name_of(number), reporting(options, &Meter::new("saving")))?;
        for (_, name) in numbered.iter().rev().skip(self.keep - 1) {
            if let Err(error) = directory.remove(name) {
                tracing::warn!("an old checkpoint stays: {error}");
            }
        }
        Ok(())
    }
}

/// Waits for the first server to lead the list's last save, and returns whether that succeeded. Gives
/// `None` once nothing has been going on for the time-out, or the server at `first` is gone.
fn await_last_save(server: &Server, config: &ServerConfig, first: Option<&str>) -> Option<bool> {
    let timeout = config.transport.get_timeout();
    let (mut busy_at, mut probed_at, mut is_gone) = (Instant::now(), Instant::now(), false);
    loop {
        let status = server.checkpoint_statuses().next()?;
        if status.is_running {
            busy_at = Instant::now();
        } else if status.last_save.is_some() || is_gone || busy_at.elapsed() >= timeout {
            return status.last_save;
        } else if let Some(first) = first.filter(|_| probed_at.elapsed() >= PROBE) {
            let probe = sparsewire_transport::connect(first, &config.transport);
            (is_gone, probed_at) = (probe.is_err_and(|it| it.is_vacant()), Instant::now());
        }
        std::thread::sleep(crate::server::POLL);
    }
}

/// Waits while a server of this host saves on exit there. `torchrun` restarts a job without waiting for that.
fn await_predecessor(directory: &Path, is_stopped: &dyn Fn() -> bool) -> anyhow::Result<()> {
    let is_saving = || {
        File::open(directory).is_ok_and(|it| matches!(it.try_lock(), Err(TryLockError::WouldBlock)))
    };
    let since = Instant::now();
    if is_saving() {
        tracing::warn!("waiting for another server's last save to {directory:?}");
    }
    while is_saving() {
        if is_stopped() || since.elapsed() >= START_UP_TIMEOUT {
            bail!("gave up waiting for another server's last save to {directory:?}");
        }
        std::thread::sleep(crate::server::POLL);
    }
    Ok(())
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
