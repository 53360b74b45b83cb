"""Survival curves from a Cox model's baseline hazard."""

import numpy as np


def survival_curves(
    baseline_hazard: np.ndarray, f: np.ndarray, strata: np.ndarray, times: np.ndarray
) -> np.ndarray:
    """Rows by `times`: the probability of no event, for rows with the fit `f` in these `strata`.

    `baseline_hazard` is as in `Model`, in order of stratum and then of time.
    """
    event_times, log_hazard = baseline_hazard[:2]
    event_strata = baseline_hazard[2] if len(baseline_hazard) > 2 else np.zeros(len(event_times))
    present, places = np.unique(strata, return_inverse=True)
    baselines = np.empty((len(present), len(times)))
    for place, stratum in enumerate(present):
        first, end = np.searchsorted(event_strata, [stratum, stratum + 1])
        passed = np.searchsorted(event_times[first:end], times, "right")
        baselines[place] = np.append(-np.inf, log_hazard[first:end])[passed]
    # The arithmetic is in place, as fresh memory for so large a table costs more than it does.
    curves = baselines[places]
    curves += f[:, None]
    with np.errstate(over="ignore"):
        np.exp(curves, out=curves)
    return np.exp(np.negative(curves, out=curves), out=curves)
