//! `sparsewire serve`.

mod autosave;
pub(super) mod cluster;
pub(super) mod spill;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::flag;
use signal_hook::iterator::Signals;
use sparsewire_transport::Config;

use self::autosave::AutoSave;
use self::cluster::ClusterArgs;
use self::spill::SpillArgs;
use crate::ServerConfig;

/// Run a server until it is signalled.
///
/// It prints "listening on ADDR" when it is ready. When it is signalled, a cluster's server first hands
/// what it holds to the others.
#[derive(clap::Args)]
pub(super) struct Args {
    /// host:port or unix:PATH. Port 0 picks a free port. Anything but loopback needs
    /// SPARSEWIRE_TOKEN or --insecure
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7070")]
    listen: String,
    /// Serving threads [default: half the cores, at most 8]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// The number of workers, which rounds and barriers wait for
    #[arg(long, value_name = "N")]
    workers: Option<u32>,
    /// The most memory for tables, such as 8GiB [default: 80% of the cgroup's or the machine's]
    #[arg(long, value_name = "SIZE", value_parser = super::size::parse_bytes)]
    memory_limit: Option<u64>,
    /// Where checkpoints go; one shared directory for all servers [default:
    /// SPARSEWIRE_CHECKPOINT_DIR]
    #[arg(long, value_name = "DIR")]
    checkpoint_dir: Option<PathBuf>,
    /// The transports to offer [default: SPARSEWIRE_TRANSPORT, or shm,rdma,tcp]
    #[arg(long, value_name = "LIST")]
    transport: Option<String>,
    /// Serve /metrics and /health over HTTP at this host:port
    #[arg(long, value_name = "ADDR")]
    metrics: Option<String>,
    /// Without a token, let in anyone: other users, and other hosts if --listen allows
    #[arg(long)]
    insecure: bool,
    #[command(flatten)]
    spill: SpillArgs,
    #[command(flatten)]
    autosave: AutoSave,
    #[command(flatten)]
    cluster: ClusterArgs,
}

impl Args {
    fn config(&self) -> anyhow::Result<ServerConfig> {
        let mut transport = Config::from_env()?.insecure(self.insecure);
        if let Some(list) = &self.transport {
            transport = transport.transports(list)?;
        }
        let mut config = ServerConfig::from_env()?
            .listen(&self.listen)
            .transport(transport);
        config.metrics = self.metrics.clone();
        config.threads = self.threads.unwrap_or(config.threads);
        config.engine.workers = self.workers;
        config.memory_limit_bytes = self.memory_limit;
        config.checkpoint_dir = self.checkpoint_dir.clone().or(config.checkpoint_dir);
        self.spill.apply(&mut config);
        config.cluster = self.cluster.config()?;
        Ok(config)
    }
}

pub(super) fn run(args: Args) -> anyhow::Result<u8> {
    let stop = Arc::new(AtomicBool::new(false));
    // A second Ctrl-C does not wait for a save. A second SIGTERM does: schedulers repeat it.
    flag::register_conditional_shutdown(SIGINT, 128 + SIGINT, stop.clone())?;
    flag::register(SIGINT, stop.clone())?;
    flag::register(SIGTERM, stop.clone())?;
    // A limit on file size then fails the save, and not the server.
    flag::register(SIGXFSZ, Arc::default())?;
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    let (signalled, signal) = mpsc::channel();
    std::thread::Builder::new()
        .name("sw-signals".into())
        .spawn(move || signalled.send(signals.forever().next()))?;

    sparsewire_job::resources::raise_descriptor_limit();
    let (config, autosave) = (args.config()?, &args.autosave);
    let server = autosave.start(&config, &stop)?;
    println!("listening on {}", server.address());
    if let Some(address) = server.metrics_address() {
        println!("metrics on {address}");
    }
    let interval = autosave.save_every.unwrap_or(Duration::MAX);
    while signal.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
        if let Err(error) = autosave.save_now(&server, &config) {
            tracing::error!("{error:#}");
        }
    }
    autosave.finish(&server, &config)?;
    if let Some(Err(error)) = config.cluster.is_some().then(|| server.drain()) {
        tracing::warn!("stopping without a drain: {error}");
    }
    Ok(0)
}
