//! What a server shows of itself: each thread's counters, their sum, and the HTTP endpoint.

mod access;
mod endpoint;
mod exposition;
mod meter;
mod readiness;
pub(crate) mod text;

use std::sync::Arc;
use std::time::{Duration, Instant};

use sparsewire::ServerStats;
use sparsewire_transport::rdma::Rdma;

pub(crate) use self::access::token_from_env;
pub(crate) use self::endpoint::Endpoint;
pub(crate) use self::meter::Meter;
use crate::follow::Progress;
use crate::serving::ThreadHandle;
use crate::{Server, ServerConfig};

/// A thread counts as stuck after a third of the request time-out, kept within these bounds. An
/// idle one turns once a second.
const STUCK_AFTER: [Duration; 2] = [Duration::from_secs(3), Duration::from_secs(10)];

/// Reads the serving threads' meters. It takes none of the engine's locks.
#[derive(Clone)]
pub(crate) struct Monitor {
    threads: Arc<[Arc<ThreadHandle>]>,
    started: Instant,
    stuck_after: Duration,
    pub follower: Option<Arc<Progress>>,
}

impl Monitor {
    pub fn new(config: &ServerConfig, threads: &[Arc<ThreadHandle>]) -> Self {
        let [least, most] = STUCK_AFTER;
        Self {
            threads: threads.into(),
            started: Instant::now(),
            stuck_after: (config.transport.get_timeout() / 3).clamp(least, most),
            follower: config.follow.as_ref().map(|it| Progress::new(it).into()),
        }
    }

    /// A sentence for each serving thread that is stuck or gone.
    fn problems(&self) -> Vec<String> {
        let problem = |(number, thread): (usize, &Arc<ThreadHandle>)| match thread.meter.silence() {
            None => Some(format!("serving thread {number} has ended")),
            Some(silence) => (silence > self.stuck_after).then(|| {
                let seconds = silence.as_secs();
                format!("serving thread {number} has been stuck for {seconds} s")
            }),
        };
        let threads = self.threads.iter().enumerate();
        threads.filter_map(problem).collect()
    }

    /// Adds what the engine does not know to its statistics.
    pub fn report(&self, stats: &mut ServerStats) {
        stats.uptime_ms = self.started.elapsed().as_millis() as u64;
        stats.threads = self.threads.len();
        stats.problems = self.problems();
        stats.follower = self.follower.as_ref().map(|it| it.stats());
        for thread in self.threads.iter() {
            thread.meter.add_to(stats);
        }
        // Asking opens the devices, which a server that has had no RDMA client leaves alone.
        if stats.connections.contains_key("rdma") {
            stats.rdma_pinned_bytes = Rdma::from_env().map_or(0, |rdma| rdma.pinned_bytes());
        }
    }
}

impl ServerConfig {
    /// Serves `/metrics` for Prometheus, `/health` and, in a cluster or on a follower, `/ready` over HTTP at `host:port`.
    /// Port 0 picks a free port. An address beyond loopback needs a token or `insecure`, but HTTP clients
    /// are not asked for that token. Tables are named only to the server's own user and to holders of the
    /// [metrics token](Self::metrics_token), unless the server itself is open to anyone.
    ///
    /// ```
    /// use sparsewire_server::{Server, ServerConfig};
    ///
    /// let server = Server::start(&ServerConfig::default().metrics("127.0.0.1:0"))?;
    /// println!("http://{}/metrics", server.metrics_address().unwrap());
    /// # Ok::<(), sparsewire::Error>(())
    /// ```
    pub fn metrics(mut self, address: impl Into<String>) -> Self {
        self.metrics = Some(address.into());
        self
    }

    /// A secret with which any scraper sees the tables' names, by sending `Authorization: Bearer`.
    /// It travels in clear, so it must differ from the transport's token. An empty one is none.
    pub fn metrics_token(mut self, token: impl Into<String>) -> Self {
        self.metrics_token = Some(token.into());
        self
    }
}

impl Server {
    /// Where [metrics](ServerConfig::metrics) are served, with the port that was chosen.
    pub fn metrics_address(&self) -> Option<&str> {
        self.metrics.as_ref().map(Endpoint::address)
    }
}

#[cfg(test)]
mod tests {
    use sparsewire_transport::Poller;

    use super::*;

    #[test]
    fn a_thread_that_panics_is_a_problem_at_once() {
        let config = ServerConfig::default();
        let poller = Poller::new(&config.transport).unwrap();
        let handles = [(); 2].map(|()| ThreadHandle::new(poller.handle()));
        let monitor = Monitor::new(&config, &handles);
        assert_eq!(monitor.problems(), [""; 0]);
        let [_, handle] = handles;
        let thread = std::thread::spawn(move || {
            let _alive = handle.meter.alive();
            panic!("on purpose");
        });
        thread.join().unwrap_err();
        assert_eq!(monitor.problems(), ["serving thread 1 has ended"]);
    }
}
