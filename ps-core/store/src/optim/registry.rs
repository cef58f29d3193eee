//! Turns descriptions of optimizers and schedules into code, built-in or registered.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use super::catalog::Builtin;
use super::formulas::{Adjust, Prepare};
use super::schedule::Curve;
use super::{InvalidSetting, Optimizer, Schedule, Step, UpdateRule, kernels, vector};
use crate::simd::Isa;

/// Gives the learning rate's multiplier at a global step.
pub type ScheduleFn = Arc<dyn Fn(u64) -> f64 + Send + Sync>;

type Factories<In, Out> =
    BTreeMap<String, Arc<dyn Fn(&In) -> Result<Out, InvalidSetting> + Send + Sync>>;

/// The update rules and schedules that a server knows. The default has the built-in ones.
///
/// ```
/// use std::sync::Arc;
/// use sparsewire::optim::{Optimizer, Registry, Step, UpdateRule};
///
/// /// Moves a row part of the way to what was pushed.
/// struct Blend(f64);
///
/// impl UpdateRule for Blend {
///     fn state_len(&self, _dim: usize) -> usize {
///         0
///     }
///
///     fn update(&self, step: &Step, weights: &mut [f32], _state: &mut [f32], grad: &[f32]) {
///         let share = (self.0 * step.multiplier()) as f32;
///         for (weight, target) in weights.iter_mut().zip(grad) {
///             *weight += share * (target - *weight);
///         }
///     }
/// }
///
/// let mut registry = Registry::default();
/// registry.register_rule("blend", |optimizer| {
///     Ok(Arc::new(Blend(optimizer.number("share").unwrap_or(0.5))))
/// });
///
/// let rule = registry.rule(&Optimizer::custom("blend").param("share", 0.25))?;
/// let mut row = [0.0];
/// rule.update(&rule.begin(1, 1.0), &mut row, &mut [], &[8.0]);
/// assert_eq!(row, [2.0]);
/// # Ok::<(), sparsewire::optim::InvalidSetting>(())
/// ```
#[derive(Clone, Default)]
pub struct Registry {
    rules: Factories<Optimizer, Arc<dyn UpdateRule>>,
    schedules: Factories<Schedule, ScheduleFn>,
}

impl Registry {
    /// Serves [`Optimizer::custom(name)`](Optimizer::custom) by `factory`. The rule gets gradients
    /// to which `rescale`, `clip` and `weight_decay` have already been applied.
    ///
    /// # Panics
    /// If a built-in rule has that name.
    pub fn register_rule<F>(&mut self, name: impl Into<String>, factory: F) -> &mut Self
    where
        F: Fn(&Optimizer) -> Result<Arc<dyn UpdateRule>, InvalidSetting> + Send + Sync + 'static,
    {
        let name = name.into();
        assert!(
            Builtin::named(&name).is_none(),
            "`{name}` is a built-in optimizer"
        );
        self.rules.insert(name, Arc::new(factory));
        self
    }

    /// Serves [`Schedule::custom(name)`](Schedule::custom) by `factory`. The registry adds the
    /// warm-up, and takes a negative or non-finite multiplier as 0.
    ///
    /// # Panics
    /// If a built-in schedule has that name.
    pub fn register_schedule<F>(&mut self, name: impl Into<String>, factory: F) -> &mut Self
    where
        F: Fn(&Schedule) -> Result<ScheduleFn, InvalidSetting> + Send + Sync + 'static,
    {
        let name = name.into();
        assert!(
            Curve::named(&name).is_none(),
            "`{name}` is a built-in schedule"
        );
        self.schedules.insert(name, Arc::new(factory));
        self
    }

    /// Validates `optimizer` and builds its rule.
    pub fn rule(&self, optimizer: &Optimizer) -> Result<Arc<dyn UpdateRule>, InvalidSetting> {
        optimizer.validate()?;
        if let Some(builtin) = optimizer.builtin() {
            return Ok(kernels::build(builtin, optimizer, Isa::best()));
        }
        let builtins = Builtin::NAMES.map(|(name, _)| name);
        let factory = (self.rules.get(optimizer.name()))
            .ok_or_else(|| unknown("optimizer", optimizer.name(), &builtins, &self.rules))?;
        let rule = factory(optimizer)?;
        let (adjust, lazy) = (Adjust::of(optimizer), optimizer.flag("lazy"));
        Ok(Arc::new(Custom { rule, adjust, lazy }))
    }

    /// Validates `schedule` and builds its function of the global step.
    pub fn schedule(&self, schedule: &Schedule) -> Result<ScheduleFn, InvalidSetting> {
        schedule.validate()?;
        let builtins = Curve::NAMES.map(|(name, _)| name);
        let curve = match (
            Curve::named(schedule.name()),
            self.schedules.get(schedule.name()),
        ) {
            (Some(curve), _) => curve.build(schedule),
            (None, Some(factory)) => factory(schedule)?,
            (None, None) => {
                return Err(unknown(
                    "schedule",
                    schedule.name(),
                    &builtins,
                    &self.schedules,
                ));
            }
        };
        Ok(schedule.after_warmup(curve))
    }
}

fn unknown<T>(
    what: &str,
    name: &str,
    builtins: &[&str],
    custom: &BTreeMap<String, T>,
) -> InvalidSetting {
    let known: Vec<_> = builtins
        .iter()
        .copied()
        .chain(custom.keys().map(String::as_str))
        .collect();
    InvalidSetting::new(format!(
        "unknown {what} `{name}`; known: {}",
        known.join(", ")
    ))
}

impl fmt::Debug for Registry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registry")
            .field("rules", &self.rules.keys())
            .field("schedules", &self.schedules.keys())
            .finish()
    }
}

/// A custom rule behind what all rules share: their settings, and rows that stay finite.
struct Custom {
    rule: Arc<dyn UpdateRule>,
    adjust: Adjust,
    lazy: bool,
}

impl UpdateRule for Custom {
    fn state_len(&self, dim: usize) -> usize {
        self.rule.state_len(dim)
    }

    fn init_state(&self, state: &mut [f32]) {
        self.rule.init_state(state);
    }

    fn counts_steps(&self) -> bool {
        self.rule.counts_steps()
    }

    fn steps_untouched_rows(&self) -> bool {
        !self.lazy && (self.adjust.decays() || self.rule.steps_untouched_rows())
    }

    fn begin(&self, count: u64, multiplier: f64) -> Step {
        self.rule.begin(count, multiplier)
    }

    fn update(&self, step: &Step, weights: &mut [f32], state: &mut [f32], grad: &[f32]) {
        thread_local!(static SCRATCH: Cell<Vec<f32>> = const { Cell::new(Vec::new()) });
        let mut scratch = SCRATCH.take();
        scratch.clear();
        scratch.extend_from_slice(weights);
        scratch.extend_from_slice(state);
        let row_len = scratch.len();
        let grad = if self.adjust.is_identity() {
            grad
        } else {
            let columns = weights.iter().zip(grad);
            scratch.extend(columns.map(|(&w, &g)| self.adjust.gradient(w, g)));
            &scratch[row_len..]
        };
        self.rule.update(step, weights, state, grad);
        if !(vector::all_finite(weights) && vector::all_finite(state)) {
            let (old_weights, old_state) = scratch[..row_len].split_at(weights.len());
            weights.copy_from_slice(old_weights);
            state.copy_from_slice(old_state);
        }
        SCRATCH.set(scratch);
    }
}
