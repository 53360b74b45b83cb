"""A negative log-likelihood as a function of one NumPy vector, in float64."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from jaxgd._core import precision
from jaxgd._core.arguments import prepare_args
from jaxgd._core.driver import Driver
from jaxgd._core.entries import entries_of, in_float64, with_entries
from jaxgd._core.layout import layout_of
from jaxgd._core.status import Cause
from jaxgd._core.trees import PyTree, is_inexact
from jaxgd._jax import callback_errors
from jaxgd._jax.hosting import launch_hosted
from jaxgd._jax.launch import launch
from jaxgd._jax.products import in_full_precision
from jaxgd._jax.snapshot import snapshot
from jaxgd._jax.two_programs import has_two_programs
from jaxgd._minimize.base import CompositeProblem, Goal
from jaxgd._minimize.bounds import spread_bounds
from jaxgd._minimize.eager import EagerRun
from jaxgd._minimize.flat import Flat
from jaxgd._minimize.methods.quasi_newton import QuasiNewton
from jaxgd._minimize.optimality.dense_model import HESSIAN_BATCH
from jaxgd._minimize.optimality.hessian import gains_by_batching, hessian_at
from jaxgd._minimize.problem import stage_problem
from jaxgd._minimize.solver import Solver

MAX_STEPS = 2000  # for one point of a profile


class Point(NamedTuple):
    """The likelihood at `x`. Where it raised an error, the value and the gradient are NaN."""

    x: np.ndarray
    value: float
    grad: np.ndarray

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.value) and np.isfinite(self.grad).all())


@contextlib.contextmanager
def scope() -> Iterator[None]:
    """The context in which a `Likelihood` is made and used."""
    with precision.scope(True), in_full_precision(), callback_errors.unlogged():
        yield


class Likelihood:
    """`nll`, traced once for parameters like `fitted`.

    Attributes:
        layout: That of `fitted` in float64.
        params: The leaves of `fitted` that vary, in float64.
        lower, upper: The bounds of each entry.
        start: The entries of `params`. One that lay on a rounded bound is on the bound itself.
        eps: That of the coarsest dtype in `fitted`.
    """

    def __init__(
        self,
        nll: Callable[..., PyTree],
        fitted: PyTree,
        args: Sequence[PyTree],
        bounds: Sequence[PyTree] | None,
        has_aux: bool,
    ) -> None:
        self.layout = layout = layout_of(in_float64(fitted))
        self.params = layout.split(layout.treedef.unflatten(layout.leaves))
        given = jax.tree.map(_wide, prepare_args(args))

        def value(params: PyTree) -> PyTree:
            out = nll(params, *given)
            out = out[0] if has_aux and isinstance(out, tuple) else out
            if shape := getattr(out, "shape", ()):
                raise ValueError(
                    f"nll must return a scalar, got an array of shape {shape}. Return the sum over "
                    "the data, not the mean; for residuals, half the sum of (residual / sigma)**2."
                )
            return out

        problem = stage_problem(
            value, layout, layout.start(), has_aux=False, bounds=None, penalty=None, derivatives=2
        )
        self._problem, self._driver = snapshot(problem), Driver(None, progress=False)
        x = entries_of(self.params)
        self.lower, self.upper = np.full_like(x, -np.inf), np.full_like(x, np.inf)
        if (sides := spread_bounds(bounds, self.params)) is not None:
            self.lower, self.upper = (self._entries(side) for side in sides)
        own = layout.split(fitted)
        self.eps = max(float(jax.numpy.finfo(leaf.dtype).eps) for leaf in jax.tree.leaves(own))
        for side in (self.lower, self.upper):
            with np.errstate(over="ignore"):
                x = np.where(x == entries_of(with_entries(own, side)), side, x)
        self.start = x

    def tree(self, entries: np.ndarray) -> PyTree:
        """A vector as a tree like `params`."""
        return with_entries(self.params, entries)

    def at(self, x: np.ndarray, may_raise: bool = False) -> Point:
        """The value and the gradient."""
        on_error = None if may_raise else lambda _: None
        problem = self._within(self.lower, self.upper)
        value, grad = launch_hosted(_evaluate, problem, self.tree(x), on_error=on_error)
        return Point(x, float(value), np.array(grad))

    def hessian_times(self, x: np.ndarray, rows: np.ndarray) -> np.ndarray | None:
        """`rows @ H`, or `None` if JAX cannot, or should not, differentiate `nll` twice."""
        if has_two_programs(self._problem):
            return None
        square = np.pad(rows, ((0, len(x) - len(rows)), (0, 0)))  # so that one program serves
        products = launch(_hessian_times, self._problem, self.tree(x), square)
        return None if products is None else np.array(products)[: len(rows)]

    def lowest_with(self, index: int, start: np.ndarray) -> tuple[Point, bool]:
        """The minimum over the other entries, from `start`; and whether its steps sufficed."""
        start = np.clip(start, self.lower, self.upper)
        lower, upper = self.lower.copy(), self.upper.copy()
        lower[index] = upper[index] = start[index]
        if not (here := self.at(start)).is_finite or np.all(lower == upper):
            return here, True
        solver = Solver(
            QuasiNewton(self._within(lower, upper), Goal.PRECISION),
            max_steps=np.int32(MAX_STEPS),
            tol=None,
            stop=None,
            record_params=False,
            record_hyperparameters=False,
        )
        result = EagerRun(solver, self.tree(start)).resume(self._driver)
        assert result is not None
        return self.at(entries_of(result.params)), result.cause != Cause.OUT_OF_STEPS

    def _within(self, lower: np.ndarray, upper: np.ndarray) -> CompositeProblem:
        """The problem with these bounds. They are inputs, so every profile runs one program."""
        return dataclasses.replace(self._problem, bounds=(self.tree(lower), self.tree(upper)))

    def _entries(self, side: PyTree) -> np.ndarray:
        return entries_of(jax.tree.map(lambda b, x: np.broadcast_to(b, x.shape), side, self.params))


def _wide(leaf: PyTree) -> PyTree:
    """An argument in float64, if it is a floating array."""
    return jax.device_put(in_float64(leaf)) if is_inexact(leaf) and leaf.itemsize < 8 else leaf


def _evaluate(problem: CompositeProblem, params: PyTree) -> tuple[jax.Array, jax.Array]:
    flat = Flat(problem, params)
    there = flat.evaluate(flat.ravel(params))
    return there.value, there.grad


def _hessian_times(problem: CompositeProblem, params: PyTree, rows: jax.Array) -> jax.Array | None:
    flat = Flat(problem, params)
    x = flat.ravel(params)
    times, is_exact = hessian_at(flat, x, abs(x))
    if not is_exact:
        return None
    if not gains_by_batching(flat):
        return lax.map(times, rows)
    if len(rows) <= HESSIAN_BATCH:
        return jax.vmap(times)(rows)
    return lax.map(times, rows, batch_size=HESSIAN_BATCH)
