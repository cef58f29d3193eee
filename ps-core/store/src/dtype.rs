//! The types that weights are stored in, and the conversions between those and `f32`.
//!
//! A stored row is a whole number of 32-bit words, which the store moves as `f32`s whatever they hold. The
//! conversions are branch-free integer arithmetic, which the compiler turns into the widest vectors that the
//! processor has. Its own instructions for `float16` are used where it has them, and give the same bits.

use std::fmt;
use std::hint::select_unpredictable as select;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::sharding::mix;
use crate::simd::{Float16Unit, tuned};

/// The type that a table's weights are stored in. Reads give `f32`, and optimizers compute in it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[repr(u8)]
pub enum Dtype {
    /// IEEE single precision.
    #[default]
    Float32 = 1,
    /// 8 bits of precision, with the range of `f32`.
    BFloat16 = 2,
    /// IEEE half precision: 11 bits, up to 65,504.
    Float16 = 3,
    /// Multiples of a scale that each row has. It is for serving, and cannot be trained.
    Int8 = 4,
}

/// How a value that lies between two of a type's is stored.
#[derive(Clone, Copy, Debug)]
pub struct Rounding(Option<u64>);

impl Rounding {
    /// As the nearer, and in a tie as the even one.
    pub const NEAREST: Self = Self(None);

    /// As either, with the chances that make the mean right. The draw depends on the arguments alone.
    #[inline(always)]
    pub fn stochastic(key: u64, count: u64) -> Self {
        Self(Some(mix(
            key.wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ mix(!count)
        )))
    }
}

const SIGN: u32 = 1 << 31;
const BFLOAT16_MAX: u32 = 0x7f7f << 16;
const FLOAT16_MAX: u32 = 65504f32.to_bits();
/// The smallest normal `float16`, and what its exponents are shifted by, as bits of an `f32`.
const FLOAT16_NORMAL: u32 = 113 << 23;
const FLOAT16_BIAS: u32 = 112 << 23;

#[inline(always)]
fn view<T: FromBytes + Immutable + KnownLayout>(words: &[f32]) -> &[T] {
    <[T]>::ref_from_bytes(words.as_bytes()).expect("words are aligned")
}

#[inline(always)]
fn view_mut<T: FromBytes + IntoBytes + KnownLayout>(words: &mut [f32]) -> &mut [T] {
    <[T]>::mut_from_bytes(words.as_mut_bytes()).expect("words are aligned")
}

#[inline(always)]
fn from_float16(half: u16) -> f32 {
    let (sign, size) = (u32::from(half) << 16 & SIGN, u32::from(half & 0x7fff) << 13);
    // Multiplying would be shorter, but some processors are slow on subnormal operands.
    let subnormal = f32::from_bits(size + FLOAT16_NORMAL) - f32::from_bits(FLOAT16_NORMAL);
    f32::from_bits(sign | select(size < 1 << 23, subnormal.to_bits(), size + FLOAT16_BIAS))
}

/// `noise` is 16 bits that are added below the last place before the rest is cut off.
#[inline(always)]
fn to_bfloat16(value: f32, noise: Option<u32>) -> u16 {
    let (sign, size) = (value.to_bits() & SIGN, value.to_bits() & !SIGN);
    let noise = noise.unwrap_or(0x7fff + (size >> 16 & 1));
    ((sign | (size.min(BFLOAT16_MAX) + noise).min(BFLOAT16_MAX)) >> 16) as u16
}

#[inline(always)]
fn to_float16(value: f32, noise: Option<u32>) -> u16 {
    let (sign, size) = (
        value.to_bits() & SIGN,
        (value.to_bits() & !SIGN).min(FLOAT16_MAX),
    );
    // Adding a power of two lines a small value's bits up with that one's last place.
    let above = |bits: u32| {
        (f32::from_bits(size) + f32::from_bits(bits))
            .to_bits()
            .wrapping_sub(bits)
    };
    let (is_subnormal, normal) = (size < FLOAT16_NORMAL, size.wrapping_sub(FLOAT16_BIAS));
    let half = match noise {
        Some(noise) => (select(is_subnormal, above(FLOAT16_NORMAL), normal) + (noise >> 3)) >> 13,
        None => {
            let nearest = normal.wrapping_add(0xfff + (size >> 13 & 1)) >> 13;
            select(is_subnormal, above(0.5f32.to_bits()), nearest)
        }
    };
    (sign >> 16 | half) as u16
}

#[inline(always)]
fn pack(
    values: &[f32],
    words: &mut [f32],
    rounding: Rounding,
    convert: impl Fn(f32, Option<u32>) -> u16,
) {
    let (halves, padding) = view_mut::<u16>(words).split_at_mut(values.len());
    padding.fill(0);
    let pairs = halves.iter_mut().zip(values);
    let Some(seed) = rounding.0 else {
        return pairs.for_each(|(half, &value)| *half = convert(value, None));
    };
    // A random start and a random stride make any two columns' draws independent.
    let (mut noise, stride) = (seed as u32, (seed >> 32) as u32);
    for (half, &value) in pairs {
        *half = convert(value, Some(noise >> 16));
        noise = noise.wrapping_add(stride);
    }
}

#[inline(always)]
fn unpack<T: Copy>(packed: &[T], values: &mut [f32], convert: impl Fn(T) -> f32) {
    for (&packed, value) in packed[..values.len()].iter().zip(values) {
        *value = convert(packed);
    }
}

/// What a [`Float16Unit`] is to cut short, so that it gives the stochastic result of [`to_float16`].
#[inline(always)]
fn with_noise(value: f32, noise: u32) -> f32 {
    let (sign, size) = (
        value.to_bits() & SIGN,
        (value.to_bits() & !SIGN).min(FLOAT16_MAX),
    );
    let offset = f32::from_bits(select(size < FLOAT16_NORMAL, FLOAT16_NORMAL, 0));
    let cut = ((f32::from_bits(size) + offset).to_bits() + (noise >> 3)) & !0x1fff;
    f32::from_bits(sign | (f32::from_bits(cut) - offset).to_bits())
}

#[inline(always)]
fn pack_float16(values: &[f32], words: &mut [f32], rounding: Rounding) {
    // The widest vector.
    const LANES: usize = 16;
    let (Some(unit), Some(seed), (groups, [])) =
        (Float16Unit::find(), rounding.0, values.as_chunks::<LANES>())
    else {
        return pack(values, words, rounding, to_float16);
    };
    let (start, stride) = (seed as u32, (seed >> 32) as u32);
    let mut noise: [u32; LANES] =
        std::array::from_fn(|i| start.wrapping_add(stride.wrapping_mul(i as u32)));
    let (packed, _) = view_mut::<u16>(words).as_chunks_mut::<LANES>();
    for (packed, group) in packed.iter_mut().zip(groups) {
        let mut noisy = [0.0; LANES];
        for i in 0..LANES {
            noisy[i] = with_noise(group[i], noise[i] >> 16);
            noise[i] = noise[i].wrapping_add(stride.wrapping_mul(LANES as u32));
        }
        for (halves, &noisy) in packed.as_chunks_mut().0.iter_mut().zip(noisy.as_chunks().0) {
            *halves = unit.narrow(noisy);
        }
    }
}

#[inline(always)]
fn unpack_float16(halves: &[u16], values: &mut [f32]) {
    let Some(unit) = Float16Unit::find() else {
        return unpack(halves, values, from_float16);
    };
    let ((packed, last), (groups, rest)) =
        (halves[..values.len()].as_chunks(), values.as_chunks_mut());
    for (&packed, group) in packed.iter().zip(groups) {
        *group = unit.widen(packed);
    }
    unpack(last, rest, from_float16);
}

fn scale_of(values: &[f32]) -> f32 {
    let largest = values.iter().map(|it| it.to_bits() & !SIGN).max();
    // One place less, so that no multiple of it overflows.
    f32::from_bits(largest.unwrap_or(0).saturating_sub(1)) / 127.0
}

#[inline(always)]
fn to_int8(value: f32, scale: f32) -> i8 {
    // Adding this leaves the nearest whole number in the low bits.
    const SHIFT: f32 = 1.5 * (1 << 23) as f32;
    ((value / scale.max(f32::MIN_POSITIVE)).clamp(-127.0, 127.0) + SHIFT).to_bits() as i8
}

#[inline(always)]
fn quantize(values: &[f32], words: &mut [f32]) {
    let ((stored, bytes), scale) = (
        words.split_last_mut().expect("a row has its scale"),
        scale_of(values),
    );
    *stored = scale;
    let (bytes, padding) = view_mut::<i8>(bytes).split_at_mut(values.len());
    padding.fill(0);
    for (byte, &value) in bytes.iter_mut().zip(values) {
        *byte = to_int8(value, scale);
    }
}

impl Dtype {
    const ALL: [Self; 4] = [Self::Float32, Self::BFloat16, Self::Float16, Self::Int8];

    /// The type whose discriminant this is.
    #[inline]
    pub fn from_code(code: u8) -> Option<Self> {
        Self::ALL.get(usize::from(code).wrapping_sub(1)).copied()
    }

    /// The 32-bit words that a row of `dim` values takes.
    #[inline(always)]
    pub const fn words(self, dim: usize) -> usize {
        match self {
            Self::Float32 => dim,
            Self::BFloat16 | Self::Float16 => dim.div_ceil(2),
            Self::Int8 => dim.div_ceil(4) + 1,
        }
    }

    /// The largest value. One beyond it is stored as this.
    pub fn max(self) -> f32 {
        match self {
            Self::Float32 | Self::Int8 => f32::MAX,
            Self::BFloat16 => f32::from_bits(BFLOAT16_MAX),
            Self::Float16 => f32::from_bits(FLOAT16_MAX),
        }
    }

    /// Stores one row in its [`words`](Self::words).
    pub fn encode(self, values: &[f32], words: &mut [f32], rounding: Rounding) {
        match self {
            Self::Float32 => words.copy_from_slice(values),
            Self::Int8 => tuned(
                #[inline(always)]
                || quantize(values, words),
            ),
            _ => tuned(
                #[inline(always)]
                || self.encode_halves(values, words, rounding),
            ),
        }
    }

    #[inline(always)]
    pub(crate) fn encode_halves(self, values: &[f32], words: &mut [f32], rounding: Rounding) {
        match self {
            Self::Float16 => pack_float16(values, words, rounding),
            _ => pack(values, words, rounding, to_bfloat16),
        }
    }

    #[inline(always)]
    pub(crate) fn decode_halves(self, words: &[f32], values: &mut [f32]) {
        let widen = |half: u16| f32::from_bits(u32::from(half) << 16);
        match self {
            Self::Float16 => unpack_float16(view(words), values),
            _ => unpack(view(words), values, widen),
        }
    }

    #[inline(always)]
    fn decode_row(self, words: &[f32], values: &mut [f32]) {
        match self {
            Self::Float32 => values.copy_from_slice(words),
            Self::Int8 => {
                let scale = words[words.len() - 1];
                unpack(view(words), values, |byte: i8| f32::from(byte) * scale)
            }
            _ => self.decode_halves(words, values),
        }
    }

    /// Decodes rows of `dim` values, each to its one of `positions` in `out`, or else to its own.
    pub fn decode(self, dim: usize, words: &[f32], positions: Option<&[u32]>, out: &mut [f32]) {
        match dim {
            16 => self.decode_rows::<16>(dim, words, positions, out),
            32 => self.decode_rows::<32>(dim, words, positions, out),
            64 => self.decode_rows::<64>(dim, words, positions, out),
            _ => self.decode_rows::<0>(dim, words, positions, out),
        }
    }

    /// `DIM` is the dimension, which unrolls the loops, or 0 for any other.
    fn decode_rows<const DIM: usize>(
        self,
        dim: usize,
        words: &[f32],
        positions: Option<&[u32]>,
        out: &mut [f32],
    ) {
        tuned(
            #[inline(always)]
            move || {
                let dim = if DIM == 0 { dim } else { DIM };
                for (i, words) in words.chunks_exact(self.words(dim)).enumerate() {
                    let position = positions.map_or(i, |positions| positions[i] as usize);
                    self.decode_row(words, &mut out[position * dim..][..dim]);
                }
            },
        )
    }

    /// Gives a row the values that it would have if it were stored.
    #[inline]
    pub fn round(self, values: &mut [f32]) {
        if self == Self::Int8 {
            let scale = scale_of(values);
            values
                .iter_mut()
                .for_each(|it| *it = f32::from(to_int8(*it, scale)) * scale);
        } else if let Self::BFloat16 | Self::Float16 = self {
            for values in values.chunks_mut(64) {
                let words = &mut [0.0; 32][..self.words(values.len())];
                self.encode(values, words, Rounding::NEAREST);
                self.decode(values.len(), words, None, values);
            }
        }
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["float32", "bfloat16", "float16", "int8"][*self as usize - 1])
    }
}

impl FromStr for Dtype {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let found = Self::ALL.into_iter().find(|it| it.to_string() == name);
        found.ok_or_else(|| {
            format!("a dtype is float32, bfloat16, float16 or int8, not {name:.40?}")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HALVES: [Dtype; 2] = [Dtype::BFloat16, Dtype::Float16];

    fn stored(dtype: Dtype, values: &[f32], rounding: Rounding) -> Vec<f32> {
        let (mut words, mut out) = (vec![f32::NAN; dtype.words(values.len())], values.to_vec());
        dtype.encode(values, &mut words, rounding);
        dtype.decode(values.len(), &words, None, &mut out);
        out
    }

    /// A type's values from 0 up, by the standard's formula.
    fn all_values(dtype: Dtype) -> Vec<f32> {
        let (bits, bias) = if dtype == Dtype::Float16 {
            (10, 15)
        } else {
            (7, 127)
        };
        let value = |code: i32| {
            let (exponent, fraction) = (code >> bits, code & ((1 << bits) - 1));
            let whole = fraction + (exponent.min(1) << bits);
            (f64::from(whole) * 2f64.powi(exponent.max(1) - bias - bits)) as f32
        };
        (0..(2 * bias + 1) << bits).map(value).collect()
    }

    #[test]
    fn every_value_of_a_type_is_kept_whatever_the_rounding() {
        for dtype in HALVES {
            let values = Vec::from_iter(all_values(dtype).into_iter().flat_map(|it| [it, -it]));
            assert_eq!(values[values.len() - 2], dtype.max());
            for rounding in [Rounding::NEAREST, Rounding::stochastic(1, 2)] {
                assert!(stored(dtype, &values, rounding).as_bytes() == values.as_bytes());
            }
        }
    }

    #[test]
    fn the_nearest_value_is_chosen_and_in_a_tie_the_even_one() {
        for dtype in HALVES {
            for (code, pair) in all_values(dtype).windows(2).enumerate() {
                let tie = pair[0] + (pair[1] - pair[0]) / 2.0;
                assert_eq!(
                    stored(
                        dtype,
                        &[tie.next_down(), tie, tie.next_up()],
                        Rounding::NEAREST
                    ),
                    [pair[0], pair[code % 2], pair[1]]
                );
            }
        }
    }

    #[test]
    fn stochastic_rounding_has_the_right_mean_for_large_and_subnormal_values() {
        for dtype in HALVES {
            let values = all_values(dtype);
            for code in [0, 3, 1023, 1024, 15_000, values.len() - 2] {
                let (low, high) = (values[code], values[code + 1]);
                let row = [-(low + (high - low) / 8.0); 37];
                let rows =
                    (0..2000).flat_map(|count| stored(dtype, &row, Rounding::stochastic(7, count)));
                let ups = rows
                    .inspect(|it| assert!([-low, -high].contains(it)))
                    .filter(|&it| it == -high);
                let share = ups.count() as f64 / (2000.0 * 37.0);
                assert!((share - 0.125).abs() < 0.006, "{dtype} {low}: {share}");
            }
        }
    }

    /// On a processor that has none, this compares the arithmetic with itself.
    #[test]
    fn the_instructions_for_float16_give_the_bits_of_the_arithmetic() {
        let mut rng = fastrand::Rng::with_seed(1);
        for (count, exact) in all_values(Dtype::Float16).into_iter().enumerate() {
            let mut near =
                || f32::from_bits(exact.to_bits().saturating_add_signed(rng.i32(-9000..9000)));
            let mut row = [(); 16].map(|()| near());
            (row[0], row[1], row[2]) = (-row[0], -exact, f32::from_bits(rng.u32(..0x7f80_0000)));
            let (mut words, mut plain, rounding) =
                ([0.0; 8], [0.0; 8], Rounding::stochastic(3, count as u64));
            Dtype::Float16.encode(&row, &mut words, rounding);
            pack(&row, &mut plain, rounding, to_float16);
            assert_eq!(words.as_bytes(), plain.as_bytes(), "{row:?}");
            Dtype::Float16.decode(16, &words, None, &mut row);
            let widened = view::<u16>(&words)
                .iter()
                .map(|&half| from_float16(half).to_bits());
            assert!(widened.eq(row.map(f32::to_bits)));
        }
    }

    #[test]
    fn no_value_becomes_an_infinity() {
        for dtype in HALVES {
            let values = [dtype.max().next_up(), f32::MAX, -f32::MAX];
            for rounding in (0..100)
                .map(|it| Rounding::stochastic(it, 0))
                .chain([Rounding::NEAREST])
            {
                assert_eq!(
                    stored(dtype, &values, rounding),
                    [dtype.max(), dtype.max(), -dtype.max()]
                );
            }
        }
    }

    #[test]
    fn int8_is_within_half_a_step_of_each_row() {
        for size in [0.0, 1e-30, 0.01, f32::MAX] {
            let row = [-1.0, 0.3, 0.0, 0.77, 1.0].map(|it| it * size);
            let mut rounded = row;
            Dtype::Int8.round(&mut rounded);
            assert_eq!(stored(Dtype::Int8, &row, Rounding::NEAREST), rounded);
            for (got, value) in stored(Dtype::Int8, &row, Rounding::NEAREST).iter().zip(row) {
                assert!((got - value).abs() <= size / 253.0, "{got} for {value}");
            }
        }
    }
}
