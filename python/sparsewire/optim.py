"""Optimizers, schedules and initializers: descriptions of what the servers run.

Defaults are PyTorch's. Parameters are checked at once, and an error names the one at fault.
`docs/optimizers.md` has the formulas and every option.
"""

import json
import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from . import _native
from .errors import ArgumentTypeError, InvalidArgumentError

Param = bool | float | Sequence[float]


def _plain(name: str, value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()  # An array, a tensor or a scalar of either.
    if isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        if not math.isfinite(value):
            raise InvalidArgumentError(f"`{name}` must be a finite number, not {value}")
        return float(value)
    if isinstance(value, str):
        return value
    if isinstance(value, Iterable):
        return [_plain(name, item) for item in value]
    raise ArgumentTypeError(f"`{name}` must be a number, not {type(value).__name__}")


class _Setting:
    """A name with parameters, kept as the JSON that the servers read."""

    _family: ClassVar[str]
    _name_key: ClassVar[str] = "kind"
    _json: str

    def __init__(self, name: str, /, **params: Param | None) -> None:
        given = {key: _plain(key, value) for key, value in params.items() if value is not None}
        text = json.dumps({**given, self._name_key: name})
        self._json = _native.check_setting(self._family, text)

    @property
    def name(self) -> str:
        """The name that the servers know it by, such as "adagrad"."""
        return str(json.loads(self._json)[self._name_key])

    @property
    def params(self) -> dict[str, Any]:
        """The parameters. Those at their default may be left out."""
        return {k: v for k, v in json.loads(self._json).items() if k != self._name_key}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Setting) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> tuple[str, str]:
        return self._family, self._json

    def __repr__(self) -> str:
        params = "".join(f", {key}={value!r}" for key, value in self.params.items())
        return f"{self._family}({self.name!r}{params})"


class Optimizer(_Setting):
    """An update rule. `Optimizer(name, **params)` asks for any rule that the servers know.

    Every rule takes `rescale` and `clip`, and most take `weight_decay`. A rule in which a zero
    gradient moves a row steps every stored row at each push, unless it is given `lazy=True`.

    >>> Adagrad(lr=0.05, clip=1.0).replace(lr=0.01)
    Optimizer('adagrad', clip=1.0, lr=0.01)
    """

    _family = "Optimizer"
    _name_key = "rule"

    @property
    def lr(self) -> float:
        """The learning rate, or 1 for a rule that has none."""
        return float(self.params.get("lr", 1.0))

    def replace(self, **params: Param | None) -> "Optimizer":
        """A copy with these parameters changed, to pass to `Table.set_optimizer`."""
        return Optimizer(self.name, **{**self.params, **params})

    @staticmethod
    def from_mxnet(text: str) -> "Optimizer":
        """Reads lines such as "opt_type=adam" and "lr=0.01", with MXNet's names and defaults."""
        return Optimizer._from_json(_native.parse_mxnet(text))

    @staticmethod
    def _from_json(text: str) -> "Optimizer":
        params = json.loads(text)
        return Optimizer(params.pop("rule"), **params)


class SGD(Optimizer):
    """As `torch.optim.SGD`. With momentum, each push steps every row."""

    def __init__(
        self, lr: float = 1e-3, momentum: float = 0.0, *, nesterov: bool = False, **options: Param
    ) -> None:
        super().__init__("sgd", lr=lr, momentum=momentum, nesterov=nesterov, **options)


class Adagrad(Optimizer):
    """As `torch.optim.Adagrad`."""

    def __init__(
        self,
        lr: float = 0.01,
        *,
        eps: float = 1e-10,
        initial_accumulator: float = 0.0,
        **options: Param,
    ) -> None:
        super().__init__(
            "adagrad", lr=lr, eps=eps, initial_accumulator=initial_accumulator, **options
        )


class RowWiseAdagrad(Optimizer):
    """Adagrad with one accumulator a row, which nearly halves a table's memory."""

    def __init__(
        self,
        lr: float = 0.01,
        *,
        eps: float = 1e-10,
        initial_accumulator: float = 0.0,
        **options: Param,
    ) -> None:
        super().__init__(
            "row_wise_adagrad", lr=lr, eps=eps, initial_accumulator=initial_accumulator, **options
        )


class _Moments(Optimizer):
    _rule: ClassVar[str]

    def __init__(
        self,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        **options: Param,
    ) -> None:
        if not isinstance(betas, Sequence) or len(betas) != 2:
            raise InvalidArgumentError(f"`betas` must be a pair of numbers, not {betas!r}")
        options = {"beta1": betas[0], "beta2": betas[1], **options}
        super().__init__(self._rule, lr=lr, eps=eps, **options)


class Adam(_Moments):
    """As `torch.optim.Adam`. Each push steps every row: for large tables, see `LazyAdam`."""

    _rule = "adam"


class LazyAdam(_Moments):
    """Adam on pushed rows only, as `torch.optim.SparseAdam`."""

    _rule = "lazy_adam"


class AdamW(_Moments):
    """As `torch.optim.AdamW`, with `weight_decay` 0.01 by default. Each push steps every row."""

    _rule = "adamw"


class Ftrl(Optimizer):
    """FTRL-Proximal. It also takes `beta`, `lr_power`, `initial_accumulator` and `keep_weights`."""

    def __init__(
        self, lr: float = 1e-3, l1: float = 0.0, l2: float = 0.0, **options: Param
    ) -> None:
        super().__init__("ftrl", lr=lr, l1=l1, l2=l2, **options)


class RMSprop(Optimizer):
    """As `torch.optim.RMSprop`, with its `momentum` and `centered`. Each push steps every row."""

    def __init__(
        self, lr: float = 0.01, alpha: float = 0.99, eps: float = 1e-8, **options: Param
    ) -> None:
        super().__init__("rmsprop", lr=lr, alpha=alpha, eps=eps, **options)


class Adadelta(Optimizer):
    """As `torch.optim.Adadelta`. Each push steps every row."""

    def __init__(
        self, lr: float = 1.0, rho: float = 0.9, eps: float = 1e-6, **options: Param
    ) -> None:
        super().__init__("adadelta", lr=lr, rho=rho, eps=eps, **options)


class Signum(Optimizer):
    """Steps by the sign of the momentum. Each push steps every row."""

    def __init__(self, lr: float = 0.01, momentum: float = 0.9, **options: Param) -> None:
        super().__init__("signum", lr=lr, momentum=momentum, **options)


class Replace(Optimizer):
    """No learning: a pushed row becomes its gradient."""

    def __init__(self, **options: Param) -> None:
        super().__init__("replace", **options)


class Schedule(_Setting):
    """A multiplier for the learning rate, by global step; see `Client.set_schedule`.

    Every schedule takes `warmup`, a number of steps before it in which the multiplier rises from
    `warmup_from`. `Schedule(name, **params)` asks for any schedule that the servers know.

    >>> Schedule.cosine(10_000, end=0.1, warmup=500).name
    'cosine'
    """

    _family = "Schedule"

    @staticmethod
    def constant(**options: Param) -> "Schedule":
        """Always 1, after the warm-up."""
        return Schedule("constant", **options)

    @staticmethod
    def exponential(gamma: float, **options: Param) -> "Schedule":
        """`gamma ** (step / interval)`. `staircase=True` rounds the quotient down."""
        return Schedule("exponential", gamma=gamma, **options)

    @staticmethod
    def natural_exp(gamma: float, **options: Param) -> "Schedule":
        """`exp(-gamma * step / interval)`, also with `staircase`."""
        return Schedule("natural_exp", gamma=gamma, **options)

    @staticmethod
    def inverse_time(gamma: float, **options: Param) -> "Schedule":
        """`1 / (1 + gamma * step / interval)`, also with `staircase`."""
        return Schedule("inverse_time", gamma=gamma, **options)

    @staticmethod
    def noam(d_model: int, warmup_steps: int, **options: Param) -> "Schedule":
        """`min(step ** -0.5, step * warmup_steps ** -1.5) / sqrt(d_model)`."""
        return Schedule("noam", d_model=d_model, warmup_steps=warmup_steps, **options)

    @staticmethod
    def piecewise(
        boundaries: Sequence[int], values: Sequence[float], **options: Param
    ) -> "Schedule":
        """`values[i]` before `boundaries[i]`, and the last value from the last boundary on."""
        return Schedule("piecewise", boundaries=boundaries, values=values, **options)

    @staticmethod
    def polynomial(
        steps: int, end: float = 0.0, power: float = 1.0, **options: Param
    ) -> "Schedule":
        """From 1 to `end` along `(1 - step / steps) ** power`. It takes `cycle`."""
        return Schedule("polynomial", steps=steps, end=end, power=power, **options)

    @staticmethod
    def cosine(steps: int, end: float = 0.0, **options: Param) -> "Schedule":
        """From 1 to `end` along half a cosine. It takes `cycle`."""
        return Schedule("cosine", steps=steps, end=end, **options)


class Initializer(_Setting):
    """The value of a row that was never written: a function of the seed and the key alone.

    Without a `seed`, a table derives one from its name. Two tables with one seed start with the
    same rows.
    """

    _family = "Initializer"


class Zeros(Initializer):
    """All zeros, the default."""

    def __init__(self) -> None:
        super().__init__("zeros")


class Constant(Initializer):
    """`value` in every column."""

    def __init__(self, value: float) -> None:
        super().__init__("constant", value=value)


class Uniform(Initializer):
    """Uniform between `low` and `high`."""

    def __init__(self, low: float = 0.0, high: float = 1.0, seed: int | None = None) -> None:
        super().__init__("uniform", low=low, high=high, seed=seed)


class Normal(Initializer):
    """Normal. The defaults are those of `torch.nn.Embedding`."""

    def __init__(self, mean: float = 0.0, std: float = 1.0, seed: int | None = None) -> None:
        super().__init__("normal", mean=mean, std=std, seed=seed)
