//! The description of an optimizer: a rule's name and its hyper-parameters.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::catalog::{self, Builtin};
use super::settings::{InvalidSetting, Param, Params, Specs, builders};

/// An update rule and its hyper-parameters. Defaults are PyTorch's; `docs/optimizers.md` has the
/// formulas.
///
/// Builders never fail: [`validate`](Self::validate), which creating a table calls, reports a bad
/// value or a parameter that the rule lacks.
///
/// ```
/// use sparsewire::optim::Optimizer;
///
/// let optimizer = Optimizer::sgd(0.1).momentum(0.9).nesterov(true);
/// optimizer.validate()?;
/// assert_eq!(optimizer.to_string(), "sgd(lr=0.1, momentum=0.9, nesterov=true)");
/// # Ok::<(), sparsewire::optim::InvalidSetting>(())
/// ```
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "Json")]
pub struct Optimizer {
    rule: String,
    #[serde(flatten)]
    params: Params,
}

/// An optimizer as it was written, which may spell out defaults.
#[derive(Deserialize)]
struct Json {
    rule: String,
    #[serde(flatten)]
    params: Params,
}

impl From<Json> for Optimizer {
    fn from(json: Json) -> Self {
        let params = json.params.iter();
        params.fold(Self::custom(json.rule), |all, (key, value)| {
            all.param(key, value.clone())
        })
    }
}

impl Optimizer {
    /// Stochastic gradient descent, as `torch.optim.SGD`.
    pub fn sgd(lr: f64) -> Self {
        Self::custom("sgd").with_lr(lr)
    }

    /// Adagrad, as `torch.optim.Adagrad`.
    pub fn adagrad(lr: f64) -> Self {
        Self::custom("adagrad").with_lr(lr)
    }

    /// Adagrad with one accumulator a row, which grows by the mean of the squared gradient.
    pub fn row_wise_adagrad(lr: f64) -> Self {
        Self::custom("row_wise_adagrad").with_lr(lr)
    }

    /// Adam, as `torch.optim.Adam`. Every push steps every row of the table.
    pub fn adam(lr: f64) -> Self {
        Self::custom("adam").with_lr(lr)
    }

    /// Adam on pushed rows only, as `torch.optim.SparseAdam`.
    pub fn lazy_adam(lr: f64) -> Self {
        Self::custom("lazy_adam").with_lr(lr)
    }

    /// Adam with decoupled weight decay (0.01 by default), as `torch.optim.AdamW`.
    pub fn adamw(lr: f64) -> Self {
        Self::custom("adamw").with_lr(lr)
    }

    /// FTRL-Proximal on pushed rows, as MindSpore's `FusedSparseFtrl`.
    pub fn ftrl(lr: f64) -> Self {
        Self::custom("ftrl").with_lr(lr)
    }

    /// RMSProp, as `torch.optim.RMSprop`.
    pub fn rmsprop(lr: f64) -> Self {
        Self::custom("rmsprop").with_lr(lr)
    }

    /// AdaDelta, as `torch.optim.Adadelta`, whose usual rate is 1.
    pub fn adadelta(lr: f64) -> Self {
        Self::custom("adadelta").with_lr(lr)
    }

    /// Steps by the sign of the momentum, as MXNet's `Signum`.
    pub fn signum(lr: f64) -> Self {
        Self::custom("signum").with_lr(lr)
    }

    /// No learning: a pushed row becomes its gradient.
    pub fn replace() -> Self {
        Self::custom("replace")
    }

    /// The rule of this name, which the servers' [`Registry`](super::Registry) must know.
    pub fn custom(name: impl Into<String>) -> Self {
        let optimizer = Self {
            rule: name.into(),
            params: Params::default(),
        };
        match optimizer.builtin().and_then(Builtin::default_lr) {
            Some(lr) => optimizer.with_lr(lr),
            None => optimizer,
        }
    }

    /// Builds and validates any rule, built-in or custom, from its name and parameters.
    ///
    /// ```
    /// use sparsewire::optim::Optimizer;
    ///
    /// let named = Optimizer::named("ftrl", [("lr", 0.1), ("l1", 1.5)])?;
    /// assert_eq!(named, Optimizer::ftrl(0.1).l1(1.5));
    /// # Ok::<(), sparsewire::optim::InvalidSetting>(())
    /// ```
    pub fn named<K: Into<String>, V: Into<Param>>(
        name: &str,
        params: impl IntoIterator<Item = (K, V)>,
    ) -> Result<Self, InvalidSetting> {
        let params = params.into_iter();
        let optimizer = params.fold(Self::custom(name), |all, (key, value)| {
            all.param(key, value)
        });
        optimizer.validate().map(|()| optimizer)
    }

    /// Sets a parameter by name. Built-in parameters are named as their builders are.
    #[must_use]
    pub fn param(mut self, key: impl Into<String>, value: impl Into<Param>) -> Self {
        self.params.set(self.specs(), key.into(), value.into());
        self
    }

    /// Sets the learning rate.
    #[must_use]
    pub fn with_lr(self, lr: f64) -> Self {
        self.param("lr", lr)
    }

    /// Sets Adam's `beta1` and `beta2`.
    #[must_use]
    pub fn betas(self, beta1: f64, beta2: f64) -> Self {
        self.beta1(beta1).beta2(beta2)
    }

    builders! {
        /// Adds this multiple of the weights to the gradient. In AdamW it is decoupled.
        weight_decay: f64;
        /// Multiplies the weights by `1 - lr * value` at each step, apart from the gradient.
        decoupled_decay: f64;
        /// Multiplies the gradient, before anything else.
        rescale: f64;
        /// Limits each element of the rescaled gradient to `-value..=value`.
        clip: f64;
        /// Clips after weight decay is added, as MXNet's Adam and RMSProp do.
        clip_after_decay: bool;
        /// Steps pushed rows only, so that the cost of a push does not grow with the table.
        lazy: bool;
        /// The momentum of SGD, RMSProp or Signum.
        momentum: f64;
        /// Nesterov's form of SGD's momentum.
        nesterov: bool;
        /// Applies the rate as a gradient enters the momentum, as MXNet does, not as it leaves.
        lr_in_momentum: bool;
        /// The term that keeps a denominator from zero.
        eps: f64;
        /// Adds `eps` under the square root, as MXNet's Adagrad and RMSProp do.
        eps_in_sqrt: bool;
        /// Whether Adam adds `eps` after the bias correction (`torch.optim.Adam`) or before it.
        correct_eps: bool;
        /// Where the sum of squares of Adagrad or FTRL starts.
        initial_accumulator: f64;
        /// The decay of Adam's mean gradient.
        beta1: f64;
        /// The decay of Adam's mean square.
        beta2: f64;
        /// FTRL's L1 strength.
        l1: f64;
        /// FTRL's L2 strength.
        l2: f64;
        /// What FTRL adds to the root of its sum of squares.
        beta: f64;
        /// The power of the sum of squares by which FTRL's rate falls.
        lr_power: f64;
        /// Makes FTRL step from a row's weights, which it otherwise derives from its state alone.
        keep_weights: bool;
        /// The decay of RMSProp's averages.
        alpha: f64;
        /// Makes RMSProp divide by the gradient's deviation, not its root mean square.
        centered: bool;
        /// The decay of AdaDelta's averages.
        rho: f64;
    }

    /// The rule's name, such as `adagrad`.
    pub fn name(&self) -> &str {
        &self.rule
    }

    /// The learning rate, or 1 for a rule that has none.
    pub fn lr(&self) -> f64 {
        self.number("lr").unwrap_or(1.0)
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

    /// The learning rate and the parameters that differ from their defaults, in order of name.
    pub fn params(&self) -> impl Iterator<Item = (&str, &Param)> {
        self.params.iter()
    }

    /// Checks the names and values of the parameters. Whether a custom rule exists is for
    /// [`Registry::rule`](super::Registry::rule) to say.
    pub fn validate(&self) -> Result<(), InvalidSetting> {
        let owner = format!("optimizer {}", self.rule);
        self.params.check(self.specs(), &owner, "rule")?;
        if self.builtin().is_some() && self.flag("nesterov") && !self.has_momentum() {
            return Err(InvalidSetting::new(format!(
                "{owner}: `nesterov` needs a `momentum` above 0"
            )));
        }
        Ok(())
    }

    /// Whether state built under `other` means the same under `self`, so that a table can switch
    /// and keep it. Two custom rules of one name count as alike: compare their
    /// [`state_len`](super::UpdateRule::state_len) too.
    pub fn keeps_state_of(&self, other: &Optimizer) -> bool {
        self.state_layout() == other.state_layout()
    }

    /// The rule as a table runs it that had `earlier` until now. The table's weights stay, so FTRL
    /// steps from them, unless it has derived them itself.
    pub fn after(&self, earlier: Option<&Optimizer>) -> Self {
        let is_ftrl = |it: &Optimizer| it.builtin() == Some(Builtin::Ftrl);
        if is_ftrl(self) && earlier.is_none_or(|it| !is_ftrl(it) || it.flag("keep_weights")) {
            return self.clone().keep_weights(true);
        }
        self.clone()
    }

    /// Whether the rule has state for a row as a whole, so that cutting a row changes the result.
    pub fn is_row_wise(&self) -> bool {
        self.builtin() == Some(Builtin::RowWiseAdagrad)
    }

    /// The family whose state this rule keeps, and the options that change what is in it.
    fn state_layout(&self) -> (Option<&str>, [bool; 3]) {
        let momentum = self.has_momentum();
        let options = [
            momentum,
            momentum && self.flag("lr_in_momentum"),
            self.flag("centered"),
        ];
        match self.builtin() {
            None => (Some(&self.rule), [false; 3]),
            Some(Builtin::Sgd | Builtin::Signum | Builtin::Replace) if !momentum => (None, options),
            Some(Builtin::LazyAdam | Builtin::AdamW) => (Some("adam"), options),
            Some(_) => (Some(&self.rule), options),
        }
    }

    /// The largest gradient that the rule can take in a row of `dim` values. A larger one would
    /// overflow its square or its step.
    pub fn max_gradient(&self, dim: usize) -> f32 {
        let (largest, squarable) = (f64::from(f32::MAX), 2f64.powi(63));
        let limit = match self.builtin() {
            None | Some(Builtin::Replace | Builtin::Signum) => largest,
            Some(Builtin::Sgd) => largest / self.lr().max(1.0),
            Some(Builtin::RowWiseAdagrad) => squarable / (dim as f64).sqrt(),
            Some(_) => squarable,
        };
        if self.number("clip").is_some_and(|clip| clip <= limit) {
            return f32::MAX;
        }
        (limit / self.number("rescale").unwrap_or(1.0)).min(largest) as f32
    }

    pub(super) fn has_momentum(&self) -> bool {
        self.number("momentum")
            .is_some_and(|momentum| momentum != 0.0)
    }

    pub(super) fn builtin(&self) -> Option<Builtin> {
        Builtin::named(&self.rule)
    }

    fn specs(&self) -> Specs {
        self.builtin().map_or(catalog::CUSTOM, Builtin::specs)
    }
}

impl fmt::Display for Optimizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.params.write_call(&self.rule, f)
    }
}
