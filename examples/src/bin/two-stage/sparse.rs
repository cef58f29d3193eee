//! The sparse stage: owns the table, pools its rows, and applies the gradients that come back.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::time::Instant;

use anyhow::{Context, Result};
use sparsewire::{Client, ClientConfig, Table, TableOptions};
use sparsewire_examples::ctr::model::{self, Batch, DIM};
use sparsewire_examples::ctr::{Samples, Share, generate, metrics};
use sparsewire_pipeline::{Config, Queue, Stage, StageClient, Tensor, Tensors};
use sparsewire_server::{Server, ServerConfig};

use crate::{Args, PATIENCE, Process, loader};

const TEST_SAMPLES: u64 = 4000;

/// Some samples, and the rows that their forward pass used.
struct Pass {
    batch: Batch,
    rows: Vec<f32>,
}

struct SparseStage {
    table: Table,
    /// Where gradients arrive.
    stage: Stage,
    dense: StageClient,
    micro_batches: usize,
}

pub fn run(args: &Args, config: &Config) -> Result<()> {
    let create = |path| File::create(path).with_context(|| format!("cannot write {path:?}"));
    let mut log = args.gradients.as_ref().map(create).transpose()?;
    let server = Server::start(&ServerConfig::default().transport(config.clone()).threads(1))?;
    let client = Client::connect(
        &ClientConfig::default()
            .servers([server.address()])
            .transport(config.clone()),
    )?;
    let options = TableOptions::new(model::optimizer(model::LEARNING_RATE)).init(model::init());
    let table = client.sparse_table("features", DIM, &options)?;

    let micro_batches = args.micro_batches as usize;
    let queue = Queue::builder(8).listen("127.0.0.1:0", config).build()?;
    let stage = Stage::builder()
        .capacity(micro_batches)
        .listen("127.0.0.1:0", config)?;
    let _loader = Process::start(
        "--loader-for",
        queue.address().context("the queue has no address")?,
    )?;
    let _dense = Process::start("--dense-for", stage.address())?;
    let introduction = stage
        .pop(0, config.get_timeout())?
        .context("the dense stage stopped")?;
    let address = str::from_utf8(introduction.tensors.get("address")?.data())?;
    let dense = StageClient::connect(address, config, config.get_timeout())?;
    let this = SparseStage {
        table,
        stage,
        dense,
        micro_batches,
    };

    let (start, mut steps) = (Instant::now(), 0);
    while let Some(message) = queue.pop(PATIENCE)? {
        let grads = this.gradients(steps, &loader::unpack(&message)?)?;
        if let Some(log) = &mut log {
            writeln!(log, "{}", serde_json::to_string(&grads)?)?;
        }
        let (keys, grads): (Vec<_>, Vec<_>) = grads.into_iter().unzip();
        this.table.push(&keys, grads.as_flattened())?;
        steps += 1;
    }
    let rate = steps as f64 * f64::from(model::BATCH_SIZE) / start.elapsed().as_secs_f64();
    let (auc, transport) = (this.evaluate()?, this.dense.transport());
    this.dense.stop()?;
    this.stage.wait(PATIENCE)?;
    println!("{steps} steps over {transport}, {rate:.0} samples a second, test AUC {auc:.4}");
    Ok(())
}

impl SparseStage {
    fn forward(
        &self,
        samples: &Samples,
        chosen: impl Iterator<Item = usize>,
    ) -> Result<(Pass, Tensors)> {
        let mut batch = Batch::default();
        batch.fill(samples, chosen);
        let (mut rows, mut pooled) = (vec![0.0; batch.keys().len() * DIM], Vec::new());
        self.table.pull(batch.keys(), &mut rows)?;
        batch.pool(&rows, &mut pooled);
        let count = batch.labels().len();
        let message = Tensors::new([
            Tensor::from_slice("pooled", &[count, DIM], &pooled)?,
            Tensor::from_slice("labels", &[count], batch.labels())?,
        ])?;
        Ok((Pass { batch, rows }, message))
    }

    /// Each key's gradient, summed over a mini-batch.
    fn gradients(&self, step: u64, samples: &Samples) -> Result<BTreeMap<u64, [f32; DIM]>> {
        let mut in_flight = Vec::new();
        for micro_batch in 0..self.micro_batches {
            let chosen = (micro_batch..samples.len()).step_by(self.micro_batches);
            let (pass, message) = self.forward(samples, chosen)?;
            self.dense
                .send("forward", step, micro_batch as u64, &message, PATIENCE)?;
            in_flight.push(pass);
        }
        let (mut sums, mut grads) = (BTreeMap::new(), Vec::new());
        for _ in 0..self.micro_batches {
            let reply = self
                .stage
                .pop(step, PATIENCE)?
                .context("the dense stage stopped")?;
            let Pass { batch, rows } = &in_flight[reply.micro_batch as usize];
            batch.unpool(rows, reply.tensors.get("grads")?.values()?, &mut grads);
            for (&key, grad) in batch.keys().iter().zip(grads.chunks(DIM)) {
                let sum = sums.entry(key).or_insert([0.0; DIM]);
                sum.iter_mut()
                    .zip(grad)
                    .for_each(|(sum, grad)| *sum += grad);
            }
        }
        Ok(sums)
    }

    fn evaluate(&self) -> Result<f64> {
        let first = generate::SAMPLES;
        let samples = generate::samples(first..first + TEST_SAMPLES, Share::ALL);
        let (_, message) = self.forward(&samples, 0..samples.len())?;
        let results = self
            .dense
            .send_and_recv("predict", &message, &["logits"], PATIENCE)?;
        metrics::auc(results[0].values()?, samples.labels()).context("every label is the same")
    }
}
