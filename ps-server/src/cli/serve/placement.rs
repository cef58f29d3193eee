//! Moves a process that only serves to its RDMA cards. An embedded server leaves its program's cores alone.

use std::net::SocketAddr;
use std::path::Path;

use sparsewire_job::numa::{Placement, Share, Topology};
use sparsewire_transport::rdma::Rdma;

use super::options::{ServerOptions, value};
use crate::ServerConfig;

/// It must come before the server starts, and its result be kept until that ends.
pub(crate) fn enter(
    options: &ServerOptions,
    config: &ServerConfig,
    share: Share,
) -> Option<Placement> {
    let is_local = config.listen.starts_with("unix:")
        || config.listen.starts_with("localhost:")
        || (config.listen.parse::<SocketAddr>()).is_ok_and(|it| it.ip().is_loopback());
    if value(&options.numa) == Some(false)
        || is_local
        || !config.transport.get_transports().contains(&"rdma")
    {
        return None;
    }
    let topology = Topology::read(Path::new("/"))?;
    let report = Rdma::from_env().ok()?.report(None);
    let ports = report.devices.iter().flat_map(|device| {
        let usable = device.ports.iter().filter(|port| port.problem.is_none());
        usable.map(|port| (port.rate_mbps, device.numa_node))
    });
    // Connections take the fastest ports.
    let fastest = ports.clone().map(|(rate, _)| rate).max()?;
    let nodes = ports.filter(|&(rate, _)| rate == fastest);
    let cards = nodes
        .map(|(_, node)| Some(node? as usize))
        .collect::<Option<_>>()?;
    topology
        .place(&cards, config.threads, share)
        .inspect(Placement::enter)
}
