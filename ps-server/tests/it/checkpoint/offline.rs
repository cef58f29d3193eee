//! The format: the committed checkpoint, the `checkpoint` command, and the reader on bad input.

use std::fs;
use std::process::Output;

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed};
use serde_json::json;
use sparsewire::Dtype;
use sparsewire_checkpoint::fuzz;

use super::round_trip::Model;
use super::*;
use crate::support::sparsewire;

/// Two servers saved it after four batches of a [`Model`]. It must never be written again.
const VERSION_1: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/checkpoint-v1");
/// Two pieces, the second one padded.
const LARGE: &[usize] = &[5, 3277];

/// A directory that has the committed checkpoint as `v1`.
fn copy_of_version_1() -> Disk {
    let disk = Disk::new();
    fs::create_dir(disk.path("v1")).unwrap();
    for file in list(VERSION_1.as_ref()) {
        fs::copy(Path::new(VERSION_1).join(&file), disk.path("v1").join(file)).unwrap();
    }
    disk
}

pub(super) fn checkpoint(args: &[&str]) -> Output {
    sparsewire().arg("checkpoint").args(args).output().unwrap()
}

#[test]
fn a_version_1_checkpoint_still_loads_and_trains_on() {
    let disk = copy_of_version_1();
    let reference = Cluster::for_workers("tcp", 1, 1);
    let reference = Model::create(reference.worker(0), LARGE);
    reference.train(0..4);
    let saved = reference.state();
    reference.train(4..6);
    for servers in [1, 2] {
        let cluster = disk.cluster("tcp", servers, &["--workers", "1"]);
        cluster.client().load("v1").unwrap();
        let model = Model::open(cluster.worker(0));
        assert!(model.state() == saved);
        model.train(4..6);
        assert!(model.state() == reference.state());
    }
}

/// Two servers saved it on a base. It must never be written again.
#[test]
fn a_version_2_checkpoint_still_loads() {
    let fixtures = Path::new(VERSION_1).parent().unwrap().to_str().unwrap();
    let cluster = Cluster::with_args("tcp", 3, &["--checkpoint-dir", fixtures]);
    let client = cluster.client();
    client.load("checkpoint-v2").unwrap();
    let table = client.open_table("half").unwrap();
    let options = &table.spec().options;
    assert!(options.dtype == Dtype::BFloat16 && options.evicts());
    // Keys 0 to 99 had a gradient of 3. After the base, key 1 was removed, and key 2 set to 0.5.
    assert_eq!(table.len().unwrap(), 99);
    assert_eq!(pull(&table, &[0, 1, 2]), [-1.0, -1.0, 0.0, 0.0, 0.5, 0.5]);
    table.push(&[0], &[4.0; 2]).unwrap();
    crate::support::assert_close(&pull(&table, &[0]), &[-1.8; 2], 0.01);
}

#[test]
fn export_gives_what_pulls_give_and_parts_open_with_plain_safetensors() {
    let disk = copy_of_version_1();
    let cluster = disk.cluster("tcp", 1, &[]);
    let client = cluster.client();
    client.load("v1").unwrap();
    let file = disk.path("out.safetensors");
    let export = |table: &str| {
        let output = file.to_str().unwrap();
        checkpoint(&["export", VERSION_1, "--table", table, "--output", output])
    };
    for name in ["empty", "adam", "../lazy\n", "ids"] {
        assert!(export(name).status.success());
        let expected = contents(&client.open_table(name).unwrap());
        assert_eq!(expected.is_empty(), name == "empty");
        assert_eq!(BTreeMap::from_iter(rows_in(&file)), expected);
    }
    assert!(rows_in(&file).iter().map(|row| row.0).eq(0..41));

    let parts = disk.parts("v1").into_iter().filter(|part| part.0 == "adam");
    let rows = parts.flat_map(|(_, part)| rows_in(&disk.path("v1").join(part)));
    assert_eq!(
        BTreeMap::from_iter(rows),
        contents(&client.open_table("adam").unwrap())
    );

    assert!(export("large").status.success());
    let mut values = vec![0.0; LARGE.iter().product()];
    client
        .open_tensor("large")
        .unwrap()
        .pull(&mut values)
        .unwrap();
    let expected = (LARGE.to_vec(), bits(&values));
    assert!(tensor(&file, "weights") == expected);

    let failed = export("nobody");
    assert!(String::from_utf8_lossy(&failed.stderr).contains("no table \"nobody\""));
    assert!(!failed.status.success() && tensor(&file, "weights") == expected);
}

#[test]
fn inspect_describes_a_checkpoint_and_both_commands_name_a_damaged_part() {
    let text = String::from_utf8(checkpoint(&["inspect", VERSION_1]).stdout).unwrap();
    for words in [
        "step       4",
        "\"ids\": 41 rows",
        "\"../lazy\\n\"",
        "shape [5, 3277]",
    ] {
        assert!(text.contains(words), "{text}");
    }
    let json = checkpoint(&["inspect", VERSION_1, "--json"]).stdout;
    let json: Value = serde_json::from_slice(&json).unwrap();
    assert_eq!(
        (&json["servers"], &json["verified"]),
        (&json!(2), &json!(true))
    );
    assert_eq!(json["tables"][3]["rows"], 41);

    let disk = copy_of_version_1();
    let (table, part) = disk.parts("v1").swap_remove(1);
    let mut bytes = fs::read(disk.path("v1").join(&part)).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(disk.path("v1").join(&part), bytes).unwrap();
    let (path, output) = (
        format!("{}/v1", disk.root()),
        format!("{}/out", disk.root()),
    );
    assert!(
        checkpoint(&["inspect", &path, "--no-verify"])
            .status
            .success()
    );
    for args in [
        &["inspect", &path][..],
        &["export", &path, "--table", &table, "-o", &output],
    ] {
        let result = checkpoint(args);
        assert_eq!(result.status.code(), Some(1));
        assert!(String::from_utf8_lossy(&result.stderr).contains(&part));
    }
    assert_eq!(disk.files(""), ["v1"]);
}

/// The committed manifest without its own checksum and its largest table, and the parts.
fn seed() -> &'static (Value, Vec<u8>) {
    static SEED: std::sync::OnceLock<(Value, Vec<u8>)> = std::sync::OnceLock::new();
    SEED.get_or_init(|| {
        let disk = copy_of_version_1();
        let mut manifest = disk.manifest("v1");
        manifest["manifest_xxh3"] = Value::Null;
        let tables = manifest["tables"].as_array_mut().unwrap();
        tables.retain(|table| table["definition"]["name"] != "large");
        let parts = disk.parts("v1").into_iter().filter(|p| p.0 != "large");
        let parts = parts.flat_map(|(_, part)| fs::read(disk.path("v1").join(part)).unwrap());
        (manifest, parts.collect())
    })
}

fn input(manifest: &Value, parts: &[u8]) -> Vec<u8> {
    [manifest.to_string().as_bytes(), &[0], parts].concat()
}

fn numbers(value: &mut Value) -> Vec<&mut Value> {
    match value {
        Value::Number(_) => vec![value],
        Value::Array(items) => items.iter_mut().flat_map(numbers).collect(),
        Value::Object(fields) => fields.values_mut().flat_map(numbers).collect(),
        _ => Vec::new(),
    }
}

#[test]
fn no_number_in_a_manifest_makes_the_reader_panic() {
    let (good, parts) = seed();
    let rows = fuzz(&input(good, parts)).unwrap();
    let mut refused = 0;
    for at in 0..numbers(&mut good.clone()).len() {
        for value in [0, 1, 4096, 1 << 28, 1 << 32, 1 << 44, 1 << 63, u64::MAX] {
            let mut manifest = good.clone();
            *numbers(&mut manifest)[at] = json!(value);
            match fuzz(&input(&manifest, parts)) {
                Ok(read) => assert_eq!(read, rows),
                Err(_) => refused += 1,
            }
        }
    }
    assert!(rows > 41 && refused > 100);
}

proptest! {
    #![proptest_config(Config {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn mutated_files_are_refused_or_read_whole(
        changes in prop::collection::vec((any::<Index>(), prop_oneof![any::<u8>(), b'0'..=b'9']), 1..4),
        cut in prop::option::weighted(0.1, any::<Index>()),
    ) {
        let (manifest, parts) = seed();
        let mut bytes = input(manifest, parts);
        let rows = fuzz(&bytes).unwrap();
        for (at, byte) in changes {
            *at.get_mut(&mut bytes) = byte;
        }
        bytes.truncate(cut.map_or(bytes.len(), |cut| cut.index(bytes.len())));
        if let Ok(read) = fuzz(&bytes) {
            prop_assert!(cut.is_none() && read == rows);
        }
    }
}
