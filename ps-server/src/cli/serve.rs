//! `sparsewire serve`.

pub(crate) mod autosave;
pub(super) mod cluster;
pub(crate) mod in_job;
pub(crate) mod options;
pub(super) mod placement;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::flag;
use signal_hook::iterator::Signals;
use sparsewire::Dtype;
use sparsewire_job::numa::Share;

use self::autosave::AutoSave;
use self::cluster::ClusterArgs;
use self::options::ServerOptions;
use crate::ServerConfig;
use crate::follow::Source;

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
    /// The number of workers, which rounds and barriers wait for
    #[arg(long, value_name = "N")]
    workers: Option<u32>,
    /// Without a token, let in anyone: other users, and other hosts if --listen allows
    #[arg(long)]
    insecure: bool,
    /// For the first server of a list: the others, in order. It restores and saves for all
    #[arg(long, value_name = "ADDR,...", value_delimiter = ',')]
    peers: Vec<String>,
    /// Serve a read-only copy of these servers' weights, or of the newest checkpoint in a directory
    #[arg(long, value_name = "ADDR,...|DIR", conflicts_with = "peers")]
    follow: Option<PathBuf>,
    /// How a follower stores rows: float32, bfloat16, float16 or int8. By default as each table does
    #[arg(long, value_name = "TYPE", requires = "follow")]
    dtype: Option<Dtype>,
    #[command(flatten)]
    options: ServerOptions,
    #[command(flatten)]
    cluster: ClusterArgs,
}

impl Args {
    fn config(&self, options: &ServerOptions) -> anyhow::Result<ServerConfig> {
        let mut config = options.config(Share::WHOLE)?.listen(&self.listen);
        config.transport = config.transport.insecure(self.insecure);
        config.engine.workers = self.workers;
        config.cluster = self.cluster.config()?;
        (config.follow, config.dtype) = (self.follow.as_deref().map(source), self.dtype);
        Ok(config)
    }
}

/// An address has a colon. A directory with one in its name is told by being there.
fn source(given: &Path) -> Source {
    match given.to_str() {
        Some(list) if list.contains(':') && !given.is_dir() => {
            Source::Servers(list.split(',').map(|it| it.trim().into()).collect())
        }
        _ => Source::Directory(given.into()),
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
    let options = args.options.clone().or_variables()?;
    let config = ServerConfig {
        stop: stop.clone(),
        ..args.config(&options)?
    };
    let mut autosave = AutoSave::new(&options, &config, config.cluster.is_some())?;
    autosave.peers = args.peers;
    let _placement = placement::enter(&options, &config, Share::WHOLE);
    let server = autosave.start(&config)?;
    println!("listening on {}", server.address());
    if let Some(address) = server.metrics_address() {
        println!("metrics on {address}");
    }
    let interval = autosave.save_every.unwrap_or(Duration::MAX);
    while signal.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
        autosave.save_now(&server, &config);
    }
    autosave.finish(&server, &config)?;
    if let Some(Err(error)) = config.cluster.is_some().then(|| server.drain()) {
        tracing::warn!("stopping without a drain: {error}");
    }
    Ok(0)
}
