//! The thread that keeps a node and etcd in step. It alone waits for etcd, so an outage holds up nothing else.
//!
//! Under the cluster's prefix, `map` holds the map, whose epoch is that key's version, and `members/` has a key
//! for each server that renews its lease.

use std::net::SocketAddr;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};
use sparsewire::{Client, ClientConfig, Error, ErrorKind, Result};
use sparsewire_cluster::{Node, SILENCE, TICK};
use sparsewire_protocol::{ClusterMap, Member, from_json, to_json};
use sparsewire_transport::Config;

use super::etcd::Etcd;
use super::{ClusterConfig, machine};

const LEASE: Duration = Duration::from_secs(5);
const RENEWAL: Duration = Duration::from_secs(1);

/// Ends a keeper's wait.
#[derive(Default)]
pub(crate) struct Alarm {
    /// Whether it has rung, and whether the keeper is to stop.
    state: Mutex<(bool, bool)>,
    changed: Condvar,
}

impl Alarm {
    pub fn ring(&self) {
        self.state.lock().0 = true;
        self.changed.notify_one();
    }

    /// Returns false if the keeper is to stop.
    fn wait(&self, timeout: Duration) -> bool {
        let mut state = self.state.lock();
        (self.changed).wait_while_for(&mut state, |state| !state.0 && !state.1, timeout);
        state.0 = false;
        !state.1
    }
}

/// Stops when it is dropped.
pub(crate) struct Keeper {
    alarm: Arc<Alarm>,
    thread: Option<JoinHandle<()>>,
}

#[derive(Serialize, Deserialize)]
struct Registration {
    member: Member,
    machine: String,
}

struct Link {
    node: Node,
    etcd: Etcd,
    prefix: String,
    lease: Option<String>,
    renewed_at: Option<Instant>,
    transport: Config,
    settler: Option<JoinHandle<()>>,
}

impl Keeper {
    /// Registers the node, waiting up to the transport's time-out for etcd to answer.
    pub fn start(
        config: &ClusterConfig,
        node: &Node,
        alarm: Arc<Alarm>,
        transport: &Config,
    ) -> Result<Self> {
        let mut link = Link {
            node: node.clone(),
            etcd: Etcd::new(&config.etcd)?,
            prefix: config.prefix()?,
            lease: None,
            renewed_at: None,
            transport: transport.clone(),
            settler: None,
        };
        let (start, mut has_warned) = (Instant::now(), false);
        while let Err(error) = link.join() {
            if error.kind() != ErrorKind::Disconnected || start.elapsed() >= transport.get_timeout()
            {
                return Err(error.context("cannot join the cluster"));
            } else if start.elapsed() >= SILENCE && !std::mem::replace(&mut has_warned, true) {
                tracing::warn!("waiting for {error}");
            }
            thread::sleep(TICK);
        }
        let theirs = alarm.clone();
        let thread = thread::Builder::new().name("sw-keeper".into());
        let thread = thread.spawn(move || link.run(&theirs));
        let failed =
            |cause| Error::new(ErrorKind::Other, format!("cannot start a thread: {cause}"));
        Ok(Self {
            alarm,
            thread: Some(thread.map_err(failed)?),
        })
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        self.alarm.state.lock().1 = true;
        self.alarm.ring();
        // A panic has been reported where it happened.
        self.thread.take().map(JoinHandle::join);
    }
}

fn is_local(address: &str) -> bool {
    address.starts_with("unix:")
        || address.starts_with("localhost:")
        || address
            .parse::<SocketAddr>()
            .is_ok_and(|it| it.ip().is_loopback())
}

impl Link {
    fn registrations(&mut self) -> Result<Vec<Registration>> {
        let values = self.etcd.list(&format!("{}members/", self.prefix))?;
        Ok(values.iter().filter_map(|it| from_json(it).ok()).collect())
    }

    fn join(&mut self) -> Result<()> {
        let settings = self.node.settings().clone();
        for Registration {
            member,
            machine: theirs,
        } in self.registrations()?
        {
            // Each would find a stranger or no one at the other's address, and take that for its death.
            if theirs != machine() && (is_local(&settings.address) || is_local(&member.address)) {
                return Err(Error::invalid(format!(
                    "this server at {} and that at {} on {theirs} cannot reach each other. Give each one's own address to --listen",
                    settings.address, member.address
                )));
            }
        }
        if let (Some(map), Some(shards)) = (self.swap(0, None)?, settings.shards)
            && map.shards.len() != shards
        {
            return Err(Error::invalid(format!(
                "it has {} shards, and cannot change to {shards}. Use another name for a new one",
                map.shards.len()
            )));
        }
        self.register()
    }

    fn register(&mut self) -> Result<()> {
        let (member, machine) = (self.node.settings().member(), machine());
        let key = format!("{}members/{}", self.prefix, member.id);
        let value = to_json(&Registration { member, machine });
        self.lease = Some(self.etcd.lease(&key, &value, LEASE)?);
        Ok(())
    }

    /// Stores `next` if the map is still of `epoch`. Returns the map that is stored, unless it is that of `epoch`.
    fn swap(&mut self, epoch: u64, next: Option<ClusterMap>) -> Result<Option<ClusterMap>> {
        let (key, value) = (format!("{}map", self.prefix), next.as_ref().map(to_json));
        let Some((version, value)) = self.etcd.swap(&key, epoch, value.as_deref())? else {
            return Ok(next);
        };
        let map = from_json::<ClusterMap>(&value).ok();
        let known = self.node.map();
        let is_ours = |map: &ClusterMap| known.as_ref().is_none_or(|it| it.cluster == map.cluster);
        match map.filter(|map| map.epoch == version && version > epoch && is_ours(map)) {
            Some(map) => map.check().map(|()| Some(map)),
            None => Err(Error::invalid(format!(
                "the map at {key} in etcd has been deleted or overwritten. Save a checkpoint, and start a cluster of another name"
            ))),
        }
    }

    fn turn(&mut self) -> Result<()> {
        let next = self.node.proposal();
        let known = || self.node.map().map_or(0, |map| map.epoch);
        let epoch = next.as_ref().map_or_else(known, |next| next.epoch - 1);
        if let Some(map) = self.swap(epoch, next)? {
            self.node.observe(map);
        }
        let (map, is_due) = (
            self.node.map(),
            self.renewed_at.is_none_or(|at| at.elapsed() >= RENEWAL),
        );
        if is_due {
            if !self
                .lease
                .clone()
                .map_or(Ok(false), |lease| self.etcd.renew(&lease))?
            {
                self.register()?;
            }
            self.renewed_at = Some(Instant::now());
            self.settle();
        }
        if is_due || map.is_none() {
            let members = self.registrations()?.into_iter().map(|it| it.member);
            self.node.note_registered(map.as_deref(), members.collect());
        }
        Ok(())
    }

    /// See [`Node::needs_a_client`].
    fn settle(&mut self) {
        if self.node.needs_a_client() && self.settler.as_ref().is_none_or(JoinHandle::is_finished) {
            let config = ClientConfig::default().servers([&self.node.settings().address]);
            let config = config.transport(self.transport.clone());
            // If it fails, the next one tries.
            let settle = move || _ = Client::connect(&config).and_then(|it| it.drive(5 * TICK));
            self.settler = thread::Builder::new()
                .name("sw-settle".into())
                .spawn(settle)
                .ok();
        }
    }

    fn run(mut self, alarm: &Alarm) {
        let (mut failing_since, mut has_warned) = (None, false);
        loop {
            let failure = self.turn().err();
            match &failure {
                None => (failing_since, has_warned) = (None, false),
                Some(error) => {
                    let is_outage =
                        failing_since.get_or_insert_with(Instant::now).elapsed() >= SILENCE;
                    if is_outage && !std::mem::replace(&mut has_warned, true) {
                        tracing::warn!("{error}. Training goes on, but the map cannot change");
                    }
                    // Not even the alarm is a reason to press an etcd that is in trouble.
                    thread::sleep(TICK / 2);
                }
            }
            self.node
                .note_outage(failure.map(|error| error.to_string()));
            if !alarm.wait(TICK) {
                break;
            }
        }
        if let Some(lease) = self.lease.take().filter(|_| failing_since.is_none()) {
            // Otherwise it runs out.
            _ = self.etcd.revoke(&lease);
        }
    }
}
