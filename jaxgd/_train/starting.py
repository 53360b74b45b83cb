"""Put a run together from its job, and carry it out: eagerly, or under a transformation."""

import contextlib
import functools

from jaxgd._core.result import Result
from jaxgd._core.status import Cause
from jaxgd._core.trees import total_bytes
from jaxgd._train import rule_maker
from jaxgd._train.checkpoint import format_1
from jaxgd._train.checkpoint.files import Checkpoint
from jaxgd._train.checkpoint.folder import CheckpointFolder
from jaxgd._train.checkpoint.identity import FUNCTIONS, identify
from jaxgd._train.checkpoint.saving import Saver
from jaxgd._train.data.prefetch import alongside
from jaxgd._train.driving import TrainDriver
from jaxgd._train.job import Job
from jaxgd._train.patient_run import PatientRun
from jaxgd._train.progress import Progress
from jaxgd._train.run import Run
from jaxgd._train.scoring import Scorer
from jaxgd._train.step import Start
from jaxgd._train.stepper import Stepper
from jaxgd._train.traced import TracedRun, validation_of
from jaxgd._train.validation import Validator
from jaxgd._train.validation_function import FunctionValidator, is_function


def train_traced(job: Job) -> Result:
    """Train under `jit`, `vmap` or `grad`."""
    inputs = job.inputs
    table, order, settings = inputs.open_traced(job.settings)
    job.check_limits(settings)
    step = job.step(job.steps_for_rule(settings))
    stepper = Stepper(step, table.schema, table.batch_shapes(order.size), job.start, settings)
    validate = None
    if held_out := inputs.traced_validation():
        scorer = Scorer(stepper, held_out.schema, inputs.validation_loss)
        validate = validation_of(scorer, held_out, inputs.batch_size)
    kind = PatientRun if settings.patience else TracedRun
    return kind(stepper, table, order, inputs.seed_words, settings).execute(validate)


def train_eagerly(job: Job) -> tuple[Result, list[str] | None]:
    """Train eagerly. Gives the result and its warnings, which are `None` after a late Ctrl-C."""
    inputs, placement, lockstep = job.inputs, job.placement, job.placement.lockstep
    if placement.spans_processes:
        job.check_same_in_all_processes()
    start = placement.put(job.start)
    with contextlib.ExitStack() as stack:
        saver = saved = None
        if job.checkpoint is not None:
            folder = CheckpointFolder(job.checkpoint, lockstep, job.kept_checkpoints)
            stack.enter_context(folder)
            if saved := folder.newest():
                saved = format_1.migrated(saved)
        source, settings = inputs.open_data(
            job.settings,
            placement,
            total_bytes(start.params),
            job.bytes_to_come,
            job.checkpoint is not None,
            saved,
        )
        job.check_limits(settings)
        planned_steps = job.steps_for_rule(settings)
        step = job.step(planned_steps)
        with alongside(source.prepare):
            stepper = Stepper(step, source.schema, source.batch_shapes, start, settings)
        sources = {"data": source}
        validator: Validator | FunctionValidator | None = None
        if is_function(inputs.validation):
            validator = FunctionValidator(stepper, inputs.validation, inputs.function_scope())
        elif inputs.validation is not None:
            to_come = functools.partial(job.bytes_to_come, settings)
            sources["validation"] = inputs.open_validation(placement, to_come)
            validator = Validator(stepper, sources["validation"], inputs.validation_loss)
        if job.checkpoint is not None:
            identity = identify(settings, stepper, source, validator, start, inputs.seed_words)
            saver, stepper.while_compiling = Saver(folder, settings, identity, sources), identity
            stack.callback(setattr, stepper, "while_compiling", None)  # a cycle would hold arrays
        if saver and saved:
            run, saved = _resumed(job, saver, saved, stepper, start), None
        else:
            lockstep.vote(tag="a fresh start")
            run = Run(stepper, settings, stepper.first_state(), Progress.blank(stepper, settings))
        driver = TrainDriver(run, source, validator, saver, job.began)
        result = driver.execute()
        if driver.interrupted and lockstep.size == 1:
            return result, None
        return result, driver.warnings(result) + _other_length(result, planned_steps)


def _resumed(job: Job, saver: Saver, saved: Checkpoint, stepper: Stepper, start: Start) -> Run:
    """The run that goes on from `saved`."""
    try:
        return saver.resume(saved, stepper, (job.loss.layout.leaves, start[1:]))
    except ValueError as error:
        if rule_maker.needs_length(job.rule) and FUNCTIONS["rule"] in str(error):
            error.add_note(rule_maker.RESUME_NOTE)
        raise


def _other_length(result: Result, planned_steps: int | None) -> list[str]:
    """A warning if an iterable's `len` has misled the rule about the run's length."""
    if planned_steps in (None, result.steps) or result.cause != Cause.BUDGET_USED:
        return []
    return [
        f"The rule was made for {planned_steps:,} steps, from len(data), but the run took "
        f"{result.steps:,}. Give steps in place of epochs."
    ]
