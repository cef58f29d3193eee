"""Lookups as `torch.library` operators, which `torch.compile` and `torch.jit.trace` can record.

Eager code does the same work without them, since an operator costs more than a small pull.
"""

import itertools
import secrets
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from ..errors import InvalidArgumentError
from . import _lookup, _transfer
from ._lookup import Lookup
from ._stand_in import is_tracing, plainly
from ._transfer import CPU

if TYPE_CHECKING:
    from ._pulling import Use
    from ._table_module import TableModule
    from ._weight import Weight

# By handle. Handles are random, so that a saved trace finds no other module in another process.
_modules: "weakref.WeakValueDictionary[int, TableModule]" = weakref.WeakValueDictionary()
# A compiler merges calls with equal arguments, which would lose a gradient. So each gets a number.
_call_numbers = itertools.count()
# A lookup's form: 0 for keys, else the number of a pooled lookup's inputs, and whether the offsets
# have a last one.
_ROWS, _LAST_OFFSET = 0, 4


def is_recorded() -> bool:
    """Whether a compiler, a tracer or a dispatch mode watches, and has to see an operator."""
    return torch.compiler.is_compiling() or is_tracing() or torch._C._len_torch_dispatch_stack() > 0


def plan(uses: Sequence["Use"], renormalize: bool = True) -> list[Lookup]:
    """What to pull for `uses`."""
    devices = [it.device if isinstance(it := use.inputs[0], torch.Tensor) else CPU for use in uses]
    inputs = [use.inputs for use in uses]
    if any(map(_transfer.is_remote, devices)):
        flat = iter(_transfer.integers_on_host([value for some in inputs for value in some]))
        inputs = [tuple(itertools.islice(flat, len(some))) for some in inputs]
    lookups = []
    for use, device, values in zip(uses, devices, inputs, strict=True):
        module = use.module
        lookups.append((module._plan_bags if use.is_pooled else module._plan_rows)(device, *values))
        if module._backing.lent is not None:
            module._backing.recall()
        if module.max_norm is not None and renormalize and not module._backing.read_only:
            module._renormalize(values[0])
    return lookups


def cannot_stand_alone(what: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{what} cannot reach a table on the servers. Make it from a plain model: "
        "sw.torch.to_torch(model) gives one, with a copy of the rows"
    )


def register(module: "TableModule") -> torch.Tensor:
    """A handle to `module`. As a tensor, it does not make a compiler compile for each module."""
    handle = secrets.randbits(63)
    _modules[handle] = module
    with torch.inference_mode(False):
        return torch.tensor(handle, device=CPU)


class _Commit(torch.autograd.Function):
    """A compiled backward pass computes every gradient, whichever were asked for. So its gradients
    are set aside, and count only if autograd then comes to this node."""

    @staticmethod
    def forward(ctx: Any, weight: "Weight") -> torch.Tensor:
        ctx.backing = weakref.ref(weight.backing)
        return torch.zeros(1, device=weight.backing.device, dtype=weight.backing.dtype)

    @staticmethod
    def backward(ctx: Any, _grad: torch.Tensor) -> None:
        backing = ctx.backing()
        if backing is not None and not backing.has_hooks:
            backing.gradient.absorb(backing.gradient.take_aside(_lookup.this_backward()))


def anchor_for(weight: "Weight") -> torch.Tensor:
    """An ordinary tensor that depends on `weight`, for a compiler to see in its place."""
    with torch.inference_mode(False), torch.enable_grad(), plainly():
        weight.requires_grad_(True)
        anchor: torch.Tensor = _Commit.apply(weight)
        weight.requires_grad_(weight.backing.trainable)
    return anchor


def look_up(uses: Sequence["Use"]) -> list[torch.Tensor]:
    """The results of `uses`, through the operator."""
    is_traced = is_tracing()
    anchors, handles, inputs, forms, dims = [], [], [], [], []
    for use in uses:
        module, is_pooled, values = use.module, use.is_pooled, use.inputs
        if is_traced:
            # A trace holds the weight, and may outlive the model.
            module._backing.traced.append(module)
        anchors.append(module.weight if is_traced else module._anchor)
        handles.append(module._handle)
        tensors = [value for value in values if value is not None]
        inputs += tensors
        has_last = is_pooled and values[0].dim() == 1 and module.include_last_offset
        forms.append((len(tensors) if is_pooled else _ROWS) + _LAST_OFFSET * has_last)
        dims.append(module.embedding_dim)
    if is_traced:
        results: list[torch.Tensor] = _look_up(anchors, handles, inputs, forms, dims, False)
        return results
    trainable = [use.module._backing.trainable for use in uses]
    anchors = [it if learns else it.detach() for it, learns in zip(anchors, trainable, strict=True)]
    results = _look_up(anchors, handles, inputs, forms, dims, True)
    return [it if learns else it.detach() for it, learns in zip(results, trainable, strict=True)]


def _inputs_of(inputs: list[torch.Tensor], forms: list[int]) -> list[list[torch.Tensor]]:
    rest = iter(inputs)
    return [list(itertools.islice(rest, max(1, form % _LAST_OFFSET))) for form in forms]


def _uses(handles: list[torch.Tensor], inputs: list[torch.Tensor], forms: list[int]) -> list[Any]:
    from ._pulling import Use

    uses = []
    for handle, values, form in zip(handles, _inputs_of(inputs, forms), forms, strict=True):
        module = _modules.get(int(handle))
        if module is None:
            raise cannot_stand_alone("a trace from another process")
        # Keys with two axes have no offsets.
        gap = [None] * (form != _ROWS and values[0].dim() == 2 and len(values) == 2)
        uses.append(Use(module, form != _ROWS, (values[0], *gap, *values[1:])))
    return uses


@torch.library.custom_op("sparsewire::look_up", mutates_args=())
def _look_up(
    anchors: list[torch.Tensor],
    handles: list[torch.Tensor],
    inputs: list[torch.Tensor],
    forms: list[int],
    dims: list[int],
    sets_aside: bool,
) -> list[torch.Tensor]:
    # The results of an operator may not share memory.
    return [
        it.clone() if len(forms) > 1 else it
        for it in _lookup.pull(plan(_uses(handles, inputs, forms)))
    ]


@_look_up.register_fake
def _(
    anchors: list[torch.Tensor],
    handles: list[torch.Tensor],
    inputs: list[torch.Tensor],
    forms: list[int],
    dims: list[int],
    sets_aside: bool,
) -> list[torch.Tensor]:
    # PyTorch 2.6 cannot tell.
    if getattr(torch.compiler, "is_exporting", bool)():
        raise cannot_stand_alone("an exported program")
    results = []
    for anchor, values, form, dim in zip(
        anchors, _inputs_of(inputs, forms), forms, dims, strict=True
    ):
        shape: Sequence[int] = values[0].shape
        if form != _ROWS:
            bags = values[0] if values[0].dim() == 2 else values[-1 if len(values) == 1 else 1]
            shape = (bags.shape[0] - form // _LAST_OFFSET,)
        device = values[0].device if anchor.device == CPU else anchor.device
        results.append(anchor.new_empty((*shape, dim), device=device))
    return results


@torch.library.custom_op("sparsewire::accumulate", mutates_args=())
def _accumulate(
    grads: list[torch.Tensor],
    anchors: list[torch.Tensor],
    handles: list[torch.Tensor],
    inputs: list[torch.Tensor],
    forms: list[int],
    sets_aside: bool,
    call_number: int,
) -> list[torch.Tensor]:
    """Adds to the tables' gradients. Its results are the anchors', which keep it in a graph."""
    lookups = plan(_uses(handles, inputs, forms), renormalize=False)
    _lookup.accumulate(lookups, grads, sets_aside)
    # A trace's anchors are the weights themselves, which are empty.
    return [anchor.new_zeros(1 if sets_aside else 0) for anchor in anchors]


@_accumulate.register_fake
def _(grads: list[torch.Tensor], anchors: list[torch.Tensor], *_rest: Any) -> list[torch.Tensor]:
    return [anchor.new_empty(1) for anchor in anchors]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
    anchors, handles, tensors, ctx.forms, _, ctx.sets_aside = inputs
    ctx.set_materialize_grads(False)
    ctx.learns = [anchor.requires_grad for anchor in anchors]
    ctx.save_for_backward(*anchors, *handles, *tensors)


def _backward(ctx: Any, grads: list[torch.Tensor | None]) -> tuple[Any, ...]:
    count, saved = len(grads), list(ctx.saved_tensors)
    anchors, handles, inputs = saved[:count], saved[count : 2 * count], saved[2 * count :]
    used = [at for at, grad in enumerate(grads) if grad is not None and ctx.learns[at]]
    results: dict[int, torch.Tensor] = {}
    if used:
        values = _inputs_of(inputs, ctx.forms)
        zeros = _accumulate(
            *([some[at] for at in used] for some in (grads, anchors, handles)),
            [value for at in used for value in values[at]],
            [ctx.forms[at] for at in used],
            ctx.sets_aside,
            next(_call_numbers),
        )
        results = dict(zip(used, zeros, strict=True))
    for_anchors = [results.get(at) for at in range(count)]
    return for_anchors, [None] * count, [None] * len(inputs), None, None, None


_look_up.register_autograd(_backward, setup_context=_save)
