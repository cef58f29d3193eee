//! Tables of every kind, and every way of changing them, for tests of what lists the changes.

use std::collections::BTreeMap;

use sparsewire::{
    Client, Dtype, Evict, Init, Mode, Optimizer, Shrink, Table, TableKind, TableOptions,
};

use crate::support::{pull, random_values};

pub const ROWS: u64 = 3000;
const TABLES: [&str; 6] = ["plain", "sync", "sweeping", "half", "bounded", "capped"];
const TENSOR_SIZE: usize = 40_000;

/// Each table's stored rows, as bits.
pub type Contents = BTreeMap<String, BTreeMap<u64, Vec<u32>>>;

pub struct Churn {
    /// It has to be the only worker.
    pub client: Client,
    rng: fastrand::Rng,
}

impl Churn {
    pub fn start(client: Client, seed: u64) -> Self {
        let mut churn = Self {
            client,
            rng: fastrand::Rng::with_seed(seed),
        };
        for name in TABLES {
            let (table, keys) = (churn.table(name), Vec::from_iter(0..ROWS));
            let grads = random_values(&mut churn.rng, keys.len() * table.dim());
            table.push(&keys, &grads).unwrap();
        }
        churn.push_dense();
        churn
    }

    fn table(&self, name: &str) -> Table {
        let with = |optimizer| TableOptions::new(optimizer).init(Init::normal(0.0, 0.1, 5));
        let plain = with(Optimizer::adagrad(0.1));
        let options = match name {
            "sync" => plain.mode(Mode::Sync).admit_at(2),
            "sweeping" => with(Optimizer::adam(0.01)),
            "half" => plain.dtype(Dtype::BFloat16),
            "capped" => plain.max_rows(ROWS, Evict::Lru),
            "bounded" => return self.client.bounded_table(name, ROWS, 3, &plain).unwrap(),
            _ => plain,
        };
        self.client.sparse_table(name, 5, &options).unwrap()
    }

    fn push_dense(&mut self) {
        let options = TableOptions::new(Optimizer::sgd(0.1));
        let tensor = self.client.dense_tensor("dense", &[TENSOR_SIZE], &options);
        let grad = random_values(&mut self.rng, TENSOR_SIZE);
        tensor.unwrap().push(&grad).unwrap();
    }

    /// Makes so many changes, most of them to a few rows.
    pub fn change(&mut self, count: usize) {
        for _ in 0..count {
            let name = self.rng.choice(TABLES).unwrap();
            let (table, is_sparse) = (self.table(name), name != "bounded");
            let end = if is_sparse { ROWS * 5 / 4 } else { ROWS };
            let mut keys = Vec::from_iter((0..30).map(|_| self.rng.u64(..end)));
            keys.sort_unstable();
            keys.dedup();
            let values = random_values(&mut self.rng, keys.len() * table.dim());
            match self.rng.u32(..100) {
                0 => table.clear().unwrap(),
                1 => self.client.drop_table(name).unwrap(),
                2..5 if is_sparse => {
                    self.client.advance_step(1).unwrap();
                    table.shrink(Shrink::default().idle_for(8)).unwrap();
                }
                5..10 => self.push_dense(),
                10..15 => _ = self.client.advance_step(1).unwrap(),
                15..30 if is_sparse => _ = table.remove(&keys).unwrap(),
                30..45 => table.assign(&keys, &values).unwrap(),
                _ => table
                    .push(&keys, &values)
                    .and_then(|()| table.flush())
                    .unwrap(),
            }
        }
    }
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

/// What a client sees. A dense tensor is its row 0.
pub fn contents(client: &Client, with_state: bool) -> Contents {
    let mut all = Contents::new();
    for spec in client.list_tables().unwrap() {
        let rows = all.entry(spec.name.clone()).or_default();
        if let TableKind::Dense { shape } = &spec.kind {
            let mut values = vec![0.0; shape.iter().product()];
            client
                .open_tensor(&spec.name)
                .unwrap()
                .pull(&mut values)
                .unwrap();
            rows.insert(0, bits(&values));
            continue;
        }
        let table = client.open_table(&spec.name).unwrap();
        let scan = table.scan();
        for batch in if with_state { scan.with_state() } else { scan } {
            let batch = batch.unwrap();
            let (dim, state_len) = (table.dim(), batch.state.len() / batch.keys.len());
            for (i, &key) in batch.keys.iter().enumerate() {
                let state = &batch.state[i * state_len..][..state_len];
                rows.insert(key, bits(&[&batch.rows[i * dim..][..dim], state].concat()));
            }
        }
    }
    all
}

/// Where two differ first.
pub fn difference(got: &Contents, expected: &Contents) -> Option<String> {
    if !got.keys().eq(expected.keys()) {
        return Some(format!(
            "tables {:?}, not {:?}",
            got.keys(),
            expected.keys()
        ));
    }
    got.iter()
        .zip(expected.values())
        .find_map(|((name, a), b)| {
            let key = a
                .keys()
                .chain(b.keys())
                .find(|key| a.get(key) != b.get(key))?;
            let [a, b] = [a, b].map(|rows| rows.get(key).map(|row| &row[..row.len().min(8)]));
            Some(format!("table {name}, key {key}: {a:?}, not {b:?}"))
        })
}

/// The rows of all keys that are used, stored or not.
pub fn pull_all(table: &Table) -> Vec<u32> {
    let end = table.spec().kind.fixed_rows().unwrap_or(2 * ROWS);
    bits(&pull(table, &Vec::from_iter(0..end)))
}
