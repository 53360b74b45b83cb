"""Compiled gradient descent, SGD and componentwise boosting for JAX."""

import importlib
from types import ModuleType

from jaxgd._core.result import History, Result
from jaxgd._core.status import ConvergenceWarning, Interrupted, Status
from jaxgd._load import load
from jaxgd._minimize.call import minimize
from jaxgd._minimize.constraints import Constraint
from jaxgd._minimize.least_squares_call import least_squares
from jaxgd._minimize.multistart.call import Multistart, multistart
from jaxgd._minimize.uncertainty.call import Uncertainty, uncertainty
from jaxgd._studies.benchmark import benchmark
from jaxgd._studies.compare import compare, sweep
from jaxgd._studies.report import Report
from jaxgd._studies.study import Study
from jaxgd._train.call import train
from jaxgd._train.checkpoint.restore import restore
from jaxgd._train.data.rows import rows
from jaxgd._train.devices.shard import shard

__version__ = "0.3.0"

__all__ = [
    "Constraint",
    "ConvergenceWarning",
    "History",
    "Interrupted",
    "Multistart",
    "Report",
    "Result",
    "Status",
    "Study",
    "Uncertainty",
    "benchmark",
    "compare",
    "least_squares",
    "load",
    "minimize",
    "multistart",
    "restore",
    "rows",
    "shard",
    "sweep",
    "train",
    "uncertainty",
]

# Imported on first use, so that `import jaxgd` costs little more than JAX and optax.
_SUBMODULES = (
    "boosting",
    "estimators",
    "families",
    "glm",
    "penalties",
    "plot",
    "problems",
    "rules",
    "stop",
)


def __getattr__(name: str) -> ModuleType:
    if name in _SUBMODULES:
        return importlib.import_module(f"jaxgd.{name}")
    raise AttributeError(f"module 'jaxgd' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, *_SUBMODULES])
