//! A client's first words with its servers: whether they are a list or a cluster, and each one's welcome.

use std::time::Duration;

use sparsewire_protocol::{ClusterMap, ServerId, Welcome};

use crate::exchange::Exchange;
use crate::machine::Machine;
use crate::network::Abilities;
use crate::{Error, ErrorKind, Result};

/// How long one address has to answer, before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(250);
/// How long it waits for a cluster to form, before it says so.
const QUIET_WAIT: Duration = Duration::from_secs(5);

pub(crate) enum Found {
    /// A list, of which so many have been dialed.
    List(usize),
    Cluster(ClusterMap),
}

/// Clients that start together begin at different servers, and so crowd none.
fn order(exchange: &Exchange, machine: &Machine) -> Vec<ServerId> {
    let mut order = Vec::from_iter(ServerId::all(exchange.servers));
    order.rotate_left((machine.client().0 % exchange.servers as u64) as usize);
    order
}

/// Greets servers until one tells what they are. Any of a cluster's will do, and a list's errors are left to
/// [`greet`].
pub(crate) fn discover(exchange: &Exchange) -> Result<Found> {
    let mut turn = exchange.enter()?;
    let (order, start, mut has_warned) = (order(exchange, turn.machine()), turn.now(), false);
    let welcome = |machine: &Machine, server| Some(machine.connection(server).outcome()?.ok()?.0);
    let is_alive = |machine: &Machine, server| {
        let connection = machine.connection(server);
        connection.up().is_some() || connection.is_connecting()
    };
    for dialed in (1..).map(|count| order.len().min(count)).enumerate() {
        let (is_new, dialed) = (dialed.0 < order.len(), &order[..dialed.1]);
        if is_new {
            turn.input(|machine| machine.connect(dialed[dialed.len() - 1]));
        }
        let has_kind = |machine: &Machine, is_member| {
            let mut welcomes = dialed.iter().filter_map(|&server| welcome(machine, server));
            welcomes.any(|welcome| welcome.is_member == is_member)
        };
        let is_lost = |machine: &Machine| !dialed.iter().any(|&server| is_alive(machine, server));
        let deadline = turn.now().checked_add(HEAD_START);
        turn.wait(deadline, true, None, |machine| {
            machine.map().is_some() || has_kind(machine, false) || is_lost(machine)
        })?;
        let (machine, waited) = (turn.machine(), turn.now() - start);
        let is_over = is_lost(machine) && dialed.len() == order.len();
        let unformed = |kind, what: &str| {
            let servers = exchange.config.servers.join(", ");
            Error::new(
                kind,
                format!(
                    "the cluster of {servers} has not formed{what}. It waits for as many servers as --servers says"
                ),
            )
        };
        if let Some(map) = machine.map() {
            return Ok(Found::Cluster(map.clone()));
        } else if has_kind(machine, false) || (is_over && !has_kind(machine, true)) {
            return Ok(Found::List(dialed.len()));
        } else if !has_kind(machine, true) {
        } else if is_over {
            return Err(unformed(
                ErrorKind::Disconnected,
                ", and those servers have gone",
            ));
        } else if waited >= exchange.config.round_timeout {
            return Err(unformed(ErrorKind::TimedOut, " in time"));
        } else if waited >= QUIET_WAIT && !std::mem::replace(&mut has_warned, true) {
            tracing::warn!("{}", unformed(ErrorKind::TimedOut, " yet"));
        }
    }
    unreachable!("the count has no end")
}

/// Connects to every server but the first so many that are `dialed`. Returns each one's welcome, and what its
/// connection can do.
pub(crate) fn greet(exchange: &Exchange, dialed: usize) -> Result<Vec<(Welcome, Abilities)>> {
    let mut turn = exchange.enter()?;
    turn.input(Machine::watch);
    let (order, mut greeted) = (order(exchange, turn.machine()), Vec::new());
    for (at, &server) in order.iter().enumerate() {
        if at >= dialed {
            turn.input(|machine| machine.connect(server));
        }
        let outcome = |machine: &Machine| machine.connection(server).outcome();
        let waited = turn.wait(None, true, None, |machine| outcome(machine).is_some());
        match waited.and_then(|_| outcome(turn.machine()).expect("it was waited for")) {
            Ok(outcome) => greeted.push(outcome),
            Err(mut error) => {
                // It has this client's id already.
                if error.kind() == ErrorKind::Conflict {
                    error = Error::new(ErrorKind::WrongServerList, "it is in the list twice");
                }
                // No goodbye is to wait for it.
                let end = Error::new(ErrorKind::Disconnected, error.to_string());
                turn.input(|machine| machine.disconnect(server, end));
                return Err(turn.machine().blame(server, error));
            }
        }
    }
    greeted.rotate_right(order[0].index());
    Ok(greeted)
}
