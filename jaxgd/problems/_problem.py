"""What a benchmark needs to know of a problem."""

import math
from collections.abc import Callable
from typing import Any

from jaxgd._core import checks
from jaxgd._core.trees import PyTree


class Problem:
    """An objective, with a budget of steps and a value to reach within it.

    Args:
        objective: `objective(params, *args)`; with `data`, `objective(params, batch, *args)`.
        start: The start, or a function that makes one from a PRNG key.
        data: A pytree of arrays, which makes the runs stochastic.
        budget: The steps of each run.
        target: The value to reach. With `data` it is a loss over all of `validation`; with only
            `validate_every`, over all of `data`; and with neither, the trend of the minibatches'.
        name: For tables and checkpoints. The default is the objective's own.
        **options: For every run, as in `jaxgd.compare`: `batch_size`, `validation` and so on.

    Example:
        >>> Problem(lambda x: (x**4).sum(), np.ones(3), budget=200, target=1e-6, name="quartic")
        Problem('quartic', budget=200, target=1e-06)
    """

    def __init__(
        self,
        objective: Callable[..., PyTree],
        start: PyTree,
        data: PyTree = None,
        *,
        budget: int,
        target: float,
        name: str | None = None,
        **options: Any,
    ) -> None:
        checks.function("objective", objective)
        if name is not None and not isinstance(name, str):
            raise TypeError(f"name must be a string, got {name!r}")
        if clash := options.keys() & {"steps", "epochs"}:
            raise TypeError(f"a problem has no option {clash.pop()!r}; give its steps as budget")
        self.objective, self.start, self.data, self.options = objective, start, data, options
        self.budget = checks.count("budget", budget)
        self.target = checks.number_between("target", target, -math.inf, math.inf)
        own_name = getattr(objective, "__name__", "<lambda>")
        self.name = name or own_name.replace("<lambda>", "problem")

    def replace(self, **changes: object) -> "Problem":
        """A copy with other arguments, as in `problem.replace(batch_size=8, name="noisier")`."""
        arguments = dict(vars(self))
        options = arguments.pop("options")
        return Problem(**(options | arguments | changes))

    def __repr__(self) -> str:
        return f"Problem({self.name!r}, budget={self.budget:,}, target={self.target:g})"
