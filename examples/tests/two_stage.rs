//! The two-stage example computes what the model does in one process.

use std::collections::HashMap;
use std::process::Command;

use sparsewire::{Client, ClientConfig, TableOptions};
use sparsewire_examples::ctr::model::{self, Batch, DIM};
use sparsewire_examples::ctr::{Share, generate};
use sparsewire_server::{Server, ServerConfig};

const STEPS: usize = 20;
const BATCH_SIZE: usize = model::BATCH_SIZE as usize;

fn gradients_equal_the_one_process_models(transport: &str, micro_batches: usize) {
    let log = tempfile::NamedTempFile::new().unwrap();
    let output = Command::new(env!("CARGO_BIN_EXE_two-stage"))
        .args(["--transport", transport, "--steps", &STEPS.to_string()])
        .args(["--micro-batches", &micro_batches.to_string(), "--gradients"])
        .arg(log.path())
        .env("SPARSEWIRE_TIMEOUT", "120")
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    let summary = String::from_utf8(output.stdout).unwrap();
    assert!(
        summary.starts_with(&format!("{STEPS} steps over {transport},")),
        "{summary}"
    );
    let log = std::fs::read_to_string(log.path()).unwrap();
    assert_eq!(log.lines().count(), STEPS);

    let server = Server::start(&ServerConfig::default().threads(1)).unwrap();
    let client = Client::connect(&ClientConfig::default().servers([server.address()])).unwrap();
    let options = TableOptions::new(model::optimizer(model::LEARNING_RATE)).init(model::init());
    let table = client.sparse_table("features", DIM, &options).unwrap();
    let samples = generate::samples(0..(STEPS * BATCH_SIZE) as u64, Share::ALL);
    let (mut batch, mut pooled, mut grads) = (Batch::default(), Vec::new(), Vec::new());
    // Micro-batches change the order of a sum, and so its rounding. Without them nothing differs.
    let tolerance = if micro_batches == 1 { 0.0 } else { 1e-4 };
    for (step, line) in log.lines().enumerate() {
        batch.fill(&samples, step * BATCH_SIZE..(step + 1) * BATCH_SIZE);
        let mut rows = vec![0.0; batch.keys().len() * DIM];
        table.pull(batch.keys(), &mut rows).unwrap();
        batch.pool(&rows, &mut pooled);
        model::backward(&mut pooled, batch.labels());
        batch.unpool(&rows, &pooled, &mut grads);
        table.push(batch.keys(), &grads).unwrap();

        let staged: HashMap<u64, [f32; DIM]> = serde_json::from_str(line).unwrap();
        assert_eq!(staged.len(), batch.keys().len());
        let staged = batch.keys().iter().flat_map(|key| staged[key]);
        for (got, expected) in staged.zip(&grads) {
            let limit = tolerance * expected.abs().max(0.1);
            assert!(
                (got - expected).abs() <= limit,
                "step {step}: {got}, not {expected}"
            );
        }
    }
}

#[test]
fn whole_mini_batches_give_the_same_gradients_exactly() {
    gradients_equal_the_one_process_models("shm", 1);
}

#[test]
fn micro_batches_give_the_same_gradients_over_shm() {
    gradients_equal_the_one_process_models("shm", 4);
}

#[test]
fn micro_batches_give_the_same_gradients_over_tcp() {
    gradients_equal_the_one_process_models("tcp", 7);
}

#[test]
#[ignore = "needs an RDMA device"]
fn micro_batches_give_the_same_gradients_over_rdma_in_guest() {
    gradients_equal_the_one_process_models("rdma", 4);
}
