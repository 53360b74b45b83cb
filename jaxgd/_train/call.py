"""`jaxgd.train`: minibatch descent."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

import jax
import numpy as np
import optax

from jaxgd._core import checks, debugging, hardware, in_study, precision, transfers
from jaxgd._core.arguments import prepare_args
from jaxgd._core.layout import layout_of
from jaxgd._core.result import Result
from jaxgd._core.status import Cause, Interrupted, warn_short
from jaxgd._core.trees import PyTree, is_array
from jaxgd._train import validation_function
from jaxgd._train.averaging import Averaging
from jaxgd._train.checkpoint.folder import KEPT_BY_DEFAULT, kept_count
from jaxgd._train.data.order import SAMPLINGS, seed_key, seed_words
from jaxgd._train.devices.placement import Placement, placement_of
from jaxgd._train.devices.sharding import CallersView
from jaxgd._train.inputs import Inputs
from jaxgd._train.job import MAX_STEPS, CheckpointPath, Job
from jaxgd._train.loss import Loss
from jaxgd._train.rule_maker import MakeRule, check_rule
from jaxgd._train.settings import Settings
from jaxgd._train.starting import train_eagerly, train_traced
from jaxgd._train.step import Start

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")


def train(
    loss: Callable[..., PyTree],
    x0: PyTree,
    data: PyTree,
    rule: optax.GradientTransformation | MakeRule,
    *,
    args: tuple[PyTree, ...] = (),
    batch_size: int | None = None,
    microbatch: int | None = None,
    weight: Callable[[PyTree], jax.Array | float] | None = None,
    drop_last: bool = False,
    epochs: int | None = None,
    steps: int | None = None,
    seed: int | jax.Array = 0,
    sampling: str = "shuffle",
    keyed: bool = False,
    state: PyTree = None,
    has_aux: bool = False,
    trainable: PyTree = None,
    validation: PyTree = None,
    validation_loss: Callable[..., PyTree] | None = None,
    validate_every: int | None = None,
    patience: int | None = None,
    average: bool | int | float = False,
    checkpoint: CheckpointPath | None = None,
    checkpoint_every: int | None = None,
    keep_checkpoints: int | str = KEPT_BY_DEFAULT,
    resume: str = "same",
    rule_state: PyTree = None,
    devices: Sequence[jax.Device] | jax.sharding.Mesh | None = None,
    allow_nan: bool = False,
    record_every: int | None = None,
    record_params: bool = False,
    progress: bool | None = None,
    log: Callable[[int, dict[str, float]], object] | None = None,
    callback: Callable[[Result], object] | None = None,
) -> Result:
    """Minimise a mean loss over `data`, one minibatch at a time.

    A run has diverged if its loss, a parameter or the model state stops being finite, or if the
    loss ends over 10,000 times its start with a gradient 100 times the largest of the run's first
    tenth. It then warns, and returns a good point from shortly before, with no `rule_state`.

    Some rules take gradients away from their answer. What is validated and returned is the
    evaluation point of a schedule-free rule, the slow weights of an outermost `optax.lookahead`,
    and the last point of `optax.contrib.sam` that is not adversarial. Each adversarial move is a
    step with its own batch, except in SAM's opaque mode. For the last two rules, optax's own state
    is `result.rule_state.inner`.

    Args:
        loss: `loss(params, batch, *args)`, the mean over a batch that has `data`'s structure.
        x0: The start, any pytree. Its floating leaves are trained, and set the precision.
            Leaves on a mesh keep their shardings. A leaf of the rule's state is split like the
            parameter of the same place and shape, or else is copied to each device.
        data: A pytree of arrays with equal row counts (JAX, NumPy, `np.memmap` or SciPy sparse),
            `jaxgd.rows` of a data set, or an iterable of ready batches. A list is a pytree, so pass
            `iter(batches)`. With `None` and `steps`, each batch is `None`. Arrays may be read in
            place, so leave them unchanged. A run may have up to about 2**31 rows, and as many
            steps. Each new shape of an iterable's batches compiles.
        rule: Any optax `GradientTransformation`, or a function that makes one from `steps`, the
            run's length. An iterable with no `len` then needs `steps` in place of `epochs`.
        args: Further arguments of `loss` and `validation_loss`.
        batch_size: Rows in a batch, 32 by default. An epoch's last batch may be shorter. With
            `state`, one of at most two rows or a quarter of this shares the rows of the batch
            before: 65 rows come as 32, 17 and 16. So does a loader's, if its batches are dense and
            otherwise alike, and it is no iterator and has no state of its own. With an iterable,
            a `batch_size` that has no effect must be that of the first batch.
        microbatch: Compute each batch's gradient, and its validation, in pieces of at most this
            many rows. Each piece has its own key, and the model state from the piece before.
            Entries of `aux` with a value for each row are joined, integers that count rows are
            added up, and floats are averaged; other integers made from the rows are refused.
            Without `weight`, so is a loss that is not a mean over rows, which under `jit` or `vmap`
            gives the status `DIVERGED`. With floating `state`, rows that interact only warn.
        weight: `weight(batch)` is how much that batch's mean counts, such as its unmasked tokens.
            It weights microbatches, validation and the history. The default is the rows. A batch
            or piece of weight 0 adds nothing, even if its loss is NaN.
        drop_last: Leave out each epoch's short batch.
        epochs: Passes over the data. Give this or `steps`; neither means one epoch.
        steps: Updates to make.
        seed: An integer or a PRNG key. It fixes the order of the rows, and each step's key and
            its kind. `3` means `jax.random.key(3)`.
        sampling: `"shuffle"`, `"replace"`, `"sequential"`, or `"blocks"` for files larger than
            memory.
        keyed: Give `loss` a new `key=` at each step.
        state: Model state. `loss` then gets `state=` and returns `(value, new_state)`.
        has_aux: `loss` returns `(value, aux)`, or `(value, (new_state, aux))`. The scalars of
            `aux` are averaged into `history.metrics`.
        trainable: A tree of booleans that is a prefix of `x0`, or a predicate on its leaves.
        validation: Held-out data, in any form of `data`. Or a Python function of the parameters,
            and of `state=` if there is one, that returns a value to lower or `(value, metrics)`.
            Every process calls it, and the first one's answer counts.
        validation_loss: Like `loss`, but with no key, and returning a scalar or
            `(value, metrics)`. It defaults to `loss`; with `keyed` or `state`, data needs it.
            Without it, the scalars of a dict `aux` are the metrics.
        validate_every: Steps between validations; `None` is once an epoch.
        patience: Stop after this many validations with no improvement. The best point is returned,
            with its model state and rule state. NaN is no improvement, and warns. A validation
            does not count if a rule such as `optax.MultiSteps` has not moved the parameters since
            the one before. With a generator as data, give `validate_every` too.
        average: Return the mean of the iterates, and of the floating model state. An integer
            leaves out that many first steps. A float below 1 is the decay of a moving average,
            which is corrected so that it leans neither towards `x0` nor towards zero.
        checkpoint: A folder. Repeating the call resumes from it, also with a larger budget.
        checkpoint_every: Steps between saves; `None` is once a minute, or as seldom as keeps
            saving under 5% of the time. The end is saved too.
        keep_checkpoints: How many of the newest checkpoints stay in the folder, or `"all"`. A run
            that resumes with the default goes on keeping as many as before, if that was more.
        resume: `"same"` refuses the checkpoint of a different run; `"force"` continues it, with the
            new values of `optax.inject_hyperparams`. Arrays are compared by checksum, which reads
            them once, and functions by their traces, so names, prints and `jax.jit` do not count.
        rule_state: An earlier result's `rule_state`, to go on from its `params`.
        devices: A list of devices or a mesh, over which each batch is split.
        allow_nan: Accept NaN in the data, for a loss that masks it.
        record_every: Steps between records; `None` keeps at most about 10,000, evenly spaced.
        record_params: Keep the parameters in each record.
        progress: Show a bar; `None` shows one after two seconds in a terminal or a notebook.
        log: Gets the step and a dict of floats, for each record and each validation, in order but
            in bursts. A record's include `seconds` and `rows_per_second`, which count compiling,
            validating and saving too. A resumed run logs from its checkpoint on.
        callback: Gets the `Result` so far about four times a second, or at each record if
            `record_every` is given. Returning `True` stops the run. On a GPU, or if `x0` is
            NumPy's, each call copies the model and the rule's state. With `rules.lazy` on a CPU,
            NumPy tables come as read-only views.

    Returns:
        A `Result` whose `value` is the validation loss at `params`, or `None` without validation.
        Its `aux` and `grad_norm` are those of the last batch. `history.value` and `history.metrics`
        are means since the record before, and record 0 is the first batch at `x0`.
        `history.seconds` is `None` under `jit` or `vmap`, and in a study.

    Raises:
        Interrupted: On Ctrl-C, after saving. Its `result` holds the run so far. With
            `checkpoint`, SIGTERM is put off until the run is saved. This is then raised if a
            handler of the caller's lets the process live.
    """
    traced = precision.under_transformation()
    placement = placement_of(None, None) if traced else placement_of(devices, x0)
    with placement.lockstep.failing_together("the end of the call"):
        checks.function("loss", loss)
        check_rule(rule, rule_state)
        checks.choice("sampling", sampling, SAMPLINGS)
        checks.choice("resume", resume, ("same", "force"))
        _check_functions(validation_loss=validation_loss, weight=weight, log=log, callback=callback)
        if log is not None:
            checks.takes("log", log, "step", "scalars")
        if epochs is not None and steps is not None:
            raise ValueError(
                f"give epochs or steps, not both; got epochs={epochs} and steps={steps}"
            )
        if data is None and steps is None:
            raise ValueError("data=None needs steps, since there are no epochs to count")
        _needs("validation", validation, validation_loss=validation_loss, patience=patience)
        _needs("validation", validation, validate_every=validate_every)
        _needs("checkpoint", checkpoint, checkpoint_every=checkpoint_every)
        if (kept := kept_count(keep_checkpoints)) != KEPT_BY_DEFAULT:
            _needs("checkpoint", checkpoint, keep_checkpoints=keep_checkpoints)
        _needs("data", data, microbatch=microbatch, weight=weight)
        _check_validation(validation, validation_loss, keyed, has_state=state is not None)
        if traced:
            checks.host_only(patience=None if in_study.is_active() else patience)
            checks.host_only(checkpoint=checkpoint, devices=devices)
            checks.host_only(log=log, callback=callback, progress=progress)
        else:
            log, callback = _on_callers_mesh(log), _on_callers_mesh(callback)
        # A log changes the compiled step, so one process's log needs a stand-in in the others.
        if placement.lockstep.vote(log is not None, tag="the use of log").any():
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
        size = checks.optional_count("batch_size", batch_size)
        inputs = Inputs(
            data, size, sampling, seed_words(seed), allow_nan, validation, validation_loss
        )
        layout = layout_of(x0, trainable)
        if placement.given is not None:
            layout = dataclasses.replace(layout, returns_numpy=False)
        with precision.scope(layout.float64), _on_devices(placement, traced):
            start = Start(
                layout.start(), _as_input("state", state), _as_input("rule_state", rule_state)
            )
            job = Job(
                loss=Loss(
                    function=loss,
                    layout=layout,
                    view=CallersView.of(placement, layout.leaves, prepare_args(args), start.state),
                    has_state=state is not None,
                    has_aux=has_aux,
                    weight=weight,
                ),
                rule=rule,
                root_key=seed_key(seed) if keyed else None,
                averaging=Averaging.of(average),
                microbatch=checks.optional_count("microbatch", microbatch),
                start=start,
                inputs=inputs,
                settings=settings,
                checkpoint=checkpoint,
                kept_checkpoints=kept,
            )
            if traced:
                return train_traced(job)
            with np.errstate(all="ignore"):  # a run that goes wrong says so in its own words
                result, warnings = train_eagerly(job)
            if warnings:
                debugging.raise_at_source()
    if result.cause == Cause.CTRL_C or warnings is None:
        raise Interrupted(result)
    if warnings:
        warn_short(" ".join(warnings))
    return result


def _check_functions(**options: object) -> None:
    for name, given in options.items():
        if given is not None:
            checks.function(name, given)


def _check_validation(
    validation: PyTree, validation_loss: object, keyed: bool, has_state: bool
) -> None:
    if validation_function.is_function(validation):
        if validation_loss is not None:
            raise ValueError(
                "validation_loss scores batches of held-out data, but validation is a function, "
                "which does all of the scoring itself; leave one of them out"
            )
        validation_function.check_function(validation, has_state)
    elif validation is not None and validation_loss is None and (keyed or has_state):
        raise ValueError(
            "validation_loss is required with keyed or state: it should run the model in "
            "inference mode, with no dropout and no update of the state"
        )


def _needs(needed: str, value: object, **options: object) -> None:
    """Refuse any of the options that is given while the option named `needed` is not."""
    for name, given in options.items():
        if given is not None and value is None:
            raise ValueError(f"{name} was given without {needed}, which it needs")


def _on_callers_mesh(
    function: Callable[Arguments, Returned] | None,
) -> Callable[Arguments, Returned] | None:
    """`function`, to be called under the mesh and the transfer guard that are set now."""
    if function is None:
        return None
    mesh, function = jax.sharding.get_mesh(), transfers.guarded_as_now(function)

    def on_mesh(*args: Arguments.args, **options: Arguments.kwargs) -> Returned:
        with jax.set_mesh(mesh):
            return function(*args, **options)

    return function if mesh.empty else on_mesh


def _as_input(name: str, tree: PyTree) -> PyTree:
    """A tree of arrays and numbers, as JAX arrays of the run's precision."""
    for leaf in jax.tree.leaves(tree):
        if not (is_array(leaf) or isinstance(leaf, int | float | complex)):
            raise TypeError(f"{name} must hold only arrays and numbers, got {leaf!r}")
    return jax.tree.map(lambda x: precision.to_device(name, x), tree)


def _on_devices(placement: Placement, traced: bool) -> contextlib.ExitStack:
    """The scope of an eager run: no mesh of the caller's, and new arrays on the run's device."""
    stack = contextlib.ExitStack()
    if not traced:
        stack.enter_context(jax.set_mesh(None))
        if placement.device != hardware.default_device():
            stack.enter_context(jax.default_device(placement.device))
    return stack
