//! Which server holds which row. This is part of the protocol: every client must agree on it.

use serde::{Deserialize, Serialize};
use sparsewire_store::{SLOT_BITS, slot_of};

use crate::{Error, ErrorKind, Result, ServerId, TableSpec};

/// Says which server has which slots. That of a list of addresses gives each an equal range.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShardMap {
    /// Tells lists of one length apart.
    pub cluster: u64,
    /// Counts the cluster's maps. A request for rows names the one that it was routed by.
    pub epoch: u32,
    /// The number of servers.
    pub servers: usize,
}

impl ShardMap {
    /// The epoch of a list of addresses, whose map never changes.
    pub const FIXED_EPOCH: u32 = 1;

    /// The map of a list of addresses.
    pub fn fixed(cluster: u64, servers: usize) -> Self {
        Self {
            cluster,
            epoch: Self::FIXED_EPOCH,
            servers,
        }
    }
}

/// A server's place in its cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    /// Its position.
    pub server: ServerId,
    /// The cluster's map.
    pub map: ShardMap,
}

impl Place {
    /// Whether it is the server that orders changes.
    pub fn is_first(self) -> bool {
        self.server == ServerId::FIRST
    }

    /// Refuses a client that expects the server to be at `wanted`.
    pub fn check(self, wanted: Self) -> Result<()> {
        let describe =
            |place: Self| format!("{} of {}", place.server.index() + 1, place.map.servers);
        let problem = if (self.server, self.map.servers) != (wanted.server, wanted.map.servers) {
            format!(
                "it is number {} servers, not {}",
                describe(self),
                describe(wanted)
            )
        } else if self.map != wanted.map {
            "it is in use with other servers than those listed".to_owned()
        } else {
            return Ok(());
        };
        let message = format!("{problem}. Give every client the same list, in the same order");
        Err(Error::new(ErrorKind::WrongServerList, message))
    }
}

/// One table's spread over the servers.
#[derive(Clone, Copy, Debug)]
pub struct Placement {
    servers: u64,
    /// Set for bounded and dense tables, whose rows are dealt in rotation.
    rows: Option<u64>,
    /// The server of row 0. It depends on the name, so that small tensors spread out.
    first: u64,
}

impl Placement {
    /// The table's spread over so many servers.
    pub fn new(spec: &TableSpec, servers: usize) -> Self {
        let servers = servers as u64;
        let first = xxhash_rust::xxh3::xxh3_64(spec.name.as_bytes()) % servers;
        Self {
            servers,
            rows: spec.kind.fixed_rows(),
            first,
        }
    }

    /// The number of servers.
    pub fn servers(&self) -> usize {
        self.servers as usize
    }

    /// The server that holds `key`.
    #[inline]
    pub fn server_of(&self, key: u64) -> ServerId {
        ServerId(match self.rows {
            None => (slot_of(key) * self.servers) >> SLOT_BITS,
            Some(_) => key.wrapping_add(self.first) % self.servers,
        } as u32)
    }

    /// The key under which its server stores `key`.
    #[inline]
    pub fn stored_key(&self, key: u64) -> u64 {
        match self.rows {
            Some(_) if self.servers > 1 => key / self.servers,
            _ => key,
        }
    }

    /// The keys under which their server stores `keys`: an array's share is packed.
    pub fn stored<'a>(&self, keys: &'a [u64], scratch: &'a mut Vec<u64>) -> &'a [u64] {
        if self.rows.is_none() || self.servers == 1 {
            return keys;
        }
        scratch.clear();
        scratch.extend(keys.iter().map(|key| key / self.servers));
        scratch
    }

    /// The key that `server` stores as `stored`.
    pub fn key_of(&self, server: ServerId, stored: u64) -> u64 {
        match self.rows {
            None => stored,
            Some(_) => stored * self.servers + self.lowest(server),
        }
    }

    /// How many of an array's rows `server` holds.
    pub fn rows_on(&self, server: ServerId) -> Option<u64> {
        self.rows.map(|rows| {
            rows.saturating_sub(self.lowest(server))
                .div_ceil(self.servers)
        })
    }

    fn lowest(&self, server: ServerId) -> u64 {
        (u64::from(server.0) + self.servers - self.first) % self.servers
    }

    /// Whether no id is outside a bounded table.
    #[inline]
    pub fn is_in_range(&self, keys: &[u64]) -> bool {
        self.rows.is_none_or(|rows| {
            // Branch-free, so that it vectorises: `rows` is far below 2^63.
            let outside = keys
                .iter()
                .fold(0, |bits, &key| bits | key | (rows - 1).wrapping_sub(key));
            outside >> 63 == 0
        })
    }

    /// Refuses an id outside a bounded table.
    #[inline]
    pub fn check_range(&self, table: &str, keys: &[u64]) -> Result<()> {
        let Some(rows) = self.rows.filter(|_| !self.is_in_range(keys)) else {
            return Ok(());
        };
        let id = keys
            .iter()
            .copied()
            .find(|&key| key >= rows)
            .unwrap_or(rows);
        let signed = if (id as i64) < 0 {
            format!(" ({})", id as i64)
        } else {
            String::new()
        };
        let message = format!("id {id}{signed} is out of range: table {table:?} has ids 0..{rows}");
        Err(Error::new(ErrorKind::OutOfRange, message).with_keys(vec![id]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{TableKind, TableOptions};

    fn placement(kind: TableKind, servers: usize) -> Placement {
        Placement::new(
            &TableSpec::new("items", kind, &TableOptions::default()),
            servers,
        )
    }

    #[test]
    fn patterned_keys_spread_within_five_percent() {
        const KEYS: u64 = 1_000_000;
        for servers in [2, 3, 8] {
            for stride in [1, 8, 1 << 32] {
                let placement = placement(TableKind::Sparse { dim: 1 }, servers);
                let mut counts = vec![0.0; servers];
                (0..KEYS).for_each(|i| counts[placement.server_of(i * stride)] += 1.0);
                let even = KEYS as f64 / servers as f64;
                assert!(
                    counts.iter().all(|n| (n / even - 1.0f64).abs() < 0.05),
                    "{stride}: {counts:?}"
                );
            }
        }
    }

    #[test]
    fn every_id_of_an_array_has_exactly_one_place() {
        for (rows, servers) in [(1, 3), (7, 3), (9, 3), (100, 8), (5, 1)] {
            let placement = placement(TableKind::Bounded { rows, dim: 1 }, servers);
            let mut ids = Vec::new();
            for server in ServerId::all(servers) {
                for stored in 0..placement.rows_on(server).unwrap() {
                    let id = placement.key_of(server, stored);
                    assert_eq!(placement.server_of(id), server);
                    assert_eq!(placement.stored(&[id], &mut Vec::new()), [stored]);
                    ids.push(id);
                }
            }
            ids.sort_unstable();
            assert_eq!(ids, (0..rows).collect::<Vec<_>>());
        }
    }

    #[test]
    fn the_first_id_out_of_range_is_named() {
        let placement = placement(TableKind::Bounded { rows: 10, dim: 1 }, 2);
        assert!(placement.check_range("t", &[0, 9]).is_ok());
        for bad in [10, 1 << 63, (1 << 63) + 10, u64::MAX] {
            assert_eq!(
                placement
                    .check_range("t", &[3, bad, 11])
                    .unwrap_err()
                    .keys(),
                [bad]
            );
        }
    }
}
