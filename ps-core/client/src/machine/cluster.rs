//! Follows a cluster's map. Each link leads to a shard's primary, and one more, the *watch*, to any server
//! that will tell of the next map.

use std::time::{Duration, Instant};

use sparsewire_protocol::{ClusterMap, Health, ServerId};

use super::Machine;
use crate::network::ConnectionId;

/// The watch tries another server after so long a silence, or after this pause if it has no connection.
const WATCH_SILENCE: Duration = Duration::from_millis(1500);
const WATCH_PAUSE: Duration = Duration::from_millis(100);

impl Machine {
    /// The latest map that any server has sent.
    pub fn map(&self) -> Option<&ClusterMap> {
        self.map.as_ref()
    }

    /// The same, if its links are that map's shards.
    pub(super) fn followed(&self) -> Option<&ClusterMap> {
        self.map().filter(|_| self.links.len() > self.servers)
    }

    #[inline]
    pub fn is_watch(&self, server: ServerId) -> bool {
        server.index() == self.servers
    }

    pub fn link_address(&self, server: ServerId) -> &str {
        &self.links[server].address
    }

    /// Where a dial goes. Each of the watch's goes to another server, so that it finds one that lives.
    pub fn address(&self, id: ConnectionId) -> &str {
        let Some(map) = self.followed().filter(|_| self.is_watch(id.server)) else {
            return self.link_address(id.server);
        };
        let up = map.servers.iter().filter(|it| it.health == Health::Up);
        let mut addresses = Vec::from_iter(up.map(|it| &it.address).chain(&self.seeds));
        addresses.sort();
        addresses.dedup();
        addresses[(self.client.0.wrapping_add(id.number) % addresses.len() as u64) as usize]
    }

    pub(super) fn follow_map(&mut self, map: ClusterMap, now: Instant) {
        let is_next = |known: &ClusterMap| {
            (known.cluster, known.shards.len()) == (map.cluster, map.shards.len())
                && known.epoch < map.epoch
        };
        if !self.map().is_none_or(is_next) || map.check().is_err() {
            return;
        }
        let moved = self.followed().map_or(Vec::new(), |known| {
            let shards = ServerId::all(self.servers);
            Vec::from_iter(shards.filter(|&it| known.shards[it].term != map.shards[it].term))
        });
        for shard in moved {
            let link = &mut self.links[shard];
            link.address = map.address(map.shards[shard].primary).to_owned();
            let transition = link.connection.redirect(now, &mut self.actions);
            self.follow(shard, transition);
        }
        (self.map, self.has_news) = (Some(map), true);
    }

    /// Starts the watch, unless the servers are a list.
    pub fn watch(&mut self) {
        if self.followed().is_some() && !self.is_closed {
            self.connect(ServerId(self.servers as u32));
        }
    }

    pub(super) fn check_watch(&mut self, now: Instant) {
        if let Some(watch) = self.links.get(self.servers).map(|link| &link.connection) {
            let is_down = watch.up().is_none() && !watch.is_connecting();
            if watch.silence(now) >= if is_down { WATCH_PAUSE } else { WATCH_SILENCE } {
                self.watch();
            }
        }
    }
}
