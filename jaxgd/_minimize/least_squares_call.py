"""`jaxgd.least_squares`: fit a model by its residuals."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core import checks
from jaxgd._core.result import Result
from jaxgd._core.trees import PyTree
from jaxgd._minimize.base import CompositeProblem, Method
from jaxgd._minimize.batch_call import Options, Start, solve
from jaxgd._minimize.bounds import in_dtype, spread_bounds
from jaxgd._minimize.methods.levenberg_marquardt import LevenbergMarquardt
from jaxgd._minimize.residuals import LOSSES, SumOfSquares, stage_residuals
from jaxgd.stop import Stop


def least_squares(
    residuals: Callable[..., Any],
    x0: PyTree,
    *,
    args: tuple[Any, ...] = (),
    bounds: tuple[PyTree, PyTree] | None = None,
    loss: str = "squared",
    scale: float = 1.0,
    max_steps: int = 10_000,
    tol: float | None = None,
    stop: Stop | None = None,
    has_aux: bool = False,
    rule_state: PyTree = None,
    record_every: int | None = None,
    record_params: bool = False,
    progress: bool | None = None,
    callback: Callable[[Result], Any] | None = None,
) -> Result:
    """Minimise a sum of squares by Levenberg-Marquardt. Works under `jit`, `vmap` and `grad`.

    Args:
        residuals: `residuals(params, *args)`, any pytree of real or complex arrays.
        x0: The start, any pytree. It sets the precision.
        loss: What a residual r adds to the value. `"squared"` is r². `"huber"` is r² up to `scale`
            and a straight line beyond. `"cauchy"` is scale² log(1 + r² / scale²).
        scale: The size of residual from which a robust loss distrusts it.

    The other arguments are those of `minimize`.

    Returns:
        A `Result`, with the parameters' `covariance` and `standard_errors`.
    """
    checks.function("residuals", residuals)
    checks.choice("loss", loss, LOSSES)
    traced_scale = isinstance(scale, jax.core.Tracer)
    bend = (
        jnp.reshape(scale, ())
        if traced_scale
        else np.asarray(checks.number_between("scale", scale, 0, np.inf))
    )

    def method_for(start: Start) -> Method:
        layout, params, given, goal = start
        staged = stage_residuals(lambda tree: residuals(tree, *given), layout, params, has_aux)
        objective = SumOfSquares(staged, in_dtype(bend, staged.out_shape[0].dtype), loss)
        return LevenbergMarquardt(
            CompositeProblem(objective, spread_bounds(bounds, params), None), goal
        )

    def without_aux(*inputs: Any) -> PyTree:
        return residuals(*inputs)[0] if has_aux else residuals(*inputs)

    options = Options(
        args=args,
        max_steps=max_steps,
        tol=tol,
        stop=stop,
        adjoint="implicit",
        rule_state=rule_state,
        record_every=record_every,
        record_params=record_params,
        progress=progress,
        callback=callback,
    )
    return solve(x0, method_for, options, {"residuals(x0)": without_aux})
