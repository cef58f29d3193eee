//! A running server: its listener, its engine and its serving threads.

use std::fmt;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use sparsewire::{ClientConfig, Error, ErrorKind, Result, ServerStats};
use sparsewire_checkpoint::Directory;
use sparsewire_cluster::{Node, SILENCE, Service};
use sparsewire_engine::{CheckpointStatus, Engine, EngineConfig};
use sparsewire_protocol::MemberId;
use sparsewire_store::{MAX_SHARDS, Pool};
use sparsewire_transport::fork::Origin;
use sparsewire_transport::{Acceptor, Config, Listener, Poller};

use crate::ServerConfig;
use crate::budget::Budget;
use crate::cluster::Keeper;
use crate::follow::Following;
use crate::host::Threads;
use crate::metrics::{Endpoint, Monitor};
use crate::serving::{self, ThreadHandle};
use crate::spill::Spiller;
use crate::tasks::Tasks;

const MAX_THREADS: usize = 1024;
/// How often a wait looks at what it has no signal for.
pub(crate) const POLL: Duration = Duration::from_millis(10);

type Prepare<'a> = &'a dyn Fn(&str) -> Result<()>;

/// A server that runs on threads of its own until it is dropped. Dropping it first lets saves
/// and loads that have begun finish.
pub struct Server {
    address: String,
    pub(crate) service: Arc<Service>,
    pub(crate) engine_config: EngineConfig,
    transport: Config,
    pub(crate) keeper: Option<Keeper>,
    acceptor: Option<Acceptor>,
    threads: Vec<(Arc<ThreadHandle>, JoinHandle<()>)>,
    origin: Origin,
    pub(crate) metrics: Option<Endpoint>,
    pub(crate) spiller: Option<Spiller>,
    following: Option<Following>,
}

impl Server {
    /// Binds the address and starts serving. Clients can connect once it returns.
    pub fn start(config: &ServerConfig) -> Result<Self> {
        Self::start_after(config, None)
    }

    /// Gives `prepare` a private address of the server. Other clients wait until it has returned.
    pub(crate) fn start_after(config: &ServerConfig, prepare: Option<Prepare<'_>>) -> Result<Self> {
        Self::start_on(config, Self::bind(config)?, prepare)
    }

    pub(crate) fn bind(config: &ServerConfig) -> Result<Listener> {
        config.check_follower()?;
        Ok(Listener::bind(&config.listen, &config.listening()?)?)
    }

    /// The same, on what [`bind`](Self::bind) has given.
    pub(crate) fn start_on(
        config: &ServerConfig,
        listener: Listener,
        prepare: Option<Prepare<'_>>,
    ) -> Result<Self> {
        if !(1..=MAX_THREADS).contains(&config.threads) {
            let message = format!(
                "the number of threads must be from 1 to {MAX_THREADS}, not {}",
                config.threads
            );
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        if config.spill_dir.is_none() && config.spill_limit_bytes.is_some() {
            return Err(Error::invalid(
                "a limit on spilled rows needs a spill directory",
            ));
        }
        let engine_config = EngineConfig {
            // One thread writes a follower's rows.
            shards: match config.follow {
                Some(_) => 1,
                None => config.threads.next_power_of_two().min(MAX_SHARDS),
            },
            is_follower: config.follow.is_some(),
            checkpoints: config
                .checkpoint_dir
                .as_deref()
                .map(Directory::create)
                .transpose()?,
            timeout: config.transport.get_timeout(),
            ..config.engine.clone()
        };
        let limit_bytes = config.limit_bytes();
        let pollers = (0..config.threads)
            .map(|_| Poller::new(&config.transport))
            .collect::<Result<Vec<_>, _>>()?;
        let targets: Vec<_> = pollers.iter().map(Poller::handle).collect();
        let handles: Vec<_> = targets.iter().cloned().map(ThreadHandle::new).collect();
        let (monitor, to_wake) = (Monitor::new(config, &handles), handles.clone());
        let budget = Budget::new(
            limit_bytes,
            Arc::new(move || to_wake.iter().for_each(|thread| thread.move_line())),
        );
        let host = Arc::new(Threads {
            serving: handles.clone(),
            tasks: Tasks::new(),
            monitor: monitor.clone(),
            transport: config.transport.clone().timeout(SILENCE),
            dials: 0.into(),
            keeper: Arc::default(),
        });
        let failed = |what: &str, cause: &dyn fmt::Display| {
            Error::new(ErrorKind::Other, format!("{what}: {cause}"))
        };
        let pool =
            Pool::new(limit_bytes).map_err(|cause| failed("cannot set up table memory", &cause))?;
        let start_spiller = |directory| Spiller::start(&pool, directory, config.spill_limit_bytes);
        let spiller = config.spill_dir.as_deref().map(start_spiller).transpose()?;
        let seed = getrandom::u64().map_err(|cause| failed("cannot get random bytes", &cause))?;
        let (address, alarm) = (listener.local_addr().to_owned(), host.keeper.clone());
        let service = Arc::new(match &config.cluster {
            None => Service::Alone(Engine::new(engine_config.clone(), pool, host, seed)?),
            Some(cluster) => {
                let settings = cluster.settings(MemberId(seed), &address)?;
                Service::Member(Node::new(settings, engine_config.clone(), pool, host)?)
            }
        });
        let progress = monitor.follower.clone();
        let mut server = Self {
            metrics: Endpoint::start(config, &service, monitor)?,
            address,
            service,
            engine_config,
            transport: config.transport.clone(),
            spiller,
            following: None,
            keeper: None,
            acceptor: None,
            threads: Vec::new(),
            origin: Origin::current(),
        };
        for (number, (poller, handle)) in pollers.into_iter().zip(handles).enumerate() {
            let (service, budget, theirs, timeout) = (
                Service::clone(&server.service),
                budget.clone(),
                handle.clone(),
                config.transport.get_timeout(),
            );
            let thread = thread::Builder::new().name(format!("sw-serve-{number}"));
            let thread =
                thread.spawn(move || serving::run(service, budget, poller, theirs, timeout));
            let thread = thread.map_err(|cause| failed("cannot start a thread", &cause))?;
            server.threads.push((handle, thread));
        }
        if let Some(prepare) = prepare {
            let private = Listener::bind("127.0.0.1:0", &config.transport)?;
            let address = private.local_addr().to_owned();
            let _acceptor = private.serve(targets.clone())?;
            prepare(&address)?;
        }
        if let (Some(source), Some(progress), Service::Alone(engine)) =
            (&config.follow, progress, &*server.service)
        {
            server.following = Some(Following::start(config, source, engine, progress)?);
        }
        server.acceptor = Some(listener.serve(targets)?);
        if let Some((cluster, node)) = config.cluster.as_ref().zip(server.node()) {
            server.keeper = Some(Keeper::start(cluster, node, alarm, &config.transport)?);
        }
        Ok(server)
    }

    /// The address that clients connect to, with the port that was chosen.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// The server's state.
    pub fn stats(&self) -> ServerStats {
        self.service.stats()
    }

    pub(crate) fn node(&self) -> Option<&Node> {
        match &*self.service {
            Service::Alone(_) => None,
            Service::Member(node) => Some(node),
        }
    }

    /// Moves all that a cluster's server holds to the others, and takes it out of the map. Clients notice
    /// nothing when it then stops.
    pub fn drain(&self) -> Result<()> {
        let config = ClientConfig::default().transport(self.transport.clone());
        sparsewire::cluster::drain(&self.address, &config)?;
        // Otherwise the others find that it has gone.
        let start = Instant::now();
        while self.node().is_some_and(|node| !node.leave()) && start.elapsed() < SILENCE {
            thread::sleep(POLL);
        }
        Ok(())
    }

    /// What its saves and loads are doing.
    pub(crate) fn checkpoint_statuses(&self) -> impl Iterator<Item = CheckpointStatus> {
        let engines = self.service.engines().into_iter();
        engines.map(|engine| engine.checkpoint_status())
    }

    /// Waits up to `timeout` for the job to end, and returns whether every worker has left.
    /// Once all are gone and some of them died, it fails with their ranks.
    pub fn wait_for_workers(&self, timeout: Duration) -> Result<bool> {
        let start = Instant::now();
        loop {
            if let Some(outcome) = self.service.engines().first().and_then(Engine::job_outcome) {
                return outcome.map(|()| true);
            }
            match timeout.checked_sub(start.elapsed()) {
                Some(left) => thread::sleep(left.min(Duration::from_millis(50))),
                None => return Ok(false),
            }
        }
    }

    /// Refuses new saves and loads, and waits for the one that has begun. Clearing up after it may then
    /// take the time-out.
    pub(crate) fn finish_checkpoints(&self) {
        (self.service.engines().iter()).for_each(Engine::close_checkpoints);
        while self.checkpoint_statuses().any(|it| it.is_running) {
            thread::sleep(POLL);
        }
        let start = Instant::now();
        while self.checkpoint_statuses().any(|it| it.is_ending)
            && start.elapsed() < self.engine_config.timeout
        {
            thread::sleep(POLL);
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if self.origin.is_inherited() {
            // The threads do not run in a forked child, and their state is not to be touched.
            let threads = std::mem::take(&mut self.threads);
            let others = (
                self.keeper.take(),
                self.spiller.take(),
                self.following.take(),
            );
            return std::mem::forget((threads, others));
        }
        self.following = None;
        sparsewire_transport::goodbye::hasten_for(&self.address);
        // A cluster's other servers take a save up again.
        match self.node() {
            Some(node) => node.stop(),
            None => self.finish_checkpoints(),
        }
        self.acceptor = None;
        self.threads.iter().for_each(|(handle, _)| handle.stop());
        for (_, thread) in self.threads.drain(..) {
            // A panic has been reported where it happened.
            _ = thread.join();
        }
        self.keeper = None;
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server")
            .field("address", &self.address)
            .finish_non_exhaustive()
    }
}
