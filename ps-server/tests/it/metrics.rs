//! What a server shows of itself: metrics, the health check, `sparsewire stats` and its log.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::{Value, json};
use sparsewire::{
    Client, ClientConfig, ErrorKind, Mode, Optimizer, ServerStats, TableOptions, transport,
};
use sparsewire_server::{Server, ServerConfig};

use crate::sparse::plain_sgd;
use crate::stage::{cluster_of, spawn};
use crate::support::{Cluster, PATIENCE, eventually, pull, sparsewire};
use crate::surroundings::calling;

on_every_transport!(metrics_count_what_clients_did);

/// It would end a label, forge a line and clear a terminal.
const AWKWARD: &str = "a\"} 1\nFORGED \\ \x1b[2J é";

/// The status and the body.
pub fn http(address: &str, request: &str) -> (u16, String) {
    let (mut stream, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.write_all(request.as_bytes()).unwrap();
    stream.read_to_string(&mut answer).unwrap();
    let (head, body) = answer.split_once("\r\n\r\n").unwrap();
    (head[9..12].parse().unwrap(), body.to_owned())
}

pub fn get(address: &str, path: &str) -> (u16, String) {
    http(
        address,
        &format!("GET {path} HTTP/1.1\r\nHost: test\r\n\r\n"),
    )
}

/// Every series, without the prefix.
fn scrape(address: &str) -> HashMap<String, f64> {
    let (status, page) = get(address, "/metrics");
    assert!(status == 200 && page.ends_with("# EOF\n"), "{page}");
    let series = |line: &str| {
        let (name, value) = line.strip_prefix("sparsewire_")?.rsplit_once(' ')?;
        Some((name.to_owned(), value.parse().ok()?))
    };
    let lines = page.lines().filter(|line| !line.starts_with('#'));
    lines.map(|line| series(line).expect(line)).collect()
}

fn watched(transport: &str) -> (Cluster, String) {
    let mut cluster = Cluster::with_args(
        transport,
        1,
        &["--metrics", "127.0.0.1:0", "--workers", "3"],
    );
    let address = cluster.servers[0].expect_line("metrics on ");
    (cluster, address)
}

fn stats(args: &[&str]) -> String {
    let output = sparsewire().arg("stats").args(args).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn metrics_count_what_clients_did(transport: &str) {
    let (cluster, address) = watched(transport);
    let client = Client::connect(&cluster.config().mapped_reads(false)).unwrap();
    let table = client.sparse_table("t", 2, &plain_sgd()).unwrap();
    (0..35).for_each(|key| table.push(&[key], &[1.0; 2]).unwrap());
    let reply_bytes = scrape(&address)["reply_bytes_total"];
    (0..3).for_each(|_| _ = pull(&table, &[1, 2]));
    eventually(|| scrape(&address)["reply_bytes_total"] - reply_bytes >= 3.0 * 32.0);
    (0..2).for_each(|_| _ = client.open_table("missing").unwrap_err());
    // Before the worker, whose first push is preceded by a pull of no keys.
    let page = scrape(&address);
    for (series, value) in [
        (r#"requests_total{op="pull"}"#, 3),
        // A header, a section's header, and two keys.
        (r#"request_bytes_total{op="pull"}"#, 3 * (16 + 24 + 16)),
        (r#"request_seconds_count{op="pull"}"#, 1),
        (r#"request_seconds_bucket{le="+Inf",op="pull"}"#, 1),
    ] {
        assert_eq!(
            page.get(series),
            Some(&value.into()),
            "{series} in {page:#?}"
        );
    }
    let worker = cluster.worker(1);
    let rounds = worker
        .sparse_table("s", 1, &plain_sgd().mode(Mode::Sync))
        .unwrap();
    rounds.push(&[1], &[1.0]).unwrap();
    // A request is counted just after its reply has left.
    eventually(|| scrape(&address)[r#"requests_total{op="push"}"#] == 36.0);

    let page = scrape(&address);
    for (series, value) in [
        (r#"table_rows{table="t"}"#, 35),
        (r#"table_updates_total{table="t"}"#, 35),
        (r#"errors_total{kind="not_found"}"#, 2),
        (&format!(r#"connections{{transport="{transport}"}}"#), 2),
        (r#"round_missing_workers{table="s"}"#, 2),
        (r#"round_waiting_for{table="s",rank="0"}"#, 1),
        (r#"round_waiting_for{table="s",rank="2"}"#, 1),
        ("clients", 2),
        ("threads", 2),
    ] {
        assert_eq!(
            page.get(series),
            Some(&value.into()),
            "{series} in {page:#?}"
        );
    }
    assert!(!page.contains_key(r#"round_waiting_for{table="s",rank="1"}"#));
    assert!(page[r#"request_seconds_sum{op="push"}"#] > 0.0);
    assert_eq!(page["rdma_pinned_bytes"] > 0.0, transport == "rdma");

    let fetched = ServerStats::fetch(&cluster.addresses[0], &cluster.config()).unwrap();
    assert_eq!(
        (fetched.requests["push"].count, fetched.errors["not_found"]),
        (36, 2)
    );
    assert_eq!(
        fetched.tables[0].bytes as f64,
        page[r#"table_bytes{table="t"}"#]
    );
    worker.abort();
    eventually(|| scrape(&address)[&format!(r#"connections{{transport="{transport}"}}"#)] == 1.0);
}

#[test]
fn stats_prints_a_table_or_json_and_names_stay_text() {
    let (cluster, metrics) = watched("shm");
    let address = &*cluster.addresses[0];
    let worker = cluster.worker(1);
    let table = worker
        .sparse_table(AWKWARD, 1, &plain_sgd().mode(Mode::Sync))
        .unwrap();
    table.assign(&[1, 2, 3], &[0.0; 3]).unwrap();
    table.push(&[1], &[1.0]).unwrap();

    let series = "table_rows{table=\"a\\\"} 1\\nFORGED \\\\ \x1b[2J é\"}";
    assert_eq!(scrape(&metrics)[series], 3.0);
    let page = stats(&[address]);
    let row = page.lines().last().unwrap();
    assert!(
        row.starts_with(r#"a"} 1\nFORGED \ \u{1b}[2J é     3  "#),
        "{page}"
    );
    assert!(
        row.ends_with("waiting for ranks 0, 2") && page.contains("by shm 2"),
        "{page}"
    );
    let object: Value = serde_json::from_str(&stats(&[address, "--json"])).unwrap();
    assert_eq!(object["tables"][0]["name"], AWKWARD);
    assert_eq!(object["tables"][0]["waiting_for"], json!([0, 2]));

    let mut watcher = spawn(sparsewire().args(["stats", "--watch=0.02", "--json", address]));
    watcher.expect_line(r#""rows":3,"#);
    worker.sparse_table("later", 1, &plain_sgd()).unwrap();
    watcher.expect_line(r#""name":"later""#);
    // Like `| head`.
    drop(watcher.0.stdout.take());
    watcher.expect_success();
}

#[test]
fn stats_leaves_a_new_server_free_to_take_any_place_and_names_a_missing_one() {
    let cluster = Cluster::start("tcp", 2);
    assert!(stats(&[&cluster.addresses[1]]).contains("ok, threads 2"));
    cluster.client();

    let directory = tempfile::tempdir().unwrap();
    let address = format!("unix:{}/nobody", directory.path().display());
    let output = sparsewire().args(["stats", &address]).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8(output.stderr).unwrap().contains(&address));
}

#[test]
fn the_health_check_fails_while_a_serving_thread_is_stuck() {
    let gate = Arc::new(Mutex::new(()));
    let theirs = gate.clone();
    let config = calling(move || drop(theirs.lock()))
        .workers(1)
        .metrics("127.0.0.1:0");
    let server = Server::start(
        &config.transport(transport::Config::default().timeout(Duration::from_secs(9))),
    )
    .unwrap();
    let address = server.metrics_address().unwrap();
    let config = ClientConfig::default().servers([server.address()]).rank(0);
    let client =
        Client::connect(&config.transport(transport::Config::default().timeout(PATIENCE))).unwrap();
    // A round holds its table's lock, which the statistics need too.
    let options = TableOptions::new(Optimizer::custom("calls")).mode(Mode::Sync);
    let table = client.sparse_table("t", 1, &options).unwrap();
    eventually(|| get(address, "/health") == (200, "ok\n".into()));

    let closed = gate.lock().unwrap();
    let push = table.push_async(&[1], &[1.0]).unwrap();
    eventually(|| {
        std::thread::sleep(Duration::from_millis(50));
        let (status, body) = get(address, "/health");
        status == 503 && body.lines().count() == 1 && body.contains("has been stuck")
    });
    let mut scraper = TcpStream::connect(address).unwrap();
    scraper.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    assert_eq!(get(address, "/health").0, 503);
    drop(closed);
    push.wait().unwrap();
    eventually(|| get(address, "/health").0 == 200 && server.stats().problems.is_empty());
}

#[test]
fn stalled_and_malformed_http_requests_block_nothing() {
    let server = Server::start(&ServerConfig::default().metrics("127.0.0.1:0")).unwrap();
    let address = server.metrics_address().unwrap().to_owned();
    let stall = |_| {
        let mut stream = TcpStream::connect(&address).unwrap();
        stream.write_all(b"GET /met").unwrap();
        stream
    };
    let mut stalled = Vec::from_iter((0..48).map(stall));
    assert_eq!(scrape(&address)["clients"], 0.0);
    let is_open = |stream: &mut TcpStream| {
        stream.set_nonblocking(true).unwrap();
        stream
            .read(&mut [0])
            .is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
    };
    assert!(
        !is_open(&mut stalled[0]) && is_open(&mut stalled[47]),
        "the oldest made room"
    );
    assert_eq!(get(&address, "/").0, 404);
    assert_eq!(
        http(&address, "HEAD /metrics?x=1 HTTP/1.1\r\n\r\n"),
        (200, String::new())
    );
    assert_eq!(http(&address, "POST /metrics HTTP/1.1\r\n\r\n").0, 405);
    assert_eq!(http(&address, "\0\x01\r\n\r\n").0, 400);
    assert_eq!(http(&address, &format!("GET /{}", "a".repeat(8187))).0, 400);
    drop(server);
    assert!(!is_open(&mut stalled[47]));
}

#[test]
fn metrics_beyond_loopback_need_a_token() {
    // An address for documentation, which cannot be bound: the error shows how far the start got.
    let start = |transport| {
        let config = ServerConfig::default().metrics("203.0.113.1:0");
        Server::start(&config.transport(transport)).unwrap_err()
    };
    let error = start(transport::Config::default());
    assert_eq!(error.kind(), ErrorKind::InvalidArgument);
    assert!(error.to_string().contains("SPARSEWIRE_TOKEN or --insecure"));
    for transport in [
        transport::Config::default().token("sesame"),
        transport::Config::default().insecure(true),
    ] {
        assert!(start(transport).to_string().contains("os error 99"));
    }
}

#[test]
fn the_log_has_a_line_a_connection_with_no_token_and_no_forged_line() {
    const TOKEN: &str = "open-sesame";
    for level in ["info", "trace"] {
        let (file, mut command) = (tempfile::NamedTempFile::new().unwrap(), sparsewire());
        command.args(["serve", "--listen", "127.0.0.1:0", "--transport", "tcp"]);
        command.envs([("SPARSEWIRE_LOG", level), ("SPARSEWIRE_TOKEN", TOKEN)]);
        command.stderr(file.reopen().unwrap());
        let cluster = cluster_of("shm,tcp", [command]);
        let connect = |token| {
            Client::connect(
                &cluster
                    .config()
                    .transport(cluster.transport_config().token(token)),
            )
        };
        for _ in 0..3 {
            let options = TableOptions::new(Optimizer::custom(AWKWARD));
            connect(TOKEN)
                .unwrap()
                .sparse_table(AWKWARD, 1, &options)
                .unwrap_err();
        }
        let log = || std::fs::read_to_string(&file).unwrap();
        let line = r#"transport="tcp" skipped=shm: on the server, its list is tcp"#;
        assert_eq!(log().matches(line).count(), 3, "{}", log());
        assert!(level == "trace" || log().lines().count() == 3, "{}", log());
        assert_eq!(log().contains("FORGED"), level == "trace");
        connect("not-sesame").unwrap_err();
        eventually(|| log().contains("the tokens differ"));
        let log = log();
        assert!(
            !["sesame", "\nFORGED", "\x1b"]
                .iter()
                .any(|text| log.contains(text)),
            "{log}"
        );
    }
}
