//! Kills, full disks and silence during a save.

use std::sync::{Arc, Mutex, mpsc};

use rustix::process::{Pid, Resource, Rlimit, Signal, prlimit};
use sparsewire::{ClientConfig, Mode};
use sparsewire_server::{Server, ServerConfig};

use super::*;
use crate::support::{child_role, serve};

fn loaded_items(disk: &Disk, name: &str) -> BTreeMap<u64, Vec<u32>> {
    let cluster = disk.cluster("tcp", 1, &[]);
    let client = cluster.client();
    client.load(name).unwrap();
    contents(&client.open_table("items").unwrap())
}

#[test]
fn a_kill_during_a_save_leaves_the_earlier_checkpoint_of_that_name_whole() {
    let disk = Disk::new();
    let mut cluster = disk.cluster("tcp", 2, &[]);
    let client = cluster.client();
    let saved = contents(&train_items(&client, 100, 1));
    client.save("a").unwrap();
    let earlier = disk.files("a");
    train_items(&client, 200, 2);
    (client.bounded_table("big", 1 << 15, 256, &TableOptions::default())).unwrap();

    // The kill comes with the first new part, and the commit cannot come before it.
    let (killed, dead) = mpsc::channel::<()>();
    let dead = Mutex::new(dead);
    let options = before_commit(move || _ = dead.lock().unwrap().recv());
    let saving = std::thread::spawn(move || client.save_with("a", options));
    let is_new_part = |file: &String| file.ends_with(".safetensors") && !earlier.contains(file);
    wait_until(|| disk.files("a").iter().any(is_new_part));
    cluster.servers.iter_mut().for_each(|server| server.kill());
    drop(killed);
    assert_eq!(
        saving.join().unwrap().unwrap_err().kind(),
        ErrorKind::Disconnected
    );
    assert!(!disk.is_tidy("a"));
    assert_eq!(loaded_items(&disk, "a"), saved);

    let cluster = disk.cluster("tcp", 1, &[]);
    cluster.client().save("a").unwrap();
    assert!(disk.is_tidy("a"));
}

#[test]
fn a_full_disk_fails_the_save_and_leaves_the_earlier_checkpoint_whole() {
    let disk = Disk::new();
    let cluster = disk.cluster("tcp", 2, &[]);
    let client = cluster.client();
    let saved = contents(&train_items(&client, 100, 1));
    client.save("a").unwrap();
    let items = train_items(&client, 2000, 2);
    let limit = |server: usize, current| {
        let (pid, maximum) = (Pid::from_child(&cluster.servers[server].0), None);
        prlimit(Some(pid), Resource::Fsize, Rlimit { current, maximum }).unwrap();
    };
    for server in [0, 1] {
        limit(server, Some(10_000));
        for name in ["a", "b"] {
            let words = [&cluster.addresses[server], "cannot write", ".safetensors"];
            assert_error(
                client.save(name).unwrap_err(),
                ErrorKind::Checkpoint,
                &words,
            );
        }
        limit(server, None);
        assert!(disk.is_tidy("a"));
        assert_eq!(disk.files(""), ["a"]);
    }
    assert_eq!(loaded_items(&disk, "a"), saved);
    client.save("a").unwrap();
    assert_eq!(loaded_items(&disk, "a"), contents(&items));
}

#[test]
fn a_restarted_server_cannot_be_saved_and_a_load_gives_it_its_tables_back() {
    let disk = Disk::new();
    let mut cluster = disk.cluster("tcp", 2, &[]);
    let client = cluster.client();
    let saved = contents(&train_items(&client, 100, 1));
    client.save("a").unwrap();
    train_items(&client, 100, 2);
    (cluster.servers[1], cluster.addresses[1]) =
        serve("127.0.0.1:0", &["--checkpoint-dir", disk.root()]);

    let client = cluster.client();
    let words = [&cluster.addresses[1], "items"];
    assert_error(
        client.save("a").unwrap_err(),
        ErrorKind::ServerRestarted,
        &words,
    );
    client.load("a").unwrap();
    assert_eq!(contents(&client.open_table("items").unwrap()), saved);
}

#[test]
fn a_saver_that_dies_or_stops_holds_up_no_round_and_leaves_no_files() {
    if let Some((role, config)) = child_role() {
        let timeout = Duration::from_secs(if role == "stops" { 3 } else { 1000 });
        let transport = sparsewire::transport::Config::from_env().unwrap();
        let client = Client::connect(&config.transport(transport.timeout(timeout))).unwrap();
        let hang = || {
            println!("holding");
            std::thread::sleep(2 * PATIENCE);
        };
        return client.save_with(&role, before_commit(hang)).unwrap();
    }
    std::thread::scope(|scope| {
        for (role, signal) in [("dies", Signal::KILL), ("stops", Signal::STOP)] {
            let disk = Disk::new();
            let cluster = disk.cluster("tcp", 2, &["--workers", "1"]);
            let options = TableOptions::new(Optimizer::sgd(1.0)).mode(Mode::Sync);
            let table = cluster
                .worker(0)
                .bounded_table("t", 2, 1, &options)
                .unwrap();
            let mut saver = cluster.spawn_child(role);
            scope.spawn(move || {
                saver.expect_line("holding");
                table.push(&[0, 1], &[1.0; 2]).unwrap();
                assert_eq!(pull(&table, &[0, 1]), [-1.0; 2]);
                assert!(!disk.files("").is_empty());
                saver.signal(signal);
                wait_until(|| disk.files("").is_empty());
                cluster.client().save("next").unwrap();
            });
        }
    });
}

#[test]
fn a_save_may_outlast_the_time_out_but_not_a_servers_silence() {
    const TIMEOUT: Duration = Duration::from_secs(3);
    let disk = Disk::new();
    let cluster = disk.cluster("tcp", 2, &[]);
    let impatient = cluster.config();
    let impatient = impatient.transport(cluster.transport_config().timeout(TIMEOUT));
    let [first, second] = [(); 2].map(|()| Client::connect(&impatient).unwrap());
    train_items(&cluster.client(), 10, 1);
    let (holding, held) = mpsc::channel();
    let dawdle = move || {
        holding.send(()).unwrap();
        std::thread::sleep(TIMEOUT * 5 / 2);
    };
    std::thread::scope(|scope| {
        scope.spawn(|| first.save_with("a", before_commit(dawdle)).unwrap());
        held.recv().unwrap();
        second.save("b").unwrap();
    });

    cluster.servers[1].signal(Signal::STOP);
    let error = first.save("c").unwrap_err();
    cluster.servers[1].signal(Signal::CONT);
    assert_error(error, ErrorKind::TimedOut, &[&cluster.addresses[1]]);
    wait_until(|| disk.files("") == ["a", "b"]);
}

#[test]
fn two_jobs_cannot_save_under_one_name_at_once() {
    let disk = Disk::new();
    let clusters = [(); 2].map(|()| disk.cluster("tcp", 1, &[]));
    let (ours, theirs) = (clusters[0].client(), clusters[1].client());
    let saved = contents(&train_items(&ours, 10, 1));
    let intrude = move || {
        assert_error(
            theirs.save("a").unwrap_err(),
            ErrorKind::Checkpoint,
            &["another job"],
        );
    };
    ours.save_with("a", before_commit(intrude)).unwrap();
    assert_eq!(loaded_items(&disk, "a"), saved);
}

#[test]
fn dropping_a_server_finishes_the_running_save() {
    let disk = Disk::new();
    let server = Server::start(&ServerConfig::default().checkpoint_dir(disk.root())).unwrap();
    let config = ClientConfig::default().servers([server.address()]);
    let client = Client::connect(&config).unwrap();
    let saved = contents(&train_items(&client, 10, 1));
    let (server, dropping) = (Mutex::new(Some(server)), Arc::new(Mutex::new(None)));
    let thread = dropping.clone();
    let drop_server = move || {
        let server = server.lock().unwrap().take();
        *thread.lock().unwrap() = Some(std::thread::spawn(move || drop(server)));
        // Nothing shows that a drop is waiting, and one that did not would be over by now.
        std::thread::sleep(Duration::from_millis(300));
        assert!(!thread.lock().unwrap().as_ref().unwrap().is_finished());
    };
    client.save_with("a", before_commit(drop_server)).unwrap();
    dropping.lock().unwrap().take().unwrap().join().unwrap();
    assert_eq!(loaded_items(&disk, "a"), saved);
}
