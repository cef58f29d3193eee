//! The options of `serve`, under each launcher.

use std::path::Path;

use sparsewire::{Mode, Optimizer, Reduce, TableOptions};

use super::meeting::Dmlc;
use super::nodes::{job_id, srun};
use super::torchrun::{complete, connect, torchrun};
use super::*;
use crate::support::pull;

const SAVING: [(&str, &str); 3] = [
    ("SPARSEWIRE_RESTORE", ".newest"),
    ("SPARSEWIRE_SAVE_ON_EXIT", "1"),
    ("SPARSEWIRE_KEEP", "2"),
];

fn names(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).unwrap().flatten();
    let finished = entries.filter(|it| it.path().join("manifest.json").exists());
    let mut names = Vec::from_iter(finished.map(|it| it.file_name().into_string().unwrap()));
    names.sort();
    names
}

/// As a worker: adds one to rows on every server, and prints their count. Returns whether this is one.
pub(super) fn count() -> bool {
    let Some(part) = part() else {
        return false;
    };
    let client = connect().unwrap();
    let options = TableOptions::new(Optimizer::sgd(1.0));
    let options = options.mode(Mode::Sync).reduce(Reduce::Mean);
    let table = client.sparse_table("runs", 1, &options).unwrap();
    let keys = Vec::from_iter(0..100);
    table.push(&keys, &[-1.0; 100]).unwrap();
    let rows = pull(&table, &keys);
    assert_eq!(rows, [rows[0]; 100]);
    println!("count {}", rows[0]);
    let saved = || {
        names(Path::new(
            &std::env::var("SPARSEWIRE_CHECKPOINT_DIR").unwrap(),
        ))
    };
    match part.as_str() {
        "stay" => std::thread::sleep(PATIENCE),
        "await saves" => {
            let before = saved().pop().unwrap_or_default();
            // The first may have begun before the push.
            let newer = || saved().into_iter().filter(|it| *it > before).nth(1);
            eventually(|| format!("saves after {:?}", saved()), newer);
        }
        _ => {}
    }
    client.close().unwrap();
    true
}

#[test]
fn each_launcher_restores_what_the_one_before_saved_on_exit() {
    if count() {
        return;
    }
    let (directory, program) = (tempfile::tempdir().unwrap(), this_test("worker"));
    let (program, path) = (words(&program), directory.path().to_str().unwrap());
    let variables = [&SAVING[..], &[("SPARSEWIRE_CHECKPOINT_DIR", path)]].concat();
    let expect = |output: String, run: u32, workers: usize| {
        assert_eq!(
            after(&output, "count "),
            vec![run.to_string(); workers],
            "{output}"
        );
        let kept = (run.max(2) - 1..=run).map(|it| format!("auto-{it:06}"));
        assert_eq!(names(directory.path()), Vec::from_iter(kept), "{output}");
    };

    let flags = format!("--servers 2 --restore --save-on-exit --keep 2 --checkpoint-dir {path}");
    expect(
        Running::start(&mut launch(&flags, &program)).expect_exit(0),
        1,
        1,
    );

    let job = job_id();
    let nodes =
        [1, 0].map(|task| Running::start(&mut srun(&job, task, 2, launch(&flags, &program))));
    expect(nodes.map(|node| node.expect_exit(0)).concat(), 2, 2);

    // The save is there as soon as the workers' processes have ended.
    let mut workers = torchrun(2, free_port(), &program);
    workers
        .iter_mut()
        .for_each(|worker| _ = worker.envs(variables.clone()));
    expect(complete(workers), 3, 4);

    let job = (variables.iter()).fold(Dmlc::new(2, 1), |job, (name, value)| job.with(name, value));
    let worker = job.run("worker", &program);
    expect(
        job.complete("server scheduler server") + &worker.expect_exit(0),
        4,
        1,
    );

    let job = Running::start(&mut launch(&flags, &words(&this_test("stay"))));
    job.expect_lines("count ", 1);
    signal(job.id(), Signal::TERM);
    expect(job.expect_exit(143), 5, 1);

    let mut named = launch("--restore auto-000004 --save-on-exit=0", &program);
    expect(Running::start(named.envs(variables)).expect_exit(0), 5, 1);
}

/// Runs a launch until it has saved by itself, and restores that in another.
pub(super) fn check_periodic_saves(options: &str) {
    let directory = tempfile::tempdir().unwrap();
    let run = |options: &str, part| {
        let mut job = launch(options, &words(&this_test(part)));
        Running::start(job.env("SPARSEWIRE_CHECKPOINT_DIR", directory.path())).expect_exit(0)
    };
    run(&format!("{options} --save-every 0.05"), "await saves");
    assert_has(&run("--restore", "worker"), "count 2");
}

#[test]
fn a_launch_saves_at_an_interval() {
    if !count() {
        check_periodic_saves("--servers 2");
    }
}

#[test]
fn a_restore_that_fails_stops_every_node_before_any_worker() {
    let (directory, job) = (tempfile::tempdir().unwrap(), job_id());
    let nodes = [0, 1].map(|task| {
        let node = launch(
            "--restore gone --save-on-exit --checkpoint-dir .",
            &["echo", "worked"],
        );
        Running::start(srun(&job, task, 2, node).current_dir(&directory))
    });
    let outputs = nodes.map(|node| node.expect_exit(1));
    assert_has(&outputs[0], "no such checkpoint");
    assert_has(&outputs[1], "node 0 on ");
    assert!(!outputs.concat().contains("worked"));
}

#[test]
fn a_restore_waits_for_the_last_save_of_the_job_before() {
    let directory = tempfile::tempdir().unwrap();
    let saving = File::open(&directory).unwrap();
    saving.lock_shared().unwrap();
    let mut job = launch("--restore --checkpoint-dir .", &["echo", "worked"]);
    let job = Running::start(job.current_dir(&directory));
    job.expect_lines("waiting for another server's last save", 1);
    assert!(!job.output().contains("worked"));
    saving.unlock().unwrap();
    assert_has(&job.expect_exit(0), "worked");
}

#[test]
fn servers_take_limits_and_metrics_from_flags_before_variables() {
    if part().is_some() {
        let client = connect().unwrap();
        for stats in client.server_stats().unwrap() {
            println!("has {} {}", stats.threads, stats.limit_bytes >> 20);
        }
        std::io::stdin().lines().count();
        return client.close().unwrap();
    }
    let port = eventually(String::new, || {
        Some(free_port()).filter(|&it| free_port() == it + 1)
    });
    let variables = [
        ("SPARSEWIRE_THREADS", "3"),
        ("SPARSEWIRE_MEMORY_LIMIT", "96MiB"),
        ("SPARSEWIRE_METRICS", &format!("127.0.0.1:{port}")),
    ];
    let program = this_test("worker");
    let mut alone = torchrun(1, free_port(), &words(&program)).remove(0);
    alone.envs([
        ("WORLD_SIZE", "1"),
        ("LOCAL_WORLD_SIZE", "1"),
        ("SPARSEWIRE_METRICS", ""),
    ]);
    let launched = launch("--servers 2 --memory-limit 64MiB", &words(&program));
    for (mut job, expected) in [(launched, &["3 64"; 2][..]), (alone, &["3 96"])] {
        let mut job = Running::start(job.envs(variables).stdin(Stdio::piped()));
        assert_eq!(job.expect_lines("has ", expected.len()), expected);
        for port in (port..).take(expected.len()) {
            assert_eq!(
                crate::metrics::get(&format!("127.0.0.1:{port}"), "/health").0,
                200
            );
        }
        job.process.0.stdin = None;
        job.expect_exit(0);
    }
}

#[test]
fn a_wrong_option_is_named_by_every_command() {
    for words in [
        &["launch", "true"][..],
        &["role"],
        &["serve", "--listen=127.0.0.1:0"],
    ] {
        for (name, value) in [
            ("SPARSEWIRE_THREADS", "many"),
            ("SPARSEWIRE_SAVE_EVERY", "0"),
            ("SPARSEWIRE_SAVE_ON_EXIT", "maybe"),
            ("SPARSEWIRE_RESTORE", "../x"),
            ("SPARSEWIRE_KEEP", "0"),
        ] {
            let mut command = command(&[&[SPARSEWIRE], words].concat());
            assert_has(
                &Running::start(command.env(name, value)).expect_exit(1),
                name,
            );
        }
    }
    for (options, words) in [
        ("--save-every 1m", "need --checkpoint-dir"),
        ("--replicas 2 --restore", "are for a list of servers"),
        ("--servers 2 --metrics 127.0.0.1:65535", "leaves no port"),
    ] {
        assert_has(
            &Running::start(&mut launch(options, &["true"])).expect_exit(1),
            words,
        );
    }
}
