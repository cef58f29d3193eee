"""Starts `torch.distributed` among the workers of a Sparsewire job."""

import ipaddress
import os
import socket
from typing import Any

import numpy as np
import torch.distributed as dist
from torch.distributed.constants import default_pg_timeout

from .._native import Client
from ..errors import InvalidArgumentError

# The tensor in which rank 0 announces its store: the bytes of an IPv6 address, and a port.
_MEETING = "sparsewire.process_group"


def init_process_group(client: Client, backend: str | None = None, **options: Any) -> None:
    """Calls `torch.distributed.init_process_group` with the ranks of `client`'s job.

    Under `torchrun` that needs only its variables. Under any other launcher, the workers find
    rank 0 through the servers, and `timeout` is their store's too. Every worker calls this.
    """
    rank, workers = client.rank, client.num_workers
    if rank is None or workers is None:
        raise InvalidArgumentError(
            "a process group needs a client with a rank, in a job of workers"
        )
    if "TORCHELASTIC_RUN_ID" in os.environ:
        dist.init_process_group(backend, rank=rank, world_size=workers, **options)
        return

    meeting = client.dense_tensor(_MEETING, 17)
    listening = None
    if rank == 0:
        family, host = _own_address(client.servers)
        listener = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
        packed = ipaddress.IPv6Address(host if ":" in host else f"::ffff:{host}").packed
        meeting.assign([*packed, listener.getsockname()[1]])
        listening = listener.detach()
    client.barrier()
    values = meeting.pull()
    client.barrier()
    if rank == 0:
        client.drop_table(_MEETING)

    address = ipaddress.IPv6Address(values[:16].astype(np.uint8).tobytes())
    host, port = str(address.ipv4_mapped or address), int(values[16])
    timeout = options.get("timeout")
    if timeout is None:
        timeout = default_pg_timeout
    store = dist.TCPStore(  # type: ignore[attr-defined]
        host, port, workers, rank == 0, timeout, master_listen_fd=listening
    )
    dist.init_process_group(backend, store=store, rank=rank, world_size=workers, **options)


def _own_address(servers: list[str]) -> tuple[socket.AddressFamily, str]:
    """This host's address on the way to the servers, which all workers can reach."""
    remote = [it for it in reversed(servers) if not it.startswith("unix:")] or ["127.0.0.1:1"]
    # The way to a server on this host may be loopback, and any of them may be on this host.
    for server in remote:
        family, host = _route(server)
        if not ipaddress.ip_address(host).is_loopback:
            break
    return family, host


def _route(server: str) -> tuple[socket.AddressFamily, str]:
    host, _, port = server.rpartition(":")
    family, kind, _, _, address = socket.getaddrinfo(
        host.strip("[]"), port, type=socket.SOCK_DGRAM
    )[0]
    # Connecting a datagram socket picks a route, and sends nothing.
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return family, probe.getsockname()[0]
