//! The loops that pulls and pushes spend their time in, without any transport.

use std::hint::black_box;

use criterion::{BatchSize, BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use sparsewire_store::optim::{Optimizer, Registry};
use sparsewire_store::{Layout, Pool, PoolView, Reservation, Rows};

const BATCH: usize = 1024;
const DIM: usize = 32;
/// Far beyond any cache, except when `cargo test --benches` only checks that this runs.
const TABLE_ROWS: u64 = if cfg!(debug_assertions) {
    4096
} else {
    4 << 20
};

/// One step on each of a batch of rows that stay in cache.
fn optimizers(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("optimizer");
    group.throughput(Throughput::Elements(BATCH as u64));
    let makers = [
        Optimizer::sgd,
        Optimizer::adagrad,
        Optimizer::row_wise_adagrad,
        Optimizer::lazy_adam,
        Optimizer::ftrl,
    ];
    for optimizer in makers.map(|make| make(0.01)) {
        let rule = Registry::default().rule(&optimizer).unwrap();
        for dim in [8, 32, 128] {
            let stride = dim + rule.state_len(dim);
            let (mut rows, grad) = (vec![0.0; BATCH * stride], vec![0.01; dim]);
            rows.chunks_exact_mut(stride)
                .for_each(|row| rule.init_state(&mut row[dim..]));
            group.bench_function(BenchmarkId::new(optimizer.name(), dim), |bencher| {
                bencher.iter(|| {
                    let step = rule.begin(100, 1.0);
                    for row in black_box(&mut rows).chunks_exact_mut(stride) {
                        let (weights, state) = row.split_at_mut(dim);
                        rule.update(&step, weights, state, &grad);
                    }
                })
            });
        }
    }
}

/// Mapped reads and Adagrad updates of random rows in a filled table.
fn rows(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("rows");
    group.throughput(Throughput::Elements(BATCH as u64));
    let rule = Registry::default().rule(&Optimizer::adagrad(0.01)).unwrap();
    let (step, grad) = (rule.begin(1, 1.0), [0.01; DIM]);
    let random_keys = || {
        let mut keys: Vec<_> = (0..BATCH)
            .map(|_| fastrand::u64(..TABLE_ROWS / BATCH as u64))
            .collect();
        // An update wants distinct keys, so each comes from its own residue.
        keys.iter_mut()
            .zip(0..)
            .for_each(|(key, residue)| *key = *key * BATCH as u64 + residue);
        fastrand::shuffle(&mut keys);
        keys
    };
    for (kind, array_rows) in [("sparse", None), ("bounded", Some(TABLE_ROWS))] {
        let pool = Pool::new(4 << 30).unwrap();
        let layout = Layout {
            array_rows,
            ..Layout::sparse(DIM, rule.state_len(DIM))
        };
        let (table, mut reservation) =
            (Rows::new(&pool, layout, 7).unwrap(), Reservation::default());
        for first in (0..TABLE_ROWS).step_by(BATCH) {
            let keys: Vec<_> = (first..).take(BATCH).collect();
            table.reserve(&keys, &mut reservation).unwrap();
            table.update(&keys, &mut reservation, |_, row| {
                row.weights.fill(1.0);
                rule.init_state(row.state);
            });
        }
        let (view, mut out) = (PoolView::new(), vec![0.0; BATCH * DIM]);
        for (index, (segment, fd)) in pool.share(0, usize::MAX).into_iter().enumerate() {
            let fd = std::os::fd::AsFd::as_fd(&fd).try_clone_to_owned().unwrap();
            view.add(index, segment, fd).unwrap();
        }

        group.bench_function(BenchmarkId::new("read", kind), |bencher| {
            let mut read = |keys: &mut Vec<u64>| {
                let missing = |_, _: &mut [f32]| panic!("a row is missing");
                view.read(table.address(), DIM, keys, black_box(&mut out), missing)
                    .unwrap()
            };
            bencher.iter_batched_ref(random_keys, &mut read, BatchSize::PerIteration)
        });
        group.bench_function(BenchmarkId::new("adagrad", kind), |bencher| {
            let mut update = |keys: &mut Vec<u64>| {
                table.reserve(keys, &mut reservation).unwrap();
                table.update(keys, &mut reservation, |_, row| {
                    rule.update(&step, row.weights, row.state, &grad)
                })
            };
            bencher.iter_batched_ref(random_keys, &mut update, BatchSize::PerIteration)
        });
    }
}

criterion_group!(kernels, optimizers, rows);
criterion_main!(kernels);
