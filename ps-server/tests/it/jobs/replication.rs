//! `launch --replicas`.

use sparsewire::{Client, ClientConfig, cluster};

use super::nodes::{job_id, srun};
use super::*;
use crate::replication::Etcd;
use crate::stage::train_exactly;
use crate::support::pull;

/// The launcher's children that run one of its hidden commands.
fn running(launcher: u32, command: &str) -> Vec<u32> {
    let has = |pid: &u32| {
        fs::read_to_string(format!("/proc/{pid}/cmdline")).is_ok_and(|it| it.contains(command))
    };
    children(launcher).into_iter().filter(has).collect()
}

/// The TCP port that a process listens on.
fn port_of(process: u32) -> u16 {
    let links = fs::read_dir(format!("/proc/{process}/fd")).unwrap();
    let files = Vec::from_iter(links.flat_map(|link| fs::read_link(link?.path())));
    let sockets = fs::read_to_string("/proc/net/tcp").unwrap();
    let mut sockets = sockets
        .lines()
        .map(|it| Vec::from_iter(it.split_whitespace()));
    let own =
        sockets.find(|it| it[3] == "0A" && files.contains(&format!("socket:[{}]", it[9]).into()));
    u16::from_str_radix(&own.unwrap()[1][9..], 16).unwrap()
}

/// Kills each server in turn, and etcd, between pushes.
fn kill_everything_once() {
    let config = ClientConfig::from_env().unwrap();
    let client = Client::join(&config).unwrap();
    let table = client
        .sparse_table("t", 1, &crate::sparse::plain_sgd())
        .unwrap();
    let (keys, launcher) = (Vec::from_iter(0..100), std::os::unix::process::parent_id());
    let etcd = children(running(launcher, "launch-etcd")[0]);
    let victims = [running(launcher, "launch-server"), etcd.clone()].concat();
    assert_eq!(victims.len(), 3);
    let status = || cluster::status(&client.servers()[0], &config).ok();
    for (pushes, victim) in (1..).zip(victims.into_iter().rev()) {
        let epoch = status().unwrap().epoch + u64::from(!etcd.contains(&victim));
        signal(victim, Signal::KILL);
        expect_gone(&[victim]);
        table.push(&keys, &[-1.0; 100]).unwrap();
        assert_eq!(pull(&table, &keys), [pushes as f32; 100]);
        eventually(
            || format!("{:?}", status()),
            || status().filter(|it| it.healthy && it.epoch >= epoch),
        );
    }
    assert_eq!(cluster::verify(&client.servers()[1], &config).unwrap(), 8);
    train_exactly(&client, 2, 64);
    client.close().unwrap();
}

#[test]
#[ignore = "needs etcd"]
fn servers_and_an_etcd_that_die_are_started_again_and_nothing_is_left() {
    if part().is_some() {
        return kill_everything_once();
    }
    let (program, temporary) = (this_test("worker"), tempfile::tempdir().unwrap());
    let mut command = launch("--replicas 2", &words(&program));
    let output = Running::start(command.env("TMPDIR", temporary.path())).expect_exit(0);
    assert_has(&output, "1 passed");
    assert_eq!(
        after(&output, "was killed by SIGKILL, and is started again").len(),
        2,
        "{output}"
    );
    assert_eq!(fs::read_dir(temporary.path()).unwrap().count(), 0);
}

#[test]
#[ignore = "needs etcd"]
fn the_jobs_own_etcd_lets_no_one_else_in_and_ends_with_a_killed_launcher() {
    let temporary = tempfile::tempdir().unwrap();
    let mut command = launch(
        "--replicas 2",
        &["sh", "-c", "echo started; exec sleep 600"],
    );
    let job = Running::start(command.env("TMPDIR", temporary.path()));
    job.expect_lines("started", 1);
    let keeper = running(job.id(), "launch-etcd")[0];
    let (etcd, url) = (
        children(keeper)[0],
        &format!("127.0.0.1:{}", port_of(keeper)),
    );
    let words = [
        SPARSEWIRE,
        "serve",
        "--listen=127.0.0.1:0",
        "--cluster=x",
        "--servers=1",
        "--etcd",
        url,
    ];
    assert_has(
        &Running::start(&mut super::command(&words)).expect_exit(1),
        "user name is empty",
    );
    signal(job.id(), Signal::KILL);
    expect_gone(&[etcd]);
    let left = || fs::read_dir(temporary.path()).unwrap().count();
    eventually(
        || "the end of etcd's files".into(),
        || (left() == 0).then_some(()),
    );
}

#[test]
#[ignore = "needs etcd"]
fn the_nodes_of_a_job_make_one_cluster_and_end_quietly() {
    let job = job_id();
    let nodes = [1, 0]
        .map(|task| Running::start(&mut srun(&job, task, 2, launch("--replicas 2", &DOCTOR))));
    let output = nodes.map(|node| node.expect_exit(0)).concat();
    assert_job_ran(&output, 2, 2);
    assert!(
        !output.contains("has failed") && !output.contains("etcd"),
        "{output}"
    );
}

#[test]
#[ignore = "needs etcd"]
fn a_job_uses_a_running_etcd_and_leaves_nothing_in_it() {
    let etcd = Etcd::start(&[]);
    let mut command = launch(
        &format!("--replicas 2 --servers 3 --etcd {}", etcd.url),
        &DOCTOR,
    );
    assert_job_ran(&Running::start(&mut command).expect_exit(0), 3, 1);
    eventually(
        || etcd.keys(),
        || etcd.keys().trim().is_empty().then_some(()),
    );
}

#[test]
fn replicas_that_cannot_be_had_are_refused() {
    let cases = [
        ("--replicas 2", "apt install etcd-server"),
        (
            "--replicas 2 --servers 1",
            "2 replicas need at least 2 servers",
        ),
        ("--replicas 4", "from 1 to 3, not 4"),
        ("--etcd 127.0.0.1:1", "--etcd needs --replicas"),
    ];
    for (options, words) in cases {
        let mut command = launch(options, &DOCTOR);
        assert_has(
            &Running::start(command.env("PATH", "/nowhere")).expect_exit(1),
            words,
        );
    }
}

#[test]
#[ignore = "needs etcd"]
fn a_frozen_server_does_not_hold_up_the_end_of_a_job() {
    if part().is_some() {
        let client = Client::join(&ClientConfig::from_env().unwrap()).unwrap();
        let servers = running(std::os::unix::process::parent_id(), "launch-server");
        signal(servers[1], Signal::STOP);
        train_exactly(&client, 2, 64);
        return client.close().unwrap();
    }
    let mut command = launch("--replicas 2", &words(&this_test("worker")));
    assert_has(&Running::start(&mut command).expect_exit(0), "1 passed");
}

#[test]
#[ignore = "needs etcd"]
fn a_launch_with_replicas_saves_at_an_interval() {
    if !options::count() {
        options::check_periodic_saves("--replicas 2");
    }
}
