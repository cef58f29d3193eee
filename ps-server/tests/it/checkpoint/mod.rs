//! Saving and loading, on real server processes.

mod damage;
mod faults;
mod idleness;
mod in_place;
mod incremental;
mod nfs;
mod offline;
mod round_trip;
mod seeds;
mod serve;
mod training;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde_json::Value;
use sparsewire::{CheckpointOptions, Client, ErrorKind, Init, Optimizer, Table, TableOptions};
use tempfile::TempDir;

use crate::support::{Cluster, PATIENCE, assert_error, pull, random_values};

/// A checkpoint directory.
struct Disk(TempDir);

impl Disk {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn root(&self) -> &str {
        self.0.path().to_str().unwrap()
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn cluster(&self, transport: &str, servers: usize, args: &[&str]) -> Cluster {
        let args = [&["--checkpoint-dir", self.root()], args].concat();
        Cluster::with_args(transport, servers, &args)
    }

    /// The sorted names in a subdirectory.
    fn files(&self, name: &str) -> Vec<String> {
        list(&self.path(name))
    }

    fn manifest(&self, name: &str) -> Value {
        let json = std::fs::read(self.path(name).join("manifest.json")).unwrap();
        serde_json::from_slice(&json).unwrap()
    }

    /// The manifest's parts, with their tables' names.
    fn parts(&self, name: &str) -> Vec<(String, String)> {
        let manifest = self.manifest(name);
        let mut parts = Vec::new();
        for table in manifest["tables"].as_array().unwrap() {
            let name = table["definition"]["name"].as_str().unwrap();
            for set in ["parts", "candidates"] {
                for part in table[set].as_array().unwrap() {
                    parts.push((name.into(), part["file"].as_str().unwrap().into()));
                }
            }
        }
        parts
    }

    /// Whether a checkpoint's directory has its manifest, its parts and nothing else.
    fn is_tidy(&self, name: &str) -> bool {
        let mut expected: Vec<_> = self.parts(name).into_iter().map(|part| part.1).collect();
        expected.push("manifest.json".into());
        expected.sort();
        self.files(name) == expected
    }
}

fn list(directory: &Path) -> Vec<String> {
    let entries = std::fs::read_dir(directory).into_iter().flatten();
    let mut names: Vec<_> = entries
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    names.sort();
    names
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

/// Every stored row.
fn contents(table: &Table) -> BTreeMap<u64, Vec<u32>> {
    let mut keys = Vec::new();
    for batch in table.scan() {
        keys.extend(batch.unwrap().keys);
    }
    let rows = pull(table, &keys);
    (keys.into_iter().zip(rows.chunks(table.dim()).map(bits))).collect()
}

fn items_options() -> TableOptions {
    TableOptions::new(Optimizer::adagrad(0.1)).init(Init::normal(0.0, 0.1, 7))
}

/// Opens the table `items`, and pushes to its keys `0..rows`.
fn train_items(client: &Client, rows: u64, seed: u64) -> Table {
    let items = client.sparse_table("items", 4, &items_options()).unwrap();
    let keys: Vec<u64> = (0..rows).collect();
    let grads = random_values(&mut fastrand::Rng::with_seed(seed), keys.len() * 4);
    items.push(&keys, &grads).unwrap();
    items
}

/// For what another process does without telling.
#[track_caller]
fn wait_until(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "it never happened");
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// Options that run `hook` once all rows are written or read, and before anything is committed or
/// replaced.
fn before_commit(hook: impl Fn() + Send + Sync + 'static) -> CheckpointOptions {
    CheckpointOptions::default().progress(move |done, total| {
        assert!(done <= total && total > 0);
        if done == total {
            hook();
        }
    })
}

/// The shape and 32-bit words of a tensor, as the safetensors library reads them.
fn tensor(file: &Path, name: &str) -> (Vec<usize>, Vec<u32>) {
    let bytes = std::fs::read(file).unwrap();
    let tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    let view = tensors.tensor(name).unwrap();
    let words = view.data().as_chunks().0.iter();
    let words = words.map(|word| u32::from_le_bytes(*word)).collect();
    (view.shape().to_vec(), words)
}

/// The `keys` and `weights` of a safetensors file.
fn rows_in(file: &Path) -> Vec<(u64, Vec<u32>)> {
    let ((_, keys), (shape, weights)) = (tensor(file, "keys"), tensor(file, "weights"));
    let keys = keys
        .chunks(2)
        .map(|k| u64::from(k[1]) << 32 | u64::from(k[0]));
    keys.zip(weights.chunks(shape[1]).map(Vec::from)).collect()
}
