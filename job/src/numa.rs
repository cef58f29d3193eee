//! Puts a server's process on the NUMA nodes of its RDMA cards.
//!
//! Only the affinity is set. The kernel's default policy takes memory from the node that a thread
//! runs on, and from any other when that is full, so no allocation fails because of this.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use rustix::thread::{CpuSet, sched_setaffinity};

use crate::cores::parse_list;
use crate::pods::Claim;

/// One for the thread, and one for a worker, a save or the other half of the core.
const CORES_PER_THREAD: usize = 2;

/// One of the servers that a launcher starts on a host.
#[derive(Clone, Copy, Debug)]
pub struct Share {
    /// Its number among them.
    pub index: usize,
    /// How many they are.
    pub servers: usize,
}

impl Share {
    /// A server that knows of no other.
    pub const WHOLE: Self = Self {
        index: 0,
        servers: 1,
    };
}

/// A host's nodes, as the calling thread may use them.
#[derive(Debug)]
pub struct Topology {
    root: PathBuf,
    /// Those that have both cores and memory.
    nodes: BTreeSet<usize>,
}

/// The cores that a server runs on. While this is kept, other servers of the host count it.
#[derive(Debug)]
pub struct Placement {
    cores: BTreeSet<usize>,
    _claims: Vec<Claim>,
}

impl Topology {
    /// Reads `sys` and `proc` under `root`. There is none if the host has one node, or if someone has
    /// already chosen the thread's cores, its nodes or its memory policy.
    pub fn read(root: &Path) -> Option<Self> {
        let text = |path: &str| fs::read_to_string(root.join(path)).ok();
        let with_memory = parse_list(&text("sys/devices/system/node/has_memory")?);
        let nodes = &parse_list(&text("sys/devices/system/node/has_cpu")?) & &with_memory;
        if nodes.len() < 2 {
            return None;
        }
        let status = text("proc/thread-self/status")?;
        let allowed = |name| {
            status
                .lines()
                .find_map(|it| it.strip_prefix(name))
                .map(parse_list)
        };
        let online = parse_list(&text("sys/devices/system/cpu/online")?);
        // A mapping with no policy of its own shows the thread's.
        let maps = BufReader::new(File::open(root.join("proc/thread-self/numa_maps")).ok()?);
        let is_free = allowed("Cpus_allowed_list:")?.is_superset(&online)
            && allowed("Mems_allowed_list:")?.is_superset(&nodes)
            && maps.lines().next()?.ok()?.split(' ').nth(1) == Some("default");
        is_free.then(|| Self {
            root: root.to_owned(),
            nodes,
        })
    }

    /// Where a server with so many `threads` should run, given the nodes of its cards. It stays free if
    /// cards are everywhere, or if their nodes have too few cores left.
    pub fn place(
        &self,
        cards: &BTreeSet<usize>,
        threads: usize,
        share: Share,
    ) -> Option<Placement> {
        let mut near = Vec::from_iter(cards & &self.nodes);
        if !near.is_empty() && share.servers >= near.len() {
            near = vec![near[share.index % near.len()]];
        }
        if near.is_empty() || near.len() == self.nodes.len() {
            return None;
        }
        let mut cores = BTreeSet::new();
        for node in near {
            let list = self
                .root
                .join(format!("sys/devices/system/node/node{node}/cpulist"));
            cores.extend(parse_list(&fs::read_to_string(list).ok()?));
        }
        let needed = threads.saturating_mul(CORES_PER_THREAD);
        let claim = |core| Claim::take(&format!("core {core} of {:?}", self.root));
        let claims = Vec::from_iter(cores.iter().filter_map(claim).take(needed));
        let fits = claims.len() == needed && cores.last().is_some_and(|&it| it < CpuSet::MAX_CPU);
        fits.then_some(Placement {
            cores,
            _claims: claims,
        })
    }
}

impl Placement {
    /// Moves the calling thread there, and so all threads that it starts from now on.
    pub fn enter(&self) {
        let mut set = CpuSet::new();
        self.cores.iter().for_each(|&core| set.set(core));
        match sched_setaffinity(None, &set) {
            Ok(()) => tracing::info!("serving near the RDMA cards, on cores {:?}", self.cores),
            Err(error) => tracing::warn!("cannot move to the RDMA cards' NUMA node: {error}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STATUS: &str = "proc/thread-self/status";
    const MAPS: &str = "proc/thread-self/numa_maps";

    /// Three nodes of eight cores and one with no memory, but for `changes`.
    fn host(changes: &[(&str, &str)]) -> (tempfile::TempDir, Option<Topology>) {
        let root = tempfile::tempdir().unwrap();
        let files = [
            ("sys/devices/system/cpu/online", "0-31\n"),
            ("sys/devices/system/node/has_cpu", "0-3\n"),
            ("sys/devices/system/node/has_memory", "0-2\n"),
            ("sys/devices/system/node/node0/cpulist", "0-3,16-19\n"),
            ("sys/devices/system/node/node1/cpulist", "4-7,20-23\n"),
            ("sys/devices/system/node/node2/cpulist", "8-11,24-27\n"),
            ("sys/devices/system/node/node3/cpulist", "12-15,28-31\n"),
            (
                STATUS,
                "Cpus_allowed_list:\t0-63\nMems_allowed_list:\t0-2\n",
            ),
            (MAPS, "5581e000 default file=/bin/x mapped=2 N0=2\n"),
        ];
        for (path, contents) in files.iter().chain(changes) {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, contents).unwrap();
        }
        let topology = Topology::read(root.path());
        (root, topology)
    }

    #[test]
    fn a_server_gets_the_cores_of_its_cards_nodes() {
        let (_root, topology) = host(&[]);
        let topology = topology.unwrap();
        for (cards, index, servers, expected) in [
            ("1", 0, 1, Some("4-7,20-23")),
            ("0,2", 0, 1, Some("0-3,8-11,16-19,24-27")),
            ("0,2", 1, 2, Some("8-11,24-27")),
            ("0-2", 3, 4, Some("0-3,16-19")),
            ("0-2", 0, 1, None),
            ("3", 0, 1, None),
            ("", 0, 1, None),
        ] {
            let placement = topology.place(&parse_list(cards), 2, Share { index, servers });
            assert_eq!(
                placement.map(|it| it.cores),
                expected.map(parse_list),
                "{cards}"
            );
        }
    }

    #[test]
    fn servers_that_would_crowd_a_node_stay_free() {
        let (_root, topology) = host(&[]);
        let topology = topology.unwrap();
        let place = |threads| topology.place(&[1].into(), threads, Share::WHOLE);
        assert!(place(5).is_none());
        let first = place(3).unwrap();
        assert!(place(2).is_none() && place(1).is_some());
        drop(first);
        assert!(place(4).is_some());
    }

    #[test]
    fn what_the_user_has_chosen_is_left_alone() {
        for change in [
            (
                STATUS,
                "Cpus_allowed_list:\t0-30\nMems_allowed_list:\t0-2\n",
            ),
            (STATUS, "Cpus_allowed_list:\t0-31\nMems_allowed_list:\t0\n"),
            (MAPS, "5581e000 interleave:0-2 file=/bin/x\n"),
            (MAPS, "5581e000 bind:0 file=/bin/x\n"),
            ("sys/devices/system/node/has_memory", "0\n"),
        ] {
            assert!(host(&[change]).1.is_none(), "{change:?}");
        }
    }

    #[test]
    fn threads_that_a_placed_one_starts_run_there_too() {
        let own = || {
            let set = rustix::thread::sched_getaffinity(None).unwrap();
            Vec::from_iter((0..CpuSet::MAX_CPU).filter(|&core| set.is_set(core)))
        };
        let core = *own().last().unwrap();
        // The kernel ignores the core that does not exist.
        let list = format!("{core},{}", CpuSet::MAX_CPU - 1);
        let (_root, topology) = host(&[("sys/devices/system/node/node1/cpulist", &list)]);
        let placement = topology.unwrap().place(&[1].into(), 1, Share::WHOLE);
        let placed = std::thread::spawn(move || {
            placement.unwrap().enter();
            std::thread::spawn(own).join().unwrap()
        });
        assert_eq!(placed.join().unwrap(), [core]);
    }
}
