//! Settings of listeners, connections and pollers.

use std::{env, fmt, str::FromStr, sync::Arc, time::Duration};

use crate::backend::Backend;
use crate::{Error, ErrorKind, Result};

const BUILT_IN: [&str; 3] = ["shm", "rdma", "tcp"];
pub(crate) const MIN_RING_BYTES: usize = 4 << 10;
pub(crate) const MAX_RING_BYTES: usize = 64 << 20;

/// How a thread waits for its peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Spin {
    /// Spin for as long as spinning has lately paid, then sleep.
    #[default]
    Adaptive,
    /// Never sleep. This takes a whole core.
    Always,
    /// Sleep at once.
    Never,
}

impl FromStr for Spin {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim().to_ascii_lowercase().as_str() {
            "adaptive" => Ok(Self::Adaptive),
            "always" => Ok(Self::Always),
            "never" => Ok(Self::Never),
            _ => Err(invalid(format!(
                "unknown way to wait {text:?}: use adaptive, always or never"
            ))),
        }
    }
}

/// Settings for [`Listener`](crate::Listener), [`connect`](crate::connect) and
/// [`Poller`](crate::Poller).
///
/// ```
/// use sparsewire_transport::Config;
/// use std::time::Duration;
///
/// let config = Config::from_env()?.transports("shm,tcp")?.timeout(Duration::from_secs(5));
/// assert_eq!(config.get_timeout().as_secs(), 5);
/// # Ok::<(), sparsewire_transport::Error>(())
/// ```
#[derive(Clone)]
pub struct Config {
    /// The list, if one was given.
    chosen: Option<Vec<&'static str>>,
    registered: Vec<Arc<dyn Backend>>,
    token: Option<String>,
    pub(crate) guest_token: Option<String>,
    pub(crate) insecure: bool,
    timeout: Duration,
    spin: Spin,
    ring_bytes: usize,
    max_message_bytes: usize,
    pub(crate) max_pending_handshakes: usize,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            chosen: None,
            registered: Vec::new(),
            token: None,
            guest_token: None,
            insecure: false,
            timeout: Duration::from_secs(30),
            spin: Spin::Adaptive,
            ring_bytes: 1 << 20,
            max_message_bytes: 1 << 30,
            max_pending_handshakes: 256,
        }
    }
}

impl Config {
    /// The defaults, changed by `SPARSEWIRE_TRANSPORT`, `SPARSEWIRE_TOKEN`, `SPARSEWIRE_TIMEOUT`
    /// (seconds) and `SPARSEWIRE_SPIN`. An empty variable counts as unset. A bad `SPARSEWIRE_IB_*`
    /// variable fails here too, rather than showing later as a reason for TCP.
    pub fn from_env() -> Result<Self> {
        crate::rdma::Rdma::from_env()?;
        Self::from_vars(|name| env::var_os(name))
    }

    fn from_vars(get: impl Fn(&str) -> Option<std::ffi::OsString>) -> Result<Self> {
        type Apply = fn(Config, &str) -> Result<Config>;
        let settings: [(&str, Apply); 4] = [
            ("SPARSEWIRE_TRANSPORT", |c, text| c.transports(text)),
            ("SPARSEWIRE_TOKEN", |c, text| Ok(c.token(text))),
            (
                "SPARSEWIRE_TIMEOUT",
                |c, text| Ok(c.timeout(seconds(text)?)),
            ),
            ("SPARSEWIRE_SPIN", |c, text| Ok(c.spin(text.parse()?))),
        ];
        let mut config = Self::default();
        for (name, apply) in settings {
            if let Some(value) = get(name).filter(|value| !value.is_empty()) {
                let text = value.to_str();
                let text = text.ok_or_else(|| invalid(format!("{name} is not UTF-8")))?;
                config = apply(config, text).map_err(|error| error.context(name))?;
            }
        }
        Ok(config)
    }

    /// Sets the transports to try, as a comma-separated list; by default `shm,rdma,tcp`. The
    /// connecting side's order counts. A list of one never falls back.
    pub fn transports(mut self, list: &str) -> Result<Self> {
        let known = self.known();
        let mut chosen = Vec::new();
        for name in list.split(',').map(str::trim) {
            let Some(&name) = known.iter().find(|k| k.eq_ignore_ascii_case(name)) else {
                let known = known.join(", ");
                return Err(invalid(format!(
                    "unknown transport {name:?}: the known ones are {known}"
                )));
            };
            if !chosen.contains(&name) {
                chosen.push(name);
            }
        }
        self.chosen = Some(chosen);
        Ok(self)
    }

    /// Sets the secret that both sides must prove they know. An empty one is no token. Without
    /// one, a listener admits only its own user, and a client refuses other users' listeners on
    /// its host, except root's.
    pub fn token(mut self, token: impl Into<String>) -> Self {
        self.token = Some(token.into()).filter(|token| !token.is_empty());
        self
    }

    /// Has a listener with a token admit this second one too. What such a [guest](crate::Channel::is_guest) may do
    /// is for the program to decide.
    pub fn guest_token(mut self, token: impl Into<String>) -> Self {
        self.guest_token = Some(token.into()).filter(|token| !token.is_empty());
        self
    }

    /// Trusts anyone while there is no token: a listener may listen beyond loopback and admits
    /// every user of every host, and a client accepts any user's listener.
    pub fn insecure(mut self, insecure: bool) -> Self {
        self.insecure = insecure;
        self
    }

    /// Sets the deadline of connecting and of each blocking call; by default 30 s. A peer whose
    /// host acknowledges nothing for 3 s longer than this counts as dead.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Sets how to wait.
    pub fn spin(mut self, spin: Spin) -> Self {
        self.spin = spin;
        self
    }

    /// Sets the size of a channel's ring in each direction; by default 1 MiB. It is rounded up to a
    /// power of two from 4 KiB to 64 MiB, and the smaller of the two sides' sizes is used. A
    /// message below a quarter of the ring travels in one piece. RDMA pins its rings, and so uses at
    /// most 256 KiB unless `SPARSEWIRE_IB_RING_BYTES` is set.
    pub fn ring_bytes(mut self, bytes: usize) -> Self {
        let bytes = bytes.clamp(MIN_RING_BYTES, MAX_RING_BYTES);
        self.ring_bytes = bytes.next_power_of_two();
        self
    }

    /// Sets the size of the largest message; by default 1 GiB. The smaller of the two sides' limits
    /// is used. Memory for a message is taken only as its bytes arrive.
    pub fn max_message_bytes(mut self, bytes: usize) -> Self {
        self.max_message_bytes = bytes;
        self
    }

    /// Sets how many handshakes a listener runs at once; by default 256.
    pub fn max_pending_handshakes(mut self, count: usize) -> Self {
        self.max_pending_handshakes = count.max(1);
        self
    }

    /// Adds a backend, or replaces the one of the same name. Unless
    /// [`transports`](Self::transports) gives a list, a new name is tried before the built-in ones.
    pub fn register(mut self, backend: impl Backend) -> Self {
        self.registered.retain(|b| b.name() != backend.name());
        self.registered.push(Arc::new(backend));
        self
    }

    /// The deadline of connecting and of each blocking call.
    pub fn get_timeout(&self) -> Duration {
        self.timeout
    }

    /// The size of the largest message.
    pub fn get_max_message_bytes(&self) -> usize {
        self.max_message_bytes
    }

    /// The token, if there is one.
    pub fn get_token(&self) -> Option<&str> {
        self.token.as_deref()
    }

    /// Whether anyone is trusted while there is no token.
    pub fn get_insecure(&self) -> bool {
        self.insecure
    }

    /// How to wait.
    pub fn get_spin(&self) -> Spin {
        self.spin
    }

    /// The size of a ring, after rounding.
    pub fn get_ring_bytes(&self) -> usize {
        self.ring_bytes
    }

    /// The transports to try, in order.
    pub fn get_transports(&self) -> Vec<&'static str> {
        self.chosen.clone().unwrap_or_else(|| self.known())
    }

    fn known(&self) -> Vec<&'static str> {
        let added = self.registered.iter().map(|backend| backend.name());
        let added = added.filter(|name| !BUILT_IN.contains(name));
        added.chain(BUILT_IN).collect()
    }

    pub(crate) fn backend(&self, name: &str) -> Option<Arc<dyn Backend>> {
        let registered = self.registered.iter().find(|b| b.name() == name);
        registered.cloned().or_else(|| crate::built_in(name))
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config")
            .field("transports", &self.get_transports())
            .field("token", &self.token.as_ref().map(|_| "<hidden>"))
            .field("insecure", &self.insecure)
            .field("timeout", &self.timeout)
            .field("spin", &self.spin)
            .field("ring_bytes", &self.ring_bytes)
            .field("max_message_bytes", &self.max_message_bytes)
            .field("max_pending_handshakes", &self.max_pending_handshakes)
            .finish()
    }
}

fn seconds(text: &str) -> Result<Duration> {
    let seconds = text.trim().parse().ok().filter(|&seconds| seconds > 0.0);
    seconds
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .ok_or_else(|| invalid(format!("{text:?} is not a positive number of seconds")))
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::Config, message)
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> Result<Config> {
        Config::from_vars(|asked| (asked == name).then(|| value.into()))
    }

    #[test]
    fn variables_change_the_defaults() {
        let config = with("SPARSEWIRE_TRANSPORT", "TCP, shm,tcp").unwrap();
        assert_eq!(config.get_transports(), ["tcp", "shm"]);
        let config = with("SPARSEWIRE_TIMEOUT", "0.25").unwrap();
        assert_eq!(config.get_timeout(), Duration::from_millis(250));
        assert_eq!(with("SPARSEWIRE_SPIN", "never").unwrap().spin, Spin::Never);
        assert_eq!(with("SPARSEWIRE_TOKEN", "").unwrap().get_token(), None);
    }

    #[test]
    fn a_bad_variable_is_named() {
        for (name, value, hint) in [
            ("SPARSEWIRE_TRANSPORT", "shm,udp", "shm, rdma, tcp"),
            ("SPARSEWIRE_TIMEOUT", "-1", "seconds"),
            ("SPARSEWIRE_TIMEOUT", "inf", "seconds"),
            ("SPARSEWIRE_SPIN", "often", "adaptive"),
        ] {
            let text = with(name, value).unwrap_err().to_string();
            assert!(text.contains(name) && text.contains(hint), "{text}");
        }
    }

    #[test]
    fn debug_output_hides_the_token() {
        assert!(!format!("{:?}", Config::default().token("sesame")).contains("sesame"));
    }
}
