"""Compute a function with `exp`, `tanh` and the like held just short of their limits."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxgd._core.trees import Array, PyTree
from jaxgd._jax.jaxprs import ClosedJaxpr, JaxprEqn, all_equations
from jaxgd._jax.rewriting import Rewriter, through_jaxpr

# Inputs beyond which a function is within about 3e-7 of its limit.
_UNSATURATED = {
    "exp": (-15.0, jnp.inf),
    "expm1": (-15.0, jnp.inf),
    "exp2": (-22.0, jnp.inf),
    "logistic": (-15.0, 15.0),
    "tanh": (-7.0, 7.0),
    "erf": (-3.6, 3.6),
    "erfc": (-3.6, 3.6),
}


def without_saturation(compute: Callable[[], PyTree]) -> PyTree:
    """`compute()`, with the input of each saturating function clipped to where it has a slope.

    Take any derivative inside `compute`, since the clipping has none.
    """

    def evaluate(closed: ClosedJaxpr) -> Sequence[Array]:
        names = {x.primitive.name for x in all_equations(closed.jaxpr)}
        if names.isdisjoint({*_UNSATURATED, "call_hi_primitive"}):  # so its executables serve
            return jax.core.eval_jaxpr(closed.jaxpr, closed.consts)
        return _Unsaturated().evaluate(closed)

    return through_jaxpr(compute, evaluate)


class _Unsaturated(Rewriter):
    def apply(self, equation: JaxprEqn, inputs: Sequence[jax.Array]) -> PyTree:
        limits = _UNSATURATED.get(equation.primitive.name)
        if limits is not None and not jnp.iscomplexobj(x := inputs[0]):
            inputs = [jnp.where(jnp.isfinite(x), jnp.clip(x, *limits), x)]  # -inf is a mask
        return super().apply(equation, inputs)
