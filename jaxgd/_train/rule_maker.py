"""A rule that is given as a function of `steps`, the run's length."""

import functools
import inspect
from collections.abc import Callable
from typing import cast

import optax

from jaxgd._core import checks
from jaxgd._core.trees import PyTree

MakeRule = Callable[..., optax.GradientTransformation]

RESUME_NOTE = (
    "The rule is made from the run's length, so other epochs or steps change its whole schedule. "
    'With resume="force", the run keeps the rule\'s state and joins the new schedule at the saved '
    "step."
)


def check_rule(rule: optax.GradientTransformation | MakeRule, rule_state: PyTree) -> None:
    """Refuse what is neither a rule nor a function that can make one from `steps` alone."""
    if checks.is_rule(rule):
        return
    if not callable(rule) or (signature := _signature_with_steps(rule)) is None:
        hint = "; call it first, as in optax.adam(0.01)" if callable(rule) else ""
        raise TypeError(
            "rule must be an optax GradientTransformation, or a function that makes one and has a "
            f"parameter named steps, got {rule!r}{hint}"
        )
    try:
        signature.bind(steps=1)
    except TypeError as error:
        raise TypeError(
            f"rule must be callable as rule(steps=...): {error}. Set its other parameters with "
            "functools.partial."
        ) from None
    if rule_state is not None and not _has_steps_set(rule):
        raise ValueError(
            "rule_state cannot go on with a rule that is made from this run's length: the state "
            "has counted earlier steps, so the schedule would end too soon. Leave rule_state out, "
            "or make the rule yourself for the steps of both runs together."
        )


def needs_length(rule: optax.GradientTransformation | MakeRule) -> bool:
    """Whether the rule is still to be made from the run's length."""
    return not (checks.is_rule(rule) or _has_steps_set(rule))


def made_for(
    rule: optax.GradientTransformation | MakeRule, steps: int | None
) -> optax.GradientTransformation:
    """The rule for a run of so many steps, which may be `None` unless the rule `needs_length`."""
    if checks.is_rule(rule) or not callable(rule):
        return cast(optax.GradientTransformation, rule)
    made = rule() if _has_steps_set(rule) else rule(steps=steps)
    if not checks.is_rule(made):
        raise TypeError(f"rule(steps) must return an optax GradientTransformation, got {made!r}")
    return made


def _has_steps_set(make: object) -> bool:
    return isinstance(make, functools.partial) and "steps" in make.keywords


def _signature_with_steps(make: MakeRule) -> inspect.Signature | None:
    try:
        signature = inspect.signature(make)
    except ValueError:  # some built-in functions have none
        return None
    return signature if "steps" in signature.parameters else None
