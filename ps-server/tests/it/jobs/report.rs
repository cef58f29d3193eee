//! `sparsewire doctor --report` on one host. `scripts/test-launchers` tries it on several.

use serde_json::Value;

use super::nodes::{job_id, srun};
use super::torchrun::torchrun;
use super::*;

const REPORT: [&str; 4] = [SPARSEWIRE, "doctor", "--report", "report.json"];

/// Runs the processes, of which the first exits with `status`, and returns their output and the file.
fn report(processes: Vec<Command>, transports: &str, status: i32) -> (String, Value) {
    let directory = tempfile::tempdir().unwrap();
    let start = |mut it: Command| {
        Running::start(
            it.current_dir(&directory)
                .env("SPARSEWIRE_TRANSPORT", transports),
        )
    };
    let all = Vec::from_iter(processes.into_iter().map(start));
    let statuses = [status].into_iter().chain(std::iter::repeat(0));
    let output = all
        .into_iter()
        .zip(statuses)
        .map(|(it, status)| it.expect_exit(status))
        .collect();
    let report: Value =
        serde_json::from_slice(&fs::read(directory.path().join(REPORT[3])).unwrap()).unwrap();
    assert_eq!(
        (&report["complete"], &report["ok"]),
        (&true.into(), &(status == 0).into())
    );
    (output, report)
}

#[test]
fn alone_it_times_each_transport_and_keeps_no_secret() {
    let mut doctor = command(&REPORT);
    doctor.envs([
        ("SPARSEWIRE_TOKEN", "hush-1"),
        ("SPARSEWIRE_ETCD_PASSWORD", "hush-2"),
        ("SPARSEWIRE_JOB", "named-hush-1"),
        (
            "SPARSEWIRE_CHECKPOINT_DIR",
            "s3://me:hush-3@bucket/x?signature=hush-4",
        ),
        ("UNRELATED", "hush-5"),
    ]);
    let (output, report) = report(vec![doctor], "shm,tcp", 0);
    assert!(!format!("{output}{report}").contains("hush"), "{report}");
    let variables = &report["hosts"][0]["variables"];
    assert_eq!(variables["SPARSEWIRE_TOKEN"], "<hidden>");
    assert_eq!(
        variables["SPARSEWIRE_CHECKPOINT_DIR"],
        "s3://<hidden>@bucket/x?<hidden>"
    );
    let pairs = report["pairs"].as_array().unwrap();
    assert_eq!(
        Vec::from_iter(pairs.iter().map(|it| &it["transport"])),
        ["shm", "tcp"]
    );
    for pair in pairs {
        for name in [
            "ping_8_bytes",
            "pull_1_key",
            "pull_1024_keys",
            "push_1024_keys",
        ] {
            let at = |percentile: &str| pair["timings"][name][percentile].as_f64().unwrap();
            assert!(0.0 < at("p50_us") && at("p50_us") <= at("p99_us"), "{pair}");
        }
    }
}

#[test]
fn under_each_launcher_one_process_speaks_for_the_host() {
    let job = job_id();
    for processes in [
        vec![launch("--workers 3", &REPORT)],
        torchrun(2, free_port(), &REPORT),
        [0, 1]
            .map(|task| srun(&job, task, 2, command(&REPORT)))
            .into(),
    ] {
        let (output, report) = report(processes, "tcp", 0);
        assert_eq!(after(&output, "written to "), [REPORT[3]]);
        assert_eq!(report["hosts"].as_array().unwrap().len(), 1);
        assert_eq!(report["pairs"][0]["status"], "ok");
    }
}

#[test]
fn what_goes_wrong_is_in_the_report() {
    let mut first = srun(&job_id(), 0, 3, command(&REPORT));
    first.env("SPARSEWIRE_ROUND_TIMEOUT", "2");
    let (_, partial) = report(vec![first], "tcp", 1);
    assert_has(&partial["checks"].to_string(), "ranks 1, 2 did not come");

    let (output, wrong) = report(vec![command(&REPORT)], "pigeon", 1);
    assert_has(&output, "unknown transport");
    assert_eq!(wrong["hosts"][0]["checks"][0]["status"], "failed");

    let mut nowhere = command(&[SPARSEWIRE, "doctor", "--report", "/dev/null/x"]);
    assert_has(
        &Running::start(&mut nowhere).expect_exit(1),
        "cannot write the report",
    );
}

#[test]
#[ignore = "needs an RDMA device and perftest"]
fn in_guest_rdma_is_timed_beside_perftest() {
    let (output, report) = report(vec![command(&REPORT)], "rdma", 0);
    let pair = &report["pairs"][0];
    assert_eq!(
        (&pair["transport"], &pair["status"]),
        (&"rdma".into(), &"ok".into())
    );
    for index in [0, 1] {
        assert!(pair["perftest"][index]["value"].is_number(), "{output}");
    }
}
