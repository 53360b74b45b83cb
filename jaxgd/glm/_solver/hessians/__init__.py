"""The Hessian of the risk in the coefficients, in the form that suits the shape of X."""
