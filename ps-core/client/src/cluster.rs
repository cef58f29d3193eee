//! What an operator asks of a replicated cluster. [`ServerStats::fetch`] gives its state.
//!
//! ```no_run
//! use sparsewire::{ClientConfig, ServerStats, cluster};
//!
//! let config = ClientConfig::from_env()?;
//! cluster::drain("node3:7070", &config)?;
//! let stats = ServerStats::fetch("node1:7070", &config)?;
//! assert!(stats.cluster.is_some_and(|cluster| cluster.short_shards.is_empty()));
//! # Ok::<(), sparsewire::Error>(())
//! ```

use std::collections::BTreeMap;
use std::time::Duration;

pub use sparsewire_protocol::{ClusterStats, MemberStats, MoveStats};
use sparsewire_protocol::{Comparison, Control};

use crate::{ClientConfig, Error, ErrorKind, Result, ServerStats, Session};

const POLL: Duration = Duration::from_millis(20);

/// Asks until `ask` has a result. It gives up once its count has stood still for `patience`.
fn poll<T>(
    session: &Session,
    what: &str,
    patience: Duration,
    mut ask: impl FnMut() -> Result<Result<T, u64>>,
) -> Result<T> {
    let (mut seen, mut since) = (None, session.exchange.enter()?.now());
    loop {
        let count = match ask()? {
            Ok(result) => return Ok(result),
            Err(count) => count,
        };
        let mut turn = session.exchange.enter()?;
        if seen.replace(count) != Some(count) {
            since = turn.now();
        } else if turn.now() - since >= patience {
            let message = format!("{what} made no progress for {patience:?}");
            return Err(Error::new(ErrorKind::TimedOut, message));
        }
        turn.pause(POLL)?;
    }
}

/// Moves all that the server at `address` holds to the others, and returns when it holds nothing. It takes no
/// copies from then on. One shard's move may take the [round time-out](ClientConfig::round_timeout).
pub fn drain(address: &str, config: &ClientConfig) -> Result<()> {
    let session = Session::visit(address, config)?;
    poll(&session, "the drain", config.round_timeout, || {
        let left: u64 = session.ask_first(&Control::Drain)?;
        Ok(if left == 0 { Ok(()) } else { Err(left) })
    })
}

/// Tells the cluster of the server at `address` that the one at `gone` will not come back. Shards that only
/// such servers held then start empty, and a checkpoint can be loaded.
pub fn forget(address: &str, gone: &str, config: &ClientConfig) -> Result<()> {
    let session = Session::visit(address, config)?;
    if !stats_of(&session)?
        .servers
        .iter()
        .any(|it| it.address == gone)
    {
        let message = format!("the cluster has no server {gone:?}");
        return Err(Error::new(ErrorKind::NotFound, message));
    }
    let address = gone.to_owned();
    let request = Control::Forget { address };
    poll(
        &session,
        "changing the map",
        config.transport.get_timeout(),
        || Ok(session.ask_first::<bool>(&request)?.then_some(()).ok_or(0)),
    )
}

/// Compares every backup with its primary, bit for bit, while training goes on. Returns the number of backups.
/// One that differs is an error, and the cluster replaces it.
pub fn verify(address: &str, config: &ClientConfig) -> Result<usize> {
    let first = Session::visit(address, config)?;
    let (cluster, id) = (stats_of(&first)?, first.exchange.enter()?.random()?);
    let leaders = cluster
        .servers
        .iter()
        .filter(|it| it.primary_slots + it.backup_slots > 0);
    let sessions = leaders.map(|member| Session::visit(&member.address, config));
    let (sessions, mut equal) = (sessions.collect::<Result<Vec<_>>>()?, BTreeMap::new());
    poll(
        &first,
        "the comparison",
        config.transport.get_timeout(),
        || {
            let mut bytes = 0u64;
            for session in &sessions {
                for comparison in session.ask_first::<Vec<Comparison>>(&Control::Verify { id })? {
                    bytes = bytes.saturating_add(comparison.bytes);
                    equal.extend(
                        comparison
                            .outcome
                            .transpose()?
                            .map(|it| (comparison.shard, it)),
                    );
                }
            }
            Ok((equal.len() >= cluster.shards)
                .then(|| equal.values().sum())
                .ok_or(bytes))
        },
    )
}

/// What the server at `address` knows of its cluster.
pub fn status(address: &str, config: &ClientConfig) -> Result<ClusterStats> {
    stats_of(&Session::visit(address, config)?)
}

fn stats_of(session: &Session) -> Result<ClusterStats> {
    let stats: ServerStats = session.ask_first(&Control::Stats { table: None })?;
    stats.cluster.ok_or_else(|| {
        let address = &session.exchange.config.servers[0];
        Error::invalid(format!(
            "server {address} has no cluster: it was started without --etcd"
        ))
    })
}
