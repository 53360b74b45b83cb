"""Go on from a checkpoint, if it is this run's."""

import warnings
from pathlib import Path

import jax

from jaxgd._core.trees import PyTree
from jaxgd._train.checkpoint import format_1
from jaxgd._train.checkpoint.contents import unpack_progress, unpack_state
from jaxgd._train.checkpoint.files import Checkpoint
from jaxgd._train.checkpoint.identity import FUNCTIONS, LAYOUT, Identity
from jaxgd._train.data.source import Source
from jaxgd._train.run import Run
from jaxgd._train.settings import Settings
from jaxgd._train.stepper import Stepper

_NEVER_FORCED = (LAYOUT, "average")


def resumed_run(
    saved: Checkpoint,
    folder: Path,
    stepper: Stepper,
    settings: Settings,
    *,
    identity: Identity,
    sources: dict[str, Source],
    start: PyTree,
) -> Run:
    """The run at the saved step, with its data moved there. Every process must call it.

    Another run's checkpoint is refused, unless `settings` force it. A warning names what could not
    be compared. `start` has the leaves of `x0`, `state` and `rule_state`, for format 1.
    """
    is_forced = settings.resume == "force"
    if format_1.is_format_1(saved):
        differences, unchecked = format_1.compare(identity, saved, start, sources)
    else:
        differences, unchecked = identity.compare(Identity(**saved.description["identity"]))
    position, of_data = sources["data"].resume()
    differences, unchecked = differences | of_data.differences, unchecked + of_data.unchecked
    if not settings.patience:  # validations then only watch the run
        differences.pop("validate_every", None)
    rule_state = saved.group("rule_state", jax.tree.leaves(stepper.shapes.rule_state))
    if LAYOUT not in differences and rule_state is None:
        differences["rule"] = (
            "the rule has a state of another structure, as when its learning rate "
            "becomes a schedule"
        )
    _refuse_differences(folder, differences, is_forced)
    _refuse_smaller_budget(folder, saved, settings)

    progress = unpack_progress(saved, stepper, settings, differences)
    progress.position = position
    if settings.patience and progress.validations.longest_wait >= settings.patience:
        earlier = f"patience={settings.patience} would have ended it earlier"
        _refuse_differences(folder, {"patience": earlier}, is_forced)
    if unchecked and not is_forced:
        warnings.warn(
            f"Resuming checkpoint {folder} at step {progress.step:,} without being "
            f"able to check {'; '.join(unchecked)}. If any has changed, use another folder.",
            RuntimeWarning,
            stacklevel=5,
        )
    # Under other libraries the digests prove nothing, and the caller may have forced a new rule.
    saved_rule = saved.description.get("identity", {}).get("digests", {}).get("rule")
    new_rule = "rule" in differences or (is_forced and saved_rule != identity.digests["rule"])
    stepper.placement.lockstep.vote(tag="a resumed run")
    return Run(stepper, settings, unpack_state(saved, stepper, new_rule), progress)


def _refuse_differences(folder: Path, differences: dict[str, str], is_forced: bool) -> None:
    if causes := [differences[topic] for topic in _NEVER_FORCED if topic in differences]:
        remedy = "Use another folder."
    elif differences and not is_forced:
        # Other arrays and shapes change a trace too, and say more.
        causes = [words for topic, words in differences.items() if topic not in FUNCTIONS]
        causes = causes or list(differences.values())
        remedy = 'Use another folder, or pass resume="force" to continue it all the same.'
    else:
        return
    raise ValueError(f"checkpoint {folder} belongs to another run: {'; '.join(causes)}. {remedy}")


def _refuse_smaller_budget(folder: Path, saved: Checkpoint, settings: Settings) -> None:
    step, epochs_begun = saved.description["step"], saved.description["epoch"]
    if step > saved.description["epoch_start"]:
        epochs_begun += 1
    if step > settings.steps or (settings.epochs is not None and epochs_begun > settings.epochs):
        raise ValueError(
            f"checkpoint {folder} is at step {step:,}, past the steps or epochs asked "
            "for. Ask for at least as many, or use another folder."
        )
