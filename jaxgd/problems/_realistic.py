"""The built-in problems whose steps take milliseconds, by name."""

from collections.abc import Callable
from typing import NamedTuple

from jaxgd._core import checks
from jaxgd.problems import _language_models, _other_models
from jaxgd.problems._problem import Problem
from jaxgd.problems._task import Task


class _Entry(NamedTuple):
    make: Callable[[], Task]
    budget: int
    validate_every: int
    target: float


# The targets are what `python -m benchmarks.tuning` prints: the validation loss at which tuned
# AdamW ends. A change to a problem or to that baseline calls for a new one.
_REALISTIC = {
    "char-transformer": _Entry(_language_models.transformer, 500, 25, 1.769),
    "char-gru": _Entry(_language_models.gru, 600, 30, 1.531),
    "digit-convnet": _Entry(_other_models.convnet, 600, 30, 0.08454),
    "burgers": _Entry(_other_models.burgers, 1000, 50, 7.777e-05),
    "terrain": _Entry(_other_models.completion, 240, 12, 0.007516),
    "diabetes": _Entry(_other_models.few_rows, 300, 3, 0.5315),
    "word-model": _Entry(_language_models.word_model, 800, 40, 4.064),
    "photograph": _Entry(_other_models.photograph, 1000, 50, 0.04626),
    "char-wavenet": _Entry(_language_models.wavenet, 600, 30, 1.444),
    "digit-autoencoder": _Entry(_other_models.autoencoder, 800, 40, 0.02124),
}


def realistic(*names: str) -> list[Problem]:
    """Ten problems whose steps take milliseconds, or those that are named.

    They are "char-transformer", "char-gru", "digit-convnet", "burgers" (a physics-informed
    network), "terrain" (which starts near zero), "diabetes" (which overfits), "word-model",
    "photograph", "char-wavenet" and "digit-autoencoder". All but "burgers" have real data, and
    nothing is downloaded. A target is the validation loss that tuned AdamW reaches in the budget.
    """
    problems = []
    for name in names or _REALISTIC:
        checks.choice("a problem's name", name, tuple(_REALISTIC))
        entry = _REALISTIC[name]
        problem = Problem(
            **entry.make()._asdict(),
            name=name,
            budget=entry.budget,
            target=entry.target,
            validate_every=entry.validate_every,
            drop_last=True,
        )
        problems.append(problem)
    return problems
