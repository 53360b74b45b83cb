"""Find loops whose length is not known when a function is compiled."""

from collections.abc import Callable

import jax

from jaxgd._core.trees import PyTree
from jaxgd._jax.jaxprs import all_equations


def has_open_loop(fun: Callable[..., PyTree], *args: PyTree) -> bool:
    """Whether `fun(*args)` runs a `lax.while_loop`, at any depth."""
    jaxpr = jax.make_jaxpr(fun)(*args).jaxpr
    return any(equation.primitive.name == "while" for equation in all_equations(jaxpr))
