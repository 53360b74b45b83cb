"""The loop that a user would write with optax alone."""

import jax
import numpy as np
import optax

from jaxgd._jax.xla_options import QUICK_TO_COMPILE


def jit(fun):
    return jax.jit(fun, compiler_options=dict(QUICK_TO_COMPILE))


def descend(fun, x0, rule, steps, *args):
    """Every iterate from `x0` on, and every state of the rule, in the precision of `x0`."""

    def run(x0, *args):
        def value_fn(x):
            return fun(x, *args)

        def step(carry, _):
            x, state = carry
            value, grad = jax.value_and_grad(value_fn)(x)
            grad = optax.tree.conj(grad)
            extra = {"value": value, "grad": grad, "value_fn": value_fn}
            updates, state = optax.with_extra_args_support(rule).update(grad, state, x, **extra)
            return (optax.apply_updates(x, updates), state), (x, state)

        return jax.lax.scan(step, (x0, rule.init(x0)), length=steps + 1)[1]

    with jax.enable_x64(any(x.dtype == np.float64 for x in jax.tree.leaves(x0))):
        return jax.tree.map(np.asarray, jit(run)(x0, *args))


def quadratic(x, curvatures, centre=0.0):
    return 0.5 * (curvatures * (x - centre) ** 2).sum()


def first_below(values, level):
    """The index of the first value under `level`, which must exist."""
    assert np.any(values < level)
    return int(np.argmax(values < level))
