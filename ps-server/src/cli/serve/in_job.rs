//! A job's server, with the restore and the saves that its options ask for.

use std::io::Write;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use sparsewire::{Error, ErrorKind, Result};
use sparsewire_job::deadline::Interrupt;
use sparsewire_job::role;

use super::autosave::AutoSave;
use crate::{Server, ServerConfig};

pub(crate) struct JobServer {
    periodic: Option<Periodic>,
    server: Arc<Server>,
    config: ServerConfig,
    autosave: AutoSave,
}

/// The thread of `--save-every`. Dropping this waits for a save that has begun.
struct Periodic(Option<(Sender<()>, JoinHandle<()>)>);

impl Drop for Periodic {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            _ = thread.join();
        }
    }
}

fn failure(error: impl Into<anyhow::Error>) -> Error {
    Error::new(ErrorKind::Other, format!("{:#}", error.into()))
}

impl JobServer {
    pub fn new(server: Server, config: ServerConfig, autosave: AutoSave) -> Self {
        if let Some(address) = server.metrics_address() {
            // A launcher has taken stdout.
            _ = std::io::stderr().write_all(format!("metrics on {address}\n").as_bytes());
        }
        Self {
            periodic: None,
            server: Arc::new(server),
            config,
            autosave,
        }
    }

    /// Ends the periodic saves.
    pub fn into_server(self) -> Server {
        drop(self.periodic);
        Arc::into_inner(self.server).expect("the only other holder has ended")
    }
}

impl role::Server for JobServer {
    fn address(&self) -> &str {
        self.server.address()
    }

    fn wait_for_workers(&self, timeout: Duration) -> Result<bool> {
        self.server.wait_for_workers(timeout)
    }

    fn grace(&self) -> Duration {
        self.server.engine_config.grace
    }

    fn lead(&mut self, servers: Vec<String>, interrupt: Option<Interrupt>) -> Result<()> {
        let mut servers = servers.into_iter();
        self.autosave.first = servers.next();
        self.autosave.peers = servers.collect();
        let is_stopped = move || interrupt.as_ref().is_some_and(|check| check());
        let restored = self
            .autosave
            .restore_running(&self.server, &self.config, is_stopped);
        restored.map_err(|error| failure(error.context("cannot restore")))
    }

    fn begin(&mut self, first: &str) -> Result<()> {
        self.autosave.first = Some(first.to_owned());
        let Some(interval) = self.autosave.save_every else {
            return Ok(());
        };
        let (server, config, autosave) = (
            self.server.clone(),
            self.config.clone(),
            self.autosave.clone(),
        );
        let (stop, stopped) = mpsc::channel();
        let save = move || {
            while stopped.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
                autosave.save_now(&server, &config);
            }
        };
        let thread = thread::Builder::new()
            .name("sw-autosave".into())
            .spawn(save);
        self.periodic = Some(Periodic(Some((stop, thread.map_err(failure)?))));
        Ok(())
    }

    fn saves_on_exit(&self) -> bool {
        self.autosave.save_on_exit
    }

    fn finish(mut self: Box<Self>) -> Result<()> {
        self.periodic = None;
        self.autosave
            .finish(&self.server, &self.config)
            .map_err(failure)
    }
}
