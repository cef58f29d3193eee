//! One worker: pulls a batch's rows, works out their gradients, and pushes them.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use sparsewire::{Client, ClientConfig, Table, TableOptions};
use sparsewire_examples::ctr::model::{self, Batch, DIM};
use sparsewire_examples::ctr::{Samples, Share, generate, metrics, read};

use crate::Args;
use crate::job::Event;
use crate::summary::Latencies;

/// How often a worker reports its progress, besides at the end of an epoch.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(50);
const EVALUATION_BATCH: usize = 1024;
const DIVERGED: &str = "training diverged: lower --lr";

/// What a worker did.
#[derive(Default, Serialize, Deserialize)]
pub struct Report {
    pub samples: u64,
    pub keys: u64,
    /// From the barrier before training to the one after it.
    pub duration_s: f64,
    pub pulls: Latencies,
    pub pushes: Latencies,
    /// What was chosen for each server.
    pub transports: Vec<String>,
    /// From rank 0 only.
    pub evaluation: Option<Evaluation>,
}

/// The trained model on the held-out samples.
#[derive(Clone, Serialize, Deserialize)]
pub struct Evaluation {
    pub auc: f64,
    pub logloss: f64,
    pub test_samples: usize,
    /// The table's size.
    pub rows: u64,
}

pub fn run(args: &Args) -> Result<()> {
    let client = Client::join(&ClientConfig::from_env()?)?;
    let rank = client.rank().context("this process is no worker")?;
    let (samples, held_out) = load(args, rank)?;
    Event::Ready {
        samples: samples.len() as u64 * u64::from(args.epochs),
    }
    .send()?;

    let options = TableOptions::new(model::optimizer(args.lr))
        .init(model::init())
        .dtype(args.dtype);
    let table = client.sparse_table("features", DIM, &options)?;

    client.barrier()?;
    let start = Instant::now();
    let mut report = train(args, rank, &table, &samples)?;
    client.barrier()?;
    report.duration_s = start.elapsed().as_secs_f64();

    report.transports = client.transports().to_vec();
    report.evaluation = held_out
        .map(|samples| evaluate(&table, &samples))
        .transpose()?;
    client.close()?;
    Event::Finished(Box::new(report)).send()
}

fn train(args: &Args, rank: u32, table: &Table, samples: &Samples) -> Result<Report> {
    let mut report = Report::default();
    let mut rng = fastrand::Rng::with_seed(rank.into());
    let mut order: Vec<usize> = (0..samples.len()).collect();
    let mut batch = Batch::default();
    let (mut rows, mut pooled, mut grads) = (Vec::new(), Vec::new(), Vec::new());
    let mut progress = Progress::default();
    for _ in 0..args.epochs {
        rng.shuffle(&mut order);
        for chosen in order.chunks(args.batch_size as usize) {
            batch.fill(samples, chosen.iter().copied());
            rows.resize(batch.keys().len() * DIM, 0.0);
            report.pulls.time(|| table.pull(batch.keys(), &mut rows))?;

            batch.pool(&rows, &mut pooled);
            progress.add(&pooled, batch.labels())?;
            model::backward(&mut pooled, batch.labels());
            batch.unpool(&rows, &pooled, &mut grads);

            report.pushes.time(|| table.push(batch.keys(), &grads))?;
            report.samples += chosen.len() as u64;
            report.keys += batch.keys().len() as u64;
        }
        progress.send()?;
    }
    Ok(report)
}

fn evaluate(table: &Table, samples: &Samples) -> Result<Evaluation> {
    let mut batch = Batch::default();
    let (mut rows, mut pooled, mut logits) = (Vec::new(), Vec::new(), Vec::new());
    for first in (0..samples.len()).step_by(EVALUATION_BATCH) {
        batch.fill(samples, first..samples.len().min(first + EVALUATION_BATCH));
        rows.resize(batch.keys().len() * DIM, 0.0);
        table.pull(batch.keys(), &mut rows)?;
        batch.pool(&rows, &mut pooled);
        logits.extend(model::logits(&pooled));
    }
    let logloss = metrics::log_loss(&logits, samples.labels());
    ensure!(logloss.is_finite(), DIVERGED);
    Ok(Evaluation {
        auc: metrics::auc(&logits, samples.labels())
            .context("the held-out samples have one label")?,
        logloss,
        test_samples: samples.len(),
        rows: table.len()?,
    })
}

/// This worker's share of the training samples, and for rank 0 the held-out ones.
fn load(args: &Args, rank: u32) -> Result<(Samples, Option<Samples>)> {
    let share = Share {
        rank: rank.into(),
        workers: args.workers.into(),
    };
    let (Some(train), Some(test)) = (&args.train, &args.test) else {
        let held_out = args.samples..args.samples + args.samples / 10;
        let held_out = (rank == 0).then(|| generate::samples(held_out, Share::ALL));
        return Ok((generate::samples(0..args.samples, share), held_out));
    };
    let (samples, format) = read_file(train, share)?;
    if rank != 0 {
        return Ok((samples, None));
    }
    let (held_out, test_format) = read_file(test, Share::ALL)?;
    let (train, test) = (train.display(), test.display());
    ensure!(
        format == test_format,
        "{train} is {format} but {test} is {test_format}"
    );
    ensure!(
        held_out.labels().contains(&true) && held_out.labels().contains(&false),
        "all samples in {test} have the same label, and AUC needs both"
    );
    Ok((samples, Some(held_out)))
}

fn read_file(path: &Path, share: Share) -> Result<(Samples, read::Format)> {
    ensure!(
        path.is_file() || !path.exists(),
        "{} is not a regular file, and every worker has to read it from its start",
        path.display()
    );
    read::file(path, share)
}

/// The predictions since the last progress report.
#[derive(Default)]
struct Progress {
    logits: Vec<f32>,
    labels: Vec<bool>,
    since: Option<Instant>,
}

impl Progress {
    fn add(&mut self, pooled: &[f32], labels: &[bool]) -> Result<()> {
        for logit in model::logits(pooled) {
            ensure!(logit.is_finite(), DIVERGED);
            self.logits.push(logit);
        }
        self.labels.extend(labels);
        if self.since.get_or_insert_with(Instant::now).elapsed() >= PROGRESS_INTERVAL {
            self.send()?;
        }
        Ok(())
    }

    fn send(&mut self) -> Result<()> {
        if self.since.take().is_some() {
            let loss = metrics::log_loss(&self.logits, &self.labels);
            Event::Trained {
                samples: self.labels.len() as u64,
                loss,
            }
            .send()?;
            self.logits.clear();
            self.labels.clear();
        }
        Ok(())
    }
}
