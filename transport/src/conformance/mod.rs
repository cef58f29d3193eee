//! The tests that every backend must pass, for use in the backend's own test suite.
//!
//! ```
//! use sparsewire_transport::{Config, conformance::Suite};
//!
//! let suite = Suite::new(Config::default().transports("tcp")?).max_bytes(1 << 20);
//! suite.run_case("messages_arrive_in_order");
//! # Ok::<(), sparsewire_transport::Error>(())
//! ```
//!
//! A test normally calls [`Suite::run`], with [`Suite::peer_process`] set.

mod buffers;
mod data;
mod endings;
mod polling;

use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, thread};

use crate::{Channel, Config, ErrorKind, Listener, Result, Spin, connect};

/// Tells a test that it has been started as the peer, and where to connect.
const PEER_VARIABLE: &str = "SPARSEWIRE_CONFORMANCE_PEER";

/// The ring of the cases that must fill it or go round it.
const SMALL_RING_BYTES: usize = 16 << 10;

/// How long a case waits for something that must not happen.
const BRIEFLY: Duration = Duration::from_millis(50);

macro_rules! cases {
    ($($module:ident::$case:ident,)*) => { &[$((stringify!($case), $module::$case)),*] };
}

type Case = (&'static str, fn(&Suite) -> Result<()>);

const CASES: &[Case] = cases![
    data::messages_arrive_in_order,
    data::every_size_arrives_intact,
    data::the_ring_wraps_around,
    data::a_full_ring_is_back_pressure,
    data::both_sides_send_large_messages_at_once,
    data::posts_and_reservations_keep_their_order,
    data::requests_are_served_from_a_private_copy,
    data::a_timed_out_send_leaves_no_partial_message,
    data::an_oversized_message_is_refused,
    data::sleepers_are_woken,
    data::split_halves_work_at_once,
    data::descriptors_pass_or_are_refused,
    buffers::messages_from_a_buffer_keep_their_order,
    buffers::granted_writes_precede_later_messages,
    buffers::a_revoked_grant_lets_nothing_in,
    polling::a_poller_echoes_for_many_channels,
    polling::a_poller_drains_a_backlog,
    polling::a_paused_channel_reports_only_its_end,
    polling::a_channel_works_outside_its_poller,
    endings::a_close_follows_the_last_message,
    endings::a_close_wakes_a_receiver_and_fails_a_sender,
    endings::losing_messages_is_not_a_clean_close,
    endings::a_peer_killed_mid_message_is_a_death,
];

/// The conformance suite, for the transport that a [`Config`] selects. A failing case panics.
#[derive(Clone, Debug)]
pub struct Suite {
    server: Config,
    client: Config,
    listen: String,
    max_bytes: usize,
    peer_args: Option<Vec<String>>,
}

/// Which cases ran.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// The cases that passed.
    pub passed: Vec<&'static str>,
    /// The cases that need [`Suite::peer_process`], if it was not set.
    pub skipped: Vec<&'static str>,
}

impl Suite {
    /// A suite for the first transport in `config`'s list. Falling back to another is a failure.
    /// The config's time-out bounds every wait.
    pub fn new(config: Config) -> Self {
        Self {
            server: config.clone(),
            client: config,
            listen: "127.0.0.1:0".into(),
            max_bytes: 256 << 20,
            peer_args: None,
        }
    }

    /// Gives the connecting side settings of its own, such as another device.
    pub fn client_config(mut self, config: Config) -> Self {
        self.client = config;
        self
    }

    /// Sets the address to listen on; by default `127.0.0.1:0`.
    pub fn listen(mut self, addr: impl Into<String>) -> Self {
        self.listen = addr.into();
        self
    }

    /// Sets the size of the largest message; by default 256 MiB, and at least 64 KiB. Below 16 MiB
    /// the cases also send fewer messages.
    pub fn max_bytes(mut self, bytes: usize) -> Self {
        self.max_bytes = bytes.max(64 << 10);
        self
    }

    /// Sets the arguments with which this executable reaches this suite again, such as
    /// `["--exact", "my_test", "--include-ignored"]`. One case starts it so, and kills it. In that
    /// process, [`run`](Self::run) and [`run_case`](Self::run_case) play the peer and never return.
    pub fn peer_process(mut self, args: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.peer_args = Some(args.into_iter().map(Into::into).collect());
        self
    }

    /// The names of the cases.
    pub fn cases() -> impl Iterator<Item = &'static str> {
        CASES.iter().map(|(name, _)| *name)
    }

    /// Runs every case, naming each on standard error.
    pub fn run(&self) -> Report {
        let mut report = Report::default();
        for name in Self::cases() {
            let list = if self.run_case(name) {
                &mut report.passed
            } else {
                &mut report.skipped
            };
            list.push(name);
        }
        report
    }

    /// Runs one case, and returns `false` if it had to be skipped.
    pub fn run_case(&self, name: &str) -> bool {
        if let Ok(addr) = env::var(PEER_VARIABLE) {
            let outcome = endings::play_the_victim(self, &addr);
            eprintln!("the conformance peer was not killed: {outcome:?}");
            std::process::exit(1);
        }
        let Some((_, case)) = CASES.iter().find(|(known, _)| *known == name) else {
            panic!("there is no conformance case {name:?}");
        };
        if self.peer_args.is_none() && name == "a_peer_killed_mid_message_is_a_death" {
            eprintln!(
                "{}: {name}: skipped, for want of a peer process",
                self.transport()
            );
            return false;
        }
        eprintln!("{}: {name}", self.transport());
        case(self).unwrap_or_else(|error| panic!("{name} failed: {error:?}"));
        true
    }

    fn transport(&self) -> &'static str {
        self.client.get_transports()[0]
    }

    fn timeout(&self) -> Duration {
        self.server.get_timeout()
    }

    /// `count`, or a tenth of it where the suite is to be light.
    fn scaled(&self, count: usize) -> usize {
        if self.max_bytes < 16 << 20 {
            count / 10
        } else {
            count
        }
    }

    /// The same suite with both sides' settings changed.
    fn with(&self, change: impl Fn(Config) -> Config) -> Self {
        Self {
            server: change(self.server.clone()),
            client: change(self.client.clone()),
            ..self.clone()
        }
    }

    fn small_ring(&self) -> Self {
        self.with(|config| config.ring_bytes(SMALL_RING_BYTES))
    }

    fn sleeping(&self) -> Self {
        self.with(|config| config.spin(Spin::Never))
    }

    fn bind(&self) -> Result<Listener> {
        Listener::bind(&self.listen, &self.server)
    }

    fn checked(&self, channel: Channel) -> Channel {
        assert_eq!(
            channel.transport(),
            self.transport(),
            "skipped: {:?}",
            channel.skipped()
        );
        channel
    }

    fn connect(&self, addr: &str) -> Result<Channel> {
        connect(addr, &self.client).map(|channel| self.checked(channel))
    }

    /// A client and its server.
    fn pair(&self) -> Result<(Channel, Channel)> {
        let listener = self.bind()?;
        Ok((
            self.connect(listener.local_addr())?,
            listener.accept(self.timeout())?,
        ))
    }

    fn start_peer(&self, addr: &str) -> Peer {
        let child = Command::new(env::current_exe().expect("this executable has a path"))
            .args(self.peer_args.iter().flatten())
            .env(PEER_VARIABLE, addr)
            .stdout(Stdio::null())
            .spawn();
        Peer(child.expect("the peer process starts"))
    }
}

/// A process that is killed on drop.
struct Peer(Child);

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Runs both at once, and fails if either does.
fn both<A: Send, B>(
    first: impl FnOnce() -> Result<A> + Send,
    second: impl FnOnce() -> Result<B>,
) -> Result<(A, B)> {
    thread::scope(|scope| {
        let first = scope.spawn(first);
        let second = second();
        match (
            first
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
            second,
        ) {
            (Err(first), Err(second)) => Err(second.context(format_args!("{first}; and"))),
            (first, second) => Ok((first?, second?)),
        }
    })
}

/// Words that depend on `seed` and on their place, so that no stale or shifted byte goes unseen.
fn words(seed: usize) -> impl Iterator<Item = [u8; 8]> {
    let start = (seed as u64 + 1) << 32;
    (start..).map(|place| {
        place
            .wrapping_mul(0x9e37_79b9_7f4a_7c15)
            .rotate_left(32)
            .to_le_bytes()
    })
}

fn fill(bytes: &mut [u8], seed: usize) {
    assert!(
        bytes.as_ptr().addr().is_multiple_of(8) || bytes.is_empty(),
        "a buffer is misaligned"
    );
    let (whole, rest) = bytes.as_chunks_mut();
    let mut words = words(seed);
    whole
        .iter_mut()
        .zip(&mut words)
        .for_each(|(chunk, word)| *chunk = word);
    rest.iter_mut()
        .zip(words.flatten())
        .for_each(|(byte, value)| *byte = value);
}

fn pattern(len: usize, seed: usize) -> Vec<u8> {
    let mut bytes = vec![0; len.next_multiple_of(8)];
    fill(&mut bytes, seed);
    bytes.truncate(len);
    bytes
}

#[track_caller]
fn check(message: &[u8], len: usize, seed: usize) {
    assert_eq!(message.len(), len, "message {seed} has the wrong length");
    assert!(
        message.as_ptr().addr().is_multiple_of(8),
        "message {seed} is misaligned"
    );
    let (whole, rest) = message.as_chunks();
    let mut words = words(seed);
    let is_intact = whole
        .iter()
        .zip(&mut words)
        .all(|(chunk, word)| *chunk == word)
        && rest
            .iter()
            .zip(words.flatten())
            .all(|(byte, value)| *byte == value);
    assert!(is_intact, "message {seed}, of {len} bytes, is damaged");
}

#[track_caller]
fn expect_error<T>(result: Result<T>, kind: ErrorKind) -> String {
    let Err(error) = result else {
        panic!("expected {kind:?}, but the call succeeded")
    };
    assert_eq!(error.kind(), kind, "{error}");
    error.to_string()
}

/// Posts messages of `len` bytes, seeded 0, 1, 2 and so on, until the transport has stopped taking
/// them, and returns how many there were.
fn fill_up(channel: &mut Channel, len: usize, timeout: Duration) -> Result<usize> {
    channel.set_timeout(4 * BRIEFLY);
    for count in 1..(64 << 20) / len {
        channel.post_with(len, |bytes| fill(bytes, count - 1))?;
        // A kernel that has stopped may still find room for a little, so leave a good deal over.
        if channel.backlog_bytes() > 1 << 20 {
            match channel.flush() {
                Err(error) if error.kind() == ErrorKind::TimedOut => {
                    channel.set_timeout(timeout);
                    return Ok(count);
                }
                flushed => flushed?,
            }
        }
    }
    panic!("64 MiB went to a peer that reads nothing");
}
