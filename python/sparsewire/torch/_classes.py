"""Changes a module's class in place, so that its hooks, its attributes and all references stay."""

import functools
from typing import Any

from torch import nn


@functools.cache
def _mixed(own: type, base: type) -> type:
    """A user's subclass of an embedding, whose `super()` reaches `base`."""

    def reduce(module: Any, _protocol: int) -> tuple[Any, ...]:
        # A class that is made at run time cannot be pickled by name.
        return new_mixed, (own, base), module.__getstate__()

    namespace = {"__reduce_ex__": reduce, "__module__": own.__module__, "_own_class": own}
    return type(own.__name__, (own, base), namespace)


def new_mixed(own: type, base: type) -> object:
    """Pickled models name this function."""
    return object.__new__(_mixed(own, base))


def class_on(own: Any, base: Any) -> Any:
    """The class that adds to `base` whatever `own` adds to PyTorch's embedding."""
    if issubclass(base, own):
        return base
    return own if issubclass(own, base) else _mixed(own, base)


def own_class(module: nn.Module) -> type[nn.Module] | None:
    """The user's class that `class_on` has mixed into the module's."""
    return getattr(type(module), "_own_class", None)
