"""The flat scalars that `log` gets, for each record and each validation."""

from collections.abc import Iterator

import jax
import numpy as np

from jaxgd._core.trees import PyTree
from jaxgd._train.history import Columns
from jaxgd._train.loss import is_metric

_OWN_NAMES = ("loss", "grad_l2", "validation")


def hyperparameters(rule_state: PyTree) -> dict[str, int]:
    """The index among the state's leaves of each scalar of `optax.inject_hyperparams`."""
    found = {}
    for index, (path, leaf) in enumerate(jax.tree.leaves_with_path(rule_state)):
        if path[-2:-1] == (jax.tree_util.GetAttrKey("hyperparams"),) and is_metric(leaf):
            found[tuple(x for x in path if not isinstance(x, jax.tree_util.GetAttrKey))] = index
    names = [path[-1] for path in found]
    # Where two rules have the same one, their labels or their places in a chain tell them apart.
    return {_name(x if names.count(x[-1]) > 1 else x[-1:]): index for x, index in found.items()}


def metric_names(aux: PyTree) -> list[str]:
    """The name in the log of each scalar of the aux."""
    paths = [path for path, leaf in jax.tree.leaves_with_path(aux) if is_metric(leaf)]
    is_named = [bool(x) and not isinstance(x[0], jax.tree_util.SequenceKey) for x in paths]
    return [
        _name(x) if named else f"aux/{_name(x)}".rstrip("/")
        for x, named in zip(paths, is_named, strict=True)
    ]


def record_scalars(
    columns: Columns, rows: slice, metrics: list[str], hyperparameters: list[str]
) -> Iterator[tuple[int, dict[str, float]]]:
    """The step and the scalars of each record among `rows`."""
    metrics = [f"aux/{x}" if x in (*_OWN_NAMES, *hyperparameters) else x for x in metrics]
    names, sums = ["loss", *metrics, "grad_l2", *hyperparameters], columns.sums[rows]
    means = sums[:, 1 : 2 + len(metrics)] / sums[:, :1]
    values = np.column_stack([means, columns.diagnostics[rows, 1:]]).tolist()
    for step, row in zip(columns.step[rows].tolist(), values, strict=True):
        yield step, dict(zip(names, row, strict=True))


def validation_scalars(value: float, metrics: dict[str, float]) -> dict[str, float]:
    """The scalars of one validation."""
    return {"validation": value} | {f"validation/{name}": x for name, x in metrics.items()}


def _name(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")
