//! Recognises `srun` and `mpirun`, under which each `launch` is one node of a larger job.

use std::io::IsTerminal;
use std::net::IpAddr;

use rustix::process::{Pid, getpgid, getpgrp};

use crate::env::Variables;
use crate::meeting::{Meeting, Shape};
use sparsewire_protocol::Result;
use sparsewire_protocol::limits::MAX_WORKERS;

use crate::{guard, invalid};

/// Slurm's batch, extern and interactive steps are numbered from here up, and run no tasks.
const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;

/// One task among several.
#[derive(Debug, PartialEq)]
pub(crate) struct Node {
    pub index: u32,
    pub meeting: Meeting,
}

/// What a launcher tells each of its tasks.
struct Task {
    index: u32,
    count: u32,
    job: String,
    is_one_host: bool,
    first_host: Option<String>,
}

impl Node {
    /// This process's place, if it is one of several tasks.
    pub fn find(variables: &Variables) -> Result<Option<Self>> {
        // A launch inside a launch inherits the variables, but is no task.
        if variables.text(guard::MARK).is_some() {
            return Ok(None);
        }
        // `mpirun` in an allocation starts its daemons with `srun`, whose variables then mislead.
        let mut tasks = [open_mpi, hydra, slurm].into_iter().map(|f| f(variables));
        let task = tasks.find_map(Result::transpose).transpose()?;
        let Some(task) = task.filter(|task| task.count > 1) else {
            return Ok(None);
        };
        let host = match variables.text("SPARSEWIRE_COORDINATOR") {
            Some(host) => host.to_owned(),
            None if task.is_one_host => "127.0.0.1".to_owned(),
            None => task.first_host.ok_or_else(|| {
                invalid(
                    "cannot tell which host has the first task: name it in SPARSEWIRE_COORDINATOR",
                )
            })?,
        };
        let job = variables.job_id(task.job);
        let shape = Shape {
            servers: 0,
            workers: 0,
            nodes: task.count,
        };
        Ok(Some(Self {
            index: task.index,
            meeting: match variables.port("SPARSEWIRE_PORT")? {
                Some(port) => Meeting::new(job, &host, port, shape),
                None => Meeting::with_spare_port(job, &host, None, shape),
            },
        }))
    }
}

/// The task's number and the number of tasks, if `count` is set.
fn place(variables: &Variables, by: &str, index: &str, count: &str) -> Result<Option<(u32, u32)>> {
    let Some(count) = variables.number(count, 1, MAX_WORKERS)? else {
        return Ok(None);
    };
    Ok(Some((variables.required(by, index, 0, count - 1)?, count)))
}

/// Whether this process comes from a command typed into the shell of `srun --pty`. The step's other
/// tasks then run no `launch`.
///
/// The variable alone does not tell: the tasks of an `srun` in that shell inherit it, but have no
/// terminal. A script that `srun --pty` runs has one, but gives its commands no groups of their own.
fn is_typed(variables: &Variables) -> bool {
    if variables.text("SLURM_PTY_PORT").is_none() {
        return false;
    }
    let look_at_task = || {
        let task: i32 = variables.text("SLURM_TASK_PID")?.parse().ok()?;
        let input = std::fs::read_link(format!("/proc/{task}/fd/0")).ok()?;
        let group = getpgid(Some(Pid::from_raw(task)?)).ok()?;
        Some(input.starts_with("/dev/pts") && group != getpgrp())
    };
    // A container may hide the task.
    look_at_task().unwrap_or_else(|| std::io::stdin().is_terminal())
}

fn slurm(variables: &Variables) -> Result<Option<Task>> {
    let step = variables.text("SLURM_STEP_ID").and_then(|s| s.parse().ok());
    let Some(step) = step.filter(|&step: &u32| step < FIRST_SPECIAL_STEP) else {
        return Ok(None);
    };
    if is_typed(variables) {
        return Ok(None);
    }
    let either = |of_step, of_job| match variables.text(of_step) {
        Some(_) => of_step,
        None => of_job,
    };
    let tasks = either("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS");
    let hosts = variables.text(either("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST"));
    let nodes = variables.text(either("SLURM_STEP_NUM_NODES", "SLURM_NNODES"));
    let job = variables.text("SLURM_JOB_ID").unwrap_or("0");
    let place = place(variables, "srun", "SLURM_PROCID", tasks)?;
    Ok(place.map(|(index, count)| Task {
        index,
        count,
        job: format!("slurm-{job}.{step}"),
        is_one_host: nodes.map_or(hosts.is_some_and(|h| !h.contains([',', '['])), |n| n == "1"),
        first_host: hosts.map(first_host),
    }))
}

fn open_mpi(variables: &Variables) -> Result<Option<Task>> {
    let (index, count) = ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE");
    let job = ["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"].map(|name| variables.text(name));
    let job = job.into_iter().flatten().next();
    let place = place(variables, "mpirun", index, count)?;
    Ok(place.map(|(index, tasks)| Task {
        index,
        count: tasks,
        job: format!("mpi-{}", job.unwrap_or("0")),
        is_one_host: variables.text("OMPI_COMM_WORLD_LOCAL_SIZE") == variables.text(count),
        first_host: allocation_host(variables).or_else(|| mpirun_host(variables, job)),
    }))
}

/// The `mpirun` of MPICH and Intel MPI. `srun` may set the `PMI_*` variables too, but not the rest.
fn hydra(variables: &Variables) -> Result<Option<Task>> {
    let Some(here) = variables.text("MPI_LOCALNRANKS") else {
        return Ok(None);
    };
    let is_one_host = variables.text("PMI_SIZE") == Some(here);
    // It tells no id. Tasks on one host share a parent, and others perhaps an allocation.
    let job = match variables.text("SLURM_JOB_ID") {
        _ if is_one_host => std::os::unix::process::parent_id().to_string(),
        job => job.unwrap_or("0").to_owned(),
    };
    let place = place(variables, "mpirun", "PMI_RANK", "PMI_SIZE")?;
    Ok(place.map(|(index, count)| Task {
        index,
        count,
        job: format!("hydra-{job}"),
        is_one_host,
        first_host: allocation_host(variables),
    }))
}

fn allocation_host(variables: &Variables) -> Option<String> {
    variables.text("SLURM_JOB_NODELIST").map(first_host)
}

/// Where Open MPI's `mpirun` runs. Version 5 names its jobs `prterun-HOST-PID@N`. Version 4 gives
/// `ID;tcp://ADDRESS,ADDRESS:PORT`, which helps only if there is one address to choose from.
fn mpirun_host(variables: &Variables, job: Option<&str>) -> Option<String> {
    if let Some(rest) = job.and_then(|job| job.strip_prefix("prterun-")) {
        return Some(rest.rsplit_once('-')?.0.to_owned());
    }
    let uri = variables.text("OMPI_MCA_orte_hnp_uri")?;
    let list = uri.split_once("tcp://")?.1.split_once(':')?.0.split(',');
    let addresses = list.filter_map(|address| address.parse::<IpAddr>().ok());
    match addresses.filter(|a| !a.is_loopback()).collect::<Vec<_>>()[..] {
        [only] => Some(only.to_string()),
        _ => None,
    }
}

/// The first name in a Slurm host list, such as `rack1-n07` in `rack[1-2]-n[07,09-12],login`.
fn first_host(list: &str) -> String {
    let mut host = String::new();
    let (mut in_brackets, mut skipping) = (false, false);
    for character in list.chars() {
        match character {
            '[' => in_brackets = true,
            ']' => (in_brackets, skipping) = (false, false),
            ',' | '-' if in_brackets => skipping = true,
            ',' => break,
            _ if skipping => {}
            _ => host.push(character),
        }
    }
    host
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(text: &str) -> Result<Option<Node>> {
        Node::find(&text.split(' ').filter_map(|v| v.split_once('=')).collect())
    }

    const SRUN: &str = "SLURM_JOB_ID=9 SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 \
        SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=gpu[08-09]";
    const MPIRUN: &str =
        "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=1";

    #[test]
    fn a_host_list_gives_its_first_name() {
        for (list, first) in [
            ("solo", "solo"),
            ("a-1,b-2", "a-1"),
            ("n[007-012,20]", "n007"),
            ("rack[1-2]-n[07,09-12]-ib,login", "rack1-n07-ib"),
        ] {
            assert_eq!(first_host(list), first);
        }
    }

    #[test]
    fn steps_meet_on_the_first_host_at_ports_of_their_own() {
        let meeting = |more| find(&format!("{SRUN} {more}")).unwrap().unwrap().meeting;
        assert_eq!(meeting("").host, "gpu08");
        assert_ne!(meeting("").port, meeting("SLURM_STEP_ID=1").port);
        assert_ne!(meeting("").port, meeting("SLURM_JOB_ID=10").port);
        assert_eq!(meeting("SPARSEWIRE_PORT=7").port, 7);
        assert_eq!(
            find(&format!("{SRUN} SLURM_STEP_ID=4294967290")).unwrap(),
            None
        );
    }

    #[test]
    fn several_hosts_need_a_token_and_one_does_not() {
        let check = |text: &str| find(text)?.unwrap().meeting.transport(&Default::default());
        assert!(
            check(SRUN)
                .unwrap_err()
                .to_string()
                .contains("SPARSEWIRE_TOKEN")
        );
        check(&format!("{SRUN} SLURM_STEP_NUM_NODES=1")).unwrap();
    }

    #[test]
    fn mpirun_comes_before_srun_and_its_first_host_is_found_or_asked_for() {
        assert_eq!(
            find(&format!("{SRUN} {MPIRUN} SLURM_JOB_NODELIST=a"))
                .unwrap()
                .unwrap()
                .index,
            3
        );
        let host = |more| find(&format!("{MPIRUN} {more}")).map(|n| n.unwrap().meeting.host);
        for (more, expected) in [
            ("SLURM_JOB_NODELIST=a[1-4]", "a1"),
            ("PMIX_NAMESPACE=prterun-head-2-4711@1", "head-2"),
            (
                "OMPI_MCA_orte_hnp_uri=5.0;tcp://127.0.0.1,192.0.2.1:41",
                "192.0.2.1",
            ),
            ("SPARSEWIRE_COORDINATOR=b", "b"),
        ] {
            assert_eq!(host(more).unwrap(), expected);
        }
        let error = host("OMPI_MCA_orte_hnp_uri=5.0;tcp://192.0.2.1,192.0.2.2:41").unwrap_err();
        assert!(error.to_string().contains("SPARSEWIRE_COORDINATOR"));
        let hydra = find("PMI_RANK=1 PMI_SIZE=2 MPI_LOCALNRANKS=2")
            .unwrap()
            .unwrap();
        assert_eq!((hydra.index, hydra.meeting.host.as_str()), (1, "127.0.0.1"));
    }
}
