//! What another user of the host gets from a server: nothing, unless it has a token.

use std::fs;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

use rustix::process::Uid;
use sparsewire::{Client, ClientConfig, Error, ErrorKind, Mode, transport};
use sparsewire_server::{Server, ServerConfig};

use crate::metrics::{get, http};
use crate::sparse::plain_sgd;
use crate::stage::{cluster_of, spawn};
use crate::support::{Cluster, eventually, pull, sparsewire};

/// Runs `work`, and the threads that it starts, as `nobody`. Where that cannot be done, it says
/// that the test is skipped.
pub fn as_nobody<T: Send>(work: impl FnOnce() -> T + Send) -> Option<T> {
    let become_nobody = || rustix::thread::set_thread_uid(Uid::from_raw(65_534)).ok();
    let is_root = rustix::process::geteuid().is_root();
    let done = std::thread::scope(|scope| {
        let thread = scope.spawn(|| become_nobody().filter(|()| is_root).map(|()| work()));
        thread.join().unwrap()
    });
    if done.is_none() {
        let test = std::thread::current().name().unwrap().to_owned();
        // Not `eprintln`, whose output is hidden when a test passes.
        _ = writeln!(
            std::io::stderr(),
            "SKIPPED {test}: it needs root, with other users mapped"
        );
    }
    done
}

#[track_caller]
pub fn assert_refused(error: &Error, cause: &str) {
    let text = error.to_string();
    assert_eq!(error.kind(), ErrorKind::Refused, "{text}");
    assert!(
        text.contains(cause) && text.contains("SPARSEWIRE_TOKEN"),
        "{text}"
    );
}

fn serve(variables: &[(&str, &str)], args: &[&str]) -> Command {
    let mut command = sparsewire();
    command.args(["serve", "--threads", "1", "--listen", "127.0.0.1:0"]);
    command.args(args).envs(variables.iter().copied());
    command
}

fn only_the_servers_user_gets_in(transport: &str) {
    let cluster = Cluster::start(transport, 1);
    let table = cluster.client().sparse_table("t", 1, &plain_sgd()).unwrap();
    table.assign(&[7], &[4.0]).unwrap();
    if let Some(outcome) = as_nobody(|| Client::connect(&cluster.config())) {
        assert_refused(&outcome.unwrap_err(), "the client belongs to another user");
    }
    assert_eq!(pull(&table, &[7]), [4.0]);
}

#[test]
#[ignore = "needs root"]
fn needs_root_only_the_servers_user_gets_in() {
    only_the_servers_user_gets_in("shm");
    only_the_servers_user_gets_in("tcp");
}

#[test]
#[ignore = "needs an RDMA device"]
fn only_the_servers_user_gets_in_over_rdma_in_guest() {
    only_the_servers_user_gets_in("rdma");
}

#[test]
#[ignore = "needs root"]
fn needs_root_a_client_refuses_another_users_server() {
    let open = ServerConfig::default().transport(transport::Config::default().insecure(true));
    if let Some(server) = as_nobody(|| Server::start(&open).unwrap()) {
        let refused = Client::connect(&ClientConfig::default().servers([server.address()]));
        assert_refused(&refused.unwrap_err(), "the server belongs to another user");
    }
}

#[test]
#[ignore = "needs root"]
fn needs_root_a_token_or_insecure_lets_another_user_in() {
    for transport in ["shm", "tcp"] {
        for (token, args) in [("sesame", &[][..]), ("", &["--insecure"])] {
            let cluster = cluster_of(transport, [serve(&[("SPARSEWIRE_TOKEN", token)], args)]);
            let settings = cluster.transport_config().token(token);
            let config = cluster.config().transport(settings);
            let owner = Client::connect(&config).unwrap();
            let table = owner.sparse_table("t", 1, &plain_sgd()).unwrap();
            table.assign(&[7], &[4.0]).unwrap();
            as_nobody(|| {
                let guest = Client::connect(&config).unwrap();
                assert_eq!(pull(&guest.open_table("t").unwrap(), &[7]), [4.0]);
            });
        }
    }
}

fn scrape_with(address: &str, token: &str) -> (u16, String) {
    let request = format!("GET /metrics HTTP/1.1\r\nauthorization: Bearer {token}\r\n\r\n");
    http(address, &request)
}

#[test]
#[ignore = "needs root"]
fn needs_root_another_users_scraper_gets_totals_and_needs_a_token_for_names() {
    // The server's token, whether it is insecure, and whether that shows the names.
    for (token, is_insecure, is_named) in [
        ("", false, false),
        ("sesame", false, false),
        ("sesame", true, false),
        ("", true, true),
    ] {
        let variables = [
            ("SPARSEWIRE_TOKEN", token),
            ("SPARSEWIRE_METRICS_TOKEN", "barley"),
        ];
        let mut command = serve(&variables, &["--metrics", "127.0.0.1:0", "--workers", "2"]);
        command.args(is_insecure.then_some("--insecure"));
        let mut cluster = cluster_of("shm", [command]);
        let address = cluster.servers[0].expect_line("metrics on ");
        let settings = cluster.transport_config().token(token);
        let client = Client::connect(&cluster.config().transport(settings).rank(0)).unwrap();
        for name in ["secret-a", "secret-b"] {
            let table = client.sparse_table(name, 1, &plain_sgd()).unwrap();
            table.assign(&[1, 2], &[1.0, 2.0]).unwrap();
        }
        let waiting = client.sparse_table("secret-c", 1, &plain_sgd().mode(Mode::Sync));
        let _push = waiting.unwrap().push_async(&[], &[]).unwrap();
        let awaited = r#"round_waiting_for{table="secret-c",rank="1"} 1"#;
        eventually(|| get(&address, "/metrics").1.contains(awaited));
        as_nobody(|| {
            assert_eq!(get(&address, "/health"), (200, "ok\n".into()));
            let (status, page) = get(&address, "/metrics");
            assert_eq!((status, page.contains("secret")), (200, is_named), "{page}");
            for total in [
                "sparsewire_table_names_shown 0\n",
                "sparsewire_table_rows 4\n",
                "sparsewire_round_waiting_for{rank=\"1\"} 1\n",
            ] {
                assert_eq!(page.contains(total), !is_named, "{total}: {page}");
            }
            assert!(scrape_with(&address, "barley").1.contains(awaited));
        });
        // A worker that is dropped would wait for the round.
        cluster.servers[0].kill();
    }
}

#[test]
fn a_wrong_metrics_token_is_an_error_and_the_servers_own_token_is_never_one() {
    let config = ServerConfig::default().metrics("127.0.0.1:0");
    let config = config.transport(transport::Config::default().token("sesame"));
    let server = Server::start(&config.clone().metrics_token("barley\n")).unwrap();
    let address = server.metrics_address().unwrap();
    assert_eq!(scrape_with(address, "barley").0, 200);
    for wrong in ["sesame", "barle", "barleys"] {
        let (status, text) = scrape_with(address, wrong);
        assert!(status == 403 && text.contains("SPARSEWIRE_METRICS_TOKEN"));
    }
    let error = Server::start(&config.metrics_token("sesame")).unwrap_err();
    assert!(error.to_string().contains("must differ"), "{error}");
}

/// Checks `path` and all that it holds, and returns how many files that was.
fn assert_private(path: &Path) -> usize {
    let found = fs::metadata(path).unwrap();
    assert_eq!(found.mode() & 0o077, 0, "{path:?} is open to others");
    if !found.is_dir() {
        return 1;
    }
    let entries = fs::read_dir(path).unwrap();
    entries.map(|e| assert_private(&e.unwrap().path())).sum()
}

#[test]
fn checkpoints_and_exports_are_private_whatever_the_umask() {
    let without_umask = || {
        let mut command = Command::new("sh");
        command.args(["-c", r#"umask 0 && exec "$0" "$@""#]);
        command.arg(sparsewire().get_program());
        command
    };
    let parent = tempfile::tempdir().unwrap();
    let [directory, export] = ["checkpoints", "export"].map(|name| parent.path().join(name));
    let mut command = without_umask();
    command.args(["serve", "--listen", "127.0.0.1:0", "--checkpoint-dir"]);
    command.arg(&directory);
    let cluster = cluster_of("shm", [command]);
    let client = cluster.client();
    let table = client.sparse_table("t", 1, &plain_sgd()).unwrap();
    table.assign(&[7], &[4.0]).unwrap();
    client.save("first").unwrap();
    assert!(assert_private(&directory) >= 2);

    let mut command = without_umask();
    command.args(["checkpoint", "export"]);
    command.arg(directory.join("first"));
    command.args(["--table", "t", "--output"]).arg(&export);
    spawn(&mut command).expect_success();
    assert_private(&export);
}
