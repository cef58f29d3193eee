//! Serving what was trained: followers, versions and read-only access.

mod access;
mod directory;
mod followers;
mod versions;

use std::time::{Duration, Instant};

use sparsewire::{Client, FollowerStats};

pub use self::access::assert_read_only;
use crate::churn::{contents, difference};
use crate::support::{Cluster, eventually};

pub fn follower_of(transport: &str, source: &str, args: &[&str]) -> Cluster {
    Cluster::with_args(transport, 1, &[&["--follow", source], args].concat())
}

pub fn progress(follower: &Client) -> FollowerStats {
    follower.server_stats().unwrap().remove(0).follower.unwrap()
}

/// Waits until the follower claims to have all that has been acknowledged by now.
#[track_caller]
pub fn await_catching_up(follower: &Client) {
    let now = Instant::now();
    eventually(|| {
        let elapsed = now.elapsed();
        let lag = progress(follower)
            .lag_ms
            .map(|ms| Duration::from_millis(ms + 1));
        lag.is_some_and(|lag| lag < elapsed)
    });
}

/// Checks the claim.
#[track_caller]
pub fn assert_catches_up(follower: &Client, source: &Client) {
    await_catching_up(follower);
    let [got, expected] = [follower, source].map(|it| contents(it, false));
    assert_eq!(difference(&got, &expected), None);
    assert_eq!(follower.step().unwrap(), source.step().unwrap());
}
