//! The limit on pinned memory, which the kernel applies to each process without `CAP_IPC_LOCK`.

use std::io;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// A generous figure for the queues that a provider pins for one link, beside the rings.
pub(super) const QUEUE_BYTES: usize = 72 << 10;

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
    pinned_bytes: usize,
    purpose: &str,
    alternative: &str,
) -> String {
    format!(
        "cannot pin {} for {purpose} ({error}): the memlock limit is {}, and this process needs at \
         least {}. Raise it with `ulimit -l` (Docker: --ulimit memlock=-1), or {alternative}",
        size(more_bytes as u64),
        limits().0.map_or("not set".into(), size),
        size((pinned_bytes + more_bytes) as u64),
    )
}

fn size(bytes: u64) -> String {
    match bytes.div_ceil(1 << 10) {
        kib if kib > 0 && kib % 1024 == 0 => format!("{} MiB", kib / 1024),
        kib => format!("{kib} KiB"),
    }
}
