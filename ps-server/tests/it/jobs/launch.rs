//! `sparsewire launch` on one machine.
#![allow(unsafe_code)]

use sparsewire::{Client, ClientConfig, ErrorKind, Optimizer, TableOptions};

use super::*;

on_every_transport!(runs_servers_and_ranked_workers);

fn runs_servers_and_ranked_workers(transport: &str) {
    let options = format!("--servers 2 --workers 3 --transport {transport}");
    let output = Running::start(&mut launch(&options, &DOCTOR)).expect_exit(0);
    assert_job_ran(&output, 2, 3);
    assert_eq!(after(&output, &format!(" over {transport}")).len(), 6);
}

#[test]
fn prefixes_each_line_and_keeps_the_streams_apart() {
    let script = r"printf 'a\r\n\nbar 1\rbar 2\rlast \377'; echo trouble >&2";
    let output = launch("", &["sh", "-c", script]).output().unwrap();
    assert!(output.status.success());
    let expected: &[u8] =
        b"[worker 0] a\n[worker 0] \n[worker 0] bar 1\r[worker 0] bar 2\r[worker 0] last \xff\n";
    assert_eq!(output.stdout, expected);
    assert_eq!(output.stderr, b"[worker 0] trouble\n");
}

#[test]
fn lines_of_many_workers_stay_whole_and_none_is_lost() {
    let output = Running::start(&mut launch("--workers 3", &["seq", "5000"])).expect_exit(0);
    for rank in 0..3 {
        let prefix = format!("[worker {rank}] ");
        let lines = output.lines().filter_map(|line| line.strip_prefix(&prefix));
        assert!(lines.map(|n| n.parse::<u32>().unwrap()).eq(1..=5000));
    }
}

#[test]
fn each_job_has_a_token_that_keeps_others_out() {
    let script = "echo job $SPARSEWIRE_TOKEN $SPARSEWIRE_SERVERS; exec sleep 600";
    let jobs = [0, 1].map(|_| Running::start(&mut launch("", &["sh", "-c", script])));
    let told = jobs.each_ref().map(|job| job.expect_lines("job ", 1));
    let [(token, address), (other_token, _)] =
        told.each_ref().map(|t| t[0].split_once(' ').unwrap());
    assert_eq!(token.len(), 32);
    let connect = |token| {
        let transport = sparsewire::transport::Config::default().token(token);
        let config = ClientConfig::default().transport(transport.timeout(PATIENCE));
        Client::connect(&config.servers([address]))
    };
    assert_eq!(connect(other_token).unwrap_err().kind(), ErrorKind::Refused);
    assert_eq!(connect("").unwrap_err().kind(), ErrorKind::Refused);
    assert_eq!(connect(token).unwrap().rank(), None);
}

/// Workers that start a child, and another in a session of its own, and all ignore SIGTERM.
fn stubborn_job(options: &str) -> (Running, Vec<u32>) {
    let script =
        "trap '' TERM; env -i sleep 600 & echo pid $!; setsid sleep 600 & echo pid $!; wait";
    let options = format!("--workers 2 {options}");
    let job = Running::start(&mut launch(&options, &["sh", "-c", script]));
    let strays = job.expect_lines("pid ", 4);
    let mut pids = children(job.id());
    // The guard, a server and two workers.
    assert_eq!(pids.len(), 4);
    pids.extend(strays.iter().map(|pid| pid.parse::<u32>().unwrap()));
    assert!(pids.iter().all(|&pid| is_alive(pid)));
    (job, pids)
}

#[test]
fn leaves_no_orphan_when_it_is_killed() {
    let (job, pids) = stubborn_job("");
    signal(job.id(), Signal::KILL);
    expect_gone(&pids);
}

#[test]
fn the_death_of_a_server_stops_everything() {
    let (job, pids) = stubborn_job("--grace 1");
    signal(pids[1], Signal::KILL);
    let named = format!("server 0 (process {}) was killed by SIGKILL", pids[1]);
    assert_has(&job.expect_exit(137), &named);
    assert!(pids.iter().all(|&pid| !is_alive(pid)));
}

#[test]
fn workers_that_ignore_a_signal_are_killed_after_the_grace() {
    let (job, pids) = stubborn_job("--grace 0");
    signal(job.id(), Signal::TERM);
    job.expect_exit(137);
    assert!(pids.iter().all(|&pid| !is_alive(pid)));
}

#[test]
fn returns_the_status_of_the_worker_that_failed() {
    let script = "[ $SPARSEWIRE_RANK = 1 ] && exit 7; exec sleep 600";
    let output = Running::start(&mut launch("--workers 3", &["sh", "-c", script])).expect_exit(7);
    assert_has(&output, "sparsewire: worker 1 (process ");
    assert_eq!(after(&output, "sparsewire: ").len(), 1, "{output}");
}

#[test]
fn forwards_signals_and_keeps_the_servers_until_the_workers_end() {
    let script = "trap 'echo got USR1' USR1; trap 'exec $0 doctor --job' TERM; echo ready
        while :; do sleep 0.1; done";
    let job = Running::start(&mut launch(
        "--workers 2",
        &["sh", "-c", script, SPARSEWIRE],
    ));
    job.expect_lines("ready", 2);
    signal(job.id(), Signal::USR1);
    job.expect_lines("got USR1", 2);
    // As Slurm does, which signals every process of a job.
    signal(children(job.id())[1], Signal::TERM);
    signal(job.id(), Signal::TERM);
    assert_job_ran(&job.expect_exit(0), 1, 2);
}

#[test]
fn a_wrong_command_or_setting_is_named() {
    for (options, program, status, words) in [
        (
            "",
            "/no/such/program",
            127,
            "cannot run \"/no/such/program\"",
        ),
        ("", "/dev/null", 126, "cannot run \"/dev/null\""),
        ("--workers 0", "true", 1, "workers must be from 1"),
        ("--transport pigeon", "true", 1, "pigeon"),
        (
            "--threads 0",
            "true",
            1,
            "[server 0] sparsewire: the number of threads",
        ),
    ] {
        let output = Running::start(&mut launch(options, &[program])).expect_exit(status);
        assert_has(&output, words);
    }
}

#[test]
fn with_no_job_the_error_says_how_to_start_one() {
    let output = Running::start(&mut command(&DOCTOR)).expect_exit(1);
    assert_has(&output, "sparsewire launch -- PROGRAM");
}

fn join() -> sparsewire::Result<Client> {
    crate::jobs::torchrun::connect()
}

/// Joins without a rank, and adds one to a row.
fn act_as_loader() {
    let client = join().unwrap();
    assert_eq!(client.rank(), None);
    let table = client.open_table("seen").unwrap();
    table.push(&[0], &[-1.0]).unwrap();
}

/// What a worker under any launcher should find true of its descendants and of itself.
pub(super) fn play_part_with_descendants(part: &str) {
    if part == "loader" {
        return act_as_loader();
    }
    let client = join().unwrap();
    let rank = client.rank().unwrap();
    let options = TableOptions::new(Optimizer::sgd(1.0));
    let table = client.sparse_table("seen", 1, &options).unwrap();

    // The shell stays between the two, so the loader is a grandchild.
    let mut spawned = Command::new("sh");
    spawned.args(["-c", "\"$@\"; exit", "sh"]);
    let status = spawned.args(this_test("loader")).status().unwrap();
    assert!(status.success());
    // SAFETY: the child uses only this library, which is made for it, and leaves by `_exit`.
    let status = unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::_exit(std::panic::catch_unwind(act_as_loader).is_err().into());
        }
        let mut status = -1;
        libc::waitpid(child, &mut status, 0);
        status
    };
    assert_eq!(status, 0);

    assert_eq!(join().unwrap_err().kind(), ErrorKind::Conflict);
    client.barrier().unwrap();
    let loaders = 2.0 * client.num_workers().unwrap() as f32;
    assert_eq!(crate::support::pull(&table, &[0]), [loaders]);
    println!("checked {rank}");
}

#[test]
fn a_workers_descendants_get_no_rank() {
    if let Some(part) = part() {
        return play_part_with_descendants(&part);
    }
    // A wrapper script's child is the worker itself.
    let mut command = launch("--workers 2", &["sh", "-c", "\"$@\"; exit", "sh"]);
    let output = Running::start(command.args(this_test("worker"))).expect_exit(0);
    assert_eq!(after(&output, "checked "), ["0", "1"]);
}

#[test]
fn settings_in_the_config_come_before_the_jobs() {
    if part().is_some() {
        let config = ClientConfig::from_env().unwrap();
        let server = sparsewire_server::Server::start(&Default::default()).unwrap();
        let elsewhere = ClientConfig::default().servers([server.address()]);
        assert_eq!(Client::join(&elsewhere).unwrap().rank(), None);
        let client = Client::join(&config.rank(2).workers(3)).unwrap();
        return println!("joined {:?} {:?}", client.rank(), client.num_workers());
    }
    let output = Running::start(&mut launch("", &words(&this_test("worker")))).expect_exit(0);
    assert_has(&output, "joined Some(2) Some(3)");
}

#[test]
fn a_later_job_loads_what_an_earlier_one_saved() {
    if let Some(part) = part() {
        let client = join().unwrap();
        let options = TableOptions::new(Optimizer::sgd(1.0));
        let table = client.sparse_table("kept", 1, &options).unwrap();
        if part == "save" {
            table.push(&[7], &[-3.0]).unwrap();
            return client.save("end").unwrap();
        }
        client.load("end").unwrap();
        return println!("loaded {:?}", crate::support::pull(&table, &[7]));
    }
    let dir = tempfile::tempdir().unwrap();
    let run = |part| {
        let mut job = launch("--servers 2 --checkpoint-dir .", &words(&this_test(part)));
        Running::start(job.current_dir(&dir)).expect_exit(0)
    };
    run("save");
    assert_has(&run("load"), "loaded [3.0]");
}
