"""Compile jaxgd's own programs for H100s, on a machine that has none. It needs `jax[cuda13]`."""

import contextlib
import dataclasses
import functools
import time
from unittest import mock

import jax
from jax.experimental import topologies

from benchmarks import hlo
from jaxgd._core import hardware
from jaxgd._jax import launch

_H100 = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 core_count: 132 fpus_per_core: 128
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 85049802752
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  clock_rate_ghz: 1.98 cuda_compute_capability { major: 9 minor: 0 }
}
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 22 patch: 0 } runtime_version { major: 13 minor: 0 }
"""


@functools.cache
def cards():
    return topologies.get_topology_desc(
        "h100", "cuda", target_config=_H100, topology="1x1x8"
    ).devices


@dataclasses.dataclass(frozen=True)
class Compiled:
    """`seconds` is the processor's time, which another job on the machine barely changes."""

    name: str
    seconds: float
    program: hlo.Program
    memory: int  # on each card


def compiled(function, leaves, donated=()):
    """For arrays like `leaves`. They go to the first card, unless some are split over a mesh."""

    def sharding_of(x):
        return x.sharding if isinstance(x, jax.ShapeDtypeStruct) else None

    whole = jax.sharding.make_single_device_sharding(cards()[0])
    if split := next(filter(None, map(sharding_of, jax.tree.leaves(leaves))), None):
        whole = jax.sharding.NamedSharding(split.mesh, jax.P())

    def on_card(x):
        kind, sharding = jax.typeof(x), sharding_of(x) or whole
        return jax.ShapeDtypeStruct(
            kind.shape, kind.dtype, sharding=sharding, weak_type=kind.weak_type
        )

    began = time.process_time()
    lowered = jax.jit(function, donate_argnums=donated).lower(*jax.tree.map(on_card, leaves))
    executable = lowered.compile({"xla_gpu_autotune_level": 0})
    seconds, sizes = time.process_time() - began, executable.memory_analysis()
    memory = sizes.argument_size_in_bytes + sizes.temp_size_in_bytes
    memory += sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return Compiled(function.__name__, seconds, hlo.Program(executable.as_text()), memory)


class _Enough(BaseException):
    pass


def programs_of(call, until=lambda compiled: False):
    """What `call()` launches when it takes the CPU for an accelerator, each compiled for a card.

    The CPU runs the programs, up to the first one for which `until` holds.
    """
    found, lower = [], launch.lower

    def lower_twice(fun, args, static, donate, *options):
        leaves, structure = jax.tree.flatten(args)
        owners = [i for i, arg in enumerate(args) for _ in jax.tree.leaves(arg)]

        @functools.wraps(fun, ("__name__",), ())
        def flat(*leaves):
            return jax.tree.leaves(fun(*structure.unflatten(leaves), **static))

        del flat.__wrapped__
        found.append(compiled(flat, leaves, [i for i, x in enumerate(owners) if x in donate]))
        if until(found[-1]):
            raise _Enough
        return lower(fun, args, static, donate, *options)

    with (
        mock.patch.object(hardware, "CPU", hardware.ACCELERATOR),
        mock.patch.object(launch, "lower", lower_twice),
        mock.patch.dict(launch._executables, clear=True),
        contextlib.suppress(_Enough),
    ):
        call()
    return found
