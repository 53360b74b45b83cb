"""`jaxgd.sweep` and `jaxgd.compare`: many runs of one problem, ranked fairly."""

import os
from collections.abc import Mapping, Sequence

from jaxgd._core.driver import Driver
from jaxgd._core.status import Interrupted, warn_short
from jaxgd._core.trees import PyTree
from jaxgd._studies.checkpoint import StudyCheckpoint, locked
from jaxgd._studies.plan import StudyPlan, plan_of
from jaxgd._studies.problem import Objective, problem_of
from jaxgd._studies.program import plain_problem
from jaxgd._studies.running import run_study
from jaxgd._studies.search import GivenRule, MakeRule, Rule, Search, name_of, searches_of
from jaxgd._studies.spaces import GivenSettings
from jaxgd._studies.starts import TEST_SEEDS, seeds_of
from jaxgd._studies.study import Study


def sweep(
    fun: Objective,
    x0: PyTree,
    rule: MakeRule | Rule,
    settings: GivenSettings,
    *,
    steps: int | None = None,
    seeds: int | Sequence[int] = 1,
    data: PyTree = None,
    trials: int | None = None,
    test_seeds: int | None = None,
    target: float | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    runs_at_once: int | None = None,
    progress: bool | None = None,
    **options: object,
) -> Study:
    """Tune one rule. The other arguments are `compare`'s.

    By default it has test seeds only with `trials` or a distribution.

    Args:
        rule: A function that makes an optax rule, such as `optax.adam`; or a rule, if no setting
            is its own.
        settings: By name, the values to try or a frozen `scipy.stats` distribution, as in
            `{"learning_rate": rates}`; or a list of such dicts. A name is that of a parameter of
            `rule`, of a keyword-only parameter of `fun` or of `x0`, or `steps` or `batch_size`.
            Settings of `fun` need a `validation_loss`, which scores all runs alike and never gets
            them. If two functions take a name, bind one's with `functools.partial`. A lone value
            is held fixed. A tuple is one value in a list of dicts; in a single dict, put it in a
            list. A number reaches the rule's function as a floating JAX scalar, which it may
            compare if every value tried gives the same answer.

    Returns:
        A `Study`. `study.best.settings` holds the winning combination.
    """
    problem, seeds = problem_of(fun, steps, data, options), seeds_of(seeds)
    searches = searches_of({name_of(rule): (rule, settings)}, trials, len(seeds))
    if test_seeds is None:
        test_seeds = TEST_SEEDS if _is_random_search(searches, trials) else 0
    plan = plan_of(
        problem,
        x0,
        searches,
        seeds=seeds,
        test_seeds=test_seeds,
        target=target,
        runs_at_once=runs_at_once,
    )
    return _study(plan, checkpoint, progress)


def compare(
    fun: Objective,
    x0: PyTree,
    rules: Mapping[str, GivenRule],
    *,
    steps: int | None = None,
    seeds: int | Sequence[int] = 1,
    data: PyTree = None,
    trials: int | None = None,
    test_seeds: int | None = None,
    target: float | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    runs_at_once: int | None = None,
    progress: bool | None = None,
    **options: object,
) -> Study:
    """Run several rules, each over its own settings, from the same starts on the same batches.

    Each run is that of `minimize(..., max_steps=steps, tol=0)`, or with `data` that of
    `train(..., seed=seed)`. Settings are ranked by the median over the seeds of the final value,
    and one with a diverged seed never wins. Each rule's best is then scored on the test seeds.
    Values count as equal if an error of four machine epsilons, in them or in the parameters, could
    explain their difference.

    A rule whose best setting is at an edge of its search, or that has none left, gives a
    `ConvergenceWarning`. Neither zero nor `steps` counts as an edge, and unless the search is a
    full grid, the second best setting must lie towards the same edge.

    Runs are made in groups, which are split over the local devices. They stay on one under
    `jax.default_device` or a mesh, or if the data is already placed on a device.

    Args:
        fun: The objective `fun(params, *args)`; with `data`, the loss `fun(params, batch, *args)`.
        x0: The start, or a function that makes one from `jax.random.key(seed)`.
        rules: By name, an optax rule, or a pair such as `(optax.adam, {"learning_rate": rates})`.
            The settings are as for `sweep`. A function with a parameter `steps` is given the
            length of the run, in place of any default. `None` stands for `minimize`'s own method.
        steps: The length of each run, unless that is among its settings.
        seeds: A count, or the seeds themselves.
        data: A pytree of arrays, which makes the runs stochastic. Their value is then the mean loss
            at the final parameters over all of `validation`, or else over all of `data`.
        trials: The settings that each rule may try. They are quasi-random points of its
            distributions and its grid, the same for every rule, and none is tried twice. `None`
            runs each grid whole, and draws 20 otherwise.
        test_seeds: How many other seeds score each rule's best setting. `None` means 10 if there
            are several `seeds`, `trials` or a distribution, and else none. They are the lowest
            numbers not in `seeds`. Runs with a fixed `x0` and no `data` need no test.
        target: Rank by the gradient evaluations needed to reach this value, not by the final one.
        checkpoint: A folder. Repeating the call resumes from it, and runs only the rules and the
            trials that are new. A problem or a rule that has changed is refused. If the code
            cannot be compared, as under another JAX or inside a callback, one saved run of each
            rule is repeated, and its first 10 steps must agree to 0.1%. A damaged group is run
            again. If `problem.safetensors` is damaged, delete it.
        runs_at_once: The most runs in a group, on each device. The default suits the problem.
        progress: Show a bar; `None` shows one after two seconds in a terminal or a notebook.
        **options: For every run: `args`, `has_aux`, `record_every`, `record_params` and
            `validation_loss`. For batch runs: `bounds` and `penalty`. With `data`: `batch_size`,
            `microbatch`, `weight`, `drop_last`, `epochs`, `sampling`, `keyed`, `state`,
            `trainable`, `average`, `allow_nan`, `validation`, `validate_every` and `patience`.
            By default a run is validated 10 to 50 times, or with `patience` once an epoch. Without
            `data`, `validation_loss(params, *args)` scores a run's end and each of its records,
            of which there are then at most 50 by default.

    Returns:
        A `Study`, with `.best`, `.leaders`, `.tests`, `.ties`, `.summary()` and `.table()`. It
        prints as a leaderboard.

    Raises:
        Interrupted: On Ctrl-C, once the current group ends. Its `result` is the study of the
            settings that were finished. A second Ctrl-C abandons the group.
    """
    problem, seeds = problem_of(fun, steps, data, options), seeds_of(seeds)
    searches = searches_of(rules, trials, len(seeds))
    if test_seeds is None:
        test_seeds = TEST_SEEDS if len(seeds) > 1 or _is_random_search(searches, trials) else 0
    plan = plan_of(
        problem,
        x0,
        searches,
        seeds=seeds,
        test_seeds=test_seeds,
        target=target,
        runs_at_once=runs_at_once,
    )
    return _study(plan, checkpoint, progress)


def _is_random_search(searches: list[Search], trials: int | None) -> bool:
    return trials is not None or any(search.is_drawn for search in searches)


def _study(
    plan: StudyPlan, checkpoint: str | os.PathLike[str] | None, progress: bool | None
) -> Study:
    """Run a plan, and warn of a doubtful ranking."""
    with locked(checkpoint) as folder, plan.scope():
        saved = None
        if folder is not None:
            saved = StudyCheckpoint(folder, plan, plain_problem(plan))
        with Driver(plan.runs, progress, unit="run", saves=saved is not None) as driver:
            study = run_study(plan, driver, saved)
            driver.finish(succeeded=not driver.interrupted and study.best is not None)
    if driver.interrupted:
        raise Interrupted(study)
    if notes := study.notes():
        warn_short(" ".join(notes), stacklevel=4)
    return study
