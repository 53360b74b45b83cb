"""The built-in problems, by name. All of their data are synthetic."""

from collections.abc import Callable

from jaxgd._core import checks
from jaxgd.problems import _classical, _networks
from jaxgd.problems._problem import Problem

# The targets are what `python -m benchmarks baselines` prints: the median of the values at which
# the six tuned baselines end. A change to a problem or to the baselines calls for new ones.
_SUITE: dict[str, tuple[Callable[..., Problem], int, float]] = {
    "quadratic": (_classical.quadratic, 1000, 3.08e-8),
    "valley": (_classical.valley, 1000, 7.33e-7),
    "logistic": (_classical.logistic, 500, 0.33),
    "factorisation": (_classical.factorisation, 1000, 0.00496),
    "mlp": (_networks.mlp, 500, 0.0301),
    "autoencoder": (_networks.autoencoder, 1000, 0.0157),
    "convnet": (_networks.convnet, 500, 0.27),
    "transformer": (_networks.transformer, 400, 0.0772),
}


def suite(*names: str) -> list[Problem]:
    """The eight built-in problems, or those that are named.

    They are "quadratic", "valley", "logistic", "factorisation", "mlp", "autoencoder", "convnet"
    and "transformer". Their data are synthetic, and the same on every call.
    """
    problems = []
    for name in names or _SUITE:
        checks.choice("a problem's name", name, tuple(_SUITE))
        make, budget, target = _SUITE[name]
        problems.append(make(name=name, budget=budget, target=target))
    return problems
