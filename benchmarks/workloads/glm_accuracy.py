"""`glm.fit` against NIST's certified answers."""

import numpy as np

import jaxgd
from benchmarks import nist_problems
from benchmarks.harness import installed, table, workload


@workload("nist-linear", "glm.fit: correct digits on NIST's 11 linear problems", by_default=False)
def nist_linear(options):
    if options.nist is None:
        return table([], nist_problems.NO_FOLDER)
    rows = []
    for path in sorted((options.nist / "linear").glob("*.dat")):
        X, y, certified, intercept = nist_problems.read_linear(path)
        model = jaxgd.glm.fit(X, y, intercept=intercept)
        found = np.append([model.intercept] * intercept, model.slopes)
        needed = 9 if path.stem in ("Longley", "Norris", "Pontius") else 5
        row = {"problem": path.stem, "digits": _digits(found, certified), "needed": needed}
        row["status"] = model.result.status.name if row["digits"] >= needed else "MISSED"
        if (errors := nist_problems.read_linear_errors(path)).all():  # an exact fit has none
            found = np.array(list(model.standard_errors.values()))
            row["digits of the errors"] = _digits(found, errors)
        if installed("sklearn"):
            from sklearn.linear_model import LinearRegression

            peer = LinearRegression(fit_intercept=intercept).fit(X, y)
            found = np.append([peer.intercept_] * intercept, peer.coef_)
            row["scikit-learn's digits"] = _digits(found, certified)
        rows.append(row)
    return table(rows, "digits are those of the worst coefficient, up to the 15 that are certified")


def _digits(found, certified):
    return float(np.clip(-np.log10(max(abs(found / certified - 1).max(), 1e-15)), 0, 15))
