//! The cores that a launcher has left to this process.

use std::collections::BTreeSet;
use std::fs;

/// How to be given more.
pub const REMEDY: &str =
    "Ask for more: srun --cpus-per-task N, mpirun --bind-to none, or docker --cpus N.";

/// The numbers in one of the kernel's lists, such as `0-3,8`.
pub(crate) fn parse_list(list: &str) -> BTreeSet<usize> {
    let numbers = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(first.parse::<u16>().ok()?..=last.parse().ok()?)
    };
    let ranges = list.trim().split(',').filter_map(numbers);
    ranges.flatten().map(usize::from).collect()
}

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
        let online = parse_list(&list).len();
        Self {
            usable,
            online: online.max(usable),
        }
    }
}
