"""What a transformed run does only as part of a study, in place of options that need the host.

Such a run has no `log`, so it keeps the rule's injected hyperparameters in its history. And `train`
applies `patience` inside the compiled loop.
"""

import contextlib
import contextvars
from collections.abc import Iterator

import jax

from jaxgd._core.scalars import hyperparameters
from jaxgd._core.trees import PyTree

_is_active = contextvars.ContextVar("in_study", default=False)


def is_active() -> bool:
    """Whether a study is tracing one of its runs."""
    return _is_active.get()


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """The context in which a study traces a run."""
    token = _is_active.set(True)
    try:
        yield
    finally:
        _is_active.reset(token)


def injected_values(rule_state: PyTree) -> dict[str, jax.Array]:
    """The scalars of `optax.inject_hyperparams` in a rule's state, by their names in the log."""
    leaves = jax.tree.leaves(rule_state)
    return {name: leaves[i] for name, i in hyperparameters(rule_state).items()}


def with_injected(metrics: PyTree, injected: dict[str, jax.Array]) -> PyTree:
    """A history's `metrics`, with the rule's hyperparameters beside them.

    One that has a metric's name goes under `rule/`. Metrics that have no names go under `aux`.
    """
    if not injected or metrics is None:
        return injected or metrics
    if not (isinstance(metrics, dict) and all(isinstance(name, str) for name in metrics)):
        metrics = {"aux": metrics}
    return metrics | {f"rule/{k}" if k in metrics else k: x for k, x in injected.items()}


def without_injected(recorded: PyTree, metrics: PyTree) -> PyTree:
    """The inverse of `with_injected`, for a history of metrics with the structure of `metrics`."""
    if len(jax.tree.leaves(recorded)) == len(jax.tree.leaves(metrics)):
        return recorded
    if isinstance(metrics, dict) and all(isinstance(name, str) for name in metrics):
        return {name: recorded[name] for name in metrics}
    return None if metrics is None else recorded["aux"]
