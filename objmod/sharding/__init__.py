"""Placing an object's arrays on a mesh, by rules. The engine is JAX's own SPMD."""

from objmod.sharding.api import init_sharded, shard

__all__ = ["init_sharded", "shard"]
