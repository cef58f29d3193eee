//! The result of a run, for people and as JSON.

use std::fmt;
use std::io::{self, Write};
use std::time::Instant;

use anyhow::{Context, Result};
use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

use crate::Args;
use crate::worker::{Evaluation, Report};

/// How long calls took, in nanoseconds. It travels as pairs of a time and a count.
#[derive(Clone, Serialize, Deserialize)]
#[serde(from = "Vec<(u64, u64)>", into = "Vec<(u64, u64)>")]
pub struct Latencies(Histogram<u64>);

impl Latencies {
    pub fn time<T>(&mut self, call: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let result = call();
        self.0.saturating_record(start.elapsed().as_nanos() as u64);
        result
    }
}

impl Default for Latencies {
    fn default() -> Self {
        const HOUR_NS: u64 = 3_600_000_000_000;
        Self(Histogram::new_with_max(HOUR_NS, 3).expect("the bounds are valid"))
    }
}

impl From<Vec<(u64, u64)>> for Latencies {
    fn from(counts: Vec<(u64, u64)>) -> Self {
        let mut latencies = Self::default();
        for (time_ns, count) in counts {
            latencies.0.saturating_record_n(time_ns, count);
        }
        latencies
    }
}

impl From<Latencies> for Vec<(u64, u64)> {
    fn from(latencies: Latencies) -> Self {
        let recorded = latencies.0.iter_recorded();
        recorded
            .map(|bin| (bin.value_iterated_to(), bin.count_at_value()))
            .collect()
    }
}

#[derive(Serialize)]
pub struct Summary {
    #[serde(flatten)]
    evaluation: Evaluation,
    samples_per_s: f64,
    /// The transports in use, between commas if there is more than one.
    transport: String,
    workers: u32,
    servers: u32,
    /// Over all workers and epochs.
    trained_samples: u64,
    duration_s: f64,
    keys_per_batch: u64,
    pull_p50_ns: u64,
    pull_p99_ns: u64,
    push_p50_ns: u64,
    push_p99_ns: u64,
}

impl Summary {
    pub fn of(args: &Args, reports: &[Report]) -> Result<Self> {
        let (Latencies(mut pulls), Latencies(mut pushes)) = Default::default();
        for report in reports {
            pulls.add(&report.pulls.0)?;
            pushes.add(&report.pushes.0)?;
        }
        let mut transports: Vec<_> = reports
            .iter()
            .flat_map(|report| report.transports.clone())
            .collect();
        transports.sort();
        transports.dedup();
        let trained_samples = reports.iter().map(|report| report.samples).sum();
        let duration_s = reports
            .iter()
            .map(|report| report.duration_s)
            .fold(0.0, f64::max);
        let evaluation = reports.iter().find_map(|report| report.evaluation.clone());
        Ok(Self {
            evaluation: evaluation.context("no worker evaluated the model")?,
            samples_per_s: trained_samples as f64 / duration_s,
            transport: transports.join(","),
            workers: args.workers,
            servers: args.servers,
            trained_samples,
            duration_s,
            keys_per_batch: reports.iter().map(|report| report.keys).sum::<u64>()
                / pulls.len().max(1),
            pull_p50_ns: pulls.value_at_quantile(0.5),
            pull_p99_ns: pulls.value_at_quantile(0.99),
            push_p50_ns: pushes.value_at_quantile(0.5),
            push_p99_ns: pushes.value_at_quantile(0.99),
        })
    }

    pub fn print(&self, json: bool) -> Result<()> {
        let text = if json {
            serde_json::to_string(self)?
        } else {
            self.to_string()
        };
        writeln!(io::stdout(), "{text}").context("cannot print the result")
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Evaluation {
            auc,
            logloss,
            test_samples,
            rows,
        } = self.evaluation;
        let Self {
            samples_per_s,
            trained_samples,
            duration_s,
            workers,
            servers,
            ..
        } = self;
        writeln!(f, "held-out AUC  {auc:.4} on {test_samples} samples")?;
        writeln!(f, "log loss      {logloss:.4}")?;
        writeln!(
            f,
            "samples/s     {samples_per_s:.0} ({trained_samples} in {duration_s:.2} s)"
        )?;
        for (call, p50_ns, p99_ns) in [
            ("pull", self.pull_p50_ns, self.pull_p99_ns),
            ("push", self.push_p50_ns, self.push_p99_ns),
        ] {
            let (p50_us, p99_us, keys) = (
                p50_ns as f64 / 1e3,
                p99_ns as f64 / 1e3,
                self.keys_per_batch,
            );
            writeln!(
                f,
                "{call} latency  p50 {p50_us:.1} us, p99 {p99_us:.1} us for {keys} keys"
            )?;
        }
        writeln!(f, "table         {rows} rows")?;
        write!(
            f,
            "transport     {} (workers: {workers}, servers: {servers})",
            self.transport
        )
    }
}
