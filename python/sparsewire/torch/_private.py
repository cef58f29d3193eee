"""Tables that belong to this process alone, as a copy of a model needs.

They live in an embedded server that only this process can reach, and that lasts as long as one
of them does. So they take no memory on the job's servers, and are in none of its checkpoints.
"""

import contextlib
import os
import secrets
import threading
import weakref
from typing import Any

from .._native import Server, Table, connect
from ..errors import Error, InvalidArgumentError
from ..optim import Initializer, Optimizer


class _Host:
    def __init__(self) -> None:
        options: dict[str, Any] = {"transport": "shm", "token": secrets.token_hex(16)}
        self.server = Server(threads=1, **options)
        self.client = connect(self.server.address, **options)
        self.process = os.getpid()

    def __del__(self) -> None:
        with contextlib.suppress(Error, AttributeError):
            self.client.close()


_host: "weakref.ref[_Host] | None" = None
_host_lock = threading.Lock()


def _running_host() -> _Host:
    global _host
    with _host_lock:
        host = None if _host is None else _host()
        if host is None or host.process != os.getpid():
            host = _Host()
            _host = weakref.ref(host)
        return host


class PrivateTable:
    """An empty table with the shape and initializer of `spec`. It is dropped with this object."""

    def __init__(self, spec: dict[str, Any], optimizer: Optimizer | None = None) -> None:
        self._host = _running_host()
        try:
            self.table = self._create(spec, optimizer)
        except InvalidArgumentError:
            # A rule that only the job's own servers know. The copy can still be read.
            self.table = self._create(spec, None)

    def _create(self, spec: dict[str, Any], optimizer: Optimizer | None) -> Table:
        client, kind, options = self._host.client, spec["kind"], spec["options"]
        name = f"copy {secrets.token_hex(4)} of {spec['name'][-40:]}"
        params = dict(options["init"])
        init = Initializer(params.pop("kind"), **params)
        dtype = options.get("dtype") if options.get("dtype") != "int8" else None
        if "rows" in kind:
            return client.bounded_table(
                name, kind["rows"], kind["dim"], optimizer, init, dtype=dtype
            )
        return client.sparse_table(
            name, kind["dim"], optimizer, init, admit_at=options.get("admit_at"), dtype=dtype
        )

    def __del__(self) -> None:
        with contextlib.suppress(Error, AttributeError):
            self._host.client.drop_table(self.table.name)
