"""`jaxgd.train`: minibatch descent."""

import contextlib
import dataclasses
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxgd._core import checks, debugging, precision
from jaxgd._core.arguments import prepare_args
from jaxgd._core.layout import Layout, layout_of
from jaxgd._core.recording import check_history_fits
from jaxgd._core.result import Result
from jaxgd._core.status import warn_short
from jaxgd._core.trees import PyTree, is_array, total_bytes
from jaxgd._data.lockstep import failing_together
from jaxgd._data.order import SAMPLINGS, seed_key, seed_words
from jaxgd._data.placement import placement_of
from jaxgd._data.prefetch import alongside
from jaxgd._engine.checkpoint_folder import CheckpointFolder
from jaxgd._engine.stochastic import saving
from jaxgd._engine.stochastic.run import Run
from jaxgd._engine.stochastic.settings import Settings
from jaxgd._engine.stochastic.step import Problem
from jaxgd._engine.stochastic.stepper import Stepper
from jaxgd._engine.stochastic.traced import TracedRun
from jaxgd._engine.stochastic.validation import Validator
from jaxgd._runs.train_inputs import Inputs

MAX_STEPS = checks.MAX_COUNT - 2**20  # a block may look a little past the last step


def train(
    loss: Callable[..., Any],
    x0: PyTree,
    data: Any,
    rule: Any,
    *,
    args: tuple[Any, ...] = (),
    batch_size: int = 32,
    epochs: int | None = None,
    steps: int | None = None,
    seed: Any = 0,
    sampling: str = "shuffle",
    keyed: bool = False,
    state: PyTree = None,
    has_aux: bool = False,
    trainable: Any = None,
    validation: Any = None,
    validation_loss: Callable[..., Any] | None = None,
    validate_every: int | None = None,
    patience: int | None = None,
    average: bool | int = False,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    resume: str = "same",
    rule_state: PyTree = None,
    devices: Any = None,
    allow_nan: bool = False,
    record_every: int | None = None,
    record_params: bool = False,
    progress: bool | None = None,
    callback: Callable[[Result], Any] | None = None,
) -> Result:
    """Minimise a mean loss over `data`, one minibatch at a time.

    Args:
        loss: `loss(params, batch, *args)`, the mean over a batch that has `data`'s structure.
        x0: The start, any pytree. Its floating leaves are trained, and set the precision.
        data: A pytree of arrays with equal row counts (JAX, NumPy or `np.memmap`), or an iterable
            of ready batches. A list is a pytree, so pass `iter(batches)`.
        rule: Any optax `GradientTransformation`.
        args: Further arguments of `loss` and `validation_loss`.
        batch_size: Rows in a batch of arrays. An epoch's last batch may be shorter. With
            `state`, a tiny one is evened out with the batch before.
        epochs: Passes over the data. Give this or `steps`; neither means one epoch.
        steps: Updates to make.
        seed: An integer or a PRNG key. It fixes the order of the rows, and each step's key and
            its kind.
        sampling: `"shuffle"`, `"replace"`, `"sequential"`, or `"blocks"` for files larger than
            memory.
        keyed: Give `loss` a new `key=` at each step.
        state: Model state. `loss` then gets `state=` and returns `(value, new_state)`.
        has_aux: `loss` returns `(value, aux)`, or `(value, (new_state, aux))`. The scalars of
            `aux` are averaged into `history.metrics`.
        trainable: A tree of booleans that is a prefix of `x0`, or a predicate on its leaves.
        validation: Held-out data, in either form of `data`.
        validation_loss: Like `loss`, but with no key, and returning a scalar alone. It defaults to
            `loss`, and is required with `keyed` or `state`.
        validate_every: Steps between validations; `None` is once an epoch.
        patience: Stop after this many validations with no improvement. The best point is returned.
        average: Return the mean of the iterates. An integer leaves out that many first steps.
        checkpoint: A folder. Repeating the call resumes from it, also with a larger budget.
        checkpoint_every: Steps between saves; `None` is about once a minute. The end is saved too.
        resume: `"same"` refuses the checkpoint of a different run; `"force"` continues it.
        rule_state: An earlier result's `rule_state`, to go on from its `params`.
        devices: A list of devices or a mesh, over which each batch is split.
        allow_nan: Accept NaN in the data, for a loss that masks it.
        record_every: Steps between records; `None` keeps at most about 10,000, evenly spaced.
        record_params: Keep the parameters in each record.
        progress: Show a bar; `None` shows one after two seconds in a terminal or a notebook.
        callback: Gets the `Result` so far after each chunk of steps, or at each record if
            `record_every` is given. Returning `True` stops the run.

    Returns:
        A `Result` whose `value` is the validation loss at `params`, or `None` without validation.

    Raises:
        Interrupted: On Ctrl-C, after saving. Its `result` holds the run so far.
    """
    checks.function("loss", loss)
    checks.rule(rule)
    checks.choice("sampling", sampling, SAMPLINGS)
    checks.choice("resume", resume, ("same", "force"))
    for name, given in (("validation_loss", validation_loss), ("callback", callback)):
        if given is not None:
            checks.function(name, given)
    if epochs is not None and steps is not None:
        raise ValueError(f"give epochs or steps, not both; got epochs={epochs} and steps={steps}")
    _needs("validation", validation, validation_loss=validation_loss, patience=patience)
    _needs("validation", validation, validate_every=validate_every)
    _needs("checkpoint", checkpoint, checkpoint_every=checkpoint_every)
    if validation is not None and validation_loss is None and (keyed or state is not None):
        raise ValueError(
            "validation_loss is required with keyed or state: it should run the model in "
            "inference mode, with no dropout and no update of the state"
        )
    if precision.under_transformation():
        checks.host_only(validation=validation, checkpoint=checkpoint, devices=devices)
        checks.host_only(callback=callback, progress=progress)

    settings = Settings(
        steps=checks.optional_count("steps", steps) or MAX_STEPS,
        epochs=checks.optional_count("epochs", epochs) or (1 if steps is None else None),
        evens_out=state is not None,  # statistics of a row or two would spoil it
        validate_every=checks.optional_count("validate_every", validate_every),
        patience=checks.optional_count("patience", patience),
        checkpoint_every=checks.optional_count("checkpoint_every", checkpoint_every),
        resume=resume,
        record_every=checks.optional_count("record_every", record_every),
        record_params=bool(record_params),
        progress=progress,
        callback=callback,
    )
    inputs = Inputs(
        data,
        checks.count("batch_size", batch_size),
        sampling,
        allow_nan,
        validation,
        validation_loss,
    )
    layout = layout_of(x0, trainable)
    problem = Problem(
        loss,
        rule,
        layout,
        (),
        seed_words(seed),
        seed_key(seed) if keyed else None,
        state is not None,
        has_aux,
        _first_averaged(average),
    )
    with precision.scope(layout.float64):
        problem = dataclasses.replace(problem, args=prepare_args(args))
        start = _start(layout, state, rule_state)
        if precision.under_transformation():
            return _train_traced(problem, start, inputs, settings)
        with jax.set_mesh(None):  # the run has a mesh of its own
            result, warnings = _train(problem, start, inputs, settings, devices, checkpoint)
        if warnings:
            debugging.raise_at_source()
    if warnings:
        warn_short(" ".join(warnings))
    return result


def _needs(needed: str, value: Any, **options: Any) -> None:
    for name, given in options.items():
        if given is not None and value is None:
            raise ValueError(f"{name} was given without {needed}, which it needs")


def _first_averaged(average: Any) -> int | None:
    if isinstance(average, bool | np.bool_):
        return 0 if average else None
    return checks.count("average", average)


def _start(layout: Layout, state: PyTree, rule_state: PyTree) -> tuple[PyTree, PyTree, PyTree]:
    params = layout.start()
    if not precision.under_transformation():
        checks.finite("x0", params)

    def as_input(name: str, tree: PyTree) -> PyTree:
        for leaf in jax.tree.leaves(tree):
            if not (is_array(leaf) or isinstance(leaf, int | float | complex)):
                raise TypeError(f"{name} must hold only arrays and numbers, got {leaf!r}")
        return jax.tree.map(lambda x: precision.to_device(name, x), tree)

    return params, as_input("state", state), as_input("rule_state", rule_state)


def _train_traced(problem: Problem, start: Any, inputs: Inputs, settings: Settings) -> Result:
    table, order, settings = inputs.open_traced(settings)
    _check_limits(settings, start[0])
    return TracedRun(problem, start, table, order, settings).execute()


def _train(
    problem: Problem, start: Any, inputs: Inputs, settings: Settings, devices: Any, checkpoint: Any
) -> tuple[Result, list[str]]:
    placement = placement_of(devices, start[0])
    start, args, leaves = placement.off_mesh((start, problem.args, problem.layout.leaves))
    layout = dataclasses.replace(problem.layout, leaves=leaves)
    problem = dataclasses.replace(problem, args=args, layout=layout)
    with contextlib.ExitStack() as stack:
        validator = saver = saved = progress = None
        with failing_together(placement):
            if checkpoint is not None:
                folder = stack.enter_context(CheckpointFolder(checkpoint, writes=placement.leads))
                if saved := saving.newest(folder):  # a run keeps the batches that it began with
                    settings = dataclasses.replace(settings, evens_out=saved[0]["evens_out"])
            source, settings = inputs.open_data(
                settings, problem.seed_words, placement, total_bytes(start[0])
            )
            _check_limits(settings, start[0])
            batch = source.first_batch()
            with alongside(source.check):
                stepper = Stepper(
                    problem, placement, source.structure, batch, start, settings.record_params
                )
            if inputs.validation is not None:
                rows = inputs.open_validation(placement)
                validator = Validator(stepper, rows, inputs.validation_loss)
            if checkpoint is not None:
                saver = saving.Saver(folder, settings, stepper, source, validator, start)
        origin = stepper.point()
        if saver is not None:
            saving.check_shared(folder, saved, placement)
            progress, saved = saver.resume(saved) if saved else None, None
        run = Run(settings, stepper, source, validator, saver, origin, progress)
        result = run.execute()
        return result, run.warnings(result)


def _check_limits(settings: Settings, params: PyTree) -> None:
    if settings.steps > MAX_STEPS:
        raise ValueError(
            f"the run would take {settings.steps:,} steps, and at most {MAX_STEPS:,} can be "
            "counted; lower epochs or steps, or raise batch_size"
        )
    if settings.epochs is None:
        recorded = params if settings.record_params else None
        check_history_fits(settings.steps, settings.record_every, recorded)
