"""When a stochastic run saves itself, and whether a checkpoint is its own."""

import dataclasses
import time
import warnings
from collections.abc import Callable
from typing import Any

import jax

from jaxgd._train.checkpoint import format_1
from jaxgd._train.checkpoint.files import Checkpoint
from jaxgd._train.checkpoint.folder import CheckpointFolder
from jaxgd._train.checkpoint.identity import FUNCTIONS, LAYOUT, Identity
from jaxgd._train.data.source import Comparison, Source
from jaxgd._train.observers import Observer
from jaxgd._train.progress import Progress, pack, unpack_progress, unpack_state
from jaxgd._train.run import Run
from jaxgd._train.settings import Settings
from jaxgd._train.stepper import Stepper

SAVE_SECONDS = 60.0
_SAVING_SHARE = 0.05
_NEVER_FORCED = (LAYOUT, "average")


class Saver(Observer):
    def __init__(
        self,
        folder: CheckpointFolder,
        settings: Settings,
        identity: Callable[[], Identity],
        sources: dict[str, Source],
    ) -> None:
        self._folder, self._settings, self._identity = folder, settings, identity
        self._sources, self.period = sources, settings.checkpoint_every
        self._due_at = time.monotonic() + SAVE_SECONDS
        self._saved: tuple[int, ...] = ()

    def observe(self, run: Run) -> None:
        if step := run.progress.step:
            self._identity()  # before the caller can change what the loss captures
        is_due = step % self.period == 0 if self.period else time.monotonic() > self._due_at
        if run.stepper.placement.lockstep.vote(is_due)[0, 0] and not run.is_at_budget:
            self.save(run)

    def save(self, run: Run) -> None:
        """Every process must call it. A run that has blown up is not saved."""
        progress, lockstep = run.progress, run.stepper.placement.lockstep
        if not progress.records.used or self._saved == _mark(progress) or run.rise().blown_up:
            return
        began, position = time.monotonic(), progress.position
        checkpoint = pack(run.stepper, run.state, progress)
        checkpoint.description.update(
            identity=dataclasses.asdict(self._identity()),
            last_batch=self._settings.last_batch,
            first_batch=[x.shape for x in self._sources["data"].batch_shapes],
        )
        if position is not None:
            checkpoint.loaders.append(position.to_json(lockstep))
        self._folder.save(progress.step, checkpoint)
        lockstep.vote()
        self._saved, now = _mark(progress), time.monotonic()
        self._due_at = now + max(SAVE_SECONDS, (now - began) / _SAVING_SHARE)

    def resume(self, saved: Checkpoint, stepper: Stepper, start: Any) -> Run:
        settings, description = self._settings, saved.description
        differences, unchecked = self._compare(saved, start)
        position, of_data = self._sources["data"].resume()
        differences, unchecked = differences | of_data.differences, unchecked + of_data.unchecked
        if not settings.patience:  # validations then only watch the run
            differences.pop("validate_every", None)
        rule_state = saved.group("rule_state", jax.tree.leaves(stepper.shapes.rule_state))
        if LAYOUT not in differences and rule_state is None:
            differences["rule"] = (
                "the rule has a state of another structure, as when its learning rate "
                "becomes a schedule"
            )
        self._refuse(differences, description)
        saved_rule = description.get("identity", {}).get("digests", {}).get("rule")
        if settings.resume == "force" and saved_rule != self._identity().digests["rule"]:
            differences["rule"] = "the rule may be another"
        progress = unpack_progress(saved, stepper, settings, differences)
        if settings.patience and progress.validations.longest_wait >= settings.patience:
            earlier = f"patience={settings.patience} would have ended it earlier"
            self._refuse({"patience": earlier}, description)
        if unchecked and settings.resume != "force":
            warnings.warn(
                f"Resuming checkpoint {self._folder.path} at step {progress.step:,} without being "
                f"able to check {'; '.join(unchecked)}. If any has changed, use another folder.",
                RuntimeWarning,
                stacklevel=4,
            )
        progress.position, self._saved = position, _mark(progress)
        stepper.placement.lockstep.vote()
        return Run(stepper, settings, unpack_state(saved, stepper, "rule" in differences), progress)

    def _compare(self, saved: Checkpoint, start: Any) -> Comparison:
        if format_1.is_format_1(saved):
            return format_1.compare(self._identity(), saved, start, self._sources)
        return self._identity().compare(Identity(**saved.description["identity"]))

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


def _mark(progress: Progress) -> tuple[int, ...]:
    return progress.step, progress.epoch, len(progress.validations.steps), bool(progress.closing)
