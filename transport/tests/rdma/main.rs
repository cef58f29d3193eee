//! The RDMA backend through its public interface.
//!
//! The tests in `in_guest` run on the kernel's Soft-RoCE driver, through `scripts/test-rdma`. Those
//! on the simulated card are beside the backend, which keeps that card out of the shipped build.
#![cfg(not(loom))]

mod in_guest;

use std::process::Command;

use sparsewire_transport::rdma::Rdma;
use sparsewire_transport::{Config, ErrorKind};

#[test]
fn a_bad_variable_fails_the_configuration() {
    if std::env::var_os("SPARSEWIRE_IB_SL").is_some_and(|value| value == "16") {
        let error = Config::from_env().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Config);
        return println!("refused: {error}");
    }
    let mut again = Command::new(std::env::current_exe().unwrap());
    again.args([
        "--exact",
        "a_bad_variable_fails_the_configuration",
        "--nocapture",
    ]);
    let output =
        String::from_utf8(again.env("SPARSEWIRE_IB_SL", "16").output().unwrap().stdout).unwrap();
    assert!(
        output.contains("refused: SPARSEWIRE_IB_SL is \"16\", but must be a number from 0 to 15"),
        "{output}"
    );
}

#[test]
fn a_misspelt_override_is_refused() {
    let error = Rdma::from_env_with(&[("SPARSEWIRE_IB_GID", "1")]).unwrap_err();
    assert_eq!(
        error.to_string(),
        "SPARSEWIRE_IB_GID is not an RDMA setting"
    );
}

#[test]
fn a_variable_of_nccl_is_followed_unless_ours_is_set() {
    let is_followed = |ours| {
        let rdma = Rdma::from_env_with(&[("NCCL_IB_SL", "3"), ("SPARSEWIRE_IB_SL", ours)]);
        rdma.unwrap()
            .report(None)
            .followed
            .contains(&"NCCL_IB_SL=3".into())
    };
    assert!(is_followed("") && !is_followed("0"));
}
