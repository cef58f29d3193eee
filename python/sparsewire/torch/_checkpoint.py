"""One checkpoint for a model's tables and all the rest of a training run.

The rest travels in a table of bytes, which exists only during the call. So it is saved, checked and
replaced together with the rows.
"""

import contextlib
import io
import pickle
import secrets
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from .._native import Client
from ..errors import (
    ArgumentTypeError,
    CheckpointError,
    InvalidArgumentError,
    NotFoundError,
    TimedOutError,
)
from ..optim import Replace
from ..saved import Checkpoint
from . import _state
from ._backing import Backing
from ._optimizer import Optimizer
from ._ranks import Ranks
from ._weight import Weight

# The format is in docs/checkpoints.md.
_TABLE = "sparsewire.torch"
_FORMAT = 1
_DIM = 4096
# A float32 holds a whole number of this many bytes exactly.
_BYTES_A_VALUE = 3
_ROW_BYTES = _DIM * _BYTES_A_VALUE
_ROWS_AT_ONCE = 256
# Row 0 and keys that have no row, but lie on every server. A pull never mixes two loads, so their
# sum is the header only once all servers have loaded the same checkpoint.
_HEADER_AND_ALL_SERVERS = -np.arange(1024)
# How often `load_dense` starts again because the servers have gone on to another checkpoint.
_ATTEMPTS = 100


def save(
    name: str,
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    /,
    *,
    base: str | None = None,
    **values: Any,
) -> None:
    """Saves `model`, `optimizer` and `values`, such as the epoch, as the checkpoint `name`.

    Every rank calls it. The servers write the tables' rows and state into their checkpoint
    directory, and all the rest is rank 0's. The checkpoint is whole, or it is absent. With `base`,
    only the rows that have changed since that checkpoint are written; see `Client.save`.
    """
    model = _unwrapped(model)
    optimizer = _optimizer_among(values) if optimizer is None else optimizer
    client, tables = _tables_of(model, optimizer)
    ranks = Ranks(client)

    def write() -> None:
        with _state.without_tables(tables.values()):
            saved: dict[str, Any] = {
                "format": _FORMAT,
                "tables": {path: it.table.name for path, it in tables.items()},
                "model": model.state_dict(),
                "optimizer": None if optimizer is None else optimizer.state_dict(),
                "values": _loadable(values),
                "loaded_before": (client.loaded_checkpoint() or {}).get("id"),
            }
        for backing in (it for it in tables.values() if not it.read_only):
            # A padding row that only reads as zeros has to be zeros for whoever loads it.
            padding = np.array(list(backing.padding), np.int64)
            backing.assign(padding, backing.read(padding))
        with _dropping_the_bytes(client):
            _write_bytes(client, _serialized(saved))
            client.save(name, [*dict.fromkeys(saved["tables"].values()), _TABLE], base=base)

    ranks.on_first(write)


def load(
    name: str, model: nn.Module, optimizer: torch.optim.Optimizer | None = None
) -> dict[str, Any]:
    """Loads what `save` saved, and returns its `values`. Every rank calls it.

    The job may have other numbers of workers and servers. If the checkpoint is missing or damaged,
    or is another model's, every rank gets `CheckpointError` and nothing has changed. Without
    `optimizer`, the tables keep their own optimizers, whose state starts afresh.
    """
    model = _unwrapped(model)
    client, tables = _tables_of(model, optimizer)
    for backing in tables.values():
        backing.check_writable("sw.torch.load()", "Call sw.torch.load_dense()")
    ranks = Ranks(client)
    saved: dict[str, Any] = {}

    def fetch() -> None:
        try:
            client.load(name, [_TABLE])
        except NotFoundError:
            raise CheckpointError(
                f"checkpoint {name!r} has only tables, because sw.torch.save() did not write it: "
                "call client.load()"
            ) from None

    def read() -> None:
        data = _read_bytes(client, _read_header(client))
        if data is None:
            raise CheckpointError(f"another load came while {name!r} was read: load it again")
        saved.update(_deserialized(data))
        if problem := _misfit(saved, model, optimizer, tables):
            raise CheckpointError(f"cannot load checkpoint {name!r}: {problem}")

    def replace_tables() -> None:
        before = _read_header(client)
        rules = {it.table: it.table.optimizer() for it in _loaded(saved, tables)}
        client.load(name, keep_modes=True)
        if _read_header(client) != before:
            raise CheckpointError(f"checkpoint {name!r} was replaced meanwhile: load it again")
        for table, rule in rules.items():
            if optimizer is None and rule is not None:
                _state.restart(table, rule)

    with _dropping_the_bytes(client) if ranks.is_first else contextlib.nullcontext():
        ranks.on_first(fetch)
        ranks.on_each(read)
        ranks.on_first(replace_tables)
    loaded = _loaded(saved, tables)
    for backing in loaded:
        backing.writes, backing.lent = backing.writes + 1, None
    if isinstance(optimizer, Optimizer):
        optimizer._tables_were_loaded()
    with _state.without_tables(loaded):
        model.load_state_dict(saved["model"])
        if optimizer is not None:
            optimizer.load_state_dict(saved["optimizer"])
    return dict(saved["values"])


def load_dense(model: nn.Module, source: Client | Checkpoint | None = None) -> dict[str, Any]:
    """Loads all of `model` but its tables from the checkpoint that is being served.

    Returns which checkpoint that was, as `Client.loaded_checkpoint` does. Call it again when that
    gives another. It only reads, and no other rank takes part.

    `source` is by default the tables' own: servers that have loaded what `save` wrote, a follower,
    or an opened checkpoint. After a `CheckpointError`, the model is unchanged.
    """
    model = _unwrapped(model)
    if source is None:
        source, tables = _tables_of(model, None)
    elif isinstance(source, Client | Checkpoint):
        tables = {path: it for path, it in _backings_of(model).items() if it.private is None}
    else:
        raise ArgumentTypeError(
            f"source must be a client or an opened checkpoint, not {type(source).__name__}"
        )
    info, data = _served_bytes(source)
    remedy = "Pass a checkpoint of sw.torch.save() as the source: sw.open_checkpoint(path)"
    if info is None:
        raise CheckpointError(f"the servers have not loaded a checkpoint. {remedy}")
    saved = _deserialized(data) if data else None
    # Bytes that name the loaded checkpoint are those of a later save, which is under way.
    if saved is None or saved.get("loaded_before") == info["id"]:
        raise CheckpointError(
            f"checkpoint {info['name']!r} is served without dense weights: sw.torch.save() did not "
            f"write it, or training has gone on from it. {remedy}"
        )
    if problem := _misfit(saved, model, None, tables):
        raise CheckpointError(f"cannot load checkpoint {info['name']!r}: {problem}")
    # A layer that is tied to a table has saved its rows too. `_misfit` has compared the keys.
    parameters = model.named_parameters(remove_duplicate=False)
    for path in (k for k, it in parameters if isinstance(it, Weight) and not it.backing.private):
        saved["model"].pop(path, None)
    with _state.without_tables(_loaded(saved, tables)):
        model.load_state_dict(saved["model"], strict=False)
    return info


def _served_bytes(source: Client | Checkpoint) -> tuple[dict[str, Any] | None, memoryview | None]:
    """The checkpoint that is served, and its bytes if it has any."""
    for _ in range(_ATTEMPTS):
        info, header = version = _version(source)
        with contextlib.suppress(NotFoundError):
            data = None if header is None else _read_bytes(source, header)
            is_whole = header is None or data is not None
            if is_whole and _version(source) == version and source.loaded_checkpoint() == info:
                return info, data
    raise TimedOutError(
        f"the servers went on to another checkpoint during each of {_ATTEMPTS} attempts to read one"
    )


def _version(source: Client | Checkpoint) -> tuple[dict[str, Any] | None, bytes | None]:
    info = source.loaded_checkpoint()
    try:
        return info, _read_header(source)
    except NotFoundError:
        return info, None


def _loaded(saved: Mapping[str, Any], tables: Mapping[str, Backing]) -> list[Backing]:
    """The tables that the servers load."""
    return [tables[path] for path in saved["tables"]]


def _optimizer_among(values: dict[str, Any]) -> torch.optim.Optimizer | None:
    """Takes `optimizer=` out of the values, unless it is one of them, such as a name."""
    if isinstance(values.get("optimizer"), torch.optim.Optimizer):
        optimizer: torch.optim.Optimizer = values.pop("optimizer")
        return optimizer
    return None


def _unwrapped(model: nn.Module) -> nn.Module:
    """So that a checkpoint passes between a job and one process, compiled or not."""
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, DistributedDataParallel):
        return _unwrapped(model.module)
    inner = model._modules.get("_orig_mod")
    return model if inner is None else _unwrapped(inner)


def _backings_of(model: nn.Module) -> dict[str, Backing]:
    return {path: it.backing for path, it in model.named_parameters() if isinstance(it, Weight)}


def _tables_of(
    model: nn.Module, optimizer: torch.optim.Optimizer | None
) -> tuple[Client, dict[str, Backing]]:
    """The model's client, and the tables that are on its servers, by their weights' paths.

    The tables of a copy are not there. They are saved as any parameter is.
    """
    weights = _backings_of(model)
    clients = {it.table.client for it in map(_original, weights.values()) if it is not None}
    if len(clients) != 1:
        raise InvalidArgumentError(
            f"the model's tables must be on the servers of one client, not of {len(clients)}. "
            "A model without any goes through torch.save() and torch.load()"
        )
    groups = () if optimizer is None else optimizer.param_groups
    stepped = (it.backing for group in groups for it in group["params"] if isinstance(it, Weight))
    if missing := next((it for it in stepped if it not in weights.values()), None):
        raise InvalidArgumentError(
            f"the optimizer steps {missing}, which the model lacks: pass a module that has all "
            "its tables, such as an nn.ModuleList of the models"
        )
    return clients.pop(), {path: it for path, it in weights.items() if it.private is None}


def _original(backing: Backing | None) -> Backing | None:
    while backing is not None and backing.private is not None:
        backing = None if backing.original is None else backing.original()
    return backing


def _misfit(
    saved: Mapping[str, Any],
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None,
    tables: Mapping[str, Backing],
) -> str | None:
    """Why the checkpoint is not this model's, if it is not."""
    if saved["format"] != _FORMAT:
        return f"its format is version {saved['format']}. Upgrade Sparsewire"
    for path, name in saved["tables"].items():
        if path not in tables or tables[path].table.name != name:
            found = tables.get(path, "no table on the servers")
            return f"it has table {name!r} for {path}, where the model has {found}"
    with _state.without_tables(_loaded(saved, tables)):
        ours, theirs = model.state_dict(keep_vars=True), saved["model"]
    sparse = {k for k, it in ours.items() if isinstance(it, Weight) and it.backing.rows is None}
    keys = {path.removesuffix("weight") + "keys" for path in sparse}
    others = tables.keys() - saved["tables"].keys()
    missing = sorted((ours.keys() | others) - theirs.keys())
    unexpected = sorted(theirs.keys() - ours.keys() - keys)
    if missing or unexpected:
        return f"it is another model's. It lacks {missing}, and also has {unexpected}"
    for path in ours.keys() - sparse:
        own = ours[path]
        has_shape = isinstance(own, torch.Tensor) and not nn.parameter.is_lazy(own)
        if has_shape and own.shape != theirs[path].shape:
            return f"its {path} has shape {tuple(theirs[path].shape)}, not {tuple(own.shape)}"
    if optimizer is not None and saved["optimizer"] is None:
        return "it was saved without an optimizer"
    if isinstance(optimizer, Optimizer):
        try:
            optimizer._layout_of(saved["optimizer"]["param_groups"])
        except InvalidArgumentError as error:
            return str(error)
    return None


def _loadable(values: dict[str, Any]) -> dict[str, Any]:
    """Refuses at the save what the load would."""
    values = dict(tree_map_only(np.generic, np.generic.item, values))
    for key, value in values.items():
        try:
            _deserialized(_serialized(value))
        except (pickle.PickleError, TypeError, AttributeError):
            raise ArgumentTypeError(
                f"cannot save `{key}`, a {type(value).__name__}: values are numbers, strings, "
                "tensors, and lists and dictionaries of these, such as an object's state_dict()"
            ) from None
    return values


def _serialized(value: Any) -> memoryview:
    file = io.BytesIO()
    torch.save(value, file)
    return file.getbuffer()


def _deserialized(data: memoryview) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


@contextlib.contextmanager
def _dropping_the_bytes(client: Client) -> Iterator[None]:
    def drop() -> None:
        with contextlib.suppress(NotFoundError):
            client.drop_table(_TABLE)

    # A plain load of such a checkpoint has left the table behind.
    drop()
    try:
        yield
    finally:
        drop()


def _to_rows(data: bytes | memoryview) -> Any:
    padded = np.zeros(-(-len(data) // _ROW_BYTES) * _ROW_BYTES, np.uint8)
    padded[: len(data)] = np.frombuffer(data, np.uint8)
    words = np.pad(padded.reshape(-1, _BYTES_A_VALUE), ((0, 0), (0, 1))).view("<u4")
    return words.reshape(-1, _DIM).astype(np.float32)


def _from_rows(rows: Any) -> bytes:
    return bytes(rows.astype("<u4").view(np.uint8).reshape(-1, 4)[:, :_BYTES_A_VALUE].tobytes())


def _pieces(length: int) -> Iterator[tuple[Any, slice]]:
    """The keys of each run of rows, and which of `length` bytes they hold."""
    rows = -(-length // _ROW_BYTES)
    for first in range(0, rows, _ROWS_AT_ONCE):
        last = min(first + _ROWS_AT_ONCE, rows)
        yield np.arange(first, last) + 1, slice(first * _ROW_BYTES, last * _ROW_BYTES)


def _write_bytes(client: Client, data: memoryview) -> None:
    table = client.sparse_table(_TABLE, _DIM, Replace())
    for keys, part in _pieces(len(data)):
        table.assign(keys, _to_rows(data[part]))
    # Until now, a reader has found a length of 0.
    table.assign([0], _to_rows(len(data).to_bytes(8, "little") + secrets.token_bytes(8)))


def _read_header(source: Client | Checkpoint) -> bytes:
    """The length, and a number that tells this save from any other."""
    return _from_rows(source.open_table(_TABLE).lookup(_HEADER_AND_ALL_SERVERS, [0]))[:16]


def _read_bytes(source: Client | Checkpoint, header: bytes) -> memoryview | None:
    """The bytes that have this header, or None if others have taken their place."""
    table, length, pieces = source.open_table(_TABLE), int.from_bytes(header[:8], "little"), []
    for keys, _ in _pieces(length):
        rows = table.pull(np.append(0, keys))
        if not _from_rows(rows[0]).startswith(header):
            return None
        pieces.append(_from_rows(rows[1:]))
    return memoryview(b"".join(pieces))[:length]
