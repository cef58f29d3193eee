//! A running server: its listener, its engine and its serving threads.

use std::fmt;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use sparsewire::checkpoint::{Directory, steps};
use sparsewire::engine::{Engine, EngineConfig};
use sparsewire::{Error, ErrorKind, Result, ServerStats};
use sparsewire_transport::fork::Origin;
use sparsewire_transport::{Acceptor, Listener, Poller};

use crate::ServerConfig;
use crate::budget::Budget;
use crate::metrics::{Endpoint, Monitor};
use crate::saving::Saver;
use crate::serving::{self, Bell};

const MAX_THREADS: usize = 1024;

type Prepare<'a> = &'a dyn Fn(&str) -> Result<()>;

/// A server that runs on threads of its own until it is dropped. Dropping it first lets saves
/// and loads that have begun finish.
pub struct Server {
    address: String,
    pub(crate) engine: Arc<Engine>,
    pub(crate) saver: Saver,
    timeout: Duration,
    acceptor: Option<Acceptor>,
    threads: Vec<(Arc<Bell>, JoinHandle<()>)>,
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
        let directory = config.checkpoint_dir.as_deref().map(Directory::create);
        let saver = Saver::new(directory.transpose()?);
        let mut services = config.engine.services.clone();
        services.insert(steps::SERVICE.into(), Arc::new(saver.clone()));
        let engine_config = EngineConfig {
            memory_limit_bytes: config
                .memory_limit_bytes
                .unwrap_or_else(crate::memory::default_limit_bytes),
            services,
            timeout: config.transport.get_timeout(),
            ..config.engine.clone()
        };
        let largest =
            (config.transport.get_max_message_bytes()).min(engine_config.max_request_bytes());
        let transport = config.transport.clone().max_message_bytes(largest);
        let listener = Listener::bind(&config.listen, &transport)?;
        let pollers = (0..config.threads)
            .map(|_| Poller::new(&config.transport))
            .collect::<Result<Vec<_>, _>>()?;
        let handles: Vec<_> = pollers.iter().map(Poller::handle).collect();
        let bells: Vec<_> = handles.iter().cloned().map(Bell::new).collect();
        let monitor = Monitor::new(config, &bells);
        let to_ring = bells.clone();
        let wake = Arc::new(move || to_ring.iter().for_each(|bell| bell.ring_if_parked()));
        let budget = Budget::new(engine_config.memory_limit_bytes, wake.clone());
        let engine = Engine::new(EngineConfig {
            on_report: monitor.reporter(),
            on_change: wake,
            ..engine_config
        })?;
        let address = listener.local_addr().to_owned();
        let mut server = Self {
            metrics: Endpoint::start(config, &engine, monitor)?,
            address,
            engine,
            saver,
            timeout: config.transport.get_timeout(),
            acceptor: None,
            threads: Vec::new(),
            origin: Origin::current(),
        };
        for (number, (poller, bell)) in pollers.into_iter().zip(bells).enumerate() {
            let (engine, budget, theirs, timeout) = (
                server.engine.clone(),
                budget.clone(),
                bell.clone(),
                config.transport.get_timeout(),
            );
            let thread = thread::Builder::new().name(format!("sw-serve-{number}"));
            let thread =
                thread.spawn(move || serving::run(engine, budget, poller, theirs, timeout));
            let thread = thread.map_err(|error| {
                Error::new(ErrorKind::Other, format!("cannot start a thread: {error}"))
            })?;
            server.threads.push((bell, thread));
        }
        if let Some(prepare) = prepare {
            let private = Listener::bind("127.0.0.1:0", &config.transport)?;
            let address = private.local_addr().to_owned();
            let _acceptor = private.serve(handles.clone())?;
            prepare(&address)?;
        }
        server.acceptor = Some(listener.serve(handles)?);
        Ok(server)
    }

    /// The address that clients connect to, with the port that was chosen.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// The server's state.
    pub fn stats(&self) -> ServerStats {
        self.engine.report()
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
}

impl Drop for Server {
    fn drop(&mut self) {
        if self.origin.is_inherited() {
            // The threads do not run in a forked child, and their state is not to be touched.
            return std::mem::forget(std::mem::take(&mut self.threads));
        }
        sparsewire_transport::goodbye::hasten_for(&self.address);
        self.saver.close(self.timeout);
        self.acceptor = None;
        self.threads.iter().for_each(|(bell, _)| bell.stop());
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
