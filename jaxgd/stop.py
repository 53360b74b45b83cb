"""Extra rules for ending `minimize`, tested after each step and joined with `|`.

A rule that fires gives the status `STOPPED`, since a small change does not prove a minimum.
"""

import dataclasses
import math
import numbers
from collections.abc import Callable
from typing import NamedTuple

import jax

from jaxgd._core.tracers import is_tracer
from jaxgd._core.trees import PyTree, max_abs

__all__ = ["Snapshot", "Stop", "param_change", "value_below", "value_change"]


class Snapshot(NamedTuple):
    """A point of a run. `params` has `None` in place of each leaf that is not optimised."""

    params: PyTree
    value: jax.Array


@dataclasses.dataclass(frozen=True)
class Stop:
    """A rule for ending a run.

    Args:
        test: `test(before, after)`, a JAX function of the `Snapshot`s around a step that returns
            a boolean scalar.
    """

    test: Callable[[Snapshot, Snapshot], jax.Array]

    def __or__(self, other: "Stop") -> "Stop":
        if not isinstance(other, Stop):
            return NotImplemented
        return Stop(lambda before, after: self.test(before, after) | other.test(before, after))

    def __bool__(self) -> bool:
        raise TypeError("join stop rules with |, since `or` and `and` would drop one of them")


def value_change(threshold: float) -> Stop:
    """Stop after the first step that changes the value by less than `threshold`."""
    _check("value_change", threshold, positive=True)
    return Stop(lambda before, after: abs(after.value - before.value) < threshold)


def param_change(threshold: float) -> Stop:
    """Stop after the first step that changes every parameter by less than `threshold`."""
    _check("param_change", threshold, positive=True)

    def test(before: Snapshot, after: Snapshot) -> jax.Array:
        return max_abs(jax.tree.map(lambda a, b: a - b, after.params, before.params)) < threshold

    return Stop(test)


def value_below(level: float) -> Stop:
    """Stop after the first step that takes the value below `level`."""
    _check("value_below", level, positive=False)
    return Stop(lambda _, after: after.value < level)


def _check(name: str, number: float, positive: bool) -> None:
    if not isinstance(number, numbers.Real) and getattr(number, "shape", None) != ():
        raise TypeError(f"{name} takes a number, got {number!r}")
    if is_tracer(number):
        return
    if math.isnan(number) or (positive and float(number) <= 0):
        expected = "a positive number" if positive else "a number"
        raise ValueError(f"{name} takes {expected}, got {number!r}")
