//! `sparsewire stats`.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use indicatif::HumanBytes;
use sparsewire::{ClientConfig, ServerStats};

use crate::metrics::text::Plain;

/// Awaited ranks that are named in a line.
const RANKS_NAMED: usize = 16;
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

/// Show a server's tables, memory, clients and requests.
///
/// It uses SPARSEWIRE_TOKEN, and changes nothing on the server.
#[derive(clap::Args)]
pub(super) struct Args {
    /// The address that the server listens on: host:port or unix:PATH
    #[arg(value_name = "ADDR")]
    address: String,
    /// Show it again at this interval, with rates, until interrupted
    #[arg(long, value_name = "SECONDS", num_args = 0..=1, require_equals = true,
          default_missing_value = "1", value_parser = parse_interval)]
    watch: Option<Duration>,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

fn parse_interval(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().filter(|seconds| *seconds >= 0.01);
    let interval = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    interval.ok_or_else(|| "it must be a number of seconds, at least 0.01".into())
}

pub(super) fn run(args: Args) -> anyhow::Result<u8> {
    let (config, mut before) = (ClientConfig::from_env()?, None);
    loop {
        let stats = ServerStats::fetch(&args.address, &config)
            .map_err(|error| anyhow::anyhow!("{}", Plain(error)))?;
        let page = if args.json {
            serde_json::to_string(&stats)? + "\n"
        } else {
            let lead = match args.watch {
                Some(_) if io::stdout().is_terminal() => CLEAR_SCREEN,
                Some(_) if before.is_some() => "\n",
                _ => "",
            };
            lead.to_owned() + &describe(&args.address, &stats, before.as_ref())
        };
        match (io::stdout().write_all(page.as_bytes()), args.watch) {
            (Err(error), _) if error.kind() != io::ErrorKind::BrokenPipe => Err(error)?,
            (Ok(()), Some(interval)) => std::thread::sleep(interval),
            _ => return Ok(0),
        }
        before = Some(stats);
    }
}

/// Rates are taken since `before`, or else since the server started.
fn describe(address: &str, stats: &ServerStats, before: Option<&ServerStats>) -> String {
    let start = ServerStats::default();
    let before = before.filter(|before| before.uptime_ms < stats.uptime_ms);
    let parts = [
        summary(address, stats),
        requests(stats, before.unwrap_or(&start)),
        tables(stats),
    ];
    Vec::from_iter(parts.into_iter().chain(tiers(stats))).join("\n")
}

fn summary(address: &str, stats: &ServerStats) -> String {
    let counts = |counts: &std::collections::BTreeMap<String, u64>| {
        let counts = counts.iter().map(|(name, count)| format!("{name} {count}"));
        let list = counts.reduce(|list, next| list + ", " + &next);
        list.unwrap_or_else(|| "none".into())
    };
    let (seconds, threads) = (stats.uptime_ms / 1000, stats.threads);
    let mut lines = vec![
        [
            "server".into(),
            format!("{address}, up {seconds} s, step {}", stats.step),
        ],
        [
            "health".into(),
            match &*stats.problems {
                [] => format!("ok, threads {threads}"),
                problems => problems.join("; "),
            },
        ],
        [
            "memory".into(),
            format!(
                "{} used, {} allocated, {} on huge pages, limit {}",
                HumanBytes(stats.used_bytes),
                HumanBytes(stats.allocated_bytes),
                HumanBytes(stats.huge_page_bytes),
                HumanBytes(stats.limit_bytes),
            ),
        ],
        [
            "pinned".into(),
            format!("{} for RDMA", HumanBytes(stats.rdma_pinned_bytes)),
        ],
        [
            "clients".into(),
            format!(
                "{}, connected by {}",
                stats.clients,
                counts(&stats.connections)
            ),
        ],
        ["replies".into(), HumanBytes(stats.reply_bytes).to_string()],
        ["errors".into(), counts(&stats.errors)],
    ];
    lines.extend(
        stats
            .workers
            .map(|count| ["workers".into(), count.to_string()]),
    );
    if !stats.barrier_waiting_for.is_empty() {
        lines.push(["barrier".into(), waiting_for(&stats.barrier_waiting_for)]);
    }
    if let Some(it) = &stats.checkpoint {
        lines.push(["loaded".into(), format!("{}, of step {}", it.name, it.step)]);
    }
    if let Some(it) = &stats.follower {
        let lag = it
            .lag_ms
            .map_or("no whole copy yet".into(), |ms| format!("lag {ms} ms"));
        let error = it
            .error
            .as_ref()
            .map_or(String::new(), |it| format!(": {it}"));
        lines.push(["follows".into(), format!("{}, {lag}{error}", it.source)]);
    }
    if let Some(cluster) = &stats.cluster {
        lines.extend(super::cluster::summary(cluster));
        let own = cluster
            .servers
            .iter()
            .rfind(|it| it.address == cluster.address);
        let slots = own.map_or([0; 2], |it| [it.primary_slots, it.backup_slots]);
        let (lag, unapplied) = (
            HumanBytes(cluster.lag_bytes),
            HumanBytes(cluster.unapplied_bytes),
        );
        lines.push([
            "copies".into(),
            format!(
                "primary of {} slots, lag {lag}; backup of {}, unapplied {unapplied}",
                slots[0], slots[1]
            ),
        ]);
    }
    columns(lines, 0..0)
}

fn requests(stats: &ServerStats, before: &ServerStats) -> String {
    let seconds = (stats.uptime_ms - before.uptime_ms).max(1) as f64 / 1000.0;
    let mut lines = vec![["REQUEST", "COUNT", "PER SECOND", "BYTES", "P50", "P99"].map(Into::into)];
    for (kind, sum) in &stats.requests {
        let earlier = before.requests.get(kind).map_or(0, |sum| sum.count);
        let quantile = |share| match sum.quantile_ns(share) {
            None => "-".into(),
            Some(u64::MAX) => "longer".into(),
            Some(ns) => format!("<{:.1?}", Duration::from_nanos(ns)),
        };
        lines.push([
            kind.clone(),
            sum.count.to_string(),
            format!("{:.0}", sum.count.saturating_sub(earlier) as f64 / seconds),
            HumanBytes(sum.bytes).to_string(),
            quantile(0.5),
            quantile(0.99),
        ]);
    }
    columns(lines, 1..6)
}

fn tables(stats: &ServerStats) -> String {
    let mut lines =
        vec![["TABLE", "ROWS", "CANDIDATES", "BYTES", "UPDATES", "ROUND"].map(Into::into)];
    lines.extend(stats.tables.iter().map(|table| {
        [
            table.name.clone(),
            table.rows.to_string(),
            table.candidates.to_string(),
            HumanBytes(table.bytes).to_string(),
            table.updates.to_string(),
            match &table.failure {
                Some(failure) => format!("failed: {failure}"),
                None => waiting_for(&table.waiting_for),
            },
        ]
    }));
    columns(lines, 1..5)
}

/// The tables that have moved rows to disk or have evicted some, if any have.
fn tiers(stats: &ServerStats) -> Option<String> {
    let tables = stats
        .tables
        .iter()
        .filter(|it| it.disk_writes + it.evictions > 0);
    let mut lines = vec![
        [
            "TABLE",
            "IN MEMORY",
            "ON DISK",
            "DISK BYTES",
            "HIT RATE",
            "EVICTED",
        ]
        .map(Into::into),
    ];
    lines.extend(tables.map(|table| {
        [
            table.name.clone(),
            table.rows.saturating_sub(table.disk_rows).to_string(),
            table.disk_rows.to_string(),
            HumanBytes(table.disk_bytes).to_string(),
            table
                .hit_rate()
                .map_or("-".into(), |rate| format!("{:.1}%", 100.0 * rate)),
            table.evictions.to_string(),
        ]
    }));
    (lines.len() > 1).then(|| columns(lines, 1..6))
}

fn waiting_for(ranks: &[u32]) -> String {
    let named: Vec<_> = ranks.iter().take(RANKS_NAMED).map(u32::to_string).collect();
    let list = named.join(", ");
    match ranks.len() {
        0 => "-".into(),
        1 => format!("waiting for rank {list}"),
        2..=RANKS_NAMED => format!("waiting for ranks {list}"),
        all => format!("waiting for ranks {list} and {} more", all - RANKS_NAMED),
    }
}

/// Lines up the cells, those in the columns `numeric` to the right. Every cell is escaped here.
pub(super) fn columns<const N: usize>(
    lines: Vec<[String; N]>,
    numeric: std::ops::Range<usize>,
) -> String {
    let escape = |line: [String; N]| line.map(|cell| Plain(cell).to_string());
    let lines: Vec<_> = lines.into_iter().map(escape).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        let widths = lines.iter().map(|line| line[column].chars().count());
        widths.max().unwrap_or(0)
    });
    let mut page = String::new();
    for line in lines {
        for (column, cell) in line.iter().enumerate() {
            let padding = " ".repeat(widths[column] - cell.chars().count());
            if numeric.contains(&column) {
                page.extend([&padding, cell, "  "]);
            } else {
                page.extend([cell, &padding, "  "]);
            }
        }
        page.truncate(page.trim_end_matches(' ').len());
        page.push('\n');
    }
    page
}
