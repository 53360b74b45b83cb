"""Step rules that optax lacks. Each is an optax `GradientTransformation`."""

from jaxgd.rules._adaptive_descent import adaptive_descent
from jaxgd.rules._barzilai_borwein import barzilai_borwein
from jaxgd.rules._conjugate_gradient import conjugate_gradient
from jaxgd.rules._kl_shampoo import kl_shampoo, scale_by_kl_shampoo
from jaxgd.rules._lazy import lazy
from jaxgd.rules._restarted_nesterov import restarted_nesterov
from jaxgd.rules._soap import soap

__all__ = [
    "adaptive_descent",
    "barzilai_borwein",
    "conjugate_gradient",
    "kl_shampoo",
    "lazy",
    "restarted_nesterov",
    "scale_by_kl_shampoo",
    "soap",
]
