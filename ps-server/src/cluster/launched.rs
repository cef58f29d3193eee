//! The cluster of a launch: its servers' start and end, and the password of its own etcd.

use std::net::SocketAddr;
use std::time::Duration;

use serde_json::json;
use sparsewire::{Error, ErrorKind, Result};
use sparsewire_job::replicas::{Enrolment, read_line};

use super::ClusterConfig;
use super::etcd::{Access, Etcd};
use crate::{Server, ServerConfig};

const USER: &str = "root";
/// By then the job's other servers have been told to end too, and take this one's end for no failure.
const PARTING: Duration = Duration::from_millis(200);

/// Binds and says where, and then joins the cluster that the launcher names. `complete` adds the etcd that the
/// user has given, if any.
pub(crate) fn start(
    config: ServerConfig,
    announce: &dyn Fn(&str),
    complete: impl FnOnce(ClusterConfig) -> Result<ClusterConfig>,
) -> Result<Option<(Server, ClusterConfig)>> {
    let listener = Server::bind(&config)?;
    announce(listener.local_addr());
    let Some(enrolment) = read_line::<Enrolment>()? else {
        return Ok(None);
    };
    let own = enrolment.cluster.etcd;
    let urls = own.iter().map(|(address, _)| address);
    let cluster = ClusterConfig::new(urls, enrolment.cluster.name, enrolment.servers);
    let cluster = cluster
        .replicas(enrolment.replicas)
        .advertise(enrolment.address);
    let cluster = match own {
        Some((_, password)) => cluster.etcd_user(USER, password),
        None => complete(cluster)?,
    };
    let server = Server::start_on(&config.cluster(cluster.clone()), listener, None)?;
    Ok(Some((server, cluster)))
}

/// Ends a server whose job is over. No later cluster has its name, so its map goes too.
pub(crate) fn finish(mut server: Server, cluster: &ClusterConfig) {
    server.finish_checkpoints();
    server.keeper = None;
    std::thread::sleep(PARTING);
    let forget = || Etcd::new(&cluster.etcd)?.delete(&format!("{}map", cluster.prefix()?));
    if let Some(Err(error)) = server
        .node()
        .is_some_and(|node| node.is_first())
        .then(forget)
    {
        tracing::debug!("the job's map stays in etcd: {error}");
    }
}

/// Makes a new etcd require the password. Returns false if it does not answer yet.
pub(crate) fn secure(mut address: SocketAddr, password: &str) -> Result<bool> {
    if address.ip().is_unspecified() {
        address.set_ip(match address {
            SocketAddr::V4(_) => std::net::Ipv4Addr::LOCALHOST.into(),
            SocketAddr::V6(_) => std::net::Ipv6Addr::LOCALHOST.into(),
        });
    }
    let mut access = Access {
        urls: vec![address.to_string()],
        ..Access::default()
    };
    let mut etcd = Etcd::new(&access)?;
    if etcd.list("/").is_err() {
        return Ok(false);
    }
    etcd.call(
        "auth/user/add",
        &json!({"name": USER, "password": password}),
    )?;
    etcd.call("auth/role/add", &json!({"name": USER}))?;
    etcd.call("auth/user/grant", &json!({"user": USER, "role": USER}))?;
    etcd.call("auth/enable", &json!({}))?;
    access.user = Some((USER.into(), password.into()));
    if Etcd::new(&access)?.call("auth/user/list", &json!({}))?["users"] != json!([USER]) {
        let message = "someone else has added a user to the job's etcd while it started";
        return Err(Error::new(ErrorKind::Refused, message));
    }
    Ok(true)
}
