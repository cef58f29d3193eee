//! The raw transport: listeners and channels.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard, RwLock};
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use sparsewire_transport::fork::Origin;
use sparsewire_transport::{self as transport, ErrorKind};

use crate::array::Input;
use crate::error::{Failure, Result, check_origin};
use crate::{lifetime, settings, wait};

/// The longest that a waiting thread keeps a channel from the others.
const TURN: Duration = Duration::from_millis(10);
/// How long a channel that was never closed may hold up the exit.
const PARTING_LIMIT: Duration = Duration::from_secs(2);

/// A wait's value, or `None` if its slice of time ran out.
fn unless_timed_out<T>(result: transport::Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::TimedOut => Ok(None),
        result => Ok(Some(result?)),
    }
}

fn limit(timeout: Option<f64>, default: Duration) -> Result<Duration> {
    timeout.map_or(Ok(default), |seconds| wait::seconds("timeout", seconds))
}

/// Connects to a `Listener` at `host:port` or `unix:PATH`, by the first transport that works.
///
/// `timeout` is the deadline of the handshake and of the channel's waits, in seconds.
#[pyfunction]
#[pyo3(signature = (address, *, transport=None, token=None, timeout=None))]
pub fn connect_channel<'py>(
    py: Python<'py>,
    address: String,
    transport: Option<&Bound<'py, PyAny>>,
    token: Option<String>,
    timeout: Option<f64>,
) -> Result<Bound<'py, Channel>> {
    let config = settings::transport_config(transport, token, timeout)?;
    let timeout = config.get_timeout();
    let channel = wait::on_thread(py, move || transport::connect(&address, &config), drop)??;
    Channel::wrap(py, channel, timeout)
}

/// Accepts channels at `host:port` or `unix:PATH`. Port 0 picks a free port.
///
/// Other users and hosts need a `token`, or `insecure=True`. It is a context manager.
#[pyclass(frozen, weakref, module = "sparsewire.transport")]
pub struct Listener {
    inner: Arc<RwLock<Option<transport::Listener>>>,
    /// The address that peers connect to.
    #[pyo3(get)]
    address: String,
    timeout: Duration,
    origin: Origin,
}

#[pymethods]
impl Listener {
    #[new]
    #[pyo3(signature = (address="127.0.0.1:0", *, transport=None, token=None, insecure=false, timeout=None))]
    fn new<'py>(
        py: Python<'py>,
        address: &str,
        transport: Option<&Bound<'py, PyAny>>,
        token: Option<String>,
        insecure: bool,
        timeout: Option<f64>,
    ) -> Result<Bound<'py, Self>> {
        let config = settings::transport_config(transport, token, timeout)?.insecure(insecure);
        let listener = py.detach(|| transport::Listener::bind(address, &config))?;
        let this = Self {
            address: listener.local_addr().to_owned(),
            inner: Arc::new(RwLock::new(Some(listener))),
            timeout: config.get_timeout(),
            origin: Origin::current(),
        };
        let (theirs, this) = (this.inner.clone(), Bound::new(py, this)?);
        lifetime::watch(&this, move |_| {
            drop(theirs.write().take());
            Ok(())
        })?;
        Ok(this)
    }

    /// Waits for a peer, for `timeout` seconds or by default the listener's own.
    #[pyo3(signature = (timeout=None))]
    fn accept<'py>(&self, py: Python<'py>, timeout: Option<f64>) -> Result<Bound<'py, Channel>> {
        check_origin(self.origin, "listener")?;
        let limit = limit(timeout, self.timeout)?;
        let accepted = wait::in_slices(py, Some(limit), |slice| match &*self.inner.read() {
            Some(listener) => unless_timed_out(listener.accept(slice)),
            None => Err(Failure::closed("listener")),
        })?;
        let message = || format!("no one connected to {} in {limit:?}", self.address);
        let channel = accepted.ok_or_else(|| Failure::new("TimedOutError", message()))?;
        Channel::wrap(py, channel, self.timeout)
    }

    /// Stops listening. Channels that were accepted stay open.
    fn close(&self, py: Python<'_>) {
        if !self.origin.is_inherited() {
            py.detach(|| drop(self.inner.write().take()));
        }
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyAny>) {
        self.close(py);
    }

    fn __repr__(&self) -> String {
        format!("Listener({:?})", self.address)
    }
}

type Slot = Arc<Mutex<Option<transport::Channel>>>;

/// Messages to and from one peer: whole, once and in order. It is a context manager.
///
/// After the peer's `close()` and its last message, calls raise `ClosedError`; after its death,
/// `DisconnectedError`. Threads may share a channel, and take turns of up to 10 ms.
#[pyclass(frozen, weakref, module = "sparsewire.transport")]
pub struct Channel {
    slot: Slot,
    origin: Origin,
    timeout: Duration,
    /// The transport that was chosen: "shm", "rdma" or "tcp".
    #[pyo3(get)]
    transport: String,
    /// The peer's address.
    #[pyo3(get)]
    peer: String,
    /// Each transport that was passed over, with the reason.
    #[pyo3(get)]
    skipped: Vec<String>,
}

/// Closes cleanly, or else in the way that a peer sees as a death.
fn end(slot: &Slot, clean: bool, timeout: Duration) -> Result<()> {
    let Some(mut channel) = slot.lock().take() else {
        return Ok(());
    };
    if clean {
        channel.set_timeout(timeout);
        return Ok(channel.close()?);
    }
    // A channel says no goodbye while its thread unwinds. This way to unwind prints nothing.
    let abort = std::panic::AssertUnwindSafe(move || {
        let _channel = channel;
        std::panic::resume_unwind(Box::new(()))
    });
    let _: std::thread::Result<()> = std::panic::catch_unwind(abort);
    Ok(())
}

impl Channel {
    fn wrap(
        py: Python<'_>,
        channel: transport::Channel,
        timeout: Duration,
    ) -> Result<Bound<'_, Self>> {
        let this = Self {
            timeout,
            transport: channel.transport().to_owned(),
            peer: channel.peer().to_owned(),
            skipped: channel.skipped().iter().map(ToString::to_string).collect(),
            slot: Arc::new(Mutex::new(Some(channel))),
            origin: Origin::current(),
        };
        let (slot, this) = (this.slot.clone(), Bound::new(py, this)?);
        lifetime::watch_connection(&this, move |clean| {
            // No one is left to hear that the peer went first.
            _ = end(&slot, clean, timeout.min(PARTING_LIMIT));
        })?;
        Ok(this)
    }

    /// Repeats `attempt`, letting other threads in between, until it gives a value.
    fn take_turns<T: Send>(
        &self,
        py: Python<'_>,
        limit: Duration,
        mut attempt: impl FnMut(&mut transport::Channel, Duration) -> Result<Option<T>> + Send,
    ) -> Result<Option<T>> {
        check_origin(self.origin, "channel")?;
        wait::in_slices(py, Some(limit), |slice| {
            let mut guard = self.slot.lock();
            let channel = guard.as_mut().ok_or_else(|| Failure::closed("channel"))?;
            let result = attempt(channel, slice.min(TURN));
            MutexGuard::unlock_fair(guard);
            result
        })
    }

    fn receive(&self, py: Python<'_>, limit: Duration) -> Result<Option<Py<PyBytes>>> {
        self.take_turns(py, limit, |channel, turn| {
            let message = unless_timed_out(channel.recv_timeout(Some(turn)))?;
            // No thread waits for the channel with the GIL, so it can be taken here.
            let copy = |bytes: &[u8]| Python::try_attach(|py| PyBytes::new(py, bytes).unbind());
            Ok(message.and_then(|message| copy(&message)))
        })
    }

    fn timed_out(&self, what: &str, limit: Duration) -> Failure {
        Failure::new(
            "TimedOutError",
            format!("{} {what} in {limit:?}", self.peer),
        )
    }
}

#[pymethods]
impl Channel {
    /// Sends anything bytes-like, such as an array. It waits while the peer has no room.
    ///
    /// A message whose send times out or is interrupted arrives whole or not at all.
    #[pyo3(signature = (data, timeout=None))]
    fn send(&self, py: Python<'_>, data: &Bound<'_, PyAny>, timeout: Option<f64>) -> Result<()> {
        let (limit, array) = (limit(timeout, self.timeout)?, std::cell::OnceCell::new());
        let mut unsent = Some(match data.cast::<PyBytes>() {
            Ok(bytes) => bytes.as_bytes(),
            Err(_) => {
                let input = Input::<u8>::new(data, "data")?;
                array.get_or_init(|| input).values()
            }
        });
        let sent = self.take_turns(py, limit, |channel, turn| {
            // Posting only behind an empty backlog bounds it to one message.
            loop {
                if channel.backlog_bytes() > 0 {
                    channel.set_timeout(turn);
                    if unless_timed_out(channel.flush())?.is_none() {
                        return Ok(None);
                    }
                }
                match unsent.take() {
                    Some(bytes) => channel.post(&[bytes])?,
                    None => return Ok(Some(())),
                }
            }
        })?;
        sent.ok_or_else(|| self.timed_out("did not take the message", limit))
    }

    /// Waits for a message, for `timeout` seconds or by default the channel's own. `math.inf` waits
    /// for ever, and the peer's death still ends that.
    #[pyo3(signature = (timeout=None))]
    fn recv(&self, py: Python<'_>, timeout: Option<f64>) -> Result<Py<PyBytes>> {
        let limit = limit(timeout, self.timeout)?;
        self.receive(py, limit)?
            .ok_or_else(|| self.timed_out("sent nothing", limit))
    }

    /// A message that has arrived, or None.
    fn try_recv(&self, py: Python<'_>) -> Result<Option<Py<PyBytes>>> {
        self.receive(py, Duration::ZERO)
    }

    /// Waits until all that was sent is sure to arrive, and closes. Closing again does nothing.
    fn close(&self, py: Python<'_>) -> Result<()> {
        if self.origin.is_inherited() {
            return Ok(());
        }
        let (slot, timeout) = (self.slot.clone(), self.timeout);
        wait::on_thread(py, move || end(&slot, true, timeout), drop)?
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (_kind, exception, _traceback, /))]
    fn __exit__(
        &self,
        _kind: &Bound<'_, PyAny>,
        exception: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) -> Result<()> {
        if self.origin.is_inherited() || lifetime::is_clean(exception)? {
            return self.close(exception.py());
        }
        exception
            .py()
            .detach(|| end(&self.slot, false, self.timeout))
    }

    fn __repr__(&self) -> String {
        format!("Channel({:?}, transport={:?})", self.peer, self.transport)
    }
}
