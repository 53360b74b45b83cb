"""The names of `jaxgd._core.shards` that a run's devices use."""

from jaxgd._core.shards import Shard, Shards, empty_aligned, is_aligned, is_split_among_processes

__all__ = ["Shard", "Shards", "empty_aligned", "is_aligned", "is_split_among_processes"]
