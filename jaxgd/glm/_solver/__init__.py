"""Finding the coefficients of a GLM."""
