"""What boosting asks of XLA's CPU back end."""

from jaxgd._core.launch import QUICK_TO_COMPILE

# For loops that pass over the rows.
PASS_OPTIONS = (
    # XLA would hand each weighted sum to YNNPACK or sum it as a tree. Either takes thrice as long.
    ("xla_cpu_experimental_ynn_fusion_type", ""),
    ("xla_disable_hlo_passes", "tree_reduction_rewriter"),
    # XLA leaves AVX-512 unused otherwise. With it an exponential takes less than half the time.
    ("xla_cpu_prefer_vector_width", 512),
)

# On a tiny table this compiles sooner and runs about as fast. Level 0 would make a step slow.
LIGHTLY_OPTIMISED = tuple((dict(QUICK_TO_COMPILE) | {"xla_backend_optimization_level": 1}).items())
