//! The trait behind every optimizer, which programs that embed a server may implement.

use crate::RowSteps;

/// What all the rows of one push share. [`UpdateRule::begin`] makes it.
///
/// ```
/// let step = sparsewire::optim::Step::new(3, 0.5).with_factors([0.05, 0.0, 0.0, 0.0]);
/// assert_eq!((step.count(), step.multiplier(), step.factors()[0]), (3, 0.5, 0.05));
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Step {
    count: u64,
    multiplier: f64,
    factors: [f32; 4],
}

impl Step {
    /// The table's `count`th step, at `multiplier` times the learning rate.
    pub fn new(count: u64, multiplier: f64) -> Self {
        Self {
            count,
            multiplier,
            factors: [0.0; 4],
        }
    }

    /// Carries numbers that a rule works out once a push, such as bias corrections.
    #[must_use]
    pub fn with_factors(self, factors: [f32; 4]) -> Self {
        Self { factors, ..self }
    }

    /// The number of this step, from 1. Exact only if the rule [counts](UpdateRule::counts_steps).
    #[inline]
    pub fn count(&self) -> u64 {
        self.count
    }

    /// The schedule's multiplier for the learning rate; 1 without a schedule.
    #[inline]
    pub fn multiplier(&self) -> f64 {
        self.multiplier
    }

    /// What [`with_factors`](Self::with_factors) was given.
    #[inline]
    pub fn factors(&self) -> &[f32; 4] {
        &self.factors
    }
}

/// How a gradient changes a row. [`Registry`](super::Registry) has an example.
pub trait UpdateRule: Send + Sync {
    /// How many floats of state go with a row of `dim` weights.
    fn state_len(&self, dim: usize) -> usize;

    /// Writes the state of a new row.
    fn init_state(&self, state: &mut [f32]) {
        state.fill(0.0);
    }

    /// Whether the rule reads [`Step::count`]. Every push then visits every server.
    fn counts_steps(&self) -> bool {
        false
    }

    /// Whether each push also updates all the other stored rows, with a zero gradient.
    fn steps_untouched_rows(&self) -> bool {
        false
    }

    /// Called once a push, before its rows. `count` starts at 1; `multiplier` is the schedule's.
    fn begin(&self, count: u64, multiplier: f64) -> Step {
        Step::new(count, multiplier)
    }

    /// Steps one row. `grad` is as long as `weights`, with duplicate keys already summed, and
    /// `state` has [`state_len`](Self::state_len) floats. Other lengths may panic.
    ///
    /// A server undoes a step that leaves a NaN or an infinity in the row.
    fn update(&self, step: &Step, weights: &mut [f32], state: &mut [f32], grad: &[f32]);

    /// Calls [`update`](Self::update) for each of a push's rows. Only built-in rules can replace it.
    fn update_rows(&self, step: &Step, rows: RowSteps<'_>) {
        rows.one_by_one(&|weights, state, grad| self.update(step, weights, state, grad));
    }
}
