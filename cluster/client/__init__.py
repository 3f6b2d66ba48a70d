"""Clients of Shoal's gRPC service. They import neither torch nor Ray.

Replies are the messages of `shoal.protos.generation_pb2`, and errors are `shoal.engine.errors`'.
"""

from shoal.cluster.client.asynchronous import AsyncClient
from shoal.cluster.client.blocking import Client

__all__ = ["AsyncClient", "Client"]
