"""Ask XLA's CPU back end to compile a whole loop as one kernel.

A loop run operation by operation costs about a microsecond a turn, ten times a small step. XLA
joins small loops by itself, but older releases let few through, and newer ones skip a loop whose
body has independent operations. So a small loop passes through both wrappers here.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from jaxgd._core import debugging
from jaxgd._jax.jaxprs import JaxprEqn, all_equations, array_type
from jaxgd._jax.staging import Staged

State = TypeVar("State")
Output = TypeVar("Output")

_MAX_ELEMENTS = 2048
_XLA_JOINS_LOOPS = jax.__version_info__ >= (0, 12, 2)  # if the body is a single operation
_TAGS = {"xla_cpu_small_call": "true", "inlineable": "false"}

# Only what XLA emits inline. A sort, a scatter or a library call cannot live inside a kernel.
_INLINE = frozenset(
    """
    abs add add_any and broadcast_in_dim clamp concatenate convert_element_type copy cos
    custom_jvp_call div dot_general eq exp expm1 ge gt integer_pow is_finite jit le log log1p
    logistic lt max min mul ne neg not or pad pow reduce_and reduce_max reduce_min reduce_or
    reduce_sum reshape rsqrt select_n sign sin slice split sqrt square squeeze stack stop_gradient
    sub tanh transpose unstack
    """.split()  # noqa: SIM905
)


def fits_one_kernel(step: Staged) -> bool:
    """Whether a loop over `step` should go through `as_one_kernel` and `as_one_step`."""
    if jax.config.jax_disable_jit or any(
        debugging.active_checks()
    ):  # a kernel cannot call the host
        return False
    jaxpr = step.program.jaxpr
    # XLA drops every use of an empty array, which would leave the kernel with an unused input.
    has_empty_input = any(array_type(x).size == 0 for x in jaxpr.invars)
    return not has_empty_input and all(map(_fits_in_kernel, all_equations(jaxpr)))


def as_one_kernel(loop: Callable[[State], Output], state: State) -> Output:
    """Compute `loop(state)` as one kernel. It must carry all of `state` through a `while_loop`."""
    if _XLA_JOINS_LOOPS:
        return loop(state)
    closed, shape = jax.make_jaxpr(loop, return_shape=True)(state)

    # XLA aborts the process on a kernel with an input that nothing uses, so what the loop captured
    # is handed back. The state is used anyway, and handing it back would copy it.
    def kernel(captured: list[jax.Array], leaves: list[jax.Array]) -> tuple[list[jax.Array], ...]:
        results = jax.core.eval_jaxpr(closed.jaxpr, captured, *leaves)
        return lax.optimization_barrier((results, captured))

    results = jax.jit(kernel)(closed.consts, jax.tree.leaves(state))
    tagged = set_xla_metadata(results, **_TAGS)
    leaves, _ = lax.optimization_barrier(tagged)
    return jax.tree.unflatten(jax.tree.structure(shape), leaves)


def as_one_step(body: Callable[..., State]) -> Callable[..., State]:
    """Mark the body of the innermost loop as a single operation."""
    if not _XLA_JOINS_LOOPS:
        return body
    return lambda *carry: set_xla_metadata(jax.jit(lambda: body(*carry))(), **_TAGS)


def _fits_in_kernel(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    return (
        name in _INLINE
        and all(array_type(x).size <= _MAX_ELEMENTS for x in (*equation.invars, *equation.outvars))
        and not (name == "dot_general" and _gives_matrix(equation))
    )


def _gives_matrix(equation: JaxprEqn) -> bool:
    return sum(length > 1 for length in array_type(equation.outvars[0]).shape) > 1
