"""Messages between processes over shared memory, RDMA or TCP, without the parameter server.

>>> from sparsewire import transport
>>> with transport.Listener() as listener, transport.connect(listener.address) as client:
...     client.send(b"ping")
...     listener.accept().recv()
b'ping'
"""

from ._native import Channel, Listener
from ._native import connect_channel as connect

__all__ = ["Channel", "Listener", "connect"]
