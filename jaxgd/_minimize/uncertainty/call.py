"""`jaxgd.uncertainty`, and the object that it returns."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core import checks
from jaxgd._core.entries import entries_of, entry_names, with_entries
from jaxgd._core.estimates import Estimate, estimates_table, quantile
from jaxgd._core.printing import Text
from jaxgd._core.result import Result
from jaxgd._core.status import Cause, Status, warn_short
from jaxgd._core.tracers import under_transformation
from jaxgd._core.trees import PyTree, is_inexact
from jaxgd._jax.launch import launch
from jaxgd._jax.staging import Staged
from jaxgd._minimize.problem import stage_differentiable
from jaxgd._minimize.raveling import Raveling
from jaxgd._minimize.uncertainty.likelihood import Likelihood, scope
from jaxgd._minimize.uncertainty.minimum import Minimum, minimum_near_start
from jaxgd._minimize.uncertainty.nearly_quadratic import nearly_quadratic_end
from jaxgd._minimize.uncertainty.profile import End, Side

# The derivatives at such a point may look like a minimum's, but the run has seen otherwise.
_NO_MINIMUM = (Cause.SADDLE, Cause.FLAT, Cause.ASYMPTOTE)


def uncertainty(
    nll: Callable[..., PyTree],
    result: Result,
    *,
    args: tuple[object, ...] = (),
    bounds: tuple[PyTree, PyTree] | None = None,
) -> "Uncertainty":
    """The errors of a maximum-likelihood fit, computed in float64 whatever the fit's precision.

    Args:
        nll: `nll(params, *args)`, a negative log-likelihood summed over the data: not a mean, and
            for a chi-square, half of it.
        result: A `Result` at a minimum of `nll`.
        args: Further arguments of `nll`.
        bounds: Those of the fit.

    Raises:
        ValueError: If `result` is a saddle of `nll`, or is over a tenth of a standard error from a
            minimum within `bounds`.
    """
    checks.function("nll", nll)
    if not isinstance(result, Result):
        raise TypeError(f"result must be a Result, as from minimize; got {type(result).__name__}")
    if under_transformation() or np.ndim(result.cause):
        raise ValueError("uncertainty takes one finished result, outside of jit, vmap and grad")
    if result.status == Status.DIVERGED or result.cause in _NO_MINIMUM:
        raise ValueError(f"the result is not a minimum. {result.message}")
    with scope():
        likelihood = Likelihood(nll, result.params, args, bounds, has_aux=result.aux is not None)
        return Uncertainty(likelihood, minimum_near_start(likelihood))


class Uncertainty:
    """What a likelihood says of its parameters. `jaxgd.uncertainty` makes it.

    Attributes:
        params: The minimum, refined in float64.
        value: `nll` there.
        standard_errors: A tree like `x0`. An error is infinite if the data do not determine its
            parameter, NaN if that is on a bound, and 0 if equal bounds fix it.
        covariance: The inverse Hessian, with the parameters that are on bounds held there. Its rows
            follow `jax.tree.leaves(x0)`.
        on_bound: A tree like `x0` of booleans.
    """

    def __init__(self, likelihood: Likelihood, minimum: Minimum) -> None:
        self._likelihood, self._minimum = likelihood, minimum
        self._ends: dict[float, list[tuple[End, End]]] = {}
        point, curvature = minimum
        errors = curvature.errors_of(np.eye(len(point.x)))
        fixed, unknown = likelihood.lower == likelihood.upper, np.isinf(errors)
        held = ~curvature.free & ~fixed
        covariance = curvature.root @ curvature.root.T
        for marked, entry in ((unknown, np.inf), (held, np.nan), (fixed, 0)):
            covariance[marked] = covariance[:, marked] = entry
        self._held, self._errors = held, np.where(held, np.nan, errors)
        self.params = likelihood.layout.merge(likelihood.tree(point.x))
        self.value, self.covariance = point.value, covariance
        self.standard_errors = likelihood.tree(self._errors)
        self.on_bound = jax.tree.map(lambda x: x != 0, likelihood.tree(~curvature.free))

    def intervals(self, level: float = 0.95) -> tuple[PyTree, PyTree]:
        """The lower and the upper ends of the profile-likelihood intervals, as trees like `x0`.

        A side on which the profile never rises far enough is infinite, or ends at its bound. A
        parameter on a bound may leave it in the profiles of the others.

        An end may take a few minimisations. One that finds a lower minimum gives a warning.
        """
        lower, upper = self._profile(level).T
        return self._likelihood.tree(lower), self._likelihood.tree(upper)

    def of(self, g: Callable[[PyTree], PyTree]) -> tuple[PyTree, PyTree]:
        """The value of `g(params)` and its standard error, by the delta method.

        `g` may return any tree of floating arrays, and both are then such trees. The error is NaN
        if only parameters on bounds move the value.
        """
        checks.function("g", g)
        likelihood, (point, curvature) = self._likelihood, self._minimum

        def as_vector(params: PyTree) -> tuple[jax.Array, PyTree]:
            out = jax.tree.map(jnp.asarray, g(likelihood.layout.merge(params)))
            if not (leaves := jax.tree.leaves(out)) or not all(map(is_inexact, leaves)):
                got = jax.tree.map(lambda x: str(x.dtype), out)
                raise TypeError(f"g must return floating numbers, got {got}")
            return Raveling(out, np.float64).ravel(out), out

        with scope():
            params = likelihood.tree(point.x)
            staged = stage_differentiable(as_vector, params, derivatives=1)
            jacobian, value = launch(_jacobian_and_value, staged, params)
            slopes = np.array(jacobian)
            errors = curvature.errors_of(slopes)
            errors[(errors == 0) & slopes[:, self._held].any(axis=1)] = np.nan
            return with_entries(value, entries_of(value)), with_entries(value, errors)

    def summary(self, level: float = 0.95) -> str:
        """A table of each parameter's estimate, standard error and profile interval."""
        likelihood, x = self._likelihood, self._minimum.point.x
        marks = np.select(
            [likelihood.lower == likelihood.upper, np.isnan(self._errors), np.isinf(self._errors)],
            ["fixed", "on bound", "undetermined"],
            default="",
        )
        lower, upper = self._profile(level).T
        rows = map(Estimate, entry_names(likelihood.params), x, self._errors, lower, upper, marks)
        headline = f"Maximum likelihood: nll {self.value:.10g}; profile intervals"
        return Text.of(headline, *estimates_table(list(rows), level))

    def __repr__(self) -> str:
        count = len(self._errors)
        return f"Uncertainty({count:,} parameter{'s' * (count != 1)}, nll={self.value:.10g})"

    def _profile(self, level: float) -> np.ndarray:
        """The two ends for each entry, as a row. It warns of any that is in doubt."""
        target = quantile(level)
        if target not in self._ends:

            def end(index: int, sign: int) -> End:
                side = self._likelihood, self._minimum, index, sign
                near = nearly_quadratic_end(*side, target)
                return Side(*side).end(target) if near is None else End(near)

            with scope():
                self._ends[target] = [(end(i, -1), end(i, 1)) for i in range(len(self._errors))]
        ends, names = self._ends[target], entry_names(self._likelihood.params)
        pairs = zip(names, ends, strict=True)
        if doubts := {f"{name} {x.doubt}": None for name, pair in pairs for x in pair if x.doubt}:
            warn_short(f"Some intervals are in doubt: {'; '.join(doubts)}.", stacklevel=4)
        return np.array([[x.value for x in pair] for pair in ends])


def _jacobian_and_value(staged: Staged, params: PyTree) -> tuple[jax.Array, PyTree]:
    raveling = Raveling(params, np.float64)
    return jax.jacrev(lambda x: staged(raveling.unravel(x)), has_aux=True)(raveling.ravel(params))
