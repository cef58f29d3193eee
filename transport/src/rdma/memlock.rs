//! The limit on pinned memory, which the kernel applies to each process without `CAP_IPC_LOCK`.

use std::io;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::flow::MAX_DEPTH;

/// What the provider may pin for one link, by the sizes of mlx5.
///
/// A send slot has room for the largest kind of request and the inline bytes, which is 448 bytes, and
/// the queue is rounded up to a power of two. A receive takes 16 bytes and a completion 64, of which a
/// poller has up to twice what it needs. Doorbell records share pages, but the first link pays for one.
pub(super) fn queue_bytes() -> usize {
    let depth = MAX_DEPTH as usize;
    let queue_pair = (depth * 448).next_power_of_two() + depth * 16;
    let completions = 2 * depth * 64;
    whole_pages(queue_pair) + 2 * whole_pages(completions) + whole_pages(1)
}

/// What to allow for one link, with its queues.
pub(super) fn channel_bytes(ring_bytes: usize) -> usize {
    2 * whole_pages(ring_bytes) + queue_bytes()
}

fn whole_pages(bytes: usize) -> usize {
    bytes.next_multiple_of(rustix::param::page_size())
}

/// The soft and the hard limit. `None` is unlimited.
pub(super) fn limits() -> (Option<u64>, Option<u64>) {
    let limit = getrlimit(Resource::Memlock);
    (limit.current, limit.maximum)
}

/// Raises the soft limit to the hard one.
pub(super) fn raise() {
    let (soft, hard) = limits();
    if soft != hard
        && let Err(error) = setrlimit(
            Resource::Memlock,
            Rlimit {
                current: hard,
                maximum: hard,
            },
        )
    {
        tracing::debug!("cannot raise the memlock limit: {error}");
    }
}

/// Whether the limit can be why a verbs call failed.
pub(super) fn may_have_caused(error: &io::Error) -> bool {
    use io::ErrorKind::{OutOfMemory, PermissionDenied, WouldBlock};
    limits().0.is_some() && matches!(error.kind(), OutOfMemory | PermissionDenied | WouldBlock)
}

/// The limit, the need and the remedy, for a failure to pin `more_bytes` for `purpose`.
pub(super) fn explain(
    error: &io::Error,
    more_bytes: usize,
    locked_bytes: usize,
    purpose: &str,
    alternative: &str,
) -> String {
    format!(
        "cannot pin {} for {purpose} ({error}): the memlock limit is {}, and this process needs at \
         least {}. Raise it with `ulimit -l` (Docker: --ulimit memlock=-1), or {alternative}",
        size(more_bytes as u64),
        limits().0.map_or("not set".into(), size),
        size((locked_bytes + more_bytes) as u64),
    )
}

fn size(bytes: u64) -> String {
    match bytes.div_ceil(1 << 10) {
        kib if kib > 0 && kib % 1024 == 0 => format!("{} MiB", kib / 1024),
        kib => format!("{kib} KiB"),
    }
}
