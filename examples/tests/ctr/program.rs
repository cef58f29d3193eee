//! The real binary, with its server and worker processes.

use std::fs;
use std::process::{Child, Command, Output, Stdio};
use std::sync::mpsc::channel;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::files::{kaggle, libsvm, native};

const DEADLINE: Duration = Duration::from_secs(240);

fn start(folder: &str, args: &str) -> Child {
    Command::new(env!("CARGO_BIN_EXE_ctr"))
        .args(args.split_whitespace())
        .current_dir(folder)
        .env_remove("SPARSEWIRE_TRANSPORT")
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap()
}

/// The job's guard holds the standard error, and ends last, so this returns only when all are gone.
fn finish(child: Child) -> Output {
    let (id, (sender, output)) = (child.id(), channel());
    std::thread::spawn(move || sender.send(child.wait_with_output().unwrap()));
    output.recv_timeout(DEADLINE).unwrap_or_else(|_| {
        if children(id).is_some() {
            kill(id);
        }
        panic!("the job's processes did not all end");
    })
}

fn kill(id: u32) {
    kill_process(Pid::from_raw(id as i32).unwrap(), Signal::KILL).unwrap();
}

/// A living process's children, in the order of their start.
fn children(id: u32) -> Option<Vec<u32>> {
    let list = fs::read_to_string(format!("/proc/{id}/task/{id}/children")).ok()?;
    Some(
        list.split_whitespace()
            .map(|id| id.parse().unwrap())
            .collect(),
    )
}

fn run_on(train: &str, test: &str, args: &str) -> Output {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("train"), train).unwrap();
    fs::write(folder.path().join("test"), test).unwrap();
    finish(start(
        folder.path().to_str().unwrap(),
        &format!("--train train --test test {args}"),
    ))
}

#[track_caller]
fn json(output: Output) -> Value {
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    serde_json::from_slice(&output.stdout).unwrap()
}

#[track_caller]
fn assert_fails(output: Output, words: &str) {
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(
        matches!(output.status.code(), Some(1 | 2)),
        "{}: {errors}",
        output.status
    );
    assert_eq!(errors.matches(words).count(), 1, "`{words}` in: {errors}");
    assert!(output.stdout.is_empty());
}

fn learns_generated_clicks(transport: &str) {
    let result = json(finish(start(
        ".",
        &format!("--samples 30000 --json --transport {transport}"),
    )));
    let number = |key: &str| result[key].as_f64().unwrap();
    assert_eq!(result["transport"], transport);
    assert_eq!(result["trained_samples"], 60_000);
    assert!(number("auc") > 0.62 && number("logloss") < 0.6, "{result}");
    assert!(number("samples_per_s") > 0.0);
    assert!(0.0 < number("pull_p50_ns") && number("pull_p50_ns") <= number("pull_p99_ns"));
    assert!(0.0 < number("push_p50_ns") && number("push_p50_ns") <= number("push_p99_ns"));
}

#[test]
fn learns_generated_clicks_over_shm() {
    learns_generated_clicks("shm");
}

#[test]
fn learns_generated_clicks_over_tcp() {
    learns_generated_clicks("tcp");
}

#[test]
#[ignore = "needs an RDMA device: scripts/test-rdma"]
fn learns_generated_clicks_in_guest_over_rdma() {
    learns_generated_clicks("rdma");
}

#[test]
fn sixteen_bits_change_the_result_only_a_little() {
    let [wide, narrow] = ["float32", "bfloat16"].map(|dtype| {
        let args = format!("--samples 5000 --workers 1 --servers 1 --json --dtype {dtype}");
        json(finish(start(".", &args)))["logloss"].as_f64().unwrap()
    });
    assert!(
        wide != narrow && (wide - narrow).abs() < 0.002,
        "{wide}, {narrow}"
    );
    assert_fails(
        finish(start(".", "--samples 1000 --workers 1 --dtype int8")),
        "int8",
    );
}

#[test]
fn learns_from_files_of_each_format() {
    for (train, test, transport) in [
        (libsvm(901), libsvm(60), "shm"),
        (libsvm(901), libsvm(60), "tcp"),
        (kaggle(901), native(60), "shm"),
        (native(901), kaggle(60), "tcp"),
    ] {
        let args = format!("--json --workers 3 --batch-size 16 --transport {transport}");
        let result = json(run_on(&train, &test, &args));
        assert_eq!(result["auc"], 1.0, "{result}");
        assert_eq!(
            (&result["trained_samples"], &result["test_samples"]),
            (&1802.into(), &60.into())
        );
    }
}

#[test]
fn one_worker_gets_the_same_model_on_any_servers_and_transport() {
    let loss = |args| {
        json(run_on(&libsvm(500), &libsvm(60), args))["logloss"]
            .as_f64()
            .unwrap()
    };
    assert_eq!(
        loss("--json --workers 1 --servers 1 --transport shm"),
        loss("--json --workers 1 --servers 3 --transport tcp")
    );
}

#[test]
fn prints_progress_and_a_summary_also_with_more_workers_than_samples() {
    let output = run_on(&libsvm(2), &libsvm(60), "--workers 3 --servers 1");
    assert!(output.status.success());
    assert!(String::from_utf8_lossy(&output.stderr).contains("100%  training loss"));
    let summary = String::from_utf8(output.stdout).unwrap();
    for words in [
        "AUC",
        "log loss",
        "samples/s",
        "pull latency",
        "push latency",
        " shm (",
    ] {
        assert!(summary.contains(words), "{summary}");
    }
    // Two samples have 6 features, and the bias: evaluating the others added no row.
    assert!(summary.contains(" 7 rows"), "{summary}");
}

#[test]
fn bad_input_is_reported_once_with_its_cause() {
    let good = libsvm(9);
    assert_fails(
        run_on(&format!("{good}1 x"), &good, ""),
        "train:10: `x` is not of the form",
    );
    assert_fails(run_on(&good, "", ""), "test has no samples");
    assert_fails(
        run_on(&good, &native(9), ""),
        "train is LIBSVM but test is Criteo",
    );
    assert_fails(run_on(&good, &libsvm(1), ""), "AUC needs both");
    assert_fails(run_on(&good, &good, "--lr 1e30"), "training diverged");
    for (args, words) in [
        ("--train absent --test absent", "cannot open absent"),
        (
            "--train /dev/stdin --test absent",
            "/dev/stdin is not a regular file",
        ),
        ("--train alone", "required"),
        ("--transport pigeon", "pigeon"),
        ("--workers 0", "--workers"),
        ("--lr -1", "`lr` must be"),
    ] {
        assert_fails(finish(start(".", args)), words);
    }
}

/// A job that is training, and its guard, two servers and two workers. It would go on for long.
fn job_in_progress() -> (Child, Vec<u32>) {
    let mut job = start(".", "--samples 1000 --epochs 1000000");
    let start = std::time::Instant::now();
    loop {
        let children = children(job.id()).unwrap();
        // A worker's first write is an event for its parent, so a dozen mean that it trains.
        if children.len() == 5 && children[3..].iter().all(|&worker| writes(worker) > 12) {
            return (job, children);
        }
        if start.elapsed() > DEADLINE || job.try_wait().unwrap().is_some() {
            job.kill().unwrap();
            panic!("the job did not start: {:?}", finish(job));
        }
        std::thread::sleep(Duration::from_millis(20));
    }
}

fn writes(id: u32) -> u64 {
    let counters = fs::read_to_string(format!("/proc/{id}/io")).unwrap_or_default();
    let writes = counters
        .lines()
        .find_map(|line| line.strip_prefix("syscw: "));
    writes.map_or(0, |count| count.parse().unwrap())
}

#[test]
fn killing_the_program_leaves_no_process() {
    let (job, children) = job_in_progress();
    kill(job.id());
    assert_eq!(finish(job).status.code(), None);
    for id in &children[1..] {
        let stat = fs::read_to_string(format!("/proc/{id}/stat")).unwrap_or_default();
        assert!(stat.is_empty() || stat.contains(") Z "), "{stat}");
    }
}

#[test]
fn the_death_of_a_server_or_a_worker_ends_the_job_and_is_named() {
    for (place, name) in [(2, "server 1"), (3, "worker 0")] {
        let (job, children) = job_in_progress();
        kill(children[place]);
        assert_fails(
            finish(job),
            &format!("{name} (process {}) was killed by SIGKILL", children[place]),
        );
    }
}
