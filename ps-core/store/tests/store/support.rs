//! Shorthands for the store's tests.

use std::os::fd::AsFd;
use std::sync::Arc;

use sparsewire_store::{
    Layout, OutOfMemory, Pool, PoolView, ReadError, Reservation, Rows, RowsError,
};

pub const MIB: u64 = 1 << 20;
/// What these tests' reads put in the row of an absent key.
pub const ABSENT: f32 = -1.0;

pub fn pool() -> Arc<Pool> {
    Pool::new(1024 * MIB).unwrap()
}

pub fn layout(dim: usize, state_len: usize, array_rows: Option<u64>) -> Layout {
    Layout {
        array_rows,
        ..Layout::sparse(dim, state_len)
    }
}

pub fn sparse(pool: &Arc<Pool>, dim: usize, state_len: usize) -> Rows {
    Rows::new(pool, layout(dim, state_len, None), 1).unwrap()
}

pub fn array(pool: &Arc<Pool>, dim: usize, state_len: usize, rows: u64) -> Rows {
    Rows::new(pool, layout(dim, state_len, Some(rows)), 1).unwrap()
}

pub fn range(keys: std::ops::Range<u64>) -> Vec<u64> {
    keys.collect()
}

/// A value that tells keys apart, and that a float holds exactly.
pub fn tag(key: u64) -> f32 {
    (key % 16_000_057) as f32
}

/// Fills the row of each key with its tag.
pub fn fill(rows: &Rows, keys: &[u64]) -> Result<(), RowsError> {
    let mut reservation = Reservation::default();
    rows.reserve(keys, &mut reservation)?;
    rows.update(keys, &mut reservation, |i, row| {
        row.weights.fill(tag(keys[i]));
        row.state.fill(tag(keys[i]));
    });
    Ok(())
}

/// Adds 1 to every weight, state and push count of the keys' rows. New rows start from 0.
pub fn increment(rows: &Rows, keys: &[u64], reservation: &mut Reservation) {
    rows.reserve(keys, reservation).unwrap();
    rows.update(keys, reservation, |_, row| {
        for value in row.weights.iter_mut().chain(row.state) {
            *value = if row.is_new { 1.0 } else { *value + 1.0 };
        }
        row.counters.pushes += 1;
    });
}

/// The value that fills each row.
pub fn values(out: &[f32], dim: usize) -> Vec<f32> {
    let whole = |row: &[f32]| {
        assert!(
            row.iter().all(|&value| value == row[0]),
            "a torn row: {row:?}"
        );
        row[0]
    };
    out.chunks(dim).map(whole).collect()
}

pub fn read(rows: &Rows, keys: &[u64]) -> Vec<f32> {
    let dim = rows.layout().dim;
    let mut out = vec![f32::NAN; keys.len() * dim];
    rows.read(keys, &mut out, |_, row| row.fill(ABSENT))
        .unwrap();
    values(&out, dim)
}

pub fn read_mapped(view: &PoolView, rows: &Rows, keys: &[u64]) -> Result<Vec<f32>, ReadError> {
    let dim = rows.layout().dim;
    let mut out = vec![f32::NAN; keys.len() * dim];
    view.read(rows.address(), dim, keys, &mut out, |_, row| {
        row.fill(ABSENT)
    })?;
    Ok(values(&out, dim))
}

pub fn assert_tagged(rows: &Rows, keys: &[u64]) {
    for (&key, value) in keys.iter().zip(read(rows, keys)) {
        assert_eq!(value, tag(key), "key {key}");
    }
}

/// Gives a view the segments that it lacks.
pub fn catch_up(view: &PoolView, pool: &Pool) {
    for (segment, fd) in pool.share(view.segments(), usize::MAX) {
        view.add(
            view.segments(),
            segment,
            fd.as_fd().try_clone_to_owned().unwrap(),
        )
        .unwrap();
    }
}

pub fn view_of(pool: &Pool) -> PoolView {
    let view = PoolView::new();
    catch_up(&view, pool);
    view
}

/// The message with which `work` panics.
pub fn panic_message(work: impl FnOnce()) -> String {
    let panic = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).unwrap_err();
    let text = panic.downcast_ref::<&str>().map(|text| text.to_string());
    text.or_else(|| panic.downcast_ref::<String>().cloned())
        .unwrap()
}

/// Removes the rows for which `keep` is false, and returns how many.
pub fn retain(rows: &Rows, keep: impl Fn(u64, sparsewire_store::Counters) -> bool) -> u64 {
    let (before, mut cursor) = (rows.len(), Some(0));
    while let Some(at) = cursor {
        cursor = rows.retain(at, &keep).unwrap();
    }
    before - rows.len()
}

pub fn out_of_memory(result: Result<(), RowsError>) -> OutOfMemory {
    match result {
        Err(RowsError::OutOfMemory(error)) => error,
        other => panic!("{other:?}"),
    }
}
