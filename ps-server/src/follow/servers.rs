//! Following servers that train.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use sparsewire::follow::Follower;
use sparsewire::{Client, ClientConfig, Error, Result};
use sparsewire_engine::Mirror;
use sparsewire_transport::Config;

use super::Feed;

/// From one request for changes to the next. A row that changes often within it is sent once.
const PERIOD: Duration = Duration::from_millis(200);

pub(super) struct FromServers {
    config: ClientConfig,
    client: Option<Client>,
    follower: Follower,
}

impl FromServers {
    pub fn new(
        list: &[String],
        transport: &Config,
        mirror: Mirror,
        stop: &Arc<AtomicBool>,
    ) -> Self {
        let stop = stop.clone();
        let config = ClientConfig::default()
            .servers(list)
            .transport(transport.clone())
            .interrupt(move || stop.load(SeqCst));
        Self {
            config,
            client: None,
            follower: Follower::new(mirror),
        }
    }
}

impl Feed for FromServers {
    fn step(&mut self) -> Result<(Duration, Option<Error>)> {
        let start = Instant::now();
        // After a failure it connects anew, for the servers may have been restarted.
        let client = match self.client.take() {
            Some(client) => client,
            None => Follower::connect(&self.config)?,
        };
        let step = self.follower.step(&client)?;
        self.client = Some(client);
        let pause = match step.lacks_more {
            true => Duration::ZERO,
            false => PERIOD.saturating_sub(start.elapsed()),
        };
        Ok((pause, step.failure))
    }

    fn as_of(&self) -> Option<Instant> {
        self.follower.as_of()
    }
}
