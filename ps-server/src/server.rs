//! A running server: its listener, its engine and its serving threads.

use std::fmt;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use sparsewire::{Error, ErrorKind, Result, ServerStats};
use sparsewire_checkpoint::Directory;
use sparsewire_engine::{Engine, EngineConfig};
use sparsewire_store::{MAX_SHARDS, Pool};
use sparsewire_transport::fork::Origin;
use sparsewire_transport::{Acceptor, Listener, Poller};

use crate::ServerConfig;
use crate::budget::Budget;
use crate::host::Threads;
use crate::metrics::{Endpoint, Monitor};
use crate::serving::{self, ThreadHandle};

const MAX_THREADS: usize = 1024;
/// How often a wait looks at what it has no signal for.
pub(crate) const POLL: Duration = Duration::from_millis(10);

type Prepare<'a> = &'a dyn Fn(&str) -> Result<()>;

/// A server that runs on threads of its own until it is dropped. Dropping it first lets saves
/// and loads that have begun finish.
pub struct Server {
    address: String,
    pub(crate) engine: Arc<Engine>,
    timeout: Duration,
    acceptor: Option<Acceptor>,
    threads: Vec<(Arc<ThreadHandle>, JoinHandle<()>)>,
    origin: Origin,
    pub(crate) metrics: Option<Endpoint>,
}

impl Server {
    /// Binds the address and starts serving. Clients can connect once it returns.
    pub fn start(config: &ServerConfig) -> Result<Self> {
        Self::start_after(config, None)
    }

    /// Gives `prepare` a private address of the server. Other clients wait until it has returned.
    pub(crate) fn start_after(config: &ServerConfig, prepare: Option<Prepare<'_>>) -> Result<Self> {
        if !(1..=MAX_THREADS).contains(&config.threads) {
            let message = format!(
                "the number of threads must be from 1 to {MAX_THREADS}, not {}",
                config.threads
            );
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        let engine_config = EngineConfig {
            shards: config.threads.next_power_of_two().min(MAX_SHARDS),
            checkpoints: config
                .checkpoint_dir
                .as_deref()
                .map(Directory::create)
                .transpose()?,
            timeout: config.transport.get_timeout(),
            ..config.engine.clone()
        };
        let limit_bytes = config
            .memory_limit_bytes
            .unwrap_or_else(sparsewire_job::resources::default_limit_bytes);
        let largest = config
            .transport
            .get_max_message_bytes()
            .min(EngineConfig::max_request_bytes(limit_bytes));
        let transport = config.transport.clone().max_message_bytes(largest);
        let listener = Listener::bind(&config.listen, &transport)?;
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
            monitor: monitor.clone(),
        });
        let failed = |what: &str, cause: &dyn fmt::Display| {
            Error::new(ErrorKind::Other, format!("{what}: {cause}"))
        };
        let pool =
            Pool::new(limit_bytes).map_err(|cause| failed("cannot set up table memory", &cause))?;
        let seed = getrandom::u64().map_err(|cause| failed("cannot get random bytes", &cause))?;
        let engine = Arc::new(Engine::new(engine_config, pool, host, seed)?);
        let address = listener.local_addr().to_owned();
        let mut server = Self {
            metrics: Endpoint::start(config, &engine, monitor)?,
            address,
            engine,
            timeout: config.transport.get_timeout(),
            acceptor: None,
            threads: Vec::new(),
            origin: Origin::current(),
        };
        for (number, (poller, handle)) in pollers.into_iter().zip(handles).enumerate() {
            let (engine, budget, theirs, timeout) = (
                Engine::clone(&server.engine),
                budget.clone(),
                handle.clone(),
                config.transport.get_timeout(),
            );
            let thread = thread::Builder::new().name(format!("sw-serve-{number}"));
            let thread =
                thread.spawn(move || serving::run(engine, budget, poller, theirs, timeout));
            let thread = thread.map_err(|cause| failed("cannot start a thread", &cause))?;
            server.threads.push((handle, thread));
        }
        if let Some(prepare) = prepare {
            let private = Listener::bind("127.0.0.1:0", &config.transport)?;
            let address = private.local_addr().to_owned();
            let _acceptor = private.serve(targets.clone())?;
            prepare(&address)?;
        }
        server.acceptor = Some(listener.serve(targets)?);
        Ok(server)
    }

    /// The address that clients connect to, with the port that was chosen.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// The server's state.
    pub fn stats(&self) -> ServerStats {
        self.engine.stats()
    }

    /// Waits up to `timeout` for the job to end, and returns whether every worker has left.
    /// Once all are gone and some of them died, it fails with their ranks.
    pub fn wait_for_workers(&self, timeout: Duration) -> Result<bool> {
        let start = Instant::now();
        loop {
            if let Some(outcome) = self.engine.job_outcome() {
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
    fn finish_checkpoints(&self) {
        self.engine.close_checkpoints();
        while self.engine.checkpoint_status().is_running {
            thread::sleep(POLL);
        }
        let start = Instant::now();
        while self.engine.checkpoint_status().is_ending && start.elapsed() < self.timeout {
            thread::sleep(POLL);
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if self.origin.is_inherited() {
            // The threads do not run in a forked child, and their state is not to be touched.
            return std::mem::forget(std::mem::take(&mut self.threads));
        }
        sparsewire_transport::goodbye::hasten_for(&self.address);
        self.finish_checkpoints();
        self.acceptor = None;
        self.threads.iter().for_each(|(handle, _)| handle.stop());
        for (_, thread) in self.threads.drain(..) {
            // A panic has been reported where it happened.
            _ = thread.join();
        }
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server")
            .field("address", &self.address)
            .finish_non_exhaustive()
    }
}
