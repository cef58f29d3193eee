//! Learning-rate schedules: multipliers that depend on the global step alone.

use std::f64::consts::PI;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::ScheduleFn;
use super::settings::Range::{NonNegative, Positive, PositiveSteps, Steps, UpToOne};
use super::settings::Spec::{Flag, Number, Required, RequiredList};
use super::settings::{InvalidSetting, Param, Params, Spec, Specs, builders};

/// A multiplier for the learning rate, as a function of the global step, which starts at 0.
///
/// ```
/// use sparsewire::optim::{Registry, Schedule};
///
/// let schedule = Schedule::exponential(0.5).interval(100).staircase(true).warmup(10);
/// let multiplier = Registry::default().schedule(&schedule)?;
/// assert_eq!([0, 5, 10, 109, 110].map(&*multiplier), [0.0, 0.5, 1.0, 1.0, 0.5]);
/// # Ok::<(), sparsewire::optim::InvalidSetting>(())
/// ```
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "Json")]
pub struct Schedule {
    kind: String,
    #[serde(flatten)]
    params: Params,
}

/// A schedule as it was written, which may spell out defaults.
#[derive(Deserialize)]
struct Json {
    kind: String,
    #[serde(flatten)]
    params: Params,
}

impl From<Json> for Schedule {
    fn from(json: Json) -> Self {
        let params = json.params.iter();
        params.fold(Self::custom(json.kind), |all, (key, value)| {
            all.param(key, value.clone())
        })
    }
}

impl Schedule {
    /// Always 1. Useful with a [warm-up](Self::warmup).
    pub fn constant() -> Self {
        Self::custom("constant")
    }

    /// `gamma ^ (step / interval)`.
    pub fn exponential(gamma: f64) -> Self {
        Self::custom("exponential").param("gamma", gamma)
    }

    /// `exp(-gamma * step / interval)`.
    pub fn natural_exp(gamma: f64) -> Self {
        Self::custom("natural_exp").param("gamma", gamma)
    }

    /// `1 / (1 + gamma * step / interval)`.
    pub fn inverse_time(gamma: f64) -> Self {
        Self::custom("inverse_time").param("gamma", gamma)
    }

    /// `min(step ^ -0.5, step * warmup_steps ^ -1.5) / sqrt(d_model)`.
    pub fn noam(d_model: u64, warmup_steps: u64) -> Self {
        Self::custom("noam")
            .param("d_model", d_model as f64)
            .param("warmup_steps", warmup_steps as f64)
    }

    /// `values[i]` before `boundaries[i]`, and the last value from the last boundary on.
    pub fn piecewise(boundaries: &[u64], values: &[f64]) -> Self {
        let boundaries: Vec<f64> = boundaries.iter().map(|&step| step as f64).collect();
        Self::custom("piecewise")
            .param("boundaries", boundaries)
            .param("values", values.to_vec())
    }

    /// From 1 to `end` along `(1 - step / steps) ^ power`, and `end` after that.
    pub fn polynomial(steps: u64, end: f64, power: f64) -> Self {
        Self::custom("polynomial")
            .param("steps", steps as f64)
            .param("end", end)
            .param("power", power)
    }

    /// From 1 to `end` along half a cosine in `steps` steps, and `end` after that.
    pub fn cosine(steps: u64, end: f64) -> Self {
        Self::custom("cosine")
            .param("steps", steps as f64)
            .param("end", end)
    }

    /// The schedule of this name, which the servers' [`Registry`](super::Registry) must know.
    pub fn custom(name: impl Into<String>) -> Self {
        Self {
            kind: name.into(),
            params: Params::default(),
        }
    }

    /// Builds and validates any schedule, built-in or custom, from its name and parameters.
    pub fn named<K: Into<String>, V: Into<Param>>(
        name: &str,
        params: impl IntoIterator<Item = (K, V)>,
    ) -> Result<Self, InvalidSetting> {
        let params = params.into_iter();
        let schedule = params.fold(Self::custom(name), |all, (key, value)| {
            all.param(key, value)
        });
        schedule.validate().map(|()| schedule)
    }

    /// Sets a parameter by name. Built-in ones are named as the builders and arguments are.
    #[must_use]
    pub fn param(mut self, key: impl Into<String>, value: impl Into<Param>) -> Self {
        self.params.set(self.specs(), key.into(), value.into());
        self
    }

    /// How many steps make one unit of exponential, natural exponential or inverse time decay.
    #[must_use]
    pub fn interval(self, steps: u64) -> Self {
        self.param("interval", steps as f64)
    }

    /// Puts `steps` steps before the schedule, which rise in a line to its first value.
    #[must_use]
    pub fn warmup(self, steps: u64) -> Self {
        self.param("warmup", steps as f64)
    }

    builders! {
        /// The multiplier at which the warm-up starts; 0 by default.
        warmup_from: f64;
        /// Rounds `step / interval` down, so that the rate falls in stairs.
        staircase: bool;
        /// Makes polynomial decay go on, aiming at the next multiple of its steps, and a cosine
        /// rise and fall for ever.
        cycle: bool;
    }

    /// The schedule's name, such as `cosine`.
    pub fn name(&self) -> &str {
        &self.kind
    }

    /// A parameter's value or default.
    pub fn get(&self, key: &str) -> Option<Param> {
        self.params.get(self.specs(), key)
    }

    /// A parameter's value or default, if that is a number.
    pub fn number(&self, key: &str) -> Option<f64> {
        match self.get(key)? {
            Param::Number(number) => Some(number),
            _ => None,
        }
    }

    /// Whether a parameter is on.
    pub fn flag(&self, key: &str) -> bool {
        self.get(key) == Some(Param::Flag(true))
    }

    /// The parameters that differ from their defaults, in order of name.
    pub fn params(&self) -> impl Iterator<Item = (&str, &Param)> {
        self.params.iter()
    }

    /// Checks the names and values of the parameters. Whether a custom schedule exists is for
    /// [`Registry::schedule`](super::Registry::schedule) to say.
    pub fn validate(&self) -> Result<(), InvalidSetting> {
        let owner = format!("schedule {}", self.kind);
        self.params.check(self.specs(), &owner, "kind")?;
        if Curve::named(&self.kind) == Some(Curve::Piecewise) {
            let (boundaries, values) = (self.list("boundaries"), self.list("values"));
            if !boundaries.is_sorted_by(|earlier, later| earlier < later) {
                return Err(InvalidSetting::new(format!(
                    "{owner}: `boundaries` must increase"
                )));
            }
            if values.len() != boundaries.len() + 1 {
                return Err(InvalidSetting::new(format!(
                    "{owner}: `values` must have one entry more than `boundaries`, so {}, not {}",
                    boundaries.len() + 1,
                    values.len()
                )));
            }
        }
        Ok(())
    }

    /// Puts this schedule's warm-up before `curve`, and keeps wild multipliers from the rows.
    pub(super) fn after_warmup(&self, curve: ScheduleFn) -> ScheduleFn {
        let steps = self.number("warmup").unwrap_or(0.0) as u64;
        let from = self.number("warmup_from").unwrap_or(0.0);
        Arc::new(move |step| {
            let multiplier = match step.checked_sub(steps) {
                Some(step) => curve(step),
                None => from + (curve(0) - from) * step as f64 / steps as f64,
            };
            if NonNegative.holds(multiplier) {
                multiplier
            } else {
                0.0
            }
        })
    }

    fn list(&self, key: &str) -> Vec<f64> {
        match self.get(key) {
            Some(Param::List(numbers)) => numbers,
            _ => Vec::new(),
        }
    }

    fn specs(&self) -> Specs {
        Curve::named(&self.kind).map_or(
            Specs {
                groups: &[WARMUP],
                open: true,
            },
            Curve::specs,
        )
    }
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.params.write_call(&self.kind, f)
    }
}

type Group = &'static [(&'static str, Spec)];

const WARMUP: Group = &[
    ("warmup", Number(Steps, 0.0)),
    ("warmup_from", Number(NonNegative, 0.0)),
];
const INTERVAL: Group = &[
    ("interval", Number(PositiveSteps, 1.0)),
    ("staircase", Flag(false)),
];
const SPAN: Group = &[
    ("steps", Required(PositiveSteps)),
    ("end", Number(NonNegative, 0.0)),
    ("cycle", Flag(false)),
];
const NOAM: Group = &[
    ("d_model", Required(PositiveSteps)),
    ("warmup_steps", Required(PositiveSteps)),
];
const PIECEWISE: Group = &[
    ("boundaries", RequiredList(Steps)),
    ("values", RequiredList(NonNegative)),
];

/// The built-in schedules.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Curve {
    Constant,
    Exponential,
    NaturalExp,
    InverseTime,
    Noam,
    Piecewise,
    Polynomial,
    Cosine,
}

impl Curve {
    pub(super) const NAMES: [(&'static str, Self); 8] = [
        ("constant", Self::Constant),
        ("exponential", Self::Exponential),
        ("natural_exp", Self::NaturalExp),
        ("inverse_time", Self::InverseTime),
        ("noam", Self::Noam),
        ("piecewise", Self::Piecewise),
        ("polynomial", Self::Polynomial),
        ("cosine", Self::Cosine),
    ];

    pub(super) fn named(name: &str) -> Option<Self> {
        Self::NAMES
            .iter()
            .find(|(known, _)| *known == name)
            .map(|&(_, curve)| curve)
    }

    fn specs(self) -> Specs {
        let groups: &[Group] = match self {
            Self::Constant => &[WARMUP],
            Self::Exponential => &[&[("gamma", Required(UpToOne))], INTERVAL, WARMUP],
            Self::NaturalExp | Self::InverseTime => {
                &[&[("gamma", Required(NonNegative))], INTERVAL, WARMUP]
            }
            Self::Noam => &[NOAM, WARMUP],
            Self::Piecewise => &[PIECEWISE, WARMUP],
            Self::Polynomial => &[SPAN, &[("power", Number(Positive, 1.0))], WARMUP],
            Self::Cosine => &[SPAN, WARMUP],
        };
        Specs {
            groups,
            open: false,
        }
    }

    /// The function of a validated schedule, without its warm-up.
    pub(super) fn build(self, schedule: &Schedule) -> ScheduleFn {
        let [gamma, interval, steps, end, power, d_model, peak] = [
            "gamma",
            "interval",
            "steps",
            "end",
            "power",
            "d_model",
            "warmup_steps",
        ]
        .map(|key| schedule.number(key).unwrap_or(0.0));
        let [staircase, cycle] = ["staircase", "cycle"].map(|key| schedule.flag(key));
        let [boundaries, values] = ["boundaries", "values"].map(|key| schedule.list(key));
        Arc::new(move |step| {
            let step = step as f64;
            let units = || {
                if staircase {
                    libm::floor(step / interval)
                } else {
                    step / interval
                }
            };
            match self {
                Self::Constant => 1.0,
                Self::Exponential => libm::pow(gamma, units()),
                Self::NaturalExp => libm::exp(-gamma * units()),
                Self::InverseTime => 1.0 / (1.0 + gamma * units()),
                Self::Noam => {
                    let rising = step / (peak * libm::sqrt(peak));
                    rising.min(1.0 / libm::sqrt(step)) / libm::sqrt(d_model)
                }
                Self::Piecewise => values[boundaries.partition_point(|&bound| bound <= step)],
                Self::Polynomial => {
                    let cycles = if cycle {
                        libm::ceil(step / steps).max(1.0)
                    } else {
                        1.0
                    };
                    let left = (1.0 - step / (steps * cycles)).max(0.0);
                    end + (1.0 - end) * libm::pow(left, power)
                }
                Self::Cosine => {
                    let done = if cycle {
                        step / steps
                    } else {
                        (step / steps).min(1.0)
                    };
                    end + (1.0 - end) * (1.0 + libm::cos(PI * done)) / 2.0
                }
            }
        })
    }
}
