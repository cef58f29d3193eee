"""Calls that every rank of a job makes together, and that have one outcome on all of them."""

import json
from collections.abc import Callable

import numpy as np
import torch.distributed as dist

from .. import errors
from .._native import Client
from ._workers import InGroup, Peers, has_peers, on_servers

_MAX_MESSAGE_CHARACTERS = 2000


def group_size() -> int:
    """The number of processes that `torch.distributed` knows of."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


class Ranks:
    """The workers of `client`'s job or, if it is in none, the ranks of `torch.distributed`.

    Making one waits for all of them.
    """

    def __init__(self, client: Client) -> None:
        self._peers: Peers | None = None
        self.is_first = True
        if has_peers(client):
            # This also brings back the workers that have finished their rounds.
            client.barrier()
            self._peers, self.is_first = on_servers(client), client.rank == 0
        elif group_size() > 1:
            self._peers, self.is_first = InGroup(None), dist.get_rank() == 0
            self._peers.gather([0])

    def on_first(self, action: Callable[[], object]) -> None:
        """Runs `action` on rank 0, while the others wait."""
        self.on_each(action if self.is_first else lambda: None)

    def on_each(self, action: Callable[[], object]) -> None:
        """Runs `action` here, and waits until all have. If it raises on any rank, so does this."""
        try:
            action()
        except Exception as error:
            self._share(error)
            raise
        if (theirs := self._share(None)) is not None:
            raise theirs

    def _share(self, error: Exception | None) -> errors.Error | None:
        """The failure of the lowest rank that has one."""
        if self._peers is None:
            return None
        text = b""
        if error is not None:
            text = json.dumps([type(error).__name__, str(error)[:_MAX_MESSAGE_CHARACTERS]]).encode()
        lengths = self._peers.gather([len(text)])[:, 0].astype(int)
        if not lengths.any():
            return None
        first = int(np.flatnonzero(lengths)[0])
        own = list(text.ljust(lengths[first])[: lengths[first]])
        name, message = json.loads(self._peers.gather(own)[first].astype(np.uint8).tobytes())
        kind = getattr(errors, name, None)
        if isinstance(kind, type) and issubclass(kind, errors.Error):
            return kind(f"on another rank: {message}")
        return errors.Error(f"on another rank: {name}: {message}")
