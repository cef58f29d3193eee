//! SSE2, AVX2 and AVX-512 lanes.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::{Isa, Kernel, Lanes};

#[derive(Clone, Copy, Debug)]
pub(super) enum Level {
    Scalar,
    Sse2,
    Avx2,
    Avx512,
}

pub(super) const LEVELS: [Level; 4] = [Level::Scalar, Level::Sse2, Level::Avx2, Level::Avx512];

impl Level {
    pub(super) fn is_present(self) -> bool {
        match self {
            Self::Scalar | Self::Sse2 => true,
            Self::Avx2 => {
                is_x86_feature_detected!("avx2")
                    && is_x86_feature_detected!("bmi1")
                    && is_x86_feature_detected!("bmi2")
                    && is_x86_feature_detected!("f16c")
            }
            Self::Avx512 => {
                Self::Avx2.is_present()
                    && is_x86_feature_detected!("avx512f")
                    && is_x86_feature_detected!("avx512dq")
                    && is_x86_feature_detected!("avx512vl")
            }
        }
    }
}

/// The processor's own conversions of `float16`, for use in [`tuned`](super::tuned) code.
#[derive(Clone, Copy)]
pub(crate) struct Float16Unit(());

impl Float16Unit {
    #[inline(always)]
    pub(crate) fn find() -> Option<Self> {
        matches!(Isa::best().0, Level::Avx2 | Level::Avx512).then_some(Self(()))
    }

    #[inline(always)]
    pub(crate) fn widen(self, halves: [u16; 8]) -> [f32; 8] {
        // SAFETY: `find` has seen F16C, and any bits are valid in these types.
        unsafe { transmute(_mm256_cvtph_ps(transmute::<[u16; 8], __m128i>(halves))) }
    }

    /// Rounds towards zero.
    #[inline(always)]
    pub(crate) fn narrow(self, values: [f32; 8]) -> [u16; 8] {
        // SAFETY: as above.
        unsafe {
            transmute(_mm256_cvtps_ph::<_MM_FROUND_TO_ZERO>(transmute::<
                [f32; 8],
                __m256,
            >(values)))
        }
    }
}

/// # Safety
/// The CPU must have `level`.
#[inline(always)]
pub(super) unsafe fn run<K: Kernel<A, B, C>, A, B, C>(
    level: Level,
    kernel: K,
    a: A,
    b: B,
    c: C,
) -> K::Output {
    match level {
        // SAFETY: the caller vouches for the level.
        Level::Avx512 => unsafe { avx512(kernel, a, b, c) },
        // SAFETY: the caller vouches for the level.
        Level::Avx2 => unsafe { avx2(kernel, a, b, c) },
        // Every x86-64 has SSE2, so the scalar path is only what tests compare with.
        Level::Scalar if cfg!(test) => kernel.run::<f32>(a, b, c),
        Level::Scalar | Level::Sse2 => sse2(kernel, a, b, c),
    }
}

#[inline(never)]
fn sse2<K: Kernel<A, B, C>, A, B, C>(kernel: K, a: A, b: B, c: C) -> K::Output {
    kernel.run::<F32x4>(a, b, c)
}

#[target_feature(enable = "avx2,bmi1,bmi2,f16c")]
fn avx2<K: Kernel<A, B, C>, A, B, C>(kernel: K, a: A, b: B, c: C) -> K::Output {
    kernel.run::<F32x8>(a, b, c)
}

#[target_feature(enable = "avx512f,avx512dq,avx512vl,bmi1,bmi2,f16c")]
fn avx512<K: Kernel<A, B, C>, A, B, C>(kernel: K, a: A, b: B, c: C) -> K::Output {
    kernel.run::<F32x16>(a, b, c)
}

lanes! {
    F32x4(__m128), width 4, half f32;
    splat _mm_set1_ps, load _mm_loadu_ps, store _mm_storeu_ps, sqrt _mm_sqrt_ps;
    Add add _mm_add_ps, Sub sub _mm_sub_ps, Mul mul _mm_mul_ps, Div div _mm_div_ps;
    |a, b, yes, no|
    max _mm_max_ps(a, b),
    min _mm_min_ps(a, b),
    abs _mm_andnot_ps(_mm_set1_ps(-0.0), a),
    or _mm_or_ps(a, b),
    is_zero _mm_movemask_ps(_mm_cmpneq_ps(a, _mm_setzero_ps())) == 0,
    if_greater {
        let greater = _mm_cmpgt_ps(a, b);
        _mm_or_ps(_mm_and_ps(greater, yes), _mm_andnot_ps(greater, no))
    }
}

lanes! {
    F32x8(__m256), width 8, half F32x4;
    splat _mm256_set1_ps, load _mm256_loadu_ps, store _mm256_storeu_ps, sqrt _mm256_sqrt_ps;
    Add add _mm256_add_ps, Sub sub _mm256_sub_ps, Mul mul _mm256_mul_ps, Div div _mm256_div_ps;
    |a, b, yes, no|
    max _mm256_max_ps(a, b),
    min _mm256_min_ps(a, b),
    abs _mm256_andnot_ps(_mm256_set1_ps(-0.0), a),
    or _mm256_or_ps(a, b),
    is_zero _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_NEQ_UQ>(a, _mm256_setzero_ps())) == 0,
    if_greater _mm256_blendv_ps(no, yes, _mm256_cmp_ps::<_CMP_GT_OQ>(a, b))
}

lanes! {
    F32x16(__m512), width 16, half F32x8;
    splat _mm512_set1_ps, load _mm512_loadu_ps, store _mm512_storeu_ps, sqrt _mm512_sqrt_ps;
    Add add _mm512_add_ps, Sub sub _mm512_sub_ps, Mul mul _mm512_mul_ps, Div div _mm512_div_ps;
    |a, b, yes, no|
    max _mm512_max_ps(a, b),
    min _mm512_min_ps(a, b),
    abs _mm512_abs_ps(a),
    or _mm512_castsi512_ps(_mm512_or_si512(_mm512_castps_si512(a), _mm512_castps_si512(b))),
    is_zero _mm512_cmp_ps_mask::<_CMP_NEQ_UQ>(a, _mm512_setzero_ps()) == 0,
    if_greater _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_GT_OQ>(a, b), no, yes)
}
