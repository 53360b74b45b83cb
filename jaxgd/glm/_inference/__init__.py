"""Standard errors, tests and intervals of a GLM."""
