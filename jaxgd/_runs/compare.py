"""`jaxgd.sweep` and `jaxgd.compare`: many runs of one problem, ranked fairly."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxgd._core import checks, precision
from jaxgd._core.status import warn_short
from jaxgd._core.trees import PyTree
from jaxgd._runs.study.conduct import conduct
from jaxgd._runs.study.grid import grid_of, name_of
from jaxgd._runs.study.starts import seeds_of, starts_of, takes_key
from jaxgd._runs.study.study import Study
from jaxgd._runs.study.task import task_of


def sweep(
    fun: Callable[..., Any],
    x0: PyTree,
    rule: Callable[..., Any],
    settings: Mapping[str, Any],
    *,
    steps: int | None = None,
    seeds: int | Sequence[int] = 1,
    data: PyTree = None,
    runs_at_once: int | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Study:
    """Run one rule with every combination of its settings. The other arguments are `compare`'s.

    Args:
        rule: A function that makes an optax rule, such as `optax.adam`.
        settings: The values to try for each of its arguments, as in `{"learning_rate": rates}`.

    Returns:
        A `Study`. `study.best.settings` holds the winning combination.
    """
    rules = {name_of(rule): (rule, settings)}
    return _study(fun, x0, rules, steps, seeds, data, runs_at_once, progress, options)


def compare(
    fun: Callable[..., Any],
    x0: PyTree,
    rules: Mapping[str, Any],
    *,
    steps: int | None = None,
    seeds: int | Sequence[int] = 1,
    data: PyTree = None,
    runs_at_once: int | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Study:
    """Run several rules, each over its own settings, from the same starts on the same batches.

    Each run is that of `minimize(..., max_steps=steps, tol=0)`, or with `data` that of
    `train(..., seed=seed)`. Settings are ranked by the median over the seeds of the final value,
    and one with a diverged seed never wins. A rule whose best setting is at an edge of its grid,
    or that has none left, gives a `ConvergenceWarning`.

    Args:
        fun: The objective `fun(params, *args)`; with `data`, the loss `fun(params, batch, *args)`.
        x0: The start, or a function that makes one from `jax.random.key(seed)`.
        rules: By name, an optax rule, or a pair such as `(optax.adam, {"learning_rate": rates})`.
            Numbers are mapped with `vmap`. Any other setting, and a number that JAX cannot trace,
            is looped over. `None` stands for `minimize`'s own method.
        steps: The budget of each run.
        seeds: A count, or the seeds themselves.
        data: A pytree of arrays, which makes the runs stochastic. Their value is then the mean loss
            at the final parameters over all of `validation`, or else over all of `data`.
        runs_at_once: The most runs in a group. The default suits the size of the problem.
        progress: Show a bar; `None` shows one after two seconds in a terminal or a notebook.
        **options: For every run: `args`, `has_aux`, `record_every` and `record_params`. For batch
            runs: `bounds` and `penalty`. With `data`: `batch_size`, `epochs`, `sampling`, `keyed`,
            `state`, `trainable`, `average`, `allow_nan`, `validation` and `validation_loss`.

    Returns:
        A `Study`, with `.best`, `.leaders`, `.ranking` and `.table()`. It prints as a leaderboard.

    Raises:
        Interrupted: On Ctrl-C, once the current group ends. Its `result` is the study of the
            settings that were finished.
    """
    if not isinstance(rules, Mapping) or not rules:
        raise TypeError(f"rules must be a dict of at least one rule by name, got {rules!r}")
    return _study(fun, x0, rules, steps, seeds, data, runs_at_once, progress, options)


def _study(
    fun: Callable[..., Any],
    x0: PyTree,
    rules: Mapping[str, Any],
    steps: Any,
    seeds: Any,
    data: PyTree,
    runs_at_once: Any,
    progress: bool | None,
    options: dict[str, Any],
) -> Study:
    checks.host_only(**{"a study": precision.under_transformation()})
    task, seeds = task_of(fun, steps, data, options), seeds_of(seeds)
    runs_at_once = checks.optional_count("runs_at_once", runs_at_once)
    grids = [grid_of(name, entry, len(seeds)) for name, entry in rules.items()]
    seeds_matter = takes_key(x0) or data is not None
    families = starts_of(x0, seeds if seeds_matter else seeds[:1], options.get("trainable"))
    with precision.scope(families[0].layout.float64):
        study = conduct(task, grids, families, seeds, runs_at_once, progress)
    if notes := study.notes():
        warn_short(" ".join(notes), stacklevel=4)
    return study
