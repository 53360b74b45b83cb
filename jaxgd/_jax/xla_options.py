"""What jaxgd asks of XLA's CPU back end, as `cpu_options` for `launch`."""

from typing import TypeAlias

import jax

XlaOptions: TypeAlias = tuple[tuple[str, str | int], ...]  # pairs, so that they can be hashed

_NO_TREE_SUMS = ("xla_disable_hlo_passes", "tree_reduction_rewriter")

# What runs only a few times on a tiny problem takes a thousand times longer to compile than to run.
QUICK_TO_COMPILE: XlaOptions = (("xla_backend_optimization_level", 0),)
if jax.__version_info__ < (0, 11):
    QUICK_TO_COMPILE += (("xla_cpu_use_fusion_emitters", False),)

# On a tiny table this compiles sooner and runs about as fast. Level 0 would make a step slow.
LIGHTLY_OPTIMISED = tuple((dict(QUICK_TO_COMPILE) | {"xla_backend_optimization_level": 1}).items())

# Summing a short vector as a tree takes longer than the rest of a small step.
ONE_KERNEL_OPTIONS = (_NO_TREE_SUMS,)

# For loops that pass over a table's rows.
PASS_OPTIONS = (
    # XLA would hand each weighted sum to YNNPACK or sum it as a tree. Either takes thrice as long.
    ("xla_cpu_experimental_ynn_fusion_type", ""),
    _NO_TREE_SUMS,
    # XLA leaves AVX-512 unused otherwise. With it an exponential takes less than half the time.
    ("xla_cpu_prefer_vector_width", 512),
)
