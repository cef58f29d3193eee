//! A checkpoint or a name that is wrong gives an error, and changes nothing.

use std::fs;

use serde_json::json;
use sparsewire::Mode;

use super::*;

/// Changes a manifest as its owner would: without the manifest's own checksum.
fn edit(path: &Path, change: impl FnOnce(&mut Value)) {
    let mut manifest: Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    manifest.as_object_mut().unwrap().remove("manifest_xxh3");
    change(&mut manifest);
    fs::write(path, manifest.to_string()).unwrap();
}

#[test]
fn damage_names_the_file_and_leaves_every_servers_tables_as_they_were() {
    let disk = Disk::new();
    let cluster = disk.cluster("shm", 2, &[]);
    let client = cluster.client();
    let first = client.sparse_table("first", 1, &items_options()).unwrap();
    first.assign(&[1, 2, 3], &[1.0; 3]).unwrap();
    let items = train_items(&client, 100, 1);
    client.save("a").unwrap();
    first.assign(&[1, 2, 3], &[2.0; 3]).unwrap();
    train_items(&client, 120, 2);
    client.advance_step(5).unwrap();
    let live = || (contents(&first), contents(&items), client.step().unwrap());
    let before = live();

    // Only the second server reads it, and after all its other parts.
    let name = disk.parts("a").pop().unwrap().1;
    let (part, manifest) = (disk.path("a").join(&name), disk.path("a/manifest.json"));
    let (good_part, good_manifest) = (fs::read(&part).unwrap(), fs::read(&manifest).unwrap());
    let refused = |words: &[&str]| {
        assert_error(client.load("a").unwrap_err(), ErrorKind::Checkpoint, words);
        assert!(live() == before, "{words:?}");
        _ = fs::remove_file(&part);
        fs::write(&part, &good_part).unwrap();
        fs::write(&manifest, &good_manifest).unwrap();
    };

    fs::remove_file(&part).unwrap();
    refused(&[&name, "No such file"]);
    fs::write(&part, &good_part[..good_part.len() - 4]).unwrap();
    refused(&[&name, "bytes"]);
    let mut flipped = good_part.clone();
    flipped[good_part.len() / 2] ^= 1;
    fs::write(&part, flipped).unwrap();
    refused(&[&name, "checksum"]);
    fs::remove_file(&part).unwrap();
    let (fifo, mode) = (rustix::fs::FileType::Fifo, rustix::fs::Mode::RWXU);
    rustix::fs::mknodat(rustix::fs::CWD, &part, fifo, mode, 0).unwrap();
    refused(&[&name, "not a regular file"]);

    edit(&manifest, |m| {
        let rows = &mut m["tables"][1]["parts"][1]["rows"];
        *rows = json!(rows.as_u64().unwrap() - 1);
    });
    refused(&[&name, "wrong shape"]);
    edit(&manifest, |m| m["tables"][1]["state_len"] = json!(3));
    refused(&["manifest.json", "wrong shape"]);
    edit(&manifest, |m| {
        m["tables"][1]["parts"][1]["server"] = json!(0)
    });
    refused(&[&name, "out of place"]);
    edit(&manifest, |m| {
        m["tables"][1]["parts"][1]["file"] = json!(format!("../a/{name}"))
    });
    refused(&["manifest.json", "not a valid name"]);
    edit(&manifest, |m| m["version"] = json!(3));
    refused(&["manifest.json", "version 3"]);
    let text = String::from_utf8(good_manifest.clone()).unwrap();
    fs::write(&manifest, text.replace("\"step\": 0", "\"step\": 1")).unwrap();
    refused(&["manifest.json", "checksum"]);
    fs::write(&manifest, &text[..text.len() / 2]).unwrap();
    refused(&["manifest.json", "not a valid manifest"]);
    fs::remove_file(&manifest).unwrap();
    refused(&["manifest.json", "no such checkpoint"]);

    client.load("a").unwrap();
    assert_eq!(pull(&first, &[1]), [1.0]);
}

#[test]
fn a_live_table_whose_handles_could_not_follow_is_not_replaced() {
    let disk = Disk::new();
    let cluster = disk.cluster("tcp", 2, &["--workers", "1"]);
    let client = cluster.client();
    train_items(&client, 10, 1);
    client.save("a").unwrap();
    for (dim, options, problem) in [
        (5, items_options(), "wrong shape"),
        (4, items_options().mode(Mode::Sync), "another mode"),
        (
            4,
            items_options().init(Init::zeros()),
            "another initialiser",
        ),
    ] {
        client.drop_table("items").unwrap();
        let items = client.sparse_table("items", dim, &options).unwrap();
        let error = client.load("a").unwrap_err();
        assert_error(
            error,
            ErrorKind::Checkpoint,
            &["manifest.json", "items", problem],
        );
        assert_eq!(items.len().unwrap(), 0);
    }
}

#[test]
fn a_load_without_room_changes_nothing_and_fits_once_the_table_is_cleared() {
    let disk = Disk::new();
    let cluster = disk.cluster("tcp", 1, &["--memory-limit", "24MiB"]);
    let client = cluster.client();
    let wide = client.sparse_table("wide", 1024, &TableOptions::default());
    let (wide, keys) = (wide.unwrap(), Vec::from_iter(0..3500));
    wide.assign(&keys, &vec![1.0; keys.len() * 1024]).unwrap();
    client.save("a").unwrap();
    wide.assign(&[0], &[2.0; 1024]).unwrap();
    assert_error(
        client.load("a").unwrap_err(),
        ErrorKind::OutOfMemory,
        &["cleared"],
    );
    assert_eq!(pull(&wide, &[0]), [2.0; 1024]);
    wide.clear().unwrap();
    client.load("a").unwrap();
    assert_eq!((pull(&wide, &[0])[0], wide.len().unwrap()), (1.0, 3500));
}

#[test]
fn servers_with_different_directories_or_none_refuse_before_writing() {
    let (ours, theirs) = (Disk::new(), Disk::new());
    let mut cluster = ours.cluster("tcp", 1, &[]);
    let mut other = theirs.cluster("tcp", 1, &[]);
    cluster.addresses.append(&mut other.addresses);
    let client = cluster.client();
    train_items(&client, 10, 1);
    let words = [&cluster.addresses[1], theirs.root(), "shared directory"];
    assert_error(client.save("a").unwrap_err(), ErrorKind::Checkpoint, &words);
    assert!(ours.files("").is_empty() && theirs.files("").is_empty());

    for disk in [&ours, &theirs] {
        let lone = disk.cluster("tcp", 1, &[]);
        let client = lone.client();
        train_items(&client, 10, 2);
        client.save("a").unwrap();
    }
    let error = client.load("a").unwrap_err();
    assert_error(error, ErrorKind::Checkpoint, &["different checkpoints"]);

    let error = Cluster::start("tcp", 1).client().save("a").unwrap_err();
    assert_error(error, ErrorKind::Checkpoint, &["--checkpoint-dir"]);
}

#[test]
fn a_name_cannot_leave_the_directory() {
    let disk = Disk::new();
    let (root, outside) = (disk.path("root"), disk.path("outside"));
    let cluster = Cluster::with_args("tcp", 1, &["--checkpoint-dir", root.to_str().unwrap()]);
    let client = cluster.client();
    train_items(&client, 10, 1);
    let (absolute, long) = (outside.to_str().unwrap(), "x".repeat(201));
    let names = [
        "",
        ".",
        "..",
        "../outside",
        absolute,
        "a/b",
        "a\\b",
        "a\0",
        "a\n",
        &long,
    ];
    let mut raw = crate::changes::Raw::join_all(&cluster, None).remove(0);
    for (id, name) in names.into_iter().enumerate() {
        // The server checks for itself, whatever the client does.
        raw.ask(json!({"op": "lock", "id": id, "lease_ms": 100_000}));
        let change = json!({"do": "save", "name": name, "is_last": false});
        let prepare = json!({"op": "prepare", "id": id, "change": change});
        let begun = raw.try_call(1, 0, prepare.to_string().as_bytes());
        for result in [begun.map(drop), client.save(name), client.load(name)] {
            assert_error(
                result.unwrap_err(),
                ErrorKind::InvalidArgument,
                &["valid name"],
            );
        }
    }
    assert!(disk.files("") == ["root"] && disk.files("root").is_empty());

    fs::create_dir(&outside).unwrap();
    std::os::unix::fs::symlink(&outside, root.join("link")).unwrap();
    assert_error(
        client.save("link").unwrap_err(),
        ErrorKind::Checkpoint,
        &["link"],
    );
    assert!(disk.files("outside").is_empty());

    let name = "épreuve 1; $(x) *";
    client.save(name).unwrap();
    client.load(name).unwrap();
    assert_eq!(disk.files("root"), ["link", name]);
}
