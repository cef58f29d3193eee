//! Arithmetic on slices of any length, for checking, summing and pooling rows.
//!
//! The results have the same bits on every host. Two slices must be equally long.

use std::ops::Range;

use crate::simd::{Columnwise, Isa, Kernel, Lanes, tuned, zip};

/// Whether no value is infinite or NaN.
#[inline]
pub fn all_finite(values: &[f32]) -> bool {
    all_within(values, f32::MAX)
}

/// Whether every value is from `-limit` to `limit`. A NaN is not.
#[inline]
pub fn all_within(values: &[f32], limit: f32) -> bool {
    Isa::best().run(AllWithin(limit), values, (), ())
}

/// `dst = src`. Returns what [`all_within`] would, for the price of the copy.
#[inline]
pub fn copy_within_limit(dst: &mut [f32], src: &[f32], limit: f32) -> bool {
    Isa::best().run(AllWithin(limit), dst, src, ())
}

/// `dst += src`.
#[inline]
pub fn add(dst: &mut [f32], src: &[f32]) {
    Isa::best().run(Add, dst, src, ());
}

/// `dst += src * weight`, rounded twice.
#[inline]
pub fn add_scaled(dst: &mut [f32], src: &[f32], weight: f32) {
    Isa::best().run(AddScaled(weight), dst, src, ());
}

/// `dst = src * weight`.
#[inline]
pub fn scaled(dst: &mut [f32], src: &[f32], weight: f32) {
    Isa::best().run(Scaled(weight), dst, src, ());
}

/// `dst = src` wherever `src` is greater.
#[inline]
pub fn max(dst: &mut [f32], src: &[f32]) {
    Isa::best().run(Max, dst, src, ());
}

/// `dst /= by`.
#[inline]
pub fn divide(dst: &mut [f32], by: f32) {
    Isa::best().run(Divide(by), dst, (), ());
}

/// Makes each row of `sums` the sum, in order, of the `rows` whose place it is. A row that is alone
/// in its place keeps its bits.
#[inline]
pub fn sum_rows(sums: &mut [f32], rows: &[f32], places: &[u32], dim: usize) {
    Isa::best().run(SumRows(dim), sums, rows, places);
}

/// Makes each row of `sums` zero plus, in order, the rows of its bag's entries, each times its weight.
#[inline]
pub fn sum_bags<'r>(
    sums: &mut [f32],
    dim: usize,
    bags: impl Iterator<Item = Range<usize>>,
    weights: Option<&[f32]>,
    row: impl Fn(usize) -> &'r [f32],
) {
    match dim {
        16 => return sum_in_registers::<16>(sums, bags, weights, row),
        32 => return sum_in_registers::<32>(sums, bags, weights, row),
        64 => return sum_in_registers::<64>(sums, bags, weights, row),
        _ => sums.fill(0.0),
    }
    for (sum, entries) in sums.chunks_exact_mut(dim).zip(bags) {
        for entry in entries {
            match weights {
                None => add(sum, row(entry)),
                Some(weights) => add_scaled(sum, row(entry), weights[entry]),
            }
        }
    }
}

fn sum_in_registers<'r, const DIM: usize>(
    sums: &mut [f32],
    bags: impl Iterator<Item = Range<usize>>,
    weights: Option<&[f32]>,
    row: impl Fn(usize) -> &'r [f32],
) {
    tuned(
        #[inline(always)]
        move || {
            for (out, entries) in sums.as_chunks_mut::<DIM>().0.iter_mut().zip(bags) {
                let mut sum = [0.0; DIM];
                for entry in entries {
                    let pairs = sum.iter_mut().zip(&row(entry)[..DIM]);
                    match weights.map(|weights| weights[entry]) {
                        None => pairs.for_each(|(sum, value)| *sum += value),
                        Some(weight) => pairs.for_each(|(sum, value)| *sum += value * weight),
                    }
                }
                *out = sum;
            }
        },
    )
}

pub(super) struct Add;
pub(super) struct AddScaled(pub(super) f32);
pub(super) struct Scaled(pub(super) f32);
pub(super) struct Max;
pub(super) struct Divide(pub(super) f32);
pub(super) struct AllWithin(pub(super) f32);
pub(super) struct SumRows(pub(super) usize);

impl Columnwise<1, 1> for Add {
    #[inline(always)]
    fn apply<V: Lanes>(&self, [dst]: &mut [V; 1], [src]: [V; 1]) {
        *dst = *dst + src;
    }
}

impl Columnwise<1, 1> for AddScaled {
    #[inline(always)]
    fn apply<V: Lanes>(&self, [dst]: &mut [V; 1], [src]: [V; 1]) {
        *dst = *dst + src * V::splat(self.0);
    }
}

impl Columnwise<1, 1> for Scaled {
    #[inline(always)]
    fn apply<V: Lanes>(&self, [dst]: &mut [V; 1], [src]: [V; 1]) {
        *dst = src * V::splat(self.0);
    }
}

impl Columnwise<1, 1> for Max {
    #[inline(always)]
    fn apply<V: Lanes>(&self, [dst]: &mut [V; 1], [src]: [V; 1]) {
        *dst = src.at_least(*dst);
    }
}

impl Columnwise<1, 0> for Divide {
    #[inline(always)]
    fn apply<V: Lanes>(&self, [dst]: &mut [V; 1], []: [V; 0]) {
        *dst = *dst / V::splat(self.0);
    }
}

impl<F: Columnwise<1, 1>> Kernel<&mut [f32], &[f32], ()> for F {
    type Output = ();

    #[inline(always)]
    fn run<V: Lanes>(self, dst: &mut [f32], src: &[f32], (): ()) {
        zip::<V, 1, 1>(&self, [dst], [src]);
    }
}

impl Kernel<&mut [f32], (), ()> for Divide {
    type Output = ();

    #[inline(always)]
    fn run<V: Lanes>(self, dst: &mut [f32], (): (), (): ()) {
        zip::<V, 1, 0>(&self, [dst], []);
    }
}

impl Kernel<&mut [f32], &[f32], &[u32]> for SumRows {
    type Output = ();

    #[inline(always)]
    fn run<V: Lanes>(self, sums: &mut [f32], rows: &[f32], places: &[u32]) {
        let dim = self.0;
        // Adding to minus zero changes no value, so a first row needs no branch.
        sums.fill(-0.0);
        for (row, &place) in rows.chunks_exact(dim).zip(places) {
            zip::<V, 1, 1>(&Add, [&mut sums[place as usize * dim..][..dim]], [row]);
        }
    }
}

impl Kernel<&[f32], (), ()> for AllWithin {
    type Output = bool;

    #[inline(always)]
    fn run<V: Lanes>(self, values: &[f32], (): (), (): ()) -> bool {
        let Some(last) = values.len().checked_sub(V::WIDTH) else {
            return values.iter().all(|value| value.abs() <= self.0);
        };
        let (zero, limit) = (V::splat(0.0), V::splat(self.0));
        // The last vector overlaps the others, which leaves no tail.
        let mut excess = zero.at_least(V::read(&values[last..]).abs() - limit);
        for chunk in values.chunks_exact(V::WIDTH) {
            excess = excess.or(zero.at_least(V::read(chunk).abs() - limit));
        }
        excess.is_zero()
    }
}

impl Kernel<&mut [f32], &[f32], ()> for AllWithin {
    type Output = bool;

    #[inline(always)]
    fn run<V: Lanes>(self, dst: &mut [f32], src: &[f32], (): ()) -> bool {
        assert!(dst.len() == src.len(), "slices differ in length");
        let (zero, limit, whole) = (
            V::splat(0.0),
            V::splat(self.0),
            src.len() / V::WIDTH * V::WIDTH,
        );
        let mut excess = zero;
        for (to, from) in dst
            .chunks_exact_mut(V::WIDTH)
            .zip(src.chunks_exact(V::WIDTH))
        {
            let values = V::read(from);
            excess = excess.or(zero.at_least(values.abs() - limit));
            values.write(to);
        }
        let mut is_within = excess.is_zero();
        for (to, &from) in dst[whole..].iter_mut().zip(&src[whole..]) {
            (*to, is_within) = (from, is_within & (from.abs() <= self.0));
        }
        is_within
    }
}
