//! What `serve` saves and restores by itself.

use std::process::Stdio;

use rustix::process::Signal;

use super::*;
use crate::support::{Process, serve, sparsewire};

/// A list whose first server has `first` as well as `all`, and knows its peers.
fn list_of(disk: &Disk, servers: usize, all: &[&str], first: &[&str]) -> Cluster {
    let mut cluster = disk.cluster("tcp", servers - 1, all);
    let peers = cluster.addresses.join(",");
    let mut args = [&["--checkpoint-dir", disk.root()], all, first].concat();
    if servers > 1 {
        args.extend(["--peers", &peers]);
    }
    let (server, address) = serve("127.0.0.1:0", &args);
    cluster.servers.insert(0, server);
    cluster.addresses.insert(0, address);
    cluster
}

/// Signals the first server last, so that the others have to wait for it.
fn terminate(cluster: Cluster) {
    for server in cluster.servers.iter().rev() {
        server.signal(Signal::TERM);
    }
    cluster
        .servers
        .into_iter()
        .for_each(Process::expect_success);
}

fn refusal(args: &[&str]) -> String {
    let mut command = sparsewire();
    let command = command.args(["serve", "--listen", "127.0.0.1:0"]);
    let output = command.args(args).output().unwrap();
    assert!(!output.status.success() && output.stdout.is_empty());
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn servers_save_on_sigterm_and_any_number_restore_the_newest() {
    let disk = Disk::new();
    terminate(list_of(&disk, 2, &["--save-on-exit"], &["--restore"]));
    assert!(disk.files("").is_empty());

    let mut saved = BTreeMap::new();
    for (run, servers) in [(0, 1), (1, 3), (2, 2), (3, 1)] {
        let cluster = list_of(&disk, servers, &["--save-on-exit"], &["--restore"]);
        let client = cluster.client();
        let items = client.sparse_table("items", 4, &items_options()).unwrap();
        assert_eq!(contents(&items), saved);
        assert_eq!(client.advance_step(1).unwrap(), run + 1);
        saved = contents(&train_items(&client, 50 + run, run));
        terminate(cluster);
    }
    assert_eq!(
        disk.files(""),
        ["auto-000002", "auto-000003", "auto-000004"]
    );

    let cluster = list_of(&disk, 1, &[], &["--restore", "auto-000002"]);
    assert_eq!(cluster.client().step().unwrap(), 2);
}

#[test]
fn interval_saves_keep_the_last_few_and_spare_other_names() {
    let disk = Disk::new();
    let cluster = list_of(&disk, 2, &["--save-every", "0.02", "--keep", "2"], &[]);
    let client = cluster.client();
    let saved = contents(&train_items(&client, 50, 1));
    client.save("auto-1").unwrap();
    let is_late = |name: &String| name.starts_with("auto-0") && name.as_str() > "auto-000005";
    wait_until(|| disk.files("").iter().any(is_late));
    terminate(cluster);

    let names = disk.files("");
    assert!(names.len() == 3 && names[2] == "auto-1", "{names:?}");
    assert!(names.iter().all(|name| disk.is_tidy(name)));
    let cluster = list_of(&disk, 1, &[], &["--restore"]);
    assert_eq!(
        contents(&cluster.client().open_table("items").unwrap()),
        saved
    );
}

#[test]
fn serve_refuses_what_it_cannot_restore() {
    let disk = Disk::new();
    assert!(refusal(&["--save-on-exit"]).contains("--checkpoint-dir"));
    let message = refusal(&["--checkpoint-dir", disk.root(), "--restore", "gone"]);
    assert!(message.contains("no such checkpoint"), "{message}");
    std::fs::create_dir(disk.path("bad")).unwrap();
    std::fs::write(disk.path("bad/manifest.json"), "{").unwrap();
    let message = refusal(&["--checkpoint-dir", disk.root(), "--restore"]);
    assert!(message.contains("bad/manifest.json"), "{message}");
}

#[test]
fn a_server_of_a_list_does_not_save_its_share_alone() {
    let disk = Disk::new();
    let start = || {
        let mut command = sparsewire();
        command.args(["serve", "--listen", "127.0.0.1:0", "--save-on-exit"]);
        command.env("SPARSEWIRE_CHECKPOINT_DIR", disk.root());
        command.env("SPARSEWIRE_TIMEOUT", "3");
        let command = command.stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut server = Process(command.spawn().unwrap());
        let address = server.expect_line("listening on ");
        (server, address)
    };
    let mut cluster = Cluster::start("tcp", 0);
    (cluster.servers, cluster.addresses) = (0..2).map(|_| start()).unzip();
    train_items(&cluster.client(), 50, 1);
    for (mut server, words) in cluster
        .servers
        .into_iter()
        .zip(["--peers", "nothing was saved"])
    {
        server.signal(Signal::TERM);
        let message = std::io::read_to_string(server.0.stderr.take().unwrap()).unwrap();
        assert!(message.contains(words), "{message}");
        assert_eq!(server.0.wait().unwrap().code(), Some(1));
    }
    assert!(disk.files("").is_empty());
}
