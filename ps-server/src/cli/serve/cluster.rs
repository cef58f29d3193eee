//! The flags that make `serve` one server of a replicated cluster.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Context;

use crate::ClusterConfig;

const PASSWORD: &str = "SPARSEWIRE_ETCD_PASSWORD";

/// How etcd is reached.
#[derive(clap::Args)]
pub(in crate::cli) struct EtcdArgs {
    /// The etcd that holds the cluster's members and its map
    #[arg(long, value_name = "URL,...", value_delimiter = ',')]
    pub etcd: Vec<String>,
    /// The user that servers are to etcd. The password is SPARSEWIRE_ETCD_PASSWORD
    #[arg(long, value_name = "NAME", requires = "etcd")]
    pub etcd_user: Option<String>,
    /// A PEM file of the authorities that etcd's certificate is checked against
    #[arg(long, value_name = "FILE", requires = "etcd")]
    pub etcd_cacert: Option<PathBuf>,
    /// A PEM file of the certificate that servers show to etcd
    #[arg(long, value_name = "FILE", requires_all = ["etcd", "etcd_key"])]
    pub etcd_cert: Option<PathBuf>,
    /// A PEM file of its key
    #[arg(long, value_name = "FILE", requires = "etcd_cert")]
    pub etcd_key: Option<PathBuf>,
}

impl EtcdArgs {
    /// The flags again, for another process.
    pub fn flags(&self) -> Vec<OsString> {
        let values = [
            (
                "--etcd=",
                (!self.etcd.is_empty()).then(|| self.etcd.join(",").into()),
            ),
            ("--etcd-user=", self.etcd_user.clone().map(OsString::from)),
            ("--etcd-cacert=", self.etcd_cacert.clone().map(Into::into)),
            ("--etcd-cert=", self.etcd_cert.clone().map(Into::into)),
            ("--etcd-key=", self.etcd_key.clone().map(Into::into)),
        ];
        let flag = |(name, value): (&str, Option<OsString>)| {
            Some(OsString::from_iter([name.into(), value?]))
        };
        values.into_iter().filter_map(flag).collect()
    }

    /// Gives `config` the user and the certificates.
    pub fn apply(&self, mut config: ClusterConfig) -> sparsewire::Result<ClusterConfig> {
        if let Some(user) = &self.etcd_user {
            let password = std::env::var(PASSWORD).ok().filter(|it| !it.is_empty());
            let missing = || sparsewire::Error::invalid(format!("--etcd-user needs {PASSWORD}"));
            config = config.etcd_user(user, password.ok_or_else(missing)?);
        }
        config.etcd.cacert = self.etcd_cacert.clone();
        config.etcd.cert = self.etcd_cert.clone().zip(self.etcd_key.clone());
        Ok(config)
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Replication")]
pub(super) struct ClusterArgs {
    #[command(flatten)]
    etcd: EtcdArgs,
    /// The cluster's name in etcd
    #[arg(long, value_name = "NAME", requires = "etcd")]
    cluster: Option<String>,
    /// The cluster forms once so many servers have joined. More may join later
    #[arg(long, value_name = "N", requires = "etcd")]
    servers: Option<usize>,
    /// Copies of each shard, from 1 to 3 [default: the running cluster's, or 2]
    #[arg(long, value_name = "R", requires = "etcd")]
    replicas: Option<usize>,
    /// A new cluster's shards, which never change [default: 4 a server, at least 8]
    #[arg(long, value_name = "N", requires = "etcd")]
    shards: Option<usize>,
    /// Where clients and other servers reach this one [default: where it listens]
    #[arg(long, value_name = "ADDR", requires = "etcd")]
    advertise: Option<String>,
    /// What fails together with this server; copies go to different ones [default: the host's name]
    #[arg(long, value_name = "NAME", requires = "etcd")]
    host: Option<String>,
    /// The most that it sends a second to make new copies [default: 512MiB]
    #[arg(long, value_name = "SIZE", requires = "etcd", value_parser = crate::cli::parse_bytes)]
    copy_rate: Option<u64>,
}

impl ClusterArgs {
    pub fn config(&self) -> anyhow::Result<Option<ClusterConfig>> {
        if self.etcd.etcd.is_empty() {
            return Ok(None);
        }
        let named = self.cluster.as_ref().zip(self.servers);
        let (name, servers) = named.context("--etcd needs --cluster and --servers")?;
        let mut config = self
            .etcd
            .apply(ClusterConfig::new(&self.etcd.etcd, name, servers))?;
        (config.replicas, config.shards) = (self.replicas, self.shards);
        (config.advertise, config.host) = (self.advertise.clone(), self.host.clone());
        Ok(Some(match self.copy_rate {
            Some(bytes) => config.copy_rate(bytes),
            None => config,
        }))
    }
}
