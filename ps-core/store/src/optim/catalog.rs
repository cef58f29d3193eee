//! The built-in optimizers: their names, parameters and defaults.

use super::settings::Range::{BelowOne, NonNegative, NonPositive, Positive, UpToOne};
use super::settings::Spec::{Flag, Number, Required};
use super::settings::{Spec, Specs};

type Group = &'static [(&'static str, Spec)];

const RATE: Group = &[("lr", Required(NonNegative))];
const GRADIENT: Group = &[
    ("rescale", Number(NonNegative, 1.0)),
    ("clip", Number(Positive, f64::INFINITY)),
];
const PENALTY: Group = &[
    ("weight_decay", Number(NonNegative, 0.0)),
    ("clip_after_decay", Flag(false)),
];
const DECOUPLED: Group = &[("decoupled_decay", Number(NonNegative, 0.0))];
const LAZY: Group = &[("lazy", Flag(false))];

const SGD: Group = &[
    ("momentum", Number(UpToOne, 0.0)),
    ("nesterov", Flag(false)),
    ("lr_in_momentum", Flag(false)),
];
const ADAGRAD: Group = &[
    ("eps", Number(Positive, 1e-10)),
    ("eps_in_sqrt", Flag(false)),
    ("initial_accumulator", Number(NonNegative, 0.0)),
];
const MOMENTS: Group = &[
    ("beta1", Number(BelowOne, 0.9)),
    ("beta2", Number(BelowOne, 0.999)),
    ("eps", Number(Positive, 1e-8)),
];
const ADAM: Group = &[("correct_eps", Flag(true))];
const LAZY_ADAM: Group = &[("correct_eps", Flag(false))];
const ADAMW: Group = &[("weight_decay", Number(NonNegative, 0.01))];
const FTRL: Group = &[
    ("l1", Number(NonNegative, 0.0)),
    ("l2", Number(NonNegative, 0.0)),
    ("beta", Number(NonNegative, 0.0)),
    ("lr_power", Number(NonPositive, -0.5)),
    ("initial_accumulator", Number(NonNegative, 0.1)),
    ("keep_weights", Flag(false)),
];
const RMSPROP: Group = &[
    ("alpha", Number(BelowOne, 0.99)),
    ("eps", Number(Positive, 1e-8)),
    ("eps_in_sqrt", Flag(false)),
    ("centered", Flag(false)),
    ("momentum", Number(UpToOne, 0.0)),
    ("lr_in_momentum", Flag(false)),
];
const ADADELTA: Group = &[
    ("rho", Number(BelowOne, 0.9)),
    ("eps", Number(Positive, 1e-6)),
];
const SIGNUM: Group = &[("momentum", Number(BelowOne, 0.9))];

/// What every custom rule takes, besides parameters of its own.
pub(super) const CUSTOM: Specs = Specs {
    groups: &[&[("lr", Number(NonNegative, 1.0))], GRADIENT, PENALTY, LAZY],
    open: true,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Builtin {
    Sgd,
    Adagrad,
    RowWiseAdagrad,
    Adam,
    LazyAdam,
    AdamW,
    Ftrl,
    RmsProp,
    Adadelta,
    Signum,
    Replace,
}

impl Builtin {
    pub(super) const NAMES: [(&'static str, Self); 11] = [
        ("sgd", Self::Sgd),
        ("adagrad", Self::Adagrad),
        ("row_wise_adagrad", Self::RowWiseAdagrad),
        ("adam", Self::Adam),
        ("lazy_adam", Self::LazyAdam),
        ("adamw", Self::AdamW),
        ("ftrl", Self::Ftrl),
        ("rmsprop", Self::RmsProp),
        ("adadelta", Self::Adadelta),
        ("signum", Self::Signum),
        ("replace", Self::Replace),
    ];

    pub(super) fn named(name: &str) -> Option<Self> {
        Self::NAMES
            .iter()
            .find(|(known, _)| *known == name)
            .map(|&(_, rule)| rule)
    }

    /// The learning rate of a rule that is built by name without one.
    pub(super) fn default_lr(self) -> Option<f64> {
        match self {
            Self::Sgd | Self::Adam | Self::LazyAdam | Self::AdamW | Self::Ftrl => Some(0.001),
            Self::Adagrad | Self::RowWiseAdagrad | Self::RmsProp | Self::Signum => Some(0.01),
            Self::Adadelta => Some(1.0),
            Self::Replace => None,
        }
    }

    pub(super) fn specs(self) -> Specs {
        let groups: &[Group] = match self {
            Self::Sgd => &[RATE, SGD, PENALTY, DECOUPLED, GRADIENT, LAZY],
            Self::Adagrad | Self::RowWiseAdagrad => {
                &[RATE, ADAGRAD, PENALTY, DECOUPLED, GRADIENT, LAZY]
            }
            Self::Adam => &[RATE, MOMENTS, ADAM, PENALTY, DECOUPLED, GRADIENT, LAZY],
            Self::LazyAdam => &[RATE, MOMENTS, LAZY_ADAM, PENALTY, DECOUPLED, GRADIENT],
            Self::AdamW => &[RATE, MOMENTS, ADAM, ADAMW, GRADIENT, LAZY],
            Self::Ftrl => &[RATE, FTRL, PENALTY, GRADIENT],
            Self::RmsProp => &[RATE, RMSPROP, PENALTY, DECOUPLED, GRADIENT, LAZY],
            Self::Adadelta => &[RATE, ADADELTA, PENALTY, DECOUPLED, GRADIENT, LAZY],
            Self::Signum => &[RATE, SIGNUM, PENALTY, DECOUPLED, GRADIENT, LAZY],
            Self::Replace => &[GRADIENT],
        };
        Specs {
            groups,
            open: false,
        }
    }
}
