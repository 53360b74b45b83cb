"""A mapped setting that a rule may test in Python, as optax's schedules test their arguments."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxgd._studies.settings import is_number

_Operation = Callable[..., Any]  # one of the `operator` module, on two arrays of one kind


class Swept:
    """A traced number, and all of the values that it stands for.

    A comparison on which those values agree is a plain boolean, so `if rate == 0` costs no
    compilation for each rate. Whatever else needs a plain number raises, as it does for a tracer.
    """

    __array_ufunc__ = None  # NumPy's scalars then leave their operators to this class

    def __init__(self, traced: jax.Array, values: np.ndarray) -> None:
        self.traced, self.values = traced, values

    def __jax_array__(self) -> jax.Array:
        return self.traced

    def __neg__(self) -> "Swept":
        return Swept(-self.traced, -self.values)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def _apply(self, operation: _Operation, other: object) -> "Swept | jax.Array | bool":
        """`operation(self, other)`, on the tracer and, where it can be, on all of the values."""
        if isinstance(other, Swept):
            traced, operand = operation(self.traced, other.traced), other.values
        elif is_number(other):
            traced, operand = operation(self.traced, other), np.asarray(other)
        else:
            return operation(self.traced, other)
        with np.errstate(all="ignore"):
            values = operation(self.values, operand)
        if values.dtype != bool:
            return Swept(traced, values)
        return bool(values[0]) if np.all(values == values[0]) else traced


def _define(name: str, operation: _Operation) -> None:
    """Give `Swept` an operator, and its reflection."""
    setattr(Swept, f"__{name}__", lambda self, other: self._apply(operation, other))
    setattr(Swept, f"__r{name}__", lambda self, x: self._apply(lambda a, b: operation(b, a), x))


for _name in ("add", "sub", "mul", "truediv", "pow", "eq", "ne", "lt", "le", "gt", "ge"):
    _define(_name, getattr(operator, _name))

# A jitted function, as most of `jax.numpy` is, sees the tracer alone.
jax.tree_util.register_pytree_node(Swept, lambda x: ((x.traced,), None), lambda _, x: x[0])
