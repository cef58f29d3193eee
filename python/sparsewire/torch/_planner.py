"""Loads sparse tables from `torch.distributed.checkpoint`. Importing that is slow."""

from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import TensorStorageMetadata


class LoadPlanner(DefaultLoadPlanner):
    """For `torch.distributed.checkpoint.load`, which fills a state dict's tensors in place.

    This first gives those of each sparse table as many rows as were saved.
    """

    def set_up_planner(self, *args: Any, **kwargs: Any) -> None:
        super().set_up_planner(*args, **kwargs)
        saved = {} if self.metadata is None else self.metadata.state_dict_metadata
        for name, tensor in self.state_dict.items():
            entry, keys = saved.get(name), name.removesuffix(name.rpartition(".")[2]) + "keys"
            is_tensor = isinstance(entry, TensorStorageMetadata) and type(tensor) is torch.Tensor
            if is_tensor and keys in self.state_dict and tensor.dim():
                assert isinstance(entry, TensorStorageMetadata)
                if entry.size[:1] != tensor.shape[:1] and entry.size[1:] == tensor.shape[1:]:
                    tensor.set_(tensor.new_empty(entry.size))
