"""A table's initial rows, computed by PyTorch as `ps-core/store/src/optim/init.rs` defines them."""

from typing import Any

import torch
from torch import nn

_GAMMA = 0x9E3779B97F4A7C15 - 2**64
# Each halving of the normal distribution's tail is cut into 2**5 straight segments.
_SEGMENTS = 32 << 5
_PLACE_BITS = 23 - 5
_ONE_AS_BITS = 0x3F800000


def _shifted(words: torch.Tensor, bits: int) -> torch.Tensor:
    """A shift to the right that brings in zeros."""
    return (words >> bits) & ((1 << (64 - bits)) - 1)


def _mix(words: torch.Tensor) -> torch.Tensor:
    """SplitMix64's output function, on the bits of int64."""
    words = (words ^ _shifted(words, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    words = (words ^ _shifted(words, 27)) * (0x94D049BB133111EB - 2**64)
    return words ^ _shifted(words, 31)


class InitialRows(nn.Module):
    """Gives the rows that `keys` have before their first write. `init` is from a table's spec."""

    seed: torch.Tensor
    quantiles: torch.Tensor

    def __init__(self, init: dict[str, Any], dim: int) -> None:
        super().__init__()
        self.init, self.dim = dict(init), dim
        seed = torch.tensor((init.get("seed", 0) + _GAMMA + 2**63) % 2**64 - 2**63, device="cpu")
        starts = torch.arange(_SEGMENTS + 1, dtype=torch.int32, device="cpu") << _PLACE_BITS
        tails = (starts + _ONE_AS_BITS).view(torch.float32).double() / 2**32
        quantiles = -torch.special.ndtri(tails.clamp(max=0.5)).float()
        self.register_buffer("seed", _mix(seed), persistent=False)
        # As bits, which `half()` leaves alone.
        self.register_buffer("quantiles", quantiles.view(torch.int32), persistent=False)

    def forward(self, keys: torch.Tensor) -> torch.Tensor:
        init = self.init
        if init["kind"] in ("zeros", "constant"):
            value = float(init.get("value", 0))
            return torch.full((*keys.shape, self.dim), value, device=keys.device)
        columns = torch.arange(self.dim, device=keys.device)
        words = _mix(_mix(keys ^ self.seed)[..., None] + (columns // 2 + 1) * _GAMMA)
        bits = (words >> (columns % 2 * 32)) & 0xFFFFFFFF
        if init["kind"] == "uniform":
            share = (bits >> 8).float() / 2**24
            rows: torch.Tensor = init["low"] + (init["high"] - init["low"]) * share
            return rows.clamp(max=init["high"])
        # The number's exponent and first digits pick the segment, and the rest the place in it.
        mantissa, exponent = torch.frexp((bits & 0x7FFFFFFF | 1).float())
        position = (mantissa * 2 - 1) * (_SEGMENTS // 32)
        segment = (exponent.long() - 1) * (_SEGMENTS // 32) + position.long()
        quantiles = self.quantiles.view(torch.float32)
        size = torch.lerp(quantiles[segment], quantiles[segment + 1], position.frac())
        return torch.where(bits >> 31 == 1, -size, size) * float(init["std"]) + float(init["mean"])
