//! Followers of servers that train.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use rustix::process::Signal;
use sparsewire::{ErrorKind, Init, Optimizer, TableOptions};

use super::*;
use crate::churn::{Churn, pull_all};
use crate::metrics::get;
use crate::proxy::Proxy;
use crate::sparse::plain_sgd;
use crate::stage::own_host;
use crate::support::{assert_error, pull, random_values, scaled, serve, sparsewire};

on_every_transport!(a_follower_of_many_servers_has_their_rows_after_every_kind_of_change);

fn a_follower_of_many_servers_has_their_rows_after_every_kind_of_change(transport: &str) {
    let disk = tempfile::tempdir().unwrap();
    let args = [
        "--workers=1",
        "--checkpoint-dir",
        disk.path().to_str().unwrap(),
    ];
    let source = Cluster::with_args(transport, 3, &args);
    let mut churn = Churn::start(source.worker(0), 3);
    let follower = follower_of(
        transport,
        &source.addresses.join(","),
        &["--transport", transport],
    );
    let client = follower.client();
    // It is whole before it serves.
    let [got, expected] = [&client, &churn.client].map(|it| contents(it, false));
    assert_eq!(difference(&got, &expected), None);
    let bounded = client.open_table("bounded").unwrap();
    assert!(bounded.spec().options.optimizer.is_none());
    churn.client.save("a").unwrap();
    for round in 0..scaled(transport, 10) {
        churn.change(30);
        if round % 4 == 3 {
            churn.client.load("a").unwrap();
        }
        assert_catches_up(&client, &churn.client);
    }
    churn.client.load("a").unwrap();
    assert_catches_up(&client, &churn.client);
    assert_eq!(client.loaded_checkpoint().unwrap().unwrap().name, "a");
    for name in ["plain", "half", "bounded"] {
        let [ours, theirs] = [&client, &churn.client].map(|it| it.open_table(name).unwrap());
        assert!(pull_all(&ours) == pull_all(&theirs), "{name}");
    }
    assert!(pull_all(&bounded) == pull_all(&churn.client.open_table("bounded").unwrap()));
    assert_eq!(client.stats().mapped_reads > 0, transport == "shm");
}

#[test]
fn narrow_rows_are_the_nearest_values_and_take_less_room() {
    const DIM: usize = 64;
    let source = Cluster::start("shm", 1);
    let options = TableOptions::new(Optimizer::adagrad(0.5)).init(Init::normal(0.0, 0.1, 1));
    let table = source.client().sparse_table("t", DIM, &options).unwrap();
    let keys = Vec::from_iter(0..60_000);
    let grads = random_values(&mut fastrand::Rng::with_seed(1), 50_000 * DIM);
    table.push(&keys[..50_000], &grads).unwrap();
    let expected = pull(&table, &keys);
    for (dtype, unit, most_bytes) in [
        ("float16", 2048.0, 3 * DIM),
        ("bfloat16", 256.0, 3 * DIM),
        ("int8", 253.0, 2 * DIM),
    ] {
        let follower = follower_of("shm", &source.addresses[0], &["--dtype", dtype]);
        let copy = follower.client().open_table("t").unwrap();
        for (got, expected) in pull(&copy, &keys).chunks(DIM).zip(expected.chunks(DIM)) {
            let largest = expected.iter().fold(0.0, |most, it| it.abs().max(most));
            crate::support::assert_close(got, expected, largest / unit);
        }
        let bytes = copy.stats().unwrap()[0].bytes as usize / 50_000;
        assert!(bytes <= most_bytes, "{dtype}: {bytes} bytes a row");
    }
}

#[test]
fn it_serves_on_without_training_and_catches_up_with_restarted_servers() {
    let disk = tempfile::tempdir().unwrap();
    let args = ["--checkpoint-dir", disk.path().to_str().unwrap()];
    let (mut server, address) = serve(&own_host(91), &args);
    let mut source = Cluster::start("shm", 0);
    source.addresses.push(address.clone());

    let mut follower = follower_of("shm", &address, &["--metrics", "127.0.0.1:0"]);
    let metrics = follower.servers[0].expect_line("metrics on ");
    let client = follower.client();
    assert!(progress(&client).lag_ms.is_none() && get(&metrics, "/ready").0 == 503);
    let table = source.client().sparse_table("t", 1, &plain_sgd()).unwrap();
    table.assign(&[1, 2], &[1.0, 2.0]).unwrap();
    source.client().save("a").unwrap();
    table.assign(&[2, 3], &[5.0, 3.0]).unwrap();
    await_catching_up(&client);
    assert_eq!(get(&metrics, "/ready").0, 200);
    assert!(
        get(&metrics, "/metrics")
            .1
            .contains("\nsparsewire_follower_lag_milliseconds ")
    );
    let copy = client.open_table("t").unwrap();

    server.kill();
    eventually(|| progress(&client).error.is_some() && progress(&client).lag_ms > Some(500));
    let stats = sparsewire()
        .args(["stats", &follower.addresses[0]])
        .output()
        .unwrap();
    assert!(
        String::from_utf8(stats.stdout)
            .unwrap()
            .contains(&format!("{address}, lag "))
    );
    assert_eq!(pull(&copy, &[1, 2, 3]), [1.0, 5.0, 3.0]);

    // A restarted job defines its tables first, and an empty one must not replace the copy.
    let _server = serve(&address, &args);
    let restarted = source.client();
    let table = restarted.sparse_table("t", 1, &plain_sgd()).unwrap();
    let bias = restarted.dense_tensor("bias", &[1], &plain_sgd()).unwrap();
    bias.init(&[9.0]).unwrap();
    eventually(|| progress(&client).error.is_none());
    std::thread::sleep(Duration::from_millis(500));
    assert_eq!(client.list_tables().unwrap().len(), 1);
    assert_eq!(pull(&copy, &[1, 2, 3]), [1.0, 5.0, 3.0]);
    restarted.load("a").unwrap();
    table.assign(&[4], &[4.0]).unwrap();
    assert_catches_up(&client, &restarted);
    assert_eq!(pull(&copy, &[1, 2, 3, 4]), [1.0, 2.0, 0.0, 4.0]);
}

#[test]
fn kills_freezes_and_cuts_in_mid_delta_stop_no_training_and_lose_no_row() {
    const KEYS: u64 = 20_000;
    let source = Cluster::start("tcp", 2);
    let (trainer, proxy) = (source.client(), Proxy::start(&source.addresses[1]));
    let table = trainer.sparse_table("t", 8, &plain_sgd()).unwrap();
    let list = format!("{},{}", source.addresses[0], proxy.address);
    let start = || follower_of("shm", &list, &["--transport", "shm,tcp"]);
    let (mut frozen, mut rng, stop) =
        (start(), fastrand::Rng::with_seed(4), AtomicBool::new(false));
    let cut = follower_of("tcp", &list, &["--transport", "tcp"]);
    std::thread::scope(|scope| {
        let training = scope.spawn(|| {
            let mut rng = fastrand::Rng::with_seed(5);
            while !stop.load(SeqCst) {
                let keys = Vec::from_iter((0..500).map(|_| rng.u64(..KEYS)));
                table.push(&keys, &[-1.0; 500 * 8]).unwrap();
                table.remove(&keys[..20]).unwrap();
            }
        });
        let await_pushes = |count: u64| {
            let updates = || table.stats().unwrap()[0].updates;
            let enough = updates() + count;
            eventually(|| updates() >= enough || training.is_finished());
        };
        for round in 0..4 {
            // The next reply breaks off somewhere.
            proxy
                .switches
                .allowance
                .store(rng.usize(2000..100_000), SeqCst);
            await_pushes(50);
            std::thread::sleep(Duration::from_millis(rng.u64(..300)));
            proxy.switches.allowance.store(0, SeqCst);
            proxy.cut();
            frozen.servers[0].stop();
            // More keys than a server keeps for a follower.
            await_pushes(if round == 1 { 1000 } else { 10 });
            match round % 2 {
                0 => frozen = start(),
                _ => frozen.servers[0].signal(Signal::CONT),
            }
        }
        stop.store(true, SeqCst);
    });
    for follower in [frozen, cut] {
        assert_catches_up(&follower.client(), &trainer);
    }
}

#[test]
fn a_table_that_cannot_be_followed_holds_up_no_other() {
    const KEYS: u64 = 200_000;
    let source = Cluster::start("shm", 1);
    let trainer = source.client();
    let [bad, good] =
        ["bad", "good"].map(|name| trainer.sparse_table(name, 1, &plain_sgd()).unwrap());
    let keys = Vec::from_iter(0..KEYS);
    good.assign(&keys, &vec![1.0; keys.len()]).unwrap();
    let follower = follower_of("shm", &source.addresses[0], &["--dtype=float16"]);
    let client = follower.client();
    bad.assign(&[7], &[1e6]).unwrap();
    eventually(|| {
        progress(&client)
            .error
            .is_some_and(|it| it.contains("\"bad\""))
    });
    good.assign(&keys, &vec![2.0; keys.len()]).unwrap();
    let copy = client.open_table("good").unwrap();
    eventually(|| pull(&copy, &keys).iter().all(|&it| it == 2.0));
    bad.assign(&[7], &[3.0]).unwrap();
    assert_catches_up(&client, &trainer);
}

#[test]
fn a_wrong_list_harms_only_the_follower() {
    let source = Cluster::start("tcp", 2);
    let follower = follower_of("tcp", &source.addresses[1], &[]);
    source.client().sparse_table("t", 1, &plain_sgd()).unwrap();
    let client = follower.client();
    eventually(|| {
        progress(&client)
            .error
            .is_some_and(|it| it.contains("list"))
    });
    assert_error(
        client.open_table("t").unwrap_err(),
        ErrorKind::NotFound,
        &["\"t\""],
    );
}

#[test]
fn flags_that_do_not_go_with_following_are_refused() {
    for (args, words) in [
        (&["--dtype=int8"][..], "--follow"),
        (&["--follow=127.0.0.1:1", "--dtype=int4"], "int4"),
        (&["--follow=127.0.0.1:1", "--workers=2"], "no workers"),
        (&["--follow=127.0.0.1:1,"], "addresses"),
        (
            &["--follow=127.0.0.1:1", "--save-every=1m"],
            "neither saves",
        ),
        (&["--follow=/no/such/directory"], "/no/such/directory"),
    ] {
        let mut command = sparsewire();
        let output = command
            .args(["serve", "--listen=127.0.0.1:0"])
            .args(args)
            .output()
            .unwrap();
        let text = String::from_utf8(output.stderr).unwrap();
        assert!(
            !output.status.success() && text.contains(words),
            "{args:?}: {text}"
        );
    }
}
