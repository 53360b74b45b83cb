"""`jaxgd.least_squares`: fit a model by its residuals."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core import checks
from jaxgd._core.result import Result
from jaxgd._core.tracers import is_tracer, under_transformation
from jaxgd._core.trees import Array, PyTree
from jaxgd._minimize.base import CompositeProblem, Iterate, Method
from jaxgd._minimize.batch_call import Options, Start, Task, checked, solve
from jaxgd._minimize.bounds import in_dtype, spread_bounds
from jaxgd._minimize.covariance import deferred_errors, error_fields
from jaxgd._minimize.methods.levenberg_marquardt import LevenbergMarquardt
from jaxgd._minimize.residuals import LOSSES, SumOfSquares, stage_residuals
from jaxgd.stop import Stop


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _FitWithErrors(LevenbergMarquardt):
    """Levenberg-Marquardt with errors in its result, which `jit` drops unless they are used."""

    absolute_sigma: jax.typing.ArrayLike = False  # an input, so both values share one program

    def findings(self, iterate: Iterate, params: PyTree) -> dict[str, PyTree]:
        return error_fields(self.problem, params, self.absolute_sigma)


def least_squares(
    residuals: Callable[..., PyTree],
    x0: PyTree,
    *,
    args: tuple[object, ...] = (),
    bounds: tuple[PyTree, PyTree] | None = None,
    loss: str = "squared",
    scale: float = 1.0,
    absolute_sigma: bool = False,
    max_steps: int = 10_000,
    tol: float | None = None,
    stop: Stop | None = None,
    has_aux: bool = False,
    rule_state: PyTree = None,
    record_every: int | None = None,
    record_params: bool = False,
    progress: bool | None = None,
    callback: Callable[[Result], object] | None = None,
    log: Callable[[int, dict[str, float]], object] | None = None,
) -> Result:
    """Minimise a sum of squares by Levenberg-Marquardt. Works under `jit`, `vmap` and `grad`.

    Up to 256 parameters and 2²⁷ entries of the Jacobian J, each step factorises J. Larger problems
    use conjugate gradients, and do not store it.

    Args:
        residuals: `residuals(params, *args)`, any pytree of real or complex arrays. If JAX cannot
            differentiate them twice, as with a callback, J comes from finite differences.
        x0: The start, any pytree. It sets the precision.
        loss: What a residual r adds to the value. `"squared"` is r². `"huber"` is r² up to `scale`
            and a straight line beyond. `"cauchy"` is scale² log(1 + r² / scale²).
        scale: The size of residual from which a robust loss distrusts it.
        absolute_sigma: The residuals are divided by their known standard deviations. The errors
            then follow from those, and not from the scatter around the fit.

    The other arguments are those of `minimize`.

    Returns:
        A `Result`, with the parameters' `covariance` and `standard_errors`, and a `summary()`.

        The covariance is s² (JᵀJ)⁻¹, where s² is the value over the number of observations less
        the rank of J, or 1 with `absolute_sigma`. A residual that is 0 and that no parameter moves
        is no observation. A robust loss weights the rows of J, and bounds are ignored. The rows
        follow `jax.tree.leaves(x0)`, with a complex leaf's real parts before its imaginary ones.

        An error is infinite if the data do not determine its parameter, or if no observation is
        left to estimate s². It is 0 if equal bounds fix the parameter.

        Both fields are computed in float64 when first read, or at once if the residuals have a
        callback or a derivative rule of your own. They come back in the precision of `x0`, so
        float32 holds an error of 1e20 but not its square. They carry no derivatives.
    """
    options = Options(
        args=args,
        max_steps=max_steps,
        tol=tol,
        stop=stop,
        rule_state=rule_state,
        record_every=record_every,
        record_params=record_params,
        progress=progress,
        callback=callback,
        log=log,
    )
    task = least_squares_task(
        residuals,
        checked(options),
        bounds=bounds,
        loss=loss,
        scale=scale,
        absolute_sigma=absolute_sigma,
        has_aux=has_aux,
    )
    return solve(x0, task)


def least_squares_task(
    residuals: Callable[..., PyTree],
    options: Options,
    *,
    bounds: tuple[PyTree, PyTree] | None,
    loss: str,
    scale: float,
    absolute_sigma: bool,
    has_aux: bool,
) -> Task:
    """Check the arguments of `least_squares`, and say how to make its method."""
    checks.function("residuals", residuals)
    checks.choice("loss", loss, LOSSES)
    if not isinstance(absolute_sigma, bool | np.bool_):
        raise TypeError(
            f"absolute_sigma must be True or False, got {absolute_sigma!r}. To give the standard "
            "deviations, divide the residuals by them."
        )
    if is_tracer(scale):
        scalar_scale: Array = jnp.reshape(scale, ())
    else:
        scalar_scale = np.asarray(checks.number_between("scale", scale, 0, np.inf))

    def method_for(start: Start) -> Method:
        layout, params, given, goal = start
        staged = stage_residuals(lambda tree: residuals(tree, *given), layout, params, has_aux)
        objective = SumOfSquares(staged, in_dtype(scalar_scale, staged.out_shape[0].dtype), loss)
        problem = CompositeProblem(objective, spread_bounds(bounds, params), None)
        if under_transformation():
            return _FitWithErrors(problem, goal, np.bool_(absolute_sigma))
        return LevenbergMarquardt(problem, goal)

    def without_aux(*inputs: PyTree) -> PyTree:
        return residuals(*inputs)[0] if has_aux else residuals(*inputs)

    errors = functools.partial(deferred_errors, absolute_sigma=bool(absolute_sigma))
    return Task(method_for, options, {"residuals(x0)": without_aux}, further_fields=errors)
