"""Minimise a GLM's objective.

`conditioning` chooses the working columns, a `Basis`, and `problem` states the objective in their
coefficients. `rounds` repeats the steps of `newton` or `stochastic` until `convergence` ends them.
The *risk* is the weighted mean of half the deviance, `f` is the fit on the link scale, and a row's
*share* is its weight over the sum of the weights.
"""
