"""The lines of a printed GLM, and of its summary."""

from collections.abc import Sequence

import numpy as np

from jaxgd._core.printing import table
from jaxgd.glm._inference.covariance import Inference, Mark
from jaxgd.glm._inference.wald import Wald


def goodness_of_fit(inference: Inference, has_dispersion: bool) -> str:
    """A line with whichever of the deviances, the dispersion and AIC a fit has."""
    figures = {
        "deviance": inference.deviance,
        "null deviance": inference.null_deviance,
        "dispersion": inference.dispersion if has_dispersion else None,
        "AIC": inference.aic,
    }
    facts = [f"{name} {x:.6g}" for name, x in figures.items() if x is not None]
    if inference.df is not None:
        facts.append(f"{inference.df:,} {'parameter' if inference.df == 1 else 'parameters'}")
    return "  " + "; ".join(facts)


def estimates_table(names: Sequence[str], estimates: np.ndarray, slopes: np.ndarray) -> list[str]:
    """The estimates that are not 0, and a count of the `slopes` that are."""
    rows = [(name, f"{x:.6g}") for name, x in zip(names, estimates, strict=True) if x]
    lines = table([("term", "coef"), *rows])
    if zeros := slopes.size - np.count_nonzero(slopes):
        lines.append(f"  {zeros:,} of {slopes.size:,} slopes are 0.")
    return lines


def tests_table(names: Sequence[str], wald: Wald, marks: np.ndarray, level: float) -> list[str]:
    """Each estimate with its error, test and interval, or the mark that says why it has none."""
    (lower, upper), statistics, p_values = wald.interval(level), wald.statistics, wald.p_values
    statistic = "z" if np.isinf(wald.residual_df) else "t"
    tails = f"{50 * (1 - level):g}%", f"{50 * (1 + level):g}%"
    rows = [("term", "coef", "std err", statistic, "p", *tails)]
    for k, name in enumerate(names):
        estimate = f"{wald.estimates[k]:.6g}"
        if marks[k] == Mark.NONE:
            test = f"{wald.errors[k]:.4g}", f"{statistics[k]:.2f}", f"{p_values[k]:.2g}"
            rows.append((name, estimate, *test, f"{lower[k]:.4g}", f"{upper[k]:.4g}"))
        elif marks[k] > Mark.REFERENCE:
            rows.append((name, estimate, Mark(marks[k]).name.lower(), "", "", "", ""))
    return table(rows)
