//! Workers with the variables that `torchrun` sets. `scripts/test-launchers` tries the real one.

use sparsewire::{Client, ClientConfig};

use super::*;

pub(super) fn connect() -> sparsewire::Result<Client> {
    sparsewire_server::job::connect(&ClientConfig::from_env()?, &[SPARSEWIRE.into()])
}

/// Two workers on each of `nodes`, which meet at `port`.
pub(super) fn torchrun(nodes: u32, port: u16, program: &[&str]) -> Vec<Command> {
    let worker = |rank: u32| {
        let mut worker = command(program);
        worker.env("MASTER_ADDR", "localhost");
        for (name, value) in [
            ("RANK", rank),
            ("WORLD_SIZE", 2 * nodes),
            ("LOCAL_RANK", rank % 2),
            ("LOCAL_WORLD_SIZE", 2),
            ("GROUP_RANK", rank / 2),
            ("GROUP_WORLD_SIZE", nodes),
            ("MASTER_PORT", u32::from(port) - 1),
        ] {
            worker.env(name, value.to_string());
        }
        worker
    };
    (0..2 * nodes).map(worker).collect()
}

pub(super) fn complete(mut workers: Vec<Command>) -> String {
    let all: Vec<_> = workers.iter_mut().rev().map(Running::start).collect();
    all.into_iter().map(|each| each.expect_exit(0)).collect()
}

#[test]
fn each_node_gets_a_server_and_the_port_is_free_again_at_once() {
    let port = free_port();
    for nodes in [2, 1, 1] {
        let output = complete(torchrun(nodes, port, &DOCTOR));
        assert_job_ran(&output, nodes as usize, 2 * nodes as usize);
    }
}

#[test]
fn the_server_outlives_its_parent_and_ends_after_the_last_worker() {
    if part().is_some() {
        let client = connect().unwrap();
        println!("joined");
        std::io::stdin().lines().count();
        client.close().unwrap();
        return assert_eq!(connect().unwrap().list_tables().unwrap().len(), 0);
    }
    let mut workers = torchrun(1, free_port(), &words(&this_test("worker")));
    let [parent, mut last] = [0, 1].map(|rank| Running::start(workers[rank].stdin(Stdio::piped())));
    parent.expect_lines("joined", 1);
    let server = children(parent.id());
    assert_eq!(server.len(), 1);
    drop(parent);
    last.process.0.stdin = None;
    last.expect_exit(0);
    expect_gone(&server);
}

#[test]
fn a_server_whose_job_never_starts_ends_with_its_parent() {
    let parent = Running::start(&mut torchrun(1, free_port(), &DOCTOR)[0]);
    parent.expect_lines("waiting for 1 of 2 workers (rank 1)", 1);
    let server = children(parent.id());
    assert_eq!(server.len(), 1);
    drop(parent);
    expect_gone(&server);
}

/// A listener that never says a word.
fn take(port: u16) -> std::net::TcpListener {
    // A process that another test is starting may still hold the socket that found the port.
    let bind = || std::net::TcpListener::bind(("127.0.0.1", port)).ok();
    eventually(|| format!("port {port} to come free"), bind)
}

#[test]
fn a_named_port_that_is_taken_is_reported_and_another_can_be_named() {
    let port = free_port();
    let _taken = take(port);
    let mut workers = torchrun(1, port, &DOCTOR);
    workers[0].env("SPARSEWIRE_PORT", port.to_string());
    assert_has(
        &Running::start(&mut workers[0]).expect_exit(1),
        "SPARSEWIRE_PORT",
    );
    let other = free_port().to_string();
    workers
        .iter_mut()
        .for_each(|worker| _ = worker.env("SPARSEWIRE_PORT", &other));
    assert_job_ran(&complete(workers), 1, 2);
}

#[test]
fn the_port_after_the_masters_may_be_anyones() {
    let port = free_port();
    let _silent = take(port);
    assert_job_ran(&complete(torchrun(1, port, &DOCTOR)), 1, 2);

    let port = free_port();
    let mut refusing = command(&[SPARSEWIRE, "serve", &format!("--listen=127.0.0.1:{port}")]);
    let refusing = Running::start(refusing.env("SPARSEWIRE_TOKEN", "another"));
    refusing.expect_lines("listening on ", 1);
    assert_job_ran(&complete(torchrun(2, port, &DOCTOR)), 2, 4);
}

#[test]
fn a_wrong_token_is_still_refused_at_once() {
    let mut workers = torchrun(1, free_port(), &DOCTOR);
    let first = Running::start(workers[0].env("SPARSEWIRE_TOKEN", "right"));
    let wrong = Running::start(workers[1].env("SPARSEWIRE_TOKEN", "wrong"));
    assert_has(&wrong.expect_exit(1), "cannot join the job");
    let second = Running::start(workers[1].env("SPARSEWIRE_TOKEN", "right"));
    assert_job_ran(&(first.expect_exit(0) + &second.expect_exit(0)), 1, 2);
}

/// `scripts/test-launchers` puts such workers on several hosts.
#[test]
fn workers_on_one_host_that_are_told_nothing_of_nodes_share_a_server() {
    let mut workers = torchrun(2, free_port(), &DOCTOR);
    for name in [
        "LOCAL_RANK",
        "LOCAL_WORLD_SIZE",
        "GROUP_RANK",
        "GROUP_WORLD_SIZE",
    ] {
        workers.iter_mut().for_each(|it| _ = it.env_remove(name));
    }
    assert_job_ran(&complete(workers), 1, 4);
}

#[test]
fn a_workers_descendants_get_no_rank_and_start_no_server() {
    if let Some(part) = part() {
        return launch::play_part_with_descendants(&part);
    }
    let output = complete(torchrun(1, free_port(), &words(&this_test("worker"))));
    assert_eq!(after(&output, "checked "), ["0", "1"]);
}

#[test]
fn its_ranks_count_inside_a_launch_and_not_outside() {
    let script = "for r in 0 1 2; do RANK=$r WORLD_SIZE=3 $0 doctor --job & done; wait";
    let mut around = launch("--servers 2", &["sh", "-c", script, SPARSEWIRE]);
    assert_job_ran(&Running::start(&mut around).expect_exit(0), 2, 3);
    let mut inside = launch("--workers 2", &DOCTOR);
    inside.env("RANK", "4").env("WORLD_SIZE", "5");
    assert_job_ran(&Running::start(&mut inside).expect_exit(0), 1, 2);
}
