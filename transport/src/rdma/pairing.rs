//! The order in which two hosts try pairs of their ports. Both derive it from the same two offers.
//!
//! An active port may lead nowhere: to another fabric, or only to the host's own NVSwitches. Nothing
//! that an ordinary user can read says so for certain, and a failed pair costs seconds. So the best
//! pair goes first, and after it the networks take turns, however many ports each has.

use std::cmp::Reverse;

use super::select::Endpoint;
use super::verbs::LinkLayer;

/// Pairs that fail at once take no time, so this is all that bounds them.
const MAX_PAIRS: usize = 16;
/// The best network has two tries, since one may meet a bad cable, and the other link layer has
/// one. After those, the control socket's path goes first: it may be slow, but it is known to work.
const TRIES_BEFORE_CONTROL: usize = 3;

struct Pair<'a> {
    indices: (usize, usize),
    server: &'a Endpoint,
    client: &'a Endpoint,
    /// There is a sign that no packet will pass.
    is_doubtful: bool,
    /// Both hosts have ports of both names, so they are probably cabled alike and these are two rails.
    crosses_rails: bool,
}

impl<'a> Pair<'a> {
    fn new(servers: &'a [Endpoint], clients: &'a [Endpoint], indices: (usize, usize)) -> Self {
        let (server, client) = (&servers[indices.0], &clients[indices.1]);
        let twins = [
            (server, twin(server, clients)),
            (client, twin(client, servers)),
        ];
        let is_apart = server.link_layer() == LinkLayer::InfiniBand
            && (!server.is_beside(client)
                || server.manager_lid != client.manager_lid
                || twins
                    .iter()
                    .any(|(port, twin)| twin.is_some_and(|twin| lids_clash(port, twin))));
        Self {
            indices,
            server,
            client,
            // One end alone may be suspect through another peer's fault.
            is_doubtful: is_apart || (server.is_suspect && client.is_suspect),
            crosses_rails: server.name != client.name
                && twins.iter().all(|(_, twin)| twin.is_some()),
        }
    }

    /// Lower is better. Each offer is in its owner's order of preference, which settles ties.
    fn cost(&self) -> impl Ord + use<> {
        let (server, client) = (self.server, self.client);
        (
            self.is_doubtful,
            server.address_rank().max(client.address_rank()),
            Reverse(server.rate_mbps.min(client.rate_mbps)),
            server.link_layer() == LinkLayer::Ethernet,
            !server.is_beside(client),
            self.crosses_rails,
            server.is_suspect || client.is_suspect,
            u8::from(server.is_far) + u8::from(client.is_far),
            self.indices,
        )
    }

    /// Doubtful pairs all count as one network.
    fn shares_network(&self, other: &Self) -> bool {
        match (self.is_doubtful, other.is_doubtful) {
            (false, false) => {
                self.server.is_like(other.server) && self.client.is_like(other.client)
            }
            (this, other) => this == other,
        }
    }

    fn has_control(&self) -> bool {
        self.server.has_control && self.client.has_control
    }
}

/// The other host's port of the same name.
fn twin<'a>(port: &Endpoint, others: &'a [Endpoint]) -> Option<&'a Endpoint> {
    others
        .iter()
        .find(|other| other.name == port.name && other.kind == port.kind)
}

/// Two ports with one LID are in two subnets, unless they are functions of one card, which are told
/// apart by a global route.
fn lids_clash(a: &Endpoint, b: &Endpoint) -> bool {
    a.lid == b.lid && a.gid != b.gid && !a.needs_grh && !b.needs_grh
}

/// Pairs of indices into `servers` and `clients`, in the order to try them.
pub(super) fn pairs(servers: &[Endpoint], clients: &[Endpoint]) -> Vec<(usize, usize)> {
    let all = (0..servers.len()).flat_map(|s| (0..clients.len()).map(move |c| (s, c)));
    let mut left: Vec<_> = all
        .filter(|&(s, c)| servers[s].can_reach(&clients[c]))
        .map(|indices| Pair::new(servers, clients, indices))
        .collect();
    left.sort_by_key(Pair::cost);
    let mut chosen = Vec::new();
    while chosen.len() < MAX_PAIRS && !left.is_empty() {
        let index = if chosen.is_empty() {
            0
        } else {
            next(&left, &chosen)
        };
        chosen.push(left.remove(index));
    }
    chosen.iter().map(|pair| pair.indices).collect()
}

/// Which of `left`, which is sorted and not empty, to try after those that `failed`.
fn next(left: &[Pair<'_>], failed: &[Pair<'_>]) -> usize {
    if failed.len() >= TRIES_BEFORE_CONTROL
        && let Some(index) = left.iter().position(Pair::has_control)
    {
        return index;
    }
    let network = left.iter().min_by_key(|pair| {
        let tries = failed
            .iter()
            .filter(|other| other.shares_network(pair))
            .count();
        let is_second_try = failed.len() == 1 && tries == 1;
        let link_layer = pair.server.link_layer();
        let is_layer_tried = failed
            .iter()
            .any(|other| other.server.link_layer() == link_layer);
        (!is_second_try, tries, pair.is_doubtful, is_layer_tried)
    });
    // Within it, cards of the same name are cabled alike, and a port that has failed may be at fault.
    let best = left.iter().enumerate().min_by_key(|(_, pair)| {
        let (s, c) = pair.indices;
        let reuses = failed
            .iter()
            .filter(|other| other.indices.0 == s || other.indices.1 == c);
        (
            network.is_some_and(|network| !network.shares_network(pair)),
            !pair.has_control(),
            pair.server.name != pair.client.name,
            reuses.count(),
        )
    });
    best.map_or(0, |(index, _)| index)
}
