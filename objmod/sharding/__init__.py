"""Placing an object's arrays on a mesh, by annotations and rules. The engine is JAX's own SPMD."""

from objmod.sharding.annotations import annotate
from objmod.sharding.api import init_sharded, shard

__all__ = ["annotate", "init_sharded", "shard"]
