//! The options that a server takes however it is started, each as a flag and as a variable.

use std::ffi::{OsStr, OsString};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{OsStringValueParser, TypedValueParser};
use sparsewire::{Error, Result};
use sparsewire_job::numa::Share;
use sparsewire_job::resources::{default_limit_bytes, default_threads};
use sparsewire_protocol::check_checkpoint_name;

use super::autosave::parse_interval;
use crate::ServerConfig;
use crate::cli::parse_bytes;

/// Stands for the newest checkpoint, and is no checkpoint's name.
pub(super) const NEWEST: &str = ".newest";

/// A value, and the text that gave it, which another process can be given in turn.
#[derive(Clone)]
pub(crate) struct Given<T> {
    pub value: T,
    text: OsString,
}

type Parse<T> = fn(&OsStr) -> Result<T, String>;

impl<T: Clone + Send + Sync + 'static> Given<T> {
    fn parse(text: OsString, parse: Parse<T>) -> Result<Self, String> {
        parse(&text).map(|value| Self { value, text })
    }

    fn flag(parse: Parse<T>) -> impl TypedValueParser<Value = Self> {
        OsStringValueParser::new().try_map(move |text| Self::parse(text, parse))
    }

    fn variable(name: &str, parse: Parse<T>) -> Result<Option<Self>> {
        let given = crate::config::variable(name).map(|text| Self::parse(text, parse));
        given
            .transpose()
            .map_err(|cause| Error::invalid(format!("{name}: {cause}")))
    }
}

macro_rules! options {
    ($($help:literal $name:ident($($flag:tt)*): $type:ty = $variable:literal, $parse:expr;)*) => {
        #[derive(Clone, Default, clap::Args)]
        pub(crate) struct ServerOptions {
            $(
                #[arg(long, help_heading = "Server", value_parser = Given::<$type>::flag($parse), $($flag)*)]
                #[arg(help = concat!($help, " [env: ", $variable, "]"))]
                pub $name: Option<Given<$type>>,
            )*
        }

        impl ServerOptions {
            /// Takes what no flag has set from the variables.
            pub fn or_variables(mut self) -> Result<Self> {
                $(if self.$name.is_none() {
                    self.$name = Given::variable($variable, $parse)?;
                })*
                Ok(self)
            }

            /// The variables that give another process these options.
            pub fn variables(&self) -> impl Iterator<Item = (&'static str, &OsStr)> {
                let all = [$(self.$name.as_ref().map(|it| ($variable, &*it.text))),*];
                all.into_iter().flatten()
            }
        }
    };
}

options! {
    "Serving threads. By default half the cores, at most 8, which launch divides"
    threads(value_name = "N"): usize = "SPARSEWIRE_THREADS", number;

    "The most memory for tables, such as 8GiB. By default 80% of the cgroup's or the machine's, which launch divides"
    memory_limit(value_name = "SIZE"): u64 = "SPARSEWIRE_MEMORY_LIMIT", bytes;

    "The transports to use. By default shm,rdma,tcp"
    transport(value_name = "LIST"): String = "SPARSEWIRE_TRANSPORT", string;

    "Serve /metrics and /health over HTTP at this host:port. The further servers of a launch take the next ports"
    metrics(value_name = "ADDR"): String = "SPARSEWIRE_METRICS", string;

    "Whether to run on the NUMA node of the RDMA cards, if no one has chosen the cores. By default 1"
    numa(value_name = "0|1"): bool = "SPARSEWIRE_NUMA", switch;

    "Where sparse tables' cold rows go at the memory limit: a local disk"
    spill_dir(value_name = "DIR"): PathBuf = "SPARSEWIRE_SPILL_DIR", path;

    "A server's most space there, such as 2TiB. By default the whole disk"
    spill_limit(value_name = "SIZE"): u64 = "SPARSEWIRE_SPILL_LIMIT", bytes;

    "Where checkpoints go; one shared directory for all servers"
    checkpoint_dir(value_name = "DIR"): PathBuf = "SPARSEWIRE_CHECKPOINT_DIR", path;

    "Load this checkpoint before serving. Without a name, or with .newest, the newest if there is one"
    restore(value_name = "NAME", num_args = 0..=1, default_missing_value = NEWEST): String = "SPARSEWIRE_RESTORE", checkpoint;

    "Save as auto-NUMBER at this interval, such as 90s, 10m or 2h"
    save_every(value_name = "TIME"): Duration = "SPARSEWIRE_SAVE_EVERY", interval;

    "Save as auto-NUMBER when the job ends, or when serve is signalled. Give it to every server of a list"
    save_on_exit(value_name = "0|1", num_args = 0..=1, require_equals = true, default_missing_value = "1"): bool = "SPARSEWIRE_SAVE_ON_EXIT", switch;

    "How many auto-NUMBER checkpoints to keep. By default 3"
    keep(value_name = "N"): NonZeroUsize = "SPARSEWIRE_KEEP", number;
}

fn string(text: &OsStr) -> Result<String, String> {
    let trimmed = text.to_str().map(|text| text.trim().to_owned());
    trimmed.ok_or_else(|| format!("{text:?} is not UTF-8"))
}

fn path(text: &OsStr) -> Result<PathBuf, String> {
    if text.is_empty() {
        return Err("the path is empty".into());
    }
    Ok(text.into())
}

fn number<T: std::str::FromStr>(text: &OsStr) -> Result<T, String> {
    let parsed = string(text)?.parse();
    parsed.map_err(|_| format!("{text:?} is not a whole number above 0"))
}

fn bytes(text: &OsStr) -> Result<u64, String> {
    parse_bytes(&string(text)?)
}

fn interval(text: &OsStr) -> Result<Duration, String> {
    parse_interval(&string(text)?)
}

fn switch(text: &OsStr) -> Result<bool, String> {
    match string(text)?.to_ascii_lowercase().as_str() {
        "1" | "true" => Ok(true),
        "0" | "false" => Ok(false),
        _ => Err(format!("{text:?} is not 0, 1, false or true")),
    }
}

fn checkpoint(text: &OsStr) -> Result<String, String> {
    let name = string(text)?;
    if name != NEWEST {
        check_checkpoint_name(&name).map_err(|error| error.to_string())?;
    }
    Ok(name)
}

pub(crate) fn value<T: Clone>(option: &Option<Given<T>>) -> Option<T> {
    option.as_ref().map(|given| given.value.clone())
}

impl ServerOptions {
    /// The settings of a server that has `share` of its host.
    pub fn config(&self, share: Share) -> Result<ServerConfig> {
        let mut transport = sparsewire_transport::Config::from_env()?;
        if let Some(list) = &self.transport {
            transport = transport.transports(&list.value)?;
        }
        let servers = share.servers.max(1);
        let metrics = value(&self.metrics).map(|address| later_port(address, share.index));
        Ok(ServerConfig {
            threads: value(&self.threads).unwrap_or((default_threads() / servers).max(1)),
            memory_limit_bytes: value(&self.memory_limit)
                .or(Some(default_limit_bytes() / servers as u64)),
            metrics: metrics.transpose()?,
            metrics_token: crate::metrics::token_from_env()?,
            read_token: crate::config::secret("SPARSEWIRE_READ_TOKEN")?,
            spill_dir: value(&self.spill_dir),
            spill_limit_bytes: value(&self.spill_limit),
            checkpoint_dir: value(&self.checkpoint_dir),
            transport,
            ..ServerConfig::default()
        })
    }
}

/// The address that is so many ports further on. Port 0 stays any free one.
fn later_port(address: String, by: usize) -> Result<String> {
    let split = address.rsplit_once(':');
    let Some((host, port @ 1..)) =
        split.and_then(|(host, port)| Some((host, port.parse::<u16>().ok()?)))
    else {
        return Ok(address);
    };
    match u16::try_from(usize::from(port) + by) {
        Ok(port) => Ok(format!("{host}:{port}")),
        Err(_) => Err(Error::invalid(format!(
            "--metrics {address} leaves no port for server {by}"
        ))),
    }
}
