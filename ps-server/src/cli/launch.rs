//! `sparsewire launch` and `sparsewire role`, and the hidden commands that a job runs for itself.

use std::cell::OnceCell;
use std::ffi::OsString;
use std::time::Duration;

use sparsewire_job::numa::Share;
use sparsewire_job::role::{self, Serve, Server as _};
use sparsewire_job::{guard, node, replicas};
use sparsewire_transport::Config;

use super::serve::autosave::AutoSave;
use super::serve::cluster::EtcdArgs;
use super::serve::in_job::JobServer;
use super::serve::options::{ServerOptions, value};
use super::serve::placement;
use crate::ClusterConfig;
use crate::cluster::launched;
use crate::job::{self, Launch};

#[derive(clap::Subcommand)]
pub(super) enum Command {
    Launch(Box<Args>),
    /// Play the server or scheduler role of a job that the DMLC_* variables describe
    ///
    /// It exits when the last worker has left.
    Role(Box<ServerOptions>),
    #[command(hide = true)]
    LaunchServer(Box<LaunchedArgs>),
    #[command(hide = true)]
    LaunchEtcd {
        listen: String,
    },
    #[command(hide = true)]
    LaunchGuard {
        id: String,
    },
    #[command(hide = true)]
    TorchrunServer,
}

/// Run servers, and a command as each worker.
///
/// It stops everything when one process fails, and exits with that process's status. Under srun or
/// mpirun, start one task a node; the counts are then per node.
#[derive(clap::Args)]
pub(super) struct Args {
    /// Servers on this machine [default: 1, or as many as the replicas need]
    #[arg(long, value_name = "S")]
    servers: Option<u32>,
    /// Keep so many copies of every row, and start a server that dies again. Without --etcd it runs its own,
    /// from the PATH
    #[arg(long, value_name = "R")]
    replicas: Option<u32>,
    /// Copies of the command on this machine. Leave it at 1 around torchrun, whose ranks then count
    #[arg(long, value_name = "W", default_value_t = 1)]
    workers: u32,
    /// Run a whole job on this machine, even as a task of srun or mpirun
    #[arg(long)]
    standalone: bool,
    #[command(flatten)]
    options: ServerOptions,
    #[command(flatten)]
    etcd: EtcdArgs,
    /// How long workers have to end after a signal, and servers then to save, before they are killed
    #[arg(long, value_name = "SECONDS", default_value_t = 30)]
    grace: u32,
    /// The workers' program and its arguments
    #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
    program: Vec<OsString>,
}

impl Args {
    fn run(self, cli: &[OsString]) -> sparsewire::Result<u8> {
        // Each server would find the same faults, but only after the start of all the rest.
        let options = self.options.or_variables()?;
        AutoSave::new(
            &options,
            &options.config(Share::WHOLE)?,
            self.replicas.is_some(),
        )?;
        let mut launch = Launch::new(cli)
            .etcd(self.etcd.flags())
            .workers(self.workers)
            .grace(Duration::from_secs(self.grace.into()))
            .standalone(self.standalone)
            .forward_signals(true);
        if let Some(servers) = self.servers {
            launch = launch.servers(servers);
        }
        if let Some(replicas) = self.replicas {
            launch = launch.replicas(replicas);
        }
        // The workers get these two as well.
        if let Some(list) = value(&options.transport) {
            launch = launch.transports(list);
        }
        if let Some(dir) = value(&options.checkpoint_dir) {
            launch = launch.checkpoint_dir(dir);
        }
        for (name, text) in options.variables() {
            launch = launch.server_variable(name, text);
        }
        launch.run(self.program)
    }
}

/// A server of `launch`. Its options come as variables.
#[derive(clap::Args)]
pub(super) struct LaunchedArgs {
    listen: String,
    #[arg(long)]
    job: String,
    #[arg(long)]
    index: usize,
    #[arg(long)]
    servers: usize,
    #[arg(long)]
    replicated: bool,
    #[command(flatten)]
    etcd: EtcdArgs,
}

impl LaunchedArgs {
    fn run(self) -> sparsewire::Result<()> {
        let share = Share {
            index: self.index,
            servers: self.servers,
        };
        let options = ServerOptions::default().or_variables()?;
        let config = options.config(share)?.listen(self.listen).job(self.job);
        let _placement = placement::enter(&options, &config, share);
        if !self.replicated {
            return node::serve_listed(|| job::start(config, &options));
        }
        let autosave = AutoSave::new(&options, &config, true)?;
        let complete = |mut cluster: ClusterConfig| {
            cluster.etcd.urls = self.etcd.etcd.clone();
            self.etcd.apply(cluster)
        };
        let served = node::serve_launched(|announce| {
            let Some((server, cluster)) = launched::start(config.clone(), announce, complete)?
            else {
                return Ok(None);
            };
            let mut server = JobServer::new(server, config, autosave);
            server.begin(cluster.advertise.as_deref().unwrap_or_default())?;
            Ok(Some((server, cluster)))
        })?;
        if let Some((server, cluster)) = served {
            launched::finish(server.into_server(), &cluster);
        }
        Ok(())
    }
}

/// Has `play` run a server to which its job assigns the address.
fn serve_assigned<T>(
    options: ServerOptions,
    play: impl FnOnce(&Config, Serve<'_>) -> sparsewire::Result<T>,
) -> sparsewire::Result<T> {
    let options = options.or_variables()?;
    let (config, placed) = (options.config(Share::WHOLE)?, OnceCell::new());
    play(&config.transport, &|assignment| {
        let config = job::assign(&config, assignment);
        placed.get_or_init(|| placement::enter(&options, &config, Share::WHOLE));
        job::start(config, &options)
    })
}

/// `cli` is how to run the `sparsewire` command again.
pub(super) fn run(command: Command, cli: &[OsString]) -> anyhow::Result<u8> {
    Ok(match command {
        Command::Launch(args) => args.run(cli)?,
        Command::Role(options) => serve_assigned(*options, role::play).map(|()| 0)?,
        Command::LaunchServer(args) => args.run().map(|()| 0)?,
        Command::LaunchEtcd { listen } => replicas::serve_etcd(&listen, launched::secure)?,
        Command::LaunchGuard { id } => guard::run(&id)?,
        Command::TorchrunServer => serve_assigned(ServerOptions::default(), node::serve_torchrun)?,
    })
}
