"""When a stochastic run saves itself, and whether a checkpoint is its own."""

import time
from typing import Any

import jax
import numpy as np

from jaxgd._core.trees import PyTree, named_leaves
from jaxgd._data.lockstep import failing_together
from jaxgd._engine.checkpoint_folder import CheckpointFolder, Contents
from jaxgd._engine.stochastic import identity
from jaxgd._engine.stochastic.progress import Progress, fits_rule, pack, saved_identity, unpack
from jaxgd._engine.stochastic.settings import Settings
from jaxgd._engine.stochastic.stepper import Stepper
from jaxgd._engine.stochastic.validation import Validator

SAVE_SECONDS = 60.0
_NEVER_FORCED = ("the parameters' layout", "average")


class Saver:
    def __init__(
        self,
        folder: CheckpointFolder,
        settings: Settings,
        stepper: Stepper,
        run_identity: identity.Identity,
    ) -> None:
        self._folder, self._settings, self._stepper = folder, settings, stepper
        self._identity = run_identity
        self._saved_at = time.monotonic()
        self._saved: tuple[int, ...] = ()

    def resume(self, fresh: Progress) -> Progress:
        """The run's saved progress, with its carry loaded; `fresh` if there is none."""
        placement = self._stepper.placement
        with failing_together(placement):
            contents = self._folder.newest()
        step = contents[0]["step"] if contents else 0
        if len(set(placement.gather([step])[:, 0])) > 1:
            raise ValueError(
                f"checkpoint {self._folder.path} must be a folder that all hosts share"
            )
        if contents is None:
            return fresh
        with failing_together(placement):
            return self._load(contents, fresh)

    def _load(self, contents: Contents, fresh: Progress) -> Progress:
        differences = self._identity.differences(saved_identity(contents), contents[0]["step"])
        if not (
            differences.keys() & {"rule", *_NEVER_FORCED} or fits_rule(contents, self._stepper)
        ):
            differences["rule"] = "the rule has a state of another structure"
        self._refuse(differences, contents[0])
        progress = unpack(contents, self._stepper, fresh, differences)
        self._saved = _mark(progress)
        return progress

    def _refuse(self, differences: dict[str, str], saved: dict[str, Any]) -> None:
        settings, path = self._settings, self._folder.path
        impossible = [differences[name] for name in _NEVER_FORCED if name in differences]
        if impossible or (differences and settings.resume != "force"):
            forced = "" if impossible else ', or pass resume="force" to continue it all the same'
            raise ValueError(
                f"checkpoint {path} belongs to another run: "
                f"{'; '.join(impossible or differences.values())}. Use another folder{forced}."
            )
        epochs_begun = saved["epoch"] + (saved["step"] > saved["epoch_start"])
        if saved["step"] > settings.steps or epochs_begun > (settings.epochs or epochs_begun):
            raise ValueError(
                f"checkpoint {path} is at step {saved['step']:,}, past the steps or epochs asked "
                "for. Ask for at least as many, or use another folder."
            )

    def is_due(self, step: int) -> bool:
        every = self._settings.checkpoint_every
        return step % every == 0 if every else time.monotonic() - self._saved_at > SAVE_SECONDS

    def save(self, progress: Progress) -> None:
        if (
            self._stepper.placement.leads
            and progress.records.pieces
            and self._saved != _mark(progress)
        ):
            self._folder.save(progress.step, pack(self._stepper, progress, self._identity))
        self._saved, self._saved_at = _mark(progress), time.monotonic()


def _mark(progress: Progress) -> tuple[int, ...]:
    return progress.step, progress.epoch, len(progress.validation.steps)


def identify(
    settings: Settings,
    stepper: Stepper,
    source: Any,
    validator: Validator | None,
    start: tuple[PyTree, PyTree, PyTree],
) -> identity.Identity:
    problem, (params, _, _) = stepper.problem, start
    state = stepper.placement.local(stepper.carry.state)
    data_facts, sample = source.identity()
    facts = {
        "the parameters' layout": [
            f"{path}: {x.dtype.name}{list(x.shape)}" for path, x in named_leaves(params, "x0")
        ],
        **data_facts,
        "seed": int.from_bytes(np.asarray(problem.seed_words, ">u4").tobytes()),
        "average": problem.average_from,
        "validate_every": settings.validate_every,
        "patience's use": settings.patience is not None,
        "record_every": settings.record_every,
        "record_params": settings.record_params,
        "the metrics' count": len(stepper.outcome_shape.figures) - 1,
    }
    batch = stepper.batch_structure.unflatten(source.first_batch())
    sketches = identity.probe(problem, params, state, batch)
    sketches["start"] = identity.sketch((problem.layout.leaves, start[1:]))
    sketches["data"] = identity.sketch(sample)
    if validator is not None:
        sketches["validation"] = identity.sketch(validator.source.identity()[1])
        value = validator.on_first_batch(params, state, identity.nudged)
        sketches["validation_loss"] = np.array([[value, abs(value)]])
    computed_by = f"jax {jax.__version__} on {stepper.placement.device.device_kind}"
    # An accelerator picks its kernels by timing them, and they round differently.
    loss_repeats = stepper.placement.on_cpu or problem.layout.float64
    return identity.Identity(facts, sketches, computed_by, loss_repeats)
