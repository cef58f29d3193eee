//! Builds the built-in [`UpdateRule`]s: runs a formula along a row with the CPU's widest vectors.
//!
//! A row's state is whole vectors one after another, in the order of the formula's `column`.
//! Checkpoints store it so.

use std::sync::Arc;

use super::catalog::Builtin;
use super::formulas::{
    Adadelta, Adagrad, Adam, Adjust, Average, Factors, Formula, Ftrl, Momentum, Plain, Prepare,
    Replace, RmsProp, Sgd, Signum, keep_finite, root,
};
use super::{Optimizer, Step, UpdateRule};
use crate::Dtype::{BFloat16, Float16, Float32};
use crate::simd::{Columnwise, Isa, Kernel, Lanes, MAX_WIDTH, zip};
use crate::steps::{Lengths, RowSteps, RowUpdate};

/// The rule of a validated optimizer.
pub(super) fn build(builtin: Builtin, optimizer: &Optimizer, isa: Isa) -> Arc<dyn UpdateRule> {
    let number = |key| optimizer.number(key).unwrap_or(0.0);
    let eps_in_sqrt = optimizer.flag("eps_in_sqrt");
    let has_momentum = optimizer.has_momentum();
    let momentum = Momentum {
        momentum: number("momentum") as f32,
        nesterov: optimizer.flag("nesterov"),
        lr_inside: optimizer.flag("lr_in_momentum"),
    };
    let common = Common::new(builtin, optimizer, isa);
    match builtin {
        Builtin::Replace => common.columnwise(Replace),
        Builtin::Sgd if has_momentum => common.columnwise(momentum),
        Builtin::Sgd => common.columnwise(Sgd),
        Builtin::Adagrad => common.columnwise(Adagrad { eps_in_sqrt }),
        Builtin::RowWiseAdagrad => common.with(RowWiseAdagrad { eps_in_sqrt }),
        Builtin::Adam | Builtin::LazyAdam | Builtin::AdamW => common.columnwise(Adam {
            first: Average::new(number("beta1")),
            second: Average::new(number("beta2")),
        }),
        Builtin::Ftrl => {
            let [l1, l2, beta] = ["l1", "l2", "beta"].map(|key| number(key) as f32);
            let keep_weights = optimizer.flag("keep_weights");
            match -number("lr_power") as f32 {
                power @ 0.5 => common.columnwise(Ftrl::<true> {
                    l1,
                    l2,
                    beta,
                    power,
                    keep_weights,
                }),
                power => common.columnwise(Ftrl::<false> {
                    l1,
                    l2,
                    beta,
                    power,
                    keep_weights,
                }),
            }
        }
        Builtin::RmsProp => {
            let rms = RmsProp {
                average: Average::new(number("alpha")),
                eps_in_sqrt,
            };
            match (optimizer.flag("centered"), has_momentum) {
                (false, false) => common.columnwise::<2>(rms),
                (true, false) => common.columnwise::<3>(rms),
                (false, true) => common.columnwise::<3>((rms, momentum)),
                (true, true) => common.columnwise::<4>((rms, momentum)),
            }
        }
        Builtin::Adadelta => common.columnwise(Adadelta(Average::new(number("rho")))),
        Builtin::Signum => {
            let signum = Signum(Average::new(number("momentum")));
            if has_momentum {
                common.columnwise::<2>(signum)
            } else {
                common.columnwise::<1>(signum)
            }
        }
    }
}

/// What the built-in rules share.
struct Common {
    isa: Isa,
    lr: f64,
    eps: f64,
    decoupled_decay: f64,
    adjust: Adjust,
    /// Adam's betas.
    bias: Option<(f64, f64)>,
    correct_eps: bool,
    initial_accumulator: f32,
    steps_untouched_rows: bool,
}

impl Common {
    fn new(builtin: Builtin, optimizer: &Optimizer, isa: Isa) -> Self {
        let number = |key| optimizer.number(key).unwrap_or(0.0);
        let adjust = Adjust::of(optimizer);
        let decoupled_decay = number(if builtin == Builtin::AdamW {
            "weight_decay"
        } else {
            "decoupled_decay"
        });
        let zero_gradient_matters = match builtin {
            Builtin::Adam | Builtin::AdamW | Builtin::RmsProp | Builtin::Adadelta => true,
            Builtin::Sgd | Builtin::Adagrad | Builtin::RowWiseAdagrad | Builtin::Signum => {
                optimizer.has_momentum() || adjust.decays() || decoupled_decay != 0.0
            }
            Builtin::LazyAdam | Builtin::Ftrl | Builtin::Replace => false,
        };
        Self {
            isa,
            lr: optimizer.lr(),
            eps: number("eps"),
            decoupled_decay,
            adjust,
            bias: optimizer.number("beta1").zip(optimizer.number("beta2")),
            correct_eps: optimizer.flag("correct_eps"),
            initial_accumulator: number("initial_accumulator") as f32,
            steps_untouched_rows: zero_gradient_matters && !optimizer.flag("lazy"),
        }
    }

    fn columnwise<const M: usize>(self, formula: impl Formula<M>) -> Arc<dyn UpdateRule> {
        self.with(ByColumn(formula))
    }

    fn with<R: Row>(self, row: R) -> Arc<dyn UpdateRule> {
        if self.adjust.is_identity() && self.decoupled_decay == 0.0 {
            Arc::new(Rule::<R, false> { common: self, row })
        } else {
            Arc::new(Rule::<R, true> { common: self, row })
        }
    }
}

/// The step of a whole row.
trait Row: Copy + Send + Sync + 'static {
    /// Whether it is used enough to be worth a loop for each short dimension.
    const IS_COMMON: bool;

    fn state_len(dim: usize) -> usize;

    /// How many floats at the front of `state_len` are sums of squares, if the rule has any.
    fn accumulators(state_len: usize) -> usize;

    fn step<V: Lanes>(
        &self,
        prepare: &impl Prepare,
        factors: Factors,
        weights: &mut [f32],
        state: &mut [f32],
        grad: &[f32],
    );
}

#[inline(always)]
fn factors_of(step: &Step) -> Factors {
    let &[rate, eps, keep, _] = step.factors();
    Factors { rate, eps, keep }
}

struct Rule<R, const ADJUSTS: bool> {
    common: Common,
    row: R,
}

impl<R: Row, const ADJUSTS: bool> UpdateRule for Rule<R, ADJUSTS> {
    fn state_len(&self, dim: usize) -> usize {
        R::state_len(dim)
    }

    fn init_state(&self, state: &mut [f32]) {
        state.fill(0.0);
        if self.common.initial_accumulator != 0.0 {
            let accumulators = R::accumulators(state.len());
            state[..accumulators].fill(self.common.initial_accumulator);
        }
    }

    fn counts_steps(&self) -> bool {
        self.common.bias.is_some()
    }

    fn steps_untouched_rows(&self) -> bool {
        self.common.steps_untouched_rows
    }

    fn begin(&self, count: u64, multiplier: f64) -> Step {
        let common = &self.common;
        let (mut rate, mut eps) = (common.lr * multiplier, common.eps);
        let keep = 1.0 - rate * common.decoupled_decay;
        if let Some((beta1, beta2)) = common.bias {
            let t = count.max(1) as f64;
            let second = libm::sqrt(1.0 - libm::pow(beta2, t));
            rate *= second / (1.0 - libm::pow(beta1, t));
            if common.correct_eps {
                eps *= second;
            }
        }
        Step::new(count, multiplier).with_factors([rate as f32, eps as f32, keep as f32, 0.0])
    }

    fn update(&self, step: &Step, weights: &mut [f32], state: &mut [f32], grad: &[f32]) {
        self.common.isa.run((self, step), weights, state, grad);
    }

    fn update_rows(&self, step: &Step, rows: RowSteps<'_>) {
        let update: RowUpdate<'_> = &|weights, state, grad| self.update(step, weights, state, grad);
        if const { R::IS_COMMON && !ADJUSTS } {
            let (isa, all) = (self.common.isa, (self.row, factors_of(step)));
            match (rows.layout().dtype, rows.layout().dim) {
                (Float32, 8) => isa.run(AllRows::<8, 0>, all, rows, update),
                (Float32, 16) => isa.run(AllRows::<16, 0>, all, rows, update),
                (Float32, 32) => isa.run(AllRows::<32, 0>, all, rows, update),
                (Float32, 64) => isa.run(AllRows::<64, 0>, all, rows, update),
                (BFloat16 | Float16, 32) => isa.run(AllRows::<32, 32>, all, rows, update),
                (BFloat16 | Float16, 64) => isa.run(AllRows::<64, 64>, all, rows, update),
                _ => rows.one_by_one(update),
            }
        } else {
            rows.one_by_one(update);
        }
    }
}

/// The step of many short rows, which spend more on being found and locked than on arithmetic.
/// `HALVES` is `DIM` for a 16-bit type, and else 0.
struct AllRows<const DIM: usize, const HALVES: usize>;

impl<R: Row, const DIM: usize, const HALVES: usize> Lengths for (R, AllRows<DIM, HALVES>) {
    const DIM: usize = DIM;

    #[inline(always)]
    fn state_len() -> usize {
        R::state_len(DIM)
    }
}

impl<R: Row, const DIM: usize, const HALVES: usize>
    Kernel<(R, Factors), RowSteps<'_>, RowUpdate<'_>> for AllRows<DIM, HALVES>
{
    type Output = ();

    #[inline(always)]
    fn run<V: Lanes>(
        self,
        (row, factors): (R, Factors),
        rows: RowSteps<'_>,
        update: RowUpdate<'_>,
    ) {
        if const { V::WIDTH == 1 } {
            rows.one_by_one(update);
        } else {
            rows.in_one_loop::<(R, Self), HALVES>(
                #[inline(always)]
                move |weights, state, grad| row.step::<V>(&Plain, factors, weights, state, grad),
                update,
            );
        }
    }
}

impl<R: Row, const ADJUSTS: bool> Kernel<&mut [f32], &mut [f32], &[f32]>
    for (&Rule<R, ADJUSTS>, &Step)
{
    type Output = ();

    #[inline(always)]
    fn run<V: Lanes>(self, weights: &mut [f32], state: &mut [f32], grad: &[f32]) {
        let (rule, step) = self;
        let factors = factors_of(step);
        if ADJUSTS {
            rule.row
                .step::<V>(&rule.common.adjust, factors, weights, state, grad);
        } else {
            rule.row.step::<V>(&Plain, factors, weights, state, grad);
        }
    }
}

#[derive(Clone, Copy)]
struct ByColumn<F, const M: usize>(F);

impl<F: Formula<M>, const M: usize> Row for ByColumn<F, M> {
    const IS_COMMON: bool = F::IS_COMMON;

    #[inline(always)]
    fn state_len(dim: usize) -> usize {
        (M - 1) * dim
    }

    fn accumulators(state_len: usize) -> usize {
        state_len.checked_div(M - 1).unwrap_or(0)
    }

    #[inline(always)]
    fn step<V: Lanes>(
        &self,
        prepare: &impl Prepare,
        factors: Factors,
        weights: &mut [f32],
        mut state: &mut [f32],
        grad: &[f32],
    ) {
        let mut vectors: [&mut [f32]; M] = std::array::from_fn(|_| Default::default());
        for vector in &mut vectors[1..] {
            (*vector, state) = state.split_at_mut(weights.len());
        }
        vectors[0] = weights;
        zip::<V, M, 1>(
            &Prepared {
                formula: &self.0,
                prepare,
                factors,
            },
            vectors,
            [grad],
        );
    }
}

/// A formula with all that it needs besides the column.
struct Prepared<'a, F, P> {
    formula: &'a F,
    prepare: &'a P,
    factors: Factors,
}

impl<F: Formula<M>, P: Prepare, const M: usize> Columnwise<M, 1> for Prepared<'_, F, P> {
    #[inline(always)]
    fn apply<V: Lanes>(&self, column: &mut [V; M], [g]: [V; 1]) {
        let (before, g) = (*column, self.prepare.gradient(column[0], g));
        column[0] = self.prepare.weight(self.factors, column[0]);
        self.formula.step(self.factors, column, g);
        keep_finite(&before, column);
    }
}

#[derive(Clone, Copy)]
struct RowWiseAdagrad {
    eps_in_sqrt: bool,
}

impl Row for RowWiseAdagrad {
    const IS_COMMON: bool = true;

    #[inline(always)]
    fn state_len(_dim: usize) -> usize {
        1
    }

    fn accumulators(state_len: usize) -> usize {
        state_len
    }

    #[inline(always)]
    fn step<V: Lanes>(
        &self,
        prepare: &impl Prepare,
        factors: Factors,
        weights: &mut [f32],
        state: &mut [f32],
        grad: &[f32],
    ) {
        let mean = sum_of_squares::<V>(prepare, weights, grad) / weights.len().max(1) as f32;
        if !(state[0] + mean).is_finite() {
            return;
        }
        state[0] += mean;
        let rate = factors.rate / root(state[0], factors.eps, self.eps_in_sqrt);
        let descent = Prepared {
            formula: &Sgd,
            prepare,
            factors: Factors { rate, ..factors },
        };
        zip::<V, 1, 1>(&descent, [weights], [grad]);
    }
}

/// Sums in one order whatever the width: whole blocks into [`MAX_WIDTH`] running sums, those by
/// halves, and then the remaining columns one by one.
#[inline(always)]
fn sum_of_squares<V: Lanes>(prepare: &impl Prepare, weights: &[f32], grad: &[f32]) -> f32 {
    let (weight_blocks, weight_rest) = weights.as_chunks::<MAX_WIDTH>();
    let (grad_blocks, grad_rest) = grad.as_chunks::<MAX_WIDTH>();
    let mut total = [0.0];
    if !grad_blocks.is_empty() {
        let mut sums = [0.0; MAX_WIDTH];
        for (w, g) in weight_blocks.iter().zip(grad_blocks) {
            zip::<V, 1, 2>(&AddSquare(prepare), [&mut sums], [w, g]);
        }
        for half in [8, 4, 2, 1] {
            let (low, high) = sums.split_at_mut(half);
            zip::<V, 1, 1>(&super::vector::Add, [low], [&high[..half]]);
        }
        total = [sums[0]];
    }
    for (&w, &g) in weight_rest.iter().zip(grad_rest) {
        AddSquare(prepare).apply(&mut total, [w, g]);
    }
    total[0]
}

struct AddSquare<'a, P>(&'a P);

impl<P: Prepare> Columnwise<1, 2> for AddSquare<'_, P> {
    #[inline(always)]
    fn apply<V: Lanes>(&self, [sum]: &mut [V; 1], [w, g]: [V; 2]) {
        let g = self.0.gradient(w, g);
        *sum = *sum + g * g;
    }
}
