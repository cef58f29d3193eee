"""TorchRec's collections. This is imported only by programs that have imported TorchRec."""

import functools
from typing import Any

from torch import nn
from torchrec import EmbeddingCollection, KeyedJaggedTensor, KeyedTensor
from torchrec.modules import embedding_modules as theirs

from ..errors import InvalidArgumentError
from ..optim import Initializer, Normal, Uniform
from ._modules import EmbeddingBag
from ._pulling import PullingModule, Use
from ._table_module import TableModule
from ._transfer import CPU


class EmbeddingBagCollection(theirs.EmbeddingBagCollection, PullingModule):  # type: ignore[misc]
    """TorchRec's, with all its features read in one round trip."""

    embedding_bags: Any
    _feature_names: list[list[str]]

    def _uses(self, features: KeyedJaggedTensor) -> list[Use]:
        by_name, uses = features.to_dict(), []
        for bag, names in zip(self.embedding_bags.values(), self._feature_names, strict=True):
            for feature in map(by_name.__getitem__, names):
                weights = feature.weights() if self._is_weighted else None
                uses.append(bag._use(feature.values(), feature.offsets(), weights))
        return uses

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        bags = self.embedding_bags.values()
        if not isinstance(features, KeyedJaggedTensor) or not all(map(_is_only_a_table, bags)):
            return super().forward(features)
        inverse = theirs.reorder_inverse_indices(
            features.inverse_indices_or_none(), [it for some in self._feature_names for it in some]
        )
        pooled = [it.float() for it in self._pull(self._uses(features))]
        return KeyedTensor(
            keys=self._embedding_names,
            values=theirs.process_pooled_embeddings(pooled, inverse),
            length_per_key=self._lengths_per_embedding,
        )

    def prefetch(self, features: KeyedJaggedTensor) -> None:
        """See `Embedding.prefetch`."""
        self._start(self._uses(features))


def _is_only_a_table(bag: nn.Module) -> bool:
    """Whether nothing is lost if the module itself is not called."""
    hooks = bag._forward_hooks, bag._forward_pre_hooks, bag._backward_hooks, bag._backward_pre_hooks
    return type(bag) is EmbeddingBag and not any(hooks)


def _members(module: nn.Module) -> Any:
    if isinstance(module, theirs.EmbeddingBagCollection):
        return module.embedding_bags
    return module.embeddings if isinstance(module, EmbeddingCollection) else None


def adopt_collections(model: nn.Module) -> None:
    """Follows a conversion of the collections' members."""
    for module in model.modules():
        members = _members(module)
        if not members or not all(isinstance(it, TableModule) for it in members.values()):
            continue
        if str(module._device) == "meta":
            module._device = CPU  # type: ignore[assignment]
        if type(module) is theirs.EmbeddingBagCollection:
            module.__class__ = EmbeddingBagCollection
            vars(module).update({**vars(PullingModule()), **vars(module)})


def restore_collections(model: nn.Module) -> None:
    """Undoes `adopt_collections`."""
    for module in model.modules():
        if isinstance(module, EmbeddingBagCollection):
            del module._prefetched
            module.__class__ = theirs.EmbeddingBagCollection


def initializer_of(model: nn.Module, path: str) -> Initializer | None:
    """What TorchRec would start the module at `path` with, if it is a collection's member."""
    *parents, name = path.split(".")
    owner: Any = model.get_submodule(".".join(parents[:-1]))
    if not parents or _members(owner) is not model.get_submodule(".".join(parents)):
        return None
    is_pooled = isinstance(owner, theirs.EmbeddingBagCollection)
    configs = owner.embedding_bag_configs() if is_pooled else owner.embedding_configs()
    function = next(config for config in configs if config.name == name).init_fn
    call = function if isinstance(function, functools.partial) else functools.partial(function)
    if call.func is nn.init.uniform_ and not call.args:
        return Uniform(call.keywords.get("a", 0.0), call.keywords.get("b", 1.0))
    if call.func is nn.init.normal_ and not call.args:
        return Normal(call.keywords.get("mean", 0.0), call.keywords.get("std", 1.0))
    raise InvalidArgumentError(
        f"the servers cannot run the init_fn of {path!r}: pass init=, such as sw.Normal(std=0.01)"
    )
