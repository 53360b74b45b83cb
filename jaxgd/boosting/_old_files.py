"""Boosted models of formats 1 and 2, rewritten as the present format."""

from typing import Any

import numpy as np


def upgraded(
    description: dict[str, Any], arrays: dict[str, np.ndarray]
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """An old file's contents as the present format holds them.

    Those models took mboost's steps for one predictor, and kept no spreads. Format 1 has no falls.
    """
    blocks, falls = description["blocks"], -np.diff(arrays["risk"])
    return {
        "step_length": "gradient",
        "terms": [[block["number"], _term(block)] for block in blocks],
        "without_lines": [block["column"] for block in blocks],
        "mandatory": [],
        "competing_first_levels": [],
    }, {
        "start": np.array(description["start"], float),
        "predictors": np.zeros(len(falls), np.int32),
        "mandatory": np.zeros((len(falls) + 1, 1, 0)),
        "mandatory_spreads": np.zeros(0),
        "falls": falls,
        "spreads": np.full_like(falls, np.nan),
    } | arrays


def _term(block: dict[str, Any]) -> dict[str, Any]:
    """The description of the term that an old block stands for."""
    basis = block["basis"]
    term = {
        "df": block["df"],
        "columns": [block["column"]],
        "extents": [[basis["lower"], basis["upper"]]],
    }
    if basis["degree"]:
        return term | {"kind": "spline", "knots": basis["cells"] - 1, "degree": basis["degree"]}
    return term | {"kind": "categorical", "baseline": block["df"] is not None}
