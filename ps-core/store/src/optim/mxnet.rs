//! Optimizers written in MXNet's names, with MXNet's defaults and formulas.

use super::{InvalidSetting, Optimizer, Param};

/// MXNet's name for a parameter, and ours.
type Names = &'static [(&'static str, &'static str)];

const COMMON: Names = &[
    ("lr", "lr"),
    ("learning_rate", "lr"),
    ("wd", "weight_decay"),
    ("rescale_grad", "rescale"),
    ("clip_gradient", "clip"),
];
const TYPES: &str = "sgd, ccsgd, nag, adam, adagrad, adadelta, rmsprop, signum, ftrl";

/// The defaults of an `opt_type`, and the names that add to [`COMMON`] or override it.
fn defaults(opt_type: &str) -> Option<(Optimizer, Names)> {
    let sgd = Optimizer::sgd(0.01).lr_in_momentum(true);
    Some(match opt_type {
        "sgd" | "ccsgd" => (sgd, &[("momentum", "momentum"), ("lazy_update", "lazy")]),
        "nag" => (sgd, &[("momentum", "momentum")]),
        "adam" => (
            Optimizer::adam(0.001)
                .correct_eps(false)
                .clip_after_decay(true),
            &[
                ("beta1", "beta1"),
                ("beta2", "beta2"),
                ("epsilon", "eps"),
                ("lazy_update", "lazy"),
            ],
        ),
        "adagrad" => (
            Optimizer::adagrad(0.01).eps(1e-7).eps_in_sqrt(true),
            &[
                ("eps", "eps"),
                ("epsilon", "eps"),
                ("wd", "decoupled_decay"),
            ],
        ),
        "adadelta" => (
            Optimizer::adadelta(1.0).eps(1e-5),
            &[
                ("rho", "rho"),
                ("epsilon", "eps"),
                ("wd", "decoupled_decay"),
            ],
        ),
        "rmsprop" => (
            Optimizer::rmsprop(0.001)
                .alpha(0.9)
                .momentum(0.9)
                .lr_in_momentum(true)
                .eps_in_sqrt(true)
                .clip_after_decay(true),
            &[
                ("gamma1", "alpha"),
                ("gamma2", "momentum"),
                ("epsilon", "eps"),
                ("centered", "centered"),
            ],
        ),
        "signum" => (
            Optimizer::signum(0.01),
            &[("momentum", "momentum"), ("wd_lh", "decoupled_decay")],
        ),
        "ftrl" => (
            Optimizer::ftrl(0.1)
                .l1(0.01)
                .beta(1.0)
                .initial_accumulator(0.0),
            &[("lamda1", "l1"), ("beta", "beta"), ("wd", "l2")],
        ),
        _ => return None,
    })
}

fn invalid(problem: String) -> InvalidSetting {
    InvalidSetting::new(format!("MXNet optimizer: {problem}"))
}

fn parse_value(name: &str, ours: &str, text: &str) -> Result<Param, InvalidSetting> {
    let lower = text.to_ascii_lowercase();
    if matches!(ours, "lazy" | "centered") {
        return match lower.as_str() {
            "true" | "1" => Ok(Param::Flag(true)),
            "false" | "0" => Ok(Param::Flag(false)),
            _ => Err(invalid(format!(
                "`{name}` must be true or false, not `{text}`"
            ))),
        };
    }
    let number = lower
        .parse()
        .ok()
        .or_else(|| lower.strip_suffix('f')?.parse::<f64>().ok());
    let unset = lower == "none" || number.is_some_and(|number| number <= 0.0);
    if ours == "clip" && unset {
        return Ok(Param::Number(f64::INFINITY));
    }
    number
        .map(Param::Number)
        .ok_or_else(|| invalid(format!("`{name}` must be a number, not `{text}`")))
}

impl Optimizer {
    /// Reads `name=value` lines in MXNet's names. The result has MXNet's defaults and formulas.
    /// Numbers may end in `f`. Of two lines for one parameter, the later counts.
    ///
    /// ```
    /// use sparsewire::optim::Optimizer;
    ///
    /// let optimizer = Optimizer::from_mxnet("opt_type=adam\nlr=0.01f\nwd=0.f")?;
    /// assert_eq!((optimizer.name(), optimizer.lr()), ("adam", 0.01));
    /// # Ok::<(), sparsewire::optim::InvalidSetting>(())
    /// ```
    pub fn from_mxnet(text: &str) -> Result<Self, InvalidSetting> {
        let mut opt_type = None;
        let mut lines = Vec::new();
        let text = text.trim_start_matches('\u{feff}');
        for line in text.lines().map(str::trim).filter(|line| !line.is_empty()) {
            match line
                .split_once('=')
                .map(|(name, value)| (name.trim(), value.trim()))
            {
                Some(("opt_type", value)) => opt_type = Some(value.to_ascii_lowercase()),
                Some(pair) => lines.push(pair),
                None => return Err(invalid(format!("`{line}` is not of the form name=value"))),
            }
        }
        let opt_type = opt_type
            .ok_or_else(|| invalid(format!("`opt_type` is missing; give one of {TYPES}")))?;
        let (mut optimizer, own) = defaults(&opt_type)
            .ok_or_else(|| invalid(format!("unknown opt_type `{opt_type}`; known: {TYPES}")))?;
        let names = || own.iter().chain(COMMON);
        for (name, value) in lines {
            let Some(&(_, ours)) = names().find(|(theirs, _)| *theirs == name) else {
                let mut known: Vec<_> = names().map(|&(theirs, _)| theirs).collect();
                known.sort_unstable();
                known.dedup();
                return Err(invalid(format!(
                    "{opt_type} has no parameter `{name}`; it has {}",
                    known.join(", ")
                )));
            };
            optimizer = optimizer.param(ours, parse_value(name, ours, value)?);
        }
        optimizer.validate()?;
        Ok(match opt_type.as_str() {
            "nag" if optimizer.has_momentum() => optimizer.nesterov(true),
            // MXNet's AdaDelta takes a rate and does not use it.
            "adadelta" => optimizer.with_lr(1.0),
            // Only the centred form has momentum.
            "rmsprop" if !optimizer.flag("centered") => optimizer.momentum(0.0),
            // MXNet's denominator has `wd` where ours has `2 * l2`.
            "ftrl" => {
                let wd = optimizer.number("l2").unwrap_or(0.0);
                optimizer.l2(wd / 2.0)
            }
            _ => optimizer,
        })
    }
}
