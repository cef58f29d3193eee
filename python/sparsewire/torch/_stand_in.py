"""Tensors that stand for a matrix which is not in this process.

A stand-in is an empty tensor to PyTorch's C++ code, such as DistributedDataParallel's. In Python
it has the matrix's shape. An operation on it fetches the rows, runs on the copy, and stores what
it has changed there.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Protocol, TypeVar

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ..errors import InvalidArgumentError
from ._backing import Backing
from ._eager import never_compiled
from ._transfer import Integers

Handler = Callable[..., Any]
_Self = TypeVar("_Self", bound="StandIn")

# What the empty tensor answers as the matrix would.
_SAME = {
    "layout", "requires_grad", "is_leaf", "grad_fn", "retains_grad", "is_cpu", "is_cuda",
    "is_meta", "is_mps", "is_xpu", "is_xla", "is_sparse", "is_sparse_csr", "is_quantized",
    "is_mkldnn", "is_nested", "is_complex", "is_inference", "is_floating_point", "is_contiguous",
    "is_conj", "is_neg", "is_signed", "is_pinned", "is_shared", "element_size", "itemsize",
    "get_device", "__hash__", "__dir__", "_version", "_base", "_is_view", "_cdata",
    "_backward_hooks", "output_nr", "_post_accumulate_grad_hooks", "name", "names", "grad_dtype",
    "storage_offset", "_has_compatible_shallow_copy_type",
}  # fmt: skip
# These give out memory, which has to outlast the call.
_MEMORY = ("data_ptr", "untyped_storage", "storage")
# How constructors such as `torch.tensor` read their argument, without `__torch_function__`.
_CONSTRUCTING = ("detach", "alias", "clone", "_to_copy")
_LIKE = {
    "empty_like": torch.empty,
    "zeros_like": torch.zeros,
    "ones_like": torch.ones,
    "full_like": torch.full,
}
# Beyond this many values, `full_like` repeats one number. Adagrad's constructor calls it.
_MAX_FULL_VALUES = 1 << 20
# What averages of models are made with.
_AVERAGING = ("add", "sub", "mul", "div", "lerp", "copy_")
# These take a row's position for its key.
_BY_POSITION = ("embedding", "index", "gather", "scatter", "take", "select", "narrow", "linear")

is_tracing: Callable[[], bool] = torch.jit.is_tracing  # type: ignore[attr-defined]


@contextmanager
def plainly() -> Iterator[None]:
    """Inside this, a stand-in is the empty tensor."""
    with torch._C.DisableTorchFunctionSubclass(), torch._C._DisableTorchDispatch():
        yield


def name_of(func: Any) -> str:
    """The name of a function or method; of a property, with "=" if it is being set."""
    name: str = getattr(func, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        prop = func.__self__
        own = getattr(prop, "__name__", None) or prop.fget.__name__
        return own if name == "__get__" else f"{own}="
    return name


class Source(Protocol):
    """A matrix that is kept elsewhere."""

    def _fetch(self, keys: Integers) -> torch.Tensor: ...

    def _store(self, copy: "Copy", operation: str) -> None: ...

    def _age(self) -> object:
        """A value that changes with the matrix."""


class Copy:
    """Some rows of such a matrix, in an ordinary tensor."""

    def __init__(self, source: Source, keys: Integers, whole: bool) -> None:
        self.source, self.keys, self.whole = source, keys, whole
        if is_tracing():
            raise InvalidArgumentError(
                "a trace would keep the values that a table's weight has now: call the module to "
                "read rows, or trace a plain model from sw.torch.to_torch()"
            )
        # An inference tensor would not count its changes.
        wants_grad = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(wants_grad):
            self.tensor = source._fetch(keys)
        self._version, self._age = self.tensor._version, source._age()

    def refresh(self) -> None:
        if self._age != self.source._age():
            with torch.no_grad():
                self.tensor.data.copy_(self.source._fetch(self.keys))
            self._age = self.source._age()

    def store(self, operation: str) -> None:
        if self.tensor._version != self._version:
            self._version = self.tensor._version
            if self.tensor.requires_grad and torch.is_grad_enabled():
                raise RuntimeError(
                    "the weight is a leaf Variable that requires grad: change it in place only "
                    "under torch.no_grad()"
                )
            self.source._store(self, operation)
            self._age = self.source._age()


class GoesFirst(torch.Tensor):
    """A tensor that gets to handle an operation before the stand-ins in it do."""


class StandIn(torch.Tensor):
    """The base of a table's weight and of its gradient."""

    backing: Backing
    # Functions by name that a subclass does in its own way. One may return NotImplemented.
    _handlers: ClassVar[dict[str, Handler]] = {}

    _memory: Copy | None = None

    @classmethod
    def _make(cls: type[_Self], backing: Backing, requires_grad: bool = False) -> _Self:
        with torch.inference_mode(False), plainly():
            empty = torch.empty(0, device=backing.device, dtype=backing.dtype)
            stand_in = torch.Tensor._make_subclass(cls, empty, requires_grad)
        stand_in.backing = backing
        return stand_in

    def _count(self) -> int:
        """The matrix's rows."""
        raise NotImplementedError

    def _keys(self) -> Integers:
        """The key of each row."""
        raise NotImplementedError

    def _fetch(self, keys: Integers) -> torch.Tensor:
        raise NotImplementedError

    def _store(self, copy: Copy, operation: str) -> None:
        raise NotImplementedError

    def _age(self) -> object:
        raise NotImplementedError

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return torch.Size((self._count(), self.backing.dim))

    # As properties, these two can be read by `torch.compile`.
    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.backing.device

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.backing.dtype

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return 2

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self.numel() * self.element_size()

    def size(self, dim: int | None = None) -> Any:
        if dim in (1, -1):
            return self.backing.dim
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return 2

    def numel(self) -> int:
        return self._count() * self.backing.dim

    def __len__(self) -> int:
        return self._count()

    ndimension, nelement = dim, numel

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{type(self).__name__} of {self.backing}, dim {self.backing.dim}>"

    def __format__(self, _spec: str) -> str:
        return repr(self)

    @classmethod
    @never_compiled
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if name in _SAME or getattr(func, "namespace", None) == "sparsewire":
            with plainly():
                return func(*args, **kwargs)
        if name.startswith("new_") and isinstance(args[0], StandIn):
            like = torch.empty(0, device=args[0].device, dtype=args[0].dtype)
            return func(like, *args[1:], **kwargs)
        if name in _MEMORY:
            args[0]._memory = args[0]._memory or _whole(args[0], name)
            args[0]._memory.refresh()
            return func(args[0]._memory.tensor)
        if any(issubclass(it, GoesFirst) for it in types):
            return NotImplemented
        if name.startswith("_foreach_"):
            return _one_by_one(func, args, kwargs)
        if name in cls._handlers:
            result = cls._handlers[name](func, *args, **kwargs)
            if result is not NotImplemented:
                return result
        if getattr(func, "__module__", None) == "torch.nn.init":
            with torch.no_grad():
                return run_on_copies(func, args, kwargs)
        if name in _LIKE and args and isinstance(args[0], StandIn):
            return _like(name, *args, **kwargs)
        if name in ("__getitem__", "__setitem__") and isinstance(args[0], StandIn):
            args = (*_narrow(args[0], args[1]), *args[2:])
        return run_on_copies(func, args, kwargs)

    @classmethod
    @never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """Catches what C++ code does with a stand-in."""
        stand_ins = [it for it in tree_leaves((args, kwargs)) if isinstance(it, StandIn)]
        name = func.overloadpacket.__name__
        if name in _CONSTRUCTING:
            with torch.no_grad():
                return func(_whole(args[0], name).tensor, *args[1:], **kwargs or {})
        # A tracer tells the uses of a shared parameter apart by such views.
        is_harmless = func.namespace == "sparsewire" or (name == "view" and args[1] == [0])
        if is_harmless or all(it.backing.is_ddp_parameter for it in stand_ins):
            with plainly():
                return func(*args, **kwargs or {})
        raise InvalidArgumentError(
            f"compiled code calls `{func}` on {stand_ins[0].backing}, whose rows are on the "
            "servers: give it a clone(), or call the module"
        )


class View(torch.Tensor):
    """A view of a `Copy`, such as `weight.data[3]`. It follows the matrix, and writes to it."""

    _plain: torch.Tensor
    _copy: Copy

    @staticmethod
    def of(tensor: torch.Tensor, copy: Copy) -> "View":
        view = tensor.as_subclass(View)
        view._plain, view._copy = tensor, copy
        return view

    @classmethod
    @never_compiled
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if any(issubclass(it, StandIn | GoesFirst) for it in types):
            return NotImplemented
        # What `data` gives would not count its changes with the copy's.
        func = torch.Tensor.detach if name_of(func) == "data" else func
        return run_on_copies(func, args, kwargs or {})

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)


def run_on_copies(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name = name_of(func)
    copies: dict[int, Copy] = {}
    originals: dict[int, torch.Tensor] = {}

    def fetch(value: torch.Tensor) -> torch.Tensor:
        if isinstance(value, View):
            value._copy.refresh()
            copies[id(value._copy)], plain = value._copy, value._plain
        elif isinstance(value, StandIn):
            if id(value) not in copies:
                copies[id(value)] = _whole(value, name)
            plain = copies[id(value)].tensor
        else:
            return value
        originals[id(plain)] = value
        return plain

    def restore(value: torch.Tensor) -> torch.Tensor:
        if id(value) in originals:
            return originals[id(value)]
        if type(value) is torch.Tensor:
            for copy in copies.values():
                if torch._C._is_alias_of(value, copy.tensor):  # type: ignore[attr-defined]
                    return View.of(value, copy)
        return value

    args, kwargs = tree_map_only(torch.Tensor, fetch, (tuple(args), kwargs))
    if not copies:
        with plainly():
            return func(*args, **kwargs)
    result = func(*args, **kwargs)
    for copy in copies.values():
        copy.store(name)
    if isinstance(result, np.ndarray):
        # Nothing would tell the table of a change to it.
        result.flags.writeable = False
    if isinstance(result, torch.Size):
        return result
    return tree_map_only(torch.Tensor, restore, result)


def _whole(source: StandIn, operation: str) -> Copy:
    backing = source.backing
    if any(word in operation for word in _AVERAGING):
        backing.align()
    backing.check_size(
        f"`{operation}`",
        "Look keys up through the module, and give the table an initializer such as sw.Normal",
        source._count(),
    )
    keys = source._keys()
    by_position = any(word in operation for word in _BY_POSITION)
    if by_position and backing.rows is None and not np.array_equal(keys, np.arange(len(keys) or 1)):
        raise InvalidArgumentError(
            f"`{operation}` takes rows by position, but {backing} is sparse: call the module "
            "with the keys, or use weight[keys]"
        )
    return Copy(source, keys, whole=True)


def _narrow(source: StandIn, index: Any) -> tuple[torch.Tensor, Any]:
    """Only the rows that `index` names, and the index that then picks the same values."""
    first, *rest = index if isinstance(index, tuple) and index else (index,)
    rows = source.backing.rows
    places: Any
    if isinstance(first, slice) and rows is not None:
        keys, places = np.arange(*first.indices(rows)), slice(None)
    elif isinstance(first, slice) and first != slice(None):
        raise InvalidArgumentError(f"{source.backing} is sparse: use weight[keys], not a slice")
    elif isinstance(first, int | np.integer | list | np.ndarray | torch.Tensor):
        wanted = first.numpy(force=True) if isinstance(first, torch.Tensor) else np.asarray(first)
        if wanted.dtype.kind not in "iu" or wanted.dtype == np.uint8:
            return source, index
        wanted = wanted.astype(np.int64)
        if rows is not None:
            if wanted.size and not -rows <= wanted.min() <= wanted.max() < rows:
                raise IndexError(f"an index is outside the {rows} rows of {source.backing}")
            wanted = wanted % rows
        keys, inverse = np.unique(wanted, return_inverse=True)
        places = torch.from_numpy(inverse.reshape(wanted.shape)) if wanted.ndim else 0
    else:
        return source, index
    copy = Copy(source, keys, whole=False)
    return View.of(copy.tensor, copy), (places, *rest)


def _like(name: str, source: StandIn, *args: Any, **options: Any) -> torch.Tensor:
    options.pop("memory_format", None)
    options["dtype"] = options.get("dtype") or source.dtype
    options["device"] = options.get("device") or source.device
    make: Any = _LIKE[name]
    shape = source.shape
    if name == "full_like" and shape.numel() > _MAX_FULL_VALUES:
        return torch.full((), *args, **options).expand(shape)
    source.backing.check_size(f"`{name}`", "Leave the table's weight out of this", shape[0])
    result: torch.Tensor = make(shape, *args, **options)
    return result


def _one_by_one(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A function of lists of tensors, as one method call for each place in them."""
    method, results = name_of(func).removeprefix("_foreach_"), []
    for place, tensor in enumerate(args[0]):
        rest = [it[place] if isinstance(it, list | tuple) else it for it in args[1:]]
        if method.startswith(("addcmul", "addcdiv")) and len(rest) == 3:
            results.append(getattr(tensor, method)(*rest[:2], value=rest[2]))
        else:
            results.append(getattr(tensor, method)(*rest, **kwargs))
    return args[0] if method.endswith("_") else results
