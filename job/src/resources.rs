//! What a server takes of its host by default: threads, memory and descriptors.

use std::fs;
use std::path::Path;

use rustix::process::{Resource, getrlimit, setrlimit};

/// Half the cores, and 8 at most.
pub fn default_threads() -> usize {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    (cores / 2).clamp(1, 8)
}

/// Raises the soft limit on descriptors to the hard one. The usual 1,024 would end at some 340
/// clients, because a connection over shared memory holds three.
pub fn raise_descriptor_limit() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    if let Err(error) = setrlimit(Resource::Nofile, limit) {
        tracing::warn!("cannot raise the limit on open files: {error}");
    }
}

/// The memory limit, from the cgroup or the machine. It leaves a fifth for rings, staging and the
/// rest of the process.
pub fn default_limit_bytes() -> u64 {
    let info = rustix::system::sysinfo();
    let machine = info.totalram.saturating_mul(info.mem_unit.into());
    let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    cgroup_limit(&membership, Path::new("/sys/fs/cgroup"))
        .map_or(machine, |limit| limit.min(machine))
        / 5
        * 4
}

/// The tightest limit on this process's cgroup and its ancestors, in version 1 or 2.
fn cgroup_limit(membership: &str, root: &Path) -> Option<u64> {
    let limit_of = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let (mount, files): (_, &[&str]) = match controllers {
            // Above `memory.high` the kernel throttles the group, and tables cannot be reclaimed.
            "" => (root.to_owned(), &["memory.max", "memory.high"]),
            _ if controllers.split(',').any(|name| name == "memory") => {
                (root.join("memory"), &["memory.limit_in_bytes"])
            }
            _ => return None,
        };
        let groups = Path::new(path.trim_start_matches('/')).ancestors();
        groups
            .flat_map(|group| files.iter().map(move |file| group.join(file)))
            .filter_map(|file| {
                fs::read_to_string(mount.join(file))
                    .ok()?
                    .trim()
                    .parse()
                    .ok()
            })
            .min()
    };
    membership.lines().filter_map(limit_of).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limit(membership: &str, files: &[(&str, &str)]) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        for (path, contents) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, contents).unwrap();
        }
        cgroup_limit(membership, root.path())
    }

    #[test]
    fn an_ancestors_limit_binds() {
        let files = [
            ("job/memory.max", "1000\n"),
            ("job/step/memory.max", "max\n"),
        ];
        assert_eq!(limit("0::/job/step\n", &files), Some(1000));
    }

    #[test]
    fn the_lower_of_high_and_max_binds() {
        for (high, max, expected) in [
            ("700", "1000", 700),
            ("max", "1000", 1000),
            ("700", "max", 700),
            ("900", "800", 800),
        ] {
            let files = [("job/memory.high", high), ("job/step/memory.max", max)];
            assert_eq!(limit("0::/job/step\n", &files), Some(expected));
        }
    }

    #[test]
    fn a_version_1_container_sees_its_limit_at_the_root() {
        let files = [("memory/memory.limit_in_bytes", "2000\n")];
        assert_eq!(
            limit("5:cpu:/x\n4:memory:/docker/abc\n", &files),
            Some(2000)
        );
    }

    #[test]
    fn no_limit_is_none() {
        assert_eq!(limit("0::/\n", &[("memory.max", "max\n")]), None);
    }
}
