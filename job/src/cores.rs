//! The cores that a launcher has left to this process.

use std::fs;

/// How to be given more.
pub const REMEDY: &str =
    "Ask for more: srun --cpus-per-task N, mpirun --bind-to none, or docker --cpus N.";

/// The cores of this process and of its host.
pub struct Cores {
    /// After affinity and the cgroup's quota.
    pub usable: usize,
    /// Those of the host.
    pub online: usize,
}

impl Cores {
    /// Asks the system.
    pub fn of_process() -> Self {
        let usable = std::thread::available_parallelism().map_or(1, usize::from);
        let list = fs::read_to_string("/sys/devices/system/cpu/online").unwrap_or_default();
        let count = |range: &str| {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            (last.parse::<usize>().ok()? + 1).checked_sub(first.parse().ok()?)
        };
        let online: usize = list.trim().split(',').filter_map(count).sum();
        Self {
            usable,
            online: online.max(usable),
        }
    }
}
