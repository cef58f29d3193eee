//! NEON lanes, which every aarch64 CPU has.

use std::arch::aarch64::*;

use super::{Kernel, Lanes};

#[derive(Clone, Copy, Debug)]
pub(super) enum Level {
    Scalar,
    Neon,
}

pub(super) const LEVELS: [Level; 2] = [Level::Scalar, Level::Neon];

impl Level {
    pub(super) fn is_present(self) -> bool {
        true
    }
}

/// Stable Rust has no conversions of `float16` for NEON.
#[derive(Clone, Copy)]
pub(crate) enum Float16Unit {}

impl Float16Unit {
    #[inline(always)]
    pub(crate) fn find() -> Option<Self> {
        None
    }

    pub(crate) fn widen(self, _: [u16; 8]) -> [f32; 8] {
        match self {}
    }

    pub(crate) fn narrow(self, _: [f32; 8]) -> [u16; 8] {
        match self {}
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
        // The scalar path is only what tests compare with.
        Level::Scalar if cfg!(test) => kernel.run::<f32>(a, b, c),
        Level::Scalar | Level::Neon => kernel.run::<F32x4>(a, b, c),
    }
}

// NEON's own minimum and maximum treat zeros and NaN otherwise than a comparison does.
lanes! {
    F32x4(float32x4_t), width 4, half f32;
    splat vdupq_n_f32, load vld1q_f32, store vst1q_f32, sqrt vsqrtq_f32;
    Add add vaddq_f32, Sub sub vsubq_f32, Mul mul vmulq_f32, Div div vdivq_f32;
    |a, b, yes, no|
    max vbslq_f32(vcgtq_f32(a, b), a, b),
    min vbslq_f32(vcltq_f32(a, b), a, b),
    abs vabsq_f32(a),
    or vreinterpretq_f32_u32(vorrq_u32(vreinterpretq_u32_f32(a), vreinterpretq_u32_f32(b))),
    is_zero vminvq_u32(vceqzq_f32(a)) != 0,
    if_greater vbslq_f32(vcgtq_f32(a, b), yes, no)
}
