//! A server's part in a replicated cluster: its settings, and its dealings with etcd.

pub(crate) mod etcd;
mod keeper;
pub(crate) mod launched;

use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;

use sparsewire::{Error, Result};
use sparsewire_cluster::Settings;
use sparsewire_protocol::MemberId;

pub(crate) use self::keeper::{Alarm, Keeper};

const MAX_NAME_BYTES: usize = 128;

/// What makes a server one of a replicated cluster. `docs/replication.md` describes it.
///
/// ```
/// use sparsewire_server::{ClusterConfig, ServerConfig};
///
/// let cluster = ClusterConfig::new(["http://etcd:2379"], "train", 3).replicas(2);
/// let config = ServerConfig::default().listen("10.0.0.1:7070").cluster(cluster);
/// ```
#[derive(Clone)]
pub struct ClusterConfig {
    pub(crate) etcd: etcd::Access,
    name: String,
    servers: usize,
    pub(crate) replicas: Option<usize>,
    pub(crate) shards: Option<usize>,
    pub(crate) advertise: Option<String>,
    pub(crate) host: Option<String>,
    copy_rate: u64,
}

impl ClusterConfig {
    /// The cluster `name` in the etcd at these URLs. Its first map is made once `servers` have joined.
    pub fn new(
        etcd: impl IntoIterator<Item = impl Into<String>>,
        name: impl Into<String>,
        servers: usize,
    ) -> Self {
        Self {
            etcd: etcd::Access {
                urls: etcd.into_iter().map(Into::into).collect(),
                ..etcd::Access::default()
            },
            name: name.into(),
            servers,
            replicas: None,
            shards: None,
            advertise: None,
            host: None,
            copy_rate: 512 << 20,
        }
    }

    /// How many copies each shard has, from 1 to 3. By default a new cluster has two, and a running one keeps
    /// its number.
    pub fn replicas(mut self, replicas: usize) -> Self {
        self.replicas = Some(replicas);
        self
    }

    /// A new cluster's shards, which never change. By default four for each of its first servers, and at
    /// least eight.
    pub fn shards(mut self, shards: usize) -> Self {
        self.shards = Some(shards);
        self
    }

    /// Where clients and other servers reach this one, if that is not where it listens.
    pub fn advertise(mut self, address: impl Into<String>) -> Self {
        self.advertise = Some(address.into());
        self
    }

    /// What fails together with this server. A shard's copies go to different ones. By default the host's name.
    pub fn host(mut self, host: impl Into<String>) -> Self {
        self.host = Some(host.into());
        self
    }

    /// The most bytes a second that it sends to make new copies. 512 MiB by default.
    pub fn copy_rate(mut self, bytes: u64) -> Self {
        self.copy_rate = bytes;
        self
    }

    /// The user that it is to etcd.
    pub fn etcd_user(mut self, user: impl Into<String>, password: impl Into<String>) -> Self {
        self.etcd.user = Some((user.into(), password.into()));
        self
    }

    /// A PEM file of the authorities that etcd's certificate is checked against, in place of the public ones.
    pub fn etcd_cacert(mut self, path: impl Into<PathBuf>) -> Self {
        self.etcd.cacert = Some(path.into());
        self
    }

    /// PEM files of the certificate and the key that it shows to etcd.
    pub fn etcd_cert(mut self, cert: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        self.etcd.cert = Some((cert.into(), key.into()));
        self
    }

    /// Where its keys are in etcd.
    fn prefix(&self) -> Result<String> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
        if !(1..=MAX_NAME_BYTES).contains(&self.name.len()) || !self.name.chars().all(is_plain) {
            return Err(Error::invalid(format!(
                "a cluster's name has 1 to {MAX_NAME_BYTES} letters, digits, dots, dashes and underscores, and {:.200?} does not",
                self.name
            )));
        }
        Ok(format!("/sparsewire/{}/", self.name))
    }

    /// For a server that is bound to `bound`.
    pub(crate) fn settings(&self, id: MemberId, bound: &str) -> Result<Settings> {
        let address = self.advertise.as_deref().unwrap_or(bound);
        if (address.parse::<SocketAddr>())
            .is_ok_and(|it| it.ip().is_unspecified() || it.port() == 0)
        {
            return Err(Error::invalid(format!(
                "no one can reach a server at {address}. Give its own address to --listen or to --advertise"
            )));
        }
        Ok(Settings {
            id,
            address: address.to_owned(),
            host: self.host.clone().unwrap_or_else(machine),
            servers: self.servers,
            replicas: self.replicas,
            shards: self.shards,
            copy_rate: self.copy_rate,
        })
    }
}

fn machine() -> String {
    let system = rustix::system::uname();
    system.nodename().to_string_lossy().into_owned()
}

impl fmt::Debug for ClusterConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClusterConfig")
            .field("etcd", &self.etcd.urls)
            .field("name", &self.name)
            .field("servers", &self.servers)
            .field("replicas", &self.replicas)
            .finish_non_exhaustive()
    }
}
