"""One optimizer step: what each table is pushed, and what becomes of a gradient that cannot be."""

import multiprocessing
from typing import Any

import torch

from .._native import Client
from ..errors import InvalidArgumentError, NotFiniteError
from ._backing import Backing
from ._eager import never_compiled
from ._gradient import all_can_push, merge
from ._groups import TableGroup
from ._ranks import group_size
from ._workers import has_peers

Rates = list[float | None]


class Stepper:
    def __init__(self) -> None:
        self._groups: list[TableGroup] = []
        self._backings: list[Backing] = []
        # By client: each table's weights, and the number of its group.
        self._tables: dict[Client, list[tuple[list[Backing], int]]] = {}
        self._read_only: list[Backing] = []

    def add(self, group: TableGroup) -> None:
        if group.tables[0][0].read_only:
            self._read_only += [backing for backings in group.tables for backing in backings]
            return
        for backings in group.tables:
            tables = self._tables.setdefault(backings[0].table.client, [])
            tables.append((backings, len(self._groups)))
            self._backings += backings
        self._groups.append(group)

    @never_compiled
    def step(self, dense: torch.optim.Optimizer | None) -> None:
        for backing in self._read_only:
            if backing.trainable:
                backing.check_writable("a step")
        for client in self._tables:
            client.wait_for_streamed()
        rates = [group.rate() for group in self._groups]
        for group in self._groups:
            group.apply()
        is_distributed, in_lockstep = group_size() > 1, []
        for backing in self._backings:
            if backing.lent is not None:
                backing.recall()
            if backing.has_chores:
                backing.before_step()
            # Ranks of torch.distributed may average their dense gradients by hand.
            if backing.replicas is not None or (is_distributed and backing.is_sync):
                in_lockstep.append(backing)
        share = self._agree(in_lockstep) if in_lockstep else 1.0
        try:
            self._push(rates, share)
        finally:
            for backing in self._backings:
                backing.steps += 1
                backing.gradient.end_step(dense is not None)
        # The servers work while the dense part steps, and on into the next forward pass.
        if dense is not None:
            dense.step()
        # Other processes may take this step for done, by a signal that the servers know nothing of.
        is_alone = not is_distributed and multiprocessing.parent_process() is None
        for client in self._tables:
            if not is_alone or has_peers(client):
                client.wait_for_streamed()

    def _drop_gradients(self) -> None:
        for backing in self._backings:
            backing.gradient.clear()

    def _agree(self, in_lockstep: list[Backing]) -> float:
        """Has all replicas take the step or none, since their dense weights must stay equal.

        Returns the factor for averaged gradients: under `join()`, DDP goes on dividing by all
        ranks, and a round divides by those that push.
        """
        if any(it.private is not None and it.gradient.exists for it in in_lockstep):
            raise InvalidArgumentError(
                "a copy of a model has tables of its own in each process, which "
                "DistributedDataParallel cannot average. Build the model on the job's tables, "
                "and call load_state_dict(copy.state_dict())"
            )
        peers, replicas = in_lockstep[0].peers(), in_lockstep[0].replicas
        if peers is None:
            return 1.0
        gradients = [backing.gradient for backing in self._backings]
        present, is_refused = peers.vote(not all_can_push(gradients))
        if is_refused:
            own = [str(it) for it in self._backings if not it.gradient.can_push()]
            self._drop_gradients()
            raise NotFiniteError(
                f"the gradient for {own[0] if own else 'a table on another rank'} has a NaN, an "
                "infinity or a value near one. No rank has taken this step"
            )
        return 1.0 if replicas is None else present / replicas.divisor(present)

    def _push(self, rates: Rates, share: float) -> None:
        clients = list(self._tables)
        for place, client in enumerate(clients):
            try:
                try:
                    self._push_to(client, rates, share)
                except NotFiniteError:
                    # Summing drops the rows of padding and of empty bags, where a NaN is harmless.
                    if not all(backing.gradient.can_push() for backing in self._backings):
                        raise
                    self._push_to(client, rates, share)
            except NotFiniteError:
                # The other workers' rounds go on without this gradient.
                self._drop_gradients()
                for other in clients[place:]:
                    self._push_to(other, rates, share)
                raise

    def _push_to(self, client: Client, rates: Rates, share: float) -> None:
        requests: list[tuple[Any, ...]] = []
        own_rates = []
        for backings, group in self._tables[client]:
            first, parts, exists = backings[0], [], False
            for backing in backings:
                gradient = backing.gradient
                if gradient.exists and not gradient.is_spent:
                    parts += gradient.parts()
                    exists = True
            if exists:
                part = parts[0] if len(parts) == 1 else merge(parts, first.dim)
                rows = part.rows * share if share != 1 and first.is_averaged else part.rows
                requests.append((first.table, part.keys, rows, part.bags()))
            elif first.is_sync and any(backing.trainable for backing in backings):
                requests.append((first.table, None, None))
            else:
                continue
            own_rates.append(rates[group])
        if requests:
            client.push_streamed(requests, lr=own_rates)
