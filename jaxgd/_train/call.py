"""`jaxgd.train`: minibatch descent."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxgd._core import checks, debugging, hardware, precision
from jaxgd._core.arguments import prepare_args
from jaxgd._core.layout import layout_of
from jaxgd._core.recording import check_history_fits
from jaxgd._core.result import Result
from jaxgd._core.status import Cause, Interrupted, warn_short
from jaxgd._core.trees import PyTree, is_array, total_bytes
from jaxgd._train.averaging import Averaging
from jaxgd._train.checkpoint import format_1
from jaxgd._train.checkpoint.folder import CheckpointFolder
from jaxgd._train.checkpoint.identity import identify
from jaxgd._train.checkpoint.saving import Saver
from jaxgd._train.data.order import SAMPLINGS, seed_key, seed_words
from jaxgd._train.data.prefetch import alongside
from jaxgd._train.devices.consensus import check_alike
from jaxgd._train.devices.placement import Placement, placement_of
from jaxgd._train.devices.sharding import CallersView
from jaxgd._train.driving import TrainDriver
from jaxgd._train.inputs import Inputs
from jaxgd._train.progress import Progress
from jaxgd._train.run import Run
from jaxgd._train.settings import Settings
from jaxgd._train.step import TrainStep
from jaxgd._train.stepper import Stepper
from jaxgd._train.traced import TracedRun
from jaxgd._train.validation import Scorer, Validator

MAX_STEPS = checks.MAX_COUNT - 2**20  # a block may look a little past the last step


def train(
    loss: Callable[..., Any],
    x0: PyTree,
    data: Any,
    rule: Any,
    *,
    args: tuple[Any, ...] = (),
    batch_size: int = 32,
    microbatch: int | None = None,
    drop_last: bool = False,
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
    average: bool | int | float = False,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    resume: str = "same",
    rule_state: PyTree = None,
    devices: Any = None,
    allow_nan: bool = False,
    record_every: int | None = None,
    record_params: bool = False,
    progress: bool | None = None,
    log: Callable[[int, dict[str, float]], Any] | None = None,
    callback: Callable[[Result], Any] | None = None,
) -> Result:
    """Minimise a mean loss over `data`, one minibatch at a time.

    Args:
        loss: `loss(params, batch, *args)`, the mean over a batch that has `data`'s structure.
        x0: The start, any pytree. Its floating leaves are trained, and set the precision.
            Leaves on a mesh keep their shardings.
        data: A pytree of arrays with equal row counts (JAX, NumPy, `np.memmap` or SciPy sparse),
            or an iterable of ready batches. A list is a pytree, so pass `iter(batches)`. With
            `None` and `steps`, each batch is `None`.
        rule: Any optax `GradientTransformation`.
        args: Further arguments of `loss` and `validation_loss`.
        batch_size: Rows in a batch of arrays. An epoch's last batch may be shorter. With
            `state`, a tiny one is evened out with the batch before.
        microbatch: Compute each batch's gradient in pieces of at most this many rows.
        drop_last: Leave out each epoch's short batch.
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
        validation_loss: Like `loss`, but with no key, and returning a scalar or
            `(value, metrics)`. It defaults to `loss`, and is required with `keyed` or `state`.
        validate_every: Steps between validations; `None` is once an epoch.
        patience: Stop after this many validations with no improvement. The best point is returned.
        average: Return the mean of the iterates. An integer leaves out that many first steps.
            A float below 1 is the decay of an exponential moving average.
        checkpoint: A folder. Repeating the call resumes from it, also with a larger budget.
        checkpoint_every: Steps between saves; `None` is once a minute, or as seldom as keeps
            saving under 5% of the time. The end is saved too.
        resume: `"same"` refuses the checkpoint of a different run; `"force"` continues it.
        rule_state: An earlier result's `rule_state`, to go on from its `params`.
        devices: A list of devices or a mesh, over which each batch is split.
        allow_nan: Accept NaN in the data, for a loss that masks it.
        record_every: Steps between records; `None` keeps at most about 10,000, evenly spaced.
        record_params: Keep the parameters in each record.
        progress: Show a bar; `None` shows one after two seconds in a terminal or a notebook.
        log: Gets the step and a dict of floats, for each record and each validation.
        callback: Gets the `Result` so far after each chunk of steps, or at each record if
            `record_every` is given. Returning `True` stops the run.

    Returns:
        A `Result` whose `value` is the validation loss at `params`, or `None` without validation.

    Raises:
        Interrupted: On Ctrl-C, after saving. Its `result` holds the run so far.
    """
    traced = precision.under_transformation()
    placement = placement_of(None, None) if traced else placement_of(devices, x0)
    with placement.lockstep.failing_together():
        checks.function("loss", loss)
        checks.rule(rule)
        checks.choice("sampling", sampling, SAMPLINGS)
        checks.choice("resume", resume, ("same", "force"))
        _check_functions(validation_loss, log, callback)
        if epochs is not None and steps is not None:
            raise ValueError(
                f"give epochs or steps, not both; got epochs={epochs} and steps={steps}"
            )
        if data is None and steps is None:
            raise ValueError("data=None needs steps, since there are no epochs to count")
        _needs("validation", validation, validation_loss=validation_loss, patience=patience)
        _needs("validation", validation, validate_every=validate_every)
        _needs("checkpoint", checkpoint, checkpoint_every=checkpoint_every)
        _needs("data", data, microbatch=microbatch)
        if validation is not None and validation_loss is None and (keyed or state is not None):
            raise ValueError(
                "validation_loss is required with keyed or state: it should run the model in "
                "inference mode, with no dropout and no update of the state"
            )
        if traced:
            checks.host_only(patience=patience, checkpoint=checkpoint, devices=devices)
            checks.host_only(log=log, callback=callback, progress=progress)
        if placement.lockstep.vote(log is not None).any():  # a log changes the compiled step
            log = log or (lambda step, scalars: None)

        settings = Settings(
            steps=checks.optional_count("steps", steps) or MAX_STEPS,
            epochs=checks.optional_count("epochs", epochs) or (1 if steps is None else None),
            # Statistics of a row or two would spoil a model state.
            last_batch="drop" if drop_last else "keep" if state is None else "even",
            validate_every=checks.optional_count("validate_every", validate_every),
            patience=checks.optional_count("patience", patience),
            checkpoint_every=checks.optional_count("checkpoint_every", checkpoint_every),
            resume=resume,
            record_every=checks.optional_count("record_every", record_every),
            record_params=bool(record_params),
            progress=progress,
            log=log,
            callback=callback,
        )
        size = checks.count("batch_size", batch_size)
        inputs = Inputs(
            data, size, sampling, seed_words(seed), allow_nan, validation, validation_loss
        )
        layout = layout_of(x0, trainable)
        if placement.given is not None:
            layout = dataclasses.replace(layout, returns_numpy=False)
        with precision.scope(layout.float64), _on_devices(placement, traced):
            start = layout.start(), _as_input("state", state), _as_input("rule_state", rule_state)
            step = TrainStep(
                loss,
                rule,
                layout,
                CallersView.of(placement, layout.leaves, prepare_args(args), start[1]),
                seed_key(seed) if keyed else None,
                state is not None,
                has_aux,
                _averaging(average),
                checks.optional_count("microbatch", microbatch),
            )
            if traced:
                return _train_traced(step, start, inputs, settings)
            if placement.spans_processes:
                _check_same_call(step, start, inputs, settings, checkpoint)
            with np.errstate(all="ignore"):  # a run that goes wrong says so in its own words
                result, warnings = _train(step, placement.put(start), inputs, settings, checkpoint)
            if warnings:
                debugging.raise_at_source()
    if result.cause == Cause.CTRL_C or warnings is None:
        raise Interrupted(result)
    if warnings:
        warn_short(" ".join(warnings))
    return result


def _check_functions(validation_loss: Any, log: Any, callback: Any) -> None:
    for name, given in (("validation_loss", validation_loss), ("log", log), ("callback", callback)):
        if given is not None:
            checks.function(name, given)
    if log is not None:
        checks.takes("log", log, "step", "scalars")


def _needs(needed: str, value: Any, **options: Any) -> None:
    for name, given in options.items():
        if given is not None and value is None:
            raise ValueError(f"{name} was given without {needed}, which it needs")


def _averaging(average: Any) -> Averaging | None:
    if isinstance(average, bool | np.bool_):
        return Averaging(0) if average else None
    if isinstance(average, float | np.floating) and not (average > 1 and average % 1 == 0):
        return Averaging(checks.number_between("average, as a decay,", average, 0, 1))
    return Averaging(checks.count("average", average))


def _as_input(name: str, tree: PyTree) -> PyTree:
    for leaf in jax.tree.leaves(tree):
        if not (is_array(leaf) or isinstance(leaf, int | float | complex)):
            raise TypeError(f"{name} must hold only arrays and numbers, got {leaf!r}")
    return jax.tree.map(lambda x: precision.to_device(name, x), tree)


def _check_same_call(
    step: TrainStep, start: Any, inputs: Inputs, settings: Settings, checkpoint: Any
) -> None:
    arrays = {"x0": step.view.leaves, "state or rule_state": start[1:], "args": step.view.args}
    names = "steps", "epochs", "validate_every", "patience", "record_every", "record_params"
    options = {name: getattr(settings, name) for name in names} | {
        "seed": np.asarray(inputs.seed_words).tolist(),
        "batch_size, sampling or drop_last": (
            inputs.batch_size,
            inputs.sampling,
            settings.last_batch,
        ),
        "microbatch or average": (step.microbatch, step.averaging),
        "the use of validation": inputs.validation is None,
        "the use of checkpoint": checkpoint is None,
    }
    check_alike(step.view.placement.lockstep, options, arrays)


def _on_devices(placement: Placement, traced: bool) -> contextlib.ExitStack:
    """An eager run has a mesh of its own, and new arrays go to its device."""
    stack = contextlib.ExitStack()
    if not traced:
        stack.enter_context(jax.set_mesh(None))
        if placement.device != hardware.default_device():
            stack.enter_context(jax.default_device(placement.device))
    return stack


def _train_traced(step: TrainStep, start: Any, inputs: Inputs, settings: Settings) -> Result:
    table, order, settings = inputs.open_traced(settings)
    _check_limits(settings, start[0])
    stepper = Stepper(step, table.schema, table.batch_shapes(order.size), start, settings)
    validate = None
    if held_out := inputs.traced_validation():
        scorer = Scorer(stepper, held_out.schema, inputs.validation_loss)
        validate = functools.partial(
            scorer.over_table, table=held_out, batch_size=inputs.batch_size
        )
    return TracedRun(stepper, table, order, inputs.seed_words, settings).execute(validate)


def _train(
    step: TrainStep, start: Any, inputs: Inputs, settings: Settings, checkpoint: Any
) -> tuple[Result, list[str] | None]:
    """The result, and the warnings about it, which are `None` after a late Ctrl-C."""
    placement, lockstep = step.view.placement, step.view.placement.lockstep
    with contextlib.ExitStack() as stack:
        validator = saver = saved = None
        if checkpoint is not None:
            folder = stack.enter_context(CheckpointFolder(checkpoint, lockstep))
            if saved := folder.newest():
                saved = format_1.migrated(saved)
        source, settings = inputs.open_data(
            settings, placement, total_bytes(start[0]), checkpoint is not None, saved
        )
        _check_limits(settings, start[0])
        with alongside(source.prepare):
            stepper = Stepper(step, source.schema, source.batch_shapes, start, settings)
        sources = {"data": source}
        if inputs.validation is not None:
            sources["validation"] = inputs.open_validation(placement)
            validator = Validator(stepper, sources["validation"], inputs.validation_loss)
        if checkpoint is not None:
            identity = identify(settings, stepper, source, validator, start, inputs.seed_words)
            saver, stepper.while_compiling = Saver(folder, settings, identity, sources), identity
            stack.callback(setattr, stepper, "while_compiling", None)  # a cycle would hold arrays
        if saver and saved:
            run, saved = saver.resume(saved, stepper, (step.layout.leaves, start[1:])), None
        else:
            lockstep.vote()
            run = Run(stepper, settings, stepper.start(), Progress.blank(stepper, settings))
        driver = TrainDriver(run, source, validator, saver)
        result = driver.execute()
        is_late = driver.interrupted and lockstep.size == 1
        return result, None if is_late else driver.warnings(result)


def _check_limits(settings: Settings, params: PyTree) -> None:
    if settings.steps > MAX_STEPS:
        raise ValueError(
            f"the run would take {settings.steps:,} steps, and at most {MAX_STEPS:,} can be "
            "counted; lower epochs or steps, or raise batch_size"
        )
    if settings.epochs is None:
        recorded = params if settings.record_params else None
        check_history_fits(settings.steps, settings.record_every, recorded)
