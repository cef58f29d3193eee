//! Setting up a link. Both sides run the same steps, and exchange a message after each:
//!
//! 1. Offer the usable ports. From the two offers, each side derives the same pairs to try.
//! 2. For a pair: make the queue pair, post its receives, and tell the peer how to reach it.
//! 3. Connect it.
//! 4. Make a round trip with a packet of the full path MTU, since the first three steps succeed
//!    over a broken fabric too.
//!
//! If a step fails on either side, both go on to the next pair, while there is time.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::flow::{MAX_DEPTH, MIN_DEPTH, Shape};
use super::group::{Completions, Member};
use super::host::{Candidate, Host, MAX_OFFERED};
use super::link::{RdmaLink, Remote, Rings};
use super::memlock;
use super::pairing::pairs;
use super::select::Endpoint;
use super::settings::{DEFAULT_RING_BYTES, Settings, is_ring_size};
use super::verbs::{Domain, Path};
use crate::backend::{Group, Role, Setup, SetupError};
use crate::handshake::MAX_STEP_BYTES;

/// The failed pairs that a message describes.
const MAX_TOLD: usize = 4;
/// Enough for a few lost packets at the default acknowledgement timeout, or as many unanswered
/// requests for a neighbour's address.
const MAX_PATIENCE: Duration = Duration::from_secs(5);
/// A neighbour is given longer on the last pair, after which the connection is on TCP for good.
const MAX_LAST_PATIENCE: Duration = Duration::from_secs(15);
/// Packet sequence numbers have 24 bits.
const SEQUENCE_MASK: u32 = 0xff_ffff;

#[derive(Serialize, Deserialize)]
struct Offer {
    ring_bytes: usize,
    /// Neither side may wait for the fabric beyond the other's deadline.
    time_left_ms: u32,
    ports: Vec<Endpoint>,
}

/// One pair of ports, and the terms on which it is tried.
struct Trial<'a> {
    local: &'a Candidate,
    remote: &'a Endpoint,
    shape: Shape,
    /// The earlier of the two sides' deadlines.
    deadline: Instant,
    /// No pair follows, and this one is not known to fail.
    is_last_hope: bool,
}

impl Trial<'_> {
    /// How long a step may wait for the fabric. Most of the time is left for other pairs, and for TCP.
    fn patience(&self) -> Duration {
        (time_left(self.deadline) / 4).min(MAX_PATIENCE)
    }

    fn neighbour_patience(&self) -> Duration {
        if self.is_last_hope {
            (time_left(self.deadline) / 2).min(MAX_LAST_PATIENCE)
        } else {
            self.patience()
        }
    }
}

fn time_left(deadline: Instant) -> Duration {
    deadline.saturating_duration_since(Instant::now())
}

#[derive(Serialize, Deserialize)]
struct Address {
    queue_pair: u32,
    sequence: u32,
    ring_address: u64,
    ring_key: u32,
}

/// Why a pair of ports gave no link.
enum Failure {
    /// Another pair may do better.
    Pair(String),
    /// None will.
    Final(SetupError),
}

impl From<SetupError> for Failure {
    fn from(error: SetupError) -> Self {
        Self::Final(error)
    }
}

pub(super) fn establish(
    host: &Arc<Host>,
    settings: &Settings,
    setup: &mut Setup<'_>,
) -> Result<RdmaLink, SetupError> {
    let control = setup.local_addr().map(|address| address.ip());
    // The links of one poller prefer one card, and so share its completion queues.
    let turn = *setup.groups.turn.get_or_init(|| host.next_turn());
    let candidates = host
        .candidates(settings, control, turn)
        .map_err(SetupError::decline)?;
    let mut own = Offer {
        ring_bytes: settings
            .ring_bytes
            .unwrap_or(setup.ring_bytes().min(DEFAULT_RING_BYTES)),
        time_left_ms: time_left(setup.deadline())
            .as_millis()
            .try_into()
            .unwrap_or(u32::MAX),
        ports: candidates
            .iter()
            .map(|candidate| candidate.endpoint.clone())
            .collect(),
    };
    // Long names and addresses leave room for fewer ports.
    while serde_json::to_vec(&own).is_ok_and(|bytes| bytes.len() > MAX_STEP_BYTES) {
        own.ports.pop();
    }
    let peer: Offer = exchange(setup, &own)?;
    let deadline = setup
        .deadline()
        .min(Instant::now() + Duration::from_millis(peer.time_left_ms.into()));
    let is_sane = |port: &Endpoint| port.max_depth >= MIN_DEPTH && port.name.len() <= 80;
    if !is_ring_size(peer.ring_bytes)
        || peer.ports.len() > MAX_OFFERED
        || !peer.ports.iter().all(is_sane)
    {
        return Err(SetupError::decline("the peer's RDMA offer is out of range"));
    }
    let order = match setup.role() {
        Role::Server => pairs(&own.ports, &peer.ports),
        Role::Client => pairs(&peer.ports, &own.ports)
            .into_iter()
            .map(|(s, c)| (c, s))
            .collect(),
    };
    if order.is_empty() {
        let list = |offer: &Offer| {
            offer
                .ports
                .iter()
                .take(MAX_TOLD)
                .map(Endpoint::to_string)
                .collect::<Vec<_>>()
                .join(", ")
        };
        return Err(SetupError::decline(format!(
            "the link layers or GID types differ: one side has {}, the other {}. Choose ports of one \
             fabric with SPARSEWIRE_IB_HCA and SPARSEWIRE_IB_GID_INDEX",
            list(&own),
            list(&peer),
        )));
    }
    let mut failures: Vec<(&Endpoint, String)> = Vec::new();
    let mut reserve = time_left(deadline) / 4;
    for (position, &(own_index, peer_index)) in order.iter().enumerate() {
        if position > 0 && time_left(deadline) < reserve {
            break;
        }
        let (local, remote) = (&candidates[own_index], &peer.ports[peer_index]);
        let depth = MAX_DEPTH
            .min(local.endpoint.max_depth)
            .min(remote.max_depth);
        let shape = Shape {
            ring_bytes: own.ring_bytes.min(peer.ring_bytes),
            depth: 1 << depth.ilog2(),
        };
        let is_last_hope =
            position + 1 == order.len() && !(local.endpoint.is_suspect && remote.is_suspect);
        let trial = Trial {
            local,
            remote,
            shape,
            deadline,
            is_last_hope,
        };
        let (route, start) = (format!("{} to {remote}", local.endpoint), Instant::now());
        match attempt(host, settings, setup, &trial) {
            Ok(link) => {
                host.remember(&local.endpoint, true);
                let (gid_index, inline_bytes) = (local.gid.index, link.queue_pair.inline_bytes);
                tracing::debug!(
                    peer = setup.peer(),
                    gid_index,
                    inline_bytes,
                    ?shape,
                    "RDMA from {route}"
                );
                if !failures.is_empty() {
                    // The next connection need not try the other ports of a network that was passed over.
                    for port in own
                        .ports
                        .iter()
                        .filter(|port| !port.is_like(&local.endpoint))
                    {
                        if failures.iter().any(|(failed, _)| failed.is_like(port)) {
                            host.remember(port, false);
                        }
                    }
                    tracing::warn!(
                        peer = setup.peer(),
                        "RDMA goes from {route}, after {}",
                        describe(&failures)
                    );
                }
                return Ok(link);
            }
            Err(Failure::Pair(reason)) => {
                host.remember(&local.endpoint, false);
                failures.push((&local.endpoint, format!("{route} failed: {reason}")));
                // Another pair may take as long, and TCP comes after it.
                reserve = reserve.max(2 * start.elapsed());
            }
            Err(Failure::Final(error)) => return Err(error),
        }
    }
    Err(SetupError::decline(describe(&failures)))
}

fn describe(failures: &[(&Endpoint, String)]) -> String {
    let mut told: Vec<_> = failures
        .iter()
        .take(MAX_TOLD)
        .map(|(_, text)| text.clone())
        .collect();
    if failures.len() > MAX_TOLD {
        told.push(format!("{} pairs failed in all", failures.len()));
    }
    told.join("; ")
}

fn attempt(
    host: &Arc<Host>,
    settings: &Settings,
    setup: &mut Setup<'_>,
    trial: &Trial<'_>,
) -> Result<RdmaLink, Failure> {
    let Trial {
        local,
        remote,
        shape,
        ..
    } = *trial;
    let locked_bytes = host.locked_bytes();
    let link = match create(host, setup, local, shape) {
        Err(error) if memlock::may_have_caused(&error) => {
            let more_bytes = memlock::channel_bytes(shape.ring_bytes);
            let purpose = format!("RDMA to {}", setup.peer());
            return Err(SetupError::decline(memlock::explain(
                &error,
                more_bytes,
                locked_bytes,
                &purpose,
                "lower SPARSEWIRE_IB_RING_BYTES",
            ))
            .into());
        }
        link => link,
    };
    let own_sequence = fastrand::u32(..) & SEQUENCE_MASK;
    let address = link
        .as_ref()
        .map_err(io::Error::to_string)
        .map(|link| Address {
            queue_pair: link.queue_pair.number,
            sequence: own_sequence,
            ring_address: link.own_ring().address,
            ring_key: link.own_ring().key,
        });
    let peer = agree(setup, address)?;
    let mut link = link.map_err(|error| Failure::Pair(error.to_string()))?;

    link.peer_ring = Remote {
        address: peer.ring_address,
        key: peer.ring_key,
    };
    link.peer_queue_pair = peer.queue_pair;
    let path = Path {
        peer_queue_pair: peer.queue_pair,
        peer_sequence: peer.sequence & SEQUENCE_MASK,
        own_sequence,
        ..local
            .endpoint
            .path_to(remote, local.port, local.gid.index, settings)
    };
    let connected = link
        .queue_pair
        .connect(&path, Instant::now() + trial.neighbour_patience());
    agree(setup, connected.map_err(|error| error.to_string()))?;

    agree(
        setup,
        round_trip(&mut link, path.mtu_bytes as usize, trial.patience()),
    )?;
    Ok(link)
}

fn create(
    host: &Arc<Host>,
    setup: &mut Setup<'_>,
    local: &Candidate,
    shape: Shape,
) -> io::Result<RdmaLink> {
    let device = &local.device;
    let rings = Rings::new(Domain::new(device)?, shape.ring_bytes)?;
    let full_entries = std::cell::Cell::new(0u32);
    let mut cause = None;
    let group = setup.group(
        |group: &Completions| {
            Arc::ptr_eq(group.queue.device(), device)
                && group
                    .claim(shape)
                    .map_err(|entries| full_entries.set(full_entries.get().saturating_add(entries)))
                    .is_ok()
        },
        || {
            Completions::new(device, full_entries.get(), shape)
                .map_err(|error| SetupError::decline(cause.insert(error).to_string()))
        },
    );
    let group = group.map_err(|error| cause.unwrap_or_else(|| io::Error::other(error)))?;
    RdmaLink::new(
        host,
        rings,
        Member::new(group, shape, setup.notifier()),
        shape,
        local.port,
        local.pkey_index,
    )
}

/// Sends one record and receives the peer's, which also shows that ours was acknowledged.
fn round_trip(link: &mut RdmaLink, mtu_bytes: usize, patience: Duration) -> Result<(), String> {
    let deadline = Instant::now() + patience;
    let len = mtu_bytes.min(link.shape.max_record_bytes());
    let mut pause = Duration::from_micros(20);
    let mut wait = || {
        // A new link has room for any record.
        link.commit(len, 0)?;
        loop {
            // Another thread may be asleep on the group, so this one must not take its wake-ups.
            link.member.group.maintain();
            if link.is_delivered()? && link.peek()?.is_some() {
                link.release();
                return Ok(true);
            }
            if Instant::now() >= deadline {
                return Ok(false);
            }
            std::thread::sleep(pause);
            pause = (pause * 2).min(Duration::from_millis(5));
        }
    };
    match wait() {
        Ok(true) => Ok(()),
        Ok(false) => Err(format!(
            "no round trip within {patience:.1?}. Check the cabling, the MTU, SPARSEWIRE_IB_GID_INDEX and \
             SPARSEWIRE_IB_PKEY"
        )),
        Err::<_, crate::Error>(error) => Err(error.to_string()),
    }
}

/// Exchanges the outcomes of a step, and returns the peer's if both succeeded.
fn agree<T: Serialize + DeserializeOwned>(
    setup: &mut Setup<'_>,
    own: Result<T, String>,
) -> Result<T, Failure> {
    let peer = exchange(setup, &own)?;
    own.map_err(Failure::Pair)?;
    peer.map_err(|reason| Failure::Pair(format!("at the peer, {reason:.300}")))
}

fn exchange<T: Serialize + DeserializeOwned>(
    setup: &mut Setup<'_>,
    own: &T,
) -> Result<T, SetupError> {
    let malformed = |error| SetupError::decline(format!("malformed RDMA set-up message: {error}"));
    setup.send(&serde_json::to_vec(own).map_err(malformed)?)?;
    serde_json::from_slice(&setup.recv()?).map_err(malformed)
}
