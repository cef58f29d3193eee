//! Tables that outgrow memory: 16-bit rows, eviction, rows on disk, and memory that is given back.

mod dtypes;
mod eviction;
mod freed;
mod spilling;

use std::collections::BTreeMap;

use sparsewire::{Optimizer, Table};

/// Every row with its state, as bits.
pub fn contents(table: &Table) -> BTreeMap<u64, Vec<u32>> {
    let mut rows = BTreeMap::new();
    for batch in table.scan().with_state().map(Result::unwrap) {
        let state_len = batch.state.len() / batch.keys.len();
        for (i, &key) in batch.keys.iter().enumerate() {
            let values = batch.rows[i * table.dim()..][..table.dim()].iter();
            let values = values.chain(&batch.state[i * state_len..][..state_len]);
            let earlier = rows.insert(key, values.map(|it| it.to_bits()).collect());
            assert!(earlier.is_none(), "key {key} came twice");
        }
    }
    rows
}

/// One of each kind: without state, by column, by row, counting steps, and moving rows that have no gradient.
fn optimizers() -> [Optimizer; 6] {
    [
        Optimizer::sgd(0.1),
        Optimizer::adagrad(0.1),
        Optimizer::row_wise_adagrad(0.1),
        Optimizer::ftrl(0.1),
        Optimizer::lazy_adam(0.01),
        Optimizer::adam(0.01),
    ]
}
