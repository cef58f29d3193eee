"""Copies between host memory and an accelerator: one for all the tensors of a call."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Floats = NDArray[np.float32]

CPU = torch.device("cpu")


def is_remote(device: torch.device) -> bool:
    """Whether a tensor there has to be copied for the host to read it."""
    return device != CPU


def host_block(values: int, device: torch.device) -> torch.Tensor:
    """Host memory that `device` can copy to and from while the host goes on.

    PyTorch's allocator does not hand pinned memory out again until its copies are done.
    """
    return torch.empty(values, dtype=torch.float32, device=CPU, pin_memory=device.type == "cuda")


def aligned(values: int) -> Floats:
    """Memory that starts on a cache line, so that no row spans more lines than it has to."""
    memory = np.empty(values + 15, np.float32)
    start = -memory.ctypes.data % 64 // 4
    return memory[start : start + values]


def cut(block: Floats, shapes: Sequence[tuple[int, int]]) -> list[Floats]:
    """Consecutive matrices in one block."""
    arrays, start = [], 0
    for rows, dim in shapes:
        end = start + rows * dim
        arrays.append(block[start:end].reshape(rows, dim))
        start = end
    return arrays


def upload(
    block: torch.Tensor, shapes: Sequence[tuple[int, ...]], device: torch.device
) -> list[torch.Tensor]:
    """The consecutive tensors of a `host_block`, on `device`."""
    pieces = block.to(device, non_blocking=True).split([math.prod(shape) for shape in shapes])
    # With `data` they are no views to autograd, so each can be changed in place.
    return [piece.view(shape).data for piece, shape in zip(pieces, shapes, strict=True)]


def download(tensors: Sequence[torch.Tensor]) -> tuple[list[Floats], "list[torch.cuda.Event]"]:
    """Starts to copy tensors of one device to the host, as matrices.

    They may be read once the events have happened.
    """
    device = tensors[0].device
    flat = torch.cat([tensor.detach().reshape(-1) for tensor in tensors]).float()
    block = host_block(len(flat), device)
    block.copy_(flat, non_blocking=device.type == "cuda")
    arrivals = [torch.cuda.current_stream(device).record_event()] if device.type == "cuda" else []
    shapes = [(math.prod(tensor.shape[:-1]), tensor.shape[-1]) for tensor in tensors]
    return cut(block.numpy(), shapes), arrivals


def integers_on_host(values: Sequence[Any]) -> list[Any]:
    """`values`, with the keys and offsets that are on an accelerator fetched together."""
    places: dict[torch.device, list[int]] = {}
    for place, value in enumerate(values):
        is_index = isinstance(value, torch.Tensor) and value.dtype in (torch.int64, torch.int32)
        if is_index and is_remote(value.device):
            places.setdefault(value.device, []).append(place)
    fetched = list(values)
    for group in places.values():
        flat = torch.cat([values[place].reshape(-1) for place in group]).to(CPU)
        pieces = flat.split([values[place].numel() for place in group])
        for place, piece in zip(group, pieces, strict=True):
            fetched[place] = piece.view(values[place].shape)
    return fetched
