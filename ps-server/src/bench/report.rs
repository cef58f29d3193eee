//! Results as a table, as JSON, and as raw samples.

use std::fs::File;
use std::io::{self, BufWriter, Write};

use anyhow::{Context, Result};
use serde::Serialize;
use serde_json::{Value, json};

use super::measure::Measured;
use super::{Test, machine};
use crate::cli::bench::Args;

/// Exact percentiles, by nearest rank.
#[derive(Debug, PartialEq, Serialize)]
pub(super) struct Percentiles {
    pub min_ns: u64,
    pub p50_ns: u64,
    pub p99_ns: u64,
    pub p999_ns: u64,
    pub max_ns: u64,
    pub mean_ns: u64,
}

impl Percentiles {
    pub fn of(samples_ns: &[Vec<u64>]) -> Self {
        let mut sorted = samples_ns.concat();
        sorted.sort_unstable();
        let at = |thousandths: usize| {
            let rank = (sorted.len() * thousandths).div_ceil(1000);
            sorted.get(rank.saturating_sub(1)).copied().unwrap_or(0)
        };
        Self {
            min_ns: at(0),
            p50_ns: at(500),
            p99_ns: at(990),
            p999_ns: at(999),
            max_ns: at(1000),
            mean_ns: sorted.iter().sum::<u64>() / sorted.len().max(1) as u64,
        }
    }
}

/// The fields of two objects; those of the second win.
pub(super) fn merged(mut object: Value, more: Value) -> Value {
    if let (Value::Object(object), Value::Object(more)) = (&mut object, more) {
        object.extend(more);
    }
    object
}

pub(super) struct Report<'a> {
    args: &'a Args,
    /// What every line of a run shares.
    common: Value,
    samples: Option<BufWriter<File>>,
    has_heading: bool,
}

impl<'a> Report<'a> {
    pub fn new(args: &'a Args) -> Result<Self> {
        let common = json!({
            "test": args.test.name(),
            "spin": format!("{:?}", args.config()?.get_spin()).to_lowercase(),
            "clients": args.clients,
            "depth": args.depth(),
            "rate": args.rate,
            "cpu": args.cpu,
            "peer_cpu": args.peer_cpu,
            "clock_ns": machine::clock_cost_ns(),
            "machine": machine::describe(),
        });
        let mut report = Self {
            args,
            common,
            samples: None,
            has_heading: false,
        };
        if let Some(path) = &args.samples {
            let file =
                File::create(path).with_context(|| format!("cannot write {}", path.display()))?;
            let mut file = BufWriter::new(file);
            writeln!(file, "{},client,ns", report.amount_name())?;
            report.samples = Some(file);
        }
        Ok(report)
    }

    fn amount_name(&self) -> &'static str {
        match self.args.test {
            Test::Ping | Test::Stream => "bytes",
            Test::Grow => "rows",
            _ => "keys",
        }
    }

    fn record(&self, transport: &str, measured: &Measured, details: Value) -> Value {
        let usage = json!({
            "transport": transport,
            "seconds": measured.elapsed.as_secs_f64(),
            "cpu_percent": measured.own_cpu,
            "peer_cpu_percent": measured.peer_cpu,
        });
        merged(merged(self.common.clone(), usage), details)
    }

    /// Reports one size, number of keys or stage of growth. A sample stands for `burst` operations.
    pub fn line(
        &mut self,
        transport: &str,
        amount: usize,
        burst: u64,
        measured: &Measured,
        details: Value,
    ) -> Result<()> {
        let times = Percentiles::of(&measured.samples_ns);
        let iters = measured.count() * burst;
        let per_s = iters as f64 / measured.elapsed.as_secs_f64();
        let payload_bytes = match details["keys"].as_u64() {
            Some(keys) => keys * u64::from(self.args.dim) * 4,
            None => amount as u64,
        };
        let mut record = merged(self.record(transport, measured, details), json!(times));
        record["iters"] = iters.into();
        record["ops_per_s"] = per_s.into();
        record["bytes_per_s"] = (per_s * payload_bytes as f64).into();
        if self.args.test == Test::Ping {
            record["half_p50_ns"] = (times.p50_ns as f64 / 2.0).into();
        }
        self.save(amount, measured)
            .context("cannot write the samples")?;
        if self.args.json {
            return Ok(writeln!(io::stdout(), "{record}")?);
        }
        Ok(self.print(amount, &record)?)
    }

    pub fn idle(&self, transport: &str, clients: usize, measured: &Measured) -> Result<()> {
        let server = measured
            .peer_cpu
            .context("this kernel does not give a process's CPU time in /proc")?;
        let text = if self.args.json {
            self.record(transport, measured, json!({ "idle_clients": clients }))
                .to_string()
        } else {
            format!(
                "With {clients} idle clients over {transport}, the server used {server}% of a core and the clients {}%.",
                measured.own_cpu
            )
        };
        Ok(writeln!(io::stdout(), "{text}")?)
    }

    fn save(&mut self, amount: usize, measured: &Measured) -> io::Result<()> {
        let Some(file) = &mut self.samples else {
            return Ok(());
        };
        for (client, samples) in measured.samples_ns.iter().enumerate() {
            samples
                .iter()
                .try_for_each(|ns| writeln!(file, "{amount},{client},{ns}"))?;
        }
        file.flush()
    }

    /// Each column's title, field, divisor and decimals.
    fn columns(&self) -> Vec<(&'static str, &'static str, f64, usize)> {
        let micros = |title, field| (title, field, 1e3, 3);
        let mut columns = vec![
            ("iters", "iters", 1.0, 0),
            micros("min", "min_ns"),
            micros("p50", "p50_ns"),
            micros("p99", "p99_ns"),
            micros("p99.9", "p999_ns"),
            micros("max", "max_ns"),
        ];
        match self.args.test {
            Test::Ping => columns.push(micros("half p50", "half_p50_ns")),
            Test::Pull | Test::Push => columns.push(micros("cold mean", "cold_mean_ns")),
            Test::Grow => columns.extend([
                ("ns/row", "ns_per_row", 1.0, 1),
                ("bytes/row", "bytes_per_row", 1.0, 1),
            ]),
            Test::Stream | Test::Idle => {}
        }
        columns.extend([
            ("ops/s", "ops_per_s", 1.0, 0),
            ("MB/s", "bytes_per_s", 1e6, 1),
            ("CPU %", "cpu_percent", 1.0, 0),
            ("peer CPU %", "peer_cpu_percent", 1.0, 0),
        ]);
        columns
    }

    fn heading(&self, record: &Value) -> String {
        let args = self.args;
        let text = |field: &str| record[field].as_str().unwrap_or_default();
        let mut heading = format!(
            "{} over {}: clients {}, depth {}, spin {}\n",
            text("test"),
            text("transport"),
            args.clients,
            args.depth(),
            text("spin")
        );
        if args.test.uses_tables() {
            heading += &format!(
                "{} table of {} x {} on {} pages, {} keys, {}\n",
                if args.bounded { "bounded" } else { "sparse" },
                args.rows,
                args.dim,
                if record["huge_pages"] == true {
                    "huge"
                } else {
                    "small"
                },
                match (args.test, args.zipf) {
                    (Test::Grow, _) => "new",
                    (_, Some(_)) => "Zipf",
                    (_, None) => "uniform",
                },
                if record["mapped_reads"] == true {
                    "read from the server's memory"
                } else {
                    "through the server"
                },
            );
        }
        heading += &format!(
            "Times are whole round trips{} in microseconds{}. Each includes a clock reading of {} ns.\n",
            if args.test == Test::Stream {
                " of a burst"
            } else {
                ""
            },
            if args.rate.is_some() {
                ", from when they were due"
            } else {
                ""
            },
            record["clock_ns"]
        );
        if cfg!(debug_assertions) {
            heading += "This is a debug build: its figures say little.\n";
        }
        heading
    }

    fn print(&mut self, amount: usize, record: &Value) -> io::Result<()> {
        let mut out = io::stdout().lock();
        let columns = self.columns();
        if !std::mem::replace(&mut self.has_heading, true) {
            write!(out, "{}\n{:>9}", self.heading(record), self.amount_name())?;
            columns
                .iter()
                .try_for_each(|(title, ..)| write!(out, " {title:>10}"))?;
            writeln!(out)?;
        }
        write!(out, "{amount:>9}")?;
        for (_, field, divisor, decimals) in columns {
            match record[field].as_f64() {
                Some(value) => write!(out, " {:>10.decimals$}", value / divisor)?,
                None => write!(out, " {:>10}", "-")?,
            }
        }
        writeln!(out)
    }
}

#[cfg(test)]
mod tests {
    use super::Percentiles;

    #[test]
    fn percentiles_are_ranks_over_all_clients() {
        let clients = [(1001..=2000).rev().collect(), (1..=1000).collect()];
        let expected = Percentiles {
            min_ns: 1,
            p50_ns: 1000,
            p99_ns: 1980,
            p999_ns: 1998,
            max_ns: 2000,
            mean_ns: 1000,
        };
        assert_eq!(Percentiles::of(&clients), expected);
    }
}
