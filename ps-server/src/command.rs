//! Commands that a key-value store sends to its servers.

use std::sync::Arc;

use serde_json::Value;
use sparsewire::engine::{Engine, Progress, Service};
use sparsewire::kvstore::COMMAND_SERVICE;
use sparsewire::{Error, ErrorKind, Result};

use crate::ServerConfig;

struct Handler<F>(F);

impl<F: Fn(i32, &str) -> Result<String> + Send + Sync> Service for Handler<F> {
    fn call(&self, _: &Arc<Engine>, body: Value, _: &Progress) -> Result<Value> {
        let (head, body): (i32, String) = serde_json::from_value(body).map_err(|error| {
            Error::new(ErrorKind::Protocol, format!("malformed command: {error}"))
        })?;
        self.0(head, &body).map(Value::from)
    }
}

impl ServerConfig {
    /// Handles [`KvStore::send_command`](sparsewire::kvstore::KvStore::send_command). It gets the
    /// command's head and body, on a thread of its own, and the sender gets its result.
    pub fn command_handler(
        mut self,
        handler: impl Fn(i32, &str) -> Result<String> + Send + Sync + 'static,
    ) -> Self {
        self.engine
            .services
            .insert(COMMAND_SERVICE.into(), Arc::new(Handler(handler)));
        self
    }
}
