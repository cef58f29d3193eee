//! Goodbyes that depend on how the process ends.
//!
//! A handle is dropped alike by a program that has done its work and by one that is on its way to
//! a failing exit. Its peers must tell the two apart, so its [`Goodbye`] is postponed: it is said
//! when the process exits with status 0, or has gone on for [`DELAY`]. Any other status is a death.
//!
//! A forked child starts with no goodbyes. Each is said once, and whoever needs it said waits for a
//! thread that is already saying it.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use crate::fork::{self, Origin};
use crate::lock::Mutex;

/// Time enough for a failing program to get from dropping a handle to its exit.
pub const DELAY: Duration = Duration::from_secs(1);
/// How often the timer looks for goodbyes that are due.
const TICK: Duration = Duration::from_millis(50);
/// Each delayed goodbye keeps a connection open, so beyond this many the oldest is said at once.
const MAX_DELAYED: usize = 64;

type Say = Box<dyn FnOnce(bool) -> Result<(), String> + Send>;

/// The end of one connection. Until it is said or postponed, only the exit says it.
#[derive(Clone, Copy, Debug)]
pub struct Goodbye(u64);

#[derive(Clone, Copy, PartialEq)]
enum Due {
    /// Its handle is in use.
    NotYet,
    At(Instant),
    AtExit,
}

struct Entry {
    due: Due,
    servers: Vec<String>,
    /// Locked while it is said.
    say: Arc<Mutex<Option<Say>>>,
}

struct Registry {
    origin: Origin,
    entries: BTreeMap<u64, Entry>,
    registered: u64,
    has_timer: bool,
    is_exiting: bool,
}

impl Goodbye {
    /// Registers `say`, whose argument is false if the process has failed. Its error is logged.
    /// `servers` are the addresses by which [`hasten_for`] finds it.
    pub fn new(
        servers: &[String],
        say: impl FnOnce(bool) -> Result<(), String> + Send + 'static,
    ) -> Self {
        install_exit_handler();
        let entry = Entry {
            due: Due::NotYet,
            servers: servers.to_vec(),
            say: Arc::new(Mutex::new(Some(Box::new(say) as Say))),
        };
        with_registry(|registry| {
            registry.registered += 1;
            registry.entries.insert(registry.registered, entry);
            Self(registry.registered)
        })
    }

    /// Says it now.
    pub fn say(self, clean: bool) {
        let find = |registry: &mut Registry| Some(registry.entries.get(&self.0)?.say.clone());
        let Some(say) = with_registry(find) else {
            return;
        };
        let mut say = say.lock();
        if let Some(Err(error)) = say.take().map(|say| say(clean)) {
            tracing::warn!("while closing: {error}");
        }
        with_registry(|registry| registry.entries.remove(&self.0));
    }

    /// Says it after `delay`, unless the process exits first.
    pub fn postpone(self, delay: Duration) {
        self.set(Due::At(Instant::now() + delay));
        if !with_registry(|registry| std::mem::replace(&mut registry.has_timer, true)) {
            let timer = thread::Builder::new().name("sw-goodbye".into());
            if timer.spawn(say_when_due).is_err() {
                with_registry(|registry| registry.has_timer = false);
                return self.say(true);
            }
        }
        let delayed = select(|entry| matches!(entry.due, Due::At(_)));
        for goodbye in delayed.into_iter().skip(MAX_DELAYED) {
            goodbye.say(true);
        }
    }

    /// Postpones it for as long as the exit takes, which is known to have begun.
    pub fn postpone_to_exit(self) {
        self.set(Due::AtExit);
    }

    fn set(self, due: Due) {
        with_registry(|registry| {
            if let Some(entry) = registry.entries.get_mut(&self.0) {
                entry.due = due;
            }
        });
    }
}

impl Entry {
    /// A server has many names, but one port.
    fn is_for(&self, server: &str) -> bool {
        let has_its_port = |other: &String| other.rsplit(':').next() == server.rsplit(':').next();
        self.servers.iter().any(has_its_port)
    }
}

/// Whether a goodbye is still to be said to `server`.
pub fn is_owed_to(server: &str) -> bool {
    !select(|entry| entry.is_for(server)).is_empty()
}

/// Says the postponed goodbyes to `server` now.
pub fn hasten_for(server: &str) {
    for goodbye in select(|entry| entry.due != Due::NotYet && entry.is_for(server)) {
        goodbye.say(true);
    }
}

/// Says all postponed goodbyes now.
pub fn hasten_all() {
    for goodbye in select(|entry| entry.due != Due::NotYet) {
        goodbye.say(true);
    }
}

/// Says every goodbye now, postponed or not, as the exit does.
pub fn say_all(clean: bool) {
    for goodbye in select(|_| true) {
        goodbye.say(clean);
    }
}

/// Tells that the exit has begun. However long it takes, no goodbye falls due before it.
pub fn begin_exit() {
    with_registry(|registry| registry.is_exiting = true);
}

/// Tells that the exit may wait for a peer, so goodbyes wait for it no longer than [`DELAY`].
pub fn limit_wait_for_exit() {
    for goodbye in select(|entry| entry.due == Due::AtExit) {
        goodbye.postpone(DELAY);
    }
}

/// The latest comes first, so that a client goes before a server of the same process.
fn select(is_wanted: impl Fn(&Entry) -> bool) -> Vec<Goodbye> {
    with_registry(|registry| {
        let latest_first = registry.entries.iter().rev();
        let wanted = latest_first.filter(|(_, entry)| is_wanted(entry));
        wanted.map(|(&number, _)| Goodbye(number)).collect()
    })
}

fn say_when_due() {
    let is_needed = |registry: &mut Registry| {
        let is_delayed = |entry: &Entry| matches!(entry.due, Due::At(_));
        registry.has_timer = !registry.is_exiting && registry.entries.values().any(is_delayed);
        registry.has_timer
    };
    while with_registry(is_needed) {
        let now = Instant::now();
        match select(|entry| matches!(entry.due, Due::At(due) if due <= now)).first() {
            Some(goodbye) => goodbye.say(true),
            None => thread::sleep(TICK),
        }
    }
}

/// `work` runs with `fork` held off, so it must neither block nor drop a connection.
fn with_registry<T>(work: impl FnOnce(&mut Registry) -> T) -> T {
    static REGISTRY: Mutex<Option<Registry>> = Mutex::new(None);
    let origin = Origin::current();
    fork::held_off(|| {
        let mut slot = REGISTRY.lock();
        // The parent's connections are not a child's to end, or even to drop.
        let inherited = slot.take_if(|registry| registry.origin != origin);
        let registered = inherited.as_ref().map_or(0, |parents| parents.registered);
        std::mem::forget(inherited);
        work(slot.get_or_insert_with(|| Registry {
            origin,
            entries: BTreeMap::new(),
            registered,
            has_timer: false,
            is_exiting: false,
        }))
    })
}

extern "C" fn at_exit(status: c_int, _: *mut c_void) {
    begin_exit();
    if select(|_| true).is_empty() {
        return;
    }
    // This thread's thread-locals have been destroyed.
    let thread = thread::Builder::new().name("sw-goodbye".into());
    if let Ok(thread) = thread.spawn(move || say_all(status == 0)) {
        _ = thread.join();
    }
}

fn install_exit_handler() {
    #[cfg(target_env = "gnu")]
    extern "C" fn install() {
        unsafe extern "C" {
            fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
        }
        // SAFETY: this is glibc's signature, and the handler ignores its argument.
        unsafe { on_exit(at_exit, std::ptr::null_mut()) };
    }
    // Other C libraries do not tell the status.
    #[cfg(not(target_env = "gnu"))]
    extern "C" fn install() {
        extern "C" fn handler() {
            at_exit(0, std::ptr::null_mut());
        }
        // SAFETY: the handler is an ordinary function.
        unsafe { libc::atexit(handler) };
    }
    static mut ONCE: libc::pthread_once_t = libc::PTHREAD_ONCE_INIT;
    // SAFETY: only `pthread_once` ever touches `ONCE`.
    unsafe { libc::pthread_once(&raw mut ONCE, install) };
}
