//! `sparsewire bench`, run small. These check what it reports, not how fast anything is.

use std::process::Stdio;
use std::time::{Duration, Instant};

use serde_json::Value;
use sparsewire::{Client, ClientConfig, Optimizer, TableOptions};

use crate::support::{PATIENCE, Process, serve, sparsewire};

fn run(args: &str) -> Result<String, String> {
    let mut command = sparsewire();
    command.arg("bench").args(args.split_whitespace());
    let output = command.env("SPARSEWIRE_TIMEOUT", "120").output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() {
        Ok(text(output.stdout))
    } else {
        Err(text(output.stderr))
    }
}

fn records(args: &str) -> Vec<Value> {
    let output = run(&format!("{args} --json")).unwrap();
    output
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

fn column(records: &[Value], field: &str) -> Vec<u64> {
    records
        .iter()
        .map(|record| record[field].as_u64().unwrap())
        .collect()
}

fn assert_timed(records: &[Value], transport: &str) {
    for record in records {
        assert_eq!(record["transport"], transport);
        let times = ["min_ns", "p50_ns", "p99_ns", "p999_ns", "max_ns"]
            .map(|field| record[field].as_u64().unwrap());
        assert!(times[0] > 0 && times.is_sorted(), "{record}");
        assert!(record["machine"]["cores"].as_u64().unwrap() > 0);
    }
}

fn listen(args: &str) -> (Process, String) {
    let mut command = sparsewire();
    command
        .arg("bench")
        .args(args.split_whitespace())
        .args(["--listen", "127.0.0.1:0"]);
    let mut peer = Process(command.stdout(Stdio::piped()).spawn().unwrap());
    let address = peer.expect_line("listening on ");
    (peer, address)
}

fn messages_of_each_size_get_a_line(transport: &str) {
    for (test, load) in [("ping", "--depth 3"), ("stream", "--burst 4")] {
        let lines = records(&format!(
            "{test} {load} --transport {transport} --size 0,3,8,300KiB --iters 12 --clients 2 --check"
        ));
        assert_timed(&lines, transport);
        assert_eq!(column(&lines, "size"), [0, 3, 8, 300 << 10]);
        assert_eq!(column(&lines, "iters"), [24; 4]);
    }
}

fn calls_of_each_size_get_a_line(transport: &str) {
    for (test, load) in [
        ("pull", "--zipf --pushers 1"),
        ("push", "--depth 3 --clients 2 --bounded"),
    ] {
        let lines = records(&format!(
            "{test} {load} --transport {transport} --keys 1,100 --dim 5 --rows 1000 --iters 10 --check"
        ));
        assert_timed(&lines, transport);
        assert_eq!(column(&lines, "keys"), [1, 100]);
        assert_eq!(
            lines[1]["mapped_reads"],
            test == "pull" && transport == "shm"
        );
        assert_eq!(
            lines[1]["pushers_per_s"].as_f64().unwrap() > 0.0,
            test == "pull"
        );
        assert!(
            lines[1]["cold_first_ns"].as_u64().unwrap() > 0 && lines[1]["huge_pages"].is_boolean()
        );
    }
}

on_every_transport!(
    messages_of_each_size_get_a_line,
    calls_of_each_size_get_a_line
);

#[test]
fn a_sweep_crosses_the_size_of_its_own_plan() {
    let sizes: Vec<_> = (30..70).map(|size| size.to_string()).collect();
    assert_eq!(
        records(&format!("ping --size {} --iters 1", sizes.join(","))).len(),
        40
    );
    let lines = records(
        "pull --sweep --rows 100 --dim 2 --iters 2 --depth 2 --check --no-mapped-reads --idle-clients 2",
    );
    assert_eq!(
        column(&lines, "keys"),
        Vec::from_iter((0..=14).map(|power| 1 << power))
    );
    assert!(lines.iter().all(|line| line["mapped_reads"] == false));
}

#[test]
fn saved_samples_give_the_reported_figures() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("samples.csv");
    let line = &records(&format!(
        "ping --iters 21 --rate 200 --samples {}",
        path.display()
    ))[0];
    let text = std::fs::read_to_string(path).unwrap();
    let rows = text.strip_prefix("bytes,client,ns\n").unwrap().lines();
    let mut samples: Vec<u64> = rows
        .map(|row| row.strip_prefix("8,0,").unwrap().parse().unwrap())
        .collect();
    samples.sort_unstable();
    assert_eq!(samples.len(), 21);
    assert_eq!(line["p50_ns"], samples[10]);
    assert_eq!(line["half_p50_ns"], samples[10] as f64 / 2.0);
    assert!(
        line["seconds"].as_f64().unwrap() >= 0.1,
        "21 starts, 5 ms apart"
    );
}

#[test]
fn the_table_labels_whole_and_half_round_trips() {
    let cpus = rustix::thread::sched_getaffinity(None).unwrap();
    let cpu = (0..).find(|&cpu| cpus.is_set(cpu)).unwrap();
    let text = run(&format!(
        "ping --seconds 0.02 --spin never --cpu {cpu} --peer-cpu {cpu}"
    ))
    .unwrap();
    for label in [
        "over shm",
        "whole round trips",
        "half p50",
        "p99.9",
        "clock",
        "peer CPU",
    ] {
        assert!(text.contains(label), "{label} in {text}");
    }
}

#[test]
fn growth_and_idleness_are_reported() {
    let lines = records("grow --rows 1000 --keys 50 --dim 8");
    assert_eq!(
        column(&lines, "rows"),
        Vec::from_iter((1..=10).map(|tenth| tenth * 100))
    );
    assert!(lines[9]["bytes_per_row"].as_f64().unwrap() >= 64.0);
    let line = &records("idle --idle-clients 3 --seconds 0.05")[0];
    assert!(line["idle_clients"] == 3 && line["peer_cpu_percent"].is_number());
}

#[test]
fn the_two_ends_run_apart() {
    let (peer, address) = listen("ping --once");
    assert_timed(
        &records(&format!(
            "stream --connect {address} --iters 10 --transport tcp"
        )),
        "tcp",
    );
    peer.expect_success();

    let (_peer, address) = listen("pull");
    assert_timed(
        &records(&format!("push --connect {address} --iters 5 --rows 100")),
        "shm",
    );
    let error = run(&format!("ping --connect {address}")).unwrap_err();
    assert!(error.contains("bench ping --listen"), "{error}");
}

#[test]
fn on_a_real_server_it_leaves_only_a_named_table_and_overwrites_none() {
    let (_server, address) = serve("127.0.0.1:0", &[]);
    let client = Client::connect(&ClientConfig::default().servers([&address])).unwrap();
    let mine = client
        .sparse_table("mine", 2, &TableOptions::new(Optimizer::adagrad(0.01)))
        .unwrap();
    mine.assign(&[3], &[8.0, 9.0]).unwrap();

    let small = format!("--connect {address} --iters 5 --rows 100 --dim 2");
    for test in ["pull", "push --table kept", "pull --check --table kept"] {
        run(&format!("{test} {small}")).unwrap();
    }
    let error = run(&format!("pull {small} --table mine")).unwrap_err();
    assert!(error.contains("choose another name"), "{error}");
    let names: Vec<_> = client
        .list_tables()
        .unwrap()
        .into_iter()
        .map(|spec| spec.name)
        .collect();
    assert_eq!(names, ["mine", "kept"]);
    assert_eq!(mine.len().unwrap(), 1);

    client
        .open_table("kept")
        .unwrap()
        .assign(&[50], &[-1.0, 0.0])
        .unwrap();
    let error = run(&format!("pull {small} --check --table kept")).unwrap_err();
    assert!(error.contains("key 50 gave a wrong or torn row"), "{error}");
}

#[test]
fn its_peer_ends_when_it_is_killed() {
    let mut command = sparsewire();
    command.args("bench ping --size 8,8,8,8,8,8,8,8,8,8 --seconds 0.5 --rate 20 --json".split(' '));
    let mut bench = Process(
        command
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap(),
    );
    bench.expect_line("p50_ns");
    let id = bench.0.id();
    let stats = std::fs::read_dir("/proc")
        .unwrap()
        .map(|entry| entry.unwrap().path().join("stat"));
    let state_and_parent = |path: &std::path::Path| {
        let stat = std::fs::read_to_string(path).ok()?;
        let mut fields = stat.rsplit_once(") ")?.1.split(' ');
        Some((
            fields.next()?.to_owned(),
            fields.next()?.parse::<u32>().ok()?,
        ))
    };
    let peers: Vec<_> = stats
        .filter(|path| state_and_parent(path).is_some_and(|(_, parent)| parent == id))
        .collect();
    assert_eq!(peers.len(), 1);
    bench.kill();
    let start = Instant::now();
    while state_and_parent(&peers[0]).is_some_and(|(state, _)| state != "Z") {
        assert!(start.elapsed() < PATIENCE, "the peer lives on");
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[test]
fn flags_that_cannot_work_are_refused_by_name() {
    for (args, cause) in [
        ("ping --keys 4", "--keys does not apply to ping"),
        ("pull --size 4", "--size does not apply to pull"),
        ("ping --iters 0", "--iters"),
        ("ping --size 2GiB", "1 GiB"),
        ("pull --rows 0", "--rows"),
        ("pull --zipf=-1", "--zipf"),
        ("ping --cpu 99999", "core 99999"),
        ("ping --transport pigeon", "pigeon"),
        ("ping --seconds nan", "--seconds"),
    ] {
        let error = run(args).unwrap_err();
        assert!(error.contains(cause), "{args}: {error}");
    }
}
