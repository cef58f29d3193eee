//! The first value of a row: a pure function of seed, key and column.
//!
//! A row that was never pushed is stored nowhere, checkpoints included. The bits that this file
//! produces are therefore part of every saved model, and may never change.

use std::fmt;

use once_cell::race::OnceBox;
use serde::{Deserialize, Serialize};

use super::InvalidSetting;
use super::settings::Range;

/// What a row holds before its first push: the same on any host and any number of servers.
///
/// ```
/// use sparsewire::optim::Init;
///
/// let init = Init::normal(0.0, 0.01, 7);
/// let (mut row, mut tail) = ([0.0; 8], [0.0; 3]);
/// init.fill(42, &mut row);
/// init.fill_from(42, 5, &mut tail);
/// assert_eq!(tail, row[5..]);
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Init(Kind);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case", deny_unknown_fields)]
enum Kind {
    #[default]
    Zeros,
    Constant {
        value: f64,
    },
    Uniform {
        low: f64,
        high: f64,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        seed: Option<u64>,
    },
    Normal {
        mean: f64,
        std: f64,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        seed: Option<u64>,
    },
}

impl Init {
    /// All zeros, the default.
    pub fn zeros() -> Self {
        Self(Kind::Zeros)
    }

    /// `value` in every column.
    pub fn constant(value: f64) -> Self {
        Self(Kind::Constant { value })
    }

    /// Uniform between `low` and `high`.
    pub fn uniform(low: f64, high: f64, seed: u64) -> Self {
        let seed = Some(seed);
        Self(Kind::Uniform { low, high, seed })
    }

    /// Normal, with this mean and standard deviation.
    pub fn normal(mean: f64, std: f64, seed: u64) -> Self {
        let seed = Some(seed);
        Self(Kind::Normal { mean, std, seed })
    }

    /// Leaves the seed to the table, which derives one from its name. Tables then start with
    /// different rows, and each with the same rows in every run.
    #[must_use]
    pub fn without_seed(self) -> Self {
        self.with_seed(None)
    }

    /// The same initialiser with this seed, or with none.
    #[must_use]
    pub fn with_seed(mut self, new: Option<u64>) -> Self {
        if let Kind::Uniform { seed, .. } | Kind::Normal { seed, .. } = &mut self.0 {
            *seed = new;
        }
        self
    }

    /// The seed of a random initialiser that has one.
    pub fn seed(&self) -> Option<u64> {
        match self.0 {
            Kind::Uniform { seed, .. } | Kind::Normal { seed, .. } => seed,
            Kind::Zeros | Kind::Constant { .. } => None,
        }
    }

    /// Checks that the parameters make sense and that every value will be finite.
    pub fn validate(&self) -> Result<(), InvalidSetting> {
        let finite = |value| Range::Finite.holds(value);
        let problem = match self.0 {
            Kind::Constant { value } if !finite(value) => "`value` must be a finite number",
            Kind::Uniform { low, high, .. } if ![low, high, high - low].into_iter().all(finite) => {
                "`low`, `high` and their distance must be finite numbers"
            }
            Kind::Uniform { low, high, .. } if low > high => "`low` must not exceed `high`",
            Kind::Normal { mean, .. } if !finite(mean) => "`mean` must be a finite number",
            Kind::Normal { mean, std, .. } if std < 0.0 || !finite(mean.abs() + 7.0 * std) => {
                "`std` must be 0 or more, and small enough to give finite values"
            }
            _ => return Ok(()),
        };
        Err(InvalidSetting::new(format!(
            "initialiser {self}: {problem}"
        )))
    }

    /// Writes the first value of `key`'s row.
    #[inline]
    pub fn fill(&self, key: u64, row: &mut [f32]) {
        self.fill_from(key, 0, row);
    }

    /// Writes the columns of `key`'s row from `first_column` on.
    pub fn fill_from(&self, key: u64, first_column: u64, out: &mut [f32]) {
        self.fill_seeded(self.seed().unwrap_or(0), key, first_column, out);
    }

    /// [`fill_from`](Self::fill_from), with `seed` in place of its own.
    pub fn fill_seeded(&self, seed: u64, key: u64, first_column: u64, out: &mut [f32]) {
        match self.0 {
            Kind::Zeros => out.fill(0.0),
            Kind::Constant { value } => out.fill(value as f32),
            Kind::Uniform { low, high, .. } => {
                let (low, span, high) = (low as f32, (high - low) as f32, high as f32);
                draw(seed, key, first_column, out, |bits| {
                    let value = low + span * ((bits >> 8) as f32 / (1 << 24) as f32);
                    if value < high { value } else { high }
                });
            }
            Kind::Normal { mean, std, .. } => {
                let (mean, std, quantiles) = (mean as f32, std as f32, quantiles());
                draw(seed, key, first_column, out, |bits| {
                    mean + std * standard_normal(quantiles, bits)
                });
            }
        }
    }
}

impl fmt::Display for Init {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Kind::Zeros => return write!(f, "zeros"),
            Kind::Constant { value } => write!(f, "constant({value:?}")?,
            Kind::Uniform { low, high, .. } => write!(f, "uniform(low={low:?}, high={high:?}")?,
            Kind::Normal { mean, std, .. } => write!(f, "normal(mean={mean:?}, std={std:?}")?,
        }
        match self.seed() {
            Some(seed) => write!(f, ", seed={seed})"),
            None => write!(f, ")"),
        }
    }
}

/// SplitMix64's increment.
const GAMMA: u64 = 0x9e37_79b9_7f4a_7c15;

/// SplitMix64's output function.
#[inline(always)]
fn mix(x: u64) -> u64 {
    let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

/// Gives each column 32 random bits: half a word of a SplitMix64 stream that seed and key pick.
#[inline(always)]
fn draw(seed: u64, key: u64, first_column: u64, mut out: &mut [f32], shape: impl Fn(u32) -> f32) {
    let start = mix(mix(seed.wrapping_add(GAMMA)) ^ key);
    let mut counter = start.wrapping_add((first_column / 2).wrapping_mul(GAMMA));
    let mut next_word = || {
        counter = counter.wrapping_add(GAMMA);
        mix(counter)
    };
    if first_column % 2 == 1
        && let Some(first) = out.split_off_first_mut()
    {
        *first = shape((next_word() >> 32) as u32);
    }
    let (pairs, rest) = out.as_chunks_mut();
    for pair in pairs {
        let word = next_word();
        *pair = [shape(word as u32), shape((word >> 32) as u32)];
    }
    if let [last] = rest {
        *last = shape(next_word() as u32);
    }
}

/// Each halving of the tail probability is cut into `1 << CUT_BITS` straight segments.
const CUT_BITS: u32 = 5;
const SEGMENTS: usize = 32 << CUT_BITS;
/// The bits of an `f32`'s mantissa that give the place inside a segment.
const PLACE_BITS: u32 = 23 - CUT_BITS;

/// The normal quantile function: each segment's first value, and its slope per unit of place.
/// Segment `i` starts at the tail probability `x / 2^32`, where `x` is the `f32` whose bits are
/// those of 1.0 plus `i << PLACE_BITS`.
fn quantiles() -> &'static [[f32; 2]; SEGMENTS] {
    // No thread waits for another to fill this, as a forked child would for ever.
    static QUANTILES: OnceBox<[[f32; 2]; SEGMENTS]> = OnceBox::new();
    QUANTILES.get_or_init(|| Box::new(solve_quantiles()))
}

fn solve_quantiles() -> [[f32; 2]; SEGMENTS] {
    let mut z = 6.0;
    let mut quantile = |segment: usize| {
        let x = f32::from_bits(1f32.to_bits() + ((segment as u32) << PLACE_BITS));
        let tail = f64::from(x) / (1u64 << 32) as f64;
        if tail >= 0.5 {
            return 0.0;
        }
        // Newton's method, from the neighbouring quantile.
        for _ in 0..if segment == 0 { 12 } else { 4 } {
            let density = libm::exp(-z * z / 2.0) / libm::sqrt(std::f64::consts::TAU);
            z += (libm::erfc(z / std::f64::consts::SQRT_2) / 2.0 - tail) / density;
        }
        z as f32
    };
    let mut next = quantile(0);
    std::array::from_fn(|segment| {
        let first = std::mem::replace(&mut next, quantile(segment + 1));
        [first, (next - first) / (1 << PLACE_BITS) as f32]
    })
}

/// Inverts the normal distribution by table: no branch and no transcendental function, within
/// 1e-4 of the exact quantile, out to 6.2 deviations. The top bit is the sign.
#[inline(always)]
fn standard_normal(quantiles: &[[f32; 2]; SEGMENTS], bits: u32) -> f32 {
    const SIGN: u32 = 1 << 31;
    let tail = ((bits & !SIGN | 1) as i32 as f32)
        .to_bits()
        .wrapping_sub(1f32.to_bits());
    let [first, slope] = quantiles[(tail >> PLACE_BITS) as usize % SEGMENTS];
    let place = (tail & ((1 << PLACE_BITS) - 1)) as f32;
    f32::from_bits((first + slope * place).to_bits() ^ (bits & SIGN))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_quantile_table_inverts_the_normal_distribution() {
        let dense = (1..1u32 << 31).step_by(40_002);
        for bits in (1..2000).step_by(2).chain(dense).chain([i32::MAX as u32]) {
            let z = f64::from(standard_normal(quantiles(), bits));
            let tail = |z: f64| libm::erfc(z / 2f64.sqrt()) / 2.0 * 2f64.powi(32);
            assert!(
                (tail(z + 1e-4)..tail(z - 1e-4)).contains(&f64::from(bits)),
                "{bits}: {z}"
            );
            assert_eq!(f64::from(standard_normal(quantiles(), bits | 1 << 31)), -z);
        }
    }

    #[test]
    fn the_quantile_table_never_changes() {
        let bytes = zerocopy::IntoBytes::as_bytes(quantiles().as_flattened());
        assert_eq!(
            xxhash_rust::xxh3::xxh3_64(bytes),
            11_567_266_124_524_360_551
        );
    }
}
