//! Saves that write only what has changed.

use std::os::unix::fs::MetadataExt;

use super::*;
use crate::churn::{self, Churn, difference};
use crate::support::scaled;

on_every_transport!(a_chain_loads_on_any_number_of_servers_with_the_bits_of_a_whole_save);

fn save_on(client: &Client, name: &str, base: &str) {
    let options = CheckpointOptions::default().base(base);
    client.save_with(name, options).unwrap();
}

fn layers(disk: &Disk, name: &str) -> u64 {
    let manifest = disk.manifest(name);
    let tables = manifest["tables"].as_array().unwrap().iter();
    let parts = tables.flat_map(|table| table["parts"].as_array().unwrap());
    1 + parts
        .filter_map(|it| it["layer"].as_u64())
        .max()
        .unwrap_or(0)
}

/// The bytes of the parts that it shares with no other checkpoint.
fn own_bytes(disk: &Disk, name: &str) -> u64 {
    let files = disk.parts(name).into_iter();
    let files = files.map(|(_, file)| disk.path(name).join(file).metadata().unwrap());
    files.filter(|it| it.nlink() == 1).map(|it| it.len()).sum()
}

fn loaded(disk: &Disk, servers: usize, name: &str) -> churn::Contents {
    let cluster = disk.cluster("tcp", servers, &[]);
    let client = cluster.client();
    client.load(name).unwrap();
    churn::contents(&client, true)
}

fn a_chain_loads_on_any_number_of_servers_with_the_bits_of_a_whole_save(transport: &str) {
    let disk = Disk::new();
    let cluster = disk.cluster(transport, 2, &["--workers", "1"]);
    let mut churn = Churn::start(cluster.worker(0), 1);
    let readers = [1, 2, 3].map(|servers| disk.cluster("tcp", servers, &[]));
    churn.client.save("0").unwrap();
    let mut most_layers = 0;
    for number in 1..=scaled(transport, 12) {
        churn.change(25);
        let (name, base) = (number.to_string(), (number - 1).to_string());
        save_on(&churn.client, &name, &base);
        most_layers = layers(&disk, &name).max(most_layers);
        assert!(disk.is_tidy(&name));
        std::fs::remove_dir_all(disk.path(&base)).unwrap();

        let reader = readers[number % 3].client();
        for table in reader.list_tables().unwrap() {
            reader.drop_table(&table.name).unwrap();
        }
        reader.load(&name).unwrap();
        let [got, expected] = [&reader, &churn.client].map(|it| churn::contents(it, true));
        assert_eq!(difference(&got, &expected), None, "save {number}");
        assert_eq!(reader.step().unwrap(), churn.client.step().unwrap());
        let candidates = |client: &Client| {
            let tables = client
                .server_stats()
                .unwrap()
                .into_iter()
                .flat_map(|it| it.tables);
            tables.map(|it| it.candidates).sum::<u64>()
        };
        assert_eq!(candidates(&reader), candidates(&churn.client));
        if number % 5 == 0 {
            // A checkpoint that was loaded is a base too.
            churn.client.load(&name).unwrap();
        }
    }
    assert!(most_layers > 1);
}

#[test]
fn a_few_changed_rows_take_few_bytes_and_a_long_chain_is_folded() {
    let disk = Disk::new();
    let cluster = disk.cluster("shm", 2, &[]);
    let client = cluster.client();
    let items = train_items(&client, 100_000, 1);
    client.save("a").unwrap();
    let whole_bytes = own_bytes(&disk, "a");
    train_items(&client, 1000, 2);
    save_on(&client, "b", "a");
    let bytes = own_bytes(&disk, "b");
    assert!(bytes < whole_bytes * 3 / 100, "{bytes} of {whole_bytes}");

    // A checkpoint may replace its own base.
    let counts = Vec::from_iter((0..40).map(|seed| {
        train_items(&client, 10, seed);
        save_on(&client, "b", "b");
        layers(&disk, "b")
    }));
    assert!(
        counts[0] == 3 && counts.iter().all(|&count| count <= 33),
        "{counts:?}"
    );
    assert!(disk.is_tidy("b"));
    // So is one whose changes come to a good part of the table.
    train_items(&client, 70_000, 3);
    save_on(&client, "b", "b");
    assert_eq!(layers(&disk, "b"), 1);
    assert!(loaded(&disk, 1, "b")["items"] == crate::storage::contents(&items));
}

#[test]
fn a_base_that_is_missing_replaced_or_of_other_servers_gives_a_whole_save() {
    let disk = Disk::new();
    let (ours, theirs) = (disk.cluster("tcp", 2, &[]), disk.cluster("tcp", 2, &[]));
    let (client, other) = (ours.client(), theirs.client());
    let items = train_items(&client, 5000, 1);
    let check = |name: &str, base: &str, expected_layers: u64| {
        train_items(&client, 20, 2);
        save_on(&client, name, base);
        assert_eq!(layers(&disk, name), expected_layers, "{name}");
        assert!(loaded(&disk, 1, name)["items"] == crate::storage::contents(&items));
    };
    check("a", "none", 1);
    check("b", "a", 2);
    // An older base lacks the changes of both intervals.
    train_items(&client, 40, 3);
    check("c", "a", 2);

    let saved = loaded(&disk, 1, "b");
    train_items(&other, 5000, 4);
    other.save("a").unwrap();
    assert_eq!(difference(&loaded(&disk, 1, "b"), &saved), None);
    check("d", "a", 1);

    let (_, part) = &disk.parts("d")[0];
    std::fs::remove_file(disk.path("d").join(part)).unwrap();
    train_items(&client, 20, 5);
    save_on(&client, "e", "d");
    assert!(loaded(&disk, 1, "e")["items"] == crate::storage::contents(&items));
}

#[test]
fn a_kill_of_either_party_during_a_save_leaves_the_base_whole_and_loses_no_change() {
    if let Some((_, config)) = crate::support::child_role() {
        let options = before_commit(|| std::process::exit(0)).base("a");
        _ = Client::connect(&config).unwrap().save_with("b", options);
        unreachable!("the save has written its rows");
    }
    let disk = Disk::new();
    let mut cluster = disk.cluster("tcp", 2, &[]);
    let client = cluster.client();
    let items = train_items(&client, 5000, 1);
    client.save("a").unwrap();
    train_items(&client, 50, 2);
    cluster.spawn_child("saver").expect_success();
    train_items(&client, 10, 3);
    save_on(&client, "b", "a");
    let saved = loaded(&disk, 1, "b");
    assert!(layers(&disk, "b") == 2 && saved["items"] == crate::storage::contents(&items));

    train_items(&client, 50, 4);
    let server = std::sync::Mutex::new(Some(cluster.servers.remove(0)));
    let options = before_commit(move || drop(server.lock().unwrap().take()));
    client.save_with("b", options.base("b")).unwrap_err();
    assert_eq!(difference(&loaded(&disk, 2, "b"), &saved), None);
}

#[test]
fn interval_saves_share_their_rows_and_checkpoints_are_listed_in_order() {
    let disk = Disk::new();
    let cluster = disk.cluster("tcp", 1, &["--save-every", "0.05s", "--keep", "2"]);
    let client = cluster.client();
    let items = train_items(&client, 5000, 1);
    let newest = || client.list_checkpoints().unwrap().pop();
    let await_save = || {
        let step = client.advance_step(1).unwrap();
        wait_until(|| newest().is_some_and(|it| it.step == step));
    };
    await_save();
    train_items(&client, 10, 2);
    await_save();
    let expected = crate::storage::contents(&items);
    assert!(client.loaded_checkpoint().unwrap().is_none());
    drop((items, client, cluster));

    let list = super::offline::checkpoint(&["list", disk.root(), "--json"]);
    let list: Vec<Value> = serde_json::from_slice(&list.stdout).unwrap();
    let names = Vec::from_iter(list.iter().map(|it| it["name"].as_str().unwrap()));
    assert!(
        names.is_sorted() && (2..=3).contains(&names.len()),
        "{names:?}"
    );
    let name = names[names.len() - 1];
    let text = super::offline::checkpoint(&["list", disk.root()]).stdout;
    assert!(String::from_utf8(text).unwrap().contains(name));
    assert!(layers(&disk, name) > 1 && loaded(&disk, 2, name)["items"] == expected);

    let cluster = disk.cluster("tcp", 1, &["--restore"]);
    let info = cluster.client().loaded_checkpoint().unwrap().unwrap();
    assert_eq!((&*info.name, info.step), (name, 2));
}
