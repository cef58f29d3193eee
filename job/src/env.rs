//! What a launcher's variables say about the job.

use std::collections::HashMap;
use std::str::FromStr;

use crate::Role;
use crate::meeting::{Meeting, Shape};
use sparsewire_protocol::limits::{MAX_SERVERS, MAX_WORKERS};
use sparsewire_protocol::{Error, Result};

/// Set by `launch` to its worker's [`Variables::torchrun_mark`], so that only a `torchrun` within it changes ranks.
pub const OUTER_TORCHRUN: &str = "SPARSEWIRE_OUTER_TORCHRUN";

/// A copy of the environment. An empty variable counts as unset.
#[derive(Debug, Default)]
pub struct Variables(HashMap<String, String>);

impl<N: Into<String>, V: Into<String>> FromIterator<(N, V)> for Variables {
    fn from_iter<I: IntoIterator<Item = (N, V)>>(pairs: I) -> Self {
        let pairs = pairs.into_iter();
        Self(pairs.map(|(n, v)| (n.into(), v.into())).collect())
    }
}

impl Variables {
    /// Gives `transport` the job's token, unless it has one.
    pub fn with_token(
        &self,
        transport: sparsewire_transport::Config,
    ) -> sparsewire_transport::Config {
        match self.text("SPARSEWIRE_TOKEN") {
            Some(token) if transport.get_token().is_none() => transport.token(token),
            _ => transport,
        }
    }

    /// This process's.
    pub fn of_process() -> Self {
        let text = |os: std::ffi::OsString| os.to_string_lossy().into_owned();
        std::env::vars_os()
            .map(|(name, value)| (text(name), text(value)))
            .collect()
    }

    /// A variable's text.
    pub fn text(&self, name: &str) -> Option<&str> {
        Some(self.0.get(name)?.trim()).filter(|text| !text.is_empty())
    }

    fn parse<T: FromStr>(&self, name: &str, expected: &str) -> Result<Option<T>> {
        let wrong = |text| Error::invalid(format!("{name} must be {expected}, not {text:?}"));
        let text = self.text(name);
        text.map(|text| text.parse().map_err(|_| wrong(text)))
            .transpose()
    }

    /// A number from `min` to `max`.
    pub fn number(&self, name: &str, min: u32, max: u32) -> Result<Option<u32>> {
        let expected = format!("a number from {min} to {max}");
        match self.parse(name, &expected)? {
            Some(number) if !(min..=max).contains(&number) => Err(Error::invalid(format!(
                "{name} must be {expected}, not {number}"
            ))),
            number => Ok(number),
        }
    }

    /// A number that `launcher` must have set.
    pub fn required(&self, launcher: &str, name: &str, min: u32, max: u32) -> Result<u32> {
        let number = self.number(name, min, max)?;
        number.ok_or_else(|| unset(launcher, name))
    }

    /// A port.
    pub fn port(&self, name: &str) -> Result<Option<u16>> {
        let port = self.number(name, 1, u16::MAX.into())?;
        Ok(port.map(|port| port as u16))
    }

    /// The addresses in `SPARSEWIRE_SERVERS`.
    pub fn servers(&self) -> Vec<String> {
        let list = self.text("SPARSEWIRE_SERVERS").unwrap_or("").split(',');
        let list = list.map(str::trim).filter(|address| !address.is_empty());
        list.map(Into::into).collect()
    }

    /// Tells one process of one `torchrun` from any other.
    pub fn torchrun_mark(&self) -> Option<String> {
        let (rank, size) = (self.text("RANK")?, self.text("WORLD_SIZE")?);
        let run = self.text("TORCHELASTIC_RUN_ID").unwrap_or("");
        Some(format!("{rank}/{size}/{run}"))
    }

    /// The rank and the number of workers from `torchrun`, unless that is outside a `launch`.
    fn torchrun_rank(&self) -> Result<Option<(u32, u32)>> {
        match self.torchrun_mark() {
            Some(mark) if self.text(OUTER_TORCHRUN) != Some(&mark) => {
                let workers = self.required("torchrun", "WORLD_SIZE", 1, MAX_WORKERS)?;
                let rank = self.required("torchrun", "RANK", 0, workers - 1)?;
                Ok(Some((rank, workers)))
            }
            _ => Ok(None),
        }
    }

    /// A job's id: `SPARSEWIRE_JOB`, if it is set, before what the launcher tells.
    pub fn job_id(&self, derived: String) -> String {
        match self.text("SPARSEWIRE_JOB") {
            Some(name) => format!("{name}/{derived}"),
            None => derived,
        }
    }
}

fn unset(launcher: &str, name: &str) -> Error {
    Error::invalid(format!("a job started by {launcher} needs {name}"))
}

/// How a process finds its job.
#[derive(Debug, PartialEq)]
pub enum Job {
    /// The servers are running, at known addresses.
    Listed(Listed),
    /// Processes of each role meet at the scheduler.
    Dmlc(Meeting, Role),
    /// Each node's first worker starts a server, and all meet at the first of those.
    Torchrun(Meeting, Place),
}

/// A job from `SPARSEWIRE_SERVERS`, which `launch` sets.
#[derive(Clone, Debug, PartialEq)]
pub struct Listed {
    /// The servers' addresses.
    pub servers: Vec<String>,
    /// The job's id.
    pub id: Option<String>,
    /// This process's rank, if it is a worker.
    pub rank: Option<u32>,
    /// The number of workers.
    pub workers: Option<u32>,
}

/// Where `torchrun` has put a process.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Place {
    /// In the whole job.
    pub rank: u32,
    /// Its rank on its node, and the node's number, if the launcher tells of nodes.
    pub local: Option<(u32, u32)>,
}

impl Job {
    /// The job that `variables` describe, if any.
    pub fn find(variables: &Variables) -> Result<Option<Self>> {
        let role = Role::from_variables(variables)?;
        let servers = variables.servers();
        if role == Role::Worker && !servers.is_empty() {
            return Self::listed(variables, servers).map(Some);
        }
        if variables.text("DMLC_ROLE").is_some() || variables.text("DMLC_PS_ROOT_URI").is_some() {
            return Self::dmlc(variables, role).map(Some);
        }
        let rank = variables.torchrun_rank()?;
        rank.map(|(rank, workers)| Self::torchrun(variables, rank, workers))
            .transpose()
    }

    fn listed(variables: &Variables, servers: Vec<String>) -> Result<Self> {
        let (rank, workers) = match variables.torchrun_rank()? {
            Some((rank, workers)) => (Some(rank), Some(workers)),
            None => (
                variables.number("SPARSEWIRE_RANK", 0, MAX_WORKERS - 1)?,
                variables.number("SPARSEWIRE_WORKERS", 1, MAX_WORKERS)?,
            ),
        };
        Ok(Self::Listed(Listed {
            servers,
            id: variables.text("SPARSEWIRE_JOB").map(Into::into),
            rank,
            workers,
        }))
    }

    fn dmlc(variables: &Variables, role: Role) -> Result<Self> {
        const BY: &str = "the DMLC_* variables";
        let host = variables.text("DMLC_PS_ROOT_URI");
        let host = host.ok_or_else(|| unset(BY, "DMLC_PS_ROOT_URI"))?;
        let port = variables.port("DMLC_PS_ROOT_PORT")?;
        let port = port.ok_or_else(|| unset(BY, "DMLC_PS_ROOT_PORT"))?;
        let shape = Shape {
            servers: variables.required(BY, "DMLC_NUM_SERVER", 1, MAX_SERVERS as u32)?,
            workers: variables.required(BY, "DMLC_NUM_WORKER", 1, MAX_WORKERS)?,
            nodes: 0,
        };
        let id = variables.job_id(format!("dmlc-{port}"));
        Ok(Self::Dmlc(Meeting::new(id, host, port, shape), role))
    }

    pub(crate) fn torchrun(variables: &Variables, rank: u32, workers: u32) -> Result<Self> {
        const BY: &str = "torchrun";
        let here = variables.number("LOCAL_WORLD_SIZE", 1, workers)?;
        let nodes = variables.number("GROUP_WORLD_SIZE", 1, MAX_SERVERS as u32)?;
        let knows_nodes = here.is_some() || nodes.is_some() || workers == 1;
        let here = here.unwrap_or(workers);
        let nodes = nodes.unwrap_or(workers.div_ceil(here));
        let local_rank = variables.number("LOCAL_RANK", 0, here - 1)?;
        let node = variables.number("GROUP_RANK", 0, nodes - 1)?;
        let local = (
            local_rank.unwrap_or(rank % here),
            node.unwrap_or(rank / here),
        );
        let place = Place {
            rank,
            local: knows_nodes.then_some(local),
        };
        let host = match variables.text("MASTER_ADDR") {
            Some(host) if !knows_nodes => host,
            _ if nodes == 1 => "127.0.0.1",
            host => host.ok_or_else(|| unset(BY, "MASTER_ADDR"))?,
        };
        let master_port = variables.port("MASTER_PORT")?;
        let run = variables.text("TORCHELASTIC_RUN_ID").unwrap_or("none");
        // Each node counts restarts by itself, and only those that it caused, so on several nodes
        // the count is no part of the id. There the old job's end frees the port for the new one.
        let restart = variables.text("TORCHELASTIC_RESTART_COUNT");
        let restart = restart.filter(|_| nodes == 1).unwrap_or("0");
        let id = format!("torchrun-{run}-{}-{restart}", master_port.unwrap_or(0));
        let shape = Shape {
            servers: if knows_nodes { nodes } else { 0 },
            workers,
            nodes: 0,
        };
        let id = variables.job_id(id);
        let meeting = match (variables.port("SPARSEWIRE_PORT")?, master_port) {
            (Some(port), _) => Meeting::new(id, host, port, shape),
            (None, Some(master)) => {
                Meeting::with_spare_port(id, host, master.checked_add(1), shape)
            }
            (None, None) => return Err(unset(BY, "MASTER_PORT or SPARSEWIRE_PORT")),
        };
        Ok(Self::Torchrun(meeting, place))
    }
}
