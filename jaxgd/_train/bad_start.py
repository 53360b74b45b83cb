"""Refuse an eager run whose start, first loss or first gradient is not finite."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core import checks
from jaxgd._jax.launch import launch
from jaxgd._train.loop import BlockReport
from jaxgd._train.stepper import Stepper


def check_start(stepper: Stepper, report: BlockReport, params: list[jax.Array]) -> None:
    """Judge the first launch, which is one step and so has diagnostics. `params` are its result."""
    loss, grad_norm = report.table[0, [0, stepper.outcome.scalars.size]].tolist()
    tables = [params[i] for i in sorted(stepper.tables)]  # the loop sees only the rows it writes
    is_sound = report.failed_at > 0 and np.isfinite(loss) and np.isfinite(grad_norm)
    if is_sound and (not tables or launch(_have_finite_sum, tables)):
        return
    checks.finite("x0", stepper.trees_of(stepper.origin())[0])
    for name, number in (("loss", loss), ("gradient of the loss", grad_norm)):
        if not (stepper.plan.skips_bad_steps or np.isfinite(number)):
            message = f"the {name} at x0 is not finite on the first batch: got {number}"
            if stepper.step.microbatch and stepper.step.loss.weight is None:
                message += ". If a piece of a batch can be wholly masked, pass weight=."
            raise ValueError(message)


def _have_finite_sum(tables: list[jax.Array]) -> jax.Array:
    return jnp.isfinite(sum(x.sum(dtype=jnp.promote_types(x.dtype, jnp.float32)) for x in tables))
