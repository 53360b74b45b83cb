"""When a stochastic run saves itself, and whether a checkpoint is its own."""

import dataclasses
import time
import warnings
from typing import Any

from jaxgd._core.trees import PyTree
from jaxgd._data.lockstep import failing_together
from jaxgd._data.placement import Placement
from jaxgd._engine.checkpoint_folder import CheckpointFolder, Contents
from jaxgd._engine.stochastic import format_1
from jaxgd._engine.stochastic.identity import FUNCTIONS, LAYOUT, Comparison, Identity, identify
from jaxgd._engine.stochastic.progress import Progress, fits_rule, pack, unpack
from jaxgd._engine.stochastic.settings import Settings
from jaxgd._engine.stochastic.stepper import Stepper
from jaxgd._engine.stochastic.validation import Validator

SAVE_SECONDS = 60.0
_NEVER_FORCED = (LAYOUT, "average")


def newest(folder: CheckpointFolder) -> Contents | None:
    """The checkpoint to resume from, in today's format."""
    contents = folder.newest()
    return format_1.migrated(contents) if contents and format_1.is_format_1(contents) else contents


def check_shared(folder: CheckpointFolder, contents: Contents | None, placement: Placement) -> None:
    if len(set(placement.gather([contents[0]["step"] if contents else 0])[:, 0])) > 1:
        raise ValueError(f"checkpoint {folder.path} must be a folder that all hosts share")


class Saver:
    def __init__(
        self,
        folder: CheckpointFolder,
        settings: Settings,
        stepper: Stepper,
        source: Any,
        validator: Validator | None,
        start: tuple[PyTree, PyTree, PyTree],
    ) -> None:
        self._folder, self._settings, self._stepper = folder, settings, stepper
        self._source, self._validator, self._start = source, validator, start
        self._identity = identify(settings, stepper, source, validator, start)
        self._saved_at = time.monotonic()
        self._saved: tuple[int, ...] = ()

    def resume(self, contents: Contents) -> Progress:
        """The run's saved progress, with its carry loaded."""
        settings, stepper = self._settings, self._stepper
        with failing_together(stepper.placement):
            differences, unchecked = self._compare(contents)
            if not settings.patience:  # validations then only watch the run
                differences.pop("validate_every", None)
            if not (LAYOUT in differences or fits_rule(contents, stepper)):
                differences["rule"] = (
                    "the rule has a state of another structure, as when its learning rate "
                    "becomes a schedule"
                )
            self._refuse(differences, contents[0])
            if settings.resume == "force" and not self._knows_rule(contents):
                differences["rule"] = "the rule may be another"
            progress = unpack(contents, stepper, settings, differences)
            if settings.patience and progress.validation.longest_wait >= settings.patience:
                earlier = f"patience={settings.patience} would have ended it earlier"
                self._refuse({"patience": earlier}, contents[0])
        if unchecked and settings.resume != "force":
            warnings.warn(
                f"Resuming checkpoint {self._folder.path} at step {progress.step:,} without being "
                f"able to check {'; '.join(unchecked)}. If any has changed, use another folder.",
                RuntimeWarning,
                stacklevel=4,
            )
        self._saved = _mark(progress)
        return progress

    def _compare(self, contents: Contents) -> Comparison:
        if format_1.is_format_1(contents):
            start = self._stepper.problem.layout.leaves, self._start[1:]
            sources = {"data": self._source}
            if self._validator is not None:
                sources["validation"] = self._validator.source
            return format_1.compare(self._identity, contents, start, sources)
        description = contents[0]
        differences, unchecked = self._identity.compare(Identity(**description["identity"]))
        if "data" not in differences and (used := description["batches"]):
            if remark := self._source.replay(*used):
                differences["data"] = remark
            elif self._source.is_past_checksums:
                unchecked.append(f"the data after batch {used[0]:,}")
        return Comparison(differences, unchecked)

    def _knows_rule(self, contents: Contents) -> bool:
        saved = contents[0].get("identity")
        return saved is not None and saved["digests"]["rule"] == self._identity.digests["rule"]

    def _refuse(self, differences: dict[str, str], saved: dict[str, Any]) -> None:
        settings, path = self._settings, self._folder.path
        impossible = [differences[name] for name in _NEVER_FORCED if name in differences]
        if impossible or (differences and settings.resume != "force"):
            # Other arrays and shapes change a trace too, and say more.
            causes = [words for topic, words in differences.items() if topic not in FUNCTIONS]
            forced = "" if impossible else ', or pass resume="force" to continue it all the same'
            raise ValueError(
                f"checkpoint {path} belongs to another run: "
                f"{'; '.join(impossible or causes or differences.values())}. "
                f"Use another folder{forced}."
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
            description, arrays = pack(self._stepper, progress)
            description |= {
                "identity": dataclasses.asdict(self._identity),
                "batches": self._source.used(progress.step, progress.epoch),
                "evens_out": self._settings.evens_out,
            }
            self._folder.save(progress.step, (description, arrays))
        self._saved, self._saved_at = _mark(progress), time.monotonic()


def _mark(progress: Progress) -> tuple[int, ...]:
    return progress.step, progress.epoch, len(progress.validation.steps)
