//! `/ready`: whether a server should get clients, and whether another may be stopped in its turn.

use sparsewire_cluster::Node;
use sparsewire_protocol::Health;

/// A cluster's server is ready from when it has first seen the cluster healthy. Another's loss does
/// not end that, or an orchestrator would take all servers for broken at once.
#[derive(Default)]
pub(super) struct Readiness {
    has_settled: bool,
}

impl Readiness {
    /// Why it is not ready.
    pub fn obstacle(&mut self, node: &Node) -> Option<&'static str> {
        let Some(map) = node.map() else {
            return Some("the cluster has not formed");
        };
        let member = map.member(node.settings().id);
        let Some(member) = member.filter(|it| it.health == Health::Up) else {
            self.has_settled = false;
            return Some("the cluster does not count this server as up");
        };
        if member.is_draining {
            return Some("this server is draining");
        }
        self.has_settled = self.has_settled || node.cluster_stats().healthy;
        (!self.has_settled).then_some("shards lack copies or are moving: see `cluster status`")
    }
}
