//! Checkpoints that are read with no server.

use safetensors::{Dtype as Stored, SafeTensors};
use sparsewire::{Bags, Pooling, Pull, open_checkpoint};

use super::offline::checkpoint;
use super::*;
use crate::churn::{Churn, ROWS, pull_all};
use crate::support::assert_close;

/// Servers whose tables have just been saved as `b`, in layers.
fn saved_in_layers(disk: &Disk) -> (Cluster, Client) {
    let cluster = disk.cluster("shm", 3, &["--workers", "1"]);
    let mut churn = Churn::start(cluster.worker(0), 2);
    churn.client.save("a").unwrap();
    churn.change(40);
    let options = CheckpointOptions::default().base("a");
    churn.client.save_with("b", options).unwrap();
    (cluster, churn.client)
}

#[test]
fn an_open_checkpoint_answers_as_its_servers_did_and_outlasts_its_files() {
    let disk = Disk::new();
    let (_cluster, client) = saved_in_layers(&disk);
    let saved = open_checkpoint(disk.path("b")).unwrap();
    for name in ["a", "b"] {
        std::fs::remove_dir_all(disk.path(name)).unwrap();
    }
    assert_eq!((&*saved.info().name, saved.tables().len()), ("b", 7));
    for ours in saved
        .tables()
        .iter()
        .filter(|it| !it.spec().kind.is_dense())
    {
        let (theirs, dim) = (client.open_table(&ours.spec().name).unwrap(), ours.dim());
        let keys = Vec::from_iter(0..ours.spec().kind.fixed_rows().unwrap_or(2 * ROWS));
        let mut rows = vec![0.0; keys.len() * dim];
        ours.pull(&keys, &mut rows).unwrap();
        assert!(bits(&rows) == pull_all(&theirs), "{ours:?}");
        assert_eq!(ours.len().unwrap(), theirs.len().unwrap());

        let mut expected = rows.clone();
        ours.zeros_for_missing(true).pull(&keys, &mut rows).unwrap();
        let request = Pull::new(&theirs, &keys).zeros_for_missing(true);
        client.pull_many(&[request], &mut [&mut expected]).unwrap();
        assert!(rows == expected, "{ours:?}");

        for pooling in [Pooling::Sum, Pooling::Mean, Pooling::Max] {
            let bags = Bags::new(&[0, 0, 7, 40], pooling);
            let [mut got, mut expected] = [(); 2].map(|()| vec![f32::NAN; 4 * dim]);
            ours.lookup(&keys[2950..3000], bags, &mut got).unwrap();
            theirs
                .lookup(&keys[2950..3000], bags, &mut expected)
                .unwrap();
            assert_close(&got, &expected, 1e-5);
        }
    }
    let mut dense = vec![0.0; 40_000];
    client
        .open_tensor("dense")
        .unwrap()
        .pull(&mut dense)
        .unwrap();
    assert!(saved.table("dense").unwrap().tensor().unwrap() == dense);

    assert_error(
        saved.table("no").unwrap_err(),
        ErrorKind::NotFound,
        &["\"no\""],
    );
    let beyond = saved.table("bounded").unwrap().pull(&[ROWS], &mut [0.0; 3]);
    assert!(beyond.unwrap_err().to_string().contains("3000"));
}

#[test]
fn an_open_checkpoint_gives_no_row_of_a_damaged_file() {
    let disk = Disk::new();
    let cluster = disk.cluster("tcp", 1, &[]);
    train_items(&cluster.client(), 100, 1);
    cluster.client().save("a").unwrap();
    let (_, part) = &disk.parts("a")[0];
    let mut bytes = std::fs::read(disk.path("a").join(part)).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    std::fs::write(disk.path("a").join(part), bytes).unwrap();
    let saved = open_checkpoint(disk.path("a")).unwrap();
    let pulled = saved.table("items").unwrap().pull(&[1], &mut [0.0; 4]);
    assert_error(pulled.unwrap_err(), ErrorKind::Checkpoint, &[part]);
}

#[test]
fn export_takes_several_tables_and_a_type_and_sorts_the_keys() {
    let disk = Disk::new();
    let (_cluster, client) = saved_in_layers(&disk);
    let (path, file) = (disk.path("b"), disk.path("out"));
    let export = |more: &[&str]| {
        let args = [
            "export",
            path.to_str().unwrap(),
            "-o",
            file.to_str().unwrap(),
        ];
        let output = checkpoint(&[&args, more].concat());
        assert!(output.status.success(), "{output:?}");
        std::fs::read(&file).unwrap()
    };
    assert_eq!(SafeTensors::deserialize(&export(&[])).unwrap().len(), 13);

    let expected = contents(&client.open_table("plain").unwrap());
    let values = Vec::from_iter(expected.values().flatten().map(|&it| f32::from_bits(it)));
    for dtype in ["bfloat16", "int8"] {
        let bytes = export(&["--table", "plain", "--table", "half", "--dtype", dtype]);
        let tensors = SafeTensors::deserialize(&bytes).unwrap();
        let data = |name| tensors.tensor(name).unwrap().data();
        let keys = data("plain.keys")
            .as_chunks()
            .0
            .iter()
            .map(|it| u64::from_le_bytes(*it));
        assert!(keys.eq(expected.keys().copied()));
        let got = match tensors.tensor("half.weights").unwrap().dtype() {
            Stored::BF16 => {
                let halves = data("plain.weights").as_chunks().0.iter();
                Vec::from_iter(halves.map(|&[low, high]| f32::from_le_bytes([0, 0, low, high])))
            }
            other => {
                assert_eq!((other, dtype), (Stored::I8, "int8"));
                let rows = data("plain.weights")
                    .chunks(5)
                    .zip(data("plain.scales").as_chunks().0);
                Vec::from_iter(rows.flat_map(|(row, scale)| {
                    row.iter()
                        .map(|&it| f32::from(it as i8) * f32::from_le_bytes(*scale))
                }))
            }
        };
        assert_close(&got, &values, 0.005);
    }

    let output = checkpoint(&["inspect", path.to_str().unwrap(), "--json"]);
    let summary: Value = serde_json::from_slice(&output.stdout).unwrap();
    let mut tables = summary["tables"].as_array().unwrap().iter();
    let plain = tables.find(|it| it["name"] == "plain").unwrap();
    assert_eq!(plain["rows"], expected.len());
}
