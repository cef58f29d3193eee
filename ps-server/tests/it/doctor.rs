//! `sparsewire doctor`.

use serde_json::Value;

use crate::jobs::{Running, assert_has, command};
use crate::support::serve;

const DOCTOR: [&str; 2] = [env!("CARGO_BIN_EXE_sparsewire"), "doctor"];
/// Hides any card, so that a host with one gives the same result.
const NO_CARD: (&str, &str) = ("SPARSEWIRE_IB_HCA", "=none");
const NO_RDMA: (&str, &str) = ("SPARSEWIRE_TRANSPORT", "shm,tcp");

#[track_caller]
fn diagnose(args: &[&str], variables: &[(&str, &str)], status: i32) -> Value {
    let mut doctor = command(&DOCTOR);
    doctor.arg("--json").args(args).envs(variables.to_vec());
    let output = Running::start(doctor.env("SPARSEWIRE_LOG", "off")).expect_exit(status);
    let diagnosis: Value = serde_json::from_str(&output).unwrap();
    assert_eq!(diagnosis["ok"], status == 0);
    for check in diagnosis["checks"].as_array().unwrap() {
        assert_eq!(
            check["remedy"].is_null(),
            check["status"] == "ok",
            "{check}"
        );
    }
    diagnosis
}

#[track_caller]
fn expect_check(diagnosis: &Value, name: &str, status: &str, words: &str) {
    let mut checks = diagnosis["checks"].as_array().unwrap().iter();
    let check = checks.find(|check| check["name"] == name);
    let check = check.unwrap_or_else(|| panic!("no {name:?} in {diagnosis}"));
    assert_eq!(check["status"], status, "{check}");
    assert_has(&check.to_string(), words);
}

#[test]
fn reports_the_host_and_tries_each_transport() {
    let text = Running::start(command(&DOCTOR).envs([NO_RDMA])).expect_exit(0);
    let cores = std::thread::available_parallelism().unwrap();
    assert_has(&text, &format!("  {cores} usable of "));
    for name in [
        "in a trial; shmem_enabled",
        "rdma library",
        "rdma devices",
        "memlock",
        "ok      shm self-test",
        "rdma self-test",
        "ok      tcp self-test",
    ] {
        assert_has(&text, name);
    }
}

#[test]
fn a_transport_that_is_needed_and_does_not_work_fails() {
    let diagnosis = diagnose(&[], &[NO_CARD, ("SPARSEWIRE_TRANSPORT", "rdma")], 1);
    expect_check(
        &diagnosis,
        "rdma self-test",
        "failed",
        "SPARSEWIRE_TRANSPORT",
    );
    expect_check(&diagnosis, "tcp self-test", "ok", "rows");
    assert!(diagnosis["rdma"]["problem"].is_string());
}

#[test]
fn a_wrong_setting_is_named() {
    for name in ["SPARSEWIRE_IB_SL", "SPARSEWIRE_TIMEOUT"] {
        expect_check(
            &diagnose(&[], &[(name, "soon")], 1),
            "settings",
            "failed",
            name,
        );
    }
}

#[test]
fn tests_the_path_to_a_server() {
    let (mut server, address) = serve("127.0.0.1:0", &["--transport", "tcp"]);
    let diagnosis = diagnose(&[&address], &[NO_RDMA], 0);
    expect_check(&diagnosis, "path", "ok", "over tcp");
    expect_check(&diagnosis, "tcp path", "ok", "answers");
    expect_check(&diagnosis, "shm path", "absent", "shm");

    let diagnosis = diagnose(&[&address], &[NO_RDMA, ("SPARSEWIRE_TOKEN", "wrong")], 1);
    expect_check(&diagnosis, "path", "failed", "the same SPARSEWIRE_TOKEN");
    server.kill();
    let diagnosis = diagnose(&[&address], &[NO_RDMA], 1);
    expect_check(&diagnosis, "path", "failed", "that the server runs");
}

#[test]
#[ignore = "needs an RDMA device"]
fn in_guest_reports_ports_and_gids_and_reaches_a_server_over_rdma() {
    let (_server, address) = serve("127.0.0.1:0", &["--transport", "rdma"]);
    let diagnosis = diagnose(&[&address], &[], 0);
    expect_check(&diagnosis, "rdma library", "ok", "loaded");
    let device = &diagnosis["rdma"]["devices"][0];
    let port = format!("{}:1", device["name"].as_str().unwrap());
    let gid = format!("GID {}", device["ports"][0]["gid"]["index"]);
    expect_check(&diagnosis, &port, "ok", &gid);
    expect_check(&diagnosis, "rdma self-test", "ok", "rows");
    expect_check(&diagnosis, "path", "ok", "over rdma");

    let diagnosis = diagnose(&[], &[NO_CARD], 1);
    expect_check(&diagnosis, &port, "warning", "SPARSEWIRE_IB_HCA");
    expect_check(&diagnosis, "rdma self-test", "failed", "SPARSEWIRE_IB_HCA");
}
