//! The way to a queue or a stage, in this process or another, and the handles that keep it open.

use std::hash::{BuildHasher, RandomState};
use std::ops::Deref;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use sparsewire_transport::fork::Origin;
use sparsewire_transport::goodbye::{self, Goodbye};

use crate::host::{Host, Service};
use crate::remote::{Greeting, Remote};
use crate::tensor::Pool;
use crate::wire::{Frame, Kind, Op};
use crate::{Config, Error, ErrorKind, Result, Tensors, lock};

pub(crate) struct Endpoint {
    pub address: Option<String>,
    /// The deadline of a request that waits for nobody but the host.
    pub timeout: Duration,
    kind: Kind,
    origin: Origin,
    route: Route,
}

enum Route {
    Hosted(Host, Mutex<Pool>),
    Remote(Box<Remote>),
}

/// Shuts its endpoint down when dropped, which ends the threads that share it.
pub(crate) struct Owner(Arc<Endpoint>);

impl Owner {
    pub fn host(
        kind: Kind,
        service: impl Service + 'static,
        listen: Option<&str>,
        config: &Config,
    ) -> Result<Self> {
        let (host, address) = Host::start(kind, service, listen, config)?;
        Ok(Self::new(
            kind,
            address,
            config,
            Route::Hosted(host, Mutex::default()),
        ))
    }

    pub fn connect(
        kind: Kind,
        address: &str,
        config: &Config,
        timeout: Duration,
    ) -> Result<(Self, Greeting)> {
        let (remote, greeting) =
            Remote::connect(kind, address, config, timeout).map_err(|error| {
                explain(error, timeout)
                    .context(format_args!("cannot reach a {} at {address}", kind.name()))
            })?;
        Ok((
            Self::new(
                kind,
                Some(address.into()),
                config,
                Route::Remote(Box::new(remote)),
            ),
            greeting,
        ))
    }

    fn new(kind: Kind, address: Option<String>, config: &Config, route: Route) -> Self {
        Self(Arc::new(Endpoint {
            address,
            timeout: config.get_timeout(),
            kind,
            origin: Origin::current(),
            route,
        }))
    }

    /// The endpoint, for a thread that must not keep it open.
    pub fn share(&self) -> Arc<Endpoint> {
        self.0.clone()
    }
}

impl Deref for Owner {
    type Target = Endpoint;

    fn deref(&self) -> &Endpoint {
        &self.0
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        if self.is_inherited() {
            // Threads that this process lacks may have been changing it.
            std::mem::forget(self.0.clone());
        }
        let is_connected = matches!(&self.route, Route::Remote(remote) if !remote.has_ended());
        if self.is_inherited() || !is_connected || std::thread::panicking() {
            return self.shut_down(std::thread::panicking().then(|| "a thread panicked".into()));
        }
        // The process may be on its way to a failing exit.
        let endpoint = self.share();
        let say = move |clean: bool| {
            endpoint.shut_down((!clean).then(|| "its process failed".into()));
            Ok(())
        };
        Goodbye::new(&[], say).postpone(goodbye::DELAY);
    }
}

impl Endpoint {
    /// Makes a request, and returns the reply even if that is a failure.
    pub fn exchange(&self, request: Frame, timeout: Duration) -> Result<Frame> {
        self.check_origin()?;
        let reply = match &self.route {
            Route::Hosted(host, _) => host.call(request, timeout),
            Route::Remote(remote) => remote.call(request, timeout),
        };
        reply.map_err(|error| self.name(error, timeout))
    }

    pub fn call(&self, request: Frame, timeout: Duration) -> Result<Frame> {
        self.exchange(request, timeout)?
            .into_result()
            .map_err(|error| self.name(error, timeout))
    }

    /// Makes a request that the host answers at once.
    pub fn ask<const N: usize>(&self, op: Op, args: [u64; N]) -> Result<[u64; 4]> {
        self.call(Frame::new(op, args), self.timeout)
            .map(|reply| reply.args)
    }

    /// A message that shares no memory with `tensors` by the time a call that sends it returns.
    pub fn detach(&self, tensors: &Tensors) -> Result<Tensors> {
        self.check_origin()?;
        match &self.route {
            Route::Hosted(_, pool) => match pool.try_lock() {
                Ok(mut pool) => tensors.copy(&mut pool),
                // Fresh memory is better than a wait for another thread's copy.
                Err(_) => tensors.copy(&mut Pool::default()),
            },
            Route::Remote(_) => Ok(tensors.clone()),
        }
    }

    /// Stops hosting, or leaves the host. A client with a `fault` is reported as dead.
    pub fn shut_down(&self, fault: Option<String>) {
        match &self.route {
            _ if self.is_inherited() => {}
            Route::Hosted(host, pool) => {
                host.shut_down();
                *lock(pool) = Pool::default();
            }
            Route::Remote(remote) => remote.shut_down(fault),
        }
    }

    pub fn is_inherited(&self) -> bool {
        self.origin.is_inherited()
    }

    pub fn check_origin(&self) -> Result<()> {
        if self.is_inherited() {
            let message =
                "this handle was made before fork and belongs to the parent: connect again";
            return Err(self.name(Error::new(ErrorKind::Forked, message), self.timeout));
        }
        Ok(())
    }

    /// Says with whom a call failed.
    pub fn name(&self, error: Error, timeout: Duration) -> Error {
        let (error, kind) = (explain(error, timeout), self.kind.name());
        match &self.address {
            Some(address) => error.context(format_args!("the {kind} at {address}")),
            None => error.context(format_args!("the {kind}")),
        }
    }
}

/// Up to here, the text of a time-out is only what was awaited.
fn explain(error: Error, timeout: Duration) -> Error {
    match error.kind() {
        ErrorKind::TimedOut => Error::new(
            error.kind(),
            format!("timed out after {timeout:?} waiting for {error}"),
        ),
        _ => error,
    }
}

/// A number that is not zero, and that no other client or host is likely to have.
pub(crate) fn unique_id() -> u64 {
    // A forked child has its parent's random keys.
    RandomState::new()
        .hash_one((std::process::id(), SystemTime::now()))
        .max(1)
}

/// Takes a peer's end for the end of its items.
pub(crate) fn unless_closed<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::Closed => Ok(None),
        result => result.map(Some),
    }
}
