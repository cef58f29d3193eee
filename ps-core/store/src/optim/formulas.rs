//! The arithmetic of the built-in rules, for one column at any vector width.

use super::Optimizer;
use crate::simd::Lanes;

/// What one push fixes for all its rows. It travels in [`Step::factors`](super::Step::factors).
#[derive(Clone, Copy)]
pub(super) struct Factors {
    /// The learning rate, times the schedule's multiplier and Adam's bias correction.
    pub(super) rate: f32,
    pub(super) eps: f32,
    /// What decoupled decay leaves of the weights.
    pub(super) keep: f32,
}

/// What happens to a gradient and its weights before the formula sees them.
pub(super) trait Prepare: Send + Sync + 'static {
    fn gradient<V: Lanes>(&self, w: V, g: V) -> V;
    fn weight<V: Lanes>(&self, factors: Factors, w: V) -> V;
}

/// Nothing: the usual case, which has loops of its own.
pub(super) struct Plain;

impl Prepare for Plain {
    #[inline(always)]
    fn gradient<V: Lanes>(&self, _: V, g: V) -> V {
        g
    }

    #[inline(always)]
    fn weight<V: Lanes>(&self, _: Factors, w: V) -> V {
        w
    }
}

/// Rescaling, clipping and both kinds of weight decay.
pub(super) struct Adjust {
    rescale: f32,
    clip_before: f32,
    penalty: f32,
    clip_after: f32,
}

impl Adjust {
    pub(super) fn of(optimizer: &Optimizer) -> Self {
        let number = |key, default| optimizer.number(key).map_or(default, |value| value as f32);
        let (clip, late) = (
            number("clip", f32::INFINITY),
            optimizer.flag("clip_after_decay"),
        );
        Self {
            rescale: number("rescale", 1.0),
            clip_before: if late { f32::INFINITY } else { clip },
            penalty: if optimizer.name() == "adamw" {
                0.0
            } else {
                number("weight_decay", 0.0)
            },
            clip_after: if late { clip } else { f32::INFINITY },
        }
    }

    pub(super) fn decays(&self) -> bool {
        self.penalty != 0.0
    }

    pub(super) fn is_identity(&self) -> bool {
        self.rescale == 1.0 && !self.decays() && self.clip_before.min(self.clip_after).is_infinite()
    }
}

impl Prepare for Adjust {
    #[inline(always)]
    fn gradient<V: Lanes>(&self, w: V, g: V) -> V {
        let g = clamp(g * V::splat(self.rescale), self.clip_before);
        clamp(g + w * V::splat(self.penalty), self.clip_after)
    }

    #[inline(always)]
    fn weight<V: Lanes>(&self, factors: Factors, w: V) -> V {
        w * V::splat(factors.keep)
    }
}

#[inline(always)]
fn clamp<V: Lanes>(x: V, limit: f32) -> V {
    x.at_least(V::splat(-limit)).at_most(V::splat(limit))
}

/// Zero in place of a subnormal. State that only decays would otherwise stick at the smallest
/// subnormals, on which some CPUs are very slow; unlike a CPU's flush mode, this is portable.
#[inline(always)]
fn flush<V: Lanes>(x: V) -> V {
    V::splat(f32::MIN_POSITIVE).if_greater(x.abs(), V::splat(0.0), x)
}

/// An exponential moving average.
#[derive(Clone, Copy)]
pub(super) struct Average {
    old: f32,
    new: f32,
}

impl Average {
    pub(super) fn new(decay: f64) -> Self {
        Self {
            old: decay as f32,
            new: (1.0 - decay) as f32,
        }
    }

    #[inline(always)]
    fn add<V: Lanes>(self, average: &mut V, x: V) -> V {
        *average = flush(*average * V::splat(self.old) + x * V::splat(self.new));
        *average
    }
}

/// The root of a mean or sum of squares, kept from zero.
#[inline(always)]
pub(super) fn root<V: Lanes>(squares: V, eps: f32, eps_in_sqrt: bool) -> V {
    // Adding zero changes no result, and a branch would be taken for every vector.
    let (inside, outside) = if eps_in_sqrt { (eps, 0.0) } else { (0.0, eps) };
    (squares + V::splat(inside)).sqrt() + V::splat(outside)
}

#[inline(always)]
fn sign<V: Lanes>(x: V) -> V {
    let zero = V::splat(0.0);
    x.if_greater(
        zero,
        V::splat(1.0),
        zero.if_greater(x, V::splat(-1.0), zero),
    )
}

/// A rule with `M - 1` floats of state for each weight.
pub(super) trait Formula<const M: usize>: Copy + Send + Sync + 'static {
    /// Whether most training uses it.
    const IS_COMMON: bool = false;

    /// Steps `column`, which is a weight followed by its state.
    fn step<V: Lanes>(&self, factors: Factors, column: &mut [V; M], g: V);
}

/// Keeps `before` in each lane where the step to `after` has overflowed.
#[inline(always)]
#[allow(
    clippy::eq_op,
    reason = "x - x is zero if x is finite, and NaN otherwise"
)]
pub(super) fn keep_finite<V: Lanes, const M: usize>(before: &[V; M], after: &mut [V; M]) {
    // A sum that is finite has finite terms, and costs less to test.
    let mut sum = after[0];
    for &value in &after[1..] {
        sum = sum + value;
    }
    // Without this branch the choice compiles to masked stores, which are slow on AMD's processors.
    if !(sum - sum).is_zero() {
        rarely();
        let mut probe = after[0] - after[0];
        for &value in &after[1..] {
            probe = probe.or(value - value);
        }
        for (after, &before) in after.iter_mut().zip(before) {
            *after = V::splat(1.0).if_greater(probe, *after, before);
        }
    }
}

/// Keeps the branch that it is in, and moves that out of the loop's way.
#[cold]
#[inline(always)]
fn rarely() {
    std::hint::black_box(());
}

#[derive(Clone, Copy)]
pub(super) struct Replace;

impl Formula<1> for Replace {
    #[inline(always)]
    fn step<V: Lanes>(&self, _: Factors, [w]: &mut [V; 1], g: V) {
        *w = g;
    }
}

#[derive(Clone, Copy)]
pub(super) struct Sgd;

impl Formula<1> for Sgd {
    const IS_COMMON: bool = true;

    #[inline(always)]
    fn step<V: Lanes>(&self, factors: Factors, [w]: &mut [V; 1], g: V) {
        *w = *w - V::splat(factors.rate) * g;
    }
}

#[derive(Clone, Copy)]
pub(super) struct Momentum {
    pub(super) momentum: f32,
    pub(super) nesterov: bool,
    pub(super) lr_inside: bool,
}

impl Momentum {
    #[inline(always)]
    fn descend<V: Lanes>(&self, factors: Factors, w: &mut V, velocity: &mut V, g: V) {
        let (inner, outer) = if self.lr_inside {
            (factors.rate, 1.0)
        } else {
            (1.0, factors.rate)
        };
        let (g, momentum) = (g * V::splat(inner), V::splat(self.momentum));
        *velocity = flush(*velocity * momentum + g);
        let direction = if self.nesterov {
            g + *velocity * momentum
        } else {
            *velocity
        };
        *w = *w - V::splat(outer) * direction;
    }
}

impl Formula<2> for Momentum {
    #[inline(always)]
    fn step<V: Lanes>(&self, factors: Factors, [w, velocity]: &mut [V; 2], g: V) {
        self.descend(factors, w, velocity, g);
    }
}

#[derive(Clone, Copy)]
pub(super) struct Adagrad {
    pub(super) eps_in_sqrt: bool,
}

impl Formula<2> for Adagrad {
    const IS_COMMON: bool = true;

    #[inline(always)]
    fn step<V: Lanes>(&self, factors: Factors, [w, sum]: &mut [V; 2], g: V) {
        *sum = *sum + g * g;
        *w = *w - V::splat(factors.rate) * (g / root(*sum, factors.eps, self.eps_in_sqrt));
    }
}

#[derive(Clone, Copy)]
pub(super) struct Adam {
    pub(super) first: Average,
    pub(super) second: Average,
}

impl Formula<3> for Adam {
    const IS_COMMON: bool = true;

    #[inline(always)]
    fn step<V: Lanes>(&self, factors: Factors, [w, m, v]: &mut [V; 3], g: V) {
        let (m, v) = (self.first.add(m, g), self.second.add(v, g * g));
        *w = *w - V::splat(factors.rate) * (m / root(v, factors.eps, false));
    }
}

/// FTRL divides by the rate, which a schedule may bring to zero. It takes no step below this.
const SMALLEST_FTRL_RATE: f32 = 1e-30;

/// FTRL-Proximal. `SQRT` says that `power` is a half, for which there is an instruction.
#[derive(Clone, Copy)]
pub(super) struct Ftrl<const SQRT: bool> {
    pub(super) l1: f32,
    pub(super) l2: f32,
    pub(super) beta: f32,
    pub(super) power: f32,
    pub(super) keep_weights: bool,
}

impl<const SQRT: bool> Ftrl<SQRT> {
    #[inline(always)]
    fn raise<V: Lanes>(&self, n: V) -> V {
        if SQRT {
            n.sqrt()
        } else {
            n.each(|n| libm::powf(n, self.power))
        }
    }

    #[inline(always)]
    fn curvature<V: Lanes>(&self, raised: V, per_rate: V) -> V {
        (raised + V::splat(self.beta)) * per_rate + V::splat(2.0 * self.l2)
    }
}

impl<const SQRT: bool> Formula<3> for Ftrl<SQRT> {
    #[inline(always)]
    fn step<V: Lanes>(&self, factors: Factors, [w, n, z]: &mut [V; 3], g: V) {
        if factors.rate < SMALLEST_FTRL_RATE {
            return;
        }
        let (zero, per_rate) = (V::splat(0.0), V::splat(1.0 / factors.rate));
        let before = self.raise(*n);
        if self.keep_weights {
            // The step's last line, solved for `z`. A weight of 0 says only that `z` is within `l1`.
            let solved =
                zero - *w * self.curvature(before, per_rate) - sign(*w) * V::splat(self.l1);
            *z = (sign(*w) * *w).if_greater(zero, solved, clamp(*z, self.l1));
        }
        *n = *n + g * g;
        let after = self.raise(*n);
        *z = *z + (g - (after - before) * per_rate * *w);
        let curvature = self.curvature(after, per_rate);
        *w = curvature.if_greater(zero, (clamp(*z, self.l1) - *z) / curvature, *w);
    }
}

#[derive(Clone, Copy)]
pub(super) struct RmsProp {
    pub(super) average: Average,
    pub(super) eps_in_sqrt: bool,
}

impl RmsProp {
    /// The gradient over its root mean square, or over its deviation if a mean is kept.
    #[inline(always)]
    fn normalise<V: Lanes>(
        &self,
        factors: Factors,
        square: &mut V,
        mean: Option<&mut V>,
        g: V,
    ) -> V {
        let mut spread = self.average.add(square, g * g);
        if let Some(mean) = mean {
            let mean = self.average.add(mean, g);
            // Rounding can make the variance of a steady gradient negative.
            spread = (spread - mean * mean).at_least(V::splat(0.0));
        }
        g / root(spread, factors.eps, self.eps_in_sqrt)
    }
}

impl Formula<2> for RmsProp {
    #[inline(always)]
    fn step<V: Lanes>(&self, factors: Factors, [w, square]: &mut [V; 2], g: V) {
        *w = *w - V::splat(factors.rate) * self.normalise(factors, square, None, g);
    }
}

/// Centred.
impl Formula<3> for RmsProp {
    #[inline(always)]
    fn step<V: Lanes>(&self, factors: Factors, [w, square, mean]: &mut [V; 3], g: V) {
        *w = *w - V::splat(factors.rate) * self.normalise(factors, square, Some(mean), g);
    }
}

impl Formula<3> for (RmsProp, Momentum) {
    #[inline(always)]
    fn step<V: Lanes>(&self, factors: Factors, [w, square, velocity]: &mut [V; 3], g: V) {
        self.1.descend(
            factors,
            w,
            velocity,
            self.0.normalise(factors, square, None, g),
        );
    }
}

/// Centred.
impl Formula<4> for (RmsProp, Momentum) {
    #[inline(always)]
    fn step<V: Lanes>(&self, factors: Factors, [w, square, mean, velocity]: &mut [V; 4], g: V) {
        self.1.descend(
            factors,
            w,
            velocity,
            self.0.normalise(factors, square, Some(mean), g),
        );
    }
}

#[derive(Clone, Copy)]
pub(super) struct Adadelta(pub(super) Average);

impl Formula<3> for Adadelta {
    #[inline(always)]
    fn step<V: Lanes>(&self, factors: Factors, [w, square, moved]: &mut [V; 3], g: V) {
        let square = self.0.add(square, g * g);
        let delta = root(*moved, factors.eps, true) / root(square, factors.eps, true) * g;
        self.0.add(moved, delta * delta);
        *w = *w - V::splat(factors.rate) * delta;
    }
}

#[derive(Clone, Copy)]
pub(super) struct Signum(pub(super) Average);

/// Without momentum.
impl Formula<1> for Signum {
    #[inline(always)]
    fn step<V: Lanes>(&self, factors: Factors, [w]: &mut [V; 1], g: V) {
        *w = *w - V::splat(factors.rate) * sign(g);
    }
}

impl Formula<2> for Signum {
    #[inline(always)]
    fn step<V: Lanes>(&self, factors: Factors, [w, mean]: &mut [V; 2], g: V) {
        *w = *w - V::splat(factors.rate) * sign(self.0.add(mean, g));
    }
}
