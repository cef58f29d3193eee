//! The RDMA backend, for InfiniBand and RoCE.
//!
//! A channel is a reliable connected queue pair. Each side writes its records into the other's
//! ring with `RDMA_WRITE_WITH_IMM`, and the channels of a poller share completion queues.
//! libibverbs is loaded at run time, so one binary serves hosts with and without it.
//!
//! The backend is in the default list of transports and reads the `SPARSEWIRE_IB_*` variables by
//! itself. Use [`Rdma`] to set them from code, or for a [`Report`] of what it finds.

pub(crate) mod buffer;
mod connect;
pub(crate) mod direct;
mod flow;
mod group;
mod host;
mod janitor;
mod linger;
mod link;
mod memlock;
mod pairing;
mod report;
mod select;
mod settings;
#[cfg(all(test, not(loom)))]
mod sim;
#[cfg(all(test, not(loom)))]
mod tests;
mod verbs;

use std::net::IpAddr;
use std::sync::Arc;

pub(crate) use linger::Lingering;
pub(crate) use link::RdmaLink;
pub use report::{DeviceReport, GidReport, PortReport, Report};

use self::host::Host;
use self::settings::Settings;
use crate::backend::{Backend, Link, Setup, SetupError};
use crate::{Error, ErrorKind, Result, Skipped};

/// The `rdma` transport, with its settings.
///
/// ```
/// use sparsewire_transport::{Config, rdma::Rdma};
///
/// let rdma = Rdma::from_env_with(&[("SPARSEWIRE_IB_HCA", "=mlx5_0:1"), ("SPARSEWIRE_IB_SL", "3")])?;
/// let config = Config::default().register(rdma);
/// # Ok::<(), sparsewire_transport::Error>(())
/// ```
#[derive(Clone)]
pub struct Rdma {
    settings: Settings,
    host: Option<Arc<Host>>,
}

impl Rdma {
    /// Reads `SPARSEWIRE_IB_HCA`, `_GID_INDEX`, `_SL`, `_TC`, `_PKEY`, `_TIMEOUT` and
    /// `_RING_BYTES`. For the first five, `NCCL_IB_*` stands in where ours is unset. No device is
    /// touched yet.
    pub fn from_env() -> Result<Self> {
        Self::from_env_with(&[])
    }

    /// Like [`from_env`](Self::from_env), with `overrides` in place of the variables they name.
    pub fn from_env_with(overrides: &[(&str, &str)]) -> Result<Self> {
        let unused = std::cell::RefCell::new(overrides.to_vec());
        let settings = Settings::parse(|name| {
            let given = unused
                .borrow_mut()
                .extract_if(.., |pair| pair.0 == name)
                .last();
            let variable = || Some(std::env::var_os(name)?.to_string_lossy().into_owned());
            given.map(|pair| pair.1.to_owned()).or_else(variable)
        });
        let settings = settings.map_err(|message| Error::new(ErrorKind::Config, message))?;
        if let Some((name, _)) = unused.borrow().first() {
            return Err(Error::new(
                ErrorKind::Config,
                format!("{name} is not an RDMA setting"),
            ));
        }
        Ok(Self {
            settings,
            host: None,
        })
    }

    /// Opens the devices and describes them. `local` is this host's address on the way to a peer,
    /// if one is meant: it bears on the choice of GID.
    pub fn report(&self, local: Option<IpAddr>) -> Report {
        report::report(&self.host(), &self.settings, local)
    }

    /// [`Report::pinned_bytes`] alone, without querying the ports.
    pub fn pinned_bytes(&self) -> u64 {
        self.host().pinned_bytes() as u64
    }

    fn host(&self) -> Arc<Host> {
        self.host.clone().unwrap_or_else(Host::system)
    }
}

impl std::fmt::Debug for Rdma {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Rdma").field(&self.settings).finish()
    }
}

impl Backend for Rdma {
    fn name(&self) -> &'static str {
        "rdma"
    }

    fn establish(&self, setup: &mut Setup<'_>) -> Result<Box<dyn Link>, SetupError> {
        let link = connect::establish(&self.host(), &self.settings, setup)?;
        Ok(Box::new(Lingering::new(link)))
    }
}

/// The backend of the default list, which reads the variables when it is tried.
pub(crate) struct FromEnv;

impl Backend for FromEnv {
    fn name(&self) -> &'static str {
        "rdma"
    }

    fn establish(&self, setup: &mut Setup<'_>) -> Result<Box<dyn Link>, SetupError> {
        Rdma::from_env()?.establish(setup)
    }
}

/// Warns that a connection has ended on TCP although RDMA was wanted and this host has a device.
pub(crate) fn warn_if_unused(peer: &str, skipped: &[Skipped]) {
    let Some(Skipped { reason, .. }) = skipped.iter().find(|skipped| skipped.transport == "rdma")
    else {
        return;
    };
    // The kernel's list, since a missing library is one of the reasons.
    let mut devices = std::fs::read_dir("/sys/class/infiniband")
        .into_iter()
        .flatten()
        .flatten();
    if let Some(device) = devices.next() {
        let device = device.file_name();
        tracing::warn!(
            "the connection to {peer} uses TCP, although this host has the RDMA device {}: {reason}",
            device.display()
        );
    }
}
