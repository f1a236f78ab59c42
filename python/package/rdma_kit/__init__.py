"""Moves pages of arrays and tensors between processes, over RDMA, shared memory or TCP.

Once a transfer has an outcome at the side that receives its bytes, none of them will land.
"""

from ._engine import Engine
from ._meeting import Store, meet, meet_async
from ._native import Error, GpuRegion, TransferCancelled
from ._peer import Message, Peer, Rail
from ._pool import Pool
from ._transfer import PageList, RemotePool, Transfer

__all__ = [
    "Engine",
    "Error",
    "GpuRegion",
    "Message",
    "PageList",
    "Peer",
    "Pool",
    "Rail",
    "RemotePool",
    "Store",
    "Transfer",
    "TransferCancelled",
    "meet",
    "meet_async",
]
