//! `sparsewire launch` and `sparsewire role`, and the hidden commands that a job runs for itself.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use super::serve::cluster::EtcdArgs;
use super::serve::spill::SpillArgs;
use crate::cluster::launched;
use crate::job::{self, Launch};
use crate::{ClusterConfig, Server, ServerConfig};
use sparsewire_job::{guard, node, replicas};

#[derive(clap::Subcommand)]
pub(super) enum Command {
    Launch(Box<Args>),
    /// Play the server or scheduler role of a job that the DMLC_* variables describe
    ///
    /// It exits when the last worker has left.
    Role(ServerArgs),
    #[command(hide = true)]
    LaunchServer {
        listen: String,
        #[arg(long)]
        job: String,
        #[arg(long)]
        threads: usize,
        #[arg(long)]
        memory_limit_bytes: u64,
        #[arg(long)]
        replicated: bool,
        #[command(flatten)]
        etcd: EtcdArgs,
    },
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
    /// The transports to try [default: SPARSEWIRE_TRANSPORT, or shm,rdma,tcp]
    #[arg(long, value_name = "LIST")]
    transport: Option<String>,
    /// Where the servers keep checkpoints [default: SPARSEWIRE_CHECKPOINT_DIR]
    #[arg(long, value_name = "DIR")]
    checkpoint_dir: Option<PathBuf>,
    #[command(flatten)]
    server: ServerArgs,
    #[command(flatten)]
    etcd: EtcdArgs,
    /// How long workers have to end after a signal, before they are killed
    #[arg(long, value_name = "SECONDS", default_value_t = 30)]
    grace: u32,
    /// The workers' program and its arguments
    #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
    program: Vec<OsString>,
}

#[derive(clap::Args)]
pub(super) struct ServerArgs {
    /// A server's serving threads [default: half the cores, at most 8; launch divides them]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// A server's most memory for tables, such as 8GiB [default: 80% of the cgroup's or the
    /// machine's; launch divides it]
    #[arg(long, value_name = "SIZE", value_parser = super::size::parse_bytes)]
    memory_limit: Option<u64>,
    #[command(flatten)]
    spill: SpillArgs,
}

impl Args {
    fn run(self, cli: &[OsString]) -> sparsewire::Result<u8> {
        let mut launch = Launch::new(cli)
            .etcd(self.etcd.flags())
            .workers(self.workers)
            .grace(Duration::from_secs(self.grace.into()))
            .forward_signals(true);
        if let Some(servers) = self.servers {
            launch = launch.servers(servers);
        }
        if let Some(replicas) = self.replicas {
            launch = launch.replicas(replicas);
        }
        if let Some(list) = self.transport {
            launch = launch.transports(list);
        }
        if let Some(dir) = self.checkpoint_dir {
            launch = launch.checkpoint_dir(dir);
        }
        if let Some(threads) = self.server.threads {
            launch = launch.threads(threads);
        }
        if let Some(bytes) = self.server.memory_limit {
            launch = launch.memory_limit_bytes(bytes);
        }
        self.server.spill.pass_on(launch).run(self.program)
    }
}

/// `cli` is how to run the `sparsewire` command again.
pub(super) fn run(command: Command, cli: &[OsString]) -> anyhow::Result<u8> {
    Ok(match command {
        Command::Launch(args) => args.run(cli)?,
        Command::Role(args) => {
            let mut config = ServerConfig::from_env()?;
            config.threads = args.threads.unwrap_or(config.threads);
            config.memory_limit_bytes = args.memory_limit;
            args.spill.apply(&mut config);
            job::run_server(&config).map(|()| 0)?
        }
        Command::LaunchServer {
            listen,
            job,
            threads,
            memory_limit_bytes,
            replicated,
            etcd,
        } => {
            let config = ServerConfig::from_env()?.listen(listen).job(job);
            let config = config
                .threads(threads)
                .memory_limit_bytes(memory_limit_bytes);
            if replicated {
                let complete = |mut cluster: ClusterConfig| {
                    cluster.etcd.urls = etcd.etcd.clone();
                    etcd.apply(cluster)
                };
                let served =
                    node::serve_launched(|announce| launched::start(config, announce, complete))?;
                served
                    .into_iter()
                    .for_each(|(server, cluster)| launched::finish(server, &cluster));
            } else {
                node::serve_launched(|announce| {
                    Server::start(&config).inspect(|it| announce(it.address()))
                })?;
            }
            0
        }
        Command::LaunchEtcd { listen } => replicas::serve_etcd(&listen, launched::secure)?,
        Command::LaunchGuard { id } => guard::run(&id)?,
        Command::TorchrunServer => {
            let config = ServerConfig::from_env()?;
            node::serve_torchrun(&config.transport, &|assignment| {
                job::start(&config, assignment)
            })?
        }
    })
}
