"""Tells tables that can only be read: a checkpoint's, a follower's, and with the read token all."""

import weakref

from .._native import Client, Table
from ..errors import InvalidArgumentError, RefusedError
from ..saved import SavedTable

_only_reads: "weakref.WeakKeyDictionary[Client, bool]" = weakref.WeakKeyDictionary()


def is_read_only(table: Table | SavedTable) -> bool:
    if isinstance(table, SavedTable):
        return True
    client = table.client
    # Only a client that may write gets a rank.
    if client.rank is None and client not in _only_reads:
        _only_reads[client] = _refuses_writes(table)
    return _only_reads.get(client, False)


def _refuses_writes(table: Table) -> bool:
    # Any other write, however empty, would make a new table count as used, and followers take it.
    try:
        table.remove([])
    except RefusedError:
        return True
    except InvalidArgumentError:
        # It is bounded, which the servers look at only for a client that may write.
        pass
    return False
