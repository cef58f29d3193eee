"""Sums and values that the workers of a job exchange, for clipping and to skip a step together."""

import hashlib
import weakref
from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from .._native import Client, Table
from ..errors import NotFoundError
from ..optim import Replace
from ._transfer import CPU, Floats, Integers

# The synchronous table whose rounds add up what the workers exchange.
_EXCHANGE = "sparsewire.exchange"
# Values in one of its rows. One more column counts the workers that gave them.
_WIDTH = 32
_FIRST_KEY = np.zeros(1, np.uint64)

# One table's name, distinct keys, and a row for each.
Rows = tuple[str, Integers, Floats]


def has_peers(client: Client) -> bool:
    return client.rank is not None and (client.num_workers or 1) > 1


def key_for(*words: object) -> np.uint64:
    digest = hashlib.blake2b(repr(words).encode(), digest_size=8).digest()
    return np.uint64(int.from_bytes(digest, "little"))


class Peers:
    """The workers that step together. Each of them makes the same calls in the same order."""

    def gather(self, values: Sequence[float]) -> NDArray[np.float64]:
        """One row of values for each worker that still takes steps."""
        raise NotImplementedError

    def vote(self, objects: bool) -> tuple[int, bool]:
        """How many workers still take steps, and whether any objects to this one."""
        everyone = self.gather([objects])
        return len(everyone), bool(everyone.any())

    def add_up(self, tables: Sequence[Rows]) -> list[tuple[Floats, Floats]]:
        """For each of the caller's keys, the sum over all workers, and how many have that key.

        A `gather` must follow.
        """
        raise NotImplementedError


class _OnServers(Peers):
    """Needs no `torch.distributed`, and leaves out the workers that have finished their rounds."""

    def __init__(self, client: Client) -> None:
        self._table = self._open(client)
        self._rank, self._workers = client.rank or 0, client.num_workers or 1
        self._ballot = np.ones((1, _WIDTH + 1), np.float32)
        self._leftovers: NDArray[np.uint64] | None = None

    @staticmethod
    def _open(client: Client) -> Table:
        table = client.sparse_table(_EXCHANGE, _WIDTH + 1, Replace(), mode="sync", reduce="sum")
        if any(server["failure"] for server in table.stats()):
            # A worker of an earlier run died. No checkpoint has this table, to mend it.
            table.clear()
        return table

    def _round(self, keys: NDArray[np.uint64], rows: Floats) -> Floats:
        try:
            self._table.push(keys, rows)
        except NotFoundError:
            # The servers were restarted.
            self._table = self._open(self._table.client)
            self._table.push(keys, rows)
        return self._table.pull(keys)

    def gather(self, values: Sequence[float]) -> NDArray[np.float64]:
        # A push takes no NaN and nothing huge, so the values go as their bits, 16 to a column.
        bits = np.array([1, *values], np.float64).view(np.uint16)
        slots = np.zeros((self._workers, -(-len(bits) // (_WIDTH + 1)) * (_WIDTH + 1)), np.float32)
        slots[self._rank, : len(bits)] = bits
        rows = slots.reshape(-1, _WIDTH + 1)
        slots = self._round(np.arange(len(rows), dtype=np.uint64), rows).reshape(slots.shape)
        if self._leftovers is not None:
            # Every worker has read the sums, or it would not have come to this round.
            self._table.remove(self._leftovers)
            self._leftovers = None
        gathered = slots[:, : len(bits)].astype(np.uint16).view(np.float64)
        present: NDArray[np.float64] = gathered[gathered[:, 0] == 1, 1:]
        return present

    def vote(self, objects: bool) -> tuple[int, bool]:
        # Every step of a job has one, so it is a single row.
        self._ballot[0, 0] = objects
        objections, present = self._round(_FIRST_KEY, self._ballot)[0, :2].tolist()
        return int(present), objections > 0

    def add_up(self, tables: Sequence[Rows]) -> list[tuple[Floats, Floats]]:
        keys, pieces = [], []
        for name, own_keys, rows in tables:
            mixed = own_keys.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
            for start in range(0, rows.shape[1], _WIDTH):
                columns = rows[:, start : start + _WIDTH]
                piece = np.zeros((len(rows), _WIDTH + 1), np.float32)
                piece[:, : columns.shape[1]], piece[:, _WIDTH] = columns, 1
                keys.append(mixed + key_for(name, start))
                pieces.append(piece)
        self._leftovers = np.concatenate(keys)
        summed = self._round(self._leftovers, np.concatenate(pieces))
        results = []
        for _, _, rows in tables:
            count, dim = rows.shape
            across = -(-dim // _WIDTH)
            own, summed = np.split(summed, [across * count])
            own = own.reshape(across, count, _WIDTH + 1)
            results.append((np.hstack(list(own[:, :, :_WIDTH]))[:, :dim], own[0, :, _WIDTH]))
        return results


class InGroup(Peers):
    """For processes that the servers do not know as the workers of a job."""

    def __init__(self, group: "dist.ProcessGroup | None") -> None:
        self._group = group

    def gather(self, values: Sequence[float]) -> NDArray[np.float64]:
        device = "cuda" if dist.get_backend(self._group) == "nccl" else CPU
        own = torch.tensor(values, dtype=torch.float64, device=device)
        everyone = [torch.empty_like(own) for _ in range(dist.get_world_size(self._group))]
        dist.all_gather(everyone, own, self._group)
        return torch.stack(everyone).numpy(force=True)

    def add_up(self, tables: Sequence[Rows]) -> list[tuple[Floats, Floats]]:
        everyone: list[Sequence[Rows]] = [[] for _ in range(dist.get_world_size(self._group))]
        dist.all_gather_object(everyone, tables, self._group)
        results = []
        for place, (_, keys, rows) in enumerate(tables):
            sums, counts = np.zeros_like(rows), np.zeros(len(keys), np.float32)
            for _, their_keys, their_rows in (worker[place] for worker in everyone):
                _, ours, theirs = np.intersect1d(keys, their_keys, True, return_indices=True)
                sums[ours] += their_rows[theirs]
                counts[ours] += 1
            results.append((sums, counts))
        return results


_on_servers: "weakref.WeakValueDictionary[int, _OnServers]" = weakref.WeakValueDictionary()


def on_servers(client: Client) -> Peers:
    """The workers of `client`'s job. All callers get one object, for as long as one keeps it."""
    peers = _on_servers.get(id(client))
    if peers is None:
        peers = _on_servers[id(client)] = _OnServers(client)
    return peers
