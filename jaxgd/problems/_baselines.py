"""Optax's rules, each with a search space that spans its best settings on the whole suite."""

from typing import Any

import optax

WARM_UP = 0.05  # of the budget


def baselines() -> dict[str, tuple[Any, dict[str, Any]]]:
    """Six rules to race against, in the form of `rules` for `benchmark` and `compare`.

    They are SGD with momentum, AdamW, Lion, Muon, schedule-free AdamW and Prodigy. Each warms up
    over the first 5% of the steps, and all but schedule-free AdamW then decay along a cosine.
    Each is a function of its settings and of `steps`, which a study fills in.

    The momentum is drawn from 0.8 to 0.98, and for all but SGD a weight decay from 1e-4 to 0.1.
    By name, the peak rate is drawn on a log scale from:

    - "sgd": 0.003 to 3.
    - "adamw", "muon" and "schedule-free": 0.001 to 1.
    - "lion": 0.0001 to 0.1.
    - "prodigy": 0.1 to 10 times its own estimate.

    Muon's updates have AdamW's size. Leaves that are not matrices get its AdamW, so on a problem
    with no matrix it is AdamW with Nesterov's momentum.
    """
    from scipy.stats import loguniform, uniform  # slow to import

    def space(lowest: float, highest: float) -> dict[str, Any]:
        return {"learning_rate": loguniform(lowest, highest), "momentum": uniform(0.8, 0.18)}

    decay = {"weight_decay": loguniform(1e-4, 0.1)}
    return {
        "sgd": (sgd, space(3e-3, 3)),
        "adamw": (adamw, space(1e-3, 1) | decay),
        "lion": (lion, space(1e-4, 0.1) | decay),
        "muon": (muon, space(1e-3, 1) | decay),
        "schedule-free": (schedule_free, space(1e-3, 1) | decay),
        "prodigy": (prodigy, space(0.1, 10) | decay),
    }


def sgd(learning_rate: float, momentum: float, steps: int) -> optax.GradientTransformation:
    return optax.sgd(_cosine(learning_rate, steps), momentum)


def adamw(
    learning_rate: float, momentum: float, weight_decay: float, steps: int
) -> optax.GradientTransformation:
    return optax.adamw(_cosine(learning_rate, steps), momentum, weight_decay=weight_decay)


def lion(
    learning_rate: float, momentum: float, weight_decay: float, steps: int
) -> optax.GradientTransformation:
    return optax.lion(_cosine(learning_rate, steps), momentum, weight_decay=weight_decay)


def muon(
    learning_rate: float, momentum: float, weight_decay: float, steps: int
) -> optax.GradientTransformation:
    """Muon, with updates of AdamW's size, so that one rate suits matrices and other leaves."""
    return optax.contrib.muon(
        _cosine(learning_rate, steps),
        beta=momentum,
        adam_b1=momentum,
        weight_decay=weight_decay,
        adam_weight_decay=weight_decay,
        consistent_rms=0.2,
    )


def schedule_free(
    learning_rate: float, momentum: float, weight_decay: float, steps: int
) -> optax.GradientTransformation:
    return optax.contrib.schedule_free_adamw(
        learning_rate, _warm_up(steps), momentum, weight_decay=weight_decay
    )


def prodigy(
    learning_rate: float, momentum: float, weight_decay: float, steps: int
) -> optax.GradientTransformation:
    """Prodigy, whose `learning_rate` multiplies the rate that it estimates."""
    return optax.contrib.prodigy(
        _cosine(learning_rate, steps), (momentum, 0.999), weight_decay=weight_decay
    )


def _warm_up(steps: int) -> int:
    return max(1, round(WARM_UP * steps))


def _cosine(peak: float, steps: int) -> optax.Schedule:
    # It starts above zero, where Prodigy's first estimate would be 0 / 0.
    warm_up = _warm_up(steps)
    shape = optax.warmup_cosine_decay_schedule(1 / (warm_up + 1), 1.0, warm_up, max(2, steps))
    return lambda step: peak * shape(step)
