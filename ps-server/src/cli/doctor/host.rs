//! What this host offers: cores, huge pages, RDMA devices and pinned memory.

use std::fs;

use indicatif::HumanBytes;
use sparsewire::{Client, ClientConfig, Optimizer, Result, TableOptions};
use sparsewire_transport::Config;
use sparsewire_transport::rdma::{DeviceReport, PortReport, Report};

use super::{Check, Status};
use crate::{Server, ServerConfig};
use sparsewire_job::cores::{self, Cores};

/// A limit that allows a process fewer RDMA connections than this is worth a warning.
const ENOUGH_CONNECTIONS: u64 = 64;

pub(super) fn cores() -> Check {
    let Cores { usable, online } = Cores::of_process();
    let check = Check::ok("cores", format!("{usable} usable of {online}"));
    if usable > 1 {
        return check;
    }
    let remedy = format!(
        "A server and a worker take turns on one core. {}",
        cores::REMEDY
    );
    check.is(Status::Warning, remedy)
}

/// Fills a table, since what the kernel does depends on its version, settings and free memory.
pub(super) fn huge_pages() -> Check {
    const NAME: &str = "huge pages";
    let setting = fs::read_to_string("/sys/kernel/mm/transparent_hugepage/shmem_enabled");
    let setting = setting.unwrap_or_default();
    let setting = setting.split(['[', ']']).nth(1).unwrap_or("missing");
    let remedy = "Large tables update more slowly without them. Use Linux 6.1 or later, or write `advise` to /sys/kernel/mm/transparent_hugepage/shmem_enabled.";
    match fill_a_table() {
        Ok((huge, all)) => {
            let (part, all) = (HumanBytes(huge), HumanBytes(all));
            let detail = format!("{part} of {all} in a trial; shmem_enabled is {setting}");
            match huge {
                0 => Check::ok(NAME, detail).is(Status::Warning, remedy),
                _ => Check::ok(NAME, detail),
            }
        }
        Err(error) => Check::ok(NAME, format!("cannot fill a table to see: {error}")).is(
            Status::Warning,
            "Check the memory limit, and the self-tests below.",
        ),
    }
}

/// A server's bytes on huge pages, and in all.
fn fill_a_table() -> Result<(u64, u64)> {
    const DIM: usize = 1024;
    let transport = Config::default().transports("shm,tcp")?;
    let config = ServerConfig::default().threads(1);
    let server = Server::start(&config.transport(transport.clone()))?;
    let config = ClientConfig::default().servers([server.address()]);
    let client = Client::connect(&config.transport(transport))?;
    let table = client.sparse_table("trial", DIM, &TableOptions::new(Optimizer::sgd(1.0)))?;
    let keys: Vec<u64> = (0..2048).collect();
    table.push(&keys, &vec![1.0; keys.len() * DIM])?;
    let stats = server.stats();
    Ok((stats.huge_page_bytes, stats.allocated_bytes))
}

/// Whether the kernel has a device, whether or not this process can use it.
pub(super) fn has_card(report: &Report) -> bool {
    let listed = fs::read_dir("/sys/class/infiniband");
    !report.devices.is_empty() || listed.is_ok_and(|mut devices| devices.next().is_some())
}

pub(super) fn rdma(report: &Report) -> Vec<Check> {
    let lacking = if has_card(report) {
        Status::Warning
    } else {
        Status::Absent
    };
    let mut checks = vec![match &report.library_problem {
        None => Check::ok("rdma library", "libibverbs is loaded"),
        Some(problem) => Check::ok("rdma library", problem).is(
            lacking,
            "For RDMA, install rdma-core (Debian: libibverbs1 and ibverbs-providers).",
        ),
    }];
    let names: Vec<_> = report.devices.iter().map(|d| d.name.as_str()).collect();
    checks.push(match names[..] {
        [] => Check::ok("rdma devices", "none").is(
            lacking,
            "If this host has a card, load its driver and install its provider; a container also needs /dev/infiniband.",
        ),
        _ => Check::ok("rdma devices", names.join(", ")),
    });
    if !report.followed.is_empty() {
        let detail = format!(
            "following {}, since SPARSEWIRE_IB_* does not set them",
            report.followed.join(", ")
        );
        checks.push(Check::ok("rdma settings", detail));
    }
    for device in &report.devices {
        checks.extend(device.problem.as_ref().map(|problem| {
            let remedy = "Check that this user may open /dev/infiniband/uverbs*.";
            Check::ok(&device.name, problem).is(Status::Warning, remedy)
        }));
        checks.extend(device.ports.iter().map(|each| port(device, each)));
    }
    checks.push(memlock(report));
    checks
}

fn port(device: &DeviceReport, port: &PortReport) -> Check {
    let mut detail = format!(
        "{}, {}, MTU {}",
        port.state, port.link_layer, port.mtu_bytes
    );
    if port.rate_mbps != 0 {
        detail += &format!(", {} Gb/s", f64::from(port.rate_mbps) / 1000.0);
    }
    if port.lid != 0 {
        detail += &format!(", LID {}", port.lid);
    }
    if let Some(node) = device.numa_node {
        detail += &format!(", NUMA node {node}");
    }
    if let Some(gid) = &port.gid {
        let (index, address, kind, reason) = (gid.index, gid.address, gid.kind, gid.reason);
        detail += &format!("; GID {index}, {address}, {kind} ({reason})");
    }
    let name = format!("{}:{}", device.name, port.number);
    match &port.problem {
        None => Check::ok(name, detail),
        Some(problem) => Check::ok(name, format!("{detail}; not used: {problem}")).is(
            Status::Warning,
            "If it should be used, check its cable, the subnet manager or its IP address, and SPARSEWIRE_IB_HCA and SPARSEWIRE_IB_GID_INDEX.",
        ),
    }
}

fn memlock(report: &Report) -> Check {
    // The backend raises the soft limit to the hard one.
    let Some(limit) = report.memlock_hard_bytes else {
        return Check::ok("memlock", "unlimited");
    };
    let connections = limit / report.channel_bytes.max(1);
    let detail = format!(
        "{}: room for {connections} RDMA connections a process, at {} each",
        HumanBytes(limit),
        HumanBytes(report.channel_bytes)
    );
    let check = Check::ok("memlock", detail);
    if connections >= ENOUGH_CONNECTIONS || report.devices.is_empty() {
        return check;
    }
    check.is(
        Status::Warning,
        "A server needs a connection for each worker on another host. Raise `ulimit -l` (Docker: --ulimit memlock=-1; Slurm: srun --propagate=NONE), or lower SPARSEWIRE_IB_RING_BYTES.",
    )
}
