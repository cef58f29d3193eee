//! Named parameters, shared by optimizers and schedules: their values, defaults and ranges.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

/// An optimizer, schedule or initialiser that cannot be used. The message names the setting.
///
/// ```
/// let error = sparsewire::optim::Optimizer::sgd(-1.0).validate().unwrap_err();
/// assert!(error.to_string().contains("lr"));
/// ```
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct InvalidSetting(String);

impl InvalidSetting {
    /// An error with this message, for factories of custom rules and schedules.
    pub fn new(message: impl Into<String>) -> Self {
        Self(message.into())
    }
}

/// The value of one parameter of an optimizer or a schedule.
///
/// ```
/// use sparsewire::optim::{Optimizer, Param};
///
/// assert_eq!(Optimizer::adam(0.01).get("beta1"), Some(Param::Number(0.9)));
/// ```
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(
    untagged,
    expecting = "a parameter must be true, false, a number or a list of numbers"
)]
#[non_exhaustive]
pub enum Param {
    /// On or off.
    Flag(bool),
    /// A number, whole or not.
    Number(f64),
    /// Several numbers.
    List(Vec<f64>),
}

impl From<bool> for Param {
    fn from(value: bool) -> Self {
        Self::Flag(value)
    }
}

impl From<f64> for Param {
    fn from(value: f64) -> Self {
        Self::Number(value)
    }
}

impl From<Vec<f64>> for Param {
    fn from(values: Vec<f64>) -> Self {
        Self::List(values)
    }
}

impl fmt::Display for Param {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Flag(value) => write!(f, "{value}"),
            Self::Number(value) if value.fract() == 0.0 && value.abs() < 1e16 => {
                write!(f, "{value}")
            }
            Self::Number(value) => write!(f, "{value:?}"),
            Self::List(values) => write!(f, "{values:?}"),
        }
    }
}

/// The numbers that a parameter accepts. All of them stay finite as `f32`.
#[derive(Clone, Copy, Debug)]
pub(super) enum Range {
    Finite,
    NonNegative,
    /// Still above zero as an `f32`, so that it can keep a denominator from vanishing.
    Positive,
    NonPositive,
    BelowOne,
    UpToOne,
    Steps,
    PositiveSteps,
}

impl Range {
    pub(super) fn holds(self, value: f64) -> bool {
        (value as f32).is_finite()
            && match self {
                Self::Finite => true,
                Self::NonNegative => value >= 0.0,
                Self::Positive => value >= 1e-30,
                Self::NonPositive => value <= 0.0,
                Self::BelowOne => (0.0..1.0).contains(&value),
                Self::UpToOne => (0.0..=1.0).contains(&value),
                Self::Steps => value >= 0.0 && value.fract() == 0.0,
                Self::PositiveSteps => value >= 1.0 && value.fract() == 0.0,
            }
    }

    pub(super) fn describe(self) -> &'static str {
        match self {
            Self::Finite => "a finite number",
            Self::NonNegative => "a finite number, 0 or more",
            Self::Positive => "a finite number above 0 (at least 1e-30)",
            Self::NonPositive => "a finite number, 0 or less",
            Self::BelowOne => "at least 0 and below 1",
            Self::UpToOne => "between 0 and 1",
            Self::Steps => "a whole number, 0 or more",
            Self::PositiveSteps => "a whole number, 1 or more",
        }
    }
}

/// The type and default of a parameter. A default is left out of the JSON, so it may never change.
#[derive(Clone, Copy, Debug)]
pub(super) enum Spec {
    Flag(bool),
    Number(Range, f64),
    Required(Range),
    RequiredList(Range),
}

impl Spec {
    fn default(self) -> Option<Param> {
        match self {
            Self::Flag(value) => Some(Param::Flag(value)),
            Self::Number(_, value) => Some(Param::Number(value)),
            Self::Required(_) | Self::RequiredList(_) => None,
        }
    }

    /// What the value should have been, if it is unacceptable.
    fn refuses(self, value: &Param) -> Option<String> {
        match (self, value) {
            (Self::Flag(_), Param::Flag(_)) => None,
            (Self::Flag(_), _) => Some("true or false".into()),
            (Self::Number(range, _) | Self::Required(range), Param::Number(number))
                if range.holds(*number) =>
            {
                None
            }
            (Self::Number(range, _) | Self::Required(range), _) => Some(range.describe().into()),
            (Self::RequiredList(range), Param::List(numbers))
                if numbers.iter().all(|&number| range.holds(number)) =>
            {
                None
            }
            (Self::RequiredList(range), _) => Some(format!("a list, each {}", range.describe())),
        }
    }
}

/// The parameters of one optimizer or schedule.
#[derive(Clone, Copy, Debug)]
pub(super) struct Specs {
    pub(super) groups: &'static [&'static [(&'static str, Spec)]],
    /// Whether other names are allowed too, as they are for a custom rule or schedule.
    pub(super) open: bool,
}

impl Specs {
    fn iter(self) -> impl Iterator<Item = (&'static str, Spec)> {
        self.groups.iter().copied().flatten().copied()
    }

    fn find(self, key: &str) -> Option<Spec> {
        self.iter()
            .find(|(name, _)| *name == key)
            .map(|(_, spec)| spec)
    }
}

/// Parameters that differ from their defaults, so equal settings compare and serialise alike.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub(super) struct Params(BTreeMap<String, Param>);

impl Params {
    pub(super) fn set(&mut self, specs: Specs, key: String, value: Param) {
        if specs.find(&key).and_then(Spec::default).as_ref() == Some(&value) {
            self.0.remove(&key);
        } else {
            self.0.insert(key, value);
        }
    }

    pub(super) fn get(&self, specs: Specs, key: &str) -> Option<Param> {
        self.0
            .get(key)
            .cloned()
            .or_else(|| specs.find(key)?.default())
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&str, &Param)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value))
    }

    /// Checks every name and value. `tag` is the JSON field that holds the owner's name.
    pub(super) fn check(&self, specs: Specs, owner: &str, tag: &str) -> Result<(), InvalidSetting> {
        for (key, value) in self.iter() {
            let spec = match (specs.find(key), value) {
                (Some(spec), _) => spec,
                _ if !specs.open => {
                    let known: Vec<_> = specs.iter().map(|(name, _)| name).collect();
                    return Err(InvalidSetting(format!(
                        "{owner} has no parameter `{key}`; it has {}",
                        known.join(", ")
                    )));
                }
                _ if key == tag => {
                    return Err(InvalidSetting(format!(
                        "{owner}: `{tag}` is reserved; give the parameter another name"
                    )));
                }
                (None, Param::Flag(_)) => Spec::Flag(false),
                (None, Param::Number(_)) => Spec::Required(Range::Finite),
                (None, Param::List(_)) => Spec::RequiredList(Range::Finite),
            };
            if let Some(wanted) = spec.refuses(value) {
                return Err(InvalidSetting(format!(
                    "{owner}: `{key}` must be {wanted}, not {value}"
                )));
            }
        }
        match specs.iter().find(|(key, _)| self.get(specs, key).is_none()) {
            Some((key, _)) => Err(InvalidSetting(format!("{owner} needs a value for `{key}`"))),
            None => Ok(()),
        }
    }

    /// Writes `name(lr=.., key=value, ..)`.
    pub(super) fn write_call(&self, name: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (rate, others): (Vec<_>, Vec<_>) = self.iter().partition(|(key, _)| *key == "lr");
        write!(f, "{name}(")?;
        for (index, (key, value)) in rate.into_iter().chain(others).enumerate() {
            write!(f, "{}{key}={value}", if index == 0 { "" } else { ", " })?;
        }
        write!(f, ")")
    }
}

/// Defines consuming builders that each set the parameter of their own name.
macro_rules! builders {
    ($($(#[$doc:meta])* $name:ident: $type:ty;)*) => {$(
        $(#[$doc])*
        #[must_use]
        pub fn $name(self, value: $type) -> Self {
            self.param(stringify!($name), value)
        }
    )*};
}
pub(super) use builders;
