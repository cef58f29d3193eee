//! Refuses values that would leave a NaN or an infinity in a table.

use crate::{Error, ErrorKind, Result};
use sparsewire_store::Dtype;
use sparsewire_store::optim::vector;

/// No built-in rule refuses a gradient up to this size, unless it rescales it or has an absurd rate.
pub const ORDINARY_GRADIENT: f32 = (1u64 << 55) as f32;
/// Products of two such values, summed over all the keys of a push, are an ordinary gradient.
pub const ORDINARY_FACTOR: f32 = ((1u64 << 55) / crate::limits::MAX_KEYS as u64).isqrt() as f32;

/// The position of the first value that is NaN, or beyond `limit` in size.
#[inline]
pub fn first_beyond(values: &[f32], limit: f32) -> Option<usize> {
    if vector::all_within(values, limit) {
        return None;
    }
    let is_beyond = |value: &f32| value.is_nan() || value.abs() > limit;
    values.iter().position(is_beyond)
}

/// Refuses a NaN or an infinity among `values`, which hold one row for each of `keys`.
#[inline]
pub fn check_finite(table: &str, keys: &[u64], values: &[f32]) -> Result<()> {
    check_within(table, keys, values, f32::MAX)
}

/// Like [`check_finite`], and also refuses a gradient beyond `limit` in size.
#[inline]
pub fn check_within(table: &str, keys: &[u64], values: &[f32], limit: f32) -> Result<()> {
    let Some(at) = first_beyond(values, limit) else {
        return Ok(());
    };
    let key = keys[at / (values.len() / keys.len())];
    let place = format!("for key {key} of table {table:?}");
    Err(refusal(values[at], limit, &place).with_keys(vec![key]))
}

/// Like [`check_finite`], and also refuses a weight that `dtype` cannot hold.
pub fn check_weights(table: &str, keys: &[u64], values: &[f32], dtype: Dtype) -> Result<()> {
    let Some(at) = first_beyond(values, dtype.max()) else {
        return Ok(());
    };
    check_finite(table, keys, values)?;
    let key = keys[at / (values.len() / keys.len())];
    let message = format!(
        "{:e} for key {key} is more than table {table:?} can hold, which is {:e} in {dtype}; nothing was changed",
        values[at],
        dtype.max()
    );
    Err(Error::new(ErrorKind::NotFinite, message).with_keys(vec![key]))
}

/// The error for a value that [`first_beyond`] has found at `place`.
#[cold]
pub fn refusal(value: f32, limit: f32, place: &str) -> Error {
    let message = if value.is_finite() {
        format!(
            "a gradient of {value:e} {place} would overflow its optimizer, which takes {limit:.1e} at most; nothing was changed. Clip the gradients, or give the optimizer `clip`"
        )
    } else {
        format!("NaN or infinity {place}; nothing was changed")
    };
    Error::new(ErrorKind::NotFinite, message)
}
