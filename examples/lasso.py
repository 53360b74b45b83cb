"""Choose columns with a cross-validated lasso, then get their standard errors from other rows."""

from pathlib import Path

import numpy as np
import scipy.sparse

from jaxgd import glm, plot

OUTPUT = Path(__file__).parents[1] / "output"
OUTPUT.mkdir(exist_ok=True)

rng = np.random.default_rng(0)
X = scipy.sparse.csr_array(rng.random((4000, 300)) < 0.05)  # which of 300 words each text has
y = X[:, :6] @ np.array([3, -3, 2, -2, 2.5, -2.5]) > rng.logistic(size=4000)

cv = glm.cross_validate(X[:2000], y[:2000], 5, family="binomial", penalties=30, min_ratio=0.05)
print(cv)

# Errors from the rows that chose the columns would be too small.
chosen = {
    f"x{k}": X[2000:, [k]].toarray()[:, 0] for k in np.flatnonzero(cv.one_standard_error.slopes)
}
print(glm.fit(chosen, y[2000:], family="binomial").summary())

plot.coef_path(cv).figure.savefig(OUTPUT / "lasso_path.png")
plot.selection(cv).figure.savefig(OUTPUT / "lasso_risk.png")
