//! A server's statistics as OpenMetrics text, which Prometheus reads.

use std::collections::BTreeSet;
use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet, text};
use prometheus_client::metrics::MetricType::{self, Counter, Gauge, Histogram};
use prometheus_client::registry::Registry;
use sparsewire::cluster::ClusterStats;
use sparsewire::{ServerStats, TableStats};

pub(super) const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Each awaited rank is a series, so only the first few are named.
const RANKS_NAMED: usize = 32;

/// How much a page tells about the tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Detail {
    /// A series for each table, with its name.
    ByTable,
    /// Only figures of all tables together.
    Totals,
}

pub(super) fn render(stats: ServerStats, detail: Detail) -> String {
    let (mut registry, mut page) = (Registry::with_prefix("sparsewire"), String::new());
    registry.register_collector(Box::new(Snapshot(stats, detail)));
    text::encode(&mut page, &registry).expect("a string takes any text");
    page
}

#[derive(Debug)]
struct Snapshot(ServerStats, Detail);

type Labels = Vec<(&'static str, String)>;

fn by(label: &'static str, value: impl ToString) -> Labels {
    vec![(label, value.to_string())]
}

fn value(mut encoder: MetricEncoder<'_>, kind: MetricType, value: u64) -> fmt::Result {
    match kind {
        Counter => encoder.encode_counter::<NoLabelSet, _, u64>(&value, None),
        _ => encoder.encode_gauge(&value.min(i64::MAX as u64)),
    }
}

struct Page<'a>(DescriptorEncoder<'a>);

impl Page<'_> {
    fn single(&mut self, kind: MetricType, name: &str, help: &str, number: u64) -> fmt::Result {
        value(
            self.0.encode_descriptor(name, help, None, kind)?,
            kind,
            number,
        )
    }

    fn family(
        &mut self,
        kind: MetricType,
        name: &str,
        help: &str,
        mut series: impl Iterator<Item = (Labels, u64)>,
    ) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, kind)?;
        series.try_for_each(|(labels, number)| value(family.encode_family(&labels)?, kind, number))
    }

    fn server(&mut self, stats: &ServerStats) -> fmt::Result {
        let mut gauge = |name, help, number| self.single(Gauge, name, help, number);
        gauge(
            "uptime_seconds",
            "Time since the start.",
            stats.uptime_ms / 1000,
        )?;
        gauge("threads", "Serving threads.", stats.threads as u64)?;
        gauge(
            "healthy",
            "Whether all of them turn.",
            stats.problems.is_empty().into(),
        )?;
        gauge("used_bytes", "Memory that tables occupy.", stats.used_bytes)?;
        gauge(
            "allocated_bytes",
            "Memory taken for tables.",
            stats.allocated_bytes,
        )?;
        gauge(
            "huge_page_bytes",
            "Of that, on huge pages.",
            stats.huge_page_bytes,
        )?;
        gauge("limit_bytes", "The memory limit.", stats.limit_bytes)?;
        gauge(
            "rdma_pinned_bytes",
            "Pinned for RDMA.",
            stats.rdma_pinned_bytes,
        )?;
        gauge(
            "clients",
            "Connected, or free to resume.",
            stats.clients as u64,
        )?;
        gauge(
            "workers",
            "Workers in the job, or 0.",
            stats.workers.unwrap_or(0).into(),
        )?;
        gauge("step", "The global step.", stats.step)?;
        if let Some(follower) = &stats.follower {
            let help = "Whether something keeps it from catching up.";
            gauge("follower_failing", help, follower.error.is_some().into())?;
            if let Some(lag_ms) = follower.lag_ms {
                let help = "It has all that its source had so long ago.";
                gauge("follower_lag_milliseconds", help, lag_ms)?;
            }
        }
        if let Some(checkpoint) = &stats.checkpoint {
            let help = "When the loaded checkpoint was saved.";
            gauge(
                "checkpoint_timestamp_seconds",
                help,
                checkpoint.saved_at_ms / 1000,
            )?;
        }
        let ranks = &stats.barrier_waiting_for;
        gauge(
            "barrier_missing_workers",
            "Workers awaited.",
            ranks.len() as u64,
        )?;
        let named = ranks
            .iter()
            .take(RANKS_NAMED)
            .map(|rank| (by("rank", rank), 1));
        self.family(Gauge, "barrier_waiting_for", "An awaited rank.", named)
    }

    fn tables(&mut self, tables: &[TableStats]) -> fmt::Result {
        let mut each = |kind, name, help, number: fn(&TableStats) -> u64| {
            let series = tables.iter().map(|t| (by("table", &t.name), number(t)));
            self.family(kind, name, help, series)
        };
        each(Gauge, "table_rows", "Stored rows.", |t| t.rows)?;
        each(Gauge, "table_candidates", "Keys not admitted.", |t| {
            t.candidates
        })?;
        each(Gauge, "table_bytes", "Rows, state and index.", |t| t.bytes)?;
        each(Gauge, "table_disk_rows", "Of the rows, on disk.", |t| {
            t.disk_rows
        })?;
        each(Gauge, "table_disk_bytes", "Space on disk.", |t| {
            t.disk_bytes
        })?;
        each(
            Counter,
            "table_lookups",
            "Keys used since memory filled.",
            |t| t.lookups,
        )?;
        each(
            Counter,
            "table_disk_reads",
            "Of those, read from disk.",
            |t| t.disk_reads,
        )?;
        each(Counter, "table_disk_writes", "Rows moved to disk.", |t| {
            t.disk_writes
        })?;
        each(
            Counter,
            "table_evictions",
            "Rows gone by max_rows or ttl.",
            |t| t.evictions,
        )?;
        each(Counter, "table_updates", "Pushes or rounds.", |t| t.updates)?;
        each(Gauge, "table_failed", "Whether it has failed.", |t| {
            t.failure.is_some().into()
        })?;
        each(Gauge, "round_missing_workers", "Workers awaited.", |t| {
            t.waiting_for.len() as u64
        })?;
        let named = tables.iter().flat_map(|table| {
            let ranks = table.waiting_for.iter().take(RANKS_NAMED);
            ranks.map(|rank| ([by("table", &table.name), by("rank", rank)].concat(), 1))
        });
        self.family(Gauge, "round_waiting_for", "An awaited rank.", named)
    }

    /// The tables' gauges without the label. A sum of their counters would fall with each drop.
    fn totals(&mut self, tables: &[TableStats]) -> fmt::Result {
        let mut sum = |name, help, number: fn(&TableStats) -> u64| {
            self.single(Gauge, name, help, tables.iter().map(number).sum())
        };
        sum("table_rows", "Stored rows.", |t| t.rows)?;
        sum("table_candidates", "Keys not admitted.", |t| t.candidates)?;
        sum("table_bytes", "Rows, state and index.", |t| t.bytes)?;
        sum("table_disk_rows", "Of the rows, on disk.", |t| t.disk_rows)?;
        sum("table_disk_bytes", "Space on disk.", |t| t.disk_bytes)?;
        sum("table_failed", "Tables that have failed.", |t| {
            t.failure.is_some().into()
        })?;
        let ranks: BTreeSet<_> = tables.iter().flat_map(|t| &t.waiting_for).collect();
        let missing = ranks.len() as u64;
        self.single(Gauge, "round_missing_workers", "Workers awaited.", missing)?;
        let named = ranks.iter().take(RANKS_NAMED).map(|r| (by("rank", r), 1));
        self.family(Gauge, "round_waiting_for", "An awaited rank.", named)
    }

    fn cluster(&mut self, cluster: &ClusterStats) -> fmt::Result {
        let own = cluster
            .servers
            .iter()
            .rfind(|it| it.address == cluster.address);
        let slots = own.map_or([0; 2], |it| [it.primary_slots, it.backup_slots]);
        let up = cluster.servers.iter().filter(|it| it.state == "up").count();
        let gauges = [
            (
                "cluster_healthy",
                "Whether all copies are in place.",
                cluster.healthy.into(),
            ),
            ("cluster_epoch", "That of the map.", cluster.epoch),
            ("cluster_servers_up", "Servers that take copies.", up as u64),
            (
                "cluster_replicas",
                "Copies that a shard should have.",
                cluster.replicas as u64,
            ),
            (
                "cluster_short_shards",
                "Shards with fewer.",
                cluster.short_shards.len() as u64,
            ),
            (
                "cluster_moves",
                "Copies that are being made.",
                cluster.moves.len() as u64,
            ),
            (
                "cluster_problems",
                "Things that need an operator.",
                cluster.problems.len() as u64,
            ),
            ("primary_slots", "Slots that this server leads.", slots[0]),
            ("backup_slots", "Slots that it backs up.", slots[1]),
            (
                "replication_lag_bytes",
                "Writes that its backups lack.",
                cluster.lag_bytes,
            ),
            (
                "replication_unapplied_bytes",
                "Writes that it has yet to apply.",
                cluster.unapplied_bytes,
            ),
        ];
        let counters = [
            (
                "copied_bytes",
                "Sent to make new copies.",
                cluster.copied_bytes,
            ),
            (
                "promotions",
                "Shards that it has taken over.",
                cluster.promotions,
            ),
            (
                "failed_copies",
                "Its copies that were given up.",
                cluster.failed_copies,
            ),
        ];
        let mut all =
            (gauges.map(|it| (Gauge, it)).into_iter()).chain(counters.map(|it| (Counter, it)));
        all.try_for_each(|(kind, (name, help, number))| self.single(kind, name, help, number))
    }

    fn traffic(&mut self, stats: &ServerStats) -> fmt::Result {
        let open = stats
            .connections
            .iter()
            .map(|(name, &n)| (by("transport", name), n));
        self.family(Gauge, "connections", "Open connections.", open)?;
        let errors = stats.errors.iter().map(|(kind, &n)| (by("kind", kind), n));
        self.family(Counter, "errors", "Requests that failed.", errors)?;
        let requests = || stats.requests.iter().map(|(op, sum)| (by("op", op), sum));
        let counts = requests().map(|(labels, sum)| (labels, sum.count));
        self.family(Counter, "requests", "Requests received.", counts)?;
        let bytes = requests().map(|(labels, sum)| (labels, sum.bytes));
        self.family(Counter, "request_bytes", "Their size.", bytes)?;
        self.single(
            Counter,
            "reply_bytes",
            "The size of replies.",
            stats.reply_bytes,
        )?;

        let (name, help) = ("request_seconds", "Execution time of a sample of requests.");
        let mut family = self.0.encode_descriptor(name, help, None, Histogram)?;
        requests().try_for_each(|(labels, sum)| {
            let bucket = |&(bound_ns, count): &(u64, u64)| match bound_ns {
                u64::MAX => (f64::INFINITY, count),
                _ => (bound_ns as f64 / 1e9, count),
            };
            let buckets: Vec<_> = sum.latency_ns.iter().map(bucket).collect();
            let (seconds, count) = (sum.timed_ns as f64 / 1e9, sum.timed());
            let mut series = family.encode_family(&labels)?;
            series.encode_histogram::<NoLabelSet>(seconds, count, &buckets, None)
        })
    }
}

impl Collector for Snapshot {
    fn encode(&self, encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let mut page = Page(encoder);
        page.server(&self.0)?;
        let help = "Whether this scraper sees tables by name: as the server's user, or with SPARSEWIRE_METRICS_TOKEN.";
        let is_named = self.1 == Detail::ByTable;
        page.single(Gauge, "table_names_shown", help, is_named.into())?;
        match self.1 {
            Detail::ByTable => page.tables(&self.0.tables)?,
            Detail::Totals => page.totals(&self.0.tables)?,
        }
        self.0.cluster.iter().try_for_each(|it| page.cluster(it))?;
        page.traffic(&self.0)
    }
}
