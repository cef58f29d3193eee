"""Moves a model's embeddings to the servers."""

import contextlib
import math
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, Literal, TypeVar, cast

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .._native import Client, Table
from ..errors import (
    ArgumentTypeError,
    ConflictError,
    Error,
    InvalidArgumentError,
    NotFoundError,
    RefusedError,
)
from ..optim import Initializer, Normal, Optimizer
from ..saved import Checkpoint
from ._classes import class_on
from ._modules import Embedding, EmbeddingBag
from ._ranks import Ranks, group_size
from ._table_module import TableModule
from ._workers import has_peers

_Model = TypeVar("_Model", bound=nn.Module)
_Source = nn.Embedding | nn.EmbeddingBag
Patterns = str | Iterable[str]
# Values that go to the servers in one request.
_PIECE_VALUES = 1 << 20
_TYPES = ("dtype", "grad_dtype")


@dataclass(eq=False)
class _Plan:
    """One weight, and the table that it is to become."""

    weight: nn.Parameter
    # The modules that have it, by path. The first names the table.
    modules: dict[str, _Source] = field(default_factory=dict)
    name: str = ""
    optimizer: Optimizer | None = None
    init: Initializer | None = None
    is_sparse: bool = False
    # How its rows are stored, and which of them are kept.
    storage: dict[str, Any] = field(default_factory=dict)

    def create(self, client: Client, mode: Literal["async", "sync"]) -> Table:
        (rows, dim), options = self.weight.shape, {"mode": mode, **self.storage}
        if self.is_sparse:
            return client.sparse_table(self.name, dim, self.optimizer, self.init, **options)
        return client.bounded_table(self.name, rows, dim, self.optimizer, self.init, **options)

    def fill(self, table: Table) -> None:
        rows, dim = self.weight.shape
        step = max(1, _PIECE_VALUES // dim)
        for start in range(0, 0 if self.weight.is_meta else rows, step):
            piece = self.weight.detach()[start : start + step]
            table.assign(np.arange(start, start + len(piece)), piece)


def convert(
    model: _Model,
    client: Client | Checkpoint,
    optimizer: Optimizer | None = None,
    *,
    include: Patterns = "*",
    exclude: Patterns = (),
    sparse: bool | Patterns = False,
    optimizers: Mapping[str, Optimizer] | None = None,
    init: Initializer | None = None,
    mode: Literal["async", "sync"] | None = None,
    prefix: str = "",
    existing: Literal["error", "keep", "replace"] = "error",
    persistent: bool = True,
    dtype: str | torch.dtype | None = None,
    grad_dtype: str | torch.dtype | None = None,
    max_rows: int | None = None,
    evict: Literal["lru", "lfu"] = "lru",
    ttl: float | None = None,
    zeros_for_missing: bool = False,
) -> _Model:
    """Gives each `nn.Embedding` and `nn.EmbeddingBag` of `model` a table, and returns `model`.

    A table is named `prefix` plus its module's path, and starts with rank 0's values. In a job of
    several workers every rank calls this, and the tables are synchronous and averaged.

    `include`, `exclude`, `sparse` and the keys of `optimizers` are patterns such as "towers.*",
    which pick modules by their own path or a parent's. A `sparse` table takes any int64 key.
    `init` is for its new keys, and for the rows of modules on the `meta` device.

    `dtype` and `grad_dtype` are for all tables, and `max_rows`, `evict` and `ttl` for each sparse
    one, as in `Client.sparse_table`. The modules' outputs keep their type.

    `existing` says what to do about a table that is on the servers already: raise an error, keep
    its rows, or replace it. If this fails, the model is unchanged.

    Without `optimizer`, on a follower, with the read token or on an opened checkpoint, the model
    only reads tables that exist, as they are: its own rows and the options for new tables are
    ignored, and no other rank takes part. `load_dense` then fetches the rest of it.

    With `zeros_for_missing`, a key that has no row reads as zeros.
    """
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if existing not in ("error", "keep", "replace"):
        raise InvalidArgumentError(
            f'existing must be "error", "keep" or "replace", not {existing!r}'
        )
    for rule in [*([] if optimizer is None else [optimizer]), *(optimizers or {}).values()]:
        if not isinstance(rule, Optimizer):
            raise ArgumentTypeError(
                "a table's optimizer must be one of sparsewire's, such as sw.Adagrad(lr=0.05), "
                f"not {type(rule).__module__}.{type(rule).__name__}"
            )
    plans = _plans_for(model, include, exclude)
    sparse_plans = plans if sparse is True else _matching(plans, sparse or (), "sparse")
    for plan in plans:
        plan.name = prefix + next(iter(plan.modules)) or "embedding"
        plan.is_sparse = plan in sparse_plans
    options = {"persistent": persistent, "zeros_for_missing": zeros_for_missing}
    if optimizer is None or isinstance(client, Checkpoint) or client.read_only:
        if existing == "replace":
            raise RefusedError(
                'existing="replace" needs an optimizer, and servers that take writes'
            )
        tables = _tables_to_read(model, client, plans)
        return _adopt_all(model, plans, tables, {**options, "read_only": True})

    eviction = {"max_rows": max_rows, "evict": evict, "ttl": ttl}
    if not sparse_plans and (max_rows, evict, ttl) != (None, "lru", None):
        raise InvalidArgumentError("only sparse tables evict rows. Pass sparse=True, or patterns")
    for pattern, rule in (optimizers or {}).items():
        for plan in _matching(plans, pattern, "optimizers"):
            plan.optimizer = plan.optimizer or rule
    for plan in plans:
        plan.optimizer = plan.optimizer or optimizer
        if plan.optimizer.name == "ftrl":
            plan.optimizer = plan.optimizer.replace(keep_weights=True)
        plan.storage = {"dtype": dtype, "grad_dtype": grad_dtype}
        plan.storage |= eviction if plan.is_sparse else {}
        if plan.is_sparse or plan.weight.is_meta:
            plan.init = init or _default_init(model, plan)
        _check(model, plan)
    return _adopt_all(model, plans, _make_tables(client, plans, mode, existing), options)


def _tables_to_read(
    model: nn.Module, client: Client | Checkpoint, plans: list[_Plan]
) -> list[Table]:
    present, tables = [spec["name"] for spec in client.list_tables()], []
    for plan in plans:
        if plan.name not in present:
            raise NotFoundError(
                f"there is no table {plan.name!r} to read, only {present}. Pass the prefix= and "
                "exclude= that the model was trained with. To create tables, pass an optimizer, "
                "and a client that may write"
            )
        table = cast(Table, client.open_table(plan.name))
        plan.is_sparse |= table.rows is None
        _check(model, plan)
        _check_kept(table, plan, table.mode)
        tables.append(table)
    return tables


def _adopt_all(
    model: _Model, plans: list[_Plan], tables: list[Table], options: dict[str, Any]
) -> _Model:
    for plan, table in zip(plans, tables, strict=True):
        _adopt(model, plan, table, options)
    if "torchrec" in sys.modules:
        from ._torchrec import adopt_collections

        adopt_collections(model)
    return model


def _plans_for(model: nn.Module, include: Patterns, exclude: Patterns) -> list[_Plan]:
    if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        raise InvalidArgumentError("convert the model before DistributedDataParallel wraps it")
    by_weight: dict[int, _Plan] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, _Source) and not isinstance(module, TableModule):
            weight = module._parameters.get("weight")
            # A computed weight is refused later, unless it is left out.
            plan = _Plan(nn.Parameter(torch.empty(0)) if weight is None else weight)
            by_weight.setdefault(id(plan.weight), plan).modules[path] = module
    plans = list(by_weight.values())
    if not plans:
        raise InvalidArgumentError("the model has no nn.Embedding or nn.EmbeddingBag to convert")
    included, excluded = _matching(plans, include, "include"), _matching(plans, exclude, "exclude")
    plans = [plan for plan in plans if plan in included and plan not in excluded]
    if not plans:
        raise InvalidArgumentError("`include` and `exclude` leave no embedding to convert")
    return plans


def _matching(plans: list[_Plan], patterns: Patterns, option: str) -> list[_Plan]:
    """Tied modules go together, so a pattern that picks one picks all."""
    found = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not isinstance(pattern, str):
            raise ArgumentTypeError(f"`{option}` takes paths, not a {type(pattern).__name__}")
        picked = [plan for plan in plans if any(_matches(it, pattern) for it in plan.modules)]
        if not picked:
            paths = [path for plan in plans for path in plan.modules]
            raise InvalidArgumentError(f"`{option}` has {pattern!r}, which matches none of {paths}")
        found += picked
    return found


def _matches(path: str, pattern: str) -> bool:
    return path == pattern or fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}.*")


def _default_init(model: nn.Module, plan: _Plan) -> Initializer:
    if "torchrec" in sys.modules:
        from ._torchrec import initializer_of

        if init := initializer_of(model, next(iter(plan.modules))):
            return init
    return Normal()


def _holders(model: nn.Module, weight: nn.Parameter) -> list[tuple[nn.Module, str]]:
    """Each module that has `weight` as a parameter, with the name that it has there."""
    return [
        (module, name)
        for module in model.modules()
        for name, parameter in module._parameters.items()
        if parameter is weight
    ]


def _check(model: nn.Module, plan: _Plan) -> None:
    path = next(iter(plan.modules))
    problem = None
    if "weight" not in plan.modules[path]._parameters:
        problem = "its weight is computed, as by a parametrization or pruning"
    elif type(plan.weight) is not nn.Parameter:
        problem = f"its weight is a {type(plan.weight).__name__}"
    elif plan.weight.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        problem = f"its weight is {plan.weight.dtype}, and a table holds float32. Call float()"
    elif plan.weight._backward_hooks or plan.weight._post_accumulate_grad_hooks:
        problem = "its weight has hooks. Register them after the call"
    elif not plan.weight.is_meta and len(plan.weight) > (plan.storage.get("max_rows") or math.inf):
        problem = f"max_rows would evict some of its {len(plan.weight)} rows at once"
    elif plan.is_sparse and not all(
        isinstance(module, _Source) for module, _ in _holders(model, plan.weight)
    ):
        problem = "another layer shares its weight, so it cannot be sparse"
    if problem:
        raise InvalidArgumentError(
            f"cannot convert {path!r}: {problem}. To keep it in PyTorch, pass exclude=[{path!r}]"
        )


def _make_tables(
    client: Client, plans: list[_Plan], mode: Literal["async", "sync"] | None, existing: str
) -> list[Table]:
    if mode is None and not has_peers(client) and group_size() > 1:
        raise InvalidArgumentError(
            f"torch.distributed has {group_size()} ranks, and this client is not a worker among as "
            "many, so their gradients cannot be averaged. Call sw.connect() without an address "
            'under a launcher, or give it rank= and workers=; or pass mode="async"'
        )
    chosen = mode or ("sync" if has_peers(client) else "async")

    def create() -> None:
        present = {spec["name"] for spec in client.list_tables()}
        taken = [plan.name for plan in plans if plan.name in present]
        if taken and existing == "error":
            raise ConflictError(
                f"the servers have the tables {taken} already. Pass prefix= to give this model "
                'tables of its own, existing="keep" to go on with their rows, or '
                'existing="replace" to start again from this model\'s. To only read them, leave '
                "out the optimizer"
            )
        made = []
        try:
            for plan in plans:
                if plan.name in present and existing == "keep":
                    _check_kept(client.open_table(plan.name), plan, chosen)
                    continue
                if plan.name in present:
                    client.drop_table(plan.name)
                made.append(plan.create(client, chosen))
                plan.fill(made[-1])
        except BaseException:
            with contextlib.suppress(Error):
                for table in made:
                    client.drop_table(table.name)
            raise

    Ranks(client).on_first(create)
    return [client.open_table(plan.name) for plan in plans]


def _check_kept(table: Table, plan: _Plan, mode: str) -> None:
    rows, dim = plan.weight.shape
    # A lone reader can use a job's synchronous table.
    is_usable = table.mode == mode or not has_peers(table.client)
    if (table.rows, table.dim) != (None if plan.is_sparse else rows, dim) or not is_usable:
        kind = "sparse" if plan.is_sparse else f"bounded, {rows} rows"
        raise ConflictError(f"cannot keep {table!r}: the model needs {kind}, dim {dim}, {mode}")
    if any(value not in (None, "lru") for value in plan.storage.values()):
        has = table.spec["options"]
        wants = {
            **{key: value for key, value in plan.storage.items() if key != "ttl"},
            **{key: str(plan.storage[key] or "float32").removeprefix("torch.") for key in _TYPES},
            "ttl_ms": plan.storage.get("ttl") and math.ceil(plan.storage["ttl"] * 1000),
        }
        if differing := {key: has[key] for key in wants if has[key] != wants[key]}:
            raise ConflictError(f"cannot keep {table!r}: it has {differing}")


def _adopt(model: nn.Module, plan: _Plan, table: Table, shared: dict[str, Any]) -> None:
    """Turns the plan's modules into Sparsewire's, and ties every other holder to their weight."""
    holders = _holders(model, plan.weight)
    for source in dict.fromkeys(plan.modules.values()):
        options: dict[str, Any] = TableModule._imported_options(source, table) | shared
        if plan.weight.is_meta:
            options["device"] = None
        ours: TableModule
        if isinstance(source, nn.EmbeddingBag):
            options.update(mode=source.mode, include_last_offset=source.include_last_offset)
            ours = EmbeddingBag(table, **options)
        else:
            ours = Embedding(table, **options)
        del source.num_embeddings
        source.__class__ = class_on(type(source), type(ours))
        vars(source).update({k: v for k, v in vars(ours).items() if k not in vars(source)})
        source.weight, ours._backing.is_converted = ours.weight, True
        if not plan.weight.is_meta:
            ours._backing.note_written(np.arange(len(plan.weight)))
    for module, name in holders:
        module._parameters[name] = ours.weight
